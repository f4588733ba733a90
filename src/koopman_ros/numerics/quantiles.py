"""Quantiles of many short samples."""

import numpy as np


def compute_quantile(values: np.ndarray, level: float) -> np.ndarray:
    """Compute a quantile along the last axis. On many short rows, sorting is faster than `np.quantile`."""
    sorted_values = np.sort(values)
    position = level * (values.shape[-1] - 1)
    index = int(position)
    fraction = float(position % 1)
    return (1 - fraction) * sorted_values[..., index] + fraction * sorted_values[..., index + (fraction > 0)]
