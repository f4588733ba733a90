"""Recursive least-squares corrections to the linear parts of trained dynamics."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from koopman_ros.models.dynamics import Dynamics
from koopman_ros.models.network_structure import Recurrence
from koopman_ros.models.normalizer import Normalizer, flatten_rows
from koopman_ros.models.residual_mlp import ResidualMlp
from koopman_ros.models.state_space_dynamics import StateSpaceDynamics
from koopman_ros.models.transformed_dynamics import TransformedDynamics

MAX_REGRESSION_MAGNITUDE = 1e4  # normalized; windows with a larger value are rejected as outliers


class RegressionRows(NamedTuple):
    """The data of a least-squares problem. The two arrays have the same leading axes."""

    regressors: np.ndarray  # x
    residuals: np.ndarray  # r, the error of the trained dynamics


class LeastSquaresUpdate(ABC):
    """A correction W to one affine map, which minimizes |r - x W|² + ridge Σ |x_i|² |W_i|² over past rows.

    It accumulates xᵀx and xᵀr, not an inverse, so there is no covariance windup: along a direction that is
    not excited, the correction decays to zero.

    Attributes:
        trained_dynamics: The dynamics to correct. They are never modified.
        gram_matrix: xᵀx, where x ends in a constant 1; the scalar 0 before the first window.
        cross_products: xᵀr; likewise.
    """

    ridge: float

    def __init__(self, dynamics: Dynamics, normalizer: Normalizer) -> None:
        self.trained_dynamics = dynamics
        self.gram_matrix: np.ndarray | float = 0.0
        self.cross_products: np.ndarray | float = 0.0
        self._normalizer = normalizer

    def add_windows(self, states: np.ndarray, inputs: np.ndarray, forgetting_factor: float = 1.0) -> None:
        """Accumulate a batch of windows, unless it contains an outlier or NaN.

        Args:
            states: Shape (batch, history + steps, n), in the data's units.
            inputs: Shape (batch, history + steps - 1, m).
            forgetting_factor: The factor on the weight of all earlier windows.
        """
        with np.errstate(over="ignore", invalid="ignore"):
            rows = self._compute_rows(states, inputs)
            x = rows.regressors.reshape(-1, rows.regressors.shape[-1]).astype(float)
            r = rows.residuals.reshape(-1, rows.residuals.shape[-1]).astype(float)
            if not np.abs(x).max() + np.abs(r).max() < MAX_REGRESSION_MAGNITUDE:
                return
        x = np.hstack([x, np.ones((len(x), 1))])
        self.gram_matrix = forgetting_factor * self.gram_matrix + x.T @ x
        self.cross_products = forgetting_factor * self.cross_products + x.T @ r

    def solve_dynamics(self) -> Dynamics:
        """Return the trained dynamics with the correction that fits the accumulated windows."""
        if not isinstance(self.gram_matrix, np.ndarray):
            return self.trained_dynamics
        penalty = self.ridge * (np.diag(self.gram_matrix) + 1e-3 * self.gram_matrix[-1, -1])
        correction = np.linalg.solve(self.gram_matrix + np.diag(penalty), self.cross_products)
        return self._apply_correction(correction.astype(self.trained_dynamics.dtype))

    @abstractmethod
    def _compute_rows(self, states: np.ndarray, inputs: np.ndarray) -> RegressionRows:
        """Return x and r for the arguments of `add_windows`."""

    @abstractmethod
    def _apply_correction(self, correction: np.ndarray) -> Dynamics:
        """Return the trained dynamics with W added. The last row of W is the bias."""


class ReadoutUpdate(LeastSquaresUpdate):
    """Corrects the decoder's linear output layer, from the errors at every step of multi-step forecasts."""

    ridge = 3e-3

    def __init__(self, dynamics: Dynamics, normalizer: Normalizer) -> None:
        super().__init__(dynamics, normalizer)
        assert dynamics.networks is not None
        self._decoder = dynamics.networks.decoder

    def _compute_rows(self, states: np.ndarray, inputs: np.ndarray) -> RegressionRows:
        dynamics = self.trained_dynamics
        normalizer = self._normalizer
        history = dynamics.history
        encoder_input = normalizer.normalize_history(states[:, :history], inputs[:, : history - 1])
        z = dynamics.encode(encoder_input.astype(dynamics.dtype))
        trajectory = dynamics.rollout(z, normalizer.normalize_inputs(inputs).astype(dynamics.dtype))
        targets = normalizer.normalize_states(states[:, history:], states[:, history - 1])
        residuals = targets - self._decoder(trajectory)
        if not self._decoder.hidden:
            return RegressionRows(trajectory, residuals)
        features = self._decoder.compute_features(trajectory)
        return RegressionRows(np.concatenate([trajectory, features], axis=-1), residuals)

    def _apply_correction(self, correction: np.ndarray) -> Dynamics:
        decoder = self._decoder
        order = len(decoder.weight)
        corrected_decoder = replace(
            decoder,
            weight=decoder.weight + correction[:order],
            bias=decoder.bias + correction[-1],
            readout=None if decoder.readout is None else decoder.readout + correction[order:-1],
        )
        return self.trained_dynamics.replace_decoder(corrected_decoder)


