"""The second pass over logs, which resamples the selected channels and splits the rows into episodes."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from koopman_ros.data.dataset import Episode
from koopman_ros.data.loading.channel_clocks import ChannelClock, resolve_clocks
from koopman_ros.data.loading.default_states import STATIONARY_RANGE
from koopman_ros.data.loading.log_source import GridRows, LogSource, MessageBatch
from koopman_ros.data.memory_mapping import MemoryMappedArrayBuilder
from koopman_ros.data.patterns import compress_to_patterns
from koopman_ros.data.resampling.config import ResamplingConfig
from koopman_ros.data.resampling.sampler import Sampler, create_row_buffer
from koopman_ros.data.resampling.sampler_kernel import (
    CONTINUES_EPISODE,
    MISSING_INPUTS,
    STARTS_EPISODE,
    BatchPosition,
    RowBuffer,
)
from koopman_ros.errors import KoopmanError, format_names
from koopman_ros.tables.columns import slice_batches
from koopman_ros.type_aliases import JsonObject

MAX_ROW_COUNT = 200_000_000

_CHUNK_ROW_COUNT = 4096
_MAX_ORIGIN_OFFSET_NS = 3600 * 10**9  # a first stamp that is farther from the first row is an outlier
_TIME_TOLERANCE = 1e-7  # [s] at the bounds of the time range
_EVENT_NOTES = {
    "duplicate": "Dropped {count} samples of {topic} that have duplicate timestamps.",
    "reordered": "Dropped {count} samples of {topic} that arrived out of order.",
    "unstamped": "Dropped {count} samples of {topic} whose stamp is zero.",
    "late": "{count} samples of {topic} arrived after their rows were emitted, and apply from the next row.",
    "bridged": "Filled {count} short dropouts or NaN values of {topic}, each under {gap:.3g} s.",
    "gap": "Ended an episode at {count} gaps of over {gap:.3g} s in {topic}.",
    "reset": "Ended an episode at {count} backward jumps in time in {topic}.",
}


class _EpisodeStart(NamedTuple):
    row: int  # in the concatenation of all episodes
    info: JsonObject
    grid_rows: GridRows | None = None  # the values, unless the sampler produced them


class EpisodeBuilder:
    """Resamples logs, and accumulates their episodes.

    Args:
        config: The channels and their resampling rules.
        start: Rows before this time [s after the first sample of each log] are dropped.
        end: Rows after this time are dropped.

    Attributes:
        config: The rules, including the angle wraps and quaternion sign flips in the added logs.
        max_duration: The duration of the longest log [s], regardless of `start` and `end`.
    """

    def __init__(
        self, config: ResamplingConfig, start: float | None = None, end: float | None = None
    ) -> None:
        self.config = config
        self.max_duration = 0.0
        self._initial_config = config
        self._start = -np.inf if start is None else start
        self._end = np.inf if end is None else end
        self._times = MemoryMappedArrayBuilder(1)
        self._states = MemoryMappedArrayBuilder(len(config.state_names))
        self._inputs = MemoryMappedArrayBuilder(len(config.input_names))
        self._episode_starts: list[_EpisodeStart] = []
        # The remaining attributes are statistics for the notes.
        channel_count = len(config.channel_names)
        self._low = np.full(channel_count, np.inf)
        self._high = np.full(channel_count, -np.inf)
        self._noise_ranges = np.zeros(channel_count)  # a channel with no larger range counts as constant
        self._event_counts: Counter[tuple[str, str]] = Counter()  # by event and topic
        self._max_gaps: dict[str, float] = {}  # [s] by topic
        self._unstamped_topics: set[str] = set()
        self._emitted_row_count = 0
        self._missing_input_row_count = 0
        self._recorded_duration = 0.0  # [s] of all logs

    def add_source(self, source: LogSource, names: Sequence[str]) -> None:
        """Resample a log in which the channels of `config` are called `names`.

        Raises:
            KoopmanError: If the total number of rows would exceed MAX_ROW_COUNT.
        """
        state_count = len(self.config.state_names)
        clocks = resolve_clocks(source, names, state_count)
        ranges = np.array([source.channels[name].value_range for name in names])
        self._noise_ranges = np.maximum(self._noise_ranges, np.minimum(1e-6 * ranges, STATIONARY_RANGE))
        durations = [_estimate_duration(source, name, clocks[name]) for name in names[:state_count]]
        self._recorded_duration += max(durations)
        expected_row_count = min(*durations, self._end - max(self._start, 0)) / self.config.dt
        if self._times.row_count + expected_row_count > MAX_ROW_COUNT:
            raise KoopmanError(
                f"dt = {self.config.dt:g} s gives over {MAX_ROW_COUNT:,} rows; "
                "increase dt, or select a shorter time range"
            )

        if (
            self._start < 0
            and self._end == np.inf
            and _are_values_unchanged(self._initial_config, source, names)
        ):
            grid_rows = source.get_grid_rows(names, state_count, self.config.dt_ns)
            if grid_rows:
                self._add_grid_rows(grid_rows, source, names)
                return
        config = _adapt_to_clocks(self._initial_config, source, names, clocks)
        sampler = config.create_sampler(is_zero_stamp_unset=bool(source.topic_types))
        chunks = _iterate_chunks(sampler, source.iterate_batches(names, config.dt_ns), config)
        self._add_chunks(chunks, sampler, source)
        self._count_events(sampler, config, source, names)
        self.config = self.config.merge_discontinuities(sampler)

    def build_episodes(self) -> list[Episode]:
        """Return the episodes that have at least two rows. Call this once, after the last `add_source`."""
        times = self._times.build_array()
        states = self._states.build_array()
        inputs = self._inputs.build_array()
        stops = [*(start.row for start in self._episode_starts[1:]), len(times)]
        episodes = []
        resampled_rows = slice(0)
        for (start, info, grid_rows), stop in zip(self._episode_starts, stops, strict=False):
            if grid_rows:
                values = (grid_rows.states, grid_rows.inputs)
            else:
                resampled_rows = slice(resampled_rows.stop, resampled_rows.stop + stop - start)
                values = (states[resampled_rows], inputs[resampled_rows])
            episodes.append(Episode(times[start:stop, 0], *values, info))
        return [episode for episode in episodes if len(episode) > 1]

    def find_constant_channels(self) -> list[str]:
        """Return the channels that are constant in the time range, except for a physics solver's noise."""
        names = self.config.channel_names
        return [names[column] for column in np.flatnonzero(self._high - self._low <= self._noise_ranges)]

    def get_notes(self) -> list[str]:
        """Return one sentence for each kind of repair and each loss of data."""
        config = self.config
        notes = []
        known_angles = self._initial_config.wrap_lower_bounds
        new_angles = [name for name in config.wrap_lower_bounds if name not in known_angles]
        if new_angles:
            notes.append(f"Unwrapped the angles {format_names(new_angles)}, which did not wrap in training.")
        if config.flipped_quaternions:
            notes.append(
                f"Corrected sign flips in the quaternion of {format_names(config.flipped_quaternions)}."
            )
        if self._unstamped_topics:
            notes.append(
                f"Used receive times for {format_names(sorted(self._unstamped_topics))}, "
                "because the stamps are absent, zero or on another clock."
            )
        for (event, topic), count in self._event_counts.items():
            notes.append(_EVENT_NOTES[event].format(count=count, topic=topic, gap=self._max_gaps[topic]))
        if self._missing_input_row_count:
            notes.append(
                f"Dropped {self._missing_input_row_count} rows for which an input had not started "
                "or had timed out."
            )
        emitted_duration = self._emitted_row_count * config.dt
        if emitted_duration < 0.9 * self._recorded_duration - 3 * config.dt:
            notes.append(
                f"All states were recorded together for only {emitted_duration:.4g} s "
                f"of {self._recorded_duration:.4g} s."
            )
        constant_names = self.find_constant_channels()
        if constant_names:
            patterns = compress_to_patterns(constant_names, config.channel_names)
            notes.append(f"Kept channels that are constant: {format_names(patterns)}.")
        return notes

    def _add_grid_rows(self, grid_rows: GridRows, source: LogSource, names: Sequence[str]) -> None:
        """Add one episode that the sampler would reproduce exactly, without copying its values."""
        row_count = len(grid_rows.states)
        first_ns = grid_rows.first_ns
        dt_ns = self.config.dt_ns
        info = source.get_episode_info(first_ns) | {"source": source.name, "time_origin": first_ns / 1e9}
        self._episode_starts.append(_EpisodeStart(self._times.row_count, info, grid_rows))
        for rows in slice_batches(row_count):
            self._times.append_rows((first_ns + dt_ns * np.arange(rows.start, rows.stop))[:, None] / 1e9)
        self._emitted_row_count += row_count
        self._low = np.minimum(self._low, [source.channels[name].low for name in names])
        self._high = np.maximum(self._high, [source.channels[name].high for name in names])

    def _add_chunks(self, chunks: Iterable[RowBuffer], sampler: Sampler, source: LogSource) -> None:
        """Store the rows of one log that are in the time range and adjacent to another row."""
        state_count = len(self.config.state_names)
        origin_ns = None
        is_previous_row_kept = False
        for steps, continuity, values in chunks:
            # The last row of a chunk only provides inputs here. It is also the first row of the next chunk.
            is_continuation = continuity == CONTINUES_EPISODE
            is_kept = is_continuation[:-1] | is_continuation[1:]
            stamps_ns = steps[:-1] * self.config.dt_ns
            self._missing_input_row_count += int((~is_kept & (continuity[:-1] == MISSING_INPUTS)).sum())
            self._emitted_row_count += len(stamps_ns)
            if not is_kept.any():
                is_previous_row_kept = False
                continue

            if origin_ns is None:
                first_row_ns = int(stamps_ns[is_kept][0])
                is_plausible = 0 <= first_row_ns - sampler.first_time_ns < _MAX_ORIGIN_OFFSET_NS
                origin_ns = sampler.first_time_ns if is_plausible else first_row_ns
            elapsed = (stamps_ns - origin_ns) / 1e9
            self.max_duration = max(self.max_duration, elapsed[is_kept].max())
            is_kept &= (elapsed >= self._start - _TIME_TOLERANCE) & (elapsed <= self._end + _TIME_TOLERANCE)

            follows_kept_row = is_continuation[:-1] & np.append(is_previous_row_kept, is_kept[:-1])
            is_previous_row_kept = is_kept[-1]
            stamps_ns = stamps_ns[is_kept]
            for row in np.flatnonzero(~follows_kept_row[is_kept]).tolist():
                info = source.get_episode_info(int(stamps_ns[row]))
                info = info | {"source": source.name, "time_origin": origin_ns / 1e9}
                self._episode_starts.append(_EpisodeStart(self._times.row_count + row, info))
            # The input of an episode's last row has no effect. If it is unknown, the previous one is held.
            inputs = values[1:, state_count:]
            inputs = np.where(np.isnan(inputs), values[:-1, state_count:], inputs)
            states = values[:-1, :state_count].compress(is_kept, axis=0)  # faster than a Boolean index
            self._append_rows(stamps_ns, states, inputs.compress(is_kept, axis=0))

    def _append_rows(self, stamps_ns: np.ndarray, states: np.ndarray, inputs: np.ndarray) -> None:
        self._times.append_rows(stamps_ns[:, None] / 1e9)
        self._states.append_rows(states)
        self._inputs.append_rows(inputs)
        # The ranges are only needed while some channel may still be constant.
        if len(stamps_ns) and (self._high - self._low <= STATIONARY_RANGE).any():
            self._low = np.minimum(self._low, np.append(states.min(axis=0), inputs.min(axis=0)))
            self._high = np.maximum(self._high, np.append(states.max(axis=0), inputs.max(axis=0)))

    def _count_events(
        self, sampler: Sampler, config: ResamplingConfig, source: LogSource, names: Sequence[str]
    ) -> None:
        """Accumulate the event counts of `sampler` by topic."""
        topics = np.array([source.channels[name].topic or "the table" for name in names])
        for topic, rule in zip(topics.tolist(), config.rules.values(), strict=True):
            self._max_gaps[topic] = max(self._max_gaps.get(topic, 0.0), rule.max_gap or 0.0)
            if not rule.is_stamped:
                self._unstamped_topics.add(topic)
        for event in _EVENT_NOTES:
            counts = sampler.get_event_counts(event)
            for topic in dict.fromkeys(topics[counts > 0].tolist()):
                self._event_counts[event, topic] += int(counts[topics == topic].max())


