import pytest
from rclpy.executors import SingleThreadedExecutor
from rclpy.qos import QoSProfile, ReliabilityPolicy
from rclpy.serialization import deserialize_message
from std_msgs.msg import Int32
from std_srvs.srv import Trigger_Event

from koopman_ros.errors import KoopmanError
from koopman_ros.io.settings import Settings
from koopman_ros.nodes.support.base_node import BaseNode
from koopman_ros.nodes.support.qos import LATCHED_QOS, STREAM_QOS
from koopman_ros.nodes.support.subscriptions import SubscriptionManager, import_message_class

BEST_EFFORT_QOS = QoSProfile(depth=100, reliability=ReliabilityPolicy.BEST_EFFORT)


@pytest.fixture
def received():
    return []


@pytest.fixture
def manager(graph, received):
    def handle_batch(batch):
        received.extend(
            (message.topic, deserialize_message(message.payload, Int32).data) for message in batch
        )

    return SubscriptionManager(graph.add_node(BaseNode("listener", Settings)), handle_batch)


def test_each_message_of_mixed_publishers_is_delivered_once(graph, manager, received):
    manager.subscribe("numbers", "std_msgs/msg/Int32")
    publishers = [
        graph.create_publisher(Int32, "numbers", BEST_EFFORT_QOS),
        graph.create_publisher(Int32, "numbers", subscriber_count=2),
    ]
    for number in range(40):
        publishers[number % 2].publish(Int32(data=number))
    graph.wait_until(lambda: len(received) >= 40)
    manager.drain_queues()
    assert received == [("numbers", number) for number in range(40)]
    assert not manager.missed_counts


def test_backlog_keeps_its_order_across_topics(graph, manager, received):
    manager.subscribe("a")
    manager.subscribe("b")
    publishers = {topic: graph.create_publisher(Int32, topic) for topic in "ab"}
    sent = [("aab"[number % 3], number) for number in range(1500)]
    for topic, number in sent:
        publishers[topic].publish(Int32(data=number))
    graph.wait_until(lambda: len(received) == len(sent))
    assert received == sent


def test_latched_message_reaches_a_late_subscriber(graph, manager, received):
    graph.create_publisher(Int32, "description", LATCHED_QOS, subscriber_count=0).publish(Int32(data=7))
    manager.subscribe("description")
    graph.wait_until(lambda: received == [("description", 7)])


def test_messages_that_overflow_the_queue_are_counted(graph, manager, received):
    manager.subscribe("numbers")
    publisher = graph.create_publisher(Int32, "numbers")
    publisher.publish(Int32(data=0))
    graph.wait_until(lambda: received)
    for number in range(1, STREAM_QOS.depth + 124):
        publisher.publish(Int32(data=number))
    graph.wait_until(lambda: received[-1][1] == number)
    assert manager.missed_counts == {"numbers": 123}
    assert len(received) == 1 + STREAM_QOS.depth


def test_only_recent_messages_take_the_fast_path_and_losses_are_counted(graph, monkeypatch):
    received = []
    node = graph.add_node(BaseNode("listener", Settings))
    if isinstance(node.executor, SingleThreadedExecutor):
        pytest.skip("only the events executor preserves the arrival order")
    manager = SubscriptionManager(
        node, lambda batch: received.extend("batch" for _ in batch), lambda *_: received.append("fast path")
    )
    manager.subscribe("numbers")
    publisher = graph.create_publisher(Int32, "numbers")
    monkeypatch.setattr("koopman_ros.nodes.support.subscriptions.MAX_FAST_PATH_AGE_NS", 0)
    publisher.publish(Int32())
    graph.wait_until(lambda: received)
    monkeypatch.setattr("koopman_ros.nodes.support.subscriptions.MAX_FAST_PATH_AGE_NS", 10**12)
    for _ in range(STREAM_QOS.depth + 7):
        publisher.publish(Int32())
    graph.wait_until(lambda: len(received) + manager.missed_counts.total() == STREAM_QOS.depth + 8)
    assert received == ["batch"] + ["fast path"] * (len(received) - 1)
    assert manager.missed_counts["numbers"] > 0


@pytest.mark.parametrize("name", ["Dock_FeedbackMessage", "Dock_SendGoal_Event"])
def test_action_messages_are_found_in_the_defining_module(tmp_path, monkeypatch, name):
    """Only some of the messages of an action are exported from `package.action`."""
    package = tmp_path / f"{name.lower()}_msgs"
    (package / "action").mkdir(parents=True)
    (package / "action/__init__.py").write_text("from ._dock import Dock")
    (package / "action/_dock.py").write_text(f"class Dock: pass\nclass {name}: pass")
    monkeypatch.syspath_prepend(tmp_path)
    assert import_message_class(f"{package.name}/action/{name}").__name__ == name
    with pytest.raises(KoopmanError, match="is not installed"):
        import_message_class(f"{package.name}/action/Dock_Missing")


def test_service_events_are_received(graph):
    messages = []
    SubscriptionManager(graph.add_node(BaseNode("listener", Settings)), messages.extend).subscribe("events")
    graph.create_publisher(Trigger_Event, "events").publish(Trigger_Event())
    graph.wait_until(lambda: messages)
    assert deserialize_message(messages[0].payload, Trigger_Event) == Trigger_Event()


def test_uninstalled_type_is_named_in_the_error(manager):
    with pytest.raises(KoopmanError, match="no_such_msgs/msg/State is not installed"):
        manager.subscribe("state", "no_such_msgs/msg/State")
