"""Finds the states that are angles, and unwraps them."""

from dataclasses import replace

import numpy as np

from koopman_ros.data.dataset import Dataset
from koopman_ros.data.resampling.config import ResamplingConfig

FULL_TURN = 2 * np.pi
FULL_TURN_IN_DEGREES = 360.0
ANGLE_PERIODS = (FULL_TURN, FULL_TURN_IN_DEGREES)


def find_angle_periods(data: Dataset) -> np.ndarray:
    """Return the period (states,) of each state that the schema or its jumps mark as an angle, else 0."""
    steps = np.abs(np.vstack([np.diff(episode.states, axis=0) for episode in data.episodes]))
    periods = np.zeros(len(data.state_names))
    for period in ANGLE_PERIODS:
        is_wrap = (steps > 0.85 * period) & (steps < 1.01 * period)
        periods[is_wrap.any(axis=0) & (is_wrap | (steps < 0.15 * period)).all(axis=0)] = period
    for name in data.angle_names:
        rule = ResamplingConfig.from_schema(data).rules[name] if data.sampling else None
        periods[data.state_names.index(name)] = rule.full_turn if rule else FULL_TURN
    return periods


def unwrap_angles(data: Dataset, periods: np.ndarray) -> Dataset:
    """Return `data` without jumps in the states that have a nonzero entry in `periods` (states,)."""
    if not periods.any():
        return data
    episodes = [replace(episode, states=episode.states.copy()) for episode in data.episodes]
    for episode in episodes:
        for index in np.flatnonzero(periods):
            episode.states[:, index] = np.unwrap(episode.states[:, index], period=periods[index])
    return replace(data, episodes=episodes)
