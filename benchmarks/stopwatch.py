"""Measure the CPU time and peak memory of commands, functions and processes, and format them for tables."""

import resource
import subprocess
import sys
import time
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import numpy as np

COMMAND_CPU_LIMIT = 300  # [s]
TRAINING_MODULES = (
    "train",
    "fine_tuning",
    "koopman.estimator",
    "neural.estimator",
    "networks.fine_tuning_learner",
)
# Runs the CLI and prints its own peak memory, since getrusage would include the parent's.
CLI_SCRIPT = """
import atexit
atexit.register(lambda: print(open("/proc/self/status").read()))
from koopman_ros.cli.main import main
main()
"""


def import_training_modules():
    """Import torch and the lazily loaded training modules, so that no measurement includes their import."""
    for module_name in TRAINING_MODULES:
        import_module(f"koopman_ros.training.{module_name}")


def use_cpu_clock():
    """Return a context in which training budgets count CPU time, and so do not depend on the system load."""
    return patch.object(time, "monotonic", time.process_time)


def format_duration(seconds):
    if seconds >= 0.1:
        return f"{seconds:.3g} s"
    if seconds >= 1e-3:
        return f"{seconds * 1e3:.3g} ms"
    return f"{seconds * 1e6:.3g} µs"


def read_process_status(pid="self"):
    return Path(f"/proc/{pid}/status").read_text()


def parse_megabytes(status_text, field):
    """Return a memory field of /proc/PID/status [MB]."""
    kibibytes = int(status_text.split(f"{field}:")[1].split()[0])
    return kibibytes * 1024 / 1e6


def format_peak_memory(status_text):
    return f"{parse_megabytes(status_text, 'VmHWM'):.0f} MB"


def read_cpu_seconds(pid):
    """Return the CPU time of the running threads of process `pid`."""
    task_directories = Path(f"/proc/{pid}/task").iterdir()
    return sum(int((task / "schedstat").read_text().split()[0]) for task in task_directories) / 1e9


def get_children_cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def benchmark_command(*arguments):
    """Run `koopman` with `arguments`, and return its CPU time and peak memory as a table cell."""
    start_seconds = get_children_cpu_seconds()
    process = subprocess.run(
        [sys.executable, "-c", CLI_SCRIPT, *map(str, arguments)],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_CPU, (COMMAND_CPU_LIMIT, COMMAND_CPU_LIMIT)),
    )
    duration = format_duration(get_children_cpu_seconds() - start_seconds)
    if process.returncode:
        print("koopman", *arguments, process.stderr[-1000:], file=sys.stderr)
        outcome = "rejected" if process.returncode == 2 else "FAILED"
        return f"{outcome} after {duration}"
    return f"{duration}, {format_peak_memory(process.stdout)}"


def measure_cpu_seconds(function, *arguments, **keywords):
    start_time = time.process_time()
    function(*arguments, **keywords)
    return time.process_time() - start_time


def benchmark_function(function, *arguments):
    """Return the median CPU time over 0.1 s of calls as a table cell.

    The first call is a warm-up, unless it takes over 2 s: then it is the only call.
    """
    first_seconds = measure_cpu_seconds(function, *arguments)
    if first_seconds > 2:
        return format_duration(first_seconds)
    call_count = 1 + int(0.1 / measure_cpu_seconds(function, *arguments))
    return format_duration(np.median([measure_cpu_seconds(function, *arguments) for _ in range(call_count)]))


def measure_latencies(functions, round_count=20, repeat_count=100):
    """Return the wall time [s] of each call, (functions, calls). Rounds interleave, for equal system load."""
    latencies = [[] for _ in functions]
    for _ in range(round_count):
        for function, function_latencies in zip(functions, latencies, strict=True):
            for _ in range(repeat_count):
                start_time = time.perf_counter()
                function()
                function_latencies.append(time.perf_counter() - start_time)
    return np.array(latencies)
