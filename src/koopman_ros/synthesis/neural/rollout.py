"""Batched simulation of a policy in closed loop with an emulator, and the gradient of its cost.

The adjoint is written by hand, because torch autograd takes 2.1 times the CPU time for the same gradient. At
the building's default sizes, the 700 updates of one design take 110 s instead of 235 s on one core of an
AMD EPYC (Zen 2). `benchmarks/adjoint.py` measures this.

The batch is the last axis of every array. `koopman_ros.control.neural` defines the policy's symbols.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from koopman_ros.control.neural import POWER_FLOOR, Policy
from koopman_ros.control.wiring import Wiring
from koopman_ros.models.model import Model
from koopman_ros.models.residual_mlp import (
    DenseLayer,
    ResidualMlp,
    apply_activation,
    compute_activation_derivative,
)
from koopman_ros.models.state_space_dynamics import StateSpaceDynamics
from koopman_ros.synthesis.cost import QuadraticCost


class LoopState(NamedTuple):
    """The state of the emulator and the policy between two samples. Every array is (size, batch)."""

    latent: np.ndarray  # z
    states: np.ndarray  # y, decoded from z
    command: np.ndarray  # the last u
    features: np.ndarray  # the last φ
    power: np.ndarray  # e


class Rollout(NamedTuple):
    """The result of `EmulatedLoop.simulate`."""

    final_state: LoopState
    costs: np.ndarray  # (batch,)
    states: np.ndarray  # (steps, states, batch), without sensor noise


class PolicyGradient(NamedTuple):
    """The gradient of a cost with respect to the trainable fields of a `Policy`."""

    mixing: np.ndarray
    gating: np.ndarray


class _StepRecord(NamedTuple):
    """The intermediate values of one step that the backward pass needs."""

    features: np.ndarray
    projections: np.ndarray  # mixing @ features
    power: np.ndarray
    log_power: np.ndarray
    gates: np.ndarray
    unclipped_command: np.ndarray
    command: np.ndarray
    step_preactivations: list[np.ndarray]
    decoder_preactivations: list[np.ndarray]
    states: np.ndarray


class ColumnMlp:
    """A `ResidualMlp` f that acts on column vectors, with its vector-Jacobian product."""

    def __init__(self, network: ResidualMlp, dtype: DTypeLike) -> None:
        def copy_transposed(matrix: ArrayLike) -> np.ndarray:
            return np.array(np.atleast_2d(matrix).T, dtype, order="C")

        self.weight = copy_transposed(network.weight)
        self.bias = copy_transposed(network.bias)
        self.hidden = [
            DenseLayer(copy_transposed(weight), copy_transposed(bias)) for weight, bias in network.hidden
        ]
        self.readout = copy_transposed([] if network.readout is None else network.readout)
        self.activation = network.activation

    def evaluate(self, x: np.ndarray, preactivations: list[np.ndarray]) -> np.ndarray:
        """Return f(x) for x (inputs, batch), and append each hidden layer's input to `preactivations`."""
        linear_term = self.weight @ x + self.bias
        if not self.hidden:
            return linear_term
        for weight, bias in self.hidden:
            preactivations.append(weight @ x + bias)
            x = apply_activation(preactivations[-1], self.activation)
        return linear_term + self.readout @ x

    def backpropagate(self, output_gradient: np.ndarray, preactivations: list[np.ndarray]) -> np.ndarray:
        """Return (df/dx)ᵀ `output_gradient`, at the x for which `evaluate` recorded `preactivations`."""
        if not self.hidden:
            return self.weight.T @ output_gradient
        hidden_gradient = self.readout.T @ output_gradient
        for layer, preactivation in zip(self.hidden[::-1], preactivations[::-1], strict=True):
            derivative = compute_activation_derivative(preactivation, self.activation)
            hidden_gradient = layer.weight.T @ (hidden_gradient * derivative)
        return self.weight.T @ output_gradient + hidden_gradient


