"""Excitation signals for system identification, and a `Driver` that applies them."""

from collections.abc import Callable

import numpy as np

from koopman_ros.plants.base import Driver

type FrequencyBand = tuple[float, float]  # the lowest and highest frequency [cycles per sample]


def generate_staircase(
    rng: np.random.Generator, sample_count: int, height_range: tuple[int, int], width_range: tuple[int, int]
) -> np.ndarray:
    """Generate a random piecewise-constant signal.

    A longer signal of at least `sample_count` steps is standardized to zero mean and unit variance, and
    then truncated.

    Args:
        rng: The random number generator.
        sample_count: The length of the result.
        height_range: The inclusive bounds of the integer step heights, before standardization.
        width_range: The inclusive bounds of the step widths [samples].
    """
    step_count = max(sample_count, 100)
    heights = rng.integers(*height_range, size=step_count, endpoint=True)
    widths = rng.integers(*width_range, size=step_count, endpoint=True)
    signal = np.repeat(heights, widths)
    return ((signal - signal.mean()) / signal.std())[:sample_count]


def generate_multisine(rng: np.random.Generator, sample_count: int, band: FrequencyBand) -> np.ndarray:
    """Generate one period of a random-phase multisine with unit variance and a flat spectrum in `band`."""
    low_frequency, high_frequency = band
    period = max(sample_count, 4, int(np.ceil(1 / high_frequency)))
    last_harmonic = min(max(int(high_frequency * period), 1), (period - 1) // 2)
    first_harmonic = min(max(int(np.ceil(low_frequency * period)), 1), last_harmonic)
    phase_fractions = rng.random(last_harmonic + 1 - first_harmonic)
    spectrum = np.zeros(period // 2 + 1, complex)
    spectrum[first_harmonic : last_harmonic + 1] = np.exp(2j * np.pi * phase_fractions)
    signal = np.fft.irfft(spectrum, period)
    return (signal / signal.std())[:sample_count]


def generate_chirp(rng: np.random.Generator, sample_count: int, band: FrequencyBand) -> np.ndarray:
    """Generate a linear chirp across `band`, with unit variance and a random initial phase."""
    low_frequency, high_frequency = band
    indices = np.arange(sample_count)
    cycles = low_frequency * indices + (high_frequency - low_frequency) * indices**2 / (2 * sample_count)
    return np.sqrt(2) * np.sin(2 * np.pi * (cycles + rng.random()))


class SignalDriver(Driver):
    """Drives the actuators with an endless concatenation of signal blocks.

    Args:
        generate_block: Returns the next block of the signal, shape (samples, actuators) or (samples,).
        actuator_count: The number of actuators.
    """

    def __init__(self, generate_block: Callable[[], np.ndarray], actuator_count: int = 1) -> None:
        self._generate_block = generate_block
        self._buffer = np.empty((0, actuator_count))

    def plan(self, steps: int) -> np.ndarray:
        """Return the next setpoints without advancing, shape (steps, actuators)."""
        while len(self._buffer) < steps:
            self._buffer = np.vstack([self._buffer, np.column_stack([self._generate_block()])])
        return self._buffer[:steps].copy()

    def advance(self) -> np.ndarray:
        """Return the current setpoint, shape (actuators,), and advance by one sample."""
        setpoint = self.plan(1)[0]
        self._buffer = self._buffer[1:]
        return setpoint
