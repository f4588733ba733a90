"""Tests of a controller that runs on serialized messages."""

import numpy as np
import pytest
from geometry_msgs.msg import Twist
from rclpy.serialization import deserialize_message
from sensor_msgs.msg import JointState
from toy_control import create_test_wiring
from trajectory_msgs.msg import JointTrajectory

from koopman_ros.control.base import Controller
from koopman_ros.errors import KoopmanError
from koopman_ros.messages.encoder import MessageTemplate
from koopman_ros.serving.controller_runner import ControllerRunner

DT_NS = 10**7
SENSOR_NAME = "/joint_states.position.knee"
SAMPLE_TEMPLATE = MessageTemplate("sensor_msgs/msg/JointState", ["position.knee"])
TOPICS = {"joint_states": {"type": SAMPLE_TEMPLATE.msgtype}, "cmd_vel": {"type": "geometry_msgs/msg/Twist"}}
WIRING_FIELDS = {
    "dt": 0.01,
    "sensor_names": [SENSOR_NAME],
    "input_names": ["/command.position.knee"],
    "low": [-99],
    "high": [99],
    "idle_command": [7],
    "safe_command": "hold",
}


class AccumulatingController(Controller):
    """Commands the sum of all measurements, plans twice that next, and fails on a negative measurement."""

    def compute_command(self, measurement):
        self.total += measurement
        self.plan = np.array([self.total, 2 * self.total])
        return None if measurement[0] < 0 else self.total

    def reset_state(self):
        self.total = np.zeros(1)

    get_parameters = from_parameters = None


def create_controller(topics=TOPICS, rules=(), **overrides):
    sampling = {"topics": topics, "rules": dict(rules)}
    controller = AccumulatingController(create_test_wiring(**WIRING_FIELDS | overrides, sampling=sampling))
    controller.reset()
    return controller


def create_runner(deadline=1e9, mapping=None, **overrides):
    return ControllerRunner(create_controller(**overrides), deadline, mapping)


def process_samples(runner, positions_by_row, message_class=JointState):
    """Add one sample for each row index, and return the setpoint for the last."""
    for row_index, position in positions_by_row.items():
        runner.add_message("joint_states", SAMPLE_TEMPLATE.pack(row_index * DT_NS, [position]), row_index)
    return deserialize_message(runner.compute_setpoint(), message_class)


def test_sample_gets_one_setpoint_with_its_stamp_and_a_plan():
    runner = create_runner()
    setpoint = process_samples(runner, {205: 3})
    assert (setpoint.name, list(setpoint.position)) == (["knee"], [3])
    assert (setpoint.header.stamp.sec, setpoint.header.stamp.nanosec) == (2, 5 * DT_NS)
    plan = deserialize_message(runner.serialize_plan(), JointTrajectory)
    assert (plan.header.stamp, plan.joint_names) == (setpoint.header.stamp, ["knee"])
    assert [point.positions[0] for point in plan.points] == [3, 6]
    assert runner.compute_setpoint() is None


def test_whole_backlog_is_processed_and_a_stamp_discontinuity_resets_the_controller():
    runner = create_runner()
    assert process_samples(runner, {100: 1, 101: 2, 102: 4}).position[0] == 7
    assert runner.skipped_count == 2
    assert process_samples(runner, {103: 8, 900: 16, 901: 32}).position[0] == 48
    assert process_samples(runner, {50: 1}).position[0] == 1


def test_solver_failure_holds_the_last_command_and_gives_no_plan():
    runner = create_runner()
    process_samples(runner, {100: 3})
    assert process_samples(runner, {101: -1}).position[0] == 3
    assert runner.controller.failure == "the solver failed"
    assert runner.serialize_plan() is None


@pytest.mark.parametrize(("safe_command", "expected"), [("hold", 3), ("zero", 0)])
def test_missed_deadline_gives_the_safe_command(safe_command, expected):
    runner = create_runner(deadline=-1, safe_command=safe_command)
    process_samples(runner, {100: 3})
    assert process_samples(runner, {101: 5}).position[0] == expected
    assert "deadline" in runner.controller.failure


