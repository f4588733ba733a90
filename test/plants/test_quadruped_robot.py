"""The quadruped's physics and measurements."""

import fnmatch
from contextlib import ExitStack, closing

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from koopman_ros.errors import KoopmanError
from koopman_ros.plants import load_config
from koopman_ros.plants.quadruped.config import EpisodeConditions, GaitCommand
from koopman_ros.plants.quadruped.gait import GaitDriver
from koopman_ros.plants.quadruped.robot import Quadruped

CONFIG = load_config("quadruped")


@pytest.fixture
def create_robot():
    with ExitStack() as stack:
        yield lambda **conditions: stack.enter_context(
            closing(Quadruped(CONFIG.robot, EpisodeConditions(**conditions)))
        )


def hold_stance(robot, steps=150):
    for _ in range(steps):
        robot.step(robot.get_idle_setpoint())


def select_channels(robot, pattern, measurements=None):
    indices = [robot.channels.index(name) for name in fnmatch.filter(robot.channels, pattern)]
    return (robot.measure() if measurements is None else measurements)[..., indices]


def test_contact_forces_equal_the_weight_including_added_payload(create_robot):
    robot = create_robot(payload=1.0)
    hold_stance(robot)
    assert select_channels(robot, "contacts.*").sum() == pytest.approx(13 * 9.81, rel=0.01)
    specific_force = select_channels(robot, "imu.linear_acceleration.*")
    assert np.linalg.norm(specific_force) == pytest.approx(9.81, rel=0.01)
    robot.add_payload(4.0)
    hold_stance(robot)
    assert select_channels(robot, "contacts.*").sum() == pytest.approx(17 * 9.81, rel=0.01)


def test_ground_penetration_equals_force_over_stiffness(create_robot):
    robot = create_robot(ground_stiffness=5000.0)
    hold_stance(robot)
    expected = -select_channels(robot, "contacts.*") / 5000
    np.testing.assert_allclose(robot.world.compute_foot_clearances(), expected, rtol=0.05)


def test_sliding_distance_after_a_push_matches_coulomb_friction(create_robot):
    robot = create_robot(friction=0.1)
    hold_stance(robot)
    robot.push(0.0, 1.0)
    hold_stance(robot)
    assert robot.position[1] == pytest.approx(1 / (2 * 0.1 * 9.81), rel=0.1)


def test_effort_follows_the_pd_law_scaled_by_motor_strength(create_robot):
    robot = create_robot()
    robot.weaken("FL_calf_joint", 0.5)
    hold_stance(robot, 300)
    errors = robot.get_idle_setpoint() - select_channels(robot, "joint_states.position.*")
    strengths = np.where(np.array(robot.actuators) == "FL_calf_joint", 0.5, 1)
    efforts = select_channels(robot, "joint_states.effort.*")
    np.testing.assert_allclose(efforts, 120 * strengths * errors, atol=0.05)
    with pytest.raises(KoopmanError, match="did you mean"):
        robot.weaken("FL_calf", 0.5)


def test_setpoints_and_torques_saturate(create_robot):
    robot = create_robot()
    np.testing.assert_array_equal(robot.step(np.full(12, 9.0)), robot.legs.upper_limits)
    assert abs(select_channels(robot, "joint_states.effort.*")).max() == pytest.approx(33.5)


def test_body_channels_match_finite_differences_of_the_pose():
    # With one physics step per sample, Bullet's semi-implicit Euler method makes the differences exact.
    robot_config = load_config("quadruped", {"robot": {"dt": 0.002, "substeps": 1}}).robot
    driver = GaitDriver(robot_config, CONFIG.gaits, GaitCommand(gait="walk", velocity=(0.4, 0, 0.8)))
    with closing(Quadruped(robot_config)) as robot:
        measurements = np.empty((2000, len(robot.channels)))
        for k in range(len(measurements)):
            measurements[k] = robot.measure()
            robot.step(driver.advance())
    rotations = Rotation.from_quat(select_channels(robot, "imu.orientation.*", measurements))
    positions = select_channels(robot, "odom.pose.pose.position.*", measurements)
    velocities = select_channels(robot, "odom.twist.twist.linear.*", measurements)
    angular_velocities = select_channels(robot, "imu.angular_velocity.*", measurements)
    accelerations = select_channels(robot, "imu.linear_acceleration.*", measurements)
    tilts = select_channels(robot, "tilt.*", measurements)
    assert rotations.magnitude().max() > 2

    np.testing.assert_allclose(tilts, rotations.as_euler("xyz")[:, :2], atol=1e-6)
    displacements = rotations[1:].inv().apply(np.diff(positions, axis=0))
    np.testing.assert_allclose(displacements / robot.dt, velocities[1:], atol=1e-3)
    rotation_increments = (rotations[:-1].inv() * rotations[1:]).as_rotvec()
    np.testing.assert_allclose(rotation_increments / robot.dt, angular_velocities[1:], atol=1e-3)
    specific_forces = np.diff(rotations.apply(velocities), axis=0) / robot.dt + [0, 0, 9.81]
    np.testing.assert_allclose(accelerations[1:], rotations[1:].inv().apply(specific_forces), atol=1e-3)


def test_gui_requires_a_display(monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    with pytest.raises(KoopmanError, match="display"):
        Quadruped(CONFIG.robot, gui=True)
