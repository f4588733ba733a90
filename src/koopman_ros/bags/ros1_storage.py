"""Reading ROS 1 bags (format 2.0) sequentially, which requires no index."""

import os
import re
import struct
from collections.abc import Iterator, Sequence
from functools import lru_cache
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

from koopman_ros.bags.decompression import Decompressor
from koopman_ros.bags.storage import (
    MAX_RECOVERY_COUNT,
    MessageBlock,
    RawMessage,
    Storage,
    Topic,
    describe_data_loss,
    find_record,
    group_into_blocks,
    make_topic_absolute,
)
from koopman_ros.messages.definition_parser import normalize_type_name
from koopman_ros.messages.definitions import decode_definition

MAGIC = b"#ROSBAG V2.0\n"

_MESSAGE = b"\2"
_CHUNK = b"\5"
_CONNECTION = b"\7"
_MAX_HEADER_BYTES = 1 << 20
_MESSAGE_HEADER_BYTES = 38
_TIME_FIELD_PREFIX = b"\x0d\0\0\0time="
_TIME_FIELD_BYTES = len(_TIME_FIELD_PREFIX) + 8
# The start of a message or a chunk: its header's length, then the length and name of the first field.
_RESUME_PATTERN = re.compile(rb"[\x26\x28\x29]\0\0\0.\0\0\0(op|conn|time|compression|size)=", re.DOTALL)

type _Fields = dict[bytes, bytes]
type _Record = tuple[_Fields, bytes]  # header and data; a plain tuple for the same reason as `RawMessage`


