"""Closed-loop trials of LQR and MPC on models of the plant, from logged states."""

from copy import copy
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple, Self

import numpy as np

from koopman_ros.control.task import TrackingTask
from koopman_ros.control.tracking import TrackingController
from koopman_ros.control.trial import (
    TrialConditions,
    TrialResponse,
    compute_errors,
    compute_saturation,
    compute_stage_costs,
    run_trial,
    select_final_rows,
)
from koopman_ros.data.dataset import Dataset
from koopman_ros.models.model import Model
from koopman_ros.synthesis.verification.plant_models import PlantModel
from koopman_ros.synthesis.windows import sample_windows

START_QUANTILES = (0.9, 0.9, 0.6, 0.6, 0.3, 0.3)  # of the cost of the slower half of the logged states
STEADY_FRACTION = 0.1  # of the logged states, from which every second trial takes its reference
WINDOW_COUNT = 1000
STEP_COUNT_RANGE = (200, 600)
TIME_CONSTANT_COUNT = 4  # the length of a trial, in ratios of a weighted state's deviation to its step
DIVERGENCE_SPANS = (
    5.0  # the distance from its target, in logged ranges, at which a weighted state has diverged
)
GROWTH_FACTOR = 2.0  # of the final cost over the first half's peak, at which a run diverges slowly
IDLE_COST_TOLERANCE = 1.05
# A run has stalled if its final error exceeds these fractions of its initial error and of the error halfway.
STALL_FRACTIONS = (0.2, 0.9)
MAX_STALL_FRACTION = 0.5  # replaces the comparison with no control, if that diverges
STALL_NOISE_FACTOR = 5.0  # an error within this multiple of the sensor noise has reached the reference
MARGIN_COST_RATIO = (
    2.0  # a margin is the largest perturbation that increases the cost by less than this factor
)
DELAYS = (4.0, 2.0, 1.0, 0.5)  # [samples]
GAINS = (2.0, 1.5, 1.25)  # each is tried as a factor and as a divisor
STALL_FAILURE = "does not move the tracked states to their reference"


@dataclass(frozen=True)
class Performance:
    """The means over a set of trials. All but `saturation` are infinite if a trial diverged.

    Attributes:
        costs: The mean cost per sample of each trial, (trials,).
        state_cost: The part of the mean cost that the states' errors cause.
        final_error: The RMS error at the end, of the tracked states or else of the weighted ones.
        saturation: The fraction of samples in which an input is at a limit.
        stall_fraction: The mean, over the trials with the task's own reference, of the final error over the
            initial one. A trial counts as 0 unless it stopped short of the reference.
    """

    costs: np.ndarray
    state_cost: float
    final_error: float
    saturation: float
    stall_fraction: float

    @property
    def has_stalled(self) -> bool:
        """Whether a trial with the task's own reference stopped short of it."""
        return self.stall_fraction > 0

    @property
    def cost(self) -> float:
        """The mean cost per sample."""
        return float(self.costs.mean())


class _Trial(NamedTuple):
    model: Model
    conditions: TrialConditions
    reference: np.ndarray  # (tracked,), or a trajectory (steps, tracked)


