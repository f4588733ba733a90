"""Statistics of the sensors in the training logs, from which `MeasurementMonitor` derives its thresholds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from koopman_ros.type_aliases import JsonObject

MIN_DEADBAND = 0.25  # fraction of an input's logged range
MAX_DEADBAND = 0.5
MIN_FROZEN_ROWS = 10
TREND_FRACTION = 0.5  # a sensor drifts if a cubic in time explains this fraction of its variance
STANDARD_DEVIATIONS_PER_RANGE = 6.0

# Field name -> key in the controller file.
_STORED_KEYS = {
    "low": "low",
    "high": "high",
    "max_step": "max_step",
    "resolution": "resolution",
    "is_drifting": "is_drifting",
    "deadband": "deadband",
    "frozen_row_count": "frozen_rows",
}


class SensorMoments(NamedTuple):
    """The moments of each sensor in the logs. Every array is (sensors,)."""

    mean: np.ndarray
    std: np.ndarray  # zero if unknown
    is_drifting: np.ndarray


@dataclass(frozen=True)
class LogStatistics:
    """Ranges and step sizes, in the units of the data. A sensor with `low == high` is not monitored."""

    low: np.ndarray  # (sensors,)
    high: np.ndarray  # (sensors,)
    max_step: np.ndarray  # (sensors,) the largest change between two rows
    resolution: np.ndarray  # (sensors,) the smallest nonzero change
    is_drifting: np.ndarray  # (sensors,) whether the range is unbounded, as for odometry or a wheel angle
    deadband: np.ndarray  # (inputs,) the largest change of command that may cause no change of state
    frozen_row_count: np.ndarray  # () constant rows after a larger change, at which states count as frozen

    def extend_ranges(self, measurements: np.ndarray) -> Self:
        """Return a copy whose ranges and steps also cover `measurements` (rows, sensors)."""
        steps = np.abs(np.diff(measurements, axis=0))
        return replace(
            self,
            low=np.minimum(self.low, measurements.min(axis=0)),
            high=np.maximum(self.high, measurements.max(axis=0)),
            max_step=np.maximum(self.max_step, steps.max(axis=0, initial=0)),
        )

    def to_json(self) -> JsonObject:
        """Return the fields under their keys in the controller file."""
        return {key: getattr(self, name).tolist() for name, key in _STORED_KEYS.items()}

    @classmethod
    def from_json(cls, values: JsonObject) -> Self:
        """Invert `to_json`."""
        return cls(**{name: np.array(values[key]) for name, key in _STORED_KEYS.items()})

    @classmethod
    def from_moments(cls, moments: SensorMoments, input_limits: np.ndarray) -> Self:
        """Estimate the statistics from `moments` and `input_limits` (2, inputs), for a format 1 file."""
        half_range = STANDARD_DEVIATIONS_PER_RANGE / 2 * moments.std
        return cls(
            low=moments.mean - half_range,
            high=moments.mean + half_range,
            max_step=moments.std,
            resolution=moments.std / 100,
            is_drifting=moments.is_drifting,
            deadband=MIN_DEADBAND * (input_limits[1] - input_limits[0]),
            frozen_row_count=np.array(MIN_FROZEN_ROWS),
        )


def compute_log_statistics(
    measurements: Sequence[np.ndarray], commands: Sequence[np.ndarray], state_count: int
) -> LogStatistics:
    """Compute the statistics of logged episodes.

    Args:
        measurements: One (rows, sensors) array per episode. The first `state_count` columns are states.
        commands: One (rows, inputs) array per episode.
        state_count: The number of sensors that are not disturbances.
    """
    max_step = np.zeros(measurements[0].shape[1])
    resolution = np.full(len(max_step), np.inf)
    stationary_segments = []  # the commands of each interval in which no state changed
    for values, episode_commands in zip(measurements, commands, strict=True):
        steps = np.abs(np.diff(values, axis=0))
        max_step = np.maximum(max_step, steps.max(axis=0, initial=0))
        resolution = np.minimum(resolution, steps.min(axis=0, where=steps > 0, initial=np.inf))
        starts = np.flatnonzero(np.append(True, steps[:, :state_count].any(axis=1)))
        stops = np.append(starts[1:], len(values))
        is_long = stops - starts >= MIN_FROZEN_ROWS // 2
        for start, stop in zip(starts[is_long], stops[is_long], strict=True):
            stationary_segments.append(episode_commands[start:stop])

    max_command = np.max([values.max(axis=0) for values in commands], axis=0)
    min_command = np.min([values.min(axis=0) for values in commands], axis=0)
    input_range = max_command - min_command
    deadband = MIN_DEADBAND * input_range
    for segment in stationary_segments:  # caused by static friction or a coarse encoder
        deadband = np.maximum(deadband, 1.5 * np.ptp(segment, axis=0))
    deadband = np.minimum(deadband, MAX_DEADBAND * input_range)
    dead_times = [
        (np.abs(segment - segment[0]) > deadband).any(axis=1).sum() for segment in stationary_segments
    ]
    # The median is robust to an interval in which the motors were off.
    dead_time = np.median([row_count for row_count in dead_times if row_count] or [0])
    return LogStatistics(
        low=np.min([values.min(axis=0) for values in measurements], axis=0),
        high=np.max([values.max(axis=0) for values in measurements], axis=0),
        max_step=max_step,
        resolution=np.minimum(resolution, max_step),
        is_drifting=_find_drifting_sensors(measurements),
        deadband=deadband,
        frozen_row_count=np.array(max(MIN_FROZEN_ROWS, int(2 * dead_time))),
    )


def _find_drifting_sensors(measurements: Sequence[np.ndarray]) -> np.ndarray:
    """Return the mask of the sensors whose cubic trend exceeds `TREND_FRACTION` of the variance."""
    trend_variance = np.zeros(measurements[0].shape[1])
    total_variance = np.zeros(len(trend_variance))
    for values in measurements:
        centred = values - values.mean(axis=0)
        cubic_basis = np.linalg.qr(np.vander(np.linspace(-1, 1, len(values)), 4))[0]
        trend_variance += ((cubic_basis.T @ centred) ** 2).sum(axis=0)
        total_variance += (centred**2).sum(axis=0)
    return trend_variance > TREND_FRACTION * total_variance
