"""Adaptation of the published prediction interval to its measured coverage, by quantile tracking."""

import math
from collections import deque
from dataclasses import dataclass

import numpy as np

from koopman_ros.serving.forecaster import Forecaster

TRACKING_STRIDE = 10  # rows between tracked forecasts, for which the learning rates are set
TRACKED_STEP_COUNT = 50  # later steps would delay the feedback; they get the same scale
MAX_AGE_ROW_COUNT = 200  # older forecasts are discarded after a stall
MIN_VALUE_COUNT = 10  # an update from fewer values of each state is proportionally smaller
COMMON_LEARNING_RATE = 0.2
STATE_LEARNING_RATE = 0.1
INITIAL_RATE_BOOST = 2.0  # the learning rates start at 1 + this times their final values
BOOST_HALF_UPDATE_COUNT = 20
LOG_SCALE_BOUNDS = (-math.log(8), math.log(100))
REPORTED_UPDATE_COUNT = 100  # in the moving average of the coverage


@dataclass
class _PendingInterval:
    row_index: int  # at which the forecast starts
    changes: np.ndarray  # (steps, states) from `_compute_changes`
    half_widths: np.ndarray  # (steps, states) as published
    scored_step_count: int = 0


class IntervalTracker:
    """Scores published intervals against later measurements, and sets `Forecaster.interval_scales`.

    Let e[c] be the fraction of newly measured values of state c outside their interval, less 1 - `level`.
    An update adds `COMMON_LEARNING_RATE` mean(e) + `STATE_LEARNING_RATE` e[c] to the log of that state's
    scale. While the scale stays within its bounds, e must therefore average to zero, for any errors.

    Args:
        forecaster: Supplies the model, the forecasts and the measured rows.
        level: The coverage level of the published interval.
        is_adaptive: If False, the coverage is only measured.
    """

    def __init__(self, forecaster: Forecaster, level: float, is_adaptive: bool = True) -> None:
        self._forecaster = forecaster
        self._level = level
        self._is_adaptive = is_adaptive
        self._is_varying = forecaster.model.normalizer.std > 0
        self._log_scales = np.zeros(self._is_varying.sum())
        self._pending: list[_PendingInterval] = []
        self._episode_count = forecaster.sampler.episode_count
        self._update_count = 0
        self._coverages: deque[float] = deque(maxlen=REPORTED_UPDATE_COUNT)

    def get_diagnostics(self) -> dict[str, object]:
        """Return the key-value pairs for /diagnostics."""
        return {
            "band_coverage": f"{np.mean(self._coverages):.3f}" if self._coverages else "unknown",
            "band_scale": f"{np.exp(self._log_scales.mean()):.3g}",
        }

    def track_forecast(self, lag: int = 0) -> None:
        """Record the interval of the forecaster's last forecast, and score earlier ones up to its first row.

        Only every `TRACKING_STRIDE`-th row is tracked, and only if the model has prediction intervals.

        Args:
            lag: The number of rows by which that forecast's start precedes the newest row.
        """
        forecaster = self._forecaster
        if forecaster.row_index % TRACKING_STRIDE or forecaster.model.prediction_intervals is None:
            return
        forecast = forecaster.get_last_forecast(lag)
        forecast = forecast._replace(states=forecast.states[:TRACKED_STEP_COUNT])
        newest = _PendingInterval(
            forecaster.row_index,
            self._compute_changes(forecast.history[-1], forecast.states),
            forecaster.compute_half_widths(forecast, self._level),
        )
        if forecaster.sampler.episode_count != self._episode_count:
            self._episode_count = forecaster.sampler.episode_count
            self._pending.clear()
        is_outside = self._score_pending_intervals(lag)
        if len(is_outside):
            self._update_scales(is_outside[:, self._is_varying])
        self._pending.append(newest)

    def _compute_changes(self, initial_state: np.ndarray, states: np.ndarray) -> np.ndarray:
        """Return `states` - `initial_state`, independent of whole turns and of a quaternion's sign."""
        normalizer = self._forecaster.model.normalizer
        changes = states - initial_state
        if len(normalizer.quaternion_indices):
            changes *= normalizer.compute_anchor(initial_state).sign
        return changes

    def _score_pending_intervals(self, lag: int) -> np.ndarray:
        """Return whether each newly measured value is outside its interval, (values, states)."""
        current_row = self._forecaster.row_index
        window = self._forecaster.sampler.get_window(MAX_AGE_ROW_COUNT, lag, wrap=False)
        assert window is not None
        results = [np.empty((0, len(self._is_varying)), bool)]
        unfinished = []
        for interval in self._pending:
            age = current_row - interval.row_index
            if not 0 < age < len(window.states):
                continue
            rows = window.states[-age - 1 :]
            steps = slice(interval.scored_step_count, min(age, len(interval.changes)))
            errors = self._compute_changes(rows[0], rows[1:][steps]) - interval.changes[steps]
            results.append(np.abs(errors) > interval.half_widths[steps])
            interval.scored_step_count = steps.stop
            if age < len(interval.changes):
                unfinished.append(interval)
        self._pending = unfinished
        return np.concatenate(results)

    def _update_scales(self, is_outside: np.ndarray) -> None:
        miss_rates = is_outside.mean(axis=0)
        self._coverages.append(1 - float(miss_rates.mean()))
        if not self._is_adaptive:
            return
        self._update_count += 1
        gain = 1 + INITIAL_RATE_BOOST / (1 + self._update_count / BOOST_HALF_UPDATE_COUNT)
        gain *= min(len(is_outside) / MIN_VALUE_COUNT, 1)
        excess = miss_rates - (1 - self._level)
        self._log_scales += gain * (COMMON_LEARNING_RATE * excess.mean() + STATE_LEARNING_RATE * excess)
        self._log_scales = self._log_scales.clip(*LOG_SCALE_BOUNDS)
        self._forecaster.interval_scales[self._is_varying] = np.exp(self._log_scales)
