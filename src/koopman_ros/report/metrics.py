"""Forecast errors of a model and of its baselines."""

from dataclasses import dataclass, field, replace

import numpy as np

from koopman_ros.data.dataset import Dataset
from koopman_ros.data.screening.pipeline import screen_dataset
from koopman_ros.data.screening.repair import exclude_imputed_rows
from koopman_ros.errors import KoopmanError
from koopman_ros.models.baseline_comparison import describe_baseline_failure
from koopman_ros.models.health import HealthReport, assess_health
from koopman_ros.models.model import Model
from koopman_ros.models.normalizer import invert_scale
from koopman_ros.report.forecasts import (
    ForecastBatch,
    check_forecast_request,
    get_max_history,
    iterate_batches,
)
from koopman_ros.type_aliases import JsonObject

PREDICTOR_NAMES = ("model", "linear", "hold")  # the model, its linear baseline, and holding the last value
DEFAULT_STEPS = 50
# The default stride gives as many forecasts as hold TARGET_VALUE_COUNT values, within these bounds.
MIN_FORECAST_COUNT = 500
MAX_FORECAST_COUNT = 5000
TARGET_VALUE_COUNT = 20_000_000
COVERAGE_FORECAST_COUNT = 2000  # the coverage is measured on about this many of the forecasts


def compute_nmse(forecast: np.ndarray, truth: np.ndarray, std: np.ndarray) -> float:
    """Return the mean of ((truth - forecast) / std)², over the channels (last axis) whose `std` is not 0."""
    return float(np.mean(((truth - forecast) * invert_scale(std))[..., std > 0] ** 2))


@dataclass(frozen=True)
class Evaluation:
    """The errors of three predictors on the same forecasts: "model", and the baselines "linear" and "hold".

    Attributes:
        model: The evaluated model.
        forecast_count: The number of forecasts.
        squared_errors: Each predictor's mean squared error in the data's units, shape (steps, channels).
        nmse_by_gait: Each predictor's NMSE, for each gait that the episodes name.
        coverage: The fraction of values inside the 90 % prediction interval, shape (steps,); None if the
            model is not calibrated.
        health: The result of the predictor's health checks on the same rows.
        notes: What data screening excluded from the scores.
    """

    model: Model
    forecast_count: int
    squared_errors: dict[str, np.ndarray]
    nmse_by_gait: dict[str, dict[str, float]]
    coverage: np.ndarray | None
    health: HealthReport
    notes: list[str] = field(default_factory=list)

    @property
    def steps(self) -> int:
        """The forecast horizon."""
        return len(self.squared_errors["model"])

    @property
    def nmse(self) -> float:
        """The model's normalized mean squared error."""
        return float(self.compute_normalized_errors().mean())

    @property
    def linear_nmse(self) -> float:
        """The NMSE of the linear baseline."""
        return float(self.compute_normalized_errors("linear").mean())

    @property
    def hold_nmse(self) -> float:
        """The NMSE of holding the last value."""
        return float(self.compute_normalized_errors("hold").mean())

    @property
    def verdict(self) -> str | None:
        """A sentence that names the baseline that the model does not beat; None if it beats both."""
        return describe_baseline_failure(self.model.kind, self.nmse, self.linear_nmse, self.hold_nmse)

    def compute_normalized_errors(self, name: str = "model") -> np.ndarray:
        """Return the NMSE of the predictor `name`, shape (steps, non-constant channels).

        The errors are in units of `Normalizer.error_scale`, as in training.
        """
        scale = self.model.normalizer.error_scale
        return self.squared_errors[name][:, scale > 0] / scale[scale > 0] ** 2

    def compute_channel_nmse(self, name: str = "model") -> np.ndarray:
        """Return the NMSE of the predictor `name` on each non-constant channel, over its own variance."""
        std = self.model.state_std
        return self.squared_errors[name].mean(axis=0)[std > 0] / std[std > 0] ** 2

    def to_dict(self) -> JsonObject:
        """Return the results as JSON values, as `koopman evaluate --json` prints them."""
        state_names = self.model.state_names
        varying_names = [state_names[index] for index in np.flatnonzero(self.model.state_std)]
        rmse = np.sqrt(self.squared_errors["model"].mean(axis=0))
        return {
            "steps": self.steps,
            "forecasts": self.forecast_count,
            "nmse": self.nmse,
            "linear_nmse": self.linear_nmse,
            "hold_nmse": self.hold_nmse,
            "verdict": self.verdict,
            "nmse_by_step": self.compute_normalized_errors().mean(axis=1).tolist(),
            "nmse_by_channel": dict(zip(varying_names, self.compute_channel_nmse().tolist(), strict=True)),
            "rmse_by_channel": dict(zip(state_names, rmse.tolist(), strict=True)),
            "nmse_by_gait": self.nmse_by_gait,
            "coverage_by_step": None if self.coverage is None else self.coverage.tolist(),
            "health": self.health,
            "notes": self.notes,
        }


