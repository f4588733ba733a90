import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from toy_systems import create_dataset, sample_held_inputs, simulate_duffing, simulate_system, step_duffing

import koopman_ros as kr


def run_torchrun(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launch = ["--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", port, *arguments]
    return subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *map(str, launch)],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=300,
    )


def simulate_biased_spring(seed, side, episodes, steps):
    """A cubic spring with a biased input, so that its local stiffness depends on `side`."""
    inputs = side * (0.3 + 0.3 * sample_held_inputs(np.random.default_rng(seed), episodes, steps, 1))
    return simulate_system(step_duffing, np.tile([0.5 * side, 0], (episodes, 1)), inputs), inputs


def write_log(file, states, inputs, dt=0.1, names="x,v"):
    file.parent.mkdir(exist_ok=True)
    table = np.column_stack([dt * np.arange(len(states)), states, inputs])
    np.savetxt(file, table, "%+.8e", delimiter=",", header=f"time,{names},force", comments="")


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ranks")
    for number in range(16):  # assigned by size, one side goes to each rank
        states, inputs = simulate_biased_spring(
            number, 1 if number % 4 in (0, 3) else -1, 1, 300 - 5 * number
        )
        write_log(directory / f"logs/{number}.csv", states[0], inputs[0])
    states, inputs = (part[0] for part in simulate_duffing())
    write_log(directory / "uneven/a.csv", np.column_stack([states, 0 * inputs]), inputs, 0.2, "x,v,arm")
    write_log(directory / "uneven/b.csv", np.column_stack([states, inputs**2]), inputs, 0.1, "x,v,arm")
    settings = {"kind": "neural", "optimiser": "soap", "width": 32, "depth": 2, "horizon": 10, "steps": 120}
    (directory / "config.yaml").write_text(
        str(settings | {"history": 1, "learning_rate": 0.03, "data": {"inputs": "force"}})
    )
    process = run_torchrun(Path(__file__).parents[1] / "two_ranks.py", directory)
    assert process.returncode == 0, process.stderr
    return (
        directory,
        process,
        *(json.loads((directory / f"observations{rank}.json").read_text()) for rank in (0, 1)),
    )


def test_each_rank_reads_and_samples_only_its_shard(launch):
    *_, first, second = launch
    for observations, remainders in ((first, (0, 3)), (second, (1, 2))):
        shard = [number for number in range(16) if number % 4 in remainders]
        assert set(observations["opened"]) == {f"{number}.csv" for number in shard}
        assert set(observations["sampled lengths"]) < {
            300 - 5 * number for number in shard
        }  # one is held out


def test_ranks_sample_different_batches_and_end_with_the_same_weights(launch):
    _, process, first, second = launch
    assert first["command"]["generator"] != second["command"]["generator"]
    assert first["command"]["weights"] == second["command"]["weights"]
    assert first["tuned"] == second["tuned"]
    assert json.loads(process.stdout)["kind"] == "neural"  # printed once


def test_each_rank_has_its_own_context_codes_and_all_share_the_encoder(launch):
    first, second = (observations["context"] for observations in launch[2:])
    assert (
        first["weights"] == second["weights"] and first["first code index"] == 0 < second["first code index"]
    )
    assert any("context" in note for note in first["notes"])


def test_the_model_learns_from_both_shards(launch):
    model = kr.load(launch[0] / "model")
    assert abs(model.normalizer.mean[0]) < 0.2
    for side in (1, -1):
        result = kr.evaluate(model, create_dataset(*simulate_biased_spring(99, side, 3, 200)), 10)
        assert result.nmse < 0.2 * result.linear_nmse


def test_ranks_agree_on_the_channels_and_dt_of_one_process(launch):
    directory, _, first, second = launch
    single_process = kr.read(directory / "uneven", inputs="force")
    assert (
        first["uneven"][:2]
        == second["uneven"][:2]
        == [single_process.state_names, single_process.dt]
        == [["x", "v", "arm"], 0.2]
    )
    assert first["uneven"][2] + second["uneven"][2] == single_process.row_count


def test_a_rank_without_data_stays_synchronized_under_a_budget(launch):
    *_, first, second = launch
    assert (first["one log"].pop("rows"), second["one log"].pop("rows")) == (300, 0)
    assert first["one log"] == second["one log"]


def test_data_that_all_ranks_hold_counts_once(launch):
    single_process = kr.train(create_dataset(*simulate_duffing()), "linear", history=2, horizon=10)
    np.testing.assert_allclose(launch[2]["mean"], single_process.normalizer.mean)


def test_an_error_on_one_rank_is_raised_on_both(launch):
    for observations in launch[2:]:
        assert "differ in seed" in observations["other seed"] and "NaN" in observations["corrupted"]
        assert observations["crash"] == "simulated crash"


def test_ranks_screen_their_shards_against_each_other(launch):
    first, second = (observations["screened"] for observations in launch[2:])
    assert first == second
    assert max(first["spread"]) < 2
    assert "spike" in first["notes"][0]
    assert "degrees instead of radians" in first["notes"][1]


def test_ranks_resume_together(launch):
    _, process, first, second = launch
    assert first["uninterrupted"] == first["resumed"] == second["resumed"]
    assert second["steps"] == 25 + 9 and process.stderr.count("Resuming") == 1


def test_one_ranks_bad_log_ends_the_command_with_one_line(tmp_path):
    states, inputs = (part[0] for part in simulate_duffing())
    write_log(tmp_path / "logs/a.csv", states, inputs)
    write_log(tmp_path / "logs/b.csv", states[:200], inputs[:200], names="x,w")
    options = ["--states", "x", "--states", "v", "--out", tmp_path / "model"]
    process = run_torchrun("-m", "koopman_ros", "train", tmp_path / "logs", *options)
    (line,) = [line for line in process.stderr.splitlines() if line.startswith("error:")]
    assert "b.csv has no v" in line and process.returncode and not (tmp_path / "model").exists()
    assert "koopman_ros/training" not in process.stderr
