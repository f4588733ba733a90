"""The fixed set of held-out forecasts on which every candidate is scored."""

from functools import partial
from typing import NamedTuple

import numpy as np

from koopman_ros.models.dynamics import Dynamics
from koopman_ros.models.lifted_dynamics import LiftedDynamics
from koopman_ros.models.normalizer import Normalizer
from koopman_ros.models.rollout import forecast_normalized_states, forecast_states, forecast_with_relifting
from koopman_ros.models.transformed_dynamics import get_inner_dynamics
from koopman_ros.numerics.indexing import select_evenly_spaced
from koopman_ros.training.core.splitting import DataSplit

MAX_WINDOW_COUNT = 400
MAX_VALUE_COUNT = 2_000_000  # in all validation forecasts together
STRESS_INPUT_GAIN = 1.4  # the stress test multiplies the logged inputs' deviations by this
STRESS_STEP_COUNT = 800
DIVERGENCE_PENALTY = 10.0  # multiplies the loss of dynamics that fail the stress test


class _ScoredForecast(NamedTuple):
    dynamics: Dynamics
    forecast: np.ndarray
    loss: float


class ValidationSet:
    """Evenly spaced windows of the held-out rows, in normalized coordinates.

    Args:
        split: The training and validation rows.
        normalizer: The coordinates of the dynamics that are scored.
        relift: The number of steps after which lifted dynamics encode their own forecast again, if any.

    Attributes:
        indices: The current row of each window, (windows,).
        initial_states: The states at those rows, (windows, 1, states).
        targets: The states that follow, (windows, horizon, states).
    """

    def __init__(self, split: DataSplit, normalizer: Normalizer, relift: int | None = None) -> None:
        self.training_rows = split.training
        self.rows = split.validation
        self.horizon = split.horizon
        self.max_history = split.max_history
        self.normalizer = normalizer
        self.relift = relift
        indices = self.rows.find_window_indices(self.max_history, self.horizon)
        window_count = np.clip(MAX_VALUE_COUNT // (self.horizon * len(normalizer.mean)), 16, MAX_WINDOW_COUNT)
        self.indices = indices[select_evenly_spaced(len(indices), window_count)]
        states = self.rows.get_trajectories(normalizer, self.indices, self.horizon)
        trajectories = normalizer.normalize_states(states, states[:, 0])
        self.initial_states = trajectories[:, :1]
        self.targets = trajectories[:, 1:]
        self._cache: list[_ScoredForecast] = []  # the first dynamics scored (the baseline), then the best

    def forecast(self, dynamics: Dynamics) -> np.ndarray:
        """Return the normalized forecasts of `dynamics`, in the shape of `targets`."""
        return self._score_forecast(dynamics).forecast

    def score(self, dynamics: Dynamics) -> float:
        """Return the loss by which candidates are ranked, with the penalty for a failed stress test."""
        loss = self._score_forecast(dynamics).loss
        networks = dynamics.networks
        is_cubic = networks is not None and networks.step.activation == "cubic"
        if (
            is_cubic
            and dynamics.transition_matrix is None
            and loss < np.inf
            and self.fails_stress_test(dynamics)
        ):
            return DIVERGENCE_PENALTY * loss
        return loss

    def compute_loss(self, forecast: np.ndarray, weights: np.ndarray | None = None) -> float:
        """Return the mean of (weights * (forecast - targets))², or infinity if that is not finite."""
        with np.errstate(over="ignore", invalid="ignore"):
            errors = forecast - self.targets
            if weights is not None:
                errors *= weights
            loss = float(np.vdot(errors, errors)) / errors.size
        return loss if np.isfinite(loss) else np.inf

    def compute_nmse(self, forecast: np.ndarray) -> float:
        """Return the mean squared error in units of `Normalizer.error_scale`, over non-constant channels."""
        weights = self.normalizer.error_weights
        return self.compute_loss(forecast, weights) / float(np.mean(weights > 0))

    def fails_stress_test(self, dynamics: Dynamics) -> bool:
        """Return whether `dynamics` diverge in long forecasts under inputs larger than the logged ones."""
        rows = self.training_rows
        normalizer = self.normalizer
        steps = min(STRESS_STEP_COUNT, rows.lengths.max() - dynamics.history)
        indices = rows.find_window_indices(dynamics.history, steps)
        states, inputs = rows.get_windows(
            indices[select_evenly_spaced(len(indices), 8)], dynamics.history, steps
        )
        amplified_inputs = normalizer.input_mean + STRESS_INPUT_GAIN * (inputs - normalizer.input_mean)
        future = forecast_states(dynamics, normalizer, states, amplified_inputs)
        with np.errstate(over="ignore", invalid="ignore"):
            return not np.abs(normalizer.normalize_states(future, states[:, -1])).max() < 1e3

    def _score_forecast(self, dynamics: Dynamics) -> _ScoredForecast:
        for cached in self._cache:
            if cached.dynamics is dynamics:
                return cached
        states, inputs = self.rows.get_windows(self.indices, dynamics.history, self.horizon)
        with np.errstate(over="ignore", invalid="ignore"):
            if self.relift and isinstance(get_inner_dynamics(dynamics), LiftedDynamics):
                forecast_segment = partial(forecast_states, dynamics, self.normalizer)
                future = forecast_with_relifting(forecast_segment, states, inputs, self.relift)
                forecast = self.normalizer.normalize_states(future, states[:, -1])
            else:
                forecast = forecast_normalized_states(dynamics, self.normalizer, states, inputs)
                forecast[..., self.normalizer.scale == 0] = 0
        result = _ScoredForecast(dynamics, forecast, self.compute_loss(forecast))
        if len(self._cache) < 2 or result.loss < self._cache[1].loss:
            self._cache[1:] = [result]
        return result
