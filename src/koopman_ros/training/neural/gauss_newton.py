"""Levenberg-Marquardt training of a compact neural model, which converges further than gradient descent.

The step network and the encoder have at most one hidden layer each, and the decoder is linear. The Jacobian
comes from exact forward sensitivities dz/dθ along each forecast.
"""

import time
from copy import copy
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import LinAlgError, cho_factor, cho_solve

from koopman_ros.models.residual_mlp import ResidualMlp
from koopman_ros.models.state_space_dynamics import StateSpaceDynamics
from koopman_ros.numerics.indexing import select_evenly_spaced
from koopman_ros.numerics.pca import compute_whitening
from koopman_ros.numerics.thread_pool import MAX_CHUNK_COUNT, compute_gram_matrix, map_in_parallel
from koopman_ros.training.core.serialization import StateDict, register_record
from koopman_ros.training.core.splitting import SMALL_DATASET_ROW_COUNT
from koopman_ros.training.engine.learner import Learner, RefitFunction
from koopman_ros.training.engine.problem import TrainingProblem
from koopman_ros.training.linear.candidate_config import CandidateConfig
from koopman_ros.training.linear.drift_augmentation import add_drift_offsets, sample_drift_offsets
from koopman_ros.training.neural.correction import Correction
from koopman_ros.training.neural.initialization import compute_initialization

MAX_PARAMETER_COUNT = 3000
MAX_JACOBIAN_SIZE = 25_000_000  # entries
MIN_SENSITIVITIES_PER_CHUNK = 100_000  # with fewer, another thread is slower
INITIAL_RESIDUAL_COUNT = 10_000
RESIDUAL_DOUBLING_INTERVAL = 24  # steps
MIN_RESIDUAL_COUNT = 6000  # a smaller data set reaches this with overlapping windows
MIN_WINDOW_COUNT = 64
MAX_DAMPING_ATTEMPTS = 8  # in one step
REFIT_STEP_COUNT = 40
DIVERGED_RESIDUAL = 10.0  # in normalized units
DIVERGED_LATENT = 1e3
# The prior precision of the parameters decays with each step, and early stopping selects its value.
INITIAL_PRIOR_PRECISION = 30.0
PRIOR_PRECISION_DECAY = 0.87
FINAL_PRIOR_PRECISION = 1.0
FINAL_NOISE_FREE_PRIOR_PRECISION = 0.003
MIN_WHITENING_REGULARIZATION = 0.01
MAX_WHITENING_REGULARIZATION = 0.3


@register_record
@dataclass(frozen=True)
class GaussNewtonWindows:
    """The training windows of a `GaussNewtonLearner`, in normalized units."""

    encoder_inputs: np.ndarray  # (windows, encoder inputs)
    inputs: np.ndarray  # (steps, windows, inputs)
    states: np.ndarray  # (steps + 1, windows, states)
    targets: np.ndarray  # (steps, windows, measured coordinates)
    overlap: float  # the mean number of windows that contain a row, at least 1


class _Simulation(NamedTuple):
    latents: np.ndarray  # (steps + 1, windows, order)
    residuals: np.ndarray  # flat


def count_step_parameters(config: CandidateConfig) -> int:
    """Count the parameters of the step network that `config` describes."""
    input_size = config.order + config.arx_model.input_count + 1
    return input_size * (config.order + config.width) + config.width * config.order


