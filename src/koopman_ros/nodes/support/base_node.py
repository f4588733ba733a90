"""The base class of every node: validated parameters, error handling, diagnostics and heartbeats."""

import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import wraps
from typing import Any, ClassVar

import rclpy
from rcl_interfaces.msg import SetParametersResult
from rclpy.clock import Clock, ClockType
from rclpy.node import Node
from rclpy.parameter import Parameter
from rclpy.subscription import Subscription
from rclpy.timer import Timer
from std_msgs.msg import String

from koopman_ros.errors import KoopmanError
from koopman_ros.io.settings import Settings
from koopman_ros.nodes.support.dds_profile import apply_dds_profile
from koopman_ros.nodes.support.diagnostics import OK, DiagnosticsPublisher, NodeStatus
from koopman_ros.nodes.support.parameter_descriptors import create_descriptor
from koopman_ros.nodes.support.qos import LATCHED_QOS, MULTI_PUBLISHER_LATCHED_QOS
from koopman_ros.serving.heartbeats import HEARTBEAT_PERIOD, HEARTBEAT_TOPIC, HeartbeatTable, Restart
from koopman_ros.serving.node_parameters import flatten_parameters, nest_parameters

REPLAY_NAMESPACE = "/replay"
DIAGNOSTICS_PERIOD = 1.0  # [s]
_RCLPY_PARAMETER_PREFIXES = ("use_sim_time", "start_type_description_service", "qos_overrides")

type ParameterValues = Mapping[str, object]


