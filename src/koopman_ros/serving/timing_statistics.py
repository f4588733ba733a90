"""The sample rate, latency and topic staleness that the predictor reports."""

from collections import deque
from collections.abc import Iterable

WINDOW_SAMPLE_COUNT = 100
STALE_TIMEOUT = 1.0  # [s] without a message, in addition to `STALE_STEP_COUNT` sample periods
STALE_STEP_COUNT = 3


class TimingStatistics:
    """Timing over the latest samples. The owner writes to the attributes directly, to keep latency low.

    Attributes:
        last_received_ns: The system time of the latest message on each topic [ns].
        arrivals_ns: The system time at which each row was completed [ns].
        latencies_ns: The time from each row's arrival to the publication of its forecast [ns].
    """

    def __init__(self) -> None:
        self.last_received_ns: dict[str, int] = {}
        self.arrivals_ns: deque[int] = deque(maxlen=WINDOW_SAMPLE_COUNT)
        self.latencies_ns: deque[int] = deque(maxlen=WINDOW_SAMPLE_COUNT)

    def find_stale_topics(self, topics: Iterable[str], now_ns: int, dt: float) -> list[str]:
        """Return the `topics` that have timed out at system time `now_ns`, for the sample period `dt` [s]."""
        cutoff_ns = _compute_stale_cutoff(now_ns, dt)
        return [topic for topic in topics if self.last_received_ns.get(topic, 0) < cutoff_ns]

    def compute_diagnostics(self, now_ns: int, dt: float) -> dict[str, str]:
        """Return the measured and expected rates, and the median and maximum latency, as diagnostics."""
        latencies_ns = sorted(self.latencies_ns)
        median_latency = "unknown"
        max_latency = "unknown"
        if latencies_ns:
            median_latency = f"{latencies_ns[len(latencies_ns) // 2] / 1e6:.3f}"
            max_latency = f"{latencies_ns[-1] / 1e6:.3f}"
        return {
            "rate_hz": f"{self._compute_rate(now_ns, dt):.4g}",
            "model_rate_hz": f"{1 / dt:.4g}",
            "latency_ms": median_latency,
            "max_latency_ms": max_latency,
        }

    def _compute_rate(self, now_ns: int, dt: float) -> float:
        """Return the row rate [Hz], or 0 if the newest row is stale."""
        arrivals_ns = self.arrivals_ns
        if not arrivals_ns or arrivals_ns[-1] <= max(arrivals_ns[0], _compute_stale_cutoff(now_ns, dt)):
            return 0.0
        return 1e9 * (len(arrivals_ns) - 1) / (arrivals_ns[-1] - arrivals_ns[0])


def _compute_stale_cutoff(now_ns: int, dt: float) -> int:
    return now_ns - round((STALE_TIMEOUT + STALE_STEP_COUNT * dt) * 1e9)
