"""Observes the ROS installation and the running graph for `koopman doctor`."""

import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress

import rclpy
from rclpy.context import Context
from rclpy.exceptions import InvalidNamespaceException
from rclpy.node import Node
from rclpy.qos import QoSProfile, ReliabilityPolicy
from rclpy.topic_endpoint_info import TopicEndpointInfo
from rclpy.utilities import get_rmw_implementation_identifier

from koopman_ros.errors import KoopmanError, format_names
from koopman_ros.nodes.support.dds_profile import apply_dds_profile, find_discovery_client_profile
from koopman_ros.nodes.support.executor import create_executor, spin_until
from koopman_ros.nodes.support.qos import STREAM_QOS
from koopman_ros.nodes.support.subscriptions import import_message_class
from koopman_ros.serving.graph_checks import Finding, TopicRequirement, TopicSnapshot, check_topic

_DISCOVERY_VARIABLES = ("ROS_AUTOMATIC_DISCOVERY_RANGE", "ROS_STATIC_PEERS", "ROS_DISCOVERY_SERVER")
_NODE_TYPES = (
    "diagnostic_msgs/msg/DiagnosticArray",
    "nav_msgs/msg/Path",
    "sensor_msgs/msg/JointState",
    "std_srvs/srv/SetBool",
    "trajectory_msgs/msg/JointTrajectory",
    "visualization_msgs/msg/MarkerArray",
)
# A best-effort subscription matches every publisher.
_OBSERVER_QOS = QoSProfile(depth=STREAM_QOS.depth, reliability=ReliabilityPolicy.BEST_EFFORT)


def examine_graph(
    requirements: Mapping[str, TopicRequirement], namespace: str, duration: float
) -> list[Finding]:
    """Check the installation, the middleware and `requirements`.

    Args:
        requirements: The topics that a node needs, by relative name.
        namespace: The namespace in which that node would run.
        duration: The time [s] to wait for discovery, and then again for messages.

    Raises:
        KoopmanError: If `namespace` is invalid.
    """
    findings = list(_check_installation(requirements))
    context = Context()
    try:
        context.init(args=[])
        with apply_dds_profile(context.get_domain_id()):
            node = rclpy.create_node("koopman_doctor", namespace=namespace, context=context)
    except InvalidNamespaceException:
        raise KoopmanError(f"'{namespace}' is not a valid namespace; use letters, digits, _ and /") from None
    except RuntimeError as error:
        return [*findings, Finding("error", "middleware", f"it does not start: {error}")]
    else:
        findings += _observe_topics(node, requirements, duration)
        node.destroy_node()
    finally:
        context.try_shutdown()
    return findings


def _check_installation(requirements: Mapping[str, TopicRequirement]) -> Iterator[Finding]:
    distribution = os.environ.get("ROS_DISTRO", "no sourced distribution")
    python_version = ".".join(map(str, sys.version_info[:2]))
    location = os.path.dirname(rclpy.__file__)
    yield Finding("ok", "ROS", f"{distribution}; rclpy for Python {python_version} in {location}")
    required_types = [requirement.msgtype for requirement in requirements.values() if requirement.msgtype]
    for msgtype in dict.fromkeys([*_NODE_TYPES, *required_types]):
        try:
            import_message_class(msgtype)
        except KoopmanError as error:
            yield Finding("error", "ROS", str(error))


def _check_middleware(node: Node) -> Iterator[Finding]:
    settings = [get_rmw_implementation_identifier(), f"domain {node.context.get_domain_id()}"]
    settings += [f"{name}={os.environ[name]}" for name in _DISCOVERY_VARIABLES if os.environ.get(name)]
    yield Finding("ok", "middleware", ", ".join(settings))
    if profile := find_discovery_client_profile():
        yield Finding(
            "warning", "middleware", f"{profile} hides topics; set discoveryProtocol to SUPER_CLIENT"
        )
    names = [_join_name(namespace, name) for name, namespace in node.get_node_names_and_namespaces()]
    names = sorted(set(names) - {node.get_fully_qualified_name()})
    if names:
        yield Finding("ok", "graph", f"nodes: {format_names(names)}")
    else:
        hint = "check that ROS_DOMAIN_ID, RMW_IMPLEMENTATION and the discovery settings are the robot's"
        yield Finding("warning", "graph", f"no other node was discovered; {hint}")


def _observe_topics(
    node: Node, requirements: Mapping[str, TopicRequirement], duration: float
) -> list[Finding]:
    executor = create_executor(node, context=node.context)
    spin_until(executor, lambda: False, duration)
    snapshots = {}
    for topic, requirement in requirements.items():
        snapshot = TopicSnapshot(
            publishers=_list_endpoints(node.get_publishers_info_by_topic(node.resolve_topic_name(topic))),
            subscribers=_list_endpoints(node.get_subscriptions_info_by_topic(node.resolve_topic_name(topic))),
        )
        snapshots[topic] = snapshot
        msgtypes = [name for name in snapshot.publishers.values() if requirement.msgtype in (None, name)]
        if requirement.role == "fields" and msgtypes:
            with suppress(KoopmanError):  # `_check_installation` reports a missing type
                _record_messages(node, topic, import_message_class(msgtypes[0]), snapshot)
    if any(snapshot.publishers for snapshot in snapshots.values()):
        spin_until(executor, lambda: False, duration)
    executor.shutdown()

    findings = list(_check_middleware(node))
    all_topics = [name for name, _ in node.get_topic_names_and_types()]
    for topic, snapshot in snapshots.items():
        name = node.resolve_topic_name(topic)
        suffix = "/" + topic.rpartition("/")[2]
        similar_topics = [other for other in all_topics if other.endswith(suffix) and other != name]
        findings += check_topic(name, requirements[topic], snapshot, similar_topics)
    return findings


def _record_messages(node: Node, topic: str, message_class: type, snapshot: TopicSnapshot) -> None:
    def record_message(payload: bytes) -> None:
        snapshot.payloads.append(payload)
        snapshot.received_ns.append(time.time_ns())

    node.create_subscription(message_class, topic, record_message, _OBSERVER_QOS, raw=True)


def _list_endpoints(endpoints: list[TopicEndpointInfo]) -> dict[str, str]:
    return {_join_name(info.node_namespace, info.node_name): info.topic_type for info in endpoints}


def _join_name(namespace: str, name: str) -> str:
    return f"{namespace.rstrip('/')}/{name}"
