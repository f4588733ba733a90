"""Detection of the end of DDS discovery."""

import time

SETTLING_TIME = 0.5  # [s]


class DiscoveryMonitor:
    """Detects when endpoints have stopped matching, so that a first message reaches every subscriber."""

    def __init__(self) -> None:
        self._match_counts: list[int] = []
        self._change_time = time.monotonic()

    def has_settled(self, match_counts: list[int]) -> bool:
        """Return whether `match_counts` has been constant for `SETTLING_TIME`. Poll faster than that."""
        if match_counts != self._match_counts:
            self._match_counts = match_counts
            self._change_time = time.monotonic()
        return time.monotonic() - self._change_time >= SETTLING_TIME
