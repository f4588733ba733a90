"""Decoding the payloads of one topic into rows of numbers, in compiled code."""

from collections.abc import Mapping

import numpy as np
from numba import njit

from koopman_ros.errors import KoopmanError
from koopman_ros.messages.layout import MessageLayout

NO_STAMP = np.iinfo(np.int64).min
MAX_FIELD_COUNT = 20_000  # numeric fields of one topic

_MAX_PADDING_BYTES = 3  # DDS pads a payload to a multiple of 4 bytes
_LAYOUT_CACHE_SIZE = 16
# Payloads compared with a layout per call. It keeps the time linear when every payload has a new layout.
_BATCH_SIZE = 4096
_FLAG_FORMAT_CODES = "?bB"
_FLOAT, _SIGNED, _UNSIGNED = range(3)

# The arguments `header`, `signature` and `field_table` of `gather_fields`. The live sampler passes them
# to compiled code for every message, and Numba dispatches a plain tuple faster than a named one.
PackedLayout = tuple[np.ndarray, np.ndarray, np.ndarray]
# Its minimum payload size is so large that it matches no payload.
NO_LAYOUT = np.array([1 << 62, -1, 0]), np.empty((0, 2), np.uint32), np.empty((0, 4), np.uint32)


class MessageDecoder:
    """Decodes the numeric fields of one topic's payloads, and caches their layouts.

    Args:
        msgtype: A type name such as "sensor_msgs/msg/JointState".
        definition: The type's `.msg` or IDL source. May be None for a standard or installed type.
        columns: The output column of each field to decode. With None, every field gets a column when it
            first occurs, and `flag_fields`, `quaternions` and `long_array_lengths` are filled in.
        is_ros1: Whether payloads are in the ROS 1 wire format instead of CDR.
        require_exact_size: Whether to reject a payload that is longer than the definition implies, which
            indicates a wrong definition.

    Attributes:
        flag_fields: The boolean and single-byte fields, which must not be interpolated.
        quaternions: The four field paths of each quaternion.
        long_array_lengths: The length of each array that is too long to decode, by path.
        damaged_count: The number of payloads that could not be decoded.
        last_error: The error message for the most recent of them.
        packed_layouts: The cached layouts, newest first.
    """

    def __init__(
        self,
        msgtype: str,
        definition: str | None = None,
        columns: Mapping[str, int] | None = None,
        is_ros1: bool = False,
        require_exact_size: bool = False,
    ) -> None:
        self.msgtype = msgtype
        self.columns = dict(columns or {})
        self.flag_fields: set[str] = set()
        self.quaternions: list[list[str]] = []
        self.long_array_lengths: dict[str, int] = {}
        self.damaged_count = 0
        self.last_error = ""
        self.packed_layouts: list[PackedLayout] = []
        self._definition = definition
        self._is_ros1 = is_ros1
        self._require_exact_size = require_exact_size
        self._discovers_fields = columns is None

    def decode_payloads(
        self, buffer: np.ndarray, spans: np.ndarray, stamps: np.ndarray, values: np.ndarray
    ) -> np.ndarray:
        """Decode payloads into rows of `stamps` and `values`.

        Args:
            buffer: The uint8 array that contains the payloads.
            spans: (payloads, 3) start offset in `buffer`, size [bytes] and output row.
            stamps: (rows,) output stamps [ns]; `NO_STAMP` for a type without one.
            values: (rows, columns) output. The entry of a field that a payload lacks is not modified.

        Returns:
            `values`, or a copy with additional NaN-filled columns if new fields were discovered.
        """
        for batch_start in range(0, len(spans), _BATCH_SIZE):
            pending = spans[batch_start : batch_start + _BATCH_SIZE].copy()
            for layout in self.packed_layouts:
                unmatched_count = gather_fields(buffer, pending, *layout, stamps, values)
                pending = pending[:unmatched_count]
            while len(pending):
                start, size, _ = pending[0]
                if not self.add_layout(buffer[start : start + size].tobytes()):
                    pending = pending[1:]
                    continue
                new_column_count = len(self.columns) - values.shape[1]
                if self._discovers_fields and new_column_count > 0:
                    values = np.pad(values, ((0, 0), (0, new_column_count)), constant_values=np.nan)
                unmatched_count = gather_fields(buffer, pending, *self.packed_layouts[0], stamps, values)
                pending = pending[:unmatched_count]
        return values

    def add_layout(self, payload: bytes) -> bool:
        """Insert the layout of `payload` at the front of `packed_layouts`. Returns False if it is invalid."""
        try:
            layout = MessageLayout(self.msgtype, payload, self._definition, self._is_ros1)
            max_size = max(layout.size, layout.reserved_size) + _MAX_PADDING_BYTES
            if self._require_exact_size and len(payload) > max_size:
                raise KoopmanError(f"a message is longer than the definition of {self.msgtype}")
        except KoopmanError as error:
            self.damaged_count += 1
            self.last_error = str(error)
            return False
        if self._discovers_fields:
            self._register_fields(layout)
        packed_layout = _pack_layout(layout, self.columns)
        self.packed_layouts = [packed_layout, *self.packed_layouts[: _LAYOUT_CACHE_SIZE - 1]]
        return True

    def _register_fields(self, layout: MessageLayout) -> None:
        for field in layout.field_names[: max(MAX_FIELD_COUNT - len(self.columns), 0)]:
            self.columns.setdefault(field, len(self.columns))
        for field in layout.field_names:
            if layout.field_locations[field].format_code in _FLAG_FORMAT_CODES:
                self.flag_fields.add(field)
        self.quaternions += [fields for fields in layout.quaternions if fields not in self.quaternions]
        self.long_array_lengths.update(layout.long_array_lengths)


