"""Arithmetic expressions of a row of channels, stored as text and compiled to a list of instructions.

The text is Python syntax, but it is only parsed and never executed. `x[i]` is column i of the current row,
and `p[i]` is state i of the previous row.
"""

import ast
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, Self

import numpy as np

from koopman_ros.errors import KoopmanError

MAX_EXPRESSION_LENGTH = 20_000  # characters
MAX_INTEGER_EXPONENT = 16  # up to this, a power is a product, so that its base may be negative


class Opcode(IntEnum):
    """The operation of an instruction. From `SIN` on, its name in lower case is a function of the text."""

    CONSTANT = 0
    CURRENT = 1
    PREVIOUS = 2
    ADD = 3
    SUBTRACT = 4
    MULTIPLY = 5
    DIVIDE = 6
    SIN = 7
    COS = 8
    TANH = 9
    EXP = 10
    LOG = 11
    SQRT = 12
    ABS = 13
    SIGN = 14
    ATAN2 = 15


FUNCTIONS = {opcode.name.lower(): opcode for opcode in Opcode if opcode >= Opcode.SIN}
NUMPY_OPERATIONS: Mapping[Opcode, Callable[..., np.ndarray]] = {
    opcode: getattr(np, opcode.name.lower().replace("atan", "arctan"))
    for opcode in Opcode
    if opcode >= Opcode.ADD
}
_ROWS = {"x": Opcode.CURRENT, "p": Opcode.PREVIOUS}
_OPERATORS = {
    ast.Add: Opcode.ADD,
    ast.Sub: Opcode.SUBTRACT,
    ast.Mult: Opcode.MULTIPLY,
    ast.Div: Opcode.DIVIDE,
}


class Instruction(NamedTuple):
    """One operation, whose result has the index of the instruction."""

    opcode: Opcode
    operands: tuple[int, ...] = ()  # the indices of earlier instructions
    value: float = 0.0  # of a constant, or the column that is read


@dataclass(frozen=True)
class Program:
    """Several expressions in static single assignment form, with common subexpressions shared.

    Attributes:
        instructions: In order of evaluation.
        outputs: The index of the instruction that gives each expression.
    """

    instructions: list[Instruction]
    outputs: list[int]

    @classmethod
    def compile(cls, expressions: Sequence[str], channel_names: Sequence[str] = ()) -> Self:
        """Compile `expressions`, in which a bare or quoted name of `channel_names` stands for its `x[i]`.

        Raises:
            KoopmanError: If an expression has invalid syntax, or an unknown function or channel.
        """
        compiler = _Compiler(channel_names)
        outputs = [compiler.add_text(expression) for expression in expressions]
        return cls(compiler.instructions, outputs)

    @property
    def source_columns(self) -> list[int | None]:
        """For each expression, i if it is just `x[i]`, and otherwise None."""
        results = [self.instructions[index] for index in self.outputs]
        return [int(result.value) if result.opcode == Opcode.CURRENT else None for result in results]

    def list_columns(self, row: Opcode) -> list[int]:
        """Return the columns that are read from `row`, which is `Opcode.CURRENT` or `Opcode.PREVIOUS`."""
        return sorted(int(value) for opcode, _, value in self.instructions if opcode == row)

    def evaluate[T](
        self,
        current: Sequence[T] | Mapping[int, T],
        previous: Sequence[T] | Mapping[int, T],
        operations: Mapping[Opcode, Callable[..., T]],
    ) -> list[T]:
        """Return the value of each expression, in any array or symbolic type.

        Args:
            current: The columns `x[i]`.
            previous: The columns `p[i]`.
            operations: The function of each opcode from `ADD` on. For `CONSTANT`, one that converts a float.
        """
        values: list[T] = []
        for opcode, operands, value in self.instructions:
            if opcode == Opcode.CONSTANT:
                values.append(operations[opcode](value))
            elif opcode in (Opcode.CURRENT, Opcode.PREVIOUS):
                values.append((current if opcode == Opcode.CURRENT else previous)[int(value)])
            else:
                values.append(operations[opcode](*(values[index] for index in operands)))
        return [values[index] for index in self.outputs]

    def evaluate_rows(self, current: np.ndarray, previous: np.ndarray) -> np.ndarray:
        """Return (..., expressions) for rows (..., columns). A value outside a domain gives NaN."""
        with np.errstate(all="ignore"):
            columns = self.evaluate(
                list(np.moveaxis(current, -1, 0)),
                list(np.moveaxis(previous, -1, 0)),
                {**NUMPY_OPERATIONS, Opcode.CONSTANT: np.asarray},
            )
        return np.stack([np.broadcast_to(column, current.shape[:-1]) for column in columns], axis=-1)

    def to_text(self) -> list[str]:
        """Return the expressions with every channel as `x[i]` or `p[i]`."""
        symbols = {Opcode.ADD: " + ", Opcode.SUBTRACT: " - ", Opcode.MULTIPLY: " * ", Opcode.DIVIDE: " / "}

        def create_formatter(prefix: str, separator: str) -> Callable[..., str]:
            return lambda *operands: f"{prefix}({separator.join(operands)})"

        formatters = {opcode: create_formatter("", symbol) for opcode, symbol in symbols.items()}
        formatters |= {opcode: create_formatter(name, ", ") for name, opcode in FUNCTIONS.items()}
        column_count = 1 + max([0, *self.list_columns(Opcode.CURRENT), *self.list_columns(Opcode.PREVIOUS)])
        current, previous = ([f"{row}[{index}]" for index in range(column_count)] for row in _ROWS)
        return self.evaluate(current, previous, {**formatters, Opcode.CONSTANT: repr})


