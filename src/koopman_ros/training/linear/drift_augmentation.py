"""Data augmentation for drifting channels, such as odometry.

These channels are normalized relative to their newest sample, so a forecast moves away from their origin.
Training on randomly offset windows makes a recurrent model invariant to that offset.
"""

import numpy as np

from koopman_ros.models.normalizer import Normalizer

OFFSET_STD = 2  # in normalized units


def sample_drift_offsets(normalizer: Normalizer, rng: np.random.Generator, count: int) -> np.ndarray:
    """Sample normalized offsets, (count, states), that are zero for the channels that do not drift."""
    drifting_indices = normalizer.drifting_indices
    offsets = np.zeros((count, len(normalizer.mean)))
    offsets[:, drifting_indices] = OFFSET_STD * rng.standard_normal((count, len(drifting_indices)))
    return offsets * (normalizer.scale > 0)


def add_drift_offsets(encoder_inputs: np.ndarray, offsets: np.ndarray, history: int) -> None:
    """Add `offsets`, (batch, states), to each of the `history` state rows in `encoder_inputs`, in place."""
    encoder_inputs[:, : history * offsets.shape[1]] += np.tile(offsets, history)
