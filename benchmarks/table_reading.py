"""Compare the CPU time of `read_tables` on a large CSV file with that of `pandas.read_csv`.

python benchmarks/table_reading.py
"""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from stopwatch import measure_cpu_seconds

from koopman_ros.cli.output import print_table
from koopman_ros.tables.table import read_tables

ROW_COUNT = 200_000
COLUMN_COUNT = 36
PANDAS_OPTIONS = {"commas": {}, "semicolons, decimal commas": {"sep": ";", "decimal": ","}}


def measure_min_seconds(read_file, path, **options) -> float:
    return min(measure_cpu_seconds(read_file, path, **options) for _ in range(3))


def main() -> None:
    stamps = 1.7e9 + np.arange(ROW_COUNT) / 500
    signals = np.random.default_rng(0).normal(size=(ROW_COUNT, COLUMN_COUNT))
    header = ",".join(["stamp", *(f"q{index}" for index in range(COLUMN_COUNT))])
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "log.csv"
        np.savetxt(path, np.c_[stamps, signals], "%.6f", ",", header=header, comments="")
        for format_name, options in PANDAS_OPTIONS.items():
            if options:
                path.write_text(path.read_text().replace(",", ";").replace(".", ","))
            table_seconds = measure_min_seconds(read_tables, path)
            pandas_seconds = measure_min_seconds(pd.read_csv, path, **options)
            megabytes = path.stat().st_size / 1e6
            rows.append(
                [format_name, megabytes, table_seconds, pandas_seconds, table_seconds / pandas_seconds]
            )
    print_table(["format", "MB", "read_tables s", "read_csv s", "ratio"], rows)


if __name__ == "__main__":
    main()
