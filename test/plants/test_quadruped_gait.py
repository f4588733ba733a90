"""The gait generator's setpoints, without physics."""

import numpy as np
import pytest

from koopman_ros.errors import KoopmanError
from koopman_ros.plants import load_config
from koopman_ros.plants.quadruped.config import GaitCommand
from koopman_ros.plants.quadruped.gait import GaitDriver

CONFIG = load_config("quadruped")


def create_driver(gait="trot", **command_fields):
    return GaitDriver(CONFIG.robot, CONFIG.gaits, GaitCommand(gait=gait, **command_fields))


def generate_setpoints(driver, steps):
    return np.array([driver.advance() for _ in range(steps)])


def compute_max_second_difference(setpoints):
    return abs(np.diff(setpoints, 2, axis=0)).max()


def test_plan_equals_the_subsequent_setpoints_including_noise():
    driver = create_driver(velocity=(0.3, 0, 0), noise=0.02)
    for velocity in [(0.3, 0, 0), (0, 0.2, 0.5)]:
        driver.steer(velocity=velocity)
        np.testing.assert_array_equal(driver.plan(333), generate_setpoints(driver, 333))


def test_planning_does_not_change_the_setpoints():
    planning_driver = create_driver(noise=0.02)
    reference_driver = create_driver(noise=0.02)
    for _ in range(300):
        planning_driver.plan(170)
        np.testing.assert_array_equal(planning_driver.advance(), reference_driver.advance())


def test_noise_has_the_configured_standard_deviation_and_depends_on_the_seed():
    noise_free = create_driver("stand").plan(5000)
    first_noise = create_driver("stand", noise=0.02, noise_seed=1).plan(5000) - noise_free
    second_noise = create_driver("stand", noise=0.02, noise_seed=2).plan(5000) - noise_free
    assert first_noise.std() == pytest.approx(0.02, rel=0.03)
    assert abs(np.corrcoef(first_noise.ravel(), second_noise.ravel())[0, 1]) < 0.05


def test_transitions_are_as_smooth_as_steady_gaits():
    steady_state_maximum = max(
        compute_max_second_difference(create_driver(name, velocity=(0.3, 0, 0)).plan(400))
        for name in CONFIG.gaits
    )
    driver = create_driver("stand")
    np.testing.assert_allclose(create_driver("pronk").plan(1)[0], driver.plan(1)[0])
    segments = []
    for index, name in enumerate(["trot", "pace", "walk", "bound", "stand", "pronk", "trot"]):
        driver.steer(name, (0.3 * (-1) ** index, 0, 0))
        segments.append(generate_setpoints(driver, 77))
    assert compute_max_second_difference(np.vstack(segments)) < 1.2 * steady_state_maximum


def test_repeated_commands_are_equivalent_to_a_single_command():
    reference_driver = create_driver()
    reference_driver.steer("pace", (0.4, 0, 0))
    driver = create_driver()
    for step, expected in enumerate(generate_setpoints(reference_driver, 200)):
        driver.steer("pace", (0.4 + 1e-9 * (step % 2), 0, 0))
        np.testing.assert_allclose(driver.advance(), expected, atol=1e-6)


def test_velocity_is_clipped_to_max_velocity():
    expected = create_driver(velocity=CONFIG.gaits["trot"].max_velocity).plan(99)
    np.testing.assert_array_equal(create_driver(velocity=(50, 50, 50)).plan(99), expected)


def test_invalid_command_leaves_the_driver_unchanged():
    driver = create_driver()
    with pytest.raises(KoopmanError, match="did you mean 'trot'"):
        driver.steer("trott")
    with pytest.raises(KoopmanError, match="finite"):
        driver.steer(velocity=(np.nan, 0, 0))
    np.testing.assert_array_equal(driver.plan(200), create_driver().plan(200))
