"""Generated tables read back as they were written."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.io import savemat

import koopman_ros as kr
from koopman_ros.tables.table import read_tables

NAMES = st.lists(
    st.sampled_from(["q1", "knee", "acc", "angle [rad]", "θ", "imu.x", "force_N", "p[0]", "current"]),
    min_size=1,
    max_size=4,
    unique=True,
)
VALUES = st.floats(-1e9, 1e9).map(lambda value: 0.0 if abs(value) < 1e-100 else value)


@settings(max_examples=80)
@given(
    data=st.data(),
    names=NAMES,
    row_count=st.integers(3, 20),
    dialect=st.sampled_from([(",", "."), (";", "."), (";", ","), ("\t", "."), ("\t", ","), (" ", ".")]),
    line_end=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
    start_ms=st.sampled_from([0, 12_340, 300_000_000, 1_700_000_000_000]),
    step_ms=st.integers(1, 2000),
)
def test_text_table_round_trip(
    tmp_path_factory, data, names, row_count, dialect, line_end, encoding, start_ms, step_ms
):
    values = data.draw(arrays(float, (row_count, len(names)), elements=VALUES))
    separator, decimal_mark = dialect
    times_ms = start_ms + step_ms * np.arange(row_count)
    lines = [separator.join(["time", *names])]
    for time_ms, row in zip(times_ms, values.tolist(), strict=True):
        cells = [f"{time_ms // 1000}.{time_ms % 1000:03d}", *map(repr, row)]
        lines.append(separator.join(cell.replace(".", decimal_mark) for cell in cells))
    path = tmp_path_factory.mktemp("text") / "log.csv"
    path.write_bytes((line_end.join(lines) + line_end).encode(encoding))

    (table,) = read_tables(path)
    assert list(table.columns) == ["time", *names]
    np.testing.assert_array_equal(table.stamps_ns, times_ms * 10**6)
    # pandas' fast parser keeps 17 digits, leading zeros included.
    np.testing.assert_allclose(np.column_stack([table.columns[name] for name in names]), values, rtol=1e-12)


@settings(max_examples=60)
@given(
    seed=st.integers(0, 1000),
    episode_count=st.integers(1, 3),
    row_count=st.integers(30, 60),
    state_count=st.integers(2, 80),
    is_input_short=st.booleans(),
    dtype=st.sampled_from(["<f8", ">f8", "<f4", "<i2"]),
    time_format=st.sampled_from([(0.0, "f8"), (0.0, "f4"), (1000.0, "f4"), (50_000.0, "f4"), (1.7e9, "f8")]),
    dt=st.sampled_from([0.01, 0.02, 0.05, 0.25]),
    file_format=st.sampled_from(["npz", "mat", "compressed mat", "mat struct"]),
)
def test_array_table_round_trip(
    tmp_path_factory,
    seed,
    episode_count,
    row_count,
    state_count,
    is_input_short,
    dtype,
    time_format,
    dt,
    file_format,
):
    rng = np.random.default_rng(seed)
    # A range below half a turn, so that no channel is unwrapped as an angle.
    states = rng.uniform(-1, 2, (episode_count, row_count, state_count)).astype(dtype)
    inputs = (100 * rng.normal(size=(episode_count, row_count - is_input_short, 2))).astype(dtype)
    start, time_dtype = time_format
    episodes = 0 if episode_count == 1 else slice(None)
    time = (start + dt * np.arange(row_count)).astype(time_dtype)
    variables = {"t": time, "y": states[episodes], "u": inputs[episodes]}
    path = tmp_path_factory.mktemp("arrays") / ("log.npz" if file_format == "npz" else "log.mat")
    if file_format == "npz":
        np.savez(path, **variables)
    elif file_format == "mat struct":
        savemat(path, {"rig": variables, "gain": 2.0}, do_compression=bool(seed % 2))
    else:
        savemat(path, variables, do_compression=file_format == "compressed mat")

    data = kr.read(path)
    assert data.dt == dt
    assert len(data.episodes) == episode_count
    for episode, expected_states, expected_inputs in zip(data.episodes, states, inputs, strict=True):
        np.testing.assert_array_equal(episode.states, expected_states)
        np.testing.assert_array_equal(episode.inputs[:-1], expected_inputs[: row_count - 1])
