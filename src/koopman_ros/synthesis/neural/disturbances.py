"""The training data of a policy: segments of the logged disturbances, with data augmentation."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from typing import Self

import numpy as np
from scipy.fft import irfft, next_fast_len, rfft

from koopman_ros.control.neural import Policy
from koopman_ros.data.dataset import Dataset
from koopman_ros.errors import KoopmanError
from koopman_ros.synthesis.neural.rollout import EmulatedLoop

MAX_SEGMENT_ROWS = 6000
MAX_SEGMENT_COUNT = 2000
RETAINED_ENERGY_FRACTION = 0.995
MAX_TIME_SCALE = 1.25  # augmentation multiplies or divides the duration by up to this factor
MAX_AMPLITUDE_SCALE = 1.3  # and the amplitude by up to this factor
# Each of the next three is drawn uniformly up to its maximum, for each augmented segment.
MAX_LOG_GAIN_STD = 0.6  # of the filter, whose gain is independent at every half octave
MAX_PHASE_STEP_STD = 0.6  # [rad] between adjacent frequencies of the filter, which disperses the waveform
MAX_LOG_ENVELOPE_STD = 1.0  # of the amplitude modulation, which concentrates the energy in bursts
ENVELOPE_KNOT_COUNTS = (8, 32)
# The slope of the filter's log gain per octave, between two quantiles of the segment's spectrum. It mostly
# flattens a low-pass spectrum, which makes the disturbance less predictable.
LOG_GAIN_SLOPES = (-0.1, 0.6)
SLOPE_QUANTILES = (0.05, 0.98)
CHUNK_SIZE = 128  # the number of steps, and of segments, in one evaluation rollout


def extract_disturbance_segments(data: Dataset) -> list[np.ndarray]:
    """Split the logged disturbances into (rows, disturbances) segments, without their low-energy tails.

    Raises:
        KoopmanError: If there are fewer than two nonzero segments.
    """
    segments = []
    for episode in data.episodes:
        disturbances = episode.inputs[:, -len(data.disturbance_names) :]
        for segment in np.array_split(disturbances, ceil(len(disturbances) / MAX_SEGMENT_ROWS)):
            if segment.any() and len(segment) > 1:
                segments.append(_trim_tail(segment))
    if len(segments) < 2:
        raise KoopmanError(
            f"a neural controller needs at least 2 episodes with a nonzero disturbance, and the data has "
            f"{len(segments)}; log more episodes"
        )
    return segments[:: ceil(len(segments) / MAX_SEGMENT_COUNT)]


def augment_segment(segment: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Apply a random filter, envelope, time scaling and amplitude scaling to `segment` (rows, channels).

    A policy learns to predict the disturbance, and would otherwise overfit the logged spectra and envelopes.
    Each channel's peak stays near the logged one, where the emulator is valid.
    """
    row_count = len(segment)
    rows = np.arange(row_count)
    mean = segment.mean(axis=0)
    fft_length = next_fast_len(row_count * 5 // 4)
    spectrum = rfft(segment - mean, fft_length, axis=0)
    frequency_response = _sample_frequency_response((np.abs(spectrum) ** 2).sum(axis=1), rng)
    filtered = irfft(spectrum * frequency_response[:, None], fft_length, axis=0)[:row_count]

    knots = np.linspace(0, row_count, rng.integers(*ENVELOPE_KNOT_COUNTS))
    log_envelope = rng.normal(0, rng.uniform(0, MAX_LOG_ENVELOPE_STD), len(knots))
    modulated = filtered * np.exp(np.interp(rows, knots, log_envelope))[:, None]
    modulated *= np.abs(segment - mean).max(axis=0) / np.abs(modulated).max(axis=0).clip(1e-300)

    times = np.arange(0, row_count - 1, MAX_TIME_SCALE ** rng.uniform(-1, 1))
    resampled = np.column_stack([np.interp(times, rows, channel) for channel in (modulated + mean).T])
    return _trim_tail(resampled) * MAX_AMPLITUDE_SCALE ** rng.uniform(-1, 1)


def _sample_frequency_response(power: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a random complex gain (frequencies,), for a signal whose spectrum is `power` (frequencies,)."""
    octaves = np.log2(np.arange(len(power)).clip(1))
    knots = np.arange(-rng.random(), octaves[-1] + 1, 0.5)
    log_gain = np.interp(octaves, knots, rng.normal(0, rng.uniform(0, MAX_LOG_GAIN_STD), len(knots)))
    cumulative_power = np.cumsum(power)
    band = octaves[cumulative_power.searchsorted(np.multiply(SLOPE_QUANTILES, cumulative_power[-1]))]
    log_gain += rng.uniform(*LOG_GAIN_SLOPES) * octaves.clip(*band)
    phase_steps = rng.normal(0, rng.uniform(0, MAX_PHASE_STEP_STD), len(power))
    return np.exp(log_gain + 1j * (rng.uniform(0, 2 * np.pi) + np.cumsum(phase_steps)))


def _trim_tail(segment: np.ndarray) -> np.ndarray:
    """Return the first rows of `segment`, at least two, with `RETAINED_ENERGY_FRACTION` of its energy."""
    cumulative_energy = np.cumsum((segment**2).sum(axis=1))
    row_count = cumulative_energy.searchsorted(RETAINED_ENERGY_FRACTION * cumulative_energy[-1]) + 1
    return segment[: max(row_count, 2)]


@dataclass(frozen=True)
class DisturbanceBatch:
    """Disturbance segments sorted by length, with a policy's noise-free response to each from rest."""

    disturbances: np.ndarray  # (segments, max length + 1, channels), zero-padded
    lengths: np.ndarray  # (segments,) [rows]
    costs: np.ndarray  # (segments,)
    sensor_rms: np.ndarray  # (sensors, segments)

    @classmethod
    def from_segments(cls, segments: Sequence[np.ndarray], loop: EmulatedLoop, policy: Policy) -> Self:
        """Pad the (rows, channels) `segments` to one length, and simulate `policy` under each."""
        segments = sorted(segments, key=len)
        segment_count = len(segments)
        lengths = np.array([len(segment) for segment in segments])
        padded = np.zeros((segment_count, lengths[-1] + 1, segments[0].shape[1]), loop.dtype)
        for index, segment in enumerate(segments):
            padded[index, : len(segment)] = segment

        costs = np.zeros(segment_count)
        mean_squares = np.zeros((loop.sensor_count, segment_count))
        zero_noise = np.zeros((CHUNK_SIZE, loop.sensor_count, 1), np.float32)
        for indices in np.array_split(np.arange(segment_count), ceil(segment_count / CHUNK_SIZE)):
            state = loop.create_initial_state(policy, len(indices))
            for start_row in range(0, lengths[indices[-1]] + CHUNK_SIZE, CHUNK_SIZE):
                disturbances = _slice_windows(padded, indices, np.full(len(indices), start_row), CHUNK_SIZE)
                rollout = loop.simulate(policy, state, disturbances, zero_noise)
                state = rollout.final_state
                measured_states = rollout.states[:, loop.measured_state_indices]
                measurements = np.hstack(
                    [measured_states, disturbances[:, loop.measured_disturbance_indices]]
                )
                costs[indices] += rollout.costs
                mean_squares[:, indices] += (measurements**2).sum(axis=0) / lengths[indices]
        return cls(padded, lengths, costs, np.sqrt(mean_squares))

    def get_windows(self, segment_indices: np.ndarray, start_rows: np.ndarray, step_count: int) -> np.ndarray:
        """Return (step_count, channels, batch), given (batch,) indices and start rows. Padding is zero."""
        return _slice_windows(self.disturbances, segment_indices, start_rows, step_count)


def _slice_windows(
    padded: np.ndarray, segment_indices: np.ndarray, start_rows: np.ndarray, step_count: int
) -> np.ndarray:
    rows = np.minimum(start_rows + np.arange(step_count)[:, None], padded.shape[1] - 1)
    return np.ascontiguousarray(padded[segment_indices, rows].swapaxes(1, 2))
