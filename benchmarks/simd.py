"""Compare the hand-written SIMD dense layer with plain Numba, inside a whole forecast.

    OMP_NUM_THREADS=1 python benchmarks/simd.py [--rounds N]

The models have random weights and the sizes of the A1 quadruped's. Each variant is the package's forecast
kernel, compiled again with only `apply_dense_layer` replaced. The variants are interleaved in each round, and
the table gives the median CPU time and the median of the ratios within a round.
"""

import argparse
import time
from functools import partial
from types import FunctionType
from unittest.mock import patch

import numpy as np
from numba import jit, njit
from numba.core.dispatcher import Dispatcher

from koopman_ros.models.kernels import forecast, mlp, packing
from koopman_ros.models.kernels.simd import LANE_COUNT, LAYER_DEPTH, LAYER_OFFSET, LAYER_WIDTH
from koopman_ros.models.lifted_dynamics import LiftedDynamics
from koopman_ros.models.normalizer import Normalizer
from koopman_ros.models.residual_mlp import DenseLayer, ResidualMlp
from koopman_ros.models.state_space_dynamics import StateSpaceDynamics

STATE_COUNT = 33
INPUT_COUNT = 12
HISTORY = 4
STEPS = 50
HISTORY_SIZE = HISTORY * STATE_COUNT + (HISTORY - 1) * INPUT_COUNT
CALLS_PER_ROUND = 20


@njit(fastmath=True, _nrt=False)
def apply_layer_with_loops(x, stride, row_count, weights, layer, out, accumulate):
    """`apply_dense_layer` as simple loops, of which LLVM vectorizes the innermost."""
    depth = layer[LAYER_DEPTH]
    width = layer[LAYER_WIDTH]
    matrix = weights[layer[LAYER_OFFSET] :]
    bias = matrix[depth * width :]
    for row in range(row_count):
        source = x[row * stride :]
        target = out[row * width :]
        if not accumulate:
            for column in range(width):
                target[column] = bias[column]
        for k in range(depth):
            value = source[k]
            matrix_row = matrix[k * width :]
            for column in range(width):
                target[column] += value * matrix_row[column]


@njit(fastmath=True, _nrt=True)  # it allocates, so it must not inherit its caller's `_nrt=False`
def apply_layer_with_blas(x, stride, row_count, weights, layer, out, accumulate):
    """`apply_dense_layer` with `np.dot`."""
    depth = layer[LAYER_DEPTH]
    width = layer[LAYER_WIDTH]
    parameters = weights[layer[LAYER_OFFSET] :]
    matrix = parameters[: depth * width].reshape(depth, width)
    bias = parameters[depth * width :]
    if row_count == 1:
        product = np.dot(x[:depth], matrix).reshape(1, width)
    elif stride == depth:
        product = np.dot(x[: row_count * depth].reshape(row_count, depth), matrix)
    else:  # BLAS needs a copy of overlapping or padded rows
        rows = np.empty((row_count, depth), x.dtype)
        for row in range(row_count):
            source = x[row * stride :]
            for k in range(depth):
                rows[row, k] = source[k]
        product = np.dot(rows, matrix)
    for row in range(row_count):
        target = out[row * width :]
        if accumulate:
            for column in range(width):
                target[column] += product[row, column]
        else:
            for column in range(width):
                target[column] = product[row, column] + bias[column]


def recompile_module(module, replacements):
    """Return a copy of the namespace of `module` with `replacements`, and with uncached Numba functions."""
    namespace = vars(module) | replacements
    for name, value in vars(module).items():
        if isinstance(value, Dispatcher) and value.py_func.__module__ == module.__name__:
            namespace[name] = jit(**value.targetoptions)(FunctionType(value.py_func.__code__, namespace))
    return namespace


def compile_variant(apply_layer):
    """Return `compute_forecast` with `apply_layer` as its dense layer."""
    evaluate_mlp = recompile_module(mlp, {"apply_dense_layer": apply_layer})["evaluate_mlp"]
    return recompile_module(forecast, {"evaluate_mlp": evaluate_mlp})["compute_forecast"]


def create_network(rng, input_count, output_count, widths):
    def sample_matrix(row_count, column_count):
        return 0.5 * rng.normal(size=(row_count, column_count)) / np.sqrt(row_count)

    hidden = [
        DenseLayer(sample_matrix(input_width, width), rng.normal(size=width))
        for input_width, width in zip([input_count, *widths], widths, strict=False)
    ]
    weight = sample_matrix(input_count, output_count)
    readout = sample_matrix(widths[-1], output_count)
    return ResidualMlp(weight, np.zeros(output_count), hidden, readout).astype(np.float32)


