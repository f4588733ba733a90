"""The whole forecast in torch, ONNX, CasADi and C, each against `Model.forecast`."""

import ctypes
import json
import runpy
import subprocess
from dataclasses import replace
from pathlib import Path

import casadi
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from structured_plants import create_drive_dataset
from toy_systems import ANCHORED_FIELDS, create_random_model

import koopman_ros as kr
from koopman_ros.plants.textbook import simulate_dataset

STEPS = 23
CASES = [
    ("lifted", {}),
    ("bilinear", {}),
    ("lifted", {"input_count": 0, "activation": "tanh"}),
    ("lifted", {"settings": {"relift": 3}, "normalizer_fields": ANCHORED_FIELDS}),
    ("lifted", {"settings": {"relift": 10}, "history": 1, "input_count": 0}),
    ("discrete", {"activation": "cubic", "widths": (16,), "normalizer_fields": ANCHORED_FIELDS}),
    ("discrete", {"input_count": 0}),
    ("continuous", {"history": 1}),
    ("context", {"history": 9, "normalizer_fields": ANCHORED_FIELDS}),
    ("context", {"input_count": 0}),
    ("linear", {"normalizer_fields": ANCHORED_FIELDS}),
    ("pose", {}),
]


def create_case(shape, options):
    """Return a model, and a batch of histories and inputs for it."""
    rng = np.random.default_rng(1)
    if shape == "pose":
        data = create_drive_dataset("quaternion")
        pose = {"position": data.state_names[:2], "heading": "pose.orientation.w"}
        model = kr.train(data, "linear", pose=pose, history=3, observables=["abs('twist.linear.x') ** 3"])
        states = np.array([episode.states[50 : 50 + model.history] for episode in data.episodes])
    else:
        model = create_random_model(shape, **options)
        states = rng.normal(size=(9, model.history, 7))
    states[0, :-1] = states[0, 0]  # a padded history
    if "normalizer_fields" in options:
        states[..., :3] += rng.integers(-50, 50, (9, 1, 3)) * [1e4, 2 * np.pi, 360]
    return model, states, rng.normal(size=(len(states), model.history - 1 + STEPS, len(model.input_names)))


def forecast_in_torch(model, states, inputs, _):
    return model.to_torch()(
        torch.tensor(states), torch.tensor(inputs) if inputs.size else None, STEPS
    ).numpy()


def forecast_in_onnx(model, states, inputs, directory):
    path = directory / "model.onnx"
    assert model.export(path, STEPS) == []
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    assert json.loads(session.get_modelmeta().custom_metadata_map["state_names"]) == model.state_names
    return session.run(None, {"states": states} | ({"inputs": inputs} if inputs.size else {}))[0]


def forecast_in_casadi(model, states, inputs, directory):
    model.export(directory / "model.casadi", STEPS)
    function = casadi.Function.load(str(directory / "model.casadi"))
    return np.array([function(*window).full() for window in zip(states, inputs, strict=True)])


def forecast_in_c(model, states, inputs, directory):
    names = ["*/ #error ??/", *model.state_names[1:]]
    replace(model, schema=replace(model.schema, state_names=names)).export(directory / "My robot.c")
    command = ["cc", "-std=c99", "-Werror", "-shared", "-fPIC", "My robot.c", "-o", "model.so", "-lm"]
    subprocess.run(command, cwd=directory, check=True)
    library = ctypes.CDLL(str(directory / "model.so"))
    future = np.empty((len(states), STEPS, states.shape[2]))
    for history, plan, result in zip(states, inputs, future, strict=True):
        library.my_robot_forecast(history.ctypes, plan.ctypes, STEPS, result.ctypes)
    return future


@pytest.mark.parametrize("forecast", [forecast_in_torch, forecast_in_onnx, forecast_in_casadi, forecast_in_c])
@pytest.mark.parametrize(("shape", "options"), CASES)
def test_export_reproduces_the_forecast(forecast, shape, options, tmp_path):
    model, states, inputs = create_case(shape, options)
    errors = forecast(model, states, inputs, tmp_path) - model.forecast(states, inputs, STEPS)
    assert (np.abs(errors) / model.state_std).max() < 1e-4


@pytest.mark.parametrize("shape", ["bilinear", "context", "pose"])
def test_gradients_match_finite_differences(shape):
    model, states, inputs = create_case(shape, {})
    arguments = [
        torch.tensor(part, requires_grad=True) for part in (states[1], inputs[1, : model.history + 2])
    ]
    module = model.to_torch()
    assert torch.autograd.gradcheck(lambda *parts: module(*parts, steps=3), arguments)

    plan = casadi.MX.sym("plan", *arguments[1].shape)
    total = casadi.sum1(casadi.sum2(model.to_casadi(3)(states[1], plan)))
    gradient = casadi.Function("compute_gradient", [plan], [casadi.gradient(total, plan)])(
        arguments[1].detach().numpy()
    )
    (expected,) = torch.autograd.grad(module(*arguments, steps=3).sum(), arguments[1])
    np.testing.assert_allclose(gradient.full(), expected, atol=1e-9)


@pytest.mark.parametrize("row_count", [1, 2, 9])
def test_one_history_of_any_length_broadcasts_over_plans(row_count):
    model = create_random_model("lifted")
    rng = np.random.default_rng(0)
    states = rng.normal(size=(row_count, 7))
    plans = rng.normal(size=(5, row_count - 1 + STEPS, 3))
    expected = [model.forecast(states, plan, STEPS) for plan in plans]

    np.testing.assert_array_equal(model.forecast(states, plans, STEPS), expected)
    future = model.to_torch()(torch.tensor(states).float(), torch.tensor(plans).float(), STEPS)
    assert future.dtype == torch.float32
    np.testing.assert_allclose(future, expected, atol=1e-3)


def test_stepping_a_module_gives_its_forecast():
    model, states, inputs = create_case("bilinear", {})
    module = model.to_torch()
    past_inputs, plans = torch.tensor(inputs).split([model.history - 1, STEPS], dim=1)
    memory = module.initialize(torch.tensor(states), past_inputs)
    for row in plans.unbind(1):
        memory = module.step(memory, row)
    np.testing.assert_allclose(memory[:, -7:], model.forecast(states, inputs, STEPS)[:, -1], atol=1e-4)


def test_a_module_computes_on_the_device_of_its_arguments():
    module = create_random_model("lifted").to_torch().to("meta")
    future = module(torch.zeros(4, 7, device="meta"), torch.zeros(6, 8, 3, device="meta"), 5)
    assert (future.device.type, future.shape) == ("meta", (6, 5, 7))


def test_the_mppi_example_reaches_its_goal():
    data = simulate_dataset("differential_drive", episode_count=3)
    model = kr.train(
        data, "linear", history=2, pose={"position": data.state_names[:2], "heading": data.state_names[2]}
    )
    example = runpy.run_path(Path(__file__).parents[2] / "examples/mppi.py")
    assert example["drive_to_goal"](model) < 0.1


@pytest.mark.parametrize("real_type", ["double", "float"])
def test_two_c_files_compile_together_without_warnings(tmp_path, real_type):
    create_random_model("bilinear").export(tmp_path / "first.c")
    create_random_model("context").export(tmp_path / "second.c")
    (tmp_path / "main.c").write_text(
        '#include "first.c"\n#include "second.c"\nint main(void) { return 0; }\n'
    )
    options = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror", f"-Dcasadi_real={real_type}"]
    result = subprocess.run(["cc", *options, "main.c", "-lm"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
