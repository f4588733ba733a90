"""The `koopman inspect` command."""

import json
import shlex
import subprocess

import numpy as np
import pytest
from made_logs import (
    EPOCH,
    FLOAT,
    make_joint_message,
    make_message,
    make_stamps,
    merge_by_receive_time,
    write_bag,
)
from typer.testing import CliRunner

import koopman_ros as kr
from koopman_ros.cli.main import app


def run_command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture
def bag(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stamps = np.delete(make_stamps(400), range(100, 130))
    names = ["it's", "$HOME", "c", "d"]
    states = [
        make_joint_message(stamp, {name: np.sin(k / 9 + len(name)) for name in names} | {"still": 0})
        for k, stamp in enumerate(stamps)
    ]
    commands = [make_message("/cmd", FLOAT, stamp, {"data": k}) for k, stamp in enumerate(make_stamps(400))]
    return write_bag(
        tmp_path / "my bag",
        merge_by_receive_time(states, commands, [("/odd", "own/msg/Odd", EPOCH, b"\0\1\0\0")]),
    )


def test_summary_reports_topics_rates_and_gaps(bag):
    summary = json.loads(run_command("inspect", bag, "--json"))
    command, states, odd = summary["topics"]
    assert (states["messages"], states["rate"], states["gaps"]) == (370, pytest.approx(100), 1)
    assert (states["longest_interval"], states["clock"], command["clock"]) == (0.31, "stamp", "receipt")
    assert "--msg" in odd["problem"]
    assert summary["selection"]["inputs"] == ["/cmd.data"]
    explicit = json.loads(run_command("inspect", bag, "--states", "/joint_states.position", "--json"))
    assert explicit["selection"]["possible_inputs"] == ["/cmd"]
    assert "constant: position.still" in run_command("inspect", bag)


def test_train_command_is_shell_quoted_and_runs(bag):
    (bag.parent / "my_bag.safetensors").touch()
    command_line = run_command("inspect", bag, "--inputs", "/cmd", "--end", 3.5).splitlines()[-1]
    echoed = subprocess.check_output(["bash", "-c", f"printf '%s\\n' {command_line}"], text=True).splitlines()
    assert echoed == shlex.split(command_line)
    run_command(*echoed[1:], "--kind", "linear")
    model = kr.load("my_bag_2.safetensors")
    assert (model.state_names, model.input_names) == (kr.read(bag).state_names, ["/cmd.data"])


def test_log_without_varying_channels_is_summarized(tmp_path):
    (tmp_path / "flat.csv").write_text("time,a\n0,1\n1,1\n2,1\n")
    output = run_command("inspect", tmp_path / "flat.csv")
    assert "constant: a" in output and "Nothing to train on: no column" in output
