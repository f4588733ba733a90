"""Reading MCAP (https://mcap.dev/spec), one chunk of messages at a time."""

import os
import re
import struct
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from koopman_ros.bags.decompression import MAX_CHUNK_BYTES, Decompressor
from koopman_ros.bags.storage import (
    BLOCK_BYTES,
    MAX_RECOVERY_COUNT,
    MessageBlock,
    Storage,
    Topic,
    describe_data_loss,
    find_record,
    is_transient_local,
    make_topic_absolute,
)
from koopman_ros.messages import decoder
from koopman_ros.messages.decoder import read_unsigned
from koopman_ros.messages.definition_parser import normalize_type_name
from koopman_ros.messages.definitions import decode_definition
from koopman_ros.numerics.numba_cache import compile_with_dependencies

MAGIC = b"\x89MCAP0\r\n"

_FOOTER = 2
_SCHEMA = 3
_CHANNEL = 4
_MESSAGE = 5
_CHUNK = 6
_DATA_END = 15  # the highest opcode that the specification defines

_PREFIX = struct.Struct("<BQ")  # a record's opcode and length
_PREFIX_BYTES = _PREFIX.size
_MESSAGE_FIELD_BYTES = 22  # channel, sequence, log time and publish time
_MAX_RECORD_BYTES = 1 << 40  # a greater length indicates damage, not a truncated record
_FOOTER_RECORD = struct.Struct("<BQQQI8s")
_CHUNK_FIELDS = struct.Struct("<QQQI")  # start time, end time, uncompressed size, CRC
_MAX_CHUNK_HEADER_BYTES = 256  # those fields, the compression's name and the compressed size
_DEFINITION_ENCODINGS = (b"ros2msg", b"ros2idl", b"ros1msg")

_RESUME_PATTERN = re.compile(rb"[\x05\x06]....\0\0\0\0", re.DOTALL)  # the prefix of a message or a chunk
_RESUME_CHAIN_LENGTH = 4  # consecutive valid prefixes that confirm a match of the pattern


class _Schema(NamedTuple):
    msgtype: str
    definition: str | None


class _RecordPrefix(NamedTuple):
    opcode: int
    length: int  # of the record's body [bytes]


