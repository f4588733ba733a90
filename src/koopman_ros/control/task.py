"""The cost, constraints and tracked channels of LQR and MPC, as arrays in the units of the data."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from koopman_ros.io.container import Arrays

# Field name -> key in the controller file.
_STORED_KEYS = {
    "output_matrix": "outputs",
    "input_weights": "effort",
    "rate_weights": "smoothness",
    "max_input_change": "max_change",
    "sensor_bounds": "bounds",
    "tracked_indices": "tracked",
    "initial_reference": "reference",
}


@dataclass(frozen=True)
class TrackingTask:
    """Minimise Σ |output_matrix δy[k+1]|² + input_weights · δu[k]² + rate_weights · (δu[k] - δu[k-1])².

    y is the measurement and u the command. δ is the deviation from the steady state, or the periodic orbit,
    in which the tracked sensors equal the reference.
    """

    output_matrix: np.ndarray  # (terms, sensors)
    input_weights: np.ndarray  # (inputs,)
    rate_weights: np.ndarray  # (inputs,)
    max_input_change: np.ndarray  # (inputs,) per sample; infinite for no limit
    sensor_bounds: np.ndarray  # (2, sensors) soft lower and upper limits; infinite for none
    tracked_indices: np.ndarray  # (references,) into the sensors
    initial_reference: np.ndarray  # (references,) applies until `track` is called

    @property
    def bounded_indices(self) -> np.ndarray:
        """The indices of the sensors that have a soft limit."""
        return np.flatnonzero(np.isfinite(self.sensor_bounds).any(axis=0))

    @property
    def scored_indices(self) -> np.ndarray:
        """The indices of the tracked sensors or, if there are none, of the weighted ones."""
        return (
            self.tracked_indices
            if len(self.tracked_indices)
            else np.flatnonzero(self.output_matrix.any(axis=0))
        )

    @property
    def rate_limited_indices(self) -> np.ndarray:
        """The indices of the inputs that have a rate limit."""
        return np.flatnonzero(np.isfinite(self.max_input_change))

    def to_arrays(self) -> Arrays:
        """Return the fields under their keys in the controller file."""
        return {key: getattr(self, name) for name, key in _STORED_KEYS.items()}

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        """Invert `to_arrays`."""
        return cls(**{name: arrays[key] for name, key in _STORED_KEYS.items()})