class EmulatedLoop:
    """A differentiable closed loop of a policy and a plant model.

    Args:
        model: The emulator, with discrete-time `StateSpaceDynamics`.
        wiring: The policy's sensors and input limits.
        cost: The stage cost over the states of `model` and the commands.
        dtype: The floating-point type of the simulation.
    """

    def __init__(
        self, model: Model, wiring: Wiring, cost: QuadraticCost, dtype: DTypeLike = np.float32
    ) -> None:
        def to_column(values: ArrayLike) -> np.ndarray:
            return np.array(values, dtype)[:, None]

        dynamics = model.dynamics
        assert isinstance(dynamics, StateSpaceDynamics)
        normalizer = model.normalizer
        state_count = len(model.state_names)
        self.dtype = dtype
        self.dt = model.dt
        self.step_network = ColumnMlp(dynamics.step, dtype)
        self.decoder = ColumnMlp(dynamics.decoder, dtype)
        self.input_mean = to_column(normalizer.input_mean)
        self.inverse_input_scale = to_column(normalizer.inverse_input_scale)
        self.state_origin = to_column(normalizer.compute_anchor(np.zeros(state_count)).origin)
        self.state_scale = to_column(normalizer.scale)
        self.low = to_column(wiring.low)
        self.high = to_column(wiring.high)
        self.state_cost_matrix = (cost.output_matrix.T @ cost.output_matrix).astype(dtype)
        self.input_weights = to_column(cost.input_weights)
        self.measured_state_indices = np.flatnonzero(np.isin(model.state_names, wiring.sensor_names))
        self.measured_disturbance_indices = np.flatnonzero(
            np.isin(model.disturbance_names, wiring.sensor_names)
        )

        zero_states = np.zeros((model.history, state_count))
        zero_inputs = np.zeros((model.history - 1, len(model.input_names)))
        self._initial_latent = to_column(
            dynamics.encode(normalizer.normalize_history(zero_states, zero_inputs))
        )
        # By step index. Replacing the records one at a time lets the allocator reuse their memory.
        self._tape: dict[int, _StepRecord] = {}

    @property
    def sensor_count(self) -> int:
        """The number of states and disturbances that the policy measures."""
        return len(self.measured_state_indices) + len(self.measured_disturbance_indices)

    def create_initial_state(self, policy: Policy, batch_size: int) -> LoopState:
        """Return the state of `batch_size` loops whose states and inputs have always been zero."""
        return LoopState(
            latent=self._initial_latent.repeat(batch_size, 1),
            states=np.zeros((len(self.state_scale), batch_size), self.dtype),
            command=np.zeros((len(self.low), batch_size), self.dtype),
            features=np.zeros((policy.mixing.shape[1], batch_size), self.dtype),
            power=np.zeros((len(policy.averaging_rates), batch_size), self.dtype),
        )

    def simulate(
        self,
        policy: Policy,
        initial_state: LoopState,
        disturbances: np.ndarray,
        sensor_noise: np.ndarray,
        tape_offset: int = 0,
    ) -> Rollout:
        """Simulate the loop, and record each step for `compute_gradient`.

        Args:
            policy: The control law.
            initial_state: The state before the first step.
            disturbances: (steps, disturbances, batch).
            sensor_noise: Added to the measurements, (steps, sensors, batch).
            tape_offset: The index under which the first step is recorded.
        """
        latent, states, command, features, power = initial_state
        mixture_count = len(policy.averaging_rates)
        rates = policy.averaging_rates[:, None]
        gate_weights = np.ascontiguousarray(policy.gating[:, :-1])
        gate_bias = policy.gating[:, -1:]
        measured_disturbances = disturbances[:, self.measured_disturbance_indices]
        state_history = []
        command_history = []
        for k, disturbance in enumerate(disturbances):
            filter_states = policy.filter_transition @ features
            features = np.concatenate(
                [states[self.measured_state_indices], measured_disturbances[k], command, filter_states]
            )
            features[: sensor_noise.shape[1]] += sensor_noise[k]
            projections = policy.mixing @ features
            power = power + rates * (projections[:mixture_count] ** 2 - power)
            log_power = np.log(power + POWER_FLOOR)
            gates = np.tanh(gate_weights @ log_power + gate_bias)
            command_terms = projections[mixture_count:].reshape(-1, *command.shape)  # K_j φ
            unclipped_command = command_terms[0] + (gates[:, None] * command_terms[1:]).sum(axis=0)
            command = np.minimum(np.maximum(unclipped_command, self.low), self.high)

            inputs = (np.concatenate([command, disturbance]) - self.input_mean) * self.inverse_input_scale
            step_preactivations: list[np.ndarray] = []
            decoder_preactivations: list[np.ndarray] = []
            latent = self.step_network.evaluate(np.concatenate([latent, inputs]), step_preactivations)
            states = (
                self.decoder.evaluate(latent, decoder_preactivations) * self.state_scale + self.state_origin
            )

            self._tape[tape_offset + k] = _StepRecord(
                features,
                projections,
                power,
                log_power,
                gates,
                unclipped_command,
                command,
                step_preactivations,
                decoder_preactivations,
                states,
            )
            state_history.append(states)
            command_history.append(command)

        y = np.stack(state_history)
        u = np.stack(command_history)
        state_costs = (y * (self.state_cost_matrix @ y)).sum(axis=(0, 1))
        input_costs = (self.input_weights * u * u).sum(axis=(0, 1))
        final_state = LoopState(latent, states, command, features, power)
        return Rollout(final_state, self.dt * (state_costs + input_costs), y)

    def compute_gradient(
        self, policy: Policy, cost_weights: np.ndarray, step_count: int, trained_step_count: int
    ) -> PolicyGradient:
        """Backpropagate the weighted sum of the costs through the recorded steps.

        Args:
            policy: The policy of the recorded steps.
            cost_weights: The weight of each loop's cost, (batch,).
            step_count: The number of recorded steps whose cost is included.
            trained_step_count: The parameters count as constants after this many steps.
        """
        batch_size = len(cost_weights)
        mixture_count = len(policy.averaging_rates)
        order = len(self._initial_latent)
        input_count = len(self.low)
        signal_count = policy.mixing.shape[1] - len(policy.filter_transition)
        rates = policy.averaging_rates[:, None]
        cost_scale = (2 * self.dt * cost_weights).astype(self.dtype)
        mixing_gradient = np.zeros_like(policy.mixing)
        gating_gradient = np.zeros_like(policy.gating)

        # d_x is the gradient of the remaining cost with respect to x.
        d_latent = np.zeros((order, batch_size), self.dtype)
        d_features = np.zeros((policy.mixing.shape[1], batch_size), self.dtype)
        d_power = np.zeros((mixture_count, batch_size), self.dtype)
        for k in reversed(range(step_count)):
            record = self._tape[k]
            d_states = cost_scale * (self.state_cost_matrix @ record.states)
            d_states[self.measured_state_indices] += d_features[: len(self.measured_state_indices)]
            d_decoded = d_states * self.state_scale
            d_latent = d_latent + self.decoder.backpropagate(d_decoded, record.decoder_preactivations)
            d_step_input = self.step_network.backpropagate(d_latent, record.step_preactivations)
            d_latent = d_step_input[:order]
            d_inputs = d_step_input[order:] * self.inverse_input_scale
            d_command = d_inputs[:input_count] + cost_scale * self.input_weights * record.command
            d_command = d_command + d_features[signal_count - input_count : signal_count]
            d_unclipped = d_command * (record.unclipped_command == record.command)

            gated_terms = record.projections[mixture_count + input_count :].reshape(
                -1, input_count, batch_size
            )
            d_gate_input = (gated_terms * d_unclipped).sum(axis=1) * (1 - record.gates * record.gates)
            d_log_power = policy.gating[:, :-1].T @ d_gate_input
            d_power = (1 - rates) * d_power + d_log_power / (record.power + POWER_FLOOR)
            d_mixtures = 2 * rates * record.projections[:mixture_count] * d_power
            d_gated_terms = (record.gates[:, None] * d_unclipped).reshape(-1, batch_size)
            d_projections = np.concatenate([d_mixtures, d_unclipped, d_gated_terms])
            d_features = (
                policy.mixing.T @ d_projections + policy.filter_transition.T @ d_features[signal_count:]
            )
            if k < trained_step_count:
                mixing_gradient += d_projections @ record.features.T
                gating_gradient[:, :-1] += d_gate_input @ record.log_power.T
                gating_gradient[:, -1] += d_gate_input.sum(axis=1)
        return PolicyGradient(mixing_gradient, gating_gradient)
