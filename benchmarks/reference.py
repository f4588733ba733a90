"""The reference datasets, each with its error metric.

A task holds training data and a function that scores any `forecast(states, inputs, steps)` on the test set.
`data_directory` contains `simulated/`, `real/`, `robots/` and `sysid/`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

import koopman_ros as kr

IDENTIFICATION_HISTORY_ROWS = 50  # measured rows that precede the free run of a `sysid/` test set


@dataclass
class Task:
    data: kr.Dataset
    score_forecast: Callable[[Callable], dict[str, float]]  # returns each metric by name


class Signals(NamedTuple):
    states: np.ndarray
    inputs: np.ndarray

    def select_rows(self, rows: slice) -> "Signals":
        return Signals(self.states[rows], self.inputs[rows])


def compute_windowed_nmse(forecast, states, inputs, std, start_rows, steps):
    """Return the NMSE of forecasts from each of `start_rows`. Arrays are (episodes, rows, channels)."""
    errors = []
    for row in start_rows:
        window_inputs = None if inputs is None else inputs[:, : row + steps]
        predicted = forecast(states[:, : row + 1], window_inputs, steps)
        errors.append(predicted - states[:, row + 1 : row + 1 + steps])
    return float(np.mean((np.array(errors) / std) ** 2))


def compute_free_run_errors(forecast, states, inputs, history_row_count):
    predicted = forecast(states[:history_row_count], inputs[:-1], len(states) - history_row_count)
    return predicted - states[history_row_count:]


def load_quadruped(data_directory: Path) -> Task:
    arrays = np.load(data_directory / "simulated/quadruped_a1.npz")
    std = arrays["y_train"].std(axis=(0, 1))
    test = Signals(arrays["y_test"], arrays["u_test"])

    def score_forecast(forecast):
        return {
            "NMSE": compute_windowed_nmse(forecast, test.states, test.inputs, std, range(20, 950, 10), 50)
        }

    return Task(kr.Dataset.from_arrays(arrays["y_train"], arrays["u_train"], dt=0.01), score_forecast)


def load_go2(data_directory: Path) -> Task:
    log = kr.read(data_directory / "robots/go2_walking.csv", states=["q*", "dq*"], dt=0.01)
    states = log.episodes[0].states
    training_states = states[800:3500]
    std = training_states.std(axis=0)
    steps = 25
    start_rows = range(3550, 4370 - steps, 5)

    def score_forecast(forecast):
        return {"NMSE": compute_windowed_nmse(forecast, states[None], None, std, start_rows, steps)}

    return Task(kr.Dataset.from_arrays(training_states, dt=0.01), score_forecast)


def load_chain(data_directory: Path, realization: int, noise: float = 0.0, by_mass: bool = False) -> Task:
    """Load one realization of the chain. `noise` on the training states is relative to their largest std."""
    arrays = np.load(data_directory / "simulated/msd_chain.npz")
    clean_states = arrays["y_train"][realization]
    noise_std = noise * clean_states.std(axis=0).max()
    rng = np.random.default_rng(realization)
    states = clean_states + noise_std * rng.standard_normal(clean_states.shape)

    def score_forecast(forecast):
        test = Signals(arrays["y_val"][realization], arrays["u_val"][realization])
        squared_errors = compute_free_run_errors(forecast, test.states, test.inputs, 1) ** 2
        if not by_mass:
            return {"MSE": float(squared_errors.sum(axis=1).mean())}
        channel_nmse = squared_errors.mean(axis=0) / clean_states.var(axis=0)
        mass_nmse = channel_nmse.reshape(2, -1).mean(axis=0)
        return {f"NMSE of mass {number}": float(nmse) for number, nmse in enumerate(mass_nmse, 1)}

    return Task(kr.Dataset.from_arrays(states, arrays["u_train"][realization], dt=0.1), score_forecast)


def load_tanks(data_directory: Path) -> Task:
    path = data_directory / "sysid/cascaded_tanks.csv"
    training = _read_signals(path, "yEst", "uEst")
    tests = {"RMSE, V": _read_signals(path, "yVal", "uVal")}
    return _create_identification_task(training, tests, dt=4, unit_scale=1)


def load_emps(data_directory: Path) -> Task:
    arrays = np.load(data_directory / "real/emps.npz")
    training, test = (Signals(arrays[f"y_{part}"], arrays[f"u_{part}"]) for part in ("train", "test"))
    return _create_identification_task(training, {"RMSE, mm": test}, dt=float(arrays["dt"]), unit_scale=1000)


def load_silverbox(data_directory: Path) -> Task:
    signals = _read_signals(data_directory / "sysid/silverbox.mat", "V2", "V1")
    training = signals.select_rows(slice(40650, 105712))
    tests = {
        "multisine RMSE, mV": signals.select_rows(slice(105712, 127400)),
        "arrow RMSE, mV": signals.select_rows(slice(100, 40575)),
    }
    return _create_identification_task(training, tests, dt=1 / 610.35, unit_scale=1000)


def _create_identification_task(
    training: Signals, tests: dict[str, Signals], dt: float, unit_scale: float
) -> Task:
    def score_forecast(forecast):
        scores = {}
        for name, test in tests.items():
            errors = compute_free_run_errors(forecast, test.states, test.inputs, IDENTIFICATION_HISTORY_ROWS)
            scores[name] = unit_scale * float(np.sqrt(np.mean(errors**2)))
        return scores

    return Task(kr.Dataset.from_arrays(training.states, training.inputs, dt=dt), score_forecast)


def _read_signals(path: Path, state_name: str, input_name: str) -> Signals:
    episode = kr.read(path, states=state_name, inputs=input_name, time="none").episodes[0]
    return Signals(episode.states, episode.inputs)
