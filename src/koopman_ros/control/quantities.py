"""The physical quantity of a message field, as far as its message type defines it."""

import re
from enum import Enum

from rosbags.interfaces import Nodetype

from koopman_ros.control.wiring import CONTROLLER_STATE, JOINT_STATE, MessageField
from koopman_ros.data.plans import JOINT_TRAJECTORY_TYPE, POINT_ARRAYS
from koopman_ros.errors import KoopmanError
from koopman_ros.messages.definitions import parse_definition


class Quantity(Enum):
    """The classes of physical quantity that determine the default safe command."""

    POSITION = "position"  # zero is an arbitrary pose, so the safe command holds it
    MOTION = "motion"  # a velocity, acceleration or effort, whose safe command is zero
    UNKNOWN = "unknown"


_ALL_FIELDS = "*"
_POSITION_FIELDS = {
    JOINT_STATE: {"position"},
    JOINT_TRAJECTORY_TYPE: {"positions"},  # as it is unrolled
    "trajectory_msgs/msg/JointTrajectoryPoint": {"positions"},
    "geometry_msgs/msg/Pose": {_ALL_FIELDS},
    "geometry_msgs/msg/Pose2D": {_ALL_FIELDS},
    "geometry_msgs/msg/Transform": {_ALL_FIELDS},
    "ackermann_msgs/msg/AckermannDrive": {"steering_angle"},
    "control_msgs/msg/GripperCommand": {"position"},
    "unitree_go/msg/MotorCmd": {"q"},
    "unitree_hg/msg/MotorCmd": {"q"},
}
_MOTION_FIELDS = {
    JOINT_STATE: {"velocity", "effort"},
    "trajectory_msgs/msg/JointTrajectoryPoint": {"velocities", "accelerations", "effort"},
    "geometry_msgs/msg/Twist": {_ALL_FIELDS},
    "geometry_msgs/msg/Accel": {_ALL_FIELDS},
    "geometry_msgs/msg/Wrench": {_ALL_FIELDS},
    "ackermann_msgs/msg/AckermannDrive": {"speed", "acceleration", "jerk", "steering_angle_velocity"},
    "control_msgs/msg/JointJog": {"velocities"},
    "unitree_go/msg/MotorCmd": {"dq", "tau"},
    "unitree_hg/msg/MotorCmd": {"dq", "tau"},
}


def get_joint_name(field: MessageField, array: str = "position") -> str | None:
    """Return the joint whose `array`, "position" or "velocity", is in `field`; None for another field."""
    point_array = POINT_ARRAYS[array]
    prefixes = {
        JOINT_STATE: array,
        JOINT_TRAJECTORY_TYPE: point_array,
        CONTROLLER_STATE: rf"(?:feedback|actual)\.{point_array}",
    }
    if field.message_type not in prefixes:
        return None
    match = re.fullmatch(rf"{prefixes[field.message_type]}\.(.+)", field.path)
    return match[1] if match else None


def get_quantity(field: MessageField) -> Quantity:
    """Return the quantity that the outermost known message type along `field.path` assigns to the field.

    Topic names and joint names are never interpreted.
    """
    message_type = field.message_type
    path = field.path
    while match := re.match(r"\.?(\w+)(.*)", path):
        name, path = match.groups()
        if _POSITION_FIELDS.get(message_type, set()) & {name, _ALL_FIELDS}:
            return Quantity.POSITION
        if _MOTION_FIELDS.get(message_type, set()) & {name, _ALL_FIELDS}:
            return Quantity.MOTION
        try:
            types = parse_definition(field.message_type, field.definition)
            description = dict(types[message_type][1])[name]
        except (KoopmanError, KeyError):
            break
        if description[0] == Nodetype.ARRAY or description[0] == Nodetype.SEQUENCE:
            description = description[1][0]  # the element type
            path = re.sub(r"^(\[\d+\]|\.[^.]+)", "", path)
        if description[0] != Nodetype.NAME:
            break
        message_type = description[1]
    return Quantity.UNKNOWN
