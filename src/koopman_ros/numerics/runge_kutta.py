"""The classical fourth-order Runge-Kutta step, for compiled simulators."""

from collections.abc import Callable

import numpy as np
from numba import njit

WORKSPACE_ROW_COUNT = 3


# Inlined, because Numba cannot cache a call that passes a function.
@njit(inline="always")
def integrate_rk4_step(
    compute_derivative: Callable[..., object],
    parameters: object,
    time: float,
    step_size: float,
    state: np.ndarray,
    workspace: np.ndarray,
) -> None:
    """Advance `state` in place from `time` to `time + step_size`.

    Args:
        compute_derivative: Called as `(parameters, time, state, out)`; writes d(state)/dt into `out`.
        parameters: Passed to `compute_derivative` unchanged.
        time: The initial time [s].
        step_size: The step [s].
        state: Shape (states,).
        workspace: Scratch memory of shape (WORKSPACE_ROW_COUNT, states).
    """
    stage_state = workspace[0]
    derivative = workspace[1]
    increment = workspace[2]
    for i in range(len(state)):
        stage_state[i] = state[i]
        increment[i] = 0.0
    offset = 0.0
    for stage in range(4):
        compute_derivative(parameters, time + offset, stage_state, derivative)
        weight = step_size / 6 if stage == 0 or stage == 3 else step_size / 3
        offset = step_size / 2 if stage < 2 else step_size
        for i in range(len(state)):
            increment[i] += weight * derivative[i]
            stage_state[i] = state[i] + offset * derivative[i]
    for i in range(len(state)):
        state[i] += increment[i]
