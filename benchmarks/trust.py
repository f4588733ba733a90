"""Evaluate prediction intervals, health, adaptation, export and the spectrum on held-out quadruped episodes.

    python benchmarks/trust.py MODEL [--parts bands health adaptation export]
    python benchmarks/trust.py --parts spectrum
    python benchmarks/trust.py --log FILE.npz --budget 4

MODEL must have been trained on `koopman collect quadruped`, with a seed other than --seed.
"""

import argparse
import ctypes
import os
import subprocess
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.linalg import expm

import koopman_ros as kr
from koopman_ros.cli.output import print_table
from koopman_ros.models.health import score_episode
from koopman_ros.models.normalizer import invert_scale
from koopman_ros.plants import load_config, msd, quadruped

FAULT_ROW = 500  # the row at which a fault is injected
FAULT_EPISODE_COUNT = 15
FORECAST_STEPS = 50
EXPORT_FORECAST_COUNT = 100


def create_motor_fault(joint_index, strength):
    return lambda robot, leg_index: robot.weaken(robot.actuators[3 * leg_index + joint_index], strength)


# Each is called with the robot and a leg index.
FAULTS = {
    "4 kg added": lambda robot, _: robot.add_payload(4.0),
    "a calf motor at 50 %": create_motor_fault(2, 0.5),
    "a thigh motor at 50 %": create_motor_fault(1, 0.5),
    "a hip motor at 50 %": create_motor_fault(0, 0.5),
    "a thigh motor at 25 %": create_motor_fault(1, 0.25),
    "a hip motor at 25 %": create_motor_fault(0, 0.25),
}


def simulate_episode(seed, episode_index, duration, inject_fault=None, **sweep):
    """Return an episode of the sweep, with the default state channels."""
    config = load_config("quadruped", {"sweep": {"duration": duration, **sweep}})
    scenario = quadruped.scenario(config, seed, episode_index)
    robot = scenario.plant
    state_indices = []
    for pattern in robot.state_patterns:
        prefix = pattern.rstrip("*")
        state_indices += [index for index, name in enumerate(robot.channels) if name.startswith(prefix)]
    states = []
    inputs = []
    with closing(robot):
        while len(states) < scenario.steps and not robot.fault:
            if inject_fault and len(states) == FAULT_ROW:
                inject_fault(robot, episode_index % 4)
            states.append(robot.measure()[state_indices])
            inputs.append(robot.step(scenario.driver.advance()))
    return kr.Episode(robot.dt * np.arange(len(states)), np.array(states), np.array(inputs), scenario.info)


def create_dataset(model, episodes):
    return kr.Dataset(kr.ChannelSchema(model.dt, model.state_names, model.input_names), episodes)


def benchmark_intervals(model, nominal_episodes):
    groups = {"all": nominal_episodes}
    for episode in nominal_episodes:
        groups.setdefault(episode.info["gait"], []).append(episode)
    rows = []
    for name, episodes in groups.items():
        coverage = kr.evaluate(model, create_dataset(model, episodes), stride=29).coverage
        rows.append([name, f"{coverage[0]:.1%}", f"{coverage[-1]:.1%}"])
    title = f"coverage of the 90 % interval, {len(nominal_episodes)} episodes"
    print_table([title, "step 1", "step 50"], rows)


def benchmark_false_alarms(model, nominal_episodes, seed):
    long_episodes = [simulate_episode(seed + 1, index, 120.0) for index in range(5)]
    for duration, episodes in {10: nominal_episodes, 120: long_episodes}.items():
        health = kr.evaluate(model, create_dataset(model, episodes), stride=97).health
        minutes = sum(map(len, episodes)) * model.dt / 60
        print(
            f"{minutes:.1f} minutes in episodes of {duration} s: {len(health['warnings'])} warnings, "
            f"highest score {health['novelty']:.2f}"
        )


def benchmark_fault_detection(model, seed):
    rows = []
    for name, inject_fault in FAULTS.items():
        delays = []
        missed_indices = []
        for index in range(FAULT_EPISODE_COUNT):
            result = score_episode(model, simulate_episode(seed, index, 6.01, inject_fault))
            warning_rows = result.end_rows[(result.scores > 1).any(axis=1)]
            delay = (warning_rows - FAULT_ROW).min(initial=10**6) * model.dt
            if 0 < delay <= 1:
                delays.append(delay)
            else:
                missed_indices.append(index)
        median_delay = float(np.median(delays or np.nan))
        rows.append([name, f"{len(delays)} of {FAULT_EPISODE_COUNT}", median_delay, missed_indices])
    print_table(["fault", "warned within 1 s", "median delay [s]", "missed episodes"], rows)


