"""The clock of each channel in a log: its header stamps, or receive times mapped to the states' clock."""

from collections.abc import Sequence
from typing import NamedTuple

from koopman_ros.data.loading.log_source import LogSource
from koopman_ros.data.resampling.timing import IntervalStatistics, StreamTiming


class ChannelClock(NamedTuple):
    """How a channel is timed."""

    is_stamped: bool  # whether its stamps are used
    intervals: IntervalStatistics | None  # on the reference clock; None if its time never increases


def resolve_clocks(source: LogSource, names: Sequence[str], state_count: int) -> dict[str, ChannelClock]:
    """Return the clock of each channel, by name. The first state with usable stamps is the reference.

    Args:
        source: A log in which `names` have been scanned.
        names: The states, then the inputs.
        state_count: The number of states.
    """
    timings = {name: source.channels[name].timing for name in names}
    if not source.topic_types:  # a log without topics has a single clock
        return {name: ChannelClock(True, timing.receive_intervals) for name, timing in timings.items()}
    reference = next((timings[name] for name in names[:state_count] if timings[name].is_stamped), None)
    # Channels of the same messages share one timing object, which is compared only once.
    distinct_timings = {id(timing): timing for timing in timings.values()}
    clocks = {key: _resolve_clock(timing, reference) for key, timing in distinct_timings.items()}
    return {name: clocks[id(timing)] for name, timing in timings.items()}


def _resolve_clock(timing: StreamTiming, reference: StreamTiming | None) -> ChannelClock:
    if reference and timing.is_stamped and (timing is reference or timing.has_same_clock(reference)):
        return ChannelClock(True, timing.stamp_intervals)
    if reference and timing.receive_intervals:
        return ChannelClock(False, timing.receive_intervals.scale_intervals(reference.clock_rate))
    return ChannelClock(False, timing.receive_intervals)
