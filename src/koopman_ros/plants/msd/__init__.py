"""A chain of masses, each coupled to the ground and to its neighbors by cubic springs and dampers.

`kernel` has the equations of motion, `plant` the `Plant` and its episodes, `simulation` the complete runs,
and `control` the default control task.
"""

from koopman_ros.io.files import find_package_resource
from koopman_ros.plants.msd.config import MsdConfig
from koopman_ros.plants.msd.control import get_control_defaults, sample_step_reference
from koopman_ros.plants.msd.plant import Chain, create_scenario
from koopman_ros.plants.msd.simulation import ChainResponse, simulate, simulate_tracking
from koopman_ros.plants.spec import DemoDefaults, PlantSpec

SPEC = PlantSpec(
    config_class=MsdConfig,
    create_scenario=create_scenario,
    get_control_defaults=get_control_defaults,
    config_file=find_package_resource("config/msd.yaml"),
    demo=DemoDefaults(episode_count=10, budget=40.0, real_time_factor=20.0),
)

__all__ = [
    "SPEC",
    "Chain",
    "ChainResponse",
    "MsdConfig",
    "create_scenario",
    "get_control_defaults",
    "sample_step_reference",
    "simulate",
    "simulate_tracking",
]
