"""Splitting a data set into training and validation rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from koopman_ros.data.dataset import Dataset, Episode
from koopman_ros.data.memory_mapping import release_pages
from koopman_ros.data.screening.repair import exclude_imputed_rows
from koopman_ros.errors import KoopmanError
from koopman_ros.models.normalizer import invert_scale
from koopman_ros.numerics.indexing import select_evenly_spaced
from koopman_ros.training.core.process_group import SINGLE_PROCESS, ProcessGroup
from koopman_ros.training.core.windows import EpisodeArray, compute_length_quantile

MIN_ROW_COUNT = 40  # in all episodes together
MIN_EPISODE_LENGTH = 4
MAX_HISTORY = 50
SMALL_DATASET_ROW_COUNT = 10_000  # a smaller data set gets more candidates, and is refitted on all rows
MAX_VALUE_COUNT = 24_000_000  # in memory for training; a larger data set is subsampled in segments


@dataclass(frozen=True)
class DataSplit:
    """The rows to train and to validate on. All but `shard` are the same on every rank.

    Attributes:
        training: The training rows.
        validation: The held-out rows.
        horizon: The number of steps over which forecasts are scored.
        max_history: The longest history for which both parts have windows.
        validation_description: What is held out, such as "3 of 20 episodes".
        all_rows: Both parts together, if the data set is small enough to be refitted on them.
        shard: This rank's own training rows, if there are several ranks and it has enough.
    """

    training: EpisodeArray
    validation: EpisodeArray
    horizon: int
    max_history: int
    validation_description: str
    all_rows: EpisodeArray | None
    shard: EpisodeArray | None = None


class _Partition(NamedTuple):
    """A `DataSplit` before its rows are copied. `window_limit` is the longest window that it allows."""

    training: list[Episode]
    validation: list[Episode]
    refit_episodes: list[Episode] | None
    horizon: int
    max_history: int
    window_limit: int
    description: str


def split_dataset(
    data: Dataset,
    validation_fraction: float,
    horizon: int,
    history: int | None,
    process_group: ProcessGroup = SINGLE_PROCESS,
) -> DataSplit:
    """Hold out whole episodes if their lengths allow it, and otherwise the end of the longest one.

    Args:
        data: The episodes. With several ranks it comes from `shard_dataset`.
        validation_fraction: The approximate fraction of the rows to hold out.
        horizon: The requested forecast length in steps. It is reduced if the episodes are short.
        history: The required history in rows, or None to allow as many as the episodes do.
        process_group: The ranks, each of which contributes rows to both parts.

    Raises:
        KoopmanError: If there are too few rows.
    """
    episodes = [episode for episode in data.episodes if len(episode) >= MIN_EPISODE_LENGTH]
    row_count = _count_rows(episodes)
    if row_count < MIN_ROW_COUNT:
        raise KoopmanError(
            f"too little data: {row_count} rows in episodes of {MIN_EPISODE_LENGTH} or more, and training "
            f"requires {MIN_ROW_COUNT}; record for longer, or choose a smaller dt"
            + "".join(f". {note.removesuffix('.')}" for note in data.screening_notes[:1])
        )
    partition = _hold_out_episodes(episodes, validation_fraction, horizon, history)
    if partition is None:
        partition = _hold_out_tail(episodes, validation_fraction, horizon, history, process_group)
    window_length = partition.horizon + partition.max_history
    if window_length > min(partition.window_limit, max(map(len, partition.validation))):
        raise KoopmanError(f"too little data for a history of {partition.max_history} rows; reduce 'history'")

    segment_length = 10 * window_length
    channel_count = len(data.state_names) + len(data.input_names)
    max_row_count = max(MAX_VALUE_COUNT // channel_count, 4 * segment_length)

    def gather_rows(episodes: Sequence[Episode], max_row_count: int) -> EpisodeArray:
        """Copy up to `max_row_count` rows, to which each rank contributes in proportion to its own."""
        contribution = None
        if local_episodes := _select_local_episodes(episodes):
            quota = max_row_count * _count_rows(local_episodes) // _count_rows(episodes)
            # Excluding imputed rows only now keeps an outlier from changing what is held out.
            measured_episodes = exclude_imputed_rows(local_episodes, window_length)
            contribution = EpisodeArray.from_episodes(measured_episodes, quota, segment_length)
        return EpisodeArray.concatenate([rows for rows in process_group.all_gather(contribution) if rows])

    training = gather_rows(partition.training, max_row_count)
    validation = gather_rows(partition.validation, max_row_count // 4)
    all_rows = gather_rows(partition.refit_episodes, max_row_count) if partition.refit_episodes else None
    shard = None
    if process_group.size > 1:
        local_episodes = exclude_imputed_rows(_select_local_episodes(partition.training), window_length)
        # A rank would repeat a small shard too often, and cannot extract windows from short episodes.
        if 2 * process_group.size * _count_rows(local_episodes) >= _count_rows(partition.training):
            shard = EpisodeArray.from_episodes(local_episodes, max_row_count, segment_length)
        if shard and shard.lengths.max() < min(segment_length, training.median_length):
            shard = None
    horizon = max(1, partition.horizon)
    return DataSplit(
        training, validation, horizon, partition.max_history, partition.description, all_rows, shard
    )


def _hold_out_episodes(
    episodes: list[Episode], validation_fraction: float, horizon: int, history: int | None
) -> _Partition | None:
    """Hold out whole episodes, or return None if they would be too few or too many rows."""
    # One episode from each group of neighbours, at a seeded random index, so that it aliases with no sweep.
    groups = np.array_split(np.arange(len(episodes)), max(1, round(validation_fraction * len(episodes))))
    rng = np.random.default_rng(0)
    validation_indices = [int(rng.choice(group)) for group in groups]
    validation = [episodes[index] for index in validation_indices]
    row_count = _count_rows(episodes)
    validation_row_count = _count_rows(validation)
    if not validation_fraction / 3 <= validation_row_count / row_count <= 0.5:
        return None
    training = [episodes[index] for index in np.setdiff1d(np.arange(len(episodes)), validation_indices)]
    window_limit = min(_compute_typical_length(training), _compute_typical_length(validation))
    return _Partition(
        training,
        validation,
        refit_episodes=episodes if row_count < SMALL_DATASET_ROW_COUNT else None,
        horizon=min(horizon, window_limit // 2),
        max_history=history or min(MAX_HISTORY, window_limit // 4),
        window_limit=window_limit,
        description=f"{len(validation)} of {len(episodes)} episodes",
    )


def _hold_out_tail(
    episodes: list[Episode],
    validation_fraction: float,
    horizon: int,
    history: int | None,
    process_group: ProcessGroup,
) -> _Partition:
    """Hold out the last rows of the longest episode."""
    other_episodes = list(episodes)
    longest = other_episodes.pop(int(np.argmax([len(episode) for episode in episodes])))
    tail_length = max(round(validation_fraction * _count_rows(episodes)), MIN_EPISODE_LENGTH)
    tail_length = min(tail_length, len(longest) // 2)
    tail_length = _adjust_tail_length(longest, tail_length) if longest.states.size else 0
    tail_length = int(process_group.all_reduce_max(tail_length)[0])  # only one rank has that episode's values
    split_index = len(longest) - tail_length
    training = [longest[:split_index], *other_episodes]
    window_limit = _compute_typical_length(training)
    max_history = history or max(1, min(MAX_HISTORY, window_limit // 4, split_index))
    return _Partition(
        training,
        # Forecasts start at `split_index`: the rows before it serve only as their history.
        validation=[longest[max(0, split_index - max_history) :]],
        refit_episodes=[longest, *other_episodes] if split_index < SMALL_DATASET_ROW_COUNT else None,
        horizon=min(horizon, tail_length // 2, window_limit // 2),
        max_history=max_history,
        window_limit=window_limit,
        description=f"the last {tail_length} rows",
    )


def _adjust_tail_length(episode: Episode, tail_length: int) -> int:
    """Return a length near `tail_length` whose rows have enough of the episode's motion, and at most half.

    Enough is two thirds of the tail's proportional part. Real logs tend to start and end at rest, and rows
    at rest neither train nor test a model.
    """
    indices = select_evenly_spaced(len(episode), 2000)
    chunks = []
    for chunk_indices in np.array_split(indices, 20):
        chunks.append(episode.states[chunk_indices])
        release_pages()
    states = np.vstack(chunks)
    motion = np.sqrt(np.mean((np.diff(states, axis=0) * invert_scale(states.std(axis=0))) ** 2, axis=1))
    motion_fractions = np.array([2 / 3 * tail_length / len(episode), 0.5])
    counts_from_end = np.searchsorted(np.cumsum(motion[::-1]), motion_fractions * motion.sum())
    min_length, max_length = len(episode) - indices[(len(indices) - 2 - counts_from_end).clip(0)]
    return int(min(max(tail_length, min_length), max(max_length, MIN_EPISODE_LENGTH), 3 * len(episode) // 4))


def _select_local_episodes(episodes: Sequence[Episode]) -> list[Episode]:
    """Drop the placeholders of other ranks' episodes, which have a length but no channels."""
    return [episode for episode in episodes if episode.states.size]


def _count_rows(episodes: Sequence[Episode]) -> int:
    return sum(map(len, episodes))


def _compute_typical_length(episodes: Sequence[Episode]) -> int:
    return compute_length_quantile(np.array([len(episode) for episode in episodes]), 0.75)
