"""The input of a learner."""

from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np

from koopman_ros.models.normalizer import Normalizer
from koopman_ros.training.core.process_group import SINGLE_PROCESS, ProcessGroup
from koopman_ros.training.core.settings import TrainSettings
from koopman_ros.training.core.splitting import DataSplit
from koopman_ros.training.core.validation import ValidationSet
from koopman_ros.training.core.windows import EpisodeArray


class Symmetry(Protocol):
    """A map of channels under which the system is nearly invariant, for data augmentation."""

    @property
    def pair_count(self) -> int:
        """The number of channel pairs that the map swaps."""

    def reflect(self, states: np.ndarray, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the images of `states` (..., states) and `inputs` (..., inputs), in the data's own units."""


@dataclass(frozen=True)
class TrainingProblem:
    """The data to fit, and how a fit is scored.

    Attributes:
        settings: The user's settings.
        normalizer: The coordinates in which dynamics are fitted.
        rows: The training rows, the same on every rank.
        horizon: The forecast length to train for, in steps.
        validation: The held-out forecasts.
        process_group: The ranks that train together.
        shard: This rank's own training rows, if it has enough.
        symmetry: The system's mirror symmetry, if one was found.
    """

    settings: TrainSettings
    normalizer: Normalizer
    rows: EpisodeArray
    horizon: int
    validation: ValidationSet
    process_group: ProcessGroup = SINGLE_PROCESS
    shard: EpisodeArray | None = None
    symmetry: Symmetry | None = None

    @classmethod
    def from_split(
        cls,
        settings: TrainSettings,
        split: DataSplit,
        normalizer: Normalizer,
        process_group: ProcessGroup = SINGLE_PROCESS,
    ) -> Self:
        """Create the problem of fitting the training rows of `split`."""
        validation = ValidationSet(split, normalizer, settings.relift)
        return cls(
            settings, normalizer, split.training, split.horizon, validation, process_group, split.shard
        )

    def replace_rows(self, rows: EpisodeArray) -> Self:
        """Return the problem of fitting other `rows`, in this process alone."""
        return replace(self, rows=rows, process_group=SINGLE_PROCESS, shard=None)

    @property
    def batch_rows(self) -> EpisodeArray:
        """The rows from which this rank samples its batches."""
        return self.shard or self.rows
