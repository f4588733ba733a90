"""A warm-started solver for least-distance quadratic programs, based on DAQP."""

import daqp
import numpy as np

MAX_ITERATIONS_PER_CONSTRAINT = 10


class QpSolver:
    """Minimises |w|² subject to lower ≤ constraint_matrix w ≤ upper, starting from the last active set."""

    def __init__(self, constraint_matrix: np.ndarray) -> None:
        self._constraint_matrix = constraint_matrix
        self._workspace: daqp.Model | None = None  # of the last solve, if that succeeded

    def solve(self, lower: np.ndarray, upper: np.ndarray) -> np.ndarray | None:
        """Return w (variables,) for the bounds (constraints,), or None if the solver fails."""
        if self._workspace is not None:
            self._workspace.update(bupper=upper, blower=lower)
            solution, _, exit_flag, _ = self._workspace.solve()
            if exit_flag > 0:
                return solution
        return self._solve_from_cold_start(lower, upper)

    def _solve_from_cold_start(self, lower: np.ndarray, upper: np.ndarray) -> np.ndarray | None:
        self._workspace = None
        constraint_count, variable_count = self._constraint_matrix.shape
        workspace = daqp.Model()
        hessian = np.eye(variable_count)
        setup_flag = workspace.setup(
            hessian, np.zeros(variable_count), self._constraint_matrix, upper, lower
        )[0]
        if setup_flag < 0:
            return None
        workspace.settings = {"iter_limit": MAX_ITERATIONS_PER_CONSTRAINT * constraint_count}
        solution, _, exit_flag, _ = workspace.solve()
        if exit_flag <= 0:
            return None
        self._workspace = workspace
        return solution
