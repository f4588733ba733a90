"""Running several nodes in this process, in an isolated ROS domain."""

import multiprocessing
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from threading import Event

import rclpy
from rclpy.signals import SignalHandlerOptions

from koopman_ros.nodes.support.base_node import BaseNode, ParameterValues
from koopman_ros.nodes.support.domain import isolate_domain
from koopman_ros.nodes.support.executor import create_executor, spin_until
from koopman_ros.nodes.support.runtime import handle_interrupts

_ROS_ARGUMENTS = ["--ros-args", "--log-level", "error", "--disable-external-lib-logs"]


@contextmanager
def start_isolated_ros(interrupt_event: Event) -> Iterator[None]:
    """Initialize rclpy in a private domain on loopback, so that no node can reach a real robot.

    Within the block, SIGINT and SIGTERM set `interrupt_event`.
    """
    with closing(isolate_domain()), handle_interrupts(interrupt_event.set):
        rclpy.init(args=_ROS_ARGUMENTS, signal_handler_options=SignalHandlerOptions.NO)
        try:
            yield
        finally:
            rclpy.shutdown()


class NodeGroup(ExitStack):
    """The nodes of one stage. On exit they are closed and destroyed, in reverse order.

    Each group has its own executor, because an executor may still hold events for destroyed nodes.

    Args:
        plant_name: Gives the namespace of the nodes.
        interrupt_event: Once it is set, `spin_until` raises KeyboardInterrupt.
    """

    def __init__(self, plant_name: str, interrupt_event: Event) -> None:
        super().__init__()
        # A ROS name has only letters, digits and underscores, and does not begin with a digit.
        self._namespace = re.sub(r"\W|^(?=\d)", "_", plant_name, flags=re.ASCII)
        self._interrupt_event = interrupt_event
        self._nodes: list[BaseNode] = []
        self._executor = create_executor()
        self.callback(self._executor.shutdown)

    def add_node[NodeT: BaseNode](
        self, node_class: Callable[..., NodeT], parameters: ParameterValues
    ) -> NodeT:
        """Create a node with `parameters`, and add it to the executor."""
        node = node_class(parameters, namespace=self._namespace)
        self.callback(node.destroy_node)
        self.callback(self._executor.remove_node, node)
        self.callback(node.close)
        self._executor.add_node(node)
        self._nodes.append(node)
        return node

    def spin_until(self, condition: Callable[[], object], timeout: float) -> bool:
        """Spin until `condition()` is true, for at most `timeout` seconds, and return whether it is.

        Raises:
            KeyboardInterrupt: If the process was interrupted, or is a worker whose parent has exited.
            KoopmanError: If a node has failed.
        """
        spin_until(self._executor, lambda: condition() or self._interrupt_event.is_set(), timeout)
        parent = multiprocessing.parent_process()
        if self._interrupt_event.is_set() or (parent and not parent.is_alive()):
            raise KeyboardInterrupt
        for node in self._nodes:
            if node.failure:
                raise node.failure
        return bool(condition())
