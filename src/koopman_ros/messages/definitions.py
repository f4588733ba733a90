"""Message definitions from a bag, the user's `.msg` files, an installed package or the standard set.

A definition is the text that rosbag2 embeds: the `.msg` source of a type, followed by its dependencies.
For a service event or an action's feedback, the source may be that of the `.srv` or `.action` file.
"""

import os
import re
from collections.abc import Iterable
from functools import cache, lru_cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from rosbags.interfaces.typing import Typesdict
from rosbags.typesys import Stores, TypesysError, get_typestore
from rosbags.typesys.store import Typestore

from koopman_ros.errors import KoopmanError
from koopman_ros.io.files import PathLike
from koopman_ros.messages.definition_parser import (
    IDL_PREFIX,
    SECTION_DIVIDER,
    WRAPPER_MESSAGES,
    normalize_type_name,
    parse_source,
)

type TypeDefinitions = Typesdict  # type name -> (constants, fields), as rosbags parses them

_CACHE_SIZE = 1024
_IDL_TO_MSG_TYPES = {"double": "float64", "float": "float32", "boolean": "bool", "octet": "byte"}


@cache
def get_standard_typestore() -> Typestore:
    """Return the shared type store of the standard ROS 2 Jazzy messages."""
    return get_typestore(Stores.ROS2_JAZZY)


@cache
def get_humble_types() -> TypeDefinitions:
    """Return the standard message types of ROS 2 Humble."""
    return dict(get_typestore(Stores.ROS2_HUMBLE).fielddefs)


def decode_definition(source: bytes) -> str | None:
    """Return the text of a definition, or None if `source` is empty or not UTF-8.

    `.msg` comments with non-ASCII bytes are removed first: ROS 1 packages have them in Latin-1.
    """
    if not source.isascii() and not source.startswith(IDL_PREFIX.encode()):
        source = re.sub(rb"#.*", lambda comment: comment[0] if comment[0].isascii() else b"", source)
    try:
        return source.decode("utf-8-sig") or None
    except UnicodeDecodeError:
        return None


@lru_cache(_CACHE_SIZE)
def parse_definition(msgtype: str, definition: str | None = None) -> TypeDefinitions:
    """Parse the definition of a message type.

    Args:
        msgtype: A type name such as "sensor_msgs/msg/Imu".
        definition: Its `.msg` or IDL source. May be None for a standard or installed type.

    Returns:
        `msgtype`, its dependencies and the standard types. The result is cached: do not modify it.

    Raises:
        KoopmanError: The type is unknown, or `definition` is invalid.
    """
    standard_types = dict(get_standard_typestore().fielddefs)
    if not definition and msgtype in standard_types:
        return standard_types
    definition = definition or find_installed_definition(msgtype)
    if definition is None:
        raise KoopmanError(f"the type {msgtype} is unknown; give its .msg files, or install its package")
    parsed_types = parse_source(msgtype, definition)
    if parsed_types is None:
        raise KoopmanError(f"the definition of {msgtype} cannot be parsed; give its .msg files")
    return standard_types | parsed_types


def generate_definition(msgtype: str, types: TypeDefinitions | None = None) -> str | None:
    """Generate the definition of `msgtype` from `types` and the standard types; None if one is missing."""
    typestore = Typestore()
    typestore.fielddefs.update({**get_standard_typestore().fielddefs, **(types or {})})
    try:
        return typestore.generate_msgdef(msgtype, ros_version=2)[0]
    except TypesysError:
        return None


