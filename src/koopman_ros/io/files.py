"""Atomic file output, and the location of the package's resource files."""

import os
import secrets
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from koopman_ros.errors import KoopmanError

PathLike = str | os.PathLike[str]
STALE_FILE_AGE = 600.0  # [s] since its last write, after which a temporary file's writer is presumed dead


def check_output_path(path: PathLike, overwrite: bool = False) -> Path:
    """Check that `path` can be written. Call this before a long computation, so that it fails early.

    Args:
        path: The output file. Its directory need not exist.
        overwrite: Whether an existing file may be replaced.

    Returns:
        `path`, with `~` expanded.

    Raises:
        KoopmanError: If `path` is a directory, is not writable, or exists and `overwrite` is false.
    """
    path = Path(path).expanduser()
    try:
        exists = path.exists() or path.is_symlink()
    except OSError as error:  # such as a parent directory without search permission
        raise KoopmanError(f"cannot write {path}: {error.strerror}; choose another name") from None
    if path.is_dir():
        raise KoopmanError(f"{path} is a directory; name a file to write")
    if exists and not overwrite:
        raise KoopmanError(f"{path} already exists; choose another name, or remove it first")
    directory = next(parent for parent in path.absolute().parents if parent.exists())
    if not directory.is_dir() or not os.access(directory, os.W_OK):
        raise KoopmanError(f"cannot write {path}: {directory} is not a writable directory")
    return path


@contextmanager
def write_atomically(path: PathLike, overwrite: bool = False) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, and rename it to `path` if the block succeeds.

    Args:
        path: The output file. Missing parent directories are created.
        overwrite: Whether an existing file may be replaced.

    Raises:
        KoopmanError: If `check_output_path` fails, before or after the block, or on any `OSError`.
    """
    path = check_output_path(path, overwrite)
    temporary_path = path.with_name(f"{_format_temporary_prefix(path)}{secrets.token_hex(4)}{path.suffix}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary_path
        # A concurrent writer that finished first has deleted this file; the check below then raises.
        with suppress(FileNotFoundError), temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        check_output_path(path, overwrite)
        if overwrite:
            temporary_path.replace(path)
        else:
            _publish_exclusively(temporary_path, path)
    except OSError as error:
        raise KoopmanError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        temporary_path.unlink(missing_ok=True)
    # A concurrent writer of `path` can still succeed only with `overwrite`, so only then is its file kept.
    remove_temporary_files(path, STALE_FILE_AGE if overwrite else None)


def remove_temporary_files(path: Path, min_age: float | None = None) -> None:
    """Delete the temporary files of `write_atomically(path)` that killed processes left.

    Args:
        path: The output file.
        min_age: If given, delete only files that were last modified over this many seconds ago.
    """
    with suppress(OSError):
        for temporary_path in path.parent.glob(f"{_format_temporary_prefix(path)}*"):
            if min_age is None or time.time() - temporary_path.stat().st_mtime > min_age:
                temporary_path.unlink()


def find_package_resource(relative_path: str) -> Path:
    """Return the path of a resource in `config/`, `launch/` or `urdf/`.

    The package may be a source checkout, an installed wheel or a colcon install.

    Raises:
        KoopmanError: If the package has no such resource.
    """
    for parent in Path(__file__).resolve().parents:
        for root in (parent, parent / "share" / "koopman_ros"):
            if (root / "package.xml").is_file() and (root / relative_path).exists():
                return root / relative_path
    raise KoopmanError(f"{relative_path} is not installed with the package; check the name, or reinstall")


def _publish_exclusively(temporary_path: Path, path: Path) -> None:
    """Give `temporary_path` the name `path`. Of several concurrent callers, exactly one succeeds."""
    try:
        _link_or_rename(temporary_path, path)
    except OSError:
        check_output_path(path)  # raises a more specific error if another writer created `path`
        raise


def _link_or_rename(temporary_path: Path, path: Path) -> None:
    try:
        os.link(temporary_path, path)
    except (FileExistsError, FileNotFoundError):
        raise
    except (
        OSError
    ):  # the file system has no hard links, as on FAT: create `path` exclusively, then replace it
        path.touch(exist_ok=False)
        try:
            temporary_path.replace(path)
        except OSError:
            path.unlink()
            raise


def _format_temporary_prefix(path: Path) -> str:
    # A checksum replaces the file name, which may already have the maximum length.
    return f".partial-{zlib.crc32(os.fsencode(path.name)):08x}-"