def _pack_layout(layout: MessageLayout, columns: Mapping[str, int]) -> PackedLayout:
    field_table = []
    for field, column in columns.items():
        if field in layout.field_locations:
            offset, format_code = layout.field_locations[field]
            field_table.append(
                (offset, np.dtype(format_code).itemsize, _get_number_kind(format_code), column)
            )
    stamp_offset = -1 if layout.stamp_offset is None else layout.stamp_offset
    header = np.array([layout.size, stamp_offset, layout.byte_order == ">"], np.int64)
    signature = np.column_stack([layout.signature_offsets, layout.signature_bytes]).astype(np.uint32)
    return header, signature, np.array(field_table, np.uint32).reshape(-1, 4)


def _get_number_kind(format_code: str) -> int:
    if format_code in "fd":
        return _FLOAT
    return _SIGNED if format_code.islower() else _UNSIGNED


@njit(cache=True, inline="always")
def read_unsigned(buffer: np.ndarray, offset: int, size: int, is_big_endian: bool = False) -> np.uint64:
    """Read the unsigned integer of `size` bytes at `offset`, which need not be aligned."""
    bits = np.uint64(0)
    for byte_index in range(size):
        significance = size - 1 - byte_index if is_big_endian else byte_index
        bits |= np.uint64(buffer[np.uint64(offset + byte_index)]) << np.uint64(8 * significance)
    return bits


@njit(cache=True)
def gather_fields(
    buffer: np.ndarray,
    spans: np.ndarray,
    header: np.ndarray,
    signature: np.ndarray,
    field_table: np.ndarray,
    stamps: np.ndarray,
    values: np.ndarray,
) -> int:
    """Decode the payloads that match one layout.

    Args:
        buffer: The uint8 array that contains the payloads.
        spans: (payloads, 3) start offset in `buffer`, size [bytes] and output row. The rows of the
            payloads that do not match are moved to the front.
        header: (3,) minimum payload size, stamp offset or -1, and whether the payload is big-endian.
        signature: (bytes, 2) offset and value of each byte that identifies the layout.
        field_table: (fields, 4) offset, size, number kind and output column.
        stamps: (rows,) output stamps [ns].
        values: (rows, columns) output values.

    Returns:
        The number of payloads that do not match.
    """
    min_payload_size = header[0]
    stamp_offset = header[1]
    is_big_endian = header[2] != 0
    unmatched_count = 0
    for index in range(len(spans)):
        start = spans[index, 0]
        payload_size = spans[index, 1]
        row = spans[index, 2]
        is_match = payload_size >= min_payload_size
        for byte_index in range(len(signature) if is_match else 0):
            if buffer[np.uint64(start + signature[byte_index, 0])] != signature[byte_index, 1]:
                is_match = False
                break
        if not is_match:
            spans[unmatched_count, 0] = start
            spans[unmatched_count, 1] = payload_size
            spans[unmatched_count, 2] = row
            unmatched_count += 1
            continue
        stamps[row] = NO_STAMP
        if stamp_offset >= 0:
            seconds = np.int32(read_unsigned(buffer, start + stamp_offset, 4, is_big_endian))
            nanoseconds = np.int64(read_unsigned(buffer, start + stamp_offset + 4, 4, is_big_endian))
            stamps[row] = np.int64(seconds) * 1_000_000_000 + nanoseconds
        for field_index in range(len(field_table)):
            offset = start + field_table[field_index, 0]
            size = int(field_table[field_index, 1])
            kind = field_table[field_index, 2]
            if size == 8 and not is_big_endian:  # a constant size compiles to one load instruction
                bits = read_unsigned(buffer, offset, 8, False)
            else:
                bits = read_unsigned(buffer, offset, size, is_big_endian)
            if kind == _FLOAT and size == 8:
                value = np.uint64(bits).view(np.float64)
            elif kind == _FLOAT:
                value = np.float64(np.uint32(bits).view(np.float32))
            elif kind == _SIGNED:
                value = np.float64(np.int64(bits) << (64 - 8 * size) >> (64 - 8 * size))  # sign extension
            else:
                value = np.float64(bits)
            values[row, field_table[field_index, 3]] = value
    return unmatched_count
