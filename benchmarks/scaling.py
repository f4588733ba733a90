"""Measure the A1 quadruped's test error on one core, two cores, two ranks and a GPU, and the first start.

make bench-scaling ARGS='--data DIR [--earlier-python PYTHON] [--seeds 3] [--results FILE] [CASE ...]'

Budgets are wall time, so the machine must be idle. A CASE is a pattern, such as 'koopman * 90'.
"""

import argparse
import json
import os
import platform
import socket
import subprocess
import sys
import tempfile
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

import numpy as np

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
FIRST_START_CASE = "first-start"
PEER_NAMES = ("deepsi", "neuromancer")


class Case(NamedTuple):
    model: str  # a kind, "earlier" for the Koopman kind of another version, or one of PEER_NAMES
    hardware: str  # a key of CORE_COUNTS
    budget: int  # [s]

    @property
    def name(self):
        return f"{self.model} {self.hardware} {self.budget}"


CORE_COUNTS = {"1-core": 1, "2-cores": 2, "2-ranks": 2, "gpu": 4}
CASES = [
    *(Case(model, "1-core", 140) for model in ("earlier", "koopman", "bilinear", "neural", "neuromancer")),
    *(Case(model, hardware, 90) for hardware in ("2-cores", "2-ranks") for model in ("koopman", "neural")),
    *(
        Case(model, "gpu", budget)
        for budget in (14, 140)
        for model in ("koopman", "bilinear", "neural", "deepsi")
    ),
]


def run_case(case, seed, options):
    """Train in a subprocess on the first cores of the affinity mask, and return its result."""
    cores = sorted(os.sched_getaffinity(0))[: CORE_COUNTS[case.hardware]]
    python = options.peer_python if case.model in PEER_NAMES else sys.executable
    if case.model == "earlier":
        python = options.earlier_python
    command = [python]
    environment = os.environ.copy()
    for library in ("OMP", "MKL", "OPENBLAS"):
        environment[f"{library}_NUM_THREADS"] = str(len(cores))
    if case.model == "earlier":
        environment.pop("PYTHONPATH", None)
    else:
        environment["PYTHONPATH"] = str(BENCHMARK_DIRECTORY.parent / "src")
    if case.hardware == "2-ranks":
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        command += ["-m", "torch.distributed.run", "--nproc-per-node", 2]
        command += ["--master-addr", "127.0.0.1", "--master-port", port]
        environment["GLOO_SOCKET_IFNAME"] = "lo"
    command += [
        BENCHMARK_DIRECTORY / "scaling_run.py",
        options.data,
        case.model.replace("earlier", "koopman"),
    ]
    command += [case.budget * options.budget_factor, seed, "cuda" if case.hardware == "gpu" else "cpu"]
    if options.cpu_time and case.hardware == "1-core":
        command.append("--cpu-time")
    output = subprocess.check_output(
        list(map(str, command)), env=environment, preexec_fn=lambda: os.sched_setaffinity(0, cores)
    )
    return json.loads(output.splitlines()[-1])


def find_missing_requirement(case, options, gpu_name):
    if case.hardware == "gpu" and not gpu_name:
        return "no GPU"
    if case.hardware != "gpu" and len(os.sched_getaffinity(0)) < CORE_COUNTS[case.hardware]:
        return "too few cores"
    if case.model == "earlier" and not options.earlier_python:
        return "no --earlier-python"
    if case.model in PEER_NAMES and not options.peer_python:
        return "no --peer-python"
    return None


def measure_first_start():
    import breadth_nodes
    import rclpy
    from breadth_logs import SyntheticLog

    from koopman_ros.ros import isolate_domain

    with tempfile.TemporaryDirectory() as directory, isolate_domain():
        rclpy.init(args=[])
        log = SyntheticLog(Path(directory), budget=3)
        return breadth_nodes.benchmark_predictor_startup(log, NUMBA_CACHE_DIR=f"{directory}/cache")


def get_gpu_name():
    import torch

    return torch.cuda.get_device_name() if torch.cuda.is_available() else None


def get_processor_name():
    fields = dict(
        line.split("\t: ", 1) for line in Path("/proc/cpuinfo").read_text().splitlines() if "\t: " in line
    )
    suffix = "with" if "avx512_bf16" in fields.get("flags\t", "") else "without"
    return f"{fields.get('model name', platform.machine())}, {suffix} bfloat16"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", metavar="CASE", default=["*"])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--earlier-python", help="Python interpreter with another version of koopman_ros")
    parser.add_argument("--peer-python", help="Python interpreter with deepSI and NeuroMANCER")
    parser.add_argument("--results", type=Path, help="JSON file from which an interrupted run resumes")
    parser.add_argument("--cpu-time", action="store_true", help="count CPU time in the cases on one core")
    parser.add_argument("--budget-factor", type=float, default=1.0, help="multiplies every budget")
    options = parser.parse_args()
    results = json.loads(options.results.read_text()) if options.results and options.results.exists() else {}

    def is_selected(name):
        return any(fnmatch(name, pattern) for pattern in options.patterns)

    cases = [case for case in CASES if is_selected(case.name)]
    gpu_name = get_gpu_name() if any(case.hardware == "gpu" for case in cases) else None
    print(f"Processor: {get_processor_name()}. GPU: {gpu_name or 'not used'}. Seeds: {options.seeds}.\n")
    print(
        "| Model | Hardware | Budget | Median NMSE | Worst | Over one core's | Forecast |\n"
        + "|---" * 7
        + "|"
    )
    one_core_errors = {}
    for case in cases:
        budget = f"{case.budget * options.budget_factor:g} s"
        if requirement := find_missing_requirement(case, options, gpu_name):
            print(f"| {case.model} | {case.hardware} | {budget} | {requirement} | | | |")
            continue
        runs = results.setdefault(f"{case.model} {case.hardware} {budget}", [])
        for seed in range(len(runs), options.seeds):
            runs.append(run_case(case, seed, options))
            if options.results:
                options.results.write_text(json.dumps(results, indent=1))
        errors = [run["nmse"] for run in runs[: options.seeds]]
        error = np.median(errors)
        if case.hardware == "1-core":
            one_core_errors[case.model] = error
        ratio = f"{error / one_core_errors[case.model]:.2f}" if case.model in one_core_errors else ""
        latency = f"{1e6 * np.median([run['latency'] for run in runs]):.0f} µs"
        cells = [case.model, case.hardware, budget, f"{error:.3g}", f"{max(errors):.3g}", ratio, latency]
        print(f"| {' | '.join(cells)} |", flush=True)
    if is_selected(FIRST_START_CASE):
        print(f"\nThe predictor's first start: {measure_first_start()}")


if __name__ == "__main__":
    main()
