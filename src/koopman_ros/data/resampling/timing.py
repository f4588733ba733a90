"""Estimates of a message stream's period, gap threshold and default dt, from its timestamps."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from koopman_ros.messages.decoder import NO_STAMP

_GAP_PERIOD_COUNT = 5  # an interval of more periods than this is a gap
# A high-rate stream may stall for this long [s], but for at most this many periods, without a gap.
_MAX_STALL = 0.05
_MAX_STALL_PERIOD_COUNT = 20
_MAX_BURST_INTERVAL = 0.25  # [s] between bursts of messages
_TIME_PAIR_COUNT = 200


@dataclass(frozen=True)
class IntervalStatistics:
    """Statistics of the intervals between messages.

    Attributes:
        period: The typical interval [s]. For messages in bursts, the interval between bursts.
        mean_interval: The mean interval [s], excluding gaps.
        p99_interval: The 99th percentile of the intervals [s], excluding gaps.
        interval_count: The number of positive intervals.
        is_periodic: Whether the messages are published at a rate, instead of on change.
        is_jitter_free: Whether the intervals near the median differ by less than 2 µs.
    """

    period: float
    mean_interval: float
    p99_interval: float
    interval_count: int
    is_periodic: bool
    is_jitter_free: bool

    @classmethod
    def from_times(cls, times_ns: np.ndarray) -> Self | None:
        """Compute the statistics of `times_ns` (messages,). Returns None if the times never increase."""
        intervals = np.diff(times_ns)
        intervals = np.sort(intervals[intervals > 0]) / 1e9
        if not len(intervals):
            return None
        median = intervals[(len(intervals) - 1) // 2]
        gap_threshold = _GAP_PERIOD_COUNT * intervals[int(0.9 * (len(intervals) - 1))]
        is_between_bursts = (intervals > gap_threshold) & (intervals < _MAX_BURST_INTERVAL)
        if median < 0.0015 and is_between_bursts.mean() >= 0.01:
            gap_threshold = _MAX_BURST_INTERVAL
        regular = intervals[intervals <= gap_threshold]
        near_median = regular[abs(regular - median) <= 0.1 * median]
        is_concentrated = len(near_median) >= 0.8 * len(regular)
        # For messages in bursts, the time-weighted median is the interval between bursts.
        weighted_median = regular[np.searchsorted(np.cumsum(regular), regular.sum() / 2)]
        has_bursts = weighted_median > 1.8 * regular.mean()
        if has_bursts:
            period = weighted_median
        elif is_concentrated:
            period = near_median.mean()
        else:
            period = regular.mean()
        has_frequent_bursts = has_bursts and weighted_median < _MAX_BURST_INTERVAL
        is_near_period = abs(regular - period) <= 0.8 * period
        return cls(
            period=float(period),
            mean_interval=float(regular.mean()),
            p99_interval=float(regular[int(0.99 * (len(regular) - 1))]),
            interval_count=len(intervals),
            is_periodic=bool(len(intervals) >= 10 and (has_frequent_bursts or is_near_period.mean() >= 0.75)),
            is_jitter_free=bool(not has_bursts and is_concentrated and np.ptp(near_median) < 2e-6),
        )

    def scale_intervals(self, clock_rate: float) -> Self:
        """Return the statistics on a clock that runs `clock_rate` times as fast."""
        if abs(clock_rate - 1) < 0.02:
            return self
        return replace(
            self,
            period=self.period * clock_rate,
            mean_interval=self.mean_interval * clock_rate,
            p99_interval=self.p99_interval * clock_rate,
        )

    def compute_max_gap(self, dt: float = 0.0) -> float:
        """Return the longest interval [s] that does not end an episode with the time step `dt` [s]."""
        max_stall = min(_MAX_STALL, _MAX_STALL_PERIOD_COUNT * self.period)
        max_gap = max(_GAP_PERIOD_COUNT * self.period, max_stall, 1.5 * self.p99_interval, 2 * dt)
        return float(f"{max_gap:.6g}")

    def compute_default_dt(self) -> float:
        """Return a rounded time step [s] that is no shorter than the period, within its estimation error."""
        lower_tolerance = 1e-5 if self.is_jitter_free else 0.005
        upper_tolerance = 1e-5 if self.is_jitter_free else 0.02
        for digit_count in (1, 2):
            rounded = float(f"{self.period:.{digit_count}g}")
            if -lower_tolerance <= rounded / self.period - 1 <= upper_tolerance:
                return rounded
        if self.is_jitter_free:
            return round(self.period, 9)
        second_digit_unit = 10 ** (np.floor(np.log10(self.period)) - 1)
        return round(float(np.ceil(self.period / second_digit_unit) * second_digit_unit), 9)


@dataclass(frozen=True)
class StreamTiming:
    """The timing of a message stream, by header stamp and by receive time.

    Attributes:
        is_stamped: Whether the stamps are usable: most are set, and they increase.
        stamp_intervals: The statistics of the stamps. None unless `is_stamped`.
        receive_intervals: The statistics of the receive times.
        time_pairs: The receive time and the stamp [ns] of a subset of the stamped messages, (pairs, 2).
        clock_rate: The rate of the stamp clock, relative to receive time.
    """

    is_stamped: bool
    stamp_intervals: IntervalStatistics | None
    receive_intervals: IntervalStatistics | None
    time_pairs: np.ndarray
    clock_rate: float = 1.0

    @property
    def intervals(self) -> IntervalStatistics | None:
        """The statistics of the stamps if they are usable, and otherwise of the receive times."""
        return self.stamp_intervals if self.is_stamped else self.receive_intervals

    @classmethod
    def from_times(cls, stamps_ns: np.ndarray, received_ns: np.ndarray) -> Self:
        """Compute the timing of messages from their stamps and receive times, both (messages,)."""
        has_stamp = (stamps_ns != NO_STAMP) & (stamps_ns != 0)
        time_pairs = np.column_stack([received_ns[has_stamp], stamps_ns[has_stamp]])
        receive_steps, stamp_steps = np.diff(time_pairs, axis=0).T
        is_increasing = not len(stamp_steps) or (
            (stamp_steps > 0).mean() >= 0.2 and (stamp_steps < -(10**9)).mean() <= 0.1
        )
        receive_intervals = IntervalStatistics.from_times(received_ns)
        if has_stamp.mean() < 0.5 or not is_increasing:
            return cls(False, None, receive_intervals, time_pairs[:0])

        stamp_intervals = IntervalStatistics.from_times(time_pairs[:, 1])
        max_gap_ns = stamp_intervals.compute_max_gap() * 1e9 if stamp_intervals else 0
        is_regular = (stamp_steps >= 0) & (stamp_steps <= max_gap_ns) & (receive_steps >= 0)
        receive_duration = receive_steps[is_regular].sum()
        clock_rate = stamp_steps[is_regular].sum() / receive_duration if receive_duration > 0 else 1.0
        stride = len(time_pairs) // _TIME_PAIR_COUNT + 1
        return cls(
            True, stamp_intervals, receive_intervals, time_pairs[::stride].copy(), float(clock_rate) or 1.0
        )

    def has_same_clock(self, reference: "StreamTiming") -> bool:
        """Return whether messages of this stream and `reference` that arrive together have similar stamps."""
        reference_pairs = reference.time_pairs[np.argsort(reference.time_pairs[:, 0], kind="stable")]
        reference_received = reference_pairs[:, 0]
        received = self.time_pairs[:, 0]
        is_in_overlap = (reference_received[0] <= received) & (received <= reference_received[-1])
        pairs = self.time_pairs[is_in_overlap] if is_in_overlap.any() else self.time_pairs
        nearest_indices = np.searchsorted(reference_received, pairs[:, 0]).clip(max=len(reference_pairs) - 1)
        receive_offsets, stamp_offsets = (pairs - reference_pairs[nearest_indices]).T / 1e9
        errors = abs(stamp_offsets - reference.clock_rate * receive_offsets)
        tolerances = max(1.0, reference.clock_rate) + 0.5 * abs(receive_offsets) * reference.clock_rate
        return bool((errors <= tolerances).mean() >= 0.5)
