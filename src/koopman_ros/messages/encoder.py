"""Serialising many messages that differ only in their stamp and numeric fields."""

import re
import struct
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import ArrayLike
from rosbags.interfaces import Nodetype
from rosbags.interfaces.typing import FieldDesc
from rosbags.typesys.store import Typestore

from koopman_ros.errors import KoopmanError, format_suggestion
from koopman_ros.messages.definitions import get_standard_typestore, parse_definition
from koopman_ros.messages.layout import MessageLayout
from koopman_ros.messages.payload_parser import CDR_HEADER_BYTES

_STAMP = struct.Struct("<iI")  # seconds, nanoseconds


class _FieldGroup(NamedTuple):
    """The fields of one numeric type. CDR aligns them, so one typed view of the payload addresses all."""

    view: np.ndarray  # of the payload after its CDR header
    element_indices: np.ndarray  # in `view`
    columns: np.ndarray  # indices in `MessageTemplate.fields`


class MessageTemplate:
    """Serialises ROS 2 messages of one type and shape to CDR, without ROS.

    The message is serialised once, and `pack` overwrites only its stamp and `fields`. The payloads can be
    passed to `BagWriter.write` or to an rclpy publisher. An instance is not thread-safe.

    Args:
        msgtype: A type name such as "sensor_msgs/msg/JointState".
        fields: The paths of the numeric fields that vary, such as "position.knee", "angular_velocity.x"
            or "points[3].positions[0]". Arrays are sized to contain them. A JointState takes its `name`
            array from these paths, unless `content` sets it.
        content: The constant fields as nested dicts and lists, such as {"header": {"frame_id": "base"}}.
            An integer in place of a list sets the array's length. All other fields are zero or empty.
        definition: The type's `.msg` source followed by its dependencies, as rosbag2 embeds it. May be
            None for a standard or installed type.

    Attributes:
        msgtype: The type name.
        fields: The field paths, in the order in which `pack` takes their values.

    Raises:
        KoopmanError: The type is unknown, or it lacks a field named in `fields` or `content`.

    Example:
        >>> template = MessageTemplate("sensor_msgs/msg/JointState", ["position.knee", "velocity.knee"])
        >>> payload = template.pack(20_000_000, [0.5, -1.0])
    """

    def __init__(
        self,
        msgtype: str,
        fields: Sequence[str] = (),
        content: Mapping[str, object] | None = None,
        definition: str | None = None,
    ) -> None:
        self.msgtype = msgtype
        self.fields = list(fields)
        typestore = get_standard_typestore()
        if definition or msgtype not in typestore.fielddefs:
            typestore = Typestore()
            typestore.register(parse_definition(msgtype, definition))
        message = _build_message(typestore, msgtype, content, [f".{field}" for field in fields], [])
        self._buffer = bytearray(typestore.serialize_cdr(message, msgtype, little_endian=True))
        layout = MessageLayout(msgtype, bytes(self._buffer), definition, max_array_length=sys.maxsize)
        self._stamp_offset = layout.stamp_offset
        self._groups = self._group_fields(layout)

    @property
    def element_indices(self) -> np.ndarray:
        """The index of each field in a typed view of the payload after its 4-byte CDR header.

        Only valid if all of `fields` have the same numeric type.
        """
        return self._groups[0].element_indices if self._groups else np.empty(0, np.int64)

    def pack(self, stamp_ns: int = 0, values: ArrayLike = ()) -> bytes:
        """Serialise one message.

        Args:
            stamp_ns: The header stamp [ns]. Ignored if the type has no stamp.
            values: (len(fields),) values in the order of `fields`. Each is cast to its field's type.

        Returns:
            The little-endian CDR payload, including its encapsulation header.
        """
        if self._stamp_offset is not None:
            _STAMP.pack_into(self._buffer, self._stamp_offset, *divmod(stamp_ns, 1_000_000_000))
        if len(self._groups) == 1:
            group = self._groups[0]
            group.view[group.element_indices] = values
        else:
            for group in self._groups:
                group.view[group.element_indices] = np.asarray(values)[group.columns]
        return bytes(self._buffer)

    def pack_many(self, stamps_ns: Sequence[int] | np.ndarray, rows: ArrayLike | None = None) -> list[bytes]:
        """Serialise several messages; a vectorised `pack`.

        Args:
            stamps_ns: (messages,) header stamps [ns].
            rows: (messages, len(fields)) values. May be None if `fields` is empty.

        Returns:
            One payload per stamp.
        """
        message_count = len(stamps_ns)
        if not message_count:
            return []
        payload_size = len(self._buffer)
        payloads = self._buffer * message_count
        if self._stamp_offset is not None:
            stamps = np.ndarray((message_count, 2), "<i4", payloads, self._stamp_offset, (payload_size, 4))
            stamps[:, 0], stamps[:, 1] = np.divmod(np.asarray(stamps_ns, np.int64), 1_000_000_000)
        for group in self._groups:
            shape = (message_count, len(group.view))
            strides = (payload_size, group.view.itemsize)
            views = np.ndarray(shape, group.view.dtype, payloads, CDR_HEADER_BYTES, strides)
            views[:, group.element_indices] = np.asarray(rows)[:, group.columns]
        return np.frombuffer(payloads, f"V{payload_size}").tolist()

    def _group_fields(self, layout: MessageLayout) -> list[_FieldGroup]:
        columns_by_format: dict[str, list[int]] = {}
        for column, field in enumerate(self.fields):
            if field not in layout.field_locations:
                suggestion = format_suggestion(field, layout.field_names)
                raise KoopmanError(f"{self.msgtype} has no numeric field '{field}'; {suggestion}")
            columns_by_format.setdefault(layout.field_locations[field].format_code, []).append(column)
        groups = []
        for format_code, columns in columns_by_format.items():
            offsets = np.array([layout.field_locations[self.fields[column]].offset for column in columns])
            element_indices = (offsets - CDR_HEADER_BYTES) // struct.calcsize(format_code)
            view = np.frombuffer(self._buffer, f"<{format_code}", element_indices.max() + 1, CDR_HEADER_BYTES)
            groups.append(_FieldGroup(view, element_indices, np.array(columns)))
        return groups


