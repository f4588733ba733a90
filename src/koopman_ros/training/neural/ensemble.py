"""An ensemble of compact models that are trained from different seeds.

A small data set leaves a network underdetermined. Averaging the members' forecasts reduces the variance.
"""

import time

from koopman_ros.models.state_space_dynamics import StateSpaceDynamics
from koopman_ros.training.core.serialization import StateDict
from koopman_ros.training.engine.learner import Learner, RefitFunction
from koopman_ros.training.engine.problem import TrainingProblem
from koopman_ros.training.linear.candidate_config import CandidateConfig
from koopman_ros.training.neural.averaging import average_dynamics
from koopman_ros.training.neural.gauss_newton import GaussNewtonLearner

MEMBER_COUNT = 16
MEMBER_PRIOR_PRECISION = 30.0  # strong regularization


class EnsembleLearner(Learner):
    """Trains `member_count` Gauss-Newton learners in round-robin order, and exports their average."""

    max_round_count = 2

    def __init__(
        self, problem: TrainingProblem, config: CandidateConfig, member_count: int = MEMBER_COUNT
    ) -> None:
        self.first_round_steps = GaussNewtonLearner.first_round_steps * member_count
        self.config = config
        self.selection_penalty = config.selection_penalty
        self._validation = problem.validation
        self._step_count = 0
        self._members = [
            GaussNewtonLearner(problem, config, index + 1, MEMBER_PRIOR_PRECISION)
            for index in range(member_count)
        ]

    def step(self, progress: float) -> None:
        """Take one step with the next member."""
        self._members[self._step_count % len(self._members)].step(progress)
        self._step_count += 1

    def export(self) -> StateSpaceDynamics:
        """Return the average of the members' current models."""
        return self._average_stable_members([member.export() for member in self._members])

    def get_hyperparameters(self) -> dict[str, float | str]:
        """Return the hyperparameters of one member."""
        return self.config.to_hyperparameters()

    def state_dict(self) -> StateDict:
        """Return the step count and the state of every member."""
        return {"step_count": self._step_count, "members": [member.state_dict() for member in self._members]}

    def load_state_dict(self, state: StateDict) -> None:
        """Restore the result of `state_dict`."""
        self._step_count = state["step_count"]
        for member, member_state in zip(self._members, state["members"], strict=True):
            member.load_state_dict(member_state)

    def create_refit(self) -> RefitFunction:
        """Return a function that refits every member, each in an equal part of the remaining time."""
        member_refits = [member.create_refit() for member in self._members]

        def refit_members(full_problem: TrainingProblem, deadline: float) -> StateSpaceDynamics:
            models = []
            for index, refit_member in enumerate(member_refits):
                start_time = time.monotonic()
                model = refit_member(
                    full_problem, start_time + (deadline - start_time) / (len(member_refits) - index)
                )
                assert isinstance(model, StateSpaceDynamics)
                models.append(model)
            return self._average_stable_members(models)

        return refit_members

    def _average_stable_members(self, models: list[StateSpaceDynamics]) -> StateSpaceDynamics:
        """Average the models that pass the stress test, since one that diverges would dominate the mean."""
        stable_models = [model for model in models if not self._validation.fails_stress_test(model)]
        return average_dynamics(stable_models or models)
