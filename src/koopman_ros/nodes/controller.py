"""The node that closes a control loop over topics, with any controller file."""

from collections import Counter
from typing import TYPE_CHECKING, Any

from pydantic import Field
from rclpy.publisher import Publisher
from std_srvs.srv import SetBool
from trajectory_msgs.msg import JointTrajectory

from koopman_ros.errors import KoopmanError, format_names
from koopman_ros.io.settings import Settings
from koopman_ros.nodes.support.base_node import BaseNode, ParameterValues
from koopman_ros.nodes.support.diagnostics import ERROR, OK, WARN, NodeStatus
from koopman_ros.nodes.support.publisher_lock import PublisherLock
from koopman_ros.nodes.support.qos import STREAM_QOS
from koopman_ros.nodes.support.runtime import limit_blas_threads, run_node, wait_for_delivery
from koopman_ros.nodes.support.subscriptions import ReceivedMessage, SubscriptionManager, import_message_class
from koopman_ros.nodes.support.velocity_command import DEFAULT_CMD_VEL_TIMEOUT
from koopman_ros.serving.node_parameters import (
    DEFAULT_GOAL_TOLERANCE,
    NameList,
    parse_assignments,
    parse_numeric_assignments,
)
from koopman_ros.type_aliases import JsonObject

if TYPE_CHECKING:
    from koopman_ros.nodes.support.references import ReferenceInput

SETPOINT_TOPIC = "setpoint"
DRY_RUN_TOPIC = "~/dry_run"
WATCHDOG_POLL_COUNT = 4  # checks for stale measurements in each `stale_after`
SAFE_COMMAND_DELIVERY_TIMEOUT = 1.0  # [s]


class ControllerParameters(Settings):
    """The parameters of `controller_node`."""

    controller: str = Field(description="The controller file, from koopman train-controller")
    start_enabled: bool = Field(True, description="If false, nothing is published until ~/enable is called")
    dry_run: bool = Field(False, description=f"Publish only on {DRY_RUN_TOPIC}, so that nothing moves")
    output_topic: str = Field("", description="The topic of the commands; by default the file's")
    stale_after: float = Field(
        0.0, ge=0, description="Seconds without a sample before the safe command; 0 is five periods, or 0.1"
    )
    deadline: float = Field(0.0, ge=0, description="Seconds that one step may compute; 0 is one period")
    max_age: float = Field(
        0.0, ge=0, description="Seconds from a sample's stamp to its command; 0 is stale_after"
    )
    frozen_after: float = Field(
        0.0, ge=0, description="Seconds for which the states may ignore a command; 0 derives it from the logs"
    )
    safe_command: NameList = Field((), description="zero, hold, or a list of INPUT=zero|hold|VALUE")
    initial_command: NameList = Field((), description="INPUT=SENSOR or INPUT=VALUE, for position inputs")
    constant_fields: NameList = Field((), description="CHANNEL=VALUE, for command fields that are not inputs")
    array_lengths: NameList = Field((), description="FIELD=LENGTH, for a file that does not store them")
    sensor_ranges: NameList = Field((), description="CHANNEL=LOW:HIGH, the plausible values of a sensor")
    mapping: NameList = Field((), description="COLUMN=TOPIC.FIELD, for a controller from a table")
    reference: NameList = Field((), description="CHANNEL=VALUE, the reference of tracked channels")
    path_speed: float = Field(
        0.0, ge=0, description="Metres per second along a path; 0 is half the fastest logged"
    )
    goal_tolerance: float = Field(
        DEFAULT_GOAL_TOLERANCE, gt=0, description="Metres from the end of a path within which the robot stops"
    )
    cmd_vel_timeout: float = Field(
        DEFAULT_CMD_VEL_TIMEOUT, ge=0, description="Seconds after which a cmd_vel expires; 0 is never"
    )

    def parse_safety_parameters(self) -> JsonObject:
        """Return the parameters that `SafetySettings` validates, with their entries parsed."""
        values: JsonObject = {
            "max_age": self.max_age or self.stale_after or None,
            "frozen_after": self.frozen_after or None,
            "dry_run": self.dry_run,
            "goal_tolerance": self.goal_tolerance,
            "path_speed": self.path_speed or None,
        }
        if self.safe_command in [("auto",), ("zero",), ("hold",)]:
            values["safe_command"] = self.safe_command[0]
        else:
            values["safe_command"] = parse_numeric_assignments(
                self.safe_command, "safe_command", "INPUT=zero|hold|VALUE"
            )
        sensor_ranges = parse_assignments(self.sensor_ranges, "sensor_ranges", "CHANNEL=LOW:HIGH")
        values["sensor_ranges"] = {name: bounds.split(":") for name, bounds in sensor_ranges.items()}
        values["initial_command"] = parse_numeric_assignments(
            self.initial_command, "initial_command", "INPUT=SENSOR|VALUE"
        )
        values["constant_fields"] = parse_numeric_assignments(
            self.constant_fields, "constant_fields", "CHANNEL=VALUE"
        )
        values["array_lengths"] = parse_assignments(self.array_lengths, "array_lengths", "FIELD=LENGTH")
        return values


