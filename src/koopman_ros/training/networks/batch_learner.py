"""The base class of the learners whose loss is a pure tensor function of a batch of indices."""

from abc import abstractmethod
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from koopman_ros.numerics.thread_pool import map_in_parallel
from koopman_ros.training.core.splitting import SMALL_DATASET_ROW_COUNT
from koopman_ros.training.engine.problem import TrainingProblem
from koopman_ros.training.linear.candidate_config import CandidateConfig
from koopman_ros.training.networks.cuda_graphs import GraphedFunction
from koopman_ros.training.networks.gradient_learner import GradientLearner, Gradients


class BatchLearner[BatchT](GradientLearner):
    """Separates a step into random draws on the host and a computation that stays on the device.

    A batch is a dataclass of window indices, other random numbers and sizes. The windows are gathered on the
    device, so on a GPU the whole computation is replayed as a graph, and the host draws the next batch
    meanwhile. On a CPU, several threads can each take a batch. `compute_batch_loss` must meet the
    requirements of `GraphedFunction`.
    """

    def __init__(self, problem: TrainingProblem, config: CandidateConfig) -> None:
        super().__init__(problem, config)
        # A small data set gives a learner no workers, which leaves the other cores to other candidates.
        is_local = self.device.type == "cpu" and problem.process_group.size == 1
        self.is_concurrent = is_local and len(problem.rows) < SMALL_DATASET_ROW_COUNT

    def prepare_step(self, progress: float) -> None:
        """Do the occasional work that a graph cannot contain, such as simulating new data."""

    @abstractmethod
    def sample_batch(self, progress: float) -> BatchT:
        """Draw a batch, whose tensors are on the host. `progress` increases from 0 to 1 in each round."""

    @abstractmethod
    def compute_batch_loss(self, batch: BatchT) -> Tensor:
        """Compute the loss on `batch`, whose tensors are on the device."""

    def compute_loss(self, progress: float) -> Tensor:
        """Compute the loss on a new batch, without a graph."""
        self.prepare_step(progress)
        return self.compute_batch_loss(self.move_batch(self.sample_batch(progress)))

    def compute_gradients(self, progress: float) -> Gradients:
        """Return the mean gradient of a new batch for each worker."""
        self.prepare_step(progress)
        batches = [self.sample_batch(progress) for _ in range(self.compute_plan.worker_count)]
        if len(batches) == 1:
            return self._graphed_gradients(type(batches[0]), *vars(batches[0]).values())
        results = map_in_parallel(
            lambda batch: self.differentiate_loss(self.compute_batch_loss(batch)), batches
        )
        return [
            None if parts[0] is None else sum(parts[1:], parts[0]) / len(parts)
            for parts in zip(*results, strict=True)
        ]

    def move_batch(self, batch: BatchT) -> BatchT:
        """Return `batch` with its tensors on the device."""
        fields = vars(batch).values()
        return type(batch)(
            *(field.to(self.device) if isinstance(field, Tensor) else field for field in fields)
        )

    def sample_encoder_noise(self, row_count: int, feature_count: int) -> Tensor | None:
        """Draw uniform noise with the standard deviation `config.noise`, or return None if that is zero."""
        if not self.config.noise:
            return None
        unit_noise = self.rng.random((row_count, feature_count), np.float32) - 0.5
        return torch.from_numpy(self.config.noise * 12**0.5 * unit_noise)

    @cached_property
    def _thread_count(self) -> int:
        return 1 if self.compute_plan.worker_count > 1 else super()._thread_count

    @cached_property
    def _graphed_gradients(self) -> GraphedFunction[Gradients]:
        def differentiate_batch(batch_type: type[BatchT], *fields: object) -> Gradients:
            return self.differentiate_loss(self.compute_batch_loss(batch_type(*fields)))

        return GraphedFunction(differentiate_batch, self.device)
