"""Logging a training set on all cores. Each process has its own plant, logger and ROS domain."""

import itertools
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from threading import Event

from koopman_ros.errors import KoopmanError
from koopman_ros.nodes.demo.node_group import NodeGroup, start_isolated_ros
from koopman_ros.nodes.demo.simulation import Sweep, record_sweep
from koopman_ros.nodes.demo.worker_process import run_worker
from koopman_ros.numerics.thread_pool import count_usable_cores
from koopman_ros.plants import PLANTS, Plant, PlantSpec
from koopman_ros.plants.collect import format_bag_name

MIN_EPISODES_PER_PROCESS = 10  # fewer do not amortize a process's start-up time
WORKER_POLL_PERIOD = 0.5  # [s]
# Nothing subscribes to the plan or the clock, and the internal driver gives the same commands as a node.
_PLANT_PARAMETERS = {"driver": "internal", "plan_steps": 1, "publish_clock": False, "real_time_factor": 0.0}


def log_sweep(
    sweep: Sweep, bag_directory: Path, interrupt_event: Event, report_progress: Callable[[], None]
) -> Plant:
    """Simulate and log `sweep`, in shards that run in parallel. The first shard runs in this process.

    Args:
        sweep: The episodes to log.
        bag_directory: Receives one bag per episode, named after the episode's index.
        interrupt_event: Once it is set, KeyboardInterrupt is raised.
        report_progress: Called periodically.

    Returns:
        The plant of one episode, for its channel names.

    Raises:
        KoopmanError: If a node or a worker process fails.
    """
    local_shard, *worker_shards = _split_sweep(sweep)
    spec = PLANTS[sweep.plant_name]
    with ExitStack() as stack:
        workers = [
            stack.enter_context(run_worker(_log_shard_in_worker, spec, shard, bag_directory))
            for shard in worker_shards
        ]
        plant = _log_shard(local_shard, bag_directory, interrupt_event, report_progress)

        def have_workers_exited() -> bool:
            return not any(worker.is_alive() for worker in workers)

        with NodeGroup(sweep.plant_name, interrupt_event) as group:
            while not group.spin_until(have_workers_exited, WORKER_POLL_PERIOD):
                report_progress()
        for worker in workers:
            if worker.exitcode:
                raise KoopmanError(
                    f"a logging process exited with status {worker.exitcode}; see its message above"
                )
    return plant


def _split_sweep(sweep: Sweep) -> list[Sweep]:
    episode_count = len(sweep.episode_indices)
    shard_count = max(1, min(count_usable_cores(), episode_count // MIN_EPISODES_PER_PROCESS))
    bounds = [episode_count * index // shard_count for index in range(shard_count + 1)]
    return [
        sweep._replace(episode_indices=sweep.episode_indices[start:stop])
        for start, stop in itertools.pairwise(bounds)
    ]


def _log_shard(
    shard: Sweep, bag_directory: Path, interrupt_event: Event, report_progress: Callable[[], None]
) -> Plant:
    """Log into a hidden staging directory, and move each finished bag into `bag_directory`."""
    staging_directory = bag_directory.with_name(f".logging-{shard.episode_indices.start}")
    bag_directory.mkdir(parents=True, exist_ok=True)
    moved_count = 0

    def move_finished_bags(bag_paths: list[Path]) -> None:
        nonlocal moved_count
        for path in bag_paths[moved_count:]:
            path.rename(bag_directory / format_bag_name(shard.episode_indices[moved_count]))
            moved_count += 1
        report_progress()

    try:
        with NodeGroup(shard.plant_name, interrupt_event) as group:
            plant = record_sweep(group, shard, staging_directory, _PLANT_PARAMETERS, move_finished_bags)
    finally:
        with suppress(OSError):  # absent if nothing was logged
            staging_directory.rmdir()
    return plant


def _log_shard_in_worker(spec: PlantSpec, shard: Sweep, bag_directory: Path) -> None:
    if shard.plant_name not in PLANTS:  # the parent process registered it at run time
        PLANTS.register(shard.plant_name, spec)
    interrupt_event = Event()
    try:
        with suppress(KeyboardInterrupt), start_isolated_ros(interrupt_event):
            _log_shard(shard, bag_directory, interrupt_event, report_progress=lambda: None)
    except KoopmanError as error:
        sys.exit(f"error: {error}")
