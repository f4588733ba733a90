"""Scores of forecasts that a subscriber received, beside the offline scores on the same data."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from koopman_ros.data.dataset import Dataset
from koopman_ros.errors import KoopmanError
from koopman_ros.models.model import Model
from koopman_ros.report.metrics import compute_nmse, evaluate
from koopman_ros.type_aliases import JsonObject


@dataclass(frozen=True)
class LiveScores:
    """Normalized mean squared errors on one dataset.

    Attributes:
        forecast_count: The number of live forecasts that were scored.
        step_count: The horizon of each forecast.
        live_nmse: Of the received forecasts.
        offline_nmse: Of the same model, evaluated from every row of the log.
        linear_nmse: Of the model's linear baseline, if it has one.
        hold_nmse: Of holding the last value.
    """

    forecast_count: int
    step_count: int
    live_nmse: float
    offline_nmse: float
    linear_nmse: float | None
    hold_nmse: float

    def to_json(self) -> JsonObject:
        """Return the scores under the keys of `koopman demo --json`."""
        return {
            "forecasts": self.forecast_count,
            "steps": self.step_count,
            "live_nmse": self.live_nmse,
            "offline_nmse": self.offline_nmse,
            "linear_nmse": self.linear_nmse,
            "hold_nmse": self.hold_nmse,
        }


def score_live_forecasts(
    model: Model, dataset: Dataset, forecasts: Sequence[np.ndarray], step_count: int
) -> LiveScores:
    """Compare received forecasts with the states that were logged meanwhile.

    Args:
        model: The model that made the forecasts.
        dataset: The log of the same run.
        forecasts: Arrays of shape (steps, 1 + states), whose first column is the time [s].
        step_count: The horizon. Shorter forecasts, and those that extend beyond an episode, are ignored.

    Raises:
        KoopmanError: If no forecast can be scored.
    """
    predictions = []
    targets = []
    for episode in dataset.episodes:
        for forecast in forecasts:
            row_index = round((forecast[0, 0] - episode.time[0]) / dataset.dt)
            if len(forecast) == step_count and 0 < row_index <= len(episode) - step_count:
                predictions.append(forecast[:, 1:])
                targets.append(episode.states[row_index : row_index + step_count])
    if not predictions:
        raise KoopmanError(
            f"no forecast of {step_count} steps was received; check that DDS may use the loopback interface"
        )
    evaluation = evaluate(model, dataset, steps=step_count, stride=1)
    live_nmse = compute_nmse(np.array(predictions), np.array(targets), model.normalizer.error_scale)
    return LiveScores(
        forecast_count=len(predictions),
        step_count=step_count,
        live_nmse=float(live_nmse),
        offline_nmse=evaluation.nmse,
        linear_nmse=evaluation.linear_nmse,
        hold_nmse=evaluation.hold_nmse,
    )
