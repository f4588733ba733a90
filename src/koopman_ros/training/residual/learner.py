"""Training a residual ensemble, with each member on its own cross-validation fold."""

import math
import time
from threading import Event
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from koopman_ros.models.dynamics import Dynamics
from koopman_ros.numerics.indexing import select_evenly_spaced
from koopman_ros.training.core.splitting import SMALL_DATASET_ROW_COUNT
from koopman_ros.training.engine.learner import RefitFunction
from koopman_ros.training.engine.problem import TrainingProblem
from koopman_ros.training.linear.candidate_config import CandidateConfig
from koopman_ros.training.networks.gradient_learner import GradientLearner
from koopman_ros.training.networks.tensors import load_tensor, to_array
from koopman_ros.training.residual import network
from koopman_ros.training.residual.export import export_ensemble
from koopman_ros.training.residual.features import EnsembleBase, ResidualWindows
from koopman_ros.training.residual.folds import assign_folds
from koopman_ros.training.residual.network import Coupling, MemberInputs

# A member's batch: logged windows, windows with a truncated history, and windows far from the data.
BATCH_SIZES = (26, 3, 3)
TARGET_STEP_COUNT = 12  # steps of each window that are decoded
# A linear model of one row is inaccurate from the first step on, so early steps are then sampled more often.
SINGLE_ROW_STEP_EXPONENT = 2.5
TRUNCATED_WEIGHT = 0.1  # of the relative error of the windows with a truncated history
OUTLIER_DISTANCE = 2.0  # standard deviations in each feature
OUT_OF_FOLD_WINDOW_COUNT = 128  # for each member
# Added to the out-of-fold coefficient, which underrates the ensemble: it is that of single members, whose
# variance averaging removes, on blocks that the base model was fitted to.
SHRINKAGE_OFFSET = 0.8
MIN_SHRINKAGE = 0.6
# A short log's validation rows are one noisy sample, so they overrule the ensemble only by a clear margin.
SMALL_DATASET_SELECTION_PENALTY = 0.75
REFIT_STEP_COUNT = 600  # without a deadline
MAX_REFIT_STEP_COUNT = 2500  # a refit writes no checkpoints

type Parameters = dict[str, np.ndarray]


class Regularization(NamedTuple):
    """How strongly the members are regularized."""

    weight_decay: float
    noise: float  # the standard deviation of a random offset to each window's features
    outlier_weight: float  # of the squared correction far from the data, which therefore fades out


class OutOfFoldScores(NamedTuple):
    """How the members' corrections c compare with the residuals r on their held-out folds."""

    coefficient: float  # the median regression coefficient of r on c
    error_ratio: float  # |r - c|² / |r|²


