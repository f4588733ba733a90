"""Finding the state that is a coordinate's velocity, from which the coordinate can be integrated."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from koopman_ros.models.normalizer import Normalizer
from koopman_ros.numerics.indexing import select_evenly_spaced
from koopman_ros.training.core.windows import EpisodeArray

WINDOW_COUNT = 200
MAX_WINDOW_STEPS = 50
MAX_RELATIVE_ERROR = 0.1  # of an integrated velocity, over the RMS displacement in a window


class Quadrature(NamedTuple):
    """The rule Δ[k] = weight v[k] + previous_weight v[k-1], where v is the state `velocity_index`.

    The weights are fitted, so they also account for the unit of v and for a delay.
    """

    velocity_index: int
    weight: float
    previous_weight: float


class VelocityFitter:
    """Fits quadrature rules to displacements over windows, in which the noise of single rows averages out.

    Args:
        rows: The training rows.
        horizon: The largest number of steps in a window.
        normalizer: Says which states are constant, angles or quaternions. None of those is a velocity.

    Attributes:
        windows: Samples of consecutive states, (windows, 1 + steps, states).
    """

    def __init__(self, rows: EpisodeArray, horizon: int, normalizer: Normalizer) -> None:
        self._is_excluded = normalizer.scale == 0
        self._is_excluded[normalizer.angle_indices] = True
        self._is_excluded[normalizer.quaternion_indices] = True
        steps = min(horizon, MAX_WINDOW_STEPS)
        indices = rows.find_window_indices(1, steps)
        indices = indices[select_evenly_spaced(len(indices), WINDOW_COUNT)]
        self.windows = rows.states[indices[:, None] + np.arange(1 + steps)]
        sums = np.stack([self.windows[:, 1:].sum(axis=1), self.windows[:, :-1].sum(axis=1)], axis=-1)
        self._sums = sums.swapaxes(0, 1)  # (states, windows, 2)
        self._pseudoinverses = np.linalg.pinv(self._sums)

    def fit_quadrature(
        self, increments: np.ndarray, excluded_indices: Sequence[int], motion: np.ndarray | None = None
    ) -> Quadrature | None:
        """Return the best rule for `increments` (windows, steps), or None if it is too inaccurate.

        Args:
            increments: The changes of the coordinate along `windows`.
            excluded_indices: States that cannot be the velocity.
            motion: The increments to which the error is relative, by default `increments`. For one axis of
                a planar motion, they are both axes as complex numbers.
        """
        displacements = increments.sum(axis=1)
        weights = self._pseudoinverses @ displacements
        errors = np.linalg.norm((self._sums @ weights[..., None])[..., 0] - displacements, axis=1)
        errors[self._is_excluded] = np.inf
        errors[list(excluded_indices)] = np.inf
        index = int(errors.argmin())
        reference = displacements if motion is None else motion.sum(axis=1)
        if not errors[index] < MAX_RELATIVE_ERROR * np.linalg.norm(reference):
            return None
        return Quadrature(index, *weights[index].tolist())

    def find_world_velocity(self, plane: Sequence[int]) -> tuple[int, ...]:
        """Return the indices of the velocities of the two states `plane`, or none unless both have one."""
        rules = [self.fit_quadrature(np.diff(self.windows[..., index]), plane) for index in plane]
        indices = tuple(dict.fromkeys(rule.velocity_index for rule in rules if rule))
        return indices if len(indices) == 2 else ()