class McapStorage(Storage):
    """An MCAP file, with or without chunks and a summary section."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._schemas: dict[int, _Schema] = {}
        self._channels: dict[int, Topic] = {}

    def read_topics(self) -> list[Topic]:
        """Read the channels from the summary section, or from the data section if that is incomplete."""
        with self.path.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size - _FOOTER_RECORD.size, 0))
            _, _, summary_start, _, _, magic = _FOOTER_RECORD.unpack(file.read().rjust(_FOOTER_RECORD.size))
        if magic == MAGIC and 0 < summary_start < size:
            for _ in self._read_messages(summary_start):
                pass
        if (
            self.data_loss
            or not self._channels
            or any(not topic.msgtype for topic in self._channels.values())
        ):
            for _ in self._read_messages(len(MAGIC)):
                pass
        return list(self._channels.values())

    def iterate_blocks(self, topic_names: Sequence[str]) -> Iterator[MessageBlock]:
        """Yield the messages of `topic_names` in file order."""
        topic_indices = np.full(1 << 16, -1)
        for channel_id, topic in self._channels.items():
            topic_indices[channel_id] = topic_names.index(topic.name) if topic.name in topic_names else -1
        for block in self._read_messages(len(MAGIC)):
            block = block._replace(topic_indices=topic_indices[block.topic_indices])
            is_selected = block.topic_indices >= 0
            if is_selected.any():
                yield block.select_rows(is_selected)

    def _read_messages(self, position: int) -> Iterator[MessageBlock]:
        """Yield the messages from `position` on, with channel ids as topic indices. Sets `data_loss`."""
        reader = _RecordReader(Decompressor(self.path), self._store_declaration)
        previous: MessageBlock | None = None
        with self.path.open("rb") as file:
            for block in reader.read_section(file, position, in_chunk=False):
                if previous is not None:
                    # Damage is detected at a record's prefix, so it may begin in the message before that.
                    yield previous if block is not None else previous.select_rows(slice(-1))
                previous = block
        if previous is not None:
            yield previous
        self.data_loss = describe_data_loss(reader.damaged_count, is_truncated=not reader.is_at_end)

    def _store_declaration(self, opcode: int, body: BytesIO) -> None:
        """Store a schema or channel record. Raises struct.error or UnicodeDecodeError if it is damaged."""
        if opcode == _SCHEMA:
            (schema_id,) = struct.unpack("<H", body.read(2))
            name = normalize_type_name(_read_field(body).decode())
            encoding = _read_field(body)
            source = _read_field(body)
            is_ros = encoding in _DEFINITION_ENCODINGS
            self._schemas[schema_id] = _Schema(name, decode_definition(source) if is_ros else None)
        else:
            channel_id, schema_id = struct.unpack("<HH", body.read(4))
            topic_name = make_topic_absolute(_read_field(body).decode())
            message_encoding = _read_field(body).decode()
            latched = is_transient_local(_read_field(body))
            schema = self._schemas.get(schema_id, _Schema("", None))
            self._channels[channel_id] = Topic(
                topic_name, schema.msgtype, schema.definition, message_encoding, latched
            )


class _RecordReader:
    """One pass over a file. Its generators yield blocks of messages, and None at each damaged region."""

    def __init__(
        self, decompressor: Decompressor, handle_declaration: Callable[[int, BytesIO], None]
    ) -> None:
        self.damaged_count = 0
        self.is_at_end = False  # whether the end of the data or summary section was reached
        self._decompressor = decompressor
        self._handle_declaration = handle_declaration

    def read_section(
        self, stream: BinaryIO, position: int, in_chunk: bool, is_complete: bool = False
    ) -> Iterator[MessageBlock | None]:
        """Read the records from `position` on. Unless `is_complete`, the last may be truncated."""
        end = stream.seek(0, os.SEEK_END)
        read_size = BLOCK_BYTES
        while position < end and not self.is_at_end:
            stream.seek(position)
            data = stream.read(read_size)
            if not data:  # the file was truncated while it was being read
                return
            records, scanned_size = _scan_records(np.frombuffer(data, np.uint8))
            yield from self._read_records(data, records, in_chunk)
            position += scanned_size
            read_size = BLOCK_BYTES
            if position >= end or self.is_at_end:
                return

            opcode, length = _read_prefix(stream, position)
            if _is_valid_prefix(opcode, length):
                if _PREFIX_BYTES + length <= end - position:
                    read_size = max(BLOCK_BYTES, _PREFIX_BYTES + length)
                    continue
                if opcode == _CHUNK and not in_chunk:
                    body = stream.read(min(end - position, MAX_CHUNK_BYTES))
                    yield from self._read_chunk(body, is_complete=False)
                    return
                is_truncated = not is_complete
            else:
                is_truncated = not is_complete and opcode != 0 and end - position < _PREFIX_BYTES

            resume_position = None
            if self.damaged_count < MAX_RECOVERY_COUNT:
                is_record = partial(_is_record_chain_start, stream, end)
                resume_position = find_record(stream, position + 1, _RESUME_PATTERN, is_record)
            if resume_position is not None or not is_truncated:
                self.damaged_count += 1
                yield None
            position = end if resume_position is None else resume_position

    def _read_records(
        self, data: bytes, records: np.ndarray, in_chunk: bool
    ) -> Iterator[MessageBlock | None]:
        """Process `records`, the result of `_scan_records` for `data`."""
        opcodes, starts, sizes, channel_ids, received_ns = records.T
        messages = MessageBlock(np.frombuffer(data, np.uint8), channel_ids, received_ns, starts, sizes)
        run_start = 0
        for index in np.flatnonzero(opcodes != _MESSAGE).tolist():
            if index > run_start:
                yield messages.select_rows(slice(run_start, index))
            run_start = index + 1
            opcode = opcodes[index]
            body = memoryview(data)[starts[index] : starts[index] + sizes[index]]
            if opcode in (_SCHEMA, _CHANNEL):
                try:
                    self._handle_declaration(opcode, BytesIO(body))
                except (struct.error, UnicodeDecodeError):
                    self.damaged_count += 1
            elif in_chunk:
                self.damaged_count += 1
            elif opcode == _CHUNK:
                yield from self._read_chunk(body, is_complete=True)
            else:
                self.is_at_end = True
                return
        if run_start < len(records):
            yield messages.select_rows(slice(run_start, None))

    def _read_chunk(self, body: bytes | memoryview, is_complete: bool) -> Iterator[MessageBlock | None]:
        """Read a chunk record. Unless `is_complete`, it is truncated, and its intact messages are read."""
        stream = BytesIO(body[:_MAX_CHUNK_HEADER_BYTES])
        try:
            _, _, size, checksum = _CHUNK_FIELDS.unpack(stream.read(_CHUNK_FIELDS.size))
            compression = _read_field(stream)
            (compressed_size,) = struct.unpack("<Q", stream.read(8))
        except struct.error:
            self.damaged_count += is_complete
            return
        compressed = bytes(body[stream.tell() : stream.tell() + compressed_size])
        data = self._decompressor.decompress(compression, compressed, size)
        if data is None or (is_complete and not _is_intact_chunk(data, size, checksum)):
            self.damaged_count += 1
            return
        yield from self.read_section(BytesIO(data), 0, in_chunk=True, is_complete=is_complete)


def _is_intact_chunk(data: bytes, size: int, checksum: int) -> bool:
    """Return whether `data` has the declared `size` and CRC. A `checksum` of 0 means none was computed."""
    return len(data) == size and (not checksum or checksum == zlib.crc32(data))


def _read_field(body: BytesIO) -> bytes:
    """Read the next length-prefixed field. Raises struct.error if the record ends within it."""
    (length,) = struct.unpack("<I", body.read(4))
    field = body.read(length)
    if len(field) < length:
        raise struct.error
    return field


def _read_prefix(stream: BinaryIO, position: int) -> _RecordPrefix:
    """Read the record prefix at `position`, padded with zeros at the end of `stream`."""
    stream.seek(position)
    return _RecordPrefix._make(_PREFIX.unpack(stream.read(_PREFIX_BYTES).ljust(_PREFIX_BYTES, b"\0")))


def _is_valid_prefix(opcode: int, length: int) -> bool:
    min_length = _MESSAGE_FIELD_BYTES if opcode == _MESSAGE else 0
    return opcode != 0 and min_length <= length < _MAX_RECORD_BYTES


def _is_record_chain_start(stream: BinaryIO, end: int, position: int) -> bool:
    """Return whether `position` starts `_RESUME_CHAIN_LENGTH` valid records, or fewer that end the stream."""
    for _ in range(_RESUME_CHAIN_LENGTH):
        opcode, length = _read_prefix(stream, position)
        position += _PREFIX_BYTES + length
        if opcode > _DATA_END or not _is_valid_prefix(opcode, length) or position > end:
            return False
        if position == end or opcode == _FOOTER:
            break
    return True


@compile_with_dependencies(decoder)
def _scan_records(buffer: np.ndarray) -> tuple[np.ndarray, int]:
    """Index the records in `buffer`, up to the first that is invalid or incomplete.

    Returns:
        The records that a reader needs as (count, 5) rows of opcode, start, size, channel id and
        log time [ns], where a message's start and size are its payload's; and the bytes scanned.
    """
    records = np.empty((len(buffer) // _PREFIX_BYTES + 1, 5), np.int64)
    position = 0
    count = 0
    while position + _PREFIX_BYTES <= len(buffer):
        opcode = buffer[position]
        start = position + _PREFIX_BYTES
        size = int(np.int64(read_unsigned(buffer, position + 1, 8, False)))
        min_size = _MESSAGE_FIELD_BYTES if opcode == _MESSAGE else 0
        if opcode == 0 or not min_size <= size <= len(buffer) - start:
            break
        position = start + size
        records[count, 0] = opcode
        records[count, 1] = start + min_size
        records[count, 2] = size - min_size
        if opcode == _MESSAGE:
            records[count, 3] = read_unsigned(buffer, start, 2, False)
            records[count, 4] = np.int64(read_unsigned(buffer, start + 6, 8, False))
            count += 1
        elif opcode in (_SCHEMA, _CHANNEL, _CHUNK, _DATA_END, _FOOTER):
            count += 1
    return records[:count].copy(), position
