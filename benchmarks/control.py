"""Design MPC for each built-in plant with the default settings, and compare it with its baselines.

python benchmarks/control.py [chain] [building] [quadruped] --data DIR    # DIR/quakes holds the records
"""

import argparse
import math
import sys
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import koopman_ros as kr
from koopman_ros.cli.output import print_table
from koopman_ros.control.closed_loop import ControllerDriver
from koopman_ros.plants import Driver, Plant, load_config, msd, structure
from koopman_ros.plants.quadruped.config import EpisodeConditions, GaitCommand
from koopman_ros.plants.quadruped.sweep import build_scenario
from koopman_ros.plants.quadruped.trial import RECOVERY_TIME, run_trial, sample_lateral_push
from koopman_ros.plants.structure.lqr import BaselineLqr
from koopman_ros.plants.structure.records import read_record

RECORDS = {  # the file name and the units of each
    "El Centro": ("elcentro_NS_full.dat", "g"),
    "Northridge": ("Northridge_Sylmar_County.dat", "m/s2"),
    "Kobe": ("NIS090.AT2", None),
}
RECORD_DURATION = 30.0  # [s]
STROKE_LIMIT = 0.25  # [m]
PUSH_SEED_COUNT = 20
PUSH_INCREMENT = 0.1  # [m/s]
TROT_SPEED = 0.3  # [m/s] during the push trials
LATENCY_PERCENTILES = (50, 99, 99.9, 100)

type DriverFactory = Callable[[Plant], Driver]


class OpenLoopDriver(ControllerDriver):
    """Disables feedback, by passing the nominal gait cycle to the controller as its measurement."""

    def advance(self) -> np.ndarray:
        controller = self.controller
        cycle = controller.lift.cycle.evaluate(controller.reference[0])
        sensor_count = len(controller.sensor_names)
        controller.last_command[:] = cycle[controller.phase - 1, sensor_count:]
        return controller.command(cycle[controller.phase, :sensor_count])


class TimedDriver(ControllerDriver):
    """Appends the CPU time [s] of each control step to `step_seconds`."""

    def __init__(self, controller: kr.Controller, plant: Plant, step_seconds: list[float]) -> None:
        super().__init__(controller, plant)
        self.step_seconds = step_seconds

    def advance(self) -> np.ndarray:
        measurement = self.plant.measure()[self.sensor_indices]
        start_time = time.thread_time()
        command = self.controller.command(measurement)
        self.step_seconds.append(time.thread_time() - start_time)
        return command


def design_controller(plant_name: str, **settings):
    """Design an MPC controller, and return it after a round trip through its file."""
    start_time = time.process_time()
    with TemporaryDirectory() as directory:
        path = Path(directory, "controller.safetensors")
        kr.train_controller(plant_name, "mpc", **settings).save(path)
        print(f"Designed for {plant_name} {settings} in {time.process_time() - start_time:.0f} s of CPU time")
        return kr.load_controller(path)


def benchmark_chain(options: argparse.Namespace) -> bool:
    """Print the tracking results of each model, and return whether the goals are met."""
    config = load_config("msd", {"disturbance": 0.2, "sweep": {"duration": 200.0}})
    model_settings = {
        "Koopman": {},
        "DMDc": {"kind": "linear", "history": 1},
        "DMDc with a delay": {"kind": "linear", "history": 2},
    }
    rows = []
    costs = {}
    max_errors = {}
    peak_forces = {}
    for name, settings in model_settings.items():
        controller = design_controller("msd", seed=options.seed, config={"model": settings})
        runs = []
        relative_errors = []
        for seed in range(10):
            plant = msd.Chain(config)
            reference = msd.sample_step_reference(config, seed)
            controller.track(reference)
            figures = msd.simulate_tracking(plant, ControllerDriver(controller, plant), reference)
            runs.append(figures)
            relative_errors.append(figures["steady_error"] / np.abs(reference).min())
        costs[name] = np.array([run["cost"] for run in runs])
        max_errors[name] = max(relative_errors)
        peak_forces[name] = max(run["peak_force"] for run in runs)
        win_count = int((costs["Koopman"] < costs[name]).sum())
        rows.append([name, f"{costs[name].mean():.4f}", win_count, max_errors[name], peak_forces[name]])
    print_table(["model", "cost", "runs of 10 where Koopman costs less", "steady error", "peak N"], rows)
    has_lower_cost = costs["Koopman"].mean() < costs["DMDc"].mean()
    return has_lower_cost and max_errors["Koopman"] < 0.01 and peak_forces["Koopman"] <= 1.5


