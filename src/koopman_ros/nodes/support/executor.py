"""Creating and spinning an rclpy executor."""

import math
import time
from collections.abc import Callable

from rclpy.context import Context
from rclpy.executors import Executor, SingleThreadedExecutor
from rclpy.node import Node

SPIN_TIMEOUT = 0.05  # [s] the longest wait for work before the condition is evaluated again


def create_executor(*nodes: Node, context: Context | None = None) -> Executor:
    """Create a single-threaded executor for `nodes`.

    It is the events executor if this rclpy has one. That costs a fraction of the CPU time per message,
    but supports no guard conditions.

    Args:
        *nodes: The nodes to add.
        context: The rclpy context. None selects the default one.
    """
    executor: Executor
    try:
        from rclpy.experimental import EventsExecutor
    except ImportError:
        executor = SingleThreadedExecutor(context=context)
    else:
        executor = EventsExecutor(context=context)
    for node in nodes:
        executor.add_node(node)
    return executor


def spin_until(executor: Executor, condition: Callable[[], object], timeout: float = math.inf) -> bool:
    """Run the executor's callbacks until `condition()` is true, for at most `timeout` seconds.

    Returns:
        True if the condition was met, False on timeout.
    """
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            return False
        executor.spin_once(timeout_sec=SPIN_TIMEOUT)
    return True
