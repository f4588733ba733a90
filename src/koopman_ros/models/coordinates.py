"""A change of coordinates between a model's states and the features on which its dynamics operate."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from koopman_ros.models.expressions import Opcode, Program


@dataclass(frozen=True)
class CoordinateChange:
    """The maps f[k] = forward(y[k], y[k-1]) and y[k] = inverse(f[k], y[k-1]), in the data's units.

    An observable, such as the sine of an angle, is a feature that the inverse ignores. A pose is replaced by
    its increments in the robot's own frame, or by nothing if velocities give those, and the inverse
    integrates it. `expressions` describes the text.

    Attributes:
        feature_expressions: The forward map, with `x` the states.
        state_expressions: The inverse map, with `x` the features.
    """

    feature_expressions: list[str]
    state_expressions: list[str]

    @cached_property
    def forward(self) -> Program:
        """The compiled `feature_expressions`."""
        return Program.compile(self.feature_expressions)

    @cached_property
    def inverse(self) -> Program:
        """The compiled `state_expressions`."""
        return Program.compile(self.state_expressions)

    @cached_property
    def lag(self) -> int:
        """The number of earlier rows that a row of features needs, 0 or 1."""
        return int(bool(self.forward.list_columns(Opcode.PREVIOUS)))

    @cached_property
    def recurrent_indices(self) -> np.ndarray:
        """The states that the inverse computes, and those whose previous value it reads."""
        computed = [index for index, column in enumerate(self.inverse.source_columns) if column is None]
        return np.union1d(computed, self.inverse.list_columns(Opcode.PREVIOUS)).astype(int)

    def compute_features(self, states: np.ndarray) -> np.ndarray:
        """Return the features (..., rows - `lag`, features) of consecutive states (..., rows, states)."""
        row_count = states.shape[-2] - self.lag
        return self.forward.evaluate_rows(states[..., self.lag :, :], states[..., :row_count, :])

    def restore_states(self, features: np.ndarray, newest: np.ndarray) -> np.ndarray:
        """Return the states (batch, steps, states) that follow `newest` (batch, states), given `features`."""
        states = np.empty((*features.shape[:2], newest.shape[-1]))
        for step in range(features.shape[1]):
            newest = self.inverse.evaluate_rows(features[:, step], newest)
            states[:, step] = newest
        return states