def benchmark_building(options: argparse.Namespace) -> bool:
    """Print the cost and the stroke on each record, and return whether the goals are met."""
    active_config = load_config("structure")
    passive_config = load_config("structure", {"device": "tmd"})
    default_controller = design_controller("structure", seed=options.seed)
    limited_controller = design_controller("structure", seed=options.seed, config="structure_stroke")
    rows = []
    cost_ratios = []
    meets_limited_goals = []
    for name, (file_name, units) in RECORDS.items():
        motion = read_record(options.data / "quakes" / file_name, units)
        tmd = structure.simulate(passive_config, motion, None, RECORD_DURATION).figures
        lqr = structure.simulate(active_config, motion, BaselineLqr(active_config), RECORD_DURATION).figures
        mpc = structure.simulate(active_config, motion, default_controller, RECORD_DURATION).figures
        limited = structure.simulate(active_config, motion, limited_controller, RECORD_DURATION).figures
        cost_ratio = mpc["cost"] / lqr["cost"]
        cost_ratios.append(cost_ratio)
        meets_limited_goals.append(
            limited["cost"] < tmd["cost"] and limited["peak_stroke"] <= 1.1 * STROKE_LIMIT
        )
        costs = [tmd["cost"], lqr["cost"], mpc["cost"], cost_ratio, limited["cost"]]
        rows.append([name, *costs, lqr["peak_stroke"], limited["peak_stroke"]])
    print_table(["record", "TMD", "LQR", "MPC", "MPC/LQR", "limited", "LQR's stroke", "limited stroke"], rows)
    mean_ratio = float(np.mean(cost_ratios))
    print(f"Mean MPC/LQR: {mean_ratio:.3f}")
    return mean_ratio <= 1 and all(meets_limited_goals)


def run_push_trial(create_driver: DriverFactory | None, magnitude: float, seed: int) -> bool:
    """Return whether the robot is upright 5 s after the push, above half of TROT_SPEED in the last second."""
    push = sample_lateral_push(magnitude, RECOVERY_TIME + 2.4, seed)
    command = GaitCommand(gait="trot", velocity=(TROT_SPEED, 0, 0))
    conditions = EpisodeConditions(pushes=(push,))
    scenario = build_scenario(load_config("quadruped"), command, conditions, push.time + RECOVERY_TIME - 1)
    with closing(scenario.plant):
        if create_driver:
            scenario.driver = create_driver(scenario.plant)
        if run_trial(scenario).fell:
            return False
        scenario.steps = round(1 / scenario.plant.dt)
        last_second = run_trial(scenario)
    return not last_second.fell and last_second.forward_speed > TROT_SPEED / 2


def find_critical_push(name: str, create_driver: DriverFactory | None) -> float:
    """Return the interpolated push [m/s] at which the recovery rate first drops below 50 %."""
    recovery_counts = {}
    previous_magnitude = 0.0
    previous_count = PUSH_SEED_COUNT
    for magnitude in np.arange(0.8, 4, PUSH_INCREMENT).round(2).tolist():
        count = sum(run_push_trial(create_driver, magnitude, seed) for seed in range(PUSH_SEED_COUNT))
        recovery_counts[magnitude] = count
        if count < PUSH_SEED_COUNT / 2:
            print(f"{name}, recoveries of {PUSH_SEED_COUNT} by push:", recovery_counts)
            fraction = (previous_count - PUSH_SEED_COUNT / 2) / (previous_count - count)
            return previous_magnitude + (magnitude - previous_magnitude) * fraction
        previous_magnitude = magnitude
        previous_count = count
    return math.inf


def benchmark_quadruped(options: argparse.Namespace) -> bool:
    """Print the speed tracking, push recovery and step latency, and return whether the goals are met."""
    controller = design_controller("quadruped", seed=options.seed)
    rows = []
    tracks_speed = []
    for speed in (0.2, 0.4, 0.6):
        scenario = build_scenario(
            load_config("quadruped"), GaitCommand(gait="trot"), EpisodeConditions(), 60.0
        )
        with closing(scenario.plant):
            controller.track([speed, 0, 0])
            scenario.driver = ControllerDriver(controller, scenario.plant)
            trial = run_trial(scenario)
        rows.append([speed, trial.forward_speed, trial.distance, trial.fell])
        tracks_speed.append(not trial.fell and abs(trial.forward_speed / speed - 1) <= 0.2)
    print_table(["speed", "reached", "m in 60 s", "fell"], rows)

    controller.track([TROT_SPEED, 0, 0])
    step_seconds: list[float] = []
    driver_factories: dict[str, DriverFactory | None] = {
        "MPC": lambda plant: TimedDriver(controller, plant, step_seconds),
        "feedback off": lambda plant: OpenLoopDriver(controller, plant),
        "gait generator": None,
    }
    critical_pushes = {name: find_critical_push(name, factory) for name, factory in driver_factories.items()}
    print_table(["driver", "push with 50 % recovery, m/s"], critical_pushes.items())
    latencies_us = 1e6 * np.percentile(step_seconds, LATENCY_PERCENTILES)
    print_table(["percentile of a step", "µs"], zip(LATENCY_PERCENTILES, latencies_us, strict=True))
    mpc_push, *baseline_pushes = critical_pushes.values()
    rejects_pushes = mpc_push >= max(1.2, 1.3 * max(baseline_pushes))
    meets_deadline = np.percentile(step_seconds, 99) <= controller.dt / 5
    return all(tracks_speed) and rejects_pushes and meets_deadline


def main() -> None:
    parts = {"chain": benchmark_chain, "building": benchmark_building, "quadruped": benchmark_quadruped}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--data", type=Path, help="reference data directory; required for the building")
    parser.add_argument("--seed", type=int, default=0, help="seed of the logs and the training")
    options = parser.parse_args()
    if set(options.parts) - set(parts) or ("building" in options.parts and not options.data):
        parser.error(f"valid parts are {', '.join(parts)}, and the building requires --data")
    failed_parts = [name for name in options.parts if not parts[name](options)]
    sys.exit(f"Goals not met: {', '.join(failed_parts)}" if failed_parts else 0)


if __name__ == "__main__":
    main()
