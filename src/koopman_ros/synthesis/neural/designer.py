"""Designs a neural controller: fits an emulator to the logs, and optimises a policy through the emulator."""

import time
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from koopman_ros.control.neural import NeuralController, Policy
from koopman_ros.errors import KoopmanError
from koopman_ros.models.state_space_dynamics import StateSpaceDynamics
from koopman_ros.synthesis.cost import build_cost
from koopman_ros.synthesis.designer import ControllerDesigner, DesignRequest
from koopman_ros.synthesis.model_training import train_plant_model
from koopman_ros.synthesis.neural.disturbances import (
    DisturbanceBatch,
    augment_segment,
    extract_disturbance_segments,
)
from koopman_ros.synthesis.neural.learner import PolicyLearner
from koopman_ros.synthesis.neural.rollout import EmulatedLoop
from koopman_ros.synthesis.neural.settings import NeuralSettings
from koopman_ros.synthesis.wiring import create_wiring
from koopman_ros.training.engine.progress import Progress, ProgressCallback

EMULATOR_DEFAULTS = {
    "kind": "neural",
    "optimiser": "soap",
    "width": 64,
    "depth": 2,
    "steps": 6000,
    "angles": [],
    "pose": False,
}
VALIDATION_FRACTION = 0.1  # of the disturbance segments
VALIDATION_BATCH_SIZE = 64  # augmented segments
ROUND_COUNT = 10  # each round of updates ends with a validation
# The rounds that draw a new training batch. The costs that weight its segments change fastest early on.
RESAMPLING_ROUNDS = (0, 1, 4, 7)
SEGMENTS_PER_LOOP = 6  # in a training batch


class _TrainedPolicy(NamedTuple):
    policy: Policy  # the one with the lowest validation cost
    cost_ratio: float  # its mean validation cost, relative to the zero policy
    curve: list[tuple[int, float]]  # (update count, cost ratio) at each validation


def design_neural_controller(request: DesignRequest[NeuralSettings]) -> NeuralController:
    """Train a regulator that rejects the logged disturbances, for a stable plant with equilibrium at zero.

    Raises:
        KoopmanError: If the data has no disturbance, or the model is not a discrete-time state-space model.
    """
    data = request.data
    settings = request.settings
    if not data.disturbance_names:
        raise KoopmanError(
            "a neural controller learns to reject a logged disturbance, and the data has none; "
            "name one under 'data: disturbances:' in the config, or choose another kind"
        )
    wiring = create_wiring(data, settings)
    segments = extract_disturbance_segments(data)
    cost = build_cost(settings.weights, data.state_names, wiring.input_names)
    emulator_settings = {**EMULATOR_DEFAULTS, "seed": settings.seed, **settings.model}
    emulator = request.model or train_plant_model(data, emulator_settings, request.progress)
    if not isinstance(emulator.dynamics, StateSpaceDynamics) or emulator.dynamics.continuous:
        raise KoopmanError(
            "a neural controller needs a discrete-time state-space model; train one with --kind neural"
        )

    with threadpool_limits(1), np.errstate(all="ignore"):  # the learner restarts loops that diverge
        loop = EmulatedLoop(emulator, wiring, cost)
        learner = PolicyLearner(loop, data, wiring, settings.policy, np.random.default_rng(settings.seed))
        result = _train_policy(learner, segments, request.progress)

    notes = ["The cost is measured on the emulator, under logged disturbances held out from training."]
    if result.cost_ratio > 0.99:
        notes.append(
            "The cost is no lower than with zero command; check 'weights', 'limits' and the emulator."
        )
    info = {
        "scores": {"emulator_nmse": emulator.scores["nmse"], "cost_over_no_command": result.cost_ratio},
        "curves": {"emulator": emulator.scores["curve"], "controller": result.curve},
        "notes": notes,
    }
    return NeuralController(wiring, result.policy, info)


NEURAL_DESIGNER = ControllerDesigner(NeuralSettings, NeuralController, design_neural_controller)


def _train_policy(
    learner: PolicyLearner, segments: list[np.ndarray], progress: ProgressCallback | None
) -> _TrainedPolicy:
    """Run all updates, and select the checkpoint with the lowest cost on held-out segments."""
    loop = learner.loop
    rng = learner.rng
    update_count = learner.settings.updates
    start_time = time.monotonic()
    held_out_count = max(1, round(VALIDATION_FRACTION * len(segments)))
    training_segments = segments[:-held_out_count]
    held_out_segments = segments[-held_out_count:]
    validation_segments = [
        augment_segment(held_out_segments[index % held_out_count], rng)
        for index in range(VALIDATION_BATCH_SIZE)
    ]
    best_policy = learner.export_policy()
    best_ratio = 1.0
    curve = [(0, 1.0)]
    uncontrolled_costs = DisturbanceBatch.from_segments(validation_segments, loop, best_policy).costs

    rounds = np.array_split(np.arange(update_count), min(ROUND_COUNT, update_count))
    for round_index, update_indices in enumerate(rounds):
        if round_index in RESAMPLING_ROUNDS:
            indices = np.resize(
                rng.permutation(len(training_segments)), SEGMENTS_PER_LOOP * learner.settings.runs
            )
            augmented = [augment_segment(training_segments[index], rng) for index in indices]
            learner.set_training_batch(
                DisturbanceBatch.from_segments(augmented, loop, learner.export_policy())
            )
        for update_index in update_indices:
            learner.update_policy(update_index / update_count)

        completed_count = int(update_indices[-1]) + 1
        policy = learner.export_policy()
        costs = DisturbanceBatch.from_segments(validation_segments, loop, policy).costs
        ratio = float(np.mean((costs / uncontrolled_costs)[np.isfinite(uncontrolled_costs)]))
        if ratio < best_ratio:
            best_policy = policy
            best_ratio = ratio
        if np.isfinite(ratio):
            curve.append((completed_count, ratio))
        if progress:
            elapsed = time.monotonic() - start_time
            fraction = completed_count / update_count
            progress(Progress("controller", completed_count, elapsed, fraction, ratio, best_ratio))
    return _TrainedPolicy(best_policy, best_ratio, curve)
