"""Reading the topics of a PX4 ULog file, with pyulog."""

import io
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
from pyulog import ULog
from pyulog.exceptions import ULogException

from koopman_ros.errors import KoopmanError
from koopman_ros.tables.columns import Columns
from koopman_ros.tables.file_formats import report_damage
from koopman_ros.tables.limits import check_size
from koopman_ros.tables.table import Table
from koopman_ros.tables.timestamps import Clock, apply_clock

_CLOCK = Clock({"timestamp": "us"}, "Time is the field 'timestamp' of each topic, in us.")


def read_ulog(path: Path, notes: list[str]) -> dict[str, Table]:
    """Return the table of each topic. Instance 1 of `sensor_gyro` is the topic `sensor_gyro_1`.

    Raises:
        KoopmanError: The file is not a ULog file, has no messages, or is too large.
    """
    # pyulog prints its warnings, which would corrupt the output of --json.
    with report_damage(path, ULogException), redirect_stdout(io.StringIO()), path.open("rb") as file:
        check_size(path, value_count=path.stat().st_size // 4)
        log = ULog(file)
    if log.file_corruption:
        notes.append(f"Skipped the damaged messages of {path.name}.")
    tables = {}
    for topic in (topic for topic in log.data_list if "timestamp" in topic.data):
        order = np.argsort(topic.data["timestamp"], kind="stable")  # a logger may write stale messages late
        fields: Columns = {
            name: values[order] for name, values in topic.data.items() if "_padding" not in name
        }
        rows = apply_clock(_CLOCK, fields, str(path))
        name = f"{topic.name}_{topic.multi_id}" if topic.multi_id else topic.name
        tables[name] = Table(
            str(path),
            rows.columns,
            list(fields).copy,
            _CLOCK.name,
            rows.stamps_ns,
            rows.span,
            notes=rows.notes,
        )
    if not tables:
        raise KoopmanError(f"{path} contains no messages; record it again")
    return tables