def compute_model_nmse(model, data):
    """Return the NMSE, without evaluating the baseline or the prediction intervals."""
    return kr.evaluate(replace(model, baseline=None, prediction_intervals=None), data, FORECAST_STEPS, 5).nmse


def benchmark_adaptation(model, seed):
    """Print the NMSE 25 to 30 s after a fault. Each forecast uses the adapted model of its start time."""
    rows = []
    update_seconds = []
    scored_rows = slice(FAULT_ROW + 2500, FAULT_ROW + 3000 + FORECAST_STEPS)
    for index in range(5):
        nominal_episode = simulate_episode(seed, index, 36.0)
        nominal_nmse = kr.evaluate(
            model, create_dataset(model, [nominal_episode[scored_rows]]), stride=5
        ).nmse
        for name, inject_fault in list(FAULTS.items())[:2]:
            episode = simulate_episode(seed, index, 36.0, inject_fault)
            adapter = kr.OnlineAdapter(model)
            errors = []
            for end_row in range(adapter.window_row_count, len(episode) - FORECAST_STEPS, adapter.stride):
                start_time = time.process_time()
                window = episode[end_row - adapter.window_row_count : end_row]
                adapter.learn_window(window.states, window.inputs[:-1])
                update_seconds.append(time.process_time() - start_time)
                if scored_rows.start <= end_row < scored_rows.stop - FORECAST_STEPS:
                    test_rows = slice(end_row - model.history, end_row + adapter.stride + FORECAST_STEPS - 1)
                    test_data = create_dataset(model, [episode[test_rows]])
                    errors.append(
                        [compute_model_nmse(model, test_data), compute_model_nmse(adapter.model, test_data)]
                    )
            fixed_nmse, adapted_nmse = np.mean(errors, axis=0).tolist()
            added_nmse = fixed_nmse - nominal_nmse
            recovery = f"{(fixed_nmse - adapted_nmse) / added_nmse:.0%}" if added_nmse > 0 else "none added"
            rows.append(
                [name, nominal_episode.info["gait"], nominal_nmse, fixed_nmse, adapted_nmse, recovery]
            )
    print_table(
        ["fault", "gait", "nominal", "with the fault", "adapted", "added error removed"], sorted(rows)
    )
    print(f"CPU time an update: {1e3 * np.mean(update_seconds):.1f} ms, every {adapter.stride} rows")


def forecast_with_c_export(model, states, inputs, directory):
    """Export and compile `model`, print the cost of that, and return its forecasts of a batch."""
    source_path = Path(directory, "model.c")
    library_path = source_path.with_suffix(".so")
    model.export(source_path)
    start_seconds = os.times().children_user
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", source_path, "-o", library_path, "-lm"], check=True)
    compile_seconds = os.times().children_user - start_seconds
    print(f"the C file has {source_path.stat().st_size / 1e3:.0f} kB and compiles in {compile_seconds:.1f} s")
    function = ctypes.CDLL(library_path).model_forecast
    array_type = np.ctypeslib.ndpointer(float, flags="C")
    function.argtypes = [array_type, array_type, ctypes.c_int, array_type]
    futures = np.empty((len(states), FORECAST_STEPS, states.shape[-1]))
    for history, plan, future in zip(states, inputs, futures, strict=True):
        function(history, plan, FORECAST_STEPS, future)
    return futures


def benchmark_export(model, episode):
    import onnxruntime
    import torch

    window_length = model.history + FORECAST_STEPS - 1
    start_rows = np.linspace(0, len(episode) - window_length, EXPORT_FORECAST_COUNT).astype(int)
    row_indices = start_rows[:, None] + np.arange(window_length)
    states = episode.states[row_indices[:, : model.history]]
    inputs = episode.inputs[row_indices]
    casadi_forecast = model.to_casadi(FORECAST_STEPS)
    forecasts = {
        "torch": model.to_torch()(torch.tensor(states), torch.tensor(inputs), FORECAST_STEPS).numpy(),
        "CasADi": np.array([casadi_forecast(*window).full() for window in zip(states, inputs, strict=True)]),
    }
    with tempfile.TemporaryDirectory() as directory:
        forecasts["C"] = forecast_with_c_export(model, states, inputs, directory)
        onnx_path = Path(directory, "model.onnx")
        model.export(onnx_path)
        session = onnxruntime.InferenceSession(onnx_path)
        (forecasts["ONNX"],) = session.run(None, {"states": states, "inputs": inputs})
    expected = model.forecast(states, inputs, FORECAST_STEPS)
    for name, forecast in forecasts.items():
        difference = np.abs(forecast - expected) * invert_scale(model.state_std)
        print(f"{model.kind}: {name} differs by at most {difference.max():.1e} standard deviations")


