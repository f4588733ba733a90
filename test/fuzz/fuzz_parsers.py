"""Coverage-guided fuzzing of the bag parsers. Neither pytest nor CI runs it.

Any input must give data or a KoopmanError, within the time and memory limits in `LIBFUZZER_OPTIONS`.

    pip install atheris
    python test/fuzz/fuzz_parsers.py mcap corpus/mcap -max_total_time=180

The targets are cdr, definitions, mcap, ros1 and sqlite. Options after the corpus directory go to libFuzzer.
"""

import os
import sqlite3
import sys
import tempfile
import zlib
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

# Compiled kernels check no bounds and give no coverage. As plain Python they do both.
os.environ["NUMBA_DISABLE_JIT"] = "1"

import atheris
import numpy as np
from mcap.writer import CompressionType
from mcap.writer import Writer as McapWriter
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_typestore

with atheris.instrument_imports(include=["koopman_ros"]):
    from koopman_ros.bags.reader import BagReader
    from koopman_ros.errors import KoopmanError
    from koopman_ros.messages.decoder import MessageDecoder
    from koopman_ros.messages.definitions import decode_definition, generate_definition, parse_definition
    from koopman_ros.messages.encoder import MessageTemplate

LIBFUZZER_OPTIONS = ["-timeout=10", "-rss_limit_mb=1500"]
JOINT_STATE = "sensor_msgs/msg/JointState"
CDR_FIELDS = {
    JOINT_STATE: ["position.hip", "velocity.knee"],
    "tf2_msgs/msg/TFMessage": ["transforms[1].transform.rotation.w"],
    "trajectory_msgs/msg/JointTrajectory": ["points[1].positions[1]"],
    "sensor_msgs/msg/PointCloud2": ["fields[1].offset", "data[3]"],
}
DIVIDER = "=" * 80 + "\n"
DEFINITIONS = {
    "own/msg/State": (
        f"std_msgs/Header header\nMode[2] modes\nwstring<=4 label\nstring[] name\nfloat64[<=3] x [1, 2]\n"
        f"{DIVIDER}MSG: own/Mode\nuint8 IDLE=0 # comment\n"
    ),
    "own/srv/Set_Event": "int32 value\n---\nbool success\n",
    "own/action/Move_FeedbackMessage": "int8 goal\n---\n---\ngeometry_msgs/Quaternion attitude\n",
    "own/msg/Level": (
        f"{DIVIDER}IDL: own/msg/Level\nmodule own {{ module msg {{ typedef double pair[2]; "
        "const long SIZE = 1 << 2; struct Level { pair a; sequence<short, 3> b; wstring c; }; }; };"
    ),
}


def decode_payloads(decoder, payloads):
    sizes = np.array([len(payload) for payload in payloads], np.int64)
    spans = np.column_stack([np.cumsum(sizes) - sizes, sizes, np.arange(len(sizes))])
    buffer = np.frombuffer(b"".join(payloads), np.uint8)
    decoder.decode_payloads(
        buffer, spans, np.empty(len(sizes), np.int64), np.empty((len(sizes), len(decoder.columns)))
    )


def fuzz_cdr(data):
    """The first byte selects the type and the wire format."""
    if data:
        msgtype = list(CDR_FIELDS)[data[0] % len(CDR_FIELDS)]
        decode_payloads(MessageDecoder(msgtype, is_ros1=data[0] >= 128), [data[1:], data[1:-1]])


def fuzz_definitions(data):
    """The first byte selects the type name and the wire format."""
    if data and (definition := decode_definition(data[1:])):
        msgtype = list(DEFINITIONS)[data[0] % len(DEFINITIONS)]
        with suppress(KoopmanError):
            generate_definition(msgtype, parse_definition(msgtype, definition))
            payloads = [b"\0\1\0\0" + bytes(200), b"\0\1\0\0" + b"\1\0\0\0" * 50]
            decode_payloads(MessageDecoder(msgtype, definition, is_ros1=data[0] >= 128), payloads)


