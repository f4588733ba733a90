"""A control law that is linear in a lift of the measurements, with gains that are periodic in a phase."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np


@dataclass(frozen=True)
class PeriodicLaw:
    """The law [command, frequency] = Σⱼ bⱼ(phase) gain[j] z, where b is the Fourier basis.

    The signals s are the feedback channels (a tracked one minus its reference), the low-pass filtered
    channels, and the reference, each divided by its scale. With σ = tanh(s), the lift is
    z = [1, s, σ, σᵢ σⱼ for i ≤ j]. Channel indices refer to [sensors, estimates].

    The field names are keys in the controller file.
    """

    tracked_indices: np.ndarray  # (references,)
    feedback_indices: np.ndarray  # (feedback channels,)
    filtered_indices: np.ndarray  # (filtered channels,)
    filter_gain: np.ndarray  # () the weight of the newest sample in the low-pass filter
    signal_scales: np.ndarray  # (signals,)
    gain: np.ndarray  # (1 + 2 harmonics, inputs + 1, lift); the last output is the frequency [Hz]

    @property
    def harmonic_count(self) -> int:
        """The highest harmonic of the gains."""
        return len(self.gain) // 2

    def compute_signals(
        self, channels: np.ndarray, filtered: np.ndarray, reference: np.ndarray
    ) -> np.ndarray:
        """Return the unscaled signals (..., signals). Each argument has its channels on the last axis."""
        errors = channels.copy()
        errors[..., self.tracked_indices] -= reference
        return np.concatenate([errors[..., self.feedback_indices], filtered, reference], axis=-1)

    def compute_lift(self, signals: np.ndarray) -> np.ndarray:
        """Return z (..., lift) for the result of `compute_signals`."""
        scaled = signals / self.signal_scales
        saturated = np.tanh(scaled)
        left_indices, right_indices = self._pair_indices
        products = saturated[..., left_indices] * saturated[..., right_indices]
        return np.concatenate([np.ones((*signals.shape[:-1], 1)), scaled, saturated, products], axis=-1)

    @cached_property
    def _pair_indices(self) -> tuple[np.ndarray, ...]:
        return np.triu_indices(len(self.signal_scales))


def compute_fourier_basis(phase: np.ndarray | float, harmonic_count: int) -> np.ndarray:
    """Return [1, cos 2π p, sin 2π p, cos 4π p, ...], (..., 1 + 2 harmonic_count), for a phase p [cycles]."""
    angles = np.multiply.outer(phase, 2 * np.pi * np.arange(harmonic_count + 1))
    basis = np.exp(1j * angles).view(float)[..., 1:]
    basis[..., 0] = 1.0  # replaces sin 0
    return basis
