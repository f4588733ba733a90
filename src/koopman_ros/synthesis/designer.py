"""The interface through which `train_controller` designs a controller of one kind."""

from collections.abc import Callable
from dataclasses import dataclass

from koopman_ros.control.base import Controller
from koopman_ros.data.dataset import Dataset
from koopman_ros.models.model import Model
from koopman_ros.plants.base import Scenario
from koopman_ros.synthesis.settings import ControlSettings
from koopman_ros.training.engine.progress import ProgressCallback
from koopman_ros.type_aliases import JsonObject

# (overrides of the plant's settings, episode index) -> a simulated episode
type ScenarioFactory = Callable[[JsonObject, int], Scenario]


@dataclass(frozen=True)
class DesignRequest[SettingsT: ControlSettings]:
    """The inputs of one controller design.

    Attributes:
        data: The logs, after screening.
        settings: The validated settings of the kind.
        model: The trained model that the caller passed, if any. It has the channels of `data`.
        progress: Receives progress reports.
        create_scenario: Creates further episodes of the simulated plant. None if the caller passed logs.
    """

    data: Dataset
    settings: SettingsT
    model: Model | None = None
    progress: ProgressCallback | None = None
    create_scenario: ScenarioFactory | None = None


@dataclass(frozen=True)
class ControllerDesigner[SettingsT: ControlSettings]:
    """Defines a controller kind.

    `CONTROLLER_DESIGNERS.register(kind, designer)`, or an entry point in the group
    "koopman_ros.controller_designers", makes the kind available to `train_controller` and `load_controller`.

    Attributes:
        settings_class: Validates the config and the keyword arguments of `train_controller`.
        controller_class: Reads controller files. Its `kind` must equal the registered name.
        design: Returns an instance of `controller_class`, typically with the wiring from `create_wiring`. It
            may set "scores" (a dict) and "notes" (a list of strings) in the controller's `info`.
    """

    settings_class: type[SettingsT]
    controller_class: type[Controller]
    design: Callable[[DesignRequest[SettingsT]], Controller]
