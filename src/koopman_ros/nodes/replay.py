"""The node that replays a bag."""

import time
from typing import Any

from pydantic import Field, NonNegativeInt, PositiveFloat
from rclpy.publisher import Publisher

from koopman_ros.errors import KoopmanError
from koopman_ros.io.settings import Settings
from koopman_ros.nodes.support.base_node import REPLAY_NAMESPACE, BaseNode, ParameterValues
from koopman_ros.nodes.support.diagnostics import OK, NodeStatus
from koopman_ros.nodes.support.qos import HISTORY_QOS, STREAM_QOS
from koopman_ros.nodes.support.runtime import run_node, wait_for_delivery
from koopman_ros.nodes.support.subscriptions import import_message_class
from koopman_ros.serving.discovery_monitor import DiscoveryMonitor

SUBSCRIBER_POLL_PERIOD = 0.05  # [s]
PLAYBACK_PERIOD = 0.001  # [s]
MAX_BURST_MESSAGE_COUNT = 100  # in one callback, so that the executor can handle other events


class ReplayParameters(Settings):
    """The parameters of `replay_node`."""

    bag: str
    model: str | None = None
    rate: PositiveFloat = 1.0
    subscribers: NonNegativeInt = 1
    plan_steps: int = Field(100, ge=0, le=10_000)  # 0: no plan
    live_topics: bool = False  # publish under the recorded names, on which a robot may act


class ReplayNode(BaseNode[ReplayParameters]):
    """Publishes the recorded payloads unchanged and in order, under /replay unless `live_topics` is set.

    The prefix applies to measurements too, because a running controller would respond to them with commands.
    """

    def __init__(self, parameters: ParameterValues | None = None, **options: Any) -> None:
        from koopman_ros.models.model import load
        from koopman_ros.serving.playback import Playback

        super().__init__("replay", ReplayParameters, parameters, **options)
        model = load(self.settings.model) if self.settings.model else None
        self._playback = Playback(self.settings.bag, model, self.settings.plan_steps)
        self._topic_publishers = self._create_topic_publishers()
        self._messages = self._playback.iterate_messages()
        self._next_message = next(self._messages, None)
        if self._next_message is None:
            raise KoopmanError(f"{self.settings.bag} contains no message to play; set `bag` to another bag")
        if not self.settings.live_topics:
            self.get_logger().info(f"publishing under {REPLAY_NAMESPACE}; a predictor needs replay:=true")
        self.published_count = 0
        self._discovery_monitor = DiscoveryMonitor()
        self._start_time = 0.0  # of playback, on steady time [s]
        self._subscriber_timer = self.create_steady_timer(SUBSCRIBER_POLL_PERIOD, self._poll_subscribers)

    def get_status(self) -> NodeStatus:
        """Return the status, with the number of published messages."""
        message = "playing" if self.published_count else "waiting for subscribers"
        return NodeStatus(OK, message, {"messages": self.published_count})

    def close(self) -> None:
        """Log the reader's warnings, and wait until the last messages are delivered."""
        for note in self._playback.notes:
            self.get_logger().warning(note)
        wait_for_delivery(self._topic_publishers.values())

    def _create_topic_publishers(self) -> dict[str, Publisher]:
        """Create a publisher for each topic, and drop from the playback those that cannot have one."""
        publishers: dict[str, Publisher] = {}
        for name, topic in list(self._playback.topics.items()):
            try:
                qos = HISTORY_QOS if topic.latched else STREAM_QOS
                ros_name = name if self.settings.live_topics else self.resolve_replay_topic(name)
                publishers[name] = self.create_publisher(import_message_class(topic.msgtype), ros_name, qos)
            except KoopmanError as error:
                is_required_by_model = not name.startswith("/")  # a model's topics have relative names
                if is_required_by_model or len(self._playback.topics) == 1:
                    raise
                self.get_logger().warning(f"{name} is not played: {error}")
                del self._playback.topics[name]
        return publishers

    def _poll_subscribers(self) -> None:
        counts = [publisher.get_subscription_count() for publisher in self._topic_publishers.values()]
        if self._discovery_monitor.has_settled(counts) and max(counts) >= self.settings.subscribers:
            self._subscriber_timer.cancel()
            self._start_time = time.monotonic()
            self.create_steady_timer(PLAYBACK_PERIOD, self._publish_due_messages)

    def _publish_due_messages(self) -> None:
        elapsed_seconds = (time.monotonic() - self._start_time) * self.settings.rate
        for _ in range(MAX_BURST_MESSAGE_COUNT):
            message = self._next_message
            if message is None or message.elapsed_seconds > elapsed_seconds:
                break
            self._topic_publishers[message.topic].publish(message.payload)
            self._next_message = next(self._messages, None)
            self.published_count += 1
        self.is_finished |= self._next_message is None


def main() -> None:
    """Run `replay_node`."""
    run_node(ReplayNode)


if __name__ == "__main__":
    main()
