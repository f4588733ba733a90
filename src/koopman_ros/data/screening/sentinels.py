"""Sentinels: large values that encode "no data", alone or repeated for any number of rows."""

import re
from typing import NamedTuple

import numpy as np

from koopman_ros.data.dataset import Dataset, Episode
from koopman_ros.data.memory_mapping import release_pages
from koopman_ros.data.screening.access import (
    CHUNK_VALUE_COUNT,
    Segment,
    compute_oversampling,
    find_runs,
    get_column,
    sample_windows,
)
from koopman_ros.data.screening.response import ResponseTest

MIN_MAGNITUDE = 499.0  # 999, halved by interpolation
SEPARATION = 100.0  # the least ratio of a sentinel to the channel's other values
CERTAIN_MAGNITUDE = 1e9  # from here on, a response of the states does not make a value real
MIN_DISTINCT_VALUE_COUNT = 16  # a channel with fewer ordinary levels may simply switch to a high one
MAX_RARE_FRACTION = 0.02  # of the rows
SAMPLE_ROW_COUNT = 1024


class _CandidateGroup(NamedTuple):
    """The candidates of one column."""

    segments: list[Segment]
    relative_size: float  # their magnitude over that of the other values
    is_certain: bool  # whether they are sentinels even if the states respond


def find_sentinels(data: Dataset, magnitudes: np.ndarray) -> list[Segment]:
    """Return the runs of each column's largest sentinels. Call again after the repair to find smaller ones.

    Args:
        data: The episodes to search.
        magnitudes: The largest |value| of each column, (columns,).
    """
    columns = np.flatnonzero(magnitudes >= MIN_MAGNITUDE).tolist()
    if not columns:
        return []
    sample = sample_windows(data.episodes, SAMPLE_ROW_COUNT)[:, 0]
    oversampling = compute_oversampling(data)
    groups = []
    for column in columns:
        magnitude = float(magnitudes[column])
        group = _find_candidate_group(
            data, column, magnitude, sample[:, column], 2 * int(oversampling[column])
        )
        if group:
            groups.append(group)
    response_test = ResponseTest(data.episodes, [segment for group in groups for segment in group.segments])
    return [
        segment
        for group in groups
        if group.is_certain or not response_test.has_response(group.segments, group.relative_size)
        for segment in group.segments
    ]


def _has_magnitude_gap(sample: np.ndarray, magnitude: float) -> bool:
    """Return whether a column's `sample` consists of values far below `magnitude` and of few large values."""
    is_large = np.abs(sample) > magnitude / SEPARATION
    if is_large.all():
        return False
    return len(np.unique(sample[is_large])) <= 4 + 0.2 * int(np.count_nonzero(~is_large))


def _find_candidate_group(
    data: Dataset, column: int, magnitude: float, sample: np.ndarray, edge_row_count: int
) -> _CandidateGroup | None:
    """Return the runs above `magnitude` / SEPARATION, if nine in ten are constant between their edges."""
    if not _has_magnitude_gap(sample, magnitude):
        return None
    threshold = magnitude / SEPARATION
    ordinary = sample[np.abs(sample) <= threshold]
    is_continuous = len(np.unique(ordinary)) >= MIN_DISTINCT_VALUE_COUNT
    is_rare = len(ordinary) >= (1 - MAX_RARE_FRACTION) * len(sample)
    is_conventional = _is_conventional_sentinel(magnitude)
    if not (is_continuous or (is_conventional and is_rare) or magnitude >= CERTAIN_MAGNITUDE):
        return None
    ordinary_magnitude = float(np.quantile(np.abs(ordinary), 0.95))
    segments = []
    peaks = []
    varying_count = 0
    for index, episode in enumerate(data.episodes):
        values = _read_column(episode, column)
        starts, stops = find_runs(np.abs(values) > threshold)
        if not len(starts):
            continue
        peaks.append(np.maximum.reduceat(np.abs(values), starts))
        changes = np.flatnonzero(values[1:] != values[:-1])
        change_counts = np.searchsorted(changes, stops - 1) - np.searchsorted(changes, starts)
        is_short = stops - starts <= edge_row_count + 1
        is_constant = (change_counts <= edge_row_count) & (2 * change_counts < stops - starts)
        varying_count += int(np.count_nonzero(~is_short & ~is_constant))
        if column < len(data.state_names):  # interpolation leaves a fraction in the adjacent rows
            starts = starts - _exceeds_limit(values, starts - 1, 2 * ordinary_magnitude)
            stops = stops + _exceeds_limit(values, stops, 2 * ordinary_magnitude)
        segments += [
            Segment(index, column, *run) for run in zip(starts.tolist(), stops.tolist(), strict=True)
        ]
    is_extreme = magnitude >= max(CERTAIN_MAGNITUDE, SEPARATION**3 * ordinary_magnitude)
    if not segments or (varying_count > 0.1 * len(segments) and not is_extreme):
        return None
    # The runs of a heavy-tailed channel mostly peak just above the threshold.
    if 2 * np.median(np.concatenate(peaks)) < max(MIN_MAGNITUDE, SEPARATION * ordinary_magnitude):
        return None
    is_state = column < len(data.state_names)
    is_certain = magnitude >= CERTAIN_MAGNITUDE or (is_conventional and (is_continuous or is_state))
    return _CandidateGroup(segments, magnitude / max(ordinary_magnitude, 1e-9 * magnitude), is_certain)


def _is_conventional_sentinel(magnitude: float) -> bool:
    """Return whether `magnitude` is all nines or the limit of a 16-bit integer."""
    is_nines = re.fullmatch(r"9+(\.9+)?", f"{magnitude:.7g}") is not None
    return is_nines or magnitude in (32767, 32768, 65535)


def _exceeds_limit(values: np.ndarray, rows: np.ndarray, limit: float) -> np.ndarray:
    is_inside = (rows >= 0) & (rows < len(values))
    return is_inside & (np.abs(values[rows.clip(0, len(values) - 1)]) > limit)


def _read_column(episode: Episode, column: int) -> np.ndarray:
    """Copy a column without making all of a memory-mapped episode resident."""
    source = get_column(episode, column)
    values = np.empty(len(source))
    row_count = max(1, 8 * CHUNK_VALUE_COUNT // (episode.states.shape[1] + episode.inputs.shape[1]))
    for first in range(0, len(source), row_count):
        values[first : first + row_count] = source[first : first + row_count]
        release_pages()
    return values
