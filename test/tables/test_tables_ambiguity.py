"""Tables whose layout or time column is ambiguous, and headers that exceed the size limits."""

import io
import struct
import zipfile

import numpy as np
import pytest
from made_logs import has_note
from scipy.io import savemat

import koopman_ros as kr
from koopman_ros.errors import KoopmanError
from koopman_ros.tables.table import read_tables

RNG = np.random.default_rng(0)
SIGNAL = RNG.normal(size=300)
NOISE = RNG.normal(size=(150, 200))
SMOOTH_IN_TIME = np.sin(0.05 * np.arange(150)[:, None] + RNG.uniform(0, 7, 200))


@pytest.fixture
def save_arrays(tmp_path):
    def save_arrays(**arrays):
        np.savez(tmp_path / "log.npz", **arrays)
        return tmp_path / "log.npz"

    return save_arrays


@pytest.mark.parametrize("name", ["acc", "imu", "torque"])
def test_array_one_row_short_is_never_padded(save_arrays, name):
    path = save_arrays(q=SIGNAL, dt=0.02, **{name: 2 * SIGNAL[:-1]})
    assert kr.read(path).state_names == ["q"]
    (episode,) = kr.read(path, ["q", name]).episodes
    np.testing.assert_array_equal(episode.states, np.column_stack([SIGNAL, 2 * SIGNAL])[:-1])
    (episode,) = kr.read(path, "q", name).episodes
    np.testing.assert_array_equal(episode.states[:, 0], SIGNAL)
    np.testing.assert_array_equal(episode.inputs[:-1, 0], 2 * SIGNAL[:-1])


def test_conventional_input_one_row_short_is_selected_by_default(save_arrays):
    data = kr.read(save_arrays(y=SIGNAL, u=-SIGNAL[:-1], acc=SIGNAL[1:], dt=0.02))
    assert (data.state_names, data.input_names, data.row_count) == (["y"], ["u"], 300)
    np.testing.assert_array_equal(data.episodes[0].inputs[:-1, 0], -SIGNAL[:-1])


@pytest.mark.parametrize(
    ("arrays", "expected"),
    [
        ({"y": SMOOTH_IN_TIME}, SMOOTH_IN_TIME),
        ({"y": NOISE, "u": NOISE[:, :2]}, NOISE),
        ({"y": NOISE, "t": np.arange(150) / 8, "grid": np.arange(200.0)}, NOISE),
        ({"y": NOISE.T, "t": np.arange(150) / 8}, NOISE),
        ({"y": NOISE, "t": np.arange(200) / 8}, NOISE.T),
    ],
)
def test_time_axis_of_a_nearly_square_array_is_inferred(save_arrays, arrays, expected):
    (episode,) = kr.read(save_arrays(**arrays), "y").episodes
    np.testing.assert_array_equal(episode.states, expected)


def test_ambiguous_time_axis_is_rejected(save_arrays):
    with pytest.raises(KoopmanError, match=r"\(150, 200\), and either axis may be time"):
        kr.read(save_arrays(y=NOISE))
    assert kr.read(save_arrays(y=NOISE[None])).row_count == 150


def test_transposition_is_noted(save_arrays):
    assert has_note(kr.read(save_arrays(y=NOISE[:3])), "Transposed 'y' of shape (3, 200)")


@pytest.mark.parametrize("start", [4000.0, 70_000.0, 300_000.0, 300_000.013, 2_000_000.0])
@pytest.mark.parametrize("suffix", [".npz", ".csv"])
def test_float32_time_column_gives_the_true_step(tmp_path, start, suffix):
    time = (start + 0.02 * np.arange(300)).astype(np.float32)
    path = tmp_path / f"log{suffix}"
    if suffix == ".npz":
        np.savez(path, t=time, y=SIGNAL)
    else:
        np.savetxt(path, np.column_stack([time, SIGNAL]), "%.12g", ",", header="t,y", comments="")
    data = kr.read(path)
    assert data.dt == 0.02
    np.testing.assert_allclose(data.episodes[0].states[:, 0], SIGNAL, rtol=1e-10)
    assert data.episodes[0].time[0] == pytest.approx(start, abs=float(np.spacing(time[0])))


