"""A thread pool for NumPy work, with results that do not depend on the number of threads.

BLAS and OpenMP threads busy-wait, which makes training several times slower on a loaded machine, and their
number changes the rounding. So BLAS is limited to one thread, and the work is split into fixed chunks for a
pool whose threads block when idle.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
from threadpoolctl import threadpool_limits

MAX_CHUNK_COUNT = 16
MIN_CHUNK_ROWS = 1024

_active_pool: ContextVar[ThreadPoolExecutor | None] = ContextVar("active_pool", default=None)


def count_usable_cores() -> int:
    """Return the cores in this process's affinity mask per local torchrun rank, at most OMP_NUM_THREADS."""
    core_count = len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    openmp_limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
    if openmp_limit.isdecimal():
        core_count = min(core_count, int(openmp_limit))
    return max(1, core_count)


@contextmanager
def use_thread_pool(thread_count: int | None) -> Iterator[None]:
    """Run `map_in_parallel` on a pool, and limit BLAS to one thread, inside the `with` block.

    Args:
        thread_count: The size of the pool; None for `count_usable_cores()`.
    """
    thread_count = thread_count or count_usable_cores()
    with threadpool_limits(1), ThreadPoolExecutor(thread_count) as pool:
        token = _active_pool.set(pool if thread_count > 1 else None)
        try:
            yield
        finally:
            _active_pool.reset(token)


def map_in_parallel[T, R](function: Callable[[T], R], chunks: Sequence[T]) -> Iterator[R]:
    """Apply `function` to each of `chunks` on the active pool, or serially if there is none.

    A single chunk runs on this thread, from which `function` can itself use the pool.
    Each call should spend milliseconds inside NumPy. The caller's `np.errstate` may not apply to it.
    """
    pool = _active_pool.get()
    return pool.map(function, chunks) if pool and len(chunks) > 1 else map(function, chunks)


def compute_gram_matrix(x: np.ndarray) -> np.ndarray:
    """Return xᵀx for x of shape (rows, columns), bitwise identical for any number of threads."""
    chunk_count = min(MAX_CHUNK_COUNT, len(x) // max(x.shape[1], MIN_CHUNK_ROWS))
    products = map_in_parallel(lambda rows: rows.T @ rows, np.array_split(x, max(chunk_count, 1)))
    total = next(products)
    for product in products:
        total += product
    return total
