"""The predictor's Path and look-ahead JointState, and a model whose inputs are a JointTrajectory."""

import numpy as np
import pytest
from command_logs import DT_NS, JOINT_STATE, JOINT_TRAJECTORY, pack_trajectory, step_servo
from mobile_robot import DifferentialDrive
from nav_msgs.msg import Odometry, Path
from rclpy.parameter import Parameter
from sensor_msgs.msg import JointState
from simulated_robot import record_bag
from std_msgs.msg import Float64MultiArray
from toy_robots import get_stamp_ns
from trajectory_msgs.msg import JointTrajectory

import koopman_ros as kr
from koopman_ros.nodes.predictor import PredictorNode

STEPS = 10


def start_predictor(graph, data, directory, **parameters):
    kr.train(data, kind="linear", history=1).save(directory / "model")
    parameters |= {"model": str(directory / "model"), "steps": STEPS, "max_lag": 1000}
    return graph.add_node(PredictorNode(parameters))


def test_pose_forecast_is_a_path_in_the_frame_of_the_odometry(graph, tmp_path):
    robot = DifferentialDrive()
    record_bag(robot, tmp_path / "bag", duration=20.0)
    data = kr.read(tmp_path / "bag", ["*.position.x", "*.position.y", "odom.pose.pose.orientation"])
    start_predictor(graph, data, tmp_path)
    paths = graph.collect_messages(Path, "forecast/path")
    forecasts = graph.collect_messages(Float64MultiArray, "forecast/channels")
    publisher = graph.create_publisher(Odometry, "odom")
    graph.wait_until(lambda: paths or robot.step() or publisher.publish(robot.get_state()))

    path = paths[0]
    stamps_ns = [get_stamp_ns(pose) for pose in path.poses]
    assert stamps_ns == [get_stamp_ns(path) + step * robot.dt_ns for step in range(1, STEPS + 1)]
    assert {path.header.frame_id, *(pose.header.frame_id for pose in path.poses)} == {"odom"}
    graph.wait_until(lambda: any(round(forecast.data[0] * 1e9) == stamps_ns[0] for forecast in forecasts))
    (forecast,) = [forecast for forecast in forecasts if round(forecast.data[0] * 1e9) == stamps_ns[0]]
    rows = np.reshape(forecast.data, (STEPS, -1))
    poses = [entry.pose for entry in path.poses]
    np.testing.assert_equal([[pose.position.x, pose.position.y] for pose in poses], rows[:, 1:3])
    quaternions = rows[:, -2:] / np.linalg.norm(rows[:, -4:], axis=1, keepdims=True)
    np.testing.assert_allclose([[pose.orientation.z, pose.orientation.w] for pose in poses], quaternions)


def test_look_ahead_of_a_trajectory_driven_joint_overlays_the_later_measurement(graph, tmp_path):
    waypoints = np.random.default_rng(0).uniform(-1, 1, 21)
    trajectory = pack_trajectory(["j0"], 0.2 * np.arange(21), waypoints[:, None, None], stamp_ns=DT_NS)
    template = kr.MessageTemplate(JOINT_STATE, ["position.j0"])
    positions = [0.0]
    for command in np.interp(np.arange(199), 10 * np.arange(21), waypoints):
        positions.append(float(step_servo(positions[-1], command)))
    states = [template.pack(row * DT_NS, [position]) for row, position in enumerate(positions, start=1)]
    with kr.BagWriter(tmp_path / "bag") as bag:
        bag.add_topic("/joint_states", JOINT_STATE)
        bag.add_topic("/arm/joint_trajectory", JOINT_TRAJECTORY)
        bag.write("/arm/joint_trajectory", DT_NS, trajectory)
        for row, payload in enumerate(states, start=1):
            bag.write("/joint_states", row * DT_NS, payload)

    data = kr.read(tmp_path / "bag", inputs="joint_trajectory")
    node = start_predictor(graph, data, tmp_path, look_ahead=0.14)
    predictions = graph.collect_messages(JointState, "forecast/joint_states")
    graph.wait_until(lambda: node._optional_outputs.has_subscribers)
    graph.create_publisher(JointTrajectory, "arm/joint_trajectory").publish(trajectory)
    graph.wait_until(lambda: node._recent_messages)
    publisher = graph.create_publisher(JointState, "joint_states")
    for payload in states[:50]:
        publisher.publish(payload)
    graph.wait_until(lambda: predictions and get_stamp_ns(predictions[-1]) == 57 * DT_NS)
    assert len(predictions) >= 49
    for prediction in predictions:
        assert prediction.name == ["j0"]
        assert prediction.position[0] == pytest.approx(
            positions[get_stamp_ns(prediction) // DT_NS - 1], abs=1e-3
        )
    assert graph.wait_for_status("predictor")["plan_missing"] == "False"

    (result,) = node.set_parameters([Parameter("look_ahead", value=1.0)])
    assert "beyond the forecast's 0.2 s" in result.reason
