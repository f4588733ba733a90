"""Writers of single bag files and older bag formats, for the tests of `bags` and `messages`."""

import sqlite3
from contextlib import closing

from made_logs import JOINTS, STORE, make_ramp_messages, make_stamps
from mcap.writer import Writer as McapWriter
from rosbags import rosbag1
from rosbags.typesys import Stores, get_typestore

RAMP_MESSAGES = make_ramp_messages(make_stamps(3000))
JOINT_STATE_DEFINITION = STORE.generate_msgdef(JOINTS, ros_version=2)[0]


def remove_definitions(directory):
    """Convert an SQLite bag to the format of Humble and earlier, which embeds no definitions."""
    with closing(sqlite3.connect(next(directory.glob("*.db3")))) as database:
        database.executescript("DROP TABLE message_definitions; DROP TABLE schema; DROP TABLE metadata")
    metadata_path = directory / "metadata.yaml"
    metadata_path.write_text(metadata_path.read_text().replace("version: 9", "version: 4"))
    return directory


def write_mcap_file(path, messages, definition=JOINT_STATE_DEFINITION, encoding="ros2msg", **options):
    """Write the `messages` of one topic. `options` are passed to the mcap library's writer."""
    with path.open("wb") as file:
        writer = McapWriter(file, **options)
        writer.start("ros2")
        schema_id = writer.register_schema(messages[0].msgtype, encoding, definition.encode())
        channel_id = writer.register_channel(messages[0].topic, "cdr", schema_id)
        for message in messages:
            writer.add_message(channel_id, message.received_ns, message.payload, message.received_ns)
        writer.finish()
    return path


def write_ros1_file(path, compression=None):
    """Write `RAMP_MESSAGES` as a ROS 1 bag of several chunks."""
    writer = rosbag1.Writer(path)
    writer.chunk_threshold = 20_000
    if compression:
        writer.set_compression(rosbag1.Writer.CompressionFormat[compression])
    with writer:
        connection = writer.add_connection(
            "joint_states", JOINTS, typestore=get_typestore(Stores.ROS1_NOETIC)
        )
        for message in RAMP_MESSAGES:
            writer.write(connection, message.received_ns, STORE.cdr_to_ros1(message.payload, JOINTS))
    return path
