"""A test of whether one row of a log is a Markov state, so that a model needs no history.

A linear model uses a long history to approximate nonlinearity, so its best history does not answer this. The
test fits a nonlinear one-step model in closed form, and forecasts the validation windows from one row each.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from koopman_ros.models.normalizer import Normalizer
from koopman_ros.models.residual_mlp import DenseLayer, ResidualMlp
from koopman_ros.models.rollout import forecast_with_relifting
from koopman_ros.numerics.indexing import select_evenly_spaced
from koopman_ros.training.core.validation import ValidationSet

MAX_CHANNEL_COUNT = 16  # random features do not resolve a function of more states and inputs
FEATURE_COUNT = 300
FEATURE_SLOPE_RANGE = (0.2, 2.0)  # per standard deviation
SAMPLE_COUNT = 4000
RIDGES = (1e-12, 1e-9, 1e-6)
WINDOW_COUNT = 64
ERROR_QUANTILE = 0.9  # over windows; unlike the mean, it ignores the few in which the model extrapolates
MAX_HOLD_ERROR_RATIO = 1e-3
MAX_LINEAR_ERROR_RATIO = 0.03

# Makes rows consistent whose channels are functions of each other, such as an angle and its sine.
type Projection = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class OneStepModel:
    """y[k+1] = y[k] + network(y[k], u[k]), in normalized coordinates that are anchored again at each step."""

    network: ResidualMlp
    normalizer: Normalizer
    project_rows: Projection | None = None

    def advance_states(self, states: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        """Return the rows after `states` (batch, 1, n) under `inputs` (batch, 1, m), in the data's units."""
        newest = states[:, 0]
        increments = self.network(_compute_regressors(self.normalizer, states, inputs))
        normalized = self.normalizer.normalize_states(states, newest) + increments[:, None]
        rows = self.normalizer.denormalize_states(normalized, newest)
        return self.project_rows(rows) if self.project_rows else rows

    def forecast_states(self, states: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        """Return (batch, steps, n) from `states` (batch, 1, n) and `inputs` (batch, steps, m)."""
        with np.errstate(over="ignore", invalid="ignore"):
            return forecast_with_relifting(self.advance_states, states, inputs, 1)


def fit_markov_model(
    validation: ValidationSet, linear_loss: float, project_rows: Projection | None = None
) -> OneStepModel | None:
    """Return a one-step model that proves one row to be a Markov state, or None if there is none.

    Its error over the horizon must be below `linear_loss`, the validation loss of the linear model with its
    own best history, and negligible beside either that or the hold-last error.
    """
    rows = validation.rows
    normalizer = validation.normalizer
    if rows.states.shape[1] + rows.inputs.shape[1] > MAX_CHANNEL_COUNT:
        return None
    selected = select_evenly_spaced(len(validation.indices), WINDOW_COUNT)
    states, inputs = rows.get_windows(validation.indices[selected], 1, validation.horizon)

    def compute_error(forecast: np.ndarray) -> float:
        with np.errstate(over="ignore", invalid="ignore"):
            errors = normalizer.normalize_states(forecast, states[:, 0]) - validation.targets[selected]
            window_errors = np.nan_to_num(np.mean(errors**2, axis=(1, 2)), nan=np.inf)
        return float(np.quantile(window_errors, ERROR_QUANTILE, method="higher"))

    models = [replace(model, project_rows=project_rows) for model in _fit_ridge_path(validation)]
    errors = [compute_error(model.forecast_states(states, inputs)) for model in models]
    negligible_error = max(MAX_HOLD_ERROR_RATIO * compute_error(states), MAX_LINEAR_ERROR_RATIO * linear_loss)
    max_error = min(negligible_error, linear_loss)
    return models[int(np.argmin(errors))] if min(errors) < max_error else None


def _fit_ridge_path(validation: ValidationSet) -> list[OneStepModel]:
    """Regress the training rows' increments on random tanh features, once for each of `RIDGES`."""
    rows = validation.training_rows
    normalizer = validation.normalizer
    indices = rows.find_window_indices(1, 1)
    indices = indices[select_evenly_spaced(len(indices), SAMPLE_COUNT)]
    regressors = _compute_regressors(normalizer, *rows.get_windows(indices, 1, 1))
    increments = np.diff(rows.get_normalized_states(normalizer, indices, np.arange(2)), axis=1)[:, 0]
    layer = _sample_feature_layer(regressors)
    features = np.hstack(
        [np.ones((len(indices), 1)), regressors, np.tanh(regressors @ layer.weight + layer.bias)]
    )
    gram = features.T @ features / len(indices)
    cross = features.T @ increments / len(indices)

    def solve_ridge(ridge: float) -> OneStepModel:
        weights = np.linalg.solve(gram + ridge * np.eye(len(gram)), cross)
        bias, slopes, readout = np.split(weights, [1, -FEATURE_COUNT])
        return OneStepModel(ResidualMlp(slopes, bias[0], [layer], readout, "tanh"), normalizer)

    return [solve_ridge(ridge) for ridge in RIDGES]


def _compute_regressors(normalizer: Normalizer, states: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    encoder_inputs = normalizer.normalize_history(states, inputs[:, :0])
    return np.hstack([encoder_inputs, normalizer.normalize_inputs(inputs[:, 0])])


def _sample_feature_layer(regressors: np.ndarray) -> DenseLayer:
    """Sample units that are centered on rows of `regressors`, and read one to three of its columns.

    A term in an equation of motion usually depends on few variables.
    """
    rng = np.random.default_rng(0)
    shape = (regressors.shape[1], FEATURE_COUNT)
    is_read = rng.random(shape).argsort(axis=0) <= rng.integers(3, size=FEATURE_COUNT)
    directions = rng.normal(size=shape) * is_read
    slopes = np.geomspace(*FEATURE_SLOPE_RANGE, FEATURE_COUNT)
    weight = directions / np.linalg.norm(directions, axis=0) * slopes
    centers = rng.choice(regressors, FEATURE_COUNT)
    return DenseLayer(weight, -np.einsum("fi,if->f", centers, weight))
