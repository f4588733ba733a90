"""The safe command derives from the message type and field, or from a setting."""

import numpy as np
import pytest
from command_logs import (
    JOINT_STATE,
    TWIST,
    create_runner,
    design_servo_controller,
    send_sample,
    write_servo_bag,
)
from geometry_msgs.msg import Twist
from rclpy.serialization import deserialize_message
from toy_control import create_random_policy, create_test_wiring

import koopman_ros as kr
from koopman_ros.control.neural import NeuralController
from koopman_ros.io.container import write_container

SENSOR = "/joint_states.position.j0"
FORMAT_1_KEYS = ["dt", "sensor_names", "input_names", "low", "high", "idle", "safe_command", "sampling"]


def create_controller(input_names, message_type=None, safe_command="auto"):
    topics = {input_names[0].partition(".")[0][1:]: {"type": message_type}} if message_type else {}
    sampling = {"namespace": "", "topics": topics | {"joint_states": {"type": JOINT_STATE}}}
    ones = np.ones(len(input_names))
    low = (-9 * ones).tolist()
    high = (9 * ones).tolist()
    idle_command = (0 * ones).tolist()
    wiring = create_test_wiring(
        0.02, [SENSOR], input_names, low, high, idle_command, safe_command, sampling=sampling
    )
    return NeuralController(wiring, create_random_policy(1, len(input_names)))


def load_as_format_1(controller, path):
    wiring = {name: controller.wiring.to_json()[name] for name in FORMAT_1_KEYS}
    metadata, arrays = controller.get_parameters()
    write_container(
        path,
        "controller",
        1,
        {"kind": controller.kind, "wiring": wiring, "info": {}, "parts": metadata},
        arrays,
    )
    return kr.load_controller(path)


@pytest.mark.parametrize("kind", ["mpc", "lqr"])
def test_safe_zero_is_not_clipped_and_rate_limit_applies_on_recovery(tmp_path, kind):
    bag = write_servo_bag(tmp_path / "bag", "/cmd_vel", TWIST, ["linear.x"], low=0.2)
    runner = create_runner(
        design_servo_controller(bag, ["cmd_vel.linear.x"], kind=kind, rate_limits={"*": 1.0})
    )
    send_sample(runner, 0, [0.0], Twist)
    assert deserialize_message(runner.compute_safe_setpoint("stale"), Twist).linear.x == 0

    speeds = [send_sample(runner, row, [0.0], Twist).linear.x for row in range(1, 4)]
    assert speeds == pytest.approx([0.02, 0.04, 0.06])
    assert not runner.controller.failure


@pytest.mark.parametrize(
    ("name", "message_type", "is_held"),
    [
        ("/pose_controller/cmd.linear.x", TWIST, False),
        ("/position/cmd.twist.angular.z", "geometry_msgs/msg/TwistStamped", False),
        ("/pose_controller/target.force.z", "geometry_msgs/msg/Wrench", False),
        ("/positioner/command.effort.q1", JOINT_STATE, False),
        ("/torque/command.position.force_sensor", JOINT_STATE, True),
        ("/speed/goal.x", "geometry_msgs/msg/Pose2D", True),
        ("/goal.pose.orientation.w", "geometry_msgs/msg/PoseStamped", True),
        ("/arm.points[0].positions.knee", "trajectory_msgs/msg/JointTrajectory", True),
        ("/angle.points[0].accelerations[1]", "trajectory_msgs/msg/JointTrajectory", False),
    ],
)
def test_message_type_and_field_determine_safe_command(tmp_path, name, message_type, is_held):
    created = create_controller([name], message_type)
    for controller in (created, load_as_format_1(created, tmp_path / "controller")):
        (command,) = controller.command([1.0])
        assert command != 0
        assert controller.apply_safe_command("stale")[0] == (command if is_held else 0)


@pytest.mark.parametrize("topic", ["/arm_controller/commands", "/forward_position_controller/commands"])
def test_untyped_command_requires_safe_command_setting(tmp_path, topic):
    bag = write_servo_bag(tmp_path / "bag", topic, "std_msgs/msg/Float64", ["data"])
    with pytest.raises(kr.KoopmanError, match=r"could not run this design.*set `safe_command`"):
        design_servo_controller(bag, ["commands.data"])
    controller = design_servo_controller(bag, ["commands.data"], publish=False)
    with pytest.raises(kr.KoopmanError, match=r"safe command of .*data.*set `safe_command`"):
        create_runner(controller)
    assert any("set `safe_command`" in note for note in controller.info["notes"])
    with pytest.raises(kr.KoopmanError, match=r"not finite.*set `safe_command`"):
        controller.command([np.nan])


@pytest.mark.parametrize(("topic", "is_held"), [("/arm/commands", False), ("/position/commands", True)])
def test_format_1_safe_command_applies_offline_but_is_not_published(tmp_path, topic, is_held):
    controller = load_as_format_1(
        create_controller([f"{topic}.data"], "std_msgs/msg/Float64"), tmp_path / "a"
    )
    controller.save(tmp_path / "b")
    for loaded in (controller, kr.load_controller(tmp_path / "b")):
        (command,) = loaded.command([1.0])
        assert loaded.command([np.nan])[0] == (command if is_held else 0)
        with pytest.raises(kr.KoopmanError, match="set `safe_command`"):
            create_runner(loaded)


def test_position_input_is_held_and_velocity_input_is_zeroed():
    controller = create_controller(["/cmd.position.arm", "/cmd.velocity.wheel"], JOINT_STATE)
    command = controller.command([1.0])
    assert command.all()
    assert controller.apply_safe_command("stale").tolist() == [command[0], 0]
    assert (
        controller.describe_safe_command() == "hold for /cmd.position.arm, and zero for /cmd.velocity.wheel"
    )


def test_safe_command_setting_applies_per_input():
    controller = create_controller(["a", "b", "c"], safe_command={"*": "zero", "a": "hold", "c": 1500})
    command = controller.command([1.0])
    assert controller.apply_safe_command("stale").tolist() == [command[0], 0, 1500]
    with pytest.raises(kr.KoopmanError, match="'d' in `safe_command` matches no input"):
        create_controller(["a"], safe_command={"d": "hold"}).apply_safe_command("stale")
