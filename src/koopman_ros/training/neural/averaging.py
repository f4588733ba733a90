"""Merging several state-space models into one that forecasts their weighted mean."""

from collections.abc import Sequence

import numpy as np
from scipy.linalg import block_diag

from koopman_ros.models.conversions import extend_encoder
from koopman_ros.models.residual_mlp import DenseLayer, ResidualMlp
from koopman_ros.models.state_space_dynamics import StateSpaceDynamics


def average_dynamics(
    models: Sequence[StateSpaceDynamics], weights: Sequence[float] | None = None
) -> StateSpaceDynamics:
    """Build one model that concatenates the latent states of `models`, and averages their forecasts.

    Args:
        models: In discrete time and without a context. Their encoders that have hidden layers must agree in
            depth and activation, and so must such steps and such decoders.
        weights: Of each model, with a sum of 1. By default they are equal.
    """
    history = max(model.history for model in models)
    orders = [model.order for model in models]
    input_count = len(models[0].step.weight) - orders[0]
    state_count = len(models[0].decoder.bias)
    weight_column = np.array(weights or [1 / len(models)] * len(models))[:, None]
    decoder = _merge_networks([model.decoder for model in models], orders)
    return StateSpaceDynamics(
        encoder=_merge_networks(
            [extend_encoder(model, history, input_count) for model in models], [0] * len(models)
        ),
        step=_merge_networks([model.step for model in models], orders),
        decoder=decoder.transform_output(np.kron(weight_column, np.eye(state_count))),
        history=history,
    )


def _merge_networks(networks: list[ResidualMlp], private_counts: list[int]) -> ResidualMlp:
    """Concatenate the outputs of `networks`. Each has its own leading inputs, and they share the rest."""

    def merge_first_layers(layers: list[DenseLayer]) -> DenseLayer:
        parts = [np.split(layer.weight, [count]) for layer, count in zip(layers, private_counts, strict=True)]
        private_weights, shared_weights = zip(*parts, strict=True)
        weight = np.vstack([block_diag(*private_weights), np.hstack(shared_weights)])
        return DenseLayer(weight, np.concatenate([layer.bias for layer in layers]))

    weight, bias = merge_first_layers([DenseLayer(network.weight, network.bias) for network in networks])
    nonlinear_networks = [network for network in networks if network.hidden]
    if not nonlinear_networks:
        return ResidualMlp(weight, bias)
    # An affine network has hidden layers of no units.
    first_layer = merge_first_layers(
        [
            network.hidden[0] if network.hidden else DenseLayer(network.weight[:, :0], network.bias[:0])
            for network in networks
        ]
    )
    later_layers = [
        DenseLayer(
            block_diag(*(layer.weight for layer in layers)), np.concatenate([layer.bias for layer in layers])
        )
        for layers in zip(*(network.hidden[1:] for network in nonlinear_networks), strict=True)
    ]
    readout = block_diag(
        *(network.weight[:0] if network.readout is None else network.readout for network in networks)
    )
    return ResidualMlp(weight, bias, [first_layer, *later_layers], readout, nonlinear_networks[0].activation)
