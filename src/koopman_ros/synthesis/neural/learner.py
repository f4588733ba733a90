"""Optimises a policy by truncated backpropagation through time over a batch of emulated closed loops."""

from math import ceil

import numpy as np

from koopman_ros.control.neural import Policy, build_filter_bank
from koopman_ros.control.wiring import Wiring
from koopman_ros.data.dataset import Dataset
from koopman_ros.errors import KoopmanError, require_module
from koopman_ros.synthesis.neural.disturbances import DisturbanceBatch
from koopman_ros.synthesis.neural.rollout import EmulatedLoop, LoopState, PolicyGradient
from koopman_ros.synthesis.neural.settings import PolicySettings

require_module("torch", "train")
import torch  # noqa: E402

from koopman_ros.training.networks.soap import Soap  # noqa: E402

MAX_FEATURE_COUNT = 1024
WHITENING_REGULARIZATION = 0.01  # added to each variance, since weaker directions are mostly noise
WHITENING_EPISODE_COUNT = 20
WHITENING_ROW_COUNT = 3000  # per episode
WARMUP_UPDATE_COUNT = 30
MAX_AVERAGING_TIME = 400  # [samples], of the power of a mixture
DIVERGENCE_COST_RATIO = 10  # a loop restarts if one window costs this multiple of its whole segment


