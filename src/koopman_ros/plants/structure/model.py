"""Derives the building's modes, its linear state-space model and its `Simulator` from the settings."""

from math import ceil
from typing import NamedTuple

import numpy as np

from koopman_ros.errors import KoopmanError
from koopman_ros.numerics.runge_kutta import WORKSPACE_ROW_COUNT
from koopman_ros.plants.structure.config import StructureConfig
from koopman_ros.plants.structure.kernel import (
    CONSTANTS_DTYPE,
    STATISTICS_DTYPE,
    Simulator,
    compute_derivative,
)
from koopman_ros.plants.structure.motions import GroundMotion

_ZERO_MOTION = GroundMotion(0.01, np.zeros(2))


class NormalModes(NamedTuple):
    """Natural frequencies [rad/s], shape (n,), and mass-normalized mode shapes in columns, shape (n, n)."""

    frequencies: np.ndarray
    shapes: np.ndarray


class DamperTuning(NamedTuple):
    """The stiffness k_d [N/m] and the damping coefficient c_d [N s/m] of the mass damper."""

    stiffness: float
    damping: float


class SplitDelay(NamedTuple):
    """A delay as a whole number of samples and a remainder [s] that is less than one sample."""

    sample_count: int
    remainder: float


class ContinuousSystem(NamedTuple):
    """The matrices of w' = A w + B u, with shapes (states, states) and (states,)."""

    A: np.ndarray
    B: np.ndarray


def compute_normal_modes(config: StructureConfig) -> NormalModes:
    """Compute the undamped modes of the bare, elastic building at its nominal stiffness."""
    masses = _expand_per_storey(config, config.mass)
    stiffnesses = _expand_per_storey(config, config.stiffness)
    scaled_drift_matrix = build_drift_matrix(config.storeys) / np.sqrt(masses)
    scaled_stiffness_matrix = scaled_drift_matrix.T @ (stiffnesses[:, None] * scaled_drift_matrix)
    eigenvalues, eigenvectors = np.linalg.eigh(scaled_stiffness_matrix)
    return NormalModes(np.sqrt(eigenvalues), eigenvectors / np.sqrt(masses)[:, None])


def build_drift_matrix(storey_count: int) -> np.ndarray:
    """Return the matrix that maps floor displacements to interstorey drifts."""
    return np.eye(storey_count) - np.eye(storey_count, k=-1)


def compute_damping_matrix(config: StructureConfig) -> np.ndarray:
    """Compute the modal damping matrix C = M Φ diag(2 ζ ω) Φᵀ M [N s/m].

    The last ratio ζ in `modal_damping` applies to all higher modes.
    """
    modes = compute_normal_modes(config)
    damping_ratios = np.take(config.modal_damping, range(config.storeys), mode="clip")
    weighted_shapes = _expand_per_storey(config, config.mass)[:, None] * modes.shapes
    return weighted_shapes * (2 * damping_ratios * modes.frequencies) @ weighted_shapes.T


def compute_damper_tuning(config: StructureConfig) -> DamperTuning:
    """Return the configured damper coefficients, by default Den Hartog's optimum for the first mode."""
    modes = compute_normal_modes(config)
    damper = config.damper
    mass_ratio = damper.mass * modes.shapes[-1, 0] ** 2  # to the modal mass at unit roof amplitude
    stiffness = damper.stiffness or damper.mass * (modes.frequencies[0] / (1 + mass_ratio)) ** 2
    optimal_damping = 2 * np.sqrt(3 * mass_ratio / (8 * (1 + mass_ratio)) * stiffness * damper.mass)
    damping = optimal_damping if damper.damping is None else damper.damping
    return DamperTuning(float(stiffness), float(damping))


def split_delay(config: StructureConfig) -> SplitDelay:
    """Split `actuator.delay` into whole samples and a remainder."""
    sample_count = int(config.actuator.delay / config.dt + 1e-9)
    remainder = config.actuator.delay - sample_count * config.dt
    return SplitDelay(sample_count, remainder if remainder > 1e-9 * config.dt else 0.0)


def compute_continuous_system(config: StructureConfig) -> ContinuousSystem:
    """Compute the state-space model of the elastic building from the valve voltage u [V].

    Its state w is the kernel's state without the hysteretic variables, of size 2 n + 4.
    """
    simulator = _assemble_simulator(config.model_copy(update={"linear": True}), _ZERO_MOTION)
    state_count = 2 * config.storeys + 4
    zero_state = simulator.state
    # The equations are linear, so the derivatives at the unit vectors are exactly the matrix columns.
    unit_states = np.eye(state_count, len(zero_state))
    A = np.column_stack([compute_derivative(simulator, 0.0, state, 0.0) for state in unit_states])
    B = compute_derivative(simulator, 0.0, zero_state, 1.0)
    return ContinuousSystem(A[:state_count], B[:state_count])


