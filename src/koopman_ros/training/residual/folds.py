"""The cross-validation folds of a residual ensemble."""

from itertools import compress
from typing import NamedTuple

import numpy as np

from koopman_ros.training.residual import network

MAX_BLOCKS_PER_FOLD = 4
MIN_BLOCK_HORIZONS = 8  # a fold is divided into blocks only while they are this many horizons long
MIN_EPISODE_BLOCK_HORIZONS = 6  # likewise, for an episode to be divided by itself


class Folds(NamedTuple):
    """For each member, the positions of its windows in `ResidualWindows`."""

    training: list[np.ndarray]
    held_out: list[np.ndarray]


def assign_folds(indices: np.ndarray, episode_lengths: np.ndarray, horizon: int) -> Folds:
    """Divide the rows into blocks, which the members hold out in turn.

    Each long episode is divided alike, so that repetitions of one trajectory are held out together. A window
    whose forecast crosses the edge of a member's block is in neither of its sets.
    """
    member_count = network.MEMBER_COUNT
    is_long = episode_lengths >= member_count * MIN_EPISODE_BLOCK_HORIZONS * horizon
    episode_rows = np.split(np.arange(episode_lengths.sum()), np.cumsum(episode_lengths)[:-1])
    short_rows = np.flatnonzero(np.repeat(~is_long, episode_lengths))  # these are divided as one sequence
    row_folds = np.empty(episode_lengths.sum(), int)
    for row_indices in [short_rows, *compress(episode_rows, is_long)]:
        row_count = len(row_indices)
        blocks_per_fold = np.clip(
            row_count // (member_count * MIN_BLOCK_HORIZONS * horizon), 1, MAX_BLOCKS_PER_FOLD
        )
        row_folds[row_indices] = (
            np.arange(row_count) * member_count * blocks_per_fold // row_count % member_count
        )
    edge_folds = row_folds[np.stack([indices, indices + horizon])]
    return Folds(
        [np.flatnonzero((edge_folds != member).all(axis=0)) for member in range(member_count)],
        [np.flatnonzero((edge_folds == member).all(axis=0)) for member in range(member_count)],
    )
