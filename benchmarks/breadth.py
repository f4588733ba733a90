"""Benchmark commands, functions and nodes on a small and a large input, varying one dimension at a time.

    OMP_NUM_THREADS=1 taskset -c 0 python benchmarks/breadth.py [SECTION...] [--column TITLE] [--work DIR]

The other dimensions stay at 12 channels, 2 inputs, 60 s at 100 Hz, 50 steps and one forecast. Times are CPU
time.
"""

import argparse
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import breadth_nodes
import numpy as np
import rclpy
from breadth_logs import CONTROL_SETTINGS, SELECTION, TABLE_WRITERS, SyntheticLog
from stopwatch import (
    benchmark_command,
    benchmark_function,
    format_duration,
    import_training_modules,
    measure_cpu_seconds,
    use_cpu_clock,
)

import koopman_ros as kr
from koopman_ros.cli.output import print_table
from koopman_ros.ros import isolate_domain

SELECTION_OPTIONS = ["--states", SELECTION["states"], "--inputs", SELECTION["inputs"]]


class Section(NamedTuple):
    benchmark_column: Callable[..., Iterator[tuple[str, str]]]  # yields each row's name and cell
    columns: dict[str, tuple]  # the arguments of `benchmark_column`, by column title


class Window(NamedTuple):
    states: np.ndarray
    inputs: np.ndarray


def get_first_window(model, data, steps, batch_size=None):
    episode = data.episodes[0]
    states = episode.states[: model.history]
    inputs = episode.inputs[: model.history - 1 + steps]
    if batch_size:
        return Window(np.tile(states, (batch_size, 1, 1)), np.tile(inputs, (batch_size, 1, 1)))
    return Window(states, inputs)


def benchmark_training(log):
    data = log.read_dataset()
    budget_label = f"budget {log.budget:g} s"
    yield "kr.read", benchmark_function(log.read_dataset)
    for kind in ("koopman", "neural", "linear"):
        seconds = measure_cpu_seconds(
            log.train_model, kind, data, log.prepare_output_path(f"{kind}.safetensors")
        )
        yield f"kr.train, {kind}, {budget_label}", format_duration(seconds)
    with use_cpu_clock():
        seconds = measure_cpu_seconds(kr.fine_tune, kr.load(log.get_model_path()), data, log.budget)
    yield f"kr.fine_tune, {budget_label}", format_duration(seconds)
    arguments = [log.get_bag_path(), *SELECTION_OPTIONS, "--kind", "linear"]
    output_path = log.prepare_output_path("command.safetensors")
    yield "koopman train --kind linear", benchmark_command("train", *arguments, "--out", output_path)
    cell = benchmark_command("orders", *arguments, "--order", 2, "--order", 16)
    yield "koopman orders --kind linear, two orders", cell
    yield "trainer_node, linear", breadth_nodes.benchmark_trainer(log)


def benchmark_tables(log):
    for suffix in TABLE_WRITERS:
        read_table = partial(kr.read, log.get_table_path(suffix), states="*state*", inputs="*input*")
        yield f"kr.read, {suffix}", benchmark_function(read_table)


def benchmark_linear_fit(log):
    yield "kr.train, linear", format_duration(measure_cpu_seconds(kr.train, log.read_dataset(), "linear"))


def benchmark_bilinear(log, steps=50):
    data = log.read_dataset()
    path = log.prepare_output_path("bilinear.safetensors")
    seconds = measure_cpu_seconds(log.train_model, "bilinear", data, path)
    yield f"kr.train, budget {log.budget:g} s", format_duration(seconds)
    model = kr.load(path)
    yield "forecast", benchmark_function(model.forecast, *get_first_window(model, data, steps), steps)


def benchmark_exports(log, steps=50):
    model = kr.load(log.get_model_path())

    def export_model(suffix):
        model.export(log.prepare_output_path(f"model{suffix}"), steps)

    for suffix in (".onnx", ".casadi", ".c", ".mat"):
        yield f"export, {suffix}", benchmark_function(export_model, suffix)
    yield "to_torch", benchmark_function(model.to_torch)


