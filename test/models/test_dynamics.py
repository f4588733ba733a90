"""The defaults and fallbacks for a dynamics type that implements only the abstract members."""

from dataclasses import replace

import numpy as np
import pytest
from toy_systems import OpaqueDynamics, create_random_model

import koopman_ros as kr
from koopman_ros.io.container import StoredObject, read_container
from koopman_ros.models.adaptation import OnlineAdapter
from koopman_ros.models.dynamics import DYNAMICS_TYPES, deserialize_dynamics, serialize_dynamics

SHAPES = ["lifted", "bilinear", "discrete", "continuous", "context", "linear"]


DYNAMICS_TYPES.register(OpaqueDynamics.type_tag, OpaqueDynamics)


def wrap_dynamics(model, dynamics_class=OpaqueDynamics):
    dynamics = dynamics_class(model.dynamics, model.history, model.dynamics.input_window)
    return replace(model, kind="opaque", dynamics=dynamics)


def sample_arguments(row_count, steps, batch_shape=()):
    rng = np.random.default_rng(0)
    states = rng.normal(size=(*batch_shape, row_count, 7))
    return states, rng.normal(size=(*batch_shape, row_count - 1 + steps, 3))


@pytest.mark.parametrize("settings", [{}, {"relift": 4}])
@pytest.mark.parametrize(("row_count", "batch_shape"), [(1, ()), (9, (20,)), (4, (0,))])
def test_numpy_fallback_matches_kernel(settings, row_count, batch_shape):
    reference = create_random_model("lifted", settings=settings)
    model = wrap_dynamics(reference)
    arguments = (*sample_arguments(row_count, 10, batch_shape), 10)
    assert model.kernel is None
    np.testing.assert_allclose(model.forecast(*arguments), reference.forecast(*arguments), atol=1e-4)


def test_numpy_fallback_rejects_non_finite_values():
    model = wrap_dynamics(create_random_model("discrete", activation="cubic"))
    states, inputs = sample_arguments(4, 10)
    with pytest.raises(kr.KoopmanError, match="diverges"):
        model.forecast(1e200 * states, inputs, 10)
    inputs[-1, 2] = np.nan
    with pytest.raises(kr.KoopmanError, match="'u2' contains NaN"):
        model.forecast(states, inputs, 10)


@pytest.mark.parametrize("shape", SHAPES)
def test_finite_difference_jacobians_match_exact_ones(shape):
    reference = create_random_model(shape, activation="tanh")
    states, inputs = sample_arguments(4, 1)
    expected = reference.linearise(states, inputs)
    actual = wrap_dynamics(reference).linearise(states, inputs)
    for name in ("A", "B", "C", "drift", "y0"):
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), atol=1e-7, err_msg=name)


def test_finite_difference_decoder_jacobian_accepts_batches():
    reference = create_random_model("lifted")
    z = np.random.default_rng(0).normal(size=(5, reference.order))
    actual = wrap_dynamics(reference).dynamics.compute_decoder_jacobian(z)
    np.testing.assert_allclose(actual, reference.dynamics.compute_decoder_jacobian(z), atol=1e-7)


def test_registered_type_is_saved_in_format_3_and_loads(tmp_path):
    model = wrap_dynamics(create_random_model("context", baseline=create_random_model("linear")))
    model.save(tmp_path / "model")
    with pytest.raises(kr.KoopmanError, match="has format 3"):
        read_container(tmp_path / "model", "model", 2)
    arguments = (*sample_arguments(4, 10), 10)
    np.testing.assert_array_equal(
        kr.load(tmp_path / "model").forecast(*arguments), model.forecast(*arguments)
    )


def test_loading_unregistered_type_names_it():
    class UnregisteredDynamics(OpaqueDynamics):
        type_tag = "test_unregistered"

    model = wrap_dynamics(create_random_model("linear"), UnregisteredDynamics)
    with pytest.raises(kr.KoopmanError, match="'test_unregistered' is not registered"):
        deserialize_dynamics(*serialize_dynamics(model.dynamics))


def test_reserved_array_key_is_rejected(tmp_path):
    class CollidingDynamics(OpaqueDynamics):
        def to_arrays(self):
            return StoredObject({}, {"modes.values": np.ones(3)})

    with pytest.raises(kr.KoopmanError, match=r"'modes\.values' .* reserved prefix"):
        wrap_dynamics(create_random_model("linear"), CollidingDynamics).save(tmp_path / "model")


@pytest.mark.parametrize(
    ("use_feature", "message"),
    [
        (lambda model, directory: model.export(directory / "model.onnx"), "cannot be exported"),
        (lambda model, directory: model.export(directory / "model.npz"), "cannot be exported"),
        (lambda model, _: model.A, "no constant A"),
        (lambda model, _: model.B, "no constant A"),
        (lambda model, _: OnlineAdapter(model), "does not support online adaptation"),
    ],
)
def test_unsupported_feature_raises(tmp_path, use_feature, message):
    with pytest.raises(kr.KoopmanError, match=message):
        use_feature(wrap_dynamics(create_random_model("linear")), tmp_path)
