"""Design MPC from the logs of nonlinear plants with the default settings, and compare it with its baselines.

python benchmarks/nonlinear_control.py [set_points] [trajectories] [iiwa] [networks] [mppi] [--seeds N]

`iiwa` needs pybullet, and `mppi` needs pytorch-mppi. Times are CPU times.
"""

import argparse
import time
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np
from control_peers import MppiController, create_true_model_mpc

import koopman_ros as kr
from koopman_ros.cli.output import print_table
from koopman_ros.control.trial import compute_errors
from koopman_ros.plants.textbook import DEFINITIONS, TextbookPlant, simulate_dataset
from koopman_ros.plants.textbook.equations import compute_derivative
from koopman_ros.synthesis.linear.settings import LinearSettings
from koopman_ros.synthesis.linear.task import build_tracking_task

NOISE = 0.001
STEP_COUNT = 300
FINAL_STEP_COUNT = 25
START_RANGES = {  # the largest magnitude of each initial state
    "pendulum": (0.5, 0.5),
    "cart_pole": (1, 0.1, 0, 0),
    "quadrotor": (1, 1, 0.1, 0, 0, 0),
    "two_link_arm": (1.5, 1.5, 0, 0),
    "differential_drive": (0, 0, 0, 0, 0),
}
GOAL_DISTANCE = 1.5  # [m] of the differential drive; the starts are evenly spaced around the goal
TRAJECTORIES = {  # the amplitude and the frequency [Hz] of each tracked joint
    "quadrotor": {"y": (1.0, 0.4), "z": (0.25, 0.4)},
    "two_link_arm": {"shoulder": (1.0, 0.7), "elbow": (1.0, 1.0)},
}
INPUT_WEIGHT_FACTORS = (1.0, 0.1)  # on the input weight of the set-point task, for the trajectories
NETWORK_KINDS = {"pendulum": "neural", "differential_drive": "bilinear"}
NETWORK_STEP_COUNT = 1500  # of training
IIWA_STEP_COUNT = 5  # of jumps between random poses, each held for 3 s
IIWA_TASK = {
    "reference": {"*.position.*": 0.0},
    "weights": {"*.position.*": 1.0},
    "rate_weights": {"command.*": 1e-5},
}
MPPI_SETTINGS = list(product((0.05, 0.2), (0.1, 1.0, 10.0)))  # the noise's fraction, and the temperature


class Run(NamedTuple):
    cost: float  # the sum over the steps
    input_cost: float  # the part of it that the commands cause
    final_error: float  # the largest of a position at the end
    latencies: np.ndarray  # [ms]


def compute_steady_command(definition, positions):
    """Return the command under which the plant stays at rest in `positions`."""
    state = np.zeros(len(definition.channels))
    state[: len(positions)] = positions
    commands = definition.trim + 1e-3 * np.eye(len(definition.actuators) + 1, len(definition.actuators), -1)
    derivatives = np.empty((len(commands), len(state)))
    for command, derivative in zip(commands, derivatives, strict=True):
        compute_derivative((definition.equations.value, command), 0.0, state, derivative)
    return (
        commands[0]
        - 1e-3 * np.linalg.lstsq((derivatives[1:] - derivatives[0]).T, derivatives[0], rcond=None)[0]
    )


def simulate_run(name, controller, task, start, reference, seed):
    """Run `controller` on the true plant, and evaluate `task` for `reference` (steps, tracked)."""
    definition = DEFINITIONS[name]
    plant = TextbookPlant(name, start, NOISE, np.random.default_rng([1000, seed]))
    controller.reset()
    rows = []
    for _ in reference:
        measurement = plant.measure()
        start_time = time.thread_time()
        command = controller.command(measurement)
        latency = 1e3 * (time.thread_time() - start_time)
        plant.step(command)
        rows.append([*plant.state, *command, latency])
    states, commands, latencies = np.hsplit(np.array(rows), [len(start), -1])
    periods = (
        2 * np.pi * np.array([channel.endswith(("position.pivot", "heading")) for channel in plant.channels])
    )
    errors = compute_errors(task, states, reference, periods, simulate_logs(name, 0).schema)
    is_position = np.array([".position." in channel for channel in plant.channels])
    steady_commands = [compute_steady_command(definition, row) for row in (states - errors)[:, is_position]]
    input_cost = ((commands - steady_commands) ** 2 @ task.input_weights).sum()
    cost = ((errors @ task.output_matrix.T) ** 2).sum() + input_cost
    return Run(cost, input_cost, np.abs(errors[-FINAL_STEP_COUNT:, is_position]).max(), latencies)


def simulate_set_point_runs(name, controller, task, start_count):
    starts = (
        np.random.default_rng(1000).uniform(-1, 1, (start_count, len(START_RANGES[name])))
        * START_RANGES[name]
    )
    if name == "differential_drive":
        bearings = 2 * np.pi * (np.arange(start_count) / start_count + 0.25)
        starts[:, :2] = GOAL_DISTANCE * np.column_stack([np.cos(bearings), np.sin(bearings)])
    reference = np.tile(task.initial_reference, (STEP_COUNT, 1))
    return [simulate_run(name, controller, task, start, reference, seed) for seed, start in enumerate(starts)]


