"""The entry point's handling of usage errors and of `--help`."""

import sys
from typing import NamedTuple

import pytest

from koopman_ros.cli.main import main


class CommandResult(NamedTuple):
    status: int
    stdout: str
    stderr: str


@pytest.fixture
def run_command(monkeypatch, capsys):
    def run_main(command_line):
        monkeypatch.setattr(sys, "argv", ["koopman", *command_line.split()])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return CommandResult(exit_info.value.code, *capsys.readouterr())

    return run_main


@pytest.mark.parametrize(
    ("command_line", "expected_text"),
    [
        ("trian", "'train'"),
        ("train log.csv", "--out"),
        ("inspect log.csv --state q", "--states"),
        ("inspect log.csv --dt fast", "--dt"),
        ("inspect log.csv --dt", "--dt"),
        ("simulate msd --seed -1", "koopman simulate msd --help"),
        ("inspect no_such_log.csv", "check the path"),
    ],
)
def test_usage_error_prints_one_line_and_exits_with_status_2(run_command, command_line, expected_text):
    result = run_command(command_line)
    (message,) = result.stderr.splitlines()
    assert (result.status, result.stdout) == (2, "")
    assert message.startswith("error: ")
    assert expected_text in message


def test_help_lists_the_commands(run_command):
    help_result = run_command("--help")
    no_argument_result = run_command("")
    assert (help_result.status, no_argument_result.status) == (0, 2)
    assert help_result.stdout.strip() == no_argument_result.stderr.strip()
    assert "\n  inspect" in help_result.stdout
