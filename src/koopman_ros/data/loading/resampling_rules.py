"""Deriving dt and the resampling rule of each channel from the statistics of a set of logs."""

import re
from collections.abc import Mapping, Sequence

from koopman_ros.data.channel_names import find_common_namespace
from koopman_ros.data.loading.channel_clocks import resolve_clocks
from koopman_ros.data.loading.channel_scan import WrapRange
from koopman_ros.data.loading.channel_selection import ChannelSelection
from koopman_ros.data.loading.log_source import LogSource
from koopman_ros.data.patterns import compress_to_patterns
from koopman_ros.data.resampling.config import ResamplingConfig
from koopman_ros.data.resampling.sampler import ResamplingRule
from koopman_ros.data.resampling.timing import IntervalStatistics
from koopman_ros.errors import KoopmanError, format_names
from koopman_ros.type_aliases import JsonObject

MIN_DT = 1e-6  # [s]

_MIN_INTERVAL_COUNT = 10  # for a reliable estimate of a period
_MAX_INPUT_PERIOD = 0.5  # [s] a slower input is treated as published on change


def derive_resampling_config(
    selection: ChannelSelection, dt: float | None, notes: list[str]
) -> ResamplingConfig:
    """Return the resampling rules for the selected channels.

    Args:
        selection: The channels and their logs.
        dt: The time step [s], or None for the period of the slowest state.
        notes: Receives notes on the rates, the angles and the inputs.

    Raises:
        KoopmanError: If a state has only one sample or conflicting publishers, or dt is below MIN_DT.
    """
    sources = selection.sources
    state_names = selection.state_names
    names = state_names + selection.input_names
    for source in sources:
        notes += source.resolve_conflicts(state_names)
    clocks_by_source = [resolve_clocks(source, names, len(state_names)) for source in sources]
    intervals = {}
    for name in names:
        estimates = [clocks[name].intervals for clocks in clocks_by_source]
        known_estimates = [estimate for estimate in estimates if estimate]
        if known_estimates:
            intervals[name] = _select_slowest_estimate(known_estimates)
    single_sample_states = [name for name in state_names if name not in intervals]
    if single_sample_states:
        raise KoopmanError(
            f"{format_names(single_sample_states)} has only one sample; "
            "select other states, or record for longer"
        )

    slowest_state = max(state_names, key=lambda name: intervals[name].period)
    dt = _resolve_dt(selection, dt, intervals, slowest_state, notes)
    notes += _describe_rate_mismatch([clocks[slowest_state].intervals for clocks in clocks_by_source])

    wrap_ranges = _collect_wrap_ranges(sources, state_names)
    rules = {}
    for name in names:
        is_stamped = any(clocks[name].is_stamped for clocks in clocks_by_source)
        if name in state_names:
            rules[name] = _create_state_rule(
                sources, name, intervals[name], wrap_ranges.get(name), is_stamped, dt
            )
        elif name in intervals and _is_periodic_input(sources, name, intervals, slowest_state, dt):
            period = intervals[name].period
            max_gap = intervals[name].compute_max_gap(dt)
            rules[name] = ResamplingRule(
                period, max_gap, is_held=True, is_stamped=is_stamped, is_awaited=period <= 1.05 * dt
            )
        else:
            rules[name] = ResamplingRule(dt, max_gap=None, is_held=True, is_stamped=is_stamped)
    on_change_inputs = [name for name in selection.input_names if rules[name].max_gap is None]
    if on_change_inputs:
        patterns = compress_to_patterns(on_change_inputs, names)
        notes.append(f"Held {format_names(patterns)} between messages (zero-order hold), with no gap limit.")
    if wrap_ranges:
        notes.append(f"Unwrapped the angles {format_names(wrap_ranges)}.")

    topics = sorted({sources[0].channels[name].topic for name in names} & sources[0].topic_types.keys())
    namespace = find_common_namespace(topics)
    descriptions = {topic: _describe_topic(sources[0], topic) for topic in topics}
    for topic in {sources[0].channels[name].topic for name in selection.input_names} & set(topics):
        descriptions[topic]["fields"] = _find_constant_values(sources, topic)
    return ResamplingConfig(
        dt=dt,
        state_names=state_names,
        input_names=selection.input_names,
        rules=rules,
        quaternion_names=_select_quaternions(sources[0], state_names, notes),
        namespace=namespace,
        topics={topic.removeprefix(f"{namespace}/"): descriptions[topic] for topic in topics},
        wrap_lower_bounds={name: wrap_range.lower_bound for name, wrap_range in wrap_ranges.items()},
    )


