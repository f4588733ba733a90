"""The least-squares initialization of a neural model, and the size of its residuals."""

from dataclasses import dataclass

import numpy as np

from koopman_ros.models.state_space_dynamics import StateSpaceDynamics
from koopman_ros.numerics.indexing import select_evenly_spaced
from koopman_ros.training.engine.problem import TrainingProblem
from koopman_ros.training.linear.arx import ArxModel
from koopman_ros.training.linear.candidate_config import CandidateConfig
from koopman_ros.training.linear.drift_augmentation import add_drift_offsets, sample_drift_offsets

MAX_SAMPLE_COUNT = 4000
MAX_SAMPLED_VALUE_COUNT = 4_000_000


@dataclass(frozen=True)
class LinearInitialization:
    """A linear model, and the statistics that scale the networks which correct it.

    Attributes:
        dynamics: The realization of the ARX model.
        is_unused: A mask, (order,), of the latent coordinates that the linear model leaves at zero.
        is_reduced: Whether the order is below the number of principal components.
        encoder_samples: Samples of the encoder's inputs, (samples, inputs).
        step_samples: Samples of [z, u], in which the unused coordinates are random.
        noise_variance: The smallest one-step error variance among the used coordinates.
        step_error: The RMS one-step error of each coordinate, (order,), with a lower bound.
        decoder_error: The RMS reconstruction error, in normalized units.
    """

    dynamics: StateSpaceDynamics
    is_unused: np.ndarray
    is_reduced: bool
    encoder_samples: np.ndarray
    step_samples: np.ndarray
    noise_variance: float
    step_error: np.ndarray
    decoder_error: float


def compute_initialization(problem: TrainingProblem, config: CandidateConfig) -> LinearInitialization:
    """Realize the ARX model of `config` at its order, and measure the residuals on the training rows."""
    normalizer = problem.normalizer
    rows = problem.rows
    arx_model = config.arx_model
    order = config.order
    coordinates = arx_model.select_coordinates(order)
    dynamics = arx_model.realize(order, problem.settings.is_stable)
    is_unused = np.abs(coordinates).max(axis=0) == 0

    sample_count = min(MAX_SAMPLE_COUNT, MAX_SAMPLED_VALUE_COUNT // len(dynamics.encoder.weight) + 1)
    indices = rows.find_window_indices(arx_model.history, 1)
    indices = indices[select_evenly_spaced(len(indices), sample_count)]
    offsets = sample_drift_offsets(normalizer, np.random.default_rng(0), len(indices))
    encoder_samples = rows.get_encoder_inputs(normalizer, indices, arx_model.history)
    add_drift_offsets(encoder_samples, offsets, arx_model.history)
    latents = dynamics.encoder(encoder_samples)
    step_samples = np.hstack([latents, normalizer.normalize_inputs(rows.inputs[indices])])

    variances = _compute_step_variances(arx_model, coordinates, dynamics, encoder_samples, step_samples)
    states = rows.get_normalized_states(normalizer, indices, np.zeros(1, int))[:, 0] + offsets
    unit_noise = np.random.default_rng(0).standard_normal((len(latents), is_unused.sum()))
    step_samples[:, np.flatnonzero(is_unused)] = latents.std() * unit_noise
    return LinearInitialization(
        dynamics=dynamics,
        is_unused=is_unused,
        is_reduced=order < arx_model.component_count,
        encoder_samples=encoder_samples,
        step_samples=step_samples,
        noise_variance=float(variances[~is_unused].min()),
        step_error=np.sqrt(variances + 0.05 * variances.mean() + 1e-30),
        decoder_error=float(np.sqrt(np.mean((dynamics.decoder(latents) - states) ** 2))),
    )


def _compute_step_variances(
    arx_model: ArxModel,
    coordinates: np.ndarray,
    dynamics: StateSpaceDynamics,
    encoder_samples: np.ndarray,
    step_samples: np.ndarray,
) -> np.ndarray:
    """Compute the one-step error variance of each coordinate: truncation error plus ARX residual."""
    inputs = step_samples[:, dynamics.order :]
    regressors = np.hstack([arx_model.compute_features(encoder_samples), inputs, np.ones((len(inputs), 1))])
    feature_mean = arx_model.mean[: arx_model.feature_count]
    next_latents = (regressors @ arx_model.companion_matrix - feature_mean) @ coordinates
    variances = np.mean((next_latents - dynamics.step(step_samples)) ** 2, axis=0)
    newest_row_map = coordinates[arx_model.newest_row_slice]
    variances += np.einsum("io,io->o", newest_row_map, arx_model.residual_covariance @ newest_row_map).clip(0)
    return variances
