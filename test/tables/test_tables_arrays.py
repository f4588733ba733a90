"""NPZ, NPY and MAT files."""

import numpy as np
import pytest
from scipy.io import savemat
from table_logs import select_defaults

from koopman_ros.errors import KoopmanError
from koopman_ros.tables import limits as table_limits
from koopman_ros.tables.table import read_tables

EPISODES = np.random.default_rng(0).normal(size=(3, 20, 2))


@pytest.fixture(params=[".npz", ".mat"])
def read_as_tables(tmp_path, request):
    def read_as_tables(**arrays):
        path = tmp_path / f"log{request.param}"
        if request.param == ".npz":
            np.savez(path, **arrays)
        else:
            savemat(path, arrays)
        return read_tables(path)

    return read_as_tables


def test_splits_of_different_sizes_are_separate_groups(read_as_tables):
    tables = read_as_tables(
        y_test=np.tile(EPISODES, (2, 1, 1)),
        y_train=EPISODES,
        u_train=EPISODES[:, :-1].astype("f4"),
        gait=np.array(["walk", "trot", "pace"]),
        dt=0.02,
    )
    assert [select_defaults(table).state_names[1] for table in tables] == ["y_train[1]"] * 3 + [
        "y_test[1]"
    ] * 6
    assert (select_defaults(tables[0]).input_names, tables[0].dt) == (["u_train[0]", "u_train[1]"], 0.02)
    np.testing.assert_equal(tables[2].columns["y_train[1]"], EPISODES[2, :, 1])
    np.testing.assert_equal(tables[2].columns["u_train[0]"][:-1], EPISODES[2, :-1, 0].astype("f4"))
    assert "gait" in tables[0].notes[0]


def test_time_vector_is_shared_by_all_episodes(read_as_tables):
    tables = read_as_tables(t=np.arange(20) / 10, y=EPISODES, u=EPISODES[..., :1])
    assert [table.stamps_ns[-1] for table in tables] == [19 * 10**8] * 3
    np.testing.assert_equal(tables[1].columns[select_defaults(tables[1]).input_names[0]], EPISODES[1, :, 0])


def test_longer_axis_is_time(read_as_tables):
    (table,) = read_as_tables(q=EPISODES[0].T, fs=50)
    np.testing.assert_equal(table.columns["q[1]"], EPISODES[0, :, 1])
    assert table.dt == 0.02


def test_inconsistent_time_steps_are_rejected(read_as_tables):
    with pytest.raises(KoopmanError, match="different time steps"):
        read_as_tables(q=EPISODES[0], fs=50, Ts=0.1)


def test_file_without_a_time_series_is_rejected(read_as_tables):
    with pytest.raises(KoopmanError, match=r"no numeric series \(only gain\)"):
        read_as_tables(gain=3.0)


def test_value_limit_is_enforced(read_as_tables, monkeypatch):
    monkeypatch.setattr(table_limits, "MAX_VALUES", 100)
    with pytest.raises(KoopmanError, match="the limit is 100"):
        read_as_tables(y=EPISODES)


def test_mat_row_vectors_and_structs_are_columns_and_scalars_are_not(tmp_path):
    savemat(tmp_path / "a.mat", {"V1": EPISODES[0, :, :1].T, "Ovld1": 0, "rig": {"V2": EPISODES[0, :, 1]}})
    (table,) = read_tables(tmp_path / "a.mat")
    np.testing.assert_equal(table.columns, {"V1": EPISODES[0, :, 0], "rig.V2": EPISODES[0, :, 1]})
    assert (table.dt, table.stamps_ns) == (None, None)


def test_npy_array_is_named_y(tmp_path):
    np.save(tmp_path / "a.npy", EPISODES)
    np.testing.assert_equal(read_tables(tmp_path / "a.npy")[2].columns["y[0]"], EPISODES[2, :, 0])


def test_objects_are_never_unpickled(tmp_path):
    class Marker:
        def __reduce__(self):
            return (tmp_path / "unpickled").touch, ()

    np.savez(tmp_path / "a.npz", y=EPISODES[0], extra=np.array([Marker()]))
    (table,) = read_tables(tmp_path / "a.npz")
    assert "extra" in table.notes[0]
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize(
    ("name", "content", "expected_error"),
    [
        ("new.mat", b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM" + bytes(400), "damaged"),
        ("empty.mat", b"", "damaged"),
        ("text.mat", b"1,2,3\n" * 50, "damaged"),
        ("truncated.npz", b"PK\x03\x04" + bytes(50), "damaged"),
        ("missing.npz", None, "No such file"),
    ],
)
def test_unreadable_file_is_rejected(tmp_path, name, content, expected_error):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(KoopmanError, match=expected_error):
        read_tables(tmp_path / name)
