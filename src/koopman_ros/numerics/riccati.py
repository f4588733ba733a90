"""The discrete algebraic Riccati equation (DARE), solved by the structure-preserving doubling algorithm.

SciPy's solver does not accept periodic systems, and fails on models with closely spaced modes.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import reduce
from typing import NamedTuple

import numpy as np

MAX_DOUBLINGS = 40
RELATIVE_TOLERANCE = 1e-12


class RiccatiMap(NamedTuple):
    """The map P -> Q + Aᵀ P (I + G P)⁻¹ A, which propagates the cost-to-go back over an interval.

    For one step of x' = A x + B u with cost xᵀ Q x + uᵀ R u, G = B R⁻¹ Bᵀ. All three are (states, states).
    """

    A: np.ndarray
    G: np.ndarray
    Q: np.ndarray


def solve_dare(steps: Sequence[RiccatiMap], check_each_state: bool = False) -> np.ndarray | None:
    """Solve a time-invariant or periodic DARE.

    Args:
        steps: The maps of one period, in time order; one map for a time-invariant system.
        check_each_state: Whether each diagonal entry of P must converge relative to itself. By default the
            change in P is compared with its largest entry.

    Returns:
        The infinite-horizon cost-to-go matrix P at the start of the period, or None if it diverges.
    """

    def compute_magnitude(matrix: np.ndarray) -> np.ndarray:
        return np.abs(matrix.diagonal()) if check_each_state else np.abs(matrix).max()

    with np.errstate(all="ignore"), suppress(np.linalg.LinAlgError):
        horizon_map = reduce(_compose_maps, steps)
        for _ in range(MAX_DOUBLINGS):
            previous_cost = horizon_map.Q
            horizon_map = _compose_maps(horizon_map, horizon_map)
            change = compute_magnitude(horizon_map.Q - previous_cost)
            if np.all(change <= RELATIVE_TOLERANCE * compute_magnitude(previous_cost)):
                return horizon_map.Q
    return None


def _compose_maps(first: RiccatiMap, second: RiccatiMap) -> RiccatiMap:
    """Return the map of the interval `first` followed by the interval `second`."""
    coupling = np.eye(len(first.A)) + first.G @ second.Q
    solved_a, solved_g = np.hsplit(np.linalg.solve(coupling, np.hstack([first.A, first.G])), 2)
    gramian = second.G + second.A @ solved_g @ second.A.T
    cost = first.Q + first.A.T @ second.Q @ solved_a
    return RiccatiMap(second.A @ solved_a, (gramian + gramian.T) / 2, (cost + cost.T) / 2)