def create_koopman_dynamics(rng, order=96, width=96, depth=4, input_window=HISTORY):
    return LiftedDynamics(
        encoder=create_network(rng, HISTORY_SIZE, order, [width] * 2),
        input_network=create_network(rng, input_window * INPUT_COUNT, order, [width] * 2),
        decoder=create_network(rng, order, STATE_COUNT, [width] * depth),
        complex_poles=rng.uniform(-0.7, 0.7, (order // 2, 2)).astype(np.float32),
        real_poles=np.empty(0, np.float32),
        history=HISTORY,
        input_window=input_window,
    )


def create_neural_dynamics(rng, order=72, width=192, depth=3):
    return StateSpaceDynamics(
        encoder=create_network(rng, HISTORY_SIZE, order, [width]),
        step=create_network(rng, order + INPUT_COUNT, order, [width] * depth),
        decoder=create_network(rng, order, STATE_COUNT, [width]),
        history=HISTORY,
    )


def round_step_to_bfloat16(dynamics):
    """Truncate the step network in place. Training on a CPU with bfloat16 gives such weights."""
    for array in dynamics.step.to_arrays().values():
        array.view(np.uint32)[:] &= 0xFFFF0000
    return dynamics


def create_identity_normalizer():
    return Normalizer(
        mean=np.zeros(STATE_COUNT),
        scale=np.ones(STATE_COUNT),
        std=np.ones(STATE_COUNT),
        input_mean=np.zeros(INPUT_COUNT),
        input_scale=np.ones(INPUT_COUNT),
        drifting_indices=np.empty(0, int),
        angle_indices=np.empty(0, int),
        angle_periods=np.empty(0),
        quaternion_indices=np.empty((0, 4), int),
        reference_quaternions=np.empty((0, 4)),
    )


def measure_cpu_times(functions, round_count):
    """Return the CPU time of one call of each function in each round, shape (rounds, functions)."""
    times = np.empty((round_count, len(functions)))
    for round_index in range(round_count):
        for index, function in enumerate(functions):
            function()  # loads its weights into the CPU cache
            start = time.process_time()
            for _ in range(CALLS_PER_ROUND):
                function()
            times[round_index, index] = (time.process_time() - start) / CALLS_PER_ROUND
    return times


def compare_variants(variants, dynamics, rng, round_count):
    """Return a table cell for each of `variants`, after checking that they give the same forecast."""
    kernel = forecast.ForecastKernel(dynamics, create_identity_normalizer())
    states = rng.normal(size=(1, HISTORY, STATE_COUNT))
    inputs = rng.normal(size=(1, HISTORY - 1 + STEPS, INPUT_COUNT))
    future = np.empty((1, STEPS, STATE_COUNT))
    with patch.object(packing, "pack_bfloat16", return_value=None):  # only the SIMD layer reads bfloat16
        float32_model = packing.pack_model(dynamics, create_identity_normalizer())
    functions = []
    for variant in variants:
        packed = kernel.packed if variant is forecast.compute_forecast else float32_model
        functions.append(partial(variant, future, states, inputs, kernel.empty_input_terms, packed))
    expected = kernel(states, inputs)
    for function in functions:
        future[:] = np.nan
        function()
        np.testing.assert_allclose(future, expected, atol=1e-4)
    times = measure_cpu_times(functions, round_count)
    ratios = np.median(times / times[:, :1], axis=0)
    medians = np.median(times, axis=0)
    return [f"{1e6 * median:.0f} µs ({ratio:.2f})" for median, ratio in zip(medians, ratios, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=100)
    round_count = parser.parse_args().rounds
    variants = {
        f"SIMD, {LANE_COUNT} lanes": forecast.compute_forecast,
        "loops with fastmath": compile_variant(apply_layer_with_loops),
        "np.dot": compile_variant(apply_layer_with_blas),
    }
    rng = np.random.default_rng(0)
    models = {
        "Koopman": create_koopman_dynamics(rng),
        "neural": create_neural_dynamics(rng),
        "neural, bfloat16 step": round_step_to_bfloat16(create_neural_dynamics(rng)),
    }
    print(f"| {STEPS}-step forecast | {' | '.join(variants)} |")
    print("|---" * (1 + len(variants)) + "|")
    for name, dynamics in models.items():
        cells = compare_variants(variants.values(), dynamics, rng, round_count)
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
