"""The principal Koopman eigenvalues of an autonomous system, from its stable equilibria and limit cycles.

In the basin of an equilibrium they are the eigenvalues of the Jacobian there. In that of a limit cycle they
are the Floquet exponents and ±2πj / period. All are exponents s = log λ, per step.
"""

from functools import reduce
from typing import NamedTuple

import numpy as np

from koopman_ros.numerics.indexing import select_evenly_spaced
from koopman_ros.training.core.markov import OneStepModel
from koopman_ros.training.core.windows import EpisodeArray

TRAJECTORY_COUNT = 16
SIMULATED_EPISODE_LENGTHS = 4  # slower convergence than this does not show in the log
MAX_STEP_COUNT = 4000
MAX_EQUILIBRIUM_MOTION = 0.01  # in standard deviations, over the last quarter of a simulation
MAX_RETURN_DISTANCE = 0.01  # relative to the extent of the cycle
MIN_EQUILIBRIUM_SEPARATION = 0.1  # in standard deviations
MAX_EXPONENT_DIFFERENCE = 0.01  # relative, between two estimates of one cycle's frequency
MAX_CYCLE_CONTRACTION = 0.8  # of a volume, in one period; it is 1 in a conservative system
MIN_CONVERGED_FRACTION = 0.8


class Attractor(NamedTuple):
    """A stable equilibrium or limit cycle.

    Attributes:
        exponents: The principal exponents with Im s >= 0, slowest decay first.
        equilibrium: The normalized state, or None for a limit cycle.
    """

    exponents: np.ndarray
    equilibrium: np.ndarray | None


def find_attractors(model: OneStepModel, rows: EpisodeArray) -> list[Attractor]:
    """Return the distinct attractors that simulations of `model` from `rows` reach.

    The result is empty unless nearly all simulations reach one, as for a conservative or a chaotic system.
    """
    step_count = min(SIMULATED_EPISODE_LENGTHS * rows.median_length, MAX_STEP_COUNT)
    initial_states = rows.states[select_evenly_spaced(len(rows), TRAJECTORY_COUNT), None]
    trajectories = model.forecast_states(initial_states, np.empty((len(initial_states), step_count, 0)))
    attractors: list[Attractor] = []
    converged_count = 0
    for trajectory in trajectories[np.isfinite(trajectories).all(axis=(1, 2))]:
        attractor = _classify_trajectory(model, trajectory[-step_count // 4 :])
        if attractor is None:
            continue
        converged_count += 1
        if not any(_is_same_attractor(attractor, other) for other in attractors):
            attractors.append(attractor)
    return attractors if converged_count >= MIN_CONVERGED_FRACTION * len(trajectories) else []


def _classify_trajectory(model: OneStepModel, states: np.ndarray) -> Attractor | None:
    """Return the attractor on which `states`, (steps, states) in the data's units, lie, if any."""
    normalized = model.normalizer.normalize_states(states, states[-1])
    if np.ptp(normalized, axis=0).max() < MAX_EQUILIBRIUM_MOTION:
        exponents = _compute_exponents(_compute_jacobians(model, states[-1:])[0])
        return Attractor(exponents, normalized[-1]) if exponents[0].real < 0 else None
    period = _measure_period(normalized)
    if period is None:
        return None
    jacobians = _compute_jacobians(model, states[-round(period) :])
    monodromy = reduce(np.matmul, jacobians[::-1])
    if abs(np.linalg.det(monodromy)) > MAX_CYCLE_CONTRACTION:
        return None
    # The first multiplier is the 1 along the cycle. The others give the frequency only modulo the cycle's.
    decay_exponents = _compute_exponents(monodromy)[1:].real / len(jacobians)
    return Attractor(np.array([2j * np.pi / period, *decay_exponents[decay_exponents < 0]]), None)


def _measure_period(states: np.ndarray) -> float | None:
    """Return the steps since `states` last passed through their final value, or None if they did not."""
    offsets = states[::-1] - states[-1]
    # The Poincaré section is the plane through the final state that is normal to the last step.
    heights = offsets @ offsets[1]
    max_distance = MAX_RETURN_DISTANCE * np.linalg.norm(np.ptp(states, axis=0))
    for index in np.flatnonzero((heights[:-1] < 0) & (heights[1:] >= 0)):
        fraction = heights[index] / (heights[index] - heights[index + 1])
        if np.linalg.norm((1 - fraction) * offsets[index] + fraction * offsets[index + 1]) < max_distance:
            return float(index + fraction)
    return None


def _compute_jacobians(model: OneStepModel, states: np.ndarray) -> np.ndarray:
    """Return the Jacobian of a step at each of `states`, over the states that are not constant."""
    normalizer = model.normalizer
    increment_jacobians = model.network.compute_jacobian(
        normalizer.normalize_states(states[:, None], states)[:, 0]
    )
    is_read = ~normalizer.is_drifting
    jacobians = np.eye(states.shape[1]) + increment_jacobians * is_read
    is_varying = normalizer.scale > 0
    return jacobians[:, is_varying][:, :, is_varying]


def _compute_exponents(matrix: np.ndarray) -> np.ndarray:
    """Return the logarithms of the eigenvalues with Im λ >= 0, by decreasing real part."""
    eigenvalues = np.linalg.eigvals(matrix).astype(complex)
    eigenvalues = eigenvalues[(eigenvalues.imag >= 0) & (eigenvalues != 0)]
    return np.log(eigenvalues[np.argsort(-np.abs(eigenvalues))])


def _is_same_attractor(first: Attractor, second: Attractor) -> bool:
    if first.equilibrium is None and second.equilibrium is None:
        return bool(abs(first.exponents[0] / second.exponents[0] - 1) < MAX_EXPONENT_DIFFERENCE)
    if first.equilibrium is None or second.equilibrium is None:
        return False
    return bool(np.linalg.norm(first.equilibrium - second.equilibrium) < MIN_EQUILIBRIUM_SEPARATION)
