"""The piecewise linear one-step model whose innovations the novelty detector monitors."""

from typing import NamedTuple

import numpy as np

from koopman_ros.numerics.indexing import select_evenly_spaced
from koopman_ros.numerics.pca import compute_whitening

MAX_REGIME_COUNT = 32
MIN_ROWS_PER_REGIME = 400
KMEANS_ITERATION_COUNT = 8
REWEIGHTING_ITERATION_COUNT = 2


class RegimeModel(NamedTuple):
    """Matrices that act on rows of `compute_transition_features`."""

    regime_weights: np.ndarray  # (features, regimes); the largest product identifies the row's regime
    innovation_weights: np.ndarray  # (regimes, features, states), to the scaled innovations


def fit_regime_model(transitions: np.ndarray, state_count: int) -> RegimeModel:
    """Cluster rows into regimes, such as gait phases, by k-means, and fit a regression in each.

    The nearest center c to a point x has the largest x·c - c·c / 2, so the assignment is linear in x.

    Args:
        transitions: Rows of `compute_transition_features`.
        state_count: The number of leading columns, the state changes, that are predicted from the others.
    """
    regressors = transitions[:, state_count:]
    regressor_count = regressors.shape[1]
    mean, whitening = compute_whitening(regressors, 0.3)
    points = np.subtract(regressors, mean, dtype=np.float32) @ whitening.astype(np.float32)
    rows_per_regime = max(8 * regressor_count, MIN_ROWS_PER_REGIME)
    regime_count = int(np.clip(len(transitions) // rows_per_regime, 1, MAX_REGIME_COUNT))
    centers = _fit_kmeans(points, regime_count)
    regime_weights = np.vstack([np.zeros((state_count, regime_count)), whitening @ centers.T])
    regime_weights[-1] -= mean @ regime_weights[state_count:] + (centers**2).sum(axis=1) / 2

    labels = (transitions @ regime_weights).argmax(axis=1)
    shared_rows = transitions[
        select_evenly_spaced(len(transitions), 2 * regressor_count)
    ]  # for small clusters
    innovation_weights = [
        _fit_innovation_weights(np.vstack([transitions[labels == label], shared_rows]), state_count)
        for label in range(regime_count)
    ]
    return RegimeModel(regime_weights, np.array(innovation_weights))


def _fit_kmeans(points: np.ndarray, cluster_count: int) -> np.ndarray:
    """Return the cluster centers, (clusters, dimensions), from Lloyd's algorithm."""
    centers = points[np.random.default_rng(0).choice(len(points), cluster_count, replace=False)]
    for _ in range(KMEANS_ITERATION_COUNT):
        labels = (points @ centers.T - (centers**2).sum(axis=1) / 2).argmax(axis=1)
        memberships = np.eye(cluster_count, dtype=np.float32)[labels]
        centers = memberships.T @ points / memberships.sum(axis=0).clip(1)[:, None]
    return centers


def _fit_innovation_weights(transitions: np.ndarray, state_count: int) -> np.ndarray:
    """Fit the map to the part of each state's change that the past and the other changes do not explain.

    Iteratively reweighted least squares limits the influence of impacts. Each innovation is divided by its
    median magnitude.
    """
    targets = transitions[:, :state_count]
    regressors = transitions[:, state_count:]
    row_weights = np.full(len(transitions), 1 / len(transitions))
    for _ in range(REWEIGHTING_ITERATION_COUNT):
        weighted = regressors.T * row_weights
        slopes = np.linalg.solve(
            weighted @ regressors + 1e-10 * np.eye(regressors.shape[1]), weighted @ targets
        )
        errors = targets - regressors @ slopes
        precision = np.linalg.inv((errors.T * row_weights) @ errors + 1e-8 * np.eye(state_count))
        innovations = errors @ precision
        squared_distances = (innovations * errors).sum(axis=1)
        row_weights = 1 / (squared_distances / (np.median(squared_distances) + 1e-30) + 0.3)
        row_weights /= row_weights.sum()
    scales = np.maximum(np.median(np.abs(innovations), axis=0), 0.1 * np.sqrt(np.diag(precision)))
    return np.vstack([precision, -slopes @ precision]) / scales
