"""Simulated plants, and the collection of training data from them.

`PlantSpec` describes a plant to the generic commands and nodes, and `PLANTS` is the registry of those
descriptions. `quadruped`, `msd`, `structure` and `textbook` hold the built-in plants, which are imported on
first use.
"""

from koopman_ros.plants.base import Driver, Plant, Scenario
from koopman_ros.plants.registry import PLANTS, load_config
from koopman_ros.plants.signals import SignalDriver
from koopman_ros.plants.spec import DemoDefaults, PlantSpec

__all__ = [
    "PLANTS",
    "DemoDefaults",
    "Driver",
    "Plant",
    "PlantSpec",
    "Scenario",
    "SignalDriver",
    "load_config",
]
