"""Detection of duplicate and lost messages on one topic."""

from collections import OrderedDict

from koopman_ros.serving.message_info import MessageInfo, get_publisher_id


class SequenceTracker:
    """Tracks the sequence numbers of a topic's publishers.

    Args:
        capacity: The number of recent messages among which duplicates are detected.

    Attributes:
        publisher_count: The current number of publishers, which the owner keeps up to date.
    """

    def __init__(self, capacity: int) -> None:
        self.publisher_count = 0
        self._capacity = capacity
        self._last_numbers: dict[bytes, int] = {}  # by publisher
        self._recent_keys: OrderedDict[tuple[int, int], None] = OrderedDict()

    def record_message(self, info: MessageInfo) -> int | None:
        """Return the number of messages lost directly before this one, or None if it is a duplicate."""
        sequence_number = info.get("publication_sequence_number") or 0
        source_ns = info.get("source_timestamp")
        if source_ns:
            key = (source_ns, sequence_number)
            if key in self._recent_keys:
                return None
            self._recent_keys[key] = None
            if len(self._recent_keys) > self._capacity:
                self._recent_keys.popitem(last=False)

        # Before Kilted a message has no publisher GID, so a gap implies loss only with a single publisher.
        publisher_id = get_publisher_id(info)
        if not sequence_number or (not publisher_id and self.publisher_count > 1):
            self._last_numbers.clear()
            return 0
        last_number = self._last_numbers.get(publisher_id, sequence_number)
        self._last_numbers[publisher_id] = sequence_number
        return max(0, sequence_number - last_number - 1)
