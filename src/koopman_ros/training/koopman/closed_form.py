"""The Koopman candidates that need no gradient descent."""

from koopman_ros.models.dynamics import Dynamics
from koopman_ros.training.engine.model_selection import BestCandidate
from koopman_ros.training.engine.problem import TrainingProblem
from koopman_ros.training.koopman.dictionary import fit_dictionary_encoder
from koopman_ros.training.linear.arx import ArxModel
from koopman_ros.training.linear.modal import compute_modal_form


def fit_closed_form_candidate(
    problem: TrainingProblem, arx_model: ArxModel, use_dictionary: bool
) -> BestCandidate:
    """Convert `arx_model` to modal form, optionally fit a dictionary encoder, and score the result."""
    settings = problem.settings

    def fit_dynamics(fit_problem: TrainingProblem, model: ArxModel) -> Dynamics:
        linear = compute_modal_form(model, settings.order, settings.is_stable)
        if not use_dictionary:
            return linear
        return fit_dictionary_encoder(
            linear, fit_problem.rows, fit_problem.normalizer, fit_problem.horizon, settings.seed
        )

    def refit_dynamics(full_problem: TrainingProblem, _deadline: float) -> Dynamics:
        return fit_dynamics(full_problem, arx_model.refit(full_problem.rows, full_problem.normalizer))

    dynamics = fit_dynamics(problem, arx_model)
    return BestCandidate(dynamics, problem.validation.score(dynamics), refit=refit_dynamics)
