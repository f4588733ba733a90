"""The forecast, its compiled kernel, and its lifted and linearised forms."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit
from toy_systems import ANCHORED_FIELDS, create_random_model

from koopman_ros import KoopmanError
from koopman_ros.models.kernels.forecast import ForecastKernel
from koopman_ros.models.kernels.simd import apply_activation_in_place
from koopman_ros.models.residual_mlp import ACTIVATIONS
from koopman_ros.models.rollout import forecast_states

SHAPES = ["lifted", "bilinear", "discrete", "continuous", "context", "linear"]


def sample_arguments(model, row_count, steps, batch_shape=(), seed=1):
    """Return random states and inputs for a forecast from `row_count` rows."""
    rng = np.random.default_rng(seed)
    states = rng.normal(size=(*batch_shape, row_count, len(model.state_names)))
    inputs = rng.normal(size=(*batch_shape, row_count - 1 + steps, len(model.input_names)))
    return states, inputs


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("input_count", "history", "steps"), [(3, 4, 113), (0, 1, 7), (1, 2, 1), (0, 60, 3)])
def test_kernel_matches_numpy_reference(shape, activation, input_count, history, steps):
    widths = [21] if activation == "cubic" else [70, 21]
    history = max(history, 3) if shape == "context" else history
    model = create_random_model(
        shape, input_count=input_count, history=history, activation=activation, widths=widths
    )
    states, inputs = sample_arguments(model, history, steps, (3,))
    expected = forecast_states(model.dynamics, model.normalizer, states, inputs)
    tolerance = (1e-12 if shape == "linear" else 5e-5) * np.abs(expected).max()
    np.testing.assert_allclose(model.forecast(states, inputs, steps), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("widths", [(192, 256), (70, 21)])
def test_bfloat16_weights_are_compressed_without_changing_the_forecast(widths):
    model = create_random_model("discrete", widths=widths)
    float32_kernel = ForecastKernel(model.dynamics, model.normalizer)
    for array in model.dynamics.step.to_arrays().values():
        array.view(np.uint32)[:] &= 0xFFFF0000
    bfloat16_kernel = ForecastKernel(model.dynamics, model.normalizer)
    assert bfloat16_kernel.packed.networks.weights.size < 0.9 * float32_kernel.packed.networks.weights.size

    states, inputs = sample_arguments(model, 4, 20, (2,))
    expected = forecast_states(model.dynamics, model.normalizer, states, inputs)
    tolerance = 5e-5 * np.abs(expected).max()
    np.testing.assert_allclose(bfloat16_kernel(states, inputs), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize(("name", "reference"), [("silu", lambda x: x * expit(x)), ("tanh", np.tanh)])
def test_compiled_activation_has_single_precision(name, reference):
    x = np.concatenate([np.linspace(-40, 40, 8001), [-1e30, 1e30]]).astype(np.float32)
    result = x.copy()
    apply_activation_in_place(result, len(x), ACTIVATIONS.index(name))
    np.testing.assert_allclose(result, reference(x.astype(float)), atol=2e-6, rtol=2e-6)


@pytest.mark.parametrize("shape", ["lifted", "bilinear", "linear"])
@pytest.mark.parametrize("normalizer_fields", [{}, ANCHORED_FIELDS])
@pytest.mark.parametrize("row_count", [1, 9])
def test_forecast_equals_lift_linear_recurrence_and_decode(shape, normalizer_fields, row_count):
    model = create_random_model(shape, normalizer_fields=normalizer_fields)
    states, inputs = sample_arguments(model, row_count, 30)
    z = model.lift(states, inputs)
    outputs = []
    for v in model.lift_inputs(inputs, 30):
        z = (model.A + np.tensordot(v, model.N, 1)) @ z + model.B @ v
        outputs.append(model.decode(z))
    np.testing.assert_allclose(outputs, model.forecast(states, inputs, 30), atol=1e-4)


@pytest.mark.parametrize("shape", SHAPES)
def test_forecast_is_causal(shape):
    model = create_random_model(shape)
    states, inputs = sample_arguments(model, 6, 20)
    changed_inputs = inputs.copy()
    changed_inputs[5 + 12 :] += 1
    original = model.forecast(states, inputs, 20)
    changed = model.forecast(states, changed_inputs, 20)
    np.testing.assert_array_equal(original[:12], changed[:12])
    assert np.abs(original[12] - changed[12]).max() > 1e-3


@pytest.mark.parametrize("settings", [{}, {"relift": 3}])
def test_long_history_is_truncated_and_short_history_is_padded(settings):
    model = create_random_model("lifted", settings=settings)
    states, inputs = sample_arguments(model, 10, 5, (4,))
    batch_forecast = model.forecast(states, inputs, 5)
    np.testing.assert_array_equal(model.forecast(states[2, -4:], inputs[2, -8:], 5), batch_forecast[2])
    short_arguments = (states[0, -2:], inputs[0, -6:])
    padded_arguments = [np.vstack([rows[:1], rows[:1], rows]) for rows in short_arguments]
    np.testing.assert_array_equal(model.forecast(*short_arguments, 5), model.forecast(*padded_arguments, 5))


@pytest.mark.parametrize("row_count", [1, 2, 3, 7, 12])
def test_context_pools_only_the_unpadded_rows(row_count):
    model = create_random_model("context", history=12)
    states, inputs = sample_arguments(model, row_count, 5)
    y = model.normalizer.normalize_states(states, states[-1])
    u = model.normalizer.normalize_inputs(inputs)
    windows = [np.hstack([y[k], u[k], y[k + 1], u[k + 1], y[k + 2]]) for k in range(row_count - 2)]
    outputs = [model.dynamics.context_encoder(window) for window in windows]
    a, b = np.reshape(outputs, (-1, 2, 3)).swapaxes(0, 1)
    plain_model = replace(model, dynamics=replace(model.dynamics, context_encoder=None, history=2))
    z = plain_model.lift(states, inputs)
    z[-3:] += a.sum(axis=0) / (1 + (b**2).sum(axis=0))
    np.testing.assert_allclose(model.lift(states, inputs), z, atol=1e-9)
    trajectory = plain_model.dynamics.rollout(z[None], np.vstack([u[:1], u])[None, -6:])[0]
    np.testing.assert_allclose(model.forecast(states, inputs, 5), model.decode(trajectory), atol=1e-4)


def test_model_can_be_pickled_after_a_forecast():
    model = create_random_model("lifted")
    states, inputs = sample_arguments(model, 4, 5)
    expected = model.forecast(states, inputs, 5)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).forecast(states, inputs, 5), expected)


def test_forecast_accepts_read_only_and_strided_arrays():
    model = create_random_model("lifted")
    states, inputs = sample_arguments(model, 4, 5)
    expected = model.forecast(states, inputs, 5)
    states.flags.writeable = False
    np.testing.assert_array_equal(model.forecast(states, np.asfortranarray(inputs), 5), expected)


def test_relifting_restarts_from_the_forecast():
    model = create_random_model("lifted")
    relifting_model = create_random_model("lifted", settings={"relift": 5})
    states, inputs = sample_arguments(model, 4, 8)
    first_segment = model.forecast(states, inputs[:8], 5)
    second_segment = model.forecast(np.vstack([states, first_segment]), inputs, 3)
    expected = np.vstack([first_segment, second_segment])
    np.testing.assert_array_equal(relifting_model.forecast(states, inputs, 8), expected)


@pytest.mark.parametrize("settings", [{}, {"relift": 3}])
def test_uncompiled_forecast_matches_the_kernel_without_creating_it(settings):
    model = create_random_model("lifted", settings=settings)
    states, inputs = sample_arguments(model, 6, 8)
    future = model.forecast(states, inputs, 8, is_compiled=False)
    with pytest.raises(KoopmanError, match="diverges"):
        model.forecast(states * 1e200, inputs, 8, is_compiled=False)
    assert "kernel" not in vars(model)
    np.testing.assert_allclose(future, model.forecast(states, inputs, 8), atol=1e-4)


def test_forecast_is_equivariant_to_offsets_whole_turns_and_quaternion_signs():
    model = create_random_model("discrete", normalizer_fields=ANCHORED_FIELDS)
    states, inputs = sample_arguments(model, 4, 10)
    sign = np.array([1, 1, 1, -1, -1, -1, -1])
    offset = np.array([1e6, 6 * np.pi, -720, 0, 0, 0, 0])
    expected = model.forecast(states, inputs, 10) * sign + offset
    np.testing.assert_allclose(
        model.forecast(states * sign + offset, inputs, 10), expected, atol=1e-5, rtol=0
    )


@pytest.mark.parametrize("shape", SHAPES)
def test_linearisation_matches_finite_differences(shape):
    model = create_random_model(shape, activation="tanh")
    order = model.order
    states, inputs = sample_arguments(model, 4, 1)
    system = model.linearise(states, inputs)
    z = model.lift(states, inputs)

    def compute_next_z(latent_change=0.0, input_change=0.0):
        changed_inputs = inputs.copy()
        changed_inputs[-1] += input_change
        normalized_inputs = model.normalizer.normalize_inputs(changed_inputs)
        return model.dynamics.rollout((z + latent_change)[None], normalized_inputs[None])[0, 0]

    np.testing.assert_allclose((system.x0 + system.drift)[:order], compute_next_z(), atol=1e-6)
    du = np.array([0.02, -0.01, 0.015])
    input_response = (compute_next_z(input_change=du) - compute_next_z(input_change=-du)) / 2
    np.testing.assert_allclose((system.B @ du)[:order], input_response, atol=2e-5)
    dz = np.random.default_rng(2).normal(size=order) * 1e-4
    latent_response = (compute_next_z(latent_change=dz) - compute_next_z(latent_change=-dz)) / 2
    np.testing.assert_allclose(system.A[:order, :order] @ dz, latent_response, atol=1e-9)
    output_response = (model.decode(z + dz) - model.decode(z - dz)) / 2
    np.testing.assert_allclose(system.C[:, :order] @ dz, output_response, atol=1e-9)


@pytest.mark.parametrize(
    ("corrupt_arguments", "message"),
    [
        (lambda y, u: (y[:, :3], u, 5), r"states has shape \(4, 3\); expected \(n, 7\)"),
        (lambda y, u: (y[:0], u, 5), "n >= 1"),
        (lambda y, u: (y, u[:-1], 5), r"inputs has shape \(7, 3\); expected \(8, 3\)"),
        (lambda y, u: (y, None, 5), "needs its 3 inputs"),
        (lambda y, u: (y, u, 0), "steps is 0"),
        (lambda y, u: (y, u, 2.5), "steps is 2.5"),
        (lambda y, u: (y, u, 10**12), "reduce steps"),
        (lambda y, u: ("text", u, 5), "arrays of numbers"),
        (lambda y, u: (y * np.where(np.arange(7) == 2, np.nan, 1), u, 5), "'x2' contains NaN"),
        (lambda y, u: (y, u * np.array([1, np.inf, 1]), 5), "'u1' contains NaN"),
        (lambda y, u: (y * 1e200, u, 5), "diverges"),
    ],
)
def test_error_names_the_invalid_argument(corrupt_arguments, message):
    model = create_random_model("lifted")
    with pytest.raises(KoopmanError, match=message):
        model.forecast(*corrupt_arguments(*sample_arguments(model, 4, 5)))


@pytest.mark.parametrize("row_count", [1, 6])
def test_batch_of_large_linear_model_matches_single_forecasts(row_count):
    model = create_random_model("linear", order=130)
    states, inputs = sample_arguments(model, row_count, 10, (20,), seed=0)
    expected = [model.forecast(*arguments, 10) for arguments in zip(states, inputs, strict=True)]
    np.testing.assert_allclose(model.forecast(states, inputs, 10), expected, atol=1e-10)
    inputs[3, -1, 0] = np.nan
    with pytest.raises(KoopmanError, match="NaN"):
        model.forecast(states, inputs, 10)
