"""Projection of a transition matrix onto the marginally stable matrices."""

import numpy as np

_STABILITY_TOLERANCE = 1e-12


def stabilize_matrix(matrix: np.ndarray) -> np.ndarray:
    """Move the eigenvalues of a square `matrix` that lie outside the unit circle onto it.

    They are scaled on the diagonal of a real Schur form, so the change is no larger than their distance
    from the circle. Scaling along the eigenvectors would be ill-conditioned for a double integrator, whose
    two eigenvectors are almost parallel.
    """
    if np.abs(np.linalg.eigvals(matrix)).max() < 1 + _STABILITY_TOLERANCE:
        return matrix
    eigenvalues, eigenvectors = np.linalg.eig(matrix)
    unstable_indices = np.flatnonzero(np.abs(eigenvalues) > 1)  # conjugate pairs are adjacent
    eigenvalues = eigenvalues[unstable_indices]
    eigenvectors = eigenvectors[:, unstable_indices]
    schur_basis = np.linalg.qr(np.where(eigenvalues.imag < 0, eigenvectors.imag, eigenvectors.real))[0]
    block_indices = np.cumsum(eigenvalues.imag >= 0)
    is_diagonal_block = block_indices[:, None] == block_indices
    excess = schur_basis.T @ matrix @ schur_basis * is_diagonal_block * (1 - 1 / np.abs(eigenvalues))
    return matrix - schur_basis @ excess @ schur_basis.T
