"""The memory layout in which the compiled forecast reads a model."""

from typing import NamedTuple

import numpy as np

from koopman_ros.models.dynamics import Dynamics
from koopman_ros.models.kernels.simd import LANE_COUNT, allocate_aligned, pack_bfloat16
from koopman_ros.models.network_structure import Recurrence
from koopman_ros.models.normalizer import Normalizer
from koopman_ros.models.residual_mlp import ACTIVATIONS, DenseLayer, ResidualMlp

# The indices of the networks. They are NumPy integers, because Numba would compile a callee again for each
# Python integer that it is passed as a constant.
ENCODER, STEP, DECODER, CONTEXT_ENCODER = np.arange(4)
GATE, PROJECTION, INJECTION = np.arange(3, 6)  # a bilinear model has no context encoder

# The rows of `PackedModel.state_table`. `input_table` has the first two.
MEAN = 0
INVERSE_SCALE = 1
SCALE = 2
ANGLE_PERIOD = 3  # 0 unless the state is an angle
IS_DRIFTING = 4
QUATERNION_START = 5  # the index of the first state of this state's quaternion, or -1
QUATERNION_REFERENCE = 6


class PackedNetworks(NamedTuple):
    """All networks of a model. The layers of each are its affine map, its hidden layers and its readout."""

    weights: np.ndarray  # every layer's matrix and bias, flat
    layers: np.ndarray  # a layer descriptor of `simd` in each row
    first_layers: np.ndarray  # network i owns the layers from first_layers[i] up to first_layers[i + 1]
    activations: np.ndarray  # each network's index in ACTIVATIONS


class PackedModel(NamedTuple):
    """Dynamics and a normalizer, as values that Numba accepts.

    The normalizer is two tables, because each array adds to the overhead of a call.
    """

    networks: PackedNetworks
    poles: np.ndarray  # for a modal recurrence: the diagonal of A, then each complex pole's imaginary part
    state_table: np.ndarray  # (7, states)
    input_table: np.ndarray  # (2, inputs)
    recurrence: int  # a value of `Recurrence`
    order: int
    complex_pole_count: int
    history: int
    encoder_history: int
    input_window: int
    context_size: int
    is_bilinear: bool


def pack_model(dynamics: Dynamics, normalizer: Normalizer) -> PackedModel:
    """Pack `dynamics`, which must have `networks`, and `normalizer`."""
    structure = dynamics.networks
    assert structure is not None
    networks = [structure.encoder, structure.step, structure.decoder]
    if structure.context_encoder is not None:
        networks.append(structure.context_encoder)
    if term := structure.bilinear_term:
        networks.append(term.gate)
        networks += [ResidualMlp(matrix, np.zeros(matrix.shape[1])) for matrix in term[1:]]
    real_parts, imaginary_parts = structure.complex_poles.T
    poles = np.concatenate([np.repeat(real_parts, 2), structure.real_poles, imaginary_parts])
    return PackedModel(
        networks=_pack_networks(networks, structure.recurrence, dynamics.dtype),
        poles=poles.astype(dynamics.dtype),
        state_table=_create_state_table(normalizer),
        input_table=np.array([normalizer.input_mean, normalizer.inverse_input_scale], float),
        recurrence=int(structure.recurrence),
        order=int(dynamics.order),
        complex_pole_count=len(structure.complex_poles),
        history=int(dynamics.history),
        encoder_history=int(dynamics.encoder_history),
        input_window=int(dynamics.input_window),
        context_size=structure.context_size,
        is_bilinear=term is not None,
    )


def _pack_networks(networks: list[ResidualMlp], recurrence: Recurrence, dtype: np.dtype) -> PackedNetworks:
    matrices: list[np.ndarray] = []
    descriptors = []
    first_layers = [0]
    offset = 0
    for index, network in enumerate(networks):
        # Only a recurrent step is evaluated one row at a time, which is where bfloat16 is faster.
        is_recurrent = index == STEP and recurrence != Recurrence.MODAL
        for weight, bias in _list_layers(network):
            compressed = pack_bfloat16(weight.astype(dtype)) if is_recurrent else None
            matrix = np.vstack([weight if compressed is None else compressed, bias], dtype=dtype)
            matrix = np.pad(matrix, ((0, 0), (0, -len(bias) % LANE_COUNT)))
            matrices.append(matrix.ravel())
            descriptors.append((offset, len(matrix) - 1, matrix.shape[1], compressed is not None))
            offset += matrix.size
        first_layers.append(len(matrices))
    weights = allocate_aligned(offset, np.empty(0, dtype))
    weights[:] = np.concatenate(matrices)
    activations = [ACTIVATIONS.index(network.activation) for network in networks]
    return PackedNetworks(weights, np.array(descriptors), np.array(first_layers), np.array(activations))


def _list_layers(network: ResidualMlp) -> list[DenseLayer]:
    layers = [DenseLayer(network.weight, network.bias), *network.hidden]
    if network.readout is not None:
        layers.append(DenseLayer(network.readout, network.bias))  # this bias only fills the layout
    return layers


def _create_state_table(normalizer: Normalizer) -> np.ndarray:
    table = np.zeros((QUATERNION_REFERENCE + 1, len(normalizer.mean)))
    table[MEAN] = normalizer.mean
    table[INVERSE_SCALE] = normalizer.inverse_scale
    table[SCALE] = normalizer.scale
    table[ANGLE_PERIOD, normalizer.angle_indices] = normalizer.angle_periods
    table[IS_DRIFTING, normalizer.drifting_indices] = 1
    table[QUATERNION_START] = -1
    for indices, reference in zip(
        normalizer.quaternion_indices, normalizer.reference_quaternions, strict=True
    ):
        table[QUATERNION_START, indices] = indices[0]
        table[QUATERNION_REFERENCE, indices] = reference
    return table
