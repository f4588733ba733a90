"""Saving and loading models, in the current and in released formats."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from toy_systems import create_random_model

import koopman_ros as kr
from koopman_ros.io.container import read_container, write_container

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"


@pytest.mark.parametrize("shape", ["lifted", "bilinear", "discrete", "continuous", "context", "linear"])
def test_save_and_load_round_trip(tmp_path, shape):
    baseline = create_random_model("linear")
    model = create_random_model(shape, activation="tanh", baseline=baseline, scores={"nmse": 0.1})
    path = tmp_path / "new directory" / "model.safetensors"
    model.save(path)
    loaded = kr.load(path)
    arguments = (np.ones((5, 7)), np.ones((14, 3)), 10)
    np.testing.assert_array_equal(loaded.forecast(*arguments), model.forecast(*arguments))
    np.testing.assert_array_equal(loaded.baseline.forecast(*arguments), baseline.forecast(*arguments))
    assert loaded.to_arrays().description == model.to_arrays().description


def test_save_does_not_overwrite_existing_file(tmp_path):
    path = tmp_path / "model.safetensors"
    path.write_text("original")
    with pytest.raises(kr.KoopmanError, match="already exists"):
        create_random_model("linear").save(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["original"]


@pytest.mark.parametrize(
    ("corrupt_file", "message"),
    [
        (lambda path: path.unlink(), "no model file"),
        (lambda path: path.write_bytes(b""), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:-4] + b"\1\2\3\4"), "checksum"),
        (lambda path: save_file({"w": np.ones(3)}, path), "not a koopman_ros model"),
        (lambda path: write_container(path, "model", 99, {}, {}, overwrite=True), "upgrade koopman_ros"),
        (
            lambda path: write_container(path, "controller", 1, {}, {}, overwrite=True),
            "contains a controller",
        ),
    ],
)
def test_invalid_file_is_rejected_with_its_cause(tmp_path, corrupt_file, message):
    path = tmp_path / "model.safetensors"
    create_random_model("lifted").save(path)
    corrupt_file(path)
    with pytest.raises(kr.KoopmanError, match=message):
        kr.load(path)


def test_forecasting_and_linear_training_import_no_optional_dependencies(tmp_path):
    path = tmp_path / "model.safetensors"
    create_random_model("lifted", input_count=0).save(path)
    script = f"""
import sys, numpy as np, koopman_ros as kr
kr.load({str(path)!r}).forecast(np.ones((1, 7)))
kr.train(kr.Dataset.from_arrays(np.sin(np.arange(200.0))), kind="linear")
print(sorted({{"torch", "rclpy", "pybullet"}} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


@pytest.mark.parametrize(
    ("name", "expected_state", "expected_upper_bound"),
    [
        ("koopman_format_1", [0.717788, 0.20747], [0.853352, 0.325233]),
        ("neural_format_1", [0.855968, 0.061593], [0.858014, 0.062257]),
    ],
)
def test_format_1_file_gives_released_forecast(name, expected_state, expected_upper_bound):
    model = kr.load(STORED_DIRECTORY / f"{name}.safetensors")
    arguments = (np.full((1, 2), 0.3), np.full((10, 1), 0.5), 10)
    np.testing.assert_allclose(model.forecast(*arguments)[-1], expected_state, atol=1e-4)
    np.testing.assert_allclose(model.band(*arguments)[1][-1], expected_upper_bound, atol=1e-4)
    assert model.baseline.kind == "linear"
    assert model.spectrum().modes


def test_format_2_file_with_context_gives_released_forecast():
    model = kr.load(STORED_DIRECTORY / "neural_format_2.safetensors")
    rows = np.arange(29.0)[:, None]
    future = model.forecast(0.3 * np.sin(rows[:20] / 4 + [0, 1.5]), np.cos(rows), 10)
    np.testing.assert_allclose(future[-1], [-0.117087, 0.126416], atol=1e-4)


@pytest.mark.parametrize("shape", ["lifted", "discrete", "context"])
def test_built_in_dynamics_are_saved_in_format_2(tmp_path, shape):
    path = tmp_path / "model.safetensors"
    create_random_model(shape).save(path)
    with pytest.raises(kr.KoopmanError, match="has format 2"):
        read_container(path, "model", 1)


@pytest.mark.parametrize("name", ["linear_pose", "koopman", "neural_continuous", "neural_context"])
def test_saving_released_file_again_adds_only_type_tags(name):
    path = STORED_DIRECTORY / "models" / f"{name}.safetensors"
    released = read_container(path, "model", 2)
    description, arrays = kr.load(path).to_arrays()
    assert description == released.description
    other_arrays = {key: array for key, array in arrays.items() if not key.endswith("dynamics.type_tag")}
    np.testing.assert_equal(other_arrays, released.arrays)
