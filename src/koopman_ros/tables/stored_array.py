"""An array that stays in its file, and the columns of arrays of either kind."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Protocol

import numpy as np

from koopman_ros.tables.columns import Columns, LazyColumn, RowBlock, RowCursor


class Sliceable(Protocol):
    """An open array, such as an HDF5 dataset."""

    def __getitem__(self, index: tuple[int | slice, ...], /) -> np.ndarray:
        """Read a part of the array."""


@dataclass(frozen=True, eq=False)
class StoredArray:
    """An array in a file, whose axes may be reordered, and dropped if their length is 1.

    Attributes:
        open_array: Opens the file, and yields the array with its stored axes.
        dtype: The type of its elements.
        stored_shape: Its shape in the file.
        chunk_shape: The shape of the parts that are compressed together.
        axes: The stored axis of each axis.
    """

    open_array: Callable[[], AbstractContextManager[Sliceable]]
    dtype: np.dtype
    stored_shape: tuple[int, ...]
    chunk_shape: tuple[int, ...]
    axes: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        return tuple(self.stored_shape[axis] for axis in self.axes)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.axes)

    @property
    def size(self) -> int:
        """The number of elements."""
        return prod(self.stored_shape)

    def read_all(self) -> np.ndarray:
        """Return the whole array."""
        with self.open_array() as array:
            return self.read_from(array)

    def read_from(self, array: Sliceable) -> np.ndarray:
        """Return the whole array, from the open `array`."""
        return self._read_part(array, dict.fromkeys(self.axes, slice(None)))

    def iterate_blocks(
        self, episode: int | None, time_axis: int, first_row: int, size: int
    ) -> Iterator[RowBlock]:
        """Yield whole chunks of rows, with time first. `episode` is an index on the first axis."""
        stored_time_axis = self.axes[time_axis]
        chunk_row_count = self.chunk_shape[stored_time_axis]
        size += -size % chunk_row_count
        with self.open_array() as array:
            for start in range(first_row - first_row % chunk_row_count, self.shape[time_axis], size):
                index: dict[int, int | slice] = {stored_time_axis: slice(start, start + size)}
                if episode is not None:
                    index[self.axes[0]] = episode
                index |= {axis: slice(None) for axis in self.axes if axis not in index}
                yield RowBlock(start, self._read_part(array, index))

    def _read_part(self, array: Sliceable, index: dict[int, int | slice]) -> np.ndarray:
        """Read `index`, which is by stored axis. The result has the sliced axes in the order of `index`."""
        part = np.asarray(array[tuple(index.get(axis, 0) for axis in range(len(self.stored_shape)))])
        sliced_axes = [axis for axis, selection in index.items() if isinstance(selection, slice)]
        return part.transpose([sorted(sliced_axes).index(axis) for axis in sliced_axes])


type Array = np.ndarray | StoredArray


def load_array(array: Array) -> np.ndarray:
    """Return `array` in memory."""
    return array.read_all() if isinstance(array, StoredArray) else array


def extract_columns(name: str, array: Array, time_axis: int, episode: int | None = None) -> Columns:
    """Return the column `name`, or `name[0]`, `name[1]`, ... if `array` has an axis of channels.

    Args:
        name: The name of the array.
        array: Has a time axis, at most one axis of channels, and episodes first if `episode` is set.
        time_axis: The index of the time axis.
        episode: The episode to extract.
    """
    if isinstance(array, np.ndarray):
        values = np.moveaxis(array, time_axis, -1)
        values = values if episode is None else values[episode]
        if values.ndim == 1:
            return {name: values}
        return {f"{name}[{index}]": column for index, column in enumerate(values)}
    rows = range(array.shape[time_axis])
    cursor = RowCursor(partial(array.iterate_blocks, episode, time_axis), len(rows))
    channel_axes = [axis for axis in range(episode is not None, array.ndim) if axis != time_axis]
    if not channel_axes:
        return {name: LazyColumn(cursor, array.dtype, rows)}
    channels = range(array.shape[channel_axes[0]])
    return {f"{name}[{index}]": LazyColumn(cursor, array.dtype, rows, index) for index in channels}
