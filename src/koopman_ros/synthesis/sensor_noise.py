"""Separates white sensor noise from a model's error, in the residuals of one-step predictions.

Sensor noise enters two consecutive residuals with opposite signs. Process noise and model error do not.
"""

import numpy as np

from koopman_ros.data.dataset import Dataset
from koopman_ros.models.model import Model
from koopman_ros.models.rollout import forecast_states
from koopman_ros.synthesis.windows import regress_affine, sample_windows

WINDOW_COUNT = 4000
MAX_UNEXPLAINED_FRACTION = 1e-3  # of the mean square of a state's change
NOISE_TOLERANCE = 1.2  # allows for the sampling error of the noise's variance


def estimate_sensor_noise(data: Dataset, model: Model | None = None) -> np.ndarray:
    """Return the noise's standard deviation (states,), from the residuals of linear fits and of `model`."""
    states, inputs = sample_windows(data, 3, WINDOW_COUNT)
    increments = np.diff(states, axis=1).reshape(2 * len(states), -1)
    variance = np.zeros(states.shape[2])
    # An input that is feedback of the true state makes the measured state redundant, which hides its noise.
    for channels in (states, np.concatenate([states, inputs], axis=-1)):
        residuals = regress_affine(channels[:, :2].reshape(len(increments), -1), increments).residuals
        variance = np.maximum(variance, _estimate_noise_variance(residuals.reshape(len(states), 2, -1)))
    if model:  # model error can only hide the noise
        variance = np.maximum(variance, _estimate_noise_variance(_compute_residuals(model, data)))
    return np.sqrt(variance)


def is_model_exact(model: Model, data: Dataset) -> bool:
    """Return whether sensor noise explains the error of `model`, which then has the form of the equations."""
    residuals = _compute_residuals(model, data)
    unexplained = np.mean(residuals**2, axis=(0, 1)) - 2 * NOISE_TOLERANCE * _estimate_noise_variance(
        residuals
    )
    increments = np.diff(sample_windows(data, 2, WINDOW_COUNT).states, axis=1)
    return bool((unexplained <= MAX_UNEXPLAINED_FRACTION * np.mean(increments**2, axis=(0, 1))).all())


def _compute_residuals(model: Model, data: Dataset) -> np.ndarray:
    """Return pairs of consecutive residuals, (windows, 2, states)."""
    states, inputs = sample_windows(data, model.history + 2, WINDOW_COUNT)
    histories = [slice(first, first + model.history) for first in range(2)]
    predictions = [
        forecast_states(model.dynamics, model.normalizer, states[:, rows], inputs[:, rows])
        for rows in histories
    ]
    return states[:, -2:] - np.concatenate(predictions, axis=1)


def _estimate_noise_variance(residuals: np.ndarray) -> np.ndarray:
    return np.maximum(-np.mean(residuals[:, 0] * residuals[:, 1], axis=0), 0.0)
