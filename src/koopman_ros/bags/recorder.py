"""Splitting a stream of raw messages into one bag per episode: the logger node's logic, without ROS."""

import json
import re
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from koopman_ros.bags.writer import BagWriter
from koopman_ros.errors import KoopmanError
from koopman_ros.io.files import PathLike, check_output_path
from koopman_ros.messages.definitions import find_installed_definition
from koopman_ros.messages.layout import MessageLayout

# Topics arrive in any order, so a message is buffered this long in case its episode is announced after it.
HOLD_NS = 300_000_000
# A bag stays open this long after its episode ends, for messages that arrive late.
GRACE_NS = 1_000_000_000

# The messages of a latched topic are copied into each new bag. A topic with more than this is treated as
# a stream instead: ros2_control publishes even joint states as transient local.
_MAX_LATCHED_MESSAGE_COUNT = 16
_STRING_CONTENT_OFFSET = 8  # in a std_msgs/String payload: after the CDR header and the length
_STAMP_BYTES = 8


class RecordedTopic(NamedTuple):
    """A topic to record, with the QoS that its publishers offer."""

    name: str
    msgtype: str
    latched: bool = False
    reliable: bool = True


class _Message(NamedTuple):
    topic: RecordedTopic
    received_ns: int
    payload: bytes


@dataclass
class _Episode:
    """An episode whose bag is not finished yet."""

    opened_ns: int  # receive time
    closed_ns: int | None = None  # receive time
    start_stamp_ns: int | None = None  # the stamp range, if a plant announced it
    end_stamp_ns: int | None = None
    writer: BagWriter | None = None  # created with the first message, so that no bag is empty
    pending_announcements: list[_Message] = field(default_factory=list)

    def is_closed_at(self, received_ns: int) -> bool:
        return self.closed_ns is not None and received_ns >= self.closed_ns

    def accepts_stamp(self, stamp_ns: int, received_ns: int) -> bool:
        """Return whether a message belongs to the announced stamp range. A `stamp_ns` of 0 never does."""
        if not stamp_ns or self.start_stamp_ns is None:
            return False
        if not self.start_stamp_ns <= stamp_ns <= (self.end_stamp_ns or stamp_ns):
            return False
        # An episode closed without an announced end was interrupted by `stop_episode` or a plant restart.
        is_interrupted = self.end_stamp_ns is None and self.is_closed_at(received_ns)
        return not is_interrupted and received_ns >= self.opened_ns - GRACE_NS


