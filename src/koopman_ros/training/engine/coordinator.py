"""Decisions that must be the same on every rank, and again after a resume."""

from collections.abc import Callable
from dataclasses import dataclass

from koopman_ros.training.core.process_group import ProcessGroup
from koopman_ros.training.engine.journal import Journal


@dataclass(frozen=True)
class Coordinator:
    """Each method is a collective operation of `process_group` whose result is recorded in `journal`."""

    process_group: ProcessGroup
    journal: Journal

    def compute_on_rank_zero[T](self, compute: Callable[[], T]) -> T:
        """Return what `compute` returns on rank 0. `serialize_tree` must accept the result."""
        return self.journal.replay_or_compute(lambda: self.process_group.compute_on_rank_zero(compute))

    def is_true_on_any_rank(self, flag: bool) -> bool:
        """Return whether `flag` is true on any rank."""
        return self.journal.replay_or_compute(lambda: bool(self.process_group.all_reduce_max(flag)[0]))

    def is_true_on_all_ranks(self, flag: bool) -> bool:
        """Return whether `flag` is true on every rank."""
        return not self.is_true_on_any_rank(not flag)
