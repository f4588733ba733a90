"""Out-of-distribution detection: whether a window of rows resembles the training data.

Three tests read means over a sliding window. Each gives a score whose threshold is 1:

- range: a channel is outside its range in training.
- response: the input-output behaviour has changed, as with a weak motor. The test reads the one-step errors
  of a piecewise linear regression, compressed so that a single impact has little effect.
- setting: a quantity that is constant within an episode and varies between episodes, such as a payload, is
  outside its range. Slow feature analysis finds such quantities without labels.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from koopman_ros.models.error_features import subsample_indices
from koopman_ros.models.normalizer import Normalizer

TEST_NAMES = ("range", "response", "setting")
HOPS_PER_WINDOW = 14  # the window advances, and the tests run, once a hop
# Tapered, so that a mean does not depend on the phase of a periodic motion.
WINDOW_WEIGHTS = np.hanning(HOPS_PER_WINDOW + 2)[1:-1] ** 0.7
WINDOW_WEIGHTS /= WINDOW_WEIGHTS.sum()
# The response and setting tests read at most this many channels.
MAX_MONITORED_STATES = 64
MAX_MONITORED_INPUTS = 32


class NoveltyScores(NamedTuple):
    """The results of the tests on consecutive windows."""

    scores: np.ndarray  # (windows, len(TEST_NAMES)); above 1 is out of distribution
    channel_indices: np.ndarray  # (windows,) the channel farthest out of range, counting states, then inputs


@dataclass(frozen=True)
class NoveltyDetector:
    """The fitted parameters of the three tests. Each matrix multiplies features that end in a constant 1.

    Attributes:
        hop: The number of rows in a hop, shape (1,).
        bounds: Each channel's minimum, its maximum and the excess that scores 1, shape (3, states + inputs).
        regime_weights: Maps transition features to a vector whose argmax is the regime of the row.
        innovation_weights: For each regime, maps transition features to the scaled one-step errors of the
            monitored states, shape (regimes, features, monitored states).
        response_weights: Maps response features to a vector whose norm is the response score.
        setting_weights: Maps setting features to a vector whose norm is the setting score.
    """

    hop: np.ndarray
    bounds: np.ndarray
    regime_weights: np.ndarray
    innovation_weights: np.ndarray
    response_weights: np.ndarray
    setting_weights: np.ndarray

    @property
    def hop_row_count(self) -> int:
        """The number of rows in a hop."""
        return int(self.hop[0])

    @property
    def window_row_count(self) -> int:
        """The number of rows on which one score depends."""
        return HOPS_PER_WINDOW * self.hop_row_count + 2

    def summarize_hops(self, normalizer: Normalizer, states: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        """Return the mean of the tests' features over each hop, excluding the first and the last row.

        Args:
            normalizer: The model's normalization.
            states: Shape (rows, n), in the data's units.
            inputs: Shape (rows - 1, m).

        Returns:
            Shape (hops, features): the channels, the response features, then the setting features.
        """
        transitions = compute_transition_features(normalizer, states, inputs)
        response = compute_response_features(transitions, self.regime_weights, self.innovation_weights)
        setting = compute_setting_features(transitions, self.innovation_weights.shape[2])
        features = np.concatenate([states[1:-1], inputs[1:], response, setting], axis=1)
        return compute_hop_means(features, self.hop_row_count)

    def score_windows(self, summaries: np.ndarray) -> NoveltyScores:
        """Score each window of `HOPS_PER_WINDOW` consecutive rows of `summaries`, from `summarize_hops`."""
        means = compute_window_means(summaries)
        channel_count = self.bounds.shape[1]
        setting_start = means.shape[1] - len(self.setting_weights)
        channel_means = means[:, :channel_count]
        lower, upper, tolerance = self.bounds
        excess = np.maximum(lower - channel_means, channel_means - upper).clip(0) / tolerance
        response = means[:, channel_count:setting_start] @ self.response_weights
        setting = means[:, setting_start:] @ self.setting_weights
        scores = [excess.max(axis=1), np.linalg.norm(response, axis=1), np.linalg.norm(setting, axis=1)]
        return NoveltyScores(np.array(scores).T, excess.argmax(axis=1))


def select_monitored_states(normalizer: Normalizer) -> np.ndarray:
    """Return the indices of the states that the response and setting tests read."""
    normalized_std = normalizer.std * normalizer.inverse_scale
    varying_states = np.flatnonzero(normalized_std > 1e-3 * min(normalized_std.max(), 1))
    return subsample_indices(varying_states, MAX_MONITORED_STATES)


def compute_transition_features(normalizer: Normalizer, states: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    """Return [y[k+1] - y[k], y[k], y[k] - y[k-1], u[k], u[k-1], 1] for each k but the first and the last.

    y and u are the normalized, monitored channels of `states` (rows, n) and `inputs` (rows - 1, m).
    """
    state_indices = select_monitored_states(normalizer)
    input_indices = subsample_indices(np.flatnonzero(normalizer.input_scale), MAX_MONITORED_INPUTS)
    states = normalizer.unwrap_states(states)
    current = states[1:-1]
    origin, sign = normalizer.compute_anchor(current)
    differences = np.diff(states[:, state_indices], axis=0) * normalizer.inverse_scale[state_indices]
    y = ((sign * current - origin) * normalizer.inverse_scale)[:, state_indices]
    u = normalizer.normalize_inputs(inputs)[:, input_indices]
    sign = sign[:, state_indices]
    columns = [sign * differences[1:], y, sign * differences[:-1], u[1:], u[:-1], np.ones((len(current), 1))]
    return np.hstack(columns).clip(-1e6, 1e6)


def compute_response_features(
    transitions: np.ndarray, regime_weights: np.ndarray, innovation_weights: np.ndarray
) -> np.ndarray:
    """Return the soft sign and the log magnitude of each state's one-step error, then the covariates.

    Args:
        transitions: From `compute_transition_features`.
        regime_weights: See `NoveltyDetector`.
        innovation_weights: See `NoveltyDetector`.
    """
    regimes = (transitions @ regime_weights).argmax(axis=1)
    state_count = innovation_weights.shape[2]
    errors = np.empty((len(transitions), state_count), np.float32)
    for regime in set(regimes.tolist()):
        is_member = regimes == regime
        errors[is_member] = transitions[is_member] @ innovation_weights[regime]
    covariates = _compute_covariates(transitions, state_count)
    return np.concatenate([np.tanh(errors / 3), np.log1p(np.abs(errors)), *covariates], axis=1)


def compute_setting_features(transitions: np.ndarray, state_count: int) -> np.ndarray:
    """Return the difference, the value and the magnitude of each state, then the covariates.

    Args:
        transitions: From `compute_transition_features`.
        state_count: The number of monitored states.
    """
    magnitudes = np.sqrt(1 + transitions[:, state_count : 2 * state_count] ** 2)
    covariates = _compute_covariates(transitions, state_count)
    return np.concatenate([transitions[:, : 2 * state_count], magnitudes, *covariates], axis=1)


def compute_hop_means(values: np.ndarray, hop_row_count: int) -> np.ndarray:
    """Return the mean of `values` (rows, features) over each complete hop."""
    complete_rows = values[: len(values) // hop_row_count * hop_row_count]
    return complete_rows.reshape(-1, hop_row_count, values.shape[1]).sum(axis=1) / hop_row_count


def compute_window_means(hop_means: np.ndarray) -> np.ndarray:
    """Return the tapered mean of `hop_means` (hops, features) over each sliding window."""
    window_starts = np.arange(len(hop_means) - HOPS_PER_WINDOW + 1)
    return WINDOW_WEIGHTS @ hop_means[window_starts[:, None] + np.arange(HOPS_PER_WINDOW)]


def _compute_covariates(transitions: np.ndarray, state_count: int) -> list[np.ndarray]:
    """Return the inputs, their magnitudes and a constant 1. The tests regress out what these explain."""
    input_start = 3 * state_count
    input_count = (transitions.shape[1] - input_start - 1) // 2
    inputs = transitions[:, input_start : input_start + input_count]
    return [inputs, np.sqrt(1 + inputs * inputs), transitions[:, -1:]]
