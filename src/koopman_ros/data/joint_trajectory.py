"""The joint command that a sequence of JointTrajectory messages specifies at each time.

The rules are those of ros2_control's `joint_trajectory_controller` with its default parameters.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyder

from koopman_ros.data.plans import JOINT_TRAJECTORY_TYPE
from koopman_ros.errors import KoopmanError
from koopman_ros.messages.deserialization import deserialize_payload

DERIVATIVE_COUNT = 3  # position, velocity and acceleration
_POINT_ARRAYS = ("positions", "velocities", "accelerations")


@dataclass(frozen=True)
class JointTrajectory:
    """The content of a valid message.

    Attributes:
        joint_names: The joints.
        stamp_ns: The start time. Zero means on receipt.
        offsets_ns: The `time_from_start` of each point, (points,).
        values: The positions, then the derivatives that every point has, (points, 1 to 3, joints).
    """

    joint_names: list[str]
    stamp_ns: int
    offsets_ns: np.ndarray
    values: np.ndarray


def convert_time_to_ns(time: object) -> int:
    """Return a builtin_interfaces Time or Duration in nanoseconds."""
    return int(time.sec) * 10**9 + int(time.nanosec)  # type: ignore[attr-defined]


def decode_trajectory(payload: bytes) -> JointTrajectory:
    """Deserialize a trajectory_msgs/JointTrajectory.

    Raises:
        KoopmanError: If `payload` is malformed, or `joint_trajectory_controller` would reject its points.
    """
    message: Any = deserialize_payload(payload, JOINT_TRAJECTORY_TYPE)
    joint_count = len(message.joint_names)
    if not message.points or not joint_count or len(set(message.joint_names)) < joint_count:
        raise KoopmanError("the trajectory needs at least one point, and distinct `joint_names`")
    arrays: list[list[np.ndarray]] = []
    for name in _POINT_ARRAYS:
        rows = [getattr(point, name) for point in message.points]
        lengths = set(map(len, rows))
        if not lengths <= ({0, joint_count} if arrays else {joint_count}):
            raise KoopmanError(f"each point of the trajectory needs {joint_count} `{name}`, one per joint")
        if 0 in lengths:
            break
        arrays.append(rows)
    values = np.array(arrays, float).swapaxes(0, 1)
    if not np.isfinite(values).all():
        raise KoopmanError("the trajectory contains NaN or infinity")
    offsets_ns = np.array([convert_time_to_ns(point.time_from_start) for point in message.points])
    if (np.diff(offsets_ns) <= 0).any():
        raise KoopmanError("the trajectory's `time_from_start` must strictly increase")
    return JointTrajectory(message.joint_names, convert_time_to_ns(message.header.stamp), offsets_ns, values)


@dataclass(frozen=True)
class _Spline:
    """A Hermite spline: linear for positions, cubic with velocities, and quintic with accelerations."""

    joint_names: list[str]
    activation_ns: int  # from this time on it replaces earlier splines; not before the first knot
    knots_ns: np.ndarray  # (knots,)
    values: np.ndarray  # (knots, 1 to 3, joints)

    def evaluate(self, times_ns: np.ndarray) -> np.ndarray:
        """Return the position and two derivatives, (times, 3, joints). The last knot is held."""
        order = self.values.shape[1]
        result = np.zeros((len(times_ns), DERIVATIVE_COUNT, len(self.joint_names)))
        result[:, :order] = self.values[-1]
        is_moving = times_ns < self.knots_ns[-1]
        if not is_moving.any():
            return result
        segments = self.knots_ns.searchsorted(times_ns[is_moving], "right") - 1
        durations_ns = self.knots_ns[segments + 1] - self.knots_ns[segments]
        fractions = (times_ns[is_moving] - self.knots_ns[segments]) / durations_ns
        scales = (durations_ns[:, None, None] / 1e9) ** np.arange(DERIVATIVE_COUNT)[:, None]
        boundary_values = np.hstack([self.values[segments + end] * scales[:, :order] for end in (0, 1)])
        weights = np.tensordot(fractions[:, None] ** np.arange(2 * order), _get_hermite_basis(order), 1)
        result[is_moving] = weights @ boundary_values / scales
        return result


@cache
def _get_hermite_basis(order: int) -> np.ndarray:
    """Return the Hermite basis polynomials on [0, 1], as (powers, 3 derivatives, 2 * `order` conditions)."""
    identity = np.eye(2 * order)
    derivatives = np.zeros((2 * order, DERIVATIVE_COUNT, 2 * order))
    for count in range(DERIVATIVE_COUNT):
        coefficients = polyder(identity, count)
        derivatives[: len(coefficients), count] = coefficients
    conditions = np.vstack([derivatives[0, :order], derivatives[:, :order].sum(axis=0)])
    return derivatives @ np.linalg.inv(conditions)


class TrajectoryInterpolator:
    """Evaluates the newest trajectory of each joint.

    A trajectory starts at its stamp, and a joint that it omits continues its earlier trajectory.
    """

    def __init__(self) -> None:
        self._splines: list[_Spline] = []

    def add_trajectory(
        self,
        trajectory: JointTrajectory,
        now_ns: int,
        current_states: Mapping[str, np.ndarray],
        is_blended: bool = True,
    ) -> None:
        """Replace the command of the joints in `trajectory`, which was received at `now_ns`.

        Args:
            trajectory: The message.
            now_ns: Its receive time, on the clock of its stamp.
            current_states: The position, velocity and acceleration (3,) of each of its joints. The segment
                before the first point starts there, unless it continues an earlier trajectory.
            is_blended: Whether an earlier trajectory continues until the stamp, and starts that segment.

        Raises:
            KoopmanError: If the trajectory ended before `now_ns`.
        """
        joint_names = trajectory.joint_names
        start_ns = trajectory.stamp_ns or now_ns
        knots_ns = start_ns + trajectory.offsets_ns
        if knots_ns[-1] < now_ns:
            raise KoopmanError(
                f"the trajectory ended {(now_ns - knots_ns[-1]) / 1e9:.3g} s ago; "
                "stamp it on the clock of the measurements, or with zero"
            )
        initial_state = np.column_stack([current_states[name] for name in joint_names])
        activation_ns = now_ns
        if is_blended and self._splines:
            activation_ns = max(now_ns, start_ns)
            earlier_state = self.sample(np.array([activation_ns]), joint_names)[0]
            initial_state = np.where(np.isnan(earlier_state), initial_state, earlier_state)
        values = trajectory.values
        if knots_ns[0] > activation_ns:
            knots_ns = np.append(activation_ns, knots_ns)
            values = np.vstack([initial_state[None, : values.shape[1]], values])
        self._splines.append(_Spline(joint_names, activation_ns, knots_ns, values))
        self._discard_replaced_splines(now_ns)

    def sample(self, times_ns: np.ndarray, joint_names: Sequence[str]) -> np.ndarray:
        """Return the position and two derivatives, (times, 3, joints). They are NaN without a command."""
        result = np.full((len(times_ns), DERIVATIVE_COUNT, len(joint_names)), np.nan)
        for spline in self._splines:
            rows = np.flatnonzero(times_ns >= spline.activation_ns)
            values = spline.evaluate(times_ns[rows])
            for column, name in enumerate(joint_names):
                if name in spline.joint_names:
                    result[rows, :, column] = values[:, :, spline.joint_names.index(name)]
        return result

    def _discard_replaced_splines(self, now_ns: int) -> None:
        replaced_joints: set[str] = set()
        retained = []
        for spline in reversed(self._splines):
            if not replaced_joints.issuperset(spline.joint_names):
                retained.append(spline)
            if spline.activation_ns <= now_ns:
                replaced_joints.update(spline.joint_names)
        self._splines = retained[::-1]


class JointMeasurement(NamedTuple):
    """One JointState message."""

    stamp_ns: int
    received_ns: int
    values: np.ndarray  # the positions, then the velocities; NaN where absent


class TrajectoryControllerModel(TrajectoryInterpolator):
    """The command of a `joint_trajectory_controller` of `joint_names`, given the messages around it."""

    def __init__(self, joint_names: Sequence[str]) -> None:
        super().__init__()
        self._joint_names = joint_names
        self._is_blended = False

    def receive_trajectory(
        self, trajectory: JointTrajectory, received_ns: int, before: JointMeasurement, after: JointMeasurement
    ) -> None:
        """Add a trajectory that arrived between two measurements, which map its time to their stamp clock.

        Raises:
            KoopmanError: If the trajectory has already ended.
        """
        delays_ns = [before.received_ns - received_ns, after.received_ns - received_ns]
        now_ns = before.stamp_ns + round(
            float(np.interp(0, delays_ns, [0, after.stamp_ns - before.stamp_ns]))
        )
        measured = np.pad(np.nan_to_num(before.values).reshape(2, -1), ((0, 1), (0, 0)))
        current_states = dict.fromkeys(trajectory.joint_names, np.zeros(DERIVATIVE_COUNT))
        current_states |= zip(self._joint_names, measured.T, strict=True)
        self.add_trajectory(trajectory, now_ns, current_states, self._is_blended)
        # Upstream blends into a trajectory of several points, counting the one that blending inserts.
        self._is_blended = len(trajectory.offsets_ns) > 1 or (
            self._is_blended and trajectory.offsets_ns[0] > 0
        )


def create_joint_columns(joint_names: Sequence[str]) -> dict[str, int]:
    """Return the column of each JointState field in `JointMeasurement.values`."""
    fields = [f"{array}.{name}" for array in ("position", "velocity") for name in joint_names]
    return {field: column for column, field in enumerate(fields)}
