"""The predictor's fast path: decoding, resampling, forecasting and serialization in one compiled call."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba import njit, typeof, types
from numba.experimental import structref

from koopman_ros.data.resampling import live_sampler
from koopman_ros.data.resampling.live_sampler import LiveState, add_payload, get_newest_rows
from koopman_ros.messages.decoder import NO_LAYOUT, PackedLayout
from koopman_ros.models.kernels import forecast as forecast_kernel
from koopman_ros.models.kernels.forecast import PackedModel, compute_forecast
from koopman_ros.numerics.numba_cache import compile_with_dependencies
from koopman_ros.serving import forecast_messages
from koopman_ros.serving.forecast_messages import PayloadViews, write_forecast

FORECAST_WRITTEN = -2  # the payload completed exactly one row, whose forecast is now in the message buffers


class PlannedInputCache(NamedTuple):
    """Future inputs, valid for first_row <= row < stop_row until the plan or the model changes."""

    first_row: int
    stop_row: int
    inputs: np.ndarray  # (rows, inputs) from `first_row` on, in data units
    input_terms: np.ndarray  # `ForecastKernel.precompute_input_terms(inputs)`, or empty


class KernelArguments(NamedTuple):
    """The arguments of `process_payload` that are the same for every message."""

    sampler_state: LiveState
    history: int
    dt_ns: int
    model: PackedModel
    views: PayloadViews


@structref.register
class _ArgumentHandleType(types.StructRef):
    pass


class ArgumentHandle(structref.StructRefProxy):
    """`KernelArguments` in native form, so that Numba does not unbox every array on each call."""

    arguments: KernelArguments  # accessible only in compiled code


structref.define_proxy(ArgumentHandle, _ArgumentHandleType, ["arguments"])


@njit(cache=True)
def create_argument_handle(arguments: KernelArguments) -> ArgumentHandle:
    """Convert `arguments` to native form. The handle shares their arrays."""
    return ArgumentHandle(arguments)


def compile_process_payload(cache: PlannedInputCache, handle: ArgumentHandle) -> Callable[..., int]:
    """Return `process_payload` specialized to the types of these arguments, which skips type dispatch."""
    example_arguments = (b"", 0, NO_LAYOUT, 0, cache, handle)
    return process_payload.compile(tuple(map(typeof, example_arguments)))


@compile_with_dependencies(
    live_sampler, *live_sampler.KERNEL_MODULES, forecast_kernel, *forecast_kernel.SOURCES, forecast_messages
)
def process_payload(
    payload: bytes,
    received_ns: int,
    layout: PackedLayout,
    expected_row: int,
    cache: PlannedInputCache,
    handle: ArgumentHandle,
) -> int:
    """Add a payload to the sampler and, if possible, write the forecast from the new row.

    Returns:
        FORECAST_WRITTEN if the payload completed only `expected_row`, the full history and all future inputs
        were available, and the forecast is finite. Otherwise, the result of `add_payload`.
    """
    sampler_state, history, dt_ns, model, views = handle.arguments
    row_count = add_payload(payload, received_ns, layout, sampler_state)
    steps = len(views.channel_rows)
    cache_offset = expected_row - cache.first_row
    is_cached = cache.first_row <= expected_row < cache.stop_row and cache_offset + steps <= len(cache.inputs)
    if row_count != 1 or not is_cached:
        return row_count
    stamp_ns, needs_wrapping, window = get_newest_rows(sampler_state, history, np.intp(0))
    if stamp_ns != expected_row * dt_ns or len(window) < history or needs_wrapping:
        return row_count

    # Explicit loops, which Numba compiles and runs faster than slice assignments.
    input_count = cache.inputs.shape[1]
    state_count = window.shape[1] - input_count
    states = np.empty((1, history, state_count))
    for i in range(history):
        for j in range(state_count):
            states[0, i, j] = window[i, j]
    inputs = np.empty((1, history - 1 + steps, input_count))
    for i in range(history - 1 + steps):
        source = (
            window[i + 1, state_count:] if i < history - 1 else cache.inputs[cache_offset + i - history + 1]
        )
        for j in range(input_count):
            inputs[0, i, j] = source[j]
    future = np.empty((1, steps, state_count))
    if not compute_forecast(future, states, inputs, cache.input_terms[cache_offset:], model):
        return row_count
    write_forecast(future[0], stamp_ns, views)
    return FORECAST_WRITTEN
