"""Parsing of node parameters, which ROS restricts to scalars and flat lists with dotted names."""

import re
from collections.abc import Iterable, Mapping
from typing import Annotated

from pydantic import BeforeValidator

from koopman_ros.errors import KoopmanError
from koopman_ros.type_aliases import JsonObject

DEFAULT_GOAL_TOLERANCE = 0.05  # [m]

# A list item is quoted, or extends to the next comma that is outside an index such as [0, 2].
_ITEM_PATTERN = r"""\s*(?:"([^"]*)"|'([^']*)'|((?:[^,\[\]]|\[[^\[\]]*\])+))\s*(?:,|$)"""


def parse_name_list(value: object) -> object:
    """Convert the string "a" to ["a"], and "[a, 'b c']" to ["a", "b c"]. Other types pass unchanged.

    Launch files pass lists as strings, because YAML reads `2026-01-05` as a date and `*.x` as an alias.
    """
    if not isinstance(value, str):
        return value
    if not (value.startswith("[") and value.endswith("]")):
        return [value]
    body = value[1:-1].strip()
    items = list(re.finditer(_ITEM_PATTERN, body))
    if sum(len(item[0]) for item in items) < len(body):  # one pattern, such as [ab].data[0]
        return [value]
    return [item[1] or item[2] or (item[3] or "").strip() for item in items]


NameList = Annotated[tuple[str, ...], BeforeValidator(parse_name_list)]


def parse_assignments(entries: Iterable[str], parameter_name: str, expected_form: str) -> dict[str, str]:
    """Convert "NAME=VALUE" entries to a dictionary.

    Args:
        entries: The value of the parameter.
        parameter_name: The name of the parameter, for the error message.
        expected_form: The syntax of an entry, such as "CHANNEL=VALUE", for the error message.

    Raises:
        KoopmanError: If an entry has no equals sign.
    """
    assignments = {}
    for entry in entries:
        name, separator, value = entry.rpartition("=")
        if not separator:
            raise KoopmanError(f"'{entry}' in `{parameter_name}` is not of the form {expected_form}")
        assignments[name.strip()] = value.strip()
    return assignments


def parse_numeric_assignments(
    entries: Iterable[str], parameter_name: str, expected_form: str
) -> dict[str, str | float]:
    """Apply `parse_assignments`, and convert each value that is a number to a float."""
    assignments: dict[str, str | float] = {}
    for name, text in parse_assignments(entries, parameter_name, expected_form).items():
        try:
            assignments[name] = float(text)
        except ValueError:
            assignments[name] = text
    return assignments


def nest_parameters(parameters: Mapping[str, object]) -> JsonObject:
    """Convert {"a.b": 1} to {"a": {"b": 1}}."""
    nested: JsonObject = {}
    for dotted_name, value in parameters.items():
        *group_names, leaf_name = dotted_name.split(".")
        group = nested
        for group_name in group_names:
            group = group.setdefault(group_name, {})
        group[leaf_name] = value
    return nested


def flatten_parameters(nested: Mapping[str, object], prefix: str = "") -> JsonObject:
    """Convert {"a": {"b": 1}} to {"a.b": 1}, with `prefix` before each name."""
    parameters: JsonObject = {}
    for name, value in nested.items():
        if isinstance(value, Mapping):
            parameters |= flatten_parameters(value, f"{prefix}{name}.")
        else:
            parameters[prefix + name] = value
    return parameters
