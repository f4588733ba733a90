"""One-step linear regressions on a sample of the training rows, by which structure is tested."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from koopman_ros.models.normalizer import invert_scale
from koopman_ros.numerics.indexing import select_evenly_spaced
from koopman_ros.training.core.windows import EpisodeArray

MAX_SAMPLE_COUNT = 2000
MIN_SAMPLES_PER_REGRESSOR = 4
# A change of coordinates is accepted if it reduces a residual variance to less than this fraction.
SIGNIFICANT_RESIDUAL_RATIO = 0.5
RESIDUAL_FLOOR = 1e-9  # relative to the target's variance; smaller residuals are rounding error


@dataclass(frozen=True)
class Transitions:
    """Samples of one step. Changes of angles are the shortest ones.

    Attributes:
        states: y[k], (samples, states).
        inputs: u[k] and u[k-1], (samples, 2 inputs).
        previous_changes: y[k] - y[k-1], like `states`.
        changes: y[k+1] - y[k], like `states`.
    """

    states: np.ndarray
    inputs: np.ndarray
    previous_changes: np.ndarray
    changes: np.ndarray

    @classmethod
    def from_rows(cls, rows: EpisodeArray, periods: np.ndarray) -> Self:
        """Sample `rows`. `periods` (states,) is the full turn of each wrapped state, and otherwise 0."""
        indices = rows.find_window_indices(2, 1)
        indices = indices[select_evenly_spaced(len(indices), MAX_SAMPLE_COUNT)]
        states = rows.states[indices]
        return cls(
            states,
            np.hstack([rows.inputs[indices], rows.inputs[indices - 1]]),
            wrap_changes(states - rows.states[indices - 1], periods),
            wrap_changes(rows.states[indices + 1] - states, periods),
        )

    @property
    def is_sufficient(self) -> bool:
        """Whether there are enough samples for a smaller residual to be evidence."""
        regressor_count = 2 * self.states.shape[1] + self.inputs.shape[1] + 3
        return len(self.states) >= MIN_SAMPLES_PER_REGRESSOR * regressor_count

    def list_regressors(self, excluded_indices: Sequence[int] = ()) -> list[np.ndarray]:
        """Return the regressors of a first-order and of a second-order model, without some states' values."""
        first_order = np.hstack([np.delete(self.states, list(excluded_indices), axis=1), self.inputs])
        return [first_order, np.hstack([first_order, self.previous_changes])]


def wrap_changes(changes: np.ndarray, periods: np.ndarray) -> np.ndarray:
    """Remove whole turns from the columns of `changes` whose entry in `periods` is not 0."""
    return changes - periods * np.round(changes * invert_scale(periods))


def compute_residuals(regressors: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the residuals of the affine least-squares fit of `targets` (samples, columns)."""
    standardized = (regressors - regressors.mean(axis=0)) * invert_scale(regressors.std(axis=0))
    variances, axes = np.linalg.eigh(standardized.T @ standardized)
    has_variance = variances > 1e-12 * variances.max(initial=0)
    basis = standardized @ (axes[:, has_variance] / np.sqrt(variances[has_variance]))
    centered = targets - targets.mean(axis=0)
    return centered - basis @ (basis.T @ centered)


def compute_residual_variances(regressors: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the residual variance of each column of `targets`, at least `RESIDUAL_FLOOR` of its own."""
    return compute_residuals(regressors, targets).var(axis=0) + RESIDUAL_FLOOR * targets.var(axis=0)
