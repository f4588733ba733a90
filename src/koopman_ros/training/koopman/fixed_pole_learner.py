"""Training of a Koopman autoencoder whose eigenvalues are those of the system's attractors.

A nonlinear decoder forecasts a finite horizon with almost any poles, so the loss does not identify them. A
product of eigenfunctions is an eigenfunction, so the sums of principal exponents form a lattice of true
exponents. Every pole is placed on that lattice, and is not trained.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle

import numpy as np
import torch
from torch import Tensor

from koopman_ros.models.lifted_dynamics import LiftedDynamics
from koopman_ros.training.engine.problem import TrainingProblem
from koopman_ros.training.koopman.attractors import Attractor
from koopman_ros.training.koopman.batches import ForecastBatch
from koopman_ros.training.koopman.learner import InitialModes, KoopmanLearner
from koopman_ros.training.linear.candidate_config import CandidateConfig
from koopman_ros.training.networks.distillation import DistillationSampler
from koopman_ros.training.networks.tensors import to_array

EIGENFUNCTION_WEIGHT = 15.0  # on the sum of the principal modes' residuals
EIGENFUNCTION_BATCH_SIZE = 256
MAX_HARMONIC = 12
DECAY_MULTIPLES = np.unique(np.geomspace(1, 1000, 60).round()) - 1


@dataclass(frozen=True)
class EigenfunctionBatch(ForecastBatch):
    """A `ForecastBatch`, and pairs of logged rows."""

    pair_starts: Tensor  # (pairs, 1) row indices
    pair_lags: Tensor  # (pairs, 1) steps to the second row


class FixedPoleLearner(KoopmanLearner):
    """A `KoopmanLearner` for a system without inputs, with its poles on the lattice of `attractors`."""

    def __init__(
        self,
        problem: TrainingProblem,
        config: CandidateConfig,
        sampler: DistillationSampler,
        attractors: Sequence[Attractor],
    ) -> None:
        self._attractors = attractors
        super().__init__(problem, config, sampler)
        self._log_decay_factors.requires_grad_(False)
        self._angle_offsets.requires_grad_(False)
        self.input_network.requires_grad_(False)  # its bias would make a mode with eigenvalue 1 drift
        eigenvalues = np.exp(to_array(self._compute_log_eigenvalues()))
        principal_eigenvalues = np.exp(
            [0, *np.concatenate([attractor.exponents for attractor in attractors])]
        )
        is_principal = np.isclose(eigenvalues[:, None], principal_eigenvalues, 0, 1e-5).any(axis=1)
        self._principal_indices = torch.from_numpy(np.flatnonzero(is_principal)).to(self.device)
        self._max_lag = min(2 * problem.horizon, sampler.logged_rows.median_length // 2)
        self._logged_indices = sampler.logged_rows.find_window_indices(1, self._max_lag)

    def sample_batch(self, progress: float) -> EigenfunctionBatch:
        """Extend the base class's batch with pairs of logged rows."""
        starts = self.rng.choice(self._logged_indices, (EIGENFUNCTION_BATCH_SIZE, 1))
        lags = self.rng.integers(1, self._max_lag + 1, starts.shape)
        return EigenfunctionBatch(
            **vars(super().sample_batch(progress)),
            pair_starts=torch.from_numpy(starts),
            pair_lags=torch.from_numpy(lags),
        )

    def compute_batch_loss(self, batch: ForecastBatch) -> Tensor:
        """Add the residuals of the principal eigenfunctions on logged rows to the base class's loss.

        They are mean absolute values, because an eigenfunction is singular on the boundary of its basin.
        """
        assert isinstance(batch, EigenfunctionBatch)
        indices = torch.cat([batch.pair_starts, batch.pair_starts + batch.pair_lags], 1)
        encoder_inputs = self.sampler.rows.get_encoder_inputs(indices.flatten(), 1)
        encoded = self.encoder(encoder_inputs).reshape(len(indices), 2, -1, 2)
        initial_values, later_values = torch.view_as_complex(
            encoded.index_select(2, self._principal_indices)
        ).unbind(1)
        log_eigenvalues = self._compute_log_eigenvalues()[self._principal_indices]
        errors = later_values - (batch.pair_lags * log_eigenvalues).exp() * initial_values
        residuals = errors.abs().mean(0) / ((initial_values - initial_values.mean(0)).abs().mean(0) + 1e-12)
        return super().compute_batch_loss(batch) + EIGENFUNCTION_WEIGHT * residuals.sum()

    def _sample_initial_modes(self, linear: LiftedDynamics) -> InitialModes:
        """Move the base class's modes to lattice points, of which the principal ones are used first."""
        modes = super()._sample_initial_modes(linear)
        targets = np.log(modes.eigenvalues.astype(complex) + 1e-30)
        lattice = np.concatenate([_compute_lattice(attractor.exponents) for attractor in self._attractors])
        principal_exponents = np.concatenate([attractor.exponents for attractor in self._attractors])
        is_secondary = ~np.isin(lattice, principal_exponents.round(12))
        use_counts = np.zeros(len(lattice))

        def select_exponent(target: complex, is_allowed: np.ndarray) -> complex:
            """Return the point nearest to `target` among the least used, or `target` if none is allowed."""
            if not is_allowed.any():
                return target
            index = np.lexsort([np.abs(lattice - target), is_secondary, use_counts, ~is_allowed])[0]
            use_counts[index] += 1
            return complex(lattice[index])

        is_linear = ~modes.is_new
        exponents = [
            select_exponent(target, (lattice.imag > 0) == is_complex)
            for target, is_complex in zip(targets[is_linear], modes.is_complex[is_linear], strict=True)
        ]
        is_complex = list(modes.is_complex[is_linear])
        free_count = self.config.order - linear.order
        # The function that is constant on each basin has the exponent 0.
        indicator_count = min(len(self._attractors) - 1, free_count)
        exponents += [0j] * indicator_count
        is_complex += [False] * indicator_count
        free_count -= indicator_count
        new_targets = cycle(targets[modes.is_new])
        while free_count:
            exponents.append(select_exponent(next(new_targets), (lattice.imag == 0) | (free_count > 1)))
            is_complex.append(exponents[-1].imag > 0)
            free_count -= 1 + is_complex[-1]
        return InitialModes(
            np.exp(exponents), np.array(is_complex), np.arange(len(exponents)) >= is_linear.sum()
        )


def _compute_lattice(exponents: np.ndarray) -> np.ndarray:
    """Return the nonzero q s + r d below the Nyquist frequency, for each s in `exponents`.

    d is the real exponent of slowest decay: a principal one, or the sum of a conjugate pair. An oscillatory
    s + d is omitted: over one horizon it resembles s so closely that it would take over the role of s.
    """
    real_exponents = np.where(exponents.imag > 0, 2, 1) * exponents.real
    slowest_decay = real_exponents[real_exponents < 0].max(initial=-1.0)
    harmonics = np.outer(exponents, np.arange(MAX_HARMONIC + 1)).ravel()
    lattice = np.unique(np.add.outer(harmonics, slowest_decay * DECAY_MULTIPLES).round(12))
    is_omitted = np.isin(lattice, (exponents[exponents.imag > 0] + slowest_decay).round(12))
    return lattice[(lattice != 0) & (lattice.imag < np.pi) & ~is_omitted]
