"""The bag writer: compatibility with other readers, and recovery from crashes and full disks."""

import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
import yaml
from made_logs import JOINTS, LoggedMessage, make_ramp_messages, make_stamps, write_bag
from mcap.reader import make_reader
from rosbags.highlevel import AnyReader
from rosbags.interfaces import QosDurability

import koopman_ros as kr
from koopman_ros.bags.writer import BagWriter

RECORDER_SCRIPT = """
import os, resource, signal, sys
from koopman_ros.bags.writer import BagWriter
from koopman_ros.errors import KoopmanError
from koopman_ros.messages.encoder import MessageTemplate

if sys.argv[2] == "full":
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
template = MessageTemplate("sensor_msgs/msg/JointState", ["position.a"])
flushed_count = 0
try:
    with BagWriter(sys.argv[1]) as writer:
        writer.add_topic("/joint_states", template.msgtype)
        for k in range(1, 5000):
            writer.write("/joint_states", k * 10**7, template.pack(k * 10**7, [k]))
            if k % 100 == 0:
                writer.flush()
                flushed_count = k
            if k == 350 and sys.argv[2] == "kill":
                print(flushed_count, flush=True)
                os.kill(os.getpid(), signal.SIGKILL)
except KoopmanError:
    print(flushed_count)
"""


def read_all_messages(reader):
    return [
        LoggedMessage(connection.topic, connection.msgtype, received_ns, bytes(payload))
        for connection, received_ns, payload in reader.messages()
    ]


def test_rosbags_and_mcap_read_every_message(tmp_path):
    messages = make_ramp_messages(make_stamps(250))
    directory = write_bag(tmp_path / "bag", messages, flush_every=100)
    with AnyReader([directory]) as reader:
        assert read_all_messages(reader) == messages
        assert reader.deserialize(messages[7].payload, JOINTS).position[0] == 0.07
    with (directory / "bag_0.mcap").open("rb") as file:
        records = make_reader(file, validate_crcs=True).iter_messages()
        assert [message.data for _, _, message in records] == [payload for *_, payload in messages]


def test_metadata_has_humble_format_and_output_is_deterministic(tmp_path):
    for parent in "ab":
        with BagWriter(tmp_path / parent / "bag") as writer:
            writer.add_topic("/joint_states", JOINTS, latched=True)
            writer.write("/joint_states", 5, make_ramp_messages([5])[0].payload)
    for name in ("metadata.yaml", "bag_0.mcap"):
        assert (tmp_path / "a/bag" / name).read_bytes() == (tmp_path / "b/bag" / name).read_bytes()
    metadata = yaml.safe_load((tmp_path / "a/bag/metadata.yaml").read_text())["rosbag2_bagfile_information"]
    assert (metadata["version"], metadata["message_count"]) == (5, 1)
    qos_profiles = metadata["topics_with_message_count"][0]["topic_metadata"]["offered_qos_profiles"]
    assert yaml.safe_load(qos_profiles)[0]["durability"] == 1
    with AnyReader([tmp_path / "a/bag"]) as reader:
        assert reader.connections[0].ext.offered_qos_profiles[0].durability == QosDurability.TRANSIENT_LOCAL


def test_memory_use_is_bounded_in_a_long_recording(tmp_path, monkeypatch):
    monkeypatch.setattr("koopman_ros.bags.writer.MAX_CHUNKS_PER_FILE", 200)
    payload = make_ramp_messages([5])[0].payload
    allocated_bytes = {}
    with BagWriter(tmp_path / "bag") as writer:
        writer.add_topic("/joint_states", JOINTS)
        tracemalloc.start()
        for chunk_count in range(1, 2001):
            writer.write("/joint_states", chunk_count, payload)
            writer.flush()
            if chunk_count in (400, 2000):
                allocated_bytes[chunk_count] = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
    assert allocated_bytes[2000] - allocated_bytes[400] < 30_000  # the index of 1600 chunks is 800 kB


def test_split_recording_is_read_as_one_episode(tmp_path, monkeypatch):
    monkeypatch.setattr("koopman_ros.bags.writer.MAX_CHUNKS_PER_FILE", 2)
    messages = make_ramp_messages(make_stamps(240))
    directory = write_bag(tmp_path / "bag", messages, flush_every=10)
    assert len(list(directory.glob("*.mcap"))) == 12
    with AnyReader([directory]) as reader:
        assert read_all_messages(reader) == messages
        assert (reader.start_time, reader.message_count) == (messages[0].received_ns, 240)
    (episode,) = kr.read(directory).episodes
    assert episode.states[:, 0].tolist() == [index / 100 for index in range(240)]


def test_failed_flush_is_retried_when_disk_space_is_available(tmp_path):
    script = f"""
import resource, pytest
from made_logs import JOINTS, BagWriter, make_ramp_messages, make_stamps
from koopman_ros.errors import KoopmanError

limits = resource.getrlimit(resource.RLIMIT_FSIZE)
with BagWriter({str(tmp_path / "bag")!r}) as writer:
    writer.add_topic("/joint_states", JOINTS)
    for topic, _, received_ns, payload in make_ramp_messages(make_stamps(500)):
        writer.write(topic, received_ns, payload)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    with pytest.raises(KoopmanError, match="File too large"):
        writer.flush()
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
"""
    subprocess.run([sys.executable, "-B", "-c", script], cwd=Path(__file__).parents[1], check=True)
    assert kr.read(tmp_path / "bag").row_count == 500


def test_existing_bag_is_not_overwritten(tmp_path):
    write_bag(tmp_path / "bag", make_ramp_messages(make_stamps(3)))
    with pytest.raises(kr.KoopmanError, match="already exists"):
        BagWriter(tmp_path / "bag")
    assert kr.read(tmp_path / "bag").row_count == 3


@pytest.mark.parametrize(("failure", "expected_status"), [("kill", -signal.SIGKILL), ("full", 0)])
def test_flushed_messages_are_readable_after_a_failure(tmp_path, failure, expected_status):
    result = subprocess.run(
        [sys.executable, "-c", RECORDER_SCRIPT, tmp_path / "bag", failure], capture_output=True
    )
    assert result.returncode == expected_status, result.stderr
    flushed_count = int(result.stdout)
    assert 300 <= flushed_count < 4000
    assert kr.read(tmp_path / "bag").episodes[0].states[:, 0].tolist() == list(range(1, flushed_count + 1))
