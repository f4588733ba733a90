"""`koopman excite`, and the design and simulation of a controller from the command line."""

import json

import numpy as np
import pytest

from koopman_ros.cli.main import run_cli


@pytest.fixture
def run_command(capsys):
    def run(*arguments):
        capsys.readouterr()
        status = run_cli([*map(str, arguments)])
        output = capsys.readouterr()
        assert status in (0, 2)
        return output.err if status else output.out

    return run


def test_excitation_is_independent_and_within_its_limits(run_command, tmp_path):
    path = tmp_path / "signal.csv"
    options = [
        "--dt",
        0.01,
        "--band",
        0.1,
        5,
        "--rate-limit",
        "knee=0.5",
        "--rest",
        "knee=1.2",
        "--out",
        path,
    ]
    summary = json.loads(run_command("excite", "hip=-2:3", "knee=1:2", "ankle=4:6", *options, "--json"))
    time, *signals = np.loadtxt(path, delimiter=",", skiprows=1).T
    signals = np.transpose(signals)
    assert summary["rows"] == len(time) == 6000
    assert signals[[0, -1]].tolist() == [[0, 1.2, 5]] * 2
    assert (signals >= [-2, 1, 4]).all() and (signals <= [3, 2, 6]).all()
    assert np.ptp(signals[:, 0]) > 4
    assert np.abs(np.diff(signals[:, 1])).max() == pytest.approx(0.5 * 0.01)
    assert np.abs(np.corrcoef(signals.T) - np.eye(3)).max() < 0.15
    power = np.abs(np.fft.rfft(signals[:, 2] - 5)) ** 2
    assert power[: 5 * 60 + 1].sum() > 0.98 * power.sum()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["hip=1"], "NAME=LOW:HIGH"),
        (["hip=1:-1"], "LOW < HIGH"),
        (["hip=-1:nan"], "finite"),
        (["hip=-1:1", "hip=0:1"], "twice"),
        (["hip=-1:1", "--rest", "hip=2"], "rest value between"),
        (["hip=-1:1", "--rate-limit", "hop=2"], "matches no channel"),
        (["hip=-1:1", "--band", 1, 80], "within 0 to 50 Hz"),
        (["hip=-1:1", "--duration", 1e9], "10,000,000"),
    ],
)
def test_invalid_excitation_is_refused(run_command, tmp_path, arguments, message):
    assert message in run_command("excite", *arguments, "--dt", 0.01, "--out", tmp_path / "signal.csv")
    assert not list(tmp_path.iterdir())


def test_designed_controller_is_summarised_and_simulated_on_a_model(run_command, tmp_path):
    path = tmp_path / "controller"
    (tmp_path / "task.yaml").write_text("{episodes: 6, horizon: 10, model: {kind: sparse}}")
    summary = run_command("train-controller", "pendulum", "--config", tmp_path / "task.yaml", "--out", path)
    assert all(text in summary for text in ("no control", "saturation", "delay_margin", "gain_margin"))

    command = ["simulate", "--model", path, "--controller", path]
    options = ["--start", "*.pivot=0", "--reference", "*position.pivot=1", "--duration", 3, "--json"]
    figures = json.loads(run_command(*command, *options))
    assert figures["final_error"] < 0.001
    assert figures["idle_final_error"] == pytest.approx(1, abs=0.01)
    assert json.loads(run_command(*command, *options, "--delay", 0.2))["cost"] > 2 * figures["cost"]
    assert "matches no channel" in run_command(*command, "--reference", "knee=1")
    assert "the duration is" in run_command(*command, "--duration", "nan")
    assert "both --model and --controller" in run_command("simulate", "--model", path)
    assert "after its name" in run_command("simulate", "--controller", path, "msd")
