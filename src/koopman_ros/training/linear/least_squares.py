"""The linear state-space model as a candidate in model selection."""

from koopman_ros.models.dynamics import Dynamics
from koopman_ros.training.engine.model_selection import BestCandidate
from koopman_ros.training.engine.problem import TrainingProblem
from koopman_ros.training.linear.arx import ArxModel
from koopman_ros.training.linear.continuous_time import to_continuous_time


def fit_least_squares_candidate(
    problem: TrainingProblem, arx_model: ArxModel, order: int | None, continuous: bool = False
) -> BestCandidate:
    """Realize an ARX model and score it on the validation set.

    Args:
        problem: Supplies the validation set and the setting `stable`.
        arx_model: The fitted model.
        order: The latent size, or None for the ARX model's default.
        continuous: Whether to convert the realization to continuous time.
    """

    def realize_model(model: ArxModel) -> Dynamics:
        linear = model.realize(order, problem.settings.is_stable)
        return to_continuous_time(linear) if continuous else linear

    def refit_model(full_problem: TrainingProblem, _deadline: float) -> Dynamics:
        return realize_model(arx_model.refit(full_problem.rows, full_problem.normalizer))

    dynamics = realize_model(arx_model)
    return BestCandidate(dynamics, problem.validation.score(dynamics), refit=refit_model)
