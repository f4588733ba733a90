"""Validation and padding of the arguments of a forecast."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from koopman_ros.errors import KoopmanError
from koopman_ros.models.parts import ModelParts

MAX_FORECAST_VALUES = 1 << 30


class ForecastArguments(NamedTuple):
    """Validated, C-contiguous float64 arrays with a batch dimension."""

    states: np.ndarray  # (batch, rows, n)
    inputs: np.ndarray  # (batch, rows - 1 + steps, m)
    is_batched: bool  # whether the caller's arrays had a batch dimension


class PaddedWindows(NamedTuple):
    """Batches that begin exactly one model history H before the forecast."""

    states: np.ndarray  # (batch, H, n)
    inputs: np.ndarray  # (batch, H - 1 + max(steps, 1), m)


def check_positive_integer(name: str, value: object) -> None:
    """Raise a `KoopmanError` that names the parameter `name` unless `value` is a positive integer."""
    if not (isinstance(value, int | np.integer) and value > 0):
        raise KoopmanError(f"{name} is {value!r}; give a positive integer")


def validate_arguments(
    model: ModelParts,
    states: ArrayLike,
    inputs: ArrayLike | None,
    steps: int,
    allow_extra_inputs: bool = False,
) -> ForecastArguments:
    """Convert the arguments of `Model.forecast` to batches, and check their shapes.

    Args:
        model: The model that gives the channel counts n and m.
        states: Shape (rows, n) or (batch, rows, n).
        inputs: Shape (rows - 1 + steps, m), likewise with an optional batch dimension; None if m is 0.
            A single history is broadcast over a batch of inputs.
        steps: The forecast horizon, a non-negative integer.
        allow_extra_inputs: Whether `inputs` may have further rows.

    Raises:
        KoopmanError: If an argument is not numeric or has the wrong shape, or the forecast is too large.
    """
    state_count = len(model.schema.state_names)
    input_count = len(model.schema.input_names)
    step_count = int(steps)  # a NumPy integer could overflow below
    try:
        states = np.ascontiguousarray(states, float)
        inputs = None if inputs is None else np.ascontiguousarray(inputs, float)
    except (TypeError, ValueError):
        raise KoopmanError("states and inputs must be rectangular arrays of numbers") from None
    shape = states.shape
    if len(shape) not in (2, 3) or shape[-1] != state_count or not shape[-2]:
        raise KoopmanError(
            f"states has shape {shape}; expected (n, {state_count}) or (batch, n, {state_count}), n >= 1"
        )
    if inputs is not None and inputs.ndim == 3 and states.size == shape[-2] * state_count:
        shape = (len(inputs), *shape[-2:])  # one history, and a batch of plans
        states = np.broadcast_to(states, shape)
    if states.size // shape[-2] * step_count > MAX_FORECAST_VALUES:
        raise KoopmanError(
            f"the forecast exceeds {MAX_FORECAST_VALUES} values; reduce steps or the batch size"
        )

    expected_shape = (*shape[:-2], shape[-2] - 1 + step_count, input_count)
    if not input_count:
        if inputs is not None and inputs.size:
            raise KoopmanError("this model was trained without inputs; pass inputs=None")
        inputs = np.empty(expected_shape)
    elif inputs is None:
        raise KoopmanError(
            f"this model needs its {input_count} inputs, past and planned, with shape {expected_shape}"
        )
    elif inputs.shape != expected_shape:
        has_extra_rows = inputs.ndim > 1 and inputs[..., : expected_shape[-2], :].shape == expected_shape
        if not (allow_extra_inputs and has_extra_rows):
            raise KoopmanError(
                f"inputs has shape {inputs.shape}; expected {expected_shape}: one row per history interval, "
                f"then one for each of {step_count} steps"
            )
    if len(shape) == 3:
        return ForecastArguments(states, inputs, True)
    return ForecastArguments(states[None], inputs[None], False)


def validate_forecast(future: ArrayLike, batch_shape: tuple[int, int, int], is_batched: bool) -> np.ndarray:
    """Return `future` as a C-contiguous float64 array of `batch_shape`, (batch, steps, n).

    Raises:
        KoopmanError: Unless `future` has that shape, without the batch dimension if `is_batched` is false.
    """
    future = np.ascontiguousarray(future, float)
    expected_shape = batch_shape if is_batched else batch_shape[1:]
    if future.shape != expected_shape:
        raise KoopmanError(f"future has shape {future.shape}; expected {expected_shape}, as from `forecast`")
    return future.reshape(batch_shape)


def pad_windows(model: ModelParts, states: np.ndarray, inputs: np.ndarray) -> PaddedWindows:
    """Truncate validated batches to the model's history, or pad them by repeating their first row."""
    first_row = states.shape[1] - model.history
    if first_row >= 0 and inputs.shape[1] >= states.shape[1]:
        return PaddedWindows(states[:, first_row:], inputs[:, first_row:])
    if not inputs.shape[1]:  # one sample and no input yet: assume the training mean
        inputs = np.broadcast_to(model.normalizer.input_mean, (len(states), 1, len(model.input_names)))
    rows = np.arange(first_row, max(inputs.shape[1], states.shape[1])).clip(0)
    return PaddedWindows(states[:, rows[: model.history]], inputs[:, rows.clip(max=inputs.shape[1] - 1)])


def check_finite(model: ModelParts, windows: PaddedWindows) -> None:
    """Raise a `KoopmanError` that names the first channel of `windows` with NaN or infinity, if any."""
    for values, names in ((windows.states, model.state_names), (windows.inputs, model.input_names)):
        is_finite = np.isfinite(values).all(axis=(0, 1))
        if not is_finite.all():
            name = names[is_finite.argmin()]
            raise KoopmanError(f"'{name}' contains NaN or infinity; a forecast needs finite values")
