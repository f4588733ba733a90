"""`koopman excite`."""

from pathlib import Path
from typing import Annotated

import typer

from koopman_ros.cli import options
from koopman_ros.cli.output import print_json, print_table, print_to_stderr
from koopman_ros.errors import KoopmanError


def write_excitation(
    inputs: Annotated[
        list[str], typer.Argument(metavar="NAME=LOW:HIGH...", help="Each input, with its limits.")
    ],
    output_path: Annotated[Path, typer.Option("--out", help="The CSV file to write.")],
    dt: Annotated[float, typer.Option(help="Sampling period in seconds.")],
    duration: Annotated[float, typer.Option(help="Duration in seconds.")] = 60.0,
    band: Annotated[
        tuple[float, float] | None,
        typer.Option(
            metavar="LOW HIGH", help="Frequencies in Hz; by default up to a tenth of the sampling rate."
        ),
    ] = None,
    rate_limits: Annotated[
        list[str] | None,
        typer.Option(
            "--rate-limit", metavar="PATTERN=VALUE", help="The largest change of an input per second."
        ),
    ] = None,
    rest_values: Annotated[
        list[str] | None,
        typer.Option(
            "--rest",
            metavar="PATTERN=VALUE",
            help="An input's first and last value; by default 0, or else the middle of its limits.",
        ),
    ] = None,
    seed: options.Seed = 0,
    as_json: options.AsJson = False,
) -> None:
    """Write an excitation signal to apply while logging. It commands nothing itself."""
    import csv

    import numpy as np

    from koopman_ros.data.assignments import apply_assignments, split_assignment
    from koopman_ros.io.files import write_atomically
    from koopman_ros.plants.excitation import generate_excitation

    limits_by_name = dict(split_assignment(assignment, "an input", 2) for assignment in inputs)
    names = list(limits_by_name)
    if len(names) < len(inputs):
        raise KoopmanError("an input is given twice; give each name once")
    limits = np.transpose(list(limits_by_name.values()))
    default_rest_values = np.where(limits.prod(axis=0) <= 0, 0.0, limits.mean(axis=0))
    signals = generate_excitation(
        limits,
        apply_assignments(rest_values or [], names, default_rest_values, "--rest"),
        apply_assignments(rate_limits or [], names, np.full(len(names), np.inf), "--rate-limit"),
        dt,
        duration,
        band,
        seed,
    )
    with (
        write_atomically(output_path) as temporary_path,
        temporary_path.open("w", newline="", encoding="utf-8") as stream,
    ):
        writer = csv.writer(stream)
        writer.writerow(["time", *names])
        writer.writerows([round(row * dt, 9), *values.tolist()] for row, values in enumerate(signals))

    peak_rates = np.abs(np.diff(signals, axis=0)).max(axis=0) / dt
    columns = {
        "rest": signals[0],
        "min": signals.min(axis=0),
        "max": signals.max(axis=0),
        "peak_rate": peak_rates,
    }
    summary = {
        name: {key: float(values[index]) for key, values in columns.items()}
        for index, name in enumerate(names)
    }
    if as_json:
        print_json({"out": str(output_path), "rows": len(signals), "inputs": summary})
        return
    print_table(["input", *columns], [[name, *figures.values()] for name, figures in summary.items()])
    print_to_stderr(f"Wrote {len(signals)} rows to {output_path}")
