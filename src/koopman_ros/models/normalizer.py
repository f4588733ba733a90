"""The map between the data's units and the normalized coordinates in which dynamics operate."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np


class Anchor(NamedTuple):
    """The part of the normalization that depends on the newest sample. Both arrays are (..., states)."""

    origin: np.ndarray
    sign: np.ndarray


@dataclass(frozen=True, eq=False)
class Normalizer:
    """Maps states y to (sign y - origin) / scale, and inputs u to (u - input_mean) / input_scale.

    The origin is the training mean and the sign is 1, except for channels anchored to the newest sample:
    a drifting channel (odometry, a wheel's position) is measured from its newest value, an angle from the
    nearest whole turn, and a quaternion is negated if that brings it closer to its reference.
    A scale of zero marks a constant channel, which the model neither reads nor changes.

    Attributes:
        mean: Shape (states,).
        scale: Shape (states,).
        std: The standard deviations in training, shape (states,).
        input_mean: Shape (inputs,).
        input_scale: Shape (inputs,).
        drifting_indices: The indices of the drifting states.
        angle_indices: The indices of the states that are angles.
        angle_periods: The period of each angle, 2π or 360.
        quaternion_indices: The state indices of each quaternion, shape (quaternions, 4).
        reference_quaternions: A typical value of each quaternion, shape (quaternions, 4).
    """

    mean: np.ndarray
    scale: np.ndarray
    std: np.ndarray
    input_mean: np.ndarray
    input_scale: np.ndarray
    drifting_indices: np.ndarray
    angle_indices: np.ndarray
    angle_periods: np.ndarray
    quaternion_indices: np.ndarray
    reference_quaternions: np.ndarray

    @cached_property
    def inverse_scale(self) -> np.ndarray:
        """1 / scale, and 0 for a constant state."""
        return invert_scale(self.scale)

    @cached_property
    def inverse_input_scale(self) -> np.ndarray:
        """1 / input_scale, and 0 for a constant input."""
        return invert_scale(self.input_scale)

    @cached_property
    def error_scale(self) -> np.ndarray:
        """The divisor of each state's error in the NMSE: `std` or, with energy weighting, its RMS."""
        is_varying = self.std > 0
        is_energy_weighted = np.ptp(self.scale[is_varying]) == 0
        if is_energy_weighted:
            return np.sqrt(np.mean(self.std[is_varying] ** 2)) * is_varying
        return self.std

    @cached_property
    def error_weights(self) -> np.ndarray:
        """The factors from an error in normalized coordinates to one in units of `error_scale`."""
        return self.scale * invert_scale(self.error_scale)

    @cached_property
    def is_drifting(self) -> np.ndarray:
        """A mask of `drifting_indices`. Only the changes of those states can matter to the dynamics."""
        return np.isin(np.arange(len(self.mean)), self.drifting_indices)

    @cached_property
    def anchored_indices(self) -> np.ndarray:
        """The indices of the states whose origin or sign depends on the newest sample."""
        groups = [self.drifting_indices, self.angle_indices, self.quaternion_indices.ravel()]
        return np.unique(np.concatenate(groups))

    def compute_anchor(self, newest: np.ndarray) -> Anchor:
        """Return the origin and the sign for the newest samples `newest`, shape (..., states)."""
        origin = np.empty(newest.shape)
        origin[...] = self.mean
        sign = np.ones(newest.shape)
        for indices, reference in zip(self.quaternion_indices, self.reference_quaternions, strict=True):
            sign[..., indices] = np.where(newest[..., indices] @ reference < 0, -1.0, 1.0)[..., None]
        if len(self.angle_indices):
            turn_counts = np.round((newest - self.mean)[..., self.angle_indices] / self.angle_periods)
            origin[..., self.angle_indices] += self.angle_periods * turn_counts
        origin[..., self.drifting_indices] = (sign * newest)[..., self.drifting_indices]
        return Anchor(origin, sign)

    def normalize_states(self, states: np.ndarray, newest: np.ndarray) -> np.ndarray:
        """Normalize windows of states.

        Args:
            states: Shape (..., rows, states), in the data's units.
            newest: The sample to which each window is anchored, shape (..., states).
        """
        if len(self.anchored_indices):
            origin, sign = self.compute_anchor(newest[..., None, :])
            normalized = (sign * states if len(self.quaternion_indices) else states) - origin
        else:
            normalized = states - self.mean
        normalized *= self.inverse_scale
        return normalized

    def denormalize_states(self, normalized: np.ndarray, newest: np.ndarray) -> np.ndarray:
        """Return states in the data's units. The inverse of `normalize_states`."""
        origin, sign = self.compute_anchor(newest[..., None, :])
        states = normalized * self.scale + origin
        return sign * states if len(self.quaternion_indices) else states

    def unwrap_states(self, states: np.ndarray) -> np.ndarray:
        """Return `states` (..., rows, states) without the jumps of angles and the sign flips of quaternions.

        The first row is unchanged, so the others continue from it as a forecast does.
        """
        if not (len(self.angle_indices) or len(self.quaternion_indices)):
            return states
        states = states.copy()
        turn_counts = np.round(np.diff(states[..., self.angle_indices], axis=-2) / self.angle_periods)
        states[..., 1:, self.angle_indices] -= self.angle_periods * turn_counts.cumsum(axis=-2)
        for indices in self.quaternion_indices:
            products = (states[..., 1:, indices] * states[..., :-1, indices]).sum(axis=-1, keepdims=True)
            states[..., 1:, indices] *= np.where(products < 0, -1, 1).cumprod(axis=-2)
        return states

    def normalize_inputs(self, inputs: np.ndarray) -> np.ndarray:
        """Normalize `inputs` of shape (..., inputs)."""
        normalized = inputs - self.input_mean
        normalized *= self.inverse_input_scale
        return normalized

    def normalize_history(self, states: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        """Return the argument of `Dynamics.encode`.

        Args:
            states: Shape (..., H, n), oldest first.
            inputs: The inputs between those rows, shape (..., H - 1, m).

        Returns:
            The normalized states and then the normalized inputs, flattened to (..., H n + (H - 1) m).
        """
        flat_states = flatten_rows(self.normalize_states(states, states[..., -1, :]))
        flat_inputs = flatten_rows(self.normalize_inputs(inputs))
        return np.concatenate([flat_states, flat_inputs], axis=-1)


def flatten_rows(windows: np.ndarray) -> np.ndarray:
    """Reshape (..., rows, channels) to (..., rows * channels). Unlike `reshape(-1)`, it accepts size 0."""
    return windows.reshape(*windows.shape[:-2], windows.shape[-2] * windows.shape[-1])


def invert_scale(scale: np.ndarray) -> np.ndarray:
    """Return 1 / scale, and 0 where `scale` is not positive."""
    return np.divide(1.0, scale, out=np.zeros(scale.shape), where=scale > 0)


def stack_input_windows(inputs: np.ndarray, history: int, window: int) -> np.ndarray:
    """Return u[k-window+1..k] for each step k, (..., steps, window m), from (..., history - 1 + steps, m)."""
    last_rows = np.arange(history - 1, inputs.shape[-2])
    return flatten_rows(inputs[..., last_rows[:, None] + np.arange(1 - window, 1), :])
