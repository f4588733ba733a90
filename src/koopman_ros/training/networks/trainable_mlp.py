"""The torch counterparts of `ResidualMlp`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from koopman_ros.models.residual_mlp import CUBIC_SATURATION, DenseLayer, ResidualMlp
from koopman_ros.models.state_space_dynamics import RK4_STAGES
from koopman_ros.numerics.pca import Whitening, compute_whitening
from koopman_ros.training.networks.gradient_learner import GradientLearner
from koopman_ros.training.networks.tensors import to_array

MIN_FUSED_ROW_COUNT = 1024  # on fewer rows, fusing the whitening costs more than it saves
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "tanh": torch.tanh,
    "cubic": lambda x: x**3 / (1 + CUBIC_SATURATION * x * x),
}


class TensorLayer(NamedTuple):
    """The affine map x -> x `weight` + `bias`."""

    weight: Tensor
    bias: Tensor


@dataclass
class TensorMlp:
    """A `ResidualMlp` whose arrays are tensors. `hidden` and `readout` may be bfloat16."""

    weight: Tensor
    bias: Tensor
    hidden: list[TensorLayer]
    readout: Tensor | None
    activation: str

    @classmethod
    def from_arrays(cls, network: ResidualMlp, dtype: np.dtype, device: torch.device) -> Self:
        """Copy `network` to `device`, with all its arrays in `dtype`."""

        def convert_array(values: np.ndarray) -> Tensor:
            return torch.from_numpy(np.array(values, dtype, order="C")).to(device)

        hidden = [TensorLayer(*map(convert_array, layer)) for layer in network.hidden]
        readout = None if network.readout is None else convert_array(network.readout)
        return cls(
            convert_array(network.weight), convert_array(network.bias), hidden, readout, network.activation
        )

    def __call__(self, inputs: Tensor) -> Tensor:
        """Map `inputs`, (batch, inputs), to outputs, (batch, outputs)."""
        outputs = torch.addmm(self.bias, inputs, self.weight)
        if self.readout is None:
            return outputs
        features = self.compute_features(inputs)
        if features.dtype == outputs.dtype:
            return outputs.addmm_(features, self.readout)
        return outputs + features @ self.readout

    def compute_features(self, inputs: Tensor) -> Tensor:
        """Return the last hidden layer's activations, (batch, width)."""
        features = inputs
        for weight, bias in self.hidden:
            features = ACTIVATIONS[self.activation](torch.addmm(bias, features.to(weight.dtype), weight))
        return features

    def add_bias(self, hidden_bias: Tensor, output_bias: Tensor | float = 0.0) -> Self:
        """Return the network with an additional bias for each row of a batch.

        Args:
            hidden_bias: Added to the first hidden layer, (batch, width).
            output_bias: Added to the output, (batch, outputs).
        """
        first_layer, *later_layers = self.hidden
        bias = self.bias + output_bias
        first_bias = first_layer.bias + hidden_bias.to(first_layer.bias.dtype)
        return replace(self, bias=bias, hidden=[TensorLayer(first_layer.weight, first_bias), *later_layers])


