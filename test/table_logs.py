"""One synthetic log for the tests of table formats: a first-order system at 50 Hz."""

import numpy as np
import pandas as pd
from scipy.signal import lfilter

from koopman_ros.tables.column_names import select_default_columns

DT = 0.02
TIME = DT * np.arange(300)
INPUT = np.repeat(np.random.default_rng(0).uniform(-1, 1, 30), 10).round(5)
STATE = (100 + lfilter([0, 0.1], [1, -0.9], INPUT)).round(5)


def write_csv(path, columns, **options):
    """Write `columns` of any lengths: a dict, or a list of (name, values) pairs that may repeat names."""
    items = list(columns.items()) if isinstance(columns, dict) else columns
    path.parent.mkdir(parents=True, exist_ok=True)
    frame = pd.concat([pd.Series(values, name=name) for name, values in items], axis=1)
    frame.to_csv(path, index=False, **options)
    return path


def select_defaults(table):
    """Return the states and inputs that reading takes from `table` if the user selects none."""
    return select_default_columns(table.find_signal_names())


def assert_reference_episodes(data, episode_count=1, state_names=("y",), input_names=("u",), dt=DT):
    """Assert that the first state and the first input of every episode are `STATE` and `INPUT`."""
    assert (data.state_names, data.input_names) == (list(state_names), list(input_names))
    assert len(data.episodes) == episode_count
    np.testing.assert_allclose(data.dt, dt, rtol=1e-7)
    for episode in data.episodes:
        np.testing.assert_allclose(episode.states[:, 0], STATE, rtol=1e-9)
        if input_names:
            np.testing.assert_allclose(episode.inputs[:, 0], INPUT, rtol=1e-9)
