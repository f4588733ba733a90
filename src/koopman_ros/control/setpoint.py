"""Serialises commands as setpoint messages in which every field has a specified value."""

import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from rosbags.interfaces import Nodetype
from rosbags.interfaces.typing import FieldDesc

from koopman_ros.control.quantities import Quantity, get_quantity
from koopman_ros.control.wiring import CONTROLLER_STATE, JOINT_STATE, MessageField, Wiring
from koopman_ros.data.patterns import match_channels
from koopman_ros.data.plans import JOINT_TRAJECTORY_TYPE, create_trajectory_template
from koopman_ros.errors import KoopmanError, format_names, format_suggestion
from koopman_ros.messages.definitions import TypeDefinitions, get_standard_typestore, parse_definition
from koopman_ros.messages.encoder import MessageTemplate

# These types carry no command. They are published empty, except for the stamp.
_METADATA_TYPES = ("std_msgs/msg/Header", "std_msgs/msg/MultiArrayLayout")
_CHECKSUM_FIELD = re.compile(r"(^|[._])(crc\d*|checksum)$", re.IGNORECASE)


class SetpointEncoder:
    """Serialises commands as the message type from which the inputs were logged.

    Each numeric field must be an input, a configured constant, or a velocity or effort, which is set to zero.
    In a custom message type, such as Unitree's LowCmd, it may also be constant in the logs.

    Args:
        wiring: The controller's channels.
        mapping: {channel: "TOPIC.FIELD"}, for inputs that are published on another field than logged.
        constant_fields: By channel pattern; added to those of `wiring`.
        array_lengths: By field path, for a controller file that does not store them.

    Attributes:
        message_type: The type of the setpoint.
        input_paths: The field of each input.
        logged_constants: The values that were taken from the logs, by field path.
        is_trajectory: Whether the setpoint is a JointTrajectory that ramps to the next command.

    Raises:
        KoopmanError: If the inputs are on several topics, a field has no specified value, or the length of an
            array is unknown.
    """

    def __init__(
        self,
        wiring: Wiring,
        mapping: Mapping[str, str] | None = None,
        constant_fields: Mapping[str, float] | None = None,
        array_lengths: Mapping[str, int] | None = None,
    ) -> None:
        fields = [wiring.get_message_field(name, mapping) for name in wiring.input_names]
        topics = sorted({field.topic for field in fields})
        if len(topics) > 1:
            raise KoopmanError(
                f"the inputs span the topics {format_names(topics)}; map them onto the fields of one topic"
            )
        message = fields[0]
        if array_lengths:
            message = message._replace(array_lengths={**(message.array_lengths or {}), **array_lengths})
        self.message_type = message.message_type
        self.input_paths = [field.path for field in fields]
        self.is_trajectory = all(path.startswith("positions.") for path in self.input_paths) and (
            self.message_type == JOINT_TRAJECTORY_TYPE
        )
        if self.message_type == CONTROLLER_STATE:
            raise KoopmanError(
                f"{message.topic} reports a controller's state, and {format_names(self.input_paths)} cannot "
                "be commanded; select its reference.positions as the inputs"
            )

        if self.is_trajectory:
            paths = list(message.logged_fields or self.input_paths)
        else:
            paths = _list_numeric_paths(message, self.input_paths)
        for path in self.input_paths:
            if path not in paths:
                raise KoopmanError(
                    f"{self.message_type} has no number at '{path}'; {format_suggestion(path, paths)}"
                )
        other_paths = [path for path in paths if path not in self.input_paths]
        constants = _select_constants(
            message, other_paths, wiring.constant_fields | dict(constant_fields or {})
        )
        unspecified_paths = [
            path
            for path in other_paths
            if path not in constants and get_quantity(message._replace(path=path)) is not Quantity.MOTION
        ]
        self.logged_constants = _select_logged_constants(message, unspecified_paths)
        constants |= self.logged_constants
        _reject_unspecified_fields(
            message, self.input_paths, [path for path in unspecified_paths if path not in constants]
        )
        self._constants = np.array([constants.get(path, 0.0) for path in other_paths])
        if self.is_trajectory:
            joint_names = tuple(path.partition(".")[2] for path in self.input_paths + other_paths)
            self._template = create_trajectory_template(joint_names, ("positions",), 2, wiring.dt)
        else:
            self._template = MessageTemplate(
                self.message_type, self.input_paths + other_paths, None, message.definition
            )

    def encode(self, stamp_ns: int, command: np.ndarray, next_command: np.ndarray | None = None) -> bytes:
        """Return the CDR payload that carries `command` (inputs,) with the stamp `stamp_ns`.

        A trajectory instead has a zero stamp, so that it starts on receipt and is never rejected as past.
        Its first point is `command` at time zero, which keeps the receiver from interpolating from the
        measured position. Its second is `next_command`, by default `command`, one period later.
        """
        if not self.is_trajectory:
            return self._template.pack(stamp_ns, np.concatenate([command, self._constants]))
        end_command = command if next_command is None else next_command
        return self._template.pack(
            0, np.concatenate([command, self._constants, end_command, self._constants])
        )


