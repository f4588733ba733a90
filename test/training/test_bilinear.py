"""The bilinear kind, on a plant whose input scales its dynamics."""

import numpy as np
import pytest
from toy_systems import create_dataset, sample_held_inputs, simulate_system

import koopman_ros as kr


def simulate_steered_rotation(seed, gain=0.3):
    """Return a log of x' = (A + u N) x + b, where u changes the speed of a damped rotation."""
    rng = np.random.default_rng(seed)
    inputs = sample_held_inputs(rng, 40, 60, 1)

    def advance_state(x, u):
        return 0.93 * x + (0.2 + gain * u) * x[:, ::-1] * [-1, 1] + [0.1, 0]

    return create_dataset(simulate_system(advance_state, rng.normal(size=(40, 2)), inputs), inputs)


@pytest.fixture(scope="module")
def model():
    return kr.train(
        simulate_steered_rotation(0), "bilinear", order=8, width=16, depth=1, horizon=10, steps=300
    )


def test_bilinear_model_learns_what_constant_matrices_cannot(model):
    settings = {"order": 8, "horizon": 10, "steps": 300, "linear_decoder": True, "width": 16, "depth": 1}
    test_data = simulate_steered_rotation(1)
    lifted_nmse = kr.evaluate(kr.train(simulate_steered_rotation(0), **settings), test_data, steps=10).nmse
    assert kr.evaluate(model, test_data, steps=10).nmse < 0.1 * lifted_nmse


def test_bilinear_model_is_fine_tuned_to_another_gain(model):
    tuned = kr.fine_tune(model, simulate_steered_rotation(2, gain=0.2), steps=100)
    assert tuned.N.any()
    assert tuned.scores["nmse"] < 0.3 * tuned.scores["nmse_before"]
