"""Every bag format gives the same rows, and a damaged bag gives its intact messages."""

import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from bag_files import RAMP_MESSAGES, remove_definitions, write_mcap_file, write_ros1_file
from made_logs import (
    EPOCH,
    FLOAT,
    JOINTS,
    LoggedMessage,
    has_note,
    make_header,
    make_message,
    make_ramp_messages,
    make_stamps,
    write_bag,
    write_rosbags_bag,
)
from mcap.writer import CompressionType
from rosbags.rosbag2 import CompressionFormat, CompressionMode
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

import koopman_ros as kr
from koopman_ros.bags.reader import BagReader
from koopman_ros.data.loading.settings import DataSettings
from koopman_ros.messages.decoder import MessageDecoder

INTEGER_TYPES = [f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u")]
UNITREE_DEFINITIONS = {
    "IMUState": "float32[4] quaternion\nfloat32[3] gyroscope\nfloat32[3] rpy\nint8 temperature",
    "MotorState": "int8 mode\nfloat32 q # rad\nfloat32 dq\nfloat32 q_raw\nint8 temperature\nuint32[2] spare",
    "MotorCmd": "uint8 mode\nfloat32 q\nfloat32 dq\nfloat32 kp",
    "LowState": "uint8[2] head\nuint16 bandwidth\nIMUState imu_state\nMotorState[20] motor_state\nuint32 crc",
    "LowCmd": "uint8[2] head\nMotorCmd[20] motor_cmd\nuint32 crc",
}


def assert_is_ramp(data, row_count=3000):
    (episode,) = data.episodes
    np.testing.assert_array_equal(episode.states[:, 0], np.arange(row_count) / 100)


@pytest.mark.parametrize("storage", ["MCAP", "SQLITE3"])
@pytest.mark.parametrize("mode", [None, "FILE", "MESSAGE"])
def test_rosbag2_is_read_with_any_compression(tmp_path, storage, mode):
    compression = mode and (CompressionMode[mode], CompressionFormat.ZSTD)
    directory = write_rosbags_bag(tmp_path / "bag", RAMP_MESSAGES, storage, compression)
    original_files = sorted(directory.iterdir())
    assert_is_ramp(kr.read(directory))
    assert sorted(directory.iterdir()) == original_files


@pytest.mark.parametrize("options", [{"compression": CompressionType.LZ4}, {"use_chunking": False}])
def test_mcap_file_is_recognised_by_its_magic_bytes(tmp_path, options):
    assert_is_ramp(kr.read(write_mcap_file(tmp_path / "walk.backup", RAMP_MESSAGES, **options)))


@pytest.mark.parametrize("compression", [None, "BZ2", "LZ4"])
def test_ros1_bag_is_read_and_converted(tmp_path, compression):
    path = write_ros1_file(tmp_path / "old.bag", compression)
    data = kr.read(path)
    assert data.state_names == ["/joint_states.position.a"]
    assert_is_ramp(data)
    assert next(BagReader(path).iterate_messages())[1:] == RAMP_MESSAGES[0][2:]


def test_humble_bag_with_a_renamed_file_is_read(tmp_path):
    directory = remove_definitions(write_rosbags_bag(tmp_path / "bag", RAMP_MESSAGES, "SQLITE3"))
    next(directory.glob("*.db3")).rename(directory / "my bag?.db3")
    data = kr.read(directory)
    assert_is_ramp(data)
    assert has_note(data, "my bag?.db3")


def test_split_bag_is_read_in_natural_order_as_one_episode(tmp_path):
    directory = tmp_path / "bag"
    directory.mkdir()
    for file_index in range(12):
        write_mcap_file(
            directory / f"bag_{file_index}.mcap", RAMP_MESSAGES[250 * file_index : 250 * (file_index + 1)]
        )
    assert_is_ramp(kr.read(directory))


@pytest.mark.parametrize("file_format", ["zstd", "lz4", "one chunk", "unchunked", "sqlite", "ros1"])
def test_truncated_file_yields_its_intact_messages_and_a_note(tmp_path, file_format):
    path = {
        "zstd": lambda: write_mcap_file(tmp_path / "a.mcap", RAMP_MESSAGES, chunk_size=10_000),
        "lz4": lambda: write_mcap_file(
            tmp_path / "a.mcap", RAMP_MESSAGES, chunk_size=10_000, compression=CompressionType.LZ4
        ),
        "one chunk": lambda: next(write_rosbags_bag(tmp_path / "bag", RAMP_MESSAGES).glob("*.mcap")),
        "unchunked": lambda: write_mcap_file(tmp_path / "a.mcap", RAMP_MESSAGES, use_chunking=False),
        "sqlite": lambda: next(write_rosbags_bag(tmp_path / "bag", RAMP_MESSAGES, "SQLITE3").glob("*.db3")),
        "ros1": lambda: write_ros1_file(tmp_path / "a.bag"),
    }[file_format]()
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 6 // 10])
    data = kr.read(path)
    assert 1300 < data.row_count < 3000
    assert_is_ramp(data, data.row_count)
    assert has_note(data, "truncated")
    if path.parent.name == "bag":
        assert has_note(kr.read(path.parent), f"Lost {3000 - data.row_count} of the 3000 messages")


def test_sqlite_journal_is_recovered_without_modifying_the_bag(tmp_path):
    file = next(write_rosbags_bag(tmp_path / "bag", RAMP_MESSAGES[:1000], "SQLITE3").glob("*.db3"))
    with closing(sqlite3.connect(file)) as database:
        database.execute("PRAGMA journal_mode = WAL")
        query = "INSERT INTO messages (topic_id, timestamp, data) VALUES (1, ?, ?)"
        database.executemany(query, [message[2:] for message in RAMP_MESSAGES[1000:]])
        database.commit()
        copied_bag = shutil.copytree(file.parent, tmp_path / "copy")
    original_files = {path: path.read_bytes() for path in copied_bag.iterdir()}
    assert_is_ramp(kr.read(copied_bag))
    assert {path: path.read_bytes() for path in copied_bag.iterdir()} == original_files


def test_damaged_chunk_and_damaged_message_are_skipped(tmp_path):
    messages = [*RAMP_MESSAGES[:9], RAMP_MESSAGES[9]._replace(payload=b"\0\1\0\0junk"), *RAMP_MESSAGES[10:]]
    file = write_bag(tmp_path / "bag", messages, flush_every=1000) / "bag_0.mcap"
    damaged = bytearray(file.read_bytes())
    damaged[damaged.rindex(b"\x28\xb5\x2f\xfd", 0, len(damaged) // 2) + 500] ^= 0xFF
    file.write_bytes(damaged)
    data = kr.read(file)
    assert [len(episode) for episode in data.episodes] == [1000, 1000]
    assert has_note(data, "1 damaged") and has_note(data, "Dropped 1 messages")


def test_consecutively_stored_topics_are_merged(tmp_path):
    stamps = make_stamps(20_000)
    messages = [
        make_message(topic, JOINTS, stamp, {"position.a": k})
        for topic in ("/a", "/b")
        for k, stamp in enumerate(stamps)
    ]
    (episode,) = kr.read(write_bag(tmp_path / "bag", messages), "/a", "/b").episodes
    assert episode.states[:, 0].tolist() == episode.inputs[:, 0].tolist() == list(range(20_000))


@pytest.mark.parametrize("little_endian", [True, False])
def test_every_numeric_type_of_a_custom_message_is_decoded(tmp_path, little_endian):
    base_types = ["bool", *INTEGER_TYPES, "float32", "float64"]
    scalar_fields = "".join(f"{base_type} a_{base_type}\n" for base_type in base_types)
    definition = f"std_msgs/Header header\nstring label\n{scalar_fields}int32[] data"
    msgtype = "crab/msg/Servo"
    store = get_typestore(Stores.ROS2_HUMBLE)
    store.register(get_types_from_msg(definition, msgtype))
    rows = [
        [k % 2, -k, 200 + k, -k, 60_000, -k, 4e9, -(2**40), 2**50, k / 4, k / 3, -7, k] for k in range(20)
    ]
    messages = []
    for k, (stamp, row) in enumerate(zip(make_stamps(20), rows, strict=True)):
        message = store.types[msgtype](
            make_header(stamp), "x" * k, *map(int, row[:9]), *row[9:11], np.array(row[11:], "i4")
        )
        payload = store.serialize_cdr(message, msgtype, little_endian=little_endian)
        messages.append(LoggedMessage("/servo", msgtype, int(stamp), payload))
    data = kr.read(write_rosbags_bag(tmp_path / "bag", messages, store=store), "/servo")
    np.testing.assert_array_equal(data.episodes[0].states, rows)


def test_idl_definition_is_parsed(tmp_path):
    idl = (
        "=" * 80
        + '\nIDL: own/msg/Level\n#include "other.idl"\n'
        + "module own { module msg { struct Level { double data; }; }; };"
    )
    messages = [
        make_message("/level", FLOAT, stamp, {"data": k / 100})._replace(msgtype="own/msg/Level")
        for k, stamp in enumerate(make_stamps(30))
    ]
    assert_is_ramp(kr.read(write_mcap_file(tmp_path / "a.mcap", messages, idl, "ros2idl")), 30)


@pytest.fixture
def unitree_package(tmp_path):
    """A message package with the .msg files in `UNITREE_DEFINITIONS`."""
    msg_directory = tmp_path / "unitree_go/msg"
    msg_directory.mkdir(parents=True)
    for name, definition in UNITREE_DEFINITIONS.items():
        (msg_directory / f"{name}.msg").write_text(definition)
    return msg_directory.parent


@pytest.fixture
def unitree_bag(tmp_path):
    """A Humble bag of LowState and LowCmd at 500 Hz."""
    store = get_typestore(Stores.ROS2_HUMBLE)
    for name, definition in UNITREE_DEFINITIONS.items():
        store.register(get_types_from_msg(definition, f"unitree_go/msg/{name}"))
    types = {name: store.types[f"unitree_go/msg/{name}"] for name in UNITREE_DEFINITIONS}
    head = np.zeros(2, "u1")
    messages = make_ramp_messages(make_stamps(3))
    for k, received_ns in enumerate(make_stamps(200, 2_000_000).tolist()):
        imu = types["IMUState"](
            np.array([1, 0, 0, 0], "f4"), np.full(3, k, "f4"), np.arange(3, dtype="f4"), 30
        )
        motor_states = [types["MotorState"](1, k + j, -j, 0.0, 40, np.zeros(2, "u4")) for j in range(20)]
        motor_commands = [types["MotorCmd"](1, 2 * k + j, 0, 20) for j in range(20)]
        for topic, message in (
            ("/lowstate", types["LowState"](head, 0, imu, motor_states, 0)),
            ("/lowcmd", types["LowCmd"](head, motor_commands, 0)),
        ):
            payload = store.serialize_cdr(message, message.__msgtype__)
            messages.append(LoggedMessage(topic, message.__msgtype__, received_ns, payload))
    return remove_definitions(write_rosbags_bag(tmp_path / "go2", messages, "SQLITE3", store=store))


def test_unitree_preset_reads_a_bag_without_definitions(unitree_bag, unitree_package):
    data = DataSettings.from_config("unitree_go2", msg=[unitree_package]).read_dataset(unitree_bag)
    (episode,) = data.episodes
    message_indices = 5 * np.arange(40)[:, None]
    motor_indices = np.arange(12)
    assert episode.time[0] == EPOCH / 1e9
    assert len(data.state_names) == 29
    expected_states = np.hstack([message_indices + motor_indices, 0 * message_indices - motor_indices])
    np.testing.assert_array_equal(episode.states[:, :24], expected_states)
    np.testing.assert_array_equal(episode.inputs, 2 * message_indices + motor_indices)
    # A model stores the definitions, so later bags need no .msg files.
    reread_data = DataSettings().read_dataset(unitree_bag, data)
    np.testing.assert_array_equal(reread_data.episodes[0].states, episode.states)


def test_unknown_or_wrong_definition_raises_only_if_selected(unitree_bag, unitree_package, monkeypatch):
    with pytest.raises(kr.KoopmanError, match=r"does not define unitree_go/msg/LowState.*--msg"):
        kr.read(unitree_bag, "/lowstate.motor_state[0].q")
    (unitree_package / "msg/MotorState.msg").write_text("uint8 mode\nfloat32 q")
    with pytest.raises(kr.KoopmanError, match="longer than the definition"):
        kr.read(unitree_bag, "/lowstate.motor_state[0].q", msg_paths=unitree_package)

    decoded_types = set()
    decode_payloads = MessageDecoder.decode_payloads

    def record_and_decode(decoder, *args):
        decoded_types.add(decoder.msgtype)
        return decode_payloads(decoder, *args)

    monkeypatch.setattr(MessageDecoder, "decode_payloads", record_and_decode)
    assert kr.read(unitree_bag, msg_paths=unitree_package).row_count == 3
    assert decoded_types == {JOINTS}


@pytest.mark.parametrize(
    ("content", "expected_error"),
    [(b"", "no messages"), (b"\x89MCAP0\r\n\1", "no messages"), (b"hello", "not an MCAP")],
)
def test_empty_or_invalid_file_is_rejected(tmp_path, content, expected_error):
    (tmp_path / "a.mcap").write_bytes(content)
    with pytest.raises(kr.KoopmanError, match=expected_error):
        kr.read(tmp_path / "a.mcap")


def test_sqlite_version_that_truncates_at_a_null_byte_is_rejected(tmp_path, monkeypatch):
    class TruncatingAggregate:
        def step(self, *_):
            pass

        def finalize(self):
            return b""  # every CDR payload begins with a zero

    def connect(*args, original_connect=sqlite3.connect, **options):
        database = original_connect(*args, **options)
        database.create_aggregate("group_concat", 2, TruncatingAggregate)
        return database

    bag = write_rosbags_bag(tmp_path / "bag", make_ramp_messages(make_stamps(20)), "SQLITE3")
    monkeypatch.setattr(sqlite3, "connect", connect)
    with pytest.raises(kr.KoopmanError, match="truncates concatenated messages"):
        kr.read(bag)
