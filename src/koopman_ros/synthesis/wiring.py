"""Derives the channels, input limits and safety data of a controller from logs."""

from dataclasses import replace

import numpy as np

from koopman_ros.control.log_statistics import compute_log_statistics
from koopman_ros.control.safety import resolve_safe_command
from koopman_ros.control.wiring import SafeAction, Wiring, get_command_names
from koopman_ros.data.dataset import Dataset
from koopman_ros.data.schema import ChannelSchema
from koopman_ros.errors import KoopmanError
from koopman_ros.synthesis.feedback_sensors import find_feedback_sensors
from koopman_ros.synthesis.output_wiring import configure_output
from koopman_ros.synthesis.settings import ControlSettings, find_channel_indices, to_interval


def create_wiring(data: Dataset, settings: ControlSettings) -> Wiring:
    """Create the `Wiring` of a controller of any kind.

    Args:
        data: The logs. The inputs that are not disturbances become the controller's inputs.
        settings: Each pattern in its `limits` must match an input.

    Raises:
        KoopmanError: If there is no input, an input is constant in the logs, a setting is invalid, or
            `controller_node` could not publish the commands.
    """
    input_names = get_command_names(data.schema)
    if not input_names:
        raise KoopmanError("the data has no input to command; name one under 'data: inputs:' in the config")
    schema = _select_sensors(data.schema, settings.sensors)
    commands = [episode.inputs[:, : len(input_names)] for episode in data.episodes]
    low, high = _compute_input_limits(commands, input_names, settings)

    state_count = len(schema.state_names)
    channel_names = data.state_names + data.input_names
    sensor_columns = [channel_names.index(name) for name in schema.state_names + schema.disturbance_names]
    measurements = [
        np.hstack([episode.states, episode.inputs])[:, sensor_columns] for episode in data.episodes
    ]
    feedback_indices = find_feedback_sensors([values[:, :state_count] for values in measurements], commands)
    feedback_sensors = {
        input_names[input_index]: schema.state_names[state_index]
        for input_index, state_index in feedback_indices.items()
    }
    # An input with a feedback sensor is a position or a velocity, and no constant is safe for both.
    offline_safe_command: dict[str, SafeAction] = {
        name: float(value)
        for name, value in zip(input_names, np.clip(0.0, low, high), strict=True)
        if name not in feedback_sensors
    }
    wiring = Wiring(
        schema=schema,
        low=low.tolist(),
        high=high.tolist(),
        idle_command=[],
        safe_command=settings.safe_command,
        constant_fields=settings.constant_fields,
        feedback_sensors=feedback_sensors,
        log_statistics=compute_log_statistics(measurements, commands, state_count).to_json(),
        offline_safe_command=offline_safe_command,
    )
    wiring = configure_output(wiring, settings, measurements, commands)
    mean_first_command = np.mean([values[0] for values in commands], axis=0)
    return replace(wiring, idle_command=_compute_idle_command(wiring, mean_first_command).tolist())


def _select_sensors(schema: ChannelSchema, patterns: list[str] | None) -> ChannelSchema:
    """Return `schema` with only the states and disturbances that match `patterns`; None selects all."""
    candidates = schema.state_names + schema.disturbance_names
    sensors = set(candidates)
    if patterns is not None:
        if not patterns:
            raise KoopmanError("'sensors' is empty; name at least one channel")
        sensors = {
            candidates[index]
            for pattern in patterns
            for index in find_channel_indices(pattern, candidates, "sensors")
        }
    disturbance_names = [name for name in schema.disturbance_names if name in sensors]
    return replace(
        schema,
        state_names=[name for name in schema.state_names if name in sensors],
        input_names=get_command_names(schema) + disturbance_names,
        disturbance_names=disturbance_names,
        angle_names=[name for name in schema.angle_names if name in sensors],
        quaternion_names=[group for group in schema.quaternion_names if sensors.issuperset(group)],
    )


def _compute_input_limits(
    commands: list[np.ndarray], input_names: list[str], settings: ControlSettings
) -> np.ndarray:
    """Return the limits (2, inputs): those in `settings`, or else the range of the logged `commands`."""
    low = np.min([values.min(axis=0) for values in commands], axis=0)
    high = np.max([values.max(axis=0) for values in commands], axis=0)
    for name, min_value, max_value in zip(input_names, low, high, strict=True):
        if min_value >= max_value:
            raise KoopmanError(
                f"input '{name}' is constant in the logs, so its effect is not identifiable; "
                "log data in which it varies, or remove it from the inputs"
            )
    for pattern, limit in settings.limits.items():
        indices = find_channel_indices(pattern, input_names, "limits")
        low[indices], high[indices] = to_interval(limit)
    for name, min_value, max_value in zip(input_names, low, high, strict=True):
        if min_value >= max_value:
            raise KoopmanError(
                f"'limits' of '{name}' is [{min_value:g}, {max_value:g}]; "
                "expected [low, high] with low < high"
            )
    return np.array([low, high])


def _compute_idle_command(wiring: Wiring, mean_first_command: np.ndarray) -> np.ndarray:
    """Return `Wiring.idle_command`, given the mean (inputs,) of the first command of each logged episode."""
    safe_command = resolve_safe_command(wiring)
    first_command = mean_first_command.clip(wiring.low, wiring.high)
    is_undefined = np.isin(wiring.input_names, safe_command.undefined_names)
    has_feedback_sensor = np.isin(wiring.input_names, list(wiring.feedback_sensors))
    default_command = np.where(has_feedback_sensor, first_command, np.clip(0.0, wiring.low, wiring.high))
    return np.where(is_undefined, default_command, safe_command.apply(first_command))
