"""Weight tying, on two springs whose logs have different means and scales."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from toy_problems import HISTORY, HORIZON, create_problem, take_steps
from toy_systems import create_dataset, simulate_duffing

from koopman_ros.models.rollout import forecast_states
from koopman_ros.training.koopman.bilinear_learner import BilinearLearner
from koopman_ros.training.koopman.learner import KoopmanLearner
from koopman_ros.training.linear.symmetry import Reflection
from koopman_ros.training.networks import distillation
from koopman_ros.training.networks.distillation import DistillationSampler

# The springs are swapped and negated, and the fifth state is constant.
MIRROR = Reflection(np.array([2, 3, 0, 1, 4, 6, 5]), np.array([-1.0, -1, -1, -1, 1, -1, -1]))


@pytest.fixture(autouse=True)
def use_small_pool(monkeypatch):
    monkeypatch.setattr(distillation, "MAX_CHUNK_ROW_COUNT", 800)


def create_student(learner_class, drifting_indices=(), linear_loss=0.3, has_equal_scales=False, **settings):
    states, inputs = simulate_duffing(episodes=6, steps=100)
    states = np.concatenate([states[:3], 0.2 + 1.3 * states[3:], np.ones_like(states[:3, :, :1])], axis=2)
    inputs = np.concatenate([inputs[:3], 0.7 * inputs[3:] - 0.1], axis=2)
    problem, config = create_problem(9, data=create_dataset(states, inputs), **settings)
    normalizer = replace(problem.normalizer, drifting_indices=np.array(drifting_indices, int))
    if has_equal_scales:
        normalizer = replace(normalizer, scale=np.sign(normalizer.scale))
    problem = replace(problem, normalizer=normalizer, symmetry=MIRROR)
    config = replace(
        config, arx_model=replace(config.arx_model, loss=linear_loss), width=7, is_compute_limited=True
    )
    return learner_class(problem, config, DistillationSampler(problem, config.arx_model.realize(None, True)))


def measure_asymmetry(learner):
    """Return the largest difference between the forecasts of mirrored windows and the mirrored forecasts."""
    problem = learner.problem
    dynamics = learner.export()
    states, inputs = problem.rows.get_windows(np.array([5, 40, 90]), HISTORY, HORIZON)
    forecast = forecast_states(dynamics, problem.normalizer, states, inputs)
    mirrored_forecast = forecast_states(dynamics, problem.normalizer, *MIRROR.reflect(states, inputs))
    assert np.ptp(forecast[..., 0], axis=1).min() > 1e-3
    return np.abs(mirrored_forecast - MIRROR.reflect(forecast, inputs)[0]).max()


@pytest.mark.parametrize("drifting_indices", [(), (0, 2)])
@pytest.mark.parametrize("learner_class", [KoopmanLearner, BilinearLearner])
def test_student_is_equivariant_until_the_end_of_a_round(learner_class, drifting_indices):
    learner = create_student(learner_class, drifting_indices, learning_rate=0.05)
    take_steps(learner, 20)
    assert measure_asymmetry(learner) < 1e-5
    for _ in range(5):
        learner.step(0.95)
    assert measure_asymmetry(learner) > 1e-3


def test_tied_gradient_is_the_mean_over_the_logged_and_the_mirrored_rows(monkeypatch):
    # With equal scales, the loss is the same for a window and its image.
    learner = create_student(BilinearLearner, has_equal_scales=True)
    take_steps(learner, 10)
    batch = learner.sample_batch(0.3)
    monkeypatch.setattr(learner, "prepare_step", lambda _: None)
    monkeypatch.setattr(learner, "sample_batch", lambda _: batch)
    tied_gradients = learner.compute_gradients(0.3)
    logged_gradients = learner.compute_gradients(1.0)
    rows = learner.sampler.rows
    rows.states, rows.inputs = map(torch.from_numpy, MIRROR.reflect(rows.states.numpy(), rows.inputs.numpy()))
    mirrored_gradients = learner.compute_gradients(1.0)
    expected = [
        (logged + mirrored) / 2 for logged, mirrored in zip(logged_gradients, mirrored_gradients, strict=True)
    ]
    torch.testing.assert_close(tied_gradients, expected, atol=1e-5, rtol=1e-3)


def test_student_of_a_nearly_linear_system_starts_from_the_linear_model():
    learner = create_student(KoopmanLearner, linear_loss=0.01)
    take_steps(learner, 2)
    assert measure_asymmetry(learner) > 0.01
