"""A sparse NARX model: an ARX model plus a few bounded nonlinear terms, fitted by least squares.

With normalized states y, their scaled changes d[k] = (y[k] - y[k-1]) / σ and inputs u, the model is

    z[k] = [y[k], d[k-H+2..k], u[k-H+1..k-1]]
    d[k+1] = [z[k], u[k], 1] W + Σ_i Σ_l φ_i(s[k-l]) V_il,    s[k] = [y[k], d[k], u[k]],  l = 0, 1

The terms φ_i act inside the recurrence, so friction and drag stay right in a forecast of any length.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from koopman_ros.models.normalizer import invert_scale
from koopman_ros.models.residual_mlp import DenseLayer, ResidualMlp
from koopman_ros.models.state_space_dynamics import StateSpaceDynamics
from koopman_ros.numerics.indexing import select_evenly_spaced
from koopman_ros.training.core.serialization import register_record
from koopman_ros.training.engine.problem import TrainingProblem
from koopman_ros.training.residual.terms import Term

LAG_COUNT = 2
SAMPLE_COUNT = 6000  # of one step, for the regression
RIDGE = 1e-5


@register_record
@dataclass(frozen=True)
class NarxStructure:
    """All of a sparse NARX model but its coefficients W and V.

    Attributes:
        history: H.
        input_count: The size of u.
        change_scale: σ, (states,).
        has_level: A mask of the states whose value, and not only whose change, the model reads.
        terms: φ.
    """

    history: int
    input_count: int
    change_scale: np.ndarray
    has_level: np.ndarray
    terms: list[Term]

    @property
    def order(self) -> int:
        """The size of z."""
        return self.history * len(self.change_scale) + (self.history - 1) * self.input_count

    def select_terms(self, indices: list[int]) -> Self:
        """Return a copy with only the terms at `indices`."""
        return replace(self, terms=[self.terms[index] for index in indices])

    def fit_dynamics(self, problem: TrainingProblem) -> StateSpaceDynamics:
        """Fit W and V to the rows of `problem`."""
        return self.build_dynamics(solve_ridge(self.compute_gram(problem), len(self.change_scale)))

    def sample_steps(self, problem: TrainingProblem) -> tuple[np.ndarray, np.ndarray]:
        """Return [z[k], u[k]] and d[k+1] at evenly spaced rows."""
        rows = problem.rows
        normalizer = problem.normalizer
        indices = rows.find_window_indices(self.history, 1)
        indices = indices[select_evenly_spaced(len(indices), SAMPLE_COUNT)]
        z = rows.get_encoder_inputs(normalizer, indices, self.history) @ self._create_encoder_matrix()
        changes = np.diff(rows.get_normalized_states(normalizer, indices, np.arange(2)), axis=1)[:, 0]
        arguments = np.hstack([z, normalizer.normalize_inputs(rows.inputs[indices])])
        return arguments, changes * invert_scale(self.change_scale)

    def compute_gram(self, problem: TrainingProblem) -> np.ndarray:
        """Return the second moments of [z, u, 1, each term at each lag, d[k+1]]."""
        arguments, changes = self.sample_steps(problem)
        arguments[:, np.flatnonzero(~self.has_level)] = 0
        signals = arguments @ self.create_signal_matrices()
        term_values = [term.evaluate(signals).T for term in self.terms]
        columns = np.hstack([arguments, np.ones((len(changes), 1)), *term_values, changes])
        return columns.T @ columns / len(columns)

    def create_signal_matrices(self) -> np.ndarray:
        """Return the matrices from [z[k], u[k]] to s[k - l], (lags, order + inputs, signals)."""
        state_count = len(self.change_scale)
        identity = np.eye(self.order + self.input_count)
        input_start = self.history * state_count
        levels = identity[:, :state_count]
        changes = np.split(identity[:, state_count:input_start], self.history - 1, axis=1)
        inputs = np.split(identity[:, input_start:], self.history, axis=1)
        matrices = []
        for lag in range(LAG_COUNT):
            matrices.append(np.hstack([levels * self.has_level, changes[-1 - lag], inputs[-1 - lag]]))
            levels = levels - changes[-1 - lag] * self.change_scale
        return np.array(matrices)

    def build_dynamics(self, coefficients: np.ndarray) -> StateSpaceDynamics:
        """Return the model whose W and V are stacked in `coefficients`, in the order of `compute_gram`."""
        state_count = len(self.change_scale)
        argument_count = self.order + self.input_count
        identity = np.eye(argument_count)
        input_start = self.history * state_count
        shift = np.hstack(
            [
                identity[:, :state_count],
                identity[:, 2 * state_count : input_start],
                np.zeros((argument_count, state_count)),
                identity[:, input_start + self.input_count :],
            ]
        )
        decoder_weight = np.eye(self.order, state_count)
        # d[k+1] is the newest change in z[k+1], and also advances y.
        injection = np.eye(state_count, self.order, input_start - state_count)
        injection += (decoder_weight * self.change_scale).T
        weight, (bias,), term_weights = np.split(
            coefficients @ injection, [argument_count, argument_count + 1]
        )
        step = ResidualMlp(shift + weight, bias)
        if self.terms:
            signal_matrices = self.create_signal_matrices()
            lagged_terms = [(term, matrix) for term in self.terms for matrix in signal_matrices]
            hidden = DenseLayer(
                np.hstack([matrix @ term.weight for term, matrix in lagged_terms]),
                np.concatenate([term.bias for term, _ in lagged_terms]),
            )
            readout = np.vstack(
                [
                    np.outer(term.readout, row)
                    for (term, _), row in zip(lagged_terms, term_weights, strict=True)
                ]
            )
            step = replace(step, hidden=[hidden], readout=readout, activation="tanh")
        encoder = ResidualMlp(self._create_encoder_matrix(), np.zeros(self.order))
        return StateSpaceDynamics(
            encoder, step, ResidualMlp(decoder_weight, np.zeros(state_count)), self.history
        )

    def _create_encoder_matrix(self) -> np.ndarray:
        state_count = len(self.change_scale)
        states, inputs = np.split(np.eye(self.order), [self.history * state_count], axis=1)
        changes = states[:, state_count:] - states[:, :-state_count]
        inverse_scale = np.tile(invert_scale(self.change_scale), self.history - 1)
        return np.hstack([states[:, -state_count:], changes * inverse_scale, inputs])


def solve_ridge(gram: np.ndarray, target_count: int) -> np.ndarray:
    """Regress the last `target_count` columns on the others, from their second moments."""
    moments, cross_moments = np.split(gram[:-target_count], [-target_count], axis=1)
    return np.linalg.solve(moments + RIDGE * np.eye(len(moments)), cross_moments)