def benchmark_export_on_log(path, seed, budget):
    """Train each kind on the training part of a real machine's log, and compare its exports there."""
    arrays = np.load(path)
    boundaries = np.cumsum(arrays["lengths_train"])[:-1]
    states, inputs = (np.split(arrays[key], boundaries) for key in ("y_train", "u_train"))
    data = kr.Dataset.from_arrays(states, inputs, float(arrays["dt"]))
    for kind in ("linear", "koopman", "bilinear", "neural"):
        model = kr.train(data, kind, budget=budget, seed=seed)
        print(f"{model}: NMSE {model.scores['nmse']:.3g}, linear {model.scores['linear_nmse']:.3g}")
        benchmark_export(model, max(data.episodes, key=len))


def benchmark_spectrum(seed, budget):
    config = load_config("msd", {"masses": 3, "k2": 0.0, "b2": 0.0})
    runs = [msd.simulate(config, seed, index) for index in range(10)]
    chain_data = kr.Dataset.from_arrays([run.states for run in runs], [run.inputs for run in runs], config.dt)
    coupling = np.array([[2, -1, 0], [-1, 3, -1], [0, -1, 2]]) / config.mass
    system_matrix = np.block([[np.zeros((3, 3)), np.eye(3)], [-config.k1 * coupling, -config.b1 * coupling]])
    exact_eigenvalues = np.linalg.eigvals(expm(system_matrix * config.dt))

    episodes = [simulate_episode(seed, index, 10.0, gaits=["trot"], frequency=[1, 1]) for index in range(18)]
    trot_data = kr.Dataset.from_arrays([episode.states for episode in episodes], dt=0.01)
    rows = []
    for kind in ("linear", "koopman", "neural"):
        eigenvalues = kr.train(chain_data, kind, budget=budget / 4).spectrum().eigenvalues
        modes = kr.train(trot_data, kind, budget=budget).spectrum().modes
        gait_mode = next(mode for mode in modes if mode.eigenvalue.imag)
        error = float(np.abs(eigenvalues[:, None] - exact_eigenvalues).min(axis=0).max())
        rows.append(
            [kind, len(eigenvalues), error, gait_mode.frequency, gait_mode.contribution, gait_mode.residual]
        )
    chain_titles = ["chain: eigenvalues", "worst error"]
    trot_titles = ["2.5 Hz trot: first pair [Hz]", "contribution", "residual"]
    print_table(["kind", *chain_titles, *trot_titles], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--parts", nargs="+", default=["bands", "health", "adaptation", "export"])
    parser.add_argument("--seed", type=int, default=100)
    parser.add_argument("--budget", type=float, default=20.0, help="training seconds for each model")
    parser.add_argument("--log", help="a real machine's log, on which to compare the exports of each kind")
    options = parser.parse_args()
    if options.log:
        benchmark_export_on_log(options.log, options.seed, options.budget)
    if "spectrum" in options.parts:
        benchmark_spectrum(options.seed, options.budget)
    if not options.model:
        return
    model = kr.load(options.model)
    episode_count = 60 if {"bands", "health"} & set(options.parts) else 1
    nominal_episodes = [simulate_episode(options.seed, index, 10.0) for index in range(episode_count)]
    if "bands" in options.parts:
        benchmark_intervals(model, nominal_episodes)
    if "health" in options.parts:
        benchmark_false_alarms(model, nominal_episodes, options.seed)
        benchmark_fault_detection(model, options.seed)
    if "adaptation" in options.parts:
        benchmark_adaptation(model, options.seed)
    if "export" in options.parts:
        benchmark_export(model, nominal_episodes[0])


if __name__ == "__main__":
    main()
