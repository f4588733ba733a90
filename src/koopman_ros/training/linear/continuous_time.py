"""Conversion of a discrete-time linear model to continuous time."""

from dataclasses import replace

import numpy as np
from scipy.linalg import logm

from koopman_ros.models.residual_mlp import ResidualMlp
from koopman_ros.models.state_space_dynamics import StateSpaceDynamics

# One Runge-Kutta step a sample cannot integrate modes that vanish or change sign within that sample.
MAX_DECAY_RATE = 1.5  # [1 / sample]
MAX_FREQUENCY = 2  # [rad / sample]


def to_continuous_time(dynamics: StateSpaceDynamics) -> StateSpaceDynamics:
    """Return the dz/dt whose zero-order-hold discretization is the step of the linear `dynamics`.

    Decay rates are clipped to `MAX_DECAY_RATE`, and modes above `MAX_FREQUENCY` become real.
    """
    step = dynamics.step
    order = dynamics.order
    eigenvalues, eigenvectors = np.linalg.eig(step.weight[:order])
    rates = np.log(eigenvalues.astype(complex) + 1e-30)
    frequencies = np.where(np.abs(rates.imag) < MAX_FREQUENCY, rates.imag, 0)
    rates = rates.real.clip(-MAX_DECAY_RATE) + 1j * frequencies
    augmented_step = np.eye(len(step.weight) + 1)  # acts on [z, u, 1]
    augmented_step[:, :order] = np.vstack([step.weight, step.bias])
    correction = eigenvectors * (np.exp(rates) - eigenvalues) @ np.linalg.pinv(eigenvectors)
    augmented_step[:order, :order] += correction.real
    generator = logm(augmented_step).real[:, :order]
    return replace(dynamics, step=ResidualMlp(generator[:-1], generator[-1]), continuous=True)
