"""The channels that make up a robot's pose."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from koopman_ros.data.channel_names import ChannelPath

# The fields of Odometry, PoseWithCovarianceStamped and PoseStamped.
_POSE_FIELD = re.compile(r"(?:pose\.)?pose\.(position|orientation)\.([xyzw])")


class PoseChannels(NamedTuple):
    """The components of one pose that are channels."""

    topic: str
    position_names: dict[str, str]  # by axis; it has x and y
    orientation_names: dict[str, str]  # by quaternion component


def find_pose_channels(channel_paths: Mapping[str, ChannelPath]) -> PoseChannels | None:
    """Return the first pose whose x and y are among the channels, given by name, or None."""
    poses: dict[str, PoseChannels] = {}
    for name, (topic, field) in channel_paths.items():
        if match := _POSE_FIELD.fullmatch(field):
            pose = poses.setdefault(topic, PoseChannels(topic, {}, {}))
            (pose.position_names if match[1] == "position" else pose.orientation_names)[match[2]] = name
    return next((pose for pose in poses.values() if pose.position_names.keys() >= {"x", "y"}), None)