def create_simulator(config: StructureConfig, motion: GroundMotion) -> Simulator:
    """Create the arrays of the building at rest, at the start of `motion`.

    Raises:
        KoopmanError: If `integration_step` is too long for the building's fastest mode.
    """
    max_frequency = np.abs(np.linalg.eigvals(compute_continuous_system(config).A)).max()
    if max_frequency * min(config.integration_step, config.dt) > 1:
        raise KoopmanError(
            f"the integration step is too long for the building's fastest mode ({max_frequency:.0f} rad/s); "
            f"set 'integration_step' below {1 / max_frequency:.2g}"
        )
    return _assemble_simulator(config, motion)


def check_state_is_finite(simulator: Simulator) -> None:
    """Raise a `KoopmanError` if the simulation has diverged."""
    if not np.isfinite(simulator.state).all():
        raise KoopmanError(
            "the building's simulation diverged; decrease 'integration_step', or check 'hysteresis'"
        )


def _assemble_simulator(config: StructureConfig, motion: GroundMotion) -> Simulator:
    state_count = 3 * config.storeys + 4
    return Simulator(
        constants=_compute_constants(config, motion),
        storey_parameters=_compute_storey_parameters(config),
        ground_acceleration=np.array(motion.acceleration, float),
        state=np.zeros(state_count),
        delayed_commands=np.zeros(split_delay(config).sample_count + 2),
        measurement=np.append(np.zeros(2 * config.storeys + 3), motion.acceleration[0]),
        statistics=np.zeros(1, STATISTICS_DTYPE),
        workspace=np.zeros((WORKSPACE_ROW_COUNT, state_count)),
    )


def _compute_constants(config: StructureConfig, motion: GroundMotion) -> np.ndarray:
    hysteresis = config.hysteresis
    actuator = config.actuator
    has_damper = config.device != "bare"
    is_active = config.device == "active"
    inverse_yield_drift = 0 if config.linear else 1 / hysteresis.yield_drift
    tuning = compute_damper_tuning(config) if has_damper else DamperTuning(0.0, 0.0)
    switch_time = split_delay(config).remainder
    values = {
        "rho": hysteresis.rho * inverse_yield_drift,
        "mu": hysteresis.mu * inverse_yield_drift,
        "sigma": hysteresis.sigma * inverse_yield_drift,
        "power": hysteresis.power,
        "has_damper": has_damper,
        "inverse_damper_mass": 1 / config.damper.mass,
        "damper_stiffness": tuning.stiffness,
        "damper_damping": tuning.damping,
        "valve_gain": actuator.valve_gain,
        "valve_bandwidth": is_active / actuator.valve_lag,
        "oil_stiffness": is_active * 2 * actuator.bulk_modulus * actuator.ram_area / actuator.volume,
        "ram_area": actuator.ram_area,
        "leakage": actuator.leakage / actuator.ram_area,
        "voltage_limit": is_active * actuator.voltage_limit,
        "dt": config.dt,
        "ground_sample_rate": 1 / motion.dt,
        "switch_time": switch_time,
        "steps_before_switch": ceil(switch_time / config.integration_step - 1e-9),
        "steps_after_switch": max(ceil((config.dt - switch_time) / config.integration_step - 1e-9), 1),
        "drift_weight": config.cost.drift**-2,
        "velocity_weight": config.cost.velocity**-2,
        "stroke_weight": config.cost.stroke**-2,
        "voltage_weight": config.cost.voltage**-2,
    }
    return np.array([tuple(values[name] for name in CONSTANTS_DTYPE.names or ())], CONSTANTS_DTYPE)


def _compute_storey_parameters(config: StructureConfig) -> np.ndarray:
    stiffnesses = _expand_per_storey(config, config.stiffness) * config.stiffness_factor
    alpha = 1 if config.linear else config.hysteresis.alpha
    columns = [
        1 / _expand_per_storey(config, config.mass),
        alpha * stiffnesses,
        (1 - alpha) * stiffnesses * config.hysteresis.yield_drift,
        compute_damping_matrix(config),
    ]
    return np.ascontiguousarray(np.column_stack(columns))


def _expand_per_storey(config: StructureConfig, value: float | list[float]) -> np.ndarray:
    return np.full(config.storeys, value, float)
