"""The metadata that the middleware delivers with each message."""

from collections.abc import Sequence
from typing import NotRequired, TypedDict


class PublisherGid(TypedDict):
    """The globally unique identifier of a publisher."""

    data: Sequence[int]


class MessageInfo(TypedDict):
    """The keys of rclpy's message info that this package reads. Timestamps are system time [ns]."""

    source_timestamp: int
    received_timestamp: int
    publication_sequence_number: NotRequired[int | None]
    publisher_gid: NotRequired[PublisherGid | None]


def has_arrival_time(info: MessageInfo) -> bool:
    """Return whether `received_timestamp` is the time of arrival.

    CycloneDDS reports zero or the time of the take instead. It is recognised by its lack of sequence numbers.
    """
    return bool(info["received_timestamp"] and info.get("publication_sequence_number"))


def get_publisher_id(info: MessageInfo) -> bytes:
    """Return the publisher's GID. It is empty on Jazzy, which does not report it."""
    gid = info.get("publisher_gid")
    return bytes(gid["data"]) if gid else b""
