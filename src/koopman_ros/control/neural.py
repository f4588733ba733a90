"""The neural controller: a linear law over filtered signals, with gains that a network schedules.

With s the measurement followed by the last command, in the units of the data:

    φ[k] = (s[k], T φ[k-1])                 features: s and the states of a fixed filter bank
    e[k] = e[k-1] + r ((W φ[k])² - e[k-1])  moving averages of the power of learned mixtures
    g[k] = tanh(G log(e[k] + ε) + c)        gates
    u[k] = (K_0 + Σ g_j[k] K_j) φ[k]        command

The law is odd, so the command is zero at rest. Its gains are bounded, also outside the training distribution.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numba import njit

from koopman_ros.control.base import Controller, ControllerParameters
from koopman_ros.control.wiring import Wiring
from koopman_ros.type_aliases import JsonObject

POWER_FLOOR = 0.01  # ε. The mixtures have unit power in the logs, and the gains are constant far below ε.


class Policy(NamedTuple):
    """The parameters of the control law, with the symbols of the module docstring."""

    filter_transition: np.ndarray  # T, (features - signals, features)
    averaging_rates: np.ndarray  # r, (mixtures,)
    mixing: np.ndarray  # the rows of W, K_0, K_1, ...: (mixtures + (1 + gates) × inputs, features)
    gating: np.ndarray  # [G, c], (gates, mixtures + 1)


_STORED_KEYS = ("transition", "rates", "mixing", "gating")  # of the fields of `Policy`, in order


def build_filter_bank(time_constants: Sequence[Sequence[float]]) -> np.ndarray:
    """Return the transition matrix T of one cascade of first-order filters per signal.

    Each stage is an all-pass section, so the impulse responses of the stages are orthonormal (the
    Takenaka-Malmquist basis).

    Args:
        time_constants: For each signal, the time constant [samples] of each stage. Zero gives a unit delay.

    Returns:
        (stages, signals + stages).
    """
    signal_count = len(time_constants)
    feature_count = signal_count + sum(map(len, time_constants))
    identity = np.eye(feature_count)
    rows: list[np.ndarray] = []
    for signal_index, cascade in enumerate(time_constants):
        stage_input = identity[signal_index]
        for time_constant in cascade:
            pole = np.exp(-1 / time_constant) if time_constant else 0.0
            coupling = np.sqrt(1 - pole**2)
            stage_state = identity[signal_count + len(rows)]
            rows.append(pole * stage_state + coupling * stage_input)
            stage_input = coupling * stage_state - pole * stage_input
    return np.reshape(rows, (-1, feature_count))


class NeuralController(Controller):
    """A regulator that evaluates a `Policy` with a compiled kernel."""

    kind = "neural"

    def __init__(self, wiring: Wiring, policy: Policy, info: JsonObject | None = None) -> None:
        super().__init__(wiring, info)
        self.policy = Policy(*(np.ascontiguousarray(array, float) for array in policy))
        self._state = np.zeros(len(policy.filter_transition) + len(policy.averaging_rates))
        self._command_buffer = np.zeros(len(self.input_names))

    def compute_command(self, measurement: np.ndarray) -> np.ndarray:
        """Return u[k] in a buffer that the next call overwrites."""
        _evaluate_policy(*self.policy, self._state, measurement, self.last_command, self._command_buffer)
        return self._command_buffer

    def reset_state(self) -> None:
        """Set the filter states and the power averages to zero."""
        self._state.fill(0)

    def get_parameters(self) -> ControllerParameters:
        """Return the arrays of the policy."""
        return ControllerParameters({}, dict(zip(_STORED_KEYS, self.policy, strict=True)))

    @classmethod
    def from_parameters(cls, wiring: Wiring, info: JsonObject, parameters: ControllerParameters) -> Self:
        """Invert `get_parameters`."""
        return cls(wiring, Policy(*(parameters.arrays[key] for key in _STORED_KEYS)), info)


@njit(cache=True, fastmath={"reassoc", "contract"})
def _multiply_row(matrix: np.ndarray, row: int, vector: np.ndarray) -> float:
    """Return the dot product of `matrix[row]` and `vector`."""
    total = 0.0
    for i in range(len(vector)):
        total += matrix[row, i] * vector[i]
    return total


@njit(cache=True, error_model="numpy")
def _evaluate_policy(
    filter_transition: np.ndarray,
    averaging_rates: np.ndarray,
    mixing: np.ndarray,
    gating: np.ndarray,
    state: np.ndarray,
    measurement: np.ndarray,
    last_command: np.ndarray,
    command: np.ndarray,
) -> None:
    """Write u[k] to `command`, and update `state` = [T φ, e] in place."""
    filter_count = len(filter_transition)
    mixture_count = len(averaging_rates)
    input_count = len(command)
    features = np.concatenate((measurement, last_command, state[:filter_count]))
    for i in range(filter_count):
        state[i] = _multiply_row(filter_transition, i, features)

    log_power = np.ones(mixture_count + 1)  # the last entry multiplies the bias c
    for i in range(mixture_count):
        power = _multiply_row(mixing, i, features) ** 2
        state[filter_count + i] += averaging_rates[i] * (power - state[filter_count + i])
        log_power[i] = np.log(state[filter_count + i] + POWER_FLOOR)

    command[:] = 0
    for j in range(1 + len(gating)):
        gate = np.tanh(_multiply_row(gating, j - 1, log_power)) if j else 1.0
        for i in range(input_count):
            command[i] += gate * _multiply_row(mixing, mixture_count + j * input_count + i, features)
