"""Recovery after a node's process is killed and restarted."""

import json
import os
import select
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from sensor_msgs.msg import JointState
from std_msgs.msg import Float64MultiArray, String
from toy_control import create_building_controller
from toy_robots import get_stamp_ns, parse_forecast, train_linear_model, write_arm_bag

import koopman_ros as kr
from koopman_ros.nodes.gait import GaitNode
from koopman_ros.nodes.logger import LoggerNode
from koopman_ros.nodes.msd import MsdNode
from koopman_ros.nodes.predictor import PredictorNode
from koopman_ros.nodes.quadruped import QuadrupedNode
from koopman_ros.nodes.structure import StructureNode
from koopman_ros.nodes.support.qos import EPISODE_QOS, HISTORY_QOS
from koopman_ros.plants.collect import collect_episodes

LONG_SWEEP = {"episodes": 9, "duration": 900.0}  # no episode reaches its duration during a test


@pytest.fixture
def msd_parameters(tmp_path):
    (tmp_path / "chain.yaml").write_text("masses: 3\nsweep: {duration: 20.0}")
    return {"config": str(tmp_path / "chain.yaml"), "real_time_factor": 5.0, "subscribers": 1}


def wait_for_downtime(graph, observer_name, restarted_name):
    """Wait until a node reports a restart on /diagnostics, and return the downtime [s]."""
    status = graph.wait_for_status(observer_name, lambda status: status.get("restarted") == restarted_name)
    assert status["restarts"] == "1"
    return float(status["gap_s"])


def test_restarted_plant_resumes_with_the_next_episode_and_no_forecast_spans_the_gap(
    graph, tmp_path, msd_parameters
):
    collect_episodes("msd", tmp_path / "direct", 2, jobs=1, config=msd_parameters["config"])
    offline_dataset = kr.read(tmp_path / "direct", "joint_states.position.*")
    model = train_linear_model(offline_dataset, tmp_path / "model", history=3)
    logger = graph.add_node(LoggerNode({"out": str(tmp_path / "live"), "autostart": False}))
    graph.add_node(PredictorNode({"model": str(tmp_path / "model"), "max_lag": 600.0}))
    forecasts = graph.collect_messages(Float64MultiArray, "forecast/channels")
    options = msd_parameters | LONG_SWEEP | {"subscribers": 2}

    def get_start_times():
        return [parse_forecast(forecast).values[0, 0] - model.dt for forecast in forecasts]

    plant = graph.start_node("msd", **options)
    graph.wait_until(lambda: len(forecasts) > 5)
    plant.kill_and_wait()
    plant = graph.start_node("msd", **options)
    graph.wait_until(lambda: sum(start >= 2000 for start in get_start_times()) > 5)
    assert wait_for_downtime(graph, "logger", "msd") > 0
    plant.stop()
    graph.remove_node(logger)

    assert model.history > 1
    assert min(start for start in get_start_times() if start > 1999) == pytest.approx(
        2000 + model.dt * (model.history - 1)
    )
    assert "msd was restarted, after a gap of" in plant.output
    for live, episode in zip(
        kr.read_like(tmp_path / "live", model).episodes, offline_dataset.episodes, strict=True
    ):
        row_count = min(len(live), len(episode))
        assert np.array_equal(live.time[:row_count], episode.time[:row_count])
        assert np.array_equal(live.states[:row_count], episode.states[:row_count])


def test_restarted_plant_repeats_no_stamp_after_a_long_episode(graph, tmp_path, msd_parameters):
    graph.add_node(LoggerNode({"out": str(tmp_path / "bags"), "topics": "episode"}))
    episodes = graph.collect_messages(String, "episode", EPISODE_QOS)
    states = graph.collect_messages(JointState, "joint_states")
    (tmp_path / "chain.yaml").write_text("masses: 3\ndt: 2.0\nsweep: {band: [0.01, 0.1]}")
    options = msd_parameters | {"real_time_factor": 1000.0}
    plant = graph.start_node("msd", **options)
    graph.wait_until(lambda: states and get_stamp_ns(states[-1]) > 2100 * 10**9)
    plant.kill_and_wait()
    graph.start_node("msd", **options)
    graph.wait_until(lambda: len(episodes) == 2)
    start_ns = json.loads(episodes[1].data)["start_ns"]
    graph.wait_until(lambda: get_stamp_ns(states[-1]) > start_ns and start_ns in map(get_stamp_ns, states))
    assert np.diff([get_stamp_ns(state) for state in states]).min() > 0


@pytest.mark.parametrize("driver", ["gait", "controller"])
def test_lockstep_resumes_in_a_new_episode_after_its_driver_restarts(graph, tmp_path, driver):
    create_building_controller().save(tmp_path / "controller")
    options = {"controller": tmp_path / "controller", "stale_after": 600.0} if driver == "controller" else {}
    episodes = graph.collect_messages(String, "episode", EPISODE_QOS)
    node_class = QuadrupedNode if driver == "gait" else StructureNode
    process = graph.start_node(driver, **options)
    plant = graph.add_node(node_class(LONG_SWEEP | {"driver": "topic", "lockstep": True, "timeout": 600.0}))
    graph.wait_until(lambda: plant.episode.sample_count > 10)
    process.kill_and_wait()
    graph.wait_until(plant.heartbeat_table.find_unresponsive_nodes)
    graph.start_node(driver, **options)
    graph.wait_until(
        lambda: plant.episode.index == 1 and plant.episode.sample_count > 10 and len(episodes) == 3
    )
    end_message = json.loads(episodes[1].data)
    assert end_message["fault"].startswith(f"{driver} was restarted")
    assert end_message["gap_s"] == wait_for_downtime(graph, plant.get_name(), driver) > 0
    assert plant.missed_count == 0