def _estimate_duration(source: LogSource, name: str, clock: ChannelClock) -> float:
    """Return the approximate time [s] for which a channel was recorded, excluding gaps."""
    if clock.intervals is None:
        return 0.0
    return (source.channels[name].value_count - 1) * clock.intervals.mean_interval


def _are_values_unchanged(config: ResamplingConfig, source: LogSource, names: Sequence[str]) -> bool:
    """Return whether the sampler would neither unwrap, negate nor report samples that are dt apart."""
    for config_name, source_name in zip(config.channel_names, names, strict=True):
        rule = config.rules[config_name]
        channel = source.channels[source_name]
        can_wrap = rule.is_angle or (rule.may_wrap and channel.possible_full_turn > rule.full_turn)
        has_dropouts = config.dt > rule.max_regular_interval
        if can_wrap or has_dropouts or channel.value_count < 2:
            return False
    return not config.quaternion_names


def _adapt_to_clocks(
    config: ResamplingConfig, source: LogSource, names: Sequence[str], clocks: Mapping[str, ChannelClock]
) -> ResamplingConfig:
    """Return `config` with receive times for the channels whose stamps are unusable in `source`."""
    rules = {}
    for config_name, source_name in zip(config.channel_names, names, strict=True):
        rule = config.rules[config_name]
        is_stamped = clocks[source_name].is_stamped and (rule.is_stamped or not source.topic_types)
        rules[config_name] = replace(rule, is_stamped=is_stamped)
    return replace(config, rules=rules)


