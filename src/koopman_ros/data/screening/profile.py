"""Summary statistics from one pass over all rows, with which the detectors skip most of the data."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from koopman_ros.data.dataset import Episode
from koopman_ros.data.memory_mapping import release_pages
from koopman_ros.data.screening.access import CHUNK_VALUE_COUNT, get_rows

BLOCK_ROW_COUNT = 16


@dataclass(frozen=True)
class Profile:
    """Extremes of the values and of their steps. Step k is x[k + 1] - x[k]."""

    low: np.ndarray  # (columns,)
    high: np.ndarray  # (columns,)
    block_steps: np.ndarray  # (columns, blocks) the largest |step| of each block, for all episodes in order
    block_offsets: np.ndarray  # (episodes + 1,) the index of each episode's first block

    @property
    def magnitude(self) -> np.ndarray:
        """The largest absolute value of each column, (columns,)."""
        return np.maximum(np.abs(self.low), np.abs(self.high))

    def get_episode_steps(self, episode_index: int) -> np.ndarray:
        """Return the `block_steps` of one episode, (columns, blocks)."""
        return self.block_steps[:, self.block_offsets[episode_index] : self.block_offsets[episode_index + 1]]


def compute_profile(episodes: Sequence[Episode]) -> Profile:
    """Summarise `episodes` in 1/32 of their size, reading them in chunks."""
    column_count = episodes[0].states.shape[1] + episodes[0].inputs.shape[1]
    chunk_row_count = BLOCK_ROW_COUNT * max(1, CHUNK_VALUE_COUNT // (BLOCK_ROW_COUNT * column_count))
    offsets = np.cumsum([0, *(-(-(len(episode) - 1) // BLOCK_ROW_COUNT) for episode in episodes)])
    block_steps = np.zeros((column_count, offsets[-1]), np.float32)
    low = np.full(column_count, np.inf)
    high = np.full(column_count, -np.inf)
    for episode, offset in zip(episodes, offsets, strict=False):
        for first in range(0, len(episode), chunk_row_count):
            values = get_rows(episode, slice(first, first + chunk_row_count + 1))
            low = np.minimum(low, values.min(axis=0))
            high = np.maximum(high, values.max(axis=0))
            block_count = -(-(len(values) - 1) // BLOCK_ROW_COUNT)
            steps = np.zeros((block_count * BLOCK_ROW_COUNT, column_count), np.float32)
            steps[: len(values) - 1] = np.diff(values, axis=0)
            largest = np.abs(steps, out=steps).reshape(block_count, BLOCK_ROW_COUNT, column_count).max(axis=1)
            first_block = offset + first // BLOCK_ROW_COUNT
            block_steps[:, first_block : first_block + block_count] = largest.T
            release_pages()
    return Profile(low, high, block_steps, offsets)


def compute_step_quantile(block_steps: np.ndarray, quantile: float) -> float:
    """Return a quantile of the non-zero `block_steps` of one column, or infinity if all are zero."""
    moving = block_steps[block_steps > 0]
    if not len(moving):
        return np.inf
    index = int(quantile * (len(moving) - 1))
    return float(np.partition(moving, index)[index])
