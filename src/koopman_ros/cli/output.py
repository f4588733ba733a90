"""Printing for the commands: results go to stdout, and status messages to stderr."""

import json
import sys
from collections.abc import Iterable, Sequence

from koopman_ros.type_aliases import JsonObject

USER_ERROR_STATUS = 2


def print_json(result: object) -> None:
    """Print `result` as strict JSON, in which NaN and infinity are errors."""
    print(json.dumps(result, indent=2, allow_nan=False))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print left-aligned columns of plain text. Floats are rounded to four significant digits."""
    text_rows = [list(map(_format_cell, row)) for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*text_rows, strict=True)]
    for row in text_rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def print_nmse_table(model_kind: str, scores: JsonObject, title: str) -> None:
    """Print the NMSE of a model and of the linear and hold-last baselines.

    Args:
        model_kind: The label of the model's row.
        scores: Has the keys "nmse", "linear_nmse", "hold_nmse" and "steps".
        title: The start of the column header.
    """
    rows = {model_kind: scores["nmse"], "linear": scores["linear_nmse"], "hold last": scores["hold_nmse"]}
    print_table(["", f"{title}, {scores['steps']} steps ahead"], rows.items())


def print_figures_of_merit(figures: JsonObject, as_json: bool) -> None:
    """Print figures of merit in SI units, as JSON or as a table."""
    if as_json:
        print_json(figures)
    else:
        print_table(["figure", "value (SI)"], figures.items())


def print_to_stderr(*lines: str) -> None:
    """Print each of `lines` to stderr."""
    for line in lines:
        print(line, file=sys.stderr)


def _format_cell(value: object) -> str:
    if value is None:
        return "-"
    return f"{value:.4g}" if isinstance(value, float) else str(value)
