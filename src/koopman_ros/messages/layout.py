"""The names and byte offsets of the numeric fields in a serialised message.

Payloads of one type whose strings and arrays have equal lengths have every number at the same offset.
Only the first is parsed; the others are decoded by reading those offsets.
"""

import re
import struct

import numpy as np

from koopman_ros.errors import KoopmanError
from koopman_ros.messages.payload_parser import (
    HEADER_TYPE,
    TIME_TYPE,
    ByteRange,
    FieldLocation,
    LongArray,
    MessageNode,
    Node,
    PayloadParser,
)

MAX_ARRAY_LENGTH = 4096  # a longer array is an image or a point cloud, whose elements are not channels

_STAMP_PATH = re.compile(r"(\.transforms\[\d+\])?\.header\.stamp|\.stamp|\.clock")


class MessageLayout:
    """The numeric fields of one payload.

    An element of an array that matches the message's `name` or `joint_names` has a path such as
    "position.knee". Any other has a path such as "data[3]".

    Args:
        msgtype: A type name such as "sensor_msgs/msg/JointState".
        payload: The serialised message.
        definition: The type's `.msg` or IDL source. May be None for a standard or installed type.
        is_ros1: Whether `payload` is in the ROS 1 wire format instead of CDR.
        max_array_length: The elements of a longer array are not listed as fields.

    Attributes:
        field_names: The path of every numeric field except the stamp, in wire order.
        field_locations: The location of each field, under both its named and its indexed path.
        quaternions: The four field paths of each quaternion.
        long_array_lengths: The length of each array that exceeds `max_array_length`, by path.
        stamp_offset: The offset of the stamp's seconds, which its nanoseconds follow; None without a stamp.
        byte_order: "<" or ">".
        size: The payload size [bytes] without padding.
        reserved_size: The size [bytes] of the buffer that rclpy allocates for this payload.
        signature_offsets: The offsets of the bytes that identify the layout: lengths and element names.
        signature_bytes: The values of those bytes.

    Raises:
        KoopmanError: `payload` is not a valid `msgtype`, or has an encapsulation other than plain CDR.
    """

    def __init__(
        self,
        msgtype: str,
        payload: bytes,
        definition: str | None = None,
        is_ros1: bool = False,
        max_array_length: int = MAX_ARRAY_LENGTH,
    ) -> None:
        parser = PayloadParser(msgtype, payload, definition, is_ros1, max_array_length)
        root = parser.parse_payload()
        self.byte_order = parser.byte_order
        self.size = parser.size
        self.reserved_size = parser.reserved_size

        collector = _FieldCollector(msgtype, payload)
        collector.collect_fields(root, "", "", [])
        self.field_names = collector.field_names
        self.field_locations = collector.field_locations
        self.quaternions = collector.quaternions
        self.long_array_lengths = collector.long_array_lengths
        self.stamp_offset = collector.stamp_offset

        signature_ranges = sorted(parser.structure_ranges + collector.name_ranges)
        offsets = [offset for start, stop in signature_ranges for offset in range(start, stop)]
        self.signature_offsets = np.array(offsets, np.int64)
        self.signature_bytes = np.frombuffer(payload, np.uint8)[self.signature_offsets]

    def matches_payload(self, payload: bytes) -> bool:
        """Return whether `payload`, which is of the same type, has this layout."""
        if len(payload) < self.size:
            return False
        signature = np.frombuffer(payload, np.uint8)[self.signature_offsets]
        return signature.tobytes() == self.signature_bytes.tobytes()

    def read_stamp(self, payload: bytes) -> int:
        """Return the stamp [ns] of `payload`, or 0 if the type has none."""
        if self.stamp_offset is None:
            return 0
        seconds, nanoseconds = struct.unpack_from(f"{self.byte_order}iI", payload, self.stamp_offset)
        return seconds * 1_000_000_000 + nanoseconds


