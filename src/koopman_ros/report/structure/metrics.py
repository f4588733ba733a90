"""Response statistics and frequency responses of the building."""

from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter1d

from koopman_ros.plants.structure import Response, StructureConfig, simulate, synthetic_motion
from koopman_ros.plants.structure.simulation import FeedbackController

PROBE_MOTION_COUNT = 8  # synthetic motions per frequency response
PROBE_DURATION = 60.0  # [s]: a motion of 30 s, and the free response after it
SMOOTHING_BANDWIDTH = 0.04  # [Hz], the standard deviation of the Gaussian window


class FrequencyResponse(NamedTuple):
    """The gains from the ground acceleration to the roof, each of shape (frequencies,).

    Attributes:
        frequencies: The frequencies [Hz].
        displacement_gain: The gain to the relative displacement [s²].
        acceleration_gain: The gain to the absolute acceleration.
    """

    frequencies: np.ndarray
    displacement_gain: np.ndarray
    acceleration_gain: np.ndarray


def compute_response_statistics(response: Response) -> dict[str, float]:
    """Return peak and RMS values in SI units, and the cost. Drifts are maxima over the storeys."""
    storey_count = response.drifts.shape[1]
    signals = {
        "drift": response.drifts,
        "roof_acceleration": response.roof_acceleration,
        "stroke": response.states[:, storey_count],
        "voltage": response.commands,
    }
    statistics = {}
    for name, values in signals.items():
        statistics[f"peak_{name}"] = response.figures[f"peak_{name}"]
        statistics[f"rms_{name}"] = float(np.sqrt(np.mean(values**2, axis=0)).max())
    statistics["cost"] = response.figures["cost"]
    return statistics


def estimate_frequency_response(
    config: StructureConfig, controller: FeedbackController | None, peak: float
) -> FrequencyResponse:
    """Estimate the frequency response with the H1 estimator, from synthetic ground motions.

    The storeys and the controller are nonlinear, so the result is the best linear approximation at the
    peak ground acceleration `peak` [g].
    """
    cross_spectra = []
    auto_spectra = []
    for seed in range(PROBE_MOTION_COUNT):
        motion = synthetic_motion(config.motions, seed).scale_to_peak(peak)
        response = simulate(config, motion, controller, PROBE_DURATION)
        ground_acceleration = response.measurements[:, -1]
        roof_displacement = response.states[:, config.storeys - 1]
        spectra = np.fft.rfft([ground_acceleration, roof_displacement, response.roof_acceleration])
        cross_spectra.append(spectra[1:] * spectra[0].conj())
        auto_spectra.append(np.abs(spectra[0]) ** 2)
    smoothing_bins = SMOOTHING_BANDWIDTH * PROBE_DURATION
    cross_spectrum = gaussian_filter1d(np.sum(cross_spectra, axis=0), smoothing_bins)
    auto_spectrum = gaussian_filter1d(np.sum(auto_spectra, axis=0), smoothing_bins)
    displacement_gain, acceleration_gain = np.abs(cross_spectrum / auto_spectrum)
    frequencies = np.fft.rfftfreq(len(response.time), config.dt)
    return FrequencyResponse(frequencies, displacement_gain, acceleration_gain)
