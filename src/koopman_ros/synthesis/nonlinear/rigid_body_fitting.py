"""Identifies a `RigidBodyDynamics` model from logs: finds the joints, their order, and then the chain."""

from itertools import cycle, permutations
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from koopman_ros.data.dataset import Dataset
from koopman_ros.models.model import Model
from koopman_ros.models.normalizer import Normalizer
from koopman_ros.models.rigid_body_dynamics import JointMap, RigidBodyDynamics
from koopman_ros.synthesis.nonlinear.angles import FULL_TURN
from koopman_ros.synthesis.nonlinear.chain_fitting import (
    ChainFit,
    TorqueSamples,
    fit_chain,
    get_geometry,
    sample_geometry,
)
from koopman_ros.synthesis.nonlinear.sparse_fitting import MAX_ROW_COUNT, fit_unanchored_normalizer
from koopman_ros.synthesis.windows import regress_affine, sample_windows

RIGID_BODY_KIND = "rigid_body"
SLOPE_TOLERANCE = 0.25  # of an angle's change over its velocity, relative to dt
SEARCH_ROW_COUNT = 250
START_COUNT = 4  # of random geometries, for each initial order of the joints
MAX_MOVE_DISTANCE = 2
MIN_COST_REDUCTION = 0.01  # that justifies another order
FINAL_WINDOW_COUNT = 1200
FINAL_WINDOW_ROWS = 4


class _OrderedFit(NamedTuple):
    order: np.ndarray  # (joints,), the joint of the samples at each position of the chain
    fit: ChainFit


def find_joints(data: Dataset) -> np.ndarray | None:
    """Return the indices (3, joints) in [states, inputs] of each joint's angle, velocity and torque.

    The result is None unless the channels are exactly these. Their names and their order are not used.
    """
    joint_count = len(data.input_names)
    if data.disturbance_names or not joint_count or len(data.state_names) != 2 * joint_count:
        return None
    states, inputs = sample_windows(data, 2, MAX_ROW_COUNT)
    if not (np.ptp(states[:, 0], axis=0).all() and np.ptp(inputs[:, 0], axis=0).all()):
        return None
    increments = states[:, 1] - states[:, 0]
    rate_slopes = regress_affine(states.mean(axis=1), increments / data.dt).slopes
    velocities, angles = np.nonzero(np.abs(rate_slopes - 1) < SLOPE_TOLERANCE)
    # A velocity's change can have a slope of 1 by chance, but an angle's change has no other cause.
    mismatches = (increments[:, angles] / data.dt - states.mean(axis=1)[:, velocities]).std(axis=0)
    best = np.argsort(mismatches / increments[:, angles].std(axis=0))[:joint_count]
    best = best[np.argsort(angles[best])]
    if len({*angles[best], *velocities[best]}) < 2 * joint_count:
        return None
    # The inverse mass matrix is positive definite, so no permutation has a larger product than its diagonal.
    gains = regress_affine(np.hstack([states[:, 0], inputs[:, 0]]), increments[:, velocities[best]]).slopes
    _, torques = linear_sum_assignment(np.log(np.abs(gains[-joint_count:].T).clip(1e-300)), maximize=True)
    return np.array([angles[best], velocities[best], 2 * joint_count + torques])


def fit_rigid_body_model(
    data: Dataset, joints: np.ndarray, periods: np.ndarray, detects_angles: bool
) -> Model:
    """Fit a serial chain of revolute joints.

    Args:
        data: The logs, with unwrapped angles [rad].
        joints: The result of `find_joints`.
        periods: The period of each state that is known to be an angle, and otherwise 0, (states,).
        detects_angles: Whether a joint that covers a turn gets a period too.

    Returns:
        The model. Its `settings["periods"]` includes the detected angles.
    """
    periods = periods.copy()
    if detects_angles:
        spans = np.ptp(sample_windows(data, 1, MAX_ROW_COUNT).states[:, 0], axis=0)
        periods[joints[0, spans[joints[0]] > FULL_TURN]] = FULL_TURN
    normalizer = fit_unanchored_normalizer(data)
    order, fit = _search_chain(_sample_torques(data, normalizer, joints, 1, SEARCH_ROW_COUNT))
    return _create_model(data, normalizer, joints.take(order, axis=1), fit.geometry, periods)