def check_state_rates(config: ResamplingConfig, source: LogSource, names: Sequence[str]) -> list[str]:
    """Return a note if a state of `source` is too slow for `config.dt`. `names` are its channel names."""
    state_count = len(config.state_names)
    clocks = resolve_clocks(source, names, state_count)
    for name in names[:state_count]:
        intervals = clocks[name].intervals
        if intervals and intervals.period > 1.2 * config.dt:
            return [_describe_upsampling(source, name, intervals.period)]
    return []


def _select_slowest_estimate(estimates: Sequence[IntervalStatistics]) -> IntervalStatistics:
    """Return the estimate with the most intervals, among the logs in which a channel is slowest."""
    reliable = [estimate for estimate in estimates if estimate.interval_count >= _MIN_INTERVAL_COUNT]
    candidates = reliable or estimates
    max_period = max(estimate.period for estimate in candidates)
    slowest = [estimate for estimate in candidates if estimate.period >= 0.9 * max_period]
    return max(slowest, key=lambda estimate: estimate.interval_count)


def _resolve_dt(
    selection: ChannelSelection,
    dt: float | None,
    intervals: Mapping[str, IntervalStatistics],
    slowest_state: str,
    notes: list[str],
) -> float:
    """Return `dt` or its default, and add `notes` if it is far from the periods of the states."""
    if not dt:
        dt = _compute_default_dt(selection.sources, intervals[slowest_state])
        min_period = min(intervals[name].period for name in selection.state_names)
        if dt > 4 * min_period:
            slow_states = [name for name in selection.state_names if intervals[name].period > 4 * min_period]
            patterns = compress_to_patterns(slow_states, selection.state_names + selection.input_names)
            notes.append(
                f"dt is {dt:g} s, although other states have a period of {min_period:.3g} s; "
                f"for a smaller dt, exclude {format_names(patterns)}."
            )
    if dt < MIN_DT:
        raise KoopmanError(f"dt is {dt:g} s, below the minimum of {MIN_DT:g} s; check the unit of time")
    max_period = intervals[slowest_state].period
    if dt < 0.98 * max_period:
        notes.append(_describe_upsampling(selection.sources[0], slowest_state, max_period))
    return dt


def _compute_default_dt(sources: Sequence[LogSource], slowest: IntervalStatistics) -> float:
    """Return the row interval of an equally spaced log, which preserves its rows, or a rounded period."""
    for source in sources:
        interval = source.row_interval
        if interval and abs(interval / slowest.period - 1) < 0.02:
            rounded = float(f"{interval:.3g}")
            return rounded if abs(rounded / interval - 1) < 1e-5 else interval
    return slowest.compute_default_dt()


def _describe_upsampling(source: LogSource, name: str, period: float) -> str:
    origin = source.channels[name].topic or "the table"
    return (
        f"dt is shorter than the period of {origin}, {period:.2g} s; "
        "interpolated rows make short-horizon scores optimistic."
    )


def _describe_rate_mismatch(estimates: Sequence[IntervalStatistics | None]) -> list[str]:
    """Return a note if the period of a channel differs between logs."""
    periods = [
        estimate.period
        for estimate in estimates
        if estimate and estimate.interval_count >= _MIN_INTERVAL_COUNT
    ]
    if not periods or max(periods) <= 1.5 * min(periods):
        return []
    return [
        f"The logs have different rates, {1 / max(periods):.3g} to {1 / min(periods):.3g} Hz; "
        "check that they are from the same robot."
    ]


