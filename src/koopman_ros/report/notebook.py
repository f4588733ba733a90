"""The figures and the HTML with which data sets and models show themselves in a notebook."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from koopman_ros.data.dataset import Dataset, Episode
from koopman_ros.data.patterns import match_channels
from koopman_ros.errors import KoopmanError, format_names, format_suggestion
from koopman_ros.models.arguments import check_positive_integer
from koopman_ros.models.model import Model
from koopman_ros.report.figures import plot_forecasts
from koopman_ros.report.markup import render_element, render_table
from koopman_ros.report.mode_figures import plot_eigenvalues
from koopman_ros.report.plotting import COLOURS, create_subplots, format_label

DEFAULT_STATE_COUNT = 6
DEFAULT_INPUT_COUNT = 3
MAX_PANEL_COUNT = 40
MAX_TABLE_ROWS = 30


def plot_dataset(data: Dataset, channels: str | Sequence[str] | None, episode_index: int) -> Figure:
    """Implement `Dataset.plot`."""
    episode = _get_episode(data, episode_index)
    all_names = data.state_names + data.input_names
    names = data.state_names[:DEFAULT_STATE_COUNT] + data.input_names[:DEFAULT_INPUT_COUNT]
    if channels:
        names = []
        for pattern in [channels] if isinstance(channels, str) else channels:
            if not (matches := match_channels(pattern, all_names)):
                raise KoopmanError(f"no channel matches '{pattern}'; {format_suggestion(pattern, all_names)}")
            names += matches
    if len(names) > MAX_PANEL_COUNT:
        raise KoopmanError(f"`channels` selects {len(names)} channels; select at most {MAX_PANEL_COUNT}")
    time = episode.time - episode.info.get("time_origin", 0.0)
    figure, panels = create_subplots(0.6 + 1.1 * len(names), row_count=len(names), sharex=True)
    for axes, name in zip(panels, names, strict=True):
        if name in data.state_names:
            axes.plot(
                time, episode.states[:, data.state_names.index(name)], color=COLOURS["truth"], linewidth=1
            )
        else:
            values = episode.inputs[:, data.input_names.index(name)]
            axes.step(time, values, where="post", color=COLOURS["linear"], linewidth=1)
        role = "" if name in data.state_names else " (input)"
        axes.set_title(format_label(name, 100) + role, loc="left", fontsize=10)
    panels[-1].set_xlabel("time [s]")
    return figure


def plot_model(model: Model, data: Dataset | None, steps: int, episode_index: int) -> Figure:
    """Implement `Model.plot`."""
    if data is None:
        return plot_eigenvalues(model)
    check_positive_integer("steps", steps)
    model.check_data(data)
    return plot_forecasts(model, _get_episode(data, episode_index), steps)


def render_dataset(data: Dataset) -> str:
    """Return the size, the range of each channel and the notes of `data` as HTML."""
    low = np.min(
        [[*episode.states.min(axis=0), *episode.inputs.min(axis=0)] for episode in data.episodes], axis=0
    )
    high = np.max(
        [[*episode.states.max(axis=0), *episode.inputs.max(axis=0)] for episode in data.episodes], axis=0
    )
    roles = dict.fromkeys(data.state_names, "state") | dict.fromkeys(data.input_names, "input")
    roles |= dict.fromkeys(data.disturbance_names, "disturbance")
    rows = [[name, roles[name], float(low[index]), float(high[index])] for index, name in enumerate(roles)]
    title = "channel" if len(rows) <= MAX_TABLE_ROWS else f"channel (first {MAX_TABLE_ROWS} of {len(rows)})"
    table = render_table([title, "role", "min", "max"], rows[:MAX_TABLE_ROWS])
    return render_element("p", repr(data)) + table + render_element("p", " ".join(data.notes))


def render_model(model: Model) -> str:
    """Return the size, the channels, the validation scores and the notes of `model` as HTML."""
    rows: list[list[object]] = [
        ["states", format_names(model.state_names, MAX_TABLE_ROWS)],
        ["inputs", format_names(model.input_names, MAX_TABLE_ROWS) or "none"],
    ]
    labels = {
        "nmse": "validation NMSE",
        "linear_nmse": "of the linear model",
        "hold_nmse": "of holding the last value",
    }
    rows += [[label, model.scores[key]] for key, label in labels.items() if key in model.scores]
    return (
        render_element("p", repr(model))
        + render_table(["", ""], rows)
        + render_element("p", " ".join(model.notes))
    )


def _get_episode(data: Dataset, index: int) -> Episode:
    count = len(data.episodes)
    if not (isinstance(index, int | np.integer) and -count <= index < count):
        raise KoopmanError(f"episode is {index!r}; expected an index from 0 to {count - 1}")
    return data.episodes[index]
