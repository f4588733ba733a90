"""A model as a differentiable torch module."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from koopman_ros.models.arguments import check_positive_integer, validate_arguments
from koopman_ros.models.export.portable_forecast import PortableForecast
from koopman_ros.models.expressions import Opcode
from koopman_ros.models.parts import ModelParts


class ForecastModule(nn.Module):
    """`Model.forecast` on tensors, computed on their device and in their floating-point type.

    The weights are buffers, so gradients flow only to the arguments.

    Attributes:
        history: The number of rows of states that a forecast reads.
    """

    def __init__(self, model: ModelParts) -> None:
        super().__init__()
        self.history = model.history
        self._forecast: PortableForecast[Tensor] = PortableForecast(model)
        self._arrays: list[np.ndarray] = []  # the source of each buffer
        self.forward(torch.zeros(1, len(model.state_names)), torch.zeros(1, len(model.input_names)), 1)

    def forward(self, states: Tensor, inputs: Tensor | None = None, steps: int = 50) -> Tensor:
        """Return the forecast, for arguments that are shaped like those of `Model.forecast`.

        Raises:
            KoopmanError: If an argument has the wrong shape. Values are not checked.
        """
        check_positive_integer("steps", steps)
        input_placeholder = None if inputs is None else np.zeros(inputs.shape)
        arguments = validate_arguments(self._forecast.model, np.zeros(states.shape), input_placeholder, steps)
        states = states.expand(arguments.states.shape)
        inputs = states.new_empty(arguments.inputs.shape) if inputs is None else inputs.to(states.dtype)
        state_rows, input_rows = _pad_rows(
            states.unbind(1), inputs.expand(arguments.inputs.shape).unbind(1), self.history
        )
        future = torch.stack(
            self._forecast.forecast(_TorchBackend(self, states), state_rows, input_rows), dim=1
        )
        return future if arguments.is_batched else future[0]

    def initialize(self, states: Tensor, inputs: Tensor) -> Tensor:
        """Return the memory (batch, size) after `states` (batch, n, channels) and `inputs` (batch, n - 1, m).

        A history shorter than `history` is padded with its first row and the first or else the mean input.
        """
        backend = _TorchBackend(self, states)
        mean_inputs = backend.convert_array(self._forecast.model.normalizer.input_mean).expand(
            len(states), -1
        )
        state_rows, input_rows = _pad_rows(states.unbind(1), [*inputs.unbind(1), mean_inputs], self.history)
        return self._forecast.initialize(backend, state_rows, input_rows[:-1])

    def step(self, memory: Tensor, inputs: Tensor) -> Tensor:
        """Return the memory after `inputs` (batch, m). It ends with the states, in the data's units."""
        return self._forecast.step(_TorchBackend(self, memory), memory, inputs)[0]

    def get_constant(self, values: np.ndarray) -> Tensor:
        """Return the buffer that holds `values`, and register it on first use."""
        index = next(
            (index for index, array in enumerate(self._arrays) if array is values), len(self._arrays)
        )
        if index == len(self._arrays):
            self._arrays.append(values)
            self.register_buffer(f"constant{index}", torch.tensor(np.atleast_2d(values).astype(float)))
        return self.get_buffer(f"constant{index}")


class _TorchBackend:
    """The operations on tensors like `example`, with each constant converted once."""

    def __init__(self, module: ForecastModule, example: Tensor) -> None:
        self._module = module
        self._example = example
        self._constants: dict[int, Tensor] = {}
        self.operations: dict[Opcode, Callable[..., Tensor]] = {
            opcode: getattr(torch, opcode.name.lower()) for opcode in Opcode if opcode >= Opcode.ADD
        }
        self.operations[Opcode.CONSTANT] = example.new_tensor

    def convert_array(self, values: np.ndarray) -> Tensor:
        if id(values) not in self._constants:
            self._constants[id(values)] = self._module.get_constant(values).to(self._example)
        return self._constants[id(values)]

    def concatenate(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts), dim=1)

    def sum_columns(self, values: Tensor) -> Tensor:
        return values.sum(dim=1, keepdim=True)

    def round(self, values: Tensor) -> Tensor:
        return values.round()


def _pad_rows(
    states: Sequence[Tensor], inputs: Sequence[Tensor], history: int
) -> tuple[list[Tensor], list[Tensor]]:
    """Truncate both sequences to `history` rows of states, or pad them by repeating their first row."""
    first_row = len(states) - history
    state_rows, input_rows = (
        [rows[max(row, 0)] for row in range(first_row, len(rows))] for rows in (states, inputs)
    )
    return state_rows, input_rows
