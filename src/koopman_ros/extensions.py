"""The interfaces and registries for adding a part from outside the package.

| To add            | Implement                                       | Register it in         |
|-------------------|-------------------------------------------------|------------------------|
| a log format      | `TableSource`, or `LogSource`                   | `LOG_FORMATS`          |
| a plant           | `Plant` and `PlantSpec`                         | `PLANTS`               |
| a model kind      | `Estimator` and `Learner`                       | `ESTIMATORS`           |
| a dynamics type   | `Dynamics`                                      | `DYNAMICS_TYPES`       |
| a controller kind | `Controller` and `ControllerDesigner`           | `CONTROLLER_DESIGNERS` |
"""

from koopman_ros.cli.main import run_cli
from koopman_ros.control.base import Controller, ControllerParameters
from koopman_ros.control.kinds import CONTROLLER_DESIGNERS
from koopman_ros.control.wiring import Wiring
from koopman_ros.data.loading.channel_scan import TopicScanner
from koopman_ros.data.loading.log_source import (
    LOG_FORMATS,
    DefaultSelection,
    LogSource,
    MessageBatch,
    ReadOptions,
)
from koopman_ros.data.loading.table_source import TableSource
from koopman_ros.data.schema import ChannelSchema, HasSchema
from koopman_ros.io.container import StoredObject
from koopman_ros.io.settings import Settings
from koopman_ros.models.dynamics import DYNAMICS_TYPES, Dynamics
from koopman_ros.models.normalizer import Normalizer
from koopman_ros.plants import PLANTS, DemoDefaults, Driver, Plant, PlantSpec, Scenario, SignalDriver
from koopman_ros.synthesis.designer import ControllerDesigner, DesignRequest
from koopman_ros.synthesis.settings import ControlSettings
from koopman_ros.synthesis.wiring import create_wiring
from koopman_ros.training.engine.estimator_registry import ESTIMATORS
from koopman_ros.training.engine.learner import Learner
from koopman_ros.training.engine.model_selection import BestCandidate
from koopman_ros.training.engine.problem import TrainingProblem
from koopman_ros.training.linear.estimator_base import Estimator, FitContext

__all__ = [
    "CONTROLLER_DESIGNERS",
    "DYNAMICS_TYPES",
    "ESTIMATORS",
    "LOG_FORMATS",
    "PLANTS",
    "BestCandidate",
    "ChannelSchema",
    "ControlSettings",
    "Controller",
    "ControllerDesigner",
    "ControllerParameters",
    "DefaultSelection",
    "DemoDefaults",
    "DesignRequest",
    "Driver",
    "Dynamics",
    "Estimator",
    "FitContext",
    "HasSchema",
    "Learner",
    "LogSource",
    "MessageBatch",
    "Normalizer",
    "Plant",
    "PlantSpec",
    "ReadOptions",
    "Scenario",
    "Settings",
    "SignalDriver",
    "StoredObject",
    "TableSource",
    "TopicScanner",
    "TrainingProblem",
    "Wiring",
    "create_wiring",
    "run_cli",
]
