"""The progress bar of the training commands."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from koopman_ros.training.engine.progress import Progress, ProgressCallback


@contextmanager
def show_training_progress() -> Iterator["ProgressCallback"]:
    """Show a progress bar on stderr if it is a terminal, and yield the callback that updates it."""
    import rich.progress
    from rich.console import Console

    console = Console(stderr=True)
    progress_bar = rich.progress.Progress(
        rich.progress.TextColumn("{task.description}"),
        rich.progress.BarColumn(),
        rich.progress.TimeElapsedColumn(),
        rich.progress.TextColumn("{task.fields[status]}"),
        console=console,
        transient=True,
        refresh_per_second=2,
        disable=not console.is_terminal,
    )
    with progress_bar:
        task_id = progress_bar.add_task("least squares", total=1.0, status="")

        def update_progress_bar(progress: "Progress") -> None:
            status = f"step {progress.step}"
            if not math.isnan(progress.best):  # closed-loop data collection reports no loss
                status += f", best validation loss {progress.best:.3g}"
            fraction = min(progress.fraction, 0.999)  # at 1, rich would stop the elapsed time
            progress_bar.update(task_id, description=progress.stage, completed=fraction, status=status)

        yield update_progress_bar
