"""The conditions in the logs, near which nonlinear MPC keeps the plant."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from koopman_ros.io.container import Arrays

# Field name -> key in the controller file.
_STORED_KEYS = {
    "bounds": "bounds",
    "spans": "spans",
    "periods": "periods",
    "steady_sample": "steady_sample",
    "state_std": "state_std",
    "state_steps": "state_steps",
}


@dataclass(frozen=True)
class OperatingRegion:
    """The range in which a model is valid, and the scales of its `Predictor`'s state x.

    Attributes:
        bounds: The soft lower and upper bounds of the measured states, (2, states); infinite for none.
        spans: The width of each measured state's logged range, (states,). Positive.
        periods: The period of each measured state that is an angle, and otherwise 0, (states,).
        steady_sample: The logged row nearest to an equilibrium, (states + inputs and disturbances,).
        state_std: The standard deviation of x, (order,). Positive.
        state_steps: The RMS change of x in one sample, (order,). Positive.
    """

    bounds: np.ndarray
    spans: np.ndarray
    periods: np.ndarray
    steady_sample: np.ndarray
    state_std: np.ndarray
    state_steps: np.ndarray

    def to_arrays(self) -> Arrays:
        """Return the fields under their keys in the controller file."""
        return {key: getattr(self, name) for name, key in _STORED_KEYS.items()}

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        """Invert `to_arrays`."""
        return cls(**{name: arrays[key] for name, key in _STORED_KEYS.items()})
