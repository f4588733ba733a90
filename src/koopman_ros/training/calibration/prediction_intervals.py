"""Calibration of prediction intervals by normalized split conformal prediction.

The error scale model is fitted on training rows. The quantiles come from the validation rows and from
blocks of the training rows, with a margin for their variation between blocks.
"""

import time
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from koopman_ros.models.error_features import compute_error_features
from koopman_ros.models.model import Model
from koopman_ros.models.normalizer import invert_scale
from koopman_ros.models.prediction_intervals import (
    COVERAGE_LEVELS,
    DEFAULT_COVERAGE_LEVEL,
    PredictionIntervals,
    compute_extrapolation_factors,
    compute_horizon_fractions,
    compute_log_scales,
    compute_regressors,
    compute_width_factors,
)
from koopman_ros.models.rollout import forecast_states, forecast_with_relifting
from koopman_ros.numerics.indexing import select_evenly_spaced
from koopman_ros.numerics.quantiles import compute_quantile
from koopman_ros.training.calibration.error_scale import BLOCK_COUNT, fit_error_scale
from koopman_ros.training.core.windows import EpisodeArray

MAX_WINDOW_COUNT = 1200  # validation windows; half as many training windows are used
MAX_ERROR_COUNT = 6_000_000  # validation errors in memory
BATCH_SIZE = 60  # windows
FITTED_STEP_COUNT = 8  # geometrically spaced steps of each training window
MIN_TRAINING_WIDTH_RATIO = 0.85  # an interval is at least this fraction of its width on training rows
BLOCK_STD_MARGIN = 0.6  # in standard deviations of the log quantile between blocks
SAMPLING_STD = 0.06  # what identically distributed blocks show, from their finite number of windows
PRIOR_WINDOW_COUNT = 30  # with this many disjoint validation windows, their quantiles are shrunk by half
NOMINAL_RMS_RATIO = 0.55  # of errors to half-widths; it is 0.61 for Gaussian errors and no margin
MAX_LOG_RATIO = 3.0  # bounds the log ratios of quantiles, since a channel at rest has no error


class _ErrorBatch(NamedTuple):
    indices: np.ndarray  # (windows,) the current row of each
    features: np.ndarray  # (features, windows, steps)
    errors: np.ndarray  # (states, windows, steps) absolute, in units of `_compute_error_units`


