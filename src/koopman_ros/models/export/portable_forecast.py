"""The forecast in terms of a few array operations, from which torch, ONNX, CasADi and C all derive theirs.

It is the equivalent of `rollout.forecast_states`. Every value is a matrix with a row for each forecast of a
batch, and a sequence in time is a Python list.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from itertools import pairwise
from typing import NamedTuple, Protocol, Self

import numpy as np

from koopman_ros.models.context import CONTEXT_WINDOW_ROWS, MAX_CONTEXT_MAGNITUDE
from koopman_ros.models.expressions import Opcode, Program
from koopman_ros.models.network_structure import Recurrence
from koopman_ros.models.normalizer import invert_scale
from koopman_ros.models.parts import ModelParts
from koopman_ros.models.residual_mlp import CUBIC_SATURATION, ResidualMlp
from koopman_ros.models.state_space_dynamics import RK4_STAGES
from koopman_ros.models.transformed_dynamics import TransformedDynamics, require_networks


class Matrix(Protocol):
    """A matrix with elementwise arithmetic that broadcasts a single row or column."""

    def __add__(self, other: Self | float) -> Self: ...
    def __sub__(self, other: Self | float) -> Self: ...
    def __mul__(self, other: Self | float) -> Self: ...
    def __truediv__(self, other: Self | float) -> Self: ...
    def __matmul__(self, other: Self) -> Self: ...
    def __getitem__(self, index: tuple[slice, slice]) -> Self: ...


class Backend[T: Matrix](Protocol):
    """The operations of one array library."""

    @property
    def operations(self) -> Mapping[Opcode, Callable[..., T]]:
        """The argument of `Program.evaluate`."""

    def convert_array(self, values: np.ndarray) -> T:
        """Return a constant. A vector becomes one row. `values` is the same object on every call."""

    def concatenate(self, parts: Sequence[T]) -> T:
        """Join matrices side by side."""

    def sum_columns(self, values: T) -> T:
        """Return the sum of each row, as one column."""

    def round(self, values: T) -> T:
        """Round to the nearest integer."""


class MemoryParts[T](NamedTuple):
    """What a forecast carries from one step to the next."""

    z: T
    register: T  # the normalized earlier inputs of a step's window
    origin: T
    sign: T
    states: T  # the newest, in the data's units


class PortableForecast[T: Matrix]:
    """A model as two functions, `initialize` and `step`, on a memory that joins the `MemoryParts`.

    Raises:
        KoopmanError: If the model's dynamics are not composed of networks.
    """

    def __init__(self, model: ModelParts) -> None:
        self.model = model
        self._dynamics = model.dynamics
        self._normalizer = model.normalizer
        self._coordinates = None
        if isinstance(model.dynamics, TransformedDynamics):
            self._dynamics = model.dynamics.inner
            self._normalizer = model.dynamics.feature_normalizer
            self._coordinates = model.dynamics.coordinates
        networks = require_networks(model.dynamics)
        self._networks = networks
        normalizer = self._normalizer
        identity = np.eye(len(normalizer.mean))
        transition_matrix = self._dynamics.transition_matrix
        self._transition = np.empty(0) if transition_matrix is None else transition_matrix.T
        self._drift_mask = identity[normalizer.drifting_indices].sum(axis=0)
        self._periods = normalizer.angle_periods @ identity[normalizer.angle_indices]
        self._inverse_periods = invert_scale(self._periods)
        # Maps a sample to the dot product of each channel's quaternion, if it has one, with its reference.
        self._quaternion_products = np.zeros_like(identity)
        for indices, reference in zip(
            normalizer.quaternion_indices, normalizer.reference_quaternions, strict=True
        ):
            self._quaternion_products[np.ix_(indices, indices)] = reference[:, None]
        self._context_embedding = np.eye(self._dynamics.order)[self._dynamics.order - networks.context_size :]
        self._input_count = len(normalizer.input_mean)
        register_size = (self._dynamics.input_window - 1) * self._input_count
        sizes = [self._dynamics.order, register_size, len(identity), len(identity), len(model.state_names)]
        self._memory_ends = np.cumsum(sizes).tolist()

    @property
    def memory_size(self) -> int:
        """The number of columns of the memory."""
        return self._memory_ends[-1]

    def split_memory(self, memory: T) -> MemoryParts[T]:
        """Return the columns of each part."""
        return MemoryParts(*(memory[:, start:end] for start, end in pairwise([0, *self._memory_ends])))

    def initialize(
        self, backend: Backend[T], states: Sequence[T], inputs: Sequence[T], anchor: T | None = None
    ) -> T:
        """Return the memory at the last of `model.history` rows of `states`, with `inputs` between them.

        The rows are normalized relative to `anchor`, by default the newest of them.
        """
        constant = backend.convert_array
        normalizer = self._normalizer
        features = states
        if coordinates := self._coordinates:
            inputs = inputs[coordinates.lag :]
            rows = zip(states[coordinates.lag :], states, strict=False)
            features = [_evaluate_program(backend, coordinates.forward, *pair) for pair in rows]

        newest = features[-1] if anchor is None else anchor
        take_sign = backend.operations[Opcode.SIGN]
        sign = take_sign(take_sign(newest @ constant(self._quaternion_products)) + 0.5)
        turn_counts = backend.round((newest - constant(normalizer.mean)) * constant(self._inverse_periods))
        origin = turn_counts * constant(self._periods) + constant(normalizer.mean)
        origin = origin + (sign * newest - origin) * constant(self._drift_mask)
        normalized_states = [(sign * row - origin) * constant(normalizer.inverse_scale) for row in features]
        normalized_inputs = [self._normalize_inputs(backend, row) for row in inputs]

        first_row = len(features) - self._dynamics.encoder_history
        recent = backend.concatenate([*normalized_states[first_row:], *normalized_inputs[first_row:]])
        z = _evaluate_mlp(backend, self._networks.encoder, recent)
        if self._networks.context_encoder:
            context = _estimate_context(
                backend, self._networks.context_encoder, normalized_states, normalized_inputs
            )
            z = z + context @ constant(self._context_embedding)
        register = normalized_inputs[len(features) - self._dynamics.input_window :]
        return backend.concatenate([z, *register, origin, sign, states[-1]])

    def step(self, backend: Backend[T], memory: T, inputs: T) -> tuple[T, T]:
        """Return the memory and the states one sample later."""
        z, register, origin, sign, previous_states = self.split_memory(memory)
        window = backend.concatenate([register, self._normalize_inputs(backend, inputs)])
        z = self._advance_latent(backend, z, window)
        decoded = _evaluate_mlp(backend, self._networks.decoder, z)
        states = (decoded * backend.convert_array(self._normalizer.scale) + origin) * sign
        if self._coordinates:
            states = _evaluate_program(backend, self._coordinates.inverse, states, previous_states)
        register = window[:, self._input_count : self._dynamics.input_window * self._input_count]
        return backend.concatenate([z, register, origin, sign, states]), states

    def forecast(self, backend: Backend[T], states: Sequence[T], inputs: Sequence[T]) -> list[T]:
        """Return the rows after `model.history` rows of `states`, one for each further row of `inputs`."""
        history = self.model.history
        trajectory = list(states)
        for step, row in enumerate(inputs[history - 1 :]):
            if step % (self.model.relift_steps or len(inputs)) == 0:
                memory = self.initialize(backend, trajectory[step:], inputs[step : step + history - 1])
            memory, next_states = self.step(backend, memory, row)
            trajectory.append(next_states)
        return trajectory[history:]

    def _normalize_inputs(self, backend: Backend[T], inputs: T) -> T:
        centered = inputs - backend.convert_array(self._normalizer.input_mean)
        return centered * backend.convert_array(self._normalizer.inverse_input_scale)

    def _advance_latent(self, backend: Backend[T], z: T, window: T) -> T:
        networks = self._networks
        constant = backend.convert_array
        if networks.recurrence == Recurrence.MODAL:
            next_z = z @ constant(self._transition) + _evaluate_mlp(backend, networks.step, window)
            if term := networks.bilinear_term:
                products = _evaluate_mlp(backend, term.gate, window) * (z @ constant(term.projection))
                next_z = next_z + products @ constant(term.injection)
            return next_z
        if networks.recurrence == Recurrence.DISCRETE:
            return _evaluate_mlp(backend, networks.step, backend.concatenate([z, window]))
        next_z = z
        derivative = z  # unused by the first stage, whose offset is zero
        for offset, weight in RK4_STAGES:
            stage_z = z + derivative * offset if offset else z
            derivative = _evaluate_mlp(backend, networks.step, backend.concatenate([stage_z, window]))
            next_z = next_z + derivative * weight
        return next_z


def _evaluate_program[T: Matrix](backend: Backend[T], program: Program, current: T, previous: T) -> T:
    current_columns, previous_columns = (
        {column: row[:, column : column + 1] for column in program.list_columns(opcode)}
        for row, opcode in ((current, Opcode.CURRENT), (previous, Opcode.PREVIOUS))
    )
    return backend.concatenate(program.evaluate(current_columns, previous_columns, backend.operations))


def _evaluate_mlp[T: Matrix](backend: Backend[T], network: ResidualMlp, x: T) -> T:
    constant = backend.convert_array
    tanh = backend.operations[Opcode.TANH]
    result = x @ constant(network.weight) + constant(network.bias)
    if network.readout is None:
        return result
    for weight, bias in network.hidden:
        x = x @ constant(weight) + constant(bias)
        if network.activation == "cubic":
            x = x * x * x / (x * x * CUBIC_SATURATION + 1.0)
        elif network.activation == "silu":
            x = (tanh(x * 0.5) + 1.0) * x * 0.5
        else:
            x = tanh(x)
    return result + x @ constant(network.readout)


def _estimate_context[T: Matrix](
    backend: Backend[T], context_encoder: ResidualMlp, states: Sequence[T], inputs: Sequence[T]
) -> T:
    """The equivalent of `context.estimate_context`."""
    absolute = backend.operations[Opcode.ABS]
    size = len(context_encoder.bias) // 2
    terms = []  # a and b², side by side
    for start in range(len(states) - CONTEXT_WINDOW_ROWS + 1):
        window = [states[start]]
        for row in range(start, start + CONTEXT_WINDOW_ROWS - 1):
            window += [inputs[row], states[row + 1]]
        outputs = _evaluate_mlp(backend, context_encoder, backend.concatenate(window))
        b = outputs[:, size : 2 * size]
        change = backend.sum_columns(absolute(states[start + 1] - states[start]))
        terms.append(
            backend.concatenate([outputs[:, 0:size], b * b]) * backend.operations[Opcode.SIGN](change)
        )
    sums = reduce(operator.add, terms)
    context = sums[:, 0:size] / (sums[:, size : 2 * size] + 1.0)
    return (absolute(context + MAX_CONTEXT_MAGNITUDE) - absolute(context - MAX_CONTEXT_MAGNITUDE)) * 0.5