class BaseNode[SettingsT: Settings](Node):
    """A node whose parameters are the fields of a `Settings` class. Nested fields have dotted names.

    Subclasses override `get_status`, and as needed `apply_settings`, `handle_restart` and `close`.

    Args:
        node_name: The default name of the node.
        settings_class: Defines and validates the parameters.
        parameters: Values that take precedence over those of the command line.
        **options: Passed to `rclpy.node.Node`, such as `namespace` and `context`.

    Attributes:
        mutable_parameters: The parameters that can be set at run time, through `apply_settings`.
        checksum_excluded_parameters: The parameters that may change in a restart that is to resume.
        is_required_by_sweep: Whether a plant delays its next episode while this node is unresponsive.
        settings: The current parameter values.
        topic_warnings: A warning for each affected topic, appended to the status.
        is_finished: Set it to end the process, with status 0 unless there is a `failure`.
        failure: The first KoopmanError that a callback raised. The process exits with status 2.
        heartbeat_table: The state of the nodes in this namespace.
    """

    mutable_parameters: ClassVar[tuple[str, ...]] = ()
    checksum_excluded_parameters: ClassVar[tuple[str, ...]] = ()
    is_required_by_sweep: ClassVar[bool] = False

    def __init__(
        self,
        node_name: str,
        settings_class: type[SettingsT],
        parameters: ParameterValues | None = None,
        **options: Any,
    ) -> None:
        context = options.get("context") or rclpy.get_default_context()
        with apply_dds_profile(context.get_domain_id()):
            super().__init__(node_name, automatically_declare_parameters_from_overrides=True, **options)
        self.settings: SettingsT = settings_class.load(
            nest_parameters(self._pop_overrides()), nest_parameters(parameters or {})
        )
        self.topic_warnings: dict[str, str] = {}
        self.is_finished = False
        self._uses_simulation_time = bool(
            self.get_parameter("use_sim_time").value
        )  # cached for the fast path
        self.failure: KoopmanError | None = None
        self._declare_settings()

        self._diagnostics_publisher = DiagnosticsPublisher(self)
        self.create_steady_timer(DIAGNOSTICS_PERIOD, self.publish_diagnostics)

        settings_json = self.settings.model_dump_json(exclude=set(self.checksum_excluded_parameters))
        checksum = zlib.crc32(settings_json.encode())
        self.heartbeat_table = HeartbeatTable(self.get_name(), checksum, self.is_required_by_sweep)
        self._heartbeat_publisher = self.create_publisher(String, HEARTBEAT_TOPIC, LATCHED_QOS)
        self.create_subscription(String, HEARTBEAT_TOPIC, self._handle_heartbeat, MULTI_PUBLISHER_LATCHED_QOS)
        self.create_steady_timer(HEARTBEAT_PERIOD, self._publish_heartbeat)

    def get_status(self) -> NodeStatus:
        """Return the node's status. It is called for every message on /diagnostics."""
        return NodeStatus(OK, "running", {})

    def apply_settings(self, settings: SettingsT) -> None:
        """Apply a change to the `mutable_parameters`, or raise a KoopmanError to reject it."""

    def handle_restart(self, restart: Restart) -> None:
        """React to the restart of a node in this namespace.

        If it is this node, `heartbeat_table.local_run.progress` holds the progress of its previous run.
        """

    def close(self) -> None:
        """Complete pending work and release resources. Publishers are still usable."""

    def shut_down(self) -> None:
        """Close the node, and publish a final heartbeat that marks the shutdown as clean."""
        self.close()
        self.heartbeat_table.local_run.state = "finished" if self.is_finished else "interrupted"
        self._publish_heartbeat()

    def record_progress(self, *progress: int) -> None:
        """Replicate `progress` to the other nodes, so that this node can resume from it if killed."""
        if self.heartbeat_table.update_progress(*progress):
            self._publish_heartbeat()

    def publish_diagnostics(self) -> None:
        """Publish the status and the `topic_warnings` on /diagnostics."""
        status = self.get_status()
        for warning in self.topic_warnings.values():
            status = status.add_warning(warning)
        self._diagnostics_publisher.publish_status(status)

    def create_steady_timer(self, period: float, callback: Callable[[], None]) -> Timer:
        """Call `callback` every `period` seconds of steady time, which is independent of simulation time."""
        clock = Clock(clock_type=ClockType.STEADY_TIME)
        return self.create_timer(period, self._wrap_callback(callback), clock=clock)

    def get_simulation_time_ns(self) -> int:
        """Return the time on /clock, or 0 if `use_sim_time` is false or no time has been received."""
        return self.get_clock().now().nanoseconds if self._uses_simulation_time else 0

    def get_watchdog_time(self) -> float:
        """Return the time [s] for timeouts: simulation time if there is one, and otherwise steady time.

        It can jump back, so compare the magnitude of a difference.
        """
        return self.get_simulation_time_ns() / 1e9 or time.monotonic()

    def resolve_replay_topic(self, topic: str) -> str:
        """Return the absolute name under which the replay node publishes `topic`."""
        return REPLAY_NAMESPACE + self.resolve_topic_name(topic)

    def resolve_topic_name(self, topic: str, **options: Any) -> str:
        """Extend rclpy's method to raise a KoopmanError for an invalid name."""
        try:
            return super().resolve_topic_name(topic, **options)
        except RuntimeError:
            raise KoopmanError(f"'{topic}' is not a valid topic name; use letters, digits, _ and /") from None

    def create_subscription(
        self, msg_type: type, topic: str, callback: Callable[..., None], *args: Any, **options: Any
    ) -> Subscription:
        """Extend rclpy's method to store a KoopmanError from `callback` in `failure`."""
        return super().create_subscription(msg_type, topic, self._wrap_callback(callback), *args, **options)

    def declare_parameters(
        self, namespace: str, parameters: Sequence[tuple], *args: Any, **options: Any
    ) -> list[Parameter]:
        """Extend rclpy's method to accept an override without a type, such as an empty list."""
        for declaration in parameters:
            match declaration:
                case [_, None, descriptor]:
                    descriptor.dynamic_typing = True
        return super().declare_parameters(namespace, parameters, *args, **options)

    def _pop_overrides(self) -> ParameterValues:
        """Undeclare the parameters that rclpy declared from overrides, and return their values."""
        overrides = {}
        for name, parameter in self.get_parameters_by_prefix("").items():
            if not name.startswith(_RCLPY_PARAMETER_PREFIXES):
                self.undeclare_parameter(name)
                # A launch file cannot omit a parameter, so an empty value selects the default.
                if parameter.value not in (None, "", "[]"):
                    overrides[name] = parameter.value
        return overrides

    def _declare_settings(self) -> None:
        for name, value in flatten_parameters(self.settings.model_dump(mode="json")).items():
            is_read_only = name not in self.mutable_parameters
            descriptor = create_descriptor(self.settings, name, is_read_only)
            with suppress(TypeError):  # ROS has no parameter type for a list of lists
                self.declare_parameter(name, value, descriptor, ignore_override=True)
        self.add_on_set_parameters_callback(self._apply_parameter_changes)

    def _apply_parameter_changes(self, parameters: list[Parameter]) -> SetParametersResult:
        changes = {
            parameter.name: parameter.value
            for parameter in parameters
            if not parameter.name.startswith(_RCLPY_PARAMETER_PREFIXES)
        }
        for parameter in parameters:
            if parameter.name == "use_sim_time":
                self._uses_simulation_time = parameter.value is True
        if changes:
            try:
                settings = type(self.settings).load(self.settings, nest_parameters(changes))
                self.apply_settings(settings)
            except KoopmanError as error:
                self.get_logger().error(str(error))
                return SetParametersResult(successful=False, reason=str(error))
            self.settings = settings
        return SetParametersResult(successful=True)

    def _publish_heartbeat(self) -> None:
        self._heartbeat_publisher.publish(String(data=self.heartbeat_table.serialize_heartbeat()))

    def _handle_heartbeat(self, message: String) -> None:
        for restart in self.heartbeat_table.merge_heartbeat(message.data):
            self._diagnostics_publisher.record_restart(restart)
            self.handle_restart(restart)

    def _wrap_callback(self, callback: Callable[..., None]) -> Callable[..., None]:
        """Catch a KoopmanError before it reaches the events executor, which would print its traceback."""

        @wraps(callback)
        def run_callback(*args: object) -> None:
            try:
                callback(*args)
            except KoopmanError as error:
                self.failure = self.failure or error
                self.is_finished = True

        return run_callback
