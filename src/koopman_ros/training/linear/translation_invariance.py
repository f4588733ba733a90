"""A test of whether the dynamics depend on the absolute value of states that appear to drift."""

import numpy as np

from koopman_ros.numerics.indexing import select_evenly_spaced
from koopman_ros.training.core.validation import ValidationSet
from koopman_ros.training.core.windows import EpisodeArray

MAX_SAMPLE_COUNT = 2000
MAX_CHANNEL_COUNT = 128  # with more states and inputs, the test is skipped
MIN_ERROR_RATIO = 0.1  # of the cubic regression's validation error to the linear one's


def is_translation_invariant(validation: ValidationSet, state_indices: np.ndarray) -> bool:
    """Return False if squares and cubes of the given states explain nearly all of the linear one-step error.

    A state that settles into one of several equilibria has a trend, and a linear model forecasts it equally
    well in relative coordinates. Those would hide the restoring force from a nonlinear model.

    Args:
        validation: Supplies the training rows, the validation rows and a normalizer with fixed coordinates.
        state_indices: The states that would be measured from their newest value.
    """
    normalizer = validation.normalizer
    if len(normalizer.mean) + len(normalizer.input_mean) > MAX_CHANNEL_COUNT:
        return True

    def sample_regression(rows: EpisodeArray, degree: int) -> tuple[np.ndarray, np.ndarray]:
        indices = rows.find_window_indices(1, 1)
        indices = indices[select_evenly_spaced(len(indices), MAX_SAMPLE_COUNT)]
        transitions = rows.get_normalized_states(normalizer, indices, np.arange(2))
        states = transitions[:, 0]
        inputs = normalizer.normalize_inputs(rows.inputs[indices])
        powers = [states[:, state_indices] ** exponent for exponent in range(2, degree + 1)]
        regressors = np.hstack([states, inputs, np.ones((len(indices), 1)), *powers])
        return regressors, transitions[:, 1]

    def compute_validation_error(degree: int) -> float:
        weights = np.linalg.lstsq(*sample_regression(validation.training_rows, degree), rcond=None)[0]
        regressors, targets = sample_regression(validation.rows, degree)
        return float(np.mean((regressors @ weights - targets) ** 2))

    return compute_validation_error(3) >= MIN_ERROR_RATIO * compute_validation_error(1)
