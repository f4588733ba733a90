"""Finds slow modes of a fitted linear model that the training data do not support.

A fit cannot tell whether the eigenvalue of a weakly observable mode has magnitude 0.999 or 1.001. Yet the
difference can change the sign of the steady-state gain, or make the regulator stabilise a mode that the plant
does not have.
"""

import numpy as np

MAX_RESPONSE_CHANGE = 0.02  # relative change of each output's step response that damping may cause
MAX_TIME_CONSTANT = 5  # of a damped mode, in training horizons


def compute_spurious_dynamics(A: np.ndarray, B: np.ndarray, C: np.ndarray, horizon: int) -> np.ndarray:
    """Return the matrix to subtract from A to damp its spurious slow modes.

    A mode is damped only if the step response within `horizon` barely changes, so true integrators and
    unstable modes remain.

    Args:
        A: The state matrix, (order, order).
        B: The input matrix, (order, inputs).
        C: The matrix of the outputs that have a cost, (outputs, order).
        horizon: The forecast horizon of training [samples].
    """
    eigenvalues, eigenvectors = np.linalg.eig(A)
    left_eigenvectors = np.linalg.pinv(eigenvectors)
    modal_outputs = C @ eigenvectors
    modal_inputs = left_eigenvectors @ B
    exponents = np.arange(horizon)[:, None]
    max_magnitude = 1 - 1 / (MAX_TIME_CONSTANT * horizon)
    damped_eigenvalues = eigenvalues / (np.abs(eigenvalues) / max_magnitude).clip(1)

    def compute_peak_step_response(eigenvalue_powers: np.ndarray) -> np.ndarray:
        response = (modal_outputs * eigenvalue_powers.cumsum(axis=0)[:, None]) @ modal_inputs
        return np.linalg.norm(response, axis=2).max(axis=0)

    tolerance = MAX_RESPONSE_CHANGE * compute_peak_step_response(damped_eigenvalues**exponents)
    power_changes = eigenvalues**exponents - damped_eigenvalues**exponents
    is_persistent = damped_eigenvalues != eigenvalues
    is_low_frequency = eigenvalues.real > 0.99 * np.abs(eigenvalues)
    conjugate_pairs = [eigenvalues.real == eigenvalue.real for eigenvalue in eigenvalues[is_persistent]]

    # Modes can cancel each other, so larger groups are tested first.
    is_damped = np.zeros(len(eigenvalues), bool)
    for group in (is_persistent, is_low_frequency, ~is_low_frequency, *conjugate_pairs):
        if (compute_peak_step_response(power_changes * (is_damped | group)) <= tolerance).all():
            is_damped |= group
    return (eigenvectors * is_damped * (eigenvalues - damped_eigenvalues) @ left_eigenvectors).real
