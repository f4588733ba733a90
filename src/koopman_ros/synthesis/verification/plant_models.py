"""Two models of the plant that share no training row, on which a controller is tried."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from koopman_ros.data.dataset import Dataset
from koopman_ros.models.model import Model
from koopman_ros.synthesis.windows import compute_forecast_errors, split_into_halves


class PlantModel(NamedTuple):
    """A model of one half of the logs, the other half, and its forecast errors (states,) there."""

    model: Model
    held_out_data: Dataset
    errors: np.ndarray


def fit_plant_models(data: Dataset, fit_model: Callable[[Dataset], Model]) -> list[PlantModel]:
    """Apply `fit_model` to each half of `data`."""
    halves = split_into_halves(data)
    plant_models = []
    for training_data, held_out_data in (halves, halves[::-1]):
        model = fit_model(training_data)
        plant_models.append(PlantModel(model, held_out_data, compute_forecast_errors(model, held_out_data)))
    return plant_models


def get_mean_error(plant_models: list[PlantModel]) -> float:
    """Return the mean held-out forecast error, relative to holding the last value."""
    return float(np.mean([plant_model.errors for plant_model in plant_models]))
