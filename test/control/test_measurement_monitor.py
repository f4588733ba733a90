"""Impossible, frozen and late measurements give the safe command. Rest, impacts and earthquakes do not."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
from command_logs import JOINT_STATE, Pendulum, create_runner, send_sample, write_pendulum_bag

import koopman_ros as kr
from koopman_ros.messages.encoder import MessageTemplate
from koopman_ros.plants import load_config
from koopman_ros.plants.structure import simulate, synthetic_motion

MAX_TORQUE = 4.0
WALL_CLOCK_NS = 1_800_000_000 * 10**9
CONFIG = {
    "data": {"states": ["joint_states.position", "joint_states.velocity"], "inputs": ["torque.effort"]},
    "model": {"kind": "linear"},
    "verify": False,
    "reference": {"joint_states.position.pivot": 0.3},
    "weights": {"joint_states.position.pivot": 1.0},
    "rate_weights": {"torque.effort.pivot": 0.01},
    "limits": {"torque.effort.pivot": MAX_TORQUE},
}


@pytest.fixture(scope="module")
def controller_directory(tmp_path_factory):
    controller_directory = tmp_path_factory.mktemp("pendulum")
    bag = write_pendulum_bag(controller_directory / "bag")
    kr.train_controller(bag, config=CONFIG).save(controller_directory / "both")
    kr.train_controller(bag, config=CONFIG, sensors=["joint_states.position"]).save(
        controller_directory / "position"
    )
    return controller_directory


class BenchResponse(NamedTuple):
    torques: np.ndarray
    failures: list[str]


class PendulumTestBench:
    """The pendulum in closed loop."""

    def __init__(self, controller_path, **pendulum_options):
        self.controller = kr.load_controller(controller_path)
        self.runner = create_runner(self.controller)
        self.pendulum = Pendulum(**pendulum_options)
        self.row = 0

    def simulate_rows(self, row_count, measure=lambda state: state, delay=0.0):
        """Simulate the closed loop. `measure` maps the true state to the measurement."""
        torques = []
        failures = []
        for _ in range(row_count):
            values = np.array(measure(self.pendulum.state))[: len(self.controller.sensor_names)]
            torques.append(
                send_sample(self.runner, self.row, values, start_ns=WALL_CLOCK_NS, delay=delay).effort[0]
            )
            failures.append(self.controller.failure)
            self.pendulum.step(torques[-1])
            self.row += 1
        return BenchResponse(np.array(torques), failures)

    def assert_convergence(self, angle=0.3, tolerance=0.01):
        _, failures = self.simulate_rows(150)
        assert not any(failures[2:])
        assert self.pendulum.state[0] == pytest.approx(angle, abs=tolerance)


@pytest.mark.parametrize(("warmup_row_count", "angle"), [(0, 999.0), (100, 999.0), (100, -8.0)])
def test_impossible_position_triggers_safe_command(controller_directory, warmup_row_count, angle):
    bench = PendulumTestBench(controller_directory / "both")
    bench.simulate_rows(warmup_row_count)
    torques, failures = bench.simulate_rows(200, lambda state: [angle, state[1]])
    assert not torques.any()
    assert all("position.pivot is outside its plausible range" in failure for failure in failures)
    bench.assert_convergence()


@pytest.mark.parametrize("spike", [[999, 0], [2, 0], [-0.5, 0], [0, 1e6], [0, -5]])
def test_single_outlier_does_not_disturb_command(controller_directory, spike):
    bench = PendulumTestBench(controller_directory / "both")
    holding_torque = bench.simulate_rows(150).torques[-1]
    torques = np.concatenate(
        [bench.simulate_rows(1, lambda state: state + spike).torques, bench.simulate_rows(30).torques]
    )
    assert np.abs(torques).max() < holding_torque + 0.6 < MAX_TORQUE


@pytest.mark.parametrize("sensors", ["both", "position"])
@pytest.mark.parametrize(
    "warmup_row_count", [0, 3, 8, 300], ids=["at_start", "early", "in_motion", "at_rest"]
)
def test_frozen_measurements_trigger_safe_command(controller_directory, sensors, warmup_row_count):
    bench = PendulumTestBench(controller_directory / sensors)
    bench.simulate_rows(warmup_row_count)
    frozen_state = bench.pendulum.state
    bench.controller.track([0.8])
    torques, failures = bench.simulate_rows(200, lambda state: frozen_state)
    assert (np.abs(torques) > 0.99 * MAX_TORQUE).sum() <= 11
    assert not torques[30:].any()
    assert all("frozen" in failure for failure in failures[30:])
    bench.controller.track([0.3])
    bench.assert_convergence()


def test_failure_names_frozen_channel(controller_directory):
    bench = PendulumTestBench(controller_directory / "both")
    bench.simulate_rows(3)
    frozen_angle = bench.pendulum.state[0]
    torques, failures = bench.simulate_rows(100, lambda state: [frozen_angle, state[1]])
    assert not torques[30:].any()
    assert "position.pivot is frozen" in failures[-1]


def test_late_measurements_trigger_safe_command(controller_directory):
    bench = PendulumTestBench(controller_directory / "both")
    assert not any(bench.simulate_rows(50, delay=0.05).failures)
    torques, failures = bench.simulate_rows(50, delay=0.5)
    assert not torques.any()
    assert all("late" in failure for failure in failures)
    bench.assert_convergence()


def test_stamps_on_simulation_clock_are_not_late(controller_directory):
    runner = create_runner(kr.load_controller(controller_directory / "both"))
    assert send_sample(runner, 0, [0.0, 0.0], delay=WALL_CLOCK_NS / 1e9).effort[0] > 0


@pytest.mark.parametrize("sensors", ["both", "position"])
@pytest.mark.parametrize(("friction", "resolution"), [(0.0, 1e-9), (0.0, 0.003), (0.3, 1e-9)])
def test_plant_at_rest_is_not_reported_as_frozen(controller_directory, sensors, friction, resolution):
    bench = PendulumTestBench(controller_directory / sensors, friction=friction, load=0.5)
    for angle in (0.0, 0.3, -0.2):
        bench.controller.track([angle])
        assert not any(
            bench.simulate_rows(300, lambda state: np.round(state / resolution) * resolution).failures
        )
        assert bench.pendulum.state[0] == pytest.approx(angle, abs=0.03)


def test_impulse_disturbance_is_not_a_fault(controller_directory):
    bench = PendulumTestBench(controller_directory / "both")
    bench.simulate_rows(100)
    bench.pendulum.state[1] += 8.0
    torques, failures = bench.simulate_rows(20)
    assert not any(failures)
    assert torques[:3].min() == pytest.approx(-MAX_TORQUE)
    bench.assert_convergence()


def test_fast_motion_beyond_logged_range_is_not_a_discontinuity():
    commands = 0.1 * np.sin(np.arange(400) / 5 + np.arange(400) ** 2 / 4000)[:, None]
    state_names = ["/joint_states.position.hip"]
    data = kr.Dataset.from_arrays(np.roll(commands, 1), commands, 0.02, state_names, ["/command.effort.hip"])
    runner = create_runner(kr.train_controller(data, model={"kind": "linear"}, weights={"*": 1.0}))
    runner.sampler.topic_types["joint_states"] = JOINT_STATE
    for row, angle in enumerate([0.0, 0.0, 0.25, 0.5, 0.75, 1.0, 0.9]):
        send_sample(runner, row, [angle])
        assert not runner.controller.failure


def test_file_without_statistics_uses_model_moments(controller_directory, tmp_path):
    controller = kr.load_controller(controller_directory / "both")
    controller.wiring = replace(controller.wiring, log_statistics=None)
    controller.save(tmp_path / "controller")
    bench = PendulumTestBench(tmp_path / "controller")
    bench.assert_convergence()
    assert not bench.simulate_rows(20, lambda state: [999.0, state[1]]).torques.any()


def test_drifting_position_may_exceed_logged_range():
    commands = np.random.default_rng(0).uniform(0, 1, (500, 1))
    positions = np.cumsum(0.02 * commands, axis=0) - 0.02 * commands
    state_names = ["/joint_states.position.wheel"]
    data = kr.Dataset.from_arrays(positions, commands, 0.02, state_names, ["/command.velocity.wheel"])
    config = {"model": {"kind": "linear"}, "weights": {"*": 1.0}, "reference": {"*wheel": 0.0}}
    runner = create_runner(kr.train_controller(data, config=config))
    runner.sampler.topic_types["joint_states"] = JOINT_STATE
    send_sample(runner, 0, [5000.0])
    assert not runner.controller.failure
    send_sample(runner, 1, [9000.0])
    assert "plausible range" in runner.controller.failure


def test_statistics_cover_closed_loop_episodes():
    config = {"masses": 2, "episodes": 2, "model": {"kind": "linear", "history": 1}, "verify": False}
    practice = {"rounds": 1, "episodes": 1, "plant": {"disturbance": 20.0}}
    logged_statistics = kr.train_controller("msd", config=config).get_log_statistics()
    closed_loop_statistics = kr.train_controller("msd", config=config, practice=practice).get_log_statistics()
    assert closed_loop_statistics.max_step.max() > 2 * logged_statistics.max_step.max()


def test_earthquake_far_stronger_than_logged_is_not_a_fault():
    building = {"storeys": 1, "sweep": {"duration": 4}, "motions": {"strong_duration": [2, 3]}}
    controller = kr.train_controller(
        "structure", "lqr", config=building, episodes=4, verify=False, practice={"rounds": 0}
    )
    config = load_config("structure", building)
    motion = synthetic_motion(config.motions, 7, 4)
    strong_motion = replace(motion, acceleration=motion.acceleration * 2.0 / motion.peak)  # 2 g
    measurements = simulate(config, strong_motion, controller).measurements
    runner = create_runner(controller)
    topics, fields = np.transpose([runner.sampler.channel_paths[name] for name in controller.sensor_names])
    templates = {
        topic: MessageTemplate(runner.sampler.topic_types[topic], fields[topics == topic])
        for topic in set(topics)
    }
    for row, measurement in enumerate(measurements, start=1):
        stamp_ns = row * round(controller.dt * 1e9)
        for topic, template in templates.items():
            runner.add_message(topic, template.pack(stamp_ns, measurement[topics == topic]), stamp_ns)
        assert runner.compute_setpoint()
        assert not controller.failure
