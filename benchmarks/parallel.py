"""Measure training steps a second by thread count, on idle and on busy cores, or under torchrun.

python benchmarks/parallel.py --data DIR [CASE ...]
python benchmarks/parallel.py --data DIR --checkpoints
torchrun --nproc-per-node 2 benchmarks/parallel.py --data DIR [CASE ...]
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from threading import Event
from typing import NamedTuple

import reference

import koopman_ros as kr
from koopman_ros.numerics.thread_pool import count_usable_cores
from koopman_ros.training.engine.checkpoint import Checkpoint
from koopman_ros.training.engine.process_discovery import get_process_group

WARMUP_STEP_COUNT = 3  # these allocate memory, and are not timed


class Case(NamedTuple):
    load_task: Callable[[Path], reference.Task]
    train_settings: dict


CASES = {
    "koopman": Case(reference.load_quadruped, {"distil": False, "history": 3}),
    "neural": Case(reference.load_quadruped, {"kind": "neural", "history": 3}),
    "wide": Case(reference.load_quadruped, {"distil": False, "history": 3, "width": 512}),
    "compact": Case(reference.load_silverbox, {"kind": "neural", "optimiser": "gauss-newton", "width": 32}),
}


class TimedCheckpoint(Checkpoint):
    write_count = 0
    write_seconds = 0.0

    def write(self, *arguments):
        start_time = time.monotonic()
        super().write(*arguments)
        self.write_count += 1
        self.write_seconds += time.monotonic() - start_time


def measure_step_rate(data, settings, thread_count, seconds):
    """Return the training steps a second, before the first validation."""
    updates = []
    stop_event = Event()

    def record_progress(progress):
        if progress.step >= WARMUP_STEP_COUNT and not stop_event.is_set():
            updates.append(progress)
            if progress.elapsed > updates[0].elapsed + seconds:
                stop_event.set()

    kr.train(data, steps=10**6, threads=thread_count, progress=record_progress, stop=stop_event, **settings)
    first = updates[0]
    last = [progress for progress in updates if progress.fraction < 1][-1]
    return (last.step - first.step) / (last.elapsed - first.elapsed)


def compare_thread_counts(name, data, seconds, busy_process_count):
    settings = CASES[name].train_settings
    core_count = count_usable_cores()
    with ExitStack() as stack:
        for _ in range(busy_process_count):
            busy_process = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(busy_process.kill)
        single_thread_rate = measure_step_rate(data, settings, 1, seconds)
        default_speedup = measure_step_rate(data, settings, None, seconds) / single_thread_rate
        all_cores_speedup = measure_step_rate(data, settings, core_count, seconds) / single_thread_rate
    print(
        f"{name}, {busy_process_count} busy processes: {single_thread_rate:.1f} steps a second "
        f"on one thread; speedup {default_speedup:.2f} by default, "
        f"{all_cores_speedup:.2f} on {core_count} threads"
    )


def benchmark_checkpoints(data, budget=50):
    with tempfile.TemporaryDirectory() as directory:
        checkpoint = TimedCheckpoint(Path(directory) / "run")
        kr.train(data, budget=budget, checkpoint=checkpoint)
        megabytes = checkpoint.path.stat().st_size / 1e6
    fraction = checkpoint.write_seconds / budget
    print(f"{checkpoint.write_count} checkpoints of {megabytes:.0f} MB take {fraction:.2%} of {budget} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--seconds", type=float, default=1.5, help="duration of each measurement")
    parser.add_argument("--checkpoints", action="store_true", help="measure the checkpoint overhead instead")
    options = parser.parse_args()
    if options.checkpoints:
        benchmark_checkpoints(reference.load_quadruped(options.data).data)
        return
    process_group = get_process_group()
    for name in options.cases or CASES:
        data = CASES[name].load_task(options.data).data
        if process_group.size == 1:
            for busy_process_count in (0, count_usable_cores()):
                compare_thread_counts(name, data, options.seconds, busy_process_count)
            continue
        step_rate = measure_step_rate(data, CASES[name].train_settings, None, options.seconds)
        if process_group.rank == 0:
            print(f"{name}, {process_group.size} ranks: {step_rate:.1f} steps a second")


if __name__ == "__main__":
    main()
