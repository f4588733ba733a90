"""Computation of a model's modes, ranked by their contribution to forecasts on logged rows."""

from typing import NamedTuple

import numpy as np

from koopman_ros.models.dynamics import Eigendecomposition
from koopman_ros.models.model import Model
from koopman_ros.models.normalizer import invert_scale
from koopman_ros.models.spectrum import MAX_EIGENVALUE_ERROR, Spectrum, to_real_pairs
from koopman_ros.numerics.indexing import select_evenly_spaced
from koopman_ros.training.core.windows import EpisodeArray

MIN_SAMPLE_COUNT = 1000  # encoded rows, if the data has as many
FORECAST_COUNT = 128
MAX_FORECAST_SAMPLE_COUNT = 2000  # latent states along those forecasts
JACOBIAN_SAMPLE_COUNT = 32
DIVERGED_LATENT = 1e9
MIN_MAGNITUDE = 1e-12  # of the argument of a logarithm
MAX_RANKED_MODE_COUNT = 64  # the other modes get a contribution of zero
EIGENFUNCTION_COUNT = 16  # the leading modes, whose eigenfunctions are stored


class _ModeErrors(NamedTuple):
    """The fields `residual` and `eigenvalue_error` of each `Mode`."""

    residuals: np.ndarray
    eigenvalue_errors: np.ndarray


