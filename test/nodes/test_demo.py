import json
import os
import signal
import subprocess
import sys

import pytest

import koopman_ros as kr

pytest.importorskip("torch")
DEMO_COMMAND = [sys.executable, "-m", "koopman_ros", "demo"]


@pytest.mark.parametrize("plant", ["quadruped", "structure"])
def test_live_forecasts_score_as_offline(tmp_path, plant):
    existing_model = tmp_path / f"runs/{plant}-1/model.safetensors"
    existing_model.parent.mkdir(parents=True)
    existing_model.write_text("existing")
    command = [*DEMO_COMMAND, plant, "--episodes", "2", "--budget", "2", "--json"]
    result = json.loads(subprocess.check_output(command, cwd=tmp_path, timeout=600))

    assert result["forecasts"] > 300
    assert result["live_nmse"] == pytest.approx(result["offline_nmse"], rel=0.1)
    assert existing_model.read_text() == "existing"
    assert (tmp_path / result["picture"]).read_bytes().startswith(b"\x89PNG")
    assert "<h2>Spectrum</h2>" in (tmp_path / result["report"]).read_text("utf-8")
    model = kr.load(tmp_path / result["model"])
    assert not model.disturbance_names
    training_episodes, live_episodes = (
        kr.read(tmp_path / f"runs/{plant}-2" / name).episodes for name in ("bags", "new")
    )
    assert [episode.info["episode"] for episode in (*training_episodes, *live_episodes)] == [0, 1, 2]


def test_episodes_logged_by_two_processes_are_numbered_in_order(tmp_path):
    command = [*DEMO_COMMAND, "msd", "--episodes", "21", "--budget", "1", "--out", tmp_path]
    subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "2"}, timeout=600, check=True)

    episodes = kr.read(tmp_path / "bags").episodes
    assert [episode.info["episode"] for episode in episodes] == list(range(21))
    assert {len(episode) for episode in episodes} == {1000}
    assert not list(tmp_path.glob(".*"))


def test_interrupt_keeps_the_bags_and_their_directory_is_then_rejected(graph, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    process = graph.start_process([*DEMO_COMMAND, "msd", "--episodes", "1000", "--out", tmp_path])
    graph.wait_until((tmp_path / "bags/episode_00000/metadata.yaml").exists)
    process.send_signal(signal.SIGINT)
    assert process.wait(120) == 130
    assert "Traceback" not in process.output
    assert all((bag / "metadata.yaml").exists() for bag in (tmp_path / "bags").iterdir())
    assert "already exists" in graph.start_process([*DEMO_COMMAND, "msd", "--out", tmp_path]).expect_error()