class StepUpdate(LeastSquaresUpdate):
    """Corrects A and B in z' = A z + B u + ..., from one-step errors in the latent state.

    The residual is the encoding of the true next window, minus its encoding with the newest sample replaced
    by the one-step forecast.
    """

    ridge = 1e-5
    trained_dynamics: StateSpaceDynamics

    def _compute_rows(self, states: np.ndarray, inputs: np.ndarray) -> RegressionRows:
        dynamics = self.trained_dynamics
        normalizer = self._normalizer
        history = dynamics.encoder_history
        latent_offset: np.ndarray | float = 0.0
        if dynamics.context_encoder is not None:  # estimated once for each window, as in a forecast
            full_history = normalizer.normalize_history(
                states[:, : dynamics.history], inputs[:, : dynamics.history - 1]
            )
            latent_offset = dynamics.encode_context(full_history).latent_offset[:, None]
            states = states[:, dynamics.history - history :]
            inputs = inputs[:, dynamics.history - history :]

        # Sliding windows of history + 1 rows, with one anchor for all, as in a forecast.
        rows = np.arange(states.shape[1] - history)[:, None] + np.arange(history + 1)
        y = normalizer.normalize_states(states, states[:, history - 1])[:, rows]
        u = normalizer.normalize_inputs(inputs)[:, rows[:, :-1]]

        def encode_windows(window_rows: slice) -> np.ndarray:
            parts = [flatten_rows(y[:, :, window_rows]), flatten_rows(u[:, :, window_rows])]
            return dynamics.encoder(np.concatenate(parts, axis=-1)) + latent_offset

        z = encode_windows(slice(None, -1))
        true_next_z = encode_windows(slice(1, None))
        y[:, :, -1] = dynamics.decode(dynamics.advance_state(z, u[:, :, -1]))
        forecast_next_z = encode_windows(slice(1, None))
        return RegressionRows(np.concatenate([z, u[:, :, -1]], axis=-1), true_next_z - forecast_next_z)

    def _apply_correction(self, correction: np.ndarray) -> Dynamics:
        step = self.trained_dynamics.step
        corrected_step = replace(step, weight=step.weight + correction[:-1], bias=step.bias + correction[-1])
        return replace(self.trained_dynamics, step=corrected_step)


class TransformedUpdate(LeastSquaresUpdate):
    """Applies `inner_update` to the features of `dynamics`."""

    trained_dynamics: TransformedDynamics

    def __init__(self, dynamics: TransformedDynamics, inner_update: LeastSquaresUpdate) -> None:
        super().__init__(dynamics, dynamics.state_normalizer)
        self.ridge = inner_update.ridge
        self._inner_update = inner_update

    def _compute_rows(self, states: np.ndarray, inputs: np.ndarray) -> RegressionRows:
        coordinates = self.trained_dynamics.coordinates
        return self._inner_update._compute_rows(
            coordinates.compute_features(states), inputs[:, coordinates.lag :]
        )

    def _apply_correction(self, correction: np.ndarray) -> Dynamics:
        inner_update = self._inner_update
        inner = inner_update._apply_correction(correction.astype(inner_update.trained_dynamics.dtype))
        return replace(self.trained_dynamics, inner=inner)


def create_updates(dynamics: Dynamics, normalizer: Normalizer) -> list[LeastSquaresUpdate]:
    """Return the updates that apply to `dynamics`.

    These are a `ReadoutUpdate` and, if the inputs are not lifted, a `StepUpdate`, whose result is always
    `StateSpaceDynamics`. None applies to dynamics without `networks`.
    """
    if isinstance(dynamics, TransformedDynamics):
        inner_updates = create_updates(dynamics.inner, dynamics.feature_normalizer)
        return [TransformedUpdate(dynamics, update) for update in inner_updates]
    if dynamics.networks is None:
        return []
    updates: list[LeastSquaresUpdate] = [ReadoutUpdate(dynamics, normalizer)]
    state_space = _convert_to_state_space(dynamics)
    if state_space is not None:
        updates.append(StepUpdate(state_space, normalizer))
    return updates


def _convert_to_state_space(dynamics: Dynamics) -> StateSpaceDynamics | None:
    """Return equivalent dynamics whose step reads [z, u], or None if the inputs are lifted."""
    networks = dynamics.networks
    assert networks is not None
    step = networks.step
    if networks.recurrence == Recurrence.MODAL:
        transition_matrix = dynamics.transition_matrix
        if transition_matrix is None or step.hidden or dynamics.input_window > 1 or networks.bilinear_term:
            return None
        step = ResidualMlp(np.vstack([transition_matrix.T, step.weight]).astype(step.bias.dtype), step.bias)
    return StateSpaceDynamics(
        networks.encoder,
        step,
        networks.decoder,
        dynamics.history,
        continuous=networks.recurrence == Recurrence.CONTINUOUS,
        context_encoder=networks.context_encoder,
    )
