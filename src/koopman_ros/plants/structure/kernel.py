"""The building's equations of motion and their integration over one sample, compiled with Numba.

With n storeys, the state has 3 n + 4 elements:

    0 .. n - 1           x    floor displacements relative to the ground [m]
    n                    s    damper stroke [m]
    n + 1 .. 2 n         x'   floor velocities [m/s]
    2 n + 1              s'   stroke velocity [m/s]
    2 n + 2              f    ram force [N]
    2 n + 3              q    oil flow [m³/s]
    2 n + 4 .. 3 n + 3   y    Bouc-Wen hysteretic variables

With the drifts d_i = x_i - x_(i-1), the ground acceleration a_g and the valve voltage u:

    r_i = α k_i d_i + (1 - α) k_i d_y y_i
    y_i' = (ρ d_i' - μ |d_i'| |y_i|^(p-1) y_i - σ d_i' |y_i|^p) / d_y
    F = f - k_d s - c_d s'
    m_i (x_i'' + a_g) = r_(i+1) - r_i - (C x')_i - (F, on the roof)
    m_d (s'' + x_n'' + a_g) = F
    τ q' + q = g u
    a_r s' + (c_l / a_r) f + V / (2 β a_r) f' = q
"""

from typing import NamedTuple

import numpy as np
from numba import njit

from koopman_ros.numerics import runge_kutta
from koopman_ros.numerics.numba_cache import compile_with_dependencies
from koopman_ros.numerics.runge_kutta import integrate_rk4_step

# The scalars are packed into structured arrays, because each argument adds to Numba's call overhead.
CONSTANTS_DTYPE = np.dtype(
    [
        ("rho", float),  # ρ / d_y
        ("mu", float),  # μ / d_y
        ("sigma", float),  # σ / d_y
        ("power", float),  # p
        ("has_damper", float),  # 0 or 1
        ("inverse_damper_mass", float),  # 1 / m_d
        ("damper_stiffness", float),  # k_d
        ("damper_damping", float),  # c_d
        ("valve_gain", float),  # g
        ("valve_bandwidth", float),  # 1 / τ
        ("oil_stiffness", float),  # 2 β a_r / V
        ("ram_area", float),  # a_r
        ("leakage", float),  # c_l / a_r
        ("voltage_limit", float),  # [V]
        ("dt", float),  # [s]
        ("ground_sample_rate", float),  # [Hz]
        ("switch_time", float),  # [s] into a sample, when the next delayed command takes effect
        ("steps_before_switch", float),  # integration steps
        ("steps_after_switch", float),
        ("drift_weight", float),  # the weights of the quadratic cost
        ("velocity_weight", float),
        ("stroke_weight", float),
        ("voltage_weight", float),
    ]
)
# The peaks and the integral are updated at every integration step, and the cost at every sample.
STATISTICS_DTYPE = np.dtype(
    [
        ("peak_roof_displacement", float),
        ("peak_drift", float),
        ("peak_roof_acceleration", float),
        ("peak_stroke", float),
        ("peak_force", float),
        ("peak_voltage", float),
        ("cost", float),
        ("squared_roof_displacement_integral", float),
        ("sample_count", float),
        ("roof_acceleration", float),  # the current absolute value
    ]
)

# The columns of `Simulator.storey_parameters`.
INVERSE_MASS = 0  # 1 / m_i
ELASTIC_STIFFNESS = 1  # α k_i
HYSTERETIC_STRENGTH = 2  # (1 - α) k_i d_y
FIRST_DAMPING_COLUMN = 3  # row i of C takes the last n columns


