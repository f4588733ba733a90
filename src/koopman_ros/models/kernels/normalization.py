"""The compiled equivalents of the methods of `Normalizer`, on the tables of a `PackedModel`."""

import numpy as np

from koopman_ros.models.kernels import packing
from koopman_ros.models.kernels.packing import (
    ANGLE_PERIOD,
    INVERSE_SCALE,
    IS_DRIFTING,
    MEAN,
    QUATERNION_REFERENCE,
    QUATERNION_START,
    SCALE,
)
from koopman_ros.models.normalizer import Anchor
from koopman_ros.numerics.numba_cache import compile_with_dependencies


@compile_with_dependencies(packing)
def compute_anchor(newest: np.ndarray, state_table: np.ndarray, out: Anchor) -> None:
    """Write the origin and the sign for the sample `newest` into `out`."""
    origin, sign = out
    # Until the signs are known, `origin` holds each quaternion's dot product with its reference.
    dot_products = origin
    dot_products[:] = 0
    for i in range(len(newest)):
        start = int(state_table[QUATERNION_START, i])
        if start >= 0:
            dot_products[start] += newest[i] * state_table[QUATERNION_REFERENCE, i]
    for i in range(len(newest)):
        start = int(state_table[QUATERNION_START, i])
        sign[i] = -1.0 if start >= 0 and dot_products[start] < 0 else 1.0
    for i in range(len(newest)):
        mean = state_table[MEAN, i]
        period = state_table[ANGLE_PERIOD, i]
        if state_table[IS_DRIFTING, i]:
            origin[i] = sign[i] * newest[i]
        elif period:
            origin[i] = mean + period * np.rint((newest[i] - mean) / period)
        else:
            origin[i] = mean


@compile_with_dependencies(packing)
def normalize_states(
    states: np.ndarray, first_row: int, anchor: Anchor, state_table: np.ndarray, out: np.ndarray
) -> None:
    """Write `states[first_row:]`, normalized, into the flat array `out`. A negative row stands for row 0."""
    origin, sign = anchor
    row_count, state_count = states.shape
    for row in range(first_row, row_count):
        source = states[max(row, 0)]
        target = out[(row - first_row) * state_count :]
        for i in range(state_count):
            target[i] = (sign[i] * source[i] - origin[i]) * state_table[INVERSE_SCALE, i]


@compile_with_dependencies(packing)
def normalize_inputs(inputs: np.ndarray, first_row: int, input_table: np.ndarray, out: np.ndarray) -> None:
    """Write `inputs[first_row:]`, normalized, into the flat array `out`. A negative row stands for row 0."""
    row_count, input_count = inputs.shape
    for row in range(first_row, row_count):
        source = inputs[max(row, 0)]
        target = out[(row - first_row) * input_count :]
        for i in range(input_count):
            target[i] = (source[i] - input_table[MEAN, i]) * input_table[INVERSE_SCALE, i]


@compile_with_dependencies(packing)
def denormalize_states(
    normalized: np.ndarray, stride: int, anchor: Anchor, state_table: np.ndarray, out: np.ndarray
) -> None:
    """Fill `out` (rows, states) from the flat array `normalized`, whose rows are `stride` elements apart."""
    origin, sign = anchor
    row_count, state_count = out.shape
    for row in range(row_count):
        source = normalized[row * stride :]
        target = out[row]
        for i in range(state_count):
            target[i] = sign[i] * (source[i] * state_table[SCALE, i] + origin[i])
