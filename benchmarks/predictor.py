"""Measure the predictor node's latency, throughput and memory, in its own process on one core.

    python benchmarks/predictor.py MODEL BAG

MODEL must have been trained on bags like BAG, such as one episode of `koopman collect`. The baseline is a
node that responds to each sample with the same two pre-serialized messages. Measurements of the two nodes
are interleaved, for equal system load. The nodes are pinned to the last core and the sender to the others;
`taskset -c 0` puts all on one.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from typing import NamedTuple

import numpy as np
import rclpy
from std_msgs.msg import Float64MultiArray
from stopwatch import parse_megabytes, read_cpu_seconds, read_process_status
from trajectory_msgs.msg import JointTrajectory

import koopman_ros as kr
from koopman_ros.bags.storage import Topic
from koopman_ros.cli.output import print_table
from koopman_ros.io.settings import Settings
from koopman_ros.nodes.support.base_node import BaseNode
from koopman_ros.nodes.support.qos import STREAM_QOS
from koopman_ros.nodes.support.runtime import run_node
from koopman_ros.nodes.support.subscriptions import import_message_class
from koopman_ros.ros import create_executor, isolate_domain, spin_until
from koopman_ros.serving.forecast_messages import SerializedForecast
from koopman_ros.serving.forecaster import Forecaster
from koopman_ros.serving.playback import Playback, PlaybackMessage

LAUNCH_COUNT = 5  # for each node, since the speed of identical processes varies by about 10 %
SAMPLES_PER_ROUND = 25  # sent to one node before switching to the other


class Workload(NamedTuple):
    topics: dict[str, Topic]
    # The last message of each sample triggers a forecast. The first sample includes the history.
    samples: list[list[PlaybackMessage]]
    last_forecast: SerializedForecast


def load_workload(model, bag_path):
    playback = Playback(bag_path, model, 50)
    forecaster = Forecaster(model)
    samples = []
    messages = []
    for message in playback.iterate_messages():
        messages.append(message)
        if message.topic == "plan":
            forecaster.add_plan(message.payload)
            continue
        if not forecaster.sampler.add_message(message.topic, message.payload, 0):
            continue
        forecast = forecaster.serve()
        if forecast is None:
            continue
        if len(forecaster.get_last_forecast().states) < forecaster.steps:
            break
        samples.append(messages)
        messages = []
        last_forecast = forecast
    return Workload(playback.topics, samples, last_forecast)


def ignore_message(_payload):
    pass


class Republisher(BaseNode):
    """The baseline node, which publishes a constant forecast for each sample."""

    def __init__(self, model_path, bag_path):
        super().__init__("republisher", Settings)
        workload = load_workload(kr.load(model_path), bag_path)
        channels_payload, joints_payload = workload.last_forecast
        channels_publisher = self.create_publisher(Float64MultiArray, "forecast/channels", STREAM_QOS)
        joints_publisher = self.create_publisher(JointTrajectory, "forecast/joints", STREAM_QOS)

        def publish_forecast(_payload):
            channels_publisher.publish(channels_payload)
            joints_publisher.publish(joints_payload)

        trigger_topic = workload.samples[-1][-1].topic
        for name, topic in workload.topics.items():
            callback = publish_forecast if name == trigger_topic else ignore_message
            self.create_subscription(
                import_message_class(topic.msgtype), name, callback, STREAM_QOS, raw=True
            )


class NodeHarness:
    """A node in its own process and namespace, and a local node that sends samples and receives forecasts."""

    def __init__(self, namespace, command, topics, cores):
        self.node = rclpy.create_node("benchmark", namespace=namespace)
        self.executor = create_executor(self.node)
        self.arrival_times = []
        self.latencies = []
        self.startup_seconds = None
        subscribe = self.node.create_subscription
        subscribe(Float64MultiArray, "forecast/channels", self._record_arrival, STREAM_QOS, raw=True)
        subscribe(JointTrajectory, "forecast/joints", ignore_message, STREAM_QOS, raw=True)
        self.publishers = {
            name: self.node.create_publisher(import_message_class(topic.msgtype), name, STREAM_QOS)
            for name, topic in topics.items()
        }
        self.launch_time = time.perf_counter()
        self.process = subprocess.Popen(
            [*command, "--ros-args", "--log-level", "error", "-r", f"__ns:=/{namespace}"],
            preexec_fn=lambda: os.sched_setaffinity(0, cores),
        )

    def wait_for_startup(self):
        def has_subscribed():
            assert self.process.poll() is None, f"the node exited with status {self.process.returncode}"
            return all(publisher.get_subscription_count() for publisher in self.publishers.values())

        assert spin_until(self.executor, has_subscribed, timeout=120)
        self.startup_seconds = time.perf_counter() - self.launch_time
        spin_until(self.executor, lambda: False, timeout=1.0)

    def start_episode(self, history_messages):
        self.publish_messages(history_messages)
        spin_until(self.executor, lambda: False, timeout=0.2)

    def publish_messages(self, messages):
        """Publish `messages`, and return the time just before the last one was published."""
        publish_time = 0.0
        for _, topic, payload in messages:
            publish_time = time.perf_counter()
            self.publishers[topic].publish(payload)
        return publish_time

    def measure_latencies(self, samples):
        """Record the time from each sample's last message to its forecast, one sample at a time."""
        for messages in samples:
            self.arrival_times.clear()
            self.publish_messages(messages[:-1])
            time.sleep(0.002)
            publish_time = self.publish_messages(messages[-1:])
            assert spin_until(self.executor, lambda: self.arrival_times, timeout=10)
            self.latencies.append(self.arrival_times[0] - publish_time)

    def measure_stream(self, samples, rate):
        """Publish `samples` at `rate` [Hz] without waiting for forecasts, and return all metrics."""
        history_messages, *timed_samples = samples
        self.start_episode(history_messages)
        self.arrival_times.clear()
        start_cpu_seconds = read_cpu_seconds(self.process.pid)
        start_time = time.perf_counter()
        for index, messages in enumerate(timed_samples):
            self._spin_until_deadline(start_time + index / rate)
            self.publish_messages(messages)
        spin_until(self.executor, lambda: len(self.arrival_times) >= len(timed_samples), timeout=2)
        cpu_seconds = read_cpu_seconds(self.process.pid) - start_cpu_seconds
        forecast_count = len(self.arrival_times)
        return {
            "startup_s": self.startup_seconds,
            "median_latency_us": 1e6 * np.median(self.latencies),
            "p99_latency_us": 1e6 * np.percentile(self.latencies, 99),
            "answered_percent": 100 * forecast_count / len(timed_samples),
            "forecasts_a_second": forecast_count / (self.arrival_times[-1] - start_time),
            "cpu_a_forecast_us": 1e6 * cpu_seconds / forecast_count,
            "peak_memory_mb": parse_megabytes(read_process_status(self.process.pid), "VmHWM"),
        }

    def close(self):
        self.process.send_signal(signal.SIGINT)
        self.process.wait()
        self.executor.shutdown()
        self.node.destroy_node()

    def _record_arrival(self, _payload):
        self.arrival_times.append(time.perf_counter())

    def _spin_until_deadline(self, deadline):
        remaining_seconds = deadline - time.perf_counter()
        while remaining_seconds > 0:
            self.executor.spin_once(timeout_sec=remaining_seconds)
            remaining_seconds = deadline - time.perf_counter()


