"""A mass-spring-damper whose load varies by episode, and whose parameters can change during an episode."""

import numpy as np
from toy_systems import sample_held_inputs

import koopman_ros as kr

DT = 0.01


def simulate_spring(seed, episodes=1, rows=600, change_row=300, load=0.0, strength=1.0, stiffness=1.0):
    """Return the states (episodes, rows, 2) and the inputs (episodes, rows, 1).

    Each episode has a base load between 0 and 1. From `change_row` on, `load` is added to it, the input is
    multiplied by `strength`, and the spring constant by `stiffness`.
    """
    rng = np.random.default_rng(seed)
    inputs = sample_held_inputs(rng, episodes, rows, 1)
    base_loads = rng.uniform(0, 1, episodes)
    states = np.zeros((episodes, rows, 2))
    states[:, 0, 0] = -base_loads / 4
    for k in range(rows - 1):
        is_changed = k >= change_row
        loads = base_loads + (load if is_changed else 0.0)
        input_gain = strength if is_changed else 1.0
        spring_constant = stiffness if is_changed else 1.0
        position, velocity = states[:, k].T
        force = 400 * (input_gain * inputs[:, k, 0] - spring_constant * position - loads / 4) - 12 * velocity
        states[:, k + 1, 1] = velocity + DT * force + 0.02 * rng.normal(size=episodes)
        states[:, k + 1, 0] = position + DT * states[:, k + 1, 1]
    return states, inputs


def create_spring_dataset(*arguments, **options):
    """Return the result of `simulate_spring` as a dataset."""
    return kr.Dataset.from_arrays(*simulate_spring(*arguments, **options), DT)
