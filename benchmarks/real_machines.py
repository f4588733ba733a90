"""Forecast error and interval coverage on logs of real machines, with default settings, beside two peers.

    OMP_NUM_THREADS=1 python benchmarks/real_machines.py --data DIR [--development] [LOG ...]

Each `DIR/real/LOG.npz` is in the format of `real_logs.py`. Budgets count CPU time. With `--results FILE`,
each run is appended to that file, and runs that it already has are skipped. So two processes with
`--shard 0 2` and `--shard 1 2` can divide the work, and a third call prints the tables.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from live_band import measure_live_coverage
from real_logs import STEPS, extract_forecast_task, read_log, score_forecast
from stopwatch import import_training_modules, use_cpu_clock

import koopman_ros as kr
from koopman_ros.cli.output import print_table
from koopman_ros.training.engine.estimator_registry import ESTIMATORS

PEER_NAMES = ("deepSI", "pykoop")
TABLE_TITLES = {
    "nmse": "NMSE",
    "coverage": "coverage of the 90 % interval",
    "live_coverage": "live coverage",
    "position_error": "position error at step 50 [m]",
    "one_state_position_error": "the same from one state [m]",
}


class Run(NamedTuple):
    log: str
    model: str  # a kind, or one of `PEER_NAMES`
    seed: int
    budget: float
    is_development: bool


def measure_kind(run, log_path):
    log = read_log(log_path, run.is_development)
    data = kr.Dataset.from_arrays(*log.training, log.dt, log.state_names, log.input_names)
    with use_cpu_clock():
        model = kr.train(data, run.model, budget=run.budget, seed=run.seed)
    histories, inputs, targets = extract_forecast_task(log.test)
    low, high = model.band(histories, inputs, STEPS)
    return score_forecast(model.forecast, log) | {
        "coverage": float(np.mean((low <= targets) & (targets <= high))),
        "live_coverage": measure_live_coverage(model, log.test),
        "description": str(model),
    }


def measure_peer(run, log_path, peer_python):
    script_path = Path(__file__).with_name("real_peers.py")
    arguments = [run.model, log_path, run.budget, run.seed, *["--development"] * run.is_development]
    with tempfile.TemporaryDirectory() as home_directory:  # for deepSI's checkpoints
        process = subprocess.run(
            [peer_python, script_path, *map(str, arguments)],
            env=os.environ | {"HOME": home_directory, "TQDM_DISABLE": "1", "OMP_NUM_THREADS": "1"},
            capture_output=True,
            text=True,
        )
    if process.returncode:
        sys.exit(f"{run} failed:\n{process.stderr[-3000:]}")
    return json.loads(process.stdout)


def read_results(path):
    """Return the metrics of each `Run` in the JSON-lines file `path`, if that exists."""
    records = map(json.loads, path.read_text().splitlines()) if path.exists() else []
    return {Run(**record["run"]): record["metrics"] for record in records}


def print_metric_table(results, runs, metric):
    """Print the median over seeds for each log and model. A cell with an unfinished run has a dash."""
    measured_runs = [run for run in runs if metric in results.get(run, ())]
    logs = list(dict.fromkeys(run.log for run in measured_runs))
    models = list(dict.fromkeys(run.model for run in measured_runs))
    if not logs:
        return

    def compute_median(log, model):
        cell_runs = [run for run in runs if (run.log, run.model) == (log, model)]
        return np.median([results[run][metric] if run in results else np.nan for run in cell_runs])

    medians = np.array([[compute_median(log, model) for model in models] for log in logs])
    rows = dict(zip(logs, medians, strict=True))
    if metric == "nmse":
        rows["geometric mean"] = np.exp(np.log(medians).mean(axis=0))
    if metric == "nmse" and "linear" in models:
        ratios = medians / medians[:, [models.index("linear")]]
        rows["  over linear"] = np.exp(np.log(ratios).mean(axis=0))
        rows["worst log over linear"] = ratios.max(axis=0)
    print()
    print_table(
        [TABLE_TITLES[metric], *models],
        [
            [label, *("-" if np.isnan(value) else f"{value:.3g}" for value in row)]
            for label, row in rows.items()
        ],
    )


def parse_options():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("logs", nargs="*", metavar="LOG", help="by default all")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--kinds", nargs="*", default=list(ESTIMATORS))
    parser.add_argument(
        "--peer-python", help="Python interpreter with the peers; without it they are omitted"
    )
    parser.add_argument("--budget", type=float, default=30.0)
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, default=1, help="the number of seeds")
    parser.add_argument("--results", type=Path, help="JSON-lines file of finished runs")
    parser.add_argument("--shard", type=int, nargs=2, default=(0, 1), metavar=("INDEX", "COUNT"))
    parser.add_argument(
        "--development", action="store_true", help="score on part of the training data, to choose settings"
    )
    options = parser.parse_args()
    options.logs = options.logs or sorted(path.stem for path in options.data.glob("real/*.npz"))
    if not options.logs:
        parser.error(f"--data {options.data} has no real/*.npz")
    if not 0 <= options.shard[0] < options.shard[1]:
        parser.error("--shard requires 0 <= INDEX < COUNT")
    return options


def main():
    options = parse_options()
    import_training_modules()
    models = [*options.kinds, *(PEER_NAMES if options.peer_python else ())]
    # Seeds vary slowest, so that an interrupted suite has whole seeds, and logs fastest, to balance shards.
    runs = [
        Run(log, model, seed, options.budget, options.development)
        for seed, model, log in product(
            range(options.seed, options.seed + options.seeds), models, options.logs
        )
    ]
    shard_index, shard_count = options.shard
    with tempfile.TemporaryDirectory() as temporary_directory:
        results_path = options.results or Path(temporary_directory, "results.jsonl")
        for run in runs[shard_index::shard_count]:
            if run in read_results(results_path):
                continue
            log_path = options.data / f"real/{run.log}.npz"
            if run.model in PEER_NAMES:
                metrics = measure_peer(run, log_path, options.peer_python)
            else:
                metrics = measure_kind(run, log_path)
            with results_path.open("a") as stream:
                stream.write(json.dumps({"run": run._asdict(), "metrics": metrics}) + "\n")
            summary = f"NMSE {metrics['nmse']:<10.3g} {metrics['description']}"
            print(f"{run.log:10} {run.model:8} seed {run.seed}  {summary}", flush=True)
        results = read_results(results_path)
    for metric in TABLE_TITLES:
        print_metric_table(results, runs, metric)


if __name__ == "__main__":
    main()
