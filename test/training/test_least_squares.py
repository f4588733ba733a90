from typing import NamedTuple

import numpy as np
import pytest
from toy_systems import create_dataset, sample_held_inputs, simulate_duffing, simulate_system

import koopman_ros as kr
from koopman_ros.training.core.normalization import fit_normalizer
from koopman_ros.training.core.splitting import split_dataset
from koopman_ros.training.core.validation import ValidationSet
from koopman_ros.training.linear.arx import ArxModel
from koopman_ros.training.linear.arx_search import fit_arx_models
from koopman_ros.training.linear.stabilization import stabilize_matrix


class ArxFit(NamedTuple):
    model: ArxModel
    validation: ValidationSet


def fit_arx_model(states, inputs, history):
    data = create_dataset(states, inputs)
    split = split_dataset(data, 0.3, 10, history)
    validation = ValidationSet(split, fit_normalizer(data, split.training, "equal").normalizer)
    return ArxFit(fit_arx_models(split, validation, history, np.inf)[0], validation)


def simulate_noisy_duffing():
    states, inputs = simulate_duffing()
    return states + 0.02 * np.random.default_rng(0).normal(size=states.shape), inputs


def test_arx_model_without_ridge_is_the_least_squares_fit():
    model, validation = fit_arx_model(*simulate_noisy_duffing(), 3)
    rows = validation.training_rows
    normalizer = validation.normalizer
    model = next(model.fit_ridge_path(rows, normalizer, [0.0]))
    indices = rows.find_window_indices(3, 1)
    features = model.compute_features(rows.get_encoder_inputs(normalizer, indices, 3))
    regressors = np.hstack(
        [features, normalizer.normalize_inputs(rows.inputs[indices]), np.ones((len(indices), 1))]
    )
    targets = (rows.states[indices + 1] - normalizer.mean) / normalizer.scale @ model.axes
    expected_weights = np.linalg.lstsq(regressors, targets, rcond=None)[0]
    expected_covariance = np.cov((targets - regressors @ expected_weights).T, bias=True)
    np.testing.assert_allclose(model.weights, expected_weights, atol=1e-8)
    np.testing.assert_allclose(model.residual_covariance, expected_covariance, atol=1e-10)


@pytest.mark.parametrize("history", [1, 4])
def test_search_loss_equals_the_validation_loss_of_the_realization(history):
    states, inputs = simulate_noisy_duffing()
    model, validation = fit_arx_model(np.dstack([states, states[..., :1]]), inputs, history)
    assert model.axes.shape == (3, 2)
    assert validation.score(model.realize(None, False)) == pytest.approx(model.loss, rel=1e-4)


def test_stabilization_moves_only_unstable_eigenvalues_by_the_minimum_distance():
    matrix = np.random.default_rng(0).normal(size=(12, 12)) / 2.5
    eigenvalues = np.linalg.eigvals(matrix)
    assert (np.abs(eigenvalues[eigenvalues.imag > 0]) > 1).any()
    expected_eigenvalues = eigenvalues / np.abs(eigenvalues).clip(1)
    assert np.poly(stabilize_matrix(matrix)) == pytest.approx(np.poly(expected_eigenvalues), abs=1e-9)
    for fit_error in (1e-12, 1e-6):
        double_integrator = np.array([[1, 0.01], [fit_error, 1]])
        change = np.abs(stabilize_matrix(double_integrator) - double_integrator).max()
        assert change <= 1.01 * np.sqrt(0.01 * fit_error)


@pytest.mark.parametrize("seed", range(4))
def test_double_integrator_is_identified_from_its_position(seed):
    inputs = sample_held_inputs(np.random.default_rng(seed), 10, 300, 1)
    states = simulate_system(
        lambda x, u: x @ [[1, 0], [0.1, 1]] + u @ [[0.005, 0.1]], np.zeros((10, 2)), inputs
    )
    model = kr.train(create_dataset(states[..., :1], inputs), "linear")
    assert model.order == 2
    assert model.scores["nmse"] < 1e-6


def test_validation_cache_distinguishes_models():
    model, validation = fit_arx_model(*simulate_noisy_duffing(), 4)
    realizations = [model.realize(order, True) for order in (2, 1, 8, 3)]
    scores = [validation.score(dynamics) for dynamics in realizations]
    assert len(set(scores)) == 4
    assert [validation.compute_loss(validation.forecast(dynamics)) for dynamics in realizations] == scores


def test_one_long_episode_of_a_double_integrator_gives_order_two():
    inputs = np.random.default_rng(0).normal(size=(1, 3000, 1))
    states = simulate_system(
        lambda x, u: x @ [[1, 0], [0.01, 1]] + u @ [[5e-5, 0.01]], np.zeros((1, 2)), inputs
    )
    model = kr.train(create_dataset(states, inputs), "linear")
    assert (model.order, model.history) == (2, 1)
    assert model.scores["nmse"] < 1e-10
