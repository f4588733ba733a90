"""A position-controlled robot starts from its measured pose, and stays there until it has a reference."""

import numpy as np
import pytest
from command_logs import (
    DT,
    FLOAT_ARRAY,
    JOINT_STATE,
    create_runner,
    design_servo_controller,
    send_sample,
    step_servo,
    write_servo_bag,
)
from std_msgs.msg import Float64MultiArray

import koopman_ros as kr

POSE = [-0.7, 0.2]


def create_arm_runner(tmp_path, kind="mpc"):
    """Create a runner whose command array is in reverse joint order, so that pairing by index would fail."""
    bag = write_servo_bag(tmp_path / "bag", "/commands", FLOAT_ARRAY, ["data[1]", "data[0]"])
    settings = {"kind": kind, "safe_command": "hold", "rate_limits": {"*": 1.0}}
    design_servo_controller(bag, ["commands.data"], **settings).save(tmp_path / "controller")
    return create_runner(kr.load_controller(tmp_path / "controller"))


def simulate_arm(runner, pose, rows):
    """Return the commands (rows, joints), in the order of the joints."""
    position = np.array(pose)
    commands = []
    for row in rows:
        commands.append(send_sample(runner, row, position, Float64MultiArray).data[::-1])
        position = step_servo(position, commands[-1])
        assert not runner.controller.failure
    return np.array(commands)


@pytest.mark.parametrize("kind", ["mpc", "lqr"])
@pytest.mark.parametrize("pose", [POSE, [-1.6, 1.9]], ids=["inside_limits", "outside_limits"])
def test_array_commands_ramp_from_measured_pose(tmp_path, kind, pose):
    runner = create_arm_runner(tmp_path, kind)
    runner.controller.track([0.5, 0.5])
    commands = simulate_arm(runner, pose, range(150))
    assert np.abs(np.diff([pose, *commands], axis=0)).max() == pytest.approx(1.0 * DT)
    assert commands[-1] == pytest.approx([0.5, 0.5], abs=1e-3)


def test_nothing_is_published_to_a_forward_controller_until_a_reference_is_set(tmp_path):
    runner = create_arm_runner(tmp_path)
    assert [send_sample(runner, row, POSE) for row in range(50)] == [None] * 50
    assert runner.compute_safe_setpoint("stale") is None
    runner.controller.track({"*j0": 0.1})
    assert simulate_arm(runner, POSE, range(50, 150))[-1] == pytest.approx([0.1, POSE[1]], abs=1e-3)


def test_joint_without_reference_holds_its_position(tmp_path):
    runner = create_arm_runner(tmp_path)
    runner.controller.track({"*j0": 0.1})
    assert simulate_arm(runner, POSE, range(100))[-1] == pytest.approx([0.1, POSE[1]], abs=1e-3)


def test_no_setpoint_is_published_before_a_plausible_measurement(tmp_path):
    bag = write_servo_bag(tmp_path / "bag", "/command", JOINT_STATE, ["position.j0"])
    runner = create_runner(design_servo_controller(bag, ["command.position"]))
    assert send_sample(runner, 0, [999.0]) is None
    assert runner.compute_safe_setpoint("stale") is None
    assert send_sample(runner, 1, [-0.4]).position[0] == -0.4


def test_effort_controlled_joint_tracks_configured_reference(tmp_path):
    bag = write_servo_bag(tmp_path / "bag", "/command", JOINT_STATE, ["effort.j0"])
    runner = create_runner(design_servo_controller(bag, ["command.effort"]))
    assert send_sample(runner, 0, [0.0]).effort[0] > 0.4
