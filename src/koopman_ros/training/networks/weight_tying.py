"""Weight tying that makes a model equivariant: the forecast of a mirrored window is the mirrored forecast.

The mirror acts on each layer as a signed permutation P. A weight matrix is equivariant if W = P_in W P_out,
and (W + P_in W P_out) / 2 is the nearest such matrix. At equivariant weights, the same projection of a
batch's gradient gives the mean gradient of the batch and its mirror image, which doubles the batch for free.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from koopman_ros.models.normalizer import invert_scale
from koopman_ros.numerics.pca import Whitening, compute_whitening
from koopman_ros.training.engine.flat_tensors import flatten_tensors, unflatten_tensors
from koopman_ros.training.engine.problem import TrainingProblem
from koopman_ros.training.networks.trainable_mlp import TrainableMlp


class SignedPermutation(NamedTuple):
    """The map x -> x[..., indices] * signs, which must be its own inverse."""

    indices: np.ndarray
    signs: np.ndarray

    @classmethod
    def reverse_order(cls, size: int) -> Self:
        """Return the map that swaps hidden units in pairs, which commutes with any activation."""
        return cls(np.arange(size)[::-1], np.ones(size))


@dataclass(frozen=True)
class FeatureMirror:
    """The mirror on normalized rows x, which is `permutation` in the coordinates (x - center) * gain.

    The center and the gain undo the differences between the logged means and scales of paired channels.
    """

    permutation: SignedPermutation
    center: np.ndarray
    gain: np.ndarray

    @classmethod
    def from_problem(cls, problem: TrainingProblem, state_row_count: int, input_row_count: int) -> Self:
        """Create the mirror of features that consist of rows of states, and then rows of inputs."""
        assert problem.symmetry
        normalizer = problem.normalizer

        def tile_rows(state_values: np.ndarray, input_values: np.ndarray) -> np.ndarray:
            return np.append(np.tile(state_values, state_row_count), np.tile(input_values, input_row_count))

        state_mean = normalizer.mean.copy()
        state_mean[normalizer.drifting_indices] = 0  # these are relative to the newest row
        mean = tile_rows(state_mean, normalizer.input_mean)
        scale = tile_rows(normalizer.scale, normalizer.input_scale)
        state_numbers, input_numbers = np.split(
            1.0 + np.arange(len(mean)), [state_row_count * len(state_mean)]
        )
        reflected_rows = problem.symmetry.reflect(
            state_numbers.reshape(state_row_count, len(state_mean)),
            input_numbers.reshape(input_row_count, len(normalizer.input_mean)),
        )
        signed_numbers = np.append(*reflected_rows)
        indices = np.abs(signed_numbers).astype(int) - 1
        signs = np.sign(signed_numbers)
        return cls(
            SignedPermutation(indices, signs),
            center=(signs * mean[indices] - mean) / 2 * invert_scale(scale),
            gain=2 * scale * invert_scale(scale + scale[indices]),
        )

    def compute_whitening(self, samples: np.ndarray, regularization: float) -> Whitening:
        """Return the ZCA whitening of `samples` and their images, after which the mirror is `permutation`."""
        indices, signs = self.permutation
        centered = (samples - self.center) * self.gain
        both = np.vstack([centered, centered[:, indices] * signs])
        mean, matrix = compute_whitening(both, regularization, max_count=len(indices))
        axes = matrix / np.linalg.norm(matrix, axis=0)
        return Whitening(self.center + mean * invert_scale(self.gain), self.gain[:, None] * matrix @ axes.T)

    def symmetrize_scale(self, scale: np.ndarray) -> np.ndarray:
        """Return s near `scale`, such that the mirror on `center` + s g is `permutation` on g."""
        return (scale + scale[self.permutation.indices]) / 2 * invert_scale(self.gain)


class WeightTying:
    """Projects the parameters of `module`, or their gradients, in one flat vector."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._permutations: dict[Tensor, SignedPermutation] = {}  # of each flattened parameter

    def tie_parameter(self, parameter: Tensor, *axis_permutations: SignedPermutation) -> None:
        """Add `parameter`, on whose axes the mirror acts as `axis_permutations`."""
        indices = np.zeros((), int)
        signs = np.ones(())
        for axis in axis_permutations:
            indices = np.add.outer(indices * len(axis.indices), axis.indices)
            signs = np.multiply.outer(signs, axis.signs)
        self._permutations[parameter] = SignedPermutation(indices.ravel(), signs.ravel())

    def tie_network(
        self, network: TrainableMlp, inputs: SignedPermutation, outputs: SignedPermutation
    ) -> None:
        """Add the parameters of `network`, given the mirror on its whitened inputs and unscaled outputs."""
        self.tie_parameter(network.weight, inputs, outputs)
        self.tie_parameter(network.bias, outputs)
        for weight, bias in zip(network.hidden_weights, network.hidden_biases, strict=True):
            hidden = SignedPermutation.reverse_order(len(bias))
            self.tie_parameter(weight, inputs, hidden)
            self.tie_parameter(bias, hidden)
            inputs = hidden
        if network.readout is not None:
            self.tie_parameter(network.readout, inputs, outputs)

    @torch.no_grad()
    def project_tensors(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Return the mean of `tensors`, one for each parameter, and their mirror images."""
        indices, signs = self._flat_permutation
        values = flatten_tensors(tensors)
        values.lerp_(values.index_select(0, indices).mul_(signs), 0.5)
        return unflatten_tensors(values, tensors)

    @torch.no_grad()
    def project_parameters(self) -> None:
        """Project the parameters in place. An optimizer's step is not exactly equivariant."""
        torch._foreach_copy_(self._parameters, self.project_tensors(self._parameters))

    @cached_property
    def _parameters(self) -> list[Tensor]:
        return list(self._module.parameters())

    @cached_property
    def _flat_permutation(self) -> tuple[Tensor, Tensor]:
        sizes = [parameter.numel() for parameter in self._parameters]
        permutations = [
            self._permutations.get(parameter, SignedPermutation(np.arange(size), np.ones(size)))
            for parameter, size in zip(self._parameters, sizes, strict=True)
        ]
        indices, signs = map(np.concatenate, zip(*permutations, strict=True))
        indices += np.repeat(np.cumsum(sizes) - sizes, sizes)
        device = self._parameters[0].device
        return torch.tensor(indices, device=device), torch.tensor(signs, dtype=torch.float32, device=device)
