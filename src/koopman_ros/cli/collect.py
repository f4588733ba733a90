"""`koopman collect`."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from koopman_ros.cli import options
from koopman_ros.cli.output import print_json, print_to_stderr
from koopman_ros.errors import KoopmanError, format_names

if TYPE_CHECKING:
    from koopman_ros.plants.collect import CollectionSummary

INTERRUPTED_STATUS = 130  # 128 + SIGINT


def collect_training_set(
    plant: Annotated[str, typer.Argument(help=options.PLANT_HELP)],
    output_directory: Annotated[
        Path, typer.Option("--out", help="The output directory: new, empty, or a set to resume or extend.")
    ],
    episode_count: Annotated[int, typer.Option("--episodes", help="Episodes in the complete set.")] = 60,
    seed: options.Seed = 0,
    jobs: Annotated[int | None, typer.Option(help="Number of processes; by default one per core.")] = None,
    shard: Annotated[str, typer.Option(help="I/N: write only every N-th episode, starting from I.")] = "0/1",
    config_path: options.ConfigPath = None,
    as_json: options.AsJson = False,
) -> None:
    """Simulate a training set, with one bag per episode."""
    from koopman_ros.plants.collect import collect_episodes

    shard_match = re.fullmatch(r"(\d+)/(\d+)", shard)
    if not shard_match:
        raise KoopmanError(f"--shard is '{shard}'; write it as I/N, such as 0/4")
    try:
        with _show_collection_progress() as progress:
            summary = collect_episodes(
                plant,
                output_directory,
                episode_count,
                seed=seed,
                jobs=jobs,
                config=config_path,
                shard=(int(shard_match[1]), int(shard_match[2])),
                progress=progress,
            )
    except KeyboardInterrupt:
        print_to_stderr(
            f"interrupted; the completed episodes are in {output_directory}, and the same command resumes"
        )
        raise typer.Exit(INTERRUPTED_STATUS) from None
    if as_json:
        print_json(summary.to_json())
        return
    print(
        f"{summary.directory}: wrote {summary.written_count} episodes and skipped "
        f"{summary.existing_count} existing ones; "
        f"simulated {summary.simulated_seconds:.0f} s in {summary.wall_seconds:.1f} s"
    )
    if summary.faults:
        print("terminated early:", format_names(f"{bag} ({fault})" for bag, fault in summary.faults.items()))


@contextmanager
def _show_collection_progress() -> Iterator[Callable[["CollectionSummary"], None]]:
    """Show a progress bar on stderr if it is a terminal, and yield the callback that updates it."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress_bar:
        task_id = progress_bar.add_task("collecting", total=None)

        def update_progress_bar(summary: "CollectionSummary") -> None:
            completed_count = summary.existing_count + summary.written_count
            progress_bar.update(task_id, total=summary.episode_count, completed=completed_count)

        yield update_progress_bar
