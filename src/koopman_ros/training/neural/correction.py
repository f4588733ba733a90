"""A correction with one hidden layer to an affine map, as a function of a flat parameter vector."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from koopman_ros.models.residual_mlp import (
    DenseLayer,
    ResidualMlp,
    apply_activation,
    compute_activation_derivative,
)


class _WeightViews(NamedTuple):
    linear: np.ndarray  # L, (features + 1, outputs)
    readout: np.ndarray  # V, (width, outputs)
    hidden: np.ndarray  # W, (features + 1, width)


@dataclass(frozen=True)
class Correction:
    """The function f(x) = f0(x) + s (e L + activation(e W) V), with e = [(x - m) `whitening`, 1].

    The parameter vector θ is the concatenation of the flattened L, V and W.

    Attributes:
        base_map: The affine map f0.
        input_mean: m, (inputs,).
        whitening: The whitening matrix, (inputs, features).
        output_scale: s, (outputs,).
        width: The size of the hidden layer. With 0, f is affine.
        activation: The activation function of the hidden layer.
    """

    base_map: ResidualMlp
    input_mean: np.ndarray
    whitening: np.ndarray
    output_scale: np.ndarray
    width: int
    activation: str

    @property
    def parameter_count(self) -> int:
        """The size of θ."""
        input_size = self.whitening.shape[1] + 1
        return (input_size + self.width) * len(self.output_scale) + input_size * self.width

    def sample_initial_parameters(self, rng: np.random.Generator, is_unused: np.ndarray) -> np.ndarray:
        """Sample a θ for which f equals f0, except that the outputs in the mask `is_unused` are random."""
        parameters = np.zeros(self.parameter_count)
        linear, _, hidden = self._get_weight_views(parameters)
        linear[:, is_unused] = 0.1 * rng.standard_normal((len(linear), is_unused.sum()))
        hidden_scale = 0.25 if self.activation == "cubic" else 1.0
        hidden[:] = hidden_scale * rng.standard_normal(hidden.shape) / np.sqrt(len(hidden))
        hidden[-1] = rng.uniform(-1.5, 1.5, self.width)
        return parameters

    def build_network(self, parameters: np.ndarray) -> ResidualMlp:
        """Build f for θ = `parameters`."""
        linear, readout, hidden = self._get_weight_views(parameters)
        affine = self._fuse_whitening(linear * self.output_scale)
        weight = self.base_map.weight + affine.weight
        bias = self.base_map.bias + affine.bias
        if not self.width:
            return ResidualMlp(weight, bias)
        return ResidualMlp(
            weight, bias, [self._fuse_whitening(hidden)], readout * self.output_scale, self.activation
        )

    def add_sensitivity(self, network: ResidualMlp, inputs: np.ndarray, sensitivity: np.ndarray) -> None:
        """Add df/dθ to `sensitivity` in place.

        Args:
            network: f, from `build_network`.
            inputs: The points x, (batch, inputs).
            sensitivity: The accumulator, (batch, outputs, parameters).
        """
        output_size = len(self.output_scale)
        features = np.hstack([(inputs - self.input_mean) @ self.whitening, np.ones((len(inputs), 1))])
        if network.readout is not None:
            weight, bias = network.hidden[0]
            preactivations = inputs @ weight + bias
            slopes = (
                compute_activation_derivative(preactivations, self.activation)[:, None, :] * network.readout.T
            )
            hidden_terms = (features[:, None, :, None] * slopes[:, :, None, :]).reshape(
                len(inputs), output_size, -1
            )
            sensitivity[..., -hidden_terms.shape[-1] :] += hidden_terms
            features = np.hstack([features, apply_activation(preactivations, self.activation)])
        # Column j of L and V affects only output j.
        output_indices = np.arange(output_size)[:, None]
        parameter_indices = output_indices + output_size * np.arange(features.shape[1])
        sensitivity[:, output_indices, parameter_indices] += self.output_scale[:, None] * features[:, None, :]

    def _get_weight_views(self, parameters: np.ndarray) -> _WeightViews:
        input_size = self.whitening.shape[1] + 1
        output_size = len(self.output_scale)
        output_weights = parameters[: (input_size + self.width) * output_size].reshape(-1, output_size)
        hidden = parameters[output_weights.size :].reshape(input_size, self.width)
        return _WeightViews(output_weights[:input_size], output_weights[input_size:], hidden)

    def _fuse_whitening(self, matrix: np.ndarray) -> DenseLayer:
        """Convert a matrix that acts on e to the equivalent layer on x."""
        weight = self.whitening @ matrix[:-1]
        return DenseLayer(weight, matrix[-1] - self.input_mean @ weight)
