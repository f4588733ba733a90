"""Linear plants with known matrices, and controllers designed from their logs."""

from functools import cache
from typing import NamedTuple

import numpy as np

import koopman_ros as kr

# An unstable oscillator that drives a slow third state, with two inputs.
A = np.array([[1.0, 0.2, 0.0], [-0.2, 0.99, 0.0], [0.1, 0.0, 0.9]])
B = np.array([[0.0, 0.05], [0.2, 0.0], [0.0, 0.1]])
Q = np.diag([2.0, 0.5, 1.0])  # state weights
R = np.diag([0.3, 0.1])  # input weights
S = np.diag([0.2, 0.4])  # input rate weights
WEIGHTS = dict(zip(["x0", "x1", "x2", "u0", "u1"], [*Q.diagonal(), *R.diagonal()], strict=True))
RATE_WEIGHTS = {"u0": S[0, 0], "u1": S[1, 1]}

PERIOD = 20  # [samples], of the periodic plant
PERIODIC_CONFIG = {
    "cycle": True,
    "reference": {"speed": 1.0},
    "weights": {"oar": 1.0, "speed": 10.0, "swing": 0.1, "pull": 0.1},
    "limits": {"swing": 3.0, "pull": 6.0},
}


class ClosedLoopResponse(NamedTuple):
    states: np.ndarray  # (steps, 3), after each step
    commands: np.ndarray  # (steps, 2)


@cache
def create_linear_dataset():
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(12, 80, 2))
    states = rng.normal(size=(12, 80, 3))
    for k in range(79):
        states[:, k + 1] = states[:, k] @ A.T + inputs[:, k] @ B.T
    return kr.Dataset.from_arrays(states, inputs, 0.1)


@cache
def train_linear_model():
    return kr.train(create_linear_dataset(), kind="linear", history=1, stable=False, horizon=10)


def design_controller(kind="mpc", **settings):
    config = {"weights": WEIGHTS, "limits": {"u*": 1e3}, "verify": False}
    return kr.train_controller(create_linear_dataset(), kind, train_linear_model(), config, **settings)


def simulate_closed_loop(controller, initial_state, step_count, disturbance=0.0):
    state = np.array(initial_state, float)
    states = []
    commands = []
    for _ in range(step_count):
        commands.append(controller.command(state))
        state = A @ state + B @ commands[-1] + disturbance
        states.append(state)
    return ClosedLoopResponse(np.array(states), np.array(commands))


def step_periodic_plant(phase, state, command):
    """Step a rowing boat, whose input gain varies with the phase. `state` is (oar angle, boat speed)."""
    input_gain = 0.1 + 0.08 * np.sin(2 * np.pi * phase / PERIOD)
    return np.array([0.5 * state[0] + 0.5 * command[0], 0.9 * state[1] + input_gain * command[1]])


def create_periodic_dataset(periods=(PERIOD,) * 10, row_count=400):
    """Simulate one episode per period, each with a random initial phase and a different mean speed."""
    rng = np.random.default_rng(1)
    episode_states = []
    episode_inputs = []
    for period, mean_force in zip(periods, np.linspace(0, 2, len(periods)), strict=True):
        phases = (rng.integers(period) + np.arange(row_count)) * PERIOD / period
        inputs = np.column_stack([np.cos(2 * np.pi * phases / PERIOD), np.full(row_count, mean_force)])
        inputs += 0.05 * rng.normal(size=inputs.shape)
        states = [np.array([0.0, mean_force])]
        for phase, command in zip(phases[:-1], inputs, strict=False):
            impulse = (rng.random() < 0.02) * 0.05 * rng.normal(size=2)
            states.append(step_periodic_plant(phase, states[-1], command) + impulse)
        episode_states.append(np.array(states))
        episode_inputs.append(inputs)
    return kr.Dataset.from_arrays(episode_states, episode_inputs, 0.05, ["oar", "speed"], ["swing", "pull"])
