"""Finding the angles on whose sine and cosine the dynamics depend, such as a pendulum's."""

import math

import numpy as np

from koopman_ros.training.core.windows import EpisodeArray
from koopman_ros.training.structure.regression import (
    RESIDUAL_FLOOR,
    SIGNIFICANT_RESIDUAL_RATIO,
    Transitions,
    compute_residual_variances,
    compute_residuals,
    wrap_changes,
)

FULL_TURNS = (2 * math.pi, 360.0)
MIN_WRAPPED_SPAN = 0.81  # of a turn
MAX_WRAPPED_SPAN = 1.01
MAX_WRAPPED_STEP = 0.2  # of a turn; a larger step leaves it unclear whether a jump is a wrap


def find_wrap_periods(rows: EpisodeArray) -> np.ndarray:
    """Return the full turn of each state that jumps by one and is otherwise continuous; 0 for the others."""
    spans = np.ptp(rows.states, axis=0)
    indices = rows.find_window_indices(1, 1)
    periods = np.zeros(len(spans))
    for period in FULL_TURNS:
        for column in np.flatnonzero(
            (spans > MIN_WRAPPED_SPAN * period) & (spans < MAX_WRAPPED_SPAN * period)
        ):
            changes = rows.states[indices + 1, column] - rows.states[indices, column]
            shortest_changes = wrap_changes(changes, np.array(period))
            has_jump = (changes != shortest_changes).any()
            if has_jump and np.abs(shortest_changes).max() < MAX_WRAPPED_STEP * period:
                periods[column] = period
    return periods


def find_periodic_states(transitions: Transitions, candidate_periods: dict[int, float]) -> list[int]:
    """Return the candidates whose sine and cosine explain a state's change far better than their powers do.

    Args:
        transitions: The samples.
        candidate_periods: The full turn of each candidate, by its index among the states.
    """
    if not candidate_periods:
        return []
    indices = list(candidate_periods)
    phases = transitions.states[:, indices] * (2 * np.pi / np.array(list(candidate_periods.values())))
    harmonics = np.stack([np.sin(phases), np.cos(phases)], axis=-1)  # (samples, candidates, 2)
    changes = transitions.changes
    periodic_indices = set()
    for order, regressors in enumerate(transitions.list_regressors()):
        # One projection serves all candidates, so only a promising one costs a regression of its own.
        residuals = compute_residuals(regressors, changes)
        variances = residuals.var(axis=0) + RESIDUAL_FLOOR * changes.var(axis=0)
        new_regressors = compute_residuals(regressors, harmonics.reshape(len(changes), -1))
        for position, index in enumerate(indices):
            joint_residuals = compute_residuals(new_regressors[:, 2 * position : 2 * position + 2], residuals)
            if not (joint_residuals.var(axis=0) < SIGNIFICANT_RESIDUAL_RATIO * variances).any():
                continue
            # Over a limited range a sine can stand in for any smooth term, but no better than a cubic does.
            phase = phases[:, position] - phases[:, position].mean()
            cubic = np.column_stack([regressors, phase**2, phase**3])
            periodic = np.hstack([transitions.list_regressors([index])[order], harmonics[:, position]])
            required_variances = SIGNIFICANT_RESIDUAL_RATIO * compute_residual_variances(cubic, changes)
            if (compute_residual_variances(periodic, changes) < required_variances).any():
                periodic_indices.add(index)
    return sorted(periodic_indices)