def test_episode_end_message_counts_missed_setpoints(graph):
    episodes = graph.collect_messages(String, "episode", EPISODE_QOS)
    graph.add_node(QuadrupedNode({"episodes": 2, "duration": 0.05}))
    graph.wait_until(lambda: len(episodes) == 4)
    assert [json.loads(episode.data).get("missed") for episode in episodes] == [None, 5, None, 5]


def test_sweep_waits_for_a_killed_logger_which_then_completes_its_bag_count(graph, tmp_path, msd_parameters):
    (tmp_path / "bags/episode_00000").mkdir(parents=True)  # from an earlier run
    options = {"out": tmp_path / "bags", "autostart": False, "episodes": 4}
    bags = graph.collect_messages(String, "bags", HISTORY_QOS)
    logger = graph.start_node("logger", **options)
    plant = graph.add_node(MsdNode(msd_parameters | {"episodes": 1000, "duration": 5.0}))
    graph.wait_until(lambda: bags)
    logger.kill_and_wait()
    original_contents = {file: file.read_bytes() for file in tmp_path.rglob("*.mcap")}
    graph.wait_for_status("msd", lambda status: "waits for logger" in status["message"])
    next_index = plant.episode.index + 1
    logger = graph.start_node("logger", **options)
    graph.wait_until(lambda: logger.poll() == 0 and len({bag.data for bag in bags}) == 4)

    assert {file: file.read_bytes() for file in original_contents} == original_contents
    assert len(list((tmp_path / "bags").iterdir())) == 5
    new_episode = kr.read(tmp_path / f"bags/episode_{len(original_contents) + 1:05d}").episodes[0]
    assert (new_episode.info["episode"], len(new_episode)) == (next_index, 50)
    assert not any(b"_roster" in file.read_bytes() for file in tmp_path.rglob("*.mcap"))


def test_restarted_trainer_retrains_or_announces_the_saved_model(graph, tmp_path):
    graph.add_node(GaitNode())  # any other node retains the trainer's progress
    model_path = tmp_path / "model"
    announced = graph.collect_messages(String, "model", HISTORY_QOS)
    options = {"data": write_arm_bag(tmp_path / "bag"), "out": model_path, "kind": "linear", "after_bags": 1}
    trainer = graph.start_node("trainer", **options)
    bags = graph.create_publisher(String, "bags", HISTORY_QOS)
    bags.publish(String())
    graph.wait_until(lambda: announced)
    graph.node.destroy_publisher(bags)  # as when the logger has exited

    for count, is_saved in enumerate([True, False], start=2):
        trainer.kill_and_wait()
        if not is_saved:
            model_path.unlink()  # as if it had been killed while it trained
        trainer = graph.start_node("trainer", **options)
        graph.wait_until(lambda count=count: len(announced) == count)
        assert announced[-1].data == str(model_path) and model_path.exists()
        assert ("wrote" in trainer.output) != is_saved
    trainer.stop()
    trainer = graph.start_node("trainer", **options)
    graph.wait_until(trainer.poll)
    assert "already exists" in trainer.expect_error()


def test_launch_ends_on_an_error_but_not_on_an_interrupt(graph, monkeypatch):
    name = f"test-{os.getpid()}"
    monkeypatch.setenv("KOOPMAN_LAUNCH", "a long host name " * 9 + name)
    launch_end = graph.start_process(
        [sys.executable, "-c", "from koopman_ros.nodes.launch_end import main; main()"]
    )
    graph.wait_until(lambda: name in Path("/proc/net/unix").read_text())
    gait = graph.start_node("gait")
    graph.wait_for_status("gait")
    gait.stop()
    with pytest.raises(subprocess.TimeoutExpired):
        launch_end.wait(0.3)
    assert "gallop" in graph.start_node("gait", gait="gallop").expect_error()
    assert launch_end.wait(120) == 0


@pytest.mark.parametrize(("script_name", "is_notified"), [("user_node", False), ("gait_node", True)])
def test_import_ends_a_launch_only_in_a_node_executable(tmp_path, script_name, is_notified):
    launch_id = f"import-test-{os.getpid()}"
    script = tmp_path / script_name
    script.write_text("import os, koopman_ros.ros\nprint('KOOPMAN_LAUNCH' in os.environ)")
    environment = os.environ | {"KOOPMAN_LAUNCH": launch_id}
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind(f"\0koopman_ros/{launch_id}")
        output = subprocess.check_output([sys.executable, script], env=environment, text=True)
        readable_sockets, _, _ = select.select([listener], [], [], 0)
    assert bool(readable_sockets) == is_notified
    assert output.strip() == str(not is_notified)
