"""Resampling JointTrajectory plans to the inputs of a model."""

import numpy as np
import pytest

from koopman_ros.data.plans import JOINT_TRAJECTORY_TYPE, PlanBuffer, pack_plan
from koopman_ros.errors import KoopmanError
from koopman_ros.messages.encoder import MessageTemplate

MS = 1_000_000
CHANNEL_PATHS = {
    "/r/command.position.a": ("command", "position.a"),
    "/r/command.effort.b": ("command", "effort.b"),
}
HELD_INPUTS = np.array([-1.0, -2.0])


def make_plan(stamp_ms, offsets_ms, values, joints=("b", "other", "a"), time_error_ns=0):
    """Serialize a plan in which the position of joint a is `values`, and the effort of b ten times that."""
    points = [
        {
            "time_from_start": dict(
                zip(("sec", "nanosec"), divmod(offset * MS + time_error_ns, 10**9), strict=True)
            ),
            "positions": [value if joint == "a" else 0.5 for joint in joints],
            "effort": [10 * value if joint == "b" else 0.5 for joint in joints],
        }
        for offset, value in zip(offsets_ms, values, strict=True)
    ]
    return MessageTemplate(
        JOINT_TRAJECTORY_TYPE, content={"joint_names": list(joints), "points": points}
    ).pack(stamp_ms * MS)


def sample_plans(*payloads, now_ms=1000, steps=6, receipt_ms=None):
    buffer = PlanBuffer(CHANNEL_PATHS, 0.01)
    for payload in payloads:
        buffer.add_plan(payload, receipt_ms and receipt_ms * MS)
    return buffer.sample_inputs(now_ms * MS, steps, HELD_INPUTS)


@pytest.mark.parametrize("time_error_ns", [0, 1, -1])
def test_joints_are_matched_by_name_and_a_short_plan_shortens_the_horizon(time_error_ns):
    inputs = sample_plans(make_plan(990, [0, 10, 20, 30], [1, 2, 3, 4], time_error_ns=time_error_ns))
    assert inputs.tolist() == [[2, 20], [3, 30], [4, 40]]


def test_points_are_resampled_with_a_zero_order_hold():
    assert sample_plans(make_plan(1000, [0, 25, 2000], [1, 2, 3]))[:, 0].tolist() == [1, 1, 1, 2, 2, 2]
    assert sample_plans(make_plan(1000, range(0, 24, 4), range(6)))[:, 0].tolist() == [0, 2, 5]


def test_zero_stamp_means_the_receive_time():
    assert sample_plans(make_plan(0, [0, 10, 20], [1, 2, 3]), receipt_ms=990)[:, 0].tolist() == [2, 3]
    assert sample_plans(make_plan(0, [0, 10, 20], [1, 2, 3]))[:, 0].tolist() == [1, 2, 3]


def test_newest_plan_applies_from_its_first_point():
    old = make_plan(1010, range(0, 100, 10), range(10))
    new = make_plan(1020, [10, 20], [50, 60], joints=("a", "b"))
    assert sample_plans(old, new)[:, 0].tolist() == [-1, 0, 1, 50, 60]


def test_clock_reset_discards_earlier_plans():
    buffer = PlanBuffer(CHANNEL_PATHS, 0.01)
    buffer.add_plan(make_plan(1020, [0, 10], [1, 2]), None)
    buffer.handle_clock_reset(500 * MS)
    with pytest.raises(KoopmanError, match="no plan"):
        buffer.sample_inputs(1020 * MS, 5, HELD_INPUTS)


def test_any_channel_can_be_planned_under_its_own_name():
    buffer = PlanBuffer({"/r/cmd_vel.linear.x": ("cmd_vel", "linear.x")}, 0.01)
    for name, values in (("/r/cmd_vel.linear.x", [[1.0], [2.0]]), ("cmd_vel.linear.x", [[3.0]])):
        buffer.add_plan(pack_plan([name], 0.01, 10**9, np.array(values)), None)
        assert buffer.sample_inputs(10**9, 5, np.zeros(1)).tolist() == values


@pytest.mark.parametrize(
    ("newest", "expected_message"),
    [
        (make_plan(900, [0, 10], [1, 2]), "does not cover"),
        (make_plan(5000, [0, 10], [1, 2]), "does not cover"),
        (make_plan(1000, [], []), "does not cover"),
        (make_plan(1000, [10, 0], [1, 2]), "out of order"),
        (make_plan(1000, [0], [1], joints=("a",)), "give `effort` for the joint 'b'"),
        (make_plan(1000, [0], [1])[:-9], "too short"),
    ],
)
def test_invalid_plan_raises_instead_of_restoring_the_previous_plan(newest, expected_message):
    with pytest.raises(KoopmanError, match=expected_message):
        sample_plans(make_plan(1000, [0, 100], [1, 2]), newest)


@pytest.mark.parametrize(
    "malformed",
    [
        make_plan(1000, [10, 0], [1, 2]),
        make_plan(1000, [0], [1], joints=("a",)),
        make_plan(1000, [0], [1])[:-9],
        make_plan(1000, [0], [np.nan]),
    ],
    ids=["out of order", "missing joint", "truncated", "NaN"],
)
def test_malformed_plan_does_not_block_a_later_valid_plan(malformed):
    valid = make_plan(1020, [0, 10], [50, 60])
    assert sample_plans(malformed, valid)[:, 0].tolist() == [-1, -1, 50, 60]
    assert sample_plans(make_plan(1000, [0, 10], [3, 4]), malformed, valid)[:, 0].tolist() == [3, 4, 50, 60]
