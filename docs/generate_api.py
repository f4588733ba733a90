"""Prints docs/api.md, the API reference, from the public names' signatures and docstrings."""

import ast
import inspect
import re
import textwrap
from functools import cached_property

import koopman_ros

HEADER = """# API reference

Every name of `import koopman_ros as kr`, generated from the docstrings by `make docs`.
`koopman_ros.extensions` has the [interfaces for new parts](contributing.md#adding-a-part), and
`koopman_ros.plants` the simulators. `koopman_ros.ros` has `isolate_domain`, `create_executor` and
`spin_until`, for programs that run nodes.
"""
SECTION_PATTERN = re.compile(
    r"^(Args|Returns|Raises|Attributes|Yields|Example):\n((?:    .*\n?)+)", re.MULTILINE
)


def format_section(match):
    """Convert a Google-style docstring section to Markdown."""
    body = textwrap.dedent(match[2])
    if match[1] == "Example":
        return f"```pycon\n{body.rstrip()}\n```\n"
    if match[1] in ("Returns", "Yields"):
        return f"**{match[1]}** {body}"
    entries = re.sub(r"^(\S[^:\n]*): ", r"- `\1`: ", body, flags=re.MULTILINE)
    return f"**{match[1]}**\n\n{entries}"


def format_docstring(definition):
    return SECTION_PATTERN.sub(format_section, inspect.getdoc(definition) + "\n").rstrip()


def format_signature(name, function):
    """Return the signature as the source spells it, which does not depend on the Python version."""
    (node,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    arguments = re.sub(r"^(self|cls)\b(, )?", "", ast.unparse(node.args))
    parameters = re.split(r", (?=\*|\w+:)", arguments.replace("=", " = "))
    result = ast.unparse(node.returns)
    one_line = f"    {name}({', '.join(parameters)}) -> {result}"
    if len(one_line) <= 110:
        return one_line
    return "\n".join([f"    {name}(", *(f"        {entry}," for entry in parameters), f"    ) -> {result}"])


def format_members(class_name, definition):
    members = {}
    for base in reversed(definition.__mro__):
        if base.__module__.startswith("koopman_ros"):
            members |= {name: member for name, member in vars(base).items() if not name.startswith("_")}
    properties = {
        name: member for name, member in members.items() if isinstance(member, property | cached_property)
    }
    if properties:
        summaries = {name: inspect.getdoc(member).splitlines()[0] for name, member in properties.items()}
        yield "**Properties**\n\n" + "\n".join(f"- `{name}`: {text}" for name, text in summaries.items())
    for name, member in members.items():
        function = getattr(member, "__func__", member)
        if inspect.isfunction(function):
            yield f"### `{class_name}.{name}`"
            yield format_signature(name, function)
            yield format_docstring(function)


def generate_reference():
    blocks = [HEADER.rstrip()]
    for name in sorted(koopman_ros.__all__, key=lambda name: (name[0].isupper(), name)):
        definition = getattr(koopman_ros, name)
        blocks.append(f"## `kr.{name}`")
        if inspect.isfunction(definition):
            blocks.append(format_signature(name, definition))
        blocks.append(format_docstring(definition))
        if inspect.isclass(definition):
            blocks.extend(format_members(name, definition))
    return "\n\n".join(blocks)


if __name__ == "__main__":
    print(generate_reference())
