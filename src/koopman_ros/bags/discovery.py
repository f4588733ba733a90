"""Recognising the storage files of a bag, and comparing them with its `metadata.yaml`."""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import yaml

from koopman_ros.bags import mcap_storage, ros1_storage, sqlite_storage
from koopman_ros.bags.storage import Storage, make_topic_absolute
from koopman_ros.errors import KoopmanError, format_names

STORAGE_CLASSES_BY_MAGIC: dict[bytes, Callable[[Path], Storage]] = {
    mcap_storage.MAGIC: mcap_storage.McapStorage,
    sqlite_storage.MAGIC: sqlite_storage.SqliteStorage,
    ros1_storage.MAGIC: ros1_storage.Ros1Storage,
}

_STORAGE_FILE_NAME = re.compile(r"[^.].*\.(mcap|db3|bag|bag\.active)(\.zstd)?", re.IGNORECASE)
_MAX_MAGIC_BYTES = 16
_TEMPORARY_SUFFIXES = (".partial", ".tmp", ".bak", "~", "__MACOSX")


class BagFiles(NamedTuple):
    """The storage files to read, and what the metadata states about them."""

    paths: list[Path]
    expected_message_counts: dict[str, int]  # by topic name
    notes: list[str]  # on differences between the metadata and the files


class _Metadata(NamedTuple):
    file_names: set[str]
    message_counts: dict[str, int]


def find_bag_files(path: Path) -> BagFiles:
    """Find the storage files of the bag at `path`, which is a rosbag2 directory or one file.

    If all the files that the metadata lists exist, only those are selected. Otherwise every storage file
    in the directory is, since files may have been renamed.

    Raises:
        KoopmanError: The directory contains no storage file.
    """
    if not path.is_dir():
        return BagFiles([path], {}, [])
    files = list_storage_files(path)
    if not files:
        raise KoopmanError(f"{path} contains no .mcap or .db3 file; give the directory of a bag")
    metadata = _read_metadata(path / "metadata.yaml")
    existing_names = {name for file in files for name in (file.name, f"{file.name}.zstd")}
    missing_names = sorted(metadata.file_names - existing_names)
    listed_files = [file for file in files if metadata.file_names & {file.name, f"{file.name}.zstd"}]
    notes = []
    if missing_names:
        notes.append(
            f"The metadata of {path} lists {format_names(missing_names)}, which does not exist; "
            f"read {format_names(file.name for file in files)}."
        )
    elif 0 < len(listed_files) < len(files):
        unlisted_names = format_names(file.name for file in files if file not in listed_files)
        notes.append(f"Skipped {unlisted_names}, which the metadata of {path} does not list.")
        files = listed_files
    return BagFiles(files, metadata.message_counts, notes)


def _read_metadata(path: Path) -> _Metadata:
    """Read `metadata.yaml` up to its first invalid entry. The result is empty if the file is missing."""
    file_names = set()
    message_counts = {}
    with suppress(OSError, yaml.YAMLError, KeyError, TypeError, ValueError, AttributeError):
        loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
        information = yaml.load(path.read_bytes(), loader)["rosbag2_bagfile_information"]
        file_names = {Path(name).name for name in information["relative_file_paths"]}
        for entry in information["topics_with_message_count"]:
            topic_name = make_topic_absolute(entry["topic_metadata"]["name"])
            message_counts[topic_name] = int(entry["message_count"])
    return _Metadata(file_names, message_counts)


def is_storage_file(path: Path) -> bool:
    """Return whether `path` is a storage file, by its name or, if it was renamed, by its magic bytes."""
    try:
        if not path.is_file():
            return False
        if _STORAGE_FILE_NAME.fullmatch(path.name):
            return True
        return read_magic_bytes(path).startswith(tuple(STORAGE_CLASSES_BY_MAGIC))
    except OSError:
        return False


def list_storage_files(directory: Path) -> list[Path]:
    """List the storage files in natural order, omitting a `.zstd` file whose decompressed copy exists."""
    files = {
        path for path in directory.iterdir() if not is_hidden_or_temporary(path) and is_storage_file(path)
    }
    duplicates = {file for file in files if file.suffix == ".zstd" and file.with_suffix("") in files}
    return sorted(files - duplicates, key=get_natural_sort_key)


def is_hidden_or_temporary(path: Path) -> bool:
    """Return whether the name of `path` is that of a hidden, temporary or backup file."""
    return path.name.startswith((".", "~")) or path.name.endswith(_TEMPORARY_SUFFIXES)


def get_natural_sort_key(path: Path) -> list[str]:
    """Return a key that sorts run_2 before run_10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", path.name)]


def read_magic_bytes(path: Path) -> bytes:
    """Read the first bytes of a file, which identify its format."""
    with path.open("rb") as file:
        return file.read(_MAX_MAGIC_BYTES)
