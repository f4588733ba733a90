"""Applying a change of coordinates to a training problem, and undoing it on the result."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from koopman_ros.errors import KoopmanError
from koopman_ros.models.coordinates import CoordinateChange
from koopman_ros.models.dynamics import Dynamics
from koopman_ros.models.expressions import Opcode, Program
from koopman_ros.models.normalizer import Normalizer
from koopman_ros.models.transformed_dynamics import TransformedDynamics
from koopman_ros.training.core.normalization import (
    compute_circular_moments,
    compute_moments,
    compute_rms_change,
)
from koopman_ros.training.core.splitting import DataSplit
from koopman_ros.training.core.windows import EpisodeArray
from koopman_ros.training.engine.model_selection import BestCandidate
from koopman_ros.training.engine.problem import TrainingProblem
from koopman_ros.training.structure.detection import Structure

# A user's observable is no output. Divided by this many standard deviations, it counts little in a loss.
OBSERVABLE_SCALE = 10.0
ROUNDING_PERTURBATION = 1e-13  # relative


@dataclass(frozen=True)
class FeatureSpace:
    """The fields of a `TransformedDynamics` that are fixed before its inner dynamics are trained."""

    coordinates: CoordinateChange
    state_normalizer: Normalizer
    feature_normalizer: Normalizer

    @classmethod
    def from_structure(cls, structure: Structure, normalizer: Normalizer, split: DataSplit) -> Self:
        """Adapt the anchors of `normalizer` to `structure`, and normalize the features on `split`."""
        state_normalizer = _adapt_anchors(normalizer, structure, split)
        feature_normalizer = _create_feature_normalizer(structure, state_normalizer, split.training)
        return cls(structure.coordinates, state_normalizer, feature_normalizer)

    def transform_split(self, split: DataSplit) -> DataSplit:
        """Return `split` with features in place of the states."""
        transform_rows = partial(_transform_rows, self.coordinates)
        return replace(
            split,
            max_history=max(1, split.max_history - self.coordinates.lag),
            training=transform_rows(split.training),
            validation=transform_rows(split.validation),
            all_rows=transform_rows(split.all_rows) if split.all_rows else None,
            shard=transform_rows(split.shard) if split.shard else None,
        )

    def project_features(self, features: np.ndarray) -> np.ndarray:
        """Return `features` (..., features) with the observables recomputed, if the rest give the states."""
        if len(self.coordinates.recurrent_indices):
            return features
        states = self.coordinates.inverse.evaluate_rows(features, features)
        return self.coordinates.forward.evaluate_rows(states, states)

    def restore_problem(self, feature_problem: TrainingProblem, split: DataSplit) -> TrainingProblem:
        """Return the problem of fitting the states of `split`, with the settings of `feature_problem`."""
        split = replace(split, max_history=max(split.max_history, 1 + self.coordinates.lag))
        return TrainingProblem.from_split(
            feature_problem.settings, split, self.state_normalizer, feature_problem.process_group
        )

    def wrap_dynamics(self, inner: Dynamics) -> TransformedDynamics:
        """Return the dynamics of the states, given those of the features."""
        return TransformedDynamics(inner, self.coordinates, self.state_normalizer, self.feature_normalizer)

    def wrap_candidate(self, candidate: BestCandidate, feature_problem: TrainingProblem) -> BestCandidate:
        """Return `candidate`, which was fitted to `feature_problem`, as a candidate for the states."""

        def refit_dynamics(full_problem: TrainingProblem, deadline: float) -> Dynamics:
            assert candidate.refit
            full_feature_problem = feature_problem.replace_rows(
                _transform_rows(self.coordinates, full_problem.rows)
            )
            return self.wrap_dynamics(candidate.refit(full_feature_problem, deadline))

        refit = refit_dynamics if candidate.refit else None
        return replace(candidate, dynamics=self.wrap_dynamics(candidate.dynamics), refit=refit)


def _transform_rows(coordinates: CoordinateChange, rows: EpisodeArray) -> EpisodeArray:
    """Return the features of `rows`. Each episode loses its first `coordinates.lag` rows."""
    indices = rows.find_window_indices(1 + coordinates.lag, 0)
    features = coordinates.forward.evaluate_rows(rows.states[indices], rows.states[indices - coordinates.lag])
    if not np.isfinite(features).all():
        raise KoopmanError("an observable is not finite on every row of the data; change 'observables'")
    lengths = rows.lengths - coordinates.lag
    return EpisodeArray(features, rows.inputs[indices], lengths[lengths > 0])


def _adapt_anchors(normalizer: Normalizer, structure: Structure, split: DataSplit) -> Normalizer:
    """Return a normalizer with exactly those anchors that leave the features unchanged."""
    coordinates = structure.coordinates
    is_constant = normalizer.scale == 0
    # An observable reads these states in absolute terms, so they have no anchor.
    fixed_indices = Program.compile(structure.observables).list_columns(Opcode.CURRENT)
    # A velocity's value matters to the coordinate that is integrated from it.
    absolute_indices = [*structure.angle_periods, *coordinates.recurrent_indices]
    is_drifting = np.zeros_like(is_constant)
    is_drifting[normalizer.drifting_indices] = True
    is_drifting[absolute_indices] = False
    if structure.pose:
        is_drifting[list(structure.pose.position_indices)] = True
    is_drifting[fixed_indices] = False
    drifting_indices = np.flatnonzero(is_drifting | is_constant)
    scale = normalizer.scale.copy()
    scale[normalizer.drifting_indices] = normalizer.std[normalizer.drifting_indices]
    scale[drifting_indices] = compute_rms_change(split.training, split.horizon)[drifting_indices]
    scale = np.where(scale > 0, scale, normalizer.std) * ~is_constant

    periods = dict(zip(normalizer.angle_indices.tolist(), normalizer.angle_periods.tolist(), strict=True))
    periods |= structure.angle_periods
    angle_indices = np.setdiff1d(list(periods), fixed_indices).astype(int)
    angle_periods = np.array([periods[index] for index in angle_indices])
    mean = normalizer.mean.copy()
    angles = split.training.states[:, angle_indices]
    mean[angle_indices], scale[angle_indices] = compute_circular_moments(angles, angle_periods)

    quaternion_indices = normalizer.quaternion_indices
    reference_quaternions = normalizer.reference_quaternions
    heading_indices = structure.pose.heading.indices if structure.pose and structure.pose.heading else ()
    if len(heading_indices) == 4 and heading_indices[0] not in quaternion_indices:
        quaternion_indices = np.vstack([quaternion_indices, heading_indices])
        reference_quaternions = np.vstack([reference_quaternions, [1.0, 0.0, 0.0, 0.0]])  # w comes first
    is_free_quaternion = ~np.isin(quaternion_indices, fixed_indices).any(axis=1)
    return replace(
        normalizer,
        mean=mean,
        scale=scale,
        drifting_indices=drifting_indices,
        angle_indices=angle_indices,
        angle_periods=angle_periods,
        quaternion_indices=quaternion_indices[is_free_quaternion],
        reference_quaternions=reference_quaternions[is_free_quaternion],
    )


def _create_feature_normalizer(
    structure: Structure, normalizer: Normalizer, rows: EpisodeArray
) -> Normalizer:
    """Copy the entries of the features that are states, and standardize the others on `rows`."""
    coordinates = structure.coordinates
    features = _transform_rows(coordinates, rows).states
    columns = np.full(len(normalizer.mean), -1)  # of each state among the features
    for state_index, column in enumerate(coordinates.inverse.source_columns):
        columns[state_index] = -1 if column is None else column
    is_kept = columns >= 0
    mean, std = compute_moments(features)
    # A feature that is zero but for rounding, such as a lateral velocity, must not be scaled up.
    perturbation = ROUNDING_PERTURBATION * np.random.default_rng(0).uniform(-1, 1, rows.states.shape)
    perturbed = _transform_rows(coordinates, replace(rows, states=rows.states * (1 + perturbation))).states
    std[std < (perturbed - features).std(axis=0)] = 0
    std[np.isin(coordinates.feature_expressions, structure.observables)] *= OBSERVABLE_SCALE
    scale = std.copy()
    for feature_values, state_values in (
        (mean, normalizer.mean),
        (std, normalizer.std),
        (scale, normalizer.scale),
    ):
        feature_values[columns[is_kept]] = state_values[is_kept]
    is_kept_angle = is_kept[normalizer.angle_indices]
    is_kept_quaternion = is_kept[normalizer.quaternion_indices].all(axis=1)
    drifting_columns = columns[normalizer.drifting_indices]
    return replace(
        normalizer,
        mean=mean,
        scale=scale,
        std=std,
        drifting_indices=drifting_columns[drifting_columns >= 0],
        angle_indices=columns[normalizer.angle_indices[is_kept_angle]],
        angle_periods=normalizer.angle_periods[is_kept_angle],
        quaternion_indices=columns[normalizer.quaternion_indices[is_kept_quaternion]],
        reference_quaternions=normalizer.reference_quaternions[is_kept_quaternion],
    )
