"""Online adaptation: least-squares updates of a model, selected by their error on new data."""

from dataclasses import replace

import numpy as np

from koopman_ros.errors import KoopmanError
from koopman_ros.models.least_squares_updates import create_updates
from koopman_ros.models.model import Model
from koopman_ros.models.normalizer import invert_scale

FORGETTING_WINDOWS = 50  # the time constant of the least-squares weights
ERROR_AVERAGING_WINDOWS = 8  # the time constant of the errors by which a candidate is selected
MAX_WINDOW_STEPS = 200
MIN_EXCITATION_RATIO = 0.02  # a window with less than this fraction of the motion in validation is skipped
DIVERGED_ERROR = 1e12


class OnlineAdapter:
    """Adapts the linear parts of a model to a stream of rows.

    The candidates are the trained model and one model for each least-squares update. Each is scored on a
    window before it is fitted to it. Call `learn_window` every `stride` rows, and forecast with `model`.

    Args:
        trained_model: The model to adapt. It is never modified.

    Attributes:
        model: The candidate with the lowest recent error.
        steps: The forecast horizon within a window.
        window_row_count: The number of rows that `learn_window` expects.
        stride: The number of rows between calls of `learn_window`.
        update_count: The number of windows that were not skipped.

    Raises:
        KoopmanError: If the model's dynamics type does not support adaptation.
    """

    def __init__(self, trained_model: Model) -> None:
        self._updates = create_updates(trained_model.dynamics, trained_model.normalizer)
        if not self._updates:
            raise KoopmanError(
                f"the dynamics type '{trained_model.dynamics.type_tag}' does not support online adaptation; "
                "set adapt to false, or train a built-in model kind"
            )
        self.trained_model = trained_model
        self.model = trained_model
        horizon = trained_model.scores.get("steps", 50)
        self.steps: int = min(trained_model.relift_steps or horizon, horizon, MAX_WINDOW_STEPS)
        self.window_row_count = trained_model.history + self.steps
        self.stride = max(1, self.steps // 2)
        self.update_count = 0
        self._candidates = [trained_model] * (1 + len(self._updates))  # index 0 stays the trained model
        self._mean_errors = np.zeros(len(self._candidates))

    def learn_window(self, states: np.ndarray, inputs: np.ndarray) -> None:
        """Score the candidates on the newest rows, fit the updates to them, and select `model`.

        Args:
            states: Shape (window_row_count, n), in the data's units.
            inputs: The inputs between those rows, shape (window_row_count - 1, m).
        """
        if not self._is_excited(states):
            return
        errors = np.array([self._compute_error(model, states, inputs) for model in self._candidates])
        trained_error = errors[0]
        clipped_errors = errors.clip(max=10 * trained_error)
        self._mean_errors += (clipped_errors - self._mean_errors) / ERROR_AVERAGING_WINDOWS
        for index, update in enumerate(self._updates, 1):
            update.add_windows(states[None], inputs[None], 1 - 1 / FORGETTING_WINDOWS)
            self._candidates[index] = replace(self.trained_model, dynamics=update.solve_dynamics())
        # The new solutions have not run yet, so each is checked for divergence before it is selected.
        for index in np.argsort(self._mean_errors, kind="stable").tolist():
            candidate = self._candidates[index]
            if index == 0 or self._compute_error(candidate, states, inputs) < 2 * trained_error:
                self.model = candidate
                break
        self.update_count += 1

    def _is_excited(self, states: np.ndarray) -> bool:
        """Return whether the hold-last NMSE of the window is large enough to be informative."""
        history = self.trained_model.history
        weights = invert_scale(self.trained_model.normalizer.error_scale)
        hold_nmse = np.mean(((states[history:] - states[history - 1]) * weights)[:, weights > 0] ** 2)
        return bool(hold_nmse > MIN_EXCITATION_RATIO * self.trained_model.scores.get("hold_nmse", 1.0))

    def _compute_error(self, model: Model, states: np.ndarray, inputs: np.ndarray) -> float:
        """Return the mean squared error of the window's forecast, in normalized coordinates."""
        try:
            future = model.forecast(states[: model.history], inputs, self.steps)
        except KoopmanError:
            return DIVERGED_ERROR
        errors = (future - states[model.history :]) * model.normalizer.inverse_scale
        return float(np.mean(errors.clip(-1e6, 1e6) ** 2))
