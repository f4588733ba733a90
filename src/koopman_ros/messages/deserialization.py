"""Deserialising a whole standard message without ROS, for types whose layout differs between messages."""

from koopman_ros.errors import KoopmanError
from koopman_ros.messages.definitions import get_standard_typestore
from koopman_ros.messages.payload_parser import CDR_HEADER_BYTES, HEADER_TYPE


def deserialize_payload(payload: bytes, msgtype: str) -> object:
    """Return the rosbags message in a CDR `payload` of the standard type `msgtype`.

    Unlike `Typestore.deserialize_cdr`, this accepts the unused bytes that rclpy appends.

    Raises:
        KoopmanError: If `payload` is malformed.
    """
    typestore = get_standard_typestore()
    definition = typestore.get_msgdef(msgtype)
    is_little_endian = payload[1:2] == b"\1"
    deserialize = definition.deserialize_cdr_le if is_little_endian else definition.deserialize_cdr_be
    try:
        return deserialize(memoryview(payload)[CDR_HEADER_BYTES:], 0, definition.cls, typestore)[0]
    except Exception:  # the generated code raises many exception types on invalid input
        raise KoopmanError(f"the payload is not a valid {msgtype}") from None


def read_frame_id(payload: bytes) -> str:
    """Return the `frame_id` of a CDR `payload` whose type begins with a header, or "" if it is malformed."""
    try:
        return str(deserialize_payload(payload, HEADER_TYPE).frame_id)  # type: ignore[attr-defined]
    except KoopmanError:
        return ""
