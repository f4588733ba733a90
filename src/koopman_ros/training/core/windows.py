"""Episodes in one contiguous array, from which training windows are extracted by index."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from koopman_ros.data.dataset import Episode
from koopman_ros.data.memory_mapping import release_pages
from koopman_ros.errors import KoopmanError
from koopman_ros.models.normalizer import Normalizer
from koopman_ros.numerics.indexing import select_evenly_spaced


class Windows(NamedTuple):
    """The arguments of a batch of forecasts, in the data's own units."""

    states: np.ndarray  # (..., history, states)
    inputs: np.ndarray  # (..., history - 1 + steps, inputs)


@dataclass(frozen=True)
class EpisodeArray:
    """Concatenated episodes, in the data's own units.

    A window is identified by the index of its current row: the newest row of its history.
    """

    states: np.ndarray  # (rows, states)
    inputs: np.ndarray  # (rows, inputs)
    lengths: np.ndarray  # (episodes,) rows in each

    @classmethod
    def from_episodes(cls, episodes: Sequence[Episode], max_row_count: int, segment_length: int) -> Self:
        """Copy `episodes` or, above `max_row_count`, evenly spaced segments of `segment_length` rows.

        Raises:
            KoopmanError: If a copied value is not finite.
        """
        row_count = sum(map(len, episodes))
        if row_count > max_row_count:
            segments = [
                episode[start : start + segment_length]
                for episode in episodes
                for start in range(0, len(episode), segment_length)
            ]
            segment_count = max(1, max_row_count * len(segments) // row_count)
            episodes = [segments[index] for index in select_evenly_spaced(len(segments), segment_count)]
        lengths = np.array([len(episode) for episode in episodes])
        states = np.empty((lengths.sum(), episodes[0].states.shape[1]))
        inputs = np.empty((lengths.sum(), episodes[0].inputs.shape[1]))
        for episode, end in zip(episodes, np.cumsum(lengths), strict=True):
            states[end - len(episode) : end] = episode.states
            inputs[end - len(episode) : end] = episode.inputs
            release_pages()
        if not (np.isfinite(states).all() and np.isfinite(inputs).all()):
            raise KoopmanError(
                "the data contains NaN or infinity; split the episode there, or deselect the channel"
            )
        return cls(states, inputs, lengths)

    @classmethod
    def concatenate(cls, arrays: Sequence[Self]) -> Self:
        """Return the episodes of all `arrays`, in order. A single array is returned without a copy."""
        if len(arrays) == 1:
            return arrays[0]
        return cls(
            np.concatenate([array.states for array in arrays]),
            np.concatenate([array.inputs for array in arrays]),
            np.concatenate([array.lengths for array in arrays]),
        )

    def __len__(self) -> int:
        return len(self.states)

    @cached_property
    def median_length(self) -> int:
        """The median episode length, weighted by rows."""
        return compute_length_quantile(self.lengths, 0.5)

    def find_window_indices(self, history: int, steps: int) -> np.ndarray:
        """Return the index of each row with `history` rows up to it and `steps` after it in its episode."""
        episode_ends = np.cumsum(self.lengths)
        indices = np.arange(len(self))
        preceding_counts = indices - np.repeat(episode_ends - self.lengths, self.lengths)
        remaining_counts = np.repeat(episode_ends, self.lengths) - indices
        return indices[(preceding_counts >= history - 1) & (remaining_counts > steps)]

    def get_windows(self, indices: np.ndarray, history: int, steps: int) -> Windows:
        """Return the states and inputs that a forecast of `steps` from each of `indices` takes."""
        row_indices = indices[..., None] + np.arange(1 - history, steps + 1)
        return Windows(self.states[row_indices[..., :history]], self.inputs[row_indices[..., :-1]])

    def get_trajectories(self, normalizer: Normalizer, indices: np.ndarray, steps: int) -> np.ndarray:
        """Return the states at each of `indices` and in the `steps` rows after it, (..., 1 + steps, states).

        Angles and quaternions are unwrapped, so they continue from the first row as a forecast does.
        """
        return normalizer.unwrap_states(self.states[indices[..., None] + np.arange(steps + 1)])

    def get_encoder_inputs(self, normalizer: Normalizer, indices: np.ndarray, history: int) -> np.ndarray:
        """Return the normalized, flattened history at each of `indices`, (..., features)."""
        return normalizer.normalize_history(*self.get_windows(indices, history, 0))

    def get_normalized_inputs(
        self, normalizer: Normalizer, indices: np.ndarray, history: int, steps: int
    ) -> np.ndarray:
        """Return the past and then the future inputs of each window, (..., history - 1 + steps, inputs)."""
        return normalizer.normalize_inputs(self.inputs[indices[..., None] + np.arange(1 - history, steps)])

    def get_normalized_states(
        self, normalizer: Normalizer, indices: np.ndarray, offsets: np.ndarray
    ) -> np.ndarray:
        """Return the states `offsets` (..., count) rows after each of `indices`, (..., count, states)."""
        return normalizer.normalize_states(self.states[indices[..., None] + offsets], self.states[indices])


def compute_length_quantile(lengths: np.ndarray, fraction: float) -> int:
    """Return the episode length that `fraction` of all rows lie in episodes at least as long as."""
    lengths = np.sort(lengths)
    return int(lengths[np.searchsorted(np.cumsum(lengths), (1 - fraction) * lengths.sum())])
