"""Conversion of message timestamps."""

from builtin_interfaces.msg import Time


def to_nanoseconds(stamp: Time) -> int:
    """Return `stamp` as integer nanoseconds."""
    return stamp.sec * 10**9 + stamp.nanosec
