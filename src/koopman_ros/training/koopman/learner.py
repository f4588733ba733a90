"""Training of a Koopman autoencoder.

Each complex mode c of z obeys c[k+1] = λ c[k] + d[k], where d is the input network's output. Only a sample of
each forecast's steps is decoded.
"""

from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from koopman_ros.models.lifted_dynamics import LiftedDynamics
from koopman_ros.models.normalizer import flatten_rows
from koopman_ros.models.residual_mlp import ResidualMlp
from koopman_ros.numerics.indexing import select_evenly_spaced
from koopman_ros.numerics.pca import compute_whitening
from koopman_ros.training.core.serialization import StateDict
from koopman_ros.training.engine.problem import TrainingProblem
from koopman_ros.training.koopman.batches import BatchShape, ForecastBatch
from koopman_ros.training.koopman.block_forecast import forecast_block_ends
from koopman_ros.training.koopman.scan import to_complex
from koopman_ros.training.linear.candidate_config import CandidateConfig
from koopman_ros.training.linear.modal import compute_modal_form
from koopman_ros.training.networks.batch_learner import BatchLearner
from koopman_ros.training.networks.device_rows import gather_rows
from koopman_ros.training.networks.distillation import DistillationSampler
from koopman_ros.training.networks.gradient_learner import Gradients
from koopman_ros.training.networks.losses import compute_robust_loss
from koopman_ros.training.networks.tensors import to_array
from koopman_ros.training.networks.trainable_mlp import TrainableMlp
from koopman_ros.training.networks.weight_tying import FeatureMirror, SignedPermutation, WeightTying

MAX_INPUT_WINDOW = 6  # rows of inputs that the input network reads
WHITENING_SAMPLE_COUNT = 4000
FORECAST_COUNT = 128  # in a batch
TARGET_COUNT = 16  # the steps of each forecast that are decoded
# Nearby steps have similar errors, so a learner that is limited by time gains more from further forecasts.
SPARSE_TARGET_COUNT = 7
# Its batch is mostly divided among the cores: further steps gain more than larger batches.
BATCH_DIVISION_EXPONENT = 0.75
ROBUST_LOSS_THRESHOLD = 0.5
LONG_HORIZON_FACTOR = 5
MIN_DECAY_RATE = 1e-6  # per step; keeps |λ| < 1 in float32
# Tied weights cannot start from the linear model, so they need a system that it forecasts poorly.
MIN_LINEAR_LOSS_FOR_TYING = 0.05
TIED_LEARNING_RATE_FACTOR = 2.0  # tying halves the gradient's variance, which allows larger steps
TIED_ROUND_FRACTION = 0.9  # the rest of each round learns the system's asymmetry


class FeatureLayout(NamedTuple):
    """A network's argument: rows of states, and then rows of inputs."""

    state_row_count: int
    input_row_count: int
    regularization: float  # of its whitening


class HiddenSizes(NamedTuple):
    """The sizes of each network's hidden layers."""

    encoder: list[int]
    input_network: list[int]
    decoder: list[int]


class InitialModes(NamedTuple):
    """One entry for each real eigenvalue and each conjugate pair."""

    eigenvalues: np.ndarray
    is_complex: np.ndarray
    is_new: np.ndarray  # absent from the least-squares model


