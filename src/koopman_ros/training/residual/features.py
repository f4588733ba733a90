"""The features that a residual ensemble gets from its base model, and its training windows."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from koopman_ros.models.normalizer import Normalizer, flatten_rows, invert_scale, stack_input_windows
from koopman_ros.models.residual_mlp import ResidualMlp
from koopman_ros.numerics.indexing import select_evenly_spaced
from koopman_ros.numerics.pca import compute_principal_axes
from koopman_ros.training.engine.problem import TrainingProblem
from koopman_ros.training.linear.arx import ArxModel
from koopman_ros.training.residual.base_models import BaseDynamics, BaseModel, get_step_network

HISTORY = 10  # rows that the members read
MAX_FEATURE_COUNT = 64  # of the history, and of each step; more are reduced by PCA
MAX_INPUT_WINDOW = 6  # rows of inputs that drive the members' modes
MAX_PAST_INPUT_COUNT = 32  # the window is shorter if its earlier rows would hold more values
SHORT_HISTORIES = (1, 2, 1, 3)  # rows, in turn, of the windows whose history is truncated
SHORT_HISTORY_INTERVAL = 5  # one window in this many is also included with a truncated history
MAX_WINDOW_COUNT = 12_000
MAX_VALUE_COUNT = 20_000_000  # in the features and residuals of all windows
WINDOWS_PER_CHUNK = 256


class ResidualWindows(NamedTuple):
    """Training windows in float32. Steps run from 0, the current row, to the horizon."""

    indices: np.ndarray  # (windows,) the current row of each
    is_truncated: np.ndarray  # (windows,) whether its history is short, and padded as in a forecast
    history_features: np.ndarray  # (windows, features)
    step_features: np.ndarray  # (windows, 1 + horizon, features)
    input_features: np.ndarray  # (windows, horizon, features)
    residuals: np.ndarray  # (windows, 1 + horizon, states): the states minus the base forecast, normalized


@dataclass(frozen=True)
class EnsembleBase:
    """A base model, and the affine maps from which the members get their features.

    The signals of a step are [y, C (A - I) z, u]: the base forecast, its unforced change over one step by the
    affine part A, and the input that led to it. Those of the history are the newest states, the changes
    between rows, and the inputs. A drifting channel contributes only its changes. None depends on the basis
    of z, so trained members remain valid when the base model is refitted.

    Attributes:
        model: The base model.
        dynamics: Its realization, whose z ends with the previous input.
        step_signals: The matrix from z to the signals of a step.
        step_standardizer: Maps those signals to features of zero mean and unit variance.
        history_map: Maps the encoder's inputs to such features of the history.
        input_window: The number of rows of inputs that a step reads.
        input_map: Maps those rows to such features: the newest inputs, and the changes between rows.
    """

    model: BaseModel
    dynamics: BaseDynamics
    step_signals: ResidualMlp
    step_standardizer: ResidualMlp
    history_map: ResidualMlp
    input_window: int
    input_map: ResidualMlp

    @classmethod
    def from_model(cls, model: BaseModel, problem: TrainingProblem) -> Self:
        """Create the base, with features that are standardized on the training rows."""
        history = select_history(model.arx_model, problem)
        dynamics = model.create_dynamics(problem, history)
        step_signals = _create_step_signal_map(dynamics, problem.normalizer)
        indices = problem.rows.find_window_indices(history, problem.horizon)
        indices = indices[select_evenly_spaced(len(indices), 1000)]
        histories = problem.rows.get_encoder_inputs(problem.normalizer, indices, history)
        inputs = problem.rows.get_normalized_inputs(problem.normalizer, indices, history, problem.horizon)
        trajectories = dynamics.rollout(dynamics.encode(histories), inputs)
        sampled_steps = select_evenly_spaced(problem.horizon, 8)
        signals = step_signals(trajectories[:, sampled_steps].reshape(-1, dynamics.order))
        history_signals = _create_history_signal_matrix(problem.normalizer, history)
        history_map = _fit_standardizer(histories @ history_signals).transform_input(history_signals)
        input_count = model.arx_model.input_count
        input_window = min(history, MAX_INPUT_WINDOW, 1 + MAX_PAST_INPUT_COUNT // input_count)
        window_size = input_window * input_count
        input_signals = np.eye(window_size) - np.eye(window_size, k=-input_count)
        input_windows = flatten_rows(inputs[:, history - input_window : history])
        input_map = _fit_standardizer(input_windows @ input_signals).transform_input(input_signals)
        return cls(
            model, dynamics, step_signals, _fit_standardizer(signals), history_map, input_window, input_map
        )

    def refit(self, problem: TrainingProblem) -> Self:
        """Return the base for the rows of `problem`, with the same standardization."""
        model = self.model.refit(problem)
        dynamics = model.create_dynamics(problem, self.dynamics.history)
        step_signals = _create_step_signal_map(dynamics, problem.normalizer)
        return replace(self, model=model, dynamics=dynamics, step_signals=step_signals)

    @property
    def step_map(self) -> ResidualMlp:
        """The affine map from z to the features of a step."""
        standardizer = self.step_standardizer
        return ResidualMlp(
            self.step_signals.weight @ standardizer.weight, standardizer(self.step_signals.bias)
        )

    def extract_windows(self, problem: TrainingProblem) -> ResidualWindows:
        """Run the base model over evenly spaced windows of the training rows."""
        dynamics = self.dynamics
        rows = problem.rows
        normalizer = problem.normalizer
        step_map = self.step_map
        values_per_window = (1 + problem.horizon) * (
            len(step_map.bias) + len(self.input_map.bias) + len(normalizer.mean)
        )
        indices = rows.find_window_indices(dynamics.history, problem.horizon)
        indices = indices[
            select_evenly_spaced(len(indices), min(MAX_WINDOW_COUNT, MAX_VALUE_COUNT // values_per_window))
        ]
        truncated_indices = indices[::SHORT_HISTORY_INTERVAL]
        first_rows = dynamics.history - np.resize(SHORT_HISTORIES, len(truncated_indices))
        first_rows = np.append(np.zeros(len(indices), int), first_rows.clip(0))
        is_truncated = np.arange(len(first_rows)) >= len(indices)
        indices = np.append(indices, truncated_indices)
        chunks = []
        for positions in np.array_split(np.arange(len(indices)), -(-len(indices) // WINDOWS_PER_CHUNK)):
            chunk = indices[positions]
            offsets = np.maximum(
                np.arange(dynamics.history - 1 + problem.horizon), first_rows[positions, None]
            )
            row_indices = chunk[:, None] + 1 - dynamics.history + offsets
            inputs = rows.inputs[row_indices]
            histories = normalizer.normalize_history(
                rows.states[row_indices[:, : dynamics.history]], inputs[:, : dynamics.history - 1]
            )
            inputs = normalizer.normalize_inputs(inputs)
            z = dynamics.encode(histories)
            trajectories = np.concatenate([z[:, None], dynamics.rollout(z, inputs)], axis=1)
            states = rows.get_normalized_states(normalizer, chunk, np.arange(1 + problem.horizon))
            residuals = (states - dynamics.decode(trajectories)) * (normalizer.scale > 0)
            parts = (
                self.history_map(histories),
                step_map(trajectories),
                self.input_map(stack_input_windows(inputs, dynamics.history, self.input_window)),
                residuals,
            )
            chunks.append([part.astype(np.float32) for part in parts])
        return ResidualWindows(indices, is_truncated, *map(np.concatenate, zip(*chunks, strict=True)))


def select_history(arx_model: ArxModel, problem: TrainingProblem) -> int:
    """Return the number of rows that the ensemble's encoder reads."""
    return problem.settings.history or max(arx_model.history, min(HISTORY, problem.validation.max_history))


