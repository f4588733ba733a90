"""Untrained controllers, and a small linear plant for training tests."""

import numpy as np

import koopman_ros as kr
from koopman_ros.control.neural import NeuralController, Policy, build_filter_bank
from koopman_ros.control.wiring import Wiring
from koopman_ros.plants.structure.plant import VALVE_CHANNEL, get_channel_names

# A lightly damped oscillator: y[k+1] = A y[k] + B (u[k] + d[k]).
A = np.array([[0.95, 0.2], [-0.2, 0.95]])
B = np.array([0.0, 0.2])


def create_test_wiring(dt, sensor_names, input_names, low, high, idle_command, safe_command="auto", **fields):
    """Create a `Wiring` from flat arguments. `fields` are further keys of `Wiring.to_json`."""
    values = {
        "dt": dt,
        "sensor_names": sensor_names,
        "input_names": input_names,
        "low": low,
        "high": high,
        "idle": idle_command,
        "safe_command": safe_command,
    }
    wiring = Wiring.from_json(values | fields)
    assert fields.keys() <= wiring.to_json().keys()
    return wiring


def create_random_policy(sensor_count, input_count, gain_scale=0.3, seed=0):
    """Create a policy with four mixtures and two gates."""
    rng = np.random.default_rng(seed)
    filter_transition = build_filter_bank([[0, 3]] * (sensor_count + input_count))
    mixing = rng.normal(size=(4 + 3 * input_count, filter_transition.shape[1]))
    mixing[4:] *= gain_scale
    return Policy(filter_transition, np.array([1, 0.5, 0.1, 0.01]), mixing, 0.3 * rng.normal(size=(2, 5)))


def create_building_controller(sensors=slice(None), **overrides):
    """Create a random low-gain controller on the building's channels. `overrides` apply to its wiring."""
    sensor_names = [f"/structure/{name}" for name in get_channel_names(3)[sensors]]
    message_types = {"joint_states": "JointState", "imu": "Imu", "command": "JointState"}
    topics = {topic: {"type": f"sensor_msgs/msg/{name}"} for topic, name in message_types.items()}
    fields = {
        "dt": 0.005,
        "sensor_names": sensor_names,
        "input_names": [f"/structure/{VALVE_CHANNEL}"],
        "low": [-10],
        "high": [10],
        "idle_command": [0],
        "sampling": {"topics": topics},
    }
    policy = create_random_policy(len(sensor_names), 1, gain_scale=0.002)
    return NeuralController(create_test_wiring(**fields | overrides), policy)


def create_oscillator_dataset(episode_count=12, row_count=400):
    """Simulate the oscillator with the input "force" and the disturbance "wind", both white noise."""
    inputs = np.random.default_rng(0).normal(size=(episode_count, row_count, 2))
    states = np.zeros((episode_count, row_count, 2))
    for k in range(row_count - 1):
        states[:, k + 1] = states[:, k] @ A.T + np.outer(inputs[:, k].sum(axis=1), B)
    data = kr.Dataset.from_arrays(states, inputs, 0.1, ["x", "v"], ["force", "wind"])
    return data.replace_schema(disturbance_names=["wind"])
