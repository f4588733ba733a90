"""Ground motions, and a seeded generator of synthetic ones."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy.fft import irfft, next_fast_len, rfft, rfftfreq
from scipy.special import gammaincinv

from koopman_ros.errors import KoopmanError
from koopman_ros.plants.structure.config import GroundMotionConfig
from koopman_ros.type_aliases import JsonObject

STANDARD_GRAVITY = 9.80665  # [m/s²]
MAX_SCALED_PEAK = 10  # [g]
_NOISE_TIME_STEP = 0.002  # [s] of the white noise, before time warping and resampling

type Seed = int | Sequence[int] | np.random.SeedSequence | np.random.Generator | None


@dataclass(frozen=True)
class GroundMotion:
    """A ground acceleration time series, interpolated linearly and zero after its last sample.

    Attributes:
        dt: The sampling period [s].
        acceleration: The acceleration [m/s²] from t = 0, shape (samples,).
        info: JSON metadata: the sampled parameters, or the name of the record.
    """

    dt: float
    acceleration: np.ndarray
    info: JsonObject = field(default_factory=dict)

    @property
    def duration(self) -> float:
        """The time of the last sample [s]."""
        return (len(self.acceleration) - 1) * self.dt

    @property
    def peak(self) -> float:
        """The peak ground acceleration [g]."""
        return float(np.abs(self.acceleration).max() / STANDARD_GRAVITY)

    def scale_to_peak(self, peak: float) -> "GroundMotion":
        """Return a copy that is scaled to the peak ground acceleration `peak` [g].

        Raises:
            KoopmanError: If `peak` is out of range, or the motion is identically zero.
        """
        if not 0 < peak <= MAX_SCALED_PEAK:
            raise KoopmanError(f"peak is {peak:g}; give it in g, above 0 and at most {MAX_SCALED_PEAK}")
        if not self.peak:
            raise KoopmanError(
                "the ground motion is identically zero and cannot be scaled; use another record"
            )
        return GroundMotion(self.dt, self.acceleration * (peak / self.peak), {**self.info, "peak": peak})


def synthetic_motion(ranges: GroundMotionConfig, seed: Seed, duration: float = 30.0) -> GroundMotion:
    """Generate a stochastic ground motion.

    It is Kanai-Tajimi filtered noise under a gamma envelope. With the probability `ranges.pulses.share`,
    a near-fault velocity pulse is added.

    Args:
        ranges: The range of each parameter, from which it is sampled log-uniformly.
        seed: The argument of `numpy.random.default_rng`.
        duration: The duration [s].

    Returns:
        The motion, with the sampled parameters in its `info`.
    """
    rng = np.random.default_rng(seed)
    dt = float(rng.choice(ranges.time_steps))
    time = np.arange(max(round(duration / dt), 3) + 1) * dt
    site_parameters = _sample_log_uniform(
        rng,
        site_frequency=ranges.site_frequency,
        site_damping=ranges.site_damping,
        frequency_drift=ranges.frequency_drift,
        high_cut=ranges.high_cut,
    )
    envelope_parameters = _sample_log_uniform(
        rng, strong_duration=ranges.strong_duration, envelope_shape=ranges.envelope_shape
    )
    parameters = site_parameters | envelope_parameters
    parameters |= _sample_log_uniform(rng, low_cut=ranges.low_cut, peak=ranges.peak)

    envelope = _compute_envelope(time, **envelope_parameters)
    site_noise = _generate_site_noise(rng, time, **site_parameters)
    acceleration = _apply_high_pass_filter(envelope * site_noise, dt, parameters["low_cut"])
    pulses = ranges.pulses
    if rng.random() < pulses.share:
        parameters |= _sample_log_uniform(
            rng,
            peak=pulses.peak,
            period=pulses.period,
            cycles=pulses.cycles,
            velocity_ratio=pulses.velocity_ratio,
        )
        pulse_duration = min(parameters["cycles"] * parameters["period"], time[-1])
        start_time = np.clip(time[envelope.argmax()] - pulse_duration / 2, 0, time[-1] - pulse_duration)
        phase = rng.uniform(0, 2 * np.pi)
        velocity = _compute_pulse_velocity(time - start_time, pulse_duration, parameters["period"], phase)
        # `velocity_ratio` [s] is the pulse's peak velocity divided by the noise's peak acceleration.
        pulse_acceleration = parameters["velocity_ratio"] * np.gradient(velocity, dt)
        acceleration = acceleration / np.abs(acceleration).max() + pulse_acceleration
    return GroundMotion(dt, acceleration, parameters).scale_to_peak(parameters["peak"])


def _sample_log_uniform(rng: np.random.Generator, **ranges: tuple[float, float]) -> dict[str, float]:
    """Sample one value from each range, in argument order."""
    return {name: float(np.exp(rng.uniform(*np.log(bounds)))) for name, bounds in ranges.items()}


def _generate_site_noise(
    rng: np.random.Generator,
    time: np.ndarray,
    site_frequency: float,
    site_damping: float,
    frequency_drift: float,
    high_cut: float,
) -> np.ndarray:
    """Generate Kanai-Tajimi filtered white noise, time-warped so that its frequencies decrease over time."""
    dt = time[1]
    warp_rate = frequency_drift + (1 - frequency_drift) * np.exp(-time / 15)
    warped_time = np.cumsum(warp_rate) * dt
    sample_count = next_fast_len(int(warped_time[-1] / _NOISE_TIME_STEP) + 2)
    frequencies = rfftfreq(sample_count, _NOISE_TIME_STEP)
    ratios = frequencies / site_frequency
    soil_response = (1 + 2j * site_damping * ratios) / (1 - ratios**2 + 2j * site_damping * ratios)
    low_pass_gain = 1 / np.sqrt(1 + (frequencies / min(high_cut, 0.4 / dt)) ** 8)
    noise = irfft(rfft(rng.standard_normal(sample_count)) * soil_response * low_pass_gain, sample_count)
    return np.interp(warped_time, np.arange(sample_count) * _NOISE_TIME_STEP, noise)


def _compute_envelope(time: np.ndarray, strong_duration: float, envelope_shape: float) -> np.ndarray:
    """Return an envelope whose square is a gamma density, tapered to zero over the last 10 % of `time`.

    `strong_duration` [s] is the interval between the density's 5 % and 95 % quantiles.
    """
    scale = strong_duration / np.diff(gammaincinv(envelope_shape, [0.05, 0.95]))[0]
    taper = np.clip((time[-1] - time) / (0.1 * time[-1]), 0, 1)
    return taper * np.sqrt((time / scale) ** (envelope_shape - 1) * np.exp(-time / scale))


def _apply_high_pass_filter(signal: np.ndarray, dt: float, corner_frequency: float) -> np.ndarray:
    """Apply the critically damped filter s² / (s + ω)², which removes the residual ground velocity."""
    padded_length = next_fast_len(len(signal) + int(3 / (corner_frequency * dt)))
    s = 1j * rfftfreq(padded_length, dt)
    response = (s / (s + corner_frequency)) ** 2
    return irfft(rfft(signal, padded_length) * response, padded_length)[: len(signal)]


def _compute_pulse_velocity(time: np.ndarray, duration: float, period: float, phase: float) -> np.ndarray:
    """Return the Mavroeidis-Papageorgiou wavelet: a cosine under a raised-cosine window."""
    window = np.sin(np.pi * np.clip(time / duration, 0, 1)) ** 2
    return window * np.cos(2 * np.pi * (time - duration / 2) / period + phase)