class Simulator(NamedTuple):
    """A building under one ground motion, as arrays that `step_simulator` updates in place.

    Attributes:
        constants: The scalar parameters, shape (1,) of `CONSTANTS_DTYPE`.
        storey_parameters: The parameters of each storey, shape (n, 3 + n).
        ground_acceleration: The samples of a_g [m/s²], interpolated linearly and zero after the last.
        state: The current state, shape (3 n + 4,).
        delayed_commands: The delay line of the voltage commands [V], oldest first.
        measurement: The current noise-free x, s, x', s', f and a_g, shape (2 n + 4,).
        statistics: The running statistics of the response, shape (1,) of `STATISTICS_DTYPE`.
        workspace: The integrator's scratch memory.
    """

    constants: np.ndarray
    storey_parameters: np.ndarray
    ground_acceleration: np.ndarray
    state: np.ndarray
    delayed_commands: np.ndarray
    measurement: np.ndarray
    statistics: np.ndarray
    workspace: np.ndarray


class _OdeParameters(NamedTuple):
    constants: np.record
    storey_parameters: np.ndarray
    ground_acceleration: np.ndarray
    voltage: float


@njit(inline="always")
def _interpolate_samples(samples: np.ndarray, fractional_index: float) -> float:
    """Interpolate `samples` linearly. The result is zero after the last sample."""
    index = int(fractional_index)
    if index + 1 < len(samples):
        return samples[index] + (fractional_index - index) * (samples[index + 1] - samples[index])
    return samples[-1] if fractional_index < len(samples) - 1 + 1e-6 else 0.0


@njit(inline="always")
def _compute_storey_force(storey_parameters: np.ndarray, state: np.ndarray, i: int) -> float:
    """Return the restoring force r_i [N]."""
    # The drift expression is repeated in this file, because an inlined helper for it doubles the run time.
    drift = state[i] - state[i - 1] if i else state[0]
    y = state[2 * len(storey_parameters) + 4 + i]
    return storey_parameters[i, ELASTIC_STIFFNESS] * drift + storey_parameters[i, HYSTERETIC_STRENGTH] * y


@njit(inline="always")
def _compute_damper_force(constants: np.record, state: np.ndarray, n: int) -> float:
    """Return the force F [N] on the damper mass."""
    spring_force = constants.damper_stiffness * state[n]
    viscous_force = constants.damper_damping * state[2 * n + 1]
    return state[2 * n + 2] - spring_force - viscous_force


@njit(inline="always")
def _compute_floor_acceleration(
    storey_parameters: np.ndarray, state: np.ndarray, i: int, force: float
) -> float:
    """Return the absolute acceleration [m/s²] of floor i. `force` [N] excludes the viscous damping."""
    n = len(storey_parameters)
    for j in range(n):
        force -= storey_parameters[i, FIRST_DAMPING_COLUMN + j] * state[n + 1 + j]
    return force * storey_parameters[i, INVERSE_MASS]


@njit(inline="always")
def _write_derivative(parameters: _OdeParameters, time: float, state: np.ndarray, out: np.ndarray) -> None:
    constants, storey_parameters, ground_samples, voltage = parameters
    n = len(storey_parameters)
    ground_acceleration = _interpolate_samples(ground_samples, time * constants.ground_sample_rate)
    damper_force = _compute_damper_force(constants, state, n)
    force_above = -damper_force
    for i in range(n - 1, -1, -1):
        force_below = _compute_storey_force(storey_parameters, state, i)
        acceleration = _compute_floor_acceleration(storey_parameters, state, i, force_above - force_below)
        out[i] = state[n + 1 + i]
        out[n + 1 + i] = acceleration - ground_acceleration
        force_above = force_below

        drift_rate = state[n + 1 + i] - state[n + i] if i else state[n + 1]
        y = state[2 * n + 4 + i]
        y_power = abs(y) if constants.power == 2 else abs(y) ** (constants.power - 1)
        saturation = constants.mu * abs(drift_rate) * y + constants.sigma * drift_rate * abs(y)
        out[2 * n + 4 + i] = constants.rho * drift_rate - y_power * saturation

    stroke_velocity = state[2 * n + 1]
    ram_force = state[2 * n + 2]
    oil_flow = state[2 * n + 3]
    stroke_acceleration = damper_force * constants.inverse_damper_mass - out[2 * n] - ground_acceleration
    net_flow = oil_flow - constants.ram_area * stroke_velocity - constants.leakage * ram_force
    out[n] = stroke_velocity
    out[2 * n + 1] = constants.has_damper * stroke_acceleration
    out[2 * n + 2] = constants.oil_stiffness * net_flow
    out[2 * n + 3] = constants.valve_bandwidth * (constants.valve_gain * voltage - oil_flow)


