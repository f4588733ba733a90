"""Run one entrant, under the Python interpreter that has its library, and print the results as JSON lines.

python -m entrants train NAME FILE DATA BUDGET SEED
python -m entrants serve NAME FILE SAMPLE
"""

import json
import sys
import time
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import numpy as np

from entrants import ENTRANTS

STEP_COUNT = 50
REPEAT_COUNT = 100


class Timing(NamedTuple):
    cpu_seconds: float
    wall_seconds: float


def read_peak_megabytes():
    """Return the peak resident memory. Unlike getrusage, this excludes the parent's peak."""
    kibibytes = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    return kibibytes * 1024 / 1e6


def time_call(function):
    wall_start = time.perf_counter()
    cpu_start = time.process_time()
    function()
    return Timing(time.process_time() - cpu_start, time.perf_counter() - wall_start)


def run_training(library, kind, model_path, data_directory, budget, seed):
    import reference

    task = reference.load_quadruped(Path(data_directory))
    library.import_dependencies()
    with redirect_stdout(sys.stderr):
        timing = time_call(lambda: library.train_model(kind, task.data, float(budget), int(seed), model_path))
    result = {"cpu": timing.cpu_seconds, "wall": timing.wall_seconds, "memory": read_peak_megabytes()}
    result["nmse"] = task.score_forecast(library.load_forecast(kind, model_path))["NMSE"]
    print(json.dumps(result))


def serve_forecasts(library, kind, model_path, sample_path):
    """Report the start-up cost, then time REPEAT_COUNT forecasts for each line of standard input."""
    forecast = library.load_forecast(kind, model_path)
    states, inputs = np.load(sample_path).values()
    forecast(states, inputs, STEP_COUNT)
    print(json.dumps({"start_cpu": time.process_time(), "memory": read_peak_megabytes()}), flush=True)
    for _ in sys.stdin:
        # The first call is discarded, since another process has evicted the CPU caches.
        timings = [time_call(lambda: forecast(states, inputs, STEP_COUNT)) for _ in range(REPEAT_COUNT + 1)]
        print(json.dumps(timings[1:]), flush=True)


def main():
    command, name, model_path, *arguments = sys.argv[1:]
    entrant = ENTRANTS[name]
    library = import_module(f"entrants.{entrant.module_name}")
    run_command = {"train": run_training, "serve": serve_forecasts}[command]
    run_command(library, entrant.kind, Path(model_path), *arguments)


if __name__ == "__main__":
    main()
