"""The compiled equivalent of `error_features.compute_roughness`, for serving."""

import numpy as np
from numba import njit


# One signature covers every memory layout, so that no model triggers another compilation.
@njit("void(f8[:, :, ::1], intp[::1], f4[:, :, :, :], f4[:, :, :, :])", cache=True, nogil=True)
def compute_roughness(
    signal: np.ndarray, channels: np.ndarray, means: np.ndarray, squares: np.ndarray
) -> None:
    """Fill `means` and `squares` as `error_features.compute_roughness` does."""
    batch_size, row_count, _ = signal.shape
    first_output_row = row_count - means.shape[3]
    for item in range(batch_size):
        for index, channel in enumerate(channels):
            previous_value = np.float32(min(max(signal[item, 0, channel], -1e6), 1e6))
            first_difference = np.float32(0)
            first_sum = np.float32(0)
            second_sum = np.float32(0)
            for row in range(row_count):
                value = np.float32(min(max(signal[item, row, channel], -1e6), 1e6))
                second_difference = value - previous_value - first_difference
                first_difference = value - previous_value
                previous_value = value
                first_sum += first_difference * first_difference
                second_sum += second_difference * second_difference
                if row >= first_output_row:
                    inverse_count = np.float32(1) / np.float32(row + 1)
                    step = np.uintp(row - first_output_row)  # unsigned, to skip the negative-index check
                    means[0, index, item, step] = first_sum * inverse_count
                    means[1, index, item, step] = second_sum * inverse_count
                    squares[0, index, item, step] = first_difference * first_difference
                    squares[1, index, item, step] = second_difference * second_difference
