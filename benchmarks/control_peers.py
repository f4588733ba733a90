"""The baselines of nonlinear_control.py: MPC on the true equations, and pytorch-mppi on the learned model."""

from dataclasses import replace

import numpy as np
from numba import njit

from koopman_ros.control.nonlinear.controller import NonlinearMpcController
from koopman_ros.control.nonlinear.predictor import Predictor
from koopman_ros.control.nonlinear.problem import write_policy_command
from koopman_ros.models.sparse_dynamics import SINE, TANH
from koopman_ros.plants.textbook.equations import integrate_sample

TRUE_MODEL_ITERATIONS = 10  # per sample
DIFFERENCE_STEP = 1e-7
MPPI_SAMPLE_COUNT = 500


class TruePredictor(Predictor):
    """A textbook plant's own equations, in the coordinates of `model`, whose history is one row."""

    def __init__(self, model, definition):
        super().__init__(model)
        self._plant = (
            definition.equations.value,
            definition.dt,
            model.normalizer.mean,
            model.normalizer.scale,
        )

    def advance_states(self, states, step):
        _advance_states(self._plant, states, step)

    def simulate_policy(self, problem, nominal_states, policy, step_size, result):
        _simulate_policy(self._plant, problem, nominal_states, policy, step_size, result.states)
        result.outputs[:] = self.decode_state(result.states[1:])

    def linearise_trajectory(self, states, result):
        _linearise_trajectory(self._plant, states, result.transitions)
        result.outputs[..., : self.model.order] = np.diag(self.output_scale)


@njit
def _advance_states(plant, states, step):
    equations, dt, mean, scale = plant
    count = len(mean)
    next_state = integrate_sample(
        equations, states[step, :count] * scale + mean, states[step + 1, count:], dt
    )
    for i in range(count):
        states[step + 1, i] = (next_state[i] - mean[i]) / scale[i]


@njit
def _simulate_policy(plant, problem, nominal_states, policy, step_size, states):
    for step in range(len(states) - 1):
        write_policy_command(problem, nominal_states, policy, step_size, step, states)
        _advance_states(plant, states, step)


@njit
def _linearise_trajectory(plant, states, transitions):
    count = len(plant[2])
    order = states.shape[1]
    for step in range(len(transitions)):
        nominal = states[step : step + 2].copy()
        _advance_states(plant, nominal, 0)
        for index in range(order):
            perturbed = nominal.copy()
            perturbed[0 if index < count else 1, index] += DIFFERENCE_STEP
            _advance_states(plant, perturbed, 0)
            column = index if index < count else order + index - count
            for i in range(count):
                transitions[step, i, column] = (perturbed[1, i] - nominal[1, i]) / DIFFERENCE_STEP


def create_true_model_mpc(controller, definition, task, limits):
    """Return `controller` with the true equations, `task`, `limits`, no bounds and more iterations."""
    region = replace(controller.region, bounds=np.outer([-np.inf, np.inf], np.ones(len(definition.channels))))
    wiring = replace(controller.wiring, low=limits[0].tolist(), high=limits[1].tolist())
    predictor = TruePredictor(controller.model, definition)
    baseline = NonlinearMpcController(wiring, predictor, task, region, controller.horizon, offset_gain=0.0)
    baseline._optimizer._iteration_count = TRUE_MODEL_ITERATIONS
    baseline._max_errors[:] = np.inf
    return baseline


class MppiController:
    """pytorch-mppi with the sparse model, the cost, the horizon and the limits of `controller`.

    Args:
        controller: A nonlinear MPC whose sparse model has a history of one row.
        steady_command: The command at the reference, (inputs,).
        noise_fraction: The standard deviation of the sampled commands, relative to their range.
        temperature: MPPI's λ.
    """

    def __init__(self, controller, steady_command, noise_fraction, temperature):
        import torch
        from pytorch_mppi import MPPI

        def to_tensor(array):
            return torch.tensor(np.asarray(array), dtype=torch.float32)

        normalizer = controller.model.normalizer
        factors = controller.model.dynamics.factors
        terms = controller.model.dynamics.terms
        task = controller.task
        mean = np.concatenate([normalizer.mean, normalizer.input_mean])
        directions = factors.directions / np.concatenate([normalizer.scale, normalizer.input_scale])[:, None]
        offsets = to_tensor(factors.offsets - mean @ directions)
        directions = to_tensor(directions)
        readout = to_tensor(terms.coefficients[:, None] * np.diag(normalizer.scale)[terms.state_indices])
        is_sine = torch.tensor(factors.activations == SINE)
        is_tanh = torch.tensor(factors.activations == TANH)
        factor_indices = torch.tensor(terms.factor_indices.T)
        target = torch.zeros(len(normalizer.mean))
        target[task.tracked_indices] = to_tensor(task.initial_reference)
        periods = to_tensor(controller.region.periods)
        output_matrix = to_tensor(task.output_matrix.T)
        input_weights = to_tensor(task.input_weights)
        trim = to_tensor(steady_command)

        def compute_increments(states, commands):
            values = torch.addmm(offsets, torch.cat([states, commands + trim], dim=1), directions)
            values = torch.where(is_sine, values.sin(), torch.where(is_tanh, values.tanh(), values))
            return values.T[factor_indices].prod(dim=0).T @ readout

        def advance_states(states, commands):
            increments = compute_increments(states, commands)
            if controller.model.dynamics.uses_midpoint:
                increments = compute_increments(states + increments / 2, commands)
            return (states + increments).clamp(-1e3, 1e3)

        def compute_costs(states, commands):
            errors = states - target
            errors = errors - periods * torch.round(errors / (2 * torch.pi))
            return (errors @ output_matrix).square().sum(dim=1) + commands.square() @ input_weights

        low, high = controller.limits - steady_command
        covariance = to_tensor(np.diag((noise_fraction * (high - low)) ** 2))
        torch.manual_seed(0)
        self._to_tensor = to_tensor
        self._steady_command = steady_command
        self._mppi = MPPI(
            advance_states,
            compute_costs,
            len(target),
            covariance,
            MPPI_SAMPLE_COUNT,
            controller.horizon,
            lambda_=temperature,
            u_min=to_tensor(low),
            u_max=to_tensor(high),
        )

    def reset(self):
        self._mppi.U.zero_()

    def command(self, measurement):
        return self._steady_command + self._mppi.command(self._to_tensor(measurement)).numpy()
