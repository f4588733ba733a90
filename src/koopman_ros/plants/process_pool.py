"""A process pool whose workers ignore SIGINT and exit with their parent."""

import os
import signal
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from itertools import islice
from multiprocessing import get_context, parent_process
from threading import Thread


def map_in_processes[ArgumentT, ResultT](
    function: Callable[[ArgumentT], ResultT], arguments: Iterable[ArgumentT], process_count: int
) -> Iterator[ResultT]:
    """Yield `function(argument)` for each argument, in order of completion.

    At most `process_count` tasks are submitted at a time, so that a KeyboardInterrupt waits only for those.
    The workers are spawned, so they must be able to import `function`.
    """
    remaining_arguments = iter(arguments)
    pending: set[Future[ResultT]] = set()
    with ProcessPoolExecutor(process_count, get_context("spawn"), _start_parent_watchdog) as pool:
        while True:
            for argument in islice(remaining_arguments, process_count - len(pending)):
                # A worker that `submit` starts inherits the signal mask, so only the parent handles SIGINT.
                previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
                try:
                    pending.add(pool.submit(function, argument))
                finally:
                    signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
            if not pending:
                return
            completed, pending = wait(pending, return_when=FIRST_COMPLETED)
            for future in completed:
                yield future.result()


def _start_parent_watchdog() -> None:
    """Start a thread that terminates this worker when its parent process exits, including by SIGKILL."""
    Thread(target=_exit_after_parent, daemon=True).start()


def _exit_after_parent() -> None:
    parent = parent_process()
    if parent is not None:
        parent.join()
        os._exit(1)
