"""The mass-spring-damper chain, compared with an independent implementation in SciPy."""

import numpy as np
import pytest
from scipy.integrate import solve_ivp

from koopman_ros.errors import KoopmanError
from koopman_ros.plants import load_config, msd


@pytest.mark.parametrize("mass_count", [1, 2, 7])
def test_trajectory_matches_scipy(mass_count):
    constants = {"mass": 1.3, "k1": 0.7, "k2": 2.0, "b1": 0.4, "b2": 0.3, "disturbance": 0.6}
    config = load_config("msd", constants, {"masses": mass_count, "substeps": 40, "sweep": {"duration": 4}})

    def compute_link_force(extension, velocity):
        return 0.7 * extension + 2.0 * extension**3 + 0.4 * velocity + 0.3 * velocity**3

    def compute_derivative(_, state, input_force):
        positions, velocities = state.reshape(2, mass_count)
        forces = -compute_link_force(positions, velocities)
        for i in range(mass_count):
            for j in (i - 1, i + 1):
                if 0 <= j < mass_count:
                    forces[i] += compute_link_force(
                        positions[j] - positions[i], velocities[j] - velocities[i]
                    )
        forces[-1] += input_force + 0.6
        return np.r_[velocities, forces / 1.3]

    response = msd.simulate(config)
    expected = [np.zeros(2 * mass_count)]
    for (force,) in response.inputs[:-1]:
        solution = solve_ivp(
            compute_derivative, (0, 0.1), expected[-1], "DOP853", args=(force,), rtol=1e-12, atol=1e-14
        )
        expected.append(solution.y[:, -1])
    np.testing.assert_allclose(response.states, expected, rtol=0, atol=1e-10)


def test_stepping_matches_simulate_including_noise():
    config = load_config("msd", {"masses": 3, "noise": 0.01})
    response = msd.simulate(config, 4, 2)
    scenario = msd.create_scenario(config, 4, 2)
    for measurement, applied_input in zip(response.states, response.inputs, strict=True):
        np.testing.assert_equal(scenario.plant.measure(), measurement)
        np.testing.assert_equal(scenario.plant.step(scenario.driver.advance()), applied_input)
    noise_free = msd.simulate(load_config("msd", {"masses": 3}), 4, 2)
    assert np.std(response.states - noise_free.states) == pytest.approx(0.01, rel=0.05)


def test_episodes_differ_and_cycle_through_the_signals():
    config = load_config("msd", {"sweep": {"signals": ["chirp", "multisine"]}})
    signal_names = [msd.create_scenario(config, 0, index).info["signal"] for index in range(3)]
    assert signal_names == ["chirp", "multisine", "chirp"]
    first_inputs = {
        msd.simulate(config, seed, index).inputs[0, 0] for seed, index in [(0, 0), (0, 2), (2, 0)]
    }
    assert len(first_inputs) == 3


def test_response_of_the_last_masses_is_independent_of_the_chain_length():
    short_chain = msd.simulate(load_config("msd", {"masses": 25}))
    long_chain = msd.simulate(load_config("msd", {"masses": 500}))
    np.testing.assert_allclose(long_chain.states[:, -5:], short_chain.states[:, -5:], atol=1e-6)
    assert long_chain.figures["energy_share_of_last_five"] > 0.99


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"k1": 1e7}, "increase 'substeps'"),
        ({"sweep": {"duration": 1e9}}, "shorten"),
        ({"sweep": {"signals": ["chirp"], "band": [1, 9]}}, "below 5 Hz"),
        ({"sweep": {"heights": [2, 2]}}, "two different heights"),
    ],
)
def test_invalid_settings_are_rejected(overrides, message):
    with pytest.raises(KoopmanError, match=message):
        msd.simulate(load_config("msd", overrides))
