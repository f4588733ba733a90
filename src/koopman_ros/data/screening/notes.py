"""The notes that report the findings of screening."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from koopman_ros.data.dataset import Dataset
from koopman_ros.data.screening.access import Segment, get_column
from koopman_ros.data.screening.units import CONVERSIONS, UnitMismatch
from koopman_ros.errors import format_names

MAX_SEGMENT_NOTE_COUNT = 5


class _SegmentGroup(NamedTuple):
    extent: Segment  # the rows of all overlapping segments
    columns: list[int]


def describe_outliers(data: Dataset, segments: Sequence[Segment], kind: str) -> str:
    """Return a note with the channels and first value of `segments`. `kind` is "sentinel" or "spike"."""
    first = min(segments, key=lambda segment: (segment.episode_index, segment.start))
    values = get_column(data.episodes[first.episode_index], first.column)[first.start : first.stop]
    peak = int(np.abs(values).argmax())
    count = sum(segment.stop - segment.start for segment in segments)
    return (
        f"Treated {count} outlier {'value' if count == 1 else 'values'} ({kind}) of "
        f"{_format_column_names(data, (segment.column for segment in segments))} as missing; the first is "
        f"{values[peak]:.6g} at {_format_time(data, first.episode_index, first.start + peak)} "
        f"in {_get_log_name(data, first.episode_index)}."
    )


def describe_frozen(data: Dataset, segments: Sequence[Segment]) -> list[str]:
    """Return a note with the time range and the channels of each group of overlapping `segments`."""
    groups = _group_overlapping_segments(segments)
    notes = []
    for (index, _, start, stop), columns in groups[:MAX_SEGMENT_NOTE_COUNT]:
        notes.append(
            f"Excluded {stop - start} rows of {_get_log_name(data, index)}, "
            f"from {_format_time(data, index, start)} to {_format_time(data, index, stop - 1)}: "
            f"the values of {_format_column_names(data, columns)} are frozen."
        )
    remaining = groups[MAX_SEGMENT_NOTE_COUNT:]
    if remaining:
        row_count = sum(group.extent.stop - group.extent.start for group in remaining)
        notes.append(f"Excluded {row_count} rows in {len(remaining)} more segments with frozen values.")
    return notes


def describe_unit_mismatch(data: Dataset, mismatch: UnitMismatch) -> str:
    """Return a note with the log, its scaled channels and the likely units."""
    return (
        f"Excluded {_get_log_name(data, mismatch.episode_indices[0])}: the values of "
        f"{_format_column_names(data, mismatch.columns)} are about {mismatch.factor:.4g} "
        f"times those of the other logs, as with {CONVERSIONS[mismatch.factor]}; convert the log to use it."
    )


def _group_overlapping_segments(segments: Sequence[Segment]) -> list[_SegmentGroup]:
    groups: list[_SegmentGroup] = []
    for segment in sorted(segments, key=lambda segment: (segment.episode_index, segment.start)):
        extent = groups[-1].extent if groups else None
        if extent and extent.episode_index == segment.episode_index and segment.start < extent.stop:
            extent = extent._replace(stop=max(extent.stop, segment.stop))
            groups[-1] = _SegmentGroup(extent, [*groups[-1].columns, segment.column])
        else:
            groups.append(_SegmentGroup(segment, [segment.column]))
    return groups


def _format_column_names(data: Dataset, columns: Iterable[int]) -> str:
    names = data.state_names + data.input_names
    return format_names(names[column] for column in sorted(set(columns)))


def _get_log_name(data: Dataset, episode_index: int) -> str:
    info = data.episodes[episode_index].info
    return str(info.get("source", f"episode {info.get('episode_index', episode_index)}"))


def _format_time(data: Dataset, episode_index: int, row: int) -> str:
    """Format a row's time from the log's first sample, as the `start` and `end` of `read` count it."""
    episode = data.episodes[episode_index]
    elapsed = episode.time[row] - episode.info.get("time_origin", 0.0)
    return f"t = {round(elapsed, 6):.12g} s"
