"""The equations of motion of the textbook plants, in SI units. Positions precede velocities in each state."""

from enum import IntEnum

import numpy as np
from numba import njit

from koopman_ros.numerics import runge_kutta
from koopman_ros.numerics.numba_cache import compile_with_dependencies
from koopman_ros.numerics.runge_kutta import WORKSPACE_ROW_COUNT, integrate_rk4_step

SUBSTEP_COUNT = 4
GRAVITY = 9.81  # [m/s²]
CART_MASS = 1.0  # [kg]
POLE_MASS = 0.1  # [kg]
POLE_HALF_LENGTH = 0.5  # [m]
LINK_LENGTH = 0.5  # [m], with 1 kg at the end of each link
JOINT_DAMPING = 0.2  # [N m s/rad]


class Equations(IntEnum):
    """Selects a plant's equations in compiled code."""

    DUFFING = 0
    VAN_DER_POL = 1
    FREE_PENDULUM = 2
    PENDULUM = 3
    CART_POLE = 4
    QUADROTOR = 5
    TWO_LINK_ARM = 6
    DIFFERENTIAL_DRIVE = 7


@njit(cache=True)
def compute_derivative(
    parameters: tuple[int, np.ndarray], time: float, x: np.ndarray, derivative: np.ndarray
) -> None:
    """Write dx/dt to `derivative`. `parameters` holds a value of `Equations` and the input u."""
    equations, u = parameters
    if equations == Equations.DIFFERENTIAL_DRIVE.value:
        # x, y, heading, speed and turn rate. The last two follow their commands with a limited acceleration.
        derivative[0] = x[3] * np.cos(x[2])
        derivative[1] = x[3] * np.sin(x[2])
        derivative[2] = x[4]
        derivative[3] = min(max((u[0] - x[3]) / 0.2, -1.5), 1.5)
        derivative[4] = min(max((u[1] - x[4]) / 0.15, -4.0), 4.0)
        return

    joint_count = len(x) // 2
    for i in range(joint_count):
        derivative[i] = x[joint_count + i]
    if equations == Equations.DUFFING.value:
        derivative[1] = -0.5 * x[1] + x[0] - x[0] ** 3
    elif equations == Equations.VAN_DER_POL.value:
        derivative[1] = (1 - x[0] ** 2) * x[1] - x[0]
    elif equations == Equations.FREE_PENDULUM.value:
        derivative[1] = -np.sin(x[0])
    elif equations == Equations.PENDULUM.value:
        derivative[1] = (u[0] - 4.9 * np.sin(x[0]) - 0.1 * x[1]) / 0.25
    elif equations == Equations.QUADROTOR.value:
        thrust = u[0] + u[1]
        derivative[3] = -thrust * np.sin(x[2])
        derivative[4] = thrust * np.cos(x[2]) - GRAVITY
        derivative[5] = 10 * (u[1] - u[0])
    elif equations == Equations.CART_POLE.value:
        derivative[2], derivative[3] = _compute_cart_pole_accelerations(x[1], x[3], u[0])
    else:
        derivative[2], derivative[3] = _compute_arm_accelerations(x, u)


@compile_with_dependencies(runge_kutta)
def integrate_sample(equations: int, state: np.ndarray, inputs: np.ndarray, dt: float) -> np.ndarray:
    """Return the state after `dt` [s], under a zero-order hold of `inputs`."""
    next_state = state.copy()
    workspace = np.empty((WORKSPACE_ROW_COUNT, len(state)))
    for _ in range(SUBSTEP_COUNT):
        integrate_rk4_step(
            compute_derivative, (equations, inputs), 0.0, dt / SUBSTEP_COUNT, next_state, workspace
        )
    return next_state


@njit(cache=True)
def _compute_cart_pole_accelerations(angle: float, angular_rate: float, force: float) -> tuple[float, float]:
    """Return the accelerations of the cart and the pole. The angle is measured from upright."""
    total_mass = CART_MASS + POLE_MASS
    coupling = POLE_MASS * POLE_HALF_LENGTH / total_mass
    sine = np.sin(angle)
    cosine = np.cos(angle)
    free_acceleration = force / total_mass + coupling * angular_rate**2 * sine
    effective_length = 4 / 3 * POLE_HALF_LENGTH - coupling * cosine**2
    angular_acceleration = (GRAVITY * sine - cosine * free_acceleration) / effective_length
    return free_acceleration - coupling * angular_acceleration * cosine, angular_acceleration


@njit(cache=True)
def _compute_arm_accelerations(x: np.ndarray, torques: np.ndarray) -> tuple[float, float]:
    """Solve M(q) q'' = torques - Coriolis - gravity - damping. The arm hangs straight down at q = 0."""
    inertia = LINK_LENGTH**2
    shoulder_inertia = inertia * (3 + 2 * np.cos(x[1]))
    coupling = inertia * (1 + np.cos(x[1]))
    coriolis = inertia * np.sin(x[1])
    elbow_gravity = GRAVITY * LINK_LENGTH * np.sin(x[0] + x[1])
    shoulder_gravity = 2 * GRAVITY * LINK_LENGTH * np.sin(x[0]) + elbow_gravity
    shoulder = torques[0] + coriolis * x[3] * (2 * x[2] + x[3]) - shoulder_gravity - JOINT_DAMPING * x[2]
    elbow = torques[1] - coriolis * x[2] ** 2 - elbow_gravity - JOINT_DAMPING * x[3]
    determinant = shoulder_inertia * inertia - coupling**2
    return (
        (inertia * shoulder - coupling * elbow) / determinant,
        (shoulder_inertia * elbow - coupling * shoulder) / determinant,
    )
