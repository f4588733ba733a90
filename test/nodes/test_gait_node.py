import json

import numpy as np
import pytest
from geometry_msgs.msg import Twist, Vector3
from nav_msgs.msg import Odometry
from rclpy.parameter import Parameter
from rclpy.qos import qos_profile_sensor_data
from rclpy.time import Time
from sensor_msgs.msg import JointState
from std_msgs.msg import Header, String
from toy_control import create_building_controller
from trajectory_msgs.msg import JointTrajectory

from koopman_ros.errors import KoopmanError
from koopman_ros.nodes.controller import ControllerNode
from koopman_ros.nodes.gait import GaitNode
from koopman_ros.nodes.quadruped import QuadrupedNode
from koopman_ros.nodes.support.qos import EPISODE_QOS
from koopman_ros.plants import load_config
from koopman_ros.plants.quadruped.config import GaitCommand
from koopman_ros.plants.quadruped.gait import GaitDriver

CONFIG = load_config("quadruped")


def create_sample(milliseconds):
    return JointState(header=Header(stamp=Time(nanoseconds=milliseconds * 10**6).to_msg()))


def compute_expected_plan(**command_fields):
    return GaitDriver(CONFIG.robot, CONFIG.gaits, GaitCommand(**command_fields)).plan(200)


def test_cmd_vel_and_the_gait_parameter_steer_the_robot(graph):
    poses = graph.collect_messages(Odometry, "odom")
    commands = graph.collect_messages(JointState, "command")
    plans = graph.collect_messages(JointTrajectory, "plan")
    gait = graph.add_node(GaitNode({"plan_steps": 5, "cmd_vel_timeout": 0.0}))
    cmd_vel = graph.create_publisher(Twist, "cmd_vel")
    plant = graph.add_node(QuadrupedNode({"real_time_factor": 0, "gait": "stand", "timeout": 100.0}))
    graph.wait_until(lambda: len(poses) > 20)

    assert not gait.set_parameters([Parameter("gait", value="gallop")])[0].successful
    assert gait.set_parameters([Parameter("gait", value="trot")])[0].successful
    cmd_vel.publish(Twist(linear=Vector3(y=0.3)))
    cmd_vel.publish(Twist(linear=Vector3(x=float("nan"))))
    graph.wait_until(lambda: gait.runner.driver.command.velocity == (0, 0.3, 0))
    start = plant.episode.sample_count + 200
    graph.wait_until(lambda: min(len(poses), len(commands), len(plans)) > start + 200)
    lateral_speeds = [pose.twist.twist.linear.y for pose in poses[start : start + 200]]
    assert np.mean(lateral_speeds) == pytest.approx(0.3, rel=0.25)
    assert plant.missed_count == 0
    for plan, command in zip(plans, commands, strict=False):
        assert (plan.header.stamp, plan.points[0].positions) == (command.header.stamp, command.position)
    assert [point.positions for point in plans[start].points] == [
        command.position for command in commands[start : start + 5]
    ]


def test_velocity_is_zero_after_the_cmd_vel_timeout(graph):
    gait = graph.add_node(GaitNode({"follow_episodes": False, "gait": "trot", "cmd_vel_timeout": 0.2}))
    cmd_vel = graph.create_publisher(Twist, "cmd_vel")
    states = graph.create_publisher(JointState, "joint_states")
    for _ in range(2):
        cmd_vel.publish(Twist(linear=Vector3(x=0.3)))
        graph.wait_until(lambda: gait.runner.driver.command.velocity == (0.3, 0, 0))
        graph.wait_until(
            lambda: states.publish(create_sample(5000)) or gait.runner.driver.command.velocity == (0, 0, 0)
        )


def test_gait_is_clocked_by_the_stamps_of_a_best_effort_driver(graph):
    setpoints = graph.collect_messages(JointState, "setpoint")
    graph.add_node(GaitNode({"follow_episodes": False, "gait": "walk"}))
    states = graph.create_publisher(JointState, "joint_states", qos_profile_sensor_data)
    graph.wait_until(lambda: states.publish(create_sample(5000)) or setpoints)
    # A sample within one period of the last, a late sample, and a backward clock jump.
    for stamps in [(5002, 5011), (5600,), (100, 110)]:
        count = len(setpoints)
        for stamp in stamps:
            states.publish(create_sample(stamp))
        graph.wait_until(lambda count=count: len(setpoints) > count)
    np.testing.assert_array_equal(
        [setpoint.position for setpoint in setpoints], compute_expected_plan(gait="walk")[[0, 1, 60, 62]]
    )


def test_sample_that_precedes_its_announcement_is_deferred(graph):
    setpoints = graph.collect_messages(JointState, "setpoint")
    graph.add_node(GaitNode())
    states = graph.create_publisher(JointState, "joint_states")
    episodes = graph.create_publisher(String, "episode", EPISODE_QOS)
    for second, gait in [(1000, "pace"), (2000, "bound")]:
        setpoints.clear()
        states.publish(create_sample(second * 1000))
        graph.wait_for_status("gait", lambda status: "waiting for an episode" in status["message"])
        assert not setpoints
        command_fields = {"gait": gait, "noise": 0.1, "noise_seed": second}
        settings = CONFIG.model_dump(mode="json") | {"motion": command_fields}
        episodes.publish(String(data=json.dumps({"start_ns": second * 10**9, "settings": settings})))
        graph.wait_until(lambda: setpoints)
        np.testing.assert_array_equal(setpoints[0].position, compute_expected_plan(**command_fields)[0])

    episodes.publish(String(data="lap 3"))
    assert graph.wait_for_status("gait", lambda status: "cannot follow" in status["message"])


def test_controller_is_rejected_while_the_gait_node_holds_the_setpoint_lock(graph, tmp_path):
    create_building_controller().save(tmp_path / "controller")
    setpoints = graph.collect_messages(JointState, "setpoint")
    gait = graph.add_node(GaitNode({"follow_episodes": False}))
    controller = graph.start_node("controller", controller=tmp_path / "controller")
    graph.wait_until(lambda: controller.poll() is not None or "controlling with" in controller.output)
    assert "controlling with" not in controller.output
    assert "/gait already publishes commands on /setpoint" in controller.expect_error()

    states = graph.create_publisher(JointState, "joint_states")
    graph.wait_until(lambda: states.publish(create_sample(5000)) or setpoints)
    graph.remove_node(gait)
    graph.add_node(ControllerNode({"controller": str(tmp_path / "controller")}))


def test_gait_node_is_rejected_while_a_controller_holds_the_setpoint_lock(graph, tmp_path):
    create_building_controller().save(tmp_path / "controller")
    graph.add_node(ControllerNode({"controller": str(tmp_path / "controller")}))
    assert "/controller already publishes commands on /setpoint" in graph.start_node("gait").expect_error()
    graph.add_node(GaitNode(namespace="other"))


def test_gait_node_that_fails_to_start_releases_the_setpoint_lock(graph):
    with pytest.raises(KoopmanError, match="gallop") as failure:
        GaitNode({"gait": "gallop"})
    graph.add_node(GaitNode())
    assert failure.traceback  # keeps the failed node alive, so that garbage collection cannot release it
