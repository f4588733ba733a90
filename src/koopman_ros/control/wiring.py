"""The channels that a controller reads and writes, and the message fields that carry them."""

import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Self

from koopman_ros.data.channel_names import find_common_namespace, split_channel
from koopman_ros.data.plans import JOINT_TRAJECTORY_TYPE
from koopman_ros.data.schema import ChannelSchema
from koopman_ros.type_aliases import JsonObject

JOINT_STATE = "sensor_msgs/msg/JointState"
FLOAT_ARRAY = "std_msgs/msg/Float64MultiArray"
TWIST_TYPES = ("geometry_msgs/msg/Twist", "geometry_msgs/msg/TwistStamped")
CONTROLLER_STATE = "control_msgs/msg/JointTrajectoryControllerState"
# The command types of ros2_control. Their receivers hold a position, or stop, while nothing is published.
ROS2_CONTROL_TYPES = (JOINT_TRAJECTORY_TYPE, FLOAT_ARRAY, *TWIST_TYPES)
DEFAULT_OUTPUT_TOPIC = "setpoint"

SafeAction = Literal["zero", "hold"] | float
SafeCommandSetting = Literal["auto", "zero", "hold"] | dict[str, SafeAction]


class MessageField(NamedTuple):
    """A numeric field of the messages on a topic."""

    topic: str  # relative to the logged namespace, unless a mapping gives an absolute name
    path: str  # such as "position.knee" or "data[2]"
    message_type: str
    definition: str | None  # None for a standard or an installed type
    array_lengths: Mapping[str, int] | None  # as logged, by field path; None if they were not stored
    logged_fields: Mapping[str, float | None] | None = None  # of an input's topic; None for one that varied


