"""The life cycle of a node's process: start-up, signals, shutdown and exit status."""

import gc
import os
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from threading import Event

import rclpy
from rclpy.duration import Duration
from rclpy.exceptions import InvalidTopicNameException
from rclpy.publisher import Publisher
from rclpy.signals import SignalHandlerOptions

from koopman_ros.errors import KoopmanError
from koopman_ros.nodes.launch_end import set_end_launch_on_exit
from koopman_ros.nodes.support.base_node import BaseNode
from koopman_ros.nodes.support.executor import create_executor, spin_until

DELIVERY_TIMEOUT = 5.0  # [s]
# A killed subscriber acknowledges nothing until its lease expires, and Ctrl-C should not wait for that.
INTERRUPTED_DELIVERY_TIMEOUT = 0.5  # [s]
_INTERRUPT_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_interrupt_event = Event()


def run_node(create_node: Callable[[], BaseNode]) -> None:
    """Create a node, and spin it until it finishes or the process receives SIGINT or SIGTERM.

    A KoopmanError is printed as one line, and the process then exits with status 2.
    """
    set_end_launch_on_exit(True)
    for signal_number in _INTERRUPT_SIGNALS:  # restored at the end, so that a signal during exit is ignored
        signal.signal(signal_number, signal.SIG_IGN)
    try:
        # A node that is still starting, perhaps compiling, has no state to save.
        with handle_interrupts(lambda: os._exit(0)):
            _initialize_ros()
            node = create_node()
            executor = create_executor(node)
            with handle_interrupts(_interrupt_event.set):
                try:
                    spin_until(executor, lambda: node.is_finished or _interrupt_event.is_set())
                finally:
                    set_end_launch_on_exit(not _interrupt_event.is_set())
                    node.shut_down()
            executor.shutdown()
            node.destroy_node()
            if node.failure:
                raise node.failure
    except (KoopmanError, InvalidTopicNameException) as error:
        print("error:", *str(error).split(), file=sys.stderr)
        sys.exit(2)
    finally:
        rclpy.try_shutdown()
        gc.freeze()  # on a busy machine, collecting Numba's objects exceeds the launch's shutdown timeout


def limit_blas_threads() -> None:
    """Default to one BLAS thread. One sample is too small to parallelize, and idle threads busy-wait."""
    os.environ.setdefault("OMP_NUM_THREADS", "1")


@contextmanager
def handle_interrupts(handler: Callable[[], None]) -> Iterator[None]:
    """Call `handler` on SIGINT and SIGTERM instead of raising, so that no callback is aborted midway."""
    previous_handlers = {
        signal_number: signal.signal(signal_number, lambda *_: handler())
        for signal_number in _INTERRUPT_SIGNALS
    }
    try:
        yield
    finally:
        for signal_number, previous_handler in previous_handlers.items():
            signal.signal(signal_number, previous_handler)


def wait_for_delivery(publishers: Iterable[Publisher], timeout: float | None = None) -> None:
    """Block until the subscribers have acknowledged every message of `publishers`.

    Args:
        publishers: The publishers of a node that is about to exit.
        timeout: The limit on the total wait [s]. The default is shorter after an interrupt.
    """
    default_timeout = INTERRUPTED_DELIVERY_TIMEOUT if _interrupt_event.is_set() else DELIVERY_TIMEOUT
    deadline = time.monotonic() + (timeout or default_timeout)
    for publisher in publishers:
        publisher.wait_for_all_acked(Duration(seconds=max(0.0, deadline - time.monotonic())))


def _initialize_ros() -> None:
    try:
        rclpy.init(signal_handler_options=SignalHandlerOptions.NO)
    except RuntimeError as error:
        raise KoopmanError(f"cannot start ROS; check the arguments after --ros-args: {error}") from None
