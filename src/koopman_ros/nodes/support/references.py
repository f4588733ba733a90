"""The controller node's sources of references: a parameter, the `reference` topics, and `cmd_vel`."""

from collections.abc import Mapping

import numpy as np
from rclpy.serialization import deserialize_message
from std_msgs.msg import Float64MultiArray

from koopman_ros.control.reference import Reference, convert_twist_to_reference
from koopman_ros.control.tracking import TrackingController
from koopman_ros.errors import KoopmanError
from koopman_ros.nodes.support.base_node import BaseNode
from koopman_ros.nodes.support.subscriptions import ReceivedMessage, SubscriptionManager
from koopman_ros.nodes.support.velocity_command import CMD_VEL_TOPIC, VelocityCommandInput
from koopman_ros.serving.reference_scheduler import ReferenceScheduler

TIMEOUT_POLL_COUNT = 10  # checks for expiry in each `cmd_vel_timeout`


class ReferenceInput:
    """Passes the newest reference from any source to a controller.

    Args:
        node: The node that owns the subscriptions.
        controller: A controller with at least one tracked channel.
        scheduler: Takes the trajectories, paths and goals.
        output_topic: The topic of the node's commands.
        cmd_vel_timeout: The age at which an active `cmd_vel` is replaced by zero velocity [s]. 0 is never.

    Attributes:
        warning: Why the latest message was ignored, or that `cmd_vel` has timed out; otherwise "".
    """

    def __init__(
        self,
        node: BaseNode,
        controller: TrackingController,
        scheduler: ReferenceScheduler,
        output_topic: str,
        cmd_vel_timeout: float,
    ) -> None:
        self.warning = ""
        self._node = node
        self._scheduler = scheduler
        self._controller = controller
        self._zero_velocity = convert_twist_to_reference(controller.tracked_names, (0, 0, 0), (0, 0, 0))
        self._cmd_vel: VelocityCommandInput | None = None
        subscription_manager = SubscriptionManager(node, self._handle_batch)
        subscription_manager.subscribe("reference", "std_msgs/msg/Float64MultiArray")
        for topic, msgtype in scheduler.topic_types.items():
            if node.resolve_topic_name(topic) == node.resolve_topic_name(output_topic):
                raise KoopmanError(f"`{topic}` is remapped to the output topic; give it a topic of its own")
            subscription_manager.subscribe(topic, msgtype)
        # If its output is `cmd_vel`, the node would track its own output.
        is_cmd_vel_output = node.resolve_topic_name(output_topic) == node.resolve_topic_name(CMD_VEL_TOPIC)
        if self._zero_velocity and not is_cmd_vel_output:
            self._cmd_vel = VelocityCommandInput(
                subscription_manager, cmd_vel_timeout, node.get_watchdog_time
            )
            if cmd_vel_timeout:
                node.create_steady_timer(cmd_vel_timeout / TIMEOUT_POLL_COUNT, self._check_timeout)

    def set_reference(self, values: Mapping[str, str]) -> None:
        """Apply the `reference` parameter, given as a value for each channel pattern."""
        if self._cmd_vel and self._cmd_vel.is_active:
            # The timeout ends here, so velocities that `values` omits must not persist.
            self._track({**self._zero_velocity, **values})
            self._cmd_vel.cancel_timeout()
        else:
            self._track(values)

    def get_diagnostics(self) -> dict[str, float]:
        """Return the final reference value of each tracked channel."""
        return dict(zip(self._controller.tracked_names, self._controller.reference[-1].tolist(), strict=True))

    def _track(self, reference: Reference) -> None:
        """Replace any trajectory, path or goal by `reference`, unless that is invalid."""
        self._controller.track(reference)
        self._scheduler.cancel()

    def _check_timeout(self) -> None:
        if self._cmd_vel and self._cmd_vel.is_expired:
            self._controller.track(self._zero_velocity)
            self._cmd_vel.cancel_timeout()
            self.warning = "cmd_vel has timed out; stopping"

    def _handle_batch(self, batch: list[ReceivedMessage]) -> None:
        for message in batch:
            try:
                if self._cmd_vel and message.topic == CMD_VEL_TOPIC:
                    self._apply_twist(self._cmd_vel, message)
                elif message.topic in self._scheduler.topic_types:
                    self._schedule_message(message)
                else:
                    self._apply_array(message)
                self.warning = ""
            except KoopmanError as error:
                self.warning = f"ignoring `{message.topic}`: {error}"
        self._check_timeout()

    def _schedule_message(self, message: ReceivedMessage) -> None:
        received_ns = self._node.get_simulation_time_ns() or message.received_ns
        self._scheduler.add_message(message.topic, message.payload, received_ns)
        if self._cmd_vel:
            self._cmd_vel.cancel_timeout()

    def _apply_twist(self, cmd_vel: VelocityCommandInput, message: ReceivedMessage) -> None:
        twist = cmd_vel.decode_twist(message)
        linear = (twist.linear.x, twist.linear.y, twist.linear.z)
        angular = (twist.angular.x, twist.angular.y, twist.angular.z)
        self._track(convert_twist_to_reference(self._controller.tracked_names, linear, angular))
        cmd_vel.start_timeout(message)

    def _apply_array(self, message: ReceivedMessage) -> None:
        reference = np.array(deserialize_message(message.payload, Float64MultiArray).data)
        channel_count = len(self._controller.tracked_names)
        if len(reference) % channel_count == 0:
            reference = reference.reshape(-1, channel_count)
        self._track(reference)
        if self._cmd_vel:
            self._cmd_vel.cancel_timeout()
