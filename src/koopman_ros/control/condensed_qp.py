"""Builds the condensed quadratic program (QP) of MPC, once for each phase.

The commands are δu[j] = -K δx[j] + v[j], where K is the LQR gain and v is zero after the horizon. The cost is
then the LQR cost plus Σ (v - v*)ᵀ H (v - v*), where v* is the feedforward for the previewed reference. With
w = Hˢ (v - v*), where Hˢ is a square root of H, the QP is

    minimise |w|² + |s|²   subject to   lower ≤ constraint_matrix [w, s] + the response for w = 0 ≤ upper

The slack variables s soften the limits on sensors. Closed-loop prediction keeps the QP of an unstable model
well conditioned, and w = 0 is optimal whenever it is feasible.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import block_diag

from koopman_ros.control.lift import Lift
from koopman_ros.control.periodic_lqr import LqrSolution, build_stage_cost
from koopman_ros.control.task import TrackingTask
from koopman_ros.errors import KoopmanError

# The cost of violating a soft limit, relative to the least cost of moving that sensor by the same amount.
SLACK_PENALTY = 1e3
MAX_MATRIX_ENTRIES = 30_000_000  # in the constraint matrices of all phases


@dataclass(frozen=True)
class CondensedQp:
    """The matrices of the QP at one phase.

    The constraints are ordered by step. Each step has the commands, then the changes of the rate-limited
    commands, then the bounded sensors at the next sample. The preview is the reference minus its last row,
    flattened.
    """

    constraint_matrix: np.ndarray  # (constraints, variables)
    state_to_constraints: np.ndarray  # (constraints, order), applied to the current δx
    preview_to_constraints: np.ndarray  # (constraints, horizon × references)
    preview_to_corrections: np.ndarray  # (horizon × inputs, horizon × references), which gives v*
    solution_to_corrections: np.ndarray  # (horizon × inputs, variables), which gives v - v* from [w, s]


def stack_constraint_bounds(task: TrackingTask, input_limits: np.ndarray, horizon: int) -> np.ndarray:
    """Return the lower and upper bounds (2, constraints), given `input_limits` (2, inputs)."""
    change_limits = np.outer([-1, 1], task.max_input_change[task.rate_limited_indices])
    sensor_limits = task.sensor_bounds[:, task.bounded_indices]
    return np.tile(np.hstack([input_limits, change_limits, sensor_limits]), horizon)


def build_condensed_qps(lift: Lift, task: TrackingTask, lqr: LqrSolution, horizon: int) -> list[CondensedQp]:
    """Return the QP of each phase.

    Args:
        lift: The linear model.
        task: The cost and the constraints.
        lqr: The unconstrained solution for `lift` and `task`.
        horizon: The number of constrained steps.

    Raises:
        KoopmanError: If the matrices would exceed `MAX_MATRIX_ENTRIES`, or a bounded sensor is not
            controllable within `horizon`.
    """
    _check_qp_size(lift, task, horizon)
    phase_count, order, input_count = lift.B.shape
    rate_limited_indices = task.rate_limited_indices
    bounded_indices = task.bounded_indices
    correction_count = horizon * input_count
    cost = build_stage_cost(lift, task)
    # The Jacobian, by the reference, of the point at which each term of the stage cost is zero.
    cost_jacobian = np.concatenate(
        [
            task.output_matrix @ np.roll(lift.sensor_jacobian, -1, axis=0),
            np.sqrt(task.input_weights)[:, None] * lift.input_jacobian,
            np.zeros(lift.input_jacobian.shape),
        ],
        axis=1,
    )
    inverse_roots = np.linalg.inv(np.linalg.cholesky(lqr.hessians)).swapaxes(1, 2)  # of the Hessians

    qps = []
    for first_phase in range(phase_count):
        phases = (first_phase + np.arange(horizon)) % phase_count
        # x, u and the constrained values are matrices that act on [the current δx, v].
        x = np.eye(order, order + correction_count)
        constrained_values = []
        preview_gradient = np.empty((correction_count, horizon, len(task.tracked_indices)))
        for step, phase in enumerate(phases):
            correction = np.eye(input_count, order + correction_count, order + step * input_count)
            u = correction - lqr.gains[phase] @ x
            cost_terms = cost.state_matrix[phase] @ x[:, order:] + cost.input_matrix[phase] @ u[:, order:]
            preview_gradient[:, step] = cost_terms.T @ cost_jacobian[phase]
            input_change = u - x[-input_count:]
            x = lift.A[phase] @ x + lift.B[phase] @ u
            bounded_sensors = lift.C[bounded_indices] @ x
            constrained_values.append(np.vstack([u, input_change[rate_limited_indices], bounded_sensors]))
        state_to_constraints, corrections_to_constraints = np.hsplit(np.vstack(constrained_values), [order])

        unscaling = block_diag(*inverse_roots[phases])  # v - v* = unscaling w
        preview_to_corrections = unscaling @ (unscaling.T @ preview_gradient.reshape(correction_count, -1))
        step_blocks = np.hsplit(corrections_to_constraints, horizon)
        constraint_matrix = np.hstack(
            [block @ inverse_roots[phase] for block, phase in zip(step_blocks, phases, strict=True)]
        )
        slack_columns = _build_slack_columns(constraint_matrix, horizon, len(bounded_indices))
        qps.append(
            CondensedQp(
                constraint_matrix=np.hstack([constraint_matrix, slack_columns]),
                state_to_constraints=state_to_constraints.copy(),
                preview_to_constraints=corrections_to_constraints @ preview_to_corrections,
                preview_to_corrections=preview_to_corrections,
                solution_to_corrections=np.pad(unscaling, ((0, 0), (0, slack_columns.shape[1]))),
            )
        )
    return qps


def _check_qp_size(lift: Lift, task: TrackingTask, horizon: int) -> None:
    phase_count, order, input_count = lift.B.shape
    bounded_count = len(task.bounded_indices)
    constraint_count = horizon * (input_count + len(task.rate_limited_indices) + bounded_count)
    variable_count = horizon * (input_count + bounded_count)
    entry_count = phase_count * constraint_count * (variable_count + order)
    if entry_count > MAX_MATRIX_ENTRIES:
        raise KoopmanError(
            f"'horizon' is {horizon}, so the quadratic program has {entry_count:,} matrix entries, "
            f"above the maximum of {MAX_MATRIX_ENTRIES:,}; reduce 'horizon'"
        )


def _build_slack_columns(constraint_matrix: np.ndarray, horizon: int, bounded_count: int) -> np.ndarray:
    """Return the columns for s, (constraints, horizon × bounded_count), given the columns for w."""
    row_norms = np.linalg.norm(constraint_matrix, axis=1).reshape(horizon, -1)
    hard_count = row_norms.shape[1] - bounded_count
    sensitivities = row_norms.max(axis=0)[hard_count:]
    if not sensitivities.all():
        raise KoopmanError(
            f"a state in 'limits' does not respond to the inputs within {horizon} steps; increase 'horizon'"
        )
    soft_rows = np.diag(sensitivities / SLACK_PENALTY**0.5)
    step_block = np.vstack([np.zeros((hard_count, bounded_count)), soft_rows])
    return np.kron(np.eye(horizon), step_block)
