"""Training windows that cover the logged region of the state space evenly, for a system without inputs.

Such a system spends nearly all its time near an attractor, so a log has few windows of the transients.
"""

import numpy as np
import torch
from scipy.spatial import KDTree

from koopman_ros.numerics.indexing import select_evenly_spaced
from koopman_ros.training.core.markov import OneStepModel
from koopman_ros.training.engine.problem import TrainingProblem
from koopman_ros.training.networks.device_rows import DeviceRows, TensorWindows
from koopman_ros.training.networks.distillation import DistillationSampler

CANDIDATE_COUNT = 4000  # logged rows from which the centers are selected
CENTER_COUNT = 100
NEIGHBOUR_COUNT = 4
SIMULATED_ROW_COUNT = 100_000
WINDOWS_PER_EPISODE = 8
MAX_RELATIVE_MAGNITUDE = 1.5  # of a simulated state, over the largest logged one


class CoverageSampler(DistillationSampler):
    """A sampler whose pool is fixed: short simulations of `model` from evenly spread initial states."""

    logged_fraction = 0.5  # with less, a small network neglects the attractor

    def __init__(self, problem: TrainingProblem, model: OneStepModel) -> None:
        super().__init__(problem)
        rows = problem.rows
        normalizer = problem.normalizer
        length = problem.horizon + WINDOWS_PER_EPISODE
        episode_count = SIMULATED_ROW_COUNT // length
        logged_states = rows.states[select_evenly_spaced(len(rows), CANDIDATE_COUNT)]
        rng = np.random.default_rng(problem.settings.seed)
        initial_states = _sample_states(rng, logged_states, normalizer.inverse_scale, episode_count)[:, None]
        future = model.forecast_states(initial_states, np.empty((episode_count, length - 1, 0)))
        episodes = np.concatenate([initial_states, future], axis=1)
        max_deviations = MAX_RELATIVE_MAGNITUDE * np.abs(logged_states - normalizer.mean).max(axis=0)
        episodes = episodes[(np.abs(episodes - normalizer.mean) <= max_deviations).all(axis=(1, 2))]
        self.rows = DeviceRows(problem, self.rows.states.device, len(episodes) * length)
        pool = TensorWindows(torch.from_numpy(episodes), torch.empty(len(episodes), length, 0))
        self._store_chunk(0, pool, np.arange(len(episodes)))


def _sample_states(
    rng: np.random.Generator, states: np.ndarray, weights: np.ndarray, count: int
) -> np.ndarray:
    """Sample `count` points around centers that farthest-point sampling selects from `states`.

    An offset is a random combination of the differences to neighbouring centers, so it keeps any constraint
    among the states to first order. Distances are between `states` times `weights`.
    """
    points = states * weights
    center_indices = [0]
    distances = np.full(len(points), np.inf)
    while len(center_indices) < CENTER_COUNT:
        distances = np.minimum(distances, np.linalg.norm(points - points[center_indices[-1]], axis=1))
        center_indices.append(int(distances.argmax()))
    centers = states[center_indices]
    neighbour_indices = KDTree(centers * weights).query(centers * weights, NEIGHBOUR_COUNT + 1)[1][:, 1:]
    differences = centers[neighbour_indices] - centers[:, None]
    selected = np.arange(count) % CENTER_COUNT
    coefficients = rng.normal(0, NEIGHBOUR_COUNT**-0.5, (count, NEIGHBOUR_COUNT))
    return centers[selected] + np.einsum("cn,cns->cs", coefficients, differences[selected])
