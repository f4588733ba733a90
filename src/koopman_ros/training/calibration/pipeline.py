"""Calibration of a trained model, within a time budget."""

import math
import time
from dataclasses import replace

from koopman_ros.data.dataset import Dataset
from koopman_ros.models.model import Model
from koopman_ros.training.calibration.novelty import fit_novelty_detector
from koopman_ros.training.calibration.prediction_intervals import fit_prediction_intervals
from koopman_ros.training.calibration.spectrum import compute_spectrum
from koopman_ros.training.core.splitting import DataSplit

NOVELTY_TIME_FRACTION = 0.4  # of the time that is left after the spectrum


def estimate_calibration_seconds(data: Dataset, budget: float | None) -> float:
    """Return the time [s] to reserve for `calibrate_model` out of `budget` [s]; 0 without a budget."""
    if not budget:
        return 0.0
    channel_count = len(data.state_names) + len(data.input_names)
    unconstrained_seconds = (
        0.2 + min(data.row_count * channel_count / 4e6, 1.2) + min(channel_count, 1000) / 1000
    )
    return min(0.2 * budget + 0.03, unconstrained_seconds + min(0.02 * budget, 0.6))


def calibrate_model(
    model: Model, split: DataSplit, deadline: float = math.inf, model_before_refit: Model | None = None
) -> Model:
    """Return `model` with its spectrum, novelty detector and prediction intervals.

    Args:
        model: The trained model.
        split: Its training and validation rows.
        deadline: The `time.monotonic()` value by which to finish. With little time, fewer rows are used.
        model_before_refit: If `model` was refitted on the validation rows, the model before that. The
            intervals must be calibrated on held-out errors.
    """
    row_sets = [split.all_rows] if split.all_rows else [split.training, split.validation]
    spectrum = compute_spectrum(model, split.all_rows or split.validation, split.horizon)
    novelty_seconds = NOVELTY_TIME_FRACTION * (deadline - time.monotonic())
    novelty_detector = fit_novelty_detector(model.normalizer, row_sets, model.dt, novelty_seconds)
    intervals = fit_prediction_intervals(
        model_before_refit or model, split.training, split.validation, split.horizon, deadline
    )
    return replace(
        model, prediction_intervals=intervals, novelty_detector=novelty_detector, stored_spectrum=spectrum
    )
