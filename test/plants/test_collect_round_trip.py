"""Reading the bags that `collect_episodes` writes returns the simulated values."""

import numpy as np

import koopman_ros as kr
from koopman_ros.plants import load_config, msd, structure
from koopman_ros.plants.collect import collect_episodes


def test_chain_episodes_round_trip(tmp_path):
    overrides = {"masses": 12, "noise": 0.001, "sweep": {"duration": 8, "signals": ["staircase", "chirp"]}}
    collect_episodes("msd", tmp_path, 2, seed=5, jobs=1, config=overrides)
    data = kr.read(tmp_path)
    assert (data.dt, data.input_names) == (0.1, ["/msd/command.effort.mass_12"])
    assert [episode.info["signal"] for episode in data.episodes] == ["staircase", "chirp"]
    for index, episode in enumerate(data.episodes):
        expected = msd.simulate(load_config("msd", overrides), 5, index)
        np.testing.assert_equal([episode.states, episode.inputs], [expected.states, expected.inputs])


def test_building_episode_round_trips(tmp_path):
    overrides = {"sweep": {"duration": 4}}
    collect_episodes("structure", tmp_path, 1, seed=5, jobs=1, config=overrides)
    data = kr.read(tmp_path)
    ground_channel = "/structure/imu.linear_acceleration.x"
    assert data.input_names == ["/structure/command.effort.valve", ground_channel]
    assert data.disturbance_names == [ground_channel]

    scenario = structure.create_scenario(load_config("structure", overrides), 5, 0)
    expected_rows = []
    for _ in range(scenario.steps):
        expected_rows.append([*scenario.plant.measure(), *scenario.plant.step(scenario.driver.advance())])
    (episode,) = data.episodes
    np.testing.assert_equal(np.c_[episode.states, episode.inputs[:, ::-1]], expected_rows)
