"""Detection of an approximate reflection symmetry from the data, for data augmentation.

The reflection of a walking robot's log is another valid log: left and right legs are swapped, and roll, yaw
and lateral motion change sign. Training on both doubles the data.
"""

import math
import time
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from koopman_ros.models.normalizer import Normalizer, invert_scale
from koopman_ros.numerics.indexing import select_evenly_spaced
from koopman_ros.training.core.serialization import register_record
from koopman_ros.training.core.windows import EpisodeArray
from koopman_ros.training.linear.arx import ArxModel

MAX_CHANNEL_COUNT = 160  # the search time is cubic in the number of channels
SAMPLE_COUNT = 4000
LAGS = np.array([0, 1, 2, 7])
SEED_PAIR_COUNT = 40  # the most similar channel pairs; each starts one greedy matching
MAX_ERROR_RATIO = 1.25  # of the ARX model's one-step error on the reflected log to that on the original
SIGNS = np.array([1.0, -1.0])


@register_record
@dataclass(frozen=True)
class Reflection:
    """A signed permutation of the channels that is its own inverse.

    Channel c of the reflected data is `signs[c]` times channel `permutation[c]` of the original. States are
    numbered first, then inputs.
    """

    permutation: np.ndarray
    signs: np.ndarray

    @property
    def pair_count(self) -> int:
        """The number of channel pairs that are swapped."""
        return int(np.sum(self.permutation > np.arange(len(self.permutation))))

    def reflect(self, states: np.ndarray, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the reflections of `states`, (..., states), and `inputs`, (..., inputs), in data units."""
        state_count = states.shape[-1]
        reflected_states = states[..., self.permutation[:state_count]] * self.signs[:state_count]
        reflected_inputs = (
            inputs[..., self.permutation[state_count:] - state_count] * self.signs[state_count:]
        )
        return reflected_states, reflected_inputs


class _ChannelStatistics(NamedTuple):
    dissimilarity: np.ndarray  # (signs, channels, channels) between one channel and ± another
    correlations: np.ndarray  # (channels, channels, 16) between the four features of each


class _ChannelPair(NamedTuple):
    sign_index: int  # into SIGNS
    first: int
    second: int


class _Matching(NamedTuple):
    cost: float  # the mean squared change of the statistics under the reflection
    reflection: Reflection


def find_reflection(
    rows: EpisodeArray, normalizer: Normalizer, arx_model: ArxModel, deadline: float = math.inf
) -> Reflection | None:
    """Find the signed permutation of the channels that best preserves the statistics of `rows`.

    Args:
        rows: The training rows.
        normalizer: The normalizer in which `arx_model` was fitted.
        arx_model: Must predict the reflected rows within `MAX_ERROR_RATIO` of its error on the originals.
        deadline: The `time.monotonic()` value after which no further matching starts.

    Returns:
        The reflection, or None if none passes that test and swaps at least half of the channels.
    """
    channel_count = len(normalizer.mean) + len(normalizer.input_mean)
    indices = rows.find_window_indices(arx_model.history, LAGS[-1] + 1)
    if channel_count > MAX_CHANNEL_COUNT or not len(indices):
        return None
    indices = indices[select_evenly_spaced(len(indices), SAMPLE_COUNT)]
    statistics = _compute_statistics(rows, normalizer, indices)

    reflections_by_cost = {}  # many seed pairs give the same reflection
    for seed_pair in _select_seed_pairs(statistics.dissimilarity):
        if time.monotonic() >= deadline:
            break
        cost, reflection = _match_channels(statistics, seed_pair)
        if 4 * reflection.pair_count >= channel_count:
            reflections_by_cost[round(cost, 9)] = reflection

    windows = rows.get_windows(indices + 1, arx_model.history + 1, 0)
    original_errors = _compute_step_errors(arx_model, normalizer, *windows)
    error_floor = 1e-3 * original_errors.mean() + 1e-12
    for _, reflection in sorted(reflections_by_cost.items()):
        reflected_errors = _compute_step_errors(arx_model, normalizer, *reflection.reflect(*windows))
        if np.mean((reflected_errors + error_floor) / (original_errors + error_floor)) < MAX_ERROR_RATIO:
            return reflection
    return None


def _compute_statistics(
    rows: EpisodeArray, normalizer: Normalizer, indices: np.ndarray
) -> _ChannelStatistics:
    """Compare all pairs of channels on the samples at `indices`.

    The features of a channel are its value, its first and second difference, and its change over the next
    rows. The differences depend more on the system than on its commands.
    """
    lagged_indices = indices[:, None] + LAGS
    features = np.concatenate([rows.states[lagged_indices], rows.inputs[lagged_indices]], axis=-1)
    features = features.swapaxes(1, 2)
    features[..., 1:] = np.diff(features)
    features[..., 2] -= features[..., 1]
    features[:, normalizer.drifting_indices, 0] = 0  # their absolute value is arbitrary
    mean = features.mean(axis=0)
    std = features.std(axis=0)
    channel_count = len(mean)
    is_constant = np.concatenate([normalizer.scale, normalizer.input_scale]) == 0
    standardized = (features - mean) * invert_scale(std) * ~is_constant[:, None]
    flat = standardized.reshape(len(indices), -1)
    correlations = (flat.T @ flat / len(indices)).reshape(channel_count, len(LAGS), channel_count, len(LAGS))

    # A reflection preserves the standard deviation, and multiplies the mean and the skewness by the sign.
    log_std = np.log(std + 1e-150)
    clipped_skewness = 8 * np.tanh(standardized * standardized * standardized / 8).mean(axis=0)
    odd_moments = np.hstack([np.arcsinh(mean * invert_scale(std))[:, :1], clipped_skewness])
    even_distance = np.mean((log_std[:, None] - log_std) ** 2, axis=-1)
    odd_distance = np.mean((odd_moments[:, None] - SIGNS[:, None, None, None] * odd_moments) ** 2, axis=-1)
    dissimilarity = even_distance + 0.2 * odd_distance

    # States match only states, and inputs only inputs. A constant channel matches only itself, unsigned.
    is_state = np.arange(channel_count) < len(normalizer.mean)
    groups = np.where(is_constant, -1 - np.arange(channel_count), is_state)
    dissimilarity[:, groups[:, None] != groups] = np.inf
    dissimilarity[1, is_constant, is_constant] = np.inf
    return _ChannelStatistics(
        dissimilarity, correlations.swapaxes(1, 2).reshape(channel_count, channel_count, -1)
    )


def _select_seed_pairs(dissimilarity: np.ndarray) -> list[_ChannelPair]:
    """Return the `SEED_PAIR_COUNT` most similar pairs of distinct channels, most similar first."""
    pairs = map(_ChannelPair._make, np.argwhere(np.isfinite(dissimilarity)).tolist())
    distinct_pairs = [pair for pair in pairs if pair.first < pair.second]
    return sorted(distinct_pairs, key=lambda pair: dissimilarity[pair])[:SEED_PAIR_COUNT]


def _match_channels(statistics: _ChannelStatistics, seed_pair: _ChannelPair) -> _Matching:
    """Extend `seed_pair` to all channels, greedily matching the channel with the least ambiguous match."""
    correlations = statistics.correlations
    channel_count = len(correlations)
    permutation = np.full(channel_count, -1)
    signs = np.ones(channel_count)
    costs = statistics.dissimilarity.copy()
    squared_norms = np.sum(correlations**2, axis=-1)
    sign_index, first, second = seed_pair
    while True:
        permutation[first] = second
        permutation[second] = first
        signs[[first, second]] = SIGNS[sign_index]
        for channel in {first, second}:
            counterpart = permutation[channel]
            agreement = signs[channel] * correlations[:, channel] @ correlations[:, counterpart].T
            norm_sums = squared_norms[:, channel, None] + squared_norms[:, counterpart]
            costs += norm_sums - 2 * SIGNS[:, None, None] * agreement
        unmatched = np.flatnonzero(permutation < 0)
        if not len(unmatched):
            break
        option_costs = costs[:, unmatched[:, None], unmatched].swapaxes(0, 1).reshape(len(unmatched), -1)
        lowest_costs, second_lowest_costs = np.partition(option_costs, 1, axis=1)[:, :2].T
        first_index = np.argmax(second_lowest_costs - 2 * lowest_costs)
        sign_index, second_index = divmod(int(option_costs[first_index].argmin()), len(unmatched))
        first = unmatched[first_index]
        second = unmatched[second_index]
    cost = costs[(signs < 0).astype(int), np.arange(channel_count), permutation].mean()
    return _Matching(float(cost), Reflection(permutation, signs))


def _compute_step_errors(
    arx_model: ArxModel, normalizer: Normalizer, states: np.ndarray, inputs: np.ndarray
) -> np.ndarray:
    """Compute each state's mean squared error in predicting the last row of the windows from the others."""
    features = arx_model.compute_features(normalizer.normalize_history(states[:, :-1], inputs[:, :-1]))
    components = arx_model.predict_components(features, normalizer.normalize_inputs(inputs))[0]
    targets = normalizer.normalize_states(states[:, -1:], states[:, -2])[:, 0]
    return np.mean((components.T @ arx_model.axes.T - targets) ** 2, axis=0)
