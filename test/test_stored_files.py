"""Files that released versions wrote still open, and give the outputs that they gave then.

Beside each file in `stored/`, an `.npz` of the same name holds the arguments and the outputs of the version
that wrote it: 0.3.0 for `neural_pose`, `bilinear`, `mpc_observer`, `mpc_nonlinear` and `periodic`, and
otherwise 0.2.0. Never regenerate either: add files when a new format is released.
"""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import koopman_ros as kr

STORED_DIRECTORY = Path(__file__).parent / "stored"
MODEL_NAMES = [
    "linear",
    "linear_pose",
    "koopman",
    "koopman_for_control",
    "koopman_relift",
    "koopman_without_inputs",
    "neural",
    "neural_compact",
    "neural_continuous",
    "neural_context",
    "neural_pose",
    "bilinear",
]
CONTROLLER_NAMES = [
    "lqr",
    "mpc",
    "mpc_koopman",
    "mpc_disturbance",
    "mpc_observer",
    "mpc_nonlinear",
    "cycle",
    "periodic",
    "neural",
]
# Networks run in float32, whose rounding depends on the processor's vector width.
FLOAT32_TOLERANCE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture(params=["as_released", "saved_again"])
def open_stored_file(request, tmp_path):
    """Returns the object in a stored file and its expected outputs, optionally after another round trip."""

    def open_file(load, name):
        path = STORED_DIRECTORY / f"{name}.safetensors"
        loaded = load(path)
        if request.param == "saved_again":
            loaded.save(tmp_path / path.name)
            loaded = load(tmp_path / path.name)
        return loaded, dict(np.load(path.with_suffix(".npz")))

    return open_file


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_stored_model_gives_released_outputs(open_stored_file, name):
    model, expected = open_stored_file(kr.load, f"models/{name}")
    states = expected.pop("states")
    inputs = expected.pop("inputs", None)
    future_inputs = None if inputs is None else inputs[-10:]
    low, high = model.band(states, inputs, 10)
    actual = {
        "forecast": model.forecast(states, inputs, 10),
        "single_row_forecast": model.forecast(states[-1:], future_inputs, 10),
        "low": low,
        "high": high,
        "lifted": model.lift(states, inputs),
        "eigenvalues": model.spectrum().eigenvalues,
    }
    if model.baseline:
        actual["baseline_forecast"] = model.baseline.forecast(states, inputs, 10)

    assert actual.keys() == expected.keys()
    for key, values in expected.items():
        assert_allclose(actual[key], values, **FLOAT32_TOLERANCE, err_msg=key)


@pytest.mark.parametrize("name", CONTROLLER_NAMES)
def test_stored_controller_gives_released_commands(open_stored_file, name):
    controller, expected = open_stored_file(kr.load_controller, f"controllers/{name}")
    commands = [controller.command(measurement) for measurement in expected["measurements"]]

    assert_allclose(commands, expected["commands"], **FLOAT32_TOLERANCE)
    assert_array_equal(controller.limits, expected["limits"])


def test_stored_episode_gives_released_rows():
    data = kr.read(STORED_DIRECTORY / "episode")
    expected = np.load(STORED_DIRECTORY / "episode.npz")
    (episode,) = data.episodes

    assert data.state_names == expected["state_names"].tolist()
    assert data.input_names == expected["input_names"].tolist()
    assert_array_equal(episode.time, expected["time"])
    assert_array_equal(episode.states, expected["states"])
    assert_array_equal(episode.inputs, expected["inputs"])
    assert episode.info["plant"] == "msd"
    assert episode.info["settings"]["masses"] == 2
