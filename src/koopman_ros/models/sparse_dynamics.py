"""Sparse nonlinear dynamics on the measured state: a short sum of products of elementary functions."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple, Self

import numpy as np

from koopman_ros.io.container import Arrays, StoredObject
from koopman_ros.models.dynamics import Dynamics
from koopman_ros.type_aliases import JsonObject

# The activations of a factor. The values are stored in files.
IDENTITY = 0
SINE = 1
TANH = 2


class Factors(NamedTuple):
    """The functions activation(x @ directions + offsets) of x = [z, u]. Factor 0 is the constant 1."""

    directions: np.ndarray  # (order + inputs, factors)
    offsets: np.ndarray  # (factors,)
    activations: np.ndarray  # (factors,)


class Terms(NamedTuple):
    """Each term adds a coefficient times a product of factors to one state."""

    factor_indices: np.ndarray  # (terms, largest degree), padded on the right with 0
    state_indices: np.ndarray  # (terms,)
    coefficients: np.ndarray  # (terms,)


def evaluate_factors(factors: Factors, points: np.ndarray) -> np.ndarray:
    """Return the values (..., factors) at `points` (..., order + inputs)."""
    values = points @ factors.directions + factors.offsets
    np.sin(values, out=values, where=factors.activations == SINE)
    return np.tanh(values, out=values, where=factors.activations == TANH)


@dataclass(frozen=True, eq=False)
class SparseDynamics(Dynamics):
    """y[k+1] = y[k] + Σ terms(z[k], u[k]), where z is the history of states and inputs itself.

    A channel that no term reads has no effect, and one that only sines read is periodic. The model therefore
    holds at any position and after any number of turns.

    Attributes:
        factors: The elementary functions.
        terms: Their products.
        state_count: The number of states.
        history: The number of rows of states in z.
        uses_midpoint: Whether the terms are evaluated after half a step, as in the explicit midpoint method.
    """

    type_tag: ClassVar[str] = "sparse"

    factors: Factors
    terms: Terms
    state_count: int
    history: int
    uses_midpoint: bool = False

    @property
    def order(self) -> int:
        """The dimension of z."""
        return len(self.factors.directions) - self._input_count

    @property
    def newest_indices(self) -> np.ndarray:
        """The indices of y[k] in z."""
        return (self.history - 1) * self.state_count + np.arange(self.state_count)

    @cached_property
    def shift_indices(self) -> np.ndarray:
        """The index in [z, u] from which each entry of the next z is copied, before the terms are added."""
        input_start = self.history * self.state_count
        older_states = np.arange(self.state_count, input_start)
        inputs = np.arange(input_start + self._input_count, len(self.factors.directions))
        return np.concatenate([older_states, self.newest_indices, inputs])

    @property
    def _input_count(self) -> int:
        return len(self.factors.directions) // self.history - self.state_count

    @cached_property
    def _coefficient_matrix(self) -> np.ndarray:
        """The map from the products of factors to the change of z, (terms, order)."""
        rows = self.newest_indices[self.terms.state_indices]
        return self.terms.coefficients[:, None] * np.eye(self.order)[rows]

    def encode(self, history: np.ndarray) -> np.ndarray:
        """Return `history`, which is z."""
        return history

    def rollout(self, z: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        """Return z[1..steps]."""
        trajectory = []
        for u in inputs[:, self.history - 1 :].swapaxes(0, 1):
            points = np.concatenate([z, u], axis=-1)
            increment = self._compute_increment(points)
            if self.uses_midpoint:
                increment = self._compute_increment(np.concatenate([z + increment / 2, u], axis=-1))
            z = points[..., self.shift_indices] + increment
            trajectory.append(z)
        return np.stack(trajectory, axis=1)

    def _compute_increment(self, points: np.ndarray) -> np.ndarray:
        products = evaluate_factors(self.factors, points)[..., self.terms.factor_indices].prod(axis=-1)
        return products @ self._coefficient_matrix

    def decode(self, z: np.ndarray) -> np.ndarray:
        """Return the newest states in z."""
        return z[..., self.newest_indices]

    def to_arrays(self) -> StoredObject:
        """Serialize the dynamics. The keys are part of the model file format."""
        arrays = {
            "factor.directions": self.factors.directions,
            "factor.offsets": self.factors.offsets,
            "factor.activations": self.factors.activations,
            "term.factors": self.terms.factor_indices,
            "term.states": self.terms.state_indices,
            "term.coefficients": self.terms.coefficients,
        }
        return StoredObject(
            {"state_count": self.state_count, "history": self.history, "midpoint": self.uses_midpoint}, arrays
        )

    @classmethod
    def from_arrays(cls, description: JsonObject, arrays: Arrays) -> Self:
        """Create an instance from the result of `to_arrays`."""
        return cls(
            Factors(arrays["factor.directions"], arrays["factor.offsets"], arrays["factor.activations"]),
            Terms(arrays["term.factors"], arrays["term.states"], arrays["term.coefficients"]),
            description["state_count"],
            description["history"],
            description["midpoint"],
        )
