"""The node that generates the quadruped's gait."""

from typing import Any

from pydantic import Field, NonNegativeFloat
from rclpy.serialization import deserialize_message
from sensor_msgs.msg import JointState
from std_msgs.msg import String
from trajectory_msgs.msg import JointTrajectory

from koopman_ros.errors import KoopmanError
from koopman_ros.io.settings import Settings
from koopman_ros.nodes.support.base_node import BaseNode, ParameterValues
from koopman_ros.nodes.support.diagnostics import OK, WARN, NodeStatus
from koopman_ros.nodes.support.publisher_lock import PublisherLock
from koopman_ros.nodes.support.qos import STREAM_QOS
from koopman_ros.nodes.support.runtime import run_node
from koopman_ros.nodes.support.stamps import to_nanoseconds
from koopman_ros.nodes.support.subscriptions import ReceivedMessage, SubscriptionManager
from koopman_ros.nodes.support.velocity_command import (
    CMD_VEL_TOPIC,
    DEFAULT_CMD_VEL_TIMEOUT,
    VelocityCommandInput,
)
from koopman_ros.plants import load_config
from koopman_ros.plants.messages import JOINT_STATE_TYPE, STRING_TYPE
from koopman_ros.serving.gait_runner import GaitRunner


class GaitParameters(Settings):
    """The parameters of `gait_node`."""

    gait: str = ""  # empty: the gait of the announced episode
    plan_steps: int = Field(100, ge=1, le=2000)
    cmd_vel_timeout: NonNegativeFloat = DEFAULT_CMD_VEL_TIMEOUT  # [s] of steady time; 0: no timeout
    follow_episodes: bool = True
    config: str | None = None


class GaitNode(BaseNode[GaitParameters]):
    """Responds to each joint state with a plan and a setpoint.

    It uses the gait and velocity announced on `episode`, unless `cmd_vel` or the parameter `gait` overrides
    them. It holds the lock on `setpoint`, so it cannot run beside a controller of the same robot.
    """

    mutable_parameters = ("gait",)
    is_required_by_sweep = True

    def __init__(self, parameters: ParameterValues | None = None, **options: Any) -> None:
        super().__init__("gait", GaitParameters, parameters, **options)
        settings = self.settings
        self._setpoint_lock = PublisherLock(self, "setpoint")  # first, so that discovery overlaps loading
        with self._setpoint_lock.release_on_error():
            config = load_config("quadruped", settings.config)
            self.runner = GaitRunner(config, settings.gait, settings.plan_steps, settings.follow_episodes)
            self._setpoint_lock.acquire()
            self._create_endpoints()

    def apply_settings(self, settings: GaitParameters) -> None:
        """Switch to the gait in `settings`."""
        self.runner.set_gait(settings.gait)

    def get_status(self) -> NodeStatus:
        """Return the status, with the commanded gait and velocity."""
        command = self.runner.driver.command
        values = {"gait": command.gait, "velocity": list(command.velocity)}
        if self.runner.episode_error:
            return NodeStatus(WARN, self.runner.episode_error, values)
        if not self.runner.has_received_sample:
            return NodeStatus(OK, "waiting for joint_states", values)
        if self.runner.is_waiting_for_episode:
            message = "waiting for an episode; with no simulator, set follow_episodes false"
            return NodeStatus(WARN, message, values)
        return NodeStatus(OK, "running", values)

    def close(self) -> None:
        """Release the lock on `setpoint`."""
        self._setpoint_lock.release()

    def _create_endpoints(self) -> None:
        self._plan_publisher = self.create_publisher(JointTrajectory, "plan", STREAM_QOS)
        self._setpoint_publisher = self.create_publisher(JointState, "setpoint", STREAM_QOS)
        subscription_manager = SubscriptionManager(self, self._handle_batch)
        self._cmd_vel = VelocityCommandInput(
            subscription_manager, self.settings.cmd_vel_timeout, self.get_watchdog_time
        )
        if self.settings.follow_episodes:
            subscription_manager.subscribe("episode", STRING_TYPE, is_latched=True)
        subscription_manager.subscribe("joint_states", JOINT_STATE_TYPE)

    def _handle_batch(self, batch: list[ReceivedMessage]) -> None:
        for message in batch:
            if message.topic == "joint_states":
                joint_state = deserialize_message(message.payload, JointState)
                self.runner.add_sample(to_nanoseconds(joint_state.header.stamp))
            elif message.topic == CMD_VEL_TOPIC:
                self._handle_cmd_vel(message)
            else:
                self.runner.add_announcement(deserialize_message(message.payload, String).data)
        self._check_cmd_vel_timeout()
        response = self.runner.compute_messages()
        if response and self._setpoint_lock.is_held:
            self._plan_publisher.publish(response.plan)
            self._setpoint_publisher.publish(response.setpoint)

    def _handle_cmd_vel(self, message: ReceivedMessage) -> None:
        twist = self._cmd_vel.decode_twist(message)
        try:
            self.runner.set_velocity((twist.linear.x, twist.linear.y, twist.angular.z))
        except KoopmanError:
            self.get_logger().warning("ignoring a cmd_vel that is not finite", throttle_duration_sec=5.0)
        else:
            self._cmd_vel.start_timeout(message)

    def _check_cmd_vel_timeout(self) -> None:
        if self._cmd_vel.is_expired:
            if any(self.runner.driver.command.velocity):
                self.get_logger().warning("cmd_vel has timed out; stopping")
            self.runner.set_velocity((0.0, 0.0, 0.0))
            self._cmd_vel.cancel_timeout()


def main() -> None:
    """Run `gait_node`."""
    run_node(GaitNode)


if __name__ == "__main__":
    main()
