"""Soak-test the quadruped's complete graph, then kill and restart each node of each graph.

    python benchmarks/endurance.py [--hours 1] [--graphs quadruped structure msd] [--absences 0 25]

Each node runs in its own process. The exit status is 1 if memory grows, a sample or a forecast is lost, or
a restart fails. `--hours 0` skips the soak test, and `--graphs` without a name skips the restarts.
"""

import argparse
import sys
import tempfile
import time
from contextlib import closing
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from live_graph import LiveGraph
from stopwatch import parse_megabytes, read_process_status

import koopman_ros as kr
from koopman_ros.cli.output import print_table
from koopman_ros.plants.collect import collect_episodes

WARMUP_FRACTION = 0.1  # of the soak test
MEMORY_SAMPLE_COUNT = 200
MAX_MEMORY_GROWTH = 0.02  # fraction of a node's resident memory, by a linear fit after the warm-up
MAX_RESUME_SECONDS = 5.0  # from relaunching a node until the graph has resumed
SWEEP_PARAMETERS = {"episodes": 1_000_000, "seed": 1}
PACES = {"lockstep": {"real_time_factor": 2.0, "lockstep": True}, "real time": {"real_time_factor": 1.0}}


class MemoryUsage(NamedTuple):
    """A process's memory [MB].

    Only `private` shows a leak: `resident` includes libraries and shared memory, whose idle pages the kernel
    may evict at any time.
    """

    resident: float
    private: float


class StampCheck(NamedTuple):
    name: str
    expected_count: int
    actual_count: int
    is_exact: bool


class RestartResult(NamedTuple):
    node_name: str
    downtime: float  # [s] between the kill and the relaunch
    resume_seconds: float
    start_ns: int  # of the episode after the restart
    is_new_episode: bool
    gap_seconds: float  # as the plant reports it
    is_reported: bool  # by every node, and with a plausible gap
    is_log_preserved: bool


class RestartReport(NamedTuple):
    rows: list[list]
    failures: list[str]


def prepare_quadruped_parameters(directory, model_name, budget, **plant_parameters):
    """Return each node's parameters, after collecting the training episodes if they do not exist."""
    training_directory = directory / "training"
    if not training_directory.exists():
        collect_episodes("quadruped", training_directory, 10, jobs=1)
    model_path = directory / f"{model_name}.safetensors"
    return {
        "quadruped": SWEEP_PARAMETERS | {"subscribers": 3} | plant_parameters,
        "gait": {},
        "trainer": {"data": training_directory, "out": model_path, "autostart": True, "budget": budget},
        "predictor": {"max_lag": 3600.0},  # forecast from every sample, whatever its lag
    }


def prepare_node_parameters(directory, plant_name, pace):
    """Return each node's parameters, after creating the files that they name."""
    # Episodes outlast the test, so only a restart begins a new one.
    plant_parameters = PACES[pace] | {"duration": 600.0}
    if plant_name == "quadruped":
        return prepare_quadruped_parameters(directory, pace, 5.0, **plant_parameters)
    if plant_name == "msd":
        return {"msd": SWEEP_PARAMETERS | plant_parameters | {"subscribers": 1}}
    controller_path = directory / "controller.safetensors"
    if not controller_path.exists():
        config = {"episodes": 3, "sweep": {"duration": 5}}
        kr.train_controller(plant_name, "lqr", config=config, practice={"rounds": 0}).save(controller_path)
    plant_parameters |= {"driver": "topic", "subscribers": 2}
    return {plant_name: SWEEP_PARAMETERS | plant_parameters, "controller": {"controller": controller_path}}


def read_memory_usage(process):
    status_text = read_process_status(process.pid)
    private = parse_megabytes(status_text, "RssAnon") + parse_megabytes(status_text, "VmSwap")
    return MemoryUsage(parse_megabytes(status_text, "VmRSS"), private)


def list_stamps(episode):
    return list(range(episode["start_ns"], episode["end_ns"] + 1, round(episode["dt"] * 1e9)))


