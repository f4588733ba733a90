"""`koopman train-controller`, and `simulate structure` with a controller file."""

import csv
import json

import numpy as np
import pytest
import yaml
from toy_control import create_building_controller
from typer.testing import CliRunner

import koopman_ros as kr
from koopman_ros.cli.main import app
from koopman_ros.plants import load_config
from koopman_ros.plants.structure import simulate, synthetic_motion
from koopman_ros.report.structure import comparison, metrics

BUILDING = {"storeys": 1, "linear": True, "sweep": {"duration": 4}, "motions": {"strong_duration": [2, 3]}}


def run_json_command(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    return json.loads(result.stdout)


def test_controller_trained_from_a_plant_name_is_compared_in_a_report(tmp_path, monkeypatch):
    policy = {"updates": 60, "runs": 8, "window": 100, "lookahead": 60, "learning_rate": 0.01}
    training = {"episodes": 10, "model": {"steps": 20}, "policy": policy}
    (tmp_path / "plant.yaml").write_text(yaml.dump(BUILDING))
    (tmp_path / "training.yaml").write_text(yaml.dump(BUILDING | training))
    controller_path = tmp_path / "controller"
    train_command = ["train-controller", "structure", "--out", controller_path]
    assert run_json_command(*train_command, "--config", tmp_path / "training.yaml")["kind"] == "neural"

    monkeypatch.setattr(metrics, "PROBE_MOTION_COUNT", 1)
    report_directory = tmp_path / "report"
    simulate_command = ["simulate", "structure", "--controller", controller_path]
    simulate_command += ["--config", tmp_path / "plant.yaml", "--report", report_directory]
    figures = run_json_command(*simulate_command)
    assert {path.name for path in report_directory.iterdir()} == set(comparison.FILE_NAMES)
    rows = csv.DictReader((report_directory / "table.csv").read_text().splitlines())
    costs = {row["case"]: float(row["cost"]) for row in rows}
    assert costs["neural controller"] == pytest.approx(figures["cost"], rel=1e-4)
    config = load_config("structure", BUILDING)
    assert figures["cost"] < 0.9 * simulate(config, synthetic_motion(config.motions, 0, 4)).figures["cost"]
    for command in (simulate_command, train_command):
        with pytest.raises(kr.KoopmanError, match="already exists"):
            run_json_command(*command)


def test_frequency_response_of_one_elastic_storey_matches_the_closed_form():
    overrides = {"storeys": 1, "linear": True, "device": "bare", "modal_damping": [0.1]}
    response = metrics.estimate_frequency_response(load_config("structure", overrides), None, 0.1)
    band = slice(30, 500)
    s = 2j * np.pi * response.frequencies[band]
    natural_frequency = np.sqrt(2.25e5 / 200)
    dynamic_stiffness = natural_frequency**2 + 0.2 * natural_frequency * s  # per unit mass
    expected = 1 / (s**2 + dynamic_stiffness)
    np.testing.assert_allclose(response.displacement_gain[band], abs(expected), rtol=0.04)
    np.testing.assert_allclose(response.acceleration_gain[band], abs(dynamic_stiffness * expected), rtol=0.04)


def test_controller_receives_only_its_sensor_channels():
    config = load_config("structure")
    controller = create_building_controller(slice(4, 7))
    response = simulate(config, synthetic_motion(config.motions, 0), controller, 2.0)
    controller.reset()
    expected = [controller.command(measurement[4:7])[0] for measurement in response.measurements]
    np.testing.assert_equal(response.commands, expected)


@pytest.mark.parametrize(
    ("overrides", "message"), [({"storeys": 2}, "floor_3"), ({"dt": 0.01}, r"every 0\.005 s")]
)
def test_controller_for_a_different_building_is_rejected(overrides, message):
    config = load_config("structure", overrides)
    with pytest.raises(kr.KoopmanError, match=message):
        simulate(config, synthetic_motion(config.motions, 0), create_building_controller())
