"""The node that records topics as rosbag2 MCAP, one bag per episode."""

import time
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from pydantic import NonNegativeInt
from std_msgs.msg import String
from std_srvs.srv import Trigger

from koopman_ros.bags.recorder import RecordedTopic, Recorder
from koopman_ros.errors import KoopmanError, format_names
from koopman_ros.io.settings import Settings
from koopman_ros.nodes.support.base_node import BaseNode, ParameterValues
from koopman_ros.nodes.support.dds_profile import find_discovery_client_profile
from koopman_ros.nodes.support.diagnostics import OK, WARN, NodeStatus
from koopman_ros.nodes.support.publisher_lock import LOCK_TOPIC_SUFFIX
from koopman_ros.nodes.support.qos import HISTORY_QOS
from koopman_ros.nodes.support.runtime import run_node, wait_for_delivery
from koopman_ros.nodes.support.subscriptions import DISCOVERY_PERIOD, ReceivedMessage, SubscriptionManager
from koopman_ros.serving.heartbeats import HEARTBEAT_TOPIC, Restart
from koopman_ros.serving.node_parameters import NameList

FLUSH_PERIOD = 0.1  # [s]
DEFAULT_EXCLUDED_TOPICS = (
    "/rosout",
    "/parameter_events",
    "/clock",
    "/diagnostics",
    "forecast/*",
    "bags",
    "model",
)
_INTERNAL_TOPIC_SUFFIXES = (f"/{HEARTBEAT_TOPIC}", LOCK_TOPIC_SUFFIX)


class LoggerParameters(Settings):
    """The parameters of `logger_node`."""

    out: str
    topics: NameList = ("*",)
    exclude: NameList = DEFAULT_EXCLUDED_TOPICS
    autostart: bool = True
    episodes: NonNegativeInt = 0  # exit after this many bags; 0: never
    stay: bool = False  # idle instead of exiting, for a launch file that would respawn the node