def measure_launch(commands, workload, rate, cores):
    """Launch each of `commands` once, and return its metrics by node name."""
    samples = workload.samples
    with ExitStack() as stack:
        harnesses = {}
        for name, command in commands.items():
            harness = stack.enter_context(closing(NodeHarness(name, command, workload.topics, cores)))
            harness.wait_for_startup()
            harness.start_episode(samples[0])
            harnesses[name] = harness
        for first_index in range(1, len(samples), SAMPLES_PER_ROUND):
            for harness in harnesses.values():
                harness.measure_latencies(samples[first_index : first_index + SAMPLES_PER_ROUND])
        return {name: harness.measure_stream(samples, rate) for name, harness in harnesses.items()}


def measure_nodes(commands, workload, rate):
    """Return the median of each metric over LAUNCH_COUNT launches, by node name."""
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[:-1] or cores)
    with isolate_domain():
        rclpy.init(args=[])
        launches = [measure_launch(commands, workload, rate, cores[-1:]) for _ in range(LAUNCH_COUNT)]
        rclpy.shutdown()
    medians = {}
    for name in commands:
        runs = [launch[name] for launch in launches]
        medians[name] = {key: np.median([run[key] for run in runs]) for key in runs[0]}
    return medians


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("bag")
    parser.add_argument("--rate", type=float, default=1000, help="sample rate [Hz] of the throughput test")
    parser.add_argument("--json", action="store_true", help="print the metrics as JSON")
    parser.add_argument("--republish", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.republish:
        run_node(lambda: Republisher(options.model, options.bag))
        return

    model = kr.load(options.model)
    core_count = min(2, len(os.sched_getaffinity(0)))
    workload = load_workload(model, options.bag)
    model_parameter = ["--ros-args", "-p", f"model:={options.model}", "--"]
    commands = {
        "predictor": [sys.executable, "-m", "koopman_ros.nodes.predictor", *model_parameter],
        "republisher": [sys.executable, __file__, options.model, options.bag, "--republish"],
    }
    metrics = measure_nodes(commands, workload, options.rate)
    if options.json:
        print(json.dumps({"cores": core_count, "samples": len(workload.samples), **metrics}))
        return
    print(
        model, f"{len(workload.samples)} samples", "sharing one core" if core_count == 1 else "on two cores"
    )
    baseline = metrics["republisher"]
    rows = [[key, value, baseline[key], value / baseline[key]] for key, value in metrics["predictor"].items()]
    print_table(["", *metrics, "ratio"], rows)


if __name__ == "__main__":
    main()
