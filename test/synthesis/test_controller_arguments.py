"""How `train_controller` and its command interpret their arguments."""

import pytest
from command_logs import JOINT_STATE, write_servo_bag
from linear_plants import WEIGHTS, create_linear_dataset, train_linear_model
from typer.testing import CliRunner

import koopman_ros as kr
from koopman_ros.cli.main import app

CHAIN_CONFIG = "episodes: 2\nmodel: {kind: linear, history: 1}"
SERVO_CONFIG = """
data: {states: joint_states.position, inputs: command.effort}
model: {kind: linear, history: 1}
weights: {'*': 1.0}
"""


def run_command(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def test_directory_with_plant_name_is_ambiguous(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_servo_bag(tmp_path / "msd", "/command", JOINT_STATE, ["effort.j0"])
    (tmp_path / "chain.yaml").write_text(CHAIN_CONFIG)
    (tmp_path / "servo.yaml").write_text(SERVO_CONFIG)
    with pytest.raises(kr.KoopmanError, match=r"'msd' is ambiguous.*\./msd"):
        kr.train_controller("msd", config="chain.yaml")
    with pytest.raises(kr.KoopmanError, match=r"'msd' is ambiguous.*\./msd"):
        run_command("train-controller", "msd", "--config", "chain.yaml", "--out", "controller")
    run_command("train-controller", "./msd", "--config", "servo.yaml", "--out", "controller")
    assert kr.load_controller("controller").input_names == ["/command.effort.j0"]


def test_file_with_built_in_controller_name_is_ambiguous(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lqr").touch()
    with pytest.raises(kr.KoopmanError, match=r"'lqr' is ambiguous.*\./lqr"):
        run_command("simulate", "structure", "--controller", "lqr", "--duration", "0.1")


def test_model_settings_are_merged_with_config():
    config = {"weights": WEIGHTS, "model": {"kind": "koopman", "history": 1, "stable": False}}
    controller = kr.train_controller(create_linear_dataset(), model={"kind": "linear"}, config=config)
    assert (controller.lift.model.kind, controller.lift.model.history) == ("linear", 1)


def test_model_path_is_loaded_and_invalid_type_is_rejected(tmp_path):
    train_linear_model().save(tmp_path / "model")
    from_file = kr.train_controller(create_linear_dataset(), model=tmp_path / "model", weights=WEIGHTS)
    from_object = kr.train_controller(create_linear_dataset(), model=train_linear_model(), weights=WEIGHTS)
    assert from_file.command([1, 0, 0]) == pytest.approx(from_object.command([1, 0, 0]))
    with pytest.raises(kr.KoopmanError, match="model is of type int"):
        kr.train_controller(create_linear_dataset(), model=3, weights=WEIGHTS)
