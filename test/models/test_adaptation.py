"""Least-squares updates and online adaptation."""

from dataclasses import replace

import numpy as np
import pytest
from loaded_spring import create_spring_dataset, simulate_spring
from toy_systems import create_dataset, create_random_model, simulate_linear_system

import koopman_ros as kr
from koopman_ros.models.adaptation import OnlineAdapter
from koopman_ros.models.least_squares_updates import ReadoutUpdate, StepUpdate


def feed_episode(adapter, states, inputs):
    for stop in range(adapter.window_row_count, len(states), adapter.stride):
        start = stop - adapter.window_row_count
        adapter.learn_window(states[start:stop], inputs[start : stop - 1])


@pytest.fixture(scope="module")
def model():
    return kr.train(create_spring_dataset(0, 20), "linear", history=3)


def test_adaptation_removes_most_of_the_added_error(model):
    change = {"change_row": 0, "stiffness": 1.6, "strength": 0.6}
    original_arrays = {name: array.copy() for name, array in model.to_arrays().arrays.items()}
    adapter = OnlineAdapter(model)
    states, inputs = simulate_spring(1, rows=1500, **change)
    feed_episode(adapter, states[0], inputs[0])

    changed_data = create_spring_dataset(1, **change)
    nominal_nmse = kr.evaluate(model, create_spring_dataset(1)).nmse
    trained_nmse = kr.evaluate(model, changed_data).nmse
    adapted_nmse = kr.evaluate(adapter.model, changed_data).nmse
    assert adapted_nmse - nominal_nmse < 0.1 * (trained_nmse - nominal_nmse)
    np.testing.assert_equal(model.to_arrays().arrays, original_arrays)


def test_koopman_model_with_raw_inputs_adapts_its_step():
    pytest.importorskip("torch")
    model = kr.train(create_dataset(*simulate_linear_system()), "koopman")
    states, inputs = simulate_linear_system(seed=1, episodes=1, steps=1000)
    adapter = OnlineAdapter(model)
    feed_episode(adapter, states[0], 2 * inputs[0])
    changed_data = create_dataset(states, 2 * inputs)
    assert kr.evaluate(adapter.model, changed_data).nmse < 1e-3 * kr.evaluate(model, changed_data).nmse


def test_readout_update_recovers_changed_output_layer():
    model = create_random_model("lifted")
    decoder = model.dynamics.decoder
    true_decoder = replace(decoder, readout=3 * decoder.readout, bias=decoder.bias + np.float32(0.3))
    true_model = replace(model, dynamics=model.dynamics.replace_decoder(true_decoder))
    rng = np.random.default_rng(0)
    states = rng.normal(size=(200, 4, 7))
    inputs = rng.normal(size=(200, 23, 3))
    future = true_model.forecast(states, inputs, 20)

    update = ReadoutUpdate(model.dynamics, model.normalizer)
    update.add_windows(np.hstack([states, future])[:100], inputs[:100])
    updated_model = replace(model, dynamics=update.solve_dynamics())
    original_error = (model.forecast(states, inputs, 20) - future)[100:].std()
    updated_error = (updated_model.forecast(states, inputs, 20) - future)[100:].std()
    assert updated_error < 0.02 * original_error


def test_unexcited_windows_and_outliers_are_ignored(model):
    adapter = OnlineAdapter(model)
    states, inputs = simulate_spring(1, rows=1000, change_row=0, strength=0.6)
    feed_episode(adapter, states[0], inputs[0])
    adapted_model = adapter.model
    update_count = adapter.update_count
    assert adapted_model is not model

    stationary_states = 0.3 + 1e-3 * np.random.default_rng(0).normal(size=(30_000, 2))
    feed_episode(adapter, stationary_states, np.zeros((30_000, 1)))
    assert adapter.model is adapted_model
    assert adapter.update_count == update_count

    states[0, 400] = 1e30
    feed_episode(adapter, states[0], inputs[0])
    test_data = create_spring_dataset(1, change_row=0, strength=0.6)
    assert kr.evaluate(adapter.model, test_data).nmse < 2 * kr.evaluate(adapted_model, test_data).nmse


def test_step_update_uses_the_initial_context_throughout_a_window():
    model = create_random_model("context", history=9)
    rng = np.random.default_rng(0)
    states = rng.normal(size=(1, 40, 7))
    inputs = rng.normal(size=(1, 39, 3))
    # The reference has no context encoder. The window's context is added to its encoder's bias instead.
    plain_dynamics = replace(model.dynamics, context_encoder=None, history=2)
    plain_model = replace(model, dynamics=plain_dynamics)
    context = (model.lift(states[:, :9], inputs) - plain_model.lift(states[:, :9], inputs))[0]
    encoder = replace(plain_dynamics.encoder, bias=plain_dynamics.encoder.bias + context)

    update = StepUpdate(model.dynamics, model.normalizer)
    update.add_windows(states, inputs)
    reference = StepUpdate(replace(plain_dynamics, encoder=encoder), model.normalizer)
    reference.add_windows(states[:, 7:], inputs[:, 7:])
    assert np.abs(context).max() > 0.01
    np.testing.assert_allclose(update.cross_products, reference.cross_products, atol=1e-6)
