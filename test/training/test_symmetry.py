from dataclasses import replace

import numpy as np
import pytest
from toy_systems import create_dataset, sample_held_inputs, simulate_system

import koopman_ros as kr
from koopman_ros.training.core.normalization import fit_normalizer
from koopman_ros.training.core.settings import TrainSettings
from koopman_ros.training.core.splitting import split_dataset
from koopman_ros.training.engine.problem import TrainingProblem
from koopman_ros.training.linear.arx_search import fit_arx_models
from koopman_ros.training.linear.candidate_config import CandidateConfig
from koopman_ros.training.linear.symmetry import Reflection, find_reflection
from koopman_ros.training.neural.learner import NeuralLearner

# Left leg (2), right leg (2), roll, height, a constant, the legs' inputs. The right velocity is negated.
PERMUTATION = np.array([2, 3, 0, 1, 4, 5, 6, 8, 7])
SIGNS = np.array([1, -1, 1, -1, -1, 1, 1, 1, 1.0])


def advance_leg(position, velocity, command, tilt):
    velocity = velocity + 0.3 * (
        command - position - 0.8 * velocity + 0.4 * tilt + 0.3 * np.maximum(position, 0)
    )
    return position + 0.3 * velocity, velocity


def simulate_biped(right_gain=1.0, episode_count=10):
    """Simulate a noisy two-legged system, which is symmetric if `right_gain` is 1."""
    rng = np.random.default_rng(0)

    def advance_state(state, inputs):
        left_position, left_velocity, right_position, right_velocity, roll, height, constant = state.T
        next_left = advance_leg(left_position, left_velocity, inputs[:, 0], roll)
        next_right = advance_leg(right_position, -right_velocity, right_gain * inputs[:, 1], -roll)
        next_roll = 0.8 * roll - 0.1 * (left_position - right_position)
        next_height = 0.7 * height + 0.1 * (left_position + right_position)
        next_state = np.stack(
            [*next_left, next_right[0], -next_right[1], next_roll, next_height, constant], axis=1
        )
        return next_state + 0.01 * rng.normal(size=state.shape) * (np.arange(7) < 6)

    inputs = 0.5 + sample_held_inputs(rng, episode_count, 400, 2)
    return simulate_system(advance_state, np.tile(np.eye(7)[6], (episode_count, 1)), inputs), inputs


def create_problem(states, inputs):
    """Return a training problem and its ARX model."""
    data = create_dataset(states, inputs)
    split = split_dataset(data, 0.15, 10, 2)
    normalizer = fit_normalizer(data, split.training, "equal").normalizer
    problem = TrainingProblem.from_split(TrainSettings(kind="neural"), split, normalizer)
    return problem, fit_arx_models(split, problem.validation, 2, np.inf)[0]


def detect_reflection(states, inputs):
    problem, arx_model = create_problem(states, inputs)
    return find_reflection(problem.rows, problem.normalizer, arx_model)


@pytest.mark.parametrize("seed", range(3))
def test_permutation_and_signs_are_found_for_any_channel_order(seed):
    states, inputs = simulate_biped()
    channel_order = np.random.default_rng(seed).permutation(7)
    shuffled_states = states[..., channel_order]
    reflected_states, reflected_inputs = detect_reflection(shuffled_states, inputs).reflect(
        shuffled_states, inputs
    )
    expected = np.concatenate([states, inputs], axis=-1)[..., PERMUTATION] * SIGNS
    np.testing.assert_array_equal(reflected_states, expected[..., channel_order])
    np.testing.assert_array_equal(reflected_inputs, expected[..., 7:])


def test_asymmetric_system_has_no_reflection():
    assert detect_reflection(*simulate_biped(right_gain=1.3)) is None


def test_incorrect_symmetry_does_not_bias_the_model():
    problem, arx_model = create_problem(*simulate_biped(right_gain=2.0))

    def compute_validation_loss(symmetry):
        config = CandidateConfig(arx_model, order=10, width=32, depth=2)
        learner = NeuralLearner(replace(problem, symmetry=symmetry), config)
        for step in range(500):
            learner.step(step / 500)
        return problem.validation.score(learner.export())

    assert compute_validation_loss(Reflection(PERMUTATION, SIGNS)) < 1.5 * compute_validation_loss(None)


@pytest.mark.parametrize("is_enabled", [True, False])
def test_notes_report_a_detected_symmetry(is_enabled):
    data = create_dataset(*simulate_biped())
    model = kr.train(data, "neural", steps=2, optimiser="soap", history=2, mirror=is_enabled)
    assert (
        any("3 pairs of channels related by a mirror symmetry" in note for note in model.notes) == is_enabled
    )
