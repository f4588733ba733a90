"""Converts the settings of LQR and MPC to a `Wiring` and a `TrackingTask`."""

from collections.abc import Mapping, Sequence

import numpy as np

from koopman_ros.control.task import TrackingTask
from koopman_ros.control.wiring import Wiring, get_command_names
from koopman_ros.data.dataset import Dataset
from koopman_ros.data.patterns import match_channels
from koopman_ros.errors import KoopmanError, format_names
from koopman_ros.synthesis.cost import build_cost
from koopman_ros.synthesis.linear.settings import LinearSettings
from koopman_ros.synthesis.settings import find_channel_indices, to_interval
from koopman_ros.synthesis.wiring import create_wiring


def create_linear_wiring(data: Dataset, settings: LinearSettings) -> Wiring:
    """Call `create_wiring` with only those `limits` that match an input. The others apply to states."""
    input_names = get_command_names(data.schema)
    input_limits = {
        pattern: limit for pattern, limit in settings.limits.items() if match_channels(pattern, input_names)
    }
    return create_wiring(data, settings.model_copy(update={"limits": input_limits}))


def build_tracking_task(wiring: Wiring, settings: LinearSettings) -> TrackingTask:
    """Expand the channel patterns of `settings` over the channels of `wiring`.

    Raises:
        KoopmanError: If a pattern matches no channel, an input or a tracked state has zero cost, or a limit
            on a state is invalid.
    """
    state_names = wiring.schema.state_names
    input_names = wiring.input_names
    cost = build_cost(settings.weights, state_names, input_names)
    output_matrix = np.pad(cost.output_matrix, ((0, 0), (0, len(wiring.schema.disturbance_names))))

    rate_weights = _expand_patterns(settings.rate_weights, input_names, "rate_weights", 0.0)
    zero_cost_inputs = [
        input_names[index] for index in np.flatnonzero(cost.input_weights + rate_weights == 0)
    ]
    if zero_cost_inputs:
        raise KoopmanError(
            f"the cost of {format_names(zero_cost_inputs)} is zero; "
            "set 'weights' or 'rate_weights' for every input"
        )
    sensor_bounds = _build_sensor_bounds(wiring, settings)

    reference = _expand_patterns(settings.reference, state_names, "reference", np.nan)
    matches = [
        index
        for pattern in settings.reference
        for index in find_channel_indices(pattern, state_names, "reference")
    ]
    tracked_indices = np.array(list(dict.fromkeys(matches)), int)  # in the order of the patterns
    zero_cost_states = [state_names[index] for index in tracked_indices if not output_matrix[:, index].any()]
    if zero_cost_states and not settings.cycle:
        raise KoopmanError(
            f"{format_names(zero_cost_states)} has a reference but no weight; add it to 'weights'"
        )

    rate_limits = _expand_patterns(settings.rate_limits, input_names, "rate_limits", np.inf)
    return TrackingTask(
        output_matrix=output_matrix,
        input_weights=cost.input_weights,
        rate_weights=rate_weights,
        max_input_change=wiring.dt * rate_limits,
        sensor_bounds=sensor_bounds,
        tracked_indices=tracked_indices,
        initial_reference=reference[tracked_indices],
    )


def _build_sensor_bounds(wiring: Wiring, settings: LinearSettings) -> np.ndarray:
    """Return the soft limits (2, sensors), from the patterns in `limits` that match no input."""
    bounds = np.outer([-np.inf, np.inf], np.ones(len(wiring.sensor_names)))
    for pattern, limit in settings.limits.items():
        if match_channels(pattern, wiring.input_names):
            continue
        # The input names only improve the suggestion for a misspelt pattern.
        indices = find_channel_indices(pattern, wiring.schema.state_names + wiring.input_names, "limits")
        low, high = to_interval(limit)
        if low >= high:
            raise KoopmanError(
                f"'limits' of '{pattern}' is [{low:g}, {high:g}]; expected [low, high] with low < high"
            )
        if settings.kind != "mpc":
            raise KoopmanError(f"LQR cannot enforce 'limits' on the state '{pattern}'; use --kind mpc")
        bounds[:, indices] = [[low], [high]]
    return bounds


def _expand_patterns(
    values: Mapping[str, float], names: Sequence[str], setting_name: str, default: float
) -> np.ndarray:
    """Return the value of each of `names`: that of the last matching pattern, or `default`."""
    expanded = np.full(len(names), default)
    for pattern, value in values.items():
        expanded[find_channel_indices(pattern, names, setting_name)] = value
    return expanded
