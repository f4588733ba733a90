"""`koopman demo`."""

import itertools
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from koopman_ros.cli import options
from koopman_ros.cli.output import print_json, print_table, print_to_stderr
from koopman_ros.errors import KoopmanError, require_module

if TYPE_CHECKING:
    from rich.status import Status

    from koopman_ros.report.live_scores import LiveScores


def run_demo(
    plant: Annotated[str, typer.Argument(help=options.PLANT_HELP)] = "quadruped",
    output_directory: Annotated[
        Path | None, typer.Option("--out", help="A new or empty directory; by default runs/PLANT-N.")
    ] = None,
    episode_count: Annotated[
        int | None, typer.Option("--episodes", min=1, help="Number of training episodes.")
    ] = None,
    budget: Annotated[float | None, typer.Option(min=0.1, help="Training time limit in seconds.")] = None,
    seed: options.Seed = 0,
    as_json: options.AsJson = False,
) -> None:
    """Simulate, log and train, then forecast a new episode, all on live ROS 2 topics."""
    from koopman_ros.io.files import check_output_path
    from koopman_ros.plants import PLANTS

    require_module("rclpy", "ros")
    require_module("torch", "train")
    defaults = PLANTS[plant].demo
    episode_count = episode_count or defaults.episode_count
    budget = budget or defaults.budget
    output_directory = _resolve_output_directory(output_directory, plant)
    figure_path = check_output_path(output_directory / "forecast.png")
    report_path = output_directory / "report.html"

    from rich.console import Console

    from koopman_ros.nodes.demo.pipeline import DemoPipeline
    from koopman_ros.report.figures import save_forecast_figure
    from koopman_ros.report.live_scores import score_live_forecasts
    from koopman_ros.report.page import save_report

    spinner = Console(stderr=True).status("")
    pipeline = DemoPipeline(plant, output_directory, seed, spinner.update)
    bag_directory = output_directory / "bags"
    with pipeline.start_ros():
        with _show_stage(spinner, f"Simulating and logging {episode_count} episodes into {bag_directory}"):
            pipeline.log_episodes(episode_count)
        with _show_stage(spinner, f"Training for up to {budget:g} s"):
            pipeline.train_model(budget)
        with _show_stage(spinner, "Forecasting a new episode over live topics"):
            live = pipeline.forecast_episode(episode_count)
    scores = score_live_forecasts(live.model, live.dataset, live.forecasts, live.step_count)
    save_forecast_figure(live.model, live.dataset.episodes[0], figure_path)
    save_report(live.model, live.dataset, report_path, title=f"Demo: {plant}, on a held-out episode")

    if as_json:
        paths = {"model": str(pipeline.model_path), "picture": str(figure_path), "report": str(report_path)}
        print_json(scores.to_json() | paths)
        return
    _print_scores(scores)
    print(f"\nmodel:  {pipeline.model_path}\nfigure: {figure_path}\nreport: {report_path}")


def _resolve_output_directory(requested: Path | None, plant: str) -> Path:
    if requested is None:
        candidates = (Path("runs", f"{plant}-{number}") for number in itertools.count(1))
        return next(directory for directory in candidates if not directory.exists())
    directory = requested.expanduser()
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise KoopmanError(f"{directory} already exists; choose another --out, or remove it first")
    return directory


@contextmanager
def _show_stage(spinner: "Status", title: str) -> Iterator[None]:
    """Print `title`, show `spinner` during the block, and then print the elapsed time."""
    print_to_stderr(title)
    start_time = time.monotonic()
    spinner.update("starting")
    with spinner:
        yield
    print_to_stderr(f"  took {time.monotonic() - start_time:.0f} s")


def _print_scores(scores: "LiveScores") -> None:
    print(f"\n{scores.forecast_count} forecasts of {scores.step_count} steps, on a held-out episode:\n")
    rows = [
        ("Koopman, received by a subscriber", scores.live_nmse),
        ("Koopman, offline", scores.offline_nmse),
        ("linear baseline", scores.linear_nmse),
        ("hold-last baseline", scores.hold_nmse),
    ]
    print_table(["forecast", "NMSE"], rows)
