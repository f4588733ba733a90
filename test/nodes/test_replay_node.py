import numpy as np
import pytest
from geometry_msgs.msg import Twist
from rclpy.serialization import serialize_message
from sensor_msgs.msg import JointState
from std_msgs.msg import Float64MultiArray
from toy_robots import (
    DT_NS,
    START_NS,
    TopicStream,
    forecast_offline,
    parse_forecast,
    simulate_arm,
    train_linear_model,
    write_arm_bag,
    write_bag,
    write_rover_bag,
)

import koopman_ros as kr
from koopman_ros.bags.reader import BagReader
from koopman_ros.bags.writer import BagWriter
from koopman_ros.data.loading.reading import read_like
from koopman_ros.nodes.logger import LoggerNode
from koopman_ros.nodes.predictor import PredictorNode
from koopman_ros.nodes.replay import ReplayNode
from koopman_ros.serving.playback import Playback

ROVER_STATES = ["/joint_states.velocity.*", "/imu/out.angular_velocity.z"]


def test_replay_into_the_logger_reproduces_the_payloads_and_dataset(graph, tmp_path):
    bag = write_rover_bag(tmp_path / "bag")
    logger = graph.add_node(LoggerNode({"out": str(tmp_path / "replayed")}))
    replay = graph.start_node("replay", bag=bag, rate=20, live_topics=True)
    graph.wait_until(lambda: replay.poll() == 0)
    graph.remove_node(logger)

    for topic in ("/joint_states", "/imu/out"):
        original, replayed = (
            [message.payload for message in BagReader(path).iterate_messages([topic])]
            for path in (bag, *logger.bag_paths)
        )
        assert replayed == original
    original, replayed = kr.read(bag, ROVER_STATES), kr.read(tmp_path / "replayed", ROVER_STATES)
    assert (replayed.dt, replayed.state_names) == (original.dt, original.state_names)
    for actual, expected in zip(replayed.episodes, original.episodes, strict=True):
        assert np.array_equal(actual.time, expected.time)
        assert np.array_equal(actual.states, expected.states)


@pytest.mark.parametrize("join_message_count", [0, 137, 555])
def test_predictor_matches_offline_forecasts_at_any_join_time(graph, tmp_path, join_message_count):
    data = kr.read(write_rover_bag(tmp_path / "bag"), ROVER_STATES)
    model = train_linear_model(data, tmp_path / "model")
    (episode,) = data.episodes
    received = graph.collect_messages(Float64MultiArray, "forecast/channels")
    replay = graph.add_node(ReplayNode({"bag": str(tmp_path / "bag"), "rate": 40, "subscribers": 0}))
    graph.wait_until(lambda: replay.published_count >= join_message_count)
    graph.add_node(PredictorNode({"model": str(tmp_path / "model"), "max_lag": 1000, "replay": True}))
    graph.wait_until(lambda: received and received[-1].data[0] > episode.time[-1])

    assert len(received) > 100
    for rows in (parse_forecast(message).values for message in received):
        assert np.array_equal(rows[:, 1:], forecast_offline(model, episode, rows[0, 0] - model.dt, 50))


def test_recorded_commands_serve_as_the_plan_in_any_namespace(graph, tmp_path):
    data = kr.read(write_arm_bag(tmp_path / "bag"), "joint_states.position.*", "command.position.*")
    model = train_linear_model(data, tmp_path / "model")
    path = str(tmp_path / "model")
    (episode,) = read_like(write_arm_bag(tmp_path / "other", seed=1), model).episodes
    received = graph.collect_messages(Float64MultiArray, "/copy/forecast/channels")
    graph.add_node(PredictorNode({"model": path, "max_lag": 1000, "replay": True}, namespace="copy"))
    graph.add_node(
        ReplayNode(
            {"bag": str(tmp_path / "other"), "model": path, "plan_steps": 50, "rate": 50}, namespace="copy"
        )
    )
    rows = range(model.history - 1, len(episode) - 1)
    graph.wait_until(lambda: len(received) == len(rows))
    for row, message in zip(rows, received, strict=True):
        expected = forecast_offline(model, episode, episode.time[row], min(50, len(episode) - 1 - row))
        assert np.array_equal(parse_forecast(message).values[:, 1:], expected)


