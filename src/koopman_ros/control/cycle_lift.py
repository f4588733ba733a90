"""The lift of a plant on a periodic orbit, such as a gait."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from koopman_ros.control.lift import Lift, Target, augment_with_last_command
from koopman_ros.control.task import TrackingTask
from koopman_ros.io.container import Arrays, StoredObject
from koopman_ros.type_aliases import JsonObject


@dataclass(frozen=True)
class Cycle:
    """A family of periodic orbits, affine in the means of the tracked channels over one period."""

    coefficients: np.ndarray  # (phases, sensors + inputs, 1 + references): the intercept, then the slopes
    reference_range: np.ndarray  # (2, references), the range of those means in the logs

    @property
    def period(self) -> int:
        """The number of samples in one cycle."""
        return len(self.coefficients)

    def evaluate(self, reference: np.ndarray) -> np.ndarray:
        """Return the orbit (phases, sensors + inputs) whose tracked channels average `reference`."""
        return self.coefficients[..., 0] + self.coefficients[..., 1:] @ reference


class CycleLift(Lift):
    """A periodic linear model of the deviation of x = [sensors, last command] from a `Cycle`.

    It is a time-invariant linear model in the lift (one-hot phase) ⊗ δx. The matrices of that model are
    block-cyclic, and only their blocks are stored.

    Args:
        cycle: The nominal orbits.
        transition: (phases, sensors, sensors + 2 inputs), as for `augment_with_last_command`.
        task: Specifies the tracked channels.
        offset_gain: The fraction of the tracking error that is integrated into the reference at each sample.
        initial_phase: The phase of the first sample after a reset.
    """

    def __init__(
        self, cycle: Cycle, transition: np.ndarray, task: TrackingTask, offset_gain: float, initial_phase: int
    ) -> None:
        sensor_count = transition.shape[1]
        self.cycle = cycle
        self.transition = transition
        self.offset_gain = offset_gain
        self.initial_phase = initial_phase
        self.reference_range = cycle.reference_range
        self.A, self.B = augment_with_last_command(transition)
        self.C = np.eye(sensor_count, self.A.shape[1])
        self.sensor_jacobian = cycle.coefficients[:, :sensor_count, 1:]
        self.input_jacobian = cycle.coefficients[:, sensor_count:, 1:]
        self._tracked_indices = task.tracked_indices
        self.reset_state()

    def reset_state(self) -> None:
        """Set the integrated reference offset to zero."""
        self._reference_offset = np.zeros(len(self._tracked_indices))

    def update_state(self, measurement: np.ndarray, last_command: np.ndarray) -> None:
        """Set x to the concatenation of `measurement` and `last_command`."""
        self._state = np.concatenate([measurement, last_command])

    def compute_target(self, phase: int, reference: np.ndarray) -> Target:
        """Return the orbit for `reference` plus its offset, and integrate the tracking error."""
        shifted_reference = reference + self._reference_offset
        orbit = self.cycle.evaluate(shifted_reference)
        sensors = orbit[:, : len(self.C)]
        inputs = orbit[:, len(self.C) :]
        deviation = self._state - np.concatenate([sensors[phase], inputs[phase - 1]])
        if self.offset_gain:
            tracking_error = deviation[self._tracked_indices] + self._reference_offset
            shifted_reference = shifted_reference - self.offset_gain * tracking_error
            self._reference_offset = shifted_reference.clip(*self.reference_range) - reference
        return Target(deviation, sensors, inputs)

    def to_arrays(self) -> StoredObject:
        """Return the parameters under their keys in the controller file."""
        description = {"offset_gain": self.offset_gain, "first_phase": self.initial_phase}
        arrays = {
            "table": self.cycle.coefficients,
            "reach": self.cycle.reference_range,
            "transition": self.transition,
        }
        return StoredObject(description, arrays)

    @classmethod
    def from_arrays(cls, description: JsonObject, arrays: Arrays, task: TrackingTask) -> Self:
        """Invert `to_arrays`."""
        cycle = Cycle(coefficients=arrays["table"], reference_range=arrays["reach"])
        return cls(cycle, arrays["transition"], task, description["offset_gain"], description["first_phase"])
