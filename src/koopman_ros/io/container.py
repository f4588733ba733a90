"""The container format of models, controllers and checkpoints: named arrays and a JSON description.

A container is a safetensors file whose metadata holds the content type, the format version, the description
and a SHA-256 checksum. Nothing is pickled.
"""

import hashlib
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from koopman_ros.errors import KoopmanError
from koopman_ros.io.files import PathLike, write_atomically
from koopman_ros.type_aliases import JsonObject

Arrays = dict[str, np.ndarray]

_METADATA_KEY = "koopman_ros"


class StoredObject(NamedTuple):
    """The serialized form of an object."""

    description: JsonObject
    arrays: Arrays


def write_container(
    path: PathLike,
    content_type: str,
    version: int,
    description: JsonObject,
    arrays: Arrays,
    overwrite: bool = False,
) -> None:
    """Write a container atomically.

    Args:
        path: The output file.
        content_type: What the file holds, such as "model" or "controller".
        version: The format version of the content.
        description: JSON values, without NaN or infinity.
        arrays: Numeric arrays by name.
        overwrite: Whether to replace an existing file.

    Raises:
        KoopmanError: If `path` cannot be written.
    """
    arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    description_text = json.dumps(description, allow_nan=False)
    header = {
        "holds": content_type,
        "format": version,
        "sha256": _compute_checksum(description_text, arrays),
        "description": description_text,
    }
    with write_atomically(path, overwrite) as temporary_path:
        temporary_path.write_bytes(save(arrays, {_METADATA_KEY: json.dumps(header)}))


def read_container(path: PathLike, content_type: str, max_version: int) -> StoredObject:
    """Read a container and verify its checksum.

    Args:
        path: The file to read.
        content_type: What the file must hold, such as "model".
        max_version: The newest format version that the caller supports.

    Raises:
        KoopmanError: If the file is missing or corrupt, or has another content type or a newer format.
    """
    file_path = Path(path).expanduser()
    if not file_path.is_file():
        raise KoopmanError(f"there is no {content_type} file at {path}; check the path, or train one")
    try:
        with safe_open(file_path, "numpy") as file:
            header = json.loads((file.metadata() or {})[_METADATA_KEY])
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 - not a dict
        stored_type = header["holds"]
        is_newer = header["format"] > max_version
        # A newer format may define its checksum differently.
        is_intact = is_newer or header["sha256"] == _compute_checksum(header["description"], arrays)
    except OSError as error:
        raise KoopmanError(f"cannot read {path}: {error}") from None
    except (SafetensorError, KeyError, TypeError, ValueError):
        raise KoopmanError(
            f"{path} is damaged or is not a koopman_ros {content_type} file; copy or train it again"
        ) from None
    if stored_type != content_type:
        raise KoopmanError(f"{path} contains a {stored_type}; give a {content_type} file")
    if is_newer:
        raise KoopmanError(
            f"{path} has format {header['format']}, newer than {max_version}; upgrade koopman_ros"
        )
    if not is_intact:
        raise KoopmanError(f"{path} is damaged (its checksum is wrong); copy or train it again")
    return StoredObject(json.loads(header["description"]), arrays)


def read_content_type(path: PathLike) -> str:
    """Return what a container holds, such as "model", or "" if it cannot be read."""
    try:
        with safe_open(Path(path).expanduser(), "numpy") as file:
            return str(json.loads((file.metadata() or {})[_METADATA_KEY])["holds"])
    except (OSError, SafetensorError, KeyError, TypeError, ValueError):
        return ""


def add_key_prefix(prefix: str, arrays: Arrays) -> Arrays:
    """Return `arrays` with each key `name` changed to `prefix.name`."""
    return {f"{prefix}.{name}": array for name, array in arrays.items()}


def select_key_prefix(prefix: str, arrays: Arrays) -> Arrays:
    """Return the arrays whose keys are `prefix.name`, keyed by `name`. The inverse of `add_key_prefix`."""
    start = f"{prefix}."
    return {name.removeprefix(start): array for name, array in arrays.items() if name.startswith(start)}


def _compute_checksum(description_text: str, arrays: Arrays) -> str:
    digest = hashlib.sha256(description_text.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode() + array.tobytes())
    return digest.hexdigest()
