"""Training of a neural state-space model by backpropagation through time."""

import math
from dataclasses import dataclass, replace
from threading import Lock
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from koopman_ros.models.residual_mlp import ResidualMlp
from koopman_ros.models.state_space_dynamics import StateSpaceDynamics
from koopman_ros.training.core.serialization import StateDict
from koopman_ros.training.engine.problem import TrainingProblem
from koopman_ros.training.linear.candidate_config import CandidateConfig
from koopman_ros.training.linear.continuous_time import to_continuous_time
from koopman_ros.training.linear.drift_augmentation import sample_drift_offsets
from koopman_ros.training.networks.batch_learner import BatchLearner
from koopman_ros.training.networks.distillation import DistillationSampler
from koopman_ros.training.networks.losses import compute_robust_loss
from koopman_ros.training.networks.tensors import load_tensor, to_array
from koopman_ros.training.networks.trainable_mlp import TensorMlp, TrainableMlp, advance_state
from koopman_ros.training.neural.context import ROLLOUT_STEP_COUNT, ContextCodes, can_learn_context
from koopman_ros.training.neural.context_encoder import (
    RESIDUAL_COUNT,
    ROLLOUT_COUNT,
    ContextRollouts,
    TrainableContextEncoder,
)
from koopman_ros.training.neural.initialization import LinearInitialization, compute_initialization

ROWS_PER_BATCH = 1536  # windows times steps
INITIAL_WINDOW_STEPS = 4  # with fewer, the unmeasured latent coordinates can become unstable
MAX_ENCODER_WIDTH = 64
ROBUST_LOSS_THRESHOLD = 0.05
CONTEXT_EVALUATION_INTERVAL = 25  # steps
COMPUTE_LIMITED_LEARNING_RATE_FACTOR = 1.7


class _Networks(NamedTuple):
    encoder: TrainableMlp
    step: TrainableMlp
    decoder: TrainableMlp


@dataclass(frozen=True)
class WindowBatch:
    """The random draws of one step."""

    steps: int
    indices: Tensor  # (batch,) the row at which each forecast starts
    drift_offsets: Tensor  # (batch, states), normalized
    encoder_noise: Tensor | None  # (batch, features)
    code_indices: Tensor | None  # (batch,), if the context codes are enabled
    context_window_indices: Tensor | None = None  # the context encoder's batch, if it is being trained


class _EncodedWindows(NamedTuple):
    step_network: TensorMlp  # including the bias of the reflected windows
    initial_latents: Tensor  # (batch, order)
    inputs: Tensor  # (steps, batch, inputs), normalized
    states: Tensor  # (steps + 1, batch, states), normalized


