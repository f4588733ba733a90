"""The compiled equivalent of `ResidualMlp.__call__`, on packed networks."""

from typing import NamedTuple

import numpy as np

from koopman_ros.models import residual_mlp
from koopman_ros.models.kernels import packing, simd
from koopman_ros.models.kernels.packing import PackedNetworks
from koopman_ros.models.kernels.simd import (
    LAYER_WIDTH,
    allocate_aligned,
    apply_activation_in_place,
    apply_dense_layer,
)
from koopman_ros.numerics.numba_cache import compile_with_dependencies

CHUNK_ROWS = 50  # rows evaluated at once, so that the activations of a long forecast fit the CPU cache
SOURCES = (residual_mlp, packing, simd)  # the modules that are compiled into this one


class MlpWorkspace(NamedTuple):
    """Packed networks, and two buffers that hold the activations of alternate hidden layers."""

    networks: PackedNetworks
    first_buffer: np.ndarray
    second_buffer: np.ndarray


@compile_with_dependencies(*SOURCES)
def create_workspace(networks: PackedNetworks) -> MlpWorkspace:
    """Allocate the buffers for `CHUNK_ROWS` rows of the widest layer."""
    max_width = 0
    for layer in range(len(networks.layers)):
        max_width = max(max_width, networks.layers[layer, LAYER_WIDTH])
    first_buffer = allocate_aligned(CHUNK_ROWS * max_width, networks.weights)
    second_buffer = allocate_aligned(CHUNK_ROWS * max_width, networks.weights)
    return MlpWorkspace(networks, first_buffer, second_buffer)


@compile_with_dependencies(*SOURCES)
def get_output_width(networks: PackedNetworks, network: int) -> int:
    """Return the number of outputs of the network with index `network`, including the padding."""
    return networks.layers[networks.first_layers[network], LAYER_WIDTH]


@compile_with_dependencies(*SOURCES, _nrt=False)
def evaluate_mlp(
    network: int, x: np.ndarray, stride: int, row_count: int, out: np.ndarray, workspace: MlpWorkspace
) -> None:
    """Evaluate one network on up to `CHUNK_ROWS` rows.

    Args:
        network: The index of the network, such as `packing.ENCODER`.
        x: A flat array of input rows, which may overlap.
        stride: The distance between the rows of `x`, in elements.
        row_count: The number of rows.
        out: Receives the outputs as flat rows of `get_output_width` elements.
        workspace: From `create_workspace`.
    """
    weights, layers, first_layers, activations = workspace.networks
    affine_layer = first_layers[network]
    readout_layer = first_layers[network + 1] - 1
    # Numba would compile the callee again for each literal argument.
    overwrite = np.bool_(False)
    accumulate = np.bool_(True)
    apply_dense_layer(x, stride, row_count, weights, layers[affine_layer], out, overwrite)
    hidden = workspace.first_buffer
    next_hidden = workspace.second_buffer
    for layer in range(affine_layer + 1, readout_layer):
        apply_dense_layer(x, stride, row_count, weights, layers[layer], hidden, overwrite)
        stride = layers[layer, LAYER_WIDTH]
        apply_activation_in_place(hidden, row_count * stride, activations[network])
        x = hidden
        hidden = next_hidden
        next_hidden = x
    if readout_layer > affine_layer:
        apply_dense_layer(x, stride, row_count, weights, layers[readout_layer], out, accumulate)
