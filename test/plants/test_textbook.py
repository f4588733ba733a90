"""The textbook plants, against known answers and conservation of energy."""

import numpy as np
import pytest
from scipy.integrate import trapezoid

import koopman_ros as kr
from koopman_ros.plants.collect import collect_episodes
from koopman_ros.plants.textbook import DEFINITIONS, TextbookPlant, simulate_dataset


def compute_poles(name, state):
    """Return the continuous-time eigenvalues at the equilibrium `state`."""
    columns = []
    for perturbation in 1e-7 * np.eye(len(state)):
        plant = TextbookPlant(name, state + perturbation)
        plant.step(plant.get_idle_setpoint())
        columns.append((plant.state - state) / 1e-7)
    return np.log(np.linalg.eigvals(columns).astype(complex)) / plant.dt


def test_poles_match_known_values():
    assert max(compute_poles("duffing", [1, 0]), key=np.imag) == pytest.approx(-0.25 + 1.392j, abs=1e-3)
    assert compute_poles("cart_pole", np.zeros(4)).real.max() == pytest.approx(3.97, abs=0.01)


def test_released_pendulum_reaches_known_velocity():
    plant = TextbookPlant("pendulum", [1, 0])
    for _ in range(5):
        plant.step([0])
    assert plant.state[1] == pytest.approx(-1.59, abs=0.01)


def test_quadrotor_hovers_at_half_its_weight_per_rotor():
    plant = TextbookPlant("quadrotor", np.zeros(6))
    plant.step([4.905, 4.905])
    np.testing.assert_allclose(plant.state, 0, atol=1e-12)


def compute_arm_energy(state):
    angles = np.cumsum(state[:2])
    heights = np.cumsum(-0.5 * np.cos(angles))
    velocities = np.cumsum(0.5 * np.exp(1j * angles) * np.cumsum(state[2:]))
    return 9.81 * heights.sum() + 0.5 * (np.abs(velocities) ** 2).sum()


def test_arm_energy_changes_by_work_minus_dissipation():
    plant = TextbookPlant("two_link_arm", [1, -2, 0.5, 1])
    torques = np.array([2.0, -1.0])
    states = [plant.state]
    for _ in range(100):
        plant.step(torques)
        states.append(plant.state)
    states = np.array(states)
    work = torques @ (states[-1, :2] - states[0, :2])
    dissipation = 0.2 * trapezoid((states[:, 2:] ** 2).sum(axis=1), dx=plant.dt)
    energy_change = compute_arm_energy(states[-1]) - compute_arm_energy(states[0])
    assert energy_change == pytest.approx(work - dissipation, rel=2e-3)


@pytest.mark.parametrize("name", DEFINITIONS)
def test_collected_bag_equals_simulated_dataset(name, tmp_path):
    collect_episodes(name, tmp_path / "logs", 1, 3, jobs=1, config={"noise": 0.001})
    recorded = kr.read(tmp_path / "logs")
    expected = simulate_dataset(name, seed=3, episode_count=1, noise=0.001).episodes[0]
    assert np.abs(expected.states).max() < 50
    np.testing.assert_allclose(recorded.episodes[0].states, expected.states, atol=1e-9)
    np.testing.assert_allclose(recorded.episodes[0].inputs, expected.inputs, atol=1e-9)
