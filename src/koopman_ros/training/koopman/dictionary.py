"""A closed-form Koopman encoder, for data sets that are too small to train a deep one.

A and B keep their least-squares values. The encoder is a ridge regression from the history, and from a
dictionary of radial basis functions (RBFs) centered on logged histories, to the z whose free response best
matches the log. Later steps need more shrinkage than earlier ones, so each step uses its own nonnegative
combination of several regressions, with weights from blocked cross-validation (stacking).
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.optimize import nnls

from koopman_ros.models.lifted_dynamics import LiftedDynamics
from koopman_ros.models.normalizer import Normalizer, flatten_rows
from koopman_ros.models.residual_mlp import DenseLayer, ResidualMlp
from koopman_ros.numerics.indexing import select_evenly_spaced
from koopman_ros.numerics.pca import compute_principal_axes
from koopman_ros.training.core.windows import EpisodeArray

MAX_WINDOW_COUNT = 4000
MAX_TARGET_COUNT = 4000  # steps times states
MAX_LINEAR_FEATURE_COUNT = 256
DICTIONARY_SIZE = 1536
MAX_RBF_INPUT_COUNT = 160  # principal components
RBF_SQUARED_WIDTH = 1.5
OLDEST_ROW_WEIGHT = 0.01  # relative to the newest row of the history
FOLD_COUNT = 8
MAX_WINDOWS_PER_FOLD = 200  # that are predicted in cross-validation
SAMPLE_WEIGHT_RIDGE = 3e-4


class _Regression(NamedTuple):
    uses_dictionary: bool
    ridge: float  # as a fraction of the total variance of the features


_REGRESSIONS = (
    _Regression(uses_dictionary=False, ridge=1e-6),
    _Regression(uses_dictionary=False, ridge=3e-4),
    _Regression(uses_dictionary=True, ridge=1e-5),
    _Regression(uses_dictionary=True, ridge=2e-4),
    _Regression(uses_dictionary=True, ridge=2e-3),
)


@dataclass(frozen=True)
class _FeatureMap:
    """Maps a history to its principal components, then to RBF features. Each part has unit total variance."""

    linear: ResidualMlp
    radial: ResidualMlp

    def __call__(self, encoder_inputs: np.ndarray) -> np.ndarray:
        return np.hstack([self.linear(encoder_inputs), self.radial(encoder_inputs)])

    @property
    def linear_count(self) -> int:
        return len(self.linear.bias)

    def build_network(self, slopes: np.ndarray, intercept: np.ndarray) -> ResidualMlp:
        """Build the network that maps a history to its features times `slopes`, plus `intercept`."""
        linear = self.linear.transform_output(slopes[: self.linear_count])
        radial = self.radial.transform_output(slopes[self.linear_count :])
        return replace(radial, weight=linear.weight, bias=linear.bias + radial.bias + intercept)


def can_fit_dictionary(rows: EpisodeArray, history: int, horizon: int) -> bool:
    """Return whether `rows` has enough windows for cross-validation, and few enough regression targets."""
    window_count = len(rows.find_window_indices(history, horizon))
    return window_count >= 2 * FOLD_COUNT * horizon and horizon * rows.states.shape[1] <= MAX_TARGET_COUNT


def fit_dictionary_encoder(
    dynamics: LiftedDynamics, rows: EpisodeArray, normalizer: Normalizer, horizon: int, seed: int
) -> LiftedDynamics:
    """Return `dynamics` with its encoder replaced by the dictionary regression.

    Args:
        dynamics: A model with a linear decoder.
        rows: The training rows.
        normalizer: The normalizer of `dynamics`.
        horizon: The number of forecast steps to fit.
        seed: Selects the RBF centers.
    """
    history = dynamics.history
    indices = rows.find_window_indices(history, horizon)
    indices = indices[select_evenly_spaced(len(indices), MAX_WINDOW_COUNT)]
    encoder_inputs = rows.get_encoder_inputs(normalizer, indices, history)
    feature_map = _fit_feature_map(encoder_inputs, history, rows.states.shape[1], seed)

    inputs = rows.get_normalized_inputs(normalizer, indices, history, horizon)
    forced_response = dynamics.decode(dynamics.rollout(np.zeros((len(indices), dynamics.order)), inputs))
    # Step 0 is the newest row of the history, which the encoder must reconstruct.
    free_response = rows.get_normalized_states(normalizer, indices, np.arange(horizon + 1))
    free_response[:, 0] -= dynamics.decoder.bias
    free_response[:, 1:] -= forced_response

    features = feature_map(encoder_inputs)
    sample_weights = _compute_sample_weights(
        features[:, : feature_map.linear_count], flatten_rows(free_response[:, : horizon // 2 + 1])
    )
    feature_mean = np.average(features, 0, sample_weights)
    response_mean = np.average(free_response, 0, sample_weights)
    root_weights = np.sqrt(sample_weights)[:, None]
    slopes = _fit_stacked_ridge(
        (features - feature_mean) * root_weights,
        (free_response - response_mean) * root_weights[..., None],
        feature_map.linear_count,
        indices,
        horizon,
    )
    intercept = response_mean - np.tensordot(feature_mean, slopes, 1)
    response_to_latent = _invert_observability_matrix(dynamics, horizon)
    encoder = feature_map.build_network(
        flatten_rows(slopes) @ response_to_latent, intercept.ravel() @ response_to_latent
    )
    return replace(dynamics, encoder=encoder)


def _invert_observability_matrix(dynamics: LiftedDynamics, horizon: int) -> np.ndarray:
    """Return the regularized least-squares map from a flat free response to its initial latent state."""
    blocks = [dynamics.decoder.weight]
    for _ in range(horizon):
        blocks.append(dynamics.transition_matrix.T @ blocks[-1])
    observability = np.hstack(blocks)
    gram = observability @ observability.T
    regularized_gram = gram + 1e-7 * np.diag(np.diag(gram)) + 1e-12 * np.eye(dynamics.order)
    return np.linalg.solve(regularized_gram, observability).T


def _compute_sample_weights(features: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Compute a weight for each window, with mean 1, that decreases with its error under linear regression.

    A start, a stop or a new command is not predictable from the history, so such windows are outliers.
    """
    sample_count, feature_count = features.shape
    targets = targets - targets.mean(axis=0)
    covariance = features.T @ features / sample_count + SAMPLE_WEIGHT_RIDGE * np.eye(feature_count)
    slopes = np.linalg.solve(covariance, features.T @ targets / sample_count)
    squared_errors = np.mean((targets - features @ slopes) ** 2, axis=1)
    weights = 1 / (squared_errors + 0.5 * squared_errors.mean() + 1e-30)
    return weights / weights.mean()


