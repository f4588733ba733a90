"""`koopman train`."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from koopman_ros.cli import options
from koopman_ros.cli.data_loading import ALL_DATA_OPTIONS, DataOptions, add_data_options
from koopman_ros.cli.output import USER_ERROR_STATUS, print_json, print_nmse_table, print_to_stderr
from koopman_ros.cli.progress import show_training_progress
from koopman_ros.errors import KoopmanError

if TYPE_CHECKING:
    from koopman_ros.models.model import Model
    from koopman_ros.training.core.process_group import ProcessGroup


@add_data_options(*ALL_DATA_OPTIONS)
def train_model(
    log_paths: options.LogPaths,
    output_path: Annotated[Path, typer.Option("--out", help="The model file to write.")],
    initial_model_path: Annotated[
        Path | None,
        typer.Option("--from", metavar="MODEL", help="Fine-tune this model. Its file is not modified."),
    ] = None,
    *,
    data_options: DataOptions,
    kind: Annotated[str | None, typer.Option(help=f"{options.MODEL_KIND_HELP}; koopman by default.")] = None,
    order: Annotated[int | None, typer.Option(help="Dimension of the latent state.")] = None,
    budget: Annotated[float | None, typer.Option(help="Training time limit in seconds.")] = None,
    seed: options.OptionalSeed = None,
    weighting: options.Weighting = None,
    for_control: Annotated[
        bool, typer.Option("--for-control", help="Use no input lifting, and a linear decoder.")
    ] = False,
    max_latency: Annotated[
        float | None, typer.Option(help="Narrow the network to this time of one forecast, in seconds.")
    ] = None,
    device: Annotated[str | None, typer.Option(help="The torch device: cpu or cuda.")] = None,
    thread_count: Annotated[
        int | None, typer.Option("--threads", help="Number of threads; by default selected automatically.")
    ] = None,
    config_path: options.ConfigPath = None,
    as_json: options.AsJson = False,
) -> None:
    """Train a model on logs. Ctrl-C stops early and saves the best model so far.

    If the process is killed, the same command resumes from OUT.checkpoint. Under torchrun, the logs are
    sharded across the ranks.
    """
    from koopman_ros.io.files import check_output_path
    from koopman_ros.models.model import load
    from koopman_ros.training.engine.checkpoint import Checkpoint
    from koopman_ros.training.engine.process_discovery import get_process_group
    from koopman_ros.training.engine.settings_loading import load_train_settings
    from koopman_ros.training.engine.sharding import read_share
    from koopman_ros.training.fine_tuning import fine_tune
    from koopman_ros.training.train import train

    process_group = get_process_group()
    is_rank_zero = process_group.rank == 0  # only this rank prints and writes
    with _report_errors_on_rank_zero(process_group):
        if is_rank_zero:
            check_output_path(output_path)
        initial_model = load(initial_model_path) if initial_model_path else None
        dt = data_options["dt"]
        if initial_model and dt not in (None, initial_model.dt):
            raise KoopmanError(
                f"--dt is {dt:g}, but fine-tuning keeps the model's dt of {initial_model.dt:g} s; omit --dt"
            )
        settings = load_train_settings(
            config_path,
            kind=kind,
            order=order,
            budget=budget,
            seed=seed,
            weighting=weighting,
            max_latency=max_latency,
            device=device,
            threads=thread_count,
            for_control=for_control or None,
        )
        dataset = read_share(log_paths, like=initial_model, config=config_path, **data_options)
        if is_rank_zero:
            print_to_stderr(*dataset.notes)
        checkpoint = Checkpoint(f"{output_path}.checkpoint")
        with show_training_progress() if is_rank_zero else nullcontext() as progress:
            if initial_model:
                model = fine_tune(
                    initial_model, dataset, config=settings, progress=progress, checkpoint=checkpoint
                )
            else:
                model = train(dataset, config=settings, progress=progress, checkpoint=checkpoint)
    if is_rank_zero:
        model.save(output_path)
        checkpoint.remove()
        _print_result(model, output_path, as_json)


@contextmanager
def _report_errors_on_rank_zero(process_group: "ProcessGroup") -> Iterator[None]:
    """Make a `KoopmanError` on any rank exit all ranks, with one error message from rank 0."""
    try:
        with process_group.propagate_errors():
            yield
    except KoopmanError as error:
        if process_group.size == 1:
            raise
        if process_group.rank == 0:
            print_to_stderr(f"error: {error}")
        with suppress(KoopmanError):
            process_group.barrier()  # torchrun kills all ranks when one exits, so wait for the message
        raise typer.Exit(USER_ERROR_STATUS) from None


def _print_result(model: "Model", output_path: Path, as_json: bool) -> None:
    scores = {name: model.scores[name] for name in ("nmse", "linear_nmse", "hold_nmse", "steps")}
    if as_json:
        description = {"kind": model.kind, "order": model.order, "history": model.history}
        print_json({"model": str(output_path), **description, **scores, "notes": model.notes})
        return
    print_nmse_table(model.kind, scores, "validation NMSE")
    print(*model.notes, sep="\n")
    print_to_stderr(f"Saved {model} to {output_path}")