class GaussNewtonLearner(Learner):
    """Minimizes |r|² + p σ² |θ - θ0|², for forecast residuals r with variance σ² and prior precision p.

    Args:
        problem: The data and the settings.
        config: The initialization and the architecture.
        member_index: Combined with the seed, so that the members of an ensemble differ.
        min_prior_precision: A lower bound on p.
    """

    first_round_steps = 24
    max_round_count = 3

    def __init__(
        self,
        problem: TrainingProblem,
        config: CandidateConfig,
        member_index: int = 0,
        min_prior_precision: float = 0.0,
    ) -> None:
        self.problem = problem
        self.config = config
        self.selection_penalty = config.selection_penalty
        self._min_prior_precision = min_prior_precision
        self._rng = np.random.default_rng([problem.settings.seed, member_index])
        self._initialization = compute_initialization(problem, config)
        self._measured_count = min(
            config.order, config.arx_model.component_count
        )  # the first coordinates of z

        # The noisier the data, the less the whitening amplifies directions of low variance.
        signal_variance = self._initialization.step_samples.var(axis=0).mean()
        regularization = 2000 * self._initialization.noise_variance / signal_variance
        self._is_noise_free = config.arx_model.history == 1 and regularization < MIN_WHITENING_REGULARIZATION
        self.step_correction = self._create_step_correction(regularization)
        self.encoder_correction = self._create_encoder_correction()

        self._prior_mean = np.concatenate(
            [
                correction.sample_initial_parameters(self._rng, self._initialization.is_unused)
                for correction in (self.step_correction, self.encoder_correction)
            ]
        )
        # Arrays are replaced and never modified, so `state_dict` and `create_refit` need not copy them.
        self.parameters = self._prior_mean
        self._step_count = 0
        self._damping = 1.0
        self._windows: GaussNewtonWindows | None = None
        self._window_cache_key: tuple[int, int] | None = None

    def step(self, progress: float) -> None:
        """Take one Levenberg-Marquardt step. The schedules follow the step count and ignore `progress`."""
        doubling_count = min(self._step_count // RESIDUAL_DOUBLING_INTERVAL, 8)
        window_steps = self.problem.settings.window or self._select_window_steps()
        windows = self._update_windows(window_steps, INITIAL_RESIDUAL_COUNT << doubling_count)
        prior_precision = self._compute_prior_precision()
        self._step_count += 1

        latents, residuals = self._simulate_windows(self.parameters)
        jacobian = self._compute_jacobian(latents)
        has_diverged = residuals == DIVERGED_RESIDUAL
        jacobian[has_diverged] = 0
        variance = np.mean(np.where(has_diverged, 0, residuals) ** 2) + 1e-30
        ridge = prior_precision * variance * windows.overlap
        prior_offset = self.parameters - self._prior_mean
        hessian = compute_gram_matrix(jacobian)
        gradient = jacobian.T @ residuals + ridge * prior_offset
        cost = residuals @ residuals + ridge * prior_offset @ prior_offset
        for _ in range(MAX_DAMPING_ATTEMPTS):
            update = _solve_damped_system(
                hessian, ridge + self._damping * variance * len(residuals), gradient
            )
            trial_residuals = self._simulate_windows(self.parameters - update).residuals
            with np.errstate(over="ignore", invalid="ignore"):
                trial_cost = trial_residuals @ trial_residuals + ridge * np.sum((prior_offset - update) ** 2)
            if trial_cost < cost:
                self.parameters = self.parameters - update
                self._damping = max(self._damping / 4, 1e-12)
                return
            self._damping = min(self._damping * 3, 1e9)

    def export(self) -> StateSpaceDynamics:
        """Return the current model. At a reduced order, its decoder is refitted by least squares."""
        dynamics = self._build_dynamics(self.parameters)
        if not self._initialization.is_reduced or self._windows is None:
            return dynamics
        # Simulated latent states have no measurement noise, so they are better regressors than encoded ones.
        latents, residuals = self._simulate_windows(self.parameters)
        if residuals.max() == DIVERGED_RESIDUAL:
            return dynamics
        latents = latents.reshape(-1, self.config.order)
        decoder = dynamics.decoder
        decoder_errors = self._windows.states.reshape(len(latents), -1) - decoder(latents)
        regressors = np.hstack([latents, np.ones((len(latents), 1))])
        update = np.linalg.lstsq(regressors, decoder_errors, rcond=1e-4)[0]
        return replace(dynamics, decoder=ResidualMlp(decoder.weight + update[:-1], decoder.bias + update[-1]))

    def get_hyperparameters(self) -> dict[str, float | str]:
        """Return the hyperparameters in `config`."""
        return self.config.to_hyperparameters()

    def state_dict(self) -> StateDict:
        """Return the parameters, the damping, the current windows and the random state."""
        return {
            "parameters": self.parameters,
            "step_count": self._step_count,
            "damping": self._damping,
            "windows": self._windows,
            "window_cache_key": self._window_cache_key,
            "rng": self._rng.bit_generator.state,
        }

    def load_state_dict(self, state: StateDict) -> None:
        """Restore the result of `state_dict`."""
        self.parameters = state["parameters"]
        self._step_count = state["step_count"]
        self._damping = state["damping"]
        self._windows = state["windows"]
        self._window_cache_key = state["window_cache_key"]
        self._rng.bit_generator.state = state["rng"]

    def create_refit(self) -> RefitFunction:
        """Return a function that continues from these parameters on more rows, with frozen schedules."""
        return copy(self)._refit_model

    def _refit_model(self, full_problem: TrainingProblem, deadline: float) -> StateSpaceDynamics:
        self.problem = full_problem
        self._window_cache_key = None
        selected_step = max(self._step_count - 1, 0)
        step_seconds = 0.0
        for _ in range(REFIT_STEP_COUNT):
            start_time = time.monotonic()
            if start_time + 2 * step_seconds > deadline:
                break
            self._step_count = selected_step  # keeps the prior and the window length that validation selected
            self.step(0.0)
            step_seconds = time.monotonic() - start_time
        return self.export()

    def _create_step_correction(self, regularization: float) -> Correction:
        initialization = self._initialization
        samples = initialization.step_samples
        regularization = np.clip(regularization, MIN_WHITENING_REGULARIZATION, MAX_WHITENING_REGULARIZATION)
        mean, whitening = compute_whitening(samples, regularization, samples.shape[1])
        return Correction(
            initialization.dynamics.step,
            mean,
            whitening,
            initialization.step_error,
            self.config.width,
            self.config.activation,
        )

    def _create_encoder_correction(self) -> Correction:
        """Create a correction that reads the leading balanced coordinates of the history.

        The linear encoder of a single row is exact, so its correction is only a bias.
        """
        initialization = self._initialization
        samples = initialization.encoder_samples
        arx_model = self.config.arx_model
        has_delays = arx_model.history > 1
        coordinate_count = self.config.order + 4 if has_delays else 0
        projection = arx_model.to_encoder_matrix(arx_model.coordinates[:, :coordinate_count])
        whitening = projection @ compute_whitening(samples @ projection, MIN_WHITENING_REGULARIZATION).matrix
        has_hidden_layer = has_delays and len(self.problem.rows) >= SMALL_DATASET_ROW_COUNT
        return Correction(
            initialization.dynamics.encoder,
            samples.mean(axis=0),
            whitening,
            initialization.step_error,
            self.config.width // 2 if has_hidden_layer else 0,
            self.config.activation,
        )

    def _compute_prior_precision(self) -> float:
        scheduled = INITIAL_PRIOR_PRECISION * PRIOR_PRECISION_DECAY**self._step_count
        final = FINAL_NOISE_FREE_PRIOR_PRECISION if self._is_noise_free else FINAL_PRIOR_PRECISION
        return max(scheduled, final, self._min_prior_precision)

    def _select_window_steps(self) -> int:
        """Return the window length for the current step count.

        If each row gives the exact state, short windows are better conditioned. Otherwise windows must be
        longer than the transient from the error in their initial state.
        """
        horizon = self.problem.horizon
        if not self._is_noise_free:
            return horizon if self._step_count < 8 else 6 * horizon
        if self._step_count < 20:
            return min(2, horizon)
        return min(10, horizon) if self._step_count < 40 else horizon

    def _build_dynamics(self, parameters: np.ndarray) -> StateSpaceDynamics:
        step_parameters, encoder_parameters = np.split(parameters, [self.step_correction.parameter_count])
        return replace(
            self._initialization.dynamics,
            encoder=self.encoder_correction.build_network(encoder_parameters),
            step=self.step_correction.build_network(step_parameters),
        )

    def _update_windows(self, steps: int, residual_count: int) -> GaussNewtonWindows:
        """Return the current windows, after selecting new ones if the arguments have changed."""
        if self._windows is None or self._window_cache_key != (steps, residual_count):
            self._window_cache_key = (steps, residual_count)
            self._windows = self._select_windows(steps, residual_count)
        return self._windows

    def _select_windows(self, steps: int, residual_count: int) -> GaussNewtonWindows:
        """Select evenly spaced windows of at most `steps` steps, for about `residual_count` residuals."""
        problem = self.problem
        rows = problem.rows
        normalizer = problem.normalizer
        history = self.config.arx_model.history
        measured_count = self._measured_count
        parameter_count = len(self.parameters)
        usable_row_count = len(rows.find_window_indices(history, 1))
        residual_count = min(
            max(residual_count, 10 * parameter_count),
            MAX_JACOBIAN_SIZE // parameter_count,
            max(usable_row_count * measured_count, MIN_RESIDUAL_COUNT),
        )
        if history > 1 and not problem.settings.window:  # each window is only one sample for the encoder
            steps = min(steps, max(problem.horizon, residual_count // (measured_count * MIN_WINDOW_COUNT)))
        steps = min(steps, rows.median_length - history)
        window_count = -(-residual_count // (measured_count * steps))
        indices = rows.find_window_indices(history, steps)
        indices = indices[select_evenly_spaced(len(indices), window_count)]

        offsets = sample_drift_offsets(normalizer, self._rng, len(indices))
        encoder_inputs = rows.get_encoder_inputs(normalizer, indices, history)
        add_drift_offsets(encoder_inputs, offsets, history)
        states = rows.get_normalized_states(normalizer, indices, np.arange(steps + 1)) + offsets[:, None]
        states = states.swapaxes(0, 1)
        decoder = self._initialization.dynamics.decoder  # its rows are orthonormal
        return GaussNewtonWindows(
            encoder_inputs=encoder_inputs,
            inputs=rows.get_normalized_inputs(normalizer, indices, 1, steps).swapaxes(0, 1),
            states=states,
            targets=(states[1:] - decoder.bias) @ decoder.weight[:measured_count].T,
            overlap=max(1.0, len(indices) * steps / usable_row_count),
        )

    def _simulate_windows(self, parameters: np.ndarray) -> _Simulation:
        """Forecast the current windows with `parameters`."""
        windows = self._windows
        assert windows is not None
        dynamics = self._build_dynamics(parameters)
        with np.errstate(over="ignore", invalid="ignore"):
            trajectory = [dynamics.encoder(windows.encoder_inputs)]
            for inputs in windows.inputs:
                trajectory.append(dynamics.advance_state(trajectory[-1], inputs))
            latents = np.stack(trajectory)
            residuals = latents[1:, :, : self._measured_count] - windows.targets
            is_bounded = (np.abs(residuals) < DIVERGED_RESIDUAL).all(-1)
            is_bounded &= (np.abs(latents[1:]) < DIVERGED_LATENT).all(-1)
        # From the step at which a forecast diverges, its cost is constant and its gradient is zero.
        has_diverged = np.logical_or.accumulate(~is_bounded)
        latents[1:][has_diverged] = 0
        residuals[has_diverged] = DIVERGED_RESIDUAL
        return _Simulation(latents, residuals.ravel())

    def _compute_jacobian(self, latents: np.ndarray) -> np.ndarray:
        """Compute dr/dθ along `latents` from the sensitivities S = dz/dθ, with S' = (dz'/dz) S + dz'/dθ."""
        windows = self._windows
        assert windows is not None
        dynamics = self._build_dynamics(self.parameters)
        order = self.config.order
        parameter_count = len(self.parameters)
        encoder_start = self.step_correction.parameter_count
        jacobian = np.empty((*windows.targets.shape, parameter_count))

        def fill_chunk(chunk: slice) -> None:
            step_inputs = np.concatenate([latents[:-1, chunk], windows.inputs[:, chunk]], axis=-1)
            state_jacobians = dynamics.step.compute_jacobian(step_inputs)[..., :order]
            sensitivity = np.zeros((step_inputs.shape[1], order, parameter_count))
            self.encoder_correction.add_sensitivity(
                dynamics.encoder, windows.encoder_inputs[chunk], sensitivity[..., encoder_start:]
            )
            for step, inputs in enumerate(step_inputs):
                sensitivity = state_jacobians[step] @ sensitivity
                self.step_correction.add_sensitivity(dynamics.step, inputs, sensitivity[..., :encoder_start])
                jacobian[step, chunk] = sensitivity[:, : self._measured_count]

        window_count = latents.shape[1]
        chunk_count = np.clip(
            latents[0].size * parameter_count // MIN_SENSITIVITIES_PER_CHUNK, 1, MAX_CHUNK_COUNT
        )
        chunk_size = -(-window_count // chunk_count)
        chunks = [slice(start, start + chunk_size) for start in range(0, window_count, chunk_size)]
        list(map_in_parallel(fill_chunk, chunks))
        return jacobian.reshape(-1, parameter_count)


def _solve_damped_system(hessian: np.ndarray, damping: float, gradient: np.ndarray) -> np.ndarray:
    """Solve (`hessian` + `damping` I) x = `gradient`. Return NaN if the factorization fails."""
    try:
        factor = cho_factor(hessian + damping * np.eye(len(hessian)), check_finite=False)
    except LinAlgError:
        return np.full(len(hessian), np.nan)
    return cho_solve(factor, gradient, check_finite=False)
