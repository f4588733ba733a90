"""The continuous-time system whose zero-order-hold discretization is a model's matrices."""

import warnings

import numpy as np
from scipy.linalg import expm, logm

from koopman_ros.errors import KoopmanError
from koopman_ros.io.container import Arrays

EQUATIONS = (
    "dx/dt = A x + B (u - input_mean) + drift; y = y0 + C x; with u held between samples, x and y equal "
    "those of the discrete-time model at every sample; x(0) = E h, as there"
)
ZERO_POLE_OFFSET = 1e-9  # a mode that vanishes within a sample has no logarithm
TOLERANCE = 1e-6


def convert_to_continuous_time(arrays: Arrays) -> Arrays:
    """Return the result of `compute_matrices` with the matrices of `EQUATIONS`.

    A negative real eigenvalue has no real logarithm, so it becomes a conjugate pair at the Nyquist
    frequency, and x gains a coordinate that starts at zero.

    Raises:
        KoopmanError: If no continuous-time system reproduces the model, as with a pure delay.
    """
    order, input_count = arrays["B"].shape
    discrete = np.eye(order + input_count + 1)  # acts on [x, u, 1]
    discrete[:order] = np.column_stack(
        [arrays["A"] + ZERO_POLE_OFFSET * np.eye(order), arrays["B"], arrays["drift"]]
    )
    with warnings.catch_warnings(action="ignore"):  # the accuracy is checked below
        logarithm = logm(discrete)
    vectors, gains, _ = np.linalg.svd(logarithm.imag[:order])
    basis = vectors[:, gains > 1]  # of the modes with negative eigenvalues, whose gain is at least π
    extra_count = basis.shape[1]
    basis = np.pad(basis, ((0, input_count + 1), (0, 0)))
    generator = np.block(
        [
            [logarithm.real, -logarithm.imag @ basis],
            [basis.T @ logarithm.imag, basis.T @ logarithm.real @ basis],
        ]
    )
    error = np.abs(expm(generator)[:, : len(discrete)] - np.pad(discrete, ((0, extra_count), (0, 0)))).max()
    if "N" in arrays or not error <= TOLERANCE * np.abs(discrete).max():
        raise KoopmanError(
            "no continuous-time matrices reproduce this model, which is bilinear or delays its inputs; "
            "train kind 'linear', or 'koopman' with for_control=True"
        )
    state_indices = np.r_[:order, len(discrete) : len(generator)]
    rates = generator[state_indices] / arrays["dt"]
    converted = {
        "A": rates[:, state_indices],
        "B": rates[:, order : order + input_count],
        "drift": rates[:, order + input_count],
        "C": np.pad(arrays["C"], ((0, 0), (0, extra_count))),
        "equations": np.array(EQUATIONS),
    }
    if "E" in arrays:
        converted["E"] = np.pad(arrays["E"], ((0, extra_count), (0, 0)))
    return arrays | converted
