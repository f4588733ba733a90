"""The identification of sparse models."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.signal import lfilter

import koopman_ros as kr
from koopman_ros.models.simulator import ModelSimulator
from koopman_ros.plants.textbook import simulate_dataset
from koopman_ros.synthesis.nonlinear.angles import find_angle_periods
from koopman_ros.synthesis.nonlinear.sparse_fitting import fit_sparse_model
from koopman_ros.synthesis.nonlinear.term_selection import select_terms
from koopman_ros.synthesis.sensor_noise import estimate_sensor_noise, is_model_exact
from koopman_ros.synthesis.windows import compute_forecast_errors


def test_products_and_coefficients_are_recovered_from_noisy_data():
    rng = np.random.default_rng(0)
    x, y, z = rng.uniform(-2, 2, (3, 3000))
    factors = np.array([np.ones(3000), x, y, z, np.sin(x), np.cos(y)])
    target = 2 * z * np.sin(x) - 0.5 * y + y * z * np.sin(x) * np.cos(y) + 0.01 * rng.normal(size=3000)
    fit = select_terms(factors, np.array([False, True, True, True, False, False]), target, 3)
    expected = {(3, 4): 2.0, (2,): -0.5, (2, 3, 4, 5): 1.0}
    assert dict(zip(fit.products, fit.coefficients, strict=True)) == pytest.approx(expected, abs=0.005)


def test_angle_and_sensor_noise_are_detected_and_model_file_forecasts(tmp_path):
    data = simulate_dataset("pendulum", episode_count=30, noise=0.002)
    model = fit_sparse_model(data, np.zeros(2))
    assert model.settings["periods"] == [2 * np.pi, 0]
    assert is_model_exact(model, data)
    assert estimate_sensor_noise(data, model) == pytest.approx([0.002, 0.002], rel=0.1)

    model.save(tmp_path / "model")
    episode = simulate_dataset("pendulum", seed=1, episode_count=1).episodes[0]
    offset = [200 * np.pi, 0]
    forecast = kr.load(tmp_path / "model").forecast(episode.states[:1] + offset, episode.inputs[:30], 30)
    np.testing.assert_allclose(forecast - offset, episode.states[1:31], atol=0.02)
    simulator = ModelSimulator(model, episode.states[:1] + offset, episode.inputs[:0])
    for inputs in episode.inputs[:30]:
        simulator.step(inputs)
    np.testing.assert_allclose(simulator.states[-1], forecast[-1])


def test_history_is_selected_for_delayed_input():
    data = simulate_dataset("pendulum", episode_count=20, noise=0.001)
    episodes = [replace(episode[:-1], inputs=episode.inputs[1:]) for episode in data.episodes]
    delayed_data = replace(data, episodes=episodes)
    model = fit_sparse_model(delayed_data, np.zeros(2))
    assert model.history == 2
    assert compute_forecast_errors(model, delayed_data).max() < 1e-3


def test_only_state_with_jumps_of_one_turn_is_wrapping_angle():
    time = np.linspace(0, 20, 200)
    noise = 6.2 * np.random.default_rng(0).random(200)
    states = np.column_stack([time % (2 * np.pi), time, noise, np.degrees(time) % 360])
    assert find_angle_periods(kr.Dataset.from_arrays(states)).tolist() == [2 * np.pi, 0, 0, 360]


def test_unwrapped_angle_in_degrees_is_detected():
    data = simulate_dataset("pendulum", episode_count=15, noise=0.001)
    episodes = [replace(episode, states=np.degrees(episode.states)) for episode in data.episodes]
    model = fit_sparse_model(replace(data, episodes=episodes), np.zeros(2))
    assert model.settings["periods"] == [360, 0]


def test_slow_state_is_identified_under_noise_that_exceeds_its_steps():
    rng = np.random.default_rng(0)
    inputs = np.repeat(rng.uniform(-1, 1, (150, 1)), 10, axis=0)
    states = lfilter([0, 0.002], [1, -0.99], inputs, axis=0)
    data = kr.Dataset.from_arrays(states + 0.01 * rng.normal(size=states.shape), inputs, 0.1, screen=False)
    step_response = fit_sparse_model(data, np.zeros(1)).forecast(np.zeros((1, 1)), np.ones((20, 1)), 20)
    assert step_response[-1, 0] == pytest.approx(0.2 * (1 - 0.99**20), rel=0.15)


def test_arm_gets_the_mechanical_structure():
    model = fit_sparse_model(simulate_dataset("two_link_arm", episode_count=8, noise=0.001), np.zeros(4))
    assert model.dynamics.uses_midpoint
    assert np.median(compute_forecast_errors(model, simulate_dataset("two_link_arm", 1, 2))) < 0.01
