"""Sampling of training windows from the log and, for distillation, from a teacher model's rollouts.

A Koopman model must learn each step of its horizon separately, so it needs far more data than a recurrent
network. A recurrent teacher supplies that data by simulating perturbations of the logged inputs.
"""

import numpy as np

from koopman_ros.models.dynamics import Dynamics
from koopman_ros.models.state_space_dynamics import StateSpaceDynamics
from koopman_ros.numerics.thread_pool import map_in_parallel
from koopman_ros.training.core.serialization import StateDict
from koopman_ros.training.core.splitting import MAX_HISTORY, SMALL_DATASET_ROW_COUNT
from koopman_ros.training.engine.problem import TrainingProblem
from koopman_ros.training.networks.compute_plan import plan_compute
from koopman_ros.training.networks.device_rows import DeviceRows, TensorWindows
from koopman_ros.training.networks.teacher_simulation import TeacherSimulator

LOGGED_FRACTION = 0.15  # of the sampled windows, if there is a teacher
LARGE_DATASET_LOGGED_FRACTION = 0.3  # the student cannot memorize such a log
SAMPLES_PER_SIMULATED_ROW = 20  # on average
# The pool is a ring buffer. If all of it were replaced at once, the student would overfit the last episodes.
POOL_CHUNK_COUNT = 5
# The limits on a chunk, for each batch of the default size that a GPU takes
MAX_CHUNK_VALUE_COUNT = 3_000_000
MAX_CHUNK_ROW_COUNT = 60_000


class DistillationSampler:
    """Samples windows from this rank's logged rows and from a pool of episodes that `teacher` simulates.

    Attributes:
        rows: The logged rows, followed by the pool, whose oldest chunks are replaced in place.
        episode_length: The length of a simulated episode or, without a teacher, the median logged length.
    """

    logged_fraction = LOGGED_FRACTION

    def __init__(self, problem: TrainingProblem, teacher: Dynamics | None = None) -> None:
        logged = problem.batch_rows
        plan = plan_compute(problem)
        self.teacher = teacher
        self.logged_rows = logged
        self.episode_length = logged.median_length
        self._simulator: TeacherSimulator | None = None
        self._worker_count = plan.worker_count
        self._pool_seed = 0  # chunk i is simulated from this seed plus i
        self._chunk_count = 0  # simulated so far
        self._chunk_starts: dict[int, np.ndarray] = {}  # by slot, the first row of each valid episode
        self._pool_starts = np.empty(0, int)  # those of all slots
        self._pool_episode_length = 0
        self._remaining_sample_count = 0  # rows that may be sampled before further chunks are simulated
        self._index_cache: dict[tuple[int, int], np.ndarray] = {}  # logged windows by history and steps
        if teacher is None:
            self.rows = DeviceRows(problem, plan.device)
            return
        assert isinstance(teacher, StateSpaceDynamics)
        if len(problem.rows) >= SMALL_DATASET_ROW_COUNT:
            self.logged_fraction = LARGE_DATASET_LOGGED_FRACTION
        self.episode_length = 6 * problem.horizon + (problem.settings.history or MAX_HISTORY)
        channel_count = logged.states.shape[1] + logged.inputs.shape[1]
        row_count = plan.batch_scale * min(MAX_CHUNK_ROW_COUNT, MAX_CHUNK_VALUE_COUNT // channel_count)
        self._chunk_episode_count = max(2, row_count // self.episode_length)
        self._chunk_row_count = self._chunk_episode_count * self.episode_length
        self.rows = DeviceRows(problem, plan.device, POOL_CHUNK_COUNT * self._chunk_row_count)
        self._simulator = TeacherSimulator(problem, teacher, self.rows)

    def refresh_pool(self, rng: np.random.Generator) -> None:
        """Simulate a chunk for each worker if one is due. That invalidates earlier window indices."""
        if self._simulator is None or self._remaining_sample_count > 0:
            return
        if not self._chunk_count:
            self._pool_seed = int(rng.integers(2**62))
        self._simulate_chunks(self._chunk_count, self._chunk_count + self._worker_count)
        self._remaining_sample_count = SAMPLES_PER_SIMULATED_ROW * self._worker_count * self._chunk_row_count

    def sample_window_indices(
        self, rng: np.random.Generator, count: int, history: int, steps: int
    ) -> np.ndarray:
        """Sample `count` indices into `rows` that have `history` rows up to them, and `steps` rows after."""
        if self._simulator:
            self._remaining_sample_count -= count * steps
        if (history, steps) not in self._index_cache:
            self._index_cache[history, steps] = self.logged_rows.find_window_indices(history, steps)
        logged_indices = self._index_cache[history, steps]
        windows_per_episode = max(0, self._pool_episode_length - history + 1 - steps)
        simulated_count = len(self._pool_starts) * windows_per_episode
        is_simulated = (rng.random(count) > self.logged_fraction) | (len(logged_indices) == 0)
        is_simulated &= simulated_count > 0
        indices = rng.integers(0, np.where(is_simulated, simulated_count, len(logged_indices)))
        episode_indices, offsets = np.divmod(indices[is_simulated], windows_per_episode)
        indices[is_simulated] = self._pool_starts[episode_indices] + history - 1 + offsets
        indices[~is_simulated] = logged_indices[indices[~is_simulated]]
        return indices

    def state_dict(self) -> StateDict:
        """Return the numbers from which the pool is simulated again, and its remaining sample count."""
        return {
            "pool_seed": self._pool_seed,
            "chunk_count": self._chunk_count,
            "remaining_sample_count": self._remaining_sample_count,
        }

    def load_state_dict(self, state: StateDict) -> None:
        """Restore the result of `state_dict`."""
        chunk_count = state["chunk_count"]
        if (state["pool_seed"], chunk_count) != (self._pool_seed, self._chunk_count):
            self._pool_seed = state["pool_seed"]
            self._chunk_starts.clear()
            self._simulate_chunks(max(0, chunk_count - POOL_CHUNK_COUNT), chunk_count)
        self._remaining_sample_count = state["remaining_sample_count"]

    def _simulate_chunks(self, first_index: int, stop_index: int) -> None:
        simulator = self._simulator
        assert simulator

        def simulate_chunk(index: int) -> tuple[TensorWindows, np.ndarray]:
            seed = self._pool_seed + index
            return simulator.simulate_episodes(seed, self._chunk_episode_count, self.episode_length)

        indices = range(first_index, stop_index)
        for index, chunk in zip(indices, map_in_parallel(simulate_chunk, indices), strict=True):
            self._store_chunk(index % POOL_CHUNK_COUNT, *chunk)
        self._chunk_count = stop_index

    def _store_chunk(self, slot: int, episodes: TensorWindows, valid_indices: np.ndarray) -> None:
        """Copy `episodes` into the pool. Only those at `valid_indices` will be sampled."""
        episode_count, self._pool_episode_length, _ = episodes.states.shape
        row_count = episode_count * self._pool_episode_length
        first_row = len(self.logged_rows) + slot * row_count
        self.rows.states[first_row : first_row + row_count] = episodes.states.flatten(0, 1)
        self.rows.inputs[first_row : first_row + row_count] = episodes.inputs.flatten(0, 1)
        self._chunk_starts[slot] = first_row + self._pool_episode_length * valid_indices
        self._pool_starts = np.concatenate([starts for _, starts in sorted(self._chunk_starts.items())])
