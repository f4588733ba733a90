"""An LQR controller as one C file. It is the equivalent of `LqrController.command` with a `ModelLift`."""

from collections.abc import Sequence

import casadi
import numpy as np
from casadi import MX

from koopman_ros.control.base import Controller
from koopman_ros.control.lqr import LqrController
from koopman_ros.control.model_lift import ModelLift
from koopman_ros.control.safety import resolve_safe_command
from koopman_ros.errors import KoopmanError
from koopman_ros.io.files import PathLike, check_output_path, write_atomically
from koopman_ros.models.export.c_source import generate_source
from koopman_ros.models.export.casadi_functions import CasadiBackend
from koopman_ros.models.export.portable_forecast import PortableForecast

_INTERFACE = """
/* Discard the history. `command` acts now: for position inputs, pass the measured positions. */
void {prefix}_reset(casadi_real* memory, const casadi_real* command) {{
  int i;
  for (i = 0; i < {macro}_MEMORY_SIZE; ++i) memory[i] = 0;
  memory += {macro}_MEMORY_SIZE - {macro}_INPUT_COUNT;
  for (i = 0; i < {macro}_INPUT_COUNT; ++i) memory[i] = command[i];
}}

/* Process one sample. Returns 0, or 1 if a value is not finite: `command` is then the safe command. */
int {prefix}_command(casadi_real* memory, const casadi_real* measurement, const casadi_real* reference,
    casadi_real* command) {{
  casadi_real sample[{macro}_SENSOR_COUNT + {macro}_TRACKED_COUNT];
  casadi_real next[{macro}_MEMORY_SIZE];
  int i;
  for (i = 0; i < {macro}_SENSOR_COUNT; ++i) sample[i] = measurement[i];
  for (i = 0; i < {macro}_TRACKED_COUNT; ++i) sample[{macro}_SENSOR_COUNT + i] = reference[i];
  {prefix}_call_step(memory, sample, next);
  for (i = 0; i < {macro}_MEMORY_SIZE; ++i) memory[i] = next[i];
  for (i = 0; i < {macro}_INPUT_COUNT; ++i) command[i] = next[{macro}_MEMORY_SIZE - {macro}_INPUT_COUNT + i];
  return next[0] == 0;
}}
"""


def export_controller(controller: Controller, path: PathLike) -> None:
    """Write `controller` to the C file `path`, atomically.

    Raises:
        KoopmanError: If it is not an LQR controller on a model, or its safe command is undefined.
    """
    output_path = check_output_path(path)
    if output_path.suffix.lower() != ".c":
        raise KoopmanError(f"a controller is exported only as C; give {path} the suffix .c")
    if type(controller) is not LqrController or not isinstance(controller.lift, ModelLift):
        raise KoopmanError(
            "only an LQR controller of a set point can be written as C; design one with --kind lqr"
        )
    function = _create_step_function(controller, controller.lift)
    constants = {
        "DT": controller.dt,
        "SENSOR_COUNT": len(controller.sensor_names),
        "TRACKED_COUNT": len(controller.tracked_names),
        "INPUT_COUNT": len(controller.input_names),
        "MEMORY_SIZE": function.numel_out(0),
    }
    channels = {
        "Sensors": controller.sensor_names,
        "Tracked": controller.tracked_names,
        "Inputs": controller.input_names,
    }
    with write_atomically(output_path) as temporary_path:
        temporary_path.write_text(
            generate_source(output_path.stem, [function], constants, channels, _INTERFACE)
        )


