"""Worker processes whose lifetime is a `with` block."""

import multiprocessing
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.process import BaseProcess


@contextmanager
def run_worker(target: Callable[..., None], *arguments: object) -> Iterator[BaseProcess]:
    """Run `target` in a spawned process, which receives SIGTERM if it is running when the block ends."""
    worker = multiprocessing.get_context("spawn").Process(target=target, args=arguments)
    # The worker inherits the signal mask, so that Ctrl-C reaches only this process.
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        worker.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
    try:
        yield worker
    finally:
        worker.terminate()
        worker.join()
