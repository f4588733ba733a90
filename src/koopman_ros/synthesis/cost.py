"""Converts the `weights` setting to the matrices of a quadratic cost."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from koopman_ros.errors import KoopmanError
from koopman_ros.synthesis.settings import find_channel_indices


@dataclass(frozen=True)
class QuadraticCost:
    """J = dt Σ (|output_matrix y[k+1]|² + input_weights · u[k]²), for states y and commands u."""

    output_matrix: np.ndarray  # (terms, states)
    input_weights: np.ndarray  # (inputs,)


def build_cost(
    weights: Mapping[str, float], state_names: Sequence[str], input_names: Sequence[str]
) -> QuadraticCost:
    """Build the cost that `weights` specifies.

    Args:
        weights: The weight of each squared channel, by pattern. A later pattern takes precedence. The key
            "A - B" denotes the differences between the states that A and B select.
        state_names: The entries of y.
        input_names: The entries of u.

    Raises:
        KoopmanError: If a pattern is invalid, or no state has a positive weight.
    """
    names = [*state_names, *input_names]
    state_count = len(state_names)
    channel_weights = np.zeros(len(names))
    difference_rows = []
    for pattern, weight in weights.items():
        if " - " in pattern:
            difference_rows.append(np.sqrt(weight) * _build_difference_matrix(pattern, state_names))
        else:
            channel_weights[find_channel_indices(pattern, names, "weights")] = weight
    output_matrix = np.vstack([np.diag(np.sqrt(channel_weights[:state_count])), *difference_rows])
    if not output_matrix.any():
        raise KoopmanError("no state has a weight; set 'weights: {CHANNEL: 1.0}' in the config")
    return QuadraticCost(output_matrix[output_matrix.any(axis=1)], channel_weights[state_count:])


def _build_difference_matrix(pattern: str, state_names: Sequence[str]) -> np.ndarray:
    """Return the matrix (differences, states) that evaluates the pattern "A - B"."""
    left_pattern, right_pattern = pattern.split(" - ", 1)
    left_indices = find_channel_indices(left_pattern.strip(), state_names, "weights")
    right_indices = find_channel_indices(right_pattern.strip(), state_names, "weights")
    if len(left_indices) != len(right_indices):
        raise KoopmanError(
            f"the operands of '{pattern}' in 'weights' select {len(left_indices)} and {len(right_indices)} "
            "states; make the counts equal"
        )
    identity = np.eye(len(state_names))
    return identity[left_indices] - identity[right_indices]
