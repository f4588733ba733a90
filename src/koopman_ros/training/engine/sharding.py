"""Distributing logs and episodes among ranks, with the same channels on all."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from koopman_ros.data.dataset import Dataset, Episode
from koopman_ros.data.loading.discovery import find_logs
from koopman_ros.data.loading.reading import Paths
from koopman_ros.data.loading.settings import DataSettings
from koopman_ros.data.schema import ChannelSchema, SchemaLike
from koopman_ros.errors import KoopmanError, format_names
from koopman_ros.io.files import PathLike
from koopman_ros.numerics.indexing import select_evenly_spaced
from koopman_ros.training.core.process_group import ProcessGroup
from koopman_ros.training.engine.process_discovery import get_process_group
from koopman_ros.type_aliases import JsonObject

MIN_SHARD_FRACTION = 0.01  # of the largest log's size; a smaller log is never a shard by itself


def read_share(
    paths: Paths,
    *,
    like: SchemaLike | None = None,
    config: PathLike | Mapping[str, object] | None = None,
    **options: Any,
) -> Dataset:
    """Read this rank's shard of the logs under torchrun, and otherwise all of them.

    Every rank gets the channels that vary in any shard, at the coarsest dt. A shard may have no episodes.

    Args:
        paths: Logs, or directories of them.
        like: A model whose channels to read.
        config: A YAML file or mapping whose `data` section selects the channels.
        **options: Keys of that section, which override it.

    Raises:
        KoopmanError: On all ranks, if any of them cannot read its shard.
    """
    process_group = get_process_group()
    with process_group.propagate_errors():
        settings = DataSettings.from_config(config, **options)
        if process_group.size == 1 or settings.join:  # the files of one run must not be separated
            return settings.read_dataset(paths, like)
        shards, notes = process_group.compute_on_rank_zero(lambda: _assign_logs(paths, process_group.size))
        local_paths = shards[process_group.rank]
        data = None
        read_error = None
        try:
            if local_paths:
                data = settings.read_dataset(local_paths, like)
        except KoopmanError as error:  # perhaps only because no channel varies in this shard
            read_error = error
        schemas = _gather_schemas(data, process_group)
        if read_error and (like is not None or not schemas):
            raise read_error
        process_group.barrier()  # so that a rank without logs receives that error

        common_schema = _merge_schemas(schemas)
        if local_paths and (
            data is None or _find_differences(data.schema, common_schema, check_disturbances=False)
        ):
            without_selection = settings.model_copy(
                update=dict.fromkeys(("states", "inputs", "disturbances"))
            )
            data = without_selection.read_dataset(local_paths, common_schema)
        for rank_notes in process_group.all_gather(data.notes if data else []):
            notes += rank_notes
        return Dataset(
            _merge_schemas(_gather_schemas(data, process_group)),
            episodes=data.episodes if data else [],
            notes=list(dict.fromkeys(notes)),
            needs_screening=settings.screen,
            screening_notes=data.screening_notes if data else [],
        )


def check_same_channels(data: Dataset, process_group: ProcessGroup) -> None:
    """Raise a `KoopmanError` on all ranks unless their data sets have the same channels and dt."""
    schemas = _gather_schemas(data, process_group)
    for rank, schema in enumerate(schemas):
        if differences := _find_differences(schema, schemas[0], check_disturbances=True):
            raise KoopmanError(
                f"the data of ranks 0 and {rank} differ in {format_names(differences)}; use read_share"
            )


def shard_dataset(data: Dataset, process_group: ProcessGroup) -> Dataset:
    """Return the episodes of all ranks in one order, each with its values on exactly one rank.

    On the other ranks an episode is a placeholder with its length but no channels. Episodes that several
    ranks were given are assigned to those ranks in turn.
    """
    if process_group.size == 1:
        return data
    schema = _merge_schemas(_gather_schemas(data, process_group))
    occurrence_counts: Counter[tuple[int, str]] = Counter()
    local_episodes: dict[tuple[int, str, int], Episode] = {}  # by length, hash and occurrence
    for episode in data.episodes:
        indices = select_evenly_spaced(len(episode), 64)
        digest = hashlib.sha256(
            episode.states[indices].tobytes() + episode.inputs[indices].tobytes()
        ).hexdigest()
        local_episodes[len(episode), digest, occurrence_counts[len(episode), digest]] = episode
        occurrence_counts[len(episode), digest] += 1
    ranks_by_episode: dict[tuple[int, str, int], list[int]] = {}
    for rank, keys in enumerate(process_group.all_gather(list(local_episodes))):
        for key in keys:
            ranks_by_episode.setdefault(key, []).append(rank)
    episodes = [
        local_episodes[key]
        if ranks[index % len(ranks)] == process_group.rank
        else _create_placeholder(key[0])
        for index, (key, ranks) in enumerate(ranks_by_episode.items())
    ]
    return Dataset(schema, episodes, screening_notes=data.screening_notes)


def _create_placeholder(row_count: int) -> Episode:
    return Episode(np.broadcast_to(0.0, row_count), np.empty((row_count, 0)), np.empty((row_count, 0)))


def _assign_logs(paths: Paths, rank_count: int) -> tuple[list[list[str]], list[str]]:
    """Return each rank's logs, balanced by size, and the notes on skipped files."""
    logs, notes = find_logs(paths)
    sizes = {log: _count_bytes(log) for log in logs}
    min_size = MIN_SHARD_FRACTION * max(sizes.values())
    shard_sizes = [0] * min(rank_count, sum(size >= min_size for size in sizes.values()))
    assigned_ranks = {}
    for log in sorted(logs, key=lambda log: -sizes[log]):
        assigned_ranks[log] = shard_sizes.index(min(shard_sizes))
        shard_sizes[assigned_ranks[log]] += sizes[log]
    return [[str(log) for log in logs if assigned_ranks[log] == rank] for rank in range(rank_count)], notes


