"""Limiting the nonlinear kinds to one row of history, where that row is a Markov state.

On a clean log a long history is slightly more accurate, but it amplifies sensor noise, and fails when a
forecast starts from fewer rows.
"""

from dataclasses import replace

from koopman_ros.training.core.markov import Projection, fit_markov_model
from koopman_ros.training.linear.arx_search import select_shortest_history
from koopman_ros.training.linear.estimator_base import FitContext

MIN_BUDGET_SECONDS = 2.0  # with less, the result is mostly the linear model, which needs its history


def limit_history(context: FitContext, project_rows: Projection | None = None) -> FitContext:
    """Return `context` with its `markov_model` and the setting `history` at 1, if one row suffices."""
    problem = context.problem
    settings = problem.settings
    has_short_budget = settings.budget is not None and settings.budget < MIN_BUDGET_SECONDS
    # A model for control has a linear decoder and raw inputs, so it too needs delays for nonlinearity.
    if has_short_budget or settings.for_control or (settings.history or 1) > 1:
        return context
    markov_model = fit_markov_model(
        problem.validation, select_shortest_history(context.arx_models).loss, project_rows
    )
    if not context.trainer.coordinator.is_true_on_all_ranks(markov_model is not None):
        return context
    return replace(
        context,
        problem=replace(problem, settings=settings.model_copy(update={"history": 1})),
        arx_models=context.arx_models[:1],
        markov_model=markov_model,
    )
