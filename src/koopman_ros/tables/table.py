"""Reading a table file into named columns, with timestamps and a default column selection."""

import csv
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from koopman_ros.errors import KoopmanError, format_names
from koopman_ros.io.files import PathLike
from koopman_ros.tables.array_grouping import group_arrays
from koopman_ros.tables.array_reader import load_mat, load_numpy
from koopman_ros.tables.bookkeeping import is_bookkeeping
from koopman_ros.tables.clock_behavior import compute_typical_step
from koopman_ros.tables.clock_detection import find_clock
from koopman_ros.tables.column_grouping import group_columns
from koopman_ros.tables.column_names import is_held_out_name, is_input_name
from koopman_ros.tables.columns import Column, Columns, RawTable, is_numeric, read_sample
from koopman_ros.tables.file_formats import FORMAT_BY_SUFFIX, detect_file_format, report_damage
from koopman_ros.tables.lerobot import apply_lerobot_metadata, find_lerobot_root
from koopman_ros.tables.limits import check_size
from koopman_ros.tables.long_format import find_key_columns, pivot_episodes
from koopman_ros.tables.time_names import find_time_step, is_time_name
from koopman_ros.tables.timestamps import Clock, TimeSpan, apply_clock

TABLE_SUFFIXES = tuple(FORMAT_BY_SUFFIX)


@dataclass(frozen=True)
class Table:
    """One episode of a table file.

    Attributes:
        source: The file path, followed by "[index]" if the file has several episodes.
        columns: The (rows,) values of each numeric column, in file order. An empty cell is NaN.
        find_signal_names: Returns the columns that are not clocks, counters or indices. It reads the first
            rows of all columns.
        time_column: The name of the column that `stamps_ns` was read from, if any.
        stamps_ns: (rows,) int64 timestamps, or None if there is no time column.
        span: The extent of `stamps_ns`.
        dt: The time step [s], if the file states one and has no time column.
        notes: Messages that describe what was inferred, repaired or skipped.
        shares_rows: Whether the table is one of several whose columns stand side by side, each with a clock.
    """

    source: str
    columns: Columns
    find_signal_names: Callable[[], list[str]]
    time_column: str | None = None
    stamps_ns: Column | None = None
    span: TimeSpan | None = None
    dt: float | None = None
    notes: list[str] = field(default_factory=list)
    shares_rows: bool = False


def read_tables(
    path: PathLike,
    time: str | None = None,
    dt: float | None = None,
    encoding: str | None = None,
    join: bool | None = None,
) -> list[Table]:
    """Read a text, Parquet, HDF5, NPZ, NPY or MAT file.

    Args:
        path: The file. One of no known format is read as text.
        time: The time column as "COLUMN" or "COLUMN:UNIT", or "none". By default it is detected.
        dt: The user's time step [s], which can resolve an ambiguous clock.
        encoding: The encoding of a text file. The default is UTF-8.
        join: If True, HDF5 groups with the same datasets are not episodes.

    Returns:
        One table per episode of each group of equally long arrays. The default group is first.

    Raises:
        KoopmanError: The file is unreadable, invalid, ambiguous or too large.
    """
    path = Path(path).expanduser()
    notes: list[str] = []
    try:
        file_format = detect_file_format(path)
        if file_format == "text":
            groups = group_columns(str(path), _read_text(path, notes, encoding))
        elif file_format == "parquet":
            groups = group_columns(str(path), _read_parquet(path, notes))
        else:
            groups = group_arrays(path, _load_variables(path, file_format, join), notes)
    except OSError as error:
        raise KoopmanError(f"cannot read {path}: {error.strerror}") from None
    except csv.Error as error:
        raise KoopmanError(f"{path} is not a table ({error}); give a file with one sample per row") from None
    if file_format == "parquet" and find_lerobot_root(path, "data"):
        time = time or "none"  # its timestamps are the frame index over the frame rate, rounded to float32
    shares_rows = file_format in ("text", "parquet") and len(groups) > 1
    return _convert_groups(path, groups, time, dt, notes, shares_rows)


def create_tables(
    path: Path, columns: Mapping[str, ArrayLike], time: str | None = None, dt: float | None = None
) -> list[Table]:
    """Create tables from columns that another reader has loaded, treating them as those of a CSV file.

    Args:
        path: The file that the columns were read from, for `Table.source` and error messages.
        columns: The (rows,) values of each column, by name.
        time: As for `read_tables`.
        dt: As for `read_tables`.

    Returns:
        One table per episode.

    Raises:
        KoopmanError: The columns are not non-empty vectors of one length, or the time column is ambiguous.
    """
    arrays = {name: np.asarray(values) for name, values in columns.items()}
    shapes = {array.shape for array in arrays.values()}
    if len(shapes) != 1 or any(len(shape) != 1 or shape == (0,) for shape in shapes):
        raise KoopmanError(
            f"{path} has columns with the shapes {sorted(shapes)}; give non-empty 1-D columns of one length"
        )
    check_size(path, shapes.pop()[0], len(arrays))
    # The text reader returns strings as objects.
    table = RawTable({name: x.astype(object) if x.dtype.kind == "U" else x for name, x in arrays.items()})
    groups = group_columns(str(path), table)
    return _convert_groups(path, groups, time, dt, notes=[], shares_rows=len(groups) > 1)


