"""Middleware that reports neither arrival times nor sequence numbers, as CycloneDDS."""

import contextlib
import functools
import itertools
import time
from types import SimpleNamespace

import pytest
from sensor_msgs.msg import JointState
from std_msgs.msg import Float64MultiArray
from toy_robots import create_joint_state, simulate_arm, train_linear_model, write_arm_bag

import koopman_ros as kr
from koopman_ros.nodes.predictor import PredictorNode
from koopman_ros.serving.arrival_time import ArrivalTimeEstimator


class CycloneInfoPredictor(PredictorNode):
    """Receives over real DDS, with each message info rewritten to what CycloneDDS reports."""

    clock_offset_ns = 0  # of the publisher's clock

    def rewrite_info(self, info):
        return info | {
            "source_timestamp": info["source_timestamp"] + self.clock_offset_ns,
            "received_timestamp": time.time_ns(),
            "publication_sequence_number": None,
            "reception_sequence_number": None,
        }

    def create_subscription(self, msg_type, topic, callback, *args, **options):
        if not options.get("raw"):
            return super().create_subscription(msg_type, topic, callback, *args, **options)

        @functools.wraps(callback)
        def handle_message(*arguments):
            payload, info = arguments[0] if len(arguments) == 1 else arguments
            callback(payload, self.rewrite_info(info))

        subscription = super().create_subscription(msg_type, topic, handle_message, *args, **options)
        return SimpleNamespace(
            msg_type=msg_type, handle=RewritingHandle(subscription.handle, self.rewrite_info)
        )


class RewritingHandle(contextlib.nullcontext):
    def __init__(self, handle, rewrite_info):
        super().__init__()
        self.handle = handle
        self.rewrite_info = rewrite_info

    def take_message(self, msg_type, raw):
        taken = self.handle.take_message(msg_type, raw)
        return taken and (taken[0], self.rewrite_info(taken[1]))


@pytest.mark.parametrize("clock_offset", [0, -3600, 3600])
def test_stalled_predictor_skips_and_reports_stale_samples(graph, tmp_path, clock_offset):
    train_linear_model(
        kr.read(write_arm_bag(tmp_path / "bag"), "joint_states.position.*", []), tmp_path / "model"
    )
    node = CycloneInfoPredictor({"model": str(tmp_path / "model"), "max_lag": 0.5})
    node.clock_offset_ns = clock_offset * 10**9
    graph.add_node(node)
    forecasts = graph.collect_messages(Float64MultiArray, "forecast/channels")
    publisher = graph.create_publisher(JointState, "joint_states")
    states, _ = simulate_arm(0)
    rows = iter(range(len(states)))

    def publish_rows(count):
        for row in itertools.islice(rows, count):
            publisher.publish(create_joint_state(row, states[row, :2]))

    publish_rows(100)
    graph.wait_until(lambda: forecasts)
    graph.wait_for_status("predictor")
    published_before = node.published_count
    skipped_before = node.skipped_count

    publish_rows(100)
    time.sleep(1.0)  # the executor does not spin meanwhile
    graph.wait_until(lambda: node.published_count > published_before)
    status = graph.wait_for_status("predictor")
    assert node.published_count - published_before == 1
    assert int(status["skipped"]) - skipped_before == 99
    assert float(status["max_latency_ms"]) > 500
    assert status["missed"] == "unknown"


def test_estimates_use_each_publishers_clock_and_tolerate_a_clock_step():
    def create_info(publisher, source_ns):
        return {"publisher_gid": {"data": [publisher]}, "source_timestamp": source_ns}

    estimator = ArrivalTimeEstimator()
    assert estimator.estimate_batch([create_info(1, 100), create_info(2, 9100)], 90, 101) == [101, 101]
    assert estimator.estimate_batch([create_info(1, 200), create_info(2, 9300)], 101, 900) == [201, 301]
    # The second clock steps back; the message still cannot precede the last empty queue.
    assert estimator.estimate_batch([create_info(2, 5)], 900, 910) == [900]
