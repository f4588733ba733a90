"""A recurrent model whose forecast is averaged with the residual ensemble's.

The ensemble corrects a fixed model's forecast, and a recurrent model feeds its corrections back. On new data
they err differently, so their mean is better than either. The recurrent model has one hidden layer of the
ensemble's activation, so that the mean is again one network.
"""

import math
from dataclasses import replace
from functools import partial

from koopman_ros.models.conversions import convert_to_float32
from koopman_ros.models.dynamics import Dynamics
from koopman_ros.models.state_space_dynamics import StateSpaceDynamics
from koopman_ros.training.core.splitting import SMALL_DATASET_ROW_COUNT
from koopman_ros.training.engine.learner import LearnerFactory
from koopman_ros.training.engine.model_selection import BestCandidate
from koopman_ros.training.engine.problem import TrainingProblem
from koopman_ros.training.engine.time_budget import interpolate_deadline
from koopman_ros.training.linear.arx import ArxModel
from koopman_ros.training.linear.arx_search import select_shortest_history
from koopman_ros.training.linear.candidate_config import CandidateConfig
from koopman_ros.training.linear.estimator_base import FitContext
from koopman_ros.training.networks.candidates import select_initial_model
from koopman_ros.training.neural.averaging import average_dynamics
from koopman_ros.training.neural.candidates import (
    ENSEMBLE_MEMBER_WIDTH,
    MAX_ENSEMBLE_MEMBER_ORDER,
    select_order,
)
from koopman_ros.training.neural.ensemble import MEMBER_COUNT, EnsembleLearner
from koopman_ros.training.neural.gauss_newton import count_step_parameters
from koopman_ros.training.neural.learner import NeuralLearner
from koopman_ros.training.residual.network import ACTIVATION
from koopman_ros.training.residual.stage import HISTORY_TOLERANCE, EnsembleProbe

MIN_BUDGET_SECONDS = 15.0
NOMINAL_BUDGET_SECONDS = 30.0  # sizes the model if there is no budget
TIME_FRACTION = 0.25  # a limit, of the time left, and of the refit's
# An ensemble with less than this fraction of the linear model's loss is too accurate to gain.
MIN_ENSEMBLE_LOSS_RATIO = 0.15
MAX_LOSS_RATIO = 2.0  # of the recurrent model's validation loss over the ensemble's
BUDGET_SECONDS_PER_PARAMETER = 0.05  # of each compact member
MIN_MEMBER_COUNT = 3
MAX_STATE_COUNT = 32
WIDE_WIDTH = 96
WIDE_MAX_HISTORY = 30
# Validation rows that repeat the training rows reward memorization, of which the ensemble does more.
WIDE_SELECTION_PENALTY = 0.5


def train_partner(context: FitContext, probe: EnsembleProbe) -> BestCandidate | None:
    """Train the recurrent model, if the budget and the ensemble's `probe` call for one."""
    settings = context.problem.settings
    is_accurate = probe.loss < MIN_ENSEMBLE_LOSS_RATIO * context.baseline.loss
    if is_accurate or (settings.budget or math.inf) < MIN_BUDGET_SECONDS:
        return None
    problem = replace(context.problem, settings=settings.model_copy(update={"context": False}))
    if len(problem.rows) < SMALL_DATASET_ROW_COUNT:
        factories = _create_compact_candidates(problem, context.arx_models)
    else:
        factories = _create_wide_candidates(problem, context.arx_models) if probe.is_limited_by_data else []
    if not factories:
        return None
    partner = BestCandidate(context.baseline.dynamics, math.inf)
    deadline = context.trainer.budget.compute_deadline(TIME_FRACTION)
    context.trainer.train_candidates("recurrent", factories, problem, partner, deadline, is_probe=True)
    return None if partner.hyperparameters is None else partner


def average_with_partner(
    context: FitContext, ensemble: BestCandidate, partner: BestCandidate
) -> BestCandidate:
    """Return the mean of both, weighted by inverse validation loss, or `ensemble` if `partner` is poor."""
    validation = context.problem.validation

    def compute_loss_ratio() -> float:
        is_stable = not validation.fails_stress_test(partner.dynamics)
        return partner.loss / validation.score(ensemble.dynamics) if is_stable else math.inf

    loss_ratio = context.trainer.coordinator.compute_on_rank_zero(compute_loss_ratio)
    if loss_ratio > MAX_LOSS_RATIO:
        return ensemble
    weights = [loss_ratio / (1 + loss_ratio), 1 / (1 + loss_ratio)]

    def average_pair(first: Dynamics, second: Dynamics) -> Dynamics:
        assert isinstance(first, StateSpaceDynamics)
        assert isinstance(second, StateSpaceDynamics)
        return convert_to_float32(average_dynamics([first, second], weights))

    def refit_pair(full_problem: TrainingProblem, deadline: float) -> Dynamics:
        assert ensemble.refit
        recurrent = partner.dynamics
        if partner.refit:
            recurrent = partner.refit(full_problem, interpolate_deadline(deadline, TIME_FRACTION))
        return average_pair(ensemble.refit(full_problem, deadline), recurrent)

    dynamics = average_pair(ensemble.dynamics, partner.dynamics)
    hyperparameters = ensemble.hyperparameters or partner.hyperparameters
    return BestCandidate(dynamics, validation.score(dynamics), hyperparameters, refit_pair, ensemble.curve)


def _create_compact_candidates(problem: TrainingProblem, arx_models: list[ArxModel]) -> list[LearnerFactory]:
    """Return an ensemble of as many compact models as the budget affords, unless that is too few."""
    state_count = arx_models[0].component_count
    order = select_order(state_count, state_count, is_small_dataset=True)
    config = CandidateConfig(
        select_initial_model(arx_models), order, ENSEMBLE_MEMBER_WIDTH, depth=1, activation=ACTIVATION
    )
    budget = problem.settings.budget or NOMINAL_BUDGET_SECONDS
    member_count = int(budget / (BUDGET_SECONDS_PER_PARAMETER * count_step_parameters(config)))
    if order > MAX_ENSEMBLE_MEMBER_ORDER or member_count < MIN_MEMBER_COUNT:
        return []
    return [partial(EnsembleLearner, problem, config, min(member_count, MEMBER_COUNT))]


def _create_wide_candidates(problem: TrainingProblem, arx_models: list[ArxModel]) -> list[LearnerFactory]:
    """Return one wide network with a long history, unless there are too many states."""
    state_count = arx_models[0].component_count
    if state_count > MAX_STATE_COUNT:
        return []
    short_models = [model for model in arx_models if model.history <= WIDE_MAX_HISTORY]
    arx_model = select_shortest_history(short_models or arx_models, HISTORY_TOLERANCE)
    config = CandidateConfig(
        arx_model,
        select_order(state_count, state_count, is_small_dataset=False),
        WIDE_WIDTH,
        depth=1,
        weight_decay=0.1,
        activation=ACTIVATION,
        selection_penalty=WIDE_SELECTION_PENALTY,
    )
    return [partial(NeuralLearner, problem, config, False)]
