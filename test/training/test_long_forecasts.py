"""The loss of long forecasts, and the choices that depend on it."""

from dataclasses import replace

import numpy as np
import pytest
from toy_systems import create_dataset, simulate_linear_system

import koopman_ros as kr
from koopman_ros.models.residual_mlp import ResidualMlp
from koopman_ros.training.core.long_forecasts import compute_long_losses, select_relift_steps
from koopman_ros.training.core.splitting import split_dataset
from koopman_ros.training.core.validation import ValidationSet


def test_relifting_is_selected_only_for_a_model_with_a_drifting_hidden_coordinate():
    states, inputs = simulate_linear_system()
    data = create_dataset(states + 0.01 * np.random.default_rng(0).normal(size=states.shape), inputs)
    model = kr.train(data, "linear", history=1, horizon=10, order=4)
    validation = ValidationSet(split_dataset(data, 0.15, 10, 1), model.normalizer)
    dynamics = model.dynamics
    weight = dynamics.step.weight.copy()
    weight[3] = [0.01, 0, 0, 1.1]  # the unused coordinate grows, and leaks into the first
    drifting = replace(dynamics, step=ResidualMlp(weight, dynamics.step.bias + np.eye(4)[3] * 0.01))

    assert select_relift_steps(dynamics, validation) is None
    assert select_relift_steps(drifting, validation) == 10


def add_output_bias(dynamics, bias):
    return replace(dynamics, decoder=ResidualMlp(dynamics.decoder.weight, dynamics.decoder.bias + bias))


def test_long_loss_is_the_error_of_eight_horizons_and_infinite_on_shorter_episodes():
    data = create_dataset(*simulate_linear_system())
    model = kr.train(data, "linear", history=1, horizon=10)
    validation = ValidationSet(split_dataset(data, 0.15, 10, 1), model.normalizer)
    biased = add_output_bias(model.dynamics, 0.5)
    assert compute_long_losses(biased, validation) == pytest.approx([0.25], rel=1e-3)

    validation.horizon = validation.rows.median_length // 2
    assert compute_long_losses(biased, validation) == [np.inf]