class ResidualEnsembleLearner(GradientLearner):
    """Minimizes each member's squared error over the whole horizon, weighted as in the NMSE.

    The exported correction is shrunk if the members do not predict their held-out folds.

    Args:
        problem: The data.
        base: The model to correct, and the features.
        coupling: Determines the class of the model.
        regularization: Of the members.
        windows: Those of `base` on `problem.rows`, if they are already extracted.

    Attributes:
        stop: Ends a refit early once it is set.
    """

    first_round_steps = 400
    max_round_count = 3
    learning_rate_factor = 3.0

    def __init__(
        self,
        problem: TrainingProblem,
        base: EnsembleBase,
        coupling: Coupling,
        regularization: Regularization,
        windows: ResidualWindows | None = None,
    ) -> None:
        is_small = len(problem.rows) < SMALL_DATASET_ROW_COUNT
        config = CandidateConfig(
            base.model.arx_model,
            order=base.dynamics.order + network.MEMBER_COUNT * network.MODE_COUNT,
            width=network.MEMBER_COUNT * network.WIDTH,
            depth=2,
            noise=regularization.noise,
            weight_decay=regularization.weight_decay,
            activation=network.ACTIVATION,
            selection_penalty=SMALL_DATASET_SELECTION_PENALTY if is_small else 1.0,
        )
        super().__init__(problem, config)
        self.compute_dtype = torch.float32
        self.base = base
        self.stop = Event()
        self._regularization = regularization
        windows = windows or base.extract_windows(problem)
        self.windows = windows
        folds = assign_folds(windows.indices, problem.rows.lengths, problem.horizon)
        self._logged_positions = [part[~windows.is_truncated[part]] for part in folds.training]
        self._truncated_positions = [part[windows.is_truncated[part]] for part in folds.training]
        self._held_out_positions = [part[~windows.is_truncated[part]] for part in folds.held_out]
        arrays = (windows.history_features, windows.step_features, windows.input_features, windows.residuals)
        *self._features, self._residuals = (torch.from_numpy(array).to(self.device) for array in arrays)

        self.output_scale = np.sqrt(np.mean(windows.residuals[~windows.is_truncated] ** 2, (0, 1), float))
        error_weights = problem.normalizer.error_weights
        error_weights = error_weights / (np.linalg.norm(error_weights * self.output_scale) + 1e-30)
        self._error_weights = self.to_tensor(error_weights)
        truncated_loss = np.mean(
            (windows.residuals[windows.is_truncated] * error_weights) ** 2, axis=(0, 1)
        ).sum()
        self._truncated_weight = TRUNCATED_WEIGHT / max(float(truncated_loss), 1.0)
        example = MemberInputs(*self._features)
        self.network = network.ResidualNetwork(self.rng, example, len(error_weights), coupling)
        self.add_module("network", self.network.to(self.device))

    def compute_loss(self, progress: float) -> Tensor:
        """Return the members' mean loss, each on its own batch. A loss of 1 is the base model's."""
        logged_count, truncated_count, outlier_count = BATCH_SIZES
        groups = [
            (self._truncated_positions, truncated_count),
            (self._logged_positions, logged_count + outlier_count),
        ]
        positions = np.hstack(
            [[part[self.rng.integers(len(part), size=count)] for part in parts] for parts, count in groups]
        )
        features, residuals = self._gather_windows(positions)
        noise_scales = np.repeat(
            [self.config.noise, OUTLIER_DISTANCE], [truncated_count + logged_count, outlier_count]
        )
        for tensor in (features.history[:, :, None], features.steps, features.inputs):
            shape = (*tensor.shape[:2], 1, tensor.shape[3])
            tensor += self.to_tensor(
                self.rng.standard_normal(shape, np.float32) * noise_scales[:, None, None]
            )
        residuals[:, -outlier_count:] = 0

        step_count = 1 + self.problem.horizon
        target_count = min(TARGET_STEP_COUNT, step_count)
        quantiles = (np.arange(target_count) + self.rng.random()) / target_count
        stratified_steps = step_count * quantiles ** (
            SINGLE_ROW_STEP_EXPONENT if self.base.dynamics.history == 1 else 1
        )
        steps = torch.from_numpy(stratified_steps.astype(int)).to(self.device)
        errors = (self._compute_corrections(features, steps) - residuals[:, :, steps]) * self._error_weights
        window_losses = errors.square().sum(dim=3).mean(dim=2)
        truncated_loss, logged_loss, outlier_loss = (
            losses.mean()
            for losses in window_losses.split([truncated_count, logged_count, outlier_count], dim=1)
        )
        # Scaled like this, the other terms do not limit the accuracy on a log that is nearly deterministic.
        auxiliary_loss = (
            self._truncated_weight * truncated_loss + self._regularization.outlier_weight * outlier_loss
        )
        return logged_loss + logged_loss.detach().clamp(max=1) * auxiliary_loss

    def export(self) -> Dynamics:
        """Return the base model plus the shrunk mean of the members' corrections."""
        return export_ensemble(self.network, self.base, self._estimate_shrinkage() * self.output_scale)

    def score_out_of_fold(self) -> OutOfFoldScores:
        """Evaluate each member on its held-out fold."""
        count = OUT_OF_FOLD_WINDOW_COUNT
        positions = [
            np.resize(fold[select_evenly_spaced(len(fold), count)], count)
            for fold in self._held_out_positions
        ]
        features, residuals = self._gather_windows(np.array(positions))
        with torch.no_grad():
            steps = torch.arange(residuals.shape[2], device=self.device)
            corrections = self._compute_corrections(features, steps) * self._error_weights
        residuals *= self._error_weights
        axes = (1, 2, 3)
        coefficients = (corrections * residuals).sum(axes) / (corrections.square().sum(axes) + 1e-30)
        error_ratio = (corrections - residuals).square().sum() / (residuals.square().sum() + 1e-30)
        return OutOfFoldScores(coefficients.median().item(), error_ratio.item())

    def get_parameters(self) -> Parameters:
        """Return a copy of the members' weights."""
        return {name: to_array(tensor) for name, tensor in self.network.state_dict().items()}

    def set_parameters(self, parameters: Parameters) -> None:
        """Restore the result of `get_parameters`."""
        for name, tensor in self.network.state_dict().items():
            load_tensor(tensor, parameters[name])

    def create_refit(self) -> RefitFunction:
        """Return a function that refits the base model, and continues training the current members."""
        parameters = self.get_parameters()

        def refit_ensemble(full_problem: TrainingProblem, deadline: float) -> Dynamics:
            base = self.base.refit(full_problem)
            self.set_parameters(parameters)
            shrinkage = self._estimate_shrinkage()  # later, the members will have seen their new folds
            learner = ResidualEnsembleLearner(full_problem, base, self.network.coupling, self._regularization)
            learner.set_parameters(parameters)
            learner.output_scale = self.output_scale
            learner.train_until(deadline, self.stop)
            return export_ensemble(learner.network, base, shrinkage * self.output_scale)

        return refit_ensemble

    def train_until(self, deadline: float, stop: Event) -> None:
        """Run one learning-rate schedule, which ends shortly before `deadline`, or once `stop` is set."""
        start_time = time.monotonic()
        step_count = REFIT_STEP_COUNT if deadline == math.inf else MAX_REFIT_STEP_COUNT
        duration = max(0.95 * (deadline - start_time), 1e-9)
        progress = 0.0
        while progress < 1 and not stop.is_set():
            self.step(progress)
            progress = max(self.step_count / step_count, (time.monotonic() - start_time) / duration)

    def _estimate_shrinkage(self) -> float:
        return float(np.clip(SHRINKAGE_OFFSET + self.score_out_of_fold().coefficient, MIN_SHRINKAGE, 1))

    def _gather_windows(self, positions: np.ndarray) -> tuple[MemberInputs, Tensor]:
        """Return copies of the features and the residuals of the windows at `positions` (members, batch)."""
        indices = torch.from_numpy(positions.ravel()).to(self.device)
        *features, residuals = (
            tensor.index_select(0, indices).unflatten(0, positions.shape)
            for tensor in (*self._features, self._residuals)
        )
        return MemberInputs(*features), residuals

    def _compute_corrections(self, features: MemberInputs, steps: Tensor) -> Tensor:
        return self.network(features, steps) * self.to_tensor(self.output_scale)
