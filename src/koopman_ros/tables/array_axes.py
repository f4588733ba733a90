"""Inferring which axis of a 2-D array is time."""

import numpy as np

from koopman_ros.tables.stored_array import Array, load_array
from koopman_ros.tables.time_names import is_time_name

_UNAMBIGUOUS_ASPECT_RATIO = 10  # if one axis is this many times as long as the other, it is time
_MIN_SERIES_LENGTH = 10  # a shorter vector contains parameters, not a time series


def find_time_axis(array: Array, arrays: dict[str, Array]) -> int | None:
    """Return the time axis of the 2-D `array`, which is one of a file's `arrays`; None if ambiguous."""
    time_lengths = get_time_lengths(arrays)
    row_count, column_count = array.shape
    if row_count in time_lengths:
        return 0
    if column_count in time_lengths:
        return 1
    if row_count >= column_count:
        return 0

    series_lengths = {
        max(other.shape) for other in arrays.values() if other is not array and _is_time_series(other)
    }
    series_lengths |= {length + 1 for length in series_lengths}  # inputs may be one row short
    if (row_count in series_lengths) != (column_count in series_lengths):
        return 0 if row_count in series_lengths else 1
    if column_count >= _UNAMBIGUOUS_ASPECT_RATIO * row_count:
        return 1
    return _find_smooth_axis(load_array(array))


def get_time_lengths(arrays: dict[str, Array]) -> set[int]:
    """Return the lengths of the time vectors among `arrays`."""
    return {array.size for name, array in arrays.items() if is_time_name(name) and name != "T"}


def _is_time_series(array: Array) -> bool:
    """Return whether the longest axis of `array` is unambiguously time."""
    if array.ndim > 2 or max(array.shape) < _MIN_SERIES_LENGTH:
        return False
    return array.ndim == 1 or max(array.shape) >= _UNAMBIGUOUS_ASPECT_RATIO * min(array.shape)


def _find_smooth_axis(array: np.ndarray) -> int | None:
    """Return the axis along which adjacent values are correlated, if they are not along the other."""
    if array.dtype.kind == "M" or min(array.shape) < 2:
        return None
    values = np.nan_to_num(array.astype(float), posinf=0.0, neginf=0.0)
    mean_differences = [np.abs(np.diff(values, axis=axis)).mean() for axis in (0, 1)]
    smooth_axis = int(np.argmin(mean_differences))
    other_axis = 1 - smooth_axis
    deviation = np.abs(values - values.mean(axis=other_axis, keepdims=True)).mean()
    is_unambiguous = mean_differences[other_axis] > max(2 * mean_differences[smooth_axis], 0.5 * deviation)
    return smooth_axis if is_unambiguous else None