def _collect_wrap_ranges(sources: Sequence[LogSource], state_names: Sequence[str]) -> dict[str, WrapRange]:
    """Return the range of each state that wraps in any log."""
    wrap_ranges = {}
    for source in sources:
        for name in state_names:
            wrap_range = source.channels[name].wrap_range
            if wrap_range:
                wrap_ranges[name] = wrap_range
    return wrap_ranges


def _create_state_rule(
    sources: Sequence[LogSource],
    name: str,
    intervals: IntervalStatistics,
    wrap_range: WrapRange | None,
    is_stamped: bool,
    dt: float,
) -> ResamplingRule:
    channels = [source.channels[name] for source in sources]
    full_turn = (
        wrap_range.full_turn if wrap_range else max(channel.possible_full_turn for channel in channels)
    )
    return ResamplingRule(
        period=intervals.period,
        max_gap=intervals.compute_max_gap(dt),
        is_held=all(channel.is_flag for channel in channels),
        is_stamped=is_stamped,
        is_angle=wrap_range is not None,
        is_degrees=full_turn == 360,
        may_wrap=wrap_range is None and full_turn <= 360,
    )


def _is_periodic_input(
    sources: Sequence[LogSource],
    name: str,
    intervals: Mapping[str, IntervalStatistics],
    state_name: str,
    dt: float,
) -> bool:
    """Return whether an input is published at a fixed rate, so that a gap in it means missing data."""
    input_count = sum(source.channels[name].value_count for source in sources)
    state_count = sum(source.channels[state_name].value_count for source in sources)
    input_duration = input_count * intervals[name].mean_interval
    state_duration = state_count * intervals[state_name].mean_interval
    gap_count = sum(source.topics[source.channels[name].topic].gap_count for source in sources)
    is_intermittent = gap_count >= 3 and input_duration < 0.5 * state_duration
    is_frequent = intervals[name].period <= max(_MAX_INPUT_PERIOD, 1.05 * dt)
    return intervals[name].is_periodic and is_frequent and not is_intermittent


def _select_quaternions(source: LogSource, state_names: Sequence[str], notes: list[str]) -> list[list[str]]:
    """Return the quaternions whose four components are states, and add `notes` on partly selected ones."""
    quaternions = []
    for topic in source.topics.values():
        for group in topic.quaternions:
            selected = [name for name in group if name in state_names]
            if len(selected) == 4:
                quaternions.append(group)
            elif selected:
                notes.append(
                    f"{format_names(selected)} is part of a quaternion; "
                    "select all four components to correct its sign flips."
                )
    return quaternions


def _find_constant_values(sources: Sequence[LogSource], topic: str) -> dict[str, float | None]:
    """Return the value of each field of `topic` if it is the same in all messages, and otherwise None."""
    values: dict[str, float | None] = {}
    for source in sources:
        for channel in source.topics[topic].channels:
            is_constant = channel.value_count and not channel.value_range
            is_same = is_constant and values.get(channel.field, channel.low) == channel.low
            values[channel.field] = channel.low if is_same else None
    return values


def _describe_topic(source: LogSource, topic: str) -> JsonObject:
    """Return the entry of `topic` in `ResamplingConfig.topics`."""
    array_lengths: dict[str, int] = {}  # the largest logged length by field path, such as {"data": 4}
    for channel in source.topics[topic].channels:
        for index in re.finditer(r"\[(\d+)\]", channel.field):
            path = channel.field[: index.start()]
            array_lengths[path] = max(array_lengths.get(path, 0), int(index[1]) + 1)
    return {
        "type": source.topic_types[topic],
        "definition": source.get_message_definition(topic),
        "array_lengths": array_lengths,
    }
