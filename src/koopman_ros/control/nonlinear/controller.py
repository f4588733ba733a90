"""Nonlinear model predictive control. `problem` states what it minimises."""

from dataclasses import replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from koopman_ros.control.base import ControllerParameters
from koopman_ros.control.lqr import read_task
from koopman_ros.control.nonlinear import problem as problem_module
from koopman_ros.control.nonlinear.estimator import StateEstimator
from koopman_ros.control.nonlinear.operating_region import OperatingRegion
from koopman_ros.control.nonlinear.optimizer import Optimizer
from koopman_ros.control.nonlinear.predictor import Predictor
from koopman_ros.control.nonlinear.predictor_factory import create_predictor
from koopman_ros.control.nonlinear.problem import Problem, wrap_error
from koopman_ros.control.nonlinear.reference_ramp import ReferenceRamp
from koopman_ros.control.nonlinear.target import TargetCalculator
from koopman_ros.control.task import TrackingTask
from koopman_ros.control.tracking import TrackingController
from koopman_ros.control.wiring import Wiring
from koopman_ros.io.container import add_key_prefix, select_key_prefix
from koopman_ros.models.model import Model
from koopman_ros.numerics.numba_cache import compile_with_dependencies
from koopman_ros.type_aliases import JsonObject

NONLINEAR_KEY = "nonlinear"  # marks a controller file of the kind "mpc" as one of this class
# The cost of exceeding a soft bound by the state's logged range, relative to the cost of an error of that
# range in every weighted state.
LIMIT_PENALTY = 1e3
REGION_PENALTY = 10.0
SETTLED_COST_FRACTION = 1e-6  # relative to the same
COLD_START_TARGET_ITERATIONS = 3
MAX_TARGET_TURNS = 0.25  # between an angle's target and its reference


