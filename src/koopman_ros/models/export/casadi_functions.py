"""A model as CasADi functions, for optimal control and for code generation."""

import operator
from collections.abc import Callable, Sequence

import casadi
import numpy as np
from casadi import MX

from koopman_ros.models.export.portable_forecast import PortableForecast
from koopman_ros.models.expressions import Opcode
from koopman_ros.models.parts import ModelParts


class CasadiBackend:
    """The operations of `PortableForecast` on row vectors of type `MX`. Zero weights are left out."""

    def __init__(self) -> None:
        self._constants: dict[int, MX] = {}
        self.operations: dict[Opcode, Callable[..., MX]] = {
            Opcode.CONSTANT: MX,
            Opcode.ADD: operator.add,
            Opcode.SUBTRACT: operator.sub,
            Opcode.MULTIPLY: operator.mul,
            Opcode.DIVIDE: operator.truediv,
        }
        for opcode in Opcode:
            if opcode >= Opcode.SIN:
                self.operations[opcode] = getattr(casadi, opcode.name.lower().replace("abs", "fabs"))

    def convert_array(self, values: np.ndarray) -> MX:
        """Return a constant matrix, or a row for a vector."""
        if id(values) not in self._constants:
            matrix = np.atleast_2d(values).astype(float)
            constant = casadi.DM(matrix) if matrix.size else casadi.DM(*matrix.shape)
            is_sparse = values.ndim == 2 and np.count_nonzero(matrix) < matrix.size / 2
            self._constants[id(values)] = MX(casadi.sparsify(constant) if is_sparse else constant)
        return self._constants[id(values)]

    def concatenate(self, parts: Sequence[MX]) -> MX:
        """Join rows."""
        return casadi.densify(casadi.horzcat(*parts))

    def sum_columns(self, values: MX) -> MX:
        """Return the sum of a row."""
        return casadi.sum2(values)

    def round(self, values: MX) -> MX:
        """Round to the nearest integer."""
        return casadi.floor(values + 0.5)


def create_forecast_function(model: ModelParts, steps: int) -> casadi.Function:
    """Return the function from `states` (history, n) and `inputs` (history - 1 + steps, m) to `forecast`."""
    states = MX.sym("states", model.history, len(model.state_names))
    inputs = MX.sym("inputs", model.history - 1 + steps, len(model.input_names))
    forecast: PortableForecast[MX] = PortableForecast(model)
    rows = forecast.forecast(CasadiBackend(), _split_rows(states), _split_rows(inputs))
    return casadi.Function(
        "forecast", [states, inputs], [casadi.vertcat(*rows)], ["states", "inputs"], ["forecast"]
    )


def create_step_functions(model: ModelParts) -> list[casadi.Function]:
    """Return `PortableForecast.initialize` and `step` as functions of flat vectors, with rows contiguous."""
    forecast: PortableForecast[MX] = PortableForecast(model)
    backend = CasadiBackend()
    states = MX.sym("states", len(model.state_names), model.history)
    past_inputs = MX.sym("past_inputs", len(model.input_names), model.history - 1)
    initial_memory = forecast.initialize(backend, _split_rows(states.T), _split_rows(past_inputs.T))
    memory = MX.sym("memory", 1, forecast.memory_size)
    inputs = MX.sym("inputs", 1, len(model.input_names))
    return [
        casadi.Function("initialize", [states, past_inputs], [initial_memory]),
        casadi.Function("step", [memory, inputs], [forecast.step(backend, memory, inputs)[0]]),
    ]


def _split_rows(matrix: MX) -> list[MX]:
    return [matrix[row, :] if matrix.numel() else MX(1, matrix.shape[1]) for row in range(matrix.shape[0])]
