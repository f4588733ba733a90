"""Export of matrices, to MATLAB, NumPy and python-control."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.io import loadmat
from scipy.signal import cont2discrete
from toy_systems import (
    ANCHORED_FIELDS,
    LINEAR_A,
    LINEAR_B,
    create_dataset,
    create_random_model,
    simulate_linear_system,
)

import koopman_ros as kr

STEPS = 23


def rename_states(model, state_names):
    return replace(model, schema=replace(model.schema, state_names=state_names))


@pytest.mark.parametrize("suffix", [".npz", ".mat"])
@pytest.mark.parametrize("shape", ["linear", "lifted"])
def test_exported_matrices_reproduce_linear_forecast(tmp_path, shape, suffix):
    model = create_random_model(shape, widths=())
    model = rename_states(model, ["längere", *model.state_names[1:]])
    path = tmp_path / f"model{suffix}"
    assert model.export(path) == []
    arrays = np.load(path) if suffix == ".npz" else loadmat(path, squeeze_me=True)
    rng = np.random.default_rng(0)
    states = rng.normal(size=(4, 7))
    inputs = rng.normal(size=(3 + STEPS, 3))

    u = inputs - arrays["input_mean"]
    x = arrays["E"] @ np.append(states - arrays["state_mean"], u[:3])
    outputs = []
    for step in range(STEPS):
        x = arrays["A"] @ x + arrays["B"] @ u[3 + step] + arrays["drift"]
        outputs.append(arrays["y0"] + arrays["C"] @ x)
    assert outputs == pytest.approx(model.forecast(states, inputs, STEPS), abs=1e-4)
    assert list(arrays["state_names"]) == model.state_names


def test_continuous_matrices_give_the_forecast_under_a_zero_order_hold(tmp_path):
    model = create_random_model("lifted", widths=(), history=1)
    assert (model.dynamics.real_poles < 0).any()
    model.export(tmp_path / "model.npz", continuous=True)
    arrays = np.load(tmp_path / "model.npz")
    input_matrix = np.column_stack([arrays["B"], arrays["drift"]])
    a, b, *_ = cont2discrete((arrays["A"], input_matrix, arrays["C"], 0), model.dt)
    rng = np.random.default_rng(0)
    states = rng.normal(size=(1, 7))
    inputs = rng.normal(size=(STEPS, 3))
    x = arrays["E"] @ (states[0] - arrays["state_mean"])
    for u in inputs:
        x = a @ x + b @ np.append(u - arrays["input_mean"], 1)
    assert arrays["y0"] + arrays["C"] @ x == pytest.approx(
        model.forecast(states, inputs, STEPS)[-1], abs=1e-4
    )
    with pytest.raises(kr.KoopmanError, match="bilinear"):
        create_random_model("bilinear").export(tmp_path / "other.npz", continuous=True)


def test_exported_bilinear_matrices_are_the_derivatives_of_the_transition_matrix(tmp_path):
    model = create_random_model("bilinear", widths=(), history=1)
    model.export(tmp_path / "model.npz")
    arrays = np.load(tmp_path / "model.npz")
    deviation = np.array([0.3, -1.0, 0.5])
    system = model.linearise(model.normalizer.mean, arrays["input_mean"] + deviation)
    assert np.abs(system.A - arrays["A"]).max() > 1e-3
    np.testing.assert_allclose(arrays["A"] + np.tensordot(deviation, arrays["N"], 1), system.A, atol=1e-6)


def test_matrix_export_lists_omitted_parts(tmp_path):
    model = create_random_model("lifted", normalizer_fields=ANCHORED_FIELDS, settings={"relift": 5})
    omissions = model.export(tmp_path / "model.npz")
    arrays = np.load(tmp_path / "model.npz")
    assert arrays["leaves_out"].tolist() == omissions
    assert "E" not in arrays
    for phrase in ("encoder", "decoder", "inputs pass", "newest sample", "every 5 steps"):
        assert sum(phrase in omission for omission in omissions) == 1


@pytest.mark.parametrize(
    ("shape", "file_name", "steps", "message"),
    [
        ("discrete", "model.mat", 50, "no constant A"),
        ("linear", "model.txt", 50, "use the suffix"),
        ("linear", "model.onnx", 0, "steps is 0"),
        ("linear", "existing.npz", 50, "already exists"),
    ],
)
def test_invalid_export_raises_and_writes_nothing(tmp_path, shape, file_name, steps, message):
    (tmp_path / "existing.npz").write_text("original")
    with pytest.raises(kr.KoopmanError, match=message):
        create_random_model(shape).export(tmp_path / file_name, steps)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("existing.npz", "original")]


def test_state_space_matches_true_system():
    control = pytest.importorskip("control")
    model = kr.train(create_dataset(*simulate_linear_system()), "linear")
    system = rename_states(model, ["/a.x", "/a.y", "/a.z"]).state_space()
    assert system.dt == 0.1
    assert control.dcgain(system) == pytest.approx(np.linalg.solve(np.eye(3) - LINEAR_A, LINEAR_B), abs=1e-6)


def test_state_space_of_neural_model_requires_operating_point():
    pytest.importorskip("control")
    model = create_random_model("discrete")
    with pytest.raises(kr.KoopmanError, match="near an operating point"):
        model.state_space()
    assert model.state_space(np.zeros(7), np.zeros(3)).nstates == 19
