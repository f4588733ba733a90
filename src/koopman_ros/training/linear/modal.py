"""The real modal form of a linear model, which initializes a Koopman model."""

import numpy as np

from koopman_ros.models.lifted_dynamics import LiftedDynamics
from koopman_ros.models.residual_mlp import ResidualMlp
from koopman_ros.training.linear.arx import ArxModel


def compute_modal_form(
    arx_model: ArxModel, order: int | None, stable: bool, input_window: int = 1
) -> LiftedDynamics:
    """Realize an ARX model in eigenvector coordinates, with each mode scaled to unit variance.

    Args:
        arx_model: The fitted model.
        order: The latent size, or None for the ARX model's default.
        stable: Whether to move unstable eigenvalues onto the unit circle.
        input_window: The number of input rows that the input network reads. Only the newest has weights.
    """
    coordinates = arx_model.select_coordinates(order)
    linear = arx_model.realize(order, stable)
    order = coordinates.shape[1]
    feature_count = arx_model.feature_count
    eigenvalues, eigenvectors = np.linalg.eig(linear.step.weight[:order])
    feature_covariance = arx_model.regularized_covariance[:feature_count, :feature_count]
    covariance = coordinates.T @ feature_covariance @ coordinates
    variances = np.einsum("im,im->m", eigenvectors.conj(), covariance @ eigenvectors).real
    eigenvectors = eigenvectors / np.sqrt(variances.clip(1e-12 * variances.max(initial=1e-30)))
    is_complex = eigenvalues.imag > 0  # one of each conjugate pair
    is_real = eigenvalues.imag == 0
    complex_vectors = eigenvectors[:, is_complex]
    pair_columns = np.stack([complex_vectors.real, complex_vectors.imag], axis=-1) * np.sqrt(2)
    modal_basis = np.hstack([pair_columns.reshape(order, -1), eigenvectors[:, is_real].real])

    past_input_weights = np.zeros(((input_window - 1) * arx_model.input_count, order))
    input_network = ResidualMlp(np.vstack([past_input_weights, linear.step.weight[order:]]), linear.step.bias)
    if stable:
        eigenvalues = eigenvalues / np.abs(eigenvalues).clip(1)
    return LiftedDynamics(
        encoder=linear.encoder.transform_output(modal_basis),
        input_network=input_network.transform_output(modal_basis),
        decoder=linear.decoder.transform_input(np.linalg.pinv(modal_basis)),
        complex_poles=np.stack([eigenvalues[is_complex].real, eigenvalues[is_complex].imag], axis=-1),
        real_poles=eigenvalues[is_real].real,
        history=arx_model.history,
        input_window=input_window,
    )
