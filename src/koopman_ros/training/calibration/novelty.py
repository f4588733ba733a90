"""Fitting of the out-of-distribution tests of a `NoveltyDetector`, with cross-validated thresholds."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from koopman_ros.models.normalizer import Normalizer
from koopman_ros.models.novelty import (
    HOPS_PER_WINDOW,
    NoveltyDetector,
    compute_hop_means,
    compute_response_features,
    compute_setting_features,
    compute_transition_features,
    compute_window_means,
    select_monitored_states,
)
from koopman_ros.numerics.indexing import select_evenly_spaced
from koopman_ros.training.calibration.regimes import fit_regime_model
from koopman_ros.training.core.windows import EpisodeArray

WINDOW_SECONDS = 0.7  # unless that is under 28 rows or over 700
MIN_WINDOW_COUNT = 8  # without overlap; fewer cannot characterize the distribution
MIN_VALUE_COUNT = 200_000  # rows times channels
MAX_VALUE_COUNT = 5_000_000
VALUES_PER_SECOND = 10_000_000  # the processing rate
MAX_REGIME_ROW_COUNT = 30_000  # on which the regime model is fitted
FOLD_COUNT = 5
# Factors on the highest cross-validated score. The response test has the heavier tails.
RESPONSE_MARGIN = 1.16
SETTING_MARGIN = 1.05

# Maps the total and the within-episode covariance to a matrix M, for which the score of x is |x M|.
type _MetricFunction = Callable[[np.ndarray, np.ndarray], np.ndarray]


class _Segment(NamedTuple):
    """Consecutive rows of one episode, in data units."""

    states: np.ndarray
    inputs: np.ndarray


def fit_novelty_detector(
    normalizer: Normalizer, row_sets: Sequence[EpisodeArray], dt: float, seconds: float
) -> NoveltyDetector | None:
    """Fit the range, response and setting tests.

    Args:
        normalizer: The model's normalizer.
        row_sets: All rows that are in distribution, the training rows first.
        dt: The sample period [s].
        seconds: The available time [s], which limits the number of rows that are used.

    Returns:
        The detector, or None if there are fewer than `MIN_WINDOW_COUNT` windows.
    """
    preferred_hop = int(np.clip(round(WINDOW_SECONDS / dt / HOPS_PER_WINDOW), 2, 50))
    hop_row_count = min(preferred_hop, (row_sets[0].median_length - 2) // (2 * HOPS_PER_WINDOW))
    if hop_row_count <= 0:
        return None
    window_row_count = HOPS_PER_WINDOW * hop_row_count
    value_count = int(np.clip(seconds * VALUES_PER_SECOND, MIN_VALUE_COUNT, MAX_VALUE_COUNT))
    segments = _select_segments(row_sets, window_row_count + 2, value_count)
    if sum(len(segment.states) for segment in segments) < MIN_WINDOW_COUNT * window_row_count:
        return None

    state_count = len(select_monitored_states(normalizer))
    regime_weights, innovation_weights = fit_regime_model(
        _select_regime_rows(normalizer, segments, 2 * window_row_count), state_count
    )
    response_windows = []
    setting_windows = []
    for states, inputs in segments:
        transitions = compute_transition_features(normalizer, states, inputs[:-1])
        features = compute_response_features(transitions, regime_weights, innovation_weights)
        response_windows.append(compute_window_means(compute_hop_means(features, hop_row_count)))
        features = compute_setting_features(transitions, state_count)
        setting_windows.append(compute_window_means(compute_hop_means(features, hop_row_count)))

    # Rows that were skipped to save time may contain the most extreme motion, so the thresholds are raised.
    usable_value_count = min(sum(rows.states.size + rows.inputs.size for rows in row_sets), MAX_VALUE_COUNT)
    subsampling_margin = max(usable_value_count / value_count, 1) ** 0.1
    return NoveltyDetector(
        hop=np.array([hop_row_count]),
        bounds=_compute_bounds(normalizer, row_sets),
        regime_weights=regime_weights,
        innovation_weights=innovation_weights,
        response_weights=_fit_score_matrix(
            _compute_mahalanobis_metric,
            response_windows,
            2 * state_count,
            subsampling_margin * RESPONSE_MARGIN,
        ),
        setting_weights=_fit_score_matrix(
            _compute_slow_feature_metric,
            setting_windows,
            3 * state_count,
            subsampling_margin * SETTING_MARGIN,
        ),
    )


def _select_segments(row_sets: Sequence[EpisodeArray], min_length: int, value_count: int) -> list[_Segment]:
    """Return segments of at least `min_length` rows: whole episodes, unless those exceed `value_count`."""
    segments = [
        _Segment(rows.states[end - length : end], rows.inputs[end - length : end])
        for rows in row_sets
        for length, end in zip(rows.lengths, np.cumsum(rows.lengths), strict=True)
    ]
    channel_count = row_sets[0].states.shape[1] + row_sets[0].inputs.shape[1]
    max_row_count = max(value_count // channel_count, 6 * MIN_WINDOW_COUNT * min_length)
    row_count = sum(map(len, row_sets))
    if row_count > max_row_count:
        windows_per_segment = int(np.clip(max_row_count // (40 * min_length), 2, 4))
        length = max(min_length * windows_per_segment, max_row_count // 200)
        segments = [
            _Segment(states[start : start + length], inputs[start : start + length])
            for states, inputs in segments
            for start in range(0, len(states), length)
        ]
        segment_count = max(FOLD_COUNT, len(segments) * max_row_count // row_count)
        segments = [segments[index] for index in select_evenly_spaced(len(segments), segment_count)]
    return [segment for segment in segments if len(segment.states) >= min_length]


def _select_regime_rows(normalizer: Normalizer, segments: list[_Segment], block_length: int) -> np.ndarray:
    """Return transition features without every third block, so that the thresholds cover held-out rows."""
    indices_by_segment = []
    block_count = 0
    for segment in segments:
        block_indices = block_count + np.arange(len(segment.states) - 2) // block_length
        indices_by_segment.append(np.flatnonzero(block_indices % 3 < 2))
        block_count = block_indices[-1] + 1
    stride = -(-sum(map(len, indices_by_segment)) // MAX_REGIME_ROW_COUNT)
    return np.vstack(
        [
            compute_transition_features(normalizer, segment.states, segment.inputs[:-1])[indices[::stride]]
            for segment, indices in zip(segments, indices_by_segment, strict=True)
        ]
    )


def _compute_bounds(normalizer: Normalizer, row_sets: Sequence[EpisodeArray]) -> np.ndarray:
    """Return each channel's minimum, its maximum and the excess that scores 1, as (3, states + inputs)."""
    ranges = np.array(
        [
            np.hstack([_compute_column_ranges(rows.states), _compute_column_ranges(rows.inputs)])
            for rows in row_sets
        ]
    )
    minima = ranges[:, 0].min(axis=0)
    maxima = ranges[:, 1].max(axis=0)
    scale = np.concatenate([normalizer.scale, normalizer.input_scale])
    constant_tolerances = 1e-3 * np.maximum(np.abs(minima), 1)
    tolerances = np.where(scale > 0, np.maximum(0.5 * (maxima - minima), scale), constant_tolerances)
    unbounded_indices = normalizer.anchored_indices[normalizer.scale[normalizer.anchored_indices] > 0]
    minima[unbounded_indices] = -np.inf
    maxima[unbounded_indices] = np.inf
    return np.array([minima, maxima, tolerances])