class TrainableMlp(nn.Module):
    """The network f(x) = f0(x) + s g((x - m) W), in which only g, an affine map plus an MLP, is trained.

    f0 is a fixed least-squares map. g is initially near zero, its inputs are whitened by m and W, and s is
    the expected size of the correction to each output. One learning rate therefore suits all data.

    Args:
        learner: Supplies the device, the compute dtype, the activation and the random generator.
        base_map: The affine map f0.
        input_samples: Samples of x, (samples, inputs), that determine m and W; or m and W themselves;
            or None, which disables whitening.
        output_scale: s, a scalar or (outputs,).
        hidden_sizes: The size of each hidden layer. Without any, g is affine.
        whitening_regularization: The relative variance below which a direction of x is not amplified.
        initial_scale: The size of g's random initial weights, a scalar or (outputs,). Set it for the
            outputs that f0 does not define.
    """

    input_mean: Tensor
    whitening: Tensor
    base_weight: Tensor
    base_bias: Tensor
    output_scale: Tensor

    def __init__(
        self,
        learner: GradientLearner,
        base_map: ResidualMlp,
        input_samples: np.ndarray | Whitening | None,
        output_scale: np.ndarray | float,
        hidden_sizes: list[int],
        whitening_regularization: float = 1e-2,
        initial_scale: np.ndarray | float = 0.0,
    ) -> None:
        super().__init__()
        input_size, output_size = base_map.weight.shape
        if input_samples is None:
            input_mean = np.zeros(input_size)
            whitening = np.eye(input_size)
        elif isinstance(input_samples, Whitening):
            input_mean, whitening = input_samples
        else:
            input_mean, whitening = compute_whitening(input_samples, whitening_regularization)
        self.register_buffer("input_mean", learner.to_tensor(input_mean))
        self.register_buffer("whitening", learner.to_tensor(whitening))
        self.register_buffer("base_weight", learner.to_tensor(base_map.weight))
        self.register_buffer("base_bias", learner.to_tensor(base_map.bias))
        self.register_buffer("output_scale", learner.to_tensor(np.broadcast_to(output_scale, output_size)))
        self._is_whitened = input_samples is not None
        self._compute_dtype = learner.compute_dtype
        self._activation = learner.config.activation

        def sample_parameter(shape: tuple[int, ...], fan_in: int, scale: np.ndarray | float) -> nn.Parameter:
            values = learner.rng.uniform(-1, 1, shape) * scale / np.sqrt(max(fan_in, 1))
            return nn.Parameter(learner.to_tensor(values))

        sizes = [whitening.shape[1], *hidden_sizes]
        self.weight = sample_parameter((sizes[0], output_size), sizes[0], initial_scale)
        self.bias = sample_parameter((output_size,), 1, 0.0)
        self.hidden_weights = nn.ParameterList(
            sample_parameter((fan_in, fan_out), fan_in, 1.0) for fan_in, fan_out in pairwise(sizes)
        )
        self.hidden_biases = nn.ParameterList(
            sample_parameter((fan_out,), fan_in, 1.0) for fan_in, fan_out in pairwise(sizes)
        )
        self.readout: nn.Parameter | None = None
        if hidden_sizes:
            self.readout = sample_parameter(
                (sizes[-1], output_size), sizes[-1], np.maximum(initial_scale, 0.1)
            )

    def forward(self, inputs: Tensor) -> Tensor:
        """Map `inputs`, (batch, inputs), to outputs, (batch, outputs)."""
        dtype = self._compute_dtype
        is_fusion_faster = len(inputs) >= MIN_FUSED_ROW_COUNT or not self._is_whitened
        if dtype == torch.float32 and is_fusion_faster:  # bfloat16 needs whitened inputs
            return self.fuse_layers()(inputs)
        correction = self._create_correction()(self._whiten_inputs(inputs).to(dtype))
        return torch.addmm(self.base_bias, inputs, self.base_weight) + correction

    def compute_features(self, inputs: Tensor) -> Tensor:
        """Return the activations h, (batch, width), such that f(x) is affine in x and h."""
        if self._compute_dtype == torch.float32:
            return self.fuse_layers().compute_features(inputs)
        return self._create_correction().compute_features(self._whiten_inputs(inputs))

    def fuse_layers(self, dtype: torch.dtype = torch.float32) -> TensorMlp:
        """Return f with its fixed maps multiplied into the weights, and its hidden layers in `dtype`.

        This is faster than `forward` where f is applied many times between two optimizer steps.
        """
        affine = self._fuse_whitening(
            TensorLayer(self.weight * self.output_scale, self.bias * self.output_scale)
        )
        hidden = self._get_hidden_layers()
        if hidden:
            hidden[0] = self._fuse_whitening(hidden[0])
        hidden = [TensorLayer(weight.to(dtype), bias.to(dtype)) for weight, bias in hidden]
        readout = self._compute_scaled_readout(dtype)
        return TensorMlp(
            self.base_weight + affine.weight, self.base_bias + affine.bias, hidden, readout, self._activation
        )

    @torch.no_grad()
    def export(self, dtype: torch.dtype = torch.float32) -> ResidualMlp:
        """Return f in float32 arrays, with the hidden layers rounded to `dtype`."""
        fused = self.fuse_layers(dtype)
        hidden = [DenseLayer(to_array(weight), to_array(bias)) for weight, bias in fused.hidden]
        readout = None if fused.readout is None else to_array(fused.readout)
        return ResidualMlp(to_array(fused.weight), to_array(fused.bias), hidden, readout, self._activation)

    def _create_correction(self) -> TensorMlp:
        """Return s g, in the compute dtype."""
        dtype = self._compute_dtype
        return TensorMlp(
            (self.weight * self.output_scale).to(dtype),
            (self.bias * self.output_scale).to(dtype),
            [TensorLayer(weight.to(dtype), bias.to(dtype)) for weight, bias in self._get_hidden_layers()],
            self._compute_scaled_readout(dtype),
            self._activation,
        )

    def _whiten_inputs(self, inputs: Tensor) -> Tensor:
        return (inputs - self.input_mean) @ self.whitening if self._is_whitened else inputs

    def _get_hidden_layers(self) -> list[TensorLayer]:
        return list(map(TensorLayer, self.hidden_weights, self.hidden_biases))

    def _compute_scaled_readout(self, dtype: torch.dtype) -> Tensor | None:
        return None if self.readout is None else (self.readout * self.output_scale).to(dtype)

    def _fuse_whitening(self, layer: TensorLayer) -> TensorLayer:
        """Convert a layer on whitened inputs to the equivalent layer on raw inputs."""
        if not self._is_whitened:
            return layer
        weight = self.whitening @ layer.weight
        return TensorLayer(weight, layer.bias - self.input_mean @ weight)


