"""Merging a residual ensemble and its base model into one set of dynamics.

z holds the base model's coordinates, and then each member's modes. The members' layers become the
diagonal blocks of wider layers.
"""

from dataclasses import replace

import numpy as np
from scipy.linalg import block_diag

from koopman_ros.models.bilinear_dynamics import BilinearDynamics
from koopman_ros.models.conversions import convert_to_float32
from koopman_ros.models.dynamics import Dynamics
from koopman_ros.models.lifted_dynamics import LiftedDynamics
from koopman_ros.models.network_structure import BilinearTerm
from koopman_ros.models.residual_mlp import DenseLayer, ResidualMlp
from koopman_ros.models.state_space_dynamics import StateSpaceDynamics
from koopman_ros.training.networks.tensors import to_array
from koopman_ros.training.residual.base_models import get_step_network
from koopman_ros.training.residual.features import EnsembleBase
from koopman_ros.training.residual.network import (
    ACTIVATION,
    MEMBER_COUNT,
    MODE_COUNT,
    PRODUCT_SCALE,
    Coupling,
    ResidualNetwork,
)


def export_ensemble(network: ResidualNetwork, base: EnsembleBase, output_scale: np.ndarray) -> Dynamics:
    """Return the base model plus `output_scale` (states,) times the mean correction, in float32."""
    base_dynamics = base.dynamics
    poles = np.exp(-to_array(network.compute_decays()).astype(float)).ravel()
    # From the drives of the members' modes to z.
    injection = np.pad(np.diag(np.sqrt(1 - poles)), ((0, 0), (base_dynamics.order, 0)))
    encoder = _export_encoder(network, base)
    input_network = _export_input_network(network, base, injection)
    decoder = _export_decoder(network, base, output_scale / MEMBER_COUNT)
    if network.coupling == Coupling.NONLINEAR:
        step = _export_step(network, base, input_network, poles)
        return _append_input_register(StateSpaceDynamics(encoder, step, decoder, base_dynamics.history), base)
    assert isinstance(base_dynamics, LiftedDynamics)
    lifted = LiftedDynamics(
        encoder,
        input_network,
        decoder,
        base_dynamics.complex_poles,
        np.append(base_dynamics.real_poles, poles),
        base_dynamics.history,
        base.input_window,
    )
    if network.coupling == Coupling.BILINEAR:
        return _add_bilinear_coupling(lifted, network, base, injection)
    return convert_to_float32(lifted)


def _export_encoder(network: ResidualNetwork, base: EnsembleBase) -> ResidualMlp:
    linear_encoder = base.dynamics.encoder
    weight = np.hstack(list(network.encoder_hidden.weights))
    bias = base.history_map.bias @ weight + network.encoder_hidden.biases.ravel()
    return ResidualMlp(
        np.pad(linear_encoder.weight, ((0, 0), (0, MEMBER_COUNT * MODE_COUNT))),
        np.append(linear_encoder.bias, network.encoder_output.biases),
        [DenseLayer(base.history_map.weight @ weight, bias)],
        np.pad(block_diag(*network.encoder_output.weights), ((0, 0), (base.dynamics.order, 0))),
        ACTIVATION,
    )


def _export_input_network(network: ResidualNetwork, base: EnsembleBase, injection: np.ndarray) -> ResidualMlp:
    """Return the map from a window of inputs to its term in z, without any coupling."""
    input_map = base.input_map
    base_order = base.dynamics.order
    base_step = get_step_network(base.dynamics)
    linear = ResidualMlp(base_step.weight[base_order:], base_step.bias).transform_output(
        np.eye(base_order, injection.shape[1])
    )
    past_input_count = len(input_map.weight) - len(linear.weight)
    hidden = input_map.transform_output(np.hstack(list(network.input_hidden.weights))[: len(input_map.bias)])
    return ResidualMlp(
        np.pad(linear.weight, ((past_input_count, 0), (0, 0))),
        linear.bias + network.input_output.biases.ravel() @ injection,
        [DenseLayer(hidden.weight, hidden.bias + network.input_hidden.biases.ravel())],
        block_diag(*network.input_output.weights) @ injection,
        ACTIVATION,
    )


