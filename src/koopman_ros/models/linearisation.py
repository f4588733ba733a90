"""The first-order approximation of a model around an operating point."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from koopman_ros.errors import KoopmanError
from koopman_ros.models.arguments import pad_windows, validate_arguments
from koopman_ros.models.parts import ModelParts


@dataclass(frozen=True)
class Linearisation:
    """The discrete-time system δx[k+1] = A δx[k] + B δu[k] + drift, y[k] = y0 + C δx[k].

    δx = x - x0 and δu = u - u0, with u and y in the data's units. x is the latent state, followed by the
    earlier normalized inputs that an input lifting reads.

    Attributes:
        A: Shape (len(x), len(x)).
        B: Shape (len(x), inputs).
        C: Shape (states, len(x)).
        drift: The change of x in one step from the operating point; zero at an equilibrium.
        x0: x at the operating point.
        u0: The inputs at the operating point.
        y0: The decoded states at the operating point.
        dt: The sample period [s].
    """

    A: np.ndarray
    B: np.ndarray
    C: np.ndarray
    drift: np.ndarray
    x0: np.ndarray
    u0: np.ndarray
    y0: np.ndarray
    dt: float


def linearise_model(model: ModelParts, states: ArrayLike, inputs: ArrayLike | None) -> Linearisation:
    """Linearise `model` around the last rows of `states` and `inputs`. See `Model.linearise`."""
    input_rows = None if inputs is None else np.atleast_2d(inputs)
    arguments = validate_arguments(model, np.atleast_2d(states), input_rows, steps=1)
    is_finite = np.isfinite(arguments.states).all() and np.isfinite(arguments.inputs).all()
    if arguments.is_batched or not is_finite:
        raise KoopmanError("linearise takes one finite operating point, with no batch dimension")
    windows = pad_windows(model, arguments.states, arguments.inputs)
    return _linearise_window(model, windows.states[0], windows.inputs[0])


def _linearise_window(model: ModelParts, states: np.ndarray, inputs: np.ndarray) -> Linearisation:
    """Linearise around the last rows of `states` (history, n) and `inputs` (history, m)."""
    dynamics = model.dynamics
    normalizer = model.normalizer
    normalized_inputs = normalizer.normalize_inputs(inputs)
    z = dynamics.encode(normalizer.normalize_history(states, inputs[:-1]))
    next_z = dynamics.rollout(z[None], normalized_inputs[None])[0, 0]

    # The earlier inputs of the window are appended to z, as a shift register.
    (window,) = dynamics.stack_input_windows(normalized_inputs)
    input_count = inputs.shape[1]
    register_size = len(window) - input_count
    x = np.concatenate([z, window[:register_size]])
    next_x = np.concatenate([next_z, window[input_count:]])
    shift = np.eye(register_size, len(z) + len(window), len(z) + input_count)
    jacobian = np.vstack([np.hstack(dynamics.compute_jacobians(z, normalized_inputs)), shift])

    output_scale = normalizer.compute_anchor(states[-1]).sign * normalizer.scale
    output_jacobian = output_scale[:, None] * dynamics.compute_decoder_jacobian(z)
    return Linearisation(
        A=jacobian[:, : len(x)].copy(),
        B=jacobian[:, len(x) :] * normalizer.inverse_input_scale,
        C=np.pad(output_jacobian, ((0, 0), (0, register_size))),
        drift=next_x - x,
        x0=x,
        u0=inputs[-1],
        y0=normalizer.denormalize_states(dynamics.decode(z[None]), states[-1])[0],
        dt=model.dt,
    )
