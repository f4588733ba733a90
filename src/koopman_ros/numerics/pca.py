"""Principal component analysis and whitening."""

from typing import NamedTuple

import numpy as np

from koopman_ros.numerics.thread_pool import compute_gram_matrix

MIN_RELATIVE_VARIANCE = 1e-13  # a variance below this fraction of the largest is rounding error


class PrincipalAxes(NamedTuple):
    """Eigenpairs of a covariance matrix, in order of decreasing variance."""

    variances: np.ndarray  # (components,)
    axes: np.ndarray  # (features, components)


class Whitening(NamedTuple):
    """The affine map x -> (x - mean) @ matrix."""

    mean: np.ndarray  # (features,)
    matrix: np.ndarray  # (features, components)


def compute_principal_axes(covariance: np.ndarray, max_count: int) -> PrincipalAxes:
    """Return up to `max_count` leading components of `covariance`, without those of negligible variance."""
    variances, axes = np.linalg.eigh(covariance)
    significant = np.flatnonzero(variances > MIN_RELATIVE_VARIANCE * variances.max(initial=0))
    selected = significant[::-1][:max_count]
    return PrincipalAxes(variances[selected], axes[:, selected])


def compute_whitening(samples: np.ndarray, regularization: float, max_count: int = 256) -> Whitening:
    """Return the regularized PCA whitening of `samples`.

    Args:
        samples: Shape (samples, features).
        regularization: The fraction of the mean variance that is added to each component's variance, so that
            components that are mostly noise are not amplified.
        max_count: The maximum number of components.
    """
    mean = samples.mean(axis=0)
    centered = samples - mean
    variances, axes = np.linalg.eigh(compute_gram_matrix(centered) / len(samples))
    variance_floor = regularization * variances.sum() / max(len(variances), 1) + 1e-30
    matrix = axes / np.sqrt(variances.clip(0) + variance_floor)
    return Whitening(mean, matrix[:, ::-1][:, :max_count])
