"""The options that select the data in logs, and reading the dataset that they select."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from koopman_ros.cli.output import print_to_stderr

if TYPE_CHECKING:
    from koopman_ros.data.dataset import Dataset
    from koopman_ros.data.schema import SchemaLike

type Command = Callable[..., None]
type DataOptions = dict[str, Any]  # overrides of `DataSettings`; None for an option that was not given


def _create_pattern_option(name: str, help_text: str) -> object:
    option = typer.Option(name, metavar="PATTERN", help=f"{help_text} Repeat it for several patterns.")
    return Annotated[list[str] | None, option]


# The annotation of each option, by its field in `DataSettings`.
_ANNOTATIONS = {
    "states": _create_pattern_option("--states", "Channels to forecast, such as '/imu.*'."),
    "inputs": _create_pattern_option("--inputs", "Input channels, or 'none'."),
    "disturbances": _create_pattern_option("--disturbances", "Inputs whose future values are unknown."),
    "dt": Annotated[
        float | None,
        typer.Option("--dt", help="Sampling period in seconds; by default that of the slowest state topic."),
    ],
    "start": Annotated[
        float | None, typer.Option("--start", help="Start time in seconds from the start of each log.")
    ],
    "end": Annotated[
        float | None, typer.Option("--end", help="End time in seconds from the start of each log.")
    ],
    "msg": Annotated[
        list[Path] | None, typer.Option("--msg", help=".msg files, or a directory that contains them.")
    ],
    "time": Annotated[
        str | None,
        typer.Option("--time", help="A table's time column: COLUMN, COLUMN:ms (s, ms, us, ns) or none."),
    ],
    "encoding": Annotated[
        str | None,
        typer.Option("--encoding", help="The encoding of text tables, such as cp1252; UTF-8 by default."),
    ],
    "join": Annotated[
        bool | None,
        typer.Option(
            "--join/--no-join",
            help="Whether tables over the same time are one run; by default if their signals differ.",
        ),
    ],
}
ALL_DATA_OPTIONS = tuple(_ANNOTATIONS)
MODEL_DATA_OPTIONS = ("states", "inputs", "start", "end", "msg", "time", "encoding")  # for a trained model


def add_data_options(*names: str) -> Callable[[Command], Command]:
    """Return a decorator that gives a command the options `names`, since Typer has no option groups.

    The options replace the command's keyword-only parameter `data_options`, which receives their values.
    """

    def decorate_command(command: Command) -> Command:
        @functools.wraps(command)
        def run_command(**arguments: Any) -> None:
            data_options = {name: arguments.pop(name) for name in names}
            command(**arguments, data_options=data_options)

        signature = inspect.signature(command)
        parameters = list(signature.parameters.values())
        index = list(signature.parameters).index("data_options")
        parameters[index : index + 1] = [
            parameters[index].replace(name=name, default=None, annotation=_ANNOTATIONS[name])
            for name in names
        ]
        run_command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        return run_command

    return decorate_command


def read_dataset(
    log_paths: list[Path],
    data_options: DataOptions,
    config_path: Path | None = None,
    like: "SchemaLike | None" = None,
) -> "Dataset":
    """Read logs, and print the dataset's notes to stderr.

    Args:
        log_paths: Bags, tables, or directories that contain them.
        data_options: Overrides of the `data` section.
        config_path: A YAML file whose `data` section selects the channels.
        like: A model whose channels and sampling period the dataset must have.
    """
    from koopman_ros.data.loading.settings import DataSettings

    dataset = DataSettings.from_config(config_path, **data_options).read_dataset(log_paths, like)
    print_to_stderr(*dataset.notes)
    return dataset
