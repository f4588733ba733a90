"""The resampling rules of named channels, which `ChannelSchema.sampling` stores as JSON."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from koopman_ros.data.channel_names import ChannelPath, find_common_namespace, split_channel
from koopman_ros.data.resampling.sampler import ResamplingRule, Sampler
from koopman_ros.data.schema import SchemaLike
from koopman_ros.errors import KoopmanError
from koopman_ros.type_aliases import JsonObject

FORMAT_VERSION = 1
_MIN_TOPIC_INPUT_GAP = 1.0  # [s]


@dataclass(frozen=True)
class ResamplingConfig:
    """The settings with which the same channels are resampled identically in any log or live stream.

    Attributes:
        dt: The time step [s].
        state_names: The state channels, in column order.
        input_names: The input channels, in column order.
        rules: The rule of each channel, by name.
        quaternion_names: The four states of each quaternion.
        namespace: The common namespace of the topics in the training data.
        topics: The "type", "definition" and "array_lengths" of each topic, by its name relative to
            `namespace`. The topic of an input also has "fields": the value of each field that is
            constant, and None for the others. Empty for tables and arrays.
        wrap_lower_bounds: The lower bound of the range in which each angle is reported, by name.
        flipped_quaternions: The name of the scalar component of each quaternion whose sign has flipped.
    """

    dt: float
    state_names: list[str]
    input_names: list[str]
    rules: dict[str, ResamplingRule]
    quaternion_names: list[list[str]] = field(default_factory=list)
    namespace: str = ""
    topics: dict[str, JsonObject] = field(default_factory=dict)
    wrap_lower_bounds: dict[str, float] = field(default_factory=dict)
    flipped_quaternions: list[str] = field(default_factory=list)

    @property
    def channel_names(self) -> list[str]:
        """The states, then the inputs."""
        return self.state_names + self.input_names

    @property
    def dt_ns(self) -> int:
        """The time step in nanoseconds."""
        return round(self.dt * 1e9)

    def to_json(self) -> JsonObject:
        """Return the value of `ChannelSchema.sampling`, under the keys that stored files use."""
        return {
            "format": FORMAT_VERSION,
            "namespace": self.namespace,
            "topics": self.topics,
            "rules": {name: rule.to_json() for name, rule in self.rules.items()},
            "turns": self.wrap_lower_bounds,
            "flipping": self.flipped_quaternions,
        }

    @classmethod
    def from_schema(cls, schema: SchemaLike) -> Self:
        """Return the configuration of a schema, a model or a data set.

        A channel without a stored rule, as in data from arrays, is assumed to be published every `dt`.

        Raises:
            KoopmanError: If the stored rules are invalid, or have an unsupported format version.
        """
        stored = schema.sampling or {}
        if stored.get("format", FORMAT_VERSION) != FORMAT_VERSION:
            raise KoopmanError(
                f"the model's sampling rules have the format version {stored['format']}, "
                f"but only {FORMAT_VERSION} is supported; update koopman_ros"
            )
        dt = float(schema.dt)
        rules = {
            name: ResamplingRule(period=dt, max_gap=5 * dt, is_angle=name in schema.angle_names)
            for name in [*schema.state_names, *schema.input_names]
        }
        for name, stored_rule in stored.get("rules", {}).items():
            if name in rules:
                rules[name] = ResamplingRule.from_json(stored_rule)
        topics = [split_channel(name).topic for name in rules if name.startswith("/") and "." in name]
        return cls(
            dt=dt,
            state_names=list(schema.state_names),
            input_names=list(schema.input_names),
            rules=rules,
            quaternion_names=[list(group) for group in schema.quaternion_names],
            namespace=stored.get("namespace", find_common_namespace(topics)),
            topics=stored.get("topics", {}),
            wrap_lower_bounds=stored.get("turns", {}),
            flipped_quaternions=stored.get("flipping", []),
        )

    def create_sampler(self, is_zero_stamp_unset: bool = True) -> Sampler:
        """Return a new sampler whose columns are `channel_names`."""
        quaternion_columns = [
            [self.state_names.index(name) for name in group] for group in self.quaternion_names
        ]
        rules = [self.rules[name] for name in self.channel_names]
        return Sampler(self.dt_ns, rules, len(self.state_names), quaternion_columns, is_zero_stamp_unset)

    def merge_discontinuities(self, sampler: Sampler) -> Self:
        """Return a copy that includes the angle wraps and quaternion sign flips that `sampler` detected."""
        rules = dict(self.rules)
        lower_bounds = dict(self.wrap_lower_bounds)
        for column, angle in sampler.get_angle_formats().items():
            name = self.state_names[column]
            if not rules[name].is_angle:
                rules[name] = replace(rules[name], is_angle=True, is_degrees=angle.is_degrees, may_wrap=False)
                lower_bounds[name] = -0.5 * angle.is_centered * rules[name].full_turn
        flip_counts = sampler.get_event_counts("flipped")
        flipped = set(self.flipped_quaternions)
        for group in self.quaternion_names:
            scalar_name = next((name for name in group if name.lower().endswith("w")), group[0])
            if flip_counts[self.state_names.index(scalar_name)]:
                flipped.add(scalar_name)
        return replace(self, rules=rules, wrap_lower_bounds=lower_bounds, flipped_quaternions=sorted(flipped))

    def resolve_fields(self, mapping: Mapping[str, str] | None = None) -> dict[str, ChannelPath]:
        """Return the topic and field of each channel, by name.

        Args:
            mapping: Replacement channels, by the name in the model. Other channels get their own topic,
                relative to `namespace`.

        Raises:
            KoopmanError: If a key of `mapping` is unknown, or a channel has no topic field of its own.
        """
        mapping = mapping or {}
        for name in mapping:
            if name not in self.rules:
                raise KoopmanError(f"the mapping names '{name}', which is not a channel of the model")
        paths = {}
        for name in self.channel_names:
            mapped_name = mapping.get(name, name.removeprefix(f"{self.namespace}/"))
            path = split_channel(mapped_name)
            if not (path.field and path.topic.replace("/", "_").isidentifier()):
                raise KoopmanError(
                    f"'{mapped_name}' is not a field of a topic; map '{name}' onto one, "
                    "such as joint_states.position.knee"
                )
            paths[name] = path
        if len(set(paths.values())) < len(paths):
            raise KoopmanError("the mapping assigns two channels to one field; give each its own field")
        return paths

    def adapt_to_topics(self) -> Self:
        """Return a configuration that is valid for messages, even if it was derived from a table.

        A table has inputs in every row, whereas a topic may publish them less often than the states.
        """
        if self.topics:
            return self
        rules = dict(self.rules)
        for name in self.input_names:
            max_gap = rules[name].max_gap
            if max_gap:
                max_gap = max(max_gap, _MIN_TOPIC_INPUT_GAP)
            rules[name] = replace(rules[name], is_awaited=False, max_gap=max_gap)
        return replace(self, rules=rules)

    def wrap_states(self, states: np.ndarray) -> np.ndarray:
        """Shift angles by full turns and negate quaternions, so that the last row is in the reported range.

        An episode is unwrapped from its first row. This removes that dependence on the start time, so that
        every subscriber gets the same window.

        Args:
            states: A history of unwrapped states, (..., rows, states). It is not modified.
        """
        if not self.wrap_lower_bounds and not self.flipped_quaternions:
            return states
        states = np.array(states)
        for name, lower_bound in self.wrap_lower_bounds.items():
            angles = states[..., self.state_names.index(name)]
            full_turn = self.rules[name].full_turn
            angles -= full_turn * np.floor((angles[..., -1:] - lower_bound) / full_turn)
        for group in self.quaternion_names:
            for scalar_name in set(group).intersection(self.flipped_quaternions):
                sign = np.where(states[..., -1:, [self.state_names.index(scalar_name)]] < 0, -1.0, 1.0)
                states[..., [self.state_names.index(name) for name in group]] *= sign
        return states
