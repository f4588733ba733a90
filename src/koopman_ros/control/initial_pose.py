"""The initial value of each position command, for a bumpless start."""

from collections.abc import Mapping

import numpy as np

from koopman_ros.control.quantities import Quantity, get_joint_name, get_quantity
from koopman_ros.control.wiring import MessageField, Wiring
from koopman_ros.data.patterns import match_channels
from koopman_ros.errors import KoopmanError, format_names, format_suggestion


class InitialPose:
    """Pairs each position input with the sensor that measures it, or with a constant.

    The order of precedence is `initial_command`, the only sensor with the same position field, and the sensor
    that tracked the input in the logs. Unless `initial_command` selects it, the input also gets its
    `Wiring.holding_offsets`.

    Args:
        wiring: The controller's channels.
        is_position: The mask of the position inputs, (inputs,).
        mapping: {channel: "TOPIC.FIELD"}, for channels that come from another field than logged.
        initial_command: {input pattern: a value, or a pattern that selects one sensor for each input}.

    Raises:
        KoopmanError: If a position input has neither a sensor nor a constant.
    """

    def __init__(
        self,
        wiring: Wiring,
        is_position: np.ndarray,
        mapping: Mapping[str, str] | None = None,
        initial_command: Mapping[str, str | float] | None = None,
    ) -> None:
        names = [name for name, selected in zip(wiring.input_names, is_position, strict=True) if selected]
        sources: dict[str, str | float] = dict(pair_inputs_with_sensors(wiring, mapping))
        offsets = dict(wiring.holding_offsets)
        for pattern, source in (initial_command or {}).items():
            entries = _expand_entry(pattern, source, names, wiring.sensor_names)
            sources |= entries
            offsets = {name: offsets[name] for name in offsets if name not in entries}
        unpaired = [name for name in names if name not in sources]
        if unpaired:
            raise KoopmanError(
                f"no sensor is known to measure the position {format_names(unpaired)}, "
                "so its first command could jump; set `initial_command` to INPUT=SENSOR, or to INPUT=VALUE"
            )
        self._sensor_indices: dict[int, int] = {}
        self._constants: dict[int, float] = {}
        self._offset_matrix = np.zeros((len(wiring.input_names), 1 + len(wiring.sensor_names)))
        for name in names:
            index = wiring.input_names.index(name)
            self._offset_matrix[index] = offsets.get(name, 0.0)
            source = sources[name]
            if isinstance(source, str):
                self._sensor_indices[index] = wiring.sensor_names.index(source)
            else:
                self._constants[index] = source

    def apply(self, command: np.ndarray, measurement: np.ndarray) -> None:
        """Set the position inputs of `command` (inputs,) to hold the pose in `measurement`."""
        command[list(self._sensor_indices)] = measurement[list(self._sensor_indices.values())]
        command[list(self._constants)] = list(self._constants.values())
        command += self._offset_matrix @ np.append(1.0, measurement)


def pair_inputs_with_sensors(wiring: Wiring, mapping: Mapping[str, str] | None = None) -> dict[str, str]:
    """Return, by input, the only sensor of the same position, or else the one that tracked it in the logs."""
    pairs = dict(wiring.feedback_sensors)
    sensor_fields = {name: wiring.get_message_field(name, mapping) for name in wiring.sensor_names}
    for name in wiring.input_names:
        input_field = wiring.get_message_field(name, mapping)
        sensors = [sensor for sensor, field in sensor_fields.items() if _is_same_position(input_field, field)]
        if len(sensors) == 1:
            pairs[name] = sensors[0]
    return pairs


def _is_same_position(input_field: MessageField, sensor_field: MessageField) -> bool:
    joint_name = get_joint_name(input_field)
    if joint_name and joint_name == get_joint_name(sensor_field):
        return True
    return sensor_field.path == input_field.path and get_quantity(sensor_field) is Quantity.POSITION


def _expand_entry(
    pattern: str, source: str | float, input_names: list[str], sensor_names: list[str]
) -> dict[str, str | float]:
    """Return the sensor name or the constant of each input that one `initial_command` entry selects."""
    inputs = match_channels(pattern, input_names)
    if not inputs:
        hint = (
            format_suggestion(pattern, input_names)
            if input_names
            else "remove it, since no input is a position"
        )
        raise KoopmanError(f"'{pattern}' in `initial_command` matches no position input; {hint}")
    if not isinstance(source, str):
        return dict.fromkeys(inputs, source)
    sensors = match_channels(source, sensor_names)
    if len(sensors) != len(inputs):
        raise KoopmanError(
            f"'{source}' in `initial_command` selects {len(sensors)} sensors for {len(inputs)} inputs; "
            f"name one for each input, from {format_names(sensor_names)}"
        )
    return dict(zip(inputs, sensors, strict=True))
