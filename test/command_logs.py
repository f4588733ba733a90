"""Bags of small robots with various command messages, and a closed loop on serialised messages."""

import numpy as np
from rclpy.serialization import deserialize_message
from sensor_msgs.msg import JointState

import koopman_ros as kr
from koopman_ros.bags.writer import BagWriter
from koopman_ros.messages.encoder import MessageTemplate
from koopman_ros.serving.controller_runner import ControllerRunner

DT_NS = 20_000_000
DT = DT_NS / 1e9
JOINT_STATE = "sensor_msgs/msg/JointState"
FLOAT_ARRAY = "std_msgs/msg/Float64MultiArray"
JOINT_TRAJECTORY = "trajectory_msgs/msg/JointTrajectory"
TWIST = "geometry_msgs/msg/Twist"
LINEAR_MODEL = {"kind": "linear", "history": 1}


def write_servo_bag(path, topic, message_type, fields, low=-1.0, high=1.0, definition=None, content=None):
    """Write a bag in which joint j<i> tracks the command in `fields[i]` with a first-order lag."""
    joint_count = len(fields)
    state_template = MessageTemplate(JOINT_STATE, [f"position.j{index}" for index in range(joint_count)])
    command_template = MessageTemplate(message_type, fields, content, definition)
    commands = np.repeat(np.random.default_rng(0).uniform(low, high, (60, joint_count)), 10, axis=0)
    position = commands[0]
    with BagWriter(path) as bag:
        bag.add_topic("/joint_states", JOINT_STATE)
        bag.add_topic(topic, message_type, definition)
        for row, command in enumerate(commands, start=1):
            bag.write("/joint_states", row * DT_NS, state_template.pack(row * DT_NS, position))
            bag.write(topic, row * DT_NS, command_template.pack(row * DT_NS, command))
            position = step_servo(position, command)
    return path


def pack_trajectory(joint_names, times, values, stamp_ns=0):
    """Serialize a JointTrajectory with `values` (points, derivatives, joints) at `times` [s] from start."""
    points = []
    for time, derivatives in zip(times, values, strict=True):
        seconds, nanoseconds = divmod(round(time * 1e9), 10**9)
        arrays = zip(("positions", "velocities", "accelerations"), derivatives, strict=False)
        points.append({"time_from_start": {"sec": seconds, "nanosec": nanoseconds}, **dict(arrays)})
    return MessageTemplate(JOINT_TRAJECTORY, [], {"joint_names": joint_names, "points": points}).pack(
        stamp_ns
    ) + bytes(16)  # rclpy pads too


def step_servo(position, command):
    return position + 0.3 * (np.asarray(command) - position)


def design_servo_controller(bag, inputs, **settings):
    config = {
        "data": {"states": ["joint_states.position"], "inputs": inputs},
        "model": LINEAR_MODEL,
        "reference": {"joint_states.position": 0.5},
        "weights": {"joint_states.position": 1.0},
        "rate_weights": {"*": 0.1},
    }
    return kr.train_controller(bag, config=config | settings, verify=False)


def send_sample(runner, row, values, message_class=JointState, start_ns=0, delay=0.0):
    """Send one row of sensor `values`, received `delay` [s] after its stamp, and return the setpoint."""
    fields = [name.partition(".")[2] for name in runner.controller.sensor_names]
    stamp_ns = start_ns + (row + 1) * DT_NS
    runner.add_message(
        "joint_states",
        MessageTemplate(JOINT_STATE, fields).pack(stamp_ns, values),
        stamp_ns + int(delay * 1e9),
    )
    payload = runner.compute_setpoint()
    return payload and deserialize_message(payload, message_class)


def create_runner(controller, **options):
    return ControllerRunner(controller, 1e9, **options)


class Pendulum:
    """A pendulum with Coulomb `friction` [N m], and a constant `load` [N m]."""

    def __init__(self, friction=0.0, load=0.0):
        self.state = np.zeros(2)
        self.friction = friction
        self.load = load

    def step(self, torque):
        angle, speed = self.state
        for _ in range(10):
            speed += DT / 10 * (torque - self.load - 4.9 * np.sin(angle) - 0.3 * speed) / 0.25
            speed -= np.clip(speed, -DT / 10 * self.friction / 0.25, DT / 10 * self.friction / 0.25)
            angle += DT / 10 * speed
        self.state = np.array([angle, speed])


def write_pendulum_bag(path):
    state_template = MessageTemplate(JOINT_STATE, ["position.pivot", "velocity.pivot"])
    command_template = MessageTemplate(JOINT_STATE, ["effort.pivot"])
    pendulum = Pendulum()
    with BagWriter(path) as bag:
        bag.add_topic("/joint_states", JOINT_STATE)
        bag.add_topic("/torque", JOINT_STATE)
        for row, torque in enumerate(np.repeat(np.random.default_rng(0).uniform(-2, 2, 400), 5), start=1):
            bag.write("/joint_states", row * DT_NS, state_template.pack(row * DT_NS, pendulum.state))
            bag.write("/torque", row * DT_NS, command_template.pack(row * DT_NS, [torque]))
            pendulum.step(torque)
    return path
