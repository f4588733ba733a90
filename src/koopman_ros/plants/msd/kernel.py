"""The chain's equations of motion and their integration, compiled with Numba.

With the extension d and the relative velocity w of a link:

    f(d, w) = k1 d + k2 d³ + b1 w + b2 w³
    m v_i' = -f(x_i, v_i) + Σ f(x_j - x_i, v_j - v_i), over the neighbors j

The input and the disturbance act on the last mass. The state is all positions x, then all velocities v.
"""

from typing import NamedTuple

import numpy as np
from numba import njit

from koopman_ros.numerics import runge_kutta
from koopman_ros.numerics.numba_cache import compile_with_dependencies
from koopman_ros.numerics.runge_kutta import WORKSPACE_ROW_COUNT, integrate_rk4_step


class ChainConstants(NamedTuple):
    """The mass [kg] of each body, and the coefficients of the link force f(d, w)."""

    mass: float
    k1: float
    k2: float
    b1: float
    b2: float


class _OdeParameters(NamedTuple):
    constants: ChainConstants
    external_force: float  # [N] on the last mass


@njit(inline="always")
def _compute_link_force(constants: ChainConstants, d: float, w: float) -> float:
    return d * (constants.k1 + constants.k2 * d * d) + w * (constants.b1 + constants.b2 * w * w)


@njit(inline="always")
def _write_derivative(parameters: _OdeParameters, time: float, state: np.ndarray, out: np.ndarray) -> None:
    constants = parameters.constants
    mass_count = len(state) // 2
    x = state[:mass_count]
    v = state[mass_count:]
    acceleration = out[mass_count:]
    # The loops are separate so that each one vectorizes. Until the last loop, out[i] is scratch space for
    # the force that mass i + 1 exerts on mass i.
    for i in range(mass_count - 1):
        out[i] = _compute_link_force(constants, x[i + 1] - x[i], v[i + 1] - v[i])
    out[mass_count - 1] = parameters.external_force
    inverse_mass = 1 / constants.mass
    acceleration[0] = (out[0] - _compute_link_force(constants, x[0], v[0])) * inverse_mass
    for i in range(mass_count - 1):
        ground_force = _compute_link_force(constants, x[i + 1], v[i + 1])
        acceleration[i + 1] = (out[i + 1] - out[i] - ground_force) * inverse_mass
    for i in range(mass_count):
        out[i] = v[i]


@compile_with_dependencies(runge_kutta, error_model="numpy")
def integrate_chain(
    constant_values: tuple[float, ...],
    forces: np.ndarray,
    step_size: float,
    substep_count: int,
    state: np.ndarray,
) -> np.ndarray:
    """Integrate the chain with RK4, under a zero-order hold on `forces`.

    Args:
        constant_values: `ChainConstants` as a plain tuple, on which Numba dispatches faster.
        forces: The external force on the last mass in each sample [N], shape (samples,).
        step_size: The integration step [s].
        substep_count: The number of integration steps per sample.
        state: The initial state, shape (2 masses,). It is overwritten with the final state.

    Returns:
        The state at the start of each sample, shape (samples, 2 masses).
    """
    constants = ChainConstants(*constant_values)
    states = np.empty((len(forces), len(state)))
    workspace = np.empty((WORKSPACE_ROW_COUNT, len(state)))
    for sample in range(len(forces)):
        for i in range(len(state)):
            states[sample, i] = state[i]
        parameters = _OdeParameters(constants, forces[sample])
        for _ in range(substep_count):
            integrate_rk4_step(_write_derivative, parameters, 0.0, step_size, state, workspace)
    return states
