"""Logged rows on the training device, from which windows are gathered and normalized without the host."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from koopman_ros.models.normalizer import Normalizer, invert_scale
from koopman_ros.training.engine.problem import TrainingProblem


class TensorAnchor(NamedTuple):
    """An `Anchor` whose fields broadcast to (..., states)."""

    origin: Tensor
    sign: Tensor | None  # None without quaternions


class TensorNormalizer:
    """The torch counterpart of `Normalizer`, in float64, which odometry far from its origin requires."""

    def __init__(self, normalizer: Normalizer, device: torch.device) -> None:
        def convert_array(values: np.ndarray) -> Tensor:
            return torch.tensor(values, dtype=torch.float64, device=device)

        state_count = len(normalizer.mean)
        periods = np.zeros(state_count)
        periods[normalizer.angle_indices] = normalizer.angle_periods
        quaternion_masks = np.zeros((len(normalizer.quaternion_indices), state_count))
        references = np.zeros_like(quaternion_masks)
        for row, indices in enumerate(normalizer.quaternion_indices):
            quaternion_masks[row, indices] = 1
            references[row, indices] = normalizer.reference_quaternions[row]
        self._is_anchored = len(normalizer.anchored_indices) > 0
        self._mean = convert_array(normalizer.mean)
        self._scale = convert_array(normalizer.scale)
        self._inverse_scale = convert_array(normalizer.inverse_scale)
        self._input_mean = convert_array(normalizer.input_mean)
        self._inverse_input_scale = convert_array(normalizer.inverse_input_scale)
        self._periods = convert_array(periods)
        self._inverse_periods = convert_array(invert_scale(periods))
        self._is_drifting = convert_array(normalizer.is_drifting).bool()
        self._quaternion_masks = convert_array(quaternion_masks)
        self._references = convert_array(references.T)

    def normalize_states(self, states: Tensor, newest: Tensor) -> Tensor:
        """Normalize `states`, (..., rows, states), relative to the samples `newest`, (..., states)."""
        origin, sign = self._compute_anchor(newest[..., None, :])
        return ((states if sign is None else sign * states) - origin).mul_(self._inverse_scale)

    def denormalize_states(self, normalized: Tensor, newest: Tensor) -> Tensor:
        """Invert `normalize_states`."""
        origin, sign = self._compute_anchor(newest[..., None, :])
        states = (normalized * self._scale).add_(origin)
        return states if sign is None else sign * states

    def normalize_inputs(self, inputs: Tensor) -> Tensor:
        """Normalize `inputs`, (..., inputs)."""
        return (inputs - self._input_mean).mul_(self._inverse_input_scale)

    def normalize_history(self, states: Tensor, inputs: Tensor) -> Tensor:
        """Return an encoder's argument for `states`, (batch, H, n), and `inputs`, (batch, H - 1, m)."""
        parts = [self.normalize_states(states, states[:, -1]), self.normalize_inputs(inputs)]
        return torch.cat([part.flatten(1) for part in parts], 1)

    def _compute_anchor(self, newest: Tensor) -> TensorAnchor:
        if not self._is_anchored:
            return TensorAnchor(self._mean, None)
        origin = self._mean + self._periods * ((newest - self._mean) * self._inverse_periods).round()
        sign = None
        if len(self._quaternion_masks):
            sign = 1 - 2 * ((newest @ self._references < 0).double() @ self._quaternion_masks)
            newest = sign * newest
        return TensorAnchor(torch.where(self._is_drifting, newest, origin), sign)


class TensorWindows(NamedTuple):
    """`Windows` as tensors."""

    states: Tensor  # (batch, history, states)
    inputs: Tensor  # (batch, history - 1 + steps, inputs)


class DeviceRows:
    """The torch counterpart of `EpisodeArray`, for `problem.batch_rows`.

    Args:
        problem: Supplies the rows, the normalizer and the symmetry.
        device: Where the tensors are kept.
        spare_row_count: The number of rows to allocate after the logged ones, for simulated episodes.

    Attributes:
        states: (rows, states), float64 in the data's own units. On the CPU it may share the logged array.
        inputs: (rows, inputs), likewise.
    """

    def __init__(self, problem: TrainingProblem, device: torch.device, spare_row_count: int = 0) -> None:
        def convert_rows(rows: np.ndarray) -> Tensor:
            logged = torch.from_numpy(np.require(rows, float, ["C", "W"])).to(device)
            return functional.pad(logged, (0, 0, 0, spare_row_count)) if spare_row_count else logged

        rows = problem.batch_rows
        self.normalizer = TensorNormalizer(problem.normalizer, device)
        self.states = convert_rows(rows.states)
        self.inputs = convert_rows(rows.inputs)
        self._reflections: list[Tensor] = []
        if problem.symmetry:
            matrices = problem.symmetry.reflect(np.eye(rows.states.shape[1]), np.eye(rows.inputs.shape[1]))
            self._reflections = [torch.tensor(matrix, device=device) for matrix in matrices]

    def get_windows(self, indices: Tensor, history: int, steps: int) -> TensorWindows:
        """Return the states and inputs that a forecast of `steps` from each of `indices` takes."""
        row_indices = indices[:, None] + torch.arange(1 - history, steps + 1, device=indices.device)
        return TensorWindows(
            gather_rows(self.states, row_indices[:, :history]), gather_rows(self.inputs, row_indices[:, :-1])
        )

    def get_encoder_inputs(self, indices: Tensor, history: int) -> Tensor:
        """Return the normalized, flattened history at each of `indices`, (batch, features), in float32."""
        return self.normalizer.normalize_history(*self.get_windows(indices, history, 0)).float()

    def get_normalized_inputs(self, indices: Tensor, history: int, steps: int) -> Tensor:
        """Return the past and the future inputs, (batch, history - 1 + steps, inputs), in float32."""
        row_indices = indices[:, None] + torch.arange(1 - history, steps, device=indices.device)
        return self.normalizer.normalize_inputs(gather_rows(self.inputs, row_indices)).float()

    def get_normalized_states(self, indices: Tensor, offsets: Tensor) -> Tensor:
        """Return the states `offsets`, (batch, count), rows after each of `indices`, in float32."""
        states = gather_rows(self.states, indices[:, None] + offsets)
        return self.normalizer.normalize_states(states, gather_rows(self.states, indices)).float()

    def reflect_alternate_windows(self, windows: TensorWindows) -> None:
        """Reflect every second window in place, from the first on, if the problem has a symmetry."""
        for values, reflection in zip(windows, self._reflections, strict=False):
            values[::2] = values[::2] @ reflection


def gather_rows(table: Tensor, indices: Tensor) -> Tensor:
    """Return `table[indices]` for a matrix `table`. On the CPU this is faster, in the backward pass too."""
    return table.index_select(0, indices.flatten()).unflatten(0, indices.shape)