def run_soak_test(directory, hours, episode_duration):
    """Run for `hours` of simulation time, print the memory and message counts, and return the failures."""
    parameters = prepare_quadruped_parameters(
        directory, "soak", 20.0, real_time_factor=0.0, duration=episode_duration
    )
    with closing(LiveGraph(directory / "soak", parameters)) as graph:
        graph.launch_all_nodes()
        graph.wait_until(lambda: graph.forecast_stamps)
        model = kr.load(parameters["trainer"]["out"])

        def get_simulated_hours():
            return len(graph.forecast_stamps) * model.dt / 3600

        start_time = time.monotonic()
        sample_hours = []
        memory_samples = []
        while get_simulated_hours() < hours:
            sample_hours.append(get_simulated_hours())
            memory_samples.append([read_memory_usage(process) for process in graph.processes.values()])
            graph.wait_until(
                lambda: get_simulated_hours() >= sample_hours[-1] + hours / MEMORY_SAMPLE_COUNT, timeout=600
            )
        real_time_factor = get_simulated_hours() * 3600 / (time.monotonic() - start_time)
        episode_count = len(graph.episodes)

        def has_last_episode_ended():
            return graph.forecast_stamps[-1] > graph.episodes[episode_count - 1].get("end_ns", np.inf)

        graph.wait_until(has_last_episode_ended, timeout=3600)  # only complete episodes are checked
        graph.wait_until(lambda: int(graph.diagnostics["logger"]["bags"]) >= episode_count)
        graph.stop_all_nodes()

    episodes = graph.episodes[:episode_count]
    sample_count = sum(len(list_stamps(episode)) for episode in episodes)
    print(
        f"{sample_count * model.dt / 3600:.3f} h in {episode_count} episodes, at {real_time_factor:.1f}",
        f"times real time; a {model.kind} model with a history of {model.history} samples\n",
    )
    failures = check_memory_growth(
        list(graph.processes), np.array(sample_hours), np.array(memory_samples), hours
    )
    failures += check_message_loss(graph, episodes, model.history)
    missed_count = sum(episode.get("missed", 0) for episode in episodes)
    if missed_count:
        failures.append(f"the plant missed {missed_count} setpoints")
    return failures


def check_memory_growth(node_names, sample_hours, memory_samples, total_hours):
    """Print the memory table and return the failures. `memory_samples` is (samples, nodes, 2)."""
    is_after_warmup = sample_hours >= WARMUP_FRACTION * total_hours
    hours = sample_hours[is_after_warmup]
    resident, private = memory_samples[is_after_warmup].transpose(2, 0, 1)
    slopes = np.polyfit(hours, private, 1)[0]
    header = [
        "MB",
        "resident after warm-up",
        "at the end",
        "private after warm-up",
        "at the end",
        "slope, MB/h",
    ]
    print_table(
        header, zip(node_names, resident[0], resident[-1], private[0], private[-1], slopes, strict=True)
    )
    return [
        f"the memory of {name} grows by {slope:.1f} MB/h"
        for name, initial_resident, slope in zip(node_names, resident[0], slopes, strict=True)
        if slope * np.ptp(hours) > MAX_MEMORY_GROWTH * initial_resident
    ]


def check_message_loss(graph, episodes, history):
    """Compare each episode's stamps with its bag and with the forecasts, and return the failures."""
    topics = [topic for topic in episodes[0]["topics"] if topic != "episode"] + ["setpoint", "plan"]
    episode_stamps = [list_stamps(episode) for episode in episodes]
    sample_count = sum(map(len, episode_stamps))
    bags = list(graph.read_logged_stamps(topics))[: len(episodes)]
    checks = []
    for topic in topics:
        logged_stamps = [bag[topic] for bag in bags]
        logged_count = sum(map(len, logged_stamps))
        checks.append(
            StampCheck(f"{topic} logged", sample_count, logged_count, logged_stamps == episode_stamps)
        )
    expected = [stamp for stamps in episode_stamps for stamp in stamps[history - 1 :]]
    received = [stamp for stamp in graph.forecast_stamps if stamp <= episodes[-1]["end_ns"]]
    checks.append(StampCheck("forecasts received", len(expected), len(received), received == expected))
    print()
    print_table(["", "expected", "actual", "every stamp, once, in order"], checks)
    return [f"{check.name}: stamps are missing or out of order" for check in checks if not check.is_exact]


