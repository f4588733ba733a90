"""Compares the bare building, the TMD, the baseline LQR and a trained controller under one earthquake."""

import csv
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from koopman_ros.control.base import Controller
from koopman_ros.io.files import PathLike, check_output_path, write_atomically
from koopman_ros.plants.structure import GroundMotion, StructureConfig, simulate
from koopman_ros.plants.structure.lqr import BaselineLqr
from koopman_ros.plants.structure.simulation import FeedbackController
from koopman_ros.report.structure.figures import (
    plot_frequency_responses,
    plot_hysteresis_loops,
    plot_learning_curves,
    plot_statistics,
    plot_time_responses,
)
from koopman_ros.report.structure.metrics import compute_response_statistics, estimate_frequency_response

FILE_NAMES = ("table.csv", "responses.png", "hysteresis.png", "transfer.png", "peaks.png", "learning.png")
DEFAULT_PROBE_PEAK = 0.1  # [g] for the frequency responses, if the ground motion is identically zero


class _Case(NamedTuple):
    config: StructureConfig
    controller: FeedbackController | None


def write_comparison(
    output_directory: PathLike,
    config: StructureConfig,
    motion: GroundMotion,
    controller: Controller | None = None,
    duration: float | None = None,
    seed: int = 0,
) -> None:
    """Simulate each case, and write the files in `FILE_NAMES`.

    Args:
        output_directory: The directory to write into. It must not contain any of those files.
        config: The building's settings. Each case overrides `device`.
        motion: The ground acceleration.
        controller: A trained controller to add to the baselines. If it has learning curves, they are
            written to learning.png.
        duration: The simulated time [s]. By default it is the duration of `motion`.
        seed: The seed of the measurement noise.
    """
    for file_name in FILE_NAMES:
        check_output_path(Path(output_directory, file_name))
    probe_peak = motion.peak or DEFAULT_PROBE_PEAK
    responses = {}
    statistics = {}
    frequency_responses = {}
    for name, case in _create_comparison_cases(config, controller).items():
        responses[name] = simulate(case.config, motion, case.controller, duration, seed)
        statistics[name] = compute_response_statistics(responses[name])
        frequency_responses[name] = estimate_frequency_response(case.config, case.controller, probe_peak)
    figures = {
        "responses.png": plot_time_responses(responses),
        "hysteresis.png": plot_hysteresis_loops(responses),
        "transfer.png": plot_frequency_responses(frequency_responses, probe_peak),
        "peaks.png": plot_statistics(statistics),
    }
    if controller and "curves" in controller.info:
        figures["learning.png"] = plot_learning_curves(controller.info["curves"])

    _write_table(Path(output_directory, "table.csv"), statistics)
    for file_name, figure in figures.items():
        with write_atomically(Path(output_directory, file_name)) as temporary_path:
            figure.savefig(temporary_path, dpi=100)


def _create_comparison_cases(config: StructureConfig, controller: Controller | None) -> dict[str, _Case]:
    active_config = config.model_copy(update={"device": "active"})
    cases = {
        "bare": _Case(config.model_copy(update={"device": "bare"}), None),
        "TMD": _Case(config.model_copy(update={"device": "tmd"}), None),
        "LQR": _Case(active_config, BaselineLqr(active_config)),
    }
    if controller:
        cases[f"{controller.kind} controller"] = _Case(active_config, controller)
    return cases


def _write_table(path: Path, statistics: Mapping[str, Mapping[str, float]]) -> None:
    with write_atomically(path) as temporary_path, temporary_path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["case", *statistics["bare"]])
        for name, values in statistics.items():
            writer.writerow([name, *values.values()])
