"""Collects a training set from a simulated plant: one bag per episode, in parallel, without ROS."""

import fcntl
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from pickle import PicklingError
from typing import NamedTuple

from koopman_ros.errors import KoopmanError
from koopman_ros.io.files import PathLike
from koopman_ros.io.settings import Settings
from koopman_ros.plants.base import Scenario
from koopman_ros.plants.episode import FORMAT_VERSION, EpisodeResult, check_episode_range, record_episode
from koopman_ros.plants.manifest import write_or_verify_manifest
from koopman_ros.plants.process_pool import map_in_processes
from koopman_ros.plants.registry import PLANTS
from koopman_ros.plants.spec import ConfigOverride
from koopman_ros.type_aliases import JsonObject


@dataclass
class CollectionSummary:
    """The result of one call of `collect_episodes`.

    Attributes:
        directory: The output directory.
        episode_count: The number of episodes in this shard.
        written_count: The number of episodes that this call wrote.
        existing_count: The number of episodes that already existed.
        faults: The fault of each written episode that terminated early, by bag name.
        simulated_seconds: The total duration of the written episodes [s].
        wall_seconds: The wall-clock duration of the call [s].
    """

    directory: str
    episode_count: int
    written_count: int = 0
    existing_count: int = 0
    faults: dict[str, str] = field(default_factory=dict)
    simulated_seconds: float = 0.0
    wall_seconds: float = 0.0

    def to_json(self) -> JsonObject:
        """Return the summary with the keys of `koopman collect --json`."""
        return {
            "folder": self.directory,
            "episodes": self.episode_count,
            "written": self.written_count,
            "kept": self.existing_count,
            "faults": self.faults,
            "simulated_seconds": self.simulated_seconds,
            "wall_seconds": self.wall_seconds,
        }


class _BagOutcome(NamedTuple):
    bag_name: str
    result: EpisodeResult | None  # None if another process wrote the bag


@dataclass(frozen=True)
class _CollectionJob:
    """The arguments that all episodes share. It holds `create_scenario`, so a worker needs no registry."""

    plant_name: str
    create_scenario: Callable[[Settings, int, int], Scenario]
    config: Settings
    seed: int
    directory: Path

    def create_manifest(self) -> JsonObject:
        """Return the manifest. It creates one scenario, so invalid settings raise before any write."""
        scenario = self.create_scenario(self.config, self.seed, 0)
        scenario.plant.close()
        return {
            "format": FORMAT_VERSION,
            "plant": self.plant_name,
            "seed": self.seed,
            **self.config.model_dump(mode="json"),
            "checksums": scenario.info.get("checksums"),
        }

    def write_bag(self, episode_index: int) -> _BagOutcome:
        """Write one bag under a temporary name, and rename it when it is complete."""
        bag_name = format_bag_name(episode_index)
        bag_path = self.directory / bag_name
        temporary_path = self.directory / f".{bag_name}.partial"
        lock_path = self.directory / f".{bag_name}.lock"
        result = None
        with lock_path.open("w") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_EX)  # another process may be collecting the same episode
            if not bag_path.exists():
                shutil.rmtree(temporary_path, ignore_errors=True)  # left by an interrupted run
                scenario = self.create_scenario(self.config, self.seed, episode_index)
                result = record_episode(
                    self.plant_name, scenario, self.seed, episode_index, temporary_path, bag_name
                )
                temporary_path.rename(bag_path)
            lock_path.unlink(missing_ok=True)
        return _BagOutcome(bag_name, result)


