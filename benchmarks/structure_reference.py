"""Compare the building simulator with reference values from an independent simulator, and time it.

python benchmarks/structure_reference.py --data DIR    # DIR/quakes holds the two records
"""

import argparse
import sys
import time
from pathlib import Path

import numpy as np

from koopman_ros.cli.output import print_table
from koopman_ros.plants import load_config
from koopman_ros.plants.structure import simulate
from koopman_ros.plants.structure.lqr import BaselineLqr
from koopman_ros.plants.structure.records import read_record

# The file name and the units of each record.
RECORDS = {"El Centro": ("elcentro_NS_full.dat", "g"), "Northridge": ("Northridge_Sylmar_County.dat", "m/s2")}
UNIT_SCALES = {  # from SI to the units of REFERENCE_VALUES
    "peak_roof_displacement": 100,
    "rms_roof_displacement": 100,
    "peak_drift": 100,
    "peak_roof_acceleration": 1,
    "cost": 1,
}
REFERENCE_VALUES = {
    ("El Centro", "linear", "bare"): (4.986, 2.090, 2.438, 11.25, 69.32),
    ("El Centro", "linear", "tmd"): (4.071, 0.934, 2.072, 9.25, 14.45),
    ("El Centro", "linear", "lqr"): (3.043, 0.607, 1.403, 7.10, 8.542),
    ("El Centro", "Bouc-Wen", "bare"): (5.512, 0.997, 2.634, 7.96, 15.41),
    ("El Centro", "Bouc-Wen", "tmd"): (6.168, 0.941, 2.786, 8.63, 13.49),
    ("El Centro", "Bouc-Wen", "lqr"): (4.374, 0.626, 2.147, 6.02, 9.208),
    ("Northridge", "linear", "bare"): (17.810, 5.466, 7.755, 43.03, 474.5),
    ("Northridge", "linear", "tmd"): (14.926, 1.812, 6.555, 33.22, 55.10),
    ("Northridge", "linear", "lqr"): (9.675, 1.135, 4.229, 21.56, 28.78),
    ("Northridge", "Bouc-Wen", "bare"): (12.712, 1.782, 5.748, 18.53, 47.17),
    ("Northridge", "Bouc-Wen", "tmd"): (13.135, 1.514, 5.784, 18.14, 33.58),
    ("Northridge", "Bouc-Wen", "lqr"): (11.459, 1.130, 5.350, 15.32, 26.42),
}
DURATION = 30.0  # [s]
RELATIVE_TOLERANCE = 0.005


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    record_directory = parser.parse_args().data / "quakes"

    rows = []
    max_error = 0.0
    for (record_name, storey_model, case), expected in REFERENCE_VALUES.items():
        file_name, units = RECORDS[record_name]
        motion = read_record(record_directory / file_name, units)
        device = "active" if case == "lqr" else case
        config = load_config("structure", {"linear": storey_model == "linear", "device": device})
        controller = BaselineLqr(config) if case == "lqr" else None
        cpu_seconds = []
        for _ in range(5):
            start_time = time.process_time()
            figures = simulate(config, motion, controller, DURATION).figures
            cpu_seconds.append(time.process_time() - start_time)
        actual = [figures[name] * scale for name, scale in UNIT_SCALES.items()]
        error = float(np.abs(np.divide(actual, expected) - 1).max())
        max_error = max(max_error, error)
        real_time_factor = round(DURATION / np.median(cpu_seconds))
        rows.append([record_name, storey_model, case, *actual, f"{error:.3%}", real_time_factor])
    figure_titles = ["roof cm", "RMS cm", "drift cm", "m/s²", "J"]
    print_table(["record", "storeys", "case", *figure_titles, "worst error", "× real time"], rows)
    print(f"Largest relative error: {max_error:.3%} (tolerance: {RELATIVE_TOLERANCE:.1%})")
    sys.exit(max_error > RELATIVE_TOLERANCE)


if __name__ == "__main__":
    main()
