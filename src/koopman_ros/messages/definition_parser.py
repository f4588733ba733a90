"""Parsing `.msg`, `.srv`, `.action` and IDL source into rosbags' type descriptions."""

import re
from itertools import accumulate
from typing import NamedTuple, cast

from rosbags.interfaces import Nodetype
from rosbags.interfaces.typing import FieldDesc, Typesdict
from rosbags.typesys import get_types_from_idl, get_types_from_msg

MAX_DEFINITION_LENGTH = 1 << 20  # characters
SECTION_DIVIDER = "=" * 80 + "\n"
IDL_PREFIX = f"{SECTION_DIVIDER}IDL: "

_IDL_LITERAL_OR_COMMENT = re.compile(r"""//[^\n]*|/\*.*?(\*/|\Z)|(["'])(\\.|[^\\])*?(\2|\\?\Z)""", re.DOTALL)
_IDL_CONSTANT = re.compile(r"\bconst\b[^;]*")
_MAX_IDL_BRACE_DEPTH = 6  # rosidl generates 3: two modules, then a struct or a module of constants


class WrapperMessage(NamedTuple):
    """The message that rosidl generates to publish the sections of a `.srv` or `.action` file."""

    type_suffix: str
    section_names: tuple[str, ...]
    source: str  # in `.msg` syntax; {name} is the name of the service or action


WRAPPER_MESSAGES = {
    "srv": WrapperMessage(
        "_Event",
        ("Request", "Response"),
        "service_msgs/ServiceEventInfo info\n{name}_Request[<=1] request\n{name}_Response[<=1] response\n",
    ),
    "action": WrapperMessage(
        "_FeedbackMessage",
        ("Goal", "Result", "Feedback"),
        "unique_identifier_msgs/UUID goal_id\n{name}_Feedback feedback\n",
    ),
}


def normalize_type_name(name: str) -> str:
    """Convert "pkg/Name" to "pkg/msg/Name". A name with a namespace (msg, srv, action) is unchanged."""
    return name.replace("/", "/msg/") if name.count("/") == 1 else name


def parse_source(msgtype: str, source: str) -> Typesdict | None:
    """Return the types that `source` defines, or None if it is invalid, too long or lacks `msgtype`."""
    if len(source) > MAX_DEFINITION_LENGTH:
        return None
    source = source.replace("\r\n", "\n")
    try:
        types = _parse_idl(msgtype, source) if source.startswith(IDL_PREFIX) else _parse_msg(msgtype, source)
    except Exception:  # on invalid text, rosbags also raises AssertionError, RecursionError and others
        return None
    return types if msgtype in types else None


def _parse_idl(msgtype: str, source: str) -> Typesdict:
    types: Typesdict = {}
    for section in source.split(SECTION_DIVIDER)[1:]:
        types.update(get_types_from_idl(_simplify_idl(section)))
    wrapper = _find_wrapper(msgtype)
    if msgtype in types or wrapper is None:
        return types
    interface = msgtype.removesuffix(wrapper.type_suffix)
    for section_name in wrapper.section_names:
        types[_to_msg_namespace(f"{interface}_{section_name}")] = types[f"{interface}_{section_name}"]
    return types | _parse_msg(msgtype, wrapper.source.format(name=interface.rpartition("/")[2]))


def _simplify_idl(source: str) -> str:
    """Remove what does not affect the wire format: comments, annotations and computed constants.

    rosbags' parser takes exponential time on nesting, and evaluates expressions of any magnitude.

    Raises:
        ValueError: The types themselves have such an expression or nesting, which rosidl never generates.
    """
    source = re.sub(r"(?m)^(IDL: |#include ).*$", "", source)
    source = _IDL_LITERAL_OR_COMMENT.sub(lambda match: " " if match[0][0] == "/" else '"text"', source)
    source = re.sub(r"@[\w:]+(\s*\([^()@]*\))?", " ", source)
    source = _IDL_CONSTANT.sub(
        lambda match: "const long unused = 0" if re.search(r"""[(<*"]""", match[0]) else match[0], source
    )
    brace_depths = accumulate(1 if brace == "{" else -1 for brace in re.findall(r"[{}]", source))
    if re.search(r"\(|<<|<\s*sequence\b", source) or max(brace_depths, default=0) > _MAX_IDL_BRACE_DEPTH:
        raise ValueError("the IDL has an unsupported expression or nesting depth")
    return source


def _parse_msg(msgtype: str, source: str) -> Typesdict:
    # rosbags has no wstring in `.msg` files. Without bounds and constants, it parses as a type name.
    source = re.sub(r"(?m)^[ \t]*wstring[ \t]+\w+[ \t]*=.*$", "", source)
    source = re.sub(r"(?m)^[ \t]*wstring<=\d+", "wstring", source)
    wrapper = _find_wrapper(msgtype)
    if wrapper:
        source = _expand_sections(msgtype, source, wrapper)
    root_name = _to_msg_namespace(msgtype)
    types: Typesdict = {}
    for type_name, (constants, fields) in get_types_from_msg(source, root_name).items():
        restored_fields = [(field, _restore_wstring(description)) for field, description in fields]
        types[type_name] = (constants, restored_fields)
    types[msgtype] = types[root_name]
    return types


def _find_wrapper(msgtype: str) -> WrapperMessage | None:
    for namespace, wrapper in WRAPPER_MESSAGES.items():
        if f"/{namespace}/" in msgtype and msgtype.endswith(wrapper.type_suffix):
            return wrapper
    return None


def _to_msg_namespace(msgtype: str) -> str:
    """Return the name under which to parse `msgtype`, whose relative type references mean "pkg/msg/"."""
    return re.sub(r"/(srv|action)/", "/msg/", normalize_type_name(msgtype))


def _expand_sections(msgtype: str, source: str, wrapper: WrapperMessage) -> str:
    """Rewrite `.srv` or `.action` source as `wrapper` and one message per section."""
    source = re.sub(rf"\A{SECTION_DIVIDER}(SRV|ACTION): .*\n", "", source)
    interface_source, divider, dependencies = source.partition(SECTION_DIVIDER)
    sections = re.split(r"(?m)^---+[ \t]*$", interface_source)
    if len(sections) == 1:
        return source
    interface = _to_msg_namespace(msgtype).removesuffix(wrapper.type_suffix)
    expanded = wrapper.source.format(name=interface.rpartition("/")[2])
    for section_name, section_source in zip(wrapper.section_names, sections, strict=True):
        expanded += f"{SECTION_DIVIDER}MSG: {interface}_{section_name}\n{section_source}\n"
    return expanded + divider + dependencies


def _restore_wstring(description: FieldDesc) -> FieldDesc:
    """Replace a reference to the type "wstring" in a field description by the base type."""
    if description[0] == Nodetype.NAME:
        is_wstring = description[1].endswith("/wstring")
        return (Nodetype.BASE, ("wstring", 0)) if is_wstring else description
    if description[0] == Nodetype.BASE:
        return description
    element, length = description[1]
    return cast(FieldDesc, (description[0], (_restore_wstring(element), length)))