def refit_rigid_body_model(data: Dataset, model: Model) -> Model:
    """Fit a model to `data` alone, with the joint order of `model`, and its geometry as the initial value."""
    dynamics = model.dynamics
    assert isinstance(dynamics, RigidBodyDynamics)
    periods = np.array(model.settings["periods"])
    return _create_model(
        data, model.normalizer, dynamics.joints.indices, get_geometry(dynamics.chain), periods
    )


def _create_model(
    data: Dataset, normalizer: Normalizer, joints: np.ndarray, geometry: np.ndarray, periods: np.ndarray
) -> Model:
    samples = _sample_torques(data, normalizer, joints, FINAL_WINDOW_ROWS, FINAL_WINDOW_COUNT)
    scales = np.concatenate([normalizer.scale, normalizer.input_scale])[joints]
    origins = np.concatenate([normalizer.mean, normalizer.input_mean])[joints]
    origins[0] = 0
    dynamics = RigidBodyDynamics(fit_chain(samples, geometry).chain, JointMap(joints, scales, origins))
    return Model(RIGID_BODY_KIND, data.schema, normalizer, dynamics, {"periods": periods.tolist()})


def _sample_torques(
    data: Dataset, normalizer: Normalizer, joints: np.ndarray, row_count: int, window_count: int
) -> TorqueSamples:
    """Return windows of `row_count` samples, with the angles measured from their means."""
    states, inputs = sample_windows(data, row_count + 1, window_count)
    angles = (states - normalizer.mean)[:, :-1, joints[0]]
    velocities = states[..., joints[1]]
    motions = np.stack([angles, velocities[:, :-1], np.diff(velocities, axis=1)], axis=2)
    torques = inputs[:, :-1, joints[2] - states.shape[2]].mean(axis=1)
    return TorqueSamples(np.ascontiguousarray(motions), torques, float(data.dt))


def _search_chain(samples: TorqueSamples) -> _OrderedFit:
    """Start from the channels' order and from that of decreasing inertia, and then move single joints."""
    rng = np.random.default_rng(0)
    joint_count = samples.torques.shape[1]

    def fit_order(order: np.ndarray, geometries: list[np.ndarray]) -> _OrderedFit:
        fits = [fit_chain(samples.select_joints(order), geometry) for geometry in geometries]
        return _OrderedFit(order, min(fits, key=lambda fit: fit.cost))

    motions = samples.motions.reshape(len(samples.torques), -1)
    inertias = regress_affine(motions, samples.torques).slopes[-joint_count:].diagonal()
    starts = [
        fit_order(order, [sample_geometry(joint_count, rng) for _ in range(START_COUNT)])
        for order in np.unique([np.arange(joint_count), np.argsort(-inertias)], axis=0)
    ]
    best = min(starts, key=lambda start: start.fit.cost)
    moves = _list_moves(joint_count)
    remaining_count = len(moves)  # of the moves that have not been tried on `best`
    for move in cycle(moves):
        geometry = best.fit.geometry.copy()
        geometry[:joint_count] = geometry[move]
        trial = fit_order(best.order[move], [geometry, sample_geometry(joint_count, rng)])
        remaining_count -= 1
        if trial.fit.cost < best.fit.cost - MIN_COST_REDUCTION:
            best = trial
            remaining_count = len(moves)
        if not remaining_count:
            break
    return best


def _list_moves(joint_count: int) -> list[np.ndarray]:
    """Return the permutations that move one joint by at most `MAX_MOVE_DISTANCE` positions."""
    moves = set()
    for source, target in permutations(range(joint_count), 2):
        if abs(source - target) <= MAX_MOVE_DISTANCE:
            move = list(range(joint_count))
            move.insert(target, move.pop(source))
            moves.add(tuple(move))
    return [np.array(move) for move in sorted(moves, reverse=True)]
