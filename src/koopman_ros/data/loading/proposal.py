"""The states and inputs that `koopman inspect` proposes, with its reasons."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from koopman_ros.data.dataset import Dataset
from koopman_ros.data.loading.channel_matching import group_channels
from koopman_ros.data.loading.channel_selection import ChannelSelection
from koopman_ros.data.loading.default_states import COMMAND_TOPIC, INFRASTRUCTURE_TYPE, METADATA_FIELD
from koopman_ros.data.loading.input_causality import MAX_CHANNEL_COUNT, find_leading_channels
from koopman_ros.data.loading.input_names import find_named_inputs
from koopman_ros.data.loading.log_source import LogSource
from koopman_ros.data.patterns import compress_to_patterns
from koopman_ros.errors import KoopmanError, format_names
from koopman_ros.tables.column_names import is_measurement_name

_MIN_TRAVEL = 0.05  # [m] in x or y, below which a robot is not mobile
_MAX_TESTED_ROW_COUNT = 200_000  # of each episode
_SENSOR_TYPE = re.compile(r"(sensor|nav)_msgs/")
_WHEEL_JOINT = re.compile(r"wheel|caster", re.IGNORECASE)
_LATER_TRAJECTORY_FIELD = re.compile(r"points\[[1-9]|time_from_start")


class Proposal(NamedTuple):
    """Channels to train on."""

    state_names: list[str]
    input_names: list[str]
    reasons: list[str]  # sentences


def propose_channels(
    default: ChannelSelection, read_dataset: Callable[[ChannelSelection], Dataset]
) -> Proposal:
    """Add inputs to the `default` selection, and the pose of a mobile robot.

    Args:
        default: The default selection of logs whose channels have all been scanned.
        read_dataset: Reads a selection.
    """
    state_names = default.state_names
    if default.input_names or not default.requires_variation:
        selections = filter(None, (source.get_default_selection() for source in default.sources))
        reasons = _describe_inputs(dict.fromkeys(default.input_names, next(selections).input_reason), default)
        return Proposal(state_names, default.input_names, reasons)

    reasons = []
    if motion_names := select_pose_and_twist(default.sources):
        kept_names = [
            name for name in state_names if name not in motion_names and not _WHEEL_JOINT.search(name)
        ]
        state_names = motion_names + kept_names
        reasons.append("The robot is mobile, so the states include the pose and the twist of its odometry.")
    message_types = _list_input_candidates(default)
    inputs, controller_names = find_named_inputs(message_types)
    inputs = _select_one_twist_topic(inputs, message_types)
    if not inputs:
        leading_names = _find_leading_names(default, message_types, read_dataset)
        inputs = dict.fromkeys(leading_names, "leading the other channels, which do not explain it")
    if inputs and not _covers_motion(replace(default, state_names=state_names), list(inputs), read_dataset):
        topics = format_names(dict.fromkeys(name.partition(".")[0] for name in inputs))
        reasons.append(
            f"Not inputs: {topics}, whose messages do not cover the time in which the robot moves."
        )
        return Proposal(state_names, [], reasons)
    remaining_names = [name for name in state_names if name not in inputs and name not in controller_names]
    if not remaining_names:
        return Proposal(state_names, [], reasons)
    reasons += _describe_inputs(inputs, default)
    if excluded_names := [name for name in controller_names if name in state_names]:
        reasons.append(
            f"Not states: {format_names(excluded_names, 8)}, as a controller's references or terms."
        )
    return Proposal(remaining_names, list(inputs), reasons)


def _covers_motion(
    selection: ChannelSelection, input_names: list[str], read_dataset: Callable[[ChannelSelection], Dataset]
) -> bool:
    """Return whether the rows that have all inputs contain a tenth of the variation of most states."""
    channels = group_channels(selection.sources)
    topics = {channels[name][0].topic for name in selection.state_names}
    if all(channels[name][0].topic in topics for name in input_names):
        return True
    fixed = replace(selection, input_names=[], notes=[], requires_variation=False)
    try:
        full_ranges, ranges = (
            np.max([np.ptp(episode.states, axis=0) for episode in read_dataset(part).episodes], axis=0)
            for part in (fixed, replace(fixed, input_names=input_names))
        )
    except KoopmanError:
        return False
    return bool(2 * (ranges < 0.1 * full_ranges).sum() <= np.count_nonzero(full_ranges))


def _describe_inputs(reasons: dict[str, str], selection: ChannelSelection) -> list[str]:
    all_names = list(group_channels(selection.sources))
    sentences = []
    for reason in dict.fromkeys(reasons.values()):
        patterns = compress_to_patterns([name for name in reasons if reasons[name] == reason], all_names)
        sentences.append(f"Input: {format_names(patterns, 8)}, {reason}.")
    return sentences


def select_pose_and_twist(sources: Sequence[LogSource]) -> list[str]:
    """Return the planar position, the orientation and the other varying motion of a moving odometry topic."""
    channels = group_channels(sources)
    topic_types = sources[0].topic_types
    for topic in sorted(topic_types, key=len):
        if topic_types[topic] != "nav_msgs/msg/Odometry" or COMMAND_TOPIC.search(topic):
            continue
        ranges = {
            name: max(channel.value_range for channel in statistics)
            for name, statistics in channels.items()
            if name.startswith((f"{topic}.pose.pose.", f"{topic}.twist.twist."))
            and sum(bool(channel.value_count) for channel in statistics) == len(sources)
        }
        position_names = [f"{topic}.pose.pose.position.{axis}" for axis in "xy"]
        if max(ranges.get(name, 0.0) for name in position_names) > _MIN_TRAVEL:
            return [
                name for name in ranges if ranges[name] or name in position_names or ".orientation." in name
            ]
    return []


def _list_input_candidates(selection: ChannelSelection) -> dict[str, str]:
    """Return the message type of each channel that varies, is in every log, and is not from a sensor."""
    topic_types = selection.sources[0].topic_types
    if not topic_types:
        return dict.fromkeys(selection.state_names, "")
    candidates = {}
    for name, statistics in group_channels(selection.sources).items():
        topic = statistics[0].topic
        field = statistics[0].field
        msgtype = topic_types.get(topic, "")
        is_sensor = _SENSOR_TYPE.match(msgtype) and not COMMAND_TOPIC.search(topic)
        is_metadata = METADATA_FIELD.search(field) or _LATER_TRAJECTORY_FIELD.search(field)
        is_complete = sum(bool(channel.value_count) for channel in statistics) == len(selection.sources)
        is_varying = any(channel.value_range for channel in statistics)
        if (
            is_complete
            and is_varying
            and not (is_sensor or is_metadata or INFRASTRUCTURE_TYPE.match(msgtype))
        ):
            candidates[name] = msgtype
    return candidates


def _select_one_twist_topic(inputs: dict[str, str], message_types: dict[str, str]) -> dict[str, str]:
    """Of a chain such as cmd_vel_nav, cmd_vel_smoothed and cmd_vel, keep the shortest topic name."""
    topics = {name: name.partition(".")[0] for name in inputs if "/msg/Twist" in message_types[name]}
    final_topic = min(
        topics.values(), key=lambda topic: (not COMMAND_TOPIC.search(topic), len(topic)), default=""
    )
    return {name: reason for name, reason in inputs.items() if topics.get(name, final_topic) == final_topic}


def _find_leading_names(
    selection: ChannelSelection,
    message_types: dict[str, str],
    read_dataset: Callable[[ChannelSelection], Dataset],
) -> list[str]:
    """Test the candidates that are not named like a measurement, and are not parts of large messages."""
    candidates = [
        name
        for name, msgtype in message_types.items()
        if not is_measurement_name(name)
        and (name in selection.state_names or msgtype.startswith("std_msgs/"))
    ]
    other_names = [name for name in candidates if name not in selection.state_names]
    if not candidates or len(selection.state_names) + len(other_names) > MAX_CHANNEL_COUNT:
        return []
    try:
        data = read_dataset(replace(selection, input_names=other_names, notes=[]))
    except KoopmanError:
        return []
    names = data.state_names + data.input_names
    episodes = [
        np.hstack([episode.states[:_MAX_TESTED_ROW_COUNT], episode.inputs[:_MAX_TESTED_ROW_COUNT]])
        for episode in data.episodes
    ]
    indices = find_leading_channels(episodes, [names.index(name) for name in candidates if name in names])
    return [names[index] for index in indices]
