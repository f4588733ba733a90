"""Resolving the settings `angles`, `pose` and `observables` to a change of coordinates."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from koopman_ros.data.schema import ChannelSchema
from koopman_ros.errors import KoopmanError, format_names, format_suggestion
from koopman_ros.models.coordinates import CoordinateChange
from koopman_ros.models.normalizer import Normalizer
from koopman_ros.training.core.settings import PoseSettings, TrainSettings
from koopman_ros.training.core.splitting import DataSplit
from koopman_ros.training.structure.angles import find_periodic_states, find_wrap_periods
from koopman_ros.training.structure.expressions import CoordinateBuilder
from koopman_ros.training.structure.observables import expand_observables
from koopman_ros.training.structure.poses import (
    Pose,
    compute_frame_residuals,
    find_pose,
    find_redundant_headings,
    list_headings,
)
from koopman_ros.training.structure.regression import Transitions
from koopman_ros.training.structure.velocities import VelocityFitter
from koopman_ros.type_aliases import JsonObject

MAX_DETECTION_CHANNEL_COUNT = 128  # with more, structure must be given in the settings
# Each of these asks for a form of model that integrating a pose would not keep.
PLAIN_COORDINATE_SETTINGS = ("order", "for_control", "linear_decoder", "continuous")


@dataclass(frozen=True)
class Structure:
    """A change of coordinates, and what it consists of.

    Attributes:
        coordinates: The maps between states and features.
        pose: The pose, if there is one.
        angle_indices: The states whose sine and cosine are features.
        wrapped_indices: The other states that jump by full turns, and are integrated from their changes.
        angle_periods: The full turn of each of those states and of a heading angle, by its index.
        observables: The expressions that the setting `observables` stands for.
    """

    coordinates: CoordinateChange
    pose: Pose | None
    angle_indices: list[int]
    wrapped_indices: list[int]
    angle_periods: dict[int, float]
    observables: list[str]

    def to_settings(self, names: Sequence[str]) -> JsonObject:
        """Return the settings `angles` and `pose` that give this structure, for the states `names`."""
        settings: JsonObject = {"angles": [names[index] for index in self.angle_indices], "pose": False}
        if self.pose:
            heading = names[self.pose.heading.indices[0]] if self.pose.heading else None
            settings["pose"] = {
                "position": [names[index] for index in self.pose.position_indices],
                "heading": heading,
            }
        return settings

    def describe_parts(self, names: Sequence[str]) -> list[str]:
        """Return a sentence for each part, for the states `names`."""
        frame = "in the robot's own frame" if self.pose and self.pose.heading else "that is the same anywhere"
        parts = {
            f"A pose, integrated from motion {frame}": self.pose.indices if self.pose else [],
            "Angles, which enter by their sine and cosine": self.angle_indices,
            "Wrapped angles, which a forecast continues without a jump": self.wrapped_indices,
        }
        sentences = [
            f"{description}: {format_names([names[index] for index in indices])}."
            for description, indices in parts.items()
            if indices
        ]
        if self.observables:
            sentences.append(f"Lifted by {len(self.observables)} observables.")
        return sentences


def find_structure(
    settings: TrainSettings, schema: ChannelSchema, split: DataSplit, normalizer: Normalizer, detect: bool
) -> Structure | None:
    """Return the structure that `settings` give or that the training rows show, or None if there is none.

    Args:
        settings: The user's settings.
        schema: The channels.
        split: The rows.
        normalizer: Says which states are known to be angles, and which are constant.
        detect: Whether a setting that is "auto" is resolved from the data, and not to nothing.

    Raises:
        KoopmanError: If a setting names an unknown state, or an observable is invalid.
    """
    names = schema.state_names
    rows = split.training
    detect &= len(names) + len(schema.input_names) <= MAX_DETECTION_CHANNEL_COUNT
    detect &= not any(getattr(settings, name) for name in PLAIN_COORDINATE_SETTINGS)
    given_angles = [] if settings.angles == "auto" else _find_indices("angles", settings.angles, names)
    if not (detect or given_angles or settings.observables or isinstance(settings.pose, PoseSettings)):
        return None
    wrap_periods = find_wrap_periods(rows)
    periods = wrap_periods.copy()
    periods[normalizer.angle_indices] = normalizer.angle_periods
    transitions = Transitions.from_rows(rows, wrap_periods)
    velocities = VelocityFitter(rows, split.horizon, normalizer)
    detect &= transitions.is_sufficient

    pose = None
    if isinstance(settings.pose, PoseSettings):
        pose = _resolve_pose(settings.pose, names, transitions, velocities, periods)
        _check_pose_varies(pose, names, normalizer)
    elif detect and settings.pose == "auto":
        pose = find_pose(names, transitions, velocities, periods)
    is_outside_pose = ~np.isin(np.arange(len(names)), pose.indices if pose else [])
    if not is_outside_pose[given_angles].all():
        raise KoopmanError(
            "a state is in both 'angles' and the pose; remove it from one, or set 'pose: false'"
        )

    full_turns = np.where(periods > 0, periods, 2 * math.pi)
    angle_indices = given_angles
    wrapped_indices = [index for index in given_angles if wrap_periods[index]]
    if detect and settings.angles == "auto":
        # A state that is not known to be an angle shows its period only if it completes a turn.
        has_range = np.ptp(rows.states, axis=0) > np.where(periods > 0, full_turns / 2, full_turns)
        candidate_indices = np.flatnonzero(has_range & is_outside_pose).tolist()
        angle_indices = find_periodic_states(
            transitions, {index: full_turns[index] for index in candidate_indices}
        )
        wrapped_indices = np.flatnonzero((wrap_periods > 0) & is_outside_pose).tolist()
    observables = expand_observables(settings.observables, names, rows.states, normalizer)
    if not (pose or angle_indices or wrapped_indices or observables):
        return None

    angle_periods = {index: float(full_turns[index]) for index in [*angle_indices, *wrapped_indices]}
    # A drifting state, such as a wheel's angle, can fit a displacement in the log and nowhere else.
    world_velocity = velocities.find_world_velocity(pose.position_indices[:2]) if pose else ()
    drifting_indices = [index for index in normalizer.drifting_indices if index not in world_velocity]
    redundant_headings = []
    if pose and pose.heading:
        redundant_headings = find_redundant_headings(names, pose.heading, velocities.windows)
    non_velocity_indices = [*np.flatnonzero(~is_outside_pose), *angle_periods, *drifting_indices]
    non_velocity_indices += [index for heading in redundant_headings for index in heading.indices]
    builder = CoordinateBuilder(velocities, non_velocity_indices)
    if pose:
        builder.add_pose(pose)
    for heading in redundant_headings:
        builder.integrate_heading(heading)
    for index in angle_indices:
        builder.add_angle(index, angle_periods[index])
    for index in wrapped_indices:
        builder.integrate_state(index, angle_periods[index])
    for expression in observables:
        builder.add_observable(expression)
    if pose and pose.heading and len(pose.heading.indices) == 1:
        angle_periods[pose.heading.indices[0]] = 2 * math.pi / abs(pose.heading.radians_per_unit)
    return Structure(builder.build(), pose, angle_indices, wrapped_indices, angle_periods, observables)


def _resolve_pose(
    settings: PoseSettings,
    names: Sequence[str],
    transitions: Transitions,
    velocities: VelocityFitter,
    periods: np.ndarray,
) -> Pose:
    """Return the pose that `settings` name. The data decide the unit and the sign of a heading angle."""
    position = tuple(_find_indices("pose.position", settings.position, names))
    if settings.heading is None:
        return Pose(position)
    (index,) = _find_indices("pose.heading", [settings.heading], names)
    headings = [heading for heading in list_headings(names, periods) if index in heading.indices]
    ratios = compute_frame_residuals(
        transitions, position[:2], velocities.find_world_velocity(position[:2]), headings
    )
    # The first is in radians and counterclockwise, which only clear evidence overrules.
    return Pose(position, headings[ratios.argmin() if ratios.min() < 0.5 * ratios[0] else 0])


def _check_pose_varies(pose: Pose, names: Sequence[str], normalizer: Normalizer) -> None:
    """Raise if the heading, or x or y beside a heading, is constant: a model holds a constant state."""
    if pose.heading is None:
        return
    for index in [*pose.position_indices[:2], *pose.heading.indices[:2]]:
        if not normalizer.scale[index]:
            raise KoopmanError(
                f"setting 'pose' has '{names[index]}', which is constant in the training data; "
                "omit 'pose.heading', or record a log in which the robot turns"
            )


def _find_indices(setting_name: str, selected_names: Sequence[str], names: Sequence[str]) -> list[int]:
    for name in selected_names:
        if name not in names:
            suggestion = format_suggestion(name, names)
            raise KoopmanError(f"setting '{setting_name}' has '{name}', which is not a state; {suggestion}")
    return [names.index(name) for name in dict.fromkeys(selected_names)]
