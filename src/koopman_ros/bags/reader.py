"""Reading the topics and raw messages of a bag in any supported format."""

import heapq
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np
from rosbags.serde import SerdeError
from rosbags.typesys.store import Typestore

from koopman_ros.bags import sqlite_pages, sqlite_storage
from koopman_ros.bags.decompression import ZSTD_MAGIC, Decompressor
from koopman_ros.bags.discovery import STORAGE_CLASSES_BY_MAGIC, find_bag_files, read_magic_bytes
from koopman_ros.bags.storage import (
    MessageBlock,
    RawMessage,
    Storage,
    Topic,
    group_into_blocks,
    merge_small_blocks,
)
from koopman_ros.errors import KoopmanError
from koopman_ros.io.files import PathLike
from koopman_ros.messages.decoder import MessageDecoder
from koopman_ros.messages.definitions import (
    TypeDefinitions,
    find_installed_definition,
    generate_definition,
    get_humble_types,
    get_standard_typestore,
    parse_definition,
)
from koopman_ros.messages.payload_parser import HEADER_TYPE

_MAX_REORDERING_NS = 100_000_000  # a multi-threaded recorder reorders receive times by less than this


class BagMessage(NamedTuple):
    """One message of a bag."""

    topic: Topic
    received_ns: int
    payload: bytes  # CDR


