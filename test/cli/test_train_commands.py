"""`koopman train`, `evaluate`, `predict` and `orders`, run as subprocesses."""

import csv
import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from toy_systems import create_dataset, simulate_duffing

import koopman_ros as kr


class TrainingRun(NamedTuple):
    model_path: Path
    log_path: Path
    states: np.ndarray
    inputs: np.ndarray


def run_command(*arguments, expected_status=0):
    command = [sys.executable, "-m", "koopman_ros", *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == expected_status, process.stderr
    return process


@pytest.fixture(scope="module")
def training_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("commands")
    log_path = directory / "log.csv"
    config_path = directory / "config.yaml"
    model_path = directory / "model.safetensors"
    states, inputs = (episodes[0] for episodes in simulate_duffing(episodes=1, steps=400))
    table = np.column_stack([0.1 * np.arange(400), states, inputs])
    np.savetxt(log_path, table, delimiter=",", header="time,=x,v,force", comments="")
    config_path.write_text("kind: linear\nhistory: 2\ndata:\n  states: ['=x', v]\n")
    options = ["--inputs", "force", "--config", config_path, "--out", model_path, "--json"]
    assert json.loads(run_command("train", log_path, *options).stdout)["history"] == 2
    return TrainingRun(model_path, log_path, states, inputs)


def test_evaluate_matches_an_independent_calculation(training_run):
    model_path, log_path, states, inputs = training_run
    result = json.loads(run_command("evaluate", model_path, log_path, "--steps", 7, "--json").stdout)
    model = kr.load(model_path)
    targets = np.array([states[k + 1 : k + 8] for k in range(1, 393)])
    forecasts = np.array([model.forecast(states[: k + 1], inputs[: k + 7], 7) for k in range(1, 393)])
    std = states.std(axis=0)
    assert result["nmse"] == pytest.approx(np.mean(((forecasts - targets) / std) ** 2))
    assert result["hold_nmse"] == pytest.approx(np.mean(((states[1:393, None] - targets) / std) ** 2))


def test_predict_writes_the_forecast_from_every_row(training_run, tmp_path):
    model_path, log_path, states, inputs = training_run
    for name in ("forecast.npz", "forecast.csv"):
        run_command("predict", model_path, log_path, "--steps", 5, "--out", tmp_path / name)
    arrays = np.load(tmp_path / "forecast.npz")
    assert arrays["forecast"].shape == (396, 5, 2)
    assert arrays["time"][30] == pytest.approx(3.0)
    expected = kr.load(model_path).forecast(states[:31], inputs[:35], 5)
    np.testing.assert_allclose(arrays["forecast"][30], expected)
    header, *rows = csv.reader((tmp_path / "forecast.csv").read_text().splitlines())
    assert header == ["episode", "start", "step", "time", "'=x", "v"]
    np.testing.assert_allclose(np.array(rows, float)[:, 4:], arrays["forecast"].reshape(-1, 2), rtol=1e-8)


def test_orders_suggests_the_system_order(training_run):
    options = ["--states", "v", "--inputs", "force", "--kind", "linear", "--order", 1, "--order", 2]
    process = run_command("orders", training_run.log_path, *options, "--json")
    assert json.loads(process.stdout)["suggested"] == 2


def test_user_errors_print_one_line_and_modify_no_file(training_run, tmp_path):
    model_path = training_run.model_path
    log_path = training_run.log_path
    original_bytes = model_path.read_bytes()
    for arguments, message in [
        (["train", log_path, "--out", model_path], "already exists"),
        (["train", log_path, "--out", tmp_path / "model", "--kind", "deep"], "unknown model kind 'deep'"),
        (["evaluate", log_path, log_path], "not a koopman_ros model"),
        (["predict", model_path, log_path, "--out", tmp_path / "forecast.xlsx"], ".npz or .csv"),
    ]:
        (line,) = run_command(*arguments, expected_status=2).stderr.splitlines()
        assert message in line
    assert model_path.read_bytes() == original_bytes
    assert not list(tmp_path.iterdir())


def test_evaluate_rejects_different_channels_or_dt(training_run):
    model = kr.load(training_run.model_path)
    with pytest.raises(kr.KoopmanError, match="1 inputs but the data has 0"):
        kr.evaluate(model, create_dataset(training_run.states))
    with pytest.raises(kr.KoopmanError, match=r"dt is 0\.1 s but the data's is 0\.01 s"):
        kr.evaluate(model, kr.Dataset.from_arrays(training_run.states, training_run.inputs))