@lru_cache(_CACHE_SIZE)
def find_installed_definition(msgtype: str) -> str | None:
    """Return the definition of `msgtype` from its installed Python package, or None if there is none."""
    match = re.fullmatch(r"(\w+)/(msg|srv|action)/(\w+)", normalize_type_name(msgtype))
    if match is None:
        return None
    package, namespace, root_name = match.groups()
    sources: dict[str, str] = {}
    pending_names = [f"{package}/{root_name}"]
    for name in pending_names:
        if name in sources:
            continue
        # rosidl names every nested type "pkg/Name", including the sections of a service or an action.
        is_section = name.startswith(f"{package}/{root_name.partition('_')[0]}_")
        fields = _get_installed_fields(name, namespace if is_section or not sources else "msg")
        if fields is None:
            return None
        sources[name] = ""
        for field, idl_type in fields.items():
            idl_type = re.sub(r"^sequence<(.*?)(, \d+)?>$", r"\1[]", idl_type)
            element_type, bracket, length = re.sub(r"<\d+>", "", idl_type).partition("[")
            sources[name] += f"{_IDL_TO_MSG_TYPES.get(element_type, element_type)}{bracket}{length} {field}\n"
            if "/" in element_type:
                pending_names.append(element_type)
    root_source = sources.pop(pending_names[0])
    return root_source + "".join(f"{SECTION_DIVIDER}MSG: {name}\n{text}" for name, text in sources.items())


def _get_installed_fields(name: str, namespace: str) -> dict[str, str] | None:
    """Return {field: rosidl type} of the generated class "pkg/Name" in `pkg.namespace`, or None."""
    package, _, class_name = name.partition("/")
    try:
        # The name may come from a bag, so only a package that has this namespace is imported.
        spec = find_spec(package)
        locations = (spec and spec.submodule_search_locations) or ()
        if not any(Path(location, namespace).is_dir() for location in locations):
            return None
        module = import_module(f"{package}.{namespace}")
        if not hasattr(module, class_name):  # an action's sections are in its module, but not exported
            module = import_module(getattr(module, class_name.partition("_")[0]).__module__)
        return dict(getattr(module, class_name).get_fields_and_field_types())
    except (ImportError, AttributeError, ValueError):
        return None


def normalize_paths(paths: PathLike | Iterable[PathLike]) -> list[Path]:
    """Convert one path or several to a list, with "~" expanded."""
    if isinstance(paths, str | os.PathLike):
        paths = [paths]
    return [Path(path).expanduser() for path in paths]


def read_msg_files(paths: PathLike | Iterable[PathLike]) -> TypeDefinitions:
    """Parse `.msg`, `.srv` and `.action` files.

    Args:
        paths: Files, or directories to search recursively. A type's package is taken from its path,
            which has the form PACKAGE/msg/Name.msg.

    Raises:
        KoopmanError: A file is unreadable or invalid, or a directory contains none.
    """
    types: TypeDefinitions = {}
    for path in normalize_paths(paths):
        files = [path]
        if path.is_dir():
            suffixes = ("msg", *WRAPPER_MESSAGES)
            files = sorted(file for suffix in suffixes for file in path.rglob(f"*.{suffix}"))
        if not files:
            raise KoopmanError(f"{path} contains no .msg files; give the directory of the message package")
        for file in files:
            types.update(_read_interface_file(file))
    return types


def _read_interface_file(file: Path) -> TypeDefinitions:
    namespace = file.suffix[1:] if file.suffix[1:] in WRAPPER_MESSAGES else "msg"
    directory = file.resolve().parent
    package = re.sub(r"\W", "_", directory.parent.name if directory.name == namespace else directory.name)
    type_suffix = WRAPPER_MESSAGES[namespace].type_suffix if namespace in WRAPPER_MESSAGES else ""
    try:
        source = decode_definition(file.read_bytes() + b"\n")
    except OSError as error:
        raise KoopmanError(f"cannot read {file}: {error.strerror}") from None
    if source is None:
        raise KoopmanError(f"{file} is not UTF-8; convert or exclude it")
    types = parse_source(f"{package}/{namespace}/{file.stem}{type_suffix}", source)
    if types is None:
        raise KoopmanError(f"{file} is not a valid .{namespace} file; correct or exclude it")
    return types