def simulate_trajectory_runs(name, controller, task, start_count):
    """Track sines with random phases, in position and velocity. Their amplitude rises within 2 s."""
    dt = DEFINITIONS[name].dt
    amplitudes, frequencies = np.transpose(list(TRAJECTORIES[name].values()))
    times = dt * np.arange(1, STEP_COUNT + 101)[:, None]
    runs = []
    for seed in range(start_count):
        phases = np.random.default_rng([2000, seed]).random(len(amplitudes))
        positions = (
            amplitudes * np.sin(2 * np.pi * (frequencies * times + phases)) * (1 - np.exp(-(times**2)))
        )
        reference = np.hstack([positions, np.gradient(positions, dt, axis=0)])
        controller.track(reference)
        runs.append(
            simulate_run(
                name, controller, task, np.zeros(len(START_RANGES[name])), reference[:STEP_COUNT], seed
            )
        )
    return runs


def get_trajectory_task(name, input_weight_factor):
    """Return the plant's task, with references for the joints of its trajectory and no weight on others."""
    weights = DEFINITIONS[name].task["weights"]
    channels = [
        f"joint_states.{field}.{joint}" for field in ("position", "velocity") for joint in TRAJECTORIES[name]
    ]
    state_weights = {
        channel: 1.0 if ".position." in channel else weights["joint_states.velocity.*"]
        for channel in channels
    }
    return {
        "reference": dict.fromkeys(channels, 0.0),
        "weights": state_weights | {"command.*": input_weight_factor * weights["command.*"]},
    }


@cache
def simulate_logs(name, seed):
    return simulate_dataset(name, seed, noise=NOISE)


@cache
def design_default_controller(name, seed):
    return kr.train_controller(simulate_logs(name, seed), config=DEFINITIONS[name].task, seed=seed)


def build_task(controller):
    """Return the task of the settings, which the design has not detuned."""
    return build_tracking_task(controller.wiring, LinearSettings.load(controller.info["settings"]))


def create_baseline(name, controllers):
    """Return MPC on the true equations, with the widest of the limits of `controllers`."""
    limits = np.array([controller.limits for controller in controllers])
    widest_limits = np.array([limits[:, 0].min(axis=0), limits[:, 1].max(axis=0)])
    return create_true_model_mpc(controllers[0], DEFINITIONS[name], build_task(controllers[0]), widest_limits)


def get_mean_cost(runs):
    return float(np.mean([run.cost for run in runs]))


def get_mean_state_cost(runs):
    return float(np.mean([run.cost - run.input_cost for run in runs]))


def get_latency(runs, percentile):
    return float(np.percentile([run.latencies for run in runs], percentile))


def benchmark_set_points(options):
    rows = []
    for name in options.plants:
        start_time = time.process_time()
        controllers = [design_default_controller(name, seed) for seed in range(options.seeds)]
        design_time = (time.process_time() - start_time) / options.seeds
        task = build_task(controllers[0])
        true_cost = get_mean_cost(
            simulate_set_point_runs(name, create_baseline(name, controllers), task, options.starts)
        )
        for seed, controller in enumerate(controllers):
            runs = simulate_set_point_runs(name, controller, task, options.starts)
            figures = [max(run.final_error for run in runs), get_mean_cost(runs) / true_cost]
            latencies = [get_latency(runs, percentile) for percentile in (50, 99)]
            rows.append([name, seed, controller.info["scores"]["model"], *figures, *latencies, design_time])
    print_table(
        ["plant", "seed", "model", "worst error", "cost / true MPC", "median ms", "p99 ms", "design s"], rows
    )


def benchmark_trajectories(options):
    rows = []
    for name, factor in product(TRAJECTORIES, INPUT_WEIGHT_FACTORS):
        config = get_trajectory_task(name, factor)
        logs = [simulate_logs(name, seed) for seed in range(options.seeds)]
        controllers = [kr.train_controller(data, config=config, seed=seed) for seed, data in enumerate(logs)]
        task = build_task(controllers[0])
        true_cost = get_mean_cost(
            simulate_trajectory_runs(name, create_baseline(name, controllers), task, options.starts)
        )
        for seed, controller in enumerate(controllers):
            linear = kr.train_controller(
                logs[seed], model={"kind": "linear"}, config=config, horizon=controller.horizon, verify=False
            )
            linear_runs = simulate_trajectory_runs(name, linear, task, options.starts)
            linear_cost = get_mean_cost(linear_runs)
            runs = simulate_trajectory_runs(name, controller, task, options.starts)
            cost = get_mean_cost(runs)
            ratios = [cost / true_cost, cost / linear_cost, true_cost / linear_cost]
            state_cost = get_mean_state_cost(runs)
            ratios += [1 - state_cost / cost, state_cost / get_mean_state_cost(linear_runs)]
            kind = controller.info["scores"]["model"]
            rows.append([name, factor, seed, kind, cost, *ratios, get_latency(runs, 99)])
    ratio_names = ["cost / true MPC", "cost / linear MPC", "true / linear MPC"]
    ratio_names += ["input cost / cost", "state cost / linear MPC's"]
    print_table(["plant", "input weight", "seed", "model", "cost", *ratio_names, "p99 ms"], rows)


