"""Gradient descent that starts from the weights of a trained model."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from koopman_ros.errors import KoopmanError
from koopman_ros.models.bilinear_dynamics import BilinearDynamics
from koopman_ros.models.dynamics import Dynamics
from koopman_ros.models.lifted_dynamics import LiftedDynamics
from koopman_ros.models.residual_mlp import ResidualMlp
from koopman_ros.models.state_space_dynamics import StateSpaceDynamics
from koopman_ros.training.engine.problem import TrainingProblem
from koopman_ros.training.linear.candidate_config import CandidateConfig
from koopman_ros.training.networks.gradient_learner import GradientLearner
from koopman_ros.training.networks.tensors import to_array
from koopman_ros.training.networks.trainable_mlp import (
    TensorLayer,
    TensorMlp,
    advance_state,
    rollout_bilinear,
)

BATCH_SIZE = 48  # windows
TARGETS_PER_WINDOW = 16  # randomly selected steps that are decoded


class _FineTunedMlp(nn.Module):
    """A `ResidualMlp` in which each array is its pretrained value plus a trainable offset.

    An offset is in units of `step_scale` times the RMS of its column. Weight decay acts on the offsets, so
    it regularizes towards the pretrained network.
    """

    def __init__(self, learner: GradientLearner, network: ResidualMlp, step_scale: float) -> None:
        super().__init__()
        self._activation = network.activation
        self._depth = len(network.hidden)
        self._pretrained = {name: learner.to_tensor(values) for name, values in network.to_arrays().items()}
        self._offset_scales = {
            name: step_scale * (values.square().sum(0) / max(len(values), 1)).sqrt()
            for name, values in self._pretrained.items()
        }
        self.offsets = nn.ParameterDict(
            {name: torch.zeros_like(values) for name, values in self._pretrained.items()}
        )

    def fuse_layers(self) -> TensorMlp:
        tensors = self._compute_tensors()
        hidden = [TensorLayer(tensors[f"weight{i}"], tensors[f"bias{i}"]) for i in range(self._depth)]
        return TensorMlp(tensors["weight"], tensors["bias"], hidden, tensors.get("readout"), self._activation)

    def export(self) -> ResidualMlp:
        arrays = {name: to_array(values) for name, values in self._compute_tensors().items()}
        return ResidualMlp.from_arrays(arrays, self._activation)

    def _compute_tensors(self) -> dict[str, Tensor]:
        return {
            name: values + self._offset_scales[name] * self.offsets[name]
            for name, values in self._pretrained.items()
        }


class _Poles(NamedTuple):
    complex_poles: Tensor  # (pairs, 2) real and imaginary parts
    real_poles: Tensor


class _LiftedRecurrence(nn.Module):
    """The trainable input network and eigenvalues of a `LiftedDynamics`."""

    def __init__(
        self, learner: GradientLearner, dynamics: LiftedDynamics, step_scale: float, horizon: int
    ) -> None:
        super().__init__()
        self._dynamics = dynamics
        self._is_stable = learner.problem.settings.stable
        self._pole_offset_scale = step_scale / horizon
        poles = np.vstack([dynamics.complex_poles, np.outer(dynamics.real_poles, [1, 0])])
        self._pretrained_poles = learner.to_tensor(poles)
        self.pole_offsets = nn.Parameter(torch.zeros_like(self._pretrained_poles).ravel())
        self.input_network = _FineTunedMlp(learner, dynamics.input_network, step_scale)
        # The products of a bilinear model keep their directions, and only their gate is tuned.
        term = dynamics.bilinear_term
        self.gate = _FineTunedMlp(learner, term.gate, step_scale) if term else None
        self._bilinear_matrices = [learner.to_tensor(matrix) for matrix in term[1:]] if term else []

    def prepare_inputs(self, inputs: np.ndarray) -> np.ndarray:
        """Rearrange inputs, (batch, history - 1 + steps, inputs), for `forward`, as (steps, batch, ...)."""
        return self._dynamics.stack_input_windows(inputs).swapaxes(0, 1)

    def forward(self, latent: Tensor, inputs: Tensor) -> list[Tensor]:
        """Return the latent state after each step."""
        input_network = self.input_network.fuse_layers()
        transposed_transition = self._build_transition_matrix().T
        input_terms = input_network(inputs.flatten(0, 1)).unflatten(0, inputs.shape[:2])
        if self.gate:
            gates = self.gate.fuse_layers()(inputs.flatten(0, 1)).unflatten(0, inputs.shape[:2])
            return rollout_bilinear(
                latent, input_terms, gates, lambda z: z @ transposed_transition, *self._bilinear_matrices
            )
        trajectory = []
        for input_term in input_terms:
            latent = torch.addmm(input_term, latent, transposed_transition)
            trajectory.append(latent)
        return trajectory

    def export(self, encoder: ResidualMlp, decoder: ResidualMlp) -> Dynamics:
        poles = self._compute_poles()
        dynamics = self._dynamics
        if self.gate and isinstance(dynamics, BilinearDynamics):
            dynamics = replace(dynamics, term=dynamics.term._replace(gate=self.gate.export()))
        return replace(
            dynamics,
            encoder=encoder,
            input_network=self.input_network.export(),
            decoder=decoder,
            complex_poles=to_array(poles.complex_poles),
            real_poles=to_array(poles.real_poles),
        )

    def _compute_poles(self) -> _Poles:
        poles = self._pretrained_poles + self._pole_offset_scale * self.pole_offsets.view(-1, 2)
        pair_count = len(self._dynamics.complex_poles)
        complex_poles = poles[:pair_count]
        real_poles = poles[pair_count:, 0]
        if self._is_stable:
            complex_poles = complex_poles / complex_poles.norm(dim=1, keepdim=True).clamp(min=1)
            real_poles = real_poles.clamp(-1, 1)
        return _Poles(complex_poles, real_poles)

    def _build_transition_matrix(self) -> Tensor:
        """Build the block-diagonal matrix A of the real modal form."""
        complex_poles, real_poles = self._compute_poles()
        pair_entries = torch.stack(
            [complex_poles[:, 1], torch.zeros_like(complex_poles[:, 1])], dim=1
        ).ravel()
        subdiagonal = torch.diag(torch.cat([pair_entries, torch.zeros_like(real_poles)])[:-1], -1)
        diagonal = torch.diag(torch.cat([complex_poles[:, 0].repeat_interleave(2), real_poles]))
        return diagonal + subdiagonal - subdiagonal.T


class _StateSpaceRecurrence(nn.Module):
    """The trainable step network of a `StateSpaceDynamics`."""

    def __init__(
        self, learner: GradientLearner, dynamics: StateSpaceDynamics, step_scale: float, horizon: int
    ) -> None:
        super().__init__()
        self._dynamics = dynamics
        # A change to this network accumulates over the horizon, so its offsets are smaller.
        self.step_network = _FineTunedMlp(learner, dynamics.step, step_scale / np.sqrt(horizon))

    def prepare_inputs(self, inputs: np.ndarray) -> np.ndarray:
        """Rearrange inputs, (batch, history - 1 + steps, inputs), for `forward`, as (steps, batch, ...)."""
        return inputs[:, self._dynamics.history - 1 :].swapaxes(0, 1)

    def forward(self, latent: Tensor, inputs: Tensor) -> list[Tensor]:
        """Return the latent state after each step."""
        step_network = self.step_network.fuse_layers()
        trajectory = []
        for step_inputs in inputs:
            latent = advance_state(step_network, latent, step_inputs, self._dynamics.continuous)
            trajectory.append(latent)
        return trajectory

    def export(self, encoder: ResidualMlp, decoder: ResidualMlp) -> Dynamics:
        return replace(self._dynamics, encoder=encoder, step=self.step_network.export(), decoder=decoder)


class FineTuningLearner(GradientLearner):
    """Minimizes the squared multi-step forecast error of a trained model, whose architecture is kept.

    A context encoder, if there is one, is frozen.

    Args:
        problem: The new data and the settings.
        config: Supplies the weight decay, and the ARX model whose loss normalizes the training loss.
        initial_dynamics: The trained `LiftedDynamics` or `StateSpaceDynamics`.
        step_scale: A factor on the size of every parameter update.

    Raises:
        KoopmanError: If `initial_dynamics` is of another class.
    """

    first_round_steps = 100

    def __init__(
        self, problem: TrainingProblem, config: CandidateConfig, initial_dynamics: Dynamics, step_scale: float
    ) -> None:
        super().__init__(problem, config)
        self._horizon = min(problem.settings.relift or problem.horizon, problem.horizon)
        self._recurrence: _LiftedRecurrence | _StateSpaceRecurrence
        if isinstance(initial_dynamics, LiftedDynamics):
            self._recurrence = _LiftedRecurrence(self, initial_dynamics, step_scale, self._horizon)
        elif isinstance(initial_dynamics, StateSpaceDynamics):
            self._recurrence = _StateSpaceRecurrence(self, initial_dynamics, step_scale, self._horizon)
        else:
            raise KoopmanError(
                f"cannot fine-tune dynamics of type '{initial_dynamics.type_tag}'; train a new model"
            )
        self.add_module("recurrence", self._recurrence)
        self._encoder = self.add_module("encoder", _FineTunedMlp(self, initial_dynamics.encoder, step_scale))
        self._decoder = self.add_module("decoder", _FineTunedMlp(self, initial_dynamics.decoder, step_scale))
        self._initial_dynamics = initial_dynamics
        self._window_indices = problem.batch_rows.find_window_indices(initial_dynamics.history, self._horizon)

    def compute_loss(self, progress: float) -> Tensor:
        """Compute the mean squared forecast error on a new batch, relative to the ARX model's loss."""
        rows = self.problem.batch_rows
        normalizer = self.problem.normalizer
        history = self._initial_dynamics.history
        batch_size = self.problem.settings.batch or BATCH_SIZE
        indices = self.rng.choice(self._window_indices, batch_size)
        latent = self._encode_history(rows.get_encoder_inputs(normalizer, indices, history))
        inputs = rows.get_normalized_inputs(normalizer, indices, history, self._horizon)
        trajectory = self._recurrence(latent, self.to_tensor(self._recurrence.prepare_inputs(inputs)))

        target_steps = self.rng.integers(self._horizon, size=(batch_size, TARGETS_PER_WINDOW))
        flat_indices = (target_steps * batch_size + np.arange(batch_size)[:, None]).ravel()
        decoder = self._decoder.fuse_layers()
        predictions = decoder(
            torch.cat(trajectory).index_select(0, torch.from_numpy(flat_indices).to(self.device))
        )
        targets = self.to_tensor(rows.get_normalized_states(normalizer, indices, target_steps + 1)).flatten(
            0, 1
        )
        return (predictions - targets).square().mean() / (self.config.arx_model.loss + 1e-30)

    def export(self) -> Dynamics:
        """Return the current model."""
        return self._recurrence.export(self._encoder.export(), self._decoder.export())

    def _encode_history(self, encoder_inputs: np.ndarray) -> Tensor:
        dynamics = self._initial_dynamics
        latent_offset = np.zeros(1)
        if isinstance(dynamics, StateSpaceDynamics) and dynamics.context_encoder:
            encoder_inputs, latent_offset = dynamics.encode_context(encoder_inputs)
        return self._encoder.fuse_layers()(self.to_tensor(encoder_inputs)) + self.to_tensor(latent_offset)
