"""The ARX model (DMD with control and time delays), and its state-space realization."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from operator import iadd
from typing import NamedTuple

import numpy as np

from koopman_ros.models.normalizer import Normalizer, flatten_rows
from koopman_ros.models.residual_mlp import ResidualMlp
from koopman_ros.models.state_space_dynamics import StateSpaceDynamics
from koopman_ros.numerics.indexing import select_evenly_spaced
from koopman_ros.numerics.pca import MIN_RELATIVE_VARIANCE, compute_principal_axes
from koopman_ros.numerics.thread_pool import map_in_parallel
from koopman_ros.training.core.serialization import register_record
from koopman_ros.training.core.windows import EpisodeArray
from koopman_ros.training.linear.drift_augmentation import sample_drift_offsets
from koopman_ros.training.linear.stabilization import stabilize_matrix

MAX_ORDER = 256
MIN_HIDDEN_ORDER = 64  # coordinates that are kept in addition to the principal components, if they exist
TRUNCATION_TOLERANCE = 1e-5  # the fraction of the loss that truncated coordinates may add in total
MAX_VARIANCE_FLOOR = 1e-8  # see `ArxModel.regularized_covariance`
MAX_SAMPLE_COUNT = 20_000  # in one regression
MAX_SAMPLED_VALUE_COUNT = 12_000_000  # in one regression
CHUNK_SIZE = 512  # samples that are processed at once, so that they stay in the CPU cache


class _BalancedBasis(NamedTuple):
    coordinates: np.ndarray  # (features, rank)
    truncation_errors: np.ndarray  # (rank - components,) the mean squared error that dropping each adds


@register_record
@dataclass(frozen=True, eq=False)
class ArxModel:
    """The linear model p[k+1] = [h[k], u[k], 1] W.

    p = y `axes` are the principal components of the normalized states y. The feature vector h[k] holds
    `history` rows of p, then the inputs u between those rows.

    Attributes:
        axes: The principal axes, (states, components).
        history: The number of rows of p in h.
        input_count: The number of inputs.
        horizon: The number of forecast steps for which the realization is balanced.
        max_sample_count: The largest number of samples in the regression.
        mean: The mean of [h, u]; empty before fitting.
        moments: The covariance of [h[k], u[k], p[k+1]]; empty before fitting.
        weights: W, (features + inputs + 1, components); empty before fitting.
        ridge: The ridge penalty of the fit.
        loss: The validation loss.
        selection_loss: The cross-validation loss times the sensitivity penalty, by which models are ranked.
        order: After `refit`, the order that validation selected before it.
    """

    axes: np.ndarray
    history: int
    input_count: int
    horizon: int
    max_sample_count: int = MAX_SAMPLE_COUNT
    mean: np.ndarray = field(default_factory=lambda: np.empty(0))
    moments: np.ndarray = field(default_factory=lambda: np.empty(0))
    weights: np.ndarray = field(default_factory=lambda: np.empty(0))
    ridge: float = 0.0
    loss: float = np.inf
    selection_loss: float = np.inf
    order: int | None = None

    @property
    def component_count(self) -> int:
        """The size of p."""
        return self.axes.shape[1]

    @property
    def feature_count(self) -> int:
        """The size of h."""
        return len(self.mean) - self.input_count

    @property
    def newest_row_slice(self) -> slice:
        """The position of p[k] in h[k]."""
        return slice((self.history - 1) * self.component_count, self.history * self.component_count)

    @property
    def covariance(self) -> np.ndarray:
        """The covariance of [h, u]."""
        return self.moments[: len(self.mean), : len(self.mean)]

    @property
    def regularized_covariance(self) -> np.ndarray:
        """`covariance` with the ridge penalty, up to `MAX_VARIANCE_FLOOR`, added to its diagonal.

        A noise-free log leaves directions of h without variance, which a noisy or padded history excites.
        A realization that dropped them would amplify such a history more than the ARX model does.
        """
        return self.covariance + min(self.ridge, MAX_VARIANCE_FLOOR) * np.eye(len(self.mean))

    @cached_property
    def residual_covariance(self) -> np.ndarray:
        """The covariance of the one-step error in p."""
        error_map = np.vstack([-self.weights[:-1], np.eye(self.component_count)])
        return error_map.T @ self.moments @ error_map

    @cached_property
    def companion_matrix(self) -> np.ndarray:
        """The matrix M in h[k+1] = [h[k], u[k], 1] M."""
        input_start = self.history * self.component_count
        identity = np.eye(len(self.weights))
        shifted_components = identity[:, self.component_count : input_start]
        shifted_inputs = identity[:, input_start + self.input_count : -1]
        return np.hstack([shifted_components, self.weights, shifted_inputs])

    @property
    def coordinates(self) -> np.ndarray:
        """The matrix T, (features, rank), in z = h T: first p[k], then the balanced coordinates."""
        return self._balanced_basis.coordinates

    def fit_ridge_path(
        self, rows: EpisodeArray, normalizer: Normalizer, ridges: Sequence[float]
    ) -> Iterator["ArxModel"]:
        """Fit a model of this shape to `rows` for each penalty in `ridges`, in that order."""
        return self.solve_ridge_path(self.compute_gram(rows, normalizer, self.select_samples(rows)), ridges)

    def select_samples(self, rows: EpisodeArray) -> np.ndarray:
        """Return the evenly spaced rows k of `rows` that a regression uses, (samples,)."""
        values_per_sample = self.history * (len(self.axes) + self.input_count)
        sample_count = min(self.max_sample_count, MAX_SAMPLED_VALUE_COUNT // values_per_sample)
        indices = rows.find_window_indices(self.history, 1)
        return indices[select_evenly_spaced(len(indices), sample_count)]

    def compute_gram(self, rows: EpisodeArray, normalizer: Normalizer, indices: np.ndarray) -> np.ndarray:
        """Compute the Gram matrix of [h[k], u[k], p[k+1], 1] over the rows k in `indices`."""
        history = self.history
        state_count = len(self.axes)
        lag_size = history * self.component_count
        size = lag_size + history * self.input_count + self.component_count + 1
        offsets = sample_drift_offsets(normalizer, np.random.default_rng(0), len(indices))

        def compute_chunk_gram(start: int) -> np.ndarray:
            chunk = indices[start : start + CHUNK_SIZE]
            states = rows.get_normalized_states(normalizer, chunk, np.arange(1 - history, 2))
            if len(normalizer.drifting_indices):
                states += offsets[start : start + CHUNK_SIZE, None]
            components = (states.reshape(-1, state_count) @ self.axes).reshape(len(chunk), -1)
            inputs = flatten_rows(rows.get_normalized_inputs(normalizer, chunk, history, 1))
            ones = np.ones((len(chunk), 1))
            samples = np.hstack([components[:, :lag_size], inputs, components[:, lag_size:], ones])
            return samples.T @ samples

        chunk_grams = map_in_parallel(compute_chunk_gram, range(0, len(indices), CHUNK_SIZE))
        return reduce(iadd, chunk_grams, np.zeros((size, size)))

    def solve_ridge_path(self, gram: np.ndarray, ridges: Sequence[float]) -> Iterator["ArxModel"]:
        """Fit a model to the samples in `gram`, from `compute_gram`, for each penalty in `ridges`."""
        component_count = self.component_count
        second_moments = gram / gram[-1, -1]
        joint_mean = second_moments[-1, :-1].copy()
        moments = second_moments[:-1, :-1] - np.outer(joint_mean, joint_mean)
        mean = joint_mean[:-component_count]
        target_mean = joint_mean[-component_count:]
        covariance = moments[:-component_count, :-component_count]
        cross_covariance = moments[:-component_count, -component_count:]
        # The penalty shrinks towards the hold-last forecast, which is the safe one for a small data set.
        hold_weights = np.eye(len(mean), component_count, -self.newest_row_slice.start)
        right_hand_side = cross_covariance - covariance @ hold_weights

        def solve_ridge(ridge: float) -> ArxModel:
            # A penalty below the rounding error of the covariance could leave the system singular.
            damping = max(ridge, 1e-16 * np.trace(covariance))
            slopes = hold_weights + np.linalg.solve(covariance + damping * np.eye(len(mean)), right_hand_side)
            weights = np.vstack([slopes, target_mean - mean @ slopes])
            return replace(self, mean=mean, moments=moments, weights=weights, ridge=ridge)

        return map_in_parallel(solve_ridge, ridges)

    def refit(self, rows: EpisodeArray, normalizer: Normalizer) -> "ArxModel":
        """Fit the model to other `rows`, with the same history, ridge penalty and order."""
        refitted = next(self.fit_ridge_path(rows, normalizer, [self.ridge]))
        return replace(refitted, order=self.select_coordinates(None).shape[1])

    def compute_features(self, encoder_inputs: np.ndarray) -> np.ndarray:
        """Compute h, (batch, features), from the output of `Normalizer.normalize_history`."""
        state_count = len(self.axes)
        input_start = self.history * state_count
        components = encoder_inputs[:, :input_start].reshape(-1, state_count) @ self.axes
        return np.hstack([components.reshape(len(encoder_inputs), -1), encoder_inputs[:, input_start:]])

    def to_encoder_matrix(self, matrix: np.ndarray) -> np.ndarray:
        """Return the matrix E for which x E = `compute_features(x)` `matrix`, for encoder inputs x."""
        input_start = self.history * self.component_count
        row_blocks = matrix[:input_start].reshape(self.history, self.component_count, matrix.shape[1])
        return np.vstack([*(self.axes @ row_blocks), matrix[input_start:]])

    def predict_components(self, features: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        """Forecast the principal components.

        Args:
            features: h[0], (batch, features).
            inputs: Normalized inputs, (batch, history - 1 + steps, inputs).

        Returns:
            p[1..steps], (steps, components, batch).
        """
        component_count = self.component_count
        step_count = inputs.shape[1] - self.history + 1
        lag_size = self.history * component_count
        flat_inputs = np.ascontiguousarray(flatten_rows(inputs).T)
        state_weights = self.weights[:lag_size].T
        input_weights = self.weights[lag_size:-1].T
        bias = self.weights[-1:].T
        trajectory = np.empty((lag_size + step_count * component_count, len(features)))
        trajectory[:lag_size] = features[:, :lag_size].T
        with np.errstate(over="ignore", invalid="ignore"):
            for step in range(step_count):
                start = step * component_count
                stop = start + lag_size
                recent_inputs = flat_inputs[
                    step * self.input_count : (step + self.history) * self.input_count
                ]
                trajectory[stop : stop + component_count] = (
                    state_weights @ trajectory[start:stop] + input_weights @ recent_inputs + bias
                )
        return trajectory[lag_size:].reshape(step_count, component_count, len(features))

    def select_coordinates(self, order: int | None) -> np.ndarray:
        """Return the first `order` columns of `coordinates`, padded with zero columns if there are fewer.

        If `order` is None, `TRUNCATION_TOLERANCE` determines the number of columns.
        """
        order = order or self.order
        column_count = order or self._select_order()
        basis = self.coordinates if column_count > self.component_count else self._newest_row_selector
        selected = basis[:, :column_count]
        padding = order - selected.shape[1] if order else 0
        return np.pad(selected, ((0, 0), (0, padding)))

    def realize(self, order: int | None, stable: bool) -> StateSpaceDynamics:
        """Compute the state-space model in z = (h - mean) `select_coordinates(order)` by least squares.

        Args:
            order: The size of z, or None to select it by `TRUNCATION_TOLERANCE`.
            stable: Whether to move unstable eigenvalues onto the unit circle.
        """
        coordinates = self.select_coordinates(order)
        key = (coordinates.shape[1], stable)
        if key not in self._realization_cache:
            self._realization_cache[key] = self._project_dynamics(coordinates, stable)
        return self._realization_cache[key]

    @cached_property
    def _realization_cache(self) -> dict[tuple[int, bool], StateSpaceDynamics]:
        """Realizations by order and stability, which the baseline and the candidates share."""
        return {}

    @property
    def _newest_row_selector(self) -> np.ndarray:
        """The matrix that selects p[k] from h[k]."""
        return np.eye(self.feature_count, self.component_count, -self.newest_row_slice.start)

    @cached_property
    def _balanced_basis(self) -> _BalancedBasis:
        """The basis of a balanced truncation that uses the data's covariance as controllability Gramian.

        The coordinates after p are the leading singular directions of the free response, whitened by the
        covariance of h conditional on p.
        """
        selector = self._newest_row_selector
        if self.history == 1:
            return _BalancedBasis(selector, np.empty(0))
        feature_count = self.feature_count
        newest = self.newest_row_slice
        gramian = self._compute_observability_gramian()
        covariance = self.regularized_covariance[:feature_count, :feature_count]
        min_variance = MIN_RELATIVE_VARIANCE * np.trace(covariance)

        regression = np.linalg.pinv(covariance[newest, newest], MIN_RELATIVE_VARIANCE) @ covariance[newest]
        residual_map = np.eye(feature_count) - selector @ regression
        variances, axes = compute_principal_axes(residual_map.T @ covariance @ residual_map, feature_count)
        has_variance = variances > min_variance
        covariance_root = axes[:, has_variance] * np.sqrt(variances[has_variance])
        whitening = axes[:, has_variance] / np.sqrt(variances[has_variance])

        energies, directions = compute_principal_axes(
            covariance_root.T @ gramian @ covariance_root, MAX_ORDER * 8
        )
        is_observable = energies > min_variance
        # Weakly observable directions get a small scale, so that networks depend on them less.
        scales = 0.5 * (energies[is_observable] / energies.max(initial=1e-300)) ** 0.5
        hidden_coordinates = residual_map @ whitening @ directions[:, is_observable] * scales.clip(1e-3)
        truncation_errors = energies[is_observable] / (self.horizon * len(self.axes))
        return _BalancedBasis(np.hstack([selector, hidden_coordinates]), truncation_errors)

    def _compute_observability_gramian(self) -> np.ndarray:
        """Compute the observability Gramian of h over `horizon` steps, (features, features)."""
        feature_count = self.feature_count
        input_count = self.input_count
        newest = self.newest_row_slice
        response = self._newest_row_selector
        gramian = np.zeros((feature_count, feature_count))
        chunk_count = -(-self.horizon * self.component_count // CHUNK_SIZE)
        for steps in np.array_split(np.arange(self.horizon), chunk_count):
            responses = []
            for _ in steps:
                # The product with `companion_matrix`, which apart from the weights is a shift by one row.
                product = self.weights[:feature_count] @ response[newest]
                product[self.component_count : newest.stop] += response[: newest.start]
                product[newest.stop + input_count :] += response[newest.stop : feature_count - input_count]
                response = product
                responses.append(response)
            stacked = np.hstack(responses)
            gramian += stacked @ stacked.T
        return gramian

    def _select_order(self) -> int:
        """Return the order at which the truncation error is negligible, within the limits on the order."""
        tail_errors = np.cumsum(self._balanced_basis.truncation_errors[::-1])
        significant_count = int(np.sum(tail_errors > TRUNCATION_TOLERANCE * min(self.loss, 1)))
        hidden_order = max(min(significant_count, MAX_ORDER - self.component_count), MIN_HIDDEN_ORDER)
        return self.component_count + hidden_order

    def _project_dynamics(self, coordinates: np.ndarray, stable: bool) -> StateSpaceDynamics:
        """Regress z[k+1] on [z[k], u[k], 1], for z = (h - mean) `coordinates`."""
        feature_count, order = coordinates.shape
        projection = np.zeros(
            (feature_count + self.input_count, order + self.input_count)
        )  # [h, u] to [z, u]
        projection[:feature_count, :order] = coordinates
        projection[feature_count:, order:] = np.eye(self.input_count)
        next_state_map = self.companion_matrix @ coordinates
        covariance = self.regularized_covariance
        gram = projection.T @ covariance @ projection
        # An infinite scale removes a coordinate that has no variance.
        scale = np.where(np.diag(gram) > 0, np.sqrt(np.abs(np.diag(gram))), np.inf)[:, None]
        correlation = gram / scale / scale.T
        gram_inverse = np.linalg.pinv(correlation, MIN_RELATIVE_VARIANCE, hermitian=True) / scale / scale.T
        weight = gram_inverse @ projection.T @ covariance @ next_state_map[:-1]
        if stable:
            weight[:order] = stabilize_matrix(weight[:order])
        latent_mean = self.mean[:feature_count] @ coordinates
        next_state_mean = self.mean @ next_state_map[:-1] + next_state_map[-1]
        bias = next_state_mean - latent_mean - self.mean[feature_count:] @ weight[order:]

        decoder_weight = np.eye(order, self.component_count) @ self.axes.T
        decoder_bias = self.mean[self.newest_row_slice] @ self.axes.T
        return StateSpaceDynamics(
            encoder=ResidualMlp(self.to_encoder_matrix(coordinates), -latent_mean),
            step=ResidualMlp(weight, bias),
            decoder=ResidualMlp(decoder_weight, decoder_bias),
            history=self.history,
        )
