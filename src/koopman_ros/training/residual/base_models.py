"""The least-squares models that a residual ensemble can correct."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from koopman_ros.models.conversions import extend_encoder
from koopman_ros.models.lifted_dynamics import LiftedDynamics
from koopman_ros.models.residual_mlp import ResidualMlp
from koopman_ros.models.state_space_dynamics import StateSpaceDynamics
from koopman_ros.training.engine.problem import TrainingProblem
from koopman_ros.training.linear.arx import ArxModel
from koopman_ros.training.linear.modal import compute_modal_form
from koopman_ros.training.residual.narx import NarxStructure

type BaseDynamics = LiftedDynamics | StateSpaceDynamics


@dataclass(frozen=True)
class BaseModel:
    """An ARX model or, if `narx_structure` is given, a sparse NARX model in its place."""

    arx_model: ArxModel
    narx_structure: NarxStructure | None = None

    def refit(self, problem: TrainingProblem) -> Self:
        """Return the model for the rows of `problem`."""
        if self.narx_structure:  # its coefficients are fitted by `create_dynamics`
            return self
        return replace(self, arx_model=self.arx_model.refit(problem.rows, problem.normalizer))

    def create_dynamics(self, problem: TrainingProblem, history: int) -> BaseDynamics:
        """Return dynamics with an affine encoder of `history` rows, whose z ends with the previous input."""
        dynamics: BaseDynamics
        if self.narx_structure:
            dynamics = self.narx_structure.fit_dynamics(problem)
        else:
            dynamics = compute_modal_form(self.arx_model, None, problem.settings.is_stable)
        encoder = extend_encoder(dynamics, history, self.arx_model.input_count)
        dynamics = replace(dynamics, encoder=encoder, history=history)
        return _append_previous_input(dynamics) if isinstance(dynamics, LiftedDynamics) else dynamics


def get_step_network(dynamics: BaseDynamics) -> ResidualMlp:
    """Return the map from [z, u] to the next z."""
    if isinstance(dynamics, StateSpaceDynamics):
        return dynamics.step
    input_network = dynamics.input_network
    return ResidualMlp(np.vstack([dynamics.transition_matrix.T, input_network.weight]), input_network.bias)


def _append_previous_input(linear: LiftedDynamics) -> LiftedDynamics:
    """Return `linear` with a further mode at zero for each input."""
    input_count = len(linear.input_network.weight)
    encoder_weight = linear.encoder.weight
    previous_input = np.eye(len(encoder_weight), input_count, input_count - len(encoder_weight))
    no_bias = np.zeros(input_count)
    return replace(
        linear,
        encoder=ResidualMlp(
            np.hstack([encoder_weight, previous_input * (linear.history > 1)]),
            np.append(linear.encoder.bias, no_bias),
        ),
        input_network=ResidualMlp(
            np.hstack([linear.input_network.weight, np.eye(input_count)]),
            np.append(linear.input_network.bias, no_bias),
        ),
        decoder=ResidualMlp(np.pad(linear.decoder.weight, ((0, input_count), (0, 0))), linear.decoder.bias),
        real_poles=np.append(linear.real_poles, no_bias),
    )
