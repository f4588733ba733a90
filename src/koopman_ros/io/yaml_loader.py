"""A safe YAML loader that rejects repeated keys, and bounds the depth and the size of a document."""

from typing import IO, NamedTuple, cast

import yaml

MAX_DEPTH = 32
MAX_NODE_COUNT = 100_000  # with every alias expanded
MAX_INTEGER_BITS = 1000

_TIMESTAMP_TAG = "tag:yaml.org,2002:timestamp"


class _NodeSize(NamedTuple):
    """The size of a node's subtree, with every alias expanded."""

    node_count: int
    depth: int


class StrictLoader(yaml.SafeLoader):
    """A loader that reports every failure as a `yaml.YAMLError` with a line number. Dates stay strings."""

    def __init__(self, stream: str | bytes | IO[str] | IO[bytes]) -> None:
        super().__init__(stream)
        self._depth = 0
        self._node_sizes: dict[yaml.Node, _NodeSize] = {}

    def resolve(self, kind: type[yaml.Node], value: object, implicit: object) -> str:
        """Return the tag of an untagged node, with timestamps resolved as strings."""
        tag = super().resolve(kind, value, implicit)  # type: ignore[call-overload]
        return self.DEFAULT_SCALAR_TAG if tag == _TIMESTAMP_TAG else tag

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        """Compose the next node, and check its depth, its size and its keys."""
        event = self.peek_event()
        if self._depth >= MAX_DEPTH:
            raise _create_error(f"the nesting depth exceeds {MAX_DEPTH}", event)
        self._depth += 1
        node = cast("yaml.Node", super().compose_node(parent, index))
        self._depth -= 1
        if not isinstance(event, yaml.AliasEvent):
            self._measure_node(node)
        elif node not in self._node_sizes:
            raise _create_error("an alias refers to a value that contains it", event)
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> object:
        """Construct the value of `node`, and convert a constructor's exception to a `yaml.YAMLError`."""
        try:
            value = super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError):
            raise _create_error(f"a value is not a valid {node.tag.rpartition(':')[2]}", node) from None
        if isinstance(value, int) and value.bit_length() > MAX_INTEGER_BITS:
            raise _create_error(f"an integer has over {MAX_INTEGER_BITS} bits", node)
        return value

    def _measure_node(self, node: yaml.Node) -> None:
        children: list[yaml.Node] = []
        if isinstance(node, yaml.MappingNode):
            _check_unique_keys(node)
            children = [child for pair in node.value for child in pair]
        elif isinstance(node, yaml.SequenceNode):
            children = node.value
        node_count = 1 + sum(self._node_sizes[child].node_count for child in children)
        depth = 1 + max((self._node_sizes[child].depth for child in children), default=0)
        if node_count > MAX_NODE_COUNT:
            raise _create_error(f"there are over {MAX_NODE_COUNT:,} values, with aliases expanded", node)
        if depth > MAX_DEPTH:
            raise _create_error(f"the nesting depth exceeds {MAX_DEPTH}", node)
        self._node_sizes[node] = _NodeSize(node_count, depth)


def _check_unique_keys(node: yaml.MappingNode) -> None:
    first_lines: dict[str, int] = {}
    for key, _ in node.value:
        if isinstance(key, yaml.ScalarNode):
            if key.value in first_lines:
                problem = f"the key '{key.value[:60]}' of line {first_lines[key.value]} is repeated"
                raise _create_error(f"{problem}; merge the two entries", key)
            first_lines[key.value] = key.start_mark.line + 1


def _create_error(problem: str, location: yaml.Event | yaml.Node) -> yaml.YAMLError:
    """Return an error that reports `problem` at the first line of `location`."""
    assert location.start_mark is not None
    return yaml.YAMLError(f"line {location.start_mark.line + 1}: {problem}")