def _iterate_chunks(
    sampler: Sampler, batches: Iterable[MessageBatch], config: ResamplingConfig
) -> Iterator[RowBuffer]:
    """Yield the rows of a log in chunks that overlap by one row, reusing one buffer.

    The last chunk ends with an extra row that contains only the inputs of the final row.
    """
    channel_count = len(config.channel_names)
    output = create_row_buffer(_CHUNK_ROW_COUNT, channel_count)
    row_count = 0
    for batch in _append_flush_batch(batches, sampler, channel_count):
        position = sampler.process_messages(*batch, output, BatchPosition(0, row_count))
        while position.row_count == _CHUNK_ROW_COUNT:
            yield output
            for array in output:
                array[0] = array[-1]
            position = sampler.process_messages(*batch, output, BatchPosition(position.message_index, 1))
        row_count = position.row_count
    output.continuity[row_count] = STARTS_EPISODE
    output.values[row_count, len(config.state_names) :] = sampler.pop_final_inputs()
    yield RowBuffer(*(array[: row_count + 1] for array in output))


def _append_flush_batch(
    batches: Iterable[MessageBatch], sampler: Sampler, channel_count: int
) -> Iterator[MessageBatch]:
    """Yield `batches`, then an empty batch for which `sampler` emits the rows that wait for inputs."""
    yield from batches
    sampler.disable_input_wait()
    yield MessageBatch(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros((0, channel_count)))
