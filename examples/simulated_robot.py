"""What the simulated robots of the tutorials share: their command line, their clock and their bag."""

import argparse
import json
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path

import rclpy
from builtin_interfaces.msg import Time
from rclpy.node import Node
from rclpy.serialization import serialize_message
from rosgraph_msgs.msg import Clock

import koopman_ros as kr
from koopman_ros.ros import create_executor, spin_until

START_NS = 10**9  # the first stamp; zero would mean that a stamp is unset
CONNECTION_TIMEOUT = 120.0  # [s]
START_TIMEOUT = 1.0  # [s] for each state after a reference, since a state may overtake it


def to_time_message(time_ns: int) -> Time:
    seconds, nanoseconds = divmod(time_ns, 10**9)
    return Time(sec=seconds, nanosec=nanoseconds)


def to_nanoseconds(time_message) -> int:
    return time_message.sec * 10**9 + time_message.nanosec


def get_type_name(message_class: type) -> str:
    return f"{message_class.__module__.partition('.')[0]}/msg/{message_class.__name__}"


class Robot(ABC):
    """A simulator and its driver, with one state topic and one command topic."""

    namespace: str  # of its own, so that no message reaches a real robot
    dt_ns: int
    state_topic: str
    command_topic: str
    command_class: type
    is_stopped = False  # whether the last command was a stop, after which a controller sends no more

    def __init__(self) -> None:
        self.time_ns = START_NS

    @abstractmethod
    def get_state(self):
        """Return the message of `state_topic` for the current time."""

    @abstractmethod
    def handle_command(self, command) -> None:
        """Apply a message of `command_topic`, or raise a ValueError if the driver would reject it."""

    @abstractmethod
    def step(self) -> None:
        """Advance the simulation and `time_ns` by `dt_ns`."""

    @abstractmethod
    def create_excitation(self):
        """Return the command that an operator sends at the current time while recording, or None."""


def record_bag(robot: Robot, bag_directory: Path, duration: float) -> None:
    """Write what `ros2 bag record` would during `duration` [s] of the robot's excitation."""
    state_topic = f"{robot.namespace}/{robot.state_topic}"
    command_topic = f"{robot.namespace}/{robot.command_topic}"
    with kr.BagWriter(bag_directory) as bag:
        bag.add_topic(state_topic, get_type_name(type(robot.get_state())))
        bag.add_topic(command_topic, get_type_name(robot.command_class))
        for _ in range(round(duration * 1e9 / robot.dt_ns)):
            bag.write(state_topic, robot.time_ns, serialize_message(robot.get_state()))
            if command := robot.create_excitation():
                bag.write(command_topic, robot.time_ns, serialize_message(command))
                robot.handle_command(command)
            robot.step()


class RobotNode(Node):
    """Runs a robot on topics, and publishes its simulation time on /clock.

    It runs in real time, but waits for each answer while a controller is streaming commands, so that the
    results do not depend on the machine's load.

    Attributes:
        states: Every published state.
        commands: Every accepted command.
        rejected_count: The number of commands that the driver rejected.
    """

    def __init__(self, robot: Robot, answer_timeout: float, real_time_factor: float = 1.0) -> None:
        super().__init__("robot", namespace=robot.namespace)
        self.robot = robot
        self.states = [robot.get_state()]
        self.commands: list = []
        self.rejected_count = 0
        self._answer_timeout = answer_timeout
        self._step_duration = robot.dt_ns / 1e9 / real_time_factor  # [s] of wall-clock time
        self._is_starting = False
        self._is_streaming = False  # whether a command arrived during the last step
        self._state_publisher = self.create_publisher(type(self.states[0]), robot.state_topic, 100)
        self._clock_publisher = self.create_publisher(Clock, "/clock", 10)
        self._subscription = self.create_subscription(
            robot.command_class, robot.command_topic, self._handle_command, 100
        )
        self._spinner = create_executor(self)

    def close(self) -> None:
        self._spinner.shutdown()
        self.destroy_node()

    def wait_until(self, condition: Callable[[], object]) -> None:
        if not spin_until(self._spinner, condition, CONNECTION_TIMEOUT):
            raise TimeoutError(f"no connection within {CONNECTION_TIMEOUT:g} s; is controller_node running?")

    def wait_for_subscribers(self, publisher, is_state_needed: bool = True) -> None:
        """Block until `publisher` has a subscriber and, if `is_state_needed`, a controller has connected."""
        self.get_logger().info(f"waiting for a subscriber of {publisher.topic_name}")
        self.wait_until(publisher.get_subscription_count)
        if is_state_needed:
            self.wait_until(self._state_publisher.get_subscription_count)
            self.wait_until(self._subscription.get_publisher_count)

    def send_reference(self, publisher, reference) -> None:
        """Publish `reference`, and slow the simulation down until the controller has answered."""
        publisher.publish(reference)
        self._is_starting = True

    def run_for(self, duration: float) -> None:
        """Simulate `duration` [s]."""
        for _ in range(round(duration * 1e9 / self.robot.dt_ns)):
            command_count = len(self.commands)
            end_time = time.monotonic() + self._step_duration
            self._clock_publisher.publish(Clock(clock=to_time_message(self.robot.time_ns)))
            self._state_publisher.publish(self.states[-1])
            while (remaining_time := end_time - time.monotonic()) > 0:
                self._spinner.spin_once(timeout_sec=remaining_time)
            if self._is_streaming or self._is_starting:
                timeout = self._answer_timeout if self._is_streaming else START_TIMEOUT
                spin_until(self._spinner, lambda count=command_count: self.commands[count:], timeout)
            self._is_streaming = len(self.commands) > command_count and not self.robot.is_stopped
            self.robot.step()
            self.states.append(self.robot.get_state())

    def _handle_command(self, command) -> None:
        try:
            self.robot.handle_command(command)
        except ValueError as error:
            self.rejected_count += 1
            self.get_logger().error(str(error))
        else:
            self.commands.append(command)
            self._is_starting = False


def create_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=["record", "follow"])
    parser.add_argument("bag", nargs="?", type=Path, default="bag", help="the directory that `record` writes")
    parser.add_argument("--duration", type=float, default=60.0, help="of the recording [s]")
    parser.add_argument(
        "--answer-timeout", type=float, default=1.0, help="the longest wait for a command [s]"
    )
    return parser


def run_example(robot: Robot, arguments: argparse.Namespace, follow_reference: Callable[..., dict]) -> None:
    """Record a bag, or print the results of `follow_reference(node, arguments)` as JSON."""
    if arguments.action == "record":
        record_bag(robot, arguments.bag, arguments.duration)
        return
    rclpy.init(args=[])
    try:
        node = RobotNode(robot, arguments.answer_timeout)
        results = follow_reference(node, arguments) | {"rejected_commands": node.rejected_count}
    finally:
        rclpy.try_shutdown()
    print(json.dumps({name: round(float(value), 6) for name, value in results.items()}))
