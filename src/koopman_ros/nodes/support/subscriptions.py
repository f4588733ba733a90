"""Subscriptions that match every publisher of a topic, and deliver serialized messages in arrival order."""

import inspect
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, NamedTuple, cast

from rclpy.event_handler import SubscriptionEventCallbacks
from rclpy.executors import SingleThreadedExecutor
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy
from rclpy.subscription import Subscription
from rclpy.topic_endpoint_info import TopicEndpointInfo

from koopman_ros.errors import KoopmanError
from koopman_ros.nodes.support.base_node import BaseNode
from koopman_ros.nodes.support.qos import STREAM_QOS
from koopman_ros.serving.arrival_time import ArrivalTimeEstimator
from koopman_ros.serving.message_info import MessageInfo, has_arrival_time
from koopman_ros.serving.sequence_tracker import SequenceTracker

DISCOVERY_PERIOD = 0.1  # [s]
MAX_FAST_PATH_AGE_NS = 1_000_000  # an older message may be the first of a backlog
QUEUE_DEPTH = STREAM_QOS.depth

type RawMessage = tuple[bytes, MessageInfo]  # as rclpy returns it


class ReceivedMessage(NamedTuple):
    """A serialized message and its arrival."""

    received_ns: int  # system time at which DDS received it
    topic: str  # as passed to `SubscriptionManager.subscribe`
    payload: bytes


class _QosPolicies(NamedTuple):
    reliability: ReliabilityPolicy
    durability: DurabilityPolicy


@dataclass
class _TopicState:
    name: str
    msgtype: str | None
    ros_name: str  # the name that is subscribed to
    accepted_types: Sequence[str]
    subscriptions: dict[_QosPolicies, Subscription] = field(default_factory=dict)
    sequence_tracker: SequenceTracker = field(default_factory=lambda: SequenceTracker(2 * QUEUE_DEPTH))
    untracked_infos: list[MessageInfo] = field(default_factory=list)  # deferred by the fast path
    arrival_estimator: ArrivalTimeEstimator = field(default_factory=ArrivalTimeEstimator)
    empty_ns: int = field(default_factory=time.time_ns)  # when the queues were last known to be empty


def import_message_class(msgtype: str) -> type:
    """Import the class of a type such as "sensor_msgs/msg/Imu" or "pkg/action/Dock_FeedbackMessage".

    Raises:
        KoopmanError: If the type is not installed.
    """
    *package_path, class_name = msgtype.split("/")
    try:
        module = import_module(".".join(package_path))
        if not hasattr(module, class_name):
            # The package exports an action or service, and only its defining module has all its messages.
            interface = getattr(module, class_name.partition("_")[0])
            module = import_module(interface.__module__)
        return getattr(module, class_name)
    except (ImportError, AttributeError, ValueError):
        raise KoopmanError(
            f"the message type {msgtype} is not installed; build or install its package, and source it"
        ) from None


def take_queued_messages(subscription: Subscription) -> list[RawMessage]:
    """Take the serialized messages that are queued on `subscription`, without blocking."""
    messages = []
    handle = subscription.handle  # rclpy offers a non-blocking take only on the handle
    with handle:
        for _ in range(QUEUE_DEPTH):  # bounded, so that a fast publisher cannot starve the executor
            message = handle.take_message(subscription.msg_type, True)
            if message is None:
                break
            messages.append(message)
    return cast(list[RawMessage], messages)  # rclpy's own MessageInfo type differs between releases