def fuzz_bag(path, data):
    path.write_bytes(data)
    with suppress(KoopmanError):
        bag = BagReader(path)
        topic_names = list(bag.topics)
        for block in bag.iterate_blocks(topic_names):
            for topic_index, _, payload in block.iterate_messages():
                with suppress(KoopmanError):
                    decode_payloads(bag.create_decoder(topic_names[topic_index]), [payload])
                break
        if zlib.crc32(data) % 32 == 0:  # converting a new ROS 1 type takes 100 times as long as the rest
            list(bag.iterate_messages())


def create_seeds(target, directory):
    """Return valid inputs for `target`; `directory` is for temporary files."""
    if target == "cdr":
        templates = [MessageTemplate(msgtype, fields) for msgtype, fields in CDR_FIELDS.items()]
        return [
            bytes([index]) + template.pack(1, np.ones(len(template.fields)))
            for index, template in enumerate(templates)
        ]
    if target == "definitions":
        return [bytes([index]) + source.encode() for index, source in enumerate(DEFINITIONS.values())]
    payload = MessageTemplate(JOINT_STATE, ["position.hip"]).pack(1, [1.0])
    if target == "mcap":
        options = [
            {"use_chunking": False},
            *({"compression": compression} for compression in CompressionType),
        ]
        return [
            create_mcap_seed(directory / "seed.mcap", payload, writer_options) for writer_options in options
        ]
    if target == "ros1":
        return [
            create_ros1_seed(directory / f"{compression}.bag", payload, compression)
            for compression in (None, "BZ2", "LZ4")
        ]
    return [create_sqlite_seed(directory / "seed", payload)]


def create_mcap_seed(path, payload, options):
    writer = McapWriter(str(path), chunk_size=400, enable_crcs=False, **options)
    writer.start("ros2")
    schema_id = writer.register_schema(JOINT_STATE, "ros2msg", generate_definition(JOINT_STATE).encode())
    channel_id = writer.register_channel("/joint_states", "cdr", schema_id)
    for time_ns in range(8):
        writer.add_message(channel_id, time_ns, payload, time_ns)
    writer.finish()
    return path.read_bytes()


def create_ros1_seed(path, payload, compression):
    store = get_typestore(Stores.ROS1_NOETIC)
    writer = rosbag1.Writer(path)
    if compression:
        writer.set_compression(rosbag1.Writer.CompressionFormat[compression])
    with writer:
        connection = writer.add_connection("/joint_states", JOINT_STATE, typestore=store)
        for time_ns in range(8):
            writer.write(connection, time_ns, get_typestore(Stores.LATEST).cdr_to_ros1(payload, JOINT_STATE))
    return path.read_bytes()


def create_sqlite_seed(directory, payload):
    with rosbag2.Writer(directory, version=9, storage_plugin=rosbag2.StoragePlugin.SQLITE3) as writer:
        connection = writer.add_connection("/joints", JOINT_STATE, typestore=get_typestore(Stores.LATEST))
        for time_ns in range(40):
            writer.write(connection, time_ns, payload + bytes(1500 * (time_ns == 20)))
    (path,) = directory.glob("*.db3")
    with closing(sqlite3.connect(path)) as database:
        database.executescript("DROP TABLE metadata; PRAGMA page_size = 512; VACUUM")
    return path.read_bytes()


def main():
    target, corpus_directory, *options = sys.argv[1:]
    Path(corpus_directory).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as directory:
        for index, seed in enumerate(create_seeds(target, Path(directory))):
            Path(corpus_directory, f"seed_{index}").write_bytes(seed)
        targets = dict.fromkeys(("mcap", "ros1", "sqlite"), partial(fuzz_bag, Path(directory, "input")))
        targets |= {"cdr": fuzz_cdr, "definitions": fuzz_definitions}
        atheris.Setup([sys.argv[0], corpus_directory, *LIBFUZZER_OPTIONS, *options], targets[target])
        atheris.Fuzz()


if __name__ == "__main__":
    main()
