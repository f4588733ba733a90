"""The reference implementation of a forecast, in NumPy. `kernels` computes the same with lower latency."""

import math
from collections.abc import Callable

import numpy as np

from koopman_ros.models.dynamics import Dynamics
from koopman_ros.models.normalizer import Normalizer

DECODE_CHUNK_VALUES = 200_000  # latent values decoded at once, so that they fit the CPU cache


def forecast_states(
    dynamics: Dynamics, normalizer: Normalizer, states: np.ndarray, inputs: np.ndarray
) -> np.ndarray:
    """Forecast in the data's units. A forecast that diverges contains NaN or infinity; nothing is raised.

    Args:
        dynamics: The latent dynamics, with history H.
        normalizer: The normalization with which `dynamics` was trained.
        states: Exactly H rows, shape (batch, H, n).
        inputs: Shape (batch, H - 1 + steps, m).

    Returns:
        Shape (batch, steps, n).
    """
    with np.errstate(over="ignore", invalid="ignore"):
        normalized = forecast_normalized_states(dynamics, normalizer, states, inputs)
        return normalizer.denormalize_states(normalized, states[:, -1])


def forecast_normalized_states(
    dynamics: Dynamics, normalizer: Normalizer, states: np.ndarray, inputs: np.ndarray
) -> np.ndarray:
    """Forecast like `forecast_states`, but return the result in normalized coordinates."""
    dtype = dynamics.dtype
    with np.errstate(over="ignore", invalid="ignore"):
        z = dynamics.encode(
            normalizer.normalize_history(states, inputs[:, : dynamics.history - 1]).astype(dtype)
        )
        trajectory = dynamics.rollout(z, normalizer.normalize_inputs(inputs).astype(dtype))
        chunks = np.array_split(trajectory, math.ceil(trajectory.size / DECODE_CHUNK_VALUES))
        return np.concatenate([dynamics.decode(chunk) for chunk in chunks if len(chunk)])


def forecast_with_relifting(
    forecast: Callable[[np.ndarray, np.ndarray], np.ndarray],
    states: np.ndarray,
    inputs: np.ndarray,
    relift_steps: int,
) -> np.ndarray:
    """Forecast in segments, encoding the forecast so far as the history of each segment.

    Args:
        forecast: Maps states and inputs, shaped as below, to a forecast.
        states: Shape (batch, H, n).
        inputs: Shape (batch, H - 1 + steps, m).
        relift_steps: The length of a segment.

    Returns:
        Shape (batch, steps, n).
    """
    history = states.shape[1]
    if history + relift_steps > inputs.shape[1]:
        return forecast(states, inputs)
    trajectory = np.empty((len(states), inputs.shape[1] + 1, states.shape[2]))
    trajectory[:, :history] = states
    for start in range(history, trajectory.shape[1], relift_steps):
        stop = start + relift_steps
        trajectory[:, start:stop] = forecast(
            trajectory[:, start - history : start], inputs[:, start - history : stop - 1]
        )
    return trajectory[:, history:]
