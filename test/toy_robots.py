"""Messages, bags and models of small robots, for the tests of the nodes that record and serve them."""

import csv
from typing import NamedTuple

import numpy as np
from sensor_msgs.msg import JointState
from trajectory_msgs.msg import JointTrajectory, JointTrajectoryPoint

import koopman_ros as kr
from koopman_ros.bags.writer import BagWriter
from koopman_ros.messages.encoder import MessageTemplate

DT_NS = 10_000_000
START_NS = 50 * 10**9
RECEIVE_OFFSET_NS = 1_700_000_000 * 10**9  # from simulation time to system time
JOINTS = ["hip", "knee"]
JOINT_STATE = "sensor_msgs/msg/JointState"


class ArmTrajectory(NamedTuple):
    states: np.ndarray  # (rows, 4): positions, then velocities
    commands: np.ndarray  # (rows, 2)


class TopicStream(NamedTuple):
    msgtype: str
    fields: list[str]
    stamps_ns: np.ndarray
    values: np.ndarray  # (messages, fields)


class ForecastTable(NamedTuple):
    column_names: list[str]
    values: np.ndarray  # (steps, columns), with the time first


def simulate_arm(seed, row_count=400):
    """Simulate two damped joints that track piecewise-constant random commands."""
    commands = np.random.default_rng(seed).normal(size=(row_count // 5, 2)).repeat(5, axis=0)
    states = np.zeros((row_count, 4))
    for k in range(row_count - 1):
        velocity = states[k, 2:] + 0.01 * (200 * np.sin(commands[k] - states[k, :2]) - 8 * states[k, 2:])
        states[k + 1] = [*(states[k, :2] + 0.01 * velocity), *velocity]
    return ArmTrajectory(states, commands)


def set_stamp(message, stamp_ns):
    message.header.stamp.sec, message.header.stamp.nanosec = divmod(stamp_ns, 10**9)
    return message


def get_stamp_ns(message):
    return message.header.stamp.sec * 10**9 + message.header.stamp.nanosec


def create_joint_state(row_index, position, velocity=()):
    message = JointState(name=JOINTS, position=list(position), velocity=list(velocity))
    return set_stamp(message, START_NS + row_index * DT_NS)


def create_plan(row_index, commands):
    """Create a plan that lists the joints in reverse order."""
    points = [JointTrajectoryPoint(positions=command[::-1].tolist()) for command in commands]
    for step, point in enumerate(points):
        point.time_from_start.sec, point.time_from_start.nanosec = divmod(step * DT_NS, 10**9)
    return set_stamp(JointTrajectory(joint_names=JOINTS[::-1], points=points), START_NS + row_index * DT_NS)


def write_bag(directory, streams):
    """Write a bag from a `TopicStream` for each topic."""
    messages = []
    with BagWriter(directory) as bag:
        for topic, stream in streams.items():
            bag.add_topic(topic, stream.msgtype)
            payloads = MessageTemplate(stream.msgtype, stream.fields).pack_many(
                stream.stamps_ns, stream.values
            )
            for stamp_ns, payload in zip(stream.stamps_ns, payloads, strict=True):
                messages.append((int(stamp_ns) + RECEIVE_OFFSET_NS, topic, payload))
        for received_ns, topic, payload in sorted(messages, key=lambda message: message[0]):
            bag.write(topic, received_ns, payload)
    return directory


def write_arm_bag(directory, seed=0, row_count=400):
    states, commands = simulate_arm(seed, row_count)
    stamps_ns = START_NS + DT_NS * np.arange(row_count)
    fields = [f"{array}.{joint}" for array in ("position", "velocity") for joint in JOINTS]
    streams = {
        "/arm/joint_states": TopicStream(JOINT_STATE, fields, stamps_ns, states),
        "/arm/command": TopicStream(JOINT_STATE, fields[:2], stamps_ns, commands),
    }
    return write_bag(directory, streams)


def write_rover_bag(directory):
    """Write joint states at 20 Hz and an IMU at 50 Hz, with jitter on the stamps."""
    rng = np.random.default_rng(0)
    streams = {}
    for topic, msgtype, fields, period_ms in (
        ("/joint_states", JOINT_STATE, ["velocity.left", "velocity.right"], 50),
        ("/imu/out", "sensor_msgs/msg/Imu", ["angular_velocity.z", "linear_acceleration.x"], 20),
    ):
        jitter_ns = rng.integers(-(10**6), 10**6, 20_000 // period_ms)
        stamps_ns = START_NS + np.cumsum(period_ms * 10**6 + jitter_ns)
        noise = 0.01 * rng.normal(size=(len(stamps_ns), 2))
        values = np.sin(stamps_ns[:, None] / 1e9 * [2.0, 3.1] + period_ms) + noise
        streams[topic] = TopicStream(msgtype, fields, stamps_ns, values)
    return write_bag(directory, streams)


def train_linear_model(dataset, path, **settings):
    """Train a linear model, save it to `path`, and return it as loaded from there."""
    kr.train(dataset, kind="linear", **settings).save(path)
    return kr.load(path)


def parse_forecast(message):
    """Convert a `forecast/channels` message to a `ForecastTable`."""
    steps, columns = message.layout.dim
    column_names = next(csv.reader([columns.label]))
    return ForecastTable(column_names, np.reshape(message.data, (steps.size, columns.size)))


def forecast_offline(model, episode, start_time, step_count):
    """Forecast from the episode's row at `start_time` [s], with the logged future inputs."""
    row_index = round((start_time - episode.time[0]) / model.dt)
    assert abs(episode.time[row_index] - start_time) < 1e-6
    inputs = episode.inputs[: row_index + step_count] if model.input_names else None
    return model.forecast(episode.states[: row_index + 1], inputs, step_count)
