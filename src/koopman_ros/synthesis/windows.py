"""Windows of the logs, and the forecast errors by which controller design compares models."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from koopman_ros.data.dataset import Dataset
from koopman_ros.errors import KoopmanError
from koopman_ros.models.model import Model
from koopman_ros.models.rollout import forecast_states

FORECAST_STEPS = 10
FORECAST_WINDOW_COUNT = 400
MIN_BLOCK_COUNT = 8  # of which each half of the logs gets every second one
MIN_BLOCK_ROWS = 100  # takes precedence, down to two blocks


class Windows(NamedTuple):
    """Consecutive rows of one episode each."""

    states: np.ndarray  # (windows, rows, states)
    inputs: np.ndarray  # (windows, rows, inputs)


class AffineFit(NamedTuple):
    """The result of `regress_affine`."""

    slopes: np.ndarray  # (regressors, ...)
    residuals: np.ndarray  # (rows, ...)


def sample_windows(data: Dataset, row_count: int, max_count: int) -> Windows:
    """Return up to `max_count` windows of `row_count` rows, drawn without replacement with a fixed seed.

    Raises:
        KoopmanError: If no episode has `row_count` rows.
    """
    counts = np.array([max(len(episode) - row_count + 1, 0) for episode in data.episodes])
    if not counts.any():
        raise KoopmanError(f"the logs are too short to design from; log episodes of over {row_count} rows")
    # Evenly spaced windows could all fall on one phase of a periodic excitation.
    indices = np.sort(np.random.default_rng(0).choice(counts.sum(), min(max_count, counts.sum()), False))
    ends = np.cumsum(counts)
    groups = np.split(indices, np.searchsorted(indices, ends[:-1]))
    states = []
    inputs = []
    for episode, group, first_index in zip(data.episodes, groups, ends - counts, strict=True):
        rows = (group - first_index)[:, None] + np.arange(row_count)
        states.append(episode.states[rows])
        inputs.append(episode.inputs[rows])
    return Windows(np.concatenate(states), np.concatenate(inputs))


def split_into_halves(data: Dataset) -> list[Dataset]:
    """Return two data sets without a common row, which alternate between blocks of the logs."""
    max_piece_count = max(max(map(len, data.episodes)) // MIN_BLOCK_ROWS, 2 if len(data.episodes) == 1 else 1)
    piece_count = min(-(-MIN_BLOCK_COUNT // len(data.episodes)), max_piece_count)
    blocks = []
    for episode in data.episodes:
        length = -(-len(episode) // piece_count)
        blocks += [episode[start : start + length] for start in range(0, len(episode), length)]
    return [replace(data, episodes=blocks[first::2]) for first in range(2)]


def compute_forecast_errors(
    model: Model, data: Dataset, step_count: int = FORECAST_STEPS, shuffled_input: int | None = None
) -> np.ndarray:
    """Return each state's mean squared error over `step_count`, relative to holding the last value.

    Args:
        model: The model to evaluate.
        data: The logs.
        step_count: The forecast horizon.
        shuffled_input: The index of an input that each window takes from another window.

    Returns:
        Shape (states,). A forecast that diverges counts as a large, finite error.
    """
    history = model.history
    states, inputs = sample_windows(data, history + step_count, FORECAST_WINDOW_COUNT)
    if shuffled_input is not None:
        inputs[..., shuffled_input] = np.random.default_rng(0).permutation(inputs[..., shuffled_input])
    future = states[:, history:]
    hold_errors = np.mean((future - states[:, history - 1 : history]) ** 2, axis=(0, 1))
    with np.errstate(all="ignore"):
        forecast = forecast_states(model.dynamics, model.normalizer, states[:, :history], inputs[:, :-1])
        errors = np.fmin((forecast - future) ** 2 / hold_errors, 1e3)
    return np.where(hold_errors > 0, errors.mean(axis=(0, 1)), 0.0)


def regress_affine(regressors: np.ndarray, targets: np.ndarray) -> AffineFit:
    """Fit `targets` (rows, ...) by least squares, as an affine function of `regressors` (rows, count)."""
    centred = regressors - regressors.mean(axis=0)
    centred_targets = targets - targets.mean(axis=0)
    scales = np.where(np.ptp(centred, axis=0) > 0, centred.std(axis=0), np.inf)
    slopes = (np.linalg.lstsq(centred / scales, centred_targets, rcond=1e-10)[0].T / scales).T
    return AffineFit(slopes, centred_targets - centred @ slopes)