def benchmark_functions(log, steps=50, batch_size=None):
    data = log.read_dataset()
    for kind in ("neural", "koopman"):
        model = kr.load(log.get_model_path(kind))
        states, inputs = get_first_window(model, data, steps, batch_size)
        yield f"forecast, {kind}", benchmark_function(model.forecast, states, inputs, steps)
    # The remaining rows use the Koopman model.
    yield "band", benchmark_function(model.band, states, inputs, steps)
    yield "lift", benchmark_function(model.lift, states, inputs)
    yield "lift_inputs", benchmark_function(model.lift_inputs, inputs, steps)
    yield "decode", benchmark_function(model.decode, model.lift(states, inputs))
    if batch_size:
        return
    yield "linearise", benchmark_function(model.linearise, *get_first_window(model, data, 1))
    yield "spectrum().modes", benchmark_function(lambda: model.spectrum().modes)
    yield "save", benchmark_function(partial(model.save, overwrite=True), log.get_path("saved.safetensors"))
    yield "kr.load", benchmark_function(kr.load, log.get_model_path())
    yield "kr.evaluate", benchmark_function(kr.evaluate, model, data, steps)


def benchmark_commands(log, steps=50):
    arguments = [log.get_model_path(), log.get_bag_path(), "--steps", steps]
    yield "koopman inspect", benchmark_command("inspect", log.get_bag_path())
    yield "koopman evaluate", benchmark_command("evaluate", *arguments)
    output_path = log.prepare_output_path("predictions.npz")
    cell = benchmark_command("predict", *arguments, "--stride", 50, "--out", output_path)
    yield "koopman predict --stride 50", cell
    output_path = log.prepare_output_path("report.html")
    yield "koopman report", benchmark_command("report", *arguments, "--out", output_path)
    output_path = log.prepare_output_path("model.onnx")
    yield "koopman export, ONNX", benchmark_command("export", log.get_model_path(), "--out", output_path)


def benchmark_control(log, steps=20, kinds=("lqr", "mpc"), model_kind="linear"):
    """Measure controllers. The input limits are active, so MPC has to solve its quadratic program."""
    measurements = cycle(log.read_dataset().episodes[0].states[:1000])

    def compute_next_command(controller):
        return controller.command(next(measurements))

    for kind in kinds:
        output_path = log.prepare_output_path("controller.safetensors")
        config_path = log.write_config(**CONTROL_SETTINGS, kind=kind, horizon=steps)
        arguments = ["--model", log.get_model_path(model_kind), "--config", config_path, "--out", output_path]
        cell = benchmark_command("train-controller", log.get_bag_path(), *arguments)
        yield f"koopman train-controller --kind {kind} --model", cell
        if not output_path.exists():
            continue
        yield f"kr.load_controller, {kind}", benchmark_function(kr.load_controller, output_path)
        yield f"command, {kind}", benchmark_function(compute_next_command, kr.load_controller(output_path))


def benchmark_collect(log, plant_name, episode_count=1, **settings):
    output_directory = log.get_path("collected")
    shutil.rmtree(output_directory, ignore_errors=True)
    arguments = ["--out", output_directory, "--episodes", episode_count, "--jobs", 1]
    return benchmark_command("collect", plant_name, *arguments, "--config", log.write_config(**settings))


def benchmark_neural_controller(log, storey_count):
    """Measure training, at 1 % of the default step counts, and one control step."""
    config_path = log.write_config(
        storeys=storey_count, episodes=10, model={"steps": 60}, policy={"updates": 7}
    )
    output_path = log.prepare_output_path("neural_controller.safetensors")
    training_cell = benchmark_command(
        "train-controller", "structure", "--config", config_path, "--out", output_path
    )
    controller = kr.load_controller(output_path)
    step_cell = benchmark_function(controller.command, np.zeros(len(controller.sensor_names)))
    return f"{training_cell}; {step_cell}"


def benchmark_plants(log, is_large):
    mass_count = 250 if is_large else 1
    storey_count = 20 if is_large else 1
    episode_count = 10_000 if is_large else 1
    plan_steps = 1000 if is_large else 1
    long_duration = 36_000 if is_large else 10
    medium_duration = 3600 if is_large else 10
    short_duration = 600 if is_large else 10

    simulate = partial(benchmark_command, "simulate")
    yield "simulate msd: 1 and 250 masses", simulate("msd", "--masses", mass_count)
    yield "simulate msd: 10 s and 10 h", simulate("msd", "--duration", long_duration)
    config_path = log.write_config(storeys=storey_count)
    yield "simulate structure: 1 and 20 storeys", simulate("structure", "--config", config_path)
    yield "simulate structure: 10 s and 1 h", simulate("structure", "--duration", medium_duration)
    yield "simulate quadruped: 10 s and 10 min", simulate("quadruped", "--duration", short_duration)

    collect = partial(benchmark_collect, log)
    yield "collect msd: 1 and 250 masses", collect("msd", masses=mass_count)
    yield "collect msd: 10 s and 10 h", collect("msd", sweep={"duration": long_duration})
    yield "collect msd: 1 and 10,000 episodes of 1 s", collect("msd", episode_count, sweep={"duration": 1})
    yield "collect structure: 10 s and 10 min", collect("structure", sweep={"duration": short_duration})
    yield "collect quadruped: 10 s and 10 min", collect("quadruped", sweep={"duration": short_duration})
    cell = benchmark_neural_controller(log, storey_count)
    yield "train-controller structure, and a step: 1 and 20 storeys", cell

    for dimension, plant_name, parameters in (
        (
            "1 and 250 masses",
            "msd",
            {"config": log.write_config(masses=mass_count), "real_time_factor": 10.0},
        ),
        ("plans of 1 and 1000 steps", "structure", {"plan_steps": plan_steps}),
        ("plans of 1 and 1000 steps", "quadruped", {"plan_steps": plan_steps}),
    ):
        for node_name, cell in breadth_nodes.benchmark_plant(plant_name, **parameters):
            yield f"{node_name}: {dimension}", cell


