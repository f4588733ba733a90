"""Columns from another reader are treated as those of a CSV file."""

from pathlib import Path

import pytest
from table_logs import select_defaults

from koopman_ros.errors import KoopmanError
from koopman_ros.tables.table import create_tables

PATH = Path("log.custom")


def test_episodes_time_and_default_selection_are_detected():
    columns = {
        "episode": [0, 0, 1, 1],
        "time_ms": [0, 20, 0, 20],
        "y": [1.5, 2.5, 3.5, 4.5],
        "u": [0.1, 0.2, 0.3, 0.4],
    }
    _, table = create_tables(PATH, columns)
    assert table.source == "log.custom[1]"
    assert table.stamps_ns.tolist() == [0, 20_000_000]
    assert table.columns["y"].tolist() == [3.5, 4.5]
    assert select_defaults(table) == (["y"], ["u"])


def test_string_column_of_dates_is_time():
    dates = [f"1970-01-01T00:00:0{second}" for second in range(3)]
    (table,) = create_tables(PATH, {"date": dates, "y": [1.5, 0.5, 2.5]})
    assert table.stamps_ns.tolist() == [0, 10**9, 2 * 10**9]


@pytest.mark.parametrize(
    "columns", [{}, {"y": []}, {"y": 1.0}, {"y": [[1.0]]}, {"y": [1.0], "u": [1.0, 2.0]}]
)
def test_invalid_column_shapes_are_rejected(columns):
    with pytest.raises(KoopmanError, match="1-D columns of one length"):
        create_tables(PATH, columns)
