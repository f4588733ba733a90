"""Deciding, on validation forecasts of several horizons, whether a model encodes its own forecast again."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from koopman_ros.models.dynamics import Dynamics
from koopman_ros.models.rollout import forecast_states, forecast_with_relifting
from koopman_ros.numerics.indexing import select_evenly_spaced
from koopman_ros.training.core.validation import ValidationSet

MIN_HORIZON_COUNT = 3
MAX_HORIZON_COUNT = 8  # in a long forecast, as far as the validation rows allow
WINDOW_COUNT = 16
MAX_RELIFT_LOSS_RATIO = 0.5


def compute_long_losses(
    dynamics: Dynamics, validation: ValidationSet, relift_choices: Sequence[int | None] = (None,)
) -> list[float]:
    """Return the mean squared normalized error of long forecasts, on the same windows for all dynamics.

    There is one loss for each of `relift_choices`: the steps after which a forecast is encoded again, or None
    for never. It is infinite if the forecasts diverge, or if the validation episodes are shorter than
    `MIN_HORIZON_COUNT` horizons.
    """
    rows = validation.rows
    normalizer = validation.normalizer
    steps = min(MAX_HORIZON_COUNT * validation.horizon, rows.median_length - validation.max_history)
    if steps < MIN_HORIZON_COUNT * validation.horizon:
        return [math.inf] * len(relift_choices)
    indices = rows.find_window_indices(validation.max_history, steps)
    indices = indices[select_evenly_spaced(len(indices), WINDOW_COUNT)]
    states, inputs = rows.get_windows(indices, dynamics.history, steps)
    targets = rows.get_trajectories(normalizer, indices, steps)[:, 1:]
    forecast = partial(forecast_states, dynamics, normalizer)
    losses = []
    for relift_steps in relift_choices:
        with np.errstate(over="ignore", invalid="ignore"):
            errors = forecast_with_relifting(forecast, states, inputs, relift_steps or steps) - targets
            loss = float(np.mean((errors * normalizer.inverse_scale) ** 2))
        losses.append(loss if math.isfinite(loss) else math.inf)
    return losses


def select_relift_steps(dynamics: Dynamics, validation: ValidationSet) -> int | None:
    """Return the horizon if encoding the forecast again that often halves the long loss, else None."""
    loss, relifted_loss = compute_long_losses(dynamics, validation, (None, validation.horizon))
    return validation.horizon if relifted_loss < MAX_RELIFT_LOSS_RATIO * loss else None