@pytest.mark.parametrize("with_model", [False, True])
def test_by_default_no_recorded_topic_is_published_under_its_own_name(graph, tmp_path, with_model):
    stamps = START_NS + DT_NS * np.arange(400)
    states, commands = simulate_arm(0)
    streams = {
        "/joint_states": TopicStream("sensor_msgs/msg/JointState", ["position.hip"], stamps, states[:, :1]),
        "/cmd_vel": TopicStream("geometry_msgs/msg/Twist", ["linear.x"], stamps, commands[:, :1]),
    }
    parameters = {"bag": str(write_bag(tmp_path / "bag", streams)), "rate": 50, "subscribers": 0}
    if with_model:
        data = kr.Dataset.from_arrays(
            states[:, :1],
            commands[:, :1],
            dt=0.01,
            state_names=["/joint_states.position.hip"],
            input_names=["/cmd_vel.linear.x"],
        )
        train_linear_model(data, tmp_path / "model")
        parameters |= {"model": str(tmp_path / "model"), "plan_steps": 0}
    live_commands = graph.collect_messages(Twist, "/cmd_vel")
    replayed_commands = graph.collect_messages(Twist, "/replay/cmd_vel")
    node = graph.add_node(ReplayNode(parameters))
    graph.wait_until(lambda: live_commands or len(replayed_commands) == len(commands))
    assert not live_commands
    assert [command.linear.x for command in replayed_commands] == commands[:, 0].tolist()
    topics = {publisher.topic_name for publisher in node.publishers}
    live_topics = {topic for topic in topics if not topic.startswith("/replay/")}
    assert live_topics == {"/parameter_events", "/diagnostics", "/_roster"}


def test_bags_play_consecutively_at_their_recorded_rate(tmp_path):
    for run_index in (1, 2):
        write_arm_bag(tmp_path / f"run_{run_index}", row_count=5)
    times = [
        seconds for seconds, topic, _ in Playback(tmp_path).iterate_messages() if topic == "/arm/command"
    ]
    assert times == pytest.approx([0, 0.01, 0.02, 0.03, 0.04, 0.04, 0.05, 0.06, 0.07, 0.08])


def test_uninstalled_type_is_skipped_and_an_interrupt_ends_the_replay(graph, tmp_path):
    with BagWriter(tmp_path / "bag") as bag:
        bag.add_topic("/custom", "absent_msgs/msg/State", "float64 x")
        bag.add_topic("/joint_states", "sensor_msgs/msg/JointState")
        for hour in (0, 1):
            bag.write("/custom", hour * 3600 * 10**9, b"\0\1\0\0" + bytes(8))
            bag.write("/joint_states", hour * 3600 * 10**9, serialize_message(JointState(name=["a"])))
    received = graph.collect_messages(JointState, "/replay/joint_states")
    replay = graph.start_node("replay", bag=tmp_path / "bag")
    graph.wait_until(lambda: received)
    replay.stop()
    assert "/custom is not played" in replay.output


def test_table_as_bag_exits_with_one_error_line(graph, tmp_path):
    (tmp_path / "log.csv").write_text("t,x\n0,1\n1,2\n")
    assert "is a table" in graph.start_node("replay", bag=tmp_path / "log.csv").expect_error()


def test_every_topic_is_played_for_a_model_trained_on_a_table(tmp_path):
    table_dataset = kr.Dataset.from_arrays(np.zeros((5, 1)), np.zeros((5, 1)))
    assert (
        Playback(write_arm_bag(tmp_path / "bag", row_count=5), table_dataset, 50).topics
        == Playback(tmp_path / "bag").topics
    )
