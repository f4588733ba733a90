"""The logs of real machines and their error metrics. This needs only NumPy, so the peers can import it.

Each file holds `dt`, `state_names` and `input_names`, and for "train" and "test" the states `y_*`, the
inputs `u_*` and the episode lengths `lengths_*`.
"""

from typing import NamedTuple

import numpy as np

HISTORY = 50
STEPS = 50
STRIDE = 5
POSITION_NAMES = ("x", "y", "z")


class Episodes(NamedTuple):
    states: list[np.ndarray]
    inputs: list[np.ndarray]


class Log(NamedTuple):
    training: Episodes
    test: Episodes
    dt: float
    state_names: list[str]
    input_names: list[str]


def read_episodes(arrays, part):
    boundaries = np.cumsum(arrays[f"lengths_{part}"])[:-1]
    return Episodes(np.split(arrays[f"y_{part}"], boundaries), np.split(arrays[f"u_{part}"], boundaries))


def read_log(path, is_development):
    """Read a log. For development, part of the training data replaces the test data."""
    arrays = np.load(path)
    training = read_episodes(arrays, "train")
    parts = split_for_development(training) if is_development else (training, read_episodes(arrays, "test"))
    return Log(*parts, float(arrays["dt"]), arrays["state_names"].tolist(), arrays["input_names"].tolist())


def split_for_development(episodes):
    """Hold out the last quarter of the episodes or, if there are under four, of each one's rows."""
    if len(episodes.states) >= 4:
        count = len(episodes.states) - round(len(episodes.states) / 4)
        return Episodes(*(part[:count] for part in episodes)), Episodes(*(part[count:] for part in episodes))
    return hold_out_tails(episodes, 0.25)


def hold_out_tails(episodes, fraction):
    """Return the first rows of each episode, and the last `fraction` of them with their history."""
    ends = [int(len(rows) * (1 - fraction)) for rows in episodes.states]
    training = ([rows[:end] for rows, end in zip(part, ends, strict=True)] for part in episodes)
    held_out = (
        [rows[max(end - HISTORY + 1, 0) :] for rows, end in zip(part, ends, strict=True)] for part in episodes
    )
    return Episodes(*training), Episodes(*held_out)


def extract_windows(episodes):
    """Return (windows, HISTORY + STEPS, channels) from every `STRIDE`-th row."""
    length = HISTORY + STEPS
    return np.array(
        [
            rows[start : start + length]
            for rows in episodes
            for start in range(0, len(rows) - length + 1, STRIDE)
        ]
    )


def extract_forecast_task(episodes):
    """Return the histories, the inputs and the targets of each window."""
    histories, targets = np.split(extract_windows(episodes.states), [HISTORY], axis=1)
    return histories, extract_windows(episodes.inputs)[:, :-1], targets


def score_forecast(forecast, log):
    """Score `forecast(states, inputs, steps)` on `log.test`, and return each metric by name.

    With `POSITION_NAMES` among the states, they include the mean distance at the last step, from the whole
    history and from one state.
    """
    histories, inputs, targets = extract_forecast_task(log.test)
    errors = forecast(histories, inputs, STEPS) - targets
    std = np.concatenate(log.training.states).std(axis=0)
    metrics = {"nmse": np.mean((errors / std) ** 2)}
    if set(POSITION_NAMES) <= set(log.state_names):
        indices = [log.state_names.index(name) for name in POSITION_NAMES]
        one_state_errors = forecast(histories[:, -1:], inputs[:, HISTORY - 1 :], STEPS) - targets
        metrics["position_error"] = np.linalg.norm(errors[:, -1, indices], axis=1).mean()
        metrics["one_state_position_error"] = np.linalg.norm(one_state_errors[:, -1, indices], axis=1).mean()
    return {name: float(np.nan_to_num(value, nan=np.inf, posinf=np.inf)) for name, value in metrics.items()}
