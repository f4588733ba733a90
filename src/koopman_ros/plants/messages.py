"""Serializes a plant's samples as ROS messages. The plant node and `collect` produce identical bytes."""

import json
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from koopman_ros.data.plans import POINT_ARRAYS, create_trajectory_template
from koopman_ros.messages.encoder import MessageTemplate
from koopman_ros.plants.base import Plant
from koopman_ros.type_aliases import JsonObject

JOINT_STATE_TYPE = "sensor_msgs/msg/JointState"
STRING_TYPE = "std_msgs/msg/String"


class _TopicEncoding(NamedTuple):
    template: MessageTemplate
    channel_indices: np.ndarray  # of the template's fields in a measurement


class MeasurementSerializer:
    """Splits a plant's measurement vector into one serialized message per topic."""

    def __init__(self, plant: Plant) -> None:
        self._encodings: dict[str, _TopicEncoding] = {}
        for topic, msgtype in plant.topics.items():
            prefix = f"{topic}."
            indices = [index for index, channel in enumerate(plant.channels) if channel.startswith(prefix)]
            fields = [plant.channels[index].removeprefix(prefix) for index in indices]
            template = MessageTemplate(msgtype, fields, plant.fixed_content.get(topic))
            self._encodings[topic] = _TopicEncoding(template, np.array(indices))

    def serialize_measurement(self, stamp_ns: int, measurement: np.ndarray) -> dict[str, bytes]:
        """Return each topic's payload for one result of `Plant.measure`."""
        return {
            topic: encoding.template.pack(stamp_ns, measurement[encoding.channel_indices])
            for topic, encoding in self._encodings.items()
        }


def get_recorded_topics(plant: Plant) -> dict[str, str]:
    """Return the message type of each topic in an episode's bag."""
    return {"episode": STRING_TYPE, **plant.topics, "command": JOINT_STATE_TYPE}


def create_command_template(actuators: Sequence[str], field: str) -> MessageTemplate:
    """Create the JointState template of the `setpoint` and `command` topics.

    Args:
        actuators: The joint names.
        field: The JointState field that carries the values: "position" or "effort".
    """
    return MessageTemplate(JOINT_STATE_TYPE, [f"{field}.{actuator}" for actuator in actuators])


def create_plan_template(actuators: Sequence[str], field: str, steps: int, dt: float) -> MessageTemplate:
    """Create the JointTrajectory template of the `plan` topic.

    The template packs a flattened (steps, actuators) array, whose first row applies at the header stamp.

    Args:
        actuators: The joint names.
        field: The JointState field that corresponds to the values: "position" or "effort".
        steps: The number of trajectory points.
        dt: The interval between points [s].
    """
    return create_trajectory_template(tuple(actuators), (POINT_ARRAYS[field],), steps, dt)


def serialize_description(description: JsonObject) -> bytes:
    """Return the payload of the `episode` topic: `description` as JSON in a String message."""
    return MessageTemplate(STRING_TYPE, content={"data": json.dumps(description, allow_nan=False)}).pack()