def benchmark_iiwa(options):
    import iiwa

    def simulate_tracking(compute_command, reference, rng):
        arm = iiwa.Iiwa(NOISE, rng)
        rows = []
        for positions in reference:
            measurement = arm.measure()
            start_time = time.thread_time()
            command = compute_command(measurement, positions)
            latency = time.thread_time() - start_time
            arm.step(command)
            rows.append([np.mean((arm.state[:7] - positions) ** 2), latency])
        arm.close()
        squared_errors, latencies = np.transpose(rows)
        return 1e3 * np.sqrt(squared_errors), 1e3 * np.percentile(latencies, 99)

    rows = []
    for seed in range(options.seeds):
        data = iiwa.simulate_logs(seed, NOISE)
        start_time = time.process_time()
        limits = {iiwa.INPUT_NAMES[-1]: options.wrist_limit} if options.wrist_limit else None
        controller = kr.train_controller(data, config=IIWA_TASK, seed=seed, limits=limits)
        design_time = time.process_time() - start_time
        rng = np.random.default_rng([1000, seed])
        reference = iiwa.sample_trajectory(rng, 1100)
        controller.track(reference)
        errors, latency = simulate_tracking(
            lambda y, _, law=controller: law.command(y), reference[:1000], rng
        )
        pd_errors, _ = simulate_tracking(iiwa.compute_pd_torques, reference[:1000], rng)
        poses = iiwa.CENTRE + rng.uniform(-0.8, 0.8, (IIWA_STEP_COUNT, 7))
        steps = np.repeat(poses, STEP_COUNT, axis=0)
        controller.reset()
        controller.track(steps)
        step_errors, _ = simulate_tracking(lambda y, _, law=controller: law.command(y), steps, rng)
        final_error = step_errors.reshape(IIWA_STEP_COUNT, -1)[
            :, -2 * FINAL_STEP_COUNT
        ].max()  # before the next step is previewed
        print(*controller.info["notes"], sep="\n")
        rms_errors = [np.sqrt(np.mean(values**2)) for values in (errors, pd_errors)]
        rows.append([seed, controller.model.kind, *rms_errors, final_error, latency, design_time])
    print_table(
        ["seed", "model", "RMS mrad", "PD law, mrad", "after a step, mrad", "p99 ms", "design s"], rows
    )


def benchmark_networks(options):
    """Compare MPC on a trained model with the default design, on the logs of seed 0."""
    rows = []
    for name, kind in NETWORK_KINDS.items():
        data = simulate_logs(name, 0)
        model = kr.train(data, kind, config={"steps": NETWORK_STEP_COUNT})
        controller = kr.train_controller(data, model=model, config=DEFINITIONS[name].task, verify=False)
        task = build_task(controller)
        runs, default_runs = (
            simulate_set_point_runs(name, law, task, options.starts)
            for law in (controller, design_default_controller(name, 0))
        )
        figures = [max(run.final_error for run in runs), get_mean_cost(runs) / get_mean_cost(default_runs)]
        rows.append([name, kind, model.order, *figures, get_latency(runs, 50), get_latency(runs, 99)])
    print_table(["plant", "model", "order", "worst error", "cost / default", "median ms", "p99 ms"], rows)


def benchmark_mppi(options):
    """Compare on the first start. MPPI gets the best of `MPPI_SETTINGS` on that same run."""
    rows = []
    for name in options.plants:
        controller = design_default_controller(name, 0)
        task = build_task(controller)
        runs = simulate_set_point_runs(name, controller, task, 1)
        steady_command = compute_steady_command(DEFINITIONS[name], task.initial_reference)
        peers = [MppiController(controller, steady_command, *settings) for settings in MPPI_SETTINGS]
        peer_runs = min((simulate_set_point_runs(name, peer, task, 1) for peer in peers), key=get_mean_cost)
        rows.append(
            [name, *map(get_mean_cost, (runs, peer_runs)), get_latency(runs, 50), get_latency(peer_runs, 50)]
        )
    print_table(["plant", "cost", "MPPI's cost", "median ms", "MPPI's median ms"], rows)


BENCHMARKS = {
    "set_points": benchmark_set_points,
    "trajectories": benchmark_trajectories,
    "iiwa": benchmark_iiwa,
    "networks": benchmark_networks,
    "mppi": benchmark_mppi,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmarks", nargs="*", choices=list(BENCHMARKS))
    parser.add_argument("--plants", nargs="+", choices=list(START_RANGES), default=list(START_RANGES))
    parser.add_argument("--seeds", type=int, default=3, help="the number of logs and designs")
    parser.add_argument("--starts", type=int, default=20)
    parser.add_argument(
        "--wrist-limit", type=float, help="[N m] of the iiwa's last joint; default: as logged"
    )
    options = parser.parse_args()
    for name in options.benchmarks or BENCHMARKS:
        BENCHMARKS[name](options)


if __name__ == "__main__":
    main()
