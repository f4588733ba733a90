"""A builder of ONNX graphs, whose tensors have arithmetic operators."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from onnx import NodeProto, TensorProto, helper, numpy_helper

from koopman_ros.models.expressions import Opcode

_OPERATOR_NAMES = {Opcode.SUBTRACT: "Sub", Opcode.MULTIPLY: "Mul", Opcode.DIVIDE: "Div"}


@dataclass(frozen=True)
class GraphTensor:
    """The output of a node. Its operators add further nodes.

    Runtimes fail on tensors without columns, so such a tensor has no name and no node.
    """

    builder: "GraphBuilder"
    name: str

    def __add__(self, other: "GraphTensor | float") -> "GraphTensor":
        return self.builder.add_node("Add", self, other)

    def __sub__(self, other: "GraphTensor | float") -> "GraphTensor":
        return self.builder.add_node("Sub", self, other)

    def __mul__(self, other: "GraphTensor | float") -> "GraphTensor":
        return self.builder.add_node("Mul", self, other)

    def __truediv__(self, other: "GraphTensor | float") -> "GraphTensor":
        return self.builder.add_node("Div", self, other)

    def __matmul__(self, other: "GraphTensor") -> "GraphTensor":
        if not self.name:
            return self.builder.convert_array(np.zeros(1))
        return self.builder.add_node("MatMul", self, other)

    def __getitem__(self, index: tuple[slice, slice]) -> "GraphTensor":
        """Return `self[:, start:stop]`."""
        if index[1].start == index[1].stop:
            return GraphTensor(self.builder, "")
        return self.builder.add_node("Slice", self, [index[1].start], [index[1].stop], [1])


class GraphBuilder:
    """Collects nodes and deduplicated constants. It is the backend of a `PortableForecast`, in float64.

    Attributes:
        nodes: The nodes so far, in topological order.
    """

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self._constants: dict[tuple[np.dtype, tuple[int, ...], bytes], TensorProto] = {}
        self._name_counter = itertools.count()
        self.operations: dict[Opcode, Callable[..., GraphTensor]] = {
            opcode: partial(self.add_node, _OPERATOR_NAMES.get(opcode, opcode.name.capitalize()))
            for opcode in Opcode
        }
        self.operations[Opcode.CONSTANT] = self._add_constant
        self.operations[Opcode.COS] = lambda angle: self.add_node(
            "Sin", angle + math.pi / 2
        )  # Cos lacks float64
        self.operations[Opcode.ATAN2] = self._add_atan2

    @property
    def initializers(self) -> list[TensorProto]:
        """The constants that the nodes read."""
        return list(self._constants.values())

    def create_tensor(self) -> GraphTensor:
        """Return a tensor with an unused name."""
        return GraphTensor(self, f"t{next(self._name_counter)}")

    def add_node(self, operator: str, *operands: GraphTensor | ArrayLike, **attributes: Any) -> GraphTensor:
        """Add a node with one output, and return that output."""
        if not operands or (isinstance(operands[0], GraphTensor) and not operands[0].name):
            return GraphTensor(self, "")
        tensors = [item if isinstance(item, GraphTensor) else self._add_constant(item) for item in operands]
        output = self.create_tensor()
        self.nodes.append(
            helper.make_node(operator, [item.name for item in tensors], [output.name], **attributes)
        )
        return output

    def convert_array(self, values: np.ndarray) -> GraphTensor:
        """Return a constant."""
        return self._add_constant(values.astype(float))

    def concatenate(self, parts: Sequence[GraphTensor]) -> GraphTensor:
        """Join tensors along their second axis."""
        return self.add_node("Concat", *(part for part in parts if part.name), axis=1)

    def sum_columns(self, values: GraphTensor) -> GraphTensor:
        """Return the sum of each row."""
        return self.add_node("ReduceSum", values, [1])

    def round(self, values: GraphTensor) -> GraphTensor:
        """Round to the nearest integer."""
        return self.add_node("Round", values)

    @contextmanager
    def collect_subgraph_nodes(self) -> Iterator[list[NodeProto]]:
        """Add nodes to the yielded list, and not to `nodes`, inside the `with` block."""
        outer_nodes = self.nodes
        self.nodes = []
        try:
            yield self.nodes
        finally:
            self.nodes = outer_nodes

    def _add_constant(self, values: ArrayLike) -> GraphTensor:
        array = np.asarray(values)
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = numpy_helper.from_array(array, self.create_tensor().name)
        return GraphTensor(self, self._constants[key].name)

    def _add_atan2(self, y: GraphTensor, x: GraphTensor) -> GraphTensor:
        """ONNX has only Atan, which runtimes compute in float32. The result is within 1e-7 rad."""
        add = self.add_node
        ratio = add("Cast", y / (x + 1e-300), to=TensorProto.FLOAT)
        angle = add("Cast", add("Atan", ratio), to=TensorProto.DOUBLE)
        is_left = add("Cast", add("Less", x, 0.0), to=TensorProto.DOUBLE)
        return angle + is_left * add("Sign", y + 1e-300) * math.pi
