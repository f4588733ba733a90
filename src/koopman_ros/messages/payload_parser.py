"""Parsing one CDR or ROS 1 payload into a tree of byte offsets."""

import struct
from typing import NamedTuple

import numpy as np
from rosbags.interfaces import Nodetype
from rosbags.interfaces.typing import FieldDesc

from koopman_ros.errors import KoopmanError
from koopman_ros.messages.definitions import parse_definition

MAX_NESTING_DEPTH = 32  # messages within messages
CDR_HEADER_BYTES = 4  # the encapsulation header; alignment is relative to its end
HEADER_TYPE = "std_msgs/msg/Header"
TIME_TYPE = "builtin_interfaces/msg/Time"

_FORMAT_CODES = {
    **{"bool": "?", "byte": "B", "octet": "B", "char": "B", "float32": "f", "float64": "d"},
    **{"int8": "b", "int16": "h", "int32": "i", "int64": "q"},
    **{"uint8": "B", "uint16": "H", "uint32": "I", "uint64": "Q"},
}
_STRING_TYPES = ("string", "wstring")
_PLACEHOLDER_FIELD = "structure_needs_at_least_one_member"  # rosidl's only field of an empty message
_CDR_ENCAPSULATIONS = (b"\0\0", b"\0\1")  # plain CDR (XCDR1), big- and little-endian
_WIDE_CHARACTER_BYTES = 4  # ROS 2 serialises each UTF-16 code unit of a wstring as a uint32

# An empty message occupies no bytes in ROS 1, so the payload size alone does not bound the parsing time.
_MESSAGE_COUNT_ALLOWANCE = 10_000
_MAX_MESSAGES_PER_BYTE = 8

# The differences between the ROS 1 wire format and the ROS 2 type of the same name.
_ROS1_FORMAT_CODES = _FORMAT_CODES | {"byte": "b"}
_UINT32: FieldDesc = (Nodetype.BASE, ("uint32", 0))
_INT32: FieldDesc = (Nodetype.BASE, ("int32", 0))
_ROS1_FIELDS: dict[str, list[tuple[str, FieldDesc]]] = {
    TIME_TYPE: [("sec", _UINT32), ("nanosec", _UINT32)],
    "builtin_interfaces/msg/Duration": [("sec", _INT32), ("nanosec", _INT32)],
    HEADER_TYPE: [
        ("seq", _UINT32),
        ("stamp", (Nodetype.NAME, TIME_TYPE)),
        ("frame_id", (Nodetype.BASE, ("string", 0))),
    ],
}


class FieldLocation(NamedTuple):
    """The location and type of one number in a payload."""

    offset: int  # bytes from the start of the payload
    format_code: str  # the `struct` format character


class ByteRange(NamedTuple):
    """A half-open range of payload offsets. In the tree, it is the content of a string."""

    start: int
    stop: int


class LongArray(NamedTuple):
    """An array whose elements are omitted from the tree."""

    length: int


class MessageNode(NamedTuple):
    """A message in the tree, with its fields in wire order."""

    msgtype: str
    fields: dict[str, "Node"]


type Node = FieldLocation | ByteRange | LongArray | MessageNode | list[Node] | None  # None is a wstring


