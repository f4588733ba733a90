"""The estimators of the model kinds "koopman" and "bilinear"."""

import math
from contextlib import AbstractContextManager

from koopman_ros.models.dynamics import Dynamics
from koopman_ros.training.core.splitting import SMALL_DATASET_ROW_COUNT
from koopman_ros.training.engine.learner import LearnerFactory
from koopman_ros.training.engine.model_selection import BestCandidate
from koopman_ros.training.engine.problem import TrainingProblem
from koopman_ros.training.engine.trainer import NEGLIGIBLE_LOSS
from koopman_ros.training.koopman.autonomous import fit_autonomous_model
from koopman_ros.training.koopman.bilinear_learner import BilinearLearner
from koopman_ros.training.koopman.candidates import create_koopman_candidates
from koopman_ros.training.koopman.closed_form import fit_closed_form_candidate
from koopman_ros.training.koopman.learner import KoopmanLearner
from koopman_ros.training.linear.arx_search import select_shortest_history
from koopman_ros.training.linear.estimator_base import Estimator, FitContext
from koopman_ros.training.networks.distillation import DistillationSampler
from koopman_ros.training.networks.gradient_learner import isolate_torch_threads
from koopman_ros.training.neural.candidates import create_neural_candidates
from koopman_ros.training.neural.estimator import (
    can_afford_context,
    create_teacher_problem,
    probe_recurrent_network,
)
from koopman_ros.training.residual.network import Coupling
from koopman_ros.training.residual.stage import probe_residual_ensemble, train_residual_ensemble

TEACHER_TIME_FRACTION = 0.2
TEACHER_ROUND_COUNT = 3
MAX_TEACHER_LOSS_RATIO = 0.5  # a teacher is used only if its loss is below this fraction of the ARX model's
MIN_TEACHER_BUDGET = 9.0  # [s]; with less, a teacher would be too inaccurate to help
# A student is less accurate than its teacher, so the probe must beat the ensemble's by a wide margin.
MAX_PROBE_LOSS_RATIO = 0.4
MIN_STUDENT_BUDGET = 45.0  # [s]


class KoopmanEstimator(Estimator):
    """Trains a lifted-linear model, by distillation from a neural teacher if the system has inputs."""

    coupling = Coupling.NONE
    learner_class = KoopmanLearner

    def uses_symmetry(self, problem: TrainingProblem) -> bool:
        """Return whether there may be a teacher, which alone uses the symmetry."""
        return _uses_teacher(problem)

    def configure_threads(self) -> AbstractContextManager[None]:
        """Let the learners set torch's thread count, and restore it afterwards."""
        return isolate_torch_threads()

    def fit(self, context: FitContext) -> BestCandidate:
        """Train the candidates. Data without inputs has its own recipe."""
        return super().fit(context) if context.problem.rows.inputs.shape[1] else fit_autonomous_model(context)

    def create_initial_candidate(self, context: FitContext) -> BestCandidate:
        """Return the linear model in modal form."""
        arx_model = select_shortest_history(context.arx_models)
        return fit_closed_form_candidate(context.problem, arx_model, use_dictionary=False)

    def create_candidates(self, context: FitContext, best: BestCandidate) -> list[LearnerFactory]:
        """Train a residual ensemble if that suits the data. Otherwise return students of a teacher."""
        probe = None
        if ensemble_probe := probe_residual_ensemble(context, best, self.coupling):
            if _is_student_promising(context):
                probe = probe_recurrent_network(context, MAX_PROBE_LOSS_RATIO * ensemble_probe.loss_to_beat)
            if probe is None:
                train_residual_ensemble(context, best, ensemble_probe)
                return []
        # With a budget, a probe has had as much time as a teacher gets.
        teacher = (
            probe.dynamics if probe and context.problem.settings.budget else _train_teacher(context, best)
        )
        sampler = DistillationSampler(context.problem, teacher)
        return create_koopman_candidates(context.problem, context.arx_models, sampler, self.learner_class)


class BilinearEstimator(KoopmanEstimator):
    """Trains a bilinear model by the same recipe. Without inputs, that is a lifted-linear one."""

    coupling = Coupling.BILINEAR
    learner_class = BilinearLearner


def _uses_teacher(problem: TrainingProblem) -> bool:
    settings = problem.settings
    has_time = (settings.budget or math.inf) >= MIN_TEACHER_BUDGET
    return settings.distil and problem.rows.inputs.size > 0 and not settings.steps and has_time


def _is_student_promising(context: FitContext) -> bool:
    """Return whether distillation can beat the ensemble: it needs exact data, or much data and time."""
    problem = context.problem
    has_time = (problem.settings.budget or math.inf) >= MIN_STUDENT_BUDGET
    is_large = len(problem.rows) >= SMALL_DATASET_ROW_COUNT
    return _uses_teacher(problem) and (context.markov_model is not None or (is_large and has_time))


def _train_teacher(context: FitContext, best: BestCandidate) -> Dynamics | None:
    """Train a neural model for distillation. Return None if it is skipped or too inaccurate."""
    problem = context.problem
    settings = problem.settings
    trainer = context.trainer
    arx_model = select_shortest_history(context.arx_models)
    if not (_uses_teacher(problem) and best.loss > NEGLIGIBLE_LOSS):
        return None
    teacher_problem = create_teacher_problem(problem, can_afford_context(settings, TEACHER_TIME_FRACTION))
    best_teacher = BestCandidate(best.dynamics, MAX_TEACHER_LOSS_RATIO * arx_model.loss)
    trainer.train_candidates(
        "teacher",
        create_neural_candidates(teacher_problem, context.arx_models, is_teacher=True),
        problem,
        best_teacher,
        trainer.budget.compute_deadline(TEACHER_TIME_FRACTION),
        TEACHER_ROUND_COUNT,
    )
    return None if best_teacher.hyperparameters is None else best_teacher.dynamics
