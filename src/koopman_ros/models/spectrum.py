"""A model's eigenvalues and modes, ranked by their contribution to its forecasts."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

_MAX_PRINTED_MODES = 10
# A mode is verified if both of these hold.
MAX_RESIDUAL = 0.5
MAX_EIGENVALUE_ERROR = 0.05


class Mode(NamedTuple):
    """A real eigenvalue or a conjugate pair, with eigenfunction φ.

    Attributes:
        eigenvalue: λ for one step, with Im λ >= 0.
        frequency: |arg λ| / (2π dt) [Hz].
        damping: The damping ratio -Re s / |s|, where λ = exp(s dt).
        contribution: The fraction of the forecasts' variance that it explains, beyond the modes before it.
        residual: The RMS of φ[k+K] - λ^K φ[k] - (input terms) on logged rows, over the standard deviation of
            φ. K is about the mode's time constant or its period, whichever is shorter.
        shape: The RMS amplitude of each state, in its own units, and its phase; complex, shape (states,).
        eigenvalue_error: The median, over logged windows of K steps, of the distance from s to the exponent
            that φ has there, over the larger of |s| and 1 / (K dt). None in a file that lacks it.
    """

    eigenvalue: complex
    frequency: float
    damping: float
    contribution: float
    residual: float
    shape: np.ndarray
    eigenvalue_error: float | None = None

    @property
    def is_verified(self) -> bool:
        """Whether the log confirms the mode. Any other mode serves the forecast, and may not be physical."""
        if self.eigenvalue_error is None:
            return False
        return self.residual < MAX_RESIDUAL and self.eigenvalue_error < MAX_EIGENVALUE_ERROR


@dataclass(frozen=True)
class Spectrum:
    """The modes of a model, in order of decreasing contribution.

    Use `modes`, `eigenvalues` and `eigenfunctions`. The fields are the stored form, in which a complex array
    has a last axis of (real part, imaginary part).

    Attributes:
        dt: The sample period [s], shape (1,).
        values: The eigenvalues with Im λ >= 0, shape (modes, 2).
        contributions: Shape (modes,).
        residuals: Shape (modes,).
        shapes: Shape (modes, states, 2).
        eigenfunction_weights: w, where φ = [z, 1] w has unit variance, shape (leading modes, order + 1, 2).
        eigenvalue_errors: Shape (modes,); empty in an older file.
    """

    dt: np.ndarray
    values: np.ndarray
    contributions: np.ndarray
    residuals: np.ndarray
    shapes: np.ndarray
    eigenfunction_weights: np.ndarray
    eigenvalue_errors: np.ndarray = field(default_factory=lambda: np.empty(0))

    @property
    def eigenvalues(self) -> np.ndarray:
        """All eigenvalues, in the order of `modes`. Each complex one is followed by its conjugate."""
        values = to_complex(self.values)
        with_conjugates = np.stack([values, values.conj()], axis=-1)
        is_distinct = np.stack([np.ones(len(values), bool), values.imag > 0], axis=-1)
        return with_conjugates[is_distinct]

    @property
    def modes(self) -> list[Mode]:
        """One entry for each real eigenvalue or conjugate pair."""
        values = to_complex(self.values)
        decay_rates = -np.log(np.abs(values).clip(1e-300))  # per step
        angles = np.abs(np.angle(values))
        frequencies = angles / (2 * np.pi * self.dt)
        damping_ratios = decay_rates / np.hypot(decay_rates, angles).clip(1e-300)
        eigenvalue_errors = self.eigenvalue_errors.tolist() or [None] * len(values)
        return [
            Mode(
                eigenvalue=complex(values[index]),
                frequency=float(frequencies[index]),
                damping=float(damping_ratios[index]),
                contribution=float(self.contributions[index]),
                residual=float(self.residuals[index]),
                shape=shape,
                eigenvalue_error=eigenvalue_errors[index],
            )
            for index, shape in enumerate(to_complex(self.shapes))
        ]

    def eigenfunctions(self, z: np.ndarray) -> np.ndarray:
        """Return φ of the leading modes, complex with shape (..., modes), at states z from `Model.lift`."""
        weights = to_complex(self.eigenfunction_weights).T
        return z[..., : len(weights) - 1] @ weights[:-1] + weights[-1]

    def to_rows(self) -> list[dict[str, float | None]]:
        """Return `modes` without their shapes, as JSON values."""
        return [
            {
                "real": mode.eigenvalue.real,
                "imaginary": mode.eigenvalue.imag,
                "frequency": mode.frequency,
                "damping": mode.damping,
                "contribution": mode.contribution,
                "residual": mode.residual,
                "eigenvalue_error": mode.eigenvalue_error,
                "is_verified": mode.is_verified,
            }
            for mode in self.modes
        ]

    def __repr__(self) -> str:
        header = f"{'eigenvalue':>18} {'Hz':>10} {'damping':>9} {'contribution':>12} {'residual':>9} verified"
        lines = [
            f"{mode.eigenvalue:>18.4f} {mode.frequency:10.4g} {mode.damping:9.3g} "
            f"{mode.contribution:12.3f} {mode.residual:9.2g} {'yes' if mode.is_verified else 'no':>8}"
            for mode in self.modes[:_MAX_PRINTED_MODES]
        ]
        return "\n".join([f"Spectrum of {len(self.values)} modes", header, *lines])


def to_complex(pairs: np.ndarray) -> np.ndarray:
    """Convert a last axis of (real part, imaginary part) to complex numbers."""
    return pairs[..., 0] + 1j * pairs[..., 1]


def to_real_pairs(values: np.ndarray) -> np.ndarray:
    """Convert complex numbers to a last axis of (real part, imaginary part)."""
    return np.stack([values.real, values.imag], axis=-1)
