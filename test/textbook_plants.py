"""Noise-free logs of the textbook plants, with the default channel names."""

from functools import partial

import numpy as np
from toy_systems import simulate_system

import koopman_ros as kr
from koopman_ros.plants.textbook import DEFINITIONS, equations
from koopman_ros.plants.textbook.plant import compute_feedback_gain

UNFORCED_PLANTS = {
    "duffing": DEFINITIONS["duffing"],
    "van_der_pol": DEFINITIONS["van_der_pol"],
    "pendulum": DEFINITIONS["free_pendulum"],
}
UNFORCED_DT = DEFINITIONS["duffing"].dt
CART_POLE_DT = DEFINITIONS["cart_pole"].dt
# The principal Koopman eigenvalue [1/s]: of the Jacobian at an equilibrium, or 2πj over a cycle's period.
KNOWN_EIGENVALUES = {"duffing": -0.25 + 1.3919j, "van_der_pol": 0.9430j}


def integrate_sample(compute_derivative, states, inputs, dt):
    """Return `states` (episodes, states) after `dt`, under a zero-order hold of `inputs`."""
    step = dt / equations.SUBSTEP_COUNT
    for _ in range(equations.SUBSTEP_COUNT):
        k1 = compute_derivative(states, inputs)
        k2 = compute_derivative(states + step / 2 * k1, inputs)
        k3 = compute_derivative(states + step / 2 * k2, inputs)
        k4 = compute_derivative(states + step * k3, inputs)
        states = states + step / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
    return states


def advance_episodes(definition, states, inputs):
    """Return `states` (episodes, states) of the plant `definition` one sample later."""
    rows = zip(np.ascontiguousarray(states), np.ascontiguousarray(inputs), strict=True)
    return np.array(
        [equations.integrate_sample(definition.equations.value, *row, definition.dt) for row in rows]
    )


def simulate_unforced_plant(name, seed=0, episode_count=80):
    """Return a data set of the plant `name` in `UNFORCED_PLANTS`, from uniform random initial states."""
    definition = UNFORCED_PLANTS[name]
    initial_states = np.random.default_rng(seed).uniform(-1, 1, (episode_count, 2)) * definition.initial_range
    inputs = np.empty((episode_count, definition.row_count, 0))
    states = simulate_system(partial(advance_episodes, definition), initial_states, inputs)
    return kr.Dataset.from_arrays(states, dt=UNFORCED_DT)


def simulate_cart_pole(seed=0, episode_count=30, row_count=500):
    """Return a data set under LQR, with set-point steps within ±1 m every 2 s and dither within ±2 N."""
    rng = np.random.default_rng(seed)
    gain = compute_feedback_gain("cart_pole")
    states = np.zeros((episode_count, row_count + 1, 4))
    forces = rng.uniform(-2, 2, (episode_count, row_count, 1))
    set_points = np.zeros((episode_count, 4))
    for row in range(row_count):
        if row % 100 == 0:
            set_points[:, 0] = rng.uniform(-1, 1, episode_count)
        forces[:, row] += (set_points - states[:, row]) @ gain.T
        states[:, row + 1] = advance_episodes(DEFINITIONS["cart_pole"], states[:, row], forces[:, row])
    columns = [0, 2, 1, 3]  # each position is followed by its velocity
    return kr.Dataset.from_arrays(states[:, :-1][..., columns], forces, dt=CART_POLE_DT)
