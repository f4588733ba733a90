"""The quadruped's locomotion, verified by distance, contact timing and foot clearance."""

from contextlib import closing

import numpy as np
import pytest

from koopman_ros.plants import load_config
from koopman_ros.plants.quadruped.config import EpisodeConditions, GaitCommand
from koopman_ros.plants.quadruped.sweep import build_scenario, sample_episode_parameters
from koopman_ros.plants.quadruped.trial import run_trial, sample_lateral_push

CONFIG = load_config("quadruped")
# The touchdown phases in the standard definitions: front left, front right, rear left, rear right.
PHASE_OFFSETS = {
    "walk": [0, 0.5, 0.75, 0.25],
    "trot": [0, 0.5, 0.5, 0],
    "pace": [0, 0.5, 0, 0.5],
    "bound": [0, 0, 0.5, 0.5],
}


def create_scenario(gait, velocity, duration, config=CONFIG, pushes=()):
    command = GaitCommand(gait=gait, velocity=velocity)
    return build_scenario(config, command, EpisodeConditions(pushes=pushes), duration)


def simulate_gait(gait, velocity, duration, **options):
    scenario = create_scenario(gait, velocity, duration, **options)
    with closing(scenario.plant):
        return run_trial(scenario)


@pytest.mark.parametrize("gait", PHASE_OFFSETS)
def test_gait_maintains_speed_and_contact_phases_for_60_seconds(gait):
    scenario = create_scenario(gait, (0.3, 0, 0), 60.0)
    forces = []
    clearances = []
    with closing(scenario.plant) as robot:
        for step in range(scenario.steps):
            robot.step(scenario.driver.advance())
            if step >= 200:
                forces.append(robot.measure()[-4:])
                clearances.append(robot.world.compute_foot_clearances())
    assert robot.fault is None
    assert np.hypot(*robot.position[:2]) == pytest.approx(0.3 * 60, rel=0.25)
    assert robot.position[0] > 0

    phases = np.arange(len(forces)) * robot.dt * CONFIG.gaits[gait].frequency
    contact_phasors = (np.array(forces) > 1).T @ np.exp(2j * np.pi * phases)
    inverse_expected_phasors = np.exp(-2j * np.pi * np.array(PHASE_OFFSETS[gait]))
    phase_errors = np.angle(contact_phasors / contact_phasors[0] * inverse_expected_phasors) / (2 * np.pi)
    assert abs(phase_errors).max() < 0.1

    clearances_by_stride = np.split(np.array(clearances), np.flatnonzero(np.diff(phases // 1)) + 1)[:-1]
    assert min(stride.max(axis=0).min() for stride in clearances_by_stride) > 0.03


def test_pronk_has_a_flight_phase_in_every_stride():
    scenario = create_scenario("pronk", (0.3, 0, 0), 2.0)
    with closing(scenario.plant) as robot:
        run_trial(scenario)
        for _ in range(15):
            min_clearances = []
            for _ in range(round(1 / (CONFIG.gaits["pronk"].frequency * robot.dt))):
                robot.step(scenario.driver.advance())
                min_clearances.append(min(robot.world.compute_foot_clearances()))
            assert max(min_clearances) > 0.02
            assert min(min_clearances) < 0.001
    assert robot.fault is None
    assert robot.position[0] > 1


@pytest.mark.parametrize(
    "velocity", [(0.8, 0, 0), (-0.3, 0, 0), (0, 0.3, 0), (0, -0.3, 0), (0, 0, 1), (0.3, 0, -1)]
)
def test_trot_tracks_the_commanded_velocity(velocity):
    scenario = create_scenario("trot", velocity, 4.0)
    with closing(scenario.plant):
        run_trial(scenario)  # the initial transient
        result = run_trial(scenario)
    assert not result.fell
    assert (result.forward_speed, result.leftward_speed) == pytest.approx(velocity[:2], rel=0.15, abs=0.05)
    assert result.turn_rate == pytest.approx(velocity[2], rel=0.2, abs=0.05)


def test_stand_ignores_the_commanded_velocity():
    result = simulate_gait("stand", (0.3, 0, 0), 3.0)
    assert not result.fell
    assert result.distance < 0.02


def test_a1_config_trots_at_the_commanded_speed():
    result = simulate_gait("trot", (0.3, 0, 0), 10.0, config=load_config("quadruped", "quadruped_a1"))
    assert not result.fell
    assert result.forward_speed == pytest.approx(0.3, rel=0.25)


def test_gait_transitions_cause_no_fall():
    scenario = create_scenario("stand", (0.3, 0, 0), 2.0)
    with closing(scenario.plant):
        for gait in ["walk", "trot", "pace", "bound", "pronk", "trot", "stand"]:
            scenario.driver.steer(gait)
            assert not run_trial(scenario).fell, gait


def test_only_a_large_push_causes_a_fall():
    result = simulate_gait("trot", (0.3, 0, 0), 4.0, pushes=[sample_lateral_push(0.3, 4.0, 0)])
    assert not result.fell
    assert result.duration == 4.0

    large_push = sample_lateral_push(4, 4.0, 0)
    result = simulate_gait("trot", (0.3, 0, 0), 4.0, pushes=[large_push])
    assert result.fell
    assert large_push.time < result.duration < 4.0


def test_sweep_covers_every_gait_and_direction_within_its_ranges():
    sweep = CONFIG.sweep
    episode_count = len(sweep.gaits) * len(sweep.directions)
    samples = [sample_episode_parameters(CONFIG, 0, index) for index in range(episode_count)]
    assert len({(command.gait, *np.sign(command.velocity)) for command, _ in samples}) == episode_count
    command_fields = ["frequency", "step_height", "noise"]
    condition_fields = ["payload", "friction", "ground_stiffness", "ground_damping"]
    for name in command_fields + condition_fields:
        values = [(dict(command) | dict(conditions))[name] for command, conditions in samples]
        low, high = getattr(sweep, name)
        assert low <= min(values) < max(values) <= high
    assert all(len(sample.conditions.pushes) >= 2 for sample in samples)
    assert sample_episode_parameters(CONFIG, 0, 3) == samples[3] != sample_episode_parameters(CONFIG, 1, 3)
