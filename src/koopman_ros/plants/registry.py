"""The registry of plants."""

from typing import TYPE_CHECKING, Literal, overload

from koopman_ros.io.settings import Settings
from koopman_ros.plants.spec import ConfigOverride, PlantSpec
from koopman_ros.registry import Registry

if TYPE_CHECKING:
    from koopman_ros.plants.msd.config import MsdConfig
    from koopman_ros.plants.quadruped.config import QuadrupedConfig
    from koopman_ros.plants.structure.config import StructureConfig

PLANTS: Registry[PlantSpec] = Registry(
    "plant",
    "koopman_ros.plants",
    {
        "quadruped": "koopman_ros.plants.quadruped:SPEC",
        "msd": "koopman_ros.plants.msd:SPEC",
        "structure": "koopman_ros.plants.structure:SPEC",
        "duffing": "koopman_ros.plants.textbook:DUFFING",
        "van_der_pol": "koopman_ros.plants.textbook:VAN_DER_POL",
        "free_pendulum": "koopman_ros.plants.textbook:FREE_PENDULUM",
        "pendulum": "koopman_ros.plants.textbook:PENDULUM",
        "cart_pole": "koopman_ros.plants.textbook:CART_POLE",
        "quadrotor": "koopman_ros.plants.textbook:QUADROTOR",
        "two_link_arm": "koopman_ros.plants.textbook:TWO_LINK_ARM",
        "differential_drive": "koopman_ros.plants.textbook:DIFFERENTIAL_DRIVE",
    },
)


@overload
def load_config(name: Literal["quadruped"], *overrides: ConfigOverride) -> "QuadrupedConfig": ...
@overload
def load_config(name: Literal["msd"], *overrides: ConfigOverride) -> "MsdConfig": ...
@overload
def load_config(name: Literal["structure"], *overrides: ConfigOverride) -> "StructureConfig": ...
@overload
def load_config(name: str, *overrides: ConfigOverride) -> Settings: ...
def load_config(name: str, *overrides: ConfigOverride) -> Settings:
    """Return the settings of a registered plant.

    Args:
        name: The plant's name in `PLANTS`.
        *overrides: YAML files or mappings, merged over the defaults. Later ones take precedence.

    Raises:
        KoopmanError: If the plant is unknown, a file is unreadable, or a setting is unknown or invalid.
    """
    return PLANTS[name].load_config(*overrides)