class BagReader:
    """Reads a rosbag2 directory, or one MCAP, SQLite or ROS 1 file. It never modifies the bag.

    Args:
        path: The directory or file.
        user_types: Types to use where the bag embeds no definition; see `read_msg_files`.

    Attributes:
        topics: The declared topics, by absolute name.
        expected_message_counts: The message count that `metadata.yaml` states for each topic.

    Raises:
        KoopmanError: `path` is unreadable or is not a bag.
    """

    def __init__(self, path: PathLike, user_types: TypeDefinitions | None = None) -> None:
        self.path = Path(path).expanduser()
        self.topics: dict[str, Topic] = {}
        self._user_types = user_types or {}
        self._requires_merge: dict[str, bool] = {}  # by topic name; known after a complete pass
        self._storages: dict[Path, Storage] = {}
        try:
            files = find_bag_files(self.path)
            self.expected_message_counts = files.expected_message_counts
            self._notes = files.notes
            for file in files.paths:
                storage = self._open_storage(file)
                if storage is None:
                    continue
                self._storages[file] = storage
                for topic in storage.read_topics():
                    self.topics.setdefault(topic.name, topic)
        except OSError as error:
            raise KoopmanError(f"cannot read {self.path}: {error.strerror}") from None

    @property
    def notes(self) -> list[str]:
        """Messages that describe the missing or damaged data detected so far."""
        losses = [
            f"{file} {storage.data_loss}." for file, storage in self._storages.items() if storage.data_loss
        ]
        return self._notes + losses

    def find_definition(self, topic_name: str) -> str | None:
        """Return a topic's definition: the embedded, user, standard or installed one, in that priority."""
        topic = self.topics[topic_name]
        with suppress(KoopmanError):
            if topic.definition and parse_definition(topic.msgtype, topic.definition):
                return topic.definition
        # Bags without definitions were recorded with Humble or earlier.
        definition = generate_definition(topic.msgtype, {**get_humble_types(), **self._user_types})
        return definition or find_installed_definition(topic.msgtype)

    def create_decoder(self, topic_name: str, columns: Mapping[str, int] | None = None) -> MessageDecoder:
        """Create a decoder for a topic. `columns` is passed to `MessageDecoder`.

        Raises:
            KoopmanError: The topic is not in a ROS encoding, or its type has no definition.
        """
        topic = self.topics[topic_name]
        definition = self.find_definition(topic_name)
        if topic.encoding not in ("cdr", "ros1"):
            raise KoopmanError(f"{topic_name} is encoded as {topic.encoding}; only ROS messages can be read")
        if definition is None:
            raise KoopmanError(f"the bag does not define {topic.msgtype}; give its .msg files with --msg")
        is_ros1 = topic.encoding == "ros1"
        is_embedded = definition == topic.definition
        require_exact_size = not is_embedded and (is_ros1 or topic.msgtype in self._user_types)
        return MessageDecoder(topic.msgtype, definition, columns, is_ros1, require_exact_size)

    def iterate_blocks(self, topic_names: Sequence[str]) -> Iterator[MessageBlock]:
        """Yield the messages of `topic_names` in file order, which a reset of the clock does not affect."""
        order_checker = _OrderChecker(len(topic_names))
        for block in self._read_blocks(topic_names):
            order_checker.check_block(block)
            yield block
        self._requires_merge |= dict.fromkeys(topic_names, order_checker.is_grouped_by_topic)

    def iterate_blocks_by_receive_time(self, topic_names: Sequence[str]) -> Iterator[MessageBlock]:
        """Like `iterate_blocks`, but merge the topics by receive time if they are stored consecutively."""
        if len(topic_names) < 2:
            return self.iterate_blocks(topic_names)
        if any(name not in self._requires_merge for name in topic_names):
            for _ in self.iterate_blocks(topic_names):
                pass
        if not any(self._requires_merge[name] for name in topic_names):
            return self.iterate_blocks(topic_names)
        streams = [self._read_topic(name, topic_index) for topic_index, name in enumerate(topic_names)]
        get_receive_time = itemgetter(1)
        return group_into_blocks(heapq.merge(*streams, key=get_receive_time))

    def iterate_messages(self, topic_names: Sequence[str] | None = None) -> Iterator[BagMessage]:
        """Yield the messages of `topic_names` (default: all) in receive order, converted to CDR."""
        topics = [self.topics[name] for name in (self.topics if topic_names is None else topic_names)]
        converters = {
            topic_index: _create_ros1_converter(topic.msgtype, self.find_definition(topic.name))
            for topic_index, topic in enumerate(topics)
            if topic.encoding == "ros1"
        }
        for block in self.iterate_blocks_by_receive_time([topic.name for topic in topics]):
            for topic_index, received_ns, payload in block.iterate_messages():
                topic = topics[topic_index]
                if topic_index in converters:
                    try:
                        payload = bytes(converters[topic_index].ros1_to_cdr(payload, topic.msgtype))
                    except SerdeError:
                        note = f"Skipped the messages of {topic.name} that are not a valid {topic.msgtype}."
                        if note not in self._notes:
                            self._notes.append(note)
                        continue
                yield BagMessage(topic, received_ns, payload)

    def _read_blocks(self, topic_names: Sequence[str]) -> Iterator[MessageBlock]:
        """Yield the decompressed messages of every storage file."""
        for storage in self._storages.values():
            decompressor = Decompressor(storage.path)
            for block in merge_small_blocks(storage.iterate_blocks(topic_names)):
                yield from _decompress_messages(block, decompressor)

    def _read_topic(self, topic_name: str, topic_index: int) -> Iterator[RawMessage]:
        for block in self._read_blocks([topic_name]):
            for _, received_ns, payload in block.iterate_messages():
                yield topic_index, received_ns, payload

    def _open_storage(self, file: Path) -> Storage | None:
        """Open `file`, or a temporary copy if it needs decompression or repair. None if it is empty."""
        readable_path = file
        if read_magic_bytes(file).startswith(ZSTD_MAGIC):
            readable_path = self._temporary_directory / file.stem
            if not Decompressor(file).decompress_file(readable_path):
                self._notes.append(f"{file} has damaged zstd data, so its messages may be missing or wrong.")

        journals = sqlite_storage.find_journals(file)
        if journals:
            readable_path = self._make_temporary_copy(file)
            for journal in journals:
                self._make_temporary_copy(journal)

        magic_bytes = read_magic_bytes(readable_path)
        is_sqlite = magic_bytes.startswith(sqlite_storage.MAGIC)
        partial_page_size = sqlite_pages.get_partial_page_size(readable_path) if is_sqlite else 0
        if partial_page_size:
            # SQLite pads a partial page with zeros, and would return them as the content of messages.
            if readable_path == file:
                readable_path = self._make_temporary_copy(file)
            os.truncate(readable_path, readable_path.stat().st_size - partial_page_size)

        for magic, storage_class in STORAGE_CLASSES_BY_MAGIC.items():
            if magic_bytes.startswith(magic):
                return storage_class(readable_path)
        if any(magic.startswith(magic_bytes) for magic in STORAGE_CLASSES_BY_MAGIC):
            self._notes.append(f"{file} is empty.")
            return None
        raise KoopmanError(
            f"{file} is not an MCAP, SQLite or ROS 1 bag, or its header is damaged; exclude it"
        )

    def _make_temporary_copy(self, file: Path) -> Path:
        return Path(shutil.copyfile(file, self._temporary_directory / file.name))

    @cached_property
    def _temporary_directory(self) -> Path:
        directory = tempfile.mkdtemp(prefix="koopman-")
        weakref.finalize(self, shutil.rmtree, directory, ignore_errors=True)
        return Path(directory)


