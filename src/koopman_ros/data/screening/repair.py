"""Imputation and removal of faulty segments, without modifying the original episodes."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from koopman_ros.data.dataset import Dataset, Episode
from koopman_ros.data.memory_mapping import MemoryMappedArrayBuilder, release_pages
from koopman_ros.data.screening.access import CHUNK_VALUE_COUNT, Segment, compute_oversampling, find_runs

MAX_IMPUTED_SAMPLE_COUNT = 5  # a longer run of missing samples ends the episode, as a gap in a log does


def treat_as_missing(data: Dataset, segments: Sequence[Segment]) -> Dataset:
    """Return `data` with short `segments` imputed and marked in `Episode.imputed`, and long ones removed.

    States are interpolated linearly and inputs are held, as in the sampler. The arrays of `data` are not
    written to: those with an imputed value are copied, to a temporary file if they are large.
    """
    state_count = len(data.state_names)
    max_row_counts = MAX_IMPUTED_SAMPLE_COUNT * compute_oversampling(data)
    short_segments: list[Segment] = []
    long_segments: list[Segment] = []
    for segment in segments:
        row_count = segment.stop - segment.start
        is_whole_episode = row_count == len(data.episodes[segment.episode_index])
        if is_whole_episode or row_count > max_row_counts[segment.column]:
            long_segments.append(segment)
        else:
            short_segments.append(segment)
    episodes = data.episodes
    state_indices = [segment.episode_index for segment in short_segments if segment.column < state_count]
    input_indices = [segment.episode_index for segment in short_segments if segment.column >= state_count]
    states = _copy_arrays({index: episodes[index].states for index in state_indices})
    inputs = _copy_arrays({index: episodes[index].inputs for index in input_indices})
    masks = {index: _copy_mask(episodes[index]) for index in states.keys() | inputs.keys()}
    for index, column, start, stop in _merge_adjacent_segments(short_segments):
        if column < state_count:
            _impute_values(states[index][:, column], start, stop, interpolate=True)
            # Resampling can leave an undetectable fraction of the error in the adjacent rows.
            masks[index][max(0, start - 1) : stop + 1] = True
        else:
            _impute_values(inputs[index][:, column - state_count], start, stop, interpolate=False)
            masks[index][start:stop] = True
    release_pages()
    repaired = [
        replace(
            episode,
            states=states.get(index, episode.states),
            inputs=inputs.get(index, episode.inputs),
            imputed=masks.get(index, episode.imputed),
        )
        for index, episode in enumerate(episodes)
    ]
    return remove_rows(replace(data, episodes=repaired), long_segments)


def remove_rows(data: Dataset, segments: Iterable[Segment]) -> Dataset:
    """Return `data` without the rows of `segments`, in all columns. The remaining episodes are views."""
    masks: dict[int, np.ndarray] = {}
    for segment in segments:
        if segment.episode_index not in masks:
            masks[segment.episode_index] = np.ones(len(data.episodes[segment.episode_index]), bool)
        masks[segment.episode_index][segment.start : segment.stop] = False
    episodes = []
    for index, episode in enumerate(data.episodes):
        episodes += split_episode(episode, masks[index]) if index in masks else [episode]
    return replace(data, episodes=episodes)


def split_episode(episode: Episode, is_valid: np.ndarray) -> list[Episode]:
    """Return the runs of two or more rows in which `is_valid` (rows,) is True."""
    runs = zip(*find_runs(is_valid), strict=True)
    return [episode[start:stop] for start, stop in runs if stop - start > 1]


def exclude_imputed_rows(episodes: Sequence[Episode], window_row_count: int) -> list[Episode]:
    """Split `episodes` at their imputed rows, and keep the parts that contain a window of `window_row_count`.

    If that would lose over three quarters of the windows, the episodes are kept with their imputed values.
    """
    parts = []
    for episode in episodes:
        if episode.imputed is None or not episode.imputed.any():
            parts.append(episode)
        else:
            parts += [
                part for part in split_episode(episode, ~episode.imputed) if len(part) >= window_row_count
            ]
    remaining = sum(max(0, len(part) - window_row_count + 1) for part in parts)
    total = sum(max(0, len(episode) - window_row_count + 1) for episode in episodes)
    return parts if remaining and 4 * remaining >= total else list(episodes)


def _merge_adjacent_segments(segments: Sequence[Segment]) -> list[Segment]:
    """Merge adjacent segments, so that no value is imputed from another missing value."""
    merged: list[Segment] = []
    for segment in sorted(segments):
        if merged and merged[-1][:2] == segment[:2] and segment.start <= merged[-1].stop:
            merged[-1] = merged[-1]._replace(stop=max(merged[-1].stop, segment.stop))
        else:
            merged.append(segment)
    return merged


def _impute_values(values: np.ndarray, start: int, stop: int, interpolate: bool) -> None:
    before = values[start - 1 if start else min(stop, len(values) - 1)]
    after = values[stop] if interpolate and stop < len(values) else before
    values[start:stop] = np.linspace(before, after, stop - start + 2)[1:-1]


def _copy_mask(episode: Episode) -> np.ndarray:
    return np.zeros(len(episode), bool) if episode.imputed is None else episode.imputed.copy()


def _copy_arrays(arrays: dict[int, np.ndarray]) -> dict[int, np.ndarray]:
    """Return writable copies of arrays of equal width."""
    if not arrays:
        return {}
    builder = MemoryMappedArrayBuilder(next(iter(arrays.values())).shape[1])
    chunk_row_count = max(1, 8 * CHUNK_VALUE_COUNT // builder.column_count)
    for array in arrays.values():
        for first in range(0, len(array), chunk_row_count):
            builder.append_rows(array[first : first + chunk_row_count])
            release_pages()
    boundaries = np.cumsum([len(array) for array in arrays.values()])[:-1]
    return dict(zip(arrays, np.split(builder.build_array(), boundaries), strict=True))