@dataclass(frozen=True)
class Wiring:
    """The sensors, inputs and input limits of a controller, in the units of the training data.

    Attributes:
        schema: The channels of the training data that the controller uses. As in a `Dataset`,
            `schema.input_names` lists the commanded inputs and then the measured disturbances.
        low: The lower limit of each commanded input.
        high: The upper limit of each commanded input.
        idle_command: The command that is assumed to act before the first one is computed.
        safe_command: The setting from which `resolve_safe_command` derives the safe command.
        constant_fields: By channel pattern, the values of the setpoint fields that are not inputs.
        feedback_sensors: By input name, the sensor that tracks that input with unit gain.
        log_statistics: The result of `LogStatistics.to_json`. None in a format 1 file.
        offline_safe_command: By input name, what `Controller.command` returns if the safe command is
            undefined. It is never published.
        output_topic: The topic on which the robot takes commands, relative to the logged namespace.
        waits_for_reference: Whether the node ignores the design's reference, and waits for one. It always
            does so if an input is a position.
        holding_offsets: By position input, the coefficients of [1, sensors] that give the command minus
            the position at rest, such as a servo's deflection under gravity.
    """

    schema: ChannelSchema
    low: list[float]
    high: list[float]
    idle_command: list[float]
    safe_command: SafeCommandSetting = "auto"
    constant_fields: dict[str, float] = field(default_factory=dict)
    feedback_sensors: dict[str, str] = field(default_factory=dict)
    log_statistics: JsonObject | None = None
    offline_safe_command: dict[str, SafeAction] = field(default_factory=dict)
    output_topic: str = DEFAULT_OUTPUT_TOPIC
    waits_for_reference: bool = False
    holding_offsets: dict[str, list[float]] = field(default_factory=dict)

    @property
    def dt(self) -> float:
        """The control period [s]."""
        return self.schema.dt

    @property
    def sensor_names(self) -> list[str]:
        """The entries of a measurement: the states, then the measured disturbances."""
        return self.schema.state_names + self.schema.disturbance_names

    @property
    def input_names(self) -> list[str]:
        """The entries of a command: the inputs of `schema` that are not disturbances."""
        return get_command_names(self.schema)

    def get_message_field(self, name: str, mapping: Mapping[str, str] | None = None) -> MessageField:
        """Return the message field that carries a channel.

        Args:
            name: The name of a sensor or an input.
            mapping: {channel: "TOPIC.FIELD"}, for channels that use another field than in the logs.

        Returns:
            The field. The message type of a topic that was not logged is JointState. An input that was
            logged from a `controller_state` is carried by that controller's `joint_trajectory`.
        """
        topics = self.schema.sampling.get("topics", {})
        namespace = self.schema.sampling.get("namespace")
        if namespace is None:
            channels = [channel for channel in self.sensor_names + self.input_names if channel[:1] == "/"]
            namespace = find_common_namespace(split_channel(channel).topic for channel in channels)
        source = (mapping or {}).get(name, name.removeprefix(f"{namespace}/"))
        topic, path = split_channel(source)
        topic_info = topics.get(topic) or topics.get(topic.removeprefix(f"{namespace}/"), {})
        message_field = MessageField(
            topic=topic,
            path=path,
            message_type=topic_info.get("type", JOINT_STATE),
            definition=topic_info.get("definition"),
            array_lengths=topic_info.get("array_lengths"),
            logged_fields=topic_info.get("fields"),
        )
        if message_field.message_type == CONTROLLER_STATE and name in self.input_names:
            return _convert_to_trajectory_field(message_field)
        return message_field

    def get_output_topic(self, mapping: Mapping[str, str]) -> str:
        """Return `output_topic`, or the default topic if `mapping` moves an input to another field."""
        return self.output_topic if mapping.keys().isdisjoint(self.input_names) else DEFAULT_OUTPUT_TOPIC

    def to_json(self) -> JsonObject:
        """Return the "wiring" entry of a controller file. The keys are part of the file format."""
        return {
            "dt": self.dt,
            "sensor_names": self.sensor_names,
            "input_names": self.input_names,
            "low": self.low,
            "high": self.high,
            "idle": self.idle_command,
            "safe_command": self.safe_command,
            "angle_names": self.schema.angle_names,
            "quaternion_names": self.schema.quaternion_names,
            "sampling": self.schema.sampling,
            "disturbance_names": self.schema.disturbance_names,
            "constant_fields": self.constant_fields,
            "feedback_sensors": self.feedback_sensors,
            "log_statistics": self.log_statistics,
            "offline_safe_command": self.offline_safe_command,
            "output_topic": self.output_topic,
            "waits_for_reference": self.waits_for_reference,
            "holding_offsets": self.holding_offsets,
        }

    @classmethod
    def from_json(cls, values: JsonObject) -> Self:
        """Invert `to_json`. Keys that a format 1 file lacks take their defaults."""
        disturbance_names = values.get("disturbance_names", [])
        schema = ChannelSchema(
            dt=values["dt"],
            state_names=[name for name in values["sensor_names"] if name not in disturbance_names],
            input_names=values["input_names"] + disturbance_names,
            disturbance_names=disturbance_names,
            angle_names=values.get("angle_names", []),
            quaternion_names=values.get("quaternion_names", []),
            sampling=values.get("sampling", {}),
        )
        return cls(
            schema=schema,
            low=values["low"],
            high=values["high"],
            idle_command=values["idle"],
            safe_command=values.get("safe_command", "auto"),
            constant_fields=values.get("constant_fields", {}),
            feedback_sensors=values.get("feedback_sensors", {}),
            log_statistics=values.get("log_statistics"),
            offline_safe_command=values.get("offline_safe_command", {}),
            output_topic=values.get("output_topic", DEFAULT_OUTPUT_TOPIC),
            waits_for_reference=values.get("waits_for_reference", False),
            holding_offsets=values.get("holding_offsets", {}),
        )


def _convert_to_trajectory_field(state_field: MessageField) -> MessageField:
    """Return the command that a `controller_state` reports in `state_field`, if that is a position."""
    match = re.fullmatch(r"(reference|desired|output)\.(positions\..+)", state_field.path)
    if not match:
        return state_field
    logged_fields = {
        path.partition(".")[2]: value
        for path, value in (state_field.logged_fields or {}).items()
        if path.startswith(f"{match[1]}.positions.")
    }
    topic = posixpath.join(posixpath.dirname(state_field.topic), "joint_trajectory")
    return MessageField(topic, match[2], JOINT_TRAJECTORY_TYPE, None, {}, logged_fields)


def get_command_names(schema: ChannelSchema) -> list[str]:
    """Return the inputs of `schema` that are not disturbances."""
    return [name for name in schema.input_names if name not in schema.disturbance_names]
