"""Controls a plant that the package does not include, using only its bags: a torque-limited pendulum.

    python examples/own_plant.py OUTPUT_DIRECTORY

The script records bags of the pendulum under random torques, designs an MPC from them, and starts
`controller_node`. The node then tracks two angles over topics, under a load that is not in the bags. With a
real robot, `ros2 bag record` provides the bags, and the robot's driver replaces `PendulumNode`.
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import rclpy
from builtin_interfaces.msg import Time
from rclpy.node import Node
from sensor_msgs.msg import JointState
from std_msgs.msg import Float64MultiArray

import koopman_ros as kr
from koopman_ros.ros import create_executor, isolate_domain, spin_until

JOINT_STATE = "sensor_msgs/msg/JointState"
DT_NS = 20_000_000
TARGET_ANGLES = (0.6, -0.3)  # [rad]
SAMPLES_PER_TARGET = 200
LOAD_TORQUE = 0.5  # [N m]
CONFIG = {
    "data": {"states": ["joint_states.position", "joint_states.velocity"], "inputs": ["torque.effort"]},
    "model": {"kind": "linear"},  # needs no torch; omit it to learn a Koopman model
    "reference": {"joint_states.position.pivot": 0.0},
    "weights": {"joint_states.position.pivot": 1.0, "joint_states.velocity.pivot": 0.01},
    "rate_weights": {"torque.effort.pivot": 0.01},
    "limits": {"torque.effort.pivot": 4.0, "joint_states.velocity.pivot": 1.5},
    "rate_limits": {"torque.effort.pivot": 50.0},
}


class Sample(NamedTuple):
    angle: float  # [rad]
    speed: float  # [rad/s]
    torque: float  # [N m]


class Pendulum:
    """A damped pendulum with a constant `load_torque` [N m]."""

    def __init__(self, load_torque: float = 0.0) -> None:
        self.angle = 0.0
        self.speed = 0.0
        self.load_torque = load_torque

    def step(self, torque: float) -> None:
        """Advance by one sample, in ten semi-implicit Euler steps."""
        step_size = DT_NS * 1e-9 / 10
        for _ in range(10):
            net_torque = torque - self.load_torque - 4.9 * np.sin(self.angle) - 0.3 * self.speed
            self.speed += step_size * net_torque / 0.25
            self.angle += step_size * self.speed


def record_bag(bag_directory: Path, seed: int) -> None:
    """Record 20 s of the response to random torques."""
    pendulum = Pendulum()
    state_template = kr.MessageTemplate(JOINT_STATE, ["position.pivot", "velocity.pivot"])
    command_template = kr.MessageTemplate(JOINT_STATE, ["effort.pivot"])
    torques = np.repeat(np.random.default_rng(seed).uniform(-2, 2, 200), 5)
    with kr.BagWriter(bag_directory) as bag:
        bag.add_topic("/pendulum/joint_states", JOINT_STATE)
        bag.add_topic("/pendulum/torque", JOINT_STATE)
        for sample_number, torque in enumerate(torques, start=1):
            stamp_ns = sample_number * DT_NS
            state = [pendulum.angle, pendulum.speed]
            bag.write("/pendulum/joint_states", stamp_ns, state_template.pack(stamp_ns, state))
            bag.write("/pendulum/torque", stamp_ns, command_template.pack(stamp_ns, [torque]))
            pendulum.step(torque)


class PendulumNode(Node):
    """Simulates the pendulum in lockstep: it publishes a state, and steps on a setpoint with that stamp."""

    def __init__(self) -> None:
        super().__init__("pendulum", namespace="pendulum")
        self.pendulum = Pendulum(LOAD_TORQUE)
        self.samples: list[Sample] = []
        self.state_publisher = self.create_publisher(JointState, "joint_states", 10)
        self.reference_publisher = self.create_publisher(Float64MultiArray, "reference", 10)
        self.create_subscription(JointState, "torque", self.handle_setpoint, 10)
        self.create_timer(0.5, self.publish_state)  # retries until the controller has started

    @property
    def is_finished(self) -> bool:
        return len(self.samples) == SAMPLES_PER_TARGET * len(TARGET_ANGLES)

    def get_stamp(self) -> Time:
        seconds, nanoseconds = divmod((len(self.samples) + 1) * DT_NS, 10**9)
        return Time(sec=seconds, nanosec=nanoseconds)

    def publish_state(self) -> None:
        if self.is_finished or not self.reference_publisher.get_subscription_count():
            return
        target_angle = TARGET_ANGLES[len(self.samples) // SAMPLES_PER_TARGET]
        self.reference_publisher.publish(Float64MultiArray(data=[target_angle]))
        state = JointState(name=["pivot"], position=[self.pendulum.angle], velocity=[self.pendulum.speed])
        state.header.stamp = self.get_stamp()
        self.state_publisher.publish(state)

    def handle_setpoint(self, setpoint: JointState) -> None:
        if setpoint.header.stamp == self.get_stamp():
            torque = setpoint.effort[0]
            self.pendulum.step(torque)
            self.samples.append(Sample(self.pendulum.angle, self.pendulum.speed, torque))
            self.publish_state()


def run_closed_loop(controller_path: Path) -> list[Sample]:
    """Run `controller_node` against `PendulumNode`, in an isolated ROS domain."""
    command = [sys.executable, "-m", "koopman_ros.nodes.controller", "--ros-args", "-r", "__ns:=/pendulum"]
    command += ["-p", f"controller:={controller_path}"]
    # The simulation waits for each setpoint, so the controller's wall-clock timeouts can be long.
    command += ["-p", "stale_after:=60.0", "-p", "deadline:=60.0"]
    with isolate_domain(), subprocess.Popen(command) as controller_process:
        try:
            rclpy.init(args=[])
            node = PendulumNode()
            spin_until(
                create_executor(node), lambda: node.is_finished or controller_process.poll() is not None
            )
        finally:
            controller_process.terminate()
            rclpy.try_shutdown()
    return node.samples


def main(output_directory: Path) -> None:
    bag_directory = output_directory / "bags"
    controller_path = output_directory / "controller.safetensors"
    for seed in range(4):
        record_bag(bag_directory / f"swing_{seed}", seed)
    kr.train_controller(bag_directory, config=CONFIG).save(controller_path)

    angles, speeds, torques = np.transpose(run_closed_loop(controller_path))
    summary = {
        "targets": TARGET_ANGLES,
        "held": angles[SAMPLES_PER_TARGET - 1 :: SAMPLES_PER_TARGET].round(4).tolist(),
        "peak_speed": abs(speeds).max().round(3),
        "peak_torque": abs(torques).max().round(3),
    }
    print(json.dumps(summary))


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "pendulum"))