def benchmark_startup(log, is_cache_warm):
    environment = {} if is_cache_warm else {"NUMBA_CACHE_DIR": tempfile.mkdtemp(dir=log.work_directory)}
    yield "koopman --help", benchmark_command("--help")
    cell = breadth_nodes.benchmark_predictor_startup(log, **environment)
    yield "predictor_node, wall time until it subscribes", cell


def create_sections(create_log, hours):
    default_log = create_log()
    log_columns = {
        "2 channels": (create_log(channel_count=2),),
        "500 channels": (create_log(channel_count=500),),
        "10 s": (create_log(duration=10),),
        f"{hours:g} h": (create_log(duration=3600 * hours),),
    }
    horizon_columns = {"1 step": (default_log, 1), "1000 steps": (default_log, 1000)}
    channel_columns = {f"{count} channels": (create_log(channel_count=count),) for count in (5, 50, 500)}
    benchmark_nonlinear_mpc = partial(benchmark_control, kinds=["mpc"], model_kind="neural")
    batch_columns = {"batch of 1": (default_log, 50, 1), "batch of 10,000": (default_log, 50, 10_000)}
    cache_columns = {"warm cache": (default_log, True), "empty cache": (default_log, False)}
    return {
        "tables": Section(benchmark_tables, log_columns),
        "training": Section(benchmark_training, log_columns),
        "channels": Section(benchmark_linear_fit, channel_columns),
        "bilinear": Section(benchmark_bilinear, log_columns | horizon_columns),
        "exports": Section(benchmark_exports, log_columns | horizon_columns),
        "functions": Section(benchmark_functions, log_columns | horizon_columns | batch_columns),
        "commands": Section(benchmark_commands, log_columns | horizon_columns),
        "control": Section(benchmark_control, log_columns | horizon_columns),
        "nonlinear": Section(benchmark_nonlinear_mpc, log_columns | horizon_columns),
        "nodes": Section(breadth_nodes.benchmark_replay, log_columns | horizon_columns),
        "plants": Section(benchmark_plants, {"small": (default_log, False), "large": (default_log, True)}),
        "start": Section(benchmark_startup, cache_columns),
    }


def run_section(section_name, section, selected_titles):
    """Measure the columns in `selected_titles`, or all if it is None, and print the table."""
    columns = {}
    for title, arguments in section.columns.items():
        if selected_titles and title not in selected_titles:
            continue
        columns[title] = {}
        for row_name, cell in section.benchmark_column(*arguments):
            print(f"{title}: {row_name}: {cell}", file=sys.stderr)
            columns[title][row_name] = cell
    row_names = next(iter(columns.values()), [])
    rows = [[name, *(cells.get(name, "") for cells in columns.values())] for name in row_names]
    print_table([section_name, *columns], rows)
    print(flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help="as in docs/benchmarks/breadth.md; by default all")
    parser.add_argument("--column", action="append", help="measure only the columns with these titles")
    parser.add_argument("--hours", type=float, default=10, help="duration of the long log")
    parser.add_argument("--budget", type=float, default=3, help="CPU seconds for each training run")
    parser.add_argument("--work", type=Path, help="directory that caches the logs and models between runs")
    options = parser.parse_args()
    import_training_modules()
    with tempfile.TemporaryDirectory() as temporary_directory, isolate_domain():
        rclpy.init(args=[])
        create_log = partial(SyntheticLog, options.work or Path(temporary_directory), options.budget)
        sections = create_sections(create_log, options.hours)
        for name in options.sections or sections:
            run_section(name, sections[name], options.column)
        rclpy.shutdown()


if __name__ == "__main__":
    main()