class _OrderChecker:
    """Detects backward jumps of the receive time, within each topic and across all topics."""

    _ALL_TOPICS = -1  # the index of the last array entry

    def __init__(self, topic_count: int) -> None:
        self._last_received_ns = np.full(topic_count + 1, np.iinfo(np.int64).min // 2)
        self._has_backward_jump = np.zeros(topic_count + 1, bool)

    @property
    def is_grouped_by_topic(self) -> bool:
        """Whether time jumps back only between topics. A clock reset also makes it jump within one."""
        return bool(self._has_backward_jump[self._ALL_TOPICS] and not self._has_backward_jump[:-1].any())

    def check_block(self, block: MessageBlock) -> None:
        for topic_index in np.flatnonzero(np.bincount(block.topic_indices)).tolist():
            self._check_times(topic_index, block.received_ns[block.topic_indices == topic_index])
        self._check_times(self._ALL_TOPICS, block.received_ns)

    def _check_times(self, index: int, received_ns: np.ndarray) -> None:
        times_ns = np.append(self._last_received_ns[index], received_ns)
        self._has_backward_jump[index] |= np.diff(times_ns).min() < -_MAX_REORDERING_NS
        self._last_received_ns[index] = times_ns[-1]


@lru_cache(256)
def _create_ros1_converter(msgtype: str, definition: str | None) -> Typestore:
    """Create a type store of a ROS 1 type with the ROS 2 header, as rosbags' conversion requires."""
    types = parse_definition(msgtype, definition)
    typestore = Typestore()
    try:
        typestore.register(types | {HEADER_TYPE: get_standard_typestore().fielddefs[HEADER_TYPE]})
        typestore.get_msgdef(msgtype)
    except Exception:  # rosbags generates and runs code, which raises many exception types on invalid input
        raise KoopmanError(
            f"the definition of {msgtype} is incomplete or invalid, so its messages cannot be converted "
            "to ROS 2; exclude its topics"
        ) from None
    return typestore


def _decompress_messages(block: MessageBlock, decompressor: Decompressor) -> Iterator[MessageBlock]:
    """Undo rosbag2's per-message compression. A damaged payload is kept, so that the decoder counts it."""
    compressed_starts = block.starts[block.sizes >= len(ZSTD_MAGIC)]
    for offset, byte in enumerate(ZSTD_MAGIC):
        compressed_starts = compressed_starts[block.buffer[compressed_starts + offset] == byte]
    if not len(compressed_starts):
        return iter([block])
    return group_into_blocks(
        (topic_index, received_ns, decompressor.decompress(b"zstd", payload) or payload)
        for topic_index, received_ns, payload in block.iterate_messages()
    )