def _count_bytes(log: Path) -> int:
    return sum(file.stat().st_size for file in (log.iterdir() if log.is_dir() else [log]) if file.is_file())


def _gather_schemas(data: Dataset | None, process_group: ProcessGroup) -> list[ChannelSchema]:
    """Return the schema of each rank that has a data set."""
    descriptions = process_group.all_gather(data.schema.to_json() if data else None)
    return [ChannelSchema.from_json(description) for description in descriptions if description]


def _find_differences(first: ChannelSchema, second: ChannelSchema, check_disturbances: bool) -> list[str]:
    names = ["dt", "state_names", "input_names", *(["disturbance_names"] if check_disturbances else [])]
    return [name for name in names if getattr(first, name) != getattr(second, name)]


def _merge_schemas(schemas: Sequence[ChannelSchema]) -> ChannelSchema:
    """Return the schema with the coarsest dt, and every channel, angle and quaternion of any of `schemas`."""
    schemas = sorted(schemas, key=lambda schema: (-schema.dt, -len(schema.state_names)))
    return ChannelSchema(
        dt=schemas[0].dt,
        state_names=_compute_union(schema.state_names for schema in schemas),
        input_names=_compute_union(schema.input_names for schema in schemas),
        disturbance_names=_compute_union(schema.disturbance_names for schema in schemas),
        angle_names=_compute_union(schema.angle_names for schema in schemas),
        quaternion_names=_compute_union(schema.quaternion_names for schema in schemas),
        sampling=_merge_sampling([schema.sampling for schema in schemas]),
    )


def _merge_sampling(samplings: Sequence[JsonObject]) -> JsonObject:
    """Merge stored resampling configs. The first wins, except that any rank's angle stays an angle."""
    merged = dict(samplings[0])
    if "rules" not in merged:
        return merged
    for table in ("rules", "topics", "turns"):
        merged[table] = {}
        for sampling in reversed(samplings):
            merged[table] |= sampling.get(table, {})
    for sampling in reversed(samplings):
        merged["rules"] |= {name: rule for name, rule in sampling.get("rules", {}).items() if rule["angle"]}
    merged["flipping"] = sorted(_compute_union(sampling.get("flipping", []) for sampling in samplings))
    return merged


def _compute_union[T](lists: Iterable[list[T]]) -> list[T]:
    """Return the distinct items in the order of their first occurrence. They need not be hashable."""
    return list({str(item): item for items in lists for item in items}.values())
