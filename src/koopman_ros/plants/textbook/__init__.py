"""Small nonlinear plants from textbooks, for examples, tests and benchmarks.

`equations` has the equations of motion, `definitions` the channels, experiments and control tasks, and
`plant` the `Plant` and its episodes.
"""

from functools import partial

from koopman_ros.plants.spec import PlantSpec
from koopman_ros.plants.textbook.definitions import DEFINITIONS
from koopman_ros.plants.textbook.plant import TextbookConfig, TextbookPlant, create_scenario, simulate_dataset
from koopman_ros.type_aliases import JsonObject


def get_control_defaults(name: str, config: TextbookConfig, kind: str | None = None) -> JsonObject:
    """Return the default settings of `train_controller` for the plant `name`."""
    definition = DEFINITIONS[name]
    defaults = definition.task | {"episodes": definition.episode_count}
    if kind == "neural":  # a neural policy only regulates
        defaults.pop("reference", None)
    return defaults


def _create_spec(name: str) -> PlantSpec[TextbookConfig]:
    return PlantSpec(TextbookConfig, partial(create_scenario, name), partial(get_control_defaults, name))


DUFFING = _create_spec("duffing")
VAN_DER_POL = _create_spec("van_der_pol")
FREE_PENDULUM = _create_spec("free_pendulum")
PENDULUM = _create_spec("pendulum")
CART_POLE = _create_spec("cart_pole")
QUADROTOR = _create_spec("quadrotor")
TWO_LINK_ARM = _create_spec("two_link_arm")
DIFFERENTIAL_DRIVE = _create_spec("differential_drive")

__all__ = ["DEFINITIONS", "TextbookConfig", "TextbookPlant", "simulate_dataset"]
