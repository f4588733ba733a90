"""The features from which `PredictionIntervals` predicts the magnitude of a forecast's error."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from koopman_ros.models.normalizer import Normalizer

MAX_FEATURE_CHANNELS = 48  # states, and likewise inputs

type RoughnessFunction = Callable[[np.ndarray, np.ndarray, np.ndarray, np.ndarray], None]


class _FeatureChannels(NamedTuple):
    state_indices: np.ndarray
    input_indices: np.ndarray


def compute_roughness(
    signal: np.ndarray, channels: np.ndarray, means: np.ndarray, squares: np.ndarray
) -> None:
    """Compute the squared first and second differences of a signal, and their cumulative means.

    Args:
        signal: Shape (batch, rows, all channels).
        channels: The indices of the channels to read.
        means: Output: the cumulative means at the last `steps` rows, shape (2, channels, batch, steps).
        squares: Output: the squared differences at those rows, of the same shape.
    """
    step_count = means.shape[-1]
    row_count = signal.shape[1]
    sample_counts = np.arange(row_count - step_count + 1, row_count + 1, dtype=np.float32)
    values = signal.transpose(2, 0, 1)[channels].clip(-1e6, 1e6).astype(np.float32, order="C")
    for mean, square in zip(means, squares, strict=True):
        values = np.diff(values, prepend=values[..., :1])
        squared = values * values
        square[:] = squared[..., -step_count:]
        mean[:] = squared.cumsum(axis=-1)[..., -step_count:] / sample_counts


def compute_error_features(
    normalizer: Normalizer,
    states: np.ndarray,
    inputs: np.ndarray,
    future: np.ndarray,
    roughness_function: RoughnessFunction = compute_roughness,
) -> np.ndarray:
    """Return non-negative features of the motion at each step. None depends on a later step.

    A state gives five: the exponential of its value, and its squared first and second differences, both at
    the step and as means since the start of the history. An input gives those two means.

    Args:
        normalizer: The model's normalization.
        states: The history, shape (batch, H, n).
        inputs: Shape (batch, H - 1 + steps, m).
        future: The forecast, shape (batch, steps, n).
        roughness_function: `compute_roughness` or its compiled equivalent.

    Returns:
        Shape (features, batch, steps). Time is the last axis, so that the inner loops are long.
    """
    batch_size, step_count, _ = future.shape
    state_indices, input_indices = _select_feature_channels(normalizer)
    trajectory = normalizer.normalize_states(np.concatenate([states, future], axis=1), states[:, -1])
    normalized_inputs = normalizer.normalize_inputs(inputs[:, : states.shape[1] - 1 + step_count])

    # The squared differences of the inputs are computed into the last rows, and dropped.
    input_start = 5 * len(state_indices)
    features = np.empty((input_start + 4 * len(input_indices), batch_size, step_count), np.float32)
    state_features = features[:input_start].reshape(5, len(state_indices), batch_size, step_count)
    input_features = features[input_start:].reshape(4, len(input_indices), batch_size, step_count)
    values = state_features[0]
    values[:] = np.minimum(np.maximum(trajectory[:, -step_count:].transpose(2, 0, 1)[state_indices], -4), 4)
    np.exp(values, out=values)
    trajectory = np.ascontiguousarray(trajectory)
    normalized_inputs = np.ascontiguousarray(normalized_inputs)
    roughness_function(trajectory, state_indices, state_features[1::2], state_features[2::2])
    roughness_function(normalized_inputs, input_indices, input_features[:2], input_features[2:])
    return features[: input_start + 2 * len(input_indices)]


def subsample_indices(indices: np.ndarray, max_count: int) -> np.ndarray:
    """Return `indices` at the smallest stride that leaves at most `max_count`."""
    return indices[:: max(1, math.ceil(len(indices) / max_count))]


@lru_cache(maxsize=4)
def _select_feature_channels(normalizer: Normalizer) -> _FeatureChannels:
    varying_states = np.flatnonzero(normalizer.std * normalizer.inverse_scale > 1e-3)
    varying_inputs = np.flatnonzero(normalizer.input_scale)
    # The compiled roughness function requires contiguous indices.
    return _FeatureChannels(
        subsample_indices(varying_states, MAX_FEATURE_CHANNELS).copy(),
        subsample_indices(varying_inputs, MAX_FEATURE_CHANNELS).copy(),
    )