class _Compiler:
    """Collects the distinct instructions of expressions."""

    def __init__(self, channel_names: Sequence[str]) -> None:
        self.instructions: list[Instruction] = []
        self._indices: dict[Instruction, int] = {}
        self._columns = {name: index for index, name in enumerate(channel_names)}

    def add_text(self, text: str) -> int:
        if len(text) > MAX_EXPRESSION_LENGTH:
            raise KoopmanError(
                f"an expression has {len(text)} characters; the limit is {MAX_EXPRESSION_LENGTH}"
            )
        try:
            return self._add_node(ast.parse(text.strip(), mode="eval").body)
        except (SyntaxError, ValueError, OverflowError, RecursionError, MemoryError, KoopmanError) as error:
            raise KoopmanError(f"the expression '{text[:80]}' is invalid: {error}") from None

    def _add_instruction(self, opcode: Opcode, *operands: int, value: float = 0.0) -> int:
        instruction = Instruction(opcode, operands, float(value))
        if instruction not in self._indices:
            self._indices[instruction] = len(self.instructions)
            self.instructions.append(instruction)
        return self._indices[instruction]

    def _add_node(self, node: ast.expr) -> int:
        add = self._add_instruction
        match node:
            case ast.Name(id=name) | ast.Constant(value=str(name)) if name in self._columns:
                return add(Opcode.CURRENT, value=self._columns[name])
            case ast.Name(id="pi"):
                return add(Opcode.CONSTANT, value=math.pi)
            case ast.Name(id=name) | ast.Constant(value=str(name)):
                raise KoopmanError(f"'{name}' is not a state; quote a name that is not an identifier")
            case ast.Constant(value=int(value) | float(value)):
                return add(Opcode.CONSTANT, value=value)
            case ast.Subscript(value=ast.Name(id=row), slice=ast.Constant(value=int(column))) if (
                row in _ROWS and not self._columns
            ):
                return add(_ROWS[row], value=column)
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int(value) | float(value))):
                return add(Opcode.CONSTANT, value=-value)
            case ast.UnaryOp(op=ast.USub()):
                return add(Opcode.MULTIPLY, add(Opcode.CONSTANT, value=-1), self._add_node(node.operand))
            case ast.BinOp(op=ast.Pow()):
                return self._add_power(self._add_node(node.left), node.right)
            case ast.BinOp() if type(node.op) in _OPERATORS:
                return add(_OPERATORS[type(node.op)], self._add_node(node.left), self._add_node(node.right))
            case ast.Call(func=ast.Name(id=name), keywords=[]) if name in FUNCTIONS:
                argument_count = 2 if FUNCTIONS[name] == Opcode.ATAN2 else 1
                if len(node.args) != argument_count:
                    raise KoopmanError(f"{name} takes {argument_count} arguments, not {len(node.args)}")
                return add(FUNCTIONS[name], *map(self._add_node, node.args))
        raise KoopmanError(
            f"'{ast.unparse(node)[:40]}' is not supported; use numbers, states, + - * / ** and "
            f"{', '.join(FUNCTIONS)}"
        )

    def _add_power(self, base: int, exponent_node: ast.expr) -> int:
        add = self._add_instruction
        exponent_index = self._add_node(exponent_node)
        opcode, _, exponent = self.instructions[exponent_index]
        if opcode != Opcode.CONSTANT or exponent % 1 or not 0 < abs(exponent) <= MAX_INTEGER_EXPONENT:
            return add(Opcode.EXP, add(Opcode.MULTIPLY, exponent_index, add(Opcode.LOG, base)))
        product = base
        for _ in range(int(abs(exponent)) - 1):
            product = add(Opcode.MULTIPLY, product, base)
        return product if exponent > 0 else add(Opcode.DIVIDE, add(Opcode.CONSTANT, value=1), product)
