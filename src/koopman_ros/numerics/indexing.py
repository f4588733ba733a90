"""Index selection."""

import numpy as np


def select_evenly_spaced(total: int, count: int) -> np.ndarray:
    """Return `min(total, count)` indices that are evenly spaced over `range(total)`."""
    return np.linspace(0, total - 1, min(total, count)).round().astype(int)
