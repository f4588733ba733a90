"""Training of a bilinear Koopman autoencoder, by backpropagation through time."""

import numpy as np
from torch import Tensor

from koopman_ros.models.bilinear_dynamics import BilinearDynamics
from koopman_ros.models.network_structure import BilinearTerm
from koopman_ros.models.residual_mlp import ResidualMlp
from koopman_ros.training.engine.problem import TrainingProblem
from koopman_ros.training.koopman.batches import ForecastBatch
from koopman_ros.training.koopman.learner import HiddenSizes, KoopmanLearner
from koopman_ros.training.koopman.scan import BilinearScan
from koopman_ros.training.linear.candidate_config import CandidateConfig
from koopman_ros.training.networks.distillation import DistillationSampler
from koopman_ros.training.networks.tensors import to_array
from koopman_ros.training.networks.weight_tying import SignedPermutation

RANK = 32  # the number of products in a step, and the width of the gate's hidden layer
LARGE_DATASET_RANK = 64


class BilinearLearner(KoopmanLearner):
    """A `KoopmanLearner` that also trains a `BilinearTerm`, which is initially zero."""

    can_skip_steps = False

    def __init__(
        self, problem: TrainingProblem, config: CandidateConfig, sampler: DistillationSampler
    ) -> None:
        super().__init__(problem, config, sampler)
        window_size, latent_size = self.input_network.base_weight.shape
        rank = LARGE_DATASET_RANK if self._has_cheap_steps else RANK
        gate_width = 3 * config.width // 4 if self._has_cheap_steps else RANK
        product_mirror = SignedPermutation.reverse_order(rank)
        gate = self._create_whitened_network(
            ResidualMlp(np.zeros((window_size, rank)), np.zeros(rank)),
            self._input_layout,
            output_scale=1.0,
            hidden_sizes=[gate_width] if self._lifts_inputs else [],
            initial_scale=1.0,
            output_mirror=product_mirror,
        )
        self.gate = self.add_module("gate", gate)
        projection = self.rng.standard_normal((latent_size, rank)) / np.sqrt(latent_size)
        self._projection = self.add_parameter("projection", projection)
        self._injection = self.add_parameter("injection", np.zeros((rank, latent_size)))
        if self._tying:
            self._tying.tie_parameter(self._projection, self._latent_mirror, product_mirror)
            self._tying.tie_parameter(self._injection, product_mirror, self._latent_mirror)

    def export(self) -> BilinearDynamics:
        """Return the current model."""
        selector = self._create_coordinate_selector()
        projection = selector.T @ to_array(self._projection)
        injection = to_array(self._compute_injection()) @ selector
        return BilinearDynamics.from_lifted(
            super().export(), BilinearTerm(self.gate.export(), projection, injection)
        )

    def _select_hidden_sizes(self) -> HiddenSizes:
        sizes = super()._select_hidden_sizes()
        if not self._has_cheap_steps:
            return sizes
        # The products take over the input network's hidden layers, and one of the decoder's.
        return sizes._replace(input_network=[], decoder=sizes.decoder[1:])

    def _compute_injection(self) -> Tensor:
        """Return Q, on the scale of the input network. That is zero in the unused coordinates."""
        return self._injection * self.input_network.output_scale

    def _scan_latents(self, batch: ForecastBatch, initial_latents: Tensor) -> Tensor:
        """Return z at every step, since the products need each."""
        windows = self._stack_input_windows(batch.horizon, batch.start_indices).transpose(0, 1).flatten(0, 1)
        shape = (batch.horizon, -1)
        return BilinearScan.apply(
            self._compute_log_eigenvalues().exp(),
            initial_latents,
            self.input_network(windows).unflatten(0, shape),
            self.gate(windows).unflatten(0, shape),
            self._projection,
            self._compute_injection(),
        )
