"""Synthetic messages and bags for the reading tests."""

from functools import cache
from typing import NamedTuple

import numpy as np
from rosbags.rosbag2 import StoragePlugin, Writer
from rosbags.typesys import Stores, get_typestore

from koopman_ros.bags.writer import BagWriter
from koopman_ros.messages.encoder import MessageTemplate

MS = 10**6  # [ns]
SECOND = 10**9  # [ns]
EPOCH = 1_700_000_000 * SECOND
JOINTS = "sensor_msgs/msg/JointState"
IMU = "sensor_msgs/msg/Imu"
FLOAT = "std_msgs/msg/Float64"
STORE = get_typestore(Stores.ROS2_HUMBLE)

_get_template = cache(MessageTemplate)


class LoggedMessage(NamedTuple):
    topic: str
    msgtype: str
    received_ns: int
    payload: bytes


def make_header(stamp):
    time = STORE.types["builtin_interfaces/msg/Time"](*divmod(int(stamp), SECOND))
    return STORE.types["std_msgs/msg/Header"](time, "")


def make_joint_message(stamp, position, velocity=(), effort=(), received=None, topic="/joint_states"):
    """Serialise a JointState with rosbags. `position` is {joint: value}, or a list of joint names."""
    positions = list(position.values()) if isinstance(position, dict) else []
    arrays = (np.array(values, float) for values in (positions, velocity, effort))
    payload = STORE.serialize_cdr(STORE.types[JOINTS](make_header(stamp), list(position), *arrays), JOINTS)
    return LoggedMessage(topic, JOINTS, int(stamp if received is None else received), bytes(payload))


def make_message(topic, msgtype, stamp, values, received=None):
    """Serialise a message of any type. `values` is {field path: value}."""
    payload = _get_template(msgtype, tuple(values)).pack(int(stamp), list(values.values()))
    return LoggedMessage(topic, msgtype, int(stamp if received is None else received), payload)


def make_ramp_messages(stamps, delay=0, topic="/joint_states"):
    """Make one JointState per stamp, in which the position of joint "a" is `to_elapsed_seconds(stamp)`."""
    return [
        make_joint_message(stamp, {"a": to_elapsed_seconds(stamp)}, received=stamp + delay, topic=topic)
        for stamp in stamps
    ]


def to_elapsed_seconds(stamp):
    """Convert `stamp` [ns] to seconds since `EPOCH`, or since zero if it is earlier."""
    return (stamp % EPOCH) / SECOND


def make_stamps(count, step=10 * MS, start=EPOCH):
    return start + step * np.arange(count)


def merge_by_receive_time(*streams):
    messages = [LoggedMessage(*message) for stream in streams for message in stream]
    return sorted(messages, key=lambda message: message.received_ns)


def write_bag(directory, messages, flush_every=None):
    """Write `messages` with `BagWriter`."""
    with BagWriter(directory) as writer:
        for message_count, (topic, msgtype, received_ns, payload) in enumerate(messages, start=1):
            writer.add_topic(topic, msgtype)
            writer.write(topic, received_ns, payload)
            if flush_every and message_count % flush_every == 0:
                writer.flush()
    return directory


def write_rosbags_bag(directory, messages, storage="MCAP", compression=None, store=STORE):
    """Write `messages` with the rosbags library, an independent implementation of rosbag2."""
    writer = Writer(directory, version=9, storage_plugin=StoragePlugin[storage])
    if compression:
        writer.set_compression(*compression)
    with writer:
        connections = {}
        for topic, msgtype, received_ns, payload in messages:
            if topic not in connections:
                connections[topic] = writer.add_connection(topic, msgtype, typestore=store)
            writer.write(connections[topic], received_ns, payload)
    return directory


def has_note(data, text):
    return any(text in note for note in data.notes)