def fit_prediction_intervals(
    model: Model, training_rows: EpisodeArray, validation_rows: EpisodeArray, horizon: int, deadline: float
) -> PredictionIntervals:
    """Calibrate prediction intervals for up to twice `horizon` steps, if the episodes are long enough.

    Args:
        model: A model that was not fitted on `validation_rows`.
        training_rows: The rows on which the error scale model is fitted.
        validation_rows: The rows on which the error quantiles are measured.
        horizon: The smallest number of steps to calibrate.
        deadline: The `time.monotonic()` value by which to finish. With little time, fewer windows are used.
    """
    max_steps = min(training_rows.median_length, validation_rows.median_length) - model.history
    steps = max(horizon, min(2 * horizon, max_steps // 3))
    horizon_fractions = compute_horizon_fractions(np.arange(steps), steps)
    fitted_steps = np.unique(np.geomspace(1, steps, FITTED_STEP_COUNT).round().astype(int) - 1)
    window_count = int(
        np.clip(MAX_ERROR_COUNT // (steps * len(model.state_std)), 2 * BATCH_SIZE, MAX_WINDOW_COUNT)
    )
    start_time = time.monotonic()
    available_seconds = deadline - start_time  # the last third is left for computing the quantiles

    # After `_concatenate_batches`, arrays are (features or states, steps, windows).
    index_batches = []
    feature_batches = []
    error_batches = []
    training_deadline = start_time + available_seconds / 4
    for batch in _iterate_error_batches(model, training_rows, window_count // 2, steps, training_deadline):
        index_batches.append(batch.indices)
        feature_batches.append(batch.features[..., fitted_steps])
        error_batches.append(batch.errors[..., fitted_steps])
    time_order = np.argsort(np.concatenate(index_batches))
    scale_fit = fit_error_scale(
        _concatenate_batches(feature_batches)[..., time_order],
        _concatenate_batches(error_batches)[..., time_order],
        horizon_fractions[fitted_steps],
    )

    error_batches = []
    validation_deadline = start_time + 2 * available_seconds / 3
    for batch in _iterate_error_batches(model, validation_rows, window_count, steps, validation_deadline):
        regressors = compute_regressors(batch.features, scale_fit.feature_floors)
        factors = compute_width_factors(compute_log_scales(regressors, scale_fit.weights, horizon_fractions))
        factors *= compute_extrapolation_factors(regressors, scale_fit.whitening)
        error_batches.append(batch.errors / factors)
    errors = _concatenate_batches(error_batches)

    finite_sample_factor = 1 + 1 / errors.shape[-1]
    quantile_levels = (COVERAGE_LEVELS * finite_sample_factor).clip(max=1)
    validation_widths = compute_quantile(errors, min(DEFAULT_COVERAGE_LEVEL * finite_sample_factor, 1))
    training_quantiles = compute_quantile(scale_fit.scaled_errors, DEFAULT_COVERAGE_LEVEL)
    training_widths = np.array([np.interp(np.arange(steps), fitted_steps, row) for row in training_quantiles])
    half_widths = _combine_widths(validation_widths, training_widths, len(validation_rows) / steps)
    half_widths *= np.exp(BLOCK_STD_MARGIN * _estimate_block_std(scale_fit.scaled_errors))[:, None]
    return PredictionIntervals(
        feature_floors=scale_fit.feature_floors,
        weights=scale_fit.weights,
        half_widths=np.ascontiguousarray(half_widths.T) * _compute_error_units(model),
        level_factors=_compute_level_factors(errors, validation_widths, quantile_levels),
        whitening=scale_fit.whitening,
        nominal_rms_ratios=np.full(len(half_widths), NOMINAL_RMS_RATIO, np.float32),
    )


def _combine_widths(
    validation_widths: np.ndarray, training_widths: np.ndarray, window_count: float
) -> np.ndarray:
    """Shrink the ratio of validation to training quantiles towards its mean over all states and steps.

    The ratio has a lower bound, since the validation rows may all be easy to forecast, as where a log ends
    at rest. Both arrays and the result are (states, steps).

    Args:
        validation_widths: The quantiles of the scaled errors on the validation rows.
        training_widths: Those on the training rows, which are more precise but optimistic.
        window_count: The number of disjoint windows in the validation rows.
    """
    min_widths = MIN_TRAINING_WIDTH_RATIO * training_widths
    widths = np.maximum(validation_widths, min_widths)
    has_error = widths > 0
    if not has_error.any():
        return widths
    log_ratios = np.log(widths / (min_widths + 1e-30) + 1e-30).clip(0, MAX_LOG_RATIO)
    shrinkage = PRIOR_WINDOW_COUNT / (PRIOR_WINDOW_COUNT + window_count)
    return widths * np.exp(shrinkage * (log_ratios[has_error].mean() - log_ratios))


def _estimate_block_std(errors: np.ndarray) -> np.ndarray:
    """Estimate the standard deviation, (states,), of the log quantile between contiguous blocks of windows.

    Args:
        errors: Scaled errors, (states, steps, windows), with the windows in order of time.
    """
    widths = compute_quantile(errors, DEFAULT_COVERAGE_LEVEL)
    has_error = widths.max(axis=1) > 0
    if errors.shape[-1] < BLOCK_COUNT or not has_error.any():
        return np.zeros(len(errors))
    ratios = errors * invert_scale(widths)[..., None]
    block_quantiles = [
        compute_quantile(block.reshape(len(block), -1), DEFAULT_COVERAGE_LEVEL)
        for block in np.array_split(ratios, BLOCK_COUNT, axis=-1)
    ]
    # An easy block, such as one at rest, is no reason for a much wider interval.
    variances = np.log(np.clip(block_quantiles, 1 / 3, 3)).var(axis=0, ddof=1)
    variances = (variances - SAMPLING_STD**2).clip(0)
    return np.sqrt((variances + variances[has_error].mean()) / 2)


def _compute_error_units(model: Model) -> np.ndarray:
    """Return a scale for each state that brings its errors into the range of float32."""
    return np.maximum(model.normalizer.std, 1e-12 * model.normalizer.scale)


def _iterate_error_batches(
    model: Model, rows: EpisodeArray, window_count: int, steps: int, deadline: float
) -> Iterator[_ErrorBatch]:
    """Forecast `window_count` evenly spaced windows in batches, until the next would miss `deadline`."""
    indices = rows.find_window_indices(model.history, steps)
    indices = indices[select_evenly_spaced(len(indices), window_count)]
    forecast = partial(forecast_states, model.dynamics, model.normalizer)
    inverse_units = invert_scale(_compute_error_units(model))
    shuffled_indices = np.random.default_rng(0).permutation(indices)  # so that stopping early adds no bias
    for batch_indices in np.array_split(shuffled_indices, -(-len(indices) // BATCH_SIZE)):
        start_time = time.monotonic()
        states, inputs = rows.get_windows(batch_indices, model.history, steps)
        future = forecast_with_relifting(forecast, states, inputs, model.relift_steps or steps)
        if not -1e100 < future.min() <= future.max() < 1e100:
            future = np.nan_to_num(future, nan=1e100).clip(-1e100, 1e100)
        errors = rows.get_trajectories(model.normalizer, batch_indices, steps)[:, 1:] - future
        errors *= inverse_units
        errors = np.abs(errors.clip(-1e15, 1e15, out=errors), dtype=np.float32)
        yield _ErrorBatch(
            batch_indices,
            compute_error_features(model.normalizer, states, inputs, future),
            errors.transpose(2, 0, 1),
        )
        end_time = time.monotonic()
        if end_time + (end_time - start_time) > deadline:
            break


def _concatenate_batches(batches: list[np.ndarray]) -> np.ndarray:
    """Join arrays (rows, windows, steps) into one float32 array (rows, steps, windows).

    The list `batches` is cleared, to free its memory.
    """
    row_count, _, step_count = batches[0].shape
    result = np.empty((row_count, step_count, sum(batch.shape[1] for batch in batches)), np.float32)
    np.concatenate([batch.swapaxes(1, 2) for batch in batches], 2, result)
    batches.clear()
    return result


def _compute_level_factors(
    errors: np.ndarray, half_widths: np.ndarray, quantile_levels: np.ndarray
) -> np.ndarray:
    """Compute the quantiles, (steps, levels), of `errors` / `half_widths`, pooled over the states."""
    step_count = errors.shape[1]
    has_error = half_widths.min(axis=1) > 0
    factors = np.ones((step_count, len(quantile_levels)))
    if has_error.any():
        for step in range(step_count):
            ratios = np.sort(errors[has_error, step] / half_widths[has_error, step, None], axis=None)
            factors[step] = ratios[(quantile_levels * (len(ratios) - 1)).round().astype(int)]
    factors[:, 0] = 0
    return factors
