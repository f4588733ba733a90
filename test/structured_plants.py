"""Logs of plants with an angle or a pose, in each of the forms in which people record them."""

import numpy as np
from scipy.spatial.transform import Rotation
from textbook_plants import integrate_sample
from toy_systems import simulate_system

import koopman_ros as kr

DRIVE_DT = 0.05
PENDULUM_DT = 0.02


def simulate_drive(seed=0, episode_count=6, row_count=400):
    """Return the states (x, y, heading, v, ω) and the commands of a differential drive."""
    rng = np.random.default_rng(seed)
    commands = np.repeat(rng.uniform([-0.3, -1.5], [1, 1.5], (episode_count, row_count // 20, 2)), 20, axis=1)

    def compute_derivative(states, inputs):
        _, _, heading, speed, turn_rate = states.T
        accelerations = np.clip((inputs - states[:, 3:]) / [0.2, 0.15], [-1.5, -4], [1.5, 4])
        return np.column_stack([speed * np.cos(heading), speed * np.sin(heading), turn_rate, accelerations])

    initial_states = rng.uniform(-3, 3, (episode_count, 5)) * [1, 1, 1, 0, 0]
    states = simulate_system(
        lambda x, u: integrate_sample(compute_derivative, x, u, DRIVE_DT), initial_states, commands
    )
    return states, commands


def record_drive(form, states):
    """Return the columns and their names for one `form` of log. Each starts with x and y."""
    x, y, heading, speed, turn_rate = np.moveaxis(states, -1, 0)
    tilts = Rotation.from_euler("ZYX", np.stack([heading, 0.1 * speed, 0.05 * turn_rate], -1).reshape(-1, 3))
    quaternion = np.moveaxis(tilts.as_quat().reshape(*heading.shape, 4), -1, 0)
    forms = {
        "unnamed": {"x0": x, "x1": y, "x2": heading, "x3": speed, "x4": turn_rate},
        "no velocities": {"x": x, "y": y, "yaw": heading},
        "wrapped compass": {"east": x, "north": y, "course": (90 - np.degrees(heading)) % 360, "v": speed},
        "world velocity": {
            "x": x,
            "y": y,
            "yaw": heading,
            "vx": speed * np.cos(heading),
            "vy": speed * np.sin(heading),
        },
        "quaternion": {
            "pose.position.x": x,
            "pose.position.y": y,
            **{f"pose.orientation.{axis}": values for axis, values in zip("xyzw", quaternion, strict=True)},
            "twist.linear.x": speed,
            "twist.angular.z": turn_rate,
        },
    }
    return np.stack(list(forms[form].values()), axis=-1), list(forms[form])


def create_drive_dataset(form, seed=0, **sizes):
    states, commands = simulate_drive(seed, **sizes)
    columns, names = record_drive(form, states)
    return kr.Dataset.from_arrays(columns, commands, DRIVE_DT, names)


def simulate_pendulum(initial_states, torques):
    def compute_derivative(states, inputs):
        angle, rate = states.T
        return np.column_stack([rate, (inputs[:, 0] - 4.9 * np.sin(angle) - 0.1 * rate) / 0.25])

    return simulate_system(
        lambda x, u: integrate_sample(compute_derivative, x, u, PENDULUM_DT), initial_states, torques
    )


def create_pendulum_dataset(seed=0, episode_count=30, is_wrapped=False):
    """Return a log of a driven pendulum that goes over the top."""
    rng = np.random.default_rng(seed)
    torques = np.repeat(rng.uniform(-6, 6, (episode_count, 40, 1)), 5, axis=1)
    states = simulate_pendulum(rng.uniform(-3, 3, (episode_count, 2)), torques)
    if is_wrapped:
        states[..., 0] = (states[..., 0] + np.pi) % (2 * np.pi) - np.pi
    return kr.Dataset.from_arrays(states, torques, PENDULUM_DT)
