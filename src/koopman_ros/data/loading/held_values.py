"""Detecting channels that are logged more often than they are measured."""

from collections.abc import Sequence

import numpy as np

from koopman_ros.data.loading.log_source import LogSource
from koopman_ros.data.patterns import compress_to_patterns
from koopman_ros.errors import format_names

_MIN_CHANGE_COUNT = 20


def describe_held_values(source: LogSource, names: Sequence[str], dt: float) -> list[str]:
    """Return a note for each group of the channels `names` that changes only every n-th sample, for n > 1.

    Only the first batch of `source` is examined. `dt` [s] is the time step of the selection.
    """
    batch = next(source.iterate_batches(names, round(dt * 1e9)))
    names_by_repeat_count: dict[int, list[str]] = {}
    for name, column in zip(names, batch.values.T, strict=True):
        run_lengths = np.diff(np.flatnonzero(np.diff(column[np.isfinite(column)])))
        if len(run_lengths) < _MIN_CHANGE_COUNT:
            continue
        # A quantized signal also repeats, but its runs then have any length.
        length = int(np.bincount(run_lengths).argmax())
        is_regular = (np.abs(run_lengths - length) <= max(1, 0.2 * length)) | (run_lengths % length == 0)
        if length > 1 and is_regular.mean() >= 0.8 and (run_lengths < 0.6 * length).mean() < 0.05:
            names_by_repeat_count.setdefault(length, []).append(name)
    return [
        f"{format_names(compress_to_patterns(held_names, list(source.channels)), 6)}: each value is "
        f"repeated for about {count} samples, so the log is faster than the sensor; consider a larger --dt."
        for count, held_names in names_by_repeat_count.items()
    ]
