"""Channel names, which have the form TOPIC.FIELD, and their ROS namespaces."""

import re
from collections.abc import Iterable, Sequence
from posixpath import commonpath
from typing import NamedTuple


class ChannelPath(NamedTuple):
    """The topic of a channel, and the path of its field in the message."""

    topic: str
    field: str


def split_channel(name: str) -> ChannelPath:
    """Split a channel name at its first dot. The field is empty if there is no dot."""
    topic, _, field = name.partition(".")
    return ChannelPath(topic, field)


def find_common_namespace(topics: Iterable[str]) -> str:
    """Return the longest namespace that contains all `topics`, or "" for the root namespace.

    For example, the result is "/robot" for /robot/imu and /robot/arm/joint_states.
    """
    namespaces = [topic.rpartition("/")[0] or "/" for topic in topics]
    return commonpath(namespaces or ["/"]).rstrip("/")


def strip_common_namespace(channel_names: Sequence[str]) -> list[str]:
    """Remove the namespace prefix that all `channel_names` share, such as /robot from /robot/imu.x."""
    names = list(channel_names)
    while names:
        prefix = re.match(r"/[^/.]+(?=/)", names[0])
        if not prefix or not all(name.startswith(f"{prefix[0]}/") for name in names):
            break
        names = [name.removeprefix(prefix[0]) for name in names]
    return names
