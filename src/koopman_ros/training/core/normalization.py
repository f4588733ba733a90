"""Fitting a model's `Normalizer` to its training rows."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from koopman_ros.data.dataset import Dataset
from koopman_ros.data.resampling.config import ResamplingConfig
from koopman_ros.errors import KoopmanError
from koopman_ros.models.normalizer import Normalizer
from koopman_ros.numerics.indexing import select_evenly_spaced
from koopman_ros.training.core.windows import EpisodeArray


class NormalizerFit(NamedTuple):
    """A normalizer, and the weighting that it applies: "equal" or "energy"."""

    normalizer: Normalizer
    weighting: str


class Moments(NamedTuple):
    """The mean and the standard deviation of each column."""

    mean: np.ndarray
    std: np.ndarray


def fit_normalizer(data: Dataset, rows: EpisodeArray, weighting: str) -> NormalizerFit:
    """Compute the mean and scale of each channel.

    Args:
        data: Says which states are angles and quaternions.
        rows: The training rows.
        weighting: "equal" divides each state by its own standard deviation. "energy" divides all by the
            largest, so that channels count by their amplitude. "auto" chooses from the data.

    Raises:
        KoopmanError: If every state is constant.
    """
    state_indices = {name: index for index, name in enumerate(data.state_names)}
    mean, std = compute_moments(rows.states)
    if not std.any():
        raise KoopmanError("every state is constant in the training data; select channels that vary")
    scale = std.copy()

    quaternion_indices = np.array(
        [[state_indices[name] for name in group] for group in data.quaternion_names], int
    ).reshape(-1, 4)
    reference_quaternions = np.empty((len(quaternion_indices), 4))
    for channels, reference in zip(quaternion_indices, reference_quaternions, strict=True):
        # The dominant eigenvector of qᵀq is a mean orientation that does not depend on the signs.
        reference[:] = np.linalg.eigh(rows.states[:, channels].T @ rows.states[:, channels])[1][:, -1]
        quaternions = rows.states[:, channels]
        signs = np.where(quaternions @ reference < 0, -1, 1)
        mean[channels], scale[channels] = compute_moments(quaternions * signs[:, None])

    angle_indices = np.array([state_indices[name] for name in data.angle_names], int)
    periods = np.array(
        [ResamplingConfig.from_schema(data).rules[name].full_turn for name in data.angle_names]
    )
    mean[angle_indices], scale[angle_indices] = compute_circular_moments(
        rows.states[:, angle_indices], periods
    )

    input_mean, input_scale = compute_moments(rows.inputs)
    is_decaying_field = _is_decaying_field(rows.states, std)
    if weighting == "auto":
        weighting = "energy" if is_decaying_field else "equal"
    if not is_decaying_field:
        is_noise = _find_solver_noise(data.state_names, std)
        scale[is_noise] = 0
        std[is_noise] = 0
        input_scale[_find_solver_noise(data.input_names, input_scale)] = 0
    if weighting == "energy":
        scale = np.where(scale > 0, scale.max(), 0.0)
    normalizer = Normalizer(
        mean=mean,
        scale=scale,
        std=std,
        input_mean=input_mean,
        input_scale=input_scale,
        drifting_indices=np.flatnonzero(scale == 0),  # a constant channel is held at its newest value
        angle_indices=angle_indices,
        angle_periods=periods,
        quaternion_indices=quaternion_indices,
        reference_quaternions=reference_quaternions,
    )
    return NormalizerFit(normalizer, weighting)


def create_drift_normalizer(normalizer: Normalizer, rows: EpisodeArray, horizon: int) -> Normalizer | None:
    """Return a normalizer that measures drifting channels from their newest value, or None if none drifts.

    A channel drifts if a cubic polynomial in time explains 80 % of its variance within episodes. Its scale
    becomes its RMS change over `horizon` steps.
    """
    trend_energy, total_energy = np.zeros((2, len(normalizer.mean)))
    for episode in np.split(rows.states, np.cumsum(rows.lengths)[:-1]):
        samples = episode[select_evenly_spaced(len(episode), 500)]
        samples = samples - samples.mean(axis=0)
        cubic_basis = np.linalg.qr(np.vander(np.linspace(-1, 1, len(samples)), 4))[0]
        rows_per_sample = len(episode) / len(samples)
        trend_energy += rows_per_sample * ((cubic_basis.T @ samples) ** 2).sum(axis=0)
        total_energy += rows_per_sample * (samples**2).sum(axis=0)
    rms_change = compute_rms_change(rows, horizon)
    is_drifting = (trend_energy > 0.8 * total_energy) & (normalizer.scale > 0)
    is_drifting &= (rms_change < normalizer.std) & (rms_change > 0)
    is_drifting[normalizer.quaternion_indices.ravel()] = False  # they are bounded, and their value matters
    if not is_drifting.any():
        return None
    return replace(
        normalizer,
        scale=np.where(is_drifting, rms_change, normalizer.scale),
        drifting_indices=np.union1d(normalizer.drifting_indices, np.flatnonzero(is_drifting)),
    )


def compute_rms_change(rows: EpisodeArray, steps: int) -> np.ndarray:
    """Return the RMS change of each state over `steps` steps."""
    indices = rows.find_window_indices(1, steps)
    indices = indices[select_evenly_spaced(len(indices), 5000)]
    return np.sqrt(np.mean((rows.states[indices + steps] - rows.states[indices]) ** 2, axis=0))


def compute_circular_moments(angles: np.ndarray, periods: np.ndarray) -> Moments:
    """Return each column's circular mean, and its standard deviation within the turn around that."""
    mean = np.angle(np.exp(2j * np.pi / periods * angles).mean(axis=0)) * periods / (2 * np.pi)
    return Moments(mean, compute_moments((angles - mean + periods / 2) % periods).std)