def _read_text(path: Path, notes: list[str], encoding: str | None) -> RawTable:
    from koopman_ros.tables.text_reader import read_text_table  # pandas, pyarrow and h5py are slow to import

    try:
        "".encode(encoding or "utf-8")
    except LookupError:
        raise KoopmanError(f"unknown encoding '{encoding}'; give one such as cp1252 or utf-16") from None
    return RawTable(dict(read_text_table(path, notes, encoding)))


def _read_parquet(path: Path, notes: list[str]) -> RawTable:
    from koopman_ros.tables.parquet_reader import read_parquet

    table = RawTable(read_parquet(path, notes))
    root = find_lerobot_root(path, "data")
    return apply_lerobot_metadata(root, table) if root else table


def _load_variables(path: Path, file_format: str, join: bool | None) -> object:
    if file_format == "hdf5":
        from koopman_ros.tables.hdf5_reader import load_hdf5

        return load_hdf5(path, join)
    with report_damage(path):
        return load_mat(path) if file_format == "mat" else load_numpy(path)


def _convert_groups(
    path: Path,
    groups: list[list[RawTable]],
    time: str | None,
    dt: float | None,
    notes: list[str],
    shares_rows: bool,
) -> list[Table]:
    """Convert the episodes of each group. A group without signals is skipped, unless all groups are so."""
    time_column = (time or "").rpartition(":")[0]
    time_column = time_column or time or ""
    has_time_column = any(time_column in episodes[0].columns for episodes in groups)
    tables = []
    for episodes in sorted(
        groups, key=lambda episodes: all(map(is_held_out_name, _list_signals(episodes[0])))
    ):
        group_time = time
        if has_time_column and time_column not in episodes[0].columns:
            # The selected time column belongs to another group, so this group's is its namesake or detected.
            namesakes = [name for name in episodes[0].columns if _get_stem(name) == _get_stem(time_column)]
            group_time = (time or "").replace(time_column, namesakes[0], 1) if namesakes else None
        tables += _convert_episodes(path, episodes, group_time, dt, notes, shares_rows)
    if not tables:
        raise KoopmanError(f"{path} has no numeric column besides time; give one sample per row")
    return tables


def _get_stem(name: str) -> str:
    """Return "t" for "val.t" and "t#2"."""
    return name.rpartition(".")[2].partition("#")[0]


def _list_signals(table: RawTable) -> list[str]:
    return [name for name in table.columns if not is_time_name(name)]


def _convert_episodes(
    path: Path,
    episodes: list[RawTable],
    time: str | None,
    dt: float | None,
    notes: list[str],
    shares_rows: bool,
) -> list[Table]:
    """Convert episodes with the same columns. The clock and the signals are identified in a long one."""
    max_row_count = max(episode.row_count for episode in episodes)
    example_index = next(
        index for index, episode in enumerate(episodes) if 2 * episode.row_count >= max_row_count
    )
    example = episodes[example_index]
    if not example.columns:
        return []
    has_time_step = any(find_time_step({name: value}, name) for name, value in example.scalars.items())
    clock = find_clock(example.columns, time, dt, str(path), has_time_step)
    if key_names := find_key_columns(example.columns, clock, str(path)):
        episodes = pivot_episodes(episodes, key_names, clock, str(path))
        example = episodes[example_index]
        keys = " and ".join(f"'{name}'" for name in key_names)
        notes = [*notes, f"Pivoted the table, which has one row per time and {keys}."]
    other_names = [name for name in example.columns if not (clock and name in clock.units)]
    numeric_names = [name for name in other_names if is_numeric(example.columns[name])]
    if not numeric_names:
        return []
    if text_names := [name for name in other_names if name not in numeric_names]:
        notes = [*notes, f"Skipped the text columns: {format_names(text_names)}."]
    excluded_names = {name for name in example.short_columns if not is_input_name(name)}

    tables = []
    for index, episode in enumerate(episodes):
        source = f"{path}[{index}]" if len(episodes) > 1 else str(path)
        tables.append(_create_table(source, episode, clock, notes, numeric_names, shares_rows))
    names = [name for name in numeric_names if name not in excluded_names] or numeric_names
    find_signal_names = cache(partial(_find_signal_names, tables[example_index], names))
    return [replace(table, find_signal_names=find_signal_names) for table in tables]


def _create_table(
    source: str,
    episode: RawTable,
    clock: Clock | None,
    notes: list[str],
    signal_names: list[str],
    shares_rows: bool,
) -> Table:
    columns = {name: column for name, column in episode.columns.items() if is_numeric(column)}
    table = Table(source, columns, signal_names.copy, notes=notes, shares_rows=shares_rows)
    if clock:
        rows = apply_clock(clock, episode.columns, source)
        return replace(
            table,
            columns={name: rows.columns[name] for name in columns},
            time_column=clock.name,
            stamps_ns=rows.stamps_ns,
            span=rows.span,
            notes=notes + rows.notes,
        )
    if time_step := find_time_step(episode.scalars, source):
        note = f"The time step is {time_step.seconds:g} s, from '{time_step.name}'."
        return replace(table, dt=time_step.seconds, notes=[*notes, note])
    return table


def _find_signal_names(table: Table, names: list[str]) -> list[str]:
    """Return those of `names` that are not bookkeeping, or all of them if none would remain."""
    row_interval = table.dt
    if table.stamps_ns is not None:
        row_interval = compute_typical_step(read_sample({"": table.stamps_ns})[""]) / 1e9
    sample = read_sample({name: table.columns[name] for name in names})
    return [name for name in names if not is_bookkeeping(name, sample[name], row_interval)] or names
