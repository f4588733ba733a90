"""A bag of a ros2_control robot gives a controller for that robot's own topic, with no config."""

import numpy as np
import pytest
from command_logs import (
    DT,
    DT_NS,
    FLOAT_ARRAY,
    JOINT_TRAJECTORY,
    create_runner,
    pack_trajectory,
    send_sample,
    step_servo,
    write_servo_bag,
)
from std_msgs.msg import Float64MultiArray
from trajectory_msgs.msg import JointTrajectory

import koopman_ros as kr

CONTROLLER_STATE = "control_msgs/msg/JointTrajectoryControllerState"
CONTROLLER_STATE_DEFINITION = "std_msgs/Header header\nstring[] joint_names\n" + "".join(
    f"trajectory_msgs/JointTrajectoryPoint {name}\n" for name in ("reference", "feedback", "error", "output")
)
REFERENCE_TOPIC = "reference/joint_trajectory"
POSE = [0.3, -0.2]


def write_controller_state_bag(path, joint_names=("j0", "j1")):
    fields = ["reference.positions.j0", "reference.positions.j1"]
    topic = "/arm/controller_state"
    content = {"joint_names": list(joint_names)}
    return write_servo_bag(
        path, topic, CONTROLLER_STATE, fields, definition=CONTROLLER_STATE_DEFINITION, content=content
    )


@pytest.fixture(scope="module")
def controller_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("arm")
    kr.train_controller(write_controller_state_bag(directory / "bag"), verify=False).save(
        directory / "controller"
    )
    return directory / "controller"


@pytest.fixture
def runner(controller_path):
    return create_runner(kr.load_controller(controller_path))


def simulate_arm(runner, rows, pose=POSE):
    """Return the positions (rows, joints) of servos that keep their last command."""
    positions = [np.array(pose)]
    command = pose
    for row in rows:
        if setpoint := send_sample(runner, row, positions[-1], JointTrajectory):
            command = setpoint.points[0].positions
        positions.append(step_servo(positions[-1], command))
    return np.array(positions[:-1])


def test_controller_state_gives_a_trajectory_that_starts_on_receipt(runner):
    assert runner.output_topic == "arm/joint_trajectory"
    assert runner.setpoint_encoder.message_type == JOINT_TRAJECTORY
    runner.controller.track([0.5, 0.5])
    setpoint = send_sample(runner, 0, POSE, JointTrajectory)
    assert setpoint.joint_names == ["j0", "j1"]
    assert (setpoint.header.stamp.sec, setpoint.header.stamp.nanosec) == (0, 0)
    assert [point.time_from_start.nanosec for point in setpoint.points] == [0, DT_NS]
    np.testing.assert_allclose([point.positions for point in setpoint.points], runner.controller.plan[:2])


def test_trajectory_is_followed_in_time_and_an_omitted_joint_stays(runner):
    runner.scheduler.add_message(REFERENCE_TOPIC, pack_trajectory(["j1"], [1.0], [[[0.6]]]), DT_NS)
    positions = simulate_arm(runner, range(80))
    np.testing.assert_allclose(positions[:, 0], POSE[0], atol=1e-3)
    np.testing.assert_allclose(
        positions[10:, 1], np.interp(DT * np.arange(10, 80), [0, 1], [-0.2, 0.6]), atol=0.02
    )


@pytest.mark.parametrize(
    ("payload", "reason"),
    [
        (pack_trajectory(["wrist"], [1.0], [[[0.6]]]), "untracked joints wrist"),
        (pack_trajectory(["j0"], [1.0], [[[np.nan]]]), "NaN"),
        (pack_trajectory(["j0", "j1"], [1.0], [[[0.6]]]), "needs 2 `positions`"),
        (pack_trajectory(["j0"], [], []), "at least one point"),
        (pack_trajectory(["j0"], [0.001], [[[0.6]]], stamp_ns=1), "ended"),
        (b"\0\1\0\0\7", "not a valid"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_trajectory_moves_nothing(runner, payload, reason):
    runner.scheduler.add_message(REFERENCE_TOPIC, payload, DT_NS)
    assert send_sample(runner, 0, POSE) is None
    assert reason in runner.scheduler.warning


def test_trajectory_starts_on_receipt_if_the_measurements_are_late(runner):
    runner.scheduler.add_message(REFERENCE_TOPIC, pack_trajectory(["j1"], [1.0], [[[0.6]]]), 4 * DT_NS)
    positions = simulate_arm(runner, range(40))
    assert not runner.scheduler.warning
    assert positions[28, 1] == pytest.approx(0.2, abs=0.005)


def test_gap_in_the_measurements_aborts_the_trajectory(runner):
    runner.scheduler.add_message(REFERENCE_TOPIC, pack_trajectory(["j1"], [4.0], [[[0.6]]]), DT_NS)
    pose = simulate_arm(runner, range(20))[-1]
    assert [send_sample(runner, row, pose) for row in range(150, 155)] == [None] * 5
    assert "aborted" in runner.scheduler.warning


def test_joint_that_never_moved_needs_a_value(tmp_path):
    bag = write_controller_state_bag(tmp_path / "bag", ["j0", "j1", "wrist"])
    with pytest.raises(kr.KoopmanError, match=r"not inputs: positions\.wrist"):
        kr.train_controller(bag, verify=False)
    runner = create_runner(kr.train_controller(bag, verify=False, constant_fields={"*.positions.wrist": 0.7}))
    runner.controller.track(POSE)
    setpoint = send_sample(runner, 0, POSE, JointTrajectory)
    assert setpoint.joint_names == ["j0", "j1", "wrist"]
    assert [point.positions[2] for point in setpoint.points] == [0.7, 0.7]


def test_joints_and_interface_name_describe_a_command_array(tmp_path):
    bag = write_servo_bag(tmp_path / "bag", "/arm/commands", FLOAT_ARRAY, ["data[1]", "data[0]"])
    inferred = kr.train_controller(bag, verify=False)
    configured = kr.train_controller(bag, verify=False, joints=["j1", "j0"], interface_name="position")
    assert inferred.wiring.feedback_sensors == configured.wiring.feedback_sensors
    assert inferred.describe_safe_command() == configured.describe_safe_command() == "hold"
    with pytest.raises(kr.KoopmanError, match="'joints' has 1 names, but the array has 2"):
        kr.train_controller(bag, verify=False, joints=["j1"], interface_name="position")

    runner = create_runner(kr.train_controller(bag, verify=False, interface_name="effort"))
    assert runner.controller.describe_safe_command() == "zero"
    assert send_sample(runner, 0, POSE, Float64MultiArray) is None
