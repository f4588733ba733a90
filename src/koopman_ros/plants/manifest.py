"""The manifest of a collected training set, which prevents mixing episodes of different settings."""

import fcntl
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from koopman_ros.errors import KoopmanError, format_names
from koopman_ros.type_aliases import JsonObject

MANIFEST_NAME = ".collect"  # hidden, so that `DIR/*` matches only bags


def write_or_verify_manifest(directory: Path, manifest: JsonObject) -> None:
    """Write `manifest` into a new or empty `directory`, or verify that its existing manifest is equal.

    Raises:
        KoopmanError: If `directory` contains unrelated files, or its manifest is corrupt or differs.
    """
    if directory.exists() and not directory.is_dir():
        raise KoopmanError(f"{directory} is a file; give a directory as the output")
    directory.mkdir(parents=True, exist_ok=True)
    manifest_path = directory / MANIFEST_NAME
    unrelated_names = sorted(name for name in os.listdir(directory) if not name.startswith("."))
    if manifest_path.exists():
        unrelated_names = [name for name in unrelated_names if not re.fullmatch(r"episode_\d+", name)]
    if unrelated_names:
        raise KoopmanError(
            f"{directory} contains unrelated files ({format_names(unrelated_names)}); "
            "choose a new or empty directory"
        )
    with manifest_path.open("a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        stored_text = file.read()
        if not stored_text:
            file.write(json.dumps(manifest, indent=1))
            return
    try:
        stored_manifest = json.loads(stored_text)
    except ValueError:
        raise KoopmanError(f"{manifest_path} is not valid JSON; choose a new directory") from None
    difference = next(_describe_differences(stored_manifest, manifest), None)
    if difference:
        raise KoopmanError(
            f"{directory} was collected with {difference}; use the same settings, or a new directory"
        )


def _describe_differences(stored: object, requested: object, key_path: str = "") -> Iterator[str]:
    """Yield a description of each leaf value that differs between two JSON values."""
    if isinstance(stored, dict) and isinstance(requested, dict):
        for key in stored | requested:
            yield from _describe_differences(stored.get(key), requested.get(key), f"{key_path}.{key}")
    elif stored != requested:
        yield f"{key_path.removeprefix('.')} {stored}, not {requested}"