class TrialSet:
    """The same starts, references and noise for every controller of one design.

    Args:
        data: The logs, with unwrapped angles.
        models: The models that stand for the plant.
        task: The cost and the reference.
        periods: The period of each state that is an angle, and otherwise 0, (states,).
        noise_std: The standard deviation of the sensor noise, (states,).
        uses_task_reference: If False, every trial has a logged reference, since the task's is a placeholder.
    """

    def __init__(
        self,
        data: Dataset,
        models: list[Model],
        task: TrackingTask,
        periods: np.ndarray,
        noise_std: np.ndarray,
        uses_task_reference: bool = True,
    ) -> None:
        self._task = task
        self._periods = periods
        self._schema = data.schema
        weighted_noise = noise_std * np.linalg.norm(task.output_matrix, axis=0)[: len(noise_std)]
        self._min_stall_distance = STALL_NOISE_FACTOR * np.linalg.norm(weighted_noise[task.scored_indices])
        history = max(model.history for model in models) + 1
        states, inputs = sample_windows(data, history, WINDOW_COUNT)
        newest = np.pad(states[:, -1], ((0, 0), (0, len(data.disturbance_names))))
        errors = compute_errors(task, newest, task.initial_reference, periods, data.schema)
        self._is_weighted = task.output_matrix.any(axis=0)
        self._max_errors = np.abs(errors).max(axis=0) + DIVERGENCE_SPANS * np.ptp(errors, axis=0)
        state_costs = ((errors @ task.output_matrix.T) ** 2).sum(axis=1)
        # Measured disturbances can cause growth at any time.
        self._min_growth_cost = np.inf if data.disturbance_names else np.quantile(state_costs, 0.1)

        steps = states[:, -1] - states[:, -2]
        rms_steps = np.sqrt(np.mean(steps**2, axis=0)).clip(1e-300)
        time_constants = (errors.std(axis=0)[: len(periods)] / rms_steps)[self._is_weighted[: len(periods)]]
        step_count = int(np.clip(TIME_CONSTANT_COUNT * time_constants.max(), *STEP_COUNT_RANGE))
        # A fast logged motion, such as a fall, may be unrecoverable for any controller.
        by_speed = np.argsort(((steps / rms_steps) ** 2).sum(axis=1))
        slow_indices = by_speed[: len(by_speed) // 2 + 1]
        by_cost = slow_indices[np.argsort(state_costs[slow_indices])]
        rng = np.random.default_rng(0)
        self._trials = []
        for number, quantile in enumerate(START_QUANTILES):
            start = by_cost[int(quantile * len(by_cost)) - number % 2]
            reference = task.initial_reference
            if number % 2 or not uses_task_reference:
                reference = newest[
                    rng.choice(by_speed[: int(STEADY_FRACTION * len(by_speed)) + 1]), task.tracked_indices
                ]
            # The logged disturbances act during the trial.
            logged_inputs = data.episodes[number % len(data.episodes)].inputs
            future_inputs = logged_inputs.take(np.arange(step_count), axis=0, mode="wrap")
            conditions = TrialConditions(
                states[start], np.vstack([inputs[start, :-1], future_inputs]), noise_std, seed=number
            )
            self._trials.append(_Trial(models[(number + number // 2) % len(models)], conditions, reference))

    def replace_with_logged_motions(self, plant_models: list[PlantModel]) -> Self:
        """Return trials in which each model follows trajectories from the half of the logs that it fits."""
        conditions = self._trials[0].conditions
        history = len(conditions.states)
        groups = []
        for plant_model, other in zip(plant_models, plant_models[::-1], strict=True):
            data = other.held_out_data
            row_count = min(history + STEP_COUNT_RANGE[0], max(map(len, data.episodes)))
            windows = sample_windows(data, row_count, len(self._trials) // len(plant_models))
            groups.append(
                [
                    _Trial(
                        plant_model.model,
                        replace(conditions, states=states[:history], inputs=inputs[:-1]),
                        states[history:, self._task.tracked_indices],
                    )
                    for states, inputs in zip(*windows, strict=True)
                ]
            )
        result = copy(self)
        result._trials = [trial for trials in zip(*groups, strict=False) for trial in trials]
        return result

    def replace_models(self, model: Model) -> Self:
        """Return the same trials on `model`, whose history is at most that of the present models."""
        result = copy(self)
        result._trials = [trial._replace(model=model) for trial in self._trials]
        return result

    def evaluate_controller(
        self,
        controller: TrackingController,
        delay: float = 0.0,
        gain: float = 1.0,
        trial_count: int | None = None,
        is_idle: bool = False,
    ) -> Performance:
        """Run the first `trial_count` trials, or all. `run_trial` documents the other arguments."""
        outcomes = []
        stall_fractions = []
        for model, conditions, reference in self._trials[:trial_count]:
            if len(reference):
                controller.track(np.atleast_2d(reference))
            response = run_trial(controller, model, replace(conditions, delay=delay, gain=gain), is_idle)
            controller.clear_reference()
            outcome = self._score_response(response, reference, controller.limits)
            if outcome is None:
                return Performance(np.full(1, np.inf), np.inf, np.inf, 0.0, stall_fraction=0.0)
            outcomes.append(outcome)
            if len(reference) and reference is self._task.initial_reference:
                stall_fractions.append(outcome.stall_fraction)
        return Performance(
            costs=np.concatenate([outcome.costs for outcome in outcomes]),
            state_cost=fmean(outcome.state_cost for outcome in outcomes),
            final_error=fmean(outcome.final_error**2 for outcome in outcomes) ** 0.5,
            saturation=fmean(outcome.saturation for outcome in outcomes),
            stall_fraction=fmean(stall_fractions or [0.0]),
        )

    def measure_margins(self, controller: TrackingController, nominal: Performance) -> dict[str, float]:
        """Return the largest of `DELAYS` and of `GAINS` that the loop tolerates, in the first two trials."""
        max_cost = MARGIN_COST_RATIO * nominal.costs[:2].mean()

        def is_tolerated(delay: float, gain: float) -> bool:
            return self.evaluate_controller(controller, delay, gain, trial_count=2).cost <= max_cost

        delays = (delay for delay in DELAYS if is_tolerated(delay, 1.0))
        gains = (gain for gain in GAINS if is_tolerated(0.0, gain) and is_tolerated(0.0, 1 / gain))
        return {"delay_margin": next(delays, 0.0), "gain_margin": next(gains, 1.0)}

    def _score_response(
        self, response: TrialResponse, reference: np.ndarray, limits: np.ndarray
    ) -> Performance | None:
        """Return the performance of one trial, or None if it diverged."""
        task = self._task
        errors = compute_errors(task, response.sensors, reference, self._periods, self._schema)
        if not (np.abs(errors) <= self._max_errors)[:, self._is_weighted].all():
            return None
        state_costs = ((errors @ task.output_matrix.T) ** 2).sum(axis=1)
        halfway = len(errors) // 2
        if select_final_rows(state_costs).mean() > max(
            GROWTH_FACTOR * state_costs[:halfway].max(), self._min_growth_cost
        ):
            return None

        weighted_errors = errors * np.linalg.norm(task.output_matrix, axis=0)
        distances = np.linalg.norm(weighted_errors[:, task.scored_indices], axis=1)
        earlier_distances = np.array([distances[0], select_final_rows(distances[:halfway]).mean()])
        max_distance = max(self._min_stall_distance, *(STALL_FRACTIONS * earlier_distances))
        final_distance = select_final_rows(distances).mean()
        has_stalled = final_distance > max_distance
        return Performance(
            costs=compute_stage_costs(task, errors, response.commands).mean(keepdims=True),
            state_cost=state_costs.mean(),
            final_error=np.sqrt(np.mean(select_final_rows(errors)[:, task.scored_indices] ** 2)),
            saturation=compute_saturation(response.commands, limits),
            stall_fraction=final_distance / max(distances[0], final_distance) if has_stalled else 0.0,
        )


def describe_failure(performance: Performance, idle: Performance) -> str:
    """Return why a loop with `performance` is unacceptable, or "", given the performance of doing nothing."""
    if performance.cost == np.inf:
        return "diverges"
    if performance.state_cost > IDLE_COST_TOLERANCE * idle.state_cost:
        return "is worse than no control"
    if performance.has_stalled and performance.state_cost > idle.state_cost / IDLE_COST_TOLERANCE:
        return STALL_FAILURE
    if idle.cost == np.inf and performance.stall_fraction > MAX_STALL_FRACTION:
        return STALL_FAILURE
    return ""
