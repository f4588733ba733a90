"""Grid search for the history length and ridge penalty of an ARX model, by cross-validation."""

from collections.abc import Sequence

import numpy as np

from koopman_ros.errors import KoopmanError
from koopman_ros.models.normalizer import Normalizer
from koopman_ros.numerics.indexing import select_evenly_spaced
from koopman_ros.numerics.pca import compute_principal_axes
from koopman_ros.training.core.splitting import DataSplit
from koopman_ros.training.core.validation import ValidationSet
from koopman_ros.training.core.windows import EpisodeArray
from koopman_ros.training.linear.arx import MAX_SAMPLE_COUNT, ArxModel
from koopman_ros.training.linear.cross_validation import ArxCrossValidator
from koopman_ros.training.linear.drift_augmentation import sample_drift_offsets

HISTORIES = (1, 2, 3, 5, 8, 12, 20, 30, 50)
RIDGES = (
    1e-13,
    1e-9,
    1e-6,
    1e-4,
    1e-3,
    1e-2,
    1e-1,
    1.0,
    100.0,
)  # the last approximates the hold-last forecast
MAX_SEARCH_FEATURE_COUNT = 1024  # limits the histories that the search tries
MAX_FEATURE_COUNT = 8192  # limits a history that the user sets
MAX_COMPONENT_COUNT = 512
PCA_SAMPLE_COUNT = 4000
EXACT_LOSS = 1e-20  # ends the search
# Larger models try only the penalties near the previous history's, and a plateau ends the search.
MAX_SMALL_FEATURE_COUNT = 200
RIDGE_NEIGHBOUR_COUNT = 2  # on each side
# A search uses fewer samples and windows if it has less time than this, or than its first model needs.
FULL_SAMPLING_SECONDS = 0.2


def fit_arx_models(
    split: DataSplit,
    validation: ValidationSet,
    history: int | None,
    max_seconds: float,
    ridges: Sequence[float] = RIDGES,
) -> list[ArxModel]:
    """Fit ARX models of increasing history length until the selection loss stops improving.

    Args:
        split: Supplies the training rows and the horizon.
        validation: Supplies the normalizer and the validation windows.
        history: The only history length to fit, or None to search `HISTORIES`.
        max_seconds: Limits the estimated duration [s] of the search. The clock is not read, so the
            machine's load does not change the result. At least one model is fitted.
        ridges: The ridge penalties to try for each history length.

    Returns:
        The model with the best penalty for each history length, shortest first.

    Raises:
        KoopmanError: If `history` gives more than `MAX_FEATURE_COUNT` features.
    """
    rows = split.training
    normalizer = validation.normalizer
    input_count = rows.inputs.shape[1]
    axes = _fit_principal_axes(rows, normalizer)
    features_per_row = axes.shape[1] + input_count
    if history and history * features_per_row > MAX_FEATURE_COUNT:
        raise KoopmanError(
            f"a history of {history} rows gives {history * features_per_row} features, over the limit of "
            f"{MAX_FEATURE_COUNT}; lower 'history'"
        )
    max_history = min(split.max_history, max(MAX_SEARCH_FEATURE_COUNT // features_per_row, 1))
    lengths = [history] if history else [length for length in HISTORIES if length <= max_history]
    shortest = ArxModel(axes, lengths[0], input_count, split.horizon, MAX_SAMPLE_COUNT)
    required_seconds = max(FULL_SAMPLING_SECONDS, _estimate_seconds(shortest, len(rows), validation))
    sampling_fraction = float(np.clip(max_seconds / required_seconds, 0.25, 1))
    sample_count = round(sampling_fraction * MAX_SAMPLE_COUNT)
    cross_validator = ArxCrossValidator(validation, axes, sampling_fraction)

    models: list[ArxModel] = []
    estimated_seconds = 0.0
    for length in lengths:
        feature_count = length * features_per_row
        unfitted = ArxModel(axes, length, input_count, split.horizon, sample_count)
        estimated_seconds += sampling_fraction * _estimate_seconds(unfitted, len(rows), validation)
        if models and estimated_seconds > max_seconds:
            break
        candidate_ridges = ridges
        if models and feature_count > MAX_SMALL_FEATURE_COUNT:
            index = ridges.index(models[-1].ridge)
            first_index = max(index - RIDGE_NEIGHBOUR_COUNT, 0)
            candidate_ridges = ridges[first_index : index + RIDGE_NEIGHBOUR_COUNT + 1]
        models.append(cross_validator.select_ridge(unfitted, candidate_ridges))
        losses = [model.selection_loss for model in models]
        if losses[-1] < EXACT_LOSS or (feature_count > MAX_SMALL_FEATURE_COUNT and _has_plateaued(losses)):
            break
    return models


def select_shortest_history(models: list[ArxModel], tolerance: float = 0.02) -> ArxModel:
    """Return the first of `models` whose selection loss is within the fraction `tolerance` of the lowest."""
    lowest_loss = min(model.selection_loss for model in models)
    return next(model for model in models if model.selection_loss <= (1 + tolerance) * lowest_loss + 1e-18)


def _fit_principal_axes(rows: EpisodeArray, normalizer: Normalizer) -> np.ndarray:
    """Compute the principal axes of the normalized states, (states, components)."""
    indices = select_evenly_spaced(len(rows), PCA_SAMPLE_COUNT)
    states = rows.get_normalized_states(normalizer, indices, np.zeros(1, int))[:, 0]
    states += sample_drift_offsets(normalizer, np.random.default_rng(0), len(states))
    return compute_principal_axes(states.T @ states, MAX_COMPONENT_COUNT).axes


def _has_plateaued(losses: list[float]) -> bool:
    """Return whether the last three losses improved by less than 2 %."""
    return len(losses) > 4 and min(losses[-3:]) > 0.98 * min(losses[:-3])


def _estimate_seconds(model: ArxModel, row_count: int, validation: ValidationSet) -> float:
    """Estimate the time [s] to cross-validate and realize `model` on one core, from its operation counts."""
    feature_count = model.history * (model.component_count + model.input_count)
    sample_count = min(row_count, model.max_sample_count)
    gathering = 1e-8 * sample_count * model.history * len(model.axes)
    gram_matrices = 3e-11 * sample_count * feature_count**2
    solves = 1.8e-9 * feature_count**3
    forecasts = model.horizon * (
        5e-4 + 1e-9 * len(validation.indices) * feature_count * model.component_count
    )
    return gathering + gram_matrices + solves + forecasts
