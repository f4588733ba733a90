"""A node's status, and its publication on /diagnostics."""

import time
from collections.abc import Mapping
from typing import NamedTuple

from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue
from rclpy.node import Node

from koopman_ros.serving.heartbeats import Restart

OK = DiagnosticStatus.OK
WARN = DiagnosticStatus.WARN
ERROR = DiagnosticStatus.ERROR
RESTART_WARNING_DURATION = 5.0  # [s] for which a restart raises the level to WARN


class NodeStatus(NamedTuple):
    """The content of one diagnostic_msgs/DiagnosticStatus."""

    level: bytes  # OK, WARN or ERROR
    message: str
    values: Mapping[str, object]

    def add_warning(self, warning: str) -> "NodeStatus":
        """Return a copy with `warning` appended to the message, and a level of at least WARN."""
        return NodeStatus(max(self.level, WARN), f"{self.message}; {warning}", self.values)


class DiagnosticsPublisher:
    """Publishes a node's status together with the restarts in its namespace, and logs new warnings."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._publisher = node.create_publisher(DiagnosticArray, "/diagnostics", 10)
        self._last_warning = ""
        self._last_restart: Restart | None = None
        self._last_restart_time = 0.0  # steady time [s]
        self._restart_count = 0

    def record_restart(self, restart: Restart) -> None:
        """Log `restart`, and include it in every later status."""
        self._node.get_logger().warning(str(restart))
        self._last_restart = restart
        self._last_restart_time = time.monotonic()
        self._restart_count += 1

    def publish_status(self, status: NodeStatus) -> None:
        """Publish `status`, and log its message if that is a warning or error that differs from the last."""
        warning = "" if status.level == OK else status.message
        if warning and warning != self._last_warning:
            self._node.get_logger().warning(warning)
        self._last_warning = warning

        values = dict(status.values)
        if self._last_restart:
            values["restarts"] = self._restart_count
            values["restarted"] = self._last_restart.node_name
            values["gap_s"] = f"{self._last_restart.downtime:.2f}"
            if time.monotonic() - self._last_restart_time < RESTART_WARNING_DURATION:
                status = status.add_warning(str(self._last_restart))
        entry = DiagnosticStatus(
            level=status.level,
            name=self._node.get_fully_qualified_name(),
            message=status.message,
            values=[KeyValue(key=key, value=str(value)) for key, value in values.items()],
        )
        array = DiagnosticArray(status=[entry])
        array.header.stamp = self._node.get_clock().now().to_msg()
        self._publisher.publish(array)