def compute_moments(values: np.ndarray) -> Moments:
    """Return each column's mean and standard deviation. Variation at the rounding level counts as zero."""
    mean = values.mean(axis=0)
    sums, squared_sums = np.zeros((2, values.shape[1]))
    for chunk in np.array_split(values, 1 + values.size // 100_000):  # avoids a copy of a long log
        deviations = chunk - mean
        sums += deviations.sum(axis=0)
        squared_sums += np.einsum("rc,rc->c", deviations, deviations)
    # The mean of the deviations is the rounding error of `mean`.
    std = np.sqrt((squared_sums / len(values) - (sums / len(values)) ** 2).clip(0))
    return Moments(mean, np.where(std > np.maximum(1e-14 * np.abs(mean), 1e-150), std, 0.0))


def _find_solver_noise(names: list[str], std: np.ndarray) -> np.ndarray:
    """Return a mask of simulated joints at rest, whose noise would dominate once scaled to unit variance.

    Only channels of one message field are known to share a unit, so only those are compared.
    """
    fields = np.array([name.rpartition(".")[0] for name in names])
    largest_std = np.array([std[fields == field].max() if field else 0.0 for field in fields])
    return std < np.minimum(1e-7, 1e-6 * largest_std)


def _is_decaying_field(states: np.ndarray, std: np.ndarray) -> bool:
    """Return whether the channels sample one spatially decaying field, as in a chain driven at one end.

    Then most channels carry under a thousandth of the largest one's signal, white noise aside, and the
    amplitudes of neighbouring channels lack the jumps that different units cause.
    """
    indices = select_evenly_spaced(len(states) - 1, 5000)
    mean_squared_change = np.mean((states[indices + 1] - states[indices]) ** 2, axis=0)
    signal_std = np.where(mean_squared_change < 1.5 * std**2, std, 0.0)[std > 0]
    threshold = 1e-3 * std.max()
    log_amplitudes = np.log(std[std > 0].clip(threshold))
    if len(log_amplitudes) < 12 or np.median(signal_std) >= threshold:
        return False
    jump_fraction = min(
        np.mean(np.abs(log_amplitudes[stride:] - log_amplitudes[:-stride]) > np.log(6))
        for stride in (1, 2)  # positions and velocities may alternate
    )
    return bool(jump_fraction < 0.15 and np.diff(np.sort(log_amplitudes)).max() < np.log(6))
