"""`PlantSpec`: everything that the generic commands and nodes need to know about a plant."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from koopman_ros.io.files import PathLike
from koopman_ros.io.settings import Settings
from koopman_ros.plants.base import Scenario
from koopman_ros.type_aliases import JsonObject

# A YAML file, the name of a file in the package's `config/`, or a mapping. None overrides nothing.
type ConfigOverride = PathLike | Mapping[str, object] | None


@dataclass(frozen=True)
class DemoDefaults:
    """The defaults of `koopman demo` for one plant.

    Attributes:
        episode_count: The number of training episodes.
        budget: The training time limit [s].
        real_time_factor: The simulation speed of the episode that is forecast live.
        plant_node: The "module:Class" reference of the plant's node. None selects the generic plant node.
        driver_nodes: The "module:Class" reference of each node that publishes the plant's setpoints.
    """

    episode_count: int = 10
    budget: float = 40.0
    real_time_factor: float = 10.0
    plant_node: str | None = None
    driver_nodes: tuple[str, ...] = ()


def _get_empty_control_defaults(config: Settings, kind: str | None) -> JsonObject:
    return {}


@dataclass(frozen=True)
class PlantSpec[ConfigT: Settings]:
    """Describes a plant to `collect`, `train-controller`, `demo` and the generic plant node.

    Add a plant with `PLANTS.register(name, spec)`, or with an entry point in the group "koopman_ros.plants".
    Define the config class and the functions at module level, so that worker processes can import them.

    Attributes:
        config_class: The class of the plant's settings.
        create_scenario: Maps (config, seed, episode index) to an episode. It must be deterministic.
        get_control_defaults: Maps (config, controller kind or None) to the default settings of
            `train_controller`, such as `weights` and `limits`. A key that is a field of `config_class`
            overrides that setting of the plant while the training data is collected.
        config_file: A YAML file of default settings. None selects the field defaults of `config_class`.
        demo: The defaults of `koopman demo`.
    """

    config_class: type[ConfigT]
    create_scenario: Callable[[ConfigT, int, int], Scenario]
    get_control_defaults: Callable[[ConfigT, str | None], JsonObject] = _get_empty_control_defaults
    config_file: PathLike | None = None
    demo: DemoDefaults = DemoDefaults()

    def load_config(self, *overrides: ConfigOverride) -> ConfigT:
        """Return the default settings merged with `overrides`, of which later ones take precedence.

        Raises:
            KoopmanError: If a file is unreadable, or a setting is unknown or invalid.
        """
        return self.config_class.load(self.config_file, *overrides)
