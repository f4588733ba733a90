"""An excitation signal for a real plant, within limits on each input and on its rate."""

import numpy as np

from koopman_ros.errors import KoopmanError
from koopman_ros.plants.signals import generate_multisine

ROW_COUNT_RANGE = (100, 10_000_000)
FADE_FRACTION = 0.05  # of the duration, at each end
MIN_CYCLE_COUNT = 3  # of the lowest default frequency
MAX_DEFAULT_FREQUENCY = 0.1  # [cycles per sample]
MIN_HARMONICS_PER_INPUT = 2  # fewer could not be independent of each other
CREST_FACTOR = 2.0  # the peak over the standard deviation, before smooth clipping


def generate_excitation(
    limits: np.ndarray,
    rest_values: np.ndarray,
    rate_limits: np.ndarray,
    dt: float,
    duration: float,
    band: tuple[float, float] | None = None,
    seed: int = 0,
) -> np.ndarray:
    """Return an independent random-phase multisine for each input, (rows, inputs).

    Args:
        limits: The lower and upper limits, (2, inputs).
        rest_values: The values at which the signal starts and ends, (inputs,).
        rate_limits: The largest change per second, (inputs,); infinite for none. The deviation from
            `rest_values` is scaled down to meet it.
        dt: The sampling period [s].
        duration: The length [s].
        band: The lowest and the highest frequency [Hz]. By default, from three cycles in `duration` to a
            tenth of the sampling rate.
        seed: The seed of the phases.

    Raises:
        KoopmanError: If an argument is out of range.
    """
    low, high = limits
    if not (dt > 0 and ROW_COUNT_RANGE[0] <= duration / dt <= ROW_COUNT_RANGE[1] / len(low)):
        raise KoopmanError(
            f"the duration is {duration:g} s and dt is {dt:g} s; "
            f"expected from {ROW_COUNT_RANGE[0]} rows to {ROW_COUNT_RANGE[1]:,} values"
        )
    if not ((low < high) & (low <= rest_values) & (rest_values <= high) & (rate_limits > 0)).all():
        raise KoopmanError(
            "each input needs LOW < HIGH, a rest value between them, and a positive rate limit"
        )
    low_frequency, high_frequency = band or (MIN_CYCLE_COUNT / duration, MAX_DEFAULT_FREQUENCY / dt)
    min_width = MIN_HARMONICS_PER_INPUT * len(low) / duration
    if not (low_frequency > 0 and low_frequency + min_width <= high_frequency <= 0.5 / dt):
        raise KoopmanError(
            f"the band is {low_frequency:g} to {high_frequency:g} Hz; expected one within 0 to "
            f"{0.5 / dt:g} Hz that is at least {min_width:g} Hz wide, or a longer duration"
        )

    row_count = round(duration / dt)
    rng = np.random.default_rng(seed)
    signals = np.column_stack(
        [generate_multisine(rng, row_count, (low_frequency * dt, high_frequency * dt)) for _ in low]
    )
    deviations = (low + high) / 2 + (high - low) / 2 * np.tanh(signals / CREST_FACTOR) - rest_values
    distances = np.minimum(np.arange(row_count), np.arange(row_count)[::-1])
    deviations *= np.sin(np.pi / 2 * np.minimum(distances / (FADE_FRACTION * row_count), 1))[:, None] ** 2
    peak_rates = np.abs(np.diff(deviations, axis=0)).max(axis=0) / dt
    return (rest_values + deviations * np.minimum(rate_limits / peak_rates, 1)).clip(low, high)
