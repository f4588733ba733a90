"""The tutorials' robots, driven by `controller_node` in another process, from their bags alone."""

from argparse import Namespace

import pytest
from arm import ForwardArm, TrajectoryArm, follow_trajectory
from geometry_msgs.msg import Twist
from mobile_robot import DifferentialDrive, follow_path
from simulated_robot import RobotNode, record_bag

import koopman_ros as kr

ANSWER_TIMEOUT = 60.0  # [s]
# The nodes use simulation time, but these two timeouts would still depend on the machine's load.
LONG_TIMEOUTS = {"deadline": 600.0, "max_age": 600.0}


def start_controller(graph, robot, directory, duration, **settings):
    record_bag(robot, directory / "bag", duration)
    kr.train_controller(directory / "bag", verify=False, **settings).save(directory / "controller")
    parameters = {"controller": directory / "controller", "use_sim_time": True, **LONG_TIMEOUTS}
    process = graph.start_node("controller", namespace=robot.namespace, **parameters)
    graph.wait_until(lambda: "controlling with" in process.output)
    return process


@pytest.mark.parametrize("arm_class", [TrajectoryArm, ForwardArm])
def test_arm_follows_a_trajectory_with_a_tenth_of_the_direct_error(graph, tmp_path, arm_class):
    direct_node = RobotNode(arm_class(), answer_timeout=0.0)
    direct = follow_trajectory(direct_node, Namespace(direct=True, seed=1))
    direct_node.close()

    process = start_controller(graph, arm_class(), tmp_path, duration=20.0)
    node = RobotNode(arm_class(), ANSWER_TIMEOUT)
    controlled = follow_trajectory(node, Namespace(direct=False, seed=1))
    assert controlled["rms_error"] < direct["rms_error"] / 10
    assert controlled["commands_before_reference"] == node.rejected_count == 0
    assert controlled["motion_before_reference"] < 1e-4
    assert controlled["motion_at_start"] < 1e-3

    arm = node.robot
    last_command = arm.get_command(arm.time_ns)
    command_count = len(node.commands)
    process.stop()
    node.wait_until(lambda: len(node.commands) > command_count)
    assert arm.get_command(arm.time_ns + 10**9) == pytest.approx(last_command, abs=1e-3)
    node.close()


def test_differential_drive_follows_a_path_and_stops_at_its_end(graph, tmp_path):
    start_controller(graph, DifferentialDrive(), tmp_path, duration=60.0, model={"kind": "sparse"})
    node = RobotNode(DifferentialDrive(), ANSWER_TIMEOUT, real_time_factor=10.0)
    results = follow_path(node)
    assert results["commands_before_reference"] == node.rejected_count == 0
    assert results["rms_distance"] < 0.02
    assert results["peak_distance"] < 0.1
    assert results["goal_distance"] < 0.05
    assert node.commands[-1].twist == Twist()
    assert results["final_speed"] < 0.01
    node.close()
