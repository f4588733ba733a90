"""A real ROS graph for one test: a probe node, and the package's nodes in this process or in their own."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import rclpy
from diagnostic_msgs.msg import DiagnosticArray
from rclpy.signals import SignalHandlerOptions

from koopman_ros.nodes.support.dds_profile import apply_dds_profile
from koopman_ros.nodes.support.domain import isolate_domain
from koopman_ros.nodes.support.executor import create_executor, spin_until
from koopman_ros.nodes.support.qos import STREAM_QOS

TIMEOUT = 120.0  # [s] only a failing test waits this long
TERMINATION_TIMEOUT = 20.0  # [s] from SIGTERM to SIGKILL


class Process(subprocess.Popen):
    """A child process whose standard output and error go to one file."""

    def __init__(self, command, log_path: Path, **options):
        self.log_path = log_path
        with log_path.open("w") as stream:
            super().__init__(command, stdout=stream, stderr=subprocess.STDOUT, **options)

    @property
    def output(self) -> str:
        return self.log_path.read_text()

    def stop(self, signal_number=signal.SIGINT) -> None:
        """Send a signal, and assert that the process exits with status 0 and no traceback."""
        self.send_signal(signal_number)
        assert self.wait(TIMEOUT) == 0, self.output
        assert "Traceback" not in self.output, self.output

    def kill_and_wait(self) -> None:
        self.kill()
        self.wait()

    def expect_error(self) -> str:
        """Assert that the process exits with status 2 and one error line, and return that line."""
        assert self.wait(TIMEOUT) == 2, self.output
        (line,) = [line for line in self.output.splitlines() if not line.startswith(("[INFO]", "[WARN]"))]
        return line


class Graph:
    """A private ROS domain on loopback. A test publishes and subscribes through `node`."""

    def __init__(self, log_directory: Path):
        self._log_directory = log_directory
        self._domain_reservation = isolate_domain()
        rclpy.init(args=[], signal_handler_options=SignalHandlerOptions.NO)
        with apply_dds_profile(rclpy.get_default_context().get_domain_id()):
            self.node = rclpy.create_node("probe")
        self.executor = create_executor(self.node)
        self._nodes = []
        self._nodes_to_destroy = [self.node]
        self._processes = []

    def add_node(self, node):
        """Add a node of this process to the executor, which spins during `wait_until`."""
        self.executor.add_node(node)
        self._nodes.append(node)
        return node

    def remove_node(self, node) -> None:
        """Shut down a node of this process, as SIGINT would."""
        self._nodes.remove(node)
        node.shut_down()
        self.executor.remove_node(node)
        self._nodes_to_destroy.append(node)  # deferred, because the executor may still hold its events

    def start_node(self, module_name: str, *ros_args: str, namespace: str = "/", **parameters) -> Process:
        """Run `python -m koopman_ros.nodes.<module_name>` with these parameters."""
        command = [sys.executable, "-m", f"koopman_ros.nodes.{module_name}"]
        command += ["--ros-args", "-r", f"__ns:={namespace}"]
        for name, value in parameters.items():
            command += ["-p", f"{name}:={json.dumps(value, default=str)}"]
        return self.start_process([*command, *ros_args])

    def start_process(self, command, **options) -> Process:
        process = Process(command, self._log_directory / f"{len(self._processes)}.log", **options)
        self._processes.append(process)
        return process

    def wait_until(self, condition, timeout: float = TIMEOUT) -> None:
        """Spin until `condition()` is true. Fails on timeout, and at once if a node fails."""

        def find_failures():
            outputs = [
                process.output
                for process in self._processes
                if process.returncode is None and (process.poll() or 0) > 0
            ]
            return outputs + [node.failure for node in self._nodes if node.failure]

        spin_until(self.executor, lambda: condition() or find_failures(), timeout)
        assert condition(), "\n".join(
            map(str, [*find_failures(), *(process.output for process in self._processes)])
        )

    def collect_messages(self, message_class, topic: str, qos=STREAM_QOS, raw: bool = False) -> list:
        """Return a list to which each message on `topic` is appended."""
        messages = []
        self.node.create_subscription(
            message_class, topic, lambda message: messages.append(message), qos, raw=raw
        )
        return messages

    def create_publisher(self, message_class, topic: str, qos=STREAM_QOS, subscriber_count: int = 1):
        """Create a publisher, and wait until `subscriber_count` subscribers have matched it."""
        publisher = self.node.create_publisher(message_class, topic, qos)
        self.wait_until(lambda: publisher.get_subscription_count() >= subscriber_count)
        return publisher

    def call_service(self, service_class, service_name: str, request=None):
        client = self.node.create_client(service_class, service_name)
        self.wait_until(client.service_is_ready)
        future = client.call_async(request or service_class.Request())
        self.wait_until(future.done)
        return future.result()

    def wait_for_status(self, node_name: str, condition=lambda status: True) -> dict[str, str]:
        """Return the next diagnostics of a node that satisfy `condition`: the values, and "message"."""
        matching_statuses = []

        def handle_diagnostics(array):
            for status in array.status:
                values = {"message": status.message, **{pair.key: pair.value for pair in status.values}}
                if status.name.endswith(node_name) and condition(values):
                    matching_statuses.append(values)

        subscription = self.node.create_subscription(DiagnosticArray, "/diagnostics", handle_diagnostics, 100)
        self.wait_until(lambda: matching_statuses)
        self.node.destroy_subscription(subscription)
        return matching_statuses[0]

    def close(self) -> None:
        for process in self._processes:
            process.terminate()  # unlike SIGKILL, this lets DDS free its shared memory
        for process in self._processes:
            try:
                process.wait(TERMINATION_TIMEOUT)
            except subprocess.TimeoutExpired:
                process.kill_and_wait()
        for node in self._nodes[::-1]:
            self.remove_node(node)
        self.executor.shutdown()
        for node in self._nodes_to_destroy:
            node.destroy_node()
        rclpy.shutdown()
        self._domain_reservation.close()
