"""Fitting the factors by which a prediction interval varies with the motion."""

from typing import NamedTuple

import numpy as np

from koopman_ros.models.normalizer import invert_scale
from koopman_ros.models.prediction_intervals import (
    DEFAULT_COVERAGE_LEVEL,
    compute_extrapolation_factors,
    compute_regressors,
    compute_width_factors,
)
from koopman_ros.numerics.quantiles import compute_quantile

BLOCK_COUNT = 4  # contiguous blocks of windows, for cross-validation
# Candidate exponents on the predicted error scale, whose variation ridge regression tends to underestimate.
SCALE_EXPONENTS = (0.0, 0.5, 0.75, 1.0, 1.25, 1.5)
VARIANCE_FLOOR = 0.005  # of the standardized features, in the Mahalanobis distance
IN_DISTRIBUTION_FRACTION = 0.9  # of the training samples, whose extrapolation factor is 1


class ErrorScaleFit(NamedTuple):
    """The first three fields are those of `PredictionIntervals`."""

    feature_floors: np.ndarray
    weights: np.ndarray
    whitening: np.ndarray
    scaled_errors: np.ndarray  # the errors over their cross-validated factors, (states, steps, windows)


def fit_error_scale(features: np.ndarray, errors: np.ndarray, horizon_fractions: np.ndarray) -> ErrorScaleFit:
    """Fit a ridge regression from log features to log errors, and the distance from the training features.

    Args:
        features: From `compute_error_features`, (features, steps, windows), in order of time.
        errors: The absolute errors, (states, steps, windows).
        horizon_fractions: From `compute_horizon_fractions`, (steps,).
    """
    flat_features = features.reshape(len(features), -1)
    floors = 0.01 * compute_quantile(flat_features, 0.5) + 1e-4 * flat_features.mean(axis=1) + 1e-20
    floors = floors.astype(np.float32)
    regressors = compute_regressors(features, floors)

    # The affine map from `regressors` to standardized log features and a constant 1.
    log_features = regressors[:-1].reshape(len(features), -1)
    inverse_std = 1 / (log_features.std(axis=1, dtype=float) + 0.1)
    standardization = np.diag([*inverse_std, 1.0])
    standardization[:-1, -1] = -log_features.mean(axis=1, dtype=float) * inverse_std
    standardized = np.tensordot(standardization.astype(np.float32), regressors, 1)

    whitening = (_fit_whitening(standardized[:-1]) @ standardization[:-1]).astype(np.float32)
    design = np.concatenate([standardized, horizon_fractions[:, None] * standardized])
    weights, held_out_log_scales = _regress_log_errors(design, errors)
    weights = standardization.T @ weights.reshape(2, len(regressors), -1)

    scales = compute_width_factors(held_out_log_scales)
    exponent = min(SCALE_EXPONENTS, key=lambda exponent: _compute_pinball_loss(errors, scales**exponent))
    factors = compute_width_factors(exponent * held_out_log_scales)
    factors *= compute_extrapolation_factors(regressors, whitening)
    return ErrorScaleFit(floors, (exponent * weights).astype(np.float32), whitening, errors / factors)


def _fit_whitening(centered: np.ndarray) -> np.ndarray:
    """Return W for which |W x|² ≤ 1 for `IN_DISTRIBUTION_FRACTION` of the x in `centered` (features, ...)."""
    samples = centered.reshape(len(centered), -1)
    covariance = samples @ samples.T / samples.shape[1] + VARIANCE_FLOOR * np.eye(len(samples))
    whitening = np.linalg.inv(np.linalg.cholesky(covariance))
    distances = np.sum((whitening.astype(np.float32) @ samples) ** 2, axis=0)
    return whitening / np.sqrt(max(float(compute_quantile(distances, IN_DISTRIBUTION_FRACTION)), 1.0))


def _regress_log_errors(design: np.ndarray, errors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Regress log errors, centered for each state and step, on `design` (regressors, steps, windows).

    Returns:
        The weights, (regressors, states), and the predictions for each block of windows from a fit to the
        other blocks, shaped like `errors`.
    """
    targets = np.log(errors + 0.15 * compute_quantile(errors, 0.5)[..., None] + 1e-30)
    targets -= targets.mean(axis=-1, keepdims=True)
    regressor_count = len(design)
    design_blocks = np.array_split(design, BLOCK_COUNT, axis=-1)
    grams = []
    products = []
    for block, target_block in zip(design_blocks, np.array_split(targets, BLOCK_COUNT, axis=-1), strict=True):
        samples = block.reshape(regressor_count, -1)
        grams.append(samples @ samples.T)
        products.append(samples @ target_block.reshape(len(targets), -1).T)
    ridge = (0.003 * design[0].size + regressor_count / 4) * np.eye(regressor_count)
    total_gram = np.sum(grams, axis=0) + ridge
    total_product = np.sum(products, axis=0)
    predictions = []
    for block, gram, product in zip(design_blocks, grams, products, strict=True):
        fold_weights = np.linalg.solve(total_gram - gram, total_product - product)
        predictions.append(np.tensordot(fold_weights.T.astype(np.float32), block, 1))
    return np.linalg.solve(total_gram, total_product), np.concatenate(predictions, axis=-1)


def _compute_pinball_loss(errors: np.ndarray, scales: np.ndarray) -> float:
    """Compute the quantile loss of intervals proportional to `scales`, relative to the mean error."""
    level = DEFAULT_COVERAGE_LEVEL
    excess = errors - scales * compute_quantile(errors / scales, level)[..., None]
    losses = np.maximum(level * excess, (level - 1) * excess).mean(axis=-1)
    return float(np.mean(losses * invert_scale(errors.mean(axis=-1, dtype=float))))
