"""Access to episodes by column, where the state columns are followed by the input columns."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from koopman_ros.data.dataset import Dataset, Episode
from koopman_ros.data.memory_mapping import release_pages
from koopman_ros.data.resampling.config import ResamplingConfig

CHUNK_VALUE_COUNT = 1 << 17  # values processed at once
MAX_OVERSAMPLING = 8
_WINDOWS_PER_RELEASE = 256


class Segment(NamedTuple):
    """Rows `start` to `stop` (exclusive) of one column of one episode."""

    episode_index: int
    column: int
    start: int
    stop: int


def get_column(episode: Episode, column: int) -> np.ndarray:
    """Return a view of one column, (rows,)."""
    state_count = episode.states.shape[1]
    return episode.states[:, column] if column < state_count else episode.inputs[:, column - state_count]


def get_rows(episode: Episode, rows: slice | np.ndarray) -> np.ndarray:
    """Return a copy of the states and inputs of `rows`, (..., columns)."""
    return np.concatenate([episode.states[rows], episode.inputs[rows]], axis=-1, dtype=float)


def gather_windows(episode: Episode, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return the values at `rows` (windows, length) of `columns` (windows,), NaN outside the episode."""
    state_count = episode.states.shape[1]
    clipped_rows = rows.clip(0, len(episode) - 1)
    is_state = columns < state_count
    values = np.empty(rows.shape)
    values[is_state] = episode.states[clipped_rows[is_state], columns[is_state, None]]
    values[~is_state] = episode.inputs[clipped_rows[~is_state], columns[~is_state, None] - state_count]
    values[clipped_rows != rows] = np.nan
    release_pages()
    return values


def sample_windows(episodes: Sequence[Episode], count: int, length: int = 1) -> np.ndarray:
    """Return up to `count` windows of `length` rows, (windows, length, columns), drawn with a fixed seed."""
    offsets = np.cumsum([0, *(max(0, len(episode) - length + 1) for episode in episodes)])
    total = int(offsets[-1])
    indices = np.sort(np.random.default_rng(0).choice(total, min(count, total), replace=False))
    bounds = np.searchsorted(indices, offsets)
    windows = [get_rows(episodes[0], np.empty((0, length), int))]
    for index in np.flatnonzero(np.diff(bounds)).tolist():
        starts = indices[bounds[index] : bounds[index + 1]] - offsets[index]
        for first in range(0, len(starts), _WINDOWS_PER_RELEASE):
            rows = starts[first : first + _WINDOWS_PER_RELEASE, None] + np.arange(length)
            windows.append(get_rows(episodes[index], rows))
            release_pages()
    return np.concatenate(windows)


def find_runs(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and stop indices of each run of True in a one-dimensional `mask`."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
    return edges[::2], edges[1::2]


def compute_oversampling(data: Dataset) -> np.ndarray:
    """Return the rows per source sample of each column, rounded up. One sample affects twice as many rows."""
    config = ResamplingConfig.from_schema(data)
    periods = np.array([config.rules[name].period for name in config.channel_names])
    return np.ceil(periods / data.dt - 0.1).clip(1, MAX_OVERSAMPLING).astype(int)
