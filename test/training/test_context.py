import numpy as np
import pytest
from toy_systems import create_dataset, simulate_varied_springs

import koopman_ros as kr
from koopman_ros.training.networks import candidates
from koopman_ros.training.neural import context
from koopman_ros.training.neural.context import CONTEXT_SIZE

SETTINGS = {"kind": "neural", "optimiser": "soap", "width": 32, "depth": 2, "horizon": 10, "steps": 800}


@pytest.fixture(scope="module", autouse=True)
def limit_encoder_history():
    """Limit the encoder to a few rows, as for a system with many channels."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(candidates, "SHORT_HISTORY_FEATURE_COUNT", 0)
        yield


@pytest.fixture(scope="module")
def model():
    return kr.train(create_dataset(*simulate_varied_springs()), **SETTINGS)


def has_context_note(model):
    return any("context" in note for note in model.notes)


def test_context_of_new_episodes_is_estimated_from_their_history(model):
    states, inputs = simulate_varied_springs(1)
    test_data = create_dataset(states, inputs)
    model_without_context = kr.train(create_dataset(*simulate_varied_springs()), context=False, **SETTINGS)
    assert (
        kr.evaluate(model, test_data, 10).nmse < 0.5 * kr.evaluate(model_without_context, test_data, 10).nmse
    )
    assert has_context_note(model)
    assert not has_context_note(model_without_context)

    early_contexts = model.lift(states[:, :100], inputs[:, :100])[:, -CONTEXT_SIZE:]
    late_contexts = model.lift(states[:, :200], inputs[:, :200])[:, -CONTEXT_SIZE:]
    within_episodes = np.mean((early_contexts - late_contexts) ** 2)
    between_episodes = np.mean((early_contexts - late_contexts[::-1]) ** 2)
    assert within_episodes < 0.2 * between_episodes


@pytest.mark.parametrize("continuous", [False, True])
def test_context_is_constant_during_a_forecast(continuous, monkeypatch):
    monkeypatch.setattr(context, "TRIAL_STEP_COUNT", 100)
    states, inputs = simulate_varied_springs()
    model = kr.train(create_dataset(states, inputs), **SETTINGS | {"steps": 200, "continuous": continuous})
    latents = model.lift(states[:3, :60], inputs[:3, :60])
    trajectory = model.dynamics.rollout(latents, inputs[:3, :70])
    np.testing.assert_allclose(trajectory[:, -1, -CONTEXT_SIZE:], latents[:, -CONTEXT_SIZE:], atol=1e-6)
    assert model.dynamics.context_encoder
    assert np.abs(latents[:, -CONTEXT_SIZE:]).max() > 0.1


def test_episodes_with_equal_parameters_get_no_context():
    model = kr.train(create_dataset(*simulate_varied_springs(spread=0.0)), **SETTINGS)
    assert model.dynamics.context_encoder is None
    assert model.dynamics.step.hidden


def test_context_does_not_increase_an_explicit_order(monkeypatch):
    monkeypatch.setattr(context, "TRIAL_STEP_COUNT", 100)
    model = kr.train(create_dataset(*simulate_varied_springs()), order=4, **SETTINGS | {"steps": 200})
    assert model.order == 4


def test_fine_tuning_freezes_the_context_encoder(model):
    states, inputs = simulate_varied_springs(2)
    tuned = kr.fine_tune(model, create_dataset(states, -inputs), steps=100)
    np.testing.assert_array_equal(
        tuned.dynamics.context_encoder.readout, model.dynamics.context_encoder.readout
    )
    assert tuned.history == model.history
    assert tuned.scores["nmse"] < 0.5 * tuned.scores["nmse_before"]