def _fit_feature_map(encoder_inputs: np.ndarray, history: int, state_count: int, seed: int) -> _FeatureMap:
    """Fit the features to `encoder_inputs`, whose rows of history are weighted exponentially by age."""
    input_count = (encoder_inputs.shape[1] - history * state_count) // max(history - 1, 1)
    row_weights = np.geomspace(1, OLDEST_ROW_WEIGHT, history)[::-1]
    column_weights = np.concatenate(
        [np.repeat(row_weights, state_count), np.repeat(row_weights[1:], input_count)]
    )
    mean = encoder_inputs.mean(axis=0)
    weighted = (encoder_inputs - mean) * column_weights
    variances, axes = compute_principal_axes(weighted.T @ weighted / len(weighted), MAX_LINEAR_FEATURE_COUNT)
    axes = column_weights[:, None] * axes / np.sqrt(variances.sum())
    linear = ResidualMlp(axes, -mean @ axes)

    centers = encoder_inputs[np.random.default_rng(seed).permutation(len(encoder_inputs))[:DICTIONARY_SIZE]]
    projection = linear.transform_output(np.eye(len(variances))[:, :MAX_RBF_INPUT_COUNT])
    rbf_network = _build_rbf_network(projection, centers)
    # The Nyström method: ridge regression on these combinations is kernel regression with the RBF as kernel.
    kernel = rbf_network(centers)
    eigenvalues, eigenvectors = compute_principal_axes((kernel + kernel.T) / 2, DICTIONARY_SIZE)
    is_significant = eigenvalues > 1e-6 * eigenvalues[0]
    radial = rbf_network.transform_output(
        eigenvectors[:, is_significant] / np.sqrt(eigenvalues[is_significant])
    )
    radial_features = radial(encoder_inputs)
    total_std = np.sqrt(radial_features.var(axis=0).sum()) + 1e-12
    centered = replace(radial, bias=-radial_features.mean(axis=0))
    return _FeatureMap(linear, centered.transform_output(np.eye(is_significant.sum()) / total_std))


