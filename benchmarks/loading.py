"""Compare `kr.read` of a 500 Hz, 12-joint bag with a plain rosbags loop, and time the live sampler.

python benchmarks/loading.py [--hours 1 10] [--storage mcap|sqlite] [--train SECONDS] [--no-baseline]

Times are CPU seconds of one process. The bag is written to the temporary directory: about 0.6 GB an hour.
"""

import argparse
import resource
import tempfile
from collections.abc import Iterator
from pathlib import Path
from time import process_time

import numpy as np
from rosbags.highlevel import AnyReader
from rosbags.rosbag2 import StoragePlugin, Writer

import koopman_ros as kr
from koopman_ros.data.resampling.live_sampler import LiveSampler
from koopman_ros.messages.definitions import get_standard_typestore

SAMPLE_RATE = 500  # [Hz]
PERIOD_NS = 10**9 // SAMPLE_RATE
EPOCH_NS = 1_700_000_000 * 10**9
CHUNK_ROW_COUNT = 10_000
JOINTS = [f"{leg}_{link}_joint" for leg in ("FL", "FR", "RL", "RR") for link in ("hip", "thigh", "calf")]
FIELDS = [f"{array}.{joint}" for array in ("position", "velocity", "effort") for joint in JOINTS]
TEMPLATE = kr.MessageTemplate("sensor_msgs/msg/JointState", FIELDS)
TOPIC = "/joint_states"


def generate_messages(message_count: int) -> Iterator[tuple[int, bytes]]:
    """Yield the stamp [ns] and the payload of each message."""
    rng = np.random.default_rng(0)
    frequencies = rng.uniform(1, 20, len(FIELDS))
    for first_row in range(0, message_count, CHUNK_ROW_COUNT):
        rows = np.arange(first_row, min(first_row + CHUNK_ROW_COUNT, message_count))
        noise = 0.01 * rng.random((len(rows), len(FIELDS)))
        values = np.sin(rows[:, None] / SAMPLE_RATE * frequencies) + noise
        stamps = EPOCH_NS + rows * PERIOD_NS
        yield from zip(stamps.tolist(), TEMPLATE.pack_many(stamps, values), strict=True)


def write_bag(directory: Path, message_count: int, storage: str) -> Path:
    if storage == "mcap":
        with kr.BagWriter(directory) as writer:
            writer.add_topic(TOPIC, TEMPLATE.msgtype)
            for stamp, payload in generate_messages(message_count):
                writer.write(TOPIC, stamp, payload)
    else:
        with Writer(directory, version=9, storage_plugin=StoragePlugin.SQLITE3) as sqlite_writer:
            connection = sqlite_writer.add_connection(
                TOPIC, TEMPLATE.msgtype, typestore=get_standard_typestore()
            )
            for stamp, payload in generate_messages(message_count):
                sqlite_writer.write(connection, stamp, payload)
    return directory


def read_with_rosbags(bag_path: Path, message_count: int) -> np.ndarray:
    values = np.empty((message_count, 3, len(JOINTS)))
    with AnyReader([bag_path]) as reader:
        for row, (connection, _, payload) in zip(values, reader.messages(), strict=True):
            message = reader.deserialize(payload, connection.msgtype)
            row[0] = message.position
            row[1] = message.velocity
            row[2] = message.effort
    return values.reshape(message_count, -1)


def benchmark_live_sampler(data: kr.Dataset) -> None:
    sampler = LiveSampler(data)
    messages = list(generate_messages(50_000))
    start_time = process_time()
    for stamp, payload in messages:
        sampler.add_message("joint_states", payload, stamp)
    add_us = 1e6 * (process_time() - start_time) / len(messages)
    start_time = process_time()
    for _ in messages:
        sampler.get_window(20)
    window_us = 1e6 * (process_time() - start_time) / len(messages)
    print(f"live: add {add_us:.1f} µs, window of 20 rows {window_us:.1f} µs")


def benchmark_reading(hours: float, storage: str, has_baseline: bool) -> kr.Dataset:
    message_count = round(hours * 3600 * SAMPLE_RATE)
    with tempfile.TemporaryDirectory() as directory:
        bag_path = write_bag(Path(directory, "bag"), message_count, storage)
        start_time = process_time()
        data = kr.read(bag_path, f"{TOPIC}.*")
        read_seconds = process_time() - start_time
        print(
            f"{hours:g} h, {data.row_count} rows: read {read_seconds:.2f} s; "
            f"peak memory {get_peak_megabytes()} MB",
            flush=True,
        )
        if has_baseline:
            start_time = process_time()
            expected = read_with_rosbags(bag_path, message_count)
            baseline_seconds = process_time() - start_time
            np.testing.assert_array_equal(data.episodes[0].states, expected)
            kr.release_pages()
            ratio = baseline_seconds / read_seconds
            print(f"plain rosbags loop {baseline_seconds:.2f} s: {ratio:.1f} times as long, same values")
    return data


def get_peak_megabytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hours", type=float, nargs="+", default=[1.0])
    parser.add_argument("--storage", choices=["mcap", "sqlite"], default="mcap")
    parser.add_argument("--train", type=float, help="also train on the last bag, with this budget in seconds")
    parser.add_argument(
        "--no-baseline", action="store_true", help="skip the rosbags loop, which holds all rows in memory"
    )
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as directory:
        data = kr.read(write_bag(Path(directory, "warm-up"), 100, options.storage), f"{TOPIC}.*")
    benchmark_live_sampler(data)
    for hours in options.hours:
        data = benchmark_reading(hours, options.storage, has_baseline=not options.no_baseline)
    if options.train:
        kr.train(data, budget=options.train)
        print(f"peak resident memory with training: {get_peak_megabytes()} MB")


if __name__ == "__main__":
    main()
