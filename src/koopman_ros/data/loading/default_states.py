"""Heuristics that select the states if the user specifies none."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from koopman_ros.data.loading.channel_matching import find_decoding_error, group_channels
from koopman_ros.data.loading.channel_scan import ChannelStatistics
from koopman_ros.data.loading.log_source import LogSource
from koopman_ros.errors import KoopmanError, format_names

# A joint whose position and velocity vary by less than this shows only a physics solver's noise.
STATIONARY_RANGE = 1e-4
COMMAND_TOPIC = re.compile(r"cmd|command|setpoint|target|desired|reference", re.IGNORECASE)

_JOINT_STATE_TYPE = "sensor_msgs/msg/JointState"
_JOINT_MOTION_FIELD = re.compile(r"(?:position|velocity)\.?(?P<joint>.*)", re.DOTALL)
_BODY_MOTION_PREFIXES = {
    "nav_msgs/msg/Odometry": ("twist.twist.",),
    "sensor_msgs/msg/Imu": ("angular_velocity.", "linear_acceleration."),
}
INFRASTRUCTURE_TYPE = re.compile(
    r"(rcl_interfaces|rosgraph_msgs|(diagnostic|tf2|lifecycle|visualization)_msgs|rosbag2_\w+)/"
)
METADATA_FIELD = re.compile(r"covariance|\.(sec|nanosec)$|(^|\.)(time_?stamp\w*|tick|seq|crc|checksum)$")


def select_varying_candidates(sources: Sequence[LogSource], notes: list[str]) -> list[str]:
    """Return the candidate states that vary, from the default selection of the first source of each file.

    Raises:
        KoopmanError: If all candidates are constant.
    """
    names_by_path: dict[Path, list[str]] = {}
    for source in sources:
        default = None if source.path in names_by_path else source.get_default_selection()
        if default and default.drop_constant_states:
            names_by_path[source.path] = default.states
    candidates = list(dict.fromkeys(name for names in names_by_path.values() for name in names))
    for source in sources:
        source.scan_channels(candidates)
    channels = group_channels(sources)
    varying = [name for name in candidates if _compute_max_range(channels.get(name, []))]
    varying = complete_quaternions(varying, sources, candidates)
    if not varying:
        raise KoopmanError(f"no column of {sources[0].name} varies; give a log with a non-constant column")
    constant = [name for name in candidates if name not in varying]
    if constant:
        notes.append(f"Excluded {format_names(constant)}, which are constant.")
    return varying


def select_states_by_type(
    sources: Sequence[LogSource], input_names: Collection[str], notes: list[str]
) -> list[str]:
    """Return the moving joints, or else the body's motion, or else the fields of the most frequent topic.

    Raises:
        KoopmanError: If no numeric field other than `input_names` varies.
    """
    topic_types = {topic: msgtype for source in sources for topic, msgtype in source.topic_types.items()}
    sensor_types = {
        topic: msgtype for topic, msgtype in topic_types.items() if not COMMAND_TOPIC.search(topic)
    }
    joint_topics = [topic for topic, msgtype in sensor_types.items() if msgtype == _JOINT_STATE_TYPE]
    standard_joint_topics = [topic for topic in joint_topics if topic.endswith("/joint_states")]
    states = (
        _select_moving_joints(sources, standard_joint_topics, input_names, notes)
        or _select_moving_joints(sources, joint_topics, input_names, notes)
        or _select_body_motion(sources, sensor_types, input_names)
        or _select_most_frequent_topic(sources, topic_types, input_names)
    )
    if not states:
        raise KoopmanError(_describe_missing_states(sources, topic_types))
    return states


def complete_quaternions(
    selected: Iterable[str], sources: Sequence[LogSource], ordered_names: Iterable[str]
) -> list[str]:
    """Add the other components of each partly selected quaternion, which sign correction requires.

    The result is a subsequence of `ordered_names`.
    """
    names = set(selected)
    for source in sources:
        for topic in source.topics.values():
            for group in topic.quaternions:
                if names.intersection(group):
                    names.update(group)
    return [name for name in ordered_names if name in names]


def _compute_max_range(channels: Sequence[ChannelStatistics]) -> float:
    """Return the largest range of a channel within any one log."""
    return max((channel.value_range for channel in channels), default=0.0)


def _scan_varying_channels(
    sources: Sequence[LogSource], topics: Sequence[str], input_names: Collection[str]
) -> dict[str, list[ChannelStatistics]]:
    """Scan `topics`, and return those of their channels that vary and are not inputs."""
    for source in sources:
        source.scan_channels(topics)
    return {
        name: channels
        for name, channels in group_channels(sources).items()
        if channels[0].topic in topics and name not in input_names and _compute_max_range(channels)
    }


def _select_moving_joints(
    sources: Sequence[LogSource], topics: Sequence[str], input_names: Collection[str], notes: list[str]
) -> list[str]:
    """Return the positions, then the velocities, of the joints on `topics` that are not stationary."""
    varying = _scan_varying_channels(sources, topics, input_names)
    joints_by_channel = {}  # the topic and the joint name of each position and velocity
    for name, channels in group_channels(sources).items():
        match = _JOINT_MOTION_FIELD.match(channels[0].field)
        if match and channels[0].topic in topics:
            joints_by_channel[name] = (channels[0].topic, match["joint"])
    candidates = [name for name in varying if name in joints_by_channel]
    moving_joints = {
        joints_by_channel[name] for name in candidates if _compute_max_range(varying[name]) > STATIONARY_RANGE
    }
    if not moving_joints:
        return []
    all_joints = dict.fromkeys(joints_by_channel.values())
    stationary_joints = [joint for topic, joint in all_joints if (topic, joint) not in moving_joints]
    if stationary_joints:
        notes.append(f"Excluded the stationary joints: {format_names(stationary_joints)}.")
    states = [name for name in candidates if joints_by_channel[name] in moving_joints]
    return sorted(states, key=lambda name: ".velocity" in name)


def _select_body_motion(
    sources: Sequence[LogSource], sensor_types: Mapping[str, str], input_names: Collection[str]
) -> list[str]:
    """Return the varying motion fields of one odometry topic and one IMU topic, preferring short names."""
    states = []
    for body_type, prefixes in _BODY_MOTION_PREFIXES.items():
        topics = [topic for topic, msgtype in sensor_types.items() if msgtype == body_type]
        for topic in sorted(topics, key=len):
            varying = _scan_varying_channels(sources, [topic], input_names)
            names = [name for name, channels in varying.items() if channels[0].field.startswith(prefixes)]
            if names:
                states += names
                break
    return states


def _select_most_frequent_topic(
    sources: Sequence[LogSource], topic_types: Mapping[str, str], input_names: Collection[str]
) -> list[str]:
    """Return the varying fields of the topic with the most messages, preferring sensors to commands."""
    topics = [topic for topic, msgtype in topic_types.items() if not INFRASTRUCTURE_TYPE.match(msgtype)]
    names_by_topic: dict[str, list[str]] = {}
    for name, channels in _scan_varying_channels(sources, topics, input_names).items():
        if not METADATA_FIELD.search(channels[0].field):
            names_by_topic.setdefault(channels[0].topic, []).append(name)
    if not names_by_topic:
        return []
    message_counts = {
        topic: sum(source.topics[topic].message_count for source in sources if topic in source.topics)
        for topic in names_by_topic
    }
    best_topic = max(
        names_by_topic, key=lambda topic: (not COMMAND_TOPIC.search(topic), message_counts[topic])
    )
    return complete_quaternions(names_by_topic[best_topic], sources, group_channels(sources))


def _describe_missing_states(sources: Sequence[LogSource], topic_types: Mapping[str, str]) -> str:
    """Return the error message for logs in which no default state was found."""
    topics = [topic for source in sources for topic in source.topics.values() if topic.message_count]
    error = find_decoding_error(topics)
    if error:
        return error
    if any(topic.channels and not INFRASTRUCTURE_TYPE.match(topic.msgtype) for topic in topics):
        return f"no numeric field in {sources[0].name} varies; give a log with a non-constant field"
    if not topics and not any(map(INFRASTRUCTURE_TYPE.match, topic_types.values())):
        return f"{sources[0].name} contains no messages; record it again"
    type_names = format_names(sorted(set(topic_types.values())))
    return (
        f"{sources[0].name} has no numeric topic to model, only {type_names}; "
        "record joint states or other signals"
    )