def test_setpoint_has_the_logged_message_type():
    runner = create_runner(input_names=["/cmd_vel.angular.z"])
    assert process_samples(runner, {100: 3}, Twist).angular.z == 3


def test_table_columns_are_mapped_to_topics():
    mapping = {"q": "joint_states.position.knee", "tau": "command.effort.knee"}
    runner = create_runner(mapping=mapping, sensor_names=["q"], input_names=["tau"])
    assert process_samples(runner, {100: 3}).effort[0] == 3


def test_stamp_discontinuity_does_not_change_a_held_command():
    runner = create_runner()
    assert process_samples(runner, {100: 3}).position[0] == 3
    assert process_samples(runner, {900: -1}).position[0] == 3
    assert runner.controller.failure


def test_failure_in_the_first_step_holds_the_measured_position():
    assert process_samples(create_runner(), {100: -2}).position[0] == -2
    assert process_samples(create_runner(), {100: -200}).position[0] == -200


def test_position_input_without_a_sensor_is_rejected():
    with pytest.raises(KoopmanError, match="set `initial_command`"):
        create_runner(input_names=["/command.position.hip"])


@pytest.mark.parametrize(("field", "expected"), [("position", 3), ("effort", 0)])
def test_safe_command_holds_a_column_only_if_it_is_mapped_to_a_position(field, expected):
    mapping = {"x0": "joint_states.position.knee", "u0": f"command.{field}.knee"}
    runner = create_runner(mapping=mapping, sensor_names=["x0"], input_names=["u0"], safe_command="auto")
    process_samples(runner, {100: 3})
    setpoint = deserialize_message(runner.compute_safe_setpoint("stale"), JointState)
    assert getattr(setpoint, field)[0] == expected


@pytest.mark.parametrize("max_gap", [5.0, None])
def test_slow_disturbance_is_held_and_does_not_delay_samples(max_gap):
    wind_template = MessageTemplate(SAMPLE_TEMPLATE.msgtype, ["velocity.air"])
    wind_name = "/wind.velocity.air"
    controller = create_controller(
        topics=TOPICS | {"wind": {"type": wind_template.msgtype}},
        rules={wind_name: {"period": 1.0, "gap": max_gap, "held": True}},
        sensor_names=[SENSOR_NAME, wind_name],
        disturbance_names=[wind_name],
    )
    measurements = []

    def record_measurement(measurement):
        measurements.append(measurement.tolist())
        return np.zeros(1)

    controller.compute_command = record_measurement
    runner = ControllerRunner(controller, 1e9)
    runner.add_message("wind", wind_template.pack(99 * DT_NS, [5]), 99)
    process_samples(runner, {100: 1, 101: 2})
    process_samples(runner, {102: 3})
    runner.add_message("wind", wind_template.pack(104 * DT_NS, [6]), 102)
    process_samples(runner, {103: 4, 104: 5})
    assert measurements[-4:] == [[2, 5], [3, 5], [4, 5], [5, 6]]


def test_non_finite_plan_is_not_serialized():
    runner = create_runner()
    with np.errstate(over="ignore"):
        assert process_samples(runner, {100: 1e308}).position[0] == 99
    assert runner.serialize_plan() is None


def test_angle_that_first_wraps_under_control_stays_continuous():
    runner = create_runner(rules={SENSOR_NAME: {"period": 0.01, "gap": 0.05, "may_wrap": True}})
    angles = np.array([3.0, 3.1, 3.2, 3.3])
    wrapped_angles = np.angle(np.exp(1j * angles))
    commands = [
        process_samples(runner, {100 + i: angle}).position[0] for i, angle in enumerate(wrapped_angles)
    ]
    np.testing.assert_allclose(commands, angles.cumsum())
