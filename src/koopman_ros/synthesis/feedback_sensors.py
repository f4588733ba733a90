"""Finds the sensor that tracks each input with unit gain, as a joint tracks its position command."""

from collections.abc import Sequence

import numpy as np
from scipy.signal import lfilter

LAG_TIME_CONSTANTS = (0.5, 2.0, 5.0, 12.0, 30.0, 80.0)  # [rows] of the servo
SMOOTHING_TIME_CONSTANT = 10.0  # [rows]; applied to both signals, to remove overshoot and noise
MAX_RELATIVE_ERROR = 0.5  # of the sensor's standard deviation
MAX_EPISODES = 16
MAX_ROWS = 5000  # of each episode


def find_feedback_sensors(states: Sequence[np.ndarray], commands: Sequence[np.ndarray]) -> dict[int, int]:
    """Match each input with the state that approximates its first-order lag.

    Args:
        states: One (rows, states) array per episode.
        commands: One (rows, inputs) array per episode.

    Returns:
        {input index: state index}. A state that matches several inputs is omitted.
    """
    states = [values[:MAX_ROWS] for values in states[:MAX_EPISODES]]
    commands = [values[:MAX_ROWS] for values in commands[:MAX_EPISODES]]
    state_std = np.vstack(states).std(axis=0)
    offset = np.abs(np.vstack(commands).mean(axis=0)[:, None] - np.vstack(states).mean(axis=0))
    measured = _smooth_centred_signals(states)
    energy = (measured**2).sum(axis=0)
    squared_error = np.full(offset.shape, np.inf)
    for time_constant in LAG_TIME_CONSTANTS:
        expected = _smooth_centred_signals(
            [_apply_low_pass_filter(values, time_constant) for values in commands]
        )
        error = (expected**2).sum(axis=0)[:, None] - 2 * expected.T @ measured + energy
        squared_error = np.minimum(squared_error, error)
    # A servo under load has a steady offset, which must be small relative to the amplitude of its motion.
    is_candidate = (squared_error < MAX_RELATIVE_ERROR**2 * energy) & (offset < state_std)
    matches = {
        int(index): int(np.where(is_candidate[index], squared_error[index], np.inf).argmin())
        for index in np.flatnonzero(is_candidate.any(axis=1))
    }
    matched_states = list(matches.values())
    return {index: state for index, state in matches.items() if matched_states.count(state) == 1}


def _apply_low_pass_filter(values: np.ndarray, time_constant: float) -> np.ndarray:
    pole = np.exp(-1 / time_constant)
    return values[0] + lfilter([1 - pole], [1, -pole], values - values[0], axis=0)


def _smooth_centred_signals(episodes: Sequence[np.ndarray]) -> np.ndarray:
    mean = np.vstack(episodes).mean(axis=0)
    pole = np.exp(-1 / SMOOTHING_TIME_CONSTANT)
    return np.vstack([lfilter([1 - pole], [1, -pole], values - mean, axis=0) for values in episodes])
