"""The recipe of every nonlinear kind for logs of moderate size, and the decision whether it applies."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from koopman_ros.training.core.settings import TrainSettings
from koopman_ros.training.core.splitting import SMALL_DATASET_ROW_COUNT
from koopman_ros.training.engine.model_selection import BestCandidate
from koopman_ros.training.engine.problem import TrainingProblem
from koopman_ros.training.engine.trainer import NEGLIGIBLE_LOSS
from koopman_ros.training.linear.arx_search import select_shortest_history
from koopman_ros.training.linear.estimator_base import FitContext
from koopman_ros.training.residual.base_models import BaseModel
from koopman_ros.training.residual.features import EnsembleBase, select_history
from koopman_ros.training.residual.folds import assign_folds
from koopman_ros.training.residual.learner import Parameters, Regularization, ResidualEnsembleLearner
from koopman_ros.training.residual.narx_selection import select_narx_structure
from koopman_ros.training.residual.network import Coupling

PROBE_TIME_FRACTION = 0.2  # a limit, of the time left
REFIT_TIME_FRACTION = 0.35  # of the time left after the probes
MAX_REFIT_SECONDS = 10.0
WEAK_REGULARIZATION = Regularization(weight_decay=0.03, noise=0.0, outlier_weight=0.01)
STRONG_REGULARIZATION = Regularization(weight_decay=0.3, noise=0.15, outlier_weight=0.04)
MAX_OUT_OF_FOLD_ERROR_RATIO = 0.5  # above it, the amount of data limits the accuracy
LIMITED_DATA_MARGIN = 0.8  # then the validation loss is unreliable, and a single network must gain more
# With a longer budget, one round would overfit a small limited log, so rounds stop early instead.
MAX_LIMITED_BUDGET_SECONDS = 45.0
# A long history lets a linear model imitate nonlinearity, which makes its residual harder to learn.
HISTORY_TOLERANCE = 0.05
MIN_RIDGE = 1e-8  # with less, it amplifies sensor noise, which the members would have to cancel
MIN_BUDGET_SECONDS = 3.0
MAX_VALUE_COUNT = 1_000_000  # in the training rows; with more, the time is better spent on one wide network
MAX_HORIZON = 200
MIN_FOLD_WINDOW_COUNT = 10
# The ensemble has its own architecture and optimizer, so it is skipped if any of these is not at its default.
ARCHITECTURE_SETTINGS = (
    "order",
    "width",
    "depth",
    "max_latency",
    "activation",
    "optimiser",
    "steps",
    "batch",
    "window",
    "noise",
    "weight_decay",
    "lift_inputs",
    "linear_decoder",
    "for_control",
    "relift",
    "continuous",
    "least_squares_start",
)


class EnsembleProbe(NamedTuple):
    """A briefly trained ensemble, and what it shows."""

    learner: ResidualEnsembleLearner
    parameters: Parameters  # the learner's; a resumed run skips its steps
    loss: float  # on the validation rows; at most the linear model's
    is_limited_by_data: bool  # whether the members predict their held-out folds poorly

    @property
    def loss_to_beat(self) -> float:
        """The loss with which that of a single network is compared."""
        return self.loss * (LIMITED_DATA_MARGIN if self.is_limited_by_data else 1.0)


def probe_residual_ensemble(
    context: FitContext, best: BestCandidate, coupling: Coupling
) -> EnsembleProbe | None:
    """Train the ensemble briefly, or return None if it does not suit the settings or the data.

    Args:
        context: The problem.
        best: The result to beat. It is updated only if the members predict their held-out folds.
        coupling: Determines the class of the model.
    """
    problem = context.problem
    trainer = context.trainer
    arx_model = select_shortest_history(context.arx_models, HISTORY_TOLERANCE)
    history = select_history(arx_model, problem)
    if best.loss <= NEGLIGIBLE_LOSS or not _is_applicable(problem, history):
        return None
    if arx_model.ridge < MIN_RIDGE:
        arx_model = replace(arx_model, ridge=MIN_RIDGE).refit(problem.rows, problem.normalizer)
    narx_structure = None
    if coupling == Coupling.NONLINEAR:
        narx_structure = trainer.coordinator.compute_on_rank_zero(
            lambda: select_narx_structure(problem, history, context.baseline.loss)
        )
    base = EnsembleBase.from_model(BaseModel(arx_model, narx_structure), problem)
    probe = ResidualEnsembleLearner(problem, base, coupling, WEAK_REGULARIZATION)
    probe.stop = trainer.budget.stop
    probe_best = replace(best)
    deadline = trainer.budget.compute_deadline(PROBE_TIME_FRACTION)
    trainer.train_candidates("ensemble", [lambda: probe], problem, probe_best, deadline, is_probe=True)

    def summarize_probe() -> tuple[Parameters, float, float]:
        loss = problem.validation.score(probe.export())
        return probe.get_parameters(), probe.score_out_of_fold().error_ratio, loss

    parameters, error_ratio, loss = trainer.coordinator.compute_on_rank_zero(summarize_probe)
    is_limited_by_data = error_ratio > MAX_OUT_OF_FOLD_ERROR_RATIO
    if not is_limited_by_data:
        best.replace_with(probe_best)
    return EnsembleProbe(probe, parameters, min(loss, context.baseline.loss), is_limited_by_data)


def train_residual_ensemble(context: FitContext, best: BestCandidate, probe: EnsembleProbe) -> None:
    """Train the ensemble for the remaining time, and update `best` if it is better.

    It continues from `probe` or, if the data limits the accuracy, starts again with strong regularization.
    """
    problem = context.problem
    trainer = context.trainer
    is_limited_by_data = probe.is_limited_by_data
    is_small = len(problem.rows) < SMALL_DATASET_ROW_COUNT
    can_overfit = (
        is_limited_by_data and is_small and (problem.settings.budget or 0) > MAX_LIMITED_BUDGET_SECONDS
    )

    def create_learner() -> ResidualEnsembleLearner:
        regularization = STRONG_REGULARIZATION if is_limited_by_data else WEAK_REGULARIZATION
        learner = ResidualEnsembleLearner(
            problem, probe.learner.base, probe.learner.network.coupling, regularization, probe.learner.windows
        )
        if not is_limited_by_data:
            learner.set_parameters(probe.parameters)
        learner.uses_all_time = not can_overfit
        learner.stop = trainer.budget.stop
        return learner

    is_refitted = problem.settings.refit and is_small
    deadline = trainer.budget.deadline
    if is_refitted:
        deadline = max(trainer.budget.compute_deadline(1 - REFIT_TIME_FRACTION), deadline - MAX_REFIT_SECONDS)
    trainer.train_candidates("ensemble", [create_learner], problem, best, deadline)


def _is_applicable(problem: TrainingProblem, history: int) -> bool:
    """Decide from the settings and the data alone, so that a busy machine does not change the decision."""
    settings = problem.settings
    rows = problem.rows
    defaults = TrainSettings()
    if any(getattr(settings, name) != getattr(defaults, name) for name in ARCHITECTURE_SETTINGS):
        return False
    if settings.budget is not None and settings.budget < MIN_BUDGET_SECONDS:
        return False
    if rows.states.size + rows.inputs.size > MAX_VALUE_COUNT or problem.horizon > MAX_HORIZON:
        return False
    # An autonomous system and a field that is weighted by energy do better with a single network.
    is_weighted_by_energy = not np.array_equal(problem.normalizer.error_scale, problem.normalizer.std)
    if not rows.inputs.size or is_weighted_by_energy:
        return False
    folds = assign_folds(rows.find_window_indices(history, problem.horizon), rows.lengths, problem.horizon)
    return all(len(fold) >= MIN_FOLD_WINDOW_COUNT for fold in folds.held_out)