def restart_node(graph, node_name, downtime):
    """Kill a node, relaunch it after `downtime` [s], and wait until the graph has resumed."""
    outputs = []
    if "predictor" in graph.node_parameters:
        outputs.append("forecast")
    if graph.node_parameters.keys() & {"gait", "controller"}:
        outputs.append("setpoint")
    graph.spin_for(1.5)
    graph.processes[node_name].kill_and_wait()
    bag_contents = {path: path.read_bytes() for path in graph.bag_directory.rglob("*.mcap")}
    graph.spin_for(downtime)
    previous_episode_count = len(graph.episodes)
    previous_restart_counts = {name: graph.get_restart_count(name) for name in graph.node_parameters}
    previous_restart_counts[node_name] = 0
    resume_seconds_by_start = {}  # from the relaunch until each new episode had all outputs
    start_time = time.monotonic()
    graph.launch_node(node_name)

    def has_resumed():
        latest_episode = graph.episodes[-1]
        has_outputs = all(graph.latest_stamps[output] >= latest_episode["start_ns"] for output in outputs)
        if len(graph.episodes) <= previous_episode_count or not has_outputs or "end_ns" in latest_episode:
            return False
        resume_seconds_by_start.setdefault(latest_episode["start_ns"], time.monotonic() - start_time)
        return all(graph.get_restart_count(name) > count for name, count in previous_restart_counts.items())

    graph.wait_until(has_resumed, timeout=60)
    episode = graph.episodes[-1]
    previous_episodes = graph.episodes[:previous_episode_count]
    resume_seconds = resume_seconds_by_start[episode["start_ns"]]
    gap_seconds = float(graph.diagnostics[graph.plant_name]["gap_s"])
    is_logged = all(f"{node_name} was restarted" in process.output for process in graph.processes.values())
    return RestartResult(
        node_name=node_name,
        downtime=downtime,
        resume_seconds=resume_seconds,
        start_ns=episode["start_ns"],
        is_new_episode=all(episode["episode"] > previous["episode"] for previous in previous_episodes),
        gap_seconds=gap_seconds,
        is_reported=is_logged and downtime < gap_seconds < downtime + resume_seconds + 1,
        is_log_preserved=all(path.read_bytes().startswith(content) for path, content in bag_contents.items()),
    )


def run_restart_test(directory, plant_name, pace, downtimes):
    """Restart each node of one graph, once for each of `downtimes`."""
    parameters = prepare_node_parameters(directory, plant_name, pace)
    with closing(LiveGraph(directory / f"{plant_name} {pace}", parameters)) as graph:
        graph.launch_all_nodes()
        graph.wait_until(lambda: graph.episodes and plant_name in graph.diagnostics)
        results = [
            restart_node(graph, name, downtime)
            for name, downtime in product(graph.node_parameters, downtimes)
        ]
        graph.spin_for(1.5)
        graph.stop_all_nodes()
    bag_stamps = [bag["joint_states"] for bag in graph.read_logged_stamps(["joint_states"])]
    rows = []
    failures = []
    for result in results:
        # The new episode must have its own bag, which starts at its first sample.
        has_own_bag = any(stamps[:1] == [result.start_ns] for stamps in bag_stamps)
        cells = [
            result.resume_seconds,
            result.is_new_episode and has_own_bag,
            result.gap_seconds,
            result.is_reported,
            result.is_log_preserved,
        ]
        rows.append([plant_name, pace, result.node_name, result.downtime, *cells])
        if result.resume_seconds > MAX_RESUME_SECONDS or not all(cells):
            failures.append(
                f"{plant_name}, {pace}: the restart of {result.node_name} after {result.downtime:g} s"
            )
    times = np.concatenate([episode.time for episode in kr.read(graph.bag_directory).episodes])
    if not (np.diff(times) > 0).all():
        failures.append(f"{plant_name}, {pace}: the training set repeats a stamp")
    if any(np.ptp(np.diff(stamps)) for stamps in bag_stamps if len(stamps) > 1):
        failures.append(f"{plant_name}, {pace}: a bag spans a gap")
    return RestartReport(rows, failures)


def main():
    plant_names = ["quadruped", "structure", "msd"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hours", type=float, default=1.0, help="simulation time of the soak test")
    parser.add_argument("--duration", type=float, default=0.0, help="episode seconds; 0 uses the sweep's")
    parser.add_argument("--graphs", nargs="*", choices=plant_names, default=plant_names)
    parser.add_argument("--paces", nargs="+", choices=list(PACES), default=list(PACES))
    parser.add_argument(
        "--absences", nargs="+", type=float, default=[0.0, 25.0], help="downtimes [s]; the DDS lease is 20 s"
    )
    options = parser.parse_args()
    rows = []
    failures = []
    with tempfile.TemporaryDirectory(prefix="koopman-endurance-") as directory:
        if options.hours:
            failures += run_soak_test(Path(directory), options.hours, options.duration)
        for plant_name, pace in product(options.graphs, options.paces):
            report = run_restart_test(Path(directory), plant_name, pace, options.absences)
            rows += report.rows
            failures += report.failures
    if rows:
        print()
        header = ["graph", "pace", "killed", "downtime, s", "resumed, s", "new episode", "gap, s", "reported"]
        print_table([*header, "log preserved"], rows)
    sys.exit("\n".join(f"failed: {failure}" for failure in failures) or None)


if __name__ == "__main__":
    main()