class KoopmanLearner(BatchLearner[ForecastBatch]):
    """Trains the encoder, the input network, the eigenvalues and the decoder of a `LiftedDynamics`.

    Every mode is held as a complex number, so the networks use two real coordinates for each. `export`
    drops the imaginary coordinates of the real modes.

    Attributes:
        can_skip_steps: Whether `_scan_latents` accepts a stride above 1.
    """

    can_skip_steps = True

    def __init__(
        self, problem: TrainingProblem, config: CandidateConfig, sampler: DistillationSampler
    ) -> None:
        super().__init__(problem, config)
        settings = problem.settings
        arx_model = config.arx_model
        has_inputs = arx_model.input_count > 0
        self.sampler = sampler
        self.is_concurrent &= sampler.teacher is None  # the candidates share its pool
        self._history = arx_model.history
        horizon = min(settings.relift or problem.horizon, problem.horizon)

        # Some batches use a longer horizon, so that long forecasts stay in distribution for the decoder.
        # They are more frequent if the system is predictable enough for the ARX model to be accurate.
        long_horizon = horizon
        if not settings.relift:
            max_horizon = sampler.episode_length - self._history
            long_horizon = max(horizon, min(LONG_HORIZON_FACTOR * horizon, max_horizon))

        # A student of a large log gets cheaper steps. Its data is unlimited, so it needs no early stopping.
        is_large = config.is_compute_limited
        self._has_cheap_steps = is_large and not (settings.width or settings.depth)
        shape = self._select_batch_shape(horizon)
        self._batch_shape = shape.scale_to_horizon(horizon)
        self._long_batch_shape = shape.scale_to_horizon(long_horizon)
        self._long_horizon_interval = 3 if arx_model.loss < 0.02 else 48 if is_large else 16  # steps
        self.uses_all_time = is_large

        self._lifts_inputs = settings.lift_inputs and not settings.for_control and has_inputs
        self._input_window = min(MAX_INPUT_WINDOW, self._history) if self._lifts_inputs else 1
        self._history_layout = FeatureLayout(self._history, self._history - 1, regularization=1e-2)
        self._input_layout = FeatureLayout(0, self._input_window, regularization=1e-3)
        self._has_linear_decoder = settings.linear_decoder or settings.for_control
        self._tying: WeightTying | None = None
        is_nonlinear = arx_model.loss > MIN_LINEAR_LOSS_FOR_TYING and not self._has_linear_decoder
        if problem.symmetry and is_large and is_nonlinear:
            self._tying = WeightTying(self.module)
            self.learning_rate_factor = TIED_LEARNING_RATE_FACTOR
        linear = self._create_initial_model()

        modes = self._sample_initial_modes(linear)
        self._is_complex = modes.is_complex
        decay_rates = -np.log(np.abs(modes.eigenvalues).clip(1e-3))
        if settings.stable:
            decay_rates = decay_rates.clip(MIN_DECAY_RATE)
        self._initial_decay_rates = self.add_buffer("initial_decay_rates", decay_rates)
        self._initial_angles = self.add_buffer("initial_angles", np.angle(modes.eigenvalues))
        self._angle_scales = self.add_buffer("angle_scales", decay_rates.clip(0.01, 0.1) * modes.is_complex)
        self._log_decay_factors = self.add_parameter("log_decay_factors", np.zeros(len(decay_rates)))
        self._angle_offsets = self.add_parameter("angle_offsets", np.zeros(len(decay_rates)))
        # Alternate modes are even and odd under the mirror, so their eigenvalues need no tying.
        coordinates = np.arange(2 * len(decay_rates))
        self._latent_mirror = SignedPermutation(coordinates, (-1.0) ** (coordinates // 2))
        self._create_networks(linear, modes, decay_rates)

    def step(self, progress: float) -> None:
        """Take one optimizer step, and tie the weights if the system has a mirror symmetry."""
        super().step(progress)
        if self._tying and progress < TIED_ROUND_FRACTION:
            self._tying.project_parameters()

    def compute_gradients(self, progress: float) -> Gradients:
        """Return the gradient of a new batch and, with tied weights, of its mirror image."""
        gradients = super().compute_gradients(progress)
        if self._tying and progress < TIED_ROUND_FRACTION:
            return list(self._tying.project_tensors(cast(list[Tensor], gradients)))
        return gradients

    def prepare_step(self, progress: float) -> None:
        """Replace the teacher's simulated episodes if they are used up."""
        self.sampler.refresh_pool(self.rng)

    def sample_batch(self, progress: float) -> ForecastBatch:
        """Draw a batch. At regular intervals it has the long horizon."""
        shape = self._batch_shape if self.step_count % self._long_horizon_interval else self._long_batch_shape
        forecast_count = shape.forecast_count
        auxiliary_count = forecast_count // 4
        spacing = shape.target_spacing if self._has_cheap_steps else 1
        stride = spacing if self.can_skip_steps else 1
        horizon = shape.horizon // spacing * spacing
        start_indices = self.sampler.sample_window_indices(self.rng, forecast_count, self._history, horizon)
        if self._has_cheap_steps:  # few targets, so they are spread evenly from a random phase
            delays = self.rng.integers(spacing, size=forecast_count)
            start_indices += delays % stride  # the first block begins at the sampled row
            target_steps = np.arange(spacing, horizon + 1, spacing) - delays[:, None]
        else:
            target_steps = self.rng.integers(1, horizon + 1, (forecast_count, shape.target_count))
        return ForecastBatch(
            horizon=horizon,
            stride=stride,
            start_indices=torch.from_numpy(start_indices),
            target_steps=torch.from_numpy(target_steps),
            auxiliary_count=auxiliary_count,
            encoder_noise=self.sample_encoder_noise(
                forecast_count + auxiliary_count, len(self.encoder.base_weight)
            ),
        )

    def compute_batch_loss(self, batch: ForecastBatch) -> Tensor:
        """Compute the weighted sum of the forecast, reconstruction and linearity losses."""
        settings = self.problem.settings
        normalizer = self.problem.normalizer
        linear_loss = self.config.arx_model.loss
        rows = self.sampler.rows
        start_indices = batch.start_indices
        forecast_count = len(start_indices)
        auxiliary_count = batch.auxiliary_count
        auxiliary_indices = start_indices[:auxiliary_count]
        first_target_indices = auxiliary_indices + batch.target_steps[:auxiliary_count, 0]

        encoder_inputs = rows.get_encoder_inputs(
            torch.cat([start_indices, first_target_indices]), self._history
        )
        if batch.encoder_noise is not None:
            encoder_inputs += batch.encoder_noise
        encoded = self.encoder(encoder_inputs)
        latents = self._forecast_latents(batch, encoded[:forecast_count])

        decoded = self.decoder(torch.cat([latents.flatten(0, 1), encoded[:auxiliary_count]]))
        future_states = rows.get_normalized_states(start_indices, batch.target_steps)
        initial_states = rows.get_normalized_states(auxiliary_indices, start_indices.new_zeros(1))
        squared_errors = (decoded - torch.cat([future_states.flatten(0, 1), initial_states[:, 0]])).square()
        forecast_errors = squared_errors[:-auxiliary_count]
        auxiliary_loss = settings.reconstruction_weight * squared_errors[-auxiliary_count:].mean()

        # With anchored channels, the encodings of two rows have different origins and cannot be compared.
        if not normalizer.scale[normalizer.anchored_indices].any():
            variance = encoded.detach().var(0).sum() + 1e-12
            latent_errors = latents[:auxiliary_count, 0] - encoded[forecast_count:]
            linearity_loss = latent_errors.square().sum() / auxiliary_count / variance
            auxiliary_loss = (
                auxiliary_loss + settings.linearity_weight * min(linear_loss, 1.0) * linearity_loss
            )
        if settings.loss == "robust" and self.decoder.readout is not None:
            forecast_loss = compute_robust_loss(forecast_errors, ROBUST_LOSS_THRESHOLD)
            return forecast_loss + auxiliary_loss / (forecast_errors.mean().detach() + 1e-30)
        return (forecast_errors.mean() + auxiliary_loss) / (linear_loss + 1e-30)

    def export(self) -> LiftedDynamics:
        """Return the current model in real modal form: the conjugate pairs first, then the real modes."""
        is_complex = self._is_complex
        eigenvalues = to_array(self._compute_log_eigenvalues().exp())
        selector = self._create_coordinate_selector()
        return LiftedDynamics(
            encoder=self.encoder.export().transform_output(selector),
            input_network=self.input_network.export().transform_output(selector),
            decoder=self.decoder.export().transform_input(selector.T),
            complex_poles=np.stack([eigenvalues.real, eigenvalues.imag], axis=-1)[is_complex],
            real_poles=eigenvalues[~is_complex].real,
            history=self._history,
            input_window=self._input_window,
        )

    def state_dict(self) -> StateDict:
        """Extend the base class's state with the state of the sampler."""
        return super().state_dict() | {"sampler": self.sampler.state_dict()}

    def load_state_dict(self, state: StateDict) -> None:
        """Restore the result of `state_dict`."""
        super().load_state_dict(state)
        self.sampler.load_state_dict(state["sampler"])

    def _select_batch_shape(self, horizon: int) -> BatchShape:
        plan = self.compute_plan
        forecast_count = FORECAST_COUNT * plan.batch_scale
        if self._has_cheap_steps and self.device.type == "cpu":
            core_count = plan.worker_count * self.problem.process_group.size
            forecast_count = round(forecast_count / core_count**BATCH_DIVISION_EXPONENT)
        target_count = SPARSE_TARGET_COUNT if self._has_cheap_steps else TARGET_COUNT
        return BatchShape(horizon, self.problem.settings.batch or forecast_count, target_count)

    def _create_coordinate_selector(self) -> np.ndarray:
        """Return the matrix from the networks' coordinates to those of the exported model."""
        is_complex = self._is_complex
        coordinates = np.arange(2 * len(is_complex)).reshape(-1, 2)
        exported_coordinates = np.concatenate([coordinates[is_complex].ravel(), coordinates[~is_complex, 0]])
        return np.eye(coordinates.size, dtype=np.float32)[:, exported_coordinates]

    def _create_initial_model(self) -> LiftedDynamics:
        """Return the linear model in modal form or, for tied weights, a model of order zero."""
        config = self.config
        arx_model = config.arx_model
        if not self._tying:
            order = min(
                config.order,
                max(arx_model.component_count, config.order // 4),
                arx_model.coordinates.shape[1],
            )
            return compute_modal_form(arx_model, order, self.problem.settings.is_stable, self._input_window)
        state_count = len(arx_model.axes)
        feature_count = self._history * state_count + (self._history - 1) * arx_model.input_count
        return LiftedDynamics(
            encoder=ResidualMlp(np.zeros((feature_count, 0)), np.zeros(0)),
            input_network=ResidualMlp(np.zeros((self._input_window * arx_model.input_count, 0)), np.zeros(0)),
            decoder=ResidualMlp(
                np.zeros((0, state_count)), FeatureMirror.from_problem(self.problem, 1, 0).center
            ),
            complex_poles=np.zeros((0, 2)),
            real_poles=np.zeros(0),
            history=self._history,
            input_window=self._input_window,
        )

    def _sample_initial_modes(self, linear: LiftedDynamics) -> InitialModes:
        """Extend the modes of `linear` to `config.order` with random ones, ordered from slow to fast."""
        new_pair_count, new_real_count = divmod(self.config.order - linear.order, 2)
        decay_rates = np.geomspace(0.5 / self.problem.horizon, 1, new_pair_count)
        new_pairs = np.exp(-decay_rates + 1j * self.rng.random(new_pair_count) * decay_rates.clip(0.1, 0.5))
        groups = [linear.complex_poles @ [1, 1j], linear.real_poles, new_pairs, np.full(new_real_count, 0.9)]
        group_sizes = [len(group) for group in groups]
        return InitialModes(
            eigenvalues=np.concatenate(groups),
            is_complex=np.repeat([True, False, True, False], group_sizes),
            is_new=np.repeat([False, False, True, True], group_sizes),
        )

    def _select_hidden_sizes(self) -> HiddenSizes:
        width = self.config.width
        layers = [width] * self.config.depth
        if not self._has_cheap_steps:
            return HiddenSizes(encoder=layers[:2], input_network=layers[:2], decoder=layers)
        # The encoder runs once in a forecast, and the input network in every step.
        input_size = self._input_window * self.config.arx_model.input_count
        input_layers = [int(np.clip(input_size, width // 2, width)), width // 2]
        return HiddenSizes(encoder=layers[:3], input_network=input_layers, decoder=layers)

    def _create_networks(self, linear: LiftedDynamics, modes: InitialModes, decay_rates: np.ndarray) -> None:
        """Create networks that initially equal `linear` on its modes, and are random on the new ones."""
        normalizer = self.problem.normalizer
        is_used = np.stack([np.ones_like(modes.is_complex), modes.is_complex], axis=-1).ravel()
        is_new = np.repeat(modes.is_new, 2)
        embedding = np.eye(len(is_new))[is_used & ~is_new]
        linear_error = min(np.sqrt(self.config.arx_model.loss), 1.0)
        latent_scales = np.where(is_new, 1.0, linear_error * 0.3) * is_used
        # White noise of this size gives a mode unit variance in steady state.
        input_gains = np.repeat(np.sqrt(1 - np.exp(-2 * decay_rates.clip(0.005))), 2)
        sizes = self._select_hidden_sizes()
        decoder_scales = np.minimum(linear_error, normalizer.std * normalizer.inverse_scale)
        if self._tying:
            state_mirror = FeatureMirror.from_problem(self.problem, 1, 0)
            decoder_scales = state_mirror.symmetrize_scale(decoder_scales)

        encoder = self._create_whitened_network(
            linear.encoder.transform_output(embedding),
            self._history_layout,
            latent_scales,
            sizes.encoder,
            1.0 * is_new,
            self._latent_mirror,
        )
        input_network = self._create_whitened_network(
            linear.input_network.transform_output(embedding),
            self._input_layout,
            latent_scales * input_gains / 2,
            sizes.input_network if self._lifts_inputs else [],
            1.0 * is_new,
            self._latent_mirror,
        )
        decoder = TrainableMlp(
            self,
            linear.decoder.transform_input(embedding.T),
            None,
            decoder_scales,
            [] if self._has_linear_decoder else sizes.decoder,
        )
        if self._tying:
            self._tying.tie_network(decoder, self._latent_mirror, state_mirror.permutation)
        self.encoder = self.add_module("encoder", encoder)
        self.input_network = self.add_module("input_network", input_network)
        self.decoder = self.add_module("decoder", decoder)

    def _create_whitened_network(
        self,
        base_map: ResidualMlp,
        layout: FeatureLayout,
        output_scale: np.ndarray | float,
        hidden_sizes: list[int],
        initial_scale: np.ndarray | float,
        output_mirror: SignedPermutation,
    ) -> TrainableMlp:
        """Create a `TrainableMlp` on the features of `layout`, and add it to any weight tying."""
        rows = self.problem.rows
        normalizer = self.problem.normalizer
        indices = rows.find_window_indices(self._history, 1)
        indices = indices[select_evenly_spaced(len(indices), WHITENING_SAMPLE_COUNT)]
        if layout.state_row_count:
            samples = rows.get_encoder_inputs(normalizer, indices, layout.state_row_count)
        else:
            samples = flatten_rows(rows.get_normalized_inputs(normalizer, indices, layout.input_row_count, 1))
        mirror = FeatureMirror.from_problem(self.problem, *layout[:2]) if self._tying else None
        whiten = mirror.compute_whitening if mirror else compute_whitening
        whitening = whiten(samples, layout.regularization)
        network = TrainableMlp(
            self, base_map, whitening, output_scale, hidden_sizes, initial_scale=initial_scale
        )
        if self._tying and mirror:
            self._tying.tie_network(network, mirror.permutation, output_mirror)
        return network

    def _compute_log_eigenvalues(self) -> Tensor:
        decay_rates = self._initial_decay_rates * self._log_decay_factors.exp()
        if self.problem.settings.stable:
            decay_rates = decay_rates.clamp(min=MIN_DECAY_RATE)
        return torch.complex(-decay_rates, self._initial_angles + self._angle_offsets * self._angle_scales)

    def _stack_input_windows(self, horizon: int, start_indices: Tensor) -> Tensor:
        """Return the arguments of the input network, (forecasts, horizon, features)."""
        inputs = self.sampler.rows.get_normalized_inputs(start_indices, self._input_window, horizon)
        return inputs.unfold(1, self._input_window, 1).transpose(2, 3).flatten(2)

    def _scan_latents(self, batch: ForecastBatch, initial_latents: Tensor) -> Tensor:
        """Return z at each step that can be a target, (horizon / stride, forecasts, coordinates)."""
        delays = -batch.target_steps[:, 0] % batch.stride
        windows = self._stack_input_windows(batch.horizon, batch.start_indices - delays)
        return forecast_block_ends(
            self.input_network,
            self._compute_log_eigenvalues(),
            initial_latents,
            windows.unflatten(1, (-1, batch.stride)).transpose(0, 1).contiguous(),
            delays,
        )

    def _forecast_latents(self, batch: ForecastBatch, initial_latents: Tensor) -> Tensor:
        """Return z at the target steps, (forecasts, targets, coordinates)."""
        if self.config.arx_model.input_count:
            trajectory = self._scan_latents(batch, initial_latents)
            forecast_count = len(initial_latents)
            forecast_indices = torch.arange(forecast_count, device=self.device)[:, None]
            step_indices = (batch.target_steps - 1) // batch.stride
            return gather_rows(trajectory.flatten(0, 1), step_indices * forecast_count + forecast_indices)
        # Without inputs, z[k] is λ^k z[0] plus a response to the bias of d, which all forecasts share.
        first_forecast = replace(
            batch, start_indices=batch.start_indices[:1], target_steps=batch.target_steps[:1]
        )
        response = self._scan_latents(first_forecast, torch.zeros_like(initial_latents[:1]))[:, 0]
        steps = torch.arange(1, batch.horizon + 1, device=self.device)[:, None]
        powers = torch.view_as_real((steps * self._compute_log_eigenvalues()).exp()).flatten(1)
        modes = torch.addcmul(
            to_complex(gather_rows(response, batch.target_steps - 1)),
            to_complex(gather_rows(powers, batch.target_steps - 1)),
            to_complex(initial_latents)[:, None],
        )
        return torch.view_as_real(modes).flatten(2)
