"""Reads a bag's JointTrajectory topic as the position command at the time of each joint state."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from koopman_ros.bags.reader import BagReader
from koopman_ros.data.joint_trajectory import (
    JointMeasurement,
    JointTrajectory,
    TrajectoryControllerModel,
    create_joint_columns,
    decode_trajectory,
)
from koopman_ros.data.loading.channel_scan import TopicScanner, TopicStatistics
from koopman_ros.data.loading.default_states import COMMAND_TOPIC
from koopman_ros.data.loading.log_source import MessageBatch
from koopman_ros.data.plans import JOINT_TRAJECTORY_TYPE
from koopman_ros.errors import KoopmanError

_JOINT_STATE_TYPE = "sensor_msgs/msg/JointState"
_PREDICTION_TOPIC = re.compile(r"/(plan|forecast/\w+)$")  # this package's own trajectories are not commands


@dataclass(frozen=True)
class UnrolledTopic:
    """The channels "positions.JOINT" of a JointTrajectory topic.

    Attributes:
        state_topic: The JointState topic that measures the joints.
        fields: The field of each column of `positions`.
        positions: The command at each message of `state_topic`, (messages, joints). NaN if there is none.
        statistics: Those of the channels.
    """

    state_topic: str
    fields: list[str]
    positions: np.ndarray
    statistics: TopicStatistics


class UnrolledColumns:
    """Copies an `UnrolledTopic` into consecutive batches. `columns` is the output column of each field."""

    def __init__(self, unrolled: UnrolledTopic, columns: Mapping[str, int]) -> None:
        self.state_topic = unrolled.state_topic
        self._columns = list(columns.values())
        self._remaining = unrolled.positions[:, [unrolled.fields.index(field) for field in columns]]

    def fill_rows(self, values: np.ndarray, is_joint_state: np.ndarray) -> None:
        """Write the next commands into the rows of `values` that the mask `is_joint_state` selects."""
        rows = np.flatnonzero(is_joint_state)
        values[np.ix_(rows, self._columns)] = self._remaining[: len(rows)]
        self._remaining = self._remaining[len(rows) :]


class _LoggedTrajectory(NamedTuple):
    state_count: int  # the number of joint states that were received before it
    received_ns: int
    trajectory: JointTrajectory


def unroll_trajectories(bag: BagReader, topic: str, patterns: Sequence[str]) -> UnrolledTopic | None:
    """Interpolate the messages of `topic` as `joint_trajectory_controller` does.

    Returns:
        None if the topic's raw fields are to be read: it has another type, one of `patterns` names its
        `points`, or no JointState topic measures its joints.
    """
    is_command = bag.topics[topic].msgtype == JOINT_TRAJECTORY_TYPE and not _PREDICTION_TOPIC.search(topic)
    if not is_command or any(".points" in pattern for pattern in patterns):
        return None
    candidates = [name for name, info in bag.topics.items() if info.msgtype == _JOINT_STATE_TYPE]
    for state_topic in sorted(candidates, key=lambda name: _rank_state_topic(name, topic)):
        unrolled = _unroll_at_joint_states(bag, topic, state_topic)
        if unrolled:
            return unrolled
    return None


def _rank_state_topic(state_topic: str, topic: str) -> tuple[bool, bool, int]:
    """Prefer a sensor topic in a namespace that contains `topic`, and the innermost such namespace."""
    namespace = state_topic.rpartition("/")[0]
    return bool(COMMAND_TOPIC.search(state_topic)), not topic.startswith(f"{namespace}/"), -len(namespace)


def _unroll_at_joint_states(bag: BagReader, topic: str, state_topic: str) -> UnrolledTopic | None:
    logged: list[_LoggedTrajectory] = []
    errors: list[str] = []
    state_count = 0
    for message in bag.iterate_messages([state_topic, topic]):
        if message.topic.name == state_topic:
            state_count += 1
            continue
        try:
            logged.append(
                _LoggedTrajectory(state_count, message.received_ns, decode_trajectory(message.payload))
            )
        except KoopmanError as error:
            errors.append(str(error))
    joint_names = list(dict.fromkeys(name for entry in logged for name in entry.trajectory.joint_names))
    if not joint_names or not state_count:
        return None
    states = _read_joint_states(bag, state_topic, joint_names)
    is_measured = np.isfinite(states.values[:, : len(joint_names)]).all(axis=1)
    rows = np.flatnonzero(is_measured)
    if not len(rows):
        return None

    measured = MessageBatch(*(array[rows] for array in states))
    logged = [entry._replace(state_count=int(rows.searchsorted(entry.state_count))) for entry in logged]
    positions = np.full((len(is_measured), len(joint_names)), np.nan)
    positions[rows] = _interpolate_commands(logged, measured, joint_names, errors)
    fields = [f"positions.{name}" for name in joint_names]
    scanner = TopicScanner()
    scanner.add_batch(measured.stamps_ns, measured.received_ns, positions[rows])
    statistics = scanner.compute_statistics(topic, fields, flag_fields=())
    statistics.msgtype = JOINT_TRAJECTORY_TYPE
    statistics.damaged_count = len(errors)
    statistics.error = errors[-1] if errors else ""
    return UnrolledTopic(state_topic, fields, positions, statistics)


def _read_joint_states(bag: BagReader, topic: str, joint_names: Sequence[str]) -> MessageBatch:
    """Return the positions and then the velocities of `joint_names` in every message of `topic`."""
    decoder = bag.create_decoder(topic, create_joint_columns(joint_names))
    batches = []
    for block in bag.iterate_blocks([topic]):
        message_count = len(block.starts)
        stamps_ns = np.zeros(message_count, np.int64)
        values = np.full((message_count, len(decoder.columns)), np.nan)
        spans = np.column_stack([block.starts, block.sizes, np.arange(message_count)])
        decoder.decode_payloads(block.buffer, spans, stamps_ns, values)
        batches.append(MessageBatch(stamps_ns, block.received_ns, values))
    return MessageBatch(*map(np.concatenate, zip(*batches, strict=True)))


def _interpolate_commands(
    logged: Sequence[_LoggedTrajectory], states: MessageBatch, joint_names: list[str], errors: list[str]
) -> np.ndarray:
    """Return the command (states, joints) at each of `states`, and add the rejections to `errors`."""
    times_ns = np.where(states.stamps_ns > 0, states.stamps_ns, states.received_ns)
    positions = np.full((len(times_ns), len(joint_names)), np.nan)
    controller = TrajectoryControllerModel(joint_names)
    stops = [*(entry.state_count for entry in logged[1:]), len(times_ns)]
    for (start, received_ns, trajectory), stop in zip(logged, stops, strict=True):
        before, after = (
            JointMeasurement(int(times_ns[row]), int(states.received_ns[row]), states.values[row])
            for row in (max(start - 1, 0), min(start, len(times_ns) - 1))
        )
        try:
            controller.receive_trajectory(trajectory, received_ns, before, after)
        except KoopmanError as error:
            errors.append(str(error))
        positions[start:stop] = controller.sample(times_ns[start:stop], joint_names)[:, 0]
    return positions
