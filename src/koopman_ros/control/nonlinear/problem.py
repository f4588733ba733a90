"""The optimal control problem of one sample, and the compiled evaluation of a plan.

The state x is the model's latent state, followed by the last command. For k = 0 .. N - 1 the problem is

    minimise   Σ (δy[k+1]ᵀ output_hessian δy[k+1] + input_weights · δu[k]² + rate_weights · (u[k] - u[k-1])²
                  + bound_weights · (excess of y[k+1] over output_bounds)²) + δx[N]ᵀ terminal_hessian δx[N]

subject to the limits on u and on its change. δ is the deviation from a target, modulo the turns of an angle.
"""

from typing import NamedTuple

import numpy as np
from numba import njit


class Problem(NamedTuple):
    """The arrays of the problem, in the data's units. The last four are updated in place at each sample."""

    output_hessian: np.ndarray  # (outputs, outputs)
    input_weights: np.ndarray  # (inputs,)
    rate_weights: np.ndarray  # (inputs,)
    input_limits: np.ndarray  # (2, inputs)
    max_input_change: np.ndarray  # (inputs,)
    output_bounds: np.ndarray  # (2, outputs)
    bound_weights: np.ndarray  # (2, outputs)
    periods: np.ndarray  # (outputs,) of the angles; 0 for another output
    turn_shifts: np.ndarray  # (outputs, order) the change of x for one turn of an angle
    output_targets: np.ndarray  # (N, outputs)
    input_targets: np.ndarray  # (N, inputs)
    terminal_state: np.ndarray  # (order,) the steady state of the last targets
    terminal_hessian: np.ndarray  # (order, order)


class Trajectory(NamedTuple):
    """A prediction. The command u[k] is the end of `states[k + 1]`."""

    states: np.ndarray  # (N + 1, order)
    outputs: np.ndarray  # (N, outputs), from y[1]


class Policy(NamedTuple):
    """The law u[k] = nominal u[k] + step_size feedforward[k] + gains[k] (x[k] - nominal x[k])."""

    feedforward: np.ndarray  # (N, inputs)
    gains: np.ndarray  # (N, inputs, order)


class Jacobians(NamedTuple):
    """The linearisation along a trajectory."""

    transitions: np.ndarray  # (N, order, order + inputs), of x[k+1] by [x[k], u[k]]
    outputs: np.ndarray  # (N, outputs, order), of y[k+1] by x[k+1]


@njit(inline="always")
def limit_command(value: float, low: float, high: float, previous_value: float, max_change: float) -> float:
    """Clip a command. The rate limit comes last, so that a command outside the limits ramps towards them."""
    return min(max(min(max(value, low), high), previous_value - max_change), previous_value + max_change)


@njit(inline="always")
def wrap_error(error: float, period: float) -> float:
    """Return `error` within half a `period` of zero, or unchanged if `period` is 0."""
    return error - period * np.rint(error / period) if period else error


@njit(cache=True, inline="always")
def write_policy_command(
    problem: Problem,
    nominal_states: np.ndarray,
    policy: Policy,
    step_size: float,
    step: int,
    states: np.ndarray,
) -> None:
    """Write the limited command of `policy` for `states[step]` to the end of `states[step + 1]`."""
    _, input_count, order = policy.gains.shape
    for i in range(input_count):
        index = order - input_count + i
        value = nominal_states[step + 1, index] + step_size * policy.feedforward[step, i]
        for j in range(order):
            value += policy.gains[step, i, j] * (states[step, j] - nominal_states[step, j])
        states[step + 1, index] = limit_command(
            value,
            problem.input_limits[0, i],
            problem.input_limits[1, i],
            states[step, index],
            problem.max_input_change[i],
        )


@njit(cache=True)
def compute_terminal_deviation(problem: Problem, trajectory: Trajectory) -> np.ndarray:
    """Return δx[N], shape (order,), from the terminal state at the nearest turn of each angle."""
    deviation = np.empty(len(problem.terminal_state))
    for j in range(len(deviation)):
        deviation[j] = trajectory.states[-1, j] - problem.terminal_state[j]
    for i, period in enumerate(problem.periods):
        if period:
            turn_count = np.rint((trajectory.outputs[-1, i] - problem.output_targets[-1, i]) / period)
            for j in range(len(deviation)):
                deviation[j] -= turn_count * problem.turn_shifts[i, j]
    return deviation


@njit(cache=True)
def compute_cost(problem: Problem, trajectory: Trajectory) -> float:
    """Return the cost of `trajectory`, or infinity if it is not finite."""
    states, outputs = trajectory
    input_count = len(problem.input_weights)
    errors = np.empty(outputs.shape[1])
    cost = _evaluate_quadratic_form(problem.terminal_hessian, compute_terminal_deviation(problem, trajectory))
    for k in range(len(outputs)):
        for i in range(len(errors)):
            errors[i] = wrap_error(outputs[k, i] - problem.output_targets[k, i], problem.periods[i])
            cost += problem.bound_weights[0, i] * max(problem.output_bounds[0, i] - outputs[k, i], 0.0) ** 2
            cost += problem.bound_weights[1, i] * max(outputs[k, i] - problem.output_bounds[1, i], 0.0) ** 2
        cost += _evaluate_quadratic_form(problem.output_hessian, errors)
        for i in range(input_count):
            command = states[k + 1, i - input_count]
            cost += problem.input_weights[i] * (command - problem.input_targets[k, i]) ** 2
            cost += problem.rate_weights[i] * (command - states[k, i - input_count]) ** 2
    return cost if np.isfinite(cost) else np.inf


@njit(inline="always")
def _evaluate_quadratic_form(matrix: np.ndarray, vector: np.ndarray) -> float:
    total = 0.0
    for i in range(len(vector)):
        row_total = 0.0
        for j in range(len(vector)):
            row_total += matrix[i, j] * vector[j]
        total += vector[i] * row_total
    return total
