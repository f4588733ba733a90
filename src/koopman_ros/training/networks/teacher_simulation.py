"""A teacher model's response to perturbations of the logged inputs, as one batch on the training device."""

import numpy as np
import torch
from torch import Tensor

from koopman_ros.models.state_space_dynamics import StateSpaceDynamics
from koopman_ros.training.engine.problem import TrainingProblem
from koopman_ros.training.networks.device_rows import DeviceRows, TensorWindows, gather_rows
from koopman_ros.training.networks.trainable_mlp import TensorMlp, advance_state

NOISE_KNOT_SPACING = 8  # rows between the knots of the piecewise linear input noise
PERTURBATION_RAMP_ROWS = 15  # over which the input perturbation increases from zero
TIME_SCALE_STD = 0.12  # of its logarithm
INPUT_NOISE_STD = 0.12  # in normalized units
INPUT_GAIN_STD = 0.1
MAX_RELATIVE_MAGNITUDE = 1.5  # of a simulated state, over the largest logged one


class TeacherSimulator:
    """Simulates episodes from random logged histories. A teacher with a context uses the mean context."""

    def __init__(self, problem: TrainingProblem, teacher: StateSpaceDynamics, rows: DeviceRows) -> None:
        logged = problem.batch_rows
        normalizer = problem.normalizer
        self._problem = problem
        self._teacher = teacher
        self._rows = rows
        self._device = rows.states.device
        self._encoder = TensorMlp.from_arrays(teacher.encoder, teacher.dtype, self._device)
        self._step_network = TensorMlp.from_arrays(teacher.step, teacher.dtype, self._device)
        self._decoder = TensorMlp.from_arrays(teacher.decoder, teacher.dtype, self._device)
        self._start_indices = logged.find_window_indices(teacher.encoder_history, 1)
        # Only the states whose origin is fixed have a limit.
        is_limited = ~np.isin(np.arange(len(normalizer.mean)), normalizer.anchored_indices)
        extremes = np.stack([logged.states.min(axis=0), logged.states.max(axis=0)])
        magnitudes = np.abs(extremes - normalizer.mean) * normalizer.inverse_scale
        max_magnitude = MAX_RELATIVE_MAGNITUDE * magnitudes[:, is_limited].max(initial=0)
        self._state_limits = np.where(is_limited, max_magnitude, np.finfo(np.float32).max)

    @torch.no_grad()
    def simulate_episodes(self, seed: int, count: int, length: int) -> tuple[TensorWindows, np.ndarray]:
        """Return `count` episodes of `length` rows, and the indices of those in distribution.

        The episodes are in the data's own units. At least one index is returned.
        """
        rng = np.random.default_rng(seed)
        history = self._teacher.encoder_history
        indices = rng.choice(self._start_indices, count)
        states, past_inputs = self._rows.get_windows(self._to_device(indices), history, 0)
        inputs = torch.cat([past_inputs, self._sample_perturbed_inputs(rng, indices, length + 1)], 1)
        self._rows.reflect_alternate_windows(TensorWindows(states, inputs))
        is_anchored = len(self._problem.normalizer.anchored_indices) > 0
        relift_steps = self._problem.horizon if is_anchored else length
        for start in range(0, length, relift_steps):
            stop = min(start + relift_steps, length)
            future = self._forecast_states(states[:, start:], inputs[:, start : stop + history - 1])
            states = torch.cat([states, future], 1)

        normalized = self._rows.normalizer.normalize_states(states[:, history:], states[:, history - 1])
        magnitudes = np.nan_to_num(normalized.abs_().amax(1).cpu().numpy(), nan=np.inf)
        is_valid = (magnitudes <= self._state_limits).all(axis=1)
        is_valid[magnitudes.max(axis=1).argmin()] = True
        return TensorWindows(states[:, history:], inputs[:, history:]), np.flatnonzero(is_valid)

    def _forecast_states(self, states: Tensor, inputs: Tensor) -> Tensor:
        """Forecast as `rollout.forecast_states` does for arrays."""
        normalizer = self._rows.normalizer
        dtype = self._encoder.weight.dtype
        past_count = states.shape[1] - 1
        latent = self._encoder(normalizer.normalize_history(states, inputs[:, :past_count]).to(dtype))
        trajectory = []
        for step_inputs in normalizer.normalize_inputs(inputs[:, past_count:]).to(dtype).unbind(1):
            latent = advance_state(self._step_network, latent, step_inputs, self._teacher.continuous)
            trajectory.append(self._decoder(latent))
        return normalizer.denormalize_states(torch.stack(trajectory, 1), states[:, -1])

    def _sample_perturbed_inputs(self, rng: np.random.Generator, indices: np.ndarray, steps: int) -> Tensor:
        """Return the logged inputs from each of `indices` on, with random time scale, gain and noise."""
        lengths = self._problem.batch_rows.lengths
        input_scale = self._problem.normalizer.input_scale
        count = len(indices)
        episode_ends = np.cumsum(lengths)
        episode_indices = np.searchsorted(episode_ends, indices, side="right")
        episode_starts = self._to_device((episode_ends - lengths)[episode_indices, None])
        periods = self._to_device(lengths[episode_indices, None] - 1)  # the inputs wrap around at the end
        times = torch.arange(steps, dtype=torch.float64, device=self._device)
        time_scales = self._to_device(np.exp(TIME_SCALE_STD * rng.standard_normal((count, 1))))
        positions = (self._to_device(indices[:, None]) - episode_starts + time_scales * times) % periods
        inputs = _interpolate_rows(self._rows.inputs, episode_starts + positions)

        knot_count = steps // NOISE_KNOT_SPACING + 2
        knots = INPUT_NOISE_STD * input_scale * rng.standard_normal((count * knot_count, len(input_scale)))
        first_knots = self._to_device(np.arange(count)[:, None] * knot_count)
        perturbation = _interpolate_rows(self._to_device(knots), first_knots + times / NOISE_KNOT_SPACING)
        gains = self._to_device(INPUT_GAIN_STD * rng.standard_normal((count, 1, 1)))
        perturbation.addcmul_(gains, inputs - inputs.mean(1, keepdim=True))
        return inputs.addcmul_((times / PERTURBATION_RAMP_ROWS).clamp(max=1)[:, None], perturbation)

    def _to_device(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self._device)


def _interpolate_rows(rows: Tensor, positions: Tensor) -> Tensor:
    """Interpolate `rows` linearly at the fractional row indices `positions`."""
    lower_indices = positions.long()
    upper_rows = gather_rows(rows, (lower_indices + 1).clamp(max=len(rows) - 1))
    return gather_rows(rows, lower_indices).lerp_(upper_rows, positions.frac()[..., None])
