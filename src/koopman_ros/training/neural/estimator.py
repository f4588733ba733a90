"""The estimator of the model kind "neural"."""

import math
from contextlib import AbstractContextManager
from dataclasses import replace

from koopman_ros.training.core.settings import TrainSettings
from koopman_ros.training.engine.learner import LearnerFactory
from koopman_ros.training.engine.model_selection import BestCandidate
from koopman_ros.training.engine.problem import TrainingProblem
from koopman_ros.training.linear.arx_search import select_shortest_history
from koopman_ros.training.linear.estimator_base import Estimator, FitContext
from koopman_ros.training.linear.least_squares import fit_least_squares_candidate
from koopman_ros.training.networks.gradient_learner import isolate_torch_threads
from koopman_ros.training.neural.candidates import create_neural_candidates
from koopman_ros.training.neural.partner import average_with_partner, train_partner
from koopman_ros.training.residual.network import Coupling
from koopman_ros.training.residual.stage import probe_residual_ensemble, train_residual_ensemble

MIN_CONTEXT_SECONDS = 8.0  # with a shorter budget, learning a context reduces the accuracy
# A single network generalizes less well than the ensemble, so its probe must have a much lower loss.
MAX_PROBE_LOSS_RATIO = 0.5
PROBE_TIME_FRACTION = 0.2  # a limit, of the time left
SECONDS_PER_PROBE_CANDIDATE = 25.0  # of the budget


class NeuralEstimator(Estimator):
    """Trains a nonlinear state-space model from a least-squares initialization."""

    def uses_symmetry(self, problem: TrainingProblem) -> bool:
        """Return True: the wide candidates augment their batches by reflection."""
        return True

    def configure_threads(self) -> AbstractContextManager[None]:
        """Let the learners set torch's thread count, and restore it afterwards."""
        return isolate_torch_threads()

    def create_initial_candidate(self, context: FitContext) -> BestCandidate:
        """Return the linear model of the requested order, which a trained candidate must improve on."""
        settings = context.problem.settings
        arx_model = select_shortest_history(context.arx_models)
        candidate = fit_least_squares_candidate(
            context.problem, arx_model, settings.order, settings.continuous
        )
        if not settings.least_squares_start:
            candidate.loss = math.inf  # it is then returned only if no candidate has a finite loss
        return candidate

    def create_candidates(self, context: FitContext, best: BestCandidate) -> list[LearnerFactory]:
        """Train a residual ensemble if that suits the data, and otherwise return single networks."""
        # Where one row is a Markov state, a recurrent network can learn the step itself.
        probe = None if context.markov_model else probe_residual_ensemble(context, best, Coupling.NONLINEAR)
        if probe:
            single_network = probe_recurrent_network(context, MAX_PROBE_LOSS_RATIO * probe.loss_to_beat)
            if single_network is None:
                partner = train_partner(context, probe)
                train_residual_ensemble(context, best, probe)
                if partner:
                    best.replace_with(average_with_partner(context, replace(best), partner))
                return []
            best.replace_with(single_network)
        settings = context.problem.settings
        problem = replace(
            context.problem, settings=settings.model_copy(update={"context": can_afford_context(settings)})
        )
        return create_neural_candidates(problem, context.arx_models)


def probe_recurrent_network(context: FitContext, required_loss: float) -> BestCandidate | None:
    """Train recurrent networks briefly, and return the best if its loss is below `required_loss`."""
    trainer = context.trainer
    problem = create_teacher_problem(context.problem, use_context=False)
    candidate_count = max(
        1, int(min(problem.settings.budget or math.inf, 1e6) // SECONDS_PER_PROBE_CANDIDATE)
    )
    candidates = create_neural_candidates(problem, context.arx_models, is_teacher=True)[:candidate_count]
    best = BestCandidate(context.baseline.dynamics, required_loss)
    deadline = trainer.budget.compute_deadline(PROBE_TIME_FRACTION)
    trainer.train_candidates("probe", candidates, problem, best, deadline, is_probe=True)
    return None if best.hyperparameters is None else best


def create_teacher_problem(problem: TrainingProblem, use_context: bool) -> TrainingProblem:
    """Return `problem` with the settings of a neural model of the default size."""
    overrides = {"kind": "neural", "order": None, "width": None, "depth": None, "relift": None}
    return replace(problem, settings=problem.settings.model_copy(update=overrides | {"context": use_context}))


def can_afford_context(settings: TrainSettings, time_fraction: float = 1.0) -> bool:
    """Return whether a context is allowed, and `time_fraction` of the budget is long enough to learn it."""
    return settings.context and time_fraction * (settings.budget or math.inf) >= MIN_CONTEXT_SECONDS
