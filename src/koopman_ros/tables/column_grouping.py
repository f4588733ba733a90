"""Splitting a table of named columns into its scalars, its episodes and its signals with separate clocks."""

import re
from dataclasses import replace
from itertools import pairwise

import numpy as np

from koopman_ros.tables.clock_behavior import is_steady
from koopman_ros.tables.columns import (
    Column,
    Columns,
    RawTable,
    is_numeric,
    read_columns,
    read_sample,
    slice_batches,
)
from koopman_ros.tables.joint_order import unify_joint_order
from koopman_ros.tables.limits import check_size
from koopman_ros.tables.list_cells import expand_list_cells
from koopman_ros.tables.time_names import find_time_step, has_time_word
from koopman_ros.tables.timestamps import select_rows

_EPISODE_COLUMN_NAME = re.compile(r"(episode|trajectory|traj|trial|run)(_?(id|idx|index))?", re.IGNORECASE)
_END_FLAG_NAMES = ("terminals", "timeouts")  # of reinforcement learning data sets
_MIN_EPISODE_ROW_COUNT = 4  # shorter runs of one label are rows of interleaved episodes


def group_columns(source: str, table: RawTable) -> list[list[RawTable]]:
    """Return the episodes of each set of columns that share a clock, in the table `source`."""
    columns = unify_joint_order(expand_list_cells(table.columns, source))
    table = RawTable(columns, table.scalars | _pop_scalar_columns(columns))
    episodes = split_episodes(source, columns)
    return [
        [replace(table, columns={name: episode[name] for name in names}) for episode in episodes]
        for names in _split_by_clock(episodes[0])
    ]


def _pop_scalar_columns(columns: Columns) -> dict[str, float]:
    """Remove and return the columns that contain a constant time step, or a value in the first row only."""
    scalars = {}
    for name, column in list(columns.items()):
        has_step_name = find_time_step({name: 1.0}, name) is not None
        if (
            column.dtype.kind != "f"
            or len(column) < 3
            or not (has_step_name or isinstance(column, np.ndarray))
        ):
            continue
        values = read_columns({name: column})[name]
        is_time_step = has_step_name and values[0] > 0 and (values == values[0]).all()
        if np.isfinite(values[0]) and (is_time_step or (np.isnan(values[1]) and np.isnan(values[1:]).all())):
            scalars[name] = float(values[0])
            del columns[name]
    return scalars


def split_episodes(source: str, columns: Columns) -> list[Columns]:
    """Split the rows where a column such as `episode` changes, if the mean length is at least 2 rows.

    Without such a column, an episode ends at each row in which `terminals` or `timeouts` is set.
    """
    end_flags = {name: column for name, column in columns.items() if name in _END_FLAG_NAMES}
    if end_flags and not any(map(_EPISODE_COLUMN_NAME.fullmatch, columns)):
        is_last = np.any([values == 1 for values in read_columns(end_flags).values()], axis=0)
        columns = columns | {"episode": np.cumsum(is_last) - is_last}
    for label_name in filter(_EPISODE_COLUMN_NAME.fullmatch, columns):
        labels = columns[label_name]
        data_columns = {name: column for name, column in columns.items() if name != label_name}
        starts = _find_changes(labels)
        if _MIN_EPISODE_ROW_COUNT * len(starts) > len(labels):
            values = read_columns({label_name: labels})[label_name]
            codes = np.unique(values if is_numeric(values) else values.astype(str), return_inverse=True)[1]
            if _MIN_EPISODE_ROW_COUNT * (codes.max() + 1) <= len(labels):
                data_columns = select_rows(data_columns, np.argsort(codes, kind="stable"), source)
                starts = _find_changes(np.sort(codes))
        if 2 * len(starts) <= len(labels):
            check_size(source, episode_count=len(starts))
            return [
                {name: column[start:stop] for name, column in data_columns.items()}
                for start, stop in pairwise([*starts, len(labels)])
            ]
    return [columns]


def _find_changes(labels: Column) -> list[int]:
    """Return the first row of each run of equal `labels`."""
    starts = [0]
    for rows in slice_batches(len(labels)):
        first_row = max(rows.start - 1, 0)
        values = read_columns({"": labels}, slice(first_row, rows.stop))[""]
        is_present = values == values  # NaN differs from itself
        is_change = (values[1:] != values[:-1]) & (is_present[1:] | is_present[:-1])
        starts += (first_row + 1 + np.flatnonzero(is_change)).tolist()
    return starts


def _split_by_clock(columns: Columns) -> list[list[str]]:
    """Return the column names of each clock, if different clocks are repeated beside their signals.

    That is the case if a time column's name is repeated, or if every other column is a clock.
    """
    names = list(columns)
    clock_names = [name for name in names if re.fullmatch(r".+#\d+", name) and has_time_word(name)]
    if clock_names:
        clock_names.insert(0, clock_names[0].rpartition("#")[0])
    elif len(names) >= 4 and [has_time_word(name) for name in names] == [True, False] * (len(names) // 2):
        clock_names = names[::2]
    if not clock_names or clock_names[0] not in names[:2]:
        return [names]
    first, *others = clocks = list(read_sample({name: columns[name] for name in clock_names}).values())
    if all(
        np.array_equal(first, other, equal_nan=is_numeric(first) and is_numeric(other)) for other in others
    ):
        return [names]
    if not all(is_steady(clock) for clock in clocks if is_numeric(clock)):
        return [names]
    offset = names.index(clock_names[0])  # 1 if each clock follows its signal
    starts = [names.index(name) - offset for name in clock_names]
    return [names[start:stop] for start, stop in pairwise([*starts, len(names)])]
