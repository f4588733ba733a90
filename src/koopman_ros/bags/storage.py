"""The interface of the bag storage formats, and the records and helpers that they share."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

BLOCK_BYTES = 4 << 20
MAX_RECOVERY_COUNT = 1000  # damaged regions of a file after which reading still resumes

_SMALL_BLOCK_BYTES = 256 << 10
_MERGED_BLOCK_BYTES = 1 << 20
_MESSAGE_OVERHEAD_BYTES = 100  # the approximate memory use of a `RawMessage` besides its payload
_SEARCH_BYTES = 64 << 10
_SEARCH_OVERLAP_BYTES = 32  # longer than any record header's pattern

# Topic index, receive time [ns] and payload. It is a plain tuple because the per-message loops create one
# for every message, and a named tuple takes several times as long to construct.
type RawMessage = tuple[int, int, bytes]


class Topic(NamedTuple):
    """A topic as a bag declares it."""

    name: str
    msgtype: str
    definition: str | None = None  # as embedded in the bag
    encoding: str = "cdr"  # or "ros1"
    latched: bool = False  # whether its QoS durability is transient local


class MessageBlock(NamedTuple):
    """Consecutive messages whose payloads are in one buffer."""

    buffer: np.ndarray  # uint8
    topic_indices: np.ndarray  # (messages,) indices in the list of requested topic names
    received_ns: np.ndarray  # (messages,)
    starts: np.ndarray  # (messages,) payload offsets in `buffer`
    sizes: np.ndarray  # (messages,) payload sizes [bytes]

    def iterate_messages(self) -> Iterator[RawMessage]:
        """Yield the topic index, receive time [ns] and payload of each message."""
        data = self.buffer.data
        columns = (self.topic_indices, self.received_ns, self.starts, self.sizes)
        for topic_index, received_ns, start, size in zip(
            *(column.tolist() for column in columns), strict=True
        ):
            yield topic_index, received_ns, bytes(data[start : start + size])

    def select_rows(self, rows: slice | np.ndarray) -> "MessageBlock":
        """Return the messages at `rows`, which is a slice, indices or a mask. The buffer is shared."""
        return MessageBlock(
            self.buffer, self.topic_indices[rows], self.received_ns[rows], self.starts[rows], self.sizes[rows]
        )


class Storage(ABC):
    """One file of a bag. It is read sequentially, so that a truncated file yields its intact messages.

    Attributes:
        path: The file.
        data_loss: The loss detected so far, as the predicate of a sentence about the file; "" if none.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.data_loss = ""

    @abstractmethod
    def read_topics(self) -> list[Topic]:
        """Return the topics that the file declares. Must be called before `iterate_blocks`."""

    @abstractmethod
    def iterate_blocks(self, topic_names: Sequence[str]) -> Iterator[MessageBlock]:
        """Yield the messages of `topic_names` in file order."""


def group_into_blocks(messages: Iterable[RawMessage]) -> Iterator[MessageBlock]:
    """Group `messages` into blocks of about `BLOCK_BYTES`."""
    batch = []
    batch_size = 0
    for message in messages:
        batch.append(message)
        _, _, payload = message
        batch_size += len(payload) + _MESSAGE_OVERHEAD_BYTES
        if batch_size >= BLOCK_BYTES:
            yield _create_block(batch)
            batch = []
            batch_size = 0
    if batch:
        yield _create_block(batch)


def _create_block(messages: list[RawMessage]) -> MessageBlock:
    topic_indices, received_ns, payloads = zip(*messages, strict=True)
    sizes = np.fromiter(map(len, payloads), np.int64)
    return MessageBlock(
        buffer=np.frombuffer(b"".join(payloads), np.uint8),
        topic_indices=np.array(topic_indices),
        received_ns=np.array(received_ns, np.int64),
        starts=np.cumsum(sizes) - sizes,
        sizes=sizes,
    )


def merge_small_blocks(blocks: Iterable[MessageBlock]) -> Iterator[MessageBlock]:
    """Concatenate consecutive small blocks, such as a logger's chunks: each block has a fixed overhead."""
    batch: list[MessageBlock] = []
    batch_size = 0
    for block in blocks:
        is_large = len(block.buffer) > _SMALL_BLOCK_BYTES
        if batch and (is_large or batch_size > _MERGED_BLOCK_BYTES):
            yield _concatenate_blocks(batch)
            batch = []
            batch_size = 0
        if is_large:
            yield block
        else:
            batch.append(block)
            batch_size += len(block.buffer)
    if batch:
        yield _concatenate_blocks(batch)


def _concatenate_blocks(blocks: list[MessageBlock]) -> MessageBlock:
    offsets = np.cumsum([0, *(len(block.buffer) for block in blocks[:-1])])
    shifted_blocks = [
        block._replace(starts=block.starts + offset) for block, offset in zip(blocks, offsets, strict=True)
    ]
    return MessageBlock(*map(np.concatenate, zip(*shifted_blocks, strict=True)))


def find_record(
    stream: BinaryIO,
    position: int,
    pattern: re.Pattern[bytes],
    is_record: Callable[[int], bool] | None = None,
) -> int | None:
    """Find the offset at which to resume reading after a damaged region.

    Args:
        stream: The file or chunk.
        position: The offset at which the search starts.
        pattern: Matches the start of a record.
        is_record: Validates the offset of a match. It may move the position of `stream`.

    Returns:
        The first valid offset, or None.
    """
    while True:
        stream.seek(position)
        data = stream.read(_SEARCH_BYTES + _SEARCH_OVERLAP_BYTES)
        if not data:
            return None
        match = pattern.search(data)
        while match and match.start() < _SEARCH_BYTES:
            if is_record is None or is_record(position + match.start()):
                return position + match.start()
            match = pattern.search(data, match.start() + 1)
        position += _SEARCH_BYTES


def describe_data_loss(damaged_count: int, is_truncated: bool) -> str:
    """Return the value of `Storage.data_loss` for a file with `damaged_count` damaged regions."""
    descriptions = []
    if damaged_count:
        descriptions.append(f"has {damaged_count} damaged records or chunks, whose messages were skipped")
    if is_truncated:
        descriptions.append("is truncated; read every complete message")
    return ", and ".join(descriptions)


def make_topic_absolute(topic_name: str) -> str:
    """Return `topic_name` with exactly one leading slash."""
    return "/" + topic_name.lstrip("/")


def is_transient_local(qos_profiles: bytes) -> bool:
    """Return whether rosbag2's YAML `qos_profiles` offer transient local durability (a latched topic)."""
    return b"durability: 1" in qos_profiles or b"durability: transient_local" in qos_profiles