def compute_spectrum(model: Model, rows: EpisodeArray, horizon: int) -> Spectrum:
    """Compute the eigenvalues, mode shapes, residuals and contributions of `model` on `rows`.

    A mode shape is the right eigenvector times the mean Jacobian of the decoder along forecasts. These are up
    to twice as long as `horizon`, which favors persistent modes with accurate frequencies.
    """
    dynamics = model.dynamics
    normalizer = model.normalizer
    horizon = max(horizon, min(2 * horizon, (rows.median_length - model.history) // 2))
    indices = rows.find_window_indices(model.history, horizon)
    indices = indices[select_evenly_spaced(len(indices), max(MIN_SAMPLE_COUNT, 4 * model.order))]
    latents = dynamics.encode(rows.get_encoder_inputs(normalizer, indices, model.history))
    selected = select_evenly_spaced(len(indices), FORECAST_COUNT)
    inputs = rows.get_normalized_inputs(normalizer, indices[selected], model.history, horizon)
    with np.errstate(over="ignore", invalid="ignore"):
        trajectories = np.concatenate(
            [latents[selected, None], dynamics.rollout(latents[selected], inputs)], 1
        )
    is_bounded = np.abs(trajectories).max(axis=(1, 2)) < DIVERGED_LATENT  # False for NaN
    forecast_latents = trajectories[is_bounded, 1:].reshape(-1, model.order) if is_bounded.any() else latents
    forecast_latents = forecast_latents[
        select_evenly_spaced(len(forecast_latents), MAX_FORECAST_SAMPLE_COUNT)
    ]

    decomposition = dynamics.get_eigendecomposition()
    if decomposition is None:
        transition = dynamics.transition_matrix
        if transition is None:
            transition, trajectories = _fit_linear_dynamics(trajectories, inputs[:, -horizon:])
        decomposition = _decompose_matrix(transition.astype(float))
    eigenvalues, left_vectors, right_vectors = decomposition

    eigenfunction_std = _multiply_by_complex(latents, left_vectors).std(axis=0)
    is_excited = eigenfunction_std > 1e-12 * eigenfunction_std.max()
    errors = _measure_mode_errors(model, rows, indices[selected], trajectories, decomposition)

    jacobian_points = forecast_latents[select_evenly_spaced(len(forecast_latents), JACOBIAN_SAMPLE_COUNT)]
    decoder_jacobian = dynamics.compute_decoder_jacobian(jacobian_points).mean(axis=0)
    is_pair = eigenvalues.imag > 0
    shapes = (_multiply_by_complex(decoder_jacobian, right_vectors) * np.where(is_pair, 2, 1)).T
    eigenfunctions = _multiply_by_complex(forecast_latents - forecast_latents.mean(axis=0), left_vectors)
    forecasts = dynamics.decode(forecast_latents) * (normalizer.scale > 0)
    priorities = 1 / errors.eigenvalue_errors.clip(MAX_EIGENVALUE_ERROR)
    contributions = _compute_contributions(eigenfunctions, forecasts - forecasts.mean(axis=0), priorities)

    ranking = np.argsort(-contributions, kind="stable")
    amplitudes = eigenfunctions.std(axis=0) / np.where(is_pair, np.sqrt(2), 1)
    centered_weights = np.vstack([left_vectors, -latents.mean(axis=0) @ left_vectors])
    eigenfunction_weights = centered_weights * invert_scale(eigenfunction_std) * is_excited
    return Spectrum(
        dt=np.array([model.dt]),
        values=to_real_pairs(eigenvalues[ranking]),
        contributions=contributions[ranking].clip(0, 1),
        residuals=np.where(is_excited, errors.residuals, 1.0)[ranking],
        eigenvalue_errors=errors.eigenvalue_errors[ranking],
        shapes=to_real_pairs((shapes * amplitudes[:, None] * normalizer.scale)[ranking]),
        eigenfunction_weights=to_real_pairs(eigenfunction_weights.T[ranking[:EIGENFUNCTION_COUNT]]),
    )


def _measure_mode_errors(
    model: Model, rows: EpisodeArray, indices: np.ndarray, trajectories: np.ndarray, modes: Eigendecomposition
) -> _ModeErrors:
    """Compare each eigenfunction φ on logged rows with its value along `trajectories`.

    Over one step, a wrong damping or frequency is lost among other errors, the more so the faster the
    sampling. So a mode is compared after its time constant or its period, whichever is shorter. That lag is
    rounded to the nearest of a few, since each needs its own encoding.

    After K steps the difference is (μ^K - λ^K) φ[0], where μ is the eigenvalue that fits that window.

    Args:
        model: Supplies the encoder.
        rows: The logged rows.
        indices: The row at which each trajectory starts.
        trajectories: z[0..steps] under the linear dynamics, (forecasts, steps + 1, order).
        modes: The modes of those dynamics.
    """
    max_lag = trajectories.shape[1] - 1
    exponents = np.log(
        np.where(np.abs(modes.values) > MIN_MAGNITUDE, modes.values, MIN_MAGNITUDE).astype(complex)
    )
    rates = np.maximum(np.abs(exponents.real), np.abs(exponents.imag) / (2 * np.pi)).clip(1 / max_lag, 1)
    lags = np.round(max_lag / 2 ** np.round(np.log2(max_lag * rates))).clip(1).astype(int)
    differences = np.empty((len(indices), len(lags)), complex)
    for lag in np.unique(lags):
        with np.errstate(over="ignore", invalid="ignore"):
            errors = _encode_later_rows(model, rows, indices, lag) - trajectories[:, lag]
        errors = np.nan_to_num(errors, nan=DIVERGED_LATENT).clip(-DIVERGED_LATENT, DIVERGED_LATENT)
        differences[:, lags == lag] = _multiply_by_complex(errors, modes.left[:, lags == lag])
    initial_values = _multiply_by_complex(trajectories[:, 0] - trajectories[:, 0].mean(axis=0), modes.left)
    powers = np.exp(lags * exponents)
    inverse_values = initial_values.conj() * invert_scale(np.abs(initial_values) ** 2)
    exponent_errors = np.abs(np.log(1 + differences * inverse_values / powers + MIN_MAGNITUDE))
    return _ModeErrors(
        residuals=np.sqrt(np.mean(np.abs(differences) ** 2, axis=0))
        * invert_scale(initial_values.std(axis=0)),
        eigenvalue_errors=np.median(exponent_errors, axis=0) / np.abs(lags * exponents).clip(1),
    )


def _encode_later_rows(model: Model, rows: EpisodeArray, indices: np.ndarray, lag: int) -> np.ndarray:
    """Encode the rows at `indices` + `lag`, normalized relative to those at `indices`, as a forecast is."""
    states, inputs = rows.get_windows(indices + lag, model.history, 0)
    flat_states = model.normalizer.normalize_states(states, rows.states[indices]).reshape(len(indices), -1)
    flat_inputs = model.normalizer.normalize_inputs(inputs).reshape(len(indices), -1)
    return model.dynamics.encode(np.hstack([flat_states, flat_inputs]))


def _compute_contributions(
    eigenfunctions: np.ndarray, forecasts: np.ndarray, priorities: np.ndarray
) -> np.ndarray:
    """Compute the fraction of the variance of `forecasts` that each mode adds in forward selection.

    Each mode contributes the regressors Re φ and Im φ. Modes that are large only because they cancel each
    other therefore rank low, and variance that several modes share is assigned to the one selected first.

    Args:
        eigenfunctions: The centered φ, (samples, modes), complex.
        forecasts: The centered forecasts, (samples, states).
        priorities: Positive factors on the modes' gains in the selection, (modes,). They keep a mode that
            the log contradicts from taking the variance of one that it confirms.
    """
    sample_count, mode_count = eigenfunctions.shape
    unit_eigenfunctions = eigenfunctions * invert_scale(np.linalg.norm(eigenfunctions, axis=0))
    regressors = to_real_pairs(unit_eigenfunctions).reshape(sample_count, -1)
    gram = regressors.T @ regressors
    # `cross` and the 2 x 2 diagonal blocks of `gram` are deflated by each selected mode.
    cross = regressors.T @ forecasts / max(np.linalg.norm(forecasts), 1e-150)
    cross_by_mode = cross.reshape(mode_count, 2, -1)
    mode_indices = np.arange(mode_count)
    gram_blocks = gram.reshape(mode_count, 2, mode_count, 2)[mode_indices, :, mode_indices] + 1e-9 * np.eye(2)
    projections = np.empty(
        (2 * mode_count, 0)
    )  # of the regressors on an orthonormal basis of the selected ones
    contributions = np.zeros(mode_count)
    for _ in range(min(mode_count, MAX_RANKED_MODE_COUNT)):
        cross_blocks = cross_by_mode @ cross_by_mode.swapaxes(1, 2)
        gains = (np.linalg.inv(gram_blocks) * cross_blocks).sum(axis=(1, 2)) * (contributions == 0)
        best_mode = int((gains * priorities).argmax())
        if gains[best_mode] <= 0:
            break
        contributions[best_mode] = gains[best_mode]
        columns = slice(2 * best_mode, 2 * best_mode + 2)
        inverse_root = np.linalg.inv(np.linalg.cholesky(gram_blocks[best_mode]))
        new_projections = (gram[:, columns] - projections @ projections[columns].T) @ inverse_root.T
        cross -= new_projections @ (inverse_root @ cross[columns])
        projection_blocks = new_projections.reshape(mode_count, 2, 2)
        gram_blocks -= projection_blocks @ projection_blocks.swapaxes(1, 2)
        projections = np.hstack([projections, new_projections])
    return contributions


def _multiply_by_complex(real_matrix: np.ndarray, complex_matrix: np.ndarray) -> np.ndarray:
    """Return `real_matrix` @ `complex_matrix`, at half the cost of a complex product."""
    return (real_matrix @ np.ascontiguousarray(complex_matrix, complex).view(float)).view(complex)


def _decompose_matrix(transition: np.ndarray) -> Eigendecomposition:
    """Return the eigenvalues with Im λ >= 0, and their left and right eigenvectors as columns."""
    eigenvalues, right_vectors = np.linalg.eig(transition)
    indices = np.flatnonzero(eigenvalues.imag >= 0)
    # The left eigenvectors follow from the inverse of the real basis, with Re v and Im v for each pair.
    dual_rows = np.linalg.pinv(np.where(eigenvalues.imag < 0, -right_vectors.imag, right_vectors.real))
    is_pair = eigenvalues.imag[indices] > 0
    pair_vectors = (dual_rows[indices] - 1j * dual_rows[indices + is_pair]).T / 2
    left_vectors = np.where(is_pair, pair_vectors, dual_rows[indices].T)
    return Eigendecomposition(eigenvalues[indices], left_vectors, right_vectors[:, indices])


def _fit_linear_dynamics(trajectories: np.ndarray, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fit z[k+1] = A z[k] + B u[k] + c by least squares to the steps of `trajectories` that are bounded.

    Args:
        trajectories: z[0..steps], (forecasts, steps + 1, order).
        inputs: u[0..steps - 1], (forecasts, steps, inputs).

    Returns:
        A, and the trajectories of the linear dynamics from the same z[0].
    """
    is_bounded = np.abs(trajectories).max(axis=2) < DIVERGED_LATENT
    forecast_indices, steps = np.nonzero(is_bounded[:, :-1] & is_bounded[:, 1:])
    selected = select_evenly_spaced(len(steps), MAX_FORECAST_SAMPLE_COUNT)
    forecast_indices = forecast_indices[selected]
    steps = steps[selected]
    regressors = np.hstack([trajectories[forecast_indices, steps], inputs[forecast_indices, steps]])
    next_latents = trajectories[forecast_indices, steps + 1]
    mean = regressors.mean(axis=0)
    inverse_std = invert_scale(regressors.std(axis=0))
    weights = np.linalg.lstsq((regressors - mean) * inverse_std, next_latents, rcond=1e-6)[0]
    weights *= inverse_std[:, None]
    bias = next_latents.mean(axis=0) - mean @ weights
    linear_trajectories = trajectories.astype(float)
    with np.errstate(over="ignore", invalid="ignore"):
        for step in range(inputs.shape[1]):
            step_regressors = np.hstack([linear_trajectories[:, step], inputs[:, step]])
            linear_trajectories[:, step + 1] = step_regressors @ weights + bias
    return weights[: trajectories.shape[2]].T, linear_trajectories
