"""A log format, added from outside the package in this one file."""

import json

import numpy as np
import pytest

import koopman_ros as kr
from koopman_ros.extensions import LOG_FORMATS, TableSource, run_cli


class RecordListSource(TableSource):
    """A JSON list with one object per sample."""

    suffixes = (".records",)

    @classmethod
    def read_columns(cls, path):
        records = json.loads(path.read_text())
        names = dict.fromkeys(name for record in records for name in record)
        return {name: [record[name] for record in records if name in record] for name in names}


LOG_FORMATS.register("record list", RecordListSource)


def write_log(path, seed=0):
    """Write a log of y[k+1] = 0.9 y[k] + 0.5 u[k] at 50 Hz, and return its (y, u) columns."""
    records = []
    output = 0.0
    for step, command in enumerate(np.random.default_rng(seed).normal(size=400)):
        records.append({"time": 0.02 * step, "y": output, "u": command})
        output = 0.9 * output + 0.5 * command
    path.write_text(json.dumps(records))
    return np.array([[record["y"], record["u"]] for record in records])


def test_read_detects_the_time_step_and_the_channel_roles(tmp_path):
    expected = write_log(tmp_path / "run.records")
    data = kr.read(tmp_path / "run.records")

    assert (data.dt, data.state_names, data.input_names) == (0.02, ["y"], ["u"])
    (episode,) = data.episodes
    np.testing.assert_array_equal(np.hstack([episode.states, episode.inputs]), expected)


def test_model_is_trained_on_a_directory_of_logs(tmp_path):
    for seed in range(3):
        write_log(tmp_path / f"run_{seed}.records", seed)
    data = kr.read(tmp_path)
    model = kr.train(data, kind="linear")

    assert len(data.episodes) == 3
    (episode,) = kr.read_like(tmp_path / "run_0.records", model).episodes
    forecast = model.forecast(episode.states[:20], episode.inputs[:29], steps=10)
    np.testing.assert_allclose(forecast, episode.states[20:30], atol=1e-3)


def test_inspect_summarizes_the_log(tmp_path, capsys):
    write_log(tmp_path / "run.records")
    assert run_cli(["inspect", str(tmp_path), "--json"]) == 0

    summary = json.loads(capsys.readouterr().out)
    assert [channel["name"] for channel in summary["channels"]] == ["time", "y", "u"]
    assert summary["selection"]["rows"] == 400
    assert "--states y --inputs u" in summary["train"]


@pytest.mark.parametrize("records", [[], [{"y": 0, "u": 1}, {"y": 1}]])
def test_empty_or_unequal_columns_are_rejected(tmp_path, records):
    (tmp_path / "run.records").write_text(json.dumps(records))
    with pytest.raises(kr.KoopmanError, match="non-empty 1-D columns of one length"):
        kr.read(tmp_path / "run.records")
