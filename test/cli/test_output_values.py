"""The values that `evaluate`, `predict` and `simulate structure` write."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

import koopman_ros as kr
from koopman_ros.cli.main import app

DT = 0.02
NORTHING = 5_432_109.0  # [m]
FAULT_TIME = 50.0  # [s] from the first sample


def write_log(path, start_time=0.0, has_fault=False, has_gap=False):
    rng = np.random.default_rng(0)
    time = DT * np.arange(3000)
    inputs = rng.uniform(-1, 1, len(time)) + 20 * has_fault * (time >= FAULT_TIME)
    states = np.zeros(len(time))
    for row in range(len(time) - 1):
        states[row + 1] = 0.9 * states[row] + 0.1 * inputs[row] + 1e-3 * rng.normal()
    table = np.column_stack([start_time + time, NORTHING + states, inputs])
    if has_gap:
        table = table[(time < 42) | (time > 44)]
    np.savetxt(path, table, "%.6f", ",", header="time,y,u", comments="")
    return path


def run_command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    kr.train(kr.read(write_log(directory / "log.csv")), "linear", history=2).save(directory / "model")
    return directory / "model"


@pytest.mark.parametrize(
    ("options", "log"),
    [(["--start", 40], {}), (["--start", 40], {"start_time": 1.7e9}), ([], {"has_gap": True})],
)
def test_warning_time_counts_from_the_first_sample_of_the_log(model_path, tmp_path, options, log):
    path = write_log(tmp_path / "log.csv", has_fault=True, **log)
    warnings = json.loads(run_command("evaluate", model_path, path, *options, "--json"))["health"]["warnings"]
    assert FAULT_TIME <= warnings[0]["start"] <= FAULT_TIME + 1
    assert str(warnings[0]["start"]) in run_command("evaluate", model_path, path, *options)


def test_predict_writes_csv_without_rounding(model_path, tmp_path):
    path = write_log(tmp_path / "log.csv")
    for name in ("forecast.npz", "forecast.csv"):
        run_command("predict", model_path, path, "--steps", 3, "--stride", 100, "--out", tmp_path / name)
    written = np.loadtxt(tmp_path / "forecast.csv", delimiter=",", skiprows=1)[:, 4]
    np.testing.assert_array_equal(written, np.load(tmp_path / "forecast.npz")["forecast"].ravel())


def test_simulate_structure_uses_the_selected_column(tmp_path):
    time = DT * np.arange(50)
    table = np.column_stack([time, 0.1 * np.cos(9 * time), 0.3 * np.sin(7 * time)])
    np.savetxt(tmp_path / "both.csv", table, delimiter=",", header="time,north,east", comments="")
    np.savetxt(tmp_path / "east.csv", table[:, [0, 2]], delimiter=",")
    command = ["simulate", "structure", "--controller", "bare", "--units", "g", "--json", "--record"]
    expected = run_command(*command, tmp_path / "east.csv")
    assert run_command(*command, tmp_path / "both.csv", "--column", "east") == expected