def test_float32_time_column_with_a_gap_is_rejected(save_arrays):
    time = 300_000 + 0.02 * np.delete(np.arange(350), range(100, 150))
    with pytest.raises(KoopmanError, match=r"float32 precision, which resolves only 0\.03125"):
        kr.read(save_arrays(t=time.astype(np.float32), y=SIGNAL))


def test_float64_time_column_near_a_float32_value_is_unchanged(save_arrays):
    milliseconds = np.cumsum(RNG.integers(5, 15, 300))
    (table,) = read_tables(save_arrays(t=1_700_000_000 + milliseconds / 1000, y=SIGNAL))
    np.testing.assert_array_equal(table.stamps_ns, 1_700_000_000 * 10**9 + milliseconds * 10**6)


def test_invalid_byte_after_the_first_lines_is_rejected(tmp_path):
    rows = "".join(f"{row},{row % 7}.5,ok\n" for row in range(100_000))
    (tmp_path / "log.csv").write_bytes(f"t,y,remark\n{rows}".encode() + b"100000,1.5,20\xb0\n")
    with pytest.raises(KoopmanError, match=r"not UTF-8 text .*byte 0xb0.*--encoding"):
        read_tables(tmp_path / "log.csv")


@pytest.mark.parametrize("suffix", [".npz", ".npy"])
@pytest.mark.parametrize(("descr", "shape"), [("<f8", (30_000_000_000,)), ("|S2000000000", (120,))])
def test_numpy_header_that_declares_224_gib_is_rejected(tmp_path, suffix, descr, shape):
    content = io.BytesIO()
    np.lib.format.write_array_header_1_0(content, {"descr": descr, "fortran_order": False, "shape": shape})
    path = tmp_path / f"log{suffix}"
    if suffix == ".npy":
        path.write_bytes(content.getvalue())
    else:
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("y.npy", content.getvalue())
    with pytest.raises(KoopmanError, match="30,000,000,000 values, and the limit is 250,000,000"):
        read_tables(path)


def test_mat_header_inside_a_struct_is_checked(tmp_path):
    path = tmp_path / "log.mat"
    savemat(path, {"rig": {"y": np.zeros((123, 7))}})
    path.write_bytes(path.read_bytes().replace(struct.pack("<2i", 123, 7), struct.pack("<2i", 10**6, 30_000)))
    with pytest.raises(KoopmanError, match="values, and the limit is 250,000,000"):
        read_tables(path)


def test_mat_cell_of_too_many_arrays_is_rejected(tmp_path):
    path = tmp_path / "log.mat"
    savemat(path, {"rig": {"runs": np.full((123, 7), 1.0, object)}})
    path.write_bytes(path.read_bytes().replace(struct.pack("<2i", 123, 7), struct.pack("<2i", 10**6, 1)))
    with pytest.raises(KoopmanError, match="1,000,000 arrays, and the limit is 20,000"):
        read_tables(path)


@pytest.mark.parametrize("suffix", [".npz", ".npy", ".mat", ".csv"])
def test_too_many_episodes_are_rejected(tmp_path, suffix):
    states = np.zeros((20_001, 2, 2), np.int8)
    path = tmp_path / f"log{suffix}"
    writers = {
        ".npz": lambda: np.savez(path, y=states),
        ".npy": lambda: np.save(path, states),
        ".mat": lambda: savemat(path, {"y": states}),
        ".csv": lambda: path.write_text(
            "episode,y\n" + "".join(f"{row // 2},1.5\n" for row in range(40_002))
        ),
    }
    writers[suffix]()
    with pytest.raises(KoopmanError, match="20,001 episodes, and the limit is 20,000"):
        read_tables(path)
