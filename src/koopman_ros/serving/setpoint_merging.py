"""Matching of a received setpoint to a plant's actuators."""

from collections.abc import Sequence

import numpy as np


def merge_setpoint(
    actuator_names: Sequence[str], previous: np.ndarray, names: Sequence[str], values: Sequence[float]
) -> np.ndarray | None:
    """Update a setpoint by joint name. Actuators that are not named keep their previous values.

    Args:
        actuator_names: The plant's actuators.
        previous: The current setpoint, of shape (actuators,).
        names: The joint of each value. Empty means all actuators, in order.
        values: The received values.

    Returns:
        The new setpoint, of shape (actuators,). None if the lengths of `names` and `values` differ, no name
        is an actuator, or the result is not finite.
    """
    names = names or actuator_names
    if len(names) != len(values):
        return None
    received = dict(zip(names, values, strict=True))
    if received.keys().isdisjoint(actuator_names):
        return None
    setpoint = np.array(
        [received.get(name, value) for name, value in zip(actuator_names, previous, strict=True)]
    )
    return setpoint if np.isfinite(setpoint).all() else None