def _list_numeric_paths(message: MessageField, input_paths: Sequence[str]) -> list[str]:
    """Return the path of every numeric field in the smallest message that contains the inputs."""
    if message.message_type != JOINT_STATE:
        types = parse_definition(message.message_type, message.definition)
        return list(_iterate_numeric_paths(message, types, (Nodetype.NAME, message.message_type), ""))
    # In a JointState, empty arrays and unlisted joints carry no command.
    arrays = [
        array
        for array in ("position", "velocity", "effort")
        if any(path.startswith(array) for path in input_paths)
    ]
    joints = dict.fromkeys(path.partition(".")[2] for path in input_paths if "." in path)
    if joints:
        return [f"{array}.{joint}" for array in arrays for joint in joints]
    return [f"{array}[{index}]" for array in arrays for index in range(_get_array_length(message, array))]


def _iterate_numeric_paths(
    message: MessageField, types: TypeDefinitions, description: FieldDesc, path: str
) -> Iterator[str]:
    """Yield the paths of the numeric fields within the field at `path`, whose type is `description`."""
    if description[0] == Nodetype.NAME:
        if description[1] not in _METADATA_TYPES and path != "stamp":
            for name, member in types[description[1]][1]:
                if not name.startswith("structure_needs"):  # the placeholder member of an empty type
                    member_path = f"{path}.{name}" if path else name
                    yield from _iterate_numeric_paths(message, types, member, member_path)
    elif description[0] == Nodetype.BASE:
        _check_not_string(message, description, path)
        yield path
    else:
        element, fixed_length = description[1]
        _check_not_string(message, element, path)
        length = fixed_length if description[0] == Nodetype.ARRAY else _get_array_length(message, path)
        for index in range(length):
            yield from _iterate_numeric_paths(message, types, element, f"{path}[{index}]")


def _check_not_string(message: MessageField, description: FieldDesc, path: str) -> None:
    if description[0] == Nodetype.BASE and description[1][0].endswith("string"):
        raise KoopmanError(
            f"the text field '{path}' of {message.message_type} cannot be filled in; "
            "use `mapping` to publish a JointState, and convert it in your own node"
        )


def _get_array_length(message: MessageField, path: str) -> int:
    if message.array_lengths is None:
        raise KoopmanError(
            f"the controller file does not store the length of {message.topic}.{path}; "
            f"design it again, or set `array_lengths` to {path}=LENGTH"
        )
    return message.array_lengths.get(path, 0)


def _select_constants(
    message: MessageField, paths: Sequence[str], constant_fields: Mapping[str, float]
) -> dict[str, float]:
    """Return the constants by field path. The keys of `constant_fields` are channel patterns."""
    channels = {f"/{message.topic.lstrip('/')}.{path}": path for path in paths}
    constants: dict[str, float] = {}
    for pattern, value in constant_fields.items():
        topic, separator, path = pattern.partition(".")
        # The pattern may begin with the logged namespace, which `message.topic` lacks.
        relative_pattern = topic.rpartition("/")[2] + separator + path
        matches = match_channels(pattern, channels) or match_channels(relative_pattern, channels)
        if not matches:
            hint = (
                format_suggestion(pattern, channels)
                if channels
                else "remove it, since every field is an input"
            )
            raise KoopmanError(f"'{pattern}' in `constant_fields` matches no field of the setpoint; {hint}")
        constants |= {channels[channel]: value for channel in matches}
    return constants


def _select_logged_constants(message: MessageField, paths: Sequence[str]) -> dict[str, float]:
    """Return the logged value of each of `paths` that was constant, if the message type is a custom one.

    The other fields of a standard type are positions or unnamed commands, whose logged value is only safe
    in the logged pose.
    """
    if message.message_type in get_standard_typestore().fielddefs:
        return {}
    logged_fields = message.logged_fields or {}
    return {path: value for path in paths if (value := logged_fields.get(path)) is not None}


def _reject_unspecified_fields(
    message: MessageField, input_paths: Sequence[str], unspecified: Sequence[str]
) -> None:
    """Raise a `KoopmanError` that explains why the fields `unspecified` have no value, if there are any."""
    checksums = list(filter(_CHECKSUM_FIELD.search, unspecified))
    if checksums:
        raise KoopmanError(
            f"{message.message_type} needs the checksum {format_names(checksums)}, which is computed for "
            "each message; use `mapping` to publish a JointState, and convert it in your own node"
        )
    input_arrays = {path.rpartition("[")[0] for path in input_paths if path.endswith("]")}
    elements = [
        path for path in unspecified if path.endswith("]") and path.rpartition("[")[0] in input_arrays
    ]
    if elements:
        omitted_names = format_names(f"{message.topic}.{path}" for path in elements)
        raise KoopmanError(
            f"the inputs omit {omitted_names}, but the whole array is published; "
            "select every element as an input, or give their values in `constant_fields`"
        )
    if unspecified:
        raise KoopmanError(
            f"{message.message_type} has fields that are not inputs: {format_names(unspecified)}; "
            "select them as inputs, or give their values in `constant_fields`"
        )
