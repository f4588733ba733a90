"""Mutual exclusion between the nodes that would publish commands on one topic."""

import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import BaseModel, ValidationError
from rclpy.event_handler import PublisherEventCallbacks
from rclpy.serialization import deserialize_message
from std_msgs.msg import String

from koopman_ros.errors import KoopmanError
from koopman_ros.nodes.support.base_node import BaseNode
from koopman_ros.nodes.support.qos import LATCHED_QOS, MULTI_PUBLISHER_LATCHED_QOS
from koopman_ros.nodes.support.subscriptions import take_queued_messages

LOCK_TOPIC_SUFFIX = "/_lock"
DISCOVERY_TIME = 1.0  # [s] from the claim to the grant
DISCOVERY_TIMEOUT = 3.5  # [s] instead, while a discovered node's claim has not arrived
POLL_PERIOD = 0.02  # [s]


class _Claim(BaseModel):
    """The JSON message on the lock topic. The field names are its keys."""

    node_name: str
    identifier: str
    created_ns: int
    is_granted: bool = False

    def has_priority_over(self, other: "_Claim") -> bool:
        """Return whether this claim wins: a granted one regardless of the clocks, otherwise the older one."""
        if self.is_granted != other.is_granted:
            return self.is_granted
        return (self.created_ns, self.identifier) < (other.created_ns, other.identifier)


class PublisherLock:
    """A claim on `topic`, as remapped, which is latched on the hidden topic TOPIC/_lock.

    Only a live process delivers a latched message, so a killed node does not block its replacement. If two
    holders discover each other late, the later one fails with a KoopmanError and is no longer `is_held`.
    """

    def __init__(self, node: BaseNode, topic: str) -> None:
        self.is_held = False
        self._node = node
        self._topic = node.resolve_topic_name(topic)
        self._lock_topic = self._topic + LOCK_TOPIC_SUFFIX
        self._claim = _Claim(
            node_name=node.get_fully_qualified_name(), identifier=uuid.uuid4().hex, created_ns=time.time_ns()
        )
        self._seen_identifiers = {self._claim.identifier}
        self._is_released = False
        # The executor would retain event handlers, and with them the claim, until it next spins.
        no_callbacks = PublisherEventCallbacks(use_default_callbacks=False)
        self._publisher = node.create_publisher(
            String, self._lock_topic, LATCHED_QOS, event_callbacks=no_callbacks
        )
        self._subscription = node.create_subscription(
            String, self._lock_topic, self._check_claim, MULTI_PUBLISHER_LATCHED_QOS
        )
        self._publish_claim()
        self._start_time = time.monotonic()

    def acquire(self) -> None:
        """Block until discovery has had time to reveal other claims.

        Raises:
            KoopmanError: If another node's claim has priority.
        """
        while True:
            for payload, _ in take_queued_messages(self._subscription):
                self._check_claim(deserialize_message(payload, String))
            has_all_claims = self._node.count_publishers(self._lock_topic) <= len(self._seen_identifiers)
            timeout = DISCOVERY_TIME if has_all_claims else DISCOVERY_TIMEOUT
            if time.monotonic() - self._start_time > timeout:
                break
            time.sleep(POLL_PERIOD)
        self._claim.is_granted = True
        self._publish_claim()
        self.is_held = True

    def release(self) -> None:
        """Withdraw the claim. It may be called more than once."""
        if not self._is_released:
            self._node.destroy_publisher(self._publisher)
        self._is_released = True
        self.is_held = False

    @contextmanager
    def release_on_error(self) -> Iterator[None]:
        """Withdraw the claim if the block raises, so that a node that fails to start blocks no other."""
        try:
            yield
        except BaseException:
            self.release()
            raise

    def _publish_claim(self) -> None:
        self._publisher.publish(String(data=self._claim.model_dump_json()))

    def _check_claim(self, message: String) -> None:
        try:
            claim = _Claim.model_validate_json(message.data)
        except ValidationError:
            return
        self._seen_identifiers.add(claim.identifier)
        is_other = claim.identifier != self._claim.identifier
        if is_other and not self._is_released and claim.has_priority_over(self._claim):
            self.release()
            raise KoopmanError(
                f"{claim.node_name} already publishes commands on {self._topic}; "
                "stop it first, or start this node in another namespace"
            )
