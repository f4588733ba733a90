"""Equivalent forms of dynamics that consist of networks: with a longer history, or in single precision."""

from dataclasses import fields, replace
from typing import Any

import numpy as np

from koopman_ros.models.lifted_dynamics import LiftedDynamics
from koopman_ros.models.residual_mlp import ResidualMlp
from koopman_ros.models.state_space_dynamics import StateSpaceDynamics


def extend_encoder(
    dynamics: LiftedDynamics | StateSpaceDynamics, history: int, input_count: int
) -> ResidualMlp:
    """Return the encoder of `dynamics` for `history` rows, of which it ignores the additional ones."""
    state_count = len(dynamics.decoder.bias)
    extra_row_count = history - dynamics.history
    is_read = np.repeat(
        [False, True, False, True],
        [
            extra_row_count * state_count,
            dynamics.history * state_count,
            extra_row_count * input_count,
            (dynamics.history - 1) * input_count,
        ],
    )
    return dynamics.encoder.transform_input(np.eye(len(is_read))[:, is_read])


def convert_to_float32[DynamicsT: (LiftedDynamics, StateSpaceDynamics)](dynamics: DynamicsT) -> DynamicsT:
    """Return `dynamics` with its networks and poles in single precision."""
    field_names = {field.name for field in fields(dynamics)}
    parameters: dict[str, Any] = {
        name: value.astype(np.float32)
        for name, value in vars(dynamics).items()
        if name in field_names and isinstance(value, ResidualMlp | np.ndarray)
    }
    return replace(dynamics, **parameters)
