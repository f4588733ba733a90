"""Atomic writes, with killed and concurrent writers."""

import errno
import os
import signal
import subprocess
import sys

import pytest

from koopman_ros.errors import KoopmanError
from koopman_ros.io import files
from koopman_ros.io.files import STALE_FILE_AGE, write_atomically

KILLED_WRITER_SCRIPT = """
import os, sys
from koopman_ros.io.files import write_atomically

with write_atomically(sys.argv[1], overwrite=True) as temporary_path:
    temporary_path.write_text("incomplete")
    os.kill(os.getpid(), 9)
"""


def run_killed_writer(path):
    """Return the temporary file that a writer of `path` leaves when it is killed."""
    existing_files = set(path.parent.iterdir())
    assert subprocess.run([sys.executable, "-c", KILLED_WRITER_SCRIPT, path]).returncode == -signal.SIGKILL
    (temporary_path,) = set(path.parent.iterdir()) - existing_files
    return temporary_path


def write_text(path, text, overwrite=False):
    with write_atomically(path, overwrite) as temporary_path:
        temporary_path.write_text(text)


def test_write_removes_temporary_files_of_the_same_path_only(tmp_path):
    same_path_file = run_killed_writer(tmp_path / "a.txt")
    other_path_file = run_killed_writer(tmp_path / "b.txt")
    assert same_path_file.name.startswith(".partial-")
    write_text(tmp_path / "a.txt", "complete")
    assert set(tmp_path.iterdir()) == {tmp_path / "a.txt", other_path_file}


def test_overwrite_removes_stale_temporary_file_and_keeps_active_one(tmp_path):
    path = tmp_path / "a.txt"
    stale_file = run_killed_writer(path)
    os.utime(stale_file, (0, stale_file.stat().st_mtime - STALE_FILE_AGE - 60))
    with write_atomically(path, overwrite=True) as temporary_path:
        temporary_path.write_text("slow")
        write_text(path, "fast", overwrite=True)
    assert path.read_text() == "slow"
    assert list(tmp_path.iterdir()) == [path]


def test_overlong_file_name_is_rejected(tmp_path):
    with pytest.raises(KoopmanError, match="cannot write"):
        write_text(tmp_path / ("n" * 300), "text")


def test_first_concurrent_writer_to_finish_succeeds(tmp_path):
    path = tmp_path / "a"
    with pytest.raises(KoopmanError, match="already exists"), write_atomically(path) as temporary_path:
        temporary_path.write_text("slow")
        write_text(path, "fast")
    assert path.read_text() == "fast"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_file_created_after_the_last_check_is_not_overwritten(tmp_path, monkeypatch, has_hard_links):
    path = tmp_path / "a.txt"
    check_output_path = files.check_output_path

    def check_then_lose_race(*arguments):
        result = check_output_path(*arguments)
        path.write_text("other writer")
        return result

    def reject_link(*_):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    if not has_hard_links:
        monkeypatch.setattr(os, "link", reject_link)
    write_text(tmp_path / "b.txt", "no race")
    with pytest.raises(KoopmanError, match="already exists"), write_atomically(path) as temporary_path:
        temporary_path.write_text("this writer")
        monkeypatch.setattr(files, "check_output_path", check_then_lose_race)
    contents = {file.name: file.read_text() for file in tmp_path.iterdir()}
    assert contents == {"a.txt": "other writer", "b.txt": "no race"}
