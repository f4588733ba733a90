"""The checks of `koopman doctor`: the topics that a model or a controller needs, against a running graph."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np

from koopman_ros.control.loading import load_controller
from koopman_ros.control.setpoint import SetpointEncoder
from koopman_ros.control.wiring import JOINT_STATE
from koopman_ros.data.plans import JOINT_TRAJECTORY_TYPE
from koopman_ros.data.resampling.config import ResamplingConfig
from koopman_ros.data.resampling.sampler import ResamplingRule
from koopman_ros.data.resampling.timing import StreamTiming
from koopman_ros.data.schema import ChannelSchema
from koopman_ros.errors import format_names
from koopman_ros.io.container import read_content_type
from koopman_ros.io.files import PathLike
from koopman_ros.messages.decoder import MessageDecoder
from koopman_ros.models.model import load
from koopman_ros.serving.controller_runner import MAX_SAME_CLOCK_OFFSET, get_default_timeout
from koopman_ros.serving.trajectory_inputs import find_trajectory_inputs

MIN_RATE_FRACTION = 0.8  # of the logged rate, or of 1 / dt if that is lower


class Finding(NamedTuple):
    """The result of one check."""

    level: Literal["ok", "warning", "error"]
    subject: str
    message: str


@dataclass
class TopicRequirement:
    """A topic that a node needs.

    Attributes:
        msgtype: Its type, or None if the file does not store it.
        role: Whether the node reads its "fields", reads it as a "plan", or publishes its "output" there.
        dt: The file's time step [s].
        rules: The resampling rule of each field that the node reads.
    """

    msgtype: str | None
    role: Literal["fields", "plan", "output"]
    dt: float
    rules: dict[str, ResamplingRule] = field(default_factory=dict)


@dataclass
class TopicSnapshot:
    """What was observed of a topic.

    Attributes:
        publishers: The type of each publisher, by node name.
        subscribers: Likewise.
        payloads: The serialized messages.
        received_ns: The system time at which each arrived.
    """

    publishers: dict[str, str] = field(default_factory=dict)
    subscribers: dict[str, str] = field(default_factory=dict)
    payloads: list[bytes] = field(default_factory=list)
    received_ns: list[int] = field(default_factory=list)


def list_requirements(path: PathLike, mapping: Mapping[str, str]) -> dict[str, TopicRequirement]:
    """Return the topics that the node for a model or controller file needs, by relative name.

    Raises:
        KoopmanError: If the file cannot be loaded, or `mapping` is invalid or incomplete.
    """
    if read_content_type(path) == "controller":
        wiring = load_controller(path).wiring
        schema = replace(wiring.schema, state_names=wiring.sensor_names, input_names=wiring.input_names)
        requirements = _list_read_topics(schema, wiring.sensor_names, mapping)
        output = TopicRequirement(SetpointEncoder(wiring, mapping).message_type, "output", wiring.dt)
        return requirements | {wiring.get_output_topic(mapping): output}
    schema = load(path).schema
    trajectory_inputs = find_trajectory_inputs(schema, mapping)
    names = [name for name in schema.state_names + schema.input_names if name not in trajectory_inputs]
    requirements = _list_read_topics(schema, names, mapping)
    if len(schema.input_names) > len(schema.disturbance_names):
        topics = {path.topic for path in trajectory_inputs.values()} or {"plan"}
        requirements |= dict.fromkeys(topics, TopicRequirement(JOINT_TRAJECTORY_TYPE, "plan", schema.dt))
    return requirements


def check_topic(
    topic: str, requirement: TopicRequirement, snapshot: TopicSnapshot, similar_topics: list[str]
) -> Iterator[Finding]:
    """Yield the findings for `topic`. `similar_topics` have the same name in other namespaces."""
    is_output = requirement.role == "output"
    peer_role = "subscriber" if is_output else "publisher"
    peers = snapshot.subscribers if is_output else snapshot.publishers
    matches = [name for name, msgtype in peers.items() if requirement.msgtype in (None, msgtype)]
    if not matches and peers:
        types = format_names(sorted(set(peers.values())))
        yield Finding(
            "error", topic, f"its {peer_role}s have the type {types}; expected {requirement.msgtype}"
        )
    elif not matches and requirement.role == "plan":
        yield Finding("warning", topic, "no publisher; the predictor needs the future inputs there")
    elif not matches:
        hint = "start the robot's driver, or remap the topic"
        if similar_topics:
            hint = f"the graph has {format_names(similar_topics)}, so set the namespace or remap the topic"
        yield Finding("error", topic, f"no {peer_role}; {hint}")
    elif requirement.role == "fields":
        yield from _check_messages(topic, requirement, peers[matches[0]], snapshot)
    else:
        yield Finding("ok", topic, f"{requirement.msgtype}; {peer_role}: {format_names(matches)}")
    if is_output and snapshot.publishers:
        names = format_names(snapshot.publishers)
        yield Finding("warning", topic, f"{names} publishes here; only one node may command at a time")


def _list_read_topics(
    schema: ChannelSchema, names: list[str], mapping: Mapping[str, str]
) -> dict[str, TopicRequirement]:
    config = ResamplingConfig.from_schema(schema)
    paths = config.resolve_fields(mapping)
    requirements: dict[str, TopicRequirement] = {}
    for name in names:
        topic, field_path = paths[name]
        msgtype = config.topics.get(topic, {}).get("type")
        requirement = requirements.setdefault(topic, TopicRequirement(msgtype, "fields", config.dt))
        requirement.rules[field_path] = config.rules[name]
    return requirements


def _check_messages(
    topic: str, requirement: TopicRequirement, msgtype: str, snapshot: TopicSnapshot
) -> Iterator[Finding]:
    """Check that the messages have each field, at a sufficient rate and with current stamps."""
    rules = requirement.rules
    is_periodic = any(rule.max_gap for rule in rules.values())
    if not snapshot.payloads:
        level: Literal["error", "warning"] = "error" if is_periodic else "warning"
        yield Finding(level, topic, "it has a publisher, but no message arrived; is the simulator paused?")
        return
    sizes = np.array(list(map(len, snapshot.payloads)))
    spans = np.column_stack([sizes.cumsum() - sizes, sizes, np.arange(len(sizes))])
    stamps_ns = np.zeros(len(sizes), np.int64)
    values = np.full((len(sizes), len(rules)), np.nan)
    decoder = MessageDecoder(msgtype, None, {path: column for column, path in enumerate(rules)})
    decoder.decode_payloads(np.frombuffer(b"".join(snapshot.payloads), np.uint8), spans, stamps_ns, values)
    is_present = np.isfinite(values)
    counts = is_present.sum(axis=0)
    if not counts.all():
        missing = format_names(path for path, count in zip(rules, counts, strict=True) if not count)
        hint = "check the joint names" if msgtype == JOINT_STATE else "check the publisher"
        yield Finding("error", topic, f"its messages have no finite {missing}; {hint}, or set `mapping`")
        return

    rows = is_present[:, counts.argmin()]
    timing = StreamTiming.from_times(stamps_ns[rows], np.array(snapshot.received_ns)[rows])
    rate = 1 / timing.intervals.mean_interval if timing.intervals else 0.0
    expected_rate = 1 / max(requirement.dt, min(rule.period for rule in rules.values()))
    if is_periodic and rate < MIN_RATE_FRACTION * expected_rate:
        yield Finding("error", topic, f"its rate is {rate:.3g} Hz; expected at least {expected_rate:.3g} Hz")
    else:
        yield Finding("ok", topic, f"{msgtype} at {rate:.3g} Hz, with all {len(rules)} fields")
    if timing.is_stamped:
        age = float(np.min(timing.time_pairs[:, 0] - timing.time_pairs[:, 1])) / 1e9
        if abs(age) > MAX_SAME_CLOCK_OFFSET:
            yield Finding(
                "warning", topic, "its stamps are not system time; for a simulator, set use_sim_time"
            )
        elif abs(age) > get_default_timeout(requirement.dt):
            yield Finding("warning", topic, f"its stamps are {age:.3g} s old; synchronise the clocks")