class _FieldCollector:
    """Traverses a payload's tree and assigns a path to each number. See `MessageLayout` for the results."""

    def __init__(self, msgtype: str, payload: bytes) -> None:
        self.field_names: list[str] = []
        self.field_locations: dict[str, FieldLocation] = {}
        self.quaternions: list[list[str]] = []
        self.long_array_lengths: dict[str, int] = {}
        self.stamp_offset: int | None = None
        self.name_ranges: list[ByteRange] = []  # the strings that the paths depend on
        self._msgtype = msgtype
        self._payload = payload

    def collect_fields(self, node: Node, path: str, indexed_path: str, element_names: list[str]) -> None:
        """Collect the fields under `node`.

        Args:
            node: A subtree.
            path: Its path with a leading dot, such as ".position.knee".
            indexed_path: The same path with indices for names, such as ".position[1]".
            element_names: The joint names of the enclosing message.
        """
        if isinstance(node, FieldLocation):
            self.field_names.append(path[1:])
            self.field_locations[path[1:]] = node
            self.field_locations[indexed_path[1:]] = node
        elif isinstance(node, LongArray):
            self.long_array_lengths[path[1:]] = node.length
        elif isinstance(node, list):
            self._collect_array(node, path, indexed_path, element_names)
        elif isinstance(node, MessageNode):
            self._collect_message(node, path, indexed_path, element_names)

    def _collect_array(
        self, elements: list[Node], path: str, indexed_path: str, element_names: list[str]
    ) -> None:
        # A trajectory's points are indexed by time, even when their count equals the joint count.
        is_named = len(elements) == len(element_names) and not path.endswith(".points")
        nested_names = [] if is_named else element_names
        for index, element in enumerate(elements):
            suffix = f".{element_names[index]}" if is_named else self._get_element_suffix(element, index)
            self.collect_fields(element, path + suffix, f"{indexed_path}[{index}]", nested_names)

    def _collect_message(
        self, message: MessageNode, path: str, indexed_path: str, element_names: list[str]
    ) -> None:
        time_offset = _get_time_offset(message)
        if time_offset is not None and _STAMP_PATH.fullmatch(indexed_path):
            if self.stamp_offset is None:
                self.stamp_offset = time_offset
            return
        declared_names = self._read_element_names(message)
        if declared_names is not None:
            element_names = declared_names
        for field, child in message.fields.items():
            if (message.msgtype, field) != (HEADER_TYPE, "seq"):
                self.collect_fields(child, f"{path}.{field}", f"{indexed_path}.{field}", element_names)
        if message.msgtype.endswith("/Quaternion") and sorted(message.fields) == list("wxyz"):
            self.quaternions.append([f"{path}.{axis}"[1:] for axis in message.fields])

    def _read_element_names(self, message: MessageNode) -> list[str] | None:
        """Return the strings of the name array: None if there is none, [] if one is empty or repeated."""
        for field, child in message.fields.items():
            if not (field.endswith(("name", "names")) and isinstance(child, list)):
                continue
            names = [self._read_name(element) for element in child if isinstance(element, ByteRange)]
            if names:
                return names if all(names) and len(set(names)) == len(names) else []
        return None

    def _get_element_suffix(self, element: Node, index: int) -> str:
        """Return "[index]", or ".child_frame" for a transform: each publisher of /tf sends other frames."""
        if isinstance(element, MessageNode) and element.msgtype.endswith("/TransformStamped"):
            child_frame = element.fields.get("child_frame_id")
            if isinstance(child_frame, ByteRange):
                return "." + self._read_name(child_frame)
        return f"[{index}]"

    def _read_name(self, byte_range: ByteRange) -> str:
        """Decode the string at `byte_range`, and add that range to `name_ranges`."""
        self.name_ranges.append(byte_range)
        try:
            return bytes(self._payload[byte_range.start : byte_range.stop]).rstrip(b"\0").decode()
        except UnicodeDecodeError:
            raise KoopmanError(f"a joint or frame name in a {self._msgtype} message is not UTF-8") from None


def _get_time_offset(message: MessageNode) -> int | None:
    """Return the offset of a Time of two 32-bit integers, else None. A bag can redefine that type."""
    if message.msgtype != TIME_TYPE or len(message.fields) != 2:
        return None
    integers = [
        field
        for field in message.fields.values()
        if isinstance(field, FieldLocation) and field.format_code in "iI"
    ]
    return integers[0].offset if len(integers) == 2 else None
