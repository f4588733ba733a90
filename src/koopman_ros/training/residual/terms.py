"""The dictionary of a sparse NARX model: friction, saturation and products, each as a few tanh units."""

from dataclasses import dataclass
from itertools import combinations_with_replacement

import numpy as np

from koopman_ros.training.core.serialization import register_record

SWITCH_GAINS = (2.0, 8.0, 32.0)  # per standard deviation; the largest is nearly a sign function
MAX_SWITCH_DISTANCE = 3.0  # standard deviations from a signal's mean to its zero
SATURATION_QUANTILES = (0.1, 0.5, 0.9)
# tanh(c + g x) + tanh(c - g x) is a parabola in x up to the sixth order if tanh²(c) = 2/3.
PRODUCT_BIAS = float(np.arctanh(np.sqrt(2 / 3)))
PRODUCT_GAIN = 0.25  # the parabola saturates at about |x| = 7
TANH_CURVATURE = -2 / 3 * np.sqrt(2 / 3)  # tanh''(c)


@register_record
@dataclass(frozen=True)
class Term:
    """The bounded function tanh(s `weight` + `bias`) `readout` of standardized signals s."""

    weight: np.ndarray  # (signals, units)
    bias: np.ndarray  # (units,)
    readout: np.ndarray  # (units,)

    def evaluate(self, signals: np.ndarray) -> np.ndarray:
        """Return the term's value, (...), for `signals` (..., signals)."""
        return np.tanh(signals @ self.weight + self.bias) @ self.readout


def create_terms(samples: np.ndarray, zeros: np.ndarray, is_factor: np.ndarray) -> list[Term]:
    """Return switches at each signal's zero, saturations over its range, and products of two signals.

    Args:
        samples: Of the standardized signals, (samples, signals). A constant signal gets no term.
        zeros: The value of each signal at which it is zero in the data's own units, (signals,).
        is_factor: A mask of the signals that products may read, (signals,).
    """
    axes = np.eye(len(zeros))
    is_varying = np.ptp(samples, axis=0) > 0
    terms = []
    for index in np.flatnonzero(is_varying):
        if abs(zeros[index]) < MAX_SWITCH_DISTANCE:
            terms += [_create_sigmoid(axes[index], gain, zeros[index]) for gain in SWITCH_GAINS]
        centers = np.unique(np.quantile(samples[:, index], SATURATION_QUANTILES))
        terms += [_create_sigmoid(axes[index], 1.0, center) for center in centers]
    factor_pairs = combinations_with_replacement(axes[is_factor & is_varying], 2)
    return terms + [create_product(first, second) for first, second in factor_pairs]


def create_product(first_axis: np.ndarray, second_axis: np.ndarray) -> Term:
    """Return a b = ((a + b)² - (a - b)²) / 4, for a = s `first_axis` and b = s `second_axis`."""
    directions = np.stack([first_axis + second_axis, first_axis - second_axis], axis=1)
    readout = np.array([1, -1, 1, -1]) / (4 * TANH_CURVATURE * PRODUCT_GAIN**2)
    return Term(PRODUCT_GAIN * np.hstack([directions, -directions]), np.full(4, PRODUCT_BIAS), readout)


def _create_sigmoid(axis: np.ndarray, gain: float, center: float) -> Term:
    return Term(gain * axis[:, None], np.array([-gain * center]), np.ones(1))
