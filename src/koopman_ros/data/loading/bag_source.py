"""The log format for ROS 2 and ROS 1 bags."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from koopman_ros.bags.discovery import is_storage_file, list_storage_files
from koopman_ros.bags.reader import BagReader
from koopman_ros.bags.storage import MessageBlock
from koopman_ros.data.loading.channel_scan import TopicScanner
from koopman_ros.data.loading.discovery import find_logs
from koopman_ros.data.loading.log_source import (
    BATCH_ROW_COUNT,
    DefaultSelection,
    LogSource,
    MessageBatch,
    ReadOptions,
)
from koopman_ros.data.loading.trajectory_unrolling import UnrolledColumns, UnrolledTopic, unroll_trajectories
from koopman_ros.data.patterns import compress_to_patterns, match_channels, match_topics
from koopman_ros.data.resampling.publisher_conflicts import ConflictScanner
from koopman_ros.errors import KoopmanError, format_names
from koopman_ros.io.files import PathLike
from koopman_ros.messages.decoder import NO_STAMP, MessageDecoder
from koopman_ros.messages.definitions import get_standard_typestore
from koopman_ros.type_aliases import JsonObject

_STRING_TYPE = "std_msgs/msg/String"


class BagSource(LogSource):
    """A rosbag2 directory, or a single MCAP, SQLite or ROS 1 file.

    Attributes:
        bag: The reader, which also provides the serialized messages.
    """

    directory_priority = 1  # a table next to bags usually contains results, not signals

    def __init__(self, path: Path, options: ReadOptions) -> None:
        super().__init__(path, str(path))
        self.bag = BagReader(path, options.user_types)
        for name, topic in self.bag.topics.items():
            self.topic_types[name] = topic.msgtype
            if topic.msgtype in options.fallback_definitions and not self.bag.find_definition(name):
                self.bag.topics[name] = topic._replace(definition=options.fallback_definitions[topic.msgtype])
        self._conflict_scanners: dict[str, ConflictScanner] = defaultdict(ConflictScanner)
        self._scan_decoders: dict[str, MessageDecoder] = {}  # of all fields, in the scanners' column order
        self._conflict_notes: dict[str, str] = {}  # for each topic whose constant publisher is excluded
        self._unrolled_topics: dict[str, UnrolledTopic] = {}

    @classmethod
    def can_read(cls, path: Path) -> bool:
        """Return whether `path` is a storage file or a rosbag2 directory."""
        if not path.is_dir():
            return is_storage_file(path)
        files = list_storage_files(path)
        if not files:
            return False
        if (path / "metadata.yaml").exists():
            return True
        # A recorder that was killed leaves NAME/NAME_0.mcap without metadata.
        prefix = f"{path.resolve().name}_"
        return all(file.name.startswith(prefix) for file in files) and "_0." in files[0].name

    @classmethod
    def open_sources(cls, path: Path, options: ReadOptions) -> list[Self]:
        """Return the bag at `path` as a single source."""
        return [cls(path, options)]

    def scan_channels(self, patterns: Sequence[str], strict: bool = False) -> None:
        """Decode all fields of the matching topics, in one pass over the bag."""
        topics = [name for name in match_topics(patterns, list(self.bag.topics)) if name not in self.topics]
        for topic in topics:
            if unrolled := unroll_trajectories(self.bag, topic, patterns):
                self._unrolled_topics[topic] = unrolled
                self.store_topic(topic, unrolled.statistics)
        topics = [name for name in topics if name not in self._unrolled_topics]
        if not topics:
            return
        decoders = {}
        errors = {}
        for topic in topics:
            try:
                decoders[topic] = self.bag.create_decoder(topic)
            except KoopmanError as error:
                errors[topic] = str(error)

        scanners = {topic: TopicScanner() for topic in topics}
        for block in self.bag.iterate_blocks(topics):
            for topic_index in np.flatnonzero(np.bincount(block.topic_indices)).tolist():
                topic = topics[topic_index]
                decoder = decoders.get(topic)
                rows = np.flatnonzero(block.topic_indices == topic_index)
                for start in range(0, len(rows), BATCH_ROW_COUNT):
                    part = block.select_rows(rows[start : start + BATCH_ROW_COUNT])
                    batch = _decode_all_fields(part, topic_index, decoder)
                    scanners[topic].add_batch(*batch)
                    self._conflict_scanners[topic].scan_batch(*batch)
                if strict and decoder:
                    _check_array_lengths(topic, decoder, patterns)

        for topic, scanner in scanners.items():
            self._store_scan(topic, scanner, decoders.get(topic) or MessageDecoder(""), errors.get(topic))

    def iterate_batches(self, names: Sequence[str], dt_ns: int) -> Iterator[MessageBatch]:
        """Yield the messages of all topics of `names`, merged in order of arrival."""
        columns_by_topic: dict[str, dict[str, int]] = {}
        for column, name in enumerate(names):
            channel = self.channels[name]
            columns_by_topic.setdefault(channel.topic, {})[channel.field] = column
        # An unrolled trajectory has a value at each message of its JointState topic.
        unrolled_columns = [
            UnrolledColumns(unrolled, columns_by_topic.pop(topic))
            for topic, unrolled in self._unrolled_topics.items()
            if topic in columns_by_topic
        ]
        for columns in unrolled_columns:
            columns_by_topic.setdefault(columns.state_topic, {})
        topics = list(columns_by_topic)
        decoders = {
            index: self.bag.create_decoder(topic, columns_by_topic[topic])
            for index, topic in enumerate(topics)
        }
        for block in _split_blocks(self.bag.iterate_blocks_by_receive_time(topics)):
            batch = _decode_block(block, decoders, len(names))
            for index, topic in enumerate(topics):
                if topic in self._conflict_notes:
                    self._mask_conflict(block, index, topic, columns_by_topic[topic], batch.values)
            for columns in unrolled_columns:
                columns.fill_rows(batch.values, block.topic_indices == topics.index(columns.state_topic))
            yield batch

    def get_default_selection(self) -> DefaultSelection | None:
        """Return the channels in the last episode description, if the bag has one."""
        if not self._episode_descriptions:
            return None
        description = self._episode_descriptions[-1]
        patterns = {
            role: [f"{description['namespace']}/{pattern}" for pattern in description.get(role) or ()]
            for role in ("states", "inputs", "disturbances")
        }
        return DefaultSelection(patterns["states"], patterns["inputs"], patterns["disturbances"])

    def get_notes(self) -> list[str]:
        """Return notes on damage to the bag, and on the resulting loss of messages in the scanned topics."""
        notes = list(self.bag.notes)
        if not notes:
            return notes
        for topic, statistics in self.topics.items():
            expected_count = self.bag.expected_message_counts.get(topic, 0)
            if statistics.message_count < expected_count:
                lost_count = expected_count - statistics.message_count
                notes.append(f"Lost {lost_count} of the {expected_count} messages of {topic} in {self.path}.")
        return notes

    def get_episode_info(self, stamp_ns: int) -> JsonObject:
        """Return the last description of the episode that contains `stamp_ns`, if the bag has any."""
        descriptions = self._episode_descriptions
        started = [description for description in descriptions if description.get("start_ns", 0) <= stamp_ns]
        candidates = started or descriptions
        return candidates[-1] if candidates else {}

    def get_message_definition(self, topic: str) -> str | None:
        """Return the definition of a CDR topic. A ROS 1 definition is not valid for ROS 2 messages."""
        return self.bag.find_definition(topic) if self.bag.topics[topic].encoding == "cdr" else None

    def resolve_conflicts(self, state_names: Sequence[str]) -> list[str]:
        """Exclude a second publisher that reports constant values of `state_names`, and return notes.

        Raises:
            KoopmanError: If two publishers report different, varying values of a state.
        """
        topics = list(dict.fromkeys(self.channels[name].topic for name in state_names))
        for topic in topics:
            names = [channel.name for channel in self.topics[topic].channels]
            scanner = self._conflict_scanners[topic]
            ambiguous = [
                names[column] for column in scanner.ambiguous_columns if names[column] in state_names
            ]
            if ambiguous:
                raise KoopmanError(
                    f"{self.name}: two publishers report conflicting values of "
                    f"{format_names(compress_to_patterns(ambiguous, names))}, and either may be the robot; "
                    f"record again with one publisher of these channels on {topic}, or select other states"
                )
            if len(scanner.excluded_columns) and topic not in self._conflict_notes:
                excluded_count = self._rescan_without_conflict(topic)
                patterns = compress_to_patterns([names[column] for column in scanner.excluded_columns], names)
                self._conflict_notes[topic] = (
                    f"Dropped {excluded_count} messages of {topic} in {self.name}: a second publisher "
                    f"reports constant, conflicting values of {format_names(patterns)}."
                )
        return [self._conflict_notes[topic] for topic in topics if topic in self._conflict_notes]

    @cached_property
    def _episode_descriptions(self) -> list[JsonObject]:
        """The JSON messages that a plant node published on its `episode` topic, oldest first."""
        topics = [
            name
            for name, msgtype in self.topic_types.items()
            if name.endswith("/episode") and msgtype == _STRING_TYPE
        ]
        if not topics:
            return []
        descriptions = []
        for topic, _, payload in self.bag.iterate_messages(topics):
            with suppress(Exception):  # another robot's topic of this name may have arbitrary content
                message = get_standard_typestore().deserialize_cdr(payload, _STRING_TYPE)
                description = json.loads(message.data)  # type: ignore[attr-defined]
                if description["format"] == 1 and description["states"]:
                    descriptions.append({**description, "namespace": topic.name.rpartition("/")[0]})
        return descriptions

    def _store_scan(
        self, topic: str, scanner: TopicScanner, decoder: MessageDecoder, error: str | None
    ) -> None:
        statistics = scanner.compute_statistics(topic, list(decoder.columns), decoder.flag_fields)
        statistics.msgtype = self.topic_types[topic]
        statistics.damaged_count = decoder.damaged_count
        statistics.error = error or decoder.last_error
        # Quaternions that the message type declares take precedence over those detected by name.
        declared = [[f"{topic}.{field}" for field in group] for group in decoder.quaternions]
        declared_names = {name for group in declared for name in group}
        detected = [group for group in statistics.quaternions if declared_names.isdisjoint(group)]
        statistics.quaternions = declared + detected
        self.store_topic(topic, statistics)
        self._scan_decoders[topic] = decoder

    def _rescan_without_conflict(self, topic: str) -> int:
        """Recompute the statistics of `topic`, and return the number of excluded messages."""
        decoder = self._scan_decoders[topic]
        scanner = TopicScanner()
        excluded_count = 0
        for block in _split_blocks(self.bag.iterate_blocks([topic])):
            stamps_ns, received_ns, values = _decode_all_fields(block, 0, decoder)
            is_excluded = self._conflict_scanners[topic].find_excluded_values(values)
            excluded_count += int(is_excluded.any(axis=1).sum())
            values[is_excluded] = np.nan
            has_values = np.isfinite(values).any(axis=1)
            if has_values.any():
                scanner.add_batch(stamps_ns[has_values], received_ns[has_values], values[has_values])
        filtered = scanner.compute_statistics(topic, list(decoder.columns), decoder.flag_fields)
        statistics = replace(
            self.topics[topic],
            timing=filtered.timing,
            longest_intervals=filtered.longest_intervals,
            reset_count=filtered.reset_count,
            channels=filtered.channels,
        )
        self.store_topic(topic, statistics)
        return excluded_count

    def _mask_conflict(
        self,
        block: MessageBlock,
        topic_index: int,
        topic: str,
        columns_by_field: Mapping[str, int],
        values: np.ndarray,
    ) -> None:
        """Set the entries of `values` that come from the constant publisher on `topic` to NaN."""
        decoder = self._scan_decoders[topic]
        all_values = _decode_all_fields(block, topic_index, decoder).values
        is_excluded = self._conflict_scanners[topic].find_excluded_values(all_values)
        for field, column in columns_by_field.items():
            values[is_excluded[:, decoder.columns[field]], column] = np.nan


def open_bag_sources(paths: PathLike | Iterable[PathLike]) -> list[BagSource]:
    """Open the bags among the logs in `paths`, for access to their serialized messages."""
    return [BagSource(path, ReadOptions()) for path in find_logs(paths).paths if BagSource.can_read(path)]


def _split_blocks(blocks: Iterable[MessageBlock]) -> Iterator[MessageBlock]:
    for block in blocks:
        for start in range(0, len(block.topic_indices), BATCH_ROW_COUNT):
            yield block.select_rows(slice(start, start + BATCH_ROW_COUNT))


def _decode_block(
    block: MessageBlock, decoders: Mapping[int, MessageDecoder], column_count: int
) -> MessageBatch:
    """Decode the messages whose topic index is a key of `decoders`. The other rows are NaN."""
    message_count = len(block.topic_indices)
    stamps_ns = np.full(message_count, NO_STAMP)
    values = np.full((message_count, column_count), np.nan)
    spans = np.column_stack([block.starts, block.sizes, np.arange(message_count)])
    for topic_index, decoder in decoders.items():
        values = decoder.decode_payloads(
            block.buffer, spans[block.topic_indices == topic_index], stamps_ns, values
        )
    return MessageBatch(stamps_ns, np.ascontiguousarray(block.received_ns), values)


def _decode_all_fields(block: MessageBlock, topic_index: int, decoder: MessageDecoder | None) -> MessageBatch:
    """Decode all fields of one topic. Without a `decoder`, the result has only receive times."""
    if decoder is None:
        return _decode_block(block, {}, 0)
    return _decode_block(block, {topic_index: decoder}, len(decoder.columns))


def _check_array_lengths(topic: str, decoder: MessageDecoder, patterns: Sequence[str]) -> None:
    """Raise if one of `patterns` selects an array that is too long to decode."""
    for field, length in decoder.long_array_lengths.items():
        if any(match_channels(pattern, [f"{topic}.{field}[0]"]) for pattern in patterns):
            raise KoopmanError(
                f"{topic}.{field} has {length} values per message, like an image or a point cloud; "
                "select joints, poses or other small fields"
            )