class NonlinearMpcController(TrackingController):
    """MPC by successive linearisation of any model, with the task and the interface of `MpcController`.

    Args:
        wiring: The channels and limits.
        predictor: The model. Its states and disturbances are the sensors.
        task: The cost and the constraints.
        region: The logged conditions.
        horizon: The number of planned samples.
        offset_gain: The fraction of each prediction error that is attributed to a constant disturbance.
        info: See `Controller`.
        ramp_steps: If given, the steps of a `ReferenceRamp`, (tracked,).
    """

    kind = "mpc"

    def __init__(
        self,
        wiring: Wiring,
        predictor: Predictor,
        task: TrackingTask,
        region: OperatingRegion,
        horizon: int,
        offset_gain: float,
        info: JsonObject | None = None,
        ramp_steps: np.ndarray | None = None,
    ) -> None:
        super().__init__(wiring, task, np.outer([-np.inf, np.inf], np.ones(len(task.tracked_indices))), info)
        self.model = predictor.model
        self.region = region
        self.horizon = horizon
        self.offset_gain = offset_gain
        self._predictor = predictor
        state_count = len(region.spans)
        cost_scale = np.sum((task.output_matrix[:, :state_count] * region.spans) ** 2)
        self._problem = self._create_problem(cost_scale)
        self._estimator = StateEstimator(predictor, region, offset_gain)
        self._target = TargetCalculator(predictor, task, region)
        is_constrained = len(task.bounded_indices) + len(task.rate_limited_indices) > 0
        self._optimizer = Optimizer(
            predictor, self._problem, SETTLED_COST_FRACTION * cost_scale, is_constrained
        )
        self._tracked_periods = self._problem.periods[task.tracked_indices]
        self._ramp = None if ramp_steps is None else ReferenceRamp(ramp_steps, self._tracked_periods)
        self._max_errors = np.maximum(region.spans, self._problem.periods)[task.tracked_indices]
        self._tracked_quaternions = [
            np.isin(self.tracked_names, group) for group in self.model.quaternion_names
        ]
        self._initial_terminal_hessian = np.zeros_like(self._problem.terminal_hessian)
        self._warm_up()

    def skip_sample(self, measurement: ArrayLike) -> None:
        """Update the state estimate, the reference and the plan, and keep `last_command`."""
        if not np.isfinite(self.compute_command(self._validate_measurement(measurement))).all():
            self.reset_state()

    def compute_command(self, measurement: np.ndarray) -> np.ndarray:
        """Return the first command of the improved plan, or NaN if no plan has a finite cost."""
        preview = self._advance_reference()
        failure = np.full(len(self.last_command), np.nan)
        if not np.isfinite(measurement).all():
            return failure
        with np.errstate(all="ignore"):  # a trial rollout may overflow, and then costs infinity
            self._estimator.update_state(measurement, self.last_command)
            self._update_targets(preview)
            self._optimizer.update_terminal_cost(self._target.jacobians)
            self._optimizer.update_plan(self._estimator.predict_delayed_state(), self._estimator.origin_shift)
        if self._optimizer.plan.cost == np.inf:
            return failure
        self.plan = self._optimizer.plan.commands.copy()
        return self.plan[0]

    def reset_state(self) -> None:
        """Discard the estimates, the target and the plans."""
        self._estimator.reset()
        self._optimizer.reset()
        self._predictor.output_offset[:] = self.model.normalizer.mean
        self._problem.terminal_hessian[:] = self._initial_terminal_hessian
        self._has_target = False
        if self._ramp:
            self._ramp.reset()

    def get_parameters(self) -> ControllerParameters:
        """Return the model, the task and the region."""
        description, model_arrays = replace(self.model, baseline=None).to_arrays()
        settings = {"model": description, "horizon": self.horizon, "offset_gain": self.offset_gain}
        arrays = add_key_prefix("model", model_arrays)
        arrays |= add_key_prefix("task", self.task.to_arrays())
        arrays |= add_key_prefix("region", self.region.to_arrays())
        if self._ramp:
            arrays["ramp_steps"] = self._ramp.steps
        return ControllerParameters({NONLINEAR_KEY: settings}, arrays)

    @classmethod
    def from_parameters(cls, wiring: Wiring, info: JsonObject, parameters: ControllerParameters) -> Self:
        """Invert `get_parameters`."""
        settings = parameters.metadata[NONLINEAR_KEY]
        model = Model.from_arrays(settings["model"], select_key_prefix("model", parameters.arrays))
        region = OperatingRegion.from_arrays(select_key_prefix("region", parameters.arrays))
        task = read_task(parameters)
        predictor = create_predictor(model)
        ramp_steps = parameters.arrays.get("ramp_steps")
        return cls(
            wiring, predictor, task, region, settings["horizon"], settings["offset_gain"], info, ramp_steps
        )

    def _create_problem(self, cost_scale: float) -> Problem:
        task = self.task
        region = self.region
        order = self._predictor.order
        state_count = len(region.spans)
        output_matrix = task.output_matrix[:, :state_count]
        limits = task.sensor_bounds[:, :state_count]
        is_limited = np.isfinite(limits)
        periods = np.where(is_limited.any(axis=0), 0.0, region.periods)  # a limited angle cannot turn freely
        mean = self.model.normalizer.mean
        inputs = region.steady_sample[state_count:]
        turns = np.array([self._encode_constant(mean + turn, inputs, mean) for turn in np.diag(periods)])
        return Problem(
            output_hessian=output_matrix.T @ output_matrix,
            input_weights=task.input_weights.copy(),
            rate_weights=task.rate_weights.copy(),
            input_limits=self.limits,
            max_input_change=task.max_input_change.copy(),
            output_bounds=np.ascontiguousarray(np.where(is_limited, limits, region.bounds)),
            bound_weights=np.ascontiguousarray(
                np.where(is_limited, LIMIT_PENALTY, REGION_PENALTY) * cost_scale / region.spans**2
            ),
            periods=periods,
            turn_shifts=turns - self._encode_constant(mean, inputs, mean),
            output_targets=np.zeros((self.horizon, state_count)),
            input_targets=np.zeros((self.horizon, len(self.input_names))),
            terminal_state=np.zeros(order),
            terminal_hessian=np.zeros((order, order)),
        )

    def _warm_up(self) -> None:
        """Compute the terminal cost at the initial reference, and load the compiled code by one step."""
        normalizer = self.model.normalizer
        states = normalizer.mean.copy()
        states[self.task.tracked_indices] = self.reference[0]
        measurement = np.concatenate([states, normalizer.input_mean[len(self.input_names) :]])
        self.reset_state()
        self.compute_command(measurement)
        self._optimizer.initialize_terminal_cost(self._target.jacobians)
        self._initial_terminal_hessian = self._problem.terminal_hessian.copy()
        self.reset()

    def _encode_constant(self, states: np.ndarray, inputs: np.ndarray, anchor: np.ndarray) -> np.ndarray:
        """Return x for a history in which `states` and `inputs` are constant."""
        repeats = (self.model.history, 1)
        return self._predictor.encode_history(np.tile(states, repeats), np.tile(inputs, repeats), anchor)

    def _update_targets(self, preview: np.ndarray) -> None:
        """Update the steady state, and write the targets of `preview` (1 to horizon, tracked)."""
        tracked_indices = self.task.tracked_indices
        outputs = self._estimator.outputs
        target = self._target
        rows = self._limit_reference(preview)
        if self._has_target:
            target.state += self._estimator.origin_shift
            self._step_target(rows[-1])
        else:
            # Newton's method needs an equilibrium to start from, since an actuator may saturate elsewhere.
            states = self.region.steady_sample[: len(outputs)].copy()
            anchored_indices = self.model.normalizer.anchored_indices
            states[anchored_indices] = outputs[anchored_indices]
            is_regulated = self._problem.output_hessian.any(axis=0)
            is_regulated[tracked_indices] = False
            states[is_regulated] = 0
            target.state = self._encode_constant(states, self.region.steady_sample[len(outputs) :], outputs)
            target.outputs = states
            for _ in range(COLD_START_TARGET_ITERATIONS):
                self._step_target(rows[-1])
            self._has_target = True
        target.write_targets(rows, self._problem)

    def _step_target(self, reference: np.ndarray) -> None:
        """Take one step towards the steady state, from an encoded state: a model is valid only near those."""
        target = self._target
        if self._predictor.has_encoder:
            target.outputs[self.task.tracked_indices] = reference
            command = target.state[-len(self.input_names) :].clip(*self.limits)
            inputs = np.concatenate([command, self._predictor.disturbances])
            target.state = self._encode_constant(target.outputs, inputs, self._estimator.outputs)
        elif self._tracked_periods.any():
            self._rotate_target(reference)
        target.update_target(reference)

    def _rotate_target(self, reference: np.ndarray) -> None:
        """Move each angle of the target that is far from its `reference` there.

        Newton's method cannot leave an isolated equilibrium, such as that of a hanging pole.
        """
        for index, value, period in zip(
            self.task.tracked_indices, reference, self._tracked_periods, strict=True
        ):
            distance = value - self._target.outputs[index]
            if period and abs(distance) > MAX_TARGET_TURNS * period:
                self._target.state += distance / period * self._problem.turn_shifts[index]

    def _limit_reference(self, preview: np.ndarray) -> np.ndarray:
        """Return `preview` as (horizon, tracked), at the nearest turn and within one logged range of y.

        A more distant reference would call for a faster motion than the logs have.
        """
        measured = self._estimator.outputs[self.task.tracked_indices]
        rows = preview.take(np.arange(self.horizon), axis=0, mode="clip")
        for is_member in self._tracked_quaternions:
            rows[:, is_member] *= np.copysign(1.0, rows[:, is_member] @ measured[is_member])[:, None]
        if self._ramp:
            self._ramp.apply_ramp(rows, measured)
        _limit_errors(rows, measured, self._tracked_periods, self._max_errors, self._estimator.delay)
        return rows


@compile_with_dependencies(problem_module)
def _limit_errors(
    rows: np.ndarray, measured: np.ndarray, periods: np.ndarray, max_errors: np.ndarray, delay: float
) -> None:
    """Wrap and clip the difference of `rows` (steps, tracked) from `measured` (tracked,), in place.

    The plan starts after `delay` samples, so each row also moves by that fraction towards the next.
    """
    for k in range(len(rows)):
        for i in range(len(measured)):
            change = wrap_error(rows[min(k + 1, len(rows) - 1), i] - rows[k, i], periods[i])
            error = wrap_error(rows[k, i] + delay * change - measured[i], periods[i])
            rows[k, i] = measured[i] + min(max(error, -max_errors[i]), max_errors[i])