def _add_bilinear_coupling(
    lifted: LiftedDynamics, network: ResidualNetwork, base: EnsembleBase, injection: np.ndarray
) -> BilinearDynamics:
    """The gate shares the input network's hidden layer, which also takes the projection's constant part."""
    input_network = lifted.input_network
    assert input_network.readout is not None
    gate_readout = PRODUCT_SCALE * block_diag(*network.gate.weights)
    gate_bias = PRODUCT_SCALE * network.gate.biases.ravel()
    gate_weight = np.zeros((len(input_network.weight), len(gate_bias)))
    gate = replace(input_network, weight=gate_weight, bias=gate_bias, readout=gate_readout)
    projection = base.step_map.transform_output(np.hstack(list(network.projection.weights)))
    constant_injection = (projection.bias + network.projection.biases.ravel())[:, None] * injection
    input_network = replace(
        input_network,
        bias=input_network.bias + gate_bias @ constant_injection,
        readout=input_network.readout + gate_readout @ constant_injection,
    )
    projection_matrix = np.pad(projection.weight, ((0, len(injection)), (0, 0)))
    term = BilinearTerm(
        gate.astype(np.float32), projection_matrix.astype(np.float32), injection.astype(np.float32)
    )
    return BilinearDynamics.from_lifted(
        convert_to_float32(replace(lifted, input_network=input_network)), term
    )


def _export_step(
    network: ResidualNetwork, base: EnsembleBase, input_network: ResidualMlp, poles: np.ndarray
) -> ResidualMlp:
    """Return the map from z and a window of inputs to the next z."""
    base_step = get_step_network(base.dynamics)
    base_order = base.dynamics.order
    transition = block_diag(base_step.weight[:base_order], np.diag(poles))
    weight = np.vstack([transition, input_network.weight])
    # The members' hidden layer also reads the features of the base model's state.
    feature_weight = np.hstack(list(network.input_hidden.weights))[len(base.input_map.bias) :]
    coupling = base.step_map.transform_output(feature_weight)
    (input_layer,) = input_network.hidden
    hidden_weight = np.vstack([np.pad(coupling.weight, ((0, len(poles)), (0, 0))), input_layer.weight])
    hidden_bias = input_layer.bias + coupling.bias
    readout = input_network.readout
    assert readout is not None
    if base_step.readout is not None:  # the units of a NARX model's terms
        (term_layer,) = base_step.hidden
        unread_rows = np.full(len(weight) - len(base_step.weight), base_order)
        hidden_weight = np.hstack([hidden_weight, np.insert(term_layer.weight, unread_rows, 0, axis=0)])
        hidden_bias = np.append(hidden_bias, term_layer.bias)
        readout = np.vstack([readout, np.pad(base_step.readout, ((0, 0), (0, len(poles))))])
    return ResidualMlp(
        weight, input_network.bias, [DenseLayer(hidden_weight, hidden_bias)], readout, ACTIVATION
    )


def _append_input_register(dynamics: StateSpaceDynamics, base: EnsembleBase) -> StateSpaceDynamics:
    """Append the earlier inputs of the step's window to z as a shift register, so that it reads [z, u]."""
    order = dynamics.order
    register_size = (base.input_window - 1) * base.model.arx_model.input_count
    embedding = np.eye(order, order + register_size)

    def append_register(mlp: ResidualMlp) -> ResidualMlp:
        """Append the last `register_size` arguments of `mlp` to its outputs."""
        extended = mlp.transform_output(embedding)
        extended.weight[len(mlp.weight) - register_size :, order:] = np.eye(register_size)
        return extended.astype(np.float32)

    return replace(
        dynamics,
        encoder=append_register(dynamics.encoder),
        step=append_register(dynamics.step),
        decoder=dynamics.decoder.transform_input(embedding.T).astype(np.float32),
    )


def _export_decoder(network: ResidualNetwork, base: EnsembleBase, member_scale: np.ndarray) -> ResidualMlp:
    linear_decoder = base.dynamics.decoder
    step_map = base.step_map
    feature_weights, mode_weights = np.split(network.decoder_first.weights, [-MODE_COUNT], axis=1)
    feature_weight = np.hstack(list(feature_weights))
    first_layer = DenseLayer(
        np.vstack([step_map.weight @ feature_weight, block_diag(*mode_weights)]),
        step_map.bias @ feature_weight + network.decoder_first.biases.ravel(),
    )
    second_layer = DenseLayer(
        block_diag(*network.decoder_second.weights), network.decoder_second.biases.ravel()
    )
    output_bias = (network.decoder_output.biases + network.decoder_linear.biases).sum(axis=0)
    return ResidualMlp(
        np.vstack([linear_decoder.weight, np.vstack(list(network.decoder_linear.weights)) * member_scale]),
        linear_decoder.bias + output_bias * member_scale,
        [first_layer, second_layer],
        np.vstack(list(network.decoder_output.weights)) * member_scale,
        ACTIVATION,
    )
