"""Blocked cross-validation of ARX models, from one Gram matrix for each block of rows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from koopman_ros.numerics.indexing import select_evenly_spaced
from koopman_ros.numerics.thread_pool import map_in_parallel
from koopman_ros.training.core.validation import ValidationSet
from koopman_ros.training.core.windows import EpisodeArray
from koopman_ros.training.linear.arx import ArxModel
from koopman_ros.training.linear.sensitivity import compute_sensitivity_penalties

TRAINING_BLOCK_COUNT = 4  # the validation rows are one more block
MIN_WINDOW_COUNT = 16  # in one block, if it has that many
MAX_LOSS = 1e100  # replaces the loss of a forecast that overflows
LOSS_FLOOR_FRACTION = 0.01  # of the mean loss; keeps a block at rest from dominating the geometric mean


class _Windows(NamedTuple):
    """Forecasts of one block, in principal components."""

    rows: EpisodeArray
    indices: np.ndarray  # (windows,) the current row of each
    targets: np.ndarray  # (steps, components, windows)
    projection_loss: float  # the mean squared part of the targets that is outside the principal axes


class ArxCrossValidator:
    """Scores ARX models on each block of rows after fitting them to the other blocks.

    The blocks are `TRAINING_BLOCK_COUNT` contiguous parts of the training rows, and the validation rows.
    The score is the geometric mean of their losses, so that the hardest block does not decide alone.

    Args:
        validation: Supplies the rows, the normalizer and the horizon.
        axes: The principal axes of the models, (states, components).
        sampling_fraction: The fraction of the validation windows to use. Below 1, only the validation
            rows are scored.
    """

    def __init__(self, validation: ValidationSet, axes: np.ndarray, sampling_fraction: float) -> None:
        self._validation = validation
        self._axes = axes
        rows = validation.training_rows
        window_count = max(MIN_WINDOW_COUNT, round(sampling_fraction * len(validation.indices)))
        block_window_count = max(MIN_WINDOW_COUNT, window_count // TRAINING_BLOCK_COUNT)
        self._all_validation_windows = self._select_windows(validation.rows, validation.indices, window_count)
        self._validation_windows = self._select_windows(
            validation.rows, validation.indices, block_window_count
        )
        self._block_starts = np.linspace(0, len(rows), TRAINING_BLOCK_COUNT + 1).astype(int)
        self._block_windows: dict[int, _Windows] = {}
        indices = rows.find_window_indices(validation.max_history, validation.horizon)
        for block in range(TRAINING_BLOCK_COUNT if sampling_fraction == 1 else 0):
            start, stop = self._block_starts[block : block + 2]
            block_indices = indices[(indices >= start) & (indices + validation.horizon <= stop)]
            if len(block_indices):
                self._block_windows[block] = self._select_windows(rows, block_indices, block_window_count)

    def select_ridge(self, unfitted: ArxModel, ridges: Sequence[float]) -> ArxModel:
        """Fit `unfitted` to the training rows with the best of `ridges`, and set its losses."""
        validation = self._validation
        normalizer = validation.normalizer
        rows = validation.training_rows
        samples = unfitted.select_samples(rows)
        block_samples = np.split(samples, np.searchsorted(samples, self._block_starts[1:-1]))
        grams = [unfitted.compute_gram(rows, normalizer, indices) for indices in block_samples]
        training_gram = np.sum(grams, axis=0)
        models = list(unfitted.solve_ridge_path(training_gram, ridges))
        block_losses = [self._compute_losses(models, self._validation_windows)]

        if self._block_windows:
            sample_count = max(1, len(samples) * len(validation.rows) // len(rows))  # at the same density
            indices = replace(unfitted, max_sample_count=sample_count).select_samples(validation.rows)
            total_gram = training_gram + unfitted.compute_gram(validation.rows, normalizer, indices)
            for block, windows in self._block_windows.items():
                fold_models = list(unfitted.solve_ridge_path(total_gram - grams[block], ridges))
                block_losses.append(self._compute_losses(fold_models, windows))

        floors = LOSS_FLOOR_FRACTION * np.mean(block_losses, axis=0) + np.finfo(float).tiny
        losses = np.exp(np.log(np.array(block_losses) + floors).mean(axis=0))
        selection_losses = losses * compute_sensitivity_penalties(models, validation)
        best_index = int(np.argmin(selection_losses))
        return replace(
            models[best_index],
            loss=float(self._compute_losses([models[best_index]], self._all_validation_windows)[0]),
            selection_loss=float(selection_losses[best_index]),
        )

    def _select_windows(self, rows: EpisodeArray, indices: np.ndarray, count: int) -> _Windows:
        indices = indices[select_evenly_spaced(len(indices), count)]
        steps = np.arange(1, self._validation.horizon + 1)
        targets = rows.get_normalized_states(self._validation.normalizer, indices, steps)
        components = targets @ self._axes
        projection_loss = 0.0
        if components.shape != targets.shape:
            projection_loss = float(np.mean((targets - components @ self._axes.T) ** 2))
        return _Windows(rows, indices, np.ascontiguousarray(components.transpose(1, 2, 0)), projection_loss)

    def _compute_losses(self, models: list[ArxModel], windows: _Windows) -> np.ndarray:
        """Return the mean squared forecast error of each of `models`, which share a history length."""
        normalizer = self._validation.normalizer
        history = models[0].history
        rows = windows.rows
        features = models[0].compute_features(rows.get_encoder_inputs(normalizer, windows.indices, history))
        inputs = rows.get_normalized_inputs(normalizer, windows.indices, history, self._validation.horizon)
        value_count = len(windows.indices) * self._validation.horizon * len(self._axes)

        def compute_loss(model: ArxModel) -> float:
            with np.errstate(over="ignore", invalid="ignore"):
                errors = model.predict_components(features, inputs)
                errors -= windows.targets
                loss = float(np.vdot(errors, errors)) / value_count + windows.projection_loss
            return loss if loss < MAX_LOSS else MAX_LOSS

        return np.array(list(map_in_parallel(compute_loss, models)))
