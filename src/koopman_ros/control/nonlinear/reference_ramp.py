"""Turns the jumps of a reference into ramps, for a model that is valid only at the logged speeds."""

import numpy as np

from koopman_ros.control.nonlinear import problem as problem_module
from koopman_ros.control.nonlinear.problem import wrap_error
from koopman_ros.numerics.numba_cache import compile_with_dependencies

JUMP_FACTOR = 5.0  # a change of the reference above this multiple of the ramp's step is a jump


class ReferenceRamp:
    """Passes a smooth reference unchanged, and closes the gap after a jump, or at the start, at a fixed rate.

    Args:
        steps: The change of the gap per sample, (tracked,).
        periods: The period of each tracked angle, and otherwise 0, (tracked,).
    """

    def __init__(self, steps: np.ndarray, periods: np.ndarray) -> None:
        self.steps = np.array(steps, float)
        self._periods = periods
        self.reset()

    def reset(self) -> None:
        """Start the next ramp from the measurement."""
        self._previous: np.ndarray | None = None  # the last sample's reference, before and after the ramp

    def apply_ramp(self, rows: np.ndarray, measured: np.ndarray) -> None:
        """Modify the preview `rows` (steps, tracked) in place. Call it once for each sample."""
        if self._previous is None:
            self._previous = np.array([rows[0], measured])
        _apply_ramp(rows, self._previous, self.steps, self._periods)


@compile_with_dependencies(problem_module)
def _apply_ramp(rows: np.ndarray, previous: np.ndarray, steps: np.ndarray, periods: np.ndarray) -> None:
    for i in range(len(steps)):
        reference = previous[0, i]
        ramped = previous[1, i]
        for k in range(len(rows)):
            change = wrap_error(rows[k, i] - reference, periods[i])
            reference = rows[k, i]
            if abs(change) <= JUMP_FACTOR * steps[i]:
                ramped += change
            ramped += min(max(wrap_error(reference - ramped, periods[i]), -steps[i]), steps[i])
            rows[k, i] = ramped
            if k == 0:
                previous[0, i] = reference
                previous[1, i] = ramped
