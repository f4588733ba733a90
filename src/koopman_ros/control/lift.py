"""The plant model of LQR and MPC: a lifted state with linear dynamics, and its target trajectory."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from koopman_ros.io.container import StoredObject


class Target(NamedTuple):
    """The steady state or periodic orbit at which the tracked channels equal one reference."""

    deviation: np.ndarray  # (order,) the current x minus its target value
    sensors: np.ndarray  # (phases, sensors)
    inputs: np.ndarray  # (phases, inputs)


class SystemMatrices(NamedTuple):
    """The matrices of x' = A[p] x + B[p] u at each phase p."""

    A: np.ndarray  # (phases, order, order)
    B: np.ndarray  # (phases, order, inputs)


class Lift(ABC):
    """A state estimator with the model δx[k+1] = A[p] δx[k] + B[p] δu[k], δy = C δx.

    δ is the deviation from a `Target`. The last entries of x are the last command. The phase p is the sample
    index within a cycle; a time-invariant model has one phase.
    """

    A: np.ndarray  # (phases, order, order)
    B: np.ndarray  # (phases, order, inputs)
    C: np.ndarray  # (sensors, order)
    sensor_jacobian: np.ndarray  # (phases, sensors, references), of `Target.sensors` by the reference
    input_jacobian: np.ndarray  # (phases, inputs, references), of `Target.inputs` by the reference
    reference_range: np.ndarray  # (2, references), the lower and upper bounds of a valid reference
    initial_phase = 0

    @abstractmethod
    def update_state(self, measurement: np.ndarray, last_command: np.ndarray) -> None:
        """Update x from `measurement` (sensors,) and the command (inputs,) that acted before it."""

    @abstractmethod
    def compute_target(self, phase: int, reference: np.ndarray) -> Target:
        """Return the target for `reference` (references,). Call it once after each `update_state`."""

    @abstractmethod
    def reset_state(self) -> None:
        """Discard the measurement history and the disturbance estimate."""

    @abstractmethod
    def to_arrays(self) -> StoredObject:
        """Return the parameters to store in the controller file."""


def augment_with_last_command(transition: np.ndarray) -> SystemMatrices:
    """Return the dynamics of x = [z, last command].

    Args:
        transition: (phases, n, n + 2 inputs), such that z' = transition[p] [z, last command, u].
    """
    phase_count, state_size, column_count = transition.shape
    input_count = (column_count - state_size) // 2
    select_command = np.eye(input_count, column_count, column_count - input_count)
    command_rows = np.broadcast_to(select_command, (phase_count, input_count, column_count))
    augmented = np.concatenate([transition, command_rows], axis=1)
    return SystemMatrices(
        A=np.ascontiguousarray(augmented[..., :-input_count]),
        B=np.ascontiguousarray(augmented[..., -input_count:]),
    )
