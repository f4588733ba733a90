import time
from itertools import count, pairwise

import numpy as np
import pytest
from scipy.signal import lfilter
from textbook_plants import CART_POLE_DT, UNFORCED_PLANTS, simulate_cart_pole, simulate_unforced_plant

import koopman_ros as kr
from koopman_ros.training.core.normalization import fit_normalizer
from koopman_ros.training.core.splitting import split_dataset
from koopman_ros.training.core.validation import ValidationSet
from koopman_ros.training.linear.arx_search import HISTORIES, fit_arx_models
from koopman_ros.training.linear.cross_validation import LOSS_FLOOR_FRACTION


def has_instability_note(model):
    return any("Fitted as unstable" in note for note in model.notes)


@pytest.fixture(scope="module")
def cart_pole_data():
    return simulate_cart_pole()


def test_cart_pole_is_fitted_as_unstable(cart_pole_data):
    model = kr.train(cart_pole_data, "linear")
    assert kr.evaluate(model, simulate_cart_pole(seed=1, episode_count=4)).nmse < 0.01
    growth_rate = np.log(np.abs(np.linalg.eigvals(model.A)).max()) / CART_POLE_DT
    assert growth_rate == pytest.approx(3.97, rel=0.02)
    assert model.settings["stable"] is False
    assert has_instability_note(model)


def test_koopman_learner_receives_the_resolved_stability(cart_pole_data):
    model = kr.train(cart_pole_data, "koopman", steps=5, width=8, depth=1)
    assert np.abs(np.linalg.eigvals(model.A)).max() > 1.05
    assert model.settings["stable"] is False


@pytest.mark.parametrize("stable", [True, False])
def test_explicit_stability_is_kept(cart_pole_data, stable):
    model = kr.train(cart_pole_data, "linear", stable=stable)
    assert (np.abs(np.linalg.eigvals(model.A)).max() < 1 + 1e-6) == stable
    assert model.settings["stable"] is stable
    assert not has_instability_note(model)


@pytest.mark.parametrize("plant_name", UNFORCED_PLANTS)
def test_linear_model_tolerates_noisy_and_short_histories(plant_name):
    model = kr.train(simulate_unforced_plant(plant_name), "linear")
    assert model.settings["stable"] is True
    assert not has_instability_note(model)

    states = np.stack([episode.states for episode in simulate_unforced_plant(plant_name, seed=1).episodes])
    std = states.std(axis=(0, 1))
    history = states[:, :50]
    noise = 1e-3 * std * np.random.default_rng(0).normal(size=history.shape)

    def compute_nmse(rows):
        return np.mean(((model.forecast(rows, None, 50) - states[:, 50:100]) / std) ** 2)

    assert compute_nmse(history + noise) < 1.2 * compute_nmse(history)
    for row_count in (1, 2, 5):
        assert compute_nmse(history[:, -row_count:]) < 3


@pytest.mark.parametrize("seed", range(4))
def test_duffing_position_keeps_absolute_coordinates(seed):
    model = kr.train(simulate_unforced_plant("duffing", seed), "linear")
    assert len(model.normalizer.drifting_indices) == 0


def create_lagged_dataset(episode_count=1, row_count=2000):
    """Return a noisy second-order system of which only the position is measured."""
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(episode_count, row_count, 1))
    states = lfilter([0, 0.1], [1, -1.8, 0.9], inputs, axis=1) + 0.05 * rng.normal(size=inputs.shape)
    return kr.Dataset.from_arrays(list(states), list(inputs), 0.1)


def create_problem_split(data):
    split = split_dataset(data, 0.15, 10, None)
    return split, ValidationSet(split, fit_normalizer(data, split.training, "equal").normalizer)


def test_cross_validation_loss_matches_direct_least_squares():
    data = create_lagged_dataset()
    split, validation = create_problem_split(data)
    (model,) = fit_arx_models(split, validation, 1, np.inf, ridges=[0.0])

    parts = [split.training, split.validation]
    states = np.concatenate([rows.states[:, 0] for rows in parts])
    inputs = np.concatenate([rows.inputs[:, 0] for rows in parts])
    edges = [*np.linspace(0, len(split.training), 5).astype(int), len(states)]
    losses = []
    for start, stop in pairwise(edges):
        rows = np.setdiff1d(np.arange(len(states) - 1), [*range(start, stop), len(split.training) - 1])
        regressors = np.column_stack([states[rows], inputs[rows], np.ones(len(rows))])
        state_weight, input_weight, bias = np.linalg.lstsq(regressors, states[rows + 1], rcond=None)[0]
        origins = np.arange(start + 49 * (start in (0, len(split.training))), stop - 10)
        forecast = states[origins]
        errors = []
        for step in range(10):
            forecast = state_weight * forecast + input_weight * inputs[origins + step] + bias
            errors.append(forecast - states[origins + step + 1])
        losses.append(np.mean(np.square(errors)) / split.training.states.var())
    expected = np.exp(np.mean(np.log(losses + LOSS_FLOOR_FRACTION * np.mean(losses))))
    assert model.selection_loss == pytest.approx(expected, rel=0.03)
    assert model.loss == pytest.approx(losses[-1], rel=1e-6)


def test_history_is_selected_although_the_held_out_episode_is_at_rest():
    episodes = create_lagged_dataset(episode_count=5, row_count=400).episodes
    states = [episode.states for episode in episodes]
    inputs = [episode.inputs for episode in episodes]
    states[-1] = 0.05 * np.random.default_rng(1).normal(size=(400, 1))
    inputs[-1] = np.zeros((400, 1))
    data = kr.Dataset.from_arrays(states, inputs, 0.1)
    assert not create_problem_split(data)[0].validation.inputs.any()
    assert kr.evaluate(kr.train(data, "linear"), create_lagged_dataset()).nmse < 0.02


def test_search_samples_less_if_its_first_model_would_exceed_the_limit():
    states = np.random.default_rng(0).normal(size=(300, 600))
    split, validation = create_problem_split(kr.Dataset.from_arrays(states, None, 0.1))
    (full,), (limited,) = (fit_arx_models(split, validation, 3, seconds, [1.0]) for seconds in (np.inf, 0.25))
    assert limited.max_sample_count < full.max_sample_count


def test_search_limit_does_not_depend_on_the_clock(monkeypatch):
    split, validation = create_problem_split(create_lagged_dataset())
    expected = [model.history for model in fit_arx_models(split, validation, None, 0.005)]
    assert 1 < len(expected) < len(HISTORIES)
    clock = count(step=1000.0)
    monkeypatch.setattr(time, "monotonic", lambda: next(clock))
    assert [model.history for model in fit_arx_models(split, validation, None, 0.005)] == expected