class NeuralLearner(BatchLearner[WindowBatch]):
    """Minimizes the multi-step forecast error of an encoder, a step network and a decoder.

    Args:
        problem: The data and the settings. With a symmetry, every second window is reflected.
        config: The initialization and the architecture.
        train_context_encoder: If False, context codes may still be trained, but the exported model
            forecasts with the mean context.
    """

    def __init__(
        self, problem: TrainingProblem, config: CandidateConfig, train_context_encoder: bool = True
    ) -> None:
        super().__init__(problem, config)
        initialization = compute_initialization(problem, config)
        self.sampler = DistillationSampler(problem)
        if config.is_compute_limited:
            self.learning_rate_factor = COMPUTE_LIMITED_LEARNING_RATE_FACTOR
        self._history = config.arx_model.history
        self._is_continuous = problem.settings.continuous
        # This bias applies only to reflected windows, so an approximate symmetry does not bias the model.
        self._reflection_bias = self.add_parameter("reflection_bias", np.zeros((1, config.width)))
        # A moving average of each state's squared error. It differs between ranks, so it is not a buffer.
        self._error_variances = self.to_tensor(np.zeros(len(problem.normalizer.mean)))
        self._error_variance_lock = Lock()  # every worker thread updates the average

        self.context_codes: ContextCodes | None = None
        self.context_encoder: TrainableContextEncoder | None = None
        if can_learn_context(problem, config.arx_model):
            self.context_codes = self.add_module(
                "context_codes", ContextCodes(self, initialization.step_error)
            )
            if train_context_encoder:
                context_encoder = TrainableContextEncoder(self, self._limit_window_steps(ROLLOUT_STEP_COUNT))
                self.context_encoder = self.add_module("context_encoder", context_encoder)

        if problem.settings.least_squares_start:
            networks = self._create_residual_networks(initialization)
        else:
            networks = self._create_random_networks(initialization.dynamics)
        self.encoder = self.add_module("encoder", networks.encoder)
        self.step_network = self.add_module("step_network", networks.step)
        self.decoder = self.add_module("decoder", networks.decoder)

    @torch.no_grad()
    def prepare_step(self, progress: float) -> None:
        """Periodically evaluate the context codes, and simulate new data for their encoder."""
        codes = self.context_codes
        if not (codes and codes.is_enabled):
            return
        if self.step_count % CONTEXT_EVALUATION_INTERVAL == 0:
            batch = self.move_batch(self._sample_training_windows(progress))
            errors_without_codes = self._compute_errors(replace(batch, code_indices=None))
            codes.evaluate_benefit(self.step_count, self._compute_errors(batch), errors_without_codes)
        if codes.is_beneficial and self.context_encoder:
            if self.context_encoder.needs_new_rollouts:
                residuals = self._compute_errors(self.move_batch(self._sample_windows(RESIDUAL_COUNT, 1)))[1]
                self.context_encoder.set_rollouts(self._simulate_rollouts(codes), residuals, self.rng)
            self.context_encoder.batch_count += 1

    def sample_batch(self, progress: float) -> WindowBatch:
        """Draw logged windows and, if the context encoder is being trained, simulated histories."""
        batch = self._sample_training_windows(progress)
        if not (self.context_codes and self.context_codes.is_beneficial and self.context_encoder):
            return batch
        window_indices = self.context_encoder.sample_window_indices(self.rng, self.step_count)
        return replace(batch, context_window_indices=window_indices)

    def compute_batch_loss(self, batch: WindowBatch) -> Tensor:
        """Compute the forecast loss, plus the context encoder's loss if it is being trained."""
        squared_errors = self._compute_errors(batch).flatten(0, 1).square()
        if self.problem.settings.loss == "robust":
            loss = compute_robust_loss(self._balance_channels(squared_errors), ROBUST_LOSS_THRESHOLD)
        else:
            loss = squared_errors.mean()
        if self.context_encoder and batch.context_window_indices is not None:
            return loss + self.context_encoder.compute_loss(batch.context_window_indices)
        return loss

    def export(self) -> StateSpaceDynamics:
        """Return the current model, with a context if the codes are enabled and their encoder is trained."""
        # A step network that was trained in bfloat16 is as accurate when rounded to it, and faster to serve.
        dynamics = StateSpaceDynamics(
            encoder=self.encoder.export(),
            step=self.step_network.export(self.compute_dtype),
            decoder=self.decoder.export(),
            history=self._history,
            continuous=self._is_continuous,
        )
        codes = self.context_codes
        if not (codes and codes.is_enabled and self.context_encoder and self.context_encoder.batch_count):
            return dynamics
        return replace(
            codes.augment_dynamics(dynamics, self.compute_dtype),
            history=self.problem.validation.max_history,
            context_encoder=self.context_encoder.network.export(),
        )

    def state_dict(self) -> StateDict:
        """Extend the base class's state with the error statistics and the state of context learning."""
        state = super().state_dict()
        state["error_variances"] = to_array(self._error_variances)
        if self.context_codes:
            state["context_codes"] = self.context_codes.get_training_state()
        if self.context_encoder:
            state["context_encoder"] = self.context_encoder.get_training_state()
        return state

    def load_state_dict(self, state: StateDict) -> None:
        """Restore the result of `state_dict`."""
        super().load_state_dict(state)
        load_tensor(self._error_variances, state["error_variances"])
        if self.context_codes:
            self.context_codes.load_training_state(state["context_codes"])
        if self.context_encoder:
            self.context_encoder.load_training_state(state["context_encoder"])

    def _create_residual_networks(self, initialization: LinearInitialization) -> _Networks:
        """Create networks that initially equal the least-squares model."""
        config = self.config
        linear = initialization.dynamics
        encoder = TrainableMlp(
            self,
            linear.encoder,
            initialization.encoder_samples,
            initialization.step_error,
            [min(config.width, MAX_ENCODER_WIDTH)],
            initial_scale=1.0 * initialization.is_unused,
        )
        step = TrainableMlp(
            self,
            to_continuous_time(linear).step if self._is_continuous else linear.step,
            initialization.step_samples,
            initialization.step_error,
            [config.width] * config.depth,
            initial_scale=0.3 * initialization.is_unused,
        )
        # A nonlinear decoder helps only if the latent state is too small to contain the measured states.
        decoder = TrainableMlp(
            self,
            linear.decoder,
            initialization.step_samples[:, : config.order],
            initialization.decoder_error,
            [config.width] if initialization.is_reduced else [],
        )
        return _Networks(encoder, step, decoder)

    def _create_random_networks(self, linear: StateSpaceDynamics) -> _Networks:
        """Create randomly initialized networks with the shapes of `linear`. The step initially holds z."""
        hidden_sizes = [self.config.width] * self.config.depth
        zero_encoder = ResidualMlp(0 * linear.encoder.weight, 0 * linear.encoder.bias)
        hold_step = ResidualMlp(
            np.eye(*linear.step.weight.shape) * (not self._is_continuous), 0 * linear.step.bias
        )
        zero_decoder = ResidualMlp(0 * linear.decoder.weight, 0 * linear.decoder.bias)
        return _Networks(
            encoder=TrainableMlp(self, zero_encoder, None, 1.0, hidden_sizes, initial_scale=1.0),
            step=TrainableMlp(self, hold_step, None, 0.1, hidden_sizes),
            decoder=TrainableMlp(self, zero_decoder, None, 1.0, hidden_sizes, initial_scale=1.0),
        )

    def _sample_training_windows(self, progress: float) -> WindowBatch:
        settings = self.problem.settings
        steps = self._limit_window_steps(settings.window or self._select_window_steps(progress))
        default_count = max(16, ROWS_PER_BATCH // steps // 16 * 16) * self.compute_plan.batch_scale
        return self._sample_windows(settings.batch or default_count, steps)

    def _sample_windows(self, count: int, steps: int) -> WindowBatch:
        """Draw `count` windows of `steps` steps, and their augmentation."""
        indices = self.sampler.sample_window_indices(self.rng, count, self._history, steps)
        drift_offsets = sample_drift_offsets(self.problem.normalizer, self.rng, count)
        codes = self.context_codes
        return WindowBatch(
            steps=steps,
            indices=torch.from_numpy(indices),
            drift_offsets=torch.from_numpy(drift_offsets.astype(np.float32)),
            encoder_noise=self.sample_encoder_noise(count, len(self.encoder.base_weight)),
            code_indices=codes.find_code_indices(indices) if codes and codes.is_enabled else None,
        )

    def _encode_windows(self, batch: WindowBatch) -> _EncodedWindows:
        """Gather and augment the windows of `batch`, and encode their histories."""
        rows = self.sampler.rows
        history = self._history
        newest_index = history - 1
        step_network = self.step_network.fuse_layers(self.compute_dtype)
        windows = rows.get_windows(batch.indices + batch.steps, history + batch.steps, 0)
        if self.problem.symmetry:
            rows.reflect_alternate_windows(windows)
            is_reflected = torch.arange(len(batch.indices), device=self.device)[:, None] % 2 == 0
            step_network = step_network.add_bias(is_reflected * self._reflection_bias)
        states = rows.normalizer.normalize_states(windows.states, windows.states[:, newest_index]).float()
        states += batch.drift_offsets[:, None]
        inputs = rows.normalizer.normalize_inputs(windows.inputs).float()
        encoder_inputs = torch.cat([states[:, :history].flatten(1), inputs[:, :newest_index].flatten(1)], 1)
        if batch.encoder_noise is not None:
            encoder_inputs += batch.encoder_noise
        return _EncodedWindows(
            step_network=step_network,
            initial_latents=self.encoder(encoder_inputs),
            inputs=inputs[:, newest_index:].swapaxes(0, 1),
            states=states[:, newest_index:].swapaxes(0, 1),
        )

    def _forecast_windows(self, windows: _EncodedWindows, contexts: Tensor | None) -> Tensor:
        """Return the normalized reconstruction and forecast, (steps + 1, batch, states)."""
        step_network = windows.step_network
        if self.context_codes and contexts is not None:
            step_network = self.context_codes.condition_network(step_network, contexts)
        trajectory = [windows.initial_latents]
        for inputs in windows.inputs:
            trajectory.append(advance_state(step_network, trajectory[-1], inputs, self._is_continuous))
        decoder = self.decoder.fuse_layers(self.compute_dtype)
        return decoder(torch.cat(trajectory)).unflatten(0, (len(trajectory), -1))

    def _compute_errors(self, batch: WindowBatch) -> Tensor:
        """Return the normalized errors of the reconstruction and the forecast, (steps + 1, batch, states)."""
        windows = self._encode_windows(batch)
        contexts = None
        if self.context_codes and batch.code_indices is not None:
            contexts = self.context_codes.look_up_codes(batch.code_indices)
        return self._forecast_windows(windows, contexts) - windows.states

    def _simulate_rollouts(self, codes: ContextCodes) -> ContextRollouts:
        """Simulate the current model under logged inputs and random contexts."""
        batch = self._sample_windows(ROLLOUT_COUNT, self._limit_window_steps(ROLLOUT_STEP_COUNT))
        windows = self._encode_windows(self.move_batch(batch))
        contexts = codes.sample_contexts(ROLLOUT_COUNT, self.rng)
        states = self._forecast_windows(windows, contexts)
        return ContextRollouts(states.swapaxes(0, 1), windows.inputs.swapaxes(0, 1), contexts)

    def _select_window_steps(self, progress: float) -> int:
        """Return the window length, which increases linearly over a round.

        Short windows give more independent samples per batch. Longer ones train the model to correct its own
        accumulated errors.
        """
        horizon = max(2, self.problem.horizon)
        final_steps = min(horizon, max(2 * INITIAL_WINDOW_STEPS, math.sqrt(3 * horizon)))
        return round(min(INITIAL_WINDOW_STEPS, final_steps) * (1 - progress) + final_steps * progress)

    def _limit_window_steps(self, steps: int) -> int:
        """Limit `steps` so that a window fits in an episode of median length."""
        return min(steps, self.problem.rows.median_length - self._history)

    def _balance_channels(self, squared_errors: Tensor) -> Tensor:
        """Divide `squared_errors`, (rows, states), by each state's recent RMS error.

        Small errors in well-predicted states, such as positions, cause large errors later in a forecast.
        """
        batch_variances = squared_errors.detach().mean(0).nan_to_num(0, 0)
        with self._error_variance_lock:
            variances = self._error_variances.lerp_(batch_variances, 0.02).clone()
        return squared_errors * (variances + 0.01 * variances.mean() + 1e-30).rsqrt()