def _compute_column_ranges(values: np.ndarray) -> np.ndarray:
    """Return the minimum and the maximum of each column, as (2, columns)."""
    group_size = 64  # NumPy reduces short rows slowly, so this many are first concatenated
    group_count = len(values) // group_size
    column_count = values.shape[1]
    if group_count > 2:
        groups = values[: group_size * group_count].reshape(group_count, group_size * column_count)
        extrema = np.array([groups.min(axis=0), groups.max(axis=0)]).reshape(2 * group_size, column_count)
        values = np.vstack([extrema, values[group_size * group_count :]])
    return np.array([values.min(axis=0), values.max(axis=0)])


def _compute_mahalanobis_metric(total_covariance: np.ndarray, _within_covariance: np.ndarray) -> np.ndarray:
    """Return the whitening matrix, which gives the Mahalanobis distance."""
    variances, axes = np.linalg.eigh(total_covariance)
    return axes / np.sqrt(variances.clip(0) + 1e-8)


def _compute_slow_feature_metric(total_covariance: np.ndarray, within_covariance: np.ndarray) -> np.ndarray:
    """Return a whitening matrix that is weighted towards the directions that vary least within an episode."""
    whitening = _compute_mahalanobis_metric(total_covariance, within_covariance)
    regularized = within_covariance + 1e-8 * np.eye(len(within_covariance))
    within_fractions, axes = np.linalg.eigh(whitening.T @ regularized @ whitening)
    within_fractions = within_fractions.clip(0.01)
    return whitening @ axes * (within_fractions[0] / within_fractions) ** 2


def _fit_score_matrix(
    compute_metric: _MetricFunction, segment_windows: list[np.ndarray], tested_count: int, margin: float
) -> np.ndarray:
    """Fit the matrix M of a test whose score |x M| has the threshold 1.

    Args:
        compute_metric: Defines the score of the residuals.
        segment_windows: For each segment, the feature means x of its windows. The last feature is 1.
        tested_count: The number of leading features that are tested, after regression on the others.
        margin: The ratio of the threshold to the highest cross-validated score. It is increased if there are
            few windows.
    """
    features = np.vstack(segment_windows)
    centered_features = np.vstack([windows - windows.mean(axis=0) for windows in segment_windows])
    fold_labels = np.arange(len(features)) * FOLD_COUNT // len(features)
    if len(segment_windows) >= 2 * FOLD_COUNT:
        # Whole segments are assigned at random, so that the folds do not alias a periodic parameter sweep.
        segment_labels = np.random.default_rng(0).permutation(len(segment_windows)) % FOLD_COUNT
        fold_labels = np.repeat(segment_labels, [len(windows) for windows in segment_windows])
    fold_masks = [fold_labels == label for label in range(FOLD_COUNT)]
    fold_grams = np.array(
        [[values[mask].T @ values[mask] for values in (features, centered_features)] for mask in fold_masks]
    )

    def fit_matrix(grams: np.ndarray) -> np.ndarray:
        total, within = grams / grams[0, -1, -1]  # that entry is the number of windows
        covariate_moments = total[tested_count:, tested_count:] + 1e-6 * np.eye(len(total) - tested_count)
        slopes = np.linalg.solve(covariate_moments, total[tested_count:, :tested_count])
        residual_map = np.vstack([np.eye(tested_count), -slopes])
        return residual_map @ compute_metric(
            residual_map.T @ total @ residual_map, residual_map.T @ within @ residual_map
        )

    total_grams = fold_grams.sum(axis=0)
    highest_score = max(
        np.linalg.norm(features[mask] @ fit_matrix(total_grams - grams), axis=1).max()
        for mask, grams in zip(fold_masks, fold_grams, strict=True)
    )
    margin += 5 / np.sqrt(len(features) / HOPS_PER_WINDOW)
    return fit_matrix(total_grams) / (margin * max(highest_score, 1.0))
