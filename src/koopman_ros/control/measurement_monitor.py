"""Detects measurements that a controller must not act on: outliers, impossible values and frozen sensors."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from koopman_ros.control.log_statistics import LogStatistics
from koopman_ros.control.quantities import Quantity, get_quantity
from koopman_ros.control.wiring import JOINT_STATE, MessageField, Wiring
from koopman_ros.data.patterns import match_channels
from koopman_ros.data.schema import ChannelSchema
from koopman_ros.errors import KoopmanError, format_names, format_suggestion

RANGE_MARGIN = 20.0  # the plausible range extends the logged range by this multiple on each side
JUMP_FACTOR = 2.0  # the jump threshold, as a multiple of the largest logged or recent step
DISCONTINUITY_FACTOR = 10.0  # a position step above this multiple of the jump threshold is unphysical
RECENT_STEP_DECAY = 0.9  # per row
MAX_OUTLIER_ROWS = 2  # interpolation spreads one outlier over two rows
MOVING_FRACTION = 0.05  # of a velocity's logged range; a smaller value may be bias
MIN_STUCK_ROWS = 3


class CheckedMeasurement(NamedTuple):
    """The result of `MeasurementMonitor.check`."""

    values: np.ndarray  # (sensors,), with the last accepted value in place of each rejected one
    fault: str  # why the safe command is needed, or ""


class MeasurementMonitor:
    """Compares each row of measurements with the rows before it, and with the training logs.

    - A jump is replaced by the last accepted value for up to `MAX_OUTLIER_ROWS` rows. If it persists, it
      is accepted as an impact.
    - A value is impossible if it is far outside the logged range, or is a position that jumped out of it.
    - A joint is frozen if its position is constant while its velocity is not zero. All states are frozen
      if they are constant although the command has changed, or has been at its limit since they stopped
      abruptly. A plant at rest meets none of these conditions.

    Args:
        wiring: The controller's channels.
        statistics: The statistics of the training logs.
        mapping: {channel: "TOPIC.FIELD"}, for channels that come from another field than logged.
        sensor_ranges: {pattern: (low, high)}, which replace the plausible ranges derived from the logs.
        frozen_timeout: The time [s] for which the states may stay constant after a change of command. None
            derives it from the logs.

    Attributes:
        outlier_count: The number of rows in which a value was replaced.
    """

    def __init__(
        self,
        wiring: Wiring,
        statistics: LogStatistics,
        mapping: Mapping[str, str] | None = None,
        sensor_ranges: Mapping[str, tuple[float, float]] | None = None,
        frozen_timeout: float | None = None,
    ) -> None:
        self.outlier_count = 0
        self._sensor_names = np.array(wiring.sensor_names)
        self._dt = wiring.dt
        self._statistics = statistics
        self._state_count = len(wiring.schema.state_names)
        self._input_limits = np.array([wiring.low, wiring.high], float)
        # A servo input can stay at its limit while the plant is at rest. A force input normally cannot.
        self._is_force = np.array([name not in wiring.feedback_sensors for name in wiring.input_names])
        self._frozen_row_count = (
            frozen_timeout / wiring.dt if frozen_timeout else int(statistics.frozen_row_count)
        )
        fields = [wiring.get_message_field(name, mapping) for name in wiring.sensor_names]
        self._position_indices, self._velocity_indices = _pair_positions_with_velocities(fields).T
        self._derive_thresholds(wiring.schema, fields)
        for pattern, bounds in (sensor_ranges or {}).items():
            self._override_range(pattern, bounds, wiring.sensor_names)
        self.reset()

    def reset(self) -> None:
        """Discard the history. Call this after a discontinuity in the timestamps."""
        sensor_count = len(self._sensor_names)
        self._previous_measurement: np.ndarray | None = None
        self._accepted_values = np.full(sensor_count, np.nan)
        self._recent_step = np.zeros(sensor_count)
        self._rejected_row_counts = np.zeros(sensor_count, int)
        self._is_discontinuous = np.zeros(sensor_count, bool)  # in a jump that began with such a step
        self._stuck_row_counts = np.zeros(len(self._position_indices), int)
        self._stuck_distances = np.zeros(len(self._position_indices))
        self._initial_command: np.ndarray | None = None  # of the interval in which no state has changed
        self._has_stopped_abruptly = False
        self._unresponsive_row_count = 0

    def check(self, measurement: np.ndarray, last_command: np.ndarray) -> CheckedMeasurement:
        """Validate the next `measurement` (sensors,), given the command (inputs,) that acted before it."""
        step = (
            np.zeros(len(measurement))
            if self._previous_measurement is None
            else np.abs(measurement - self._previous_measurement)
        )
        is_impossible = self._filter_outliers(measurement, step)
        is_stuck = self._find_stuck_joints(measurement, step)
        is_unresponsive = self._detect_unresponsive_states(step[: self._state_count], last_command)
        self._previous_measurement = measurement.copy()

        fault = ""
        if is_impossible.any():
            impossible_names = format_names(self._sensor_names[is_impossible])
            fault = f"the measurement of {impossible_names} is outside its plausible range"
        elif is_stuck.any():
            frozen_names = format_names(self._sensor_names[self._position_indices[is_stuck]])
            fault = f"the measurement of {frozen_names} is frozen, while its velocity is not zero"
        elif is_unresponsive:
            fault = "the measurements are frozen, and do not respond to the command"
        return CheckedMeasurement(self._accepted_values.copy(), fault)

    def _derive_thresholds(self, schema: ChannelSchema, fields: Sequence[MessageField]) -> None:
        """Set each sensor's plausible range and jump thresholds from the log statistics."""
        statistics = self._statistics
        rules = schema.sampling.get("rules", {})
        is_flag = np.array([rules.get(name, {}).get("held", False) for name in schema.state_names])
        logged_range = statistics.high - statistics.low
        logged_range = np.where(logged_range > 0, logged_range, np.inf)
        logged_range[np.flatnonzero(is_flag)] = np.inf
        self._logged_range = logged_range
        self._logged_step = np.where(np.isfinite(logged_range), statistics.max_step, np.inf)

        is_unbounded = statistics.is_drifting | np.isin(self._sensor_names, schema.angle_names)
        margin = np.where(is_unbounded, np.inf, RANGE_MARGIN * logged_range)
        self._bounds = np.array([statistics.low - margin, statistics.high + margin])
        self._max_jump = np.where(is_unbounded, RANGE_MARGIN * logged_range, np.inf)

        is_position = np.array([get_quantity(field) is Quantity.POSITION for field in fields])
        quaternion_names = [name for group in schema.quaternion_names for name in group]
        self._is_continuous = is_position & ~is_unbounded & ~np.isin(self._sensor_names, quaternion_names)

    def _override_range(self, pattern: str, bounds: tuple[float, float], sensor_names: list[str]) -> None:
        """Make `bounds` the only plausibility check of the sensors that match `pattern`."""
        matches = match_channels(pattern, sensor_names)
        if not matches:
            suggestion = format_suggestion(pattern, sensor_names)
            raise KoopmanError(f"'{pattern}' in `sensor_ranges` matches no sensor; {suggestion}")
        is_selected = np.isin(sensor_names, matches)
        self._bounds[:, is_selected] = np.array(bounds)[:, None]
        self._max_jump[is_selected] = np.inf
        self._is_continuous[is_selected] = False

    def _filter_outliers(self, measurement: np.ndarray, step: np.ndarray) -> np.ndarray:
        """Update the accepted values, and return the mask of impossible ones."""
        deviation = np.abs(measurement - self._accepted_values)  # NaN until a value has been accepted
        threshold = JUMP_FACTOR * np.maximum(self._logged_step, self._recent_step)
        is_jump = deviation > threshold
        is_impossible = (measurement < self._bounds[0]) | (measurement > self._bounds[1])
        self._is_discontinuous |= self._is_continuous & (step > DISCONTINUITY_FACTOR * threshold)
        self._is_discontinuous &= is_jump
        if is_jump.any():
            excess = np.maximum(self._statistics.low - measurement, measurement - self._statistics.high)
            is_impossible |= self._is_discontinuous & (excess > self._logged_range)
            is_impossible |= deviation > self._max_jump
        is_rejected = is_impossible | (is_jump & (self._rejected_row_counts < MAX_OUTLIER_ROWS))
        self.outlier_count += bool(is_rejected.any())
        self._rejected_row_counts = (self._rejected_row_counts + 1) * is_rejected
        # The step from an outlier back to the signal must not raise the jump threshold.
        accepted_step = np.where(is_rejected, 0.0, np.fmin(step, deviation))
        self._recent_step = np.maximum(RECENT_STEP_DECAY * self._recent_step, accepted_step)
        self._accepted_values = np.where(is_rejected, self._accepted_values, measurement)
        return is_impossible

    def _find_stuck_joints(self, measurement: np.ndarray, step: np.ndarray) -> np.ndarray:
        """Return the mask (joints,) of the positions that are constant despite a nonzero velocity."""
        speed = np.abs(measurement[self._velocity_indices])
        is_constant = step[self._position_indices] == 0
        is_moving = speed > MOVING_FRACTION * self._logged_range[self._velocity_indices]
        self._stuck_row_counts = (self._stuck_row_counts + is_moving) * is_constant
        self._stuck_distances = (self._stuck_distances + is_moving * speed * self._dt) * is_constant
        exceeds_jump_threshold = (
            self._stuck_distances > JUMP_FACTOR * self._logged_step[self._position_indices]
        )
        return exceeds_jump_threshold & (self._stuck_row_counts >= MIN_STUCK_ROWS)

    def _detect_unresponsive_states(self, state_step: np.ndarray, command: np.ndarray) -> bool:
        """Return whether all states have been constant for too long under a command that should move them."""
        statistics = self._statistics
        if self._initial_command is None or state_step.any():
            # A plant that settles normally ends with a step near the sensor resolution.
            small_step = np.maximum(3 * statistics.resolution, 0.01 * self._logged_step)
            self._has_stopped_abruptly = bool((state_step > small_step[: self._state_count]).any())
            self._initial_command = command.copy()
            self._unresponsive_row_count = 0
            return False
        has_changed = np.abs(command - self._initial_command) > statistics.deadband
        is_at_limit = np.isclose(command, self._input_limits).any(axis=0) & (
            np.abs(command) > statistics.deadband
        )
        if has_changed.any() or (self._has_stopped_abruptly and (is_at_limit & self._is_force).any()):
            self._unresponsive_row_count += 1
        return self._unresponsive_row_count >= self._frozen_row_count


def _pair_positions_with_velocities(fields: Sequence[MessageField]) -> np.ndarray:
    """Return the indices into `fields` of each JointState position and its velocity, (joints, 2)."""
    indices = {
        (field.topic, field.path): index
        for index, field in enumerate(fields)
        if field.message_type == JOINT_STATE
    }
    pairs = []
    for (topic, path), position_index in indices.items():
        velocity_index = indices.get((topic, path.replace("position", "velocity", 1)))
        if path.startswith("position") and velocity_index is not None:
            pairs.append((position_index, velocity_index))
    return np.array(pairs, int).reshape(-1, 2)