def _build_rbf_network(projection: ResidualMlp, centers: np.ndarray) -> ResidualMlp:
    """Build -silu(-3 - |x - c|² / RBF_SQUARED_WIDTH), which is nearly Gaussian, for each center c.

    x and c are the `projection` of a history and of a row of `centers`. Two silu layers suffice, because
    silu(a) - silu(-a) = a and, for small a, silu(a) + silu(-a) ≈ a² / 2.
    """
    input_scale = 0.2  # keeps a small
    projected = projection(centers)
    center_count, size = projected.shape
    first = projection.transform_output(input_scale * np.hstack([np.eye(size), -np.eye(size)]))
    distance_weight = 2 / input_scale**2 - 2 / input_scale * np.vstack([projected.T, -projected.T])
    hidden = [
        DenseLayer(first.weight, first.bias),
        DenseLayer(
            -distance_weight / RBF_SQUARED_WIDTH, -3 - np.sum(projected**2, axis=1) / RBF_SQUARED_WIDTH
        ),
    ]
    zero_weight = np.zeros((len(first.weight), center_count))
    return ResidualMlp(zero_weight, np.zeros(center_count), hidden, -np.eye(center_count))


def _fit_stacked_ridge(
    features: np.ndarray, targets: np.ndarray, linear_count: int, row_indices: np.ndarray, horizon: int
) -> np.ndarray:
    """Fit every regression, and combine them for each step with cross-validated weights.

    Args:
        features: Centered features, (windows, features), of which the first `linear_count` are linear.
        targets: Centered targets, (windows, steps, states).
        linear_count: The number of features in a regression without the dictionary.
        row_indices: The row at which each window starts, in increasing order.
        horizon: Windows within this many rows of a fold overlap it, and are excluded from its training set.

    Returns:
        The slopes, (features, steps, states).
    """
    window_count, step_count, state_count = targets.shape
    flat_targets = flatten_rows(targets)
    gram = features.T @ features
    cross = features.T @ flat_targets

    def solve_ridge(matrix: np.ndarray, right_hand_side: np.ndarray, regression: _Regression) -> np.ndarray:
        size = len(matrix) if regression.uses_dictionary else linear_count
        regularized = matrix[:size, :size] + regression.ridge * window_count * np.eye(size)
        factor = cho_factor(regularized, check_finite=False)
        solution = np.zeros_like(right_hand_side)
        solution[:size] = cho_solve(factor, right_hand_side[:size], check_finite=False)
        return solution

    # For each step, the Gram matrix of the regressions' held-out predictions and, last, the targets.
    prediction_grams = np.zeros((step_count, len(_REGRESSIONS) + 1, len(_REGRESSIONS) + 1))
    for fold in np.array_split(np.arange(window_count), FOLD_COUNT):
        is_excluded = (row_indices > row_indices[fold[0]] - horizon) & (
            row_indices < row_indices[fold[-1]] + horizon
        )
        fold_gram = gram - features[is_excluded].T @ features[is_excluded]
        fold_cross = cross - features[is_excluded].T @ flat_targets[is_excluded]
        held_out = fold[select_evenly_spaced(len(fold), MAX_WINDOWS_PER_FOLD)]
        predictions = [
            solve_ridge(fold_gram, features[held_out].T.copy(), regression).T @ fold_cross
            for regression in _REGRESSIONS
        ]
        columns = np.stack([*predictions, flat_targets[held_out]]).reshape(
            -1, len(held_out), step_count, state_count
        )
        fold_error = (
            np.mean((columns[0] - columns[-1]) ** 2) + 1e-30
        )  # dividing by it weights all folds equally
        prediction_grams += np.einsum("ahsc,bhsc->sab", columns, columns) / fold_error

    stacking_weights = [_solve_stacking_weights(prediction_gram) for prediction_gram in prediction_grams]
    slopes = [
        solve_ridge(gram, cross, regression).reshape(-1, step_count, state_count)
        for regression in _REGRESSIONS
    ]
    return np.einsum("rfsc,sr->fsc", slopes, stacking_weights)


def _solve_stacking_weights(gram: np.ndarray) -> np.ndarray:
    """Solve for nonnegative weights on the predictions, from the Gram matrix of [predictions, targets]."""
    squared_errors = np.diag(gram)[:-1] - 2 * gram[-1, :-1] + gram[-1, -1]
    ridge = 1e-3 * float(np.min(squared_errors).clip(0)) + 1e-12 * gram.trace() + 1e-30
    root = np.linalg.cholesky(gram + ridge * np.eye(len(gram)))
    return nnls(root.T[:, :-1], root.T[:, -1], maxiter=1000)[0]
