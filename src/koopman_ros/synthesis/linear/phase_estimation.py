"""Estimates the period of logged commands, and the phase of each row, from their fundamental frequency."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar

from koopman_ros.errors import KoopmanError

MIN_PERIOD = 4  # [samples]
MAX_PERIOD = 400
MIN_CYCLE_COUNT = 4  # per episode
FREQUENCY_TOLERANCE = 0.03  # relative
MIN_VARIANCE_FRACTION = 0.3  # that the fundamental must explain, for at least one command


class PhaseEstimate(NamedTuple):
    """The dominant period of a set of episodes, and the phases of the episodes that have it."""

    period: int  # [samples]
    phases_by_episode: dict[int, np.ndarray]  # episode index -> (rows,) [samples of the cycle], unwrapped


class _Fundamental(NamedTuple):
    frequency: float  # [1/sample]
    amplitudes: np.ndarray  # (inputs,) complex, of the scaled commands


def estimate_phases(commands: Sequence[np.ndarray]) -> PhaseEstimate:
    """Estimate the period and the phases.

    The phase is that of the fundamental of the command whose amplitude varies least between episodes.

    Args:
        commands: One (rows, inputs) array per episode.

    Raises:
        KoopmanError: If no episode is periodic.
    """
    command_std = np.sqrt(np.mean([values.var(axis=0) for values in commands], axis=0)) + 1e-30
    fundamentals = {}
    for episode_index, values in enumerate(commands):
        fundamental = _find_fundamental(values, command_std)
        if fundamental is not None:
            fundamentals[episode_index] = fundamental
    if not fundamentals:
        raise KoopmanError(
            f"the logged commands have no cycle of {MIN_PERIOD} to {MAX_PERIOD} samples that repeats "
            f"at least {MIN_CYCLE_COUNT} times in an episode; log one steady gait, or disable 'cycle'"
        )

    frequencies = np.array([fundamental.frequency for fundamental in fundamentals.values()])
    is_similar = np.abs(frequencies[:, None] / frequencies - 1) < FREQUENCY_TOLERANCE
    largest_cluster = is_similar[is_similar.sum(axis=1).argmax()]
    dominant_frequency = np.median(frequencies[largest_cluster])
    fundamentals = {
        episode_index: fundamental
        for episode_index, fundamental in fundamentals.items()
        if abs(fundamental.frequency / dominant_frequency - 1) < FREQUENCY_TOLERANCE
    }

    magnitudes = np.abs([fundamental.amplitudes for fundamental in fundamentals.values()])
    phase_input = np.argmax(magnitudes.mean(axis=0) / (magnitudes.std(axis=0) + 0.01 * magnitudes.max()))
    period = round(1 / dominant_frequency)
    phases_by_episode = {}
    for episode_index, (frequency, amplitudes) in fundamentals.items():
        elapsed_cycles = frequency * np.arange(len(commands[episode_index]))
        initial_cycles = np.angle(amplitudes[phase_input]) / (2 * np.pi)
        phases_by_episode[episode_index] = period * (elapsed_cycles + initial_cycles)
    return PhaseEstimate(period, phases_by_episode)


def _find_fundamental(commands: np.ndarray, command_std: np.ndarray) -> _Fundamental | None:
    """Return the highest spectral peak of `commands / command_std`, or None if it is too weak."""
    row_count = len(commands)
    fft_length = 4 * row_count
    frequencies = np.fft.rfftfreq(fft_length)
    min_frequency = max(MIN_CYCLE_COUNT / row_count, 1 / MAX_PERIOD)
    is_in_band = (frequencies >= min_frequency) & (frequencies <= 1 / MIN_PERIOD)
    if not is_in_band.any():
        return None
    window = np.hanning(row_count) / np.hanning(row_count).sum()
    scaled = (commands - window @ commands) / command_std
    power = (np.abs(np.fft.rfft(window[:, None] * scaled, fft_length, axis=0)) ** 2).sum(axis=1)
    peak_frequency = frequencies[is_in_band][power[is_in_band].argmax()]

    def compute_amplitudes(frequency: float) -> np.ndarray:
        return 2 * (window * np.exp(-2j * np.pi * frequency * np.arange(row_count))) @ scaled

    bin_width = frequencies[1]
    refined_frequency = minimize_scalar(
        lambda frequency: -np.linalg.norm(compute_amplitudes(frequency)),
        bounds=(peak_frequency - bin_width, peak_frequency + bin_width),
        options={"xatol": 1e-4 / row_count},
    ).x
    amplitudes = compute_amplitudes(refined_frequency)
    is_significant = np.abs(amplitudes) ** 2 / 2 > MIN_VARIANCE_FRACTION * (window @ scaled**2) + 1e-12
    return _Fundamental(refined_frequency, amplitudes) if is_significant.any() else None