def _create_step_function(controller: LqrController, lift: ModelLift) -> casadi.Function:
    """Return the map from the memory and [measurement, reference] to the next memory. All are columns.

    The memory is a flag that is 1 after a sample, the three histories, x, the state bias and the command.
    """
    safe_command = resolve_safe_command(controller.wiring)
    if safe_command.undefined_names:
        raise KoopmanError(safe_command.describe_undefined())
    model = lift.model
    order, command_count = lift.B.shape[1:]
    disturbance_count, lag_count = lift.disturbance_coefficients.shape
    state_count = len(model.state_names)
    history_sizes = [
        model.history * state_count,
        model.history * len(model.input_names),
        disturbance_count * lag_count,
    ]
    memory, memory_parts = _create_symbol("memory", [1, *history_sizes, order, order, command_count])
    is_started, state_history, input_history, disturbance_history, previous_x, state_bias, last_command = (
        memory_parts
    )
    sample, (states, disturbances, reference) = _create_symbol(
        "sample", [state_count, disturbance_count, len(controller.tracked_names)]
    )

    def list_rows(history: MX, first_row: MX, row_count: int) -> list[MX]:
        """Return the stored rows or, before the first sample, copies of `first_row`."""
        rows = casadi.vertsplit(history, [row * first_row.numel() for row in range(row_count + 1)])
        return [casadi.if_else(is_started, row, first_row) if row.numel() else row for row in rows]

    centered_disturbances = disturbances - model.normalizer.input_mean[command_count:, None]
    state_rows = [*list_rows(state_history, states, model.history), states]
    input_rows = list_rows(input_history, casadi.vertcat(last_command, disturbances), model.history)
    input_rows[-1] = casadi.vertcat(last_command, input_rows[-1][command_count:, 0])
    input_rows.append(casadi.vertcat(last_command, disturbances))
    disturbance_rows = [
        centered_disturbances,
        *list_rows(disturbance_history, centered_disturbances, lag_count),
    ][:lag_count]
    forecast: PortableForecast[MX] = PortableForecast(model)
    backend = CasadiBackend()

    def encode_history(anchor_states: MX) -> tuple[MX, MX]:
        """Return x, and the sign of each state."""
        rows = [[row.T for row in part] for part in (state_rows[1:], input_rows[1:-1])]
        parts = forecast.split_memory(forecast.initialize(backend, rows[0], rows[1], anchor_states.T))
        lags = casadi.vec(casadi.horzcat(*disturbance_rows).T) if disturbance_count else MX(0, 1)
        return casadi.vertcat(parts.z.T, lags, last_command), parts.sign.T

    x, sign = encode_history(states)
    actual = encode_history(state_rows[-2])[0] if len(model.normalizer.anchored_indices) else x
    error = (
        actual
        - _multiply(lift.undamped_transition, previous_x)
        - _multiply(lift.B[0], last_command)
        - state_bias
    )
    state_bias += lift.offset_gain * _clip(error, -lift.max_error, lift.max_error)
    state_bias = casadi.if_else(is_started, state_bias, MX(casadi.DM(lift.initial_state_bias)))
    output_bias = casadi.vertcat(sign * states, disturbances) - _multiply(lift.C, x)

    gains = lift.steady_state
    target = _multiply(gains.from_reference, reference) + _multiply(gains.from_output_bias, output_bias)
    target += _multiply(gains.from_state_bias, state_bias + _multiply(lift.spurious_dynamics, x))
    unclipped = target[-command_count:] - _multiply(controller.gain[0], x - target)
    max_change = controller.task.max_input_change
    command = last_command + _clip(
        _clip(unclipped, *controller.limits) - last_command, -max_change, max_change
    )

    is_finite = casadi.sumsqr(casadi.vertcat(sample, x, unclipped)) < casadi.inf
    fallback = casadi.if_else(
        casadi.DM(safe_command.is_held.astype(float)), last_command, safe_command.values
    )
    histories = [*state_rows[1:], *input_rows[1:], *disturbance_rows]
    next_memory = casadi.vertcat(
        is_finite, *histories, x, state_bias, casadi.if_else(is_finite, command, fallback)
    )
    return casadi.Function("step", [memory, sample], [casadi.densify(next_memory)])


def _create_symbol(name: str, sizes: Sequence[int]) -> tuple[MX, list[MX]]:
    symbol = MX.sym(name, sum(sizes))
    return symbol, list(casadi.vertsplit(symbol, np.cumsum([0, *sizes]).tolist()))


def _multiply(matrix: np.ndarray, vector: MX) -> MX:
    return casadi.sparsify(casadi.DM(matrix)) @ vector if matrix.size else MX(len(matrix), 1)


def _clip(values: MX, low: np.ndarray, high: np.ndarray) -> MX:
    return casadi.fmin(casadi.fmax(values, casadi.DM(low)), casadi.DM(high))