def _build_value(
    typestore: Typestore,
    description: FieldDesc,
    content: object,
    paths: list[str],
    joint_names: Sequence[str],
) -> object:
    """Build the rosbags value of a field.

    Args:
        typestore: The store that defines the message types.
        description: The field's type.
        content: The field's constant content, or None.
        paths: The numeric fields that the value must contain, relative to it.
        joint_names: The names of array elements, from the enclosing message.
    """
    if description[0] == Nodetype.BASE:
        default = "" if description[1][0] == "string" else 0
        return default if content is None else content
    if description[0] == Nodetype.NAME:
        field_contents = cast(Mapping[str, object] | None, content)
        return _build_message(typestore, description[1], field_contents, paths, joint_names)

    element_type, length = description[1]
    paths_by_index = _group_paths(paths, r"\[(\d+)\](.*)")
    if description[0] == Nodetype.SEQUENCE:
        is_named = any(path.startswith(".") for path in paths)
        length = max(
            (int(index) + 1 for index in paths_by_index), default=len(joint_names) if is_named else 0
        )
    element_contents: list[object] = []
    if isinstance(content, int):
        length = max(length, content)
    elif content is not None:
        element_contents = list(cast(Sequence[object], content))
    element_contents += [None] * (length - len(element_contents))
    elements = [
        _build_value(
            typestore, element_type, element_content, paths_by_index.get(str(index), []), joint_names
        )
        for index, element_content in enumerate(element_contents)
    ]
    if element_type[0] == Nodetype.BASE and element_type[1][0] != "string":
        base_type = element_type[1][0]
        return np.array(elements, "uint8" if base_type in ("byte", "char") else base_type)
    return elements


def _build_message(
    typestore: Typestore,
    msgtype: str,
    content: Mapping[str, object] | None,
    paths: list[str],
    joint_names: Sequence[str],
) -> object:
    """Build a rosbags message of the type `msgtype`. The other arguments are those of `_build_value`."""
    content = dict(content or {})
    descriptions = dict(typestore.fielddefs[msgtype][1])
    for name in content:
        if name not in descriptions:
            raise KoopmanError(f"{msgtype} has no field '{name}'; {format_suggestion(name, descriptions)}")
    if msgtype == "sensor_msgs/msg/JointState":
        matches = (re.fullmatch(r"\.\w+\.(.+)", path) for path in paths)
        content.setdefault("name", list(dict.fromkeys(match[1] for match in matches if match)))
    joint_names = cast(Sequence[str], content.get("name", content.get("joint_names", joint_names)))
    paths_by_field = _group_paths(paths, r"\.(\w+)(.*)")
    values = [
        _build_value(typestore, description, content.get(name), paths_by_field.get(name, []), joint_names)
        for name, description in descriptions.items()
    ]
    message_class: Callable[..., object] = typestore.types[msgtype]
    return message_class(*values)


def _group_paths(paths: list[str], pattern: str) -> dict[str, list[str]]:
    """Group the paths that match `pattern`, whose two groups are the first component and the remainder."""
    remainders: dict[str, list[str]] = {}
    for match in filter(None, map(re.compile(pattern).fullmatch, paths)):
        remainders.setdefault(match[1], []).append(match[2])
    return remainders