@njit(cache=True, error_model="numpy")
def compute_derivative(simulator: Simulator, time: float, state: np.ndarray, voltage: float) -> np.ndarray:
    """Return the time derivative of `state` at `time` [s], with `voltage` [V] at the valve."""
    derivative = np.empty_like(state)
    parameters = _OdeParameters(
        simulator.constants[0], simulator.storey_parameters, simulator.ground_acceleration, voltage
    )
    _write_derivative(parameters, time, state, derivative)
    return derivative


@compile_with_dependencies(runge_kutta, error_model="numpy")
def step_simulator(simulator: Simulator, command: float) -> float:
    """Advance `simulator` in place by one sample. It can be called from Python and from Numba code.

    Args:
        simulator: The result of `create_simulator`.
        command: The valve voltage [V]. NaN is treated as 0.

    Returns:
        The applied voltage [V]: `command` after saturation.
    """
    constants = simulator.constants[0]
    statistics = simulator.statistics[0]
    storey_parameters = simulator.storey_parameters
    ground_samples = simulator.ground_acceleration
    state = simulator.state
    delayed_commands = simulator.delayed_commands
    workspace = simulator.workspace
    n = len(storey_parameters)

    limit = constants.voltage_limit
    voltage = 0.0 if np.isnan(command) else min(max(command, -limit), limit)
    for i in range(len(delayed_commands) - 1):
        delayed_commands[i] = delayed_commands[i + 1]
    delayed_commands[-1] = voltage

    time = statistics.sample_count * constants.dt
    for step in range(int(constants.steps_before_switch + constants.steps_after_switch)):
        if step < constants.steps_before_switch:
            step_size = constants.switch_time / constants.steps_before_switch
            valve_voltage = delayed_commands[0]
        else:
            step_size = (constants.dt - constants.switch_time) / constants.steps_after_switch
            valve_voltage = delayed_commands[1]
        parameters = _OdeParameters(constants, storey_parameters, ground_samples, valve_voltage)
        integrate_rk4_step(_write_derivative, parameters, time, step_size, state, workspace)
        time += step_size

        damper_force = _compute_damper_force(constants, state, n)
        roof_force = -damper_force - _compute_storey_force(storey_parameters, state, n - 1)
        roof_acceleration = _compute_floor_acceleration(storey_parameters, state, n - 1, roof_force)
        statistics.roof_acceleration = roof_acceleration
        statistics.peak_roof_acceleration = max(statistics.peak_roof_acceleration, abs(roof_acceleration))
        statistics.peak_roof_displacement = max(statistics.peak_roof_displacement, abs(state[n - 1]))
        statistics.squared_roof_displacement_integral += step_size * state[n - 1] ** 2
        statistics.peak_stroke = max(statistics.peak_stroke, abs(state[n]))
        statistics.peak_force = max(statistics.peak_force, abs(state[2 * n + 2]))
        for i in range(n):
            drift = state[i] - state[i - 1] if i else state[0]
            statistics.peak_drift = max(statistics.peak_drift, abs(drift))

    stage_cost = constants.stroke_weight * state[n] ** 2 + constants.voltage_weight * voltage**2
    for i in range(n):
        drift = state[i] - state[i - 1] if i else state[0]
        stage_cost += constants.drift_weight * drift**2 + constants.velocity_weight * state[n + 1 + i] ** 2
    statistics.cost += constants.dt * stage_cost
    statistics.peak_voltage = max(statistics.peak_voltage, abs(voltage))
    statistics.sample_count += 1

    for i in range(2 * n + 3):
        simulator.measurement[i] = state[i]
    ground_index = statistics.sample_count * constants.dt * constants.ground_sample_rate
    simulator.measurement[-1] = _interpolate_samples(ground_samples, ground_index)
    return voltage
