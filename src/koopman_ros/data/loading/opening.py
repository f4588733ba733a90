"""Opening files, directories and DataFrames as log sources."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from koopman_ros.data.loading.discovery import detect_format, find_logs
from koopman_ros.data.loading.joining import join_sources
from koopman_ros.data.loading.log_source import LOG_FORMATS, LogSource, ReadOptions
from koopman_ros.data.loading.table_source import TableSource
from koopman_ros.errors import KoopmanError
from koopman_ros.io.files import PathLike
from koopman_ros.tables.table import create_tables

if TYPE_CHECKING:
    from pandas import DataFrame

type Logs = PathLike | DataFrame | Iterable[PathLike | DataFrame]


class OpenedLogs(NamedTuple):
    """Opened logs, and notes on the files that were skipped."""

    sources: list[LogSource]
    notes: list[str]


def open_logs(logs: Logs, options: ReadOptions) -> OpenedLogs:
    """Open each DataFrame and every log that `find_logs` finds, and join the tables of each run."""
    items: list[Any] = [logs] if isinstance(logs, str | os.PathLike) or _is_data_frame(logs) else list(logs)
    frames = list(filter(_is_data_frame, items))
    paths = [item for item in items if not _is_data_frame(item)]
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        raise KoopmanError(
            f"expected paths or DataFrames, got {type(logs).__name__}; for arrays use Dataset.from_arrays"
        )
    sources: list[LogSource] = []
    notes = []
    if paths or not frames:
        found = find_logs(paths)
        notes = found.notes
        for path in found.paths:
            sources += LOG_FORMATS[detect_format(path)].open_sources(path, options)
    for index, frame in enumerate(frames):
        from koopman_ros.tables.data_frames import convert_data_frame

        path = Path(f"DataFrame {index}")
        tables = create_tables(path, convert_data_frame(frame, str(path)), options.time, options.dt)
        sources += [TableSource(path, table, options.dt) for table in tables]
    return OpenedLogs(join_sources(sources, options.join), notes)


def _is_data_frame(item: object) -> bool:
    return "pandas" in sys.modules and isinstance(item, sys.modules["pandas"].DataFrame)  # slow to import
