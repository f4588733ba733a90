"""Tables with different signals are one run, and tables with the same columns are episodes."""

import numpy as np
import pytest
from made_logs import has_note
from table_logs import INPUT, STATE, TIME, assert_reference_episodes, write_csv

import koopman_ros as kr

INPUT_TIME = np.arange(600) / 100


def test_files_with_different_signals_are_joined(tmp_path):
    write_csv(tmp_path / "effort.csv", {"t": INPUT_TIME, "knee_effort": INPUT.repeat(2)})
    write_csv(tmp_path / "position.csv", {"time_ms": 20 * np.arange(300), "knee_position": STATE})
    data = kr.read(tmp_path, "*position", "*effort")
    assert_reference_episodes(data, 1, ["knee_position"], ["knee_effort"])
    with pytest.raises(kr.KoopmanError, match="has no knee_position"):
        kr.read(tmp_path, "*position", "*effort", join=False)


@pytest.mark.parametrize("template", ["run{}/{}.csv", "run{}_{}.csv", "{1}/{0}.csv"])
def test_each_run_is_joined_with_its_own_files(tmp_path, template):
    for run in (1, 2, 10):
        write_csv(tmp_path / template.format(run, "command"), {"t": TIME, "u": INPUT + run})
        write_csv(tmp_path / template.format(run, "sensor"), {"t": TIME, "y": STATE + run})
    offsets = [(x.states[0, 0] - STATE[0], x.inputs[0, 0] - INPUT[0]) for x in kr.read(tmp_path).episodes]
    np.testing.assert_allclose(offsets, [(1, 1), (2, 2), (10, 10)])


def test_long_tables_are_merged_in_the_order_of_time(tmp_path):
    rng = np.random.default_rng(0)
    times = {
        name: np.cumsum(rng.uniform(0.8, 1.2, count)) * 100 / count
        for name, count in (("a", 9000), ("b", 20_000))
    }
    for name, time in times.items():
        write_csv(tmp_path / f"{name}.csv", {"t": time, name: np.sin(time)})
    (episode,) = kr.read(tmp_path).episodes
    expected = [np.interp(episode.time, time, np.sin(time)) for time in times.values()]
    assert episode.time[-1] > 99
    np.testing.assert_allclose(episode.states.T, expected, atol=2e-6)


def test_same_columns_are_episodes_unless_joined(tmp_path):
    write_csv(tmp_path / "arm_effort.csv", {"t": TIME, "knee": INPUT})
    write_csv(tmp_path / "arm_position.csv", {"t": TIME, "knee": STATE})
    data = kr.read(tmp_path)
    assert len(data.episodes) == 2
    assert has_note(data, "the scales of knee differ too much for one quantity")
    data = kr.read(tmp_path, "position", "effort", join=True)
    assert_reference_episodes(kr.read_like(tmp_path, data), 1, ["position.knee"], ["effort.knee"])


def test_similar_episodes_have_no_note(tmp_path):
    write_csv(tmp_path / "a.csv", {"t": TIME, "y": STATE, "u": INPUT})
    write_csv(tmp_path / "b.csv", {"t": TIME, "y": STATE, "u": INPUT, "battery": TIME**2})
    data = kr.read(tmp_path, "y", "u")
    assert_reference_episodes(data, 2)
    assert not has_note(data, "--join")


def test_tables_at_different_times_are_not_joined(tmp_path):
    write_csv(tmp_path / "a.csv", {"t": TIME, "y": STATE})
    write_csv(tmp_path / "b.csv", {"t": 100 + TIME, "u": INPUT})
    with pytest.raises(kr.KoopmanError, match="different robots"):
        kr.read(tmp_path, "y", "u")
    with pytest.raises(kr.KoopmanError, match="overlaps in time with no other table"):
        kr.read(tmp_path, join=True)


def test_restarting_time_cannot_be_joined(tmp_path):
    write_csv(tmp_path / "a.csv", {"t": np.tile(TIME, 2), "y": np.tile(STATE, 2)})
    write_csv(tmp_path / "b.csv", {"t": np.tile(TIME, 2), "u": np.tile(INPUT, 2)})
    with pytest.raises(kr.KoopmanError, match="time jumps back"):
        kr.read(tmp_path)
