"""Type aliases that several packages share."""

from typing import Any

# Free-form JSON or YAML, such as a stored description or settings before validation. Anything with
# fixed keys is a dataclass, a NamedTuple or a TypedDict instead.
type JsonObject = dict[str, Any]