class Ros1Storage(Storage):
    """A ROS 1 bag file, with or without its index."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._connections: dict[bytes, Topic] = {}
        self._is_indexed = False  # whether the recorder finished the file

    def read_topics(self) -> list[Topic]:
        """Read the connections from the index, or from the whole file if the index is missing or damaged."""
        with self.path.open("rb") as file:
            first_record = next(_RecordReader(self.path).read_section(file, len(MAGIC), in_chunk=False), None)
        header = first_record[0] if first_record else {}
        index_position = int.from_bytes(header.get(b"index_pos", b""), "little")
        self._is_indexed = 0 < index_position < self.path.stat().st_size
        if self._is_indexed:
            self._read_connections(index_position)
        if not self._is_indexed or self.data_loss:
            self._read_connections(len(MAGIC))
        return list(self._connections.values())

    def iterate_blocks(self, topic_names: Sequence[str]) -> Iterator[MessageBlock]:
        """Yield the messages of `topic_names` in file order."""
        topic_indices = {
            connection_id: topic_names.index(topic.name)
            for connection_id, topic in self._connections.items()
            if topic.name in topic_names
        }
        return group_into_blocks(self._read_messages(topic_indices))

    def _read_messages(self, topic_indices: dict[bytes, int]) -> Iterator[RawMessage]:
        for fields, data in self._read_records(len(MAGIC)):
            if fields[b"op"] == _MESSAGE and fields[b"conn"] in topic_indices:
                seconds, nanoseconds = struct.unpack("<II", fields[b"time"])
                yield topic_indices[fields[b"conn"]], seconds * 1_000_000_000 + nanoseconds, data

    def _read_connections(self, position: int) -> None:
        for fields, data in self._read_records(position):
            if fields[b"op"] == _CONNECTION:
                connection_fields = _parse_fields(data)
                self._connections[fields[b"conn"]] = Topic(
                    make_topic_absolute(fields[b"topic"].decode()),
                    normalize_type_name(connection_fields[b"type"].decode()),
                    decode_definition(connection_fields.get(b"message_definition", b"")),
                    "ros1",
                    connection_fields.get(b"latching") == b"1",
                )

    def _read_records(self, position: int) -> Iterator[_Record]:
        """Yield each intact record from `position` on, including those in chunks. Sets `data_loss`."""
        reader = _RecordReader(self.path)
        previous: _Record | None = None
        with self.path.open("rb") as file:
            for record in reader.read_section(file, position, in_chunk=False):
                # Damage is detected at a record's header, so it may begin in the record before that.
                if previous is not None and record is not None:
                    yield previous
                previous = record
        if previous is not None:
            yield previous
        self.data_loss = describe_data_loss(reader.damaged_count, reader.is_truncated or not self._is_indexed)


class _RecordReader:
    """One pass over a file. Its generators yield records, and None at each damaged region."""

    def __init__(self, path: Path) -> None:
        self.damaged_count = 0
        self.is_truncated = False
        self._decompressor = Decompressor(path)

    def read_section(
        self, stream: BinaryIO, position: int, in_chunk: bool, is_complete: bool = False
    ) -> Iterator[_Record | None]:
        """Read the records from `position` on. Unless `is_complete`, the last may be truncated."""
        end = stream.seek(0, os.SEEK_END)
        stream.seek(position)
        while position < end:
            header_size = int.from_bytes(stream.read(4), "little")
            data_position = position + 8 + header_size
            is_truncated = 0 < header_size <= _MAX_HEADER_BYTES and data_position > end
            if header_size <= _MAX_HEADER_BYTES and data_position <= end:
                fields = _parse_header(stream.read(header_size))
                data_size = int.from_bytes(stream.read(4), "little")
                is_truncated = data_position + data_size > end
                if fields.get(b"op") == _CHUNK and not in_chunk:
                    data = stream.read(min(data_size, end - data_position))
                    yield from self._read_chunk(fields, data, is_complete=not is_truncated)
                    self.is_truncated |= is_truncated
                    position = data_position + data_size
                    continue
                if not is_truncated:
                    data = stream.read(data_size)
                    if _is_valid_record(fields, data):
                        yield fields, data
                        position = data_position + data_size
                        continue
                is_truncated &= b"op" in fields

            resume_position = None
            if self.damaged_count < MAX_RECOVERY_COUNT:
                resume_position = find_record(stream, position + 1, _RESUME_PATTERN)
            if resume_position is None and is_truncated and not is_complete:
                self.is_truncated = True
            else:
                self.damaged_count += 1
                yield None
            position = stream.seek(end if resume_position is None else resume_position)

    def _read_chunk(self, fields: _Fields, body: bytes, is_complete: bool) -> Iterator[_Record | None]:
        """Read a chunk record. Unless `is_complete`, it is truncated, and its intact records are read."""
        size = int.from_bytes(fields.get(b"size", b""), "little")
        data = self._decompressor.decompress(fields.get(b"compression", b""), body, size)
        if data is None or (is_complete and len(data) != size):
            self.damaged_count += 1
            return
        yield from self.read_section(BytesIO(data), 0, in_chunk=True, is_complete=is_complete)


def _is_valid_record(fields: _Fields, data: bytes) -> bool:
    """Return whether a record has the fields that its opcode requires, with names in UTF-8."""
    opcode = fields.get(b"op")
    if opcode == _MESSAGE:
        return b"conn" in fields and len(fields.get(b"time", b"")) == 8
    if opcode == _CONNECTION:
        try:
            return bool(
                fields[b"conn"] and fields[b"topic"].decode() and _parse_fields(data)[b"type"].decode()
            )
        except (KeyError, UnicodeDecodeError):
            return False
    return opcode is not None and opcode != b"\0"


def _parse_header(header: bytes) -> _Fields:
    """Parse a record header. Message headers differ only in their last field, the time, and are cached."""
    if header[-_TIME_FIELD_BYTES:-8] == _TIME_FIELD_PREFIX and len(header) == _MESSAGE_HEADER_BYTES:
        return _parse_fields_cached(header[:-_TIME_FIELD_BYTES]) | {b"time": header[-8:]}
    return _parse_fields(header)


@lru_cache(1024)
def _parse_fields_cached(header: bytes) -> _Fields:
    return _parse_fields(header)


def _parse_fields(header: bytes) -> _Fields:
    """Parse the "name=value" fields of `header`, up to the first that has no "="."""
    fields = {}
    position = 0
    while position < len(header):
        start = position + 4
        position = start + int.from_bytes(header[position:start], "little")
        name, separator, value = header[start:position].partition(b"=")
        if not separator:
            break
        fields[name] = value
    return fields
