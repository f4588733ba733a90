"""A dense layer for Numba, as register-tiled SIMD code generated in LLVM IR.

A forecast is dozens of small matrix products. BLAS spends as long packing such operands as multiplying them,
and may wake other threads. These tiles keep their accumulators in registers and do neither.

`benchmarks/simd.py` replaces this layer in a 50-step forecast of the A1 quadruped's size. CPU time relative
to this code, on an AMD EPYC Zen 2 (AVX2):

                       simple loops with fastmath    np.dot
    Koopman (109 µs)   2.9                           1.24
    neural (397 µs)    1.4                           1.08

`np.dot` would also make the predictor load SciPy's BLAS, about 12 MB.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba import config, njit, types
from numba.core import cgutils, codegen
from numba.core.base import BaseContext
from numba.core.typing.templates import Signature
from numba.extending import intrinsic

from koopman_ros.models.residual_mlp import ACTIVATIONS, CUBIC_SATURATION

TANH = ACTIVATIONS.index("tanh")
CUBIC = ACTIVATIONS.index("cubic")

# The features that Numba compiles for. They are part of its cache key, and the host's own may not be, so a
# cached kernel always has the LANE_COUNT to which the weights are padded.
_CONFIGURED_FEATURES: str | None = config.CPU_FEATURES  # type: ignore[attr-defined]
_TARGET_FEATURES = codegen.get_host_cpu_features() if _CONFIGURED_FEATURES is None else _CONFIGURED_FEATURES
_HAS_AVX512 = "+avx512f" in _TARGET_FEATURES.split(",")

# A tile's accumulators must fit the vector registers, of which AVX-512 has 32 and AVX2 has 16.
LANE_COUNT = 16 if _HAS_AVX512 else 8
TILE_ROWS = 5
TILE_VECTORS = 4 if _HAS_AVX512 else 2
SINGLE_ROW_TILE_VECTORS = 3 * TILE_VECTORS

# The entries of a layer descriptor, an integer array that locates one layer in a flat array of weights.
LAYER_OFFSET = 0  # the index of the first weight
LAYER_DEPTH = 1  # the number of stored rows, without the bias row that follows them
LAYER_WIDTH = 2  # the number of columns, a multiple of LANE_COUNT
LAYER_IS_BFLOAT16 = 3  # whether the matrix is the result of `pack_bfloat16`


class MatrixView(NamedTuple):
    """A row-major matrix inside a flat array."""

    data: np.ndarray
    offset: int  # the index of the first element
    stride: int  # the distance between rows, in elements


def pack_bfloat16(matrix: np.ndarray) -> np.ndarray | None:
    """Pack each pair of rows of a float32 matrix into one row of bfloat16 pairs, if that is lossless.

    A vector-matrix product is bound by cache bandwidth, so it gains from reading half as many bytes.

    Returns:
        Shape (rows / 2, columns), or None if the row count is odd or a value is not exact in bfloat16.
    """
    if matrix.dtype != np.float32 or len(matrix) % 2:
        return None
    bits = matrix.view(np.uint32)
    if (bits & 0xFFFF).any():
        return None
    return (bits[::2] | bits[1::2] >> 16).view(np.float32)


class _TileEmitter:
    """Emits the IR of out[r, c] = initial[r, c] + Σ_k x[r, k] weights[k, c] for one tile."""

    # The positions of the intrinsic's arguments. The first four are `MatrixView`s.
    X, WEIGHTS, INITIAL, OUT, DEPTH, VECTOR_COUNT = range(6)

    def __init__(
        self, context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> None:
        self._context = context
        self._builder = builder
        self._signature = signature
        self._arguments = arguments
        scalar_type = signature.args[self.X][0].dtype
        self._scalar_bytes = scalar_type.bitwidth // 8
        self._vector_type = ir.VectorType(context.get_value_type(scalar_type), LANE_COUNT)
        self._index_type = context.get_value_type(types.intp)

    def emit_dispatch(self, row_count: int, max_vector_count: int, is_bfloat16: bool) -> None:
        """Emit one unrolled tile for each vector count, and select among them at run time."""
        for vector_count in range(1, max_vector_count + 1):
            is_selected = self._builder.icmp_signed(
                "==", self._arguments[self.VECTOR_COUNT], self._index_type(vector_count)
            )
            with self._builder.if_then(is_selected):
                self._emit_tile(row_count, vector_count, is_bfloat16)

    def _emit_tile(self, row_count: int, vector_count: int, is_bfloat16: bool) -> None:
        builder = self._builder
        index_type = self._index_type
        accumulators = {}  # LLVM promotes these stack slots to registers
        for row in range(row_count):
            for vector in range(vector_count):
                initial = self._load_vector(self.INITIAL, index_type(row), vector)
                accumulators[row, vector] = cgutils.alloca_once_value(builder, initial)
        with cgutils.for_range(builder, self._arguments[self.DEPTH]) as loop:
            stored_row = [
                self._load_vector(self.WEIGHTS, loop.index, vector) for vector in range(vector_count)
            ]
            weight_rows = self._unpack_bfloat16(stored_row) if is_bfloat16 else [stored_row]
            for position, weight_row in enumerate(weight_rows):
                k = builder.add(builder.mul(loop.index, index_type(len(weight_rows))), index_type(position))
                for row in range(row_count):
                    x = self._broadcast_scalar(
                        builder.load(self._compute_address(self.X, index_type(row), k))
                    )
                    for vector, weight in enumerate(weight_row):
                        self._accumulate_product(accumulators[row, vector], x, weight)
        for (row, vector), accumulator in accumulators.items():
            address = self._compute_vector_address(self.OUT, index_type(row), vector)
            builder.store(builder.load(accumulator), address, align=self._scalar_bytes)

    def _compute_address(self, operand: int, row: ir.Value, column: ir.Value) -> ir.Value:
        builder = self._builder
        array, offset, stride = cgutils.unpack_tuple(builder, self._arguments[operand])
        array_type = self._signature.args[operand][0]
        data = self._context.make_array(array_type)(self._context, builder, array).data
        return builder.gep(data, [builder.add(builder.add(offset, builder.mul(row, stride)), column)])

    def _compute_vector_address(self, operand: int, row: ir.Value, vector: int) -> ir.Value:
        address = self._compute_address(operand, row, self._index_type(vector * LANE_COUNT))
        return self._builder.bitcast(address, self._vector_type.as_pointer())

    def _load_vector(self, operand: int, row: ir.Value, vector: int) -> ir.Value:
        return self._builder.load(
            self._compute_vector_address(operand, row, vector), align=self._scalar_bytes
        )

    def _broadcast_scalar(self, scalar: ir.Value) -> ir.Value:
        first_lane = self._builder.insert_element(self._vector_type(ir.Undefined), scalar, ir.IntType(32)(0))
        mask = ir.Constant(ir.VectorType(ir.IntType(32), LANE_COUNT), [0] * LANE_COUNT)
        return self._builder.shuffle_vector(first_lane, first_lane, mask)

    def _accumulate_product(self, accumulator: ir.Value, x: ir.Value, weight: ir.Value) -> None:
        builder = self._builder
        product = builder.fmul(x, weight, flags=["contract"])  # "contract" permits a fused multiply-add
        builder.store(builder.fadd(builder.load(accumulator), product, flags=["contract"]), accumulator)

    def _unpack_bfloat16(self, stored_row: list[ir.Value]) -> list[list[ir.Value]]:
        """Return the two rows that `pack_bfloat16` stored in the high and the low halves of `stored_row`."""
        builder = self._builder
        integer_type = ir.VectorType(ir.IntType(8 * self._scalar_bytes), LANE_COUNT)
        words = [builder.bitcast(vector, integer_type) for vector in stored_row]
        high_row = [builder.and_(word, integer_type([-(1 << 16)] * LANE_COUNT)) for word in words]
        low_row = [builder.shl(word, integer_type([16] * LANE_COUNT)) for word in words]
        return [[builder.bitcast(word, self._vector_type) for word in row] for row in (high_row, low_row)]


def _create_tile_intrinsic(row_count: int, max_vector_count: int, is_bfloat16: bool) -> Callable[..., None]:
    """Return the intrinsic `(x, weights, initial, out, depth, vector_count)` of a `_TileEmitter` tile."""

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> None:
        emitter = _TileEmitter(context, builder, signature, arguments)
        emitter.emit_dispatch(row_count, max_vector_count, is_bfloat16)

    def resolve_types(_, x, weights, initial, out, depth, vector_count):  # type: ignore[no-untyped-def]
        return types.void(x, weights, initial, out, types.intp, types.intp), generate_code

    return intrinsic(resolve_types)


_multiply_tile = _create_tile_intrinsic(TILE_ROWS, TILE_VECTORS, is_bfloat16=False)
_multiply_row = _create_tile_intrinsic(1, SINGLE_ROW_TILE_VECTORS, is_bfloat16=False)
_multiply_bfloat16_row = _create_tile_intrinsic(1, SINGLE_ROW_TILE_VECTORS, is_bfloat16=True)


@njit(cache=True, inline="always")
def _choose_vector_count(remaining_columns: int, max_vector_count: int) -> int:
    """Return the width of the next tile. Widths are balanced, since a narrow tile is bound by FMA latency."""
    remaining_vectors = remaining_columns // LANE_COUNT
    tile_count = (remaining_vectors + max_vector_count - 1) // max_vector_count
    return (remaining_vectors + tile_count - 1) // tile_count


@njit(cache=True, _nrt=False)  # type: ignore[call-overload]
def apply_dense_layer(
    x: np.ndarray,
    stride: int,
    row_count: int,
    weights: np.ndarray,
    layer: np.ndarray,
    out: np.ndarray,
    accumulate: bool | np.bool_,
) -> None:
    """Compute out = x W + b or, with `accumulate`, out += x W.

    Args:
        x: A flat array of `row_count` rows, which may overlap.
        stride: The distance between the rows of `x`, in elements.
        row_count: The number of rows.
        weights: A flat array that holds W, shape (depth, width), followed by b.
        layer: The layer descriptor of W.
        out: Shape (row_count, width), flat.
        accumulate: Whether to add to `out`, without the bias.
    """
    offset = layer[LAYER_OFFSET]
    depth = layer[LAYER_DEPTH]
    width = layer[LAYER_WIDTH]
    is_bfloat16 = layer[LAYER_IS_BFLOAT16]
    # A stride of 0 repeats the bias for every row.
    initial = MatrixView(out, 0, width) if accumulate else MatrixView(weights, offset + depth * width, 0)
    # The first pass covers whole tiles of TILE_ROWS rows, and the second the remaining rows one at a time.
    tiled_row_count = 0 if is_bfloat16 else row_count // TILE_ROWS * TILE_ROWS
    passes = (
        (0, tiled_row_count, TILE_ROWS, TILE_VECTORS),
        (tiled_row_count, row_count, 1, SINGLE_ROW_TILE_VECTORS),
    )
    for first_row, stop_row, tile_rows, max_vector_count in passes:
        column = 0
        while first_row < stop_row and column < width:
            vector_count = _choose_vector_count(width - column, max_vector_count)
            for row in range(first_row, stop_row, tile_rows):
                x_tile = MatrixView(x, row * stride, stride)
                weight_tile = MatrixView(weights, offset + column, width)
                initial_offset = initial.offset + row * initial.stride + column
                initial_tile = MatrixView(initial.data, initial_offset, initial.stride)
                out_tile = MatrixView(out, row * width + column, width)
                if tile_rows == TILE_ROWS:
                    _multiply_tile(x_tile, weight_tile, initial_tile, out_tile, depth, vector_count)
                elif is_bfloat16:
                    _multiply_bfloat16_row(x_tile, weight_tile, initial_tile, out_tile, depth, vector_count)
                else:
                    _multiply_row(x_tile, weight_tile, initial_tile, out_tile, depth, vector_count)
            column += vector_count * LANE_COUNT


@njit(cache=True, fastmath={"contract", "nnan", "nsz"}, error_model="numpy")
def apply_activation_in_place(x: np.ndarray, count: int, activation: int) -> None:
    """Apply `ACTIVATIONS[activation]` to `x[:count]`, to single precision.

    A call of exp would prevent vectorization, so exp(16 r) is computed as (p / q)^16, where p / q is the
    [4/4] Padé approximant of exp(r).
    """
    f32 = np.float32
    if activation == CUBIC:
        for i in range(count):
            x[i] = x[i] * x[i] * x[i] / (f32(1) + f32(CUBIC_SATURATION) * x[i] * x[i])
        return
    is_tanh = activation == TANH
    argument_scale = f32(1 / 8) if is_tanh else f32(1 / 16)  # tanh needs exp(2 x), and silu exp(x)
    for i in range(count):
        r = min(max(x[i] * argument_scale, f32(-1.25)), f32(1.25))
        r_squared = r * r
        even_terms = f32(1) + r_squared * (f32(3 / 28) + r_squared * f32(1 / 1680))
        odd_terms = r * (f32(1 / 2) + r_squared * f32(1 / 84))
        p = even_terms + odd_terms
        q = even_terms - odd_terms
        for _ in range(4):
            p = p * p
            q = q * q
        x[i] = (p - q if is_tanh else max(x[i], f32(-20)) * p) / (p + q)


@njit(cache=True)
def allocate_aligned(count: int, like: np.ndarray) -> np.ndarray:
    """Return an uninitialized array of `like.dtype` that starts on a cache line, so no load straddles two."""
    buffer = np.empty(count + 16, like.dtype)
    start = np.intp(64 - buffer.ctypes.data % 64) % 64 // buffer.itemsize
    return buffer[start : start + count]
