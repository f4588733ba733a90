"""MPC in the controller node: its references, its plan, and the example that closes a loop over topics."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from geometry_msgs.msg import Twist, Vector3
from node_controllers import LONG_TIMEOUTS, SPEED_CHANNEL, create_speed_controller_node
from rclpy.parameter import Parameter
from sensor_msgs.msg import JointState
from std_msgs.msg import Float64MultiArray
from trajectory_msgs.msg import JointTrajectory

import koopman_ros as kr
from koopman_ros.nodes.controller import ControllerNode
from koopman_ros.nodes.msd import MsdNode


def test_reference_parameter_is_tracked_and_each_plan_starts_with_the_command(graph, tmp_path):
    settings = {"episodes": 2, "model": {"kind": "linear", "history": 1}, "verify": False}
    kr.train_controller("msd", config=settings).save(tmp_path / "controller")
    states, commands = (graph.collect_messages(JointState, topic) for topic in ("joint_states", "command"))
    plans = graph.collect_messages(JointTrajectory, "plan")
    reference = "joint_states.position.mass_25=0.3"
    node = graph.add_node(
        ControllerNode({"controller": str(tmp_path / "controller"), "reference": reference} | LONG_TIMEOUTS)
    )
    sweep = {"episodes": 1, "duration": 15.0, "real_time_factor": 0.0, "driver": "topic", "timeout": 60.0}
    graph.add_node(MsdNode(sweep))
    graph.wait_until(lambda: len(commands) == len(plans) == 150)
    assert states[-1].position[-1] == pytest.approx(0.3, abs=1e-3)
    assert [plan.points[0].effort[0] for plan in plans] == [command.effort[0] for command in commands]
    assert plans[0].points[40].effort[0] == pytest.approx(commands[40].effort[0], abs=0.1)

    assert node.set_parameters([Parameter("reference", value="*mass_25=-0.1")])[0].successful
    for invalid_reference in ("*mass_3=1", "*mass_25=far", "0.2"):
        assert not node.set_parameters([Parameter("reference", value=invalid_reference)])[0].successful
    assert node.controller.reference.tolist() == [[-0.1]]


def test_expired_cmd_vel_sets_zero_velocity(graph, tmp_path):
    node = graph.add_node(create_speed_controller_node(tmp_path, cmd_vel_timeout=0.2))
    assert node.controller.reference.tolist() == [[1.0]]
    graph.create_publisher(Twist, "cmd_vel").publish(Twist(linear=Vector3(x=0.7)))
    graph.wait_until(lambda: "timed out" in node._reference_input.warning)
    assert node.controller.reference.tolist() == [[0.0]]


def test_reference_topics_are_tracked_and_invalid_messages_ignored(graph, tmp_path):
    node = graph.add_node(create_speed_controller_node(tmp_path, cmd_vel_timeout=0.0))
    graph.create_publisher(Twist, "cmd_vel").publish(Twist(linear=Vector3(x=0.7), angular=Vector3(x=0.2)))
    graph.wait_until(lambda: node.controller.reference.tolist() == [[0.7]])
    publisher = graph.create_publisher(Float64MultiArray, "reference")
    publisher.publish(Float64MultiArray(data=[0.5, 0.6]))
    graph.wait_until(lambda: node.controller.reference.tolist() == [[0.5], [0.6]])
    publisher.publish(Float64MultiArray(data=[np.nan]))
    graph.wait_until(lambda: "finite" in node._reference_input.warning)
    assert graph.wait_for_status("controller")[SPEED_CHANNEL] == "0.6"


def test_pendulum_example_reaches_its_targets(graph, tmp_path):
    example = graph.start_process(
        [sys.executable, Path(__file__).parents[2] / "examples/own_plant.py", tmp_path]
    )
    graph.wait_until(lambda: example.poll() == 0)
    result = json.loads(example.output.splitlines()[-1])
    assert result["held"] == pytest.approx(result["targets"], abs=0.003)
    assert result["peak_torque"] <= 4 and result["peak_speed"] == pytest.approx(1.5, rel=0.05)