def collect_episodes(
    plant_name: str,
    output_directory: PathLike,
    episode_count: int,
    seed: int = 0,
    jobs: int | None = None,
    config: ConfigOverride = None,
    shard: tuple[int, int] = (0, 1),
    progress: Callable[[CollectionSummary], None] | None = None,
) -> CollectionSummary:
    """Simulate and record the episodes of a plant's sweep that `output_directory` does not contain yet.

    The bytes of a bag depend only on the plant, its settings, the seed and the episode index. With more than
    one job, a calling script needs multiprocessing's `if __name__ == "__main__":` guard.

    Args:
        plant_name: The plant's name in `PLANTS`.
        output_directory: A new or empty directory, or a training set to resume or extend.
        episode_count: The number of episodes in the complete set.
        seed: The random seed of the sweep.
        jobs: The number of processes. By default there is one per available core.
        config: Overrides of the plant's settings.
        shard: (i, n) selects every n-th episode from index i. Shards may share a directory concurrently.
        progress: Called with the summary so far after each episode.

    Raises:
        KoopmanError: If an argument is invalid, the directory holds a different set, or a write fails.
    """
    start_time = time.monotonic()
    spec = PLANTS[plant_name]
    directory = Path(output_directory).expanduser()
    job = _CollectionJob(plant_name, spec.create_scenario, spec.load_config(config), seed, directory)
    _check_arguments(episode_count, seed, jobs, shard)
    manifest = job.create_manifest()
    shard_index, shard_count = shard
    indices = range(shard_index, episode_count, shard_count)
    try:
        write_or_verify_manifest(directory, manifest)
        missing_indices = [index for index in indices if not (directory / format_bag_name(index)).exists()]
        existing_count = len(indices) - len(missing_indices)
        summary = CollectionSummary(str(directory), len(indices), existing_count=existing_count)
        for outcome in _write_bags(job, missing_indices, jobs):
            _add_outcome(summary, outcome)
            if progress:
                progress(summary)
    except OSError as error:
        raise KoopmanError(f"cannot write in {directory}: {error.strerror}") from None
    except BrokenProcessPool:
        raise KoopmanError(
            "a worker process terminated unexpectedly; run the command again to resume, with fewer --jobs"
        ) from None
    summary.faults = dict(sorted(summary.faults.items()))
    summary.wall_seconds = time.monotonic() - start_time
    return summary


def format_bag_name(episode_index: int) -> str:
    """Return the directory name of an episode's bag."""
    return f"episode_{episode_index:05d}"


def _check_arguments(episode_count: int, seed: int, jobs: int | None, shard: tuple[int, int]) -> None:
    if episode_count < 1:
        raise KoopmanError(f"the episode count is {episode_count}; it must be at least 1")
    if jobs is not None and jobs < 1:
        raise KoopmanError(f"jobs is {jobs}; it must be at least 1")
    if seed < 0:
        raise KoopmanError(f"seed is {seed}; it must be at least 0")
    shard_index, shard_count = shard
    if not 0 <= shard_index < shard_count:
        raise KoopmanError(f"shard {shard_index}/{shard_count} is out of range; give I/N with 0 <= I < N")
    check_episode_range(0, episode_count)


def _write_bags(job: _CollectionJob, episode_indices: list[int], jobs: int | None) -> Iterator[_BagOutcome]:
    process_count = min(jobs or len(os.sched_getaffinity(0)), len(episode_indices))
    if process_count <= 1:
        return map(job.write_bag, episode_indices)
    if not _is_importable_by_workers(job):
        raise KoopmanError(
            f"worker processes cannot import the plant '{job.plant_name}'; define its config class and "
            "create_scenario at the top level of a module or script, or set jobs to 1"
        )
    return map_in_processes(job.write_bag, episode_indices, process_count)


def _is_importable_by_workers(job: _CollectionJob) -> bool:
    """Return whether a spawned process can import the plant's function and config class by name."""
    module_names = {getattr(job.create_scenario, "__module__", None), type(job.config).__module__}
    is_interactive = not hasattr(sys.modules["__main__"], "__file__")
    if is_interactive and "__main__" in module_names:
        return False
    try:
        ForkingPickler.dumps(job)
    except (PicklingError, AttributeError):  # a lambda, or a local function or class
        return False
    return True


def _add_outcome(summary: CollectionSummary, outcome: _BagOutcome) -> None:
    if outcome.result is None:
        summary.existing_count += 1
        return
    summary.written_count += 1
    summary.simulated_seconds += outcome.result.duration
    if outcome.result.fault:
        summary.faults[outcome.bag_name] = outcome.result.fault
