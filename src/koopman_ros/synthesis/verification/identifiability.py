"""Checks that the logs show the effect of each input."""

from collections.abc import Collection

import numpy as np

from koopman_ros.control.wiring import get_command_names
from koopman_ros.data.dataset import Dataset
from koopman_ros.errors import KoopmanError, format_names
from koopman_ros.synthesis.verification.plant_models import PlantModel
from koopman_ros.synthesis.windows import (
    FORECAST_STEPS,
    compute_forecast_errors,
    regress_affine,
    sample_windows,
)

MAX_ROW_COUNT = 5000
MIN_INDEPENDENT_FRACTION = 1e-6  # of an input's variance
MIN_EXCITATION_TO_NOISE = 4.0  # the ratio of that variance to what feedback of the sensor noise would give
# Shuffling an input must increase some state's forecast error by this fraction, plus the absolute amount.
MIN_RELATIVE_EFFECT = 0.03
MIN_ABSOLUTE_EFFECT = 1e-6
EFFECT_HORIZONS = (FORECAST_STEPS, 50)  # [samples]; the second finds a delayed or slow effect
EXCITATION_HINT = "log again with independent excitation on each input, such as from `koopman excite`"


def check_excitation(data: Dataset, noise_std: np.ndarray, servo_names: Collection[str]) -> None:
    """Raise a `KoopmanError` if an input is a linear function of the states and the other inputs.

    Args:
        data: The logs.
        noise_std: The result of `estimate_sensor_noise`.
        servo_names: The inputs that a state follows, and so predicts even without feedback.
    """
    states, inputs = (values[:, 0] for values in sample_windows(data, 1, MAX_ROW_COUNT))
    state_count = states.shape[1]
    for index, name in enumerate(get_command_names(data.schema)):
        command = inputs[:, index]
        feedback = states * (name not in servo_names)
        for regressors, cause in (
            (feedback, "feedback of the states"),
            (np.hstack([feedback, np.delete(inputs, index, axis=1)]), "the other inputs and the states"),
        ):
            gains, residual = regress_affine(regressors, command)
            noise_variance = np.sum((gains[:state_count] * noise_std) ** 2)
            threshold = MIN_EXCITATION_TO_NOISE * noise_variance + MIN_INDEPENDENT_FRACTION * command.var()
            if residual.var() < min(threshold, 0.5 * command.var()):
                raise KoopmanError(
                    f"input '{name}' has no excitation: up to sensor noise, it is determined by {cause}, "
                    f"so its effect is not identifiable; {EXCITATION_HINT}"
                )


def check_input_effects(plant_models: list[PlantModel]) -> None:
    """Raise a `KoopmanError` if shuffling an input does not worsen the held-out forecasts of every model."""
    names = get_command_names(plant_models[0].model.schema)
    ineffective_names = [
        name
        for index, name in enumerate(names)
        if not any(
            all(_has_effect(model, index, steps) for model in plant_models) for steps in EFFECT_HORIZONS
        )
    ]
    if ineffective_names:
        raise KoopmanError(
            f"input {format_names(ineffective_names)} has no effect on any sensor in the logs; check that it "
            "reaches the actuator, log it with a larger amplitude, or remove it from the inputs"
        )


def _has_effect(plant_model: PlantModel, input_index: int, step_count: int) -> bool:
    model, data, _ = plant_model
    step_count = min(step_count, max(map(len, data.episodes)) - model.history)
    errors = compute_forecast_errors(model, data, step_count)
    shuffled_errors = compute_forecast_errors(model, data, step_count, input_index)
    return bool((shuffled_errors > (1 + MIN_RELATIVE_EFFECT) * errors + MIN_ABSOLUTE_EFFECT).any())
