"""The processes that train one model together."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import cast


class ProcessGroup:
    """Collective operations. Every rank must call the same methods in the same order.

    This class is the group of a single process. `DistributedProcessGroup` overrides it under torchrun.

    Attributes:
        rank: The index of this process.
        size: The number of processes.
    """

    rank = 0
    size = 1

    def all_reduce_max(self, *values: float) -> list[float]:
        """Return the maximum over the ranks of each of up to three `values`."""
        return list(values)

    def barrier(self) -> None:
        """Wait for all ranks, and raise any error that one of them has propagated."""
        self.all_reduce_max()

    def all_gather[T](self, value: T) -> list[T]:
        """Return each rank's `value`, in the order of the ranks. `serialize_tree` must accept it."""
        return [value]

    def gather_on_rank_zero[T](self, value: T) -> list[T]:
        """Return each rank's `value` on rank 0, and an empty list on the other ranks."""
        return [value]

    def compute_on_rank_zero[T](self, compute: Callable[[], T]) -> T:
        """Call `compute` on rank 0 alone, and return its result on every rank."""
        result = None if self.rank else compute()
        return cast(T, self.all_gather(result)[0])

    @contextmanager
    def propagate_errors(self) -> Iterator[None]:
        """Raise on all ranks a `KoopmanError` that any rank raises inside the block."""
        yield


SINGLE_PROCESS = ProcessGroup()
