"""Selecting the terms of a sparse NARX model, and deciding whether it replaces the ARX model."""

from dataclasses import replace

import numpy as np

from koopman_ros.models.rollout import forecast_normalized_states
from koopman_ros.numerics.indexing import select_evenly_spaced
from koopman_ros.training.engine.problem import TrainingProblem
from koopman_ros.training.residual.narx import LAG_COUNT, RIDGE, NarxStructure, solve_ridge
from koopman_ros.training.residual.terms import create_terms

HISTORIES = (4, 10)
MAX_CHANNEL_COUNT = 16  # states and inputs
WINDOW_COUNT = 100  # of whole forecasts, on which terms are selected
MAX_TERM_COUNT = 10
SHORTLIST_SIZE = 6  # the terms with the best one-step fit, whose forecasts are compared
# A term must lower the loss to this fraction. Those that gain less make long forecasts worse.
MAX_TERM_LOSS_RATIO = 0.7
# Of the validation loss over the linear model's. The ensemble learns a smaller gain just as well.
MAX_MODEL_LOSS_RATIO = 0.25
MAX_GROWTH_PER_HORIZON = 1.01  # of the affine part, in a stable model


def select_narx_structure(
    problem: TrainingProblem, max_history: int, linear_loss: float
) -> NarxStructure | None:
    """Return the structure with the best forecasts, if its validation loss is far below `linear_loss`."""
    histories = [history for history in HISTORIES if history <= max_history]
    if not histories or problem.rows.states.shape[1] + problem.rows.inputs.shape[1] > MAX_CHANNEL_COUNT:
        return None
    results = [_select_terms(_create_dictionary(problem, history), problem) for history in histories]
    structure, _ = min(results, key=lambda result: result[1])
    if not structure.terms:
        return None
    dynamics = structure.fit_dynamics(problem)
    # The terms are bounded, so the affine part decides whether a forecast can diverge.
    spectral_radius = np.abs(np.linalg.eigvals(dynamics.step.weight[: dynamics.order])).max()
    if problem.settings.is_stable and spectral_radius > MAX_GROWTH_PER_HORIZON ** (1 / problem.horizon):
        return None
    is_better = problem.validation.score(dynamics) < MAX_MODEL_LOSS_RATIO * linear_loss
    return structure if is_better else None


def _create_dictionary(problem: TrainingProblem, history: int) -> NarxStructure:
    """Return the structure that has every candidate term."""
    normalizer = problem.normalizer
    state_count = len(normalizer.mean)
    input_count = len(normalizer.input_mean)
    structure = NarxStructure(history, input_count, np.ones(state_count), ~normalizer.is_drifting, [])
    structure = replace(
        structure, change_scale=np.sqrt(np.mean(structure.sample_steps(problem)[1] ** 2, axis=0))
    )
    signals = structure.sample_steps(problem)[0] @ structure.create_signal_matrices()[0]
    zeros = np.concatenate(
        [
            -normalizer.mean * normalizer.inverse_scale,
            np.zeros(state_count),
            normalizer.normalize_inputs(np.zeros(input_count)),
        ]
    )
    is_factor = np.repeat([True, False, True], [state_count, state_count, input_count])
    return replace(structure, terms=create_terms(signals, zeros, is_factor))


def _select_terms(dictionary: NarxStructure, problem: TrainingProblem) -> tuple[NarxStructure, float]:
    """Add terms one at a time while they improve the forecasts (forward selection)."""
    state_count = len(dictionary.change_scale)
    gram = dictionary.compute_gram(problem)
    affine_columns, lagged_columns, target_columns = np.split(
        np.arange(len(gram)), [dictionary.order + dictionary.input_count + 1, len(gram) - state_count]
    )
    term_columns = lagged_columns.reshape(-1, LAG_COUNT)
    rows = problem.rows
    indices = rows.find_window_indices(problem.validation.max_history, problem.horizon)
    indices = indices[select_evenly_spaced(len(indices), WINDOW_COUNT)]
    windows = rows.get_windows(indices, dictionary.history, problem.horizon)
    targets = rows.get_normalized_states(problem.normalizer, indices, np.arange(1, problem.horizon + 1))

    def compute_loss(term_indices: list[int]) -> float:
        columns = np.concatenate([affine_columns, *term_columns[term_indices], target_columns])
        coefficients = solve_ridge(gram[np.ix_(columns, columns)], state_count)
        dynamics = dictionary.select_terms(term_indices).build_dynamics(coefficients)
        with np.errstate(over="ignore", invalid="ignore"):
            errors = forecast_normalized_states(dynamics, problem.normalizer, *windows) - targets
            return float(np.nan_to_num(np.mean(errors**2), nan=np.inf))

    selected: list[int] = []
    loss = compute_loss(selected)
    while len(selected) < min(MAX_TERM_COUNT, len(term_columns)):
        regressor_columns = np.concatenate([affine_columns, *term_columns[selected]])
        gains = _compute_one_step_gains(gram, regressor_columns, term_columns, target_columns)
        gains[selected] = -np.inf
        shortlist = np.argsort(-gains)[:SHORTLIST_SIZE].tolist()
        new_loss, index = min((compute_loss([*selected, index]), index) for index in shortlist)
        if not new_loss < MAX_TERM_LOSS_RATIO * loss:
            break
        selected.append(index)
        loss = new_loss
    return dictionary.select_terms(selected), loss


def _compute_one_step_gains(
    gram: np.ndarray, regressor_columns: np.ndarray, term_columns: np.ndarray, target_columns: np.ndarray
) -> np.ndarray:
    """Return the fraction of each target's residual variance that each term explains, summed over targets."""
    cross_moments = gram[regressor_columns]
    gram = gram + RIDGE * np.eye(len(gram))
    gram -= cross_moments.T @ np.linalg.solve(
        gram[np.ix_(regressor_columns, regressor_columns)], cross_moments
    )
    term_moments = gram[term_columns[:, :, None], term_columns[:, None]]
    correlations = gram[term_columns[:, :, None], target_columns] / np.sqrt(gram.diagonal()[target_columns])
    return np.sum(correlations * (np.linalg.pinv(term_moments) @ correlations), axis=(1, 2))