class PolicyLearner:
    """Minimises the mean relative cost over disturbance segments, starting from the zero policy.

    Each segment's cost is divided by its cost in the `DisturbanceBatch`, so that weak and strong disturbances
    have equal weight. Call `set_training_batch` before the first `update_policy`.

    Args:
        loop: The emulated closed loop.
        data: The logs, from which the feature whitening is estimated.
        wiring: The policy's inputs and their limits.
        settings: The architecture and the optimiser.
        rng: Generates the initial weights, the choice of segments and the sensor noise.

    Raises:
        KoopmanError: If the policy would have more than `MAX_FEATURE_COUNT` features.
    """

    def __init__(
        self,
        loop: EmulatedLoop,
        data: Dataset,
        wiring: Wiring,
        settings: PolicySettings,
        rng: np.random.Generator,
    ) -> None:
        self.loop = loop
        self.settings = settings
        self.rng = rng
        time_constants = [settings.state_memory] * len(loop.measured_state_indices)
        time_constants += [settings.disturbance_memory] * len(loop.measured_disturbance_indices)
        time_constants += [settings.input_memory] * len(wiring.input_names)
        feature_count = len(time_constants) + sum(map(len, time_constants))
        if feature_count > MAX_FEATURE_COUNT:
            raise KoopmanError(
                f"the policy would have {feature_count} features, above the maximum of {MAX_FEATURE_COUNT}; "
                "select fewer 'sensors'"
            )
        self._filter_transition = build_filter_bank(time_constants)
        self._whitening = self._compute_whitening(data, len(wiring.input_names))
        self._averaging_rates = np.geomspace(1, 1 / MAX_AVERAGING_TIME, settings.mixtures)

        # The trainable weights map whitened features to commands in units of a quarter of the input range.
        command_scales = np.tile(np.subtract(wiring.high, wiring.low) / 4, 1 + settings.gates)
        self._output_scales = np.concatenate([np.ones(settings.mixtures), command_scales])[:, None]
        mixture_weights = rng.standard_normal((settings.mixtures, feature_count)) / np.sqrt(feature_count)
        gains = np.zeros((len(command_scales), feature_count))
        gate_input_count = settings.mixtures + 1
        gating = 0.3 * rng.standard_normal((settings.gates, gate_input_count)) / np.sqrt(gate_input_count)
        self._parameters = [
            torch.tensor(values, dtype=torch.float32) for values in (mixture_weights, gains, gating)
        ]
        self._optimiser = Soap(self._parameters, 0.0, True, torch.float32)
        self._average_gradient_norm = np.inf

    def export_policy(self) -> Policy:
        """Return a copy of the current policy, with the whitening and the output scales folded in."""
        mixture_weights, gains, gating = (parameter.numpy() for parameter in self._parameters)
        mixing = self._output_scales * np.vstack([mixture_weights, gains]) @ self._whitening
        arrays = (self._filter_transition, self._averaging_rates, mixing, gating)
        return Policy(*(array.astype(self.loop.dtype) for array in arrays))

    def set_training_batch(self, batch: DisturbanceBatch) -> None:
        """Restart every loop from rest, on a random segment of `batch`.

        Raises:
            KoopmanError: If no segment has a finite, positive cost.
        """
        self._batch = batch
        self._valid_indices = np.flatnonzero(np.isfinite(batch.costs) & (batch.costs > 0))
        if not len(self._valid_indices):
            raise KoopmanError("the emulator diverges under the logged disturbances; increase 'model.steps'")
        self._initial_state = self.loop.create_initial_state(self.export_policy(), self.settings.runs)
        self._state = self._initial_state
        self._segment_indices = self.rng.choice(self._valid_indices, self.settings.runs)
        self._start_rows = self.rng.integers(batch.lengths[self._segment_indices])  # desynchronises the loops

    def update_policy(self, progress: float) -> None:
        """Advance every loop by one window and take a gradient step. `progress` in [0, 1) sets its size."""
        settings = self.settings
        batch = self._batch
        indices = self._segment_indices
        window = settings.window
        step_count = window + settings.lookahead
        policy = self.export_policy()
        disturbances = batch.get_windows(indices, self._start_rows, step_count)
        noise = self._sample_sensor_noise(step_count)

        rollout = self.loop.simulate(policy, self._state, disturbances[:window], noise[:window])
        if settings.lookahead:
            self.loop.simulate(policy, rollout.final_state, disturbances[window:], noise[window:], window)
        cost_weights = batch.lengths.mean() / (window * len(indices) * batch.costs[indices])
        self._apply_gradient(self.loop.compute_gradient(policy, cost_weights, step_count, window), progress)

        self._start_rows += window
        has_diverged = ~(rollout.costs < DIVERGENCE_COST_RATIO * batch.costs[indices])  # also true for NaN
        needs_restart = (self._start_rows >= batch.lengths[indices]) | has_diverged
        self._start_rows[needs_restart] = 0
        self._segment_indices[needs_restart] = self.rng.choice(self._valid_indices, needs_restart.sum())
        state_pairs = zip(self._initial_state, rollout.final_state, strict=True)
        self._state = LoopState(*(np.where(needs_restart, initial, final) for initial, final in state_pairs))

    def _sample_sensor_noise(self, step_count: int) -> np.ndarray:
        """Return uniform noise (step_count, sensors, batch) that is proportional to each sensor's RMS."""
        sensor_rms = self._batch.sensor_rms[:, self._segment_indices]
        noise = self.rng.random((step_count, *sensor_rms.shape), np.float32) - np.float32(0.5)
        noise *= (12**0.5 * self.settings.sensor_noise * sensor_rms).astype(np.float32)
        return noise

    def _apply_gradient(self, policy_gradient: PolicyGradient, progress: float) -> None:
        """Take an optimiser step, unless the gradient is zero or not finite."""
        settings = self.settings
        mixing_gradient = self._output_scales * policy_gradient.mixing @ self._whitening.T
        gradients = [*np.split(mixing_gradient, [settings.mixtures]), policy_gradient.gating]
        norm = np.sqrt(sum(np.sum(gradient**2) for gradient in gradients))
        if not 0 < norm < np.inf:
            return
        clipped_norm = min(norm, 2 * self._average_gradient_norm)  # nearly unstable loops give huge gradients
        self._average_gradient_norm = (
            0.9 * min(self._average_gradient_norm, 10 * clipped_norm) + 0.1 * clipped_norm
        )
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = torch.tensor(gradient * (clipped_norm / norm), dtype=torch.float32)
            if settings.optimiser == "descent":
                parameter -= settings.learning_rate * parameter.grad
        if settings.optimiser == "soap":
            warmup_fraction = (self._optimiser.step_count + 1) / WARMUP_UPDATE_COUNT
            self._optimiser.step(settings.learning_rate * min(warmup_fraction, 1 - progress))

    def _compute_whitening(self, data: Dataset, input_count: int) -> np.ndarray:
        """Return the regularised whitening matrix (features, features) of the features in the logs."""
        samples = []
        for episode in data.episodes[:: ceil(len(data.episodes) / WHITENING_EPISODE_COUNT)]:
            inputs = episode.inputs[:WHITENING_ROW_COUNT]
            states = episode.states[:WHITENING_ROW_COUNT, self.loop.measured_state_indices]
            disturbances = inputs[:, input_count + self.loop.measured_disturbance_indices]
            last_commands = np.roll(inputs[:, :input_count], 1, axis=0)
            features = np.zeros(self._filter_transition.shape[1])
            for signals in np.hstack([states, disturbances, last_commands]):
                features = np.concatenate([signals, self._filter_transition @ features])
                samples.append(features)
        moments = np.transpose(samples) @ np.array(samples) / len(samples)
        feature_rms = np.where(moments.diagonal() > 0, np.sqrt(moments.diagonal()), np.inf)
        variances, axes = np.linalg.eigh(moments / feature_rms / feature_rms[:, None])
        return (axes / np.sqrt(variances + WHITENING_REGULARIZATION)) @ axes.T / feature_rms
