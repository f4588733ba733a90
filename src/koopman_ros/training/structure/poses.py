"""Finding a pose: a position and a heading on which a mobile robot's dynamics do not depend."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from koopman_ros.training.structure.regression import (
    SIGNIFICANT_RESIDUAL_RATIO,
    Transitions,
    compute_residual_variances,
)
from koopman_ros.training.structure.velocities import VelocityFitter

MAX_UNNAMED_STATE_COUNT = 40  # with more states, only channels that are named like a position are tried
MIN_HEADING_SPAN = 1.0  # [rad]
MAX_TURN_DIFFERENCE = 0.5  # relative, between two measurements of one heading; skidding wheels overstate it
# Of a position's variance. If the other channels leave less unexplained, it is tied to them, as an arm's is.
MIN_UNEXPLAINED_FRACTION = 0.25
# The name of an x coordinate, such as "x", "pos_x [m]", "px" or "/odom.pose.pose.position.x".
_POSITION_NAME = re.compile(r"(?i)^(?:.*(?:pos|position|translation)[._ ]?|p_?)?(x)(?:[ _]?[(\[]?m[)\]]?)?$")
# A word in the name of a point on a limb, whose position the joints determine.
_END_EFFECTOR_NAME = re.compile(
    r"(?i)(?<![a-z])(?:eef?|tcp|tool|(?:end)?effector|gripper|hand|foot)(?![a-z])"
)
_QUATERNION_NAME = re.compile(r"(?i)^.*(?:q|quat|quaternion|orientation|rotation)[._ ]?(w)$")


class Heading(NamedTuple):
    """The rotation about the vertical axis: an angle, or the twist of a quaternion.

    Attributes:
        indices: That of the angle, or those of the quaternion's w and z, and then of any x and y.
        radians_per_unit: Negative if the angle increases from the y axis towards the x axis.
    """

    indices: tuple[int, ...]
    radians_per_unit: float = 1.0

    def compute_angles(self, states: np.ndarray) -> np.ndarray:
        """Return the heading [rad], (...,), of `states` (..., states)."""
        if len(self.indices) == 1:
            return self.radians_per_unit * states[..., self.indices[0]]
        return 2 * np.arctan2(states[..., self.indices[1]], states[..., self.indices[0]])

    def compute_increments(self, windows: np.ndarray) -> np.ndarray:
        """Return the shortest changes [rad], (..., rows - 1), along `windows` (..., rows, states)."""
        return np.diff(np.unwrap(self.compute_angles(windows)))


@dataclass(frozen=True)
class Pose:
    """The indices of x, y and any z, and the heading if the dynamics are also invariant under rotation."""

    position_indices: tuple[int, ...]
    heading: Heading | None = None

    @property
    def indices(self) -> list[int]:
        """The indices of all states of the pose."""
        return [*self.position_indices, *(self.heading.indices if self.heading else ())]


def find_pose(
    names: Sequence[str], transitions: Transitions, velocities: VelocityFitter, periods: np.ndarray
) -> Pose | None:
    """Return the pose, if the data show one.

    Two neighboring or similarly named states are a position if their motion is explained far better in the
    frame of some heading than in the fixed frame. Without a heading, they must be named like a position and
    have velocities, and the other channels must not determine them. Either way, no other state may depend on
    them, and they must not be named like an end effector.

    Args:
        names: Of the states.
        transitions: Samples of one step.
        velocities: Finds the velocity of a coordinate.
        periods: The full turn of each state that is known to be an angle, and otherwise 0.
    """
    named_positions = list(_match_axis_names(names, _POSITION_NAME, "xyz"))
    neighbors = [(index, index + 1) for index in range(len(names) - 1)]
    headings = [
        heading
        for heading in list_headings(names, periods)
        if np.ptp(heading.compute_angles(transitions.states)) > MIN_HEADING_SPAN
    ]
    for position in [*named_positions, *(neighbors if len(names) <= MAX_UNNAMED_STATE_COUNT else [])]:
        plane = position[:2]
        is_named = position in named_positions
        if _END_EFFECTOR_NAME.search(names[plane[0]]):
            continue
        if not ((is_named or headings) and transitions.changes[:, plane].any(axis=0).all()):
            continue
        velocity_indices = velocities.find_world_velocity(plane)
        heading = _select_heading(transitions, plane, velocity_indices, headings)
        if not (heading or (is_named and velocity_indices and _is_independent(transitions, position))):
            continue
        for candidate in dict.fromkeys([position, plane]):
            if _is_translation_invariant(transitions, candidate, heading):
                return Pose(candidate, heading)
    return None


def find_redundant_headings(names: Sequence[str], heading: Heading, windows: np.ndarray) -> list[Heading]:
    """Return the other quaternions that turn with `heading`, such as an IMU's beside the odometry's.

    Args:
        names: Of the states.
        heading: That of the pose.
        windows: Samples of consecutive states, (windows, rows, states).
    """
    turns = heading.compute_increments(windows).sum(axis=1)
    max_difference = MAX_TURN_DIFFERENCE * np.linalg.norm(turns)
    return [
        other
        for other in _list_quaternions(names)
        if other != heading
        and np.linalg.norm(other.compute_increments(windows).sum(axis=1) - turns) < max_difference
    ]


def list_headings(names: Sequence[str], periods: np.ndarray) -> list[Heading]:
    """Return the quaternions and the states that could be a heading, the latter with each unit and sign."""
    headings = _list_quaternions(names)
    quaternion_indices = {index for heading in headings for index in heading.indices}
    for index, period in enumerate(periods.tolist()):
        if index not in quaternion_indices:
            units = [2 * math.pi / period] if period else [1.0, math.pi / 180]
            headings += [Heading((index,), sign * unit) for unit in units for sign in (1, -1)]
    return headings


def compute_frame_residuals(
    transitions: Transitions,
    plane: Sequence[int],
    velocity_indices: Sequence[int],
    headings: Sequence[Heading],
) -> np.ndarray:
    """Return the residual of the motion in the frame of each heading, relative to that in the fixed frame.

    The motion is the change of the position or, if that gives a smaller ratio, of its velocity.
    """
    regressors = transitions.list_regressors([*plane, *velocity_indices])[0]
    angles = [heading.compute_angles(transitions.states) for heading in headings]
    rotations = np.exp(-1j * np.column_stack([np.zeros(len(regressors)), *angles]))
    ratios = []
    for pair in filter(len, (plane, velocity_indices)):
        motions = (transitions.changes[:, list(pair)] @ [1, 1j])[:, None] * rotations
        variances = compute_residual_variances(regressors, motions.view(float)).reshape(-1, 2).sum(axis=1)
        ratios.append(variances[1:] / max(variances[0], 1e-300))
    return np.min(ratios, axis=0)


def _list_quaternions(names: Sequence[str]) -> list[Heading]:
    return [Heading(indices) for indices in _match_axis_names(names, _QUATERNION_NAME, "wzxy")]


def _select_heading(
    transitions: Transitions, plane: Sequence[int], velocity_indices: Sequence[int], headings: list[Heading]
) -> Heading | None:
    candidates = [heading for heading in headings if not set(heading.indices) & {*plane, *velocity_indices}]
    if not candidates:
        return None
    ratios = compute_frame_residuals(transitions, plane, velocity_indices, candidates)
    return candidates[ratios.argmin()] if ratios.min() < SIGNIFICANT_RESIDUAL_RATIO else None


def _is_independent(transitions: Transitions, position: Sequence[int]) -> bool:
    """Return whether x or y is far from an affine function of the other states and the inputs."""
    values = transitions.states[:, list(position[:2])]
    variances = compute_residual_variances(transitions.list_regressors(position)[0], values)
    return bool((variances > MIN_UNEXPLAINED_FRACTION * values.var(axis=0)).any())


def _is_translation_invariant(
    transitions: Transitions, position: Sequence[int], heading: Heading | None
) -> bool:
    """Return whether every state's change is explained nearly as well without `position`."""
    changes = transitions.changes
    if heading and len(heading.indices) > 1:  # a quaternion's change depends on the heading
        changes = np.delete(changes, heading.indices, axis=1)
    return all(
        (
            compute_residual_variances(with_position, changes)
            >= SIGNIFICANT_RESIDUAL_RATIO * compute_residual_variances(without_position, changes)
        ).all()
        for with_position, without_position in zip(
            transitions.list_regressors(), transitions.list_regressors(position), strict=True
        )
    )


def _match_axis_names(names: Sequence[str], pattern: re.Pattern[str], axes: str) -> Iterator[tuple[int, ...]]:
    """Yield the indices of each name that matches, and of those that have another of `axes` for its group 1.

    The first two of `axes` are required. The others are included if all of them exist.
    """
    indices = {name.lower(): index for index, name in enumerate(names)}
    for name in indices:
        if match := pattern.match(name):
            siblings = [name[: match.start(1)] + axis + name[match.end(1) :] for axis in axes]
            for group in (siblings, siblings[:2]):
                if all(sibling in indices for sibling in group):
                    yield tuple(indices[sibling] for sibling in group)
                    break