class PayloadParser:
    """Parses one payload of the type `msgtype`. The arguments are those of `MessageLayout`.

    Attributes:
        byte_order: "<" or ">".
        size: The number of bytes parsed. A payload may have padding after them.
        reserved_size: The buffer size that rosidl computes, which `serialize_message` returns in full. It
            exceeds `size` because it counts alignment for empty sequences and a terminator per wstring.
        structure_ranges: The bytes that determine the offsets: the encapsulation and the length prefixes.
    """

    def __init__(
        self, msgtype: str, payload: bytes, definition: str | None, is_ros1: bool, max_array_length: int
    ) -> None:
        if not is_ros1 and len(payload) >= 2 and bytes(payload[:2]) not in _CDR_ENCAPSULATIONS:
            raise KoopmanError(
                f"a {msgtype} message has the encapsulation 0x{payload[:2].hex()}, which is not plain CDR; "
                "if the publisher uses XCDR2, set its data representation to XCDR1"
            )
        self.byte_order = "<" if is_ros1 or payload[1:2] != b"\0" else ">"
        self.size = 0 if is_ros1 else CDR_HEADER_BYTES
        self.reserved_size = self.size
        self.structure_ranges = [] if is_ros1 else [ByteRange(0, 2)]
        self._msgtype = msgtype
        self._types = parse_definition(msgtype, definition)
        self._payload = payload
        self._max_array_length = max_array_length
        self._is_ros1 = is_ros1
        self._format_codes = _ROS1_FORMAT_CODES if is_ros1 else _FORMAT_CODES
        self._remaining_message_count = _MESSAGE_COUNT_ALLOWANCE + _MAX_MESSAGES_PER_BYTE * len(payload)

    def parse_payload(self) -> MessageNode:
        """Return the tree of the payload. Raises KoopmanError if it does not match the definition."""
        try:
            return self._parse_message(self._msgtype, depth=1)
        except KeyError as error:
            raise KoopmanError(f"{self._msgtype} uses the undefined or unsupported type {error}") from None
        except struct.error:
            raise KoopmanError(f"a message is too short for the definition of {self._msgtype}") from None

    def _consume_elements(self, element_size: int, count: int = 1) -> int:
        """Advance over `count` aligned elements of `element_size` bytes, and return the first's offset."""
        if not self._is_ros1:
            self.reserved_size += (CDR_HEADER_BYTES - self.reserved_size) % element_size
            self.reserved_size += element_size * count
            if count:
                self.size += (CDR_HEADER_BYTES - self.size) % element_size
        start = self.size
        self.size += element_size * count
        if self.size > len(self._payload):
            raise struct.error
        return start

    def _read_length(self) -> int:
        start = self._consume_elements(4)
        self.structure_ranges.append(ByteRange(start, start + 4))
        return int(struct.unpack_from(f"{self.byte_order}I", self._payload, start)[0])

    def _parse_value(self, description: FieldDesc, depth: int) -> Node:
        if description[0] == Nodetype.NAME:
            return self._parse_message(description[1], depth + 1)
        if description[0] == Nodetype.BASE:
            return self._parse_primitive(description[1][0])
        element, fixed_length = description[1]
        length = fixed_length if description[0] == Nodetype.ARRAY else self._read_length()
        return self._parse_array(element, length, depth)

    def _parse_primitive(self, base_type: str) -> Node:
        if base_type == "string":
            start = self._consume_elements(1, self._read_length())
            return ByteRange(start, self.size)
        if base_type == "wstring":
            self._skip_wide_string()
            return None
        format_code = self._format_codes[base_type]
        return FieldLocation(self._consume_elements(struct.calcsize(format_code)), format_code)

    def _parse_array(self, element: FieldDesc, length: int, depth: int) -> Node:
        if length < 0:
            raise KoopmanError(f"the definition of {self._msgtype} has the array size {length}; correct it")
        if element[0] == Nodetype.BASE and element[1][0] not in _STRING_TYPES:
            format_code = self._format_codes[element[1][0]]
            element_size = struct.calcsize(format_code)
            start = self._consume_elements(element_size, length)
            if length > self._max_array_length:
                return LongArray(length)
            return [FieldLocation(start + element_size * index, format_code) for index in range(length)]
        if length > len(self._payload) and not self._is_ros1:
            raise struct.error
        elements = [self._parse_value(element, depth) for _ in range(length)]
        return LongArray(length) if length > self._max_array_length else elements

    def _parse_message(self, msgtype: str, depth: int) -> MessageNode:
        self._remaining_message_count -= 1
        if depth > MAX_NESTING_DEPTH or self._remaining_message_count < 0:
            raise KoopmanError(
                f"{self._msgtype} nests messages more than {MAX_NESTING_DEPTH} deep, or more of them than "
                f"{len(self._payload)} bytes can contain; check its definition"
            )
        _, fields = self._types[msgtype]
        if not fields or fields[0][0] == _PLACEHOLDER_FIELD:
            # An empty message is one byte in CDR, and none in ROS 1.
            self._consume_elements(1, 0 if self._is_ros1 else 1)
            return MessageNode(msgtype, {})
        if self._is_ros1:
            fields = _ROS1_FIELDS.get(msgtype, fields)
        children = {name: self._parse_value(description, depth) for name, description in fields}
        return MessageNode(msgtype, children)

    def _skip_wide_string(self) -> None:
        length = self._read_length()
        start = self._consume_elements(_WIDE_CHARACTER_BYTES, length)
        self.reserved_size += _WIDE_CHARACTER_BYTES
        code_units = np.frombuffer(self._payload, f"{self.byte_order}u4", length, start)
        if (code_units > 0xFFFF).any():
            raise KoopmanError(
                f"a wstring in {self._msgtype} does not have {_WIDE_CHARACTER_BYTES} bytes per UTF-16 "
                "code unit; record it with Fast DDS"
            )