class SubscriptionManager:
    """Subscribes a node to topics, and delivers the queued messages of all of them as one sorted batch.

    A reliable subscription does not match a best-effort publisher, and a best-effort one may lose messages
    of a reliable publisher. A topic therefore gets one subscription for each QoS that its publishers offer,
    and duplicates are dropped.

    Args:
        node: The node that owns the subscriptions.
        handle_batch: Called with the queued messages, oldest first.
        handle_message_fast_path: If given, called instead with the fields of a `ReceivedMessage` that has
            just arrived, without polling the other topics. It is used only with the events executor, which
            preserves the arrival order.
        use_replay_topics: Subscribe to the replay node's copy of each topic.

    Attributes:
        missed_counts: The number of lost messages by topic, from gaps in the sequence numbers.
        type_errors: The error message for each topic whose type is not installed.
    """

    def __init__(
        self,
        node: BaseNode,
        handle_batch: Callable[[list[ReceivedMessage]], None],
        handle_message_fast_path: Callable[[int, str, bytes], None] | None = None,
        use_replay_topics: bool = False,
    ) -> None:
        self.missed_counts: Counter[str] = Counter()
        self.type_errors: dict[str, str] = {}
        self._node = node
        self._handle_batch = handle_batch
        self._handle_message_fast_path = handle_message_fast_path
        self._use_replay_topics = use_replay_topics
        self._has_sequence_numbers = True
        self._has_events_executor = False
        self._topics: dict[str, _TopicState] = {}
        node.create_steady_timer(DISCOVERY_PERIOD, self.discover_publishers)

    @property
    def topics(self) -> list[str]:
        """The subscribed topics, as passed to `subscribe`."""
        return list(self._topics)

    def get_message_type(self, topic: str) -> str | None:
        """Return the type of `topic`, or None if no publisher has been discovered yet."""
        return self._topics[topic].msgtype

    def is_latched(self, topic: str) -> bool:
        """Return whether no discovered publisher of `topic` is volatile."""
        return all(qos.durability != DurabilityPolicy.VOLATILE for qos in self._topics[topic].subscriptions)

    def is_reliable(self, topic: str) -> bool:
        """Return whether every discovered publisher of `topic` is reliable."""
        return all(qos.reliability == ReliabilityPolicy.RELIABLE for qos in self._topics[topic].subscriptions)

    def get_missed_count(self) -> int | str:
        """Return the total of `missed_counts`, or "unknown" on middleware without sequence numbers."""
        return self.missed_counts.total() if self._has_sequence_numbers else "unknown"

    def resolve_name(self, topic: str) -> str:
        """Return the absolute name of the ROS topic from which `topic` is read."""
        if self._use_replay_topics:
            return self._node.resolve_replay_topic(topic)
        return self._node.resolve_topic_name(topic)

    def subscribe(
        self,
        topic: str,
        msgtype: str | None = None,
        is_latched: bool = False,
        accepted_types: Sequence[str] = (),
    ) -> None:
        """Subscribe to `topic`, unless it is subscribed already.

        Args:
            topic: A relative or absolute topic name.
            msgtype: The message type. With None, the subscription is created once a publisher is discovered.
            is_latched: With `msgtype`, request transient-local durability.
            accepted_types: If given, the subscription switches to whichever of these types is published.

        Raises:
            KoopmanError: If `msgtype` is not installed.
        """
        if topic in self._topics:
            return
        ros_name = self.resolve_name(topic) if self._use_replay_topics else topic
        state = _TopicState(topic, msgtype, ros_name, accepted_types)
        if msgtype:
            durability = DurabilityPolicy.TRANSIENT_LOCAL if is_latched else DurabilityPolicy.VOLATILE
            self._create_subscription(state, _QosPolicies(ReliabilityPolicy.RELIABLE, durability))
        self._topics[topic] = state

    def unsubscribe(self, topic: str) -> None:
        """Destroy the subscriptions of `topic`, and clear its warnings."""
        state = self._topics.pop(topic)
        self._track_fast_path_messages(state)
        self.type_errors.pop(topic, None)
        self._node.topic_warnings.pop(topic, None)
        for subscription in state.subscriptions.values():
            self._node.destroy_subscription(subscription)

    def discover_publishers(self) -> None:
        """Create a subscription for every publisher that no existing subscription matches."""
        self._has_events_executor = not isinstance(self._node.executor, SingleThreadedExecutor | None)
        for topic in self.topics:
            self._track_fast_path_messages(self._topics[topic])
            publishers = self._node.get_publishers_info_by_topic(self.resolve_name(topic))
            state = self._select_type(self._topics[topic], [publisher.topic_type for publisher in publishers])
            state.sequence_tracker.publisher_count = len(publishers)
            for publisher in publishers:
                if publisher.topic_type == state.msgtype and topic not in self.type_errors:
                    self._match_publisher(state, publisher)

    def drain_queues(self) -> None:
        """Deliver the queued messages now, so that a node that has stalled sees the newest ones."""
        self._deliver_queued_messages({})

    def _select_type(self, state: _TopicState, published_types: list[str]) -> _TopicState:
        """Return the state for the type to subscribe to, and warn of publishers with any other type.

        DDS allows a process only one type for each topic.
        """
        topic = state.name
        accepted_types = state.accepted_types
        candidates = [msgtype for msgtype in published_types if msgtype in accepted_types]
        if candidates and state.msgtype not in candidates:
            self.unsubscribe(topic)
            state = _TopicState(topic, candidates[0], state.ros_name, accepted_types)
            self._topics[topic] = state
        elif published_types and not (state.msgtype or accepted_types):
            state.msgtype = published_types[0]
        ignored_types = sorted(set(published_types) - {state.msgtype})
        if ignored_types:
            self._node.topic_warnings[topic] = (
                f"ignoring {', '.join(ignored_types)} on {self.resolve_name(topic)}; "
                f"publish only {state.msgtype or ' or '.join(accepted_types)} there"
            )
        else:
            self._node.topic_warnings.pop(topic, None)
        return state

    def _match_publisher(self, state: _TopicState, publisher: TopicEndpointInfo) -> None:
        volatile_qos = _QosPolicies(publisher.qos_profile.reliability, DurabilityPolicy.VOLATILE)
        offered_qos = volatile_qos._replace(durability=publisher.qos_profile.durability)
        qos = volatile_qos if state.accepted_types else offered_qos
        if qos in state.subscriptions or volatile_qos in state.subscriptions:
            return
        try:
            self._create_subscription(state, qos)
        except KoopmanError as error:
            self.type_errors[state.name] = str(error)
        except RuntimeError as error:
            # This process still has an endpoint of another type. The next discovery retries.
            self._node.topic_warnings[state.name] = f"cannot subscribe to {state.name}: {error}"

    def _create_subscription(self, state: _TopicState, qos: _QosPolicies) -> None:
        handle_fast_path = self._handle_message_fast_path

        def handle_message(*arguments: Any) -> None:
            if self._topics.get(state.name) is not state:
                return  # queued before `unsubscribe`
            # The events executor passes payload and info as one tuple.
            payload, info = arguments[0] if len(arguments) == 1 else arguments
            if (
                handle_fast_path
                and self._has_events_executor
                and len(state.subscriptions) == 1
                and has_arrival_time(info)
            ):
                received_ns = info["received_timestamp"]
                if 0 <= time.time_ns() - received_ns < MAX_FAST_PATH_AGE_NS:
                    handle_fast_path(received_ns, state.name, payload)
                    state.untracked_infos.append(info)
                    return
            self._deliver_queued_messages({state.name: (payload, info)})

        # rclpy passes the message info only to a callback whose signature requires two arguments.
        signature = inspect.signature(lambda payload, info: None)
        handle_message.__signature__ = signature  # type: ignore[attr-defined]
        state.subscriptions[qos] = self._node.create_subscription(
            import_message_class(state.msgtype or ""),
            state.ros_name,
            handle_message,
            QoSProfile(depth=QUEUE_DEPTH, reliability=qos.reliability, durability=qos.durability),
            raw=True,
            event_callbacks=SubscriptionEventCallbacks(use_default_callbacks=False),
        )

    def _deliver_queued_messages(self, already_taken: dict[str, RawMessage]) -> None:
        """Deliver the queued messages, together with those that the executor has taken, by topic."""
        batch: list[ReceivedMessage] = []
        for state in self._topics.values():
            if state.untracked_infos:
                self._track_fast_path_messages(state)
            taken = [already_taken[state.name]] if state.name in already_taken else []
            start_ns = time.time_ns()
            for subscription in state.subscriptions.values():
                taken += take_queued_messages(subscription)
            unique = [(payload, info) for payload, info in taken if self._track_message(state, info)]
            if unique:
                batch += self._add_arrival_times(state, unique)
            state.empty_ns = start_ns
        if batch:
            batch.sort(key=lambda message: message.received_ns)
            self._handle_batch(batch)

    def _add_arrival_times(self, state: _TopicState, taken: list[RawMessage]) -> list[ReceivedMessage]:
        _, first_info = taken[0]
        if has_arrival_time(first_info):
            return [
                ReceivedMessage(info["received_timestamp"], state.name, payload) for payload, info in taken
            ]
        self._has_sequence_numbers = bool(first_info.get("publication_sequence_number"))
        infos = [info for _, info in taken]
        arrivals_ns = state.arrival_estimator.estimate_batch(infos, state.empty_ns, time.time_ns())
        return [
            ReceivedMessage(arrival_ns, state.name, payload)
            for arrival_ns, (payload, _) in zip(arrivals_ns, taken, strict=True)
        ]

    def _track_fast_path_messages(self, state: _TopicState) -> None:
        for info in state.untracked_infos:
            self._track_message(state, info)
        state.untracked_infos.clear()

    def _track_message(self, state: _TopicState, info: MessageInfo) -> bool:
        """Count the messages lost before this one, and return False if it is a duplicate."""
        lost_count = state.sequence_tracker.record_message(info)
        if lost_count:
            self.missed_counts[state.name] += lost_count
        return lost_count is not None
