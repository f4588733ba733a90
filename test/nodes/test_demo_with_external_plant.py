"""The demo for a plant that is registered at run time and has no node class and no `joint_states`."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

import koopman_ros as kr
from koopman_ros.cli.main import run_cli
from koopman_ros.io.settings import Settings
from koopman_ros.plants import PLANTS, DemoDefaults, Plant, PlantSpec, Scenario, SignalDriver

EPISODE_COUNT = 20  # enough for two logging processes
STEP_COUNT = 200


class TankPlant(Plant):
    def __init__(self):
        self.dt = 0.1
        self.topics = {"level": "geometry_msgs/msg/Vector3Stamped"}
        self.channels = ["level.vector.z"]
        self.state_patterns = self.channels
        self.actuators = ["pump"]
        self.command_field = "effort"
        self.level = 0.0

    def measure(self):
        return np.array([self.level])

    def step(self, setpoint):
        self.level += self.dt * (setpoint[0] - self.level)
        return setpoint


def create_tank_scenario(config, seed, episode_index):
    rng = np.random.default_rng([seed, episode_index])
    driver = SignalDriver(lambda: rng.normal(size=STEP_COUNT))
    return Scenario(TankPlant(), driver, STEP_COUNT, info={})


def test_demo_serves_a_plant_registered_at_run_time(tmp_path):
    pytest.importorskip("torch")
    command = [sys.executable, __file__, "demo", "water-tank", "--out", tmp_path, "--json"]
    environment = os.environ | {"OMP_NUM_THREADS": "2"}
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)

    assert process.returncode == 0, process.stderr
    assert "Traceback" not in process.stderr  # the exit status omits a failure of the compiling worker
    result = json.loads(process.stdout)
    assert result["forecasts"] > 100
    assert result["live_nmse"] < 0.01 * result["hold_nmse"]
    episodes = kr.read(tmp_path / "bags").episodes
    assert [episode.info["episode"] for episode in episodes] == list(range(EPISODE_COUNT))


if __name__ == "__main__":
    defaults = DemoDefaults(episode_count=EPISODE_COUNT, budget=2.0)
    PLANTS.register("water-tank", PlantSpec(Settings, create_tank_scenario, demo=defaults))
    sys.exit(run_cli(sys.argv[1:]))
