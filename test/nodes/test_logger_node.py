import resource
from contextlib import suppress

import numpy as np
import pytest
from geometry_msgs.msg import WrenchStamped
from rclpy.qos import qos_profile_sensor_data
from rosbags.highlevel import AnyReader
from sensor_msgs.msg import JointState
from std_msgs.msg import String
from std_srvs.srv import Trigger
from toy_robots import create_joint_state, simulate_arm

import koopman_ros as kr
from koopman_ros.nodes.logger import LoggerNode
from koopman_ros.nodes.msd import MsdNode
from koopman_ros.nodes.support.qos import LATCHED_QOS, STREAM_QOS
from koopman_ros.plants.collect import collect_episodes


def read_recorded_messages(bag):
    """Deserialize a bag with rosbags, using only the definitions that it contains."""
    topics = {}
    with AnyReader([bag]) as reader:
        for connection, _, payload in reader.messages():
            topics.setdefault(connection.topic, []).append(reader.deserialize(payload, connection.msgtype))
    return topics


def count_rows(directory):
    with suppress(kr.KoopmanError):
        return kr.read(directory).row_count
    return 0


def test_logged_episodes_equal_those_of_collect(graph, tmp_path):
    config = tmp_path / "short.yaml"
    config.write_text("masses: 3\nsweep: {duration: 8.0}")
    logger = graph.start_node("logger", namespace="/msd", out=tmp_path / "live", episodes=3)
    graph.add_node(
        MsdNode(
            {"config": str(config), "episodes": 4, "real_time_factor": 0, "subscribers": 1}, namespace="msd"
        )
    )
    graph.wait_until(lambda: logger.poll() == 0)

    collect_episodes("msd", tmp_path / "direct", 3, jobs=1, config=config)
    live = kr.read(tmp_path / "live")
    offline = kr.read(tmp_path / "direct")
    assert len(list((tmp_path / "live").iterdir())) == 3
    assert (live.state_names, live.input_names) == (offline.state_names, offline.input_names)
    for actual, expected in zip(live.episodes, offline.episodes, strict=True):
        assert np.array_equal(actual.states, expected.states)
        assert np.array_equal(actual.inputs, expected.inputs)
        assert actual.info | {"source": ""} == expected.info | {"source": ""}


def test_topics_are_recorded_between_start_and_stop(graph, tmp_path):
    graph.create_publisher(String, "/bot/robot_description", LATCHED_QOS, subscriber_count=0).publish(
        String(data="<robot/>")
    )
    other_publisher = graph.create_publisher(String, "/other/chatter", subscriber_count=0)
    logger = graph.add_node(LoggerNode({"out": str(tmp_path), "autostart": False}, namespace="bot"))
    wrench = graph.create_publisher(WrenchStamped, "/bot/wrist/wrench", qos_profile_sensor_data)
    graph.wait_for_status("logger", lambda status: status["topics"] == "1")

    def publish_force(force):
        message = WrenchStamped()
        message.wrench.force.z = force
        wrench.publish(message)

    publish_force(0.0)
    graph.wait_for_status("logger", lambda status: status["outside_episodes"] == "1")
    assert not graph.call_service(Trigger, "/bot/logger/stop").success
    for force in (1.0, 2.0):
        assert graph.call_service(Trigger, "/bot/logger/start").success
        publish_force(force)
        graph.wait_for_status("logger", lambda status, force=force: int(status["messages"]) == 2 * force)
    assert graph.call_service(Trigger, "/bot/logger/stop").success
    graph.wait_until(lambda: len(logger.bag_paths) == 2)

    assert other_publisher.get_subscription_count() == 0
    for force, topics in enumerate(map(read_recorded_messages, logger.bag_paths), start=1):
        assert [message.wrench.force.z for message in topics.pop("/bot/wrist/wrench")] == [force]
        assert [message.data for message in topics.pop("/bot/robot_description")] == ["<robot/>"]
        assert not topics


def test_interrupt_finishes_the_bag_with_every_received_message(graph, tmp_path):
    logger = graph.start_node("logger", out=tmp_path, topics="joint_states")
    publisher = graph.create_publisher(JointState, "joint_states")
    for row in range(200):
        publisher.publish(create_joint_state(row, [row, 0.0]))
    assert publisher.wait_for_all_acked()
    logger.stop()
    assert [
        message.position[0] for message in read_recorded_messages(tmp_path / "episode_00000")["/joint_states"]
    ] == list(range(200))


@pytest.mark.parametrize("failure", ["kill", "full disk"])
def test_bag_written_before_a_failure_can_be_trained_on(graph, tmp_path, failure):
    logger = graph.start_node("logger", out=tmp_path)
    publisher = graph.create_publisher(JointState, "joint_states")
    states, _ = simulate_arm(0, 1200)

    def publish_rows(rows):
        for row in rows:
            publisher.publish(create_joint_state(row, states[row, :2], states[row, 2:]))

    publish_rows(range(600))
    graph.wait_until(lambda: count_rows(tmp_path) == 600)
    if failure == "kill":
        logger.kill_and_wait()
    else:
        size_limit = next(tmp_path.rglob("*.mcap")).stat().st_size + 100
        resource.prlimit(logger.pid, resource.RLIMIT_FSIZE, (size_limit, size_limit))
        publish_rows(range(600, 1200))
        assert "cannot write" in logger.expect_error()

    data = kr.read(tmp_path)
    assert np.array_equal(data.episodes[0].states, states[:600])
    assert np.isfinite(kr.train(data, kind="linear").forecast(states[:600], None, 5)).all()


def test_missed_messages_are_reported(graph, tmp_path):
    graph.add_node(LoggerNode({"out": str(tmp_path)}))
    publisher = graph.create_publisher(String, "chatter")
    publisher.publish(String())
    graph.wait_for_status("logger", lambda status: status["messages"] == "1")
    for _ in range(STREAM_QOS.depth + 7):  # the logger shares this thread, so it stalls meanwhile
        publisher.publish(String())
    assert graph.wait_for_status("logger", lambda status: status["missed"] != "0")["message"] == (
        "missed messages: 7 on /chatter"
    )


def test_output_path_that_is_a_file_is_rejected(graph, tmp_path):
    (tmp_path / "existing_file").write_text("existing")
    assert (
        "not a writable directory"
        in graph.start_node("logger", out=tmp_path / "existing_file").expect_error()
    )
    assert (tmp_path / "existing_file").read_text() == "existing"


def test_invalid_topic_name_exits_with_one_error_line(graph, tmp_path):
    assert "'joint-states'" in graph.start_node("logger", out=tmp_path, topics="joint-states").expect_error()
