"""The building's baseline controller: an LQR designed on the exact model of the nominal elastic building."""

from typing import NamedTuple

import numpy as np
from numba import njit
from scipy.linalg import expm

from koopman_ros.errors import KoopmanError
from koopman_ros.numerics.riccati import RiccatiMap, solve_dare
from koopman_ros.plants.structure.config import StructureConfig
from koopman_ros.plants.structure.model import build_drift_matrix, compute_continuous_system, split_delay


class DiscreteSystem(NamedTuple):
    """The matrices of w[k+1] = A w[k] + B u[k], with shapes (states, states) and (states,)."""

    A: np.ndarray
    B: np.ndarray


def compute_discrete_system(config: StructureConfig) -> DiscreteSystem:
    """Discretize the elastic building exactly, with a zero-order hold and the input delay.

    The state w is that of `compute_continuous_system`, followed by the delayed commands, oldest first.
    """
    A, B = compute_continuous_system(config)
    state_count = len(A)
    delay = split_delay(config)
    augmented = np.block([[A, B[:, None]], [np.zeros(state_count + 1)]])
    before_switch = expm(augmented * delay.remainder)[:state_count]
    after_switch = expm(augmented * (config.dt - delay.remainder))[:state_count]
    # Columns: the state, then u[k - delay.sample_count - 1] to u[k]. The lower rows shift the commands.
    row_count = state_count + delay.sample_count + 1
    transition = np.eye(row_count, row_count + 1, k=1)
    transition[:state_count] = 0
    transition[:state_count, : state_count + 1] = after_switch[:, :state_count] @ before_switch
    transition[:state_count, state_count + 1] = after_switch[:, state_count]
    return DiscreteSystem(transition[:, :-1], transition[:, -1])


def build_cost_output_matrix(config: StructureConfig) -> np.ndarray:
    """Return the matrix that maps a measurement to the performance output z, shape (2 n + 1, 2 n + 4).

    For n storeys, z holds the scaled drifts, floor velocities and stroke, and the cost is

        J = dt Σ (|z[k+1]|² + (u[k] / cost.voltage)²).
    """
    n = config.storeys
    matrix = np.zeros((2 * n + 1, 2 * n + 4))
    matrix[:n, :n] = build_drift_matrix(n) / config.cost.drift
    matrix[n : 2 * n, n + 1 : 2 * n + 1] = np.eye(n) / config.cost.velocity
    matrix[2 * n, n] = 1 / config.cost.stroke
    return matrix


class BaselineLqr:
    """The state feedback u = -K w, with saturation.

    The oil flow and the delayed commands in w are not measured. They are computed exactly from past commands.

    Attributes:
        gain: K, for the state of `compute_discrete_system`.

    Raises:
        KoopmanError: If the Riccati equation has no stabilizing solution.
    """

    def __init__(self, config: StructureConfig) -> None:
        nominal_config = config.model_copy(update={"device": "active", "stiffness_factor": 1.0})
        A, B = compute_discrete_system(nominal_config)
        measured_count = 2 * config.storeys + 3
        unmeasured_count = len(A) - measured_count
        C = np.pad(build_cost_output_matrix(config)[:, :measured_count], ((0, 0), (0, unmeasured_count)))
        R = config.cost.voltage**-2
        cost_to_go = solve_dare([RiccatiMap(A, np.outer(B, B) / R, C.T @ C)], check_each_state=True)
        if cost_to_go is None:
            raise KoopmanError(
                "the building's Riccati equation has no stabilizing solution; increase 'modal_damping'"
            )
        self.gain = B @ cost_to_go @ A / (R + B @ cost_to_go @ B)
        self._unmeasured_transition = np.column_stack(
            [A[measured_count:, measured_count:], B[measured_count:]]
        )
        self._unmeasured_state = np.zeros(unmeasured_count)
        self._voltage_limit = config.actuator.voltage_limit

    def reset(self) -> None:
        """Reset the unmeasured states to zero."""
        self._unmeasured_state[:] = 0

    def command(self, measurement: np.ndarray) -> float:
        """Return the valve voltage [V] for a measurement, shape (2 n + 4,), and advance by one sample."""
        return _compute_voltage(
            self.gain, self._unmeasured_transition, self._voltage_limit, self._unmeasured_state, measurement
        )


@njit(cache=True)
def _compute_voltage(
    gain: np.ndarray,
    unmeasured_transition: np.ndarray,
    voltage_limit: float,
    unmeasured_state: np.ndarray,
    measurement: np.ndarray,
) -> float:
    """Return the saturated feedback, and update `unmeasured_state` in place."""
    measured_count = len(gain) - len(unmeasured_state)
    voltage = 0.0
    for i in range(len(gain)):
        voltage -= gain[i] * (measurement[i] if i < measured_count else unmeasured_state[i - measured_count])
    voltage = min(max(voltage, -voltage_limit), voltage_limit)
    for i in range(len(unmeasured_state)):  # the matrix is upper triangular, so no copy is needed
        next_value = unmeasured_transition[i, -1] * voltage
        for j in range(i, len(unmeasured_state)):
            next_value += unmeasured_transition[i, j] * unmeasured_state[j]
        unmeasured_state[i] = next_value
    return voltage
