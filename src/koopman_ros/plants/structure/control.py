"""The building's default control task: minimize the quadratic cost in its settings."""

from itertools import pairwise
from math import ceil

from koopman_ros.errors import KoopmanError
from koopman_ros.plants.structure.config import StructureConfig
from koopman_ros.plants.structure.plant import VALVE_CHANNEL, get_channel_names
from koopman_ros.type_aliases import JsonObject


def get_control_defaults(config: StructureConfig, kind: str | None = None) -> JsonObject:
    """Return the default settings of `train_controller`: the cost, the voltage limit and the model size.

    Args:
        config: The building's settings.
        kind: The controller kind. None selects "neural".

    Raises:
        KoopmanError: If the building has no actuator.
    """
    if config.device != "active":
        raise KoopmanError(f"'device' is '{config.device}', which has no actuator; set it to 'active'")
    kind = kind or "neural"
    defaults: JsonObject = {
        "kind": kind,
        "weights": _get_cost_weights(config),
        "limits": {VALVE_CHANNEL: config.actuator.voltage_limit},
    }
    storey_count = config.storeys
    delay_samples = max(ceil(config.actuator.delay / config.dt - 1e-9), 1)
    if kind == "neural":
        hysteresis_order = 0 if config.linear else storey_count + 1  # for the unmeasured hysteretic states
        order = 2 * storey_count + 5 + delay_samples + hysteresis_order
        defaults["episodes"] = 120
        defaults["model"] = {"order": order, "history": 2 + delay_samples}
        defaults["policy"] = {"input_memory": [0] * (delay_samples + 1) + [2]}
    else:
        order = 3 * storey_count + 14 + delay_samples
        defaults["model"] = {"kind": "linear", "order": order, "history": 11 + delay_samples}
        defaults["practice"] = {"rounds": 1}
    return defaults


def _get_cost_weights(config: StructureConfig) -> dict[str, float]:
    floor_channels = get_channel_names(config.storeys)[: config.storeys]
    drift_terms = [floor_channels[0], *(f"{upper} - {lower}" for lower, upper in pairwise(floor_channels))]
    return dict.fromkeys(drift_terms, config.cost.drift**-2) | {
        "joint_states.velocity.floor_*": config.cost.velocity**-2,
        "joint_states.position.stroke": config.cost.stroke**-2,
        VALVE_CHANNEL: config.cost.voltage**-2,
    }
