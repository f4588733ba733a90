"""Train and time koopman_ros, deepSI, NeuroMANCER and pykoop on the same quadruped data and the same core.

make bench ARGS='[--data DIR] [--seeds 3] [--budgets 140 28]'

If DIR has logs of real machines, `real_machines.py` runs first.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import peer_report
import reference
from entrants import ENTRANTS

import koopman_ros as kr

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
ROUND_COUNT = 10  # of forecasts; the entrants' rounds are interleaved, for equal system load


class EntrantRunner:
    """Runs each entrant in a subprocess, and reads its results."""

    def __init__(self, peer_python, data_directory, work_directory):
        self.peer_python = peer_python
        self.data_directory = data_directory
        self.work_directory = work_directory
        self.log_path = work_directory / "log.txt"

    def train_model(self, name, budget, seed):
        model_path = self._get_model_path(name, budget, seed)
        with self._start_process("train", name, model_path, self.data_directory, budget, seed) as process:
            run = {"name": name, "budget": budget, "seed": seed} | self._read_result(name, process)
        print(json.dumps(run), file=sys.stderr, flush=True)
        return run

    def measure_serving(self, budget):
        """Return the start-up time, memory and forecast latency of each entrant's model of seed 0."""
        episode = reference.load_quadruped(self.data_directory).data.episodes[0]
        sample_path = self.work_directory / "sample.npz"
        np.savez(sample_path, episode.states[:100], episode.inputs[:149])
        results = {}
        processes = {}
        timings = {name: [] for name in ENTRANTS}
        with ExitStack() as stack:
            for name in ENTRANTS:
                model_path = self._get_model_path(name, budget, seed=0)
                start_time = time.perf_counter()
                processes[name] = stack.enter_context(
                    self._start_process("serve", name, model_path, sample_path)
                )
                results[name] = self._read_result(name, processes[name])
                results[name]["start_wall"] = time.perf_counter() - start_time
            for _ in range(ROUND_COUNT):
                for name, process in processes.items():
                    print(file=process.stdin, flush=True)
                    timings[name] += self._read_result(name, process)
        for name, result in results.items():
            result["cpu"], result["wall"] = np.percentile(timings[name], [50, 99], axis=0).T.tolist()
        return results

    def _get_model_path(self, name, budget, seed):
        return self.work_directory / f"{name} {budget:g} {seed}.model"

    def _start_process(self, command, name, *arguments):
        """Start `python -m entrants`, with pipes to its standard input and output."""
        python = sys.executable
        import_paths = [str(BENCHMARK_DIRECTORY), str(Path(kr.__file__).parents[1])]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(import_paths)}
        if ENTRANTS[name].module_name != "ours":
            python = self.peer_python
            # deepSI writes checkpoints to the home directory, and NeuroMANCER imports wandb.
            environment |= {"HOME": str(self.work_directory), "WANDB_MODE": "disabled", "TQDM_DISABLE": "1"}
        with self.log_path.open("a") as log:
            return subprocess.Popen(
                [python, "-m", "entrants", command, name, *map(str, arguments)],
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )

    def _read_result(self, name, process):
        line = process.stdout.readline()
        if not line:
            sys.exit(f"{name} failed:\n{self.log_path.read_text()[-3000:]}")
        return json.loads(line)


def run_koopman(*arguments):
    subprocess.run([sys.executable, "-m", "koopman_ros", *map(str, arguments)], check=True, stdout=sys.stderr)


def collect_reference_data(directory):
    """Collect 60 episodes, and write those without a fall to `directory` in the reference data's layout."""
    run_koopman("collect", "quadruped", "--out", directory / "bags", "--episodes", 60)
    episodes = [episode for episode in kr.read(directory / "bags").episodes if not episode.info["fault"]]
    states = np.array([episode.states for episode in episodes])
    inputs = np.array([episode.inputs for episode in episodes])
    training_count = len(episodes) * 4 // 5
    (directory / "simulated").mkdir()
    np.savez(
        directory / "simulated/quadruped_a1.npz",
        y_train=states[:training_count],
        u_train=inputs[:training_count],
        y_test=states[training_count:],
        u_test=inputs[training_count:],
    )
    return directory


def measure_nodes(work_directory, budget):
    """Return the metrics of `predictor.py`, for a model trained on newly collected bags."""
    bag_directory = work_directory / "node_bags"
    model_path = work_directory / "node.safetensors"
    run_koopman("collect", "quadruped", "--out", bag_directory, "--episodes", 20)
    run_koopman("train", bag_directory, "--out", model_path, "--budget", budget)
    arguments = [model_path, bag_directory / "episode_00000", "--json"]
    command = [sys.executable, BENCHMARK_DIRECTORY / "predictor.py", *arguments]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def run_real_machines(options, work_directory):
    arguments = ["--data", options.data, "--peer-python", options.peer_python, "--seeds", options.seeds]
    arguments += ["--budget", options.real_budget, "--results", work_directory / "real_machines.jsonl"]
    subprocess.run(
        [sys.executable, BENCHMARK_DIRECTORY / "real_machines.py", *map(str, arguments)], check=True
    )


def train_entrants(runner, budgets, seed_count):
    """Return the result of each training run. `budgets` is in descending order."""
    # pykoop has no budget and no seed, so koopman_ros also runs with a fifth of pykoop's CPU time.
    pykoop_run = runner.train_model("pykoop", budgets[0], 0)
    runs = [pykoop_run]
    for seed in range(seed_count):
        runs.append(
            runner.train_model(peer_report.OWN_ENTRANT_BY_KIND["koopman"], pykoop_run["cpu"] / 5, seed)
        )
        for budget in budgets:
            runs += [runner.train_model(name, budget, seed) for name in ENTRANTS if name != "pykoop"]
    return runs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", required=True, help="Python interpreter with the peers installed")
    parser.add_argument("--data", type=Path, help="reference data directory; by default, data is collected")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--budgets", type=float, nargs="+", default=[140, 28], help="CPU seconds")
    parser.add_argument(
        "--real-budget", type=float, default=30, help="CPU seconds on each real machine's log"
    )
    parser.add_argument("--keep", type=Path, help="new directory for the models, the log and results.json")
    options = parser.parse_args()
    if options.keep and options.keep.exists():
        parser.error(f"--keep {options.keep} exists; give a new directory")
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    os.environ |= {f"{library}_NUM_THREADS": "1" for library in ("OMP", "MKL", "OPENBLAS", "NUMBA")}
    budgets = sorted(set(options.budgets), reverse=True)

    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = (options.keep or Path(temporary_directory)).resolve()
        work_directory.mkdir(parents=True, exist_ok=True)
        if options.data and (options.data / "real").is_dir():
            run_real_machines(options, work_directory)
        data_directory = options.data or collect_reference_data(work_directory)
        runner = EntrantRunner(options.peer_python, data_directory, work_directory)
        results = {
            "node": measure_nodes(work_directory, budgets[-1]),  # first, since it fills Numba's cache
            "runs": train_entrants(runner, budgets, options.seeds),
            "serving": runner.measure_serving(budgets[0]),
        }
        (work_directory / "results.json").write_text(json.dumps(results, indent=1))
    print(f"Data: {options.data or 'collected'}. Seeds: {options.seeds}.")
    peer_report.print_report(results)


if __name__ == "__main__":
    main()