def evaluate(model: Model, data: Dataset, steps: int | None = None, stride: int | None = None) -> Evaluation:
    """Score the forecasts of `model` and of its baselines on `data`, given the logged inputs.

    Args:
        model: The model to score.
        data: Episodes with the model's channels and sample period.
        steps: The forecast horizon. By default 50, or half the longest episode if that is less.
        stride: The number of rows between forecasts. The default gives 500 to 5000 forecasts.

    Raises:
        KoopmanError: If `data` does not match the model, or no episode is longer than `steps`.
    """
    check_forecast_request(model, data, steps, stride)
    data = screen_dataset(data)
    max_length = max(map(len, data.episodes))
    steps = steps or max(1, min(DEFAULT_STEPS, max_length // 2))
    if max_length <= steps:
        raise KoopmanError(
            f"the longest episode has {max_length} rows, too few for {steps} steps; reduce --steps"
        )
    # Forecasts start from the first row with a full history, if the longest episode allows that.
    first_row = min(get_max_history(model), max_length - steps) - 1
    data = replace(data, episodes=exclude_imputed_rows(data.episodes, first_row + 1 + steps))
    stride = stride or _choose_stride(data, steps)

    coverage_stride = max(1, data.row_count // stride // COVERAGE_FORECAST_COUNT)
    accumulator = _ErrorAccumulator(model, steps, coverage_stride)
    for batch in iterate_batches(data, steps, first_row, steps, stride):
        accumulator.add_batch(batch)
    return Evaluation(
        model=model,
        forecast_count=accumulator.forecast_count,
        squared_errors=accumulator.compute_mean_squared_errors(),
        nmse_by_gait=accumulator.compute_nmse_by_gait(),
        coverage=accumulator.compute_coverage(),
        health=assess_health(model, data.episodes, accumulator.compute_validation_horizon_nmse()),
        notes=data.screening_notes,
    )


def _choose_stride(data: Dataset, steps: int) -> int:
    forecast_count = TARGET_VALUE_COUNT // (steps * len(data.state_names))
    forecast_count = min(max(forecast_count, MIN_FORECAST_COUNT), MAX_FORECAST_COUNT)
    return max(1, data.row_count // forecast_count)


class _ErrorAccumulator:
    """Sums the errors of batches, so that memory does not grow with the number of forecasts."""

    def __init__(self, model: Model, steps: int, coverage_stride: int) -> None:
        self.forecast_count = 0
        self._model = model
        self._steps = steps
        self._coverage_stride = coverage_stride
        # The weights that turn squared errors (steps, channels) into an NMSE by a weighted sum.
        inverse_variances = invert_scale(model.normalizer.error_scale) ** 2
        self._nmse_weights = inverse_variances / np.count_nonzero(model.state_std) / steps
        self._error_sums = {name: np.zeros((steps, len(model.state_names))) for name in PREDICTOR_NAMES}
        self._gait_counts: dict[str, int] = {}
        self._gait_nmse_sums: dict[str, np.ndarray] = {}  # in the order of PREDICTOR_NAMES
        self._coverage_count = 0
        self._coverage_sums = np.zeros(steps)

    def add_batch(self, batch: ForecastBatch) -> None:
        """Compute the forecasts of `batch`, and accumulate their errors."""
        model = self._model
        targets = batch.compute_unwrapped_targets(model)
        forecasts = batch.compute_forecasts(model)
        errors = forecasts - targets
        linear_errors = errors
        if baseline := model.baseline:
            linear_errors = batch.compute_forecasts(baseline) - batch.compute_unwrapped_targets(baseline)
        error_sums = list(map(_sum_squares, (errors, linear_errors, batch.initial_states - targets)))
        for name, error_sum in zip(PREDICTOR_NAMES, error_sums, strict=True):
            self._error_sums[name] += error_sum
        self._add_coverage(batch, forecasts, targets)
        self.forecast_count += len(targets)
        if batch.episode.info.get("gait"):
            gait = str(batch.episode.info["gait"])
            nmse_sums = np.array([np.sum(error_sum * self._nmse_weights) for error_sum in error_sums])
            self._gait_counts[gait] = self._gait_counts.get(gait, 0) + len(targets)
            self._gait_nmse_sums[gait] = self._gait_nmse_sums.get(gait, 0) + nmse_sums

    def compute_mean_squared_errors(self) -> dict[str, np.ndarray]:
        """Return `Evaluation.squared_errors`."""
        return {name: error_sum / self.forecast_count for name, error_sum in self._error_sums.items()}

    def compute_nmse_by_gait(self) -> dict[str, dict[str, float]]:
        """Return `Evaluation.nmse_by_gait`."""
        return {
            gait: dict(zip(PREDICTOR_NAMES, (nmse_sums / self._gait_counts[gait]).tolist(), strict=True))
            for gait, nmse_sums in self._gait_nmse_sums.items()
        }

    def compute_coverage(self) -> np.ndarray | None:
        """Return `Evaluation.coverage`."""
        return self._coverage_sums / self._coverage_count if self._coverage_count else None

    def compute_validation_horizon_nmse(self) -> float:
        """Return the model's NMSE over at most the horizon on which it was validated."""
        horizon = self._model.scores.get("steps", self._steps)
        squared_errors = self._error_sums["model"][:horizon] / self.forecast_count
        return float(np.sum(squared_errors.mean(axis=0) * self._nmse_weights) * self._steps)

    def _add_coverage(self, batch: ForecastBatch, forecasts: np.ndarray, targets: np.ndarray) -> None:
        model = self._model
        # The offset continues the stride across batches.
        subset = slice(-self.forecast_count % self._coverage_stride, None, self._coverage_stride)
        if model.prediction_intervals is None or not len(targets[subset]):
            return
        coverage_batch = replace(batch, start_rows=batch.start_rows[subset])
        low, high = coverage_batch.compute_intervals(model, forecasts[subset])
        is_covered = (low <= targets[subset]) & (targets[subset] <= high)
        self._coverage_count += len(is_covered)
        self._coverage_sums += is_covered.sum(axis=0)[:, model.state_std > 0].mean(axis=1)


def _sum_squares(errors: np.ndarray) -> np.ndarray:
    """Sum the squares of `errors` (batch, steps, channels) over the batch."""
    return np.einsum("bsc,bsc->sc", errors, errors)
