"""`koopman evaluate`, `train --from`, `report` and `export` on a trained model."""

import json

import numpy as np
import pytest
from loaded_spring import DT, simulate_spring
from typer.testing import CliRunner

import koopman_ros as kr
from koopman_ros.cli.main import app


def run_command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Logs of a nominal and a weakened actuator, and a model trained on the nominal log."""
    path = tmp_path_factory.mktemp("model")
    for name, strength in (("nominal", 1.0), ("weakened", 0.5)):
        states, inputs = simulate_spring(0, rows=3000, change_row=0, strength=strength)
        table = np.column_stack([DT * np.arange(3000), states[0], inputs[0]])
        np.savetxt(path / f"{name}.csv", table, delimiter=",", header="time,q,dq,goal", comments="")
    kr.train(kr.read(path / "nominal.csv", ["q", "dq"], ["goal"]), "linear", history=2).save(path / "model")
    return path


def test_evaluate_warns_until_the_model_is_fine_tuned(directory, tmp_path):
    model_path = directory / "model"
    weakened_log = directory / "weakened.csv"
    original_bytes = model_path.read_bytes()
    assert "OK: within the training conditions" in run_command(
        "evaluate", model_path, directory / "nominal.csv"
    )
    assert "WARNING: outside the training conditions" in run_command("evaluate", model_path, weakened_log)
    assert "Fine-tuned" in run_command(
        "train", weakened_log, "--from", model_path, "--out", tmp_path / "tuned"
    )
    assert json.loads(run_command("evaluate", tmp_path / "tuned", weakened_log, "--json"))["health"]["ok"]

    for options, message in (
        (["--out", model_path], "already exists"),
        (["--out", tmp_path / "other", "--dt", 0.02], "keeps the model's dt"),
        (["--out", tmp_path / "other", "--kind", "neural"], "keeps the model's 'kind'"),
    ):
        with pytest.raises(kr.KoopmanError, match=message):
            run_command("train", weakened_log, "--from", model_path, *options)
    assert model_path.read_bytes() == original_bytes


def test_report_and_export_match_the_model(directory, tmp_path):
    model_path = directory / "model"
    report_path = tmp_path / "report.html"
    output = run_command("report", model_path, directory / "nominal.csv", "--out", report_path, "--json")
    result = json.loads(output)
    assert result["modes"] == kr.load(model_path).spectrum().to_rows()
    assert f"{result['nmse']:.4g}" in report_path.read_text("utf-8")

    export_path = tmp_path / "model.npz"
    assert json.loads(run_command("export", model_path, "--out", export_path, "--json"))["leaves_out"] == []
    assert np.load(export_path)["A"] == pytest.approx(kr.load(model_path).A)
