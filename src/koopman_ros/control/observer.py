"""An observer, learned from logs, of channels that a controller does not measure."""

from dataclasses import dataclass

import numpy as np

CONSTANT_BASIS = np.ones(1)


@dataclass(frozen=True)
class ObserverModel:
    """The filter x̂[k] = pole x̂[k-1] + gain (b[k] ⊗ φ[k]), which starts from a static estimate.

    φ[k] holds 1, the last few standardised rows [y[k], u[k-1]] of sensors and commands, and the products of
    selected sensors with x̂[k-1]. The products express the rotation of an estimated vector. b[k] is a basis
    of functions that the caller schedules, such as harmonics of a phase; a time-invariant observer has b = 1.

    The field names are keys in the controller file.
    """

    mean: np.ndarray  # (sensors + inputs,)
    std: np.ndarray  # (sensors + inputs,)
    lag_count: np.ndarray  # () the number of rows in φ
    product_indices: np.ndarray  # (products,) into the sensors
    pole: np.ndarray  # ()
    gain: np.ndarray  # (estimates, basis × features)
    static_gain: np.ndarray  # (estimates, 1 + sensors), of [1, standardised y]

    def standardize(self, rows: np.ndarray) -> np.ndarray:
        """Standardise rows (..., sensors + inputs), or their leading columns."""
        column_count = rows.shape[-1]
        return (rows - self.mean[:column_count]) / self.std[:column_count]

    def compute_static_estimate(self, measurement: np.ndarray) -> np.ndarray:
        """Return the estimate (estimates,) from one `measurement` (sensors,), without history."""
        return self.static_gain[:, 0] + self.static_gain[:, 1:] @ self.standardize(measurement)

    def compute_features(
        self, history: np.ndarray, last_estimate: np.ndarray, basis: np.ndarray
    ) -> np.ndarray:
        """Return b ⊗ φ, (..., basis × features).

        Args:
            history: Standardised rows, the newest first, (..., lag_count, sensors + inputs).
            last_estimate: x̂[k-1], (..., estimates).
            basis: b[k], (..., basis).
        """
        batch_shape = history.shape[:-2]
        products = multiply_pairs(history[..., 0, self.product_indices], last_estimate)
        features = [np.ones((*batch_shape, 1)), history.reshape(*batch_shape, -1), products]
        return multiply_pairs(basis, np.concatenate(features, axis=-1))


class Observer:
    """Runs an `ObserverModel`, one sample at a time.

    Attributes:
        model: The parameters.
        estimate: The latest estimate, (estimates,). None until the first sample after a reset.
    """

    def __init__(self, model: ObserverModel) -> None:
        self.model = model
        self.estimate: np.ndarray | None = None
        self._history = np.empty((model.lag_count.item(), len(model.mean)))

    def reset(self) -> None:
        """Discard the history."""
        self.estimate = None

    def get_estimate(self, measurement: np.ndarray) -> np.ndarray:
        """Return `estimate` or, before the first sample, the static estimate from `measurement`."""
        return self.model.compute_static_estimate(measurement) if self.estimate is None else self.estimate

    def update(
        self, measurement: np.ndarray, last_command: np.ndarray, basis: np.ndarray = CONSTANT_BASIS
    ) -> np.ndarray:
        """Process `measurement` (sensors,) and the command that acted before it, and return the estimate."""
        model = self.model
        row = model.standardize(np.concatenate([measurement, last_command]))
        self._history[1:] = row if self.estimate is None else self._history[:-1]
        self._history[0] = row
        last_estimate = self.get_estimate(measurement)
        features = model.compute_features(self._history, last_estimate, basis)
        estimate = model.pole * last_estimate + model.gain @ features
        self.estimate = estimate
        return estimate


def multiply_pairs(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return the Kronecker product along the last axis: (..., m) and (..., n) give (..., m n)."""
    products = left[..., :, None] * right[..., None, :]
    return products.reshape(*products.shape[:-2], left.shape[-1] * right.shape[-1])
