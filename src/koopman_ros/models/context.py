"""Estimation of a latent context: unmeasured, slowly varying parameters such as a payload.

A small network, the context encoder, maps each window of three rows to a pair (a, b) for each component of
the context c. The pairs are pooled as measurements a / b² of precision b², under a standard normal prior:

    c = Σ a / (1 + Σ b²)

A short or uninformative history therefore gives a context near the prior mean, zero.
"""

import numpy as np

from koopman_ros.models.residual_mlp import ResidualMlp

CONTEXT_WINDOW_ROWS = 3
MAX_CONTEXT_MAGNITUDE = 3.0  # the step network is not trained on larger values


def estimate_context(context_encoder: ResidualMlp, states: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    """Return the context c, shape (..., context size).

    Args:
        context_encoder: Maps a window from `stack_context_windows` to [a, b].
        states: Normalized states, shape (..., rows, n).
        inputs: The normalized inputs between them, shape (..., rows - 1, m).
    """
    a, b = np.split(context_encoder(stack_context_windows(states, inputs)), 2, axis=-1)
    # Padding repeats the first sample, so a window whose first two rows are equal is masked out.
    first_rows = states[..., : 1 - CONTEXT_WINDOW_ROWS, :]
    second_rows = states[..., 1 : 2 - CONTEXT_WINDOW_ROWS, :]
    mask = (first_rows != second_rows).any(axis=-1, keepdims=True)
    context = (a * mask).sum(axis=-2) / (1 + (b * b * mask).sum(axis=-2))
    return context.clip(-MAX_CONTEXT_MAGNITUDE, MAX_CONTEXT_MAGNITUDE)


def stack_context_windows(states: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    """Return [y[k], u[k], y[k+1], u[k+1], y[k+2]] for each k, shape (..., rows - 2, 3n + 2m).

    Args:
        states: y, shape (..., rows, n).
        inputs: u, shape (..., rows - 1, m).
    """
    window_count = states.shape[-2] - CONTEXT_WINDOW_ROWS + 1
    columns = []
    for lag in range(CONTEXT_WINDOW_ROWS):
        columns.append(states[..., lag : lag + window_count, :])
        columns.append(inputs[..., lag : lag + window_count, :])
    return np.concatenate(columns[:-1], axis=-1)
