"""Averaging the residual ensemble with a recurrent model."""

from dataclasses import replace

import numpy as np
from toy_systems import create_dataset, simulate_duffing

import koopman_ros as kr
from koopman_ros.models.residual_mlp import DenseLayer, ResidualMlp
from koopman_ros.models.state_space_dynamics import StateSpaceDynamics
from koopman_ros.training.neural import estimator as estimator_module
from koopman_ros.training.neural.averaging import average_dynamics
from koopman_ros.training.neural.gauss_newton import GaussNewtonLearner
from koopman_ros.training.residual import learner as learner_module
from koopman_ros.training.residual.learner import ResidualEnsembleLearner

STATE_COUNT = 2
INPUT_COUNT = 3


def create_network(rng, input_size, output_size, depth):
    def create_layer(row_count, column_count):
        return DenseLayer(0.2 * rng.normal(size=(row_count, column_count)), rng.normal(size=column_count))

    hidden = [create_layer(5 if index else input_size, 5) for index in range(depth)]
    readout = create_layer(5, output_size).weight if depth else None
    return ResidualMlp(*create_layer(input_size, output_size), hidden, readout, "tanh" if depth else "silu")


def create_dynamics(rng, order, history, depths):
    encoder_size = history * (STATE_COUNT + INPUT_COUNT) - INPUT_COUNT
    sizes = [(encoder_size, order), (order + INPUT_COUNT, order), (order, STATE_COUNT)]
    networks = [create_network(rng, *size, depth) for size, depth in zip(sizes, depths, strict=True)]
    return StateSpaceDynamics(*networks, history)


def test_models_of_different_sizes_depths_and_histories_are_averaged():
    rng = np.random.default_rng(0)
    models = [create_dynamics(rng, 4, 2, (0, 1, 0)), create_dynamics(rng, 7, 5, (1, 1, 2))]
    states = rng.normal(size=(3, 5, STATE_COUNT))
    inputs = rng.normal(size=(3, 12, INPUT_COUNT))

    def compute_forecast(model):
        first_row = 5 - model.history
        history = np.hstack([states[:, first_row:].reshape(3, -1), inputs[:, first_row:4].reshape(3, -1)])
        return model.decode(model.rollout(model.encode(history), inputs[:, first_row:]))

    expected = 0.3 * compute_forecast(models[0]) + 0.7 * compute_forecast(models[1])
    np.testing.assert_allclose(compute_forecast(average_dynamics(models, [0.3, 0.7])), expected, atol=1e-12)


def test_a_short_noisy_log_gets_the_mean_unless_the_partner_is_poor(monkeypatch):
    monkeypatch.setattr(ResidualEnsembleLearner, "first_round_steps", 40)
    monkeypatch.setattr(ResidualEnsembleLearner, "max_round_count", 1)
    monkeypatch.setattr(learner_module, "REFIT_STEP_COUNT", 10)
    monkeypatch.setattr(GaussNewtonLearner, "first_round_steps", 3)
    monkeypatch.setattr("koopman_ros.training.neural.gauss_newton.REFIT_STEP_COUNT", 1)
    average_with_partner = estimator_module.average_with_partner
    results = []

    def record_average(context, ensemble, partner):
        poor_partner = replace(partner, loss=10 * ensemble.loss)
        assert average_with_partner(context, ensemble, poor_partner) is ensemble
        mean = average_with_partner(context, ensemble, partner)
        results.extend(context.problem.validation.score(part.dynamics) for part in (ensemble, partner, mean))
        results.append(ensemble.dynamics.order + partner.dynamics.order)
        return mean

    monkeypatch.setattr(estimator_module, "average_with_partner", record_average)
    states, inputs = simulate_duffing(episodes=3)
    states = states[..., :1] + 0.15 * np.random.default_rng(0).normal(size=(3, 250, 1))
    model = kr.train(create_dataset(states, inputs), "neural", horizon=10)

    ensemble_loss, partner_loss, mean_loss, order = results
    assert mean_loss < (ensemble_loss + partner_loss) / 2
    assert model.order == order
    assert "refitted" in model.notes[1]
