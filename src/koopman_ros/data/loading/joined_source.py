"""One run whose signals are in several tables, each with its own timestamps."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np

from koopman_ros.data.loading.log_source import (
    BATCH_ROW_COUNT,
    DefaultSelection,
    LogSource,
    MessageBatch,
    ReadOptions,
)
from koopman_ros.data.loading.table_source import TableSource, select_default_channels
from koopman_ros.errors import KoopmanError


class JoinedSource(LogSource):
    """Presents the rows of several tables as messages in the order of time, which the sampler then aligns.

    Args:
        name: Identifies the run in notes and error messages.
        parts: The tables. No two have a signal of the same channel name.
        notes: Sentences on how the tables were found.
    """

    def __init__(self, name: str, parts: Sequence[TableSource], notes: Sequence[str] = ()) -> None:
        super().__init__(parts[0].path, name)
        self.parts = parts
        self.time_channel = parts[0].time_channel
        self.row_interval = max(part.row_interval or 0.0 for part in parts) or None
        self._notes = list(notes)
        self._part_by_channel: dict[str, TableSource] = {}

    @classmethod
    def open_sources(cls, path: Path, options: ReadOptions) -> list[Self]:
        """Return no source: `joining` creates these from the sources of other formats."""
        return []

    def scan_channels(self, patterns: Sequence[str], strict: bool = False) -> None:
        """Scan the tables. Those without a topic of their own are reported together, as the topic ""."""
        self.topics.clear()
        self.channels.clear()
        for part in self.parts:
            part.scan_channels(patterns)
            statistics = part.topics.get(part.topic)
            if statistics is None:
                continue
            channels = [
                channel
                for channel in statistics.channels
                if channel.field != part.time_channel and channel.name not in self.channels
            ]
            self._part_by_channel |= dict.fromkeys((channel.name for channel in channels), part)
            previous = self.topics.get(part.topic, replace(statistics, channels=[], quaternions=[]))
            merged = replace(
                previous,
                channels=previous.channels + channels,
                quaternions=previous.quaternions + statistics.quaternions,
            )
            self.store_topic(part.topic, merged)

    def iterate_batches(self, names: Sequence[str], dt_ns: int) -> Iterator[MessageBatch]:
        """Yield the rows of the tables that contain `names`, with NaN for the channels of the other tables.

        Raises:
            KoopmanError: If time restarts in one of several tables, so that their rows cannot be matched.
        """
        columns_by_part: dict[TableSource, list[int]] = {}
        for column, name in enumerate(names):
            columns_by_part.setdefault(self._part_by_channel[name], []).append(column)
        streams = []
        for part, columns in columns_by_part.items():
            if len(columns_by_part) > 1 and part.topics[part.topic].reset_count:
                raise KoopmanError(
                    f"time jumps back in {part.name} {part.topic}".rstrip()
                    + ", so its rows cannot be joined to the other tables; save each run separately"
                )
            streams.append(
                _Stream(part.iterate_batches([names[column] for column in columns], dt_ns), columns)
            )
        while streams := [stream for stream in streams if stream.fill_buffer()]:
            horizon_ns = min(stream.get_horizon() for stream in streams)
            batches = [stream.pop_rows(horizon_ns, len(names)) for stream in streams]
            stamps_ns, received_ns, values = map(np.concatenate, zip(*batches, strict=True))
            order = np.argsort(received_ns, kind="stable")
            yield MessageBatch(stamps_ns[order], stamps_ns[order], values[order])

    def get_default_selection(self) -> DefaultSelection:
        """Return the states and inputs that the column names of all tables imply."""
        return select_default_channels(self.parts)

    def get_notes(self) -> list[str]:
        """Return the notes on the run and on its tables."""
        return self._notes + [note for part in self.parts for note in part.get_notes()]


class _Stream:
    """The unmerged rows of one table. Their receive time is the running maximum of the stamps."""

    def __init__(self, batches: Iterator[MessageBatch], columns: list[int]) -> None:
        self._batches = batches
        self._columns = columns
        self._buffer: MessageBatch | None = None

    def fill_buffer(self) -> bool:
        """Read the next batch if necessary, and return whether any rows remain."""
        if self._buffer is None or not len(self._buffer.values):
            batch = next(self._batches, None)
            self._buffer = batch and batch._replace(received_ns=np.maximum.accumulate(batch.stamps_ns))
        return self._buffer is not None

    def get_horizon(self) -> int:
        assert self._buffer is not None
        return int(self._buffer.received_ns[:BATCH_ROW_COUNT][-1])

    def pop_rows(self, horizon_ns: int, column_count: int) -> MessageBatch:
        assert self._buffer is not None
        count = int(np.searchsorted(self._buffer.received_ns, horizon_ns, side="right"))
        rows = MessageBatch(*(array[:count] for array in self._buffer))
        self._buffer = MessageBatch(*(array[count:] for array in self._buffer))
        values = np.full((count, column_count), np.nan)
        values[:, self._columns] = rows.values
        return rows._replace(values=values)
