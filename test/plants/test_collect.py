"""`collect_episodes`: the contents of its bags, determinism, resumption and argument checks."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from rosbags.highlevel import AnyReader

from koopman_ros.errors import KoopmanError
from koopman_ros.io.files import find_package_resource
from koopman_ros.plants import load_config, quadruped
from koopman_ros.plants.collect import collect_episodes

SHORT_SWEEP = {"sweep": {"duration": 0.5}}


def read_files(directory):
    paths = [path for path in directory.rglob("*") if path.is_file()]
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}


def read_messages(bag_path):
    messages_by_topic = {}
    with AnyReader([bag_path]) as reader:
        for connection, _, payload in reader.messages():
            message = reader.deserialize(payload, connection.msgtype)
            messages_by_topic.setdefault(connection.topic, []).append(message)
    return messages_by_topic


def get_field(message, field_path):
    value = message
    for name in field_path:
        value = value[message.name.index(name)] if isinstance(value, np.ndarray) else getattr(value, name)
    return value


def collect_short_episodes(directory, episode_count, seed=3, jobs=1, **options):
    return collect_episodes("quadruped", directory, episode_count, seed, jobs, SHORT_SWEEP, **options)


@pytest.fixture(scope="module")
def reference_set(tmp_path_factory):
    directory = tmp_path_factory.mktemp("reference")
    collect_short_episodes(directory, 4)
    return directory


def test_bag_contains_each_measurement_and_the_subsequent_command(reference_set):
    messages = read_messages(reference_set / "episode_00002")
    start, end = (json.loads(message.data) for message in messages.pop("/quadruped/episode"))
    assert end == start | {"end_ns": start["start_ns"] + 49 * 10**7, "fault": None}
    assert (start["seed"], start["episode"], start["gait"]) == (3, 2, "pace")
    for topic_messages in messages.values():
        stamps = [
            message.header.stamp.sec * 10**9 + message.header.stamp.nanosec for message in topic_messages
        ]
        assert stamps == list(range(start["start_ns"], end["end_ns"] + 1, 10**7))

    scenario = quadruped.scenario(load_config("quadruped", SHORT_SWEEP), 3, 2)
    for step in range(50):
        for channel, expected in zip(scenario.plant.channels, scenario.plant.measure(), strict=True):
            topic, *field_path = channel.split(".")
            assert get_field(messages[f"/quadruped/{topic}"][step], field_path) == expected, channel
        applied_setpoint = scenario.plant.step(scenario.driver.advance())
        np.testing.assert_array_equal(messages["/quadruped/command"][step].position, applied_setpoint)
    scenario.plant.close()


def test_output_depends_on_the_seed_but_not_on_the_job_count(reference_set, tmp_path):
    collect_short_episodes(tmp_path / "parallel", 4, jobs=2)
    assert read_files(tmp_path / "parallel") == read_files(reference_set)
    collect_short_episodes(tmp_path / "other_seed", 1, seed=4, jobs=None)
    reference_commands = read_messages(reference_set / "episode_00000")["/quadruped/command"]
    commands = read_messages(tmp_path / "other_seed" / "episode_00000")["/quadruped/command"]
    assert (reference_commands[-1].position != commands[-1].position).all()


def test_shards_combine_to_the_complete_set(reference_set, tmp_path):
    summaries = [collect_short_episodes(tmp_path, 4, shard=(index, 3)) for index in (2, 0, 1)]
    assert [summary.written_count for summary in summaries] == [1, 2, 1]
    assert read_files(tmp_path) == read_files(reference_set)


def test_existing_set_is_resumed_and_extended(reference_set, tmp_path):
    collect_short_episodes(tmp_path, 2)
    (tmp_path / "episode_00001").rename(tmp_path / ".episode_00001.partial")
    summary = collect_short_episodes(tmp_path, 4)
    assert (summary.existing_count, summary.written_count, summary.simulated_seconds) == (1, 3, 1.5)
    assert read_files(tmp_path) == read_files(reference_set)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_interrupted_command_leaves_only_complete_bags(reference_set, tmp_path, signal_number):
    (tmp_path / "short.yaml").write_text(json.dumps(SHORT_SWEEP))
    output_directory = tmp_path / "set"
    command = [sys.executable, "-m", "koopman_ros", "collect", "quadruped", "--seed", "3", "--jobs", "2"]
    command += ["--out", output_directory, "--config", tmp_path / "short.yaml", "--episodes", "100000"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        while not (output_directory / "episode_00001").exists():
            assert process.poll() is None
            time.sleep(0.01)
        # A terminal sends SIGINT to the process group, whereas SIGKILL may reach only the parent.
        send_signal = os.killpg if signal_number == signal.SIGINT else os.kill
        send_signal(process.pid, signal_number)
        _, stderr = process.communicate(timeout=120)  # the pipe closes only after the workers exit
    assert "Traceback" not in stderr
    if signal_number == signal.SIGINT:
        assert process.returncode == 130
        assert "resumes" in stderr
    for bag_path in output_directory.glob("episode_*"):
        assert len(read_messages(bag_path)["/quadruped/episode"]) == 2
    collect_short_episodes(output_directory, 4)
    assert read_files(reference_set).items() <= read_files(output_directory).items()


def test_fall_terminates_the_episode_and_is_recorded_as_a_fault(tmp_path):
    config = {"sweep": {"duration": 5.0, "push": [6, 6], "push_interval": 0.5}}
    summary = collect_episodes("quadruped", tmp_path, 1, config=config)
    messages = read_messages(tmp_path / "episode_00000")
    assert summary.faults == {"episode_00000": "fell"}
    assert json.loads(messages["/quadruped/episode"][-1].data)["fault"] == "fell"
    assert len(messages["/quadruped/command"]) == len(messages["/quadruped/imu"]) < 500


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"seed": 4}, "collected with seed 3, not 4"),
        ({"config": None}, "collected with sweep.duration 0.5, not 10.0"),
        ({"config": {"sweep": {"gaits": ["gallop"]}}}, "unknown gait 'gallop'"),
        ({"config": {"sweep": {"payload": [2, 1]}}}, "low, high"),
        ({"config": {"robot": {"urdf": "missing.urdf"}}}, "no URDF"),
        ({"shard": (2, 2)}, "shard 2/2 is out of range"),
        ({"episode_count": 0}, "at least 1"),
        ({"episode_count": 10**9}, "at most"),
        ({"jobs": 0}, "jobs is 0"),
        ({"seed": -1}, "seed is -1"),
        ({"plant_name": "quadrupede"}, "did you mean"),
    ],
)
def test_invalid_argument_leaves_the_set_unchanged(reference_set, tmp_path, overrides, message):
    directory = shutil.copytree(reference_set, tmp_path / "set")
    arguments = {"plant_name": "quadruped", "episode_count": 5, "seed": 3, "config": SHORT_SWEEP}
    with pytest.raises(KoopmanError, match=message):
        collect_episodes(output_directory=directory, **arguments | overrides)
    assert read_files(directory) == read_files(reference_set)


def test_modified_urdf_cannot_extend_a_set(tmp_path):
    urdf_path = shutil.copy(find_package_resource("urdf/quadruped.urdf"), tmp_path / "robot.urdf")
    config = SHORT_SWEEP | {"robot": {"urdf": str(urdf_path)}}
    collect_episodes("quadruped", tmp_path / "set", 1, config=config)
    urdf_path.write_text(urdf_path.read_text().replace('mass value="6.0"', 'mass value="7.0"'))
    with pytest.raises(KoopmanError, match=r"checksums\.urdf"):
        collect_episodes("quadruped", tmp_path / "set", 2, config=config)


def test_output_path_with_unrelated_contents_is_rejected(tmp_path):
    (tmp_path / "episode_00000").write_text("unrelated")
    for path, message in [(tmp_path, "contains unrelated files"), (tmp_path / "episode_00000", "is a file")]:
        with pytest.raises(KoopmanError, match=message):
            collect_short_episodes(path, 1)
    assert read_files(tmp_path) == {"episode_00000": b"unrelated"}
