"""Synthetic logs for `breadth.py`, with their models and controllers. Each file is created on first use."""

import json
import struct
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
from scipy.signal import lfilter
from stopwatch import use_cpu_clock

import koopman_ros as kr

SAMPLE_RATE = 100  # [Hz]
SELECTION = {"states": "/joint_states.position.*", "inputs": "/command.position.*"}
CONTROL_SETTINGS = {
    "weights": {SELECTION["states"]: 1.0, SELECTION["inputs"]: 0.01},
    "limits": {SELECTION["inputs"]: 0.1},
}


@dataclass
class SyntheticLog:
    work_directory: Path
    budget: float  # CPU seconds for each training run
    channel_count: int = 12
    duration: float = 60  # [s]

    def get_path(self, name):
        directory = self.work_directory / f"{self.channel_count}x{self.duration:g}"
        directory.mkdir(parents=True, exist_ok=True)
        return directory / name

    def prepare_output_path(self, name):
        """Delete the file `name` if it exists, and return its path."""
        path = self.get_path(name)
        path.unlink(missing_ok=True)
        return path

    def get_bag_path(self):
        path = self.get_path("bag")
        if not path.exists():
            write_bag(path, self.channel_count, self.duration)
        return path

    def get_table_path(self, suffix):
        path = self.get_path(f"table{suffix}")
        if not path.exists():
            TABLE_WRITERS[suffix](path, *simulate_oscillators(self.channel_count, self.duration))
        return path

    def get_model_path(self, kind="koopman"):
        path = self.get_path(f"{kind}.safetensors")
        if not path.exists():
            self.train_model(kind, self.read_dataset(), path)
        return path

    def get_controller_path(self, horizon):
        path = self.get_path(f"mpc{horizon}.safetensors")
        if not path.exists():
            model = kr.load(self.get_model_path("linear"))
            kr.train_controller(self.read_dataset(), "mpc", model, CONTROL_SETTINGS, horizon=horizon).save(
                path
            )
        return path

    def read_dataset(self):
        return kr.read(self.get_bag_path(), **SELECTION)

    def train_model(self, kind, data, output_path):
        with use_cpu_clock():
            kr.train(data, kind, budget=self.budget).save(output_path)

    def write_config(self, **settings):
        path = self.prepare_output_path("config.yaml")
        path.write_text(json.dumps(settings))
        return path


def simulate_oscillators(channel_count, duration):
    """Return the states and inputs of noisy damped oscillators, each driven by the tanh of mixed inputs."""
    rng = np.random.default_rng(0)
    row_count = round(duration * SAMPLE_RATE)
    inputs = lfilter([0.3], [1, -0.95], rng.standard_normal((row_count, 2)), axis=0)
    states = 1e-3 * rng.standard_normal((row_count, channel_count))
    for column, pole_angle in zip(states.T, rng.uniform(0.1, 0.5, channel_count), strict=True):
        forcing = np.tanh(inputs @ rng.standard_normal(2))
        column += lfilter([0, pole_angle**2 / 4], [1, -1.9 * np.cos(pole_angle), 0.95**2], forcing)
    return states, inputs


def write_parquet(path, states, inputs):
    names = [f"state{index}" for index in range(states.shape[1])] + ["input0", "input1"]
    table = pd.DataFrame(np.hstack([states, inputs]), columns=names)
    table.assign(time=np.arange(len(states)) / SAMPLE_RATE).to_parquet(path)


def write_hdf5(path, states, inputs):
    with h5py.File(path, "w") as file:
        file.update(time=np.arange(len(states)) / SAMPLE_RATE, state=states, input=inputs)


def write_ulog(path, states, inputs):
    """Write one topic. Each message has its size, its type and, for data, the topic's identifier."""
    fields = [("timestamp", "<u8"), ("state", "<f8", states.shape[1:]), ("input", "<f8", inputs.shape[1:])]
    messages = np.zeros(len(states), [("size", "<u2"), ("type", "S1"), ("identifier", "<u2"), *fields])
    messages["size"] = messages.itemsize - 3
    messages["type"] = b"D"
    messages["timestamp"] = (1 + np.arange(len(states))) * (10**6 // SAMPLE_RATE)
    messages["state"] = states
    messages["input"] = inputs
    layout = f"log:uint64_t timestamp;double[{states.shape[1]}] state;double[{inputs.shape[1]}] input;"
    header = b"ULog\x01\x12\x35" + bytes(9)
    for message_type, payload in ((b"F", layout.encode()), (b"A", bytes(3) + b"log")):
        header += struct.pack("<Hc", len(payload), message_type) + payload
    path.write_bytes(header + messages.tobytes())


TABLE_WRITERS = {".parquet": write_parquet, ".h5": write_hdf5, ".ulg": write_ulog}


def write_bag(directory, channel_count, duration):
    states, inputs = simulate_oscillators(channel_count, duration)
    stamps = 10**18 + np.arange(len(states)) * (10**9 // SAMPLE_RATE)
    with kr.BagWriter(directory) as writer:
        payloads_by_topic = {}
        for topic, values in (("/joint_states", states), ("/command", inputs)):
            fields = [f"position.joint{index}" for index in range(values.shape[1])]
            template = kr.MessageTemplate("sensor_msgs/msg/JointState", fields)
            writer.add_topic(topic, template.msgtype)
            payloads_by_topic[topic] = template.pack_many(stamps, values)
        for row, stamp in enumerate(stamps.tolist()):
            for topic, payloads in payloads_by_topic.items():
                writer.write(topic, stamp, payloads[row])
