"""A plant that is defined outside the package, in this one file, and used through the public interface.

Run as a script, this file is the `koopman` command with the plant registered.
"""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import koopman_ros as kr
from koopman_ros.extensions import PLANTS, Plant, PlantSpec, Scenario, Settings, SignalDriver, run_cli
from koopman_ros.plants import load_config

NAME = "motor"
VELOCITY_CHANNEL = "joint_states.velocity.shaft"
TORQUE_CHANNEL = "command.effort.shaft"


class MotorConfig(Settings):
    dt: float = 0.05  # [s]
    time_constant: float = 0.5  # [s]
    sample_count: int = 200  # per episode


class Motor(Plant):
    """A first-order lag with unit gain, from the torque to the velocity."""

    channels = (VELOCITY_CHANNEL,)
    actuators = ("shaft",)
    command_field = "effort"
    state_patterns = (VELOCITY_CHANNEL,)

    def __init__(self, config):
        self.dt = config.dt
        self.topics = {"joint_states": "sensor_msgs/msg/JointState"}
        self.pole = np.exp(-config.dt / config.time_constant)
        self.velocity = np.zeros(1)

    def measure(self):
        return self.velocity.copy()

    def step(self, setpoint):
        self.velocity = self.pole * self.velocity + (1 - self.pole) * setpoint
        return setpoint


def create_scenario(config, seed, episode_index):
    rng = np.random.default_rng([seed, episode_index])
    driver = SignalDriver(lambda: np.repeat(rng.uniform(-1, 1, 20), 5))
    return Scenario(Motor(config), driver, config.sample_count, {"settings": config.model_dump(mode="json")})


def get_control_defaults(config, kind):
    return {
        "reference": {VELOCITY_CHANNEL: 0.4},
        "weights": {VELOCITY_CHANNEL: 1.0},
        "rate_weights": {TORQUE_CHANNEL: 0.1},
        "limits": {TORQUE_CHANNEL: 1.0},
        "episodes": 4,
        "model": {"kind": "linear", "history": 1},
    }


SPEC = PlantSpec(MotorConfig, create_scenario, get_control_defaults)


@pytest.fixture(autouse=True)
def register_plant(monkeypatch):
    monkeypatch.setattr(PLANTS, "_implementations", {})  # test isolation: other tests iterate over PLANTS
    PLANTS.register(NAME, SPEC)


def read_bags(directory):
    return {path.name: path.read_bytes() for path in directory.glob("*/*.mcap")}


def test_collected_episodes_train_a_model_with_the_exact_pole(tmp_path):
    config_path = tmp_path / "slow.yaml"
    config_path.write_text("time_constant: 2.0")
    options = ["--episodes", "4", "--jobs", "1", "--config", str(config_path)]
    assert run_cli(["collect", NAME, "--out", str(tmp_path / "bags"), *options]) == 0

    data = kr.read(tmp_path / "bags")
    assert (data.dt, len(data.episodes)) == (0.05, 4)
    assert data.state_names == [f"/{NAME}/{VELOCITY_CHANNEL}"]
    assert data.input_names == [f"/{NAME}/{TORQUE_CHANNEL}"]
    model = kr.train(data, kind="linear", history=1)
    assert abs(model.spectrum().eigenvalues).max() == pytest.approx(np.exp(-0.05 / 2.0), abs=1e-4)


def test_worker_processes_simulate_a_plant_registered_at_run_time(tmp_path):
    command = ["collect", NAME, "--episodes", "3", "--json", "--out"]
    process = subprocess.run(
        [sys.executable, __file__, *command, tmp_path / "parallel", "--jobs", "2"],
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout)["written"] == 3
    assert run_cli([*command, str(tmp_path / "serial"), "--jobs", "1"]) == 0
    assert len(read_bags(tmp_path / "serial")) == 3
    assert read_bags(tmp_path / "parallel") == read_bags(tmp_path / "serial")


def test_plant_that_workers_cannot_import_requires_a_single_job(tmp_path, capsys):
    PLANTS.register(
        "local_motor", replace(SPEC, create_scenario=lambda *arguments: create_scenario(*arguments))
    )
    command = ["collect", "local_motor", "--episodes", "2", "--out", str(tmp_path)]
    assert run_cli([*command, "--jobs", "2"]) == 2
    assert "worker processes cannot import the plant 'local_motor'" in capsys.readouterr().err
    assert run_cli([*command, "--jobs", "1"]) == 0


def test_controller_trained_from_the_plant_name_tracks_the_default_reference():
    controller = kr.train_controller(NAME)
    motor = Motor(load_config(NAME))
    for _ in range(100):
        motor.step(controller.command(motor.measure()))
    assert motor.velocity == pytest.approx([0.4], abs=1e-3)


if __name__ == "__main__":
    PLANTS.register(NAME, SPEC)  # spawned workers skip this block, so their registry lacks the plant
    sys.exit(run_cli())