def advance_state(
    step: Callable[[Tensor], Tensor], latent: Tensor, inputs: Tensor, continuous: bool
) -> Tensor:
    """Advance the latent state by one sample, as `StateSpaceDynamics.advance_state` does for arrays.

    Args:
        step: Maps [z, u] to the next z or, if `continuous`, to dz/dt.
        latent: z, (batch, order).
        inputs: u, (batch, inputs).
        continuous: Whether to integrate `step` with one Runge-Kutta step of order 4.
    """
    if not continuous:
        return step(torch.cat([latent, inputs], 1))
    next_latent = latent
    slope = latent  # unused by the first stage, whose offset is zero
    for offset, weight in RK4_STAGES:
        stage_latent = latent.add(slope, alpha=offset) if offset else latent
        slope = step(torch.cat([stage_latent, inputs], 1))
        next_latent = next_latent.add(slope, alpha=weight)
    return next_latent


def rollout_bilinear(
    latent: Tensor,
    input_terms: Tensor,
    gates: Tensor,
    apply_transition: Callable[[Tensor], Tensor],
    projection: Tensor,
    injection: Tensor,
) -> list[Tensor]:
    """Return the latent state after each step, as `BilinearDynamics.rollout` does for arrays.

    Args:
        latent: z[0], (batch, order).
        input_terms: The input network's outputs, (steps, batch, order).
        gates: h, (steps, batch, rank).
        apply_transition: Maps z to A z.
        projection: P, (order, rank).
        injection: Q, (rank, order).
    """
    trajectory = []
    for input_term, gate in zip(input_terms, gates, strict=True):
        products = gate * (latent @ projection)
        latent = torch.addmm(input_term + apply_transition(latent), products, injection)
        trajectory.append(latent)
    return trajectory
