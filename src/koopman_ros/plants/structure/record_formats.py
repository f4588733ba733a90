"""Parses the file formats of ground acceleration records: PEER AT2, and delimited text."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from koopman_ros.errors import KoopmanError, format_names, format_suggestion
from koopman_ros.tables.text_format import detect_text_format, open_text, read_first_lines
from koopman_ros.tables.text_reader import read_text_table
from koopman_ros.tables.time_names import NANOSECONDS_PER_UNIT, is_time_name, split_unit

_NUMBER_PATTERN = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[ED][-+]?\d+)?"
_AT2_HEADER = re.compile(
    rf"NPTS\s*=\s*(\d+)\W+DT\s*=\s*({_NUMBER_PATTERN})|^\s*(\d+)[\s,]+({_NUMBER_PATTERN})\s+NPTS\W+DT",
    re.IGNORECASE,
)


class RawRecord(NamedTuple):
    """The contents of a record file, before unit conversion.

    Attributes:
        values: The acceleration in the file's units, shape (samples,).
        dt: The time step [s], or None if the file does not specify it.
        labels: The header texts that may specify the units, most specific first.
    """

    values: np.ndarray
    dt: float | None
    labels: list[str]


class _At2Header(NamedTuple):
    line_count: int
    sample_count: int
    dt: float


class _ColumnSelection(NamedTuple):
    time_name: str | None
    acceleration_name: str


def parse_record_file(path: Path, column: str | int | None) -> RawRecord:
    """Parse an AT2 or text record. `column` selects the acceleration column of a text record.

    Raises:
        KoopmanError: If the file is malformed, or `column` is invalid for it.
        OSError: If the file cannot be read.
    """
    is_at2 = path.suffix.lower() == ".at2" or any(map(_AT2_HEADER.search, read_first_lines(path)))
    if not is_at2:
        return _parse_text_record(path, column)
    if column is not None:
        raise KoopmanError(f"{path} is an AT2 record, which has a single series; omit --column")
    return _parse_at2_record(path)


def _parse_at2_record(path: Path) -> RawRecord:
    with open_text(path) as file:
        lines = file.read().splitlines()
    header = _parse_at2_header(path, lines)
    values: list[float] = []
    for line_number, line in enumerate(lines[header.line_count :], header.line_count + 1):
        # Fixed-width fields have no separator where a minus sign takes its position.
        fields = re.sub(r"(?<=\d)-", " -", line.upper().replace("D", "E")).split()
        if not all(re.fullmatch(_NUMBER_PATTERN, field) for field in fields):
            if len(values) >= header.sample_count:
                break
            raise KoopmanError(
                f"{path} line {line_number} is not numeric: '{line.strip()[:40]}'; correct that line"
            )
        values += map(float, fields)
    if len(values) < header.sample_count or any(values[header.sample_count :]) or header.dt <= 0:
        raise KoopmanError(
            f"{path} declares {header.sample_count} samples with a time step of {header.dt:g} s "
            f"but contains {len(values)}; use the complete, unmodified file"
        )
    labels = [line for line in lines[: header.line_count] if "UNITS" in line.upper()]
    return RawRecord(np.array(values[: header.sample_count]), header.dt, labels)


def _parse_at2_header(path: Path, lines: list[str]) -> _At2Header:
    for line_number, line in enumerate(lines, 1):
        match = _AT2_HEADER.search(line)
        if match:
            sample_count = int(match[1] or match[3])
            dt = float((match[2] or match[4]).upper().replace("D", "E"))
            return _At2Header(line_number, sample_count, dt)
    raise KoopmanError(f"{path} has no line with NPTS and DT; restore its PEER header, or rename it to .txt")


def _parse_text_record(path: Path, column: str | int | None) -> RawRecord:
    columns = read_text_table(path, notes=[])
    time_name, acceleration_name = _select_columns(path, columns, column)
    if time_name:
        _check_numeric_column(path, time_name, columns[time_name])
    _check_numeric_column(path, acceleration_name, columns[acceleration_name])
    dt = _infer_time_step(path, time_name, columns[time_name].astype(float)) if time_name else None
    labels = [acceleration_name, " ".join(detect_text_format(path).preamble)]
    return RawRecord(columns[acceleration_name].astype(float), dt, labels)


def _check_numeric_column(path: Path, name: str, values: np.ndarray) -> None:
    if values.dtype == object:
        raise KoopmanError(f"{path}: column '{name}' contains text; it must be numeric")
    is_finite = np.isfinite(values)
    if not is_finite.all():
        raise KoopmanError(
            f"{path}: sample {is_finite.argmin() + 1} of column '{name}' is missing or not finite; "
            "supply its value"
        )


def _select_columns(path: Path, columns: dict[str, np.ndarray], column: str | int | None) -> _ColumnSelection:
    first_name, first_values = next(iter(columns.items()))
    time_name = next(filter(is_time_name, columns), None)
    if time_name is None and len(columns) > 1 and len(first_values) > 1:
        is_increasing = first_values.dtype != object and (np.diff(first_values) >= 0).mean() > 0.95
        if is_increasing or (column is None and len(columns) == 2):
            time_name = first_name
    candidates = [name for name in columns if name != time_name and not is_time_name(name)]
    # Text columns remain candidates only if no column is numeric, so that the error message names them.
    candidates = [name for name in candidates if columns[name].dtype != object] or candidates
    if not candidates:
        raise KoopmanError(f"{path} has a time column but no acceleration column; add one")
    if column is None and len(candidates) > 1:
        raise KoopmanError(
            f"{path} has {len(columns)} columns; select the acceleration with --column "
            f"(the `column` parameter), from {format_names(candidates, 12)}"
        )
    name = candidates[0] if column is None else str(column)
    if name not in candidates:
        raise KoopmanError(
            f"{path} has no acceleration column '{name}'; {format_suggestion(name, candidates)}"
        )
    return _ColumnSelection(time_name, name)


def _infer_time_step(path: Path, name: str, time: np.ndarray) -> float | None:
    """Return the time step [s] of the column `name`, or None if the column may be a sample index."""
    if len(time) < 2:
        return None
    step = (time[-1] - time[0]) / (len(time) - 1)
    deviations = np.abs(time - time[0] - step * np.arange(len(time)))
    if step <= 0 or deviations.max() > 0.2 * step:  # the tolerance accepts rounding, but not a missing row
        raise KoopmanError(
            f"{path}: the time column '{name}' is not evenly spaced near sample {deviations.argmax() + 1}; "
            "put the time in the first column, with one row per time step"
        )
    unit = split_unit(name).unit
    if not unit and step >= 1:
        return None
    return float(step * NANOSECONDS_PER_UNIT[unit or "s"] / 1e9)