class Recorder:
    """Writes the bags episode_00000, episode_00001, ..., numbered after those that already exist.

    An episode lasts from `start_episode` to `stop_episode`, or between a plant's announcements of its start
    and end. All time arguments are receive times [ns].

    Args:
        output_directory: The parent directory of the bags.
        max_bag_count: The maximum number of bags to create, or None for no limit.

    Attributes:
        first_bag_index: The index of the first bag that this recorder created; None before that.
        written_count: The number of messages written.
        outside_episode_count: The number of unlatched messages dropped because no bag accepted them.

    Raises:
        KoopmanError: `output_directory` is itself a bag, or is not writable.
    """

    def __init__(self, output_directory: PathLike, max_bag_count: int | None = None) -> None:
        self.output_directory = Path(output_directory).expanduser()
        if (self.output_directory / "metadata.yaml").exists():
            raise KoopmanError(
                f"{self.output_directory} is a bag already; give a parent directory for new bags"
            )
        check_output_path(self._get_bag_directory(self._find_next_bag_index()))
        self.first_bag_index: int | None = None
        self.written_count = 0
        self.outside_episode_count = 0
        self._remaining_bag_count = max_bag_count
        self._episodes: list[_Episode] = []
        self._buffered_messages: deque[_Message] = deque()
        self._latched_payloads: dict[RecordedTopic, list[bytes]] = {}
        self._layouts: dict[RecordedTopic, MessageLayout | None] = {}
        self._is_stopped = False
        self._last_flush_ns = 0

    @property
    def is_recording(self) -> bool:
        """Whether an episode is running."""
        return any(episode.closed_ns is None for episode in self._episodes)

    def start_episode(self, now_ns: int) -> None:
        """End the running episode, if any, and start a new one."""
        self.stop_episode(now_ns)
        self._is_stopped = False
        self._episodes.append(_Episode(now_ns))

    def stop_episode(self, now_ns: int) -> None:
        """End the running episode, and ignore announcements until `start_episode`."""
        self._is_stopped = True
        for episode in self._episodes:
            if episode.closed_ns is None:
                episode.closed_ns = now_ns

    def recover_bags(self, first_index: int) -> list[Path]:
        """Return a previous recorder's bags from `first_index` on, and count them towards the limit."""
        end_index = self._find_next_bag_index() if self.first_bag_index is None else self.first_bag_index
        directories = map(self._get_bag_directory, range(first_index, end_index))
        bags = [directory for directory in directories if directory.exists()]
        self._count_bags(len(bags))
        return bags

    def add_message(self, topic: RecordedTopic, received_ns: int, payload: bytes) -> None:
        """Buffer a message until a later `flush`."""
        self._buffered_messages.append(_Message(topic, received_ns, payload))

    def add_announcement(self, topic: RecordedTopic, received_ns: int, payload: bytes) -> None:
        """Process a message of a plant's `episode` topic, which starts or ends an episode.

        A message that is not a JSON object with "start_ns" is recorded as an ordinary message.
        """
        try:
            description = json.loads(payload[_STRING_CONTENT_OFFSET:].partition(b"\0")[0])
            start_stamp_ns = int(description["start_ns"])
            end_stamp_ns = int(description["end_ns"]) if "end_ns" in description else None
        except (ValueError, KeyError, TypeError):
            self.add_message(topic, received_ns, payload)
            return
        if self._is_stopped:
            return
        matches = [episode for episode in self._episodes if episode.start_stamp_ns == start_stamp_ns]
        if matches and end_stamp_ns is not None:
            episode = matches[-1]
        else:  # a restarted plant announces the same start again, which is also a new episode
            self.start_episode(received_ns)
            episode = self._episodes[-1]
            episode.start_stamp_ns = start_stamp_ns
        if end_stamp_ns is not None:
            episode.end_stamp_ns = end_stamp_ns
            episode.closed_ns = received_ns
        episode.pending_announcements.append(_Message(topic, received_ns, payload))

    def flush(self, now_ns: int) -> list[Path]:
        """Write all messages received up to `now_ns - HOLD_NS`, and return the bags finished by this call."""
        if now_ns < self._last_flush_ns:
            self._handle_clock_reset(now_ns)
        self._last_flush_ns = now_ns
        while self._buffered_messages and self._buffered_messages[0].received_ns <= now_ns - HOLD_NS:
            self._route_message(self._buffered_messages.popleft())
        finished_bags = []
        for episode in list(self._episodes):
            is_finished = episode.is_closed_at(now_ns - GRACE_NS)
            if is_finished:
                self._episodes.remove(episode)
            if episode.writer is None:
                continue
            self._write_messages(episode.writer, episode.pending_announcements)
            episode.pending_announcements.clear()
            if is_finished:
                episode.writer.close()
                finished_bags.append(episode.writer.directory)
            else:
                episode.writer.flush()
        return finished_bags

    def close(self, now_ns: int) -> list[Path]:
        """Write all buffered messages, finish all open bags and return them."""
        self.stop_episode(now_ns)
        latest_ns = max([now_ns, *(message.received_ns for message in self._buffered_messages)])
        return self.flush(latest_ns + GRACE_NS)

    def _handle_clock_reset(self, now_ns: int) -> None:
        """Adjust to a backward step of the system clock, after which messages predate their episode."""
        earliest_ns = min([now_ns, *(message.received_ns for message in self._buffered_messages)])
        for episode in self._episodes:
            if episode.closed_ns is None:
                episode.opened_ns = min(episode.opened_ns, earliest_ns)
        while self._buffered_messages:
            self._route_message(self._buffered_messages.popleft())
        for episode in self._episodes:
            if episode.closed_ns is not None:
                episode.closed_ns = min(episode.closed_ns, now_ns)

    def _route_message(self, message: _Message) -> None:
        topic = message.topic
        episode = self._find_episode(message)
        # A robot description is published before any data, and must not create a bag.
        is_description = topic.latched and topic.msgtype == "std_msgs/msg/String"
        can_create_bag = not is_description and self._remaining_bag_count != 0
        if episode and (episode.writer or can_create_bag):
            self._write_to_episode(episode, message)
        elif not topic.latched:
            self.outside_episode_count += 1
        if topic.latched:
            payloads = self._latched_payloads.setdefault(topic, [])
            is_duplicate = is_description and message.payload in payloads  # from a restarted robot
            if len(payloads) <= _MAX_LATCHED_MESSAGE_COUNT and not is_duplicate:
                payloads.append(message.payload)

    def _find_episode(self, message: _Message) -> _Episode | None:
        """Find the episode of `message` by its stamp, or else by its receive time."""
        if any(episode.start_stamp_ns is not None for episode in self._episodes):
            stamp_ns = self._read_stamp(message)
            for episode in reversed(self._episodes):
                if episode.accepts_stamp(stamp_ns, message.received_ns):
                    return episode
        for episode in self._episodes:
            if episode.opened_ns <= message.received_ns and not episode.is_closed_at(message.received_ns):
                return episode
        return None

    def _read_stamp(self, message: _Message) -> int:
        """Return the stamp [ns] of `message`, or 0 if it has none or cannot be parsed."""
        topic = message.topic
        if topic not in self._layouts:
            try:
                definition = find_installed_definition(topic.msgtype)
                self._layouts[topic] = MessageLayout(topic.msgtype, message.payload, definition)
            except KoopmanError:
                self._layouts[topic] = None
        layout = self._layouts[topic]
        if layout is None or len(message.payload) < (layout.stamp_offset or 0) + _STAMP_BYTES:
            return 0
        return layout.read_stamp(message.payload)

    def _write_to_episode(self, episode: _Episode, message: _Message) -> None:
        messages = list(episode.pending_announcements)
        if episode.writer is None:
            episode.writer = self._create_writer()
            for topic, payloads in self._latched_payloads.items():
                if len(payloads) <= _MAX_LATCHED_MESSAGE_COUNT:
                    messages += [_Message(topic, message.received_ns, payload) for payload in payloads]
        messages.append(message)
        self._write_messages(episode.writer, messages)
        episode.pending_announcements.clear()

    def _write_messages(self, writer: BagWriter, messages: list[_Message]) -> None:
        for topic, received_ns, payload in messages:
            definition = find_installed_definition(topic.msgtype)
            writer.add_topic(
                topic.name, topic.msgtype, definition, latched=topic.latched, reliable=topic.reliable
            )
            writer.write(topic.name, received_ns, payload)
            self.written_count += 1

    def _create_writer(self) -> BagWriter:
        bag_index = self._find_next_bag_index()
        writer = BagWriter(self._get_bag_directory(bag_index))
        if self.first_bag_index is None:
            self.first_bag_index = bag_index
        self._count_bags(1)
        return writer

    def _count_bags(self, bag_count: int) -> None:
        if self._remaining_bag_count is not None:
            self._remaining_bag_count = max(0, self._remaining_bag_count - bag_count)

    def _find_next_bag_index(self) -> int:
        paths = self.output_directory.glob("episode_*")
        matches = (re.fullmatch(r"episode_(\d+).*", path.name) for path in paths)
        return max((int(match[1]) + 1 for match in matches if match), default=0)

    def _get_bag_directory(self, bag_index: int) -> Path:
        return self.output_directory / f"episode_{bag_index:05d}"
