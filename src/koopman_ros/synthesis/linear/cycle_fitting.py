"""Fits a family of periodic orbits to logs, and a periodic linear model to the deviations from it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from koopman_ros.control.cycle_lift import Cycle
from koopman_ros.errors import KoopmanError, format_names
from koopman_ros.synthesis.linear.phase_estimation import estimate_phases
from koopman_ros.synthesis.linear.trajectory import Trajectory

RIDGE_FRACTION = 1e-2  # of each feature's sum of squares
MAX_DRIFTING_FRACTION = 0.6  # of the episodes in which a channel may drift


class CycleFit(NamedTuple):
    """The fitted orbits, and the episodes that have their period."""

    cycle: Cycle
    trajectories: list[Trajectory]


def fit_cycle(
    episodes: Sequence[np.ndarray],
    has_fault: Sequence[bool],
    channel_names: Sequence[str],
    input_count: int,
    tracked_indices: np.ndarray,
) -> CycleFit:
    """Regress the median cycle of each episode on the means of its tracked channels.

    The median is robust to start-up transients and pushes.

    Args:
        episodes: One (rows, sensors + inputs) array per episode.
        has_fault: Whether each episode ended in a fault, which excludes it from the regression.
        channel_names: The names of the columns.
        input_count: The number of inputs.
        tracked_indices: The columns of the tracked channels.

    Raises:
        KoopmanError: If no fault-free episode is periodic, a channel drifts, or the tracked channels do not
            vary independently between episodes.
    """
    period, phases_by_episode = estimate_phases([values[:, -input_count:] for values in episodes])
    trajectories = []
    median_cycles = []
    drift_masks = []
    for index, phases in phases_by_episode.items():
        cycles = _resample_complete_cycles(episodes[index], phases, period)
        median_cycle = np.median(cycles, axis=0)
        reference = median_cycle.mean(axis=0)[tracked_indices]
        trajectories.append(Trajectory(episodes[index], phases, reference, has_fault[index]))
        if not has_fault[index]:
            median_cycles.append(median_cycle)
            drift_masks.append(_find_drifting_channels(cycles))
    if not median_cycles:
        raise KoopmanError("every periodic episode ends in a fault; log episodes without a fault")
    is_drifting = np.mean(drift_masks, axis=0) > MAX_DRIFTING_FRACTION
    if is_drifting.any():
        drifting_names = format_names(np.array(channel_names)[is_drifting])
        raise KoopmanError(
            f"these channels drift, so they are not periodic: {drifting_names}; remove them from 'sensors'"
        )

    references = np.array([trajectory.reference for trajectory in trajectories if not trajectory.has_fault])
    mean_reference = references.mean(axis=0)
    targets = np.reshape(median_cycles, (len(references), -1))
    if np.linalg.matrix_rank(references - mean_reference) < len(tracked_indices):
        raise KoopmanError(
            "the channels in 'reference' must each vary independently between episodes; "
            "log more episodes, or track fewer channels"
        )
    slopes = np.linalg.pinv(references - mean_reference) @ targets
    coefficients = np.column_stack([targets.mean(axis=0) - mean_reference @ slopes, slopes.T])
    reference_range = np.array([references.min(axis=0), references.max(axis=0)])
    return CycleFit(
        Cycle(coefficients.reshape(period, len(channel_names), -1), reference_range), trajectories
    )


def fit_periodic_transition(cycle: Cycle, trajectories: Sequence[Trajectory], input_count: int) -> np.ndarray:
    """Fit δy[k+1] = W[p] [δy[k], δu[k-1], δu[k]], where δ is the deviation from `cycle` and p is the phase.

    Each phase is a ridge regression with the prior δy[k+1] = δy[k]. A Gaussian kernel weights in the samples
    of neighbouring phases.

    Returns:
        W, (phases, sensors, sensors + 2 inputs).
    """
    period, channel_count = cycle.coefficients.shape[:2]
    sensor_count = channel_count - input_count
    feature_count = channel_count + input_count
    moments = np.zeros((period, feature_count, feature_count + sensor_count))
    for trajectory in trajectories:
        orbit = cycle.evaluate(trajectory.reference)
        nominal = [
            np.interp(trajectory.phases, np.arange(period), column, period=period) for column in orbit.T
        ]
        deviations = trajectory.values - np.transpose(nominal)
        if trajectory.has_fault:  # the last half cycle is far outside the linear regime
            deviations = deviations[: -(period // 2)]
        y, u = np.hsplit(deviations, [sensor_count])
        rows = np.hstack([y[1:-1], u[:-2], u[1:-1], y[2:] - y[1:-1]])
        phases = np.rint(trajectory.phases[1 : len(rows) + 1]).astype(int) % period
        for phase in range(period):
            phase_rows = rows[phases == phase]
            moments[phase] += phase_rows[:, :feature_count].T @ phase_rows

    phase_distances = (np.arange(period)[:, None] - np.arange(period) + period // 2) % period - period // 2
    kernel = np.exp(-0.5 * (phase_distances / (period / 40)) ** 2)
    moments = np.tensordot(kernel, moments, 1)
    gram = moments[..., :feature_count]
    cross_moments = moments[..., feature_count:]
    ridge = RIDGE_FRACTION * np.einsum("pii->pi", gram) + 1e-30
    increments = np.linalg.solve(gram + ridge[:, None] * np.eye(feature_count), cross_moments)
    return increments.swapaxes(1, 2) + np.eye(sensor_count, feature_count)


def _resample_complete_cycles(values: np.ndarray, phases: np.ndarray, period: int) -> np.ndarray:
    """Interpolate `values` (rows, channels) at integer phases, and return (cycles, period, channels)."""
    grid = np.arange(np.ceil(phases[0] / period) * period, np.floor(phases[-1] / period) * period)
    resampled = np.stack([np.interp(grid, phases, column) for column in values.T], axis=-1)
    return resampled.reshape(-1, period, values.shape[1])


def _find_drifting_channels(cycles: np.ndarray) -> np.ndarray:
    """Return the mask of the channels whose range is dominated by a monotonic trend of the cycle means."""
    means = cycles.mean(axis=1)
    range_of_means = np.ptp(means, axis=0)
    is_dominant = range_of_means > 0.8 * np.ptp(cycles, axis=(0, 1)) + 1e-12
    is_monotonic = np.abs(means[-1] - means[0]) > 0.9 * range_of_means
    return is_dominant & is_monotonic
