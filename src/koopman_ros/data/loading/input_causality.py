"""Recognizing inputs by their values: a Granger causality test in both directions."""

from collections.abc import Sequence

import numpy as np

LAG_COUNT = 3
MAX_CHANNEL_COUNT = 64
_HORIZON = 4  # [rows] over which a slow response rises above the measurement noise
_MAX_WINDOW_COUNT = 20_000
_MIN_WINDOWS_PER_REGRESSOR = 5
# The next three are fractions of a residual variance.
_MIN_LEAD = 0.1
_MAX_FEEDBACK = 0.05
_MIN_INNOVATION = 0.5


def find_leading_channels(episodes: Sequence[np.ndarray], candidates: Sequence[int]) -> list[int]:
    """Return the `candidates` that lead another channel, and that the other channels do not explain.

    A channel c is an input if, in linear regressions on the last `LAG_COUNT` rows:

    1. Its past reduces the error of predicting another channel by a tenth, given the past of all others.
    2. The past and the present of the others do not improve the prediction of c from its own past.
    3. Its own past does not predict its changes, as it would those of a body with inertia.

    Args:
        episodes: The values of each episode, (rows, channels).
        candidates: Indices of channels.
    """
    length = LAG_COUNT + _HORIZON
    stride = sum(map(len, episodes)) // _MAX_WINDOW_COUNT + 1
    parts = [
        np.lib.stride_tricks.sliding_window_view(values, length, axis=0)[::stride]
        for values in episodes
        if len(values) >= length
    ]
    if not parts:
        return []
    windows = np.concatenate(parts)  # (windows, channels, length)
    window_count, channel_count, _ = windows.shape
    if window_count < _MIN_WINDOWS_PER_REGRESSOR * channel_count * (LAG_COUNT + 1):
        return []
    windows = windows - windows.mean(axis=0)
    windows /= np.maximum(windows.std(axis=(0, 2), keepdims=True), 1e-300)
    flat_windows = windows.reshape(window_count, -1)
    covariance = flat_windows.T @ flat_windows / window_count
    indices = np.arange(channel_count * length).reshape(channel_count, length)
    past = indices[:, :LAG_COUNT]

    def compute_residuals(targets: np.ndarray, regressors: np.ndarray) -> np.ndarray:
        """Return the unbiased residual variance of each target."""
        cross = covariance[np.ix_(regressors.ravel(), targets.ravel())]
        gram = covariance[np.ix_(regressors.ravel(), regressors.ravel())] + 1e-10 * np.eye(regressors.size)
        explained = (cross * np.linalg.solve(gram, cross)).sum(axis=0)
        variance = np.maximum(covariance.diagonal()[targets.ravel()] - explained, 1e-8)
        return variance * window_count / (window_count - regressors.size)

    inputs = []
    for channel in candidates:
        others = np.arange(channel_count) != channel
        future = indices[others][:, [LAG_COUNT, -1]]
        lead = 1 - compute_residuals(future, past) / compute_residuals(future, past[others])
        present = indices[channel, LAG_COUNT : LAG_COUNT + 1]
        own_residual = compute_residuals(present, past[channel])[0]
        regressors = np.append(past, indices[others, LAG_COUNT])
        feedback = 1 - compute_residuals(present, regressors)[0] / own_residual
        innovation = own_residual / compute_residuals(present, past[channel, -1:])[0]
        if lead.max(initial=0) >= _MIN_LEAD and feedback <= _MAX_FEEDBACK and innovation >= _MIN_INNOVATION:
            inputs.append(channel)
    return inputs