class ControllerNode(BaseNode[ControllerParameters]):
    """Responds to each sample with a setpoint, and publishes the safe command when samples stop.

    Attributes:
        controller: The loaded controller.
        runner: Converts messages to measurements, and commands to messages.
        output_topic: The topic on which the commands are published.
        response_count: The number of samples that got a setpoint.
        failure_counts: The number of safe commands, by cause.
    """

    mutable_parameters = ("reference",)
    is_required_by_sweep = True

    def __init__(self, parameters: ParameterValues | None = None, **options: Any) -> None:
        super().__init__("controller", ControllerParameters, parameters, **options)
        self.response_count = 0
        self.failure_counts: Counter[str] = Counter()
        self._unreported_failure = ""
        self._last_sample_time = 0.0  # [s], from `get_watchdog_time`
        self._reference_input: ReferenceInput | None = None
        self._load_controller()
        setpoint_class = import_message_class(self.runner.setpoint_encoder.message_type)
        self._setpoint_lock = PublisherLock(self, self.output_topic)
        with self._setpoint_lock.release_on_error():
            self._setpoint_lock.acquire()
            self._create_endpoints(setpoint_class)
        self.get_logger().info(
            f"controlling with {self.settings.controller} on {self.resolve_topic_name(self.output_topic)}"
        )

    def apply_settings(self, settings: ControllerParameters) -> None:
        """Track the reference in `settings`, if it has one."""
        reference = parse_assignments(settings.reference, "reference", "CHANNEL=VALUE")
        if not reference:
            return
        if self._reference_input is None:
            raise KoopmanError("this controller tracks no channel; omit `reference`")
        self._reference_input.set_reference(reference)

    def get_status(self) -> NodeStatus:
        """Return the status, with an error if a safe command was published since the last call."""
        sampler = self.runner.sampler
        values = {
            "controller": self.settings.controller,
            "output_topic": self.resolve_topic_name(self.output_topic),
            "enabled": self.runner.is_enabled,
            "answered": self.response_count,
            "skipped": self.runner.skipped_count,
            "safe_commands": self.failure_counts.total(),
            "outliers": self.runner.monitor.outlier_count,
            **(self._reference_input.get_diagnostics() if self._reference_input else {}),
            **sampler.get_event_counts(),
        }
        failure = self.controller.failure or self._unreported_failure
        self._unreported_failure = ""
        type_error = next(iter(self._subscription_manager.type_errors.values()), "")
        if type_error:
            return NodeStatus(ERROR, type_error, values)
        conflict = sampler.describe_conflict()
        if not self.runner.is_enabled:
            return NodeStatus(OK, "disabled", values)
        if failure:
            cause = f"{conflict}; {failure}" if conflict else failure
            command = self.controller.describe_safe_command() if self._is_commanding() else "nothing"
            return NodeStatus(ERROR, f"{cause}; commanding {command}", values)
        if conflict:
            return NodeStatus(WARN, conflict, values)
        if not self.runner.processed_count:
            paths = [sampler.channel_paths[name] for name in sampler.find_lagging_channels()]
            channels = [f"{self.resolve_topic_name(path.topic)}.{path.field}" for path in paths]
            return NodeStatus(WARN, f"waiting for {format_names(channels) or 'a complete sample'}", values)
        for source in (self._reference_input, self.runner.scheduler):
            if source and source.warning:
                return NodeStatus(WARN, source.warning, values)
        if self.runner.is_holding_pose:
            return NodeStatus(OK, "holding the pose until a reference is given", values)
        if saturated_names := self.runner.find_saturated_positions():
            message = f"{format_names(saturated_names)} is at its limit, by default the logged range"
            return NodeStatus(WARN, f"{message}; log a wider motion, or set `limits` in the design", values)
        return NodeStatus(OK, "dry run" if self.settings.dry_run else "controlling", values)

    def close(self) -> None:
        """Publish the safe command, without which the plant would keep the last one, and release the lock."""
        if self.response_count and self._setpoint_lock.is_held:
            self._publish_setpoint(self.runner.set_enabled(False))
            wait_for_delivery(self._setpoint_publishers, SAFE_COMMAND_DELIVERY_TIMEOUT)
        self._setpoint_lock.release()

    def _load_controller(self) -> None:
        # Imported here, after `main` has limited the BLAS threads.
        from koopman_ros.control.loading import load_controller
        from koopman_ros.nodes.support.references import ReferenceInput
        from koopman_ros.serving.controller_runner import (
            ControllerRunner,
            SafetySettings,
            get_default_timeout,
        )
        from koopman_ros.serving.reference_scheduler import is_tracking_controller

        settings = self.settings
        mapping = parse_assignments(settings.mapping, "mapping", "COLUMN=TOPIC.FIELD")
        controller = load_controller(settings.controller)
        safety_settings = SafetySettings.load(settings.parse_safety_parameters())
        self.controller = controller
        self.runner = ControllerRunner(
            controller, settings.deadline or controller.dt, mapping, safety_settings
        )
        self.runner.set_enabled(settings.start_enabled)
        self._stale_timeout = settings.stale_after or get_default_timeout(controller.dt)
        is_remapped = self.resolve_topic_name(SETPOINT_TOPIC) != self.resolve_topic_name(
            SETPOINT_TOPIC, only_expand=True
        )
        robot_topic = settings.output_topic or (SETPOINT_TOPIC if is_remapped else self.runner.output_topic)
        self.output_topic = DRY_RUN_TOPIC if settings.dry_run else robot_topic
        if is_tracking_controller(controller) and self.runner.scheduler:
            self._reference_input = ReferenceInput(
                self, controller, self.runner.scheduler, robot_topic, settings.cmd_vel_timeout
            )
        self.apply_settings(settings)

    def _create_endpoints(self, setpoint_class: type) -> None:
        # `setpoint` carries a copy of the commands, for nodes that convert or record them.
        topics = [self.output_topic] if self.settings.dry_run else [self.output_topic, SETPOINT_TOPIC]
        self._setpoint_publishers: list[Publisher] = [
            self.create_publisher(setpoint_class, topic, STREAM_QOS)
            for topic in {self.resolve_topic_name(topic): topic for topic in topics}.values()
        ]
        # A dry run's plan is not executed, and Nav2 publishes a Path as `plan`.
        is_plan_private = self.settings.dry_run or (
            self.runner.scheduler and self.runner.scheduler.path_reference
        )
        plan_topic = "~/plan" if is_plan_private else "plan"
        self._plan_publisher = self.create_publisher(JointTrajectory, plan_topic, STREAM_QOS)
        self._subscription_manager = SubscriptionManager(self, self._handle_batch)
        for topic, msgtype in self.runner.sampler.topic_types.items():
            self._subscription_manager.subscribe(topic, msgtype)
        self.create_service(SetBool, "~/enable", self._handle_enable_request)
        self.create_steady_timer(self._stale_timeout / WATCHDOG_POLL_COUNT, self._run_watchdog)

    def _handle_enable_request(
        self, request: SetBool.Request, response: SetBool.Response
    ) -> SetBool.Response:
        self._publish_setpoint(self.runner.set_enabled(request.data))
        response.success = True
        response.message = "enabled" if request.data else "disabled"
        self.get_logger().info(response.message)
        return response

    def _handle_batch(self, batch: list[ReceivedMessage]) -> None:
        topic_types = self.runner.sampler.topic_types
        simulation_time_ns = self.get_simulation_time_ns()
        for received_ns, topic, payload in batch:
            if not topic_types[topic]:
                topic_types[topic] = self._subscription_manager.get_message_type(topic)
            self.runner.add_message(topic, payload, simulation_time_ns or received_ns)
        processed_count = self.runner.processed_count
        setpoint = self.runner.compute_setpoint(self.get_clock().now().nanoseconds)
        if setpoint:
            if self._plan_publisher.get_subscription_count() and (plan := self.runner.serialize_plan()):
                self._plan_publisher.publish(plan)
            self._publish_setpoint(setpoint)
            self.response_count += 1
        if self.runner.processed_count > processed_count:
            self._last_sample_time = self.get_watchdog_time()

    def _is_commanding(self) -> bool:
        return bool(self.response_count) and not self.runner.is_idle

    def _is_measurement_stale(self) -> bool:
        return abs(self.get_watchdog_time() - self._last_sample_time) > self._stale_timeout

    def _run_watchdog(self) -> None:
        if self.runner.processed_count and self._is_measurement_stale():
            self._subscription_manager.drain_queues()  # this node may have stalled, rather than the sensors
            if self._is_measurement_stale():
                self._publish_setpoint(self.runner.compute_safe_setpoint("the measurements are stale"))

    def _publish_setpoint(self, setpoint: bytes | None) -> None:
        """Publish `setpoint`. The first safe command of each cause is reported at once."""
        if setpoint is None or not self._setpoint_lock.is_held:
            return
        for publisher in self._setpoint_publishers:
            publisher.publish(setpoint)
        failure = self.controller.failure
        if failure:
            self.failure_counts[failure] += 1
            is_first_failure = not self._unreported_failure and self.failure_counts[failure] == 1
            self._unreported_failure = failure
            if is_first_failure:
                self.publish_diagnostics()


def main() -> None:
    """Run `controller_node`."""
    limit_blas_threads()
    run_node(ControllerNode)


if __name__ == "__main__":
    main()