class LoggerNode(BaseNode[LoggerParameters]):
    """Records the selected topics, and publishes the path of each finished bag on `bags`.

    Its progress in the heartbeat is the negated index of its first bag, so that merging keeps the earliest.

    Attributes:
        bag_paths: The finished bags.
    """

    is_required_by_sweep = True

    def __init__(self, parameters: ParameterValues | None = None, **options: Any) -> None:
        client_profile = find_discovery_client_profile()
        if client_profile:
            raise KoopmanError(
                f"{client_profile} sets discoveryProtocol to CLIENT, so the discovery server lists no topics "
                "to record; set it to SUPER_CLIENT"
            )
        super().__init__("logger", LoggerParameters, parameters, **options)
        self.bag_paths: list[Path] = []
        self._recorder = Recorder(self.settings.out, self.settings.episodes or None)
        self._episode_topic = self.resolve_topic_name("episode")
        self._included_patterns = [self._resolve_pattern(pattern) for pattern in self.settings.topics]
        self._excluded_patterns = [self._resolve_pattern(pattern) for pattern in self.settings.exclude]
        self._has_all_bags = False
        self._recorded_topics: dict[str, RecordedTopic] = {}
        self._bag_publisher = self.create_publisher(String, "bags", HISTORY_QOS)
        self.create_service(Trigger, "~/start", self._handle_start_request)
        self.create_service(Trigger, "~/stop", self._handle_stop_request)
        if self.settings.autostart:
            self._recorder.start_episode(time.time_ns())
        self._subscription_manager = SubscriptionManager(self, self._handle_batch)
        self.create_steady_timer(DISCOVERY_PERIOD, self._discover_topics)
        self.create_steady_timer(FLUSH_PERIOD, self._flush_recorder)

    def get_status(self) -> NodeStatus:
        """Return the status, with the counts of bags, topics and messages."""
        values = {
            "bags": len(self.bag_paths),
            "topics": len(self._recorded_topics),
            "messages": self._recorder.written_count,
            "missed": self._subscription_manager.get_missed_count(),
            "outside_episodes": self._recorder.outside_episode_count,
        }
        if self._has_all_bags:
            return NodeStatus(OK, "all bags are recorded", values)
        warnings = self._collect_warnings()
        if warnings:
            return NodeStatus(WARN, "; ".join(warnings), values)
        message = "recording" if self._recorder.is_recording else "waiting for an episode, or for ~/start"
        return NodeStatus(OK, message, values)

    def handle_restart(self, restart: Restart) -> None:
        """After this node's own restart, count the bags of its previous run towards `episodes`."""
        progress = self.heartbeat_table.local_run.progress
        if restart.node_name == self.get_name() and progress:
            self._announce_bags(self._recorder.recover_bags(-progress[0]))

    def close(self) -> None:
        """Write the queued messages, and finish the current bag."""
        self._subscription_manager.drain_queues()
        self._handle_finished_bags(self._recorder.close(time.time_ns()))
        self.publish_diagnostics()
        wait_for_delivery([self._bag_publisher])

    def _collect_warnings(self) -> list[str]:
        type_errors = self._subscription_manager.type_errors
        warnings = [f"{topic} is not recorded: {error}" for topic, error in type_errors.items()]
        missed_counts = self._subscription_manager.missed_counts
        if missed_counts:
            losses = [f"{count} on {topic}" for topic, count in missed_counts.items()]
            warnings.append(f"missed messages: {format_names(losses)}")
        unmatched_patterns = [
            pattern
            for pattern in self._included_patterns
            if not any(fnmatchcase(topic, pattern) for topic in self._recorded_topics)
        ]
        if unmatched_patterns and self._recorder.is_recording:
            warnings.append(f"no message received yet on {format_names(unmatched_patterns)}")
        return warnings

    def _resolve_pattern(self, pattern: str) -> str:
        """Make a topic name or a glob pattern absolute. Only a plain name is remapped."""
        if set(pattern).isdisjoint("*?["):
            return self.resolve_topic_name(pattern)
        return pattern if pattern.startswith("/") else f"{self.get_namespace().rstrip('/')}/{pattern}"

    def _is_topic_selected(self, topic: str) -> bool:
        if topic == self._episode_topic or topic in self._included_patterns:
            return True  # an exact name takes precedence over `exclude`
        return (
            _matches_any(topic, self._included_patterns)
            and not _matches_any(topic, self._excluded_patterns)
            and not topic.endswith(_INTERNAL_TOPIC_SUFFIXES)
        )

    def _discover_topics(self) -> None:
        if self._has_all_bags:
            return
        graph_topics = {name for name, _ in self.get_topic_names_and_types()}
        unsubscribed_topics = graph_topics.difference(self._subscription_manager.topics)
        new_topics = [topic for topic in unsubscribed_topics if self._is_topic_selected(topic)]
        for topic in new_topics:
            self._subscription_manager.subscribe(topic)
        if new_topics:
            self._subscription_manager.discover_publishers()

    def _handle_batch(self, batch: list[ReceivedMessage]) -> None:
        for received_ns, topic, payload in batch:
            if topic not in self._recorded_topics:
                self._recorded_topics[topic] = self._describe_topic(topic)
            if topic == self._episode_topic:
                self._recorder.add_announcement(self._recorded_topics[topic], received_ns, payload)
            else:
                self._recorder.add_message(self._recorded_topics[topic], received_ns, payload)

    def _describe_topic(self, topic: str) -> RecordedTopic:
        manager = self._subscription_manager
        msgtype = manager.get_message_type(topic) or ""
        return RecordedTopic(topic, msgtype, manager.is_latched(topic), manager.is_reliable(topic))

    def _flush_recorder(self) -> None:
        now_ns = time.time_ns()
        self._subscription_manager.drain_queues()  # after a stall, an episode's last messages may be queued
        self._handle_finished_bags(self._recorder.flush(now_ns))
        if self._recorder.first_bag_index is not None:
            self.record_progress(-self._recorder.first_bag_index)

    def _handle_finished_bags(self, bag_paths: list[Path]) -> None:
        for path in bag_paths:
            self.get_logger().info(f"wrote {path}")
        self._announce_bags(bag_paths)

    def _announce_bags(self, bag_paths: list[Path]) -> None:
        """Publish each path, and stop recording once there are `episodes` bags."""
        for path in bag_paths:
            self.bag_paths.append(path)
            self._bag_publisher.publish(String(data=str(path.absolute())))
        if 0 < self.settings.episodes <= len(self.bag_paths):
            self._has_all_bags = True
            self.is_finished |= not self.settings.stay
            for topic in self._subscription_manager.topics:
                self._subscription_manager.unsubscribe(topic)

    def _handle_start_request(self, _: Trigger.Request, response: Trigger.Response) -> Trigger.Response:
        self._recorder.start_episode(time.time_ns())
        response.success = True
        response.message = f"recording into {self.settings.out}"
        return response

    def _handle_stop_request(self, _: Trigger.Request, response: Trigger.Response) -> Trigger.Response:
        response.success = self._recorder.is_recording
        response.message = "stopped" if response.success else "no bag was being recorded"
        self._recorder.stop_episode(time.time_ns())
        return response


def _matches_any(topic: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(topic, pattern) for pattern in patterns)


def main() -> None:
    """Run `logger_node`."""
    run_node(LoggerNode)


if __name__ == "__main__":
    main()
