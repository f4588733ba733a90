"""A logged JointTrajectory is read as the command that `joint_trajectory_controller` interpolates from it."""

import numpy as np
import pytest
from command_logs import DT_NS, JOINT_STATE, JOINT_TRAJECTORY, pack_trajectory
from scipy.interpolate import BPoly

import koopman_ros as kr

TOPIC = "/arm_controller/joint_trajectory"
MEASURED_POSITIONS = [0.25, -0.5]
START_NS = 10 * 10**9  # of the stamp clock


def write_bag(path, payloads_by_row, clock_rate=1.0):
    """Write 4 s of joint states. The receive clock has another origin, and runs at 1 / `clock_rate`."""
    template = kr.MessageTemplate(JOINT_STATE, ["position.hip", "position.knee"])
    gripper_template = kr.MessageTemplate(JOINT_STATE, ["position.finger"])
    with kr.BagWriter(path) as bag:
        bag.add_topic("/joint_states", JOINT_STATE)
        bag.add_topic(TOPIC, JOINT_TRAJECTORY)
        for row in range(200):
            received_ns = 10**18 + round(row * DT_NS / clock_rate)
            stamp_ns = START_NS + row * DT_NS
            if row in payloads_by_row:
                bag.write(TOPIC, received_ns, payloads_by_row[row])
            bag.write("/joint_states", received_ns, template.pack(stamp_ns, MEASURED_POSITIONS))
            bag.write("/joint_states", received_ns, gripper_template.pack(stamp_ns, [0.0]))
    return path


def read_commands(bag):
    data = kr.read(bag, states=["*position.hip", "*position.knee"], inputs=[TOPIC])
    assert data.input_names == [f"{TOPIC}.positions.hip", f"{TOPIC}.positions.knee"]
    (episode,) = data.episodes
    return episode.time - START_NS / 1e9, episode.inputs, data


@pytest.mark.parametrize("clock_rate", [1.0, 0.25])
@pytest.mark.parametrize("order", [1, 2, 3], ids=["linear", "cubic", "quintic"])
def test_spline_starts_at_the_measured_pose_on_receipt(tmp_path, order, clock_rate):
    values = np.random.default_rng(order).uniform(-1, 1, (3, order, 2))
    payload = pack_trajectory(["hip", "knee"], [0.5, 1.2, 2.0], values)
    times, commands, _ = read_commands(write_bag(tmp_path / "bag", {50: payload}, clock_rate))

    initial_state = np.vstack([MEASURED_POSITIONS, np.zeros((order - 1, 2))])
    spline = BPoly.from_derivatives([1.0, 1.5, 2.2, 3.0], np.array([initial_state, *values]))
    assert times[0] == pytest.approx(1.0)
    np.testing.assert_allclose(commands, spline(times.clip(max=3.0)), atol=1e-9)


def test_later_trajectory_replaces_its_joints_at_its_stamp_and_invalid_ones_are_dropped(tmp_path):
    payloads = {
        0: pack_trajectory(["hip", "knee"], [0.0, 4.0], [[[0, 0]], [[4, -4]]]),
        50: pack_trajectory(["knee"], [1.0], [[[1]]], START_NS + 2 * 10**9),
        60: pack_trajectory(["hip"], [0.1], [[[9]]], START_NS),
        70: pack_trajectory(["hip"], [0.2, 0.1], [[[9]], [[9]]]),
    }
    times, commands, data = read_commands(write_bag(tmp_path / "bag", payloads))
    np.testing.assert_allclose(commands[:, 0], times, atol=1e-9)
    np.testing.assert_allclose(commands[:, 1], np.interp(times, [0, 2, 3], [0, -2, 1]), atol=1e-9)
    assert any(f"Dropped 2 messages of {TOPIC}" in note for note in data.notes)


def test_raw_points_are_read_if_a_pattern_or_a_model_names_them(tmp_path):
    payloads = {row: pack_trajectory(["hip"], [0.5], [[[row]]]) for row in range(200)}
    bag = write_bag(tmp_path / "bag", payloads)
    data = kr.read(bag, states=["*position.hip"], inputs=[f"{TOPIC}.points[0].positions"])
    assert data.input_names == [f"{TOPIC}.points[0].positions.hip"]
    assert kr.read_like(bag, data).episodes[0].inputs[-1] == [199]