def _create_step_signal_map(dynamics: BaseDynamics, normalizer: Normalizer) -> ResidualMlp:
    decoder = dynamics.decoder
    has_level = ~normalizer.is_drifting
    input_count = len(normalizer.input_mean)
    step = get_step_network(dynamics)
    change_weight = (step.weight[: dynamics.order] - np.eye(dynamics.order)) @ decoder.weight
    input_weight = np.eye(dynamics.order, input_count, input_count - dynamics.order)
    return ResidualMlp(
        np.hstack([decoder.weight[:, has_level], change_weight, input_weight]),
        np.concatenate([decoder.bias[has_level], step.bias @ decoder.weight, np.zeros(input_count)]),
    )


def _create_history_signal_matrix(normalizer: Normalizer, history: int) -> np.ndarray:
    """Return the matrix from the encoder's inputs to the signals of the last `HISTORY` rows."""
    state_count = len(normalizer.mean)
    input_count = len(normalizer.input_mean)
    identity = np.eye(history * state_count + (history - 1) * input_count)
    states = identity[:, : history * state_count].reshape(len(identity), history, state_count)[:, -HISTORY:]
    inputs = identity[:, len(identity) - (min(history, HISTORY) - 1) * input_count :]
    changes = np.diff(states, axis=1).reshape(len(identity), -1)
    return np.hstack([states[:, -1, ~normalizer.is_drifting], changes, inputs])


def _fit_standardizer(samples: np.ndarray) -> ResidualMlp:
    """Return the affine map to zero mean and unit variance, followed by PCA if there are too many columns."""
    mean = samples.mean(axis=0)
    std = samples.std(axis=0)
    matrix = np.diag(invert_scale(np.where(std > 1e-9, std, 0.0)))
    if len(mean) > MAX_FEATURE_COUNT:
        standardized = (samples - mean) @ matrix
        variances, axes = compute_principal_axes(
            standardized.T @ standardized / len(samples), MAX_FEATURE_COUNT
        )
        matrix = matrix @ axes / np.sqrt(variances.mean())
    return ResidualMlp(matrix, -mean @ matrix)
