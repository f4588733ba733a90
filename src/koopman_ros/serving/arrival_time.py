"""Arrival times of messages on middleware that reports none."""

from collections import deque
from collections.abc import Sequence

from koopman_ros.serving.message_info import MessageInfo, get_publisher_id

OFFSET_WINDOW_BATCHES = 50


class ArrivalTimeEstimator:
    """Estimates arrival times on one topic as source timestamp plus offset.

    A publisher's offset is its smallest recent delay from source timestamp to take. That includes the
    difference between the two machines' clocks, so they need not be synchronised.
    """

    def __init__(self) -> None:
        self._delays_ns: deque[dict[bytes, int]] = deque(maxlen=OFFSET_WINDOW_BATCHES)

    def estimate_batch(self, infos: Sequence[MessageInfo], empty_ns: int, taken_ns: int) -> list[int]:
        """Estimate when each message of one batch arrived.

        Args:
            infos: The metadata of each message.
            empty_ns: System time at which the queue was last known to be empty [ns].
            taken_ns: System time at which the batch was taken [ns].

        Returns:
            A system time for each message, between `empty_ns` and `taken_ns` [ns].
        """
        sources = [(get_publisher_id(info), info["source_timestamp"] or taken_ns) for info in infos]
        delays_ns: dict[bytes, int] = {}
        for publisher_id, source_ns in sources:
            delay_ns = taken_ns - source_ns
            delays_ns[publisher_id] = min(delay_ns, delays_ns.get(publisher_id, delay_ns))
        self._delays_ns.append(delays_ns)
        offsets_ns = {
            publisher_id: min(batch.get(publisher_id, delay_ns) for batch in self._delays_ns)
            for publisher_id, delay_ns in delays_ns.items()
        }
        earliest_ns = min(empty_ns, taken_ns)
        return [max(earliest_ns, source_ns + offsets_ns[publisher_id]) for publisher_id, source_ns in sources]
