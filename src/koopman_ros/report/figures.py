"""The figure of forecasts over the logged states."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from koopman_ros.data.dataset import Episode
from koopman_ros.io.files import PathLike, write_atomically
from koopman_ros.models.model import Model
from koopman_ros.report.forecasts import ForecastBatch
from koopman_ros.report.plot_selection import find_max_variance_window, select_plotted_states
from koopman_ros.report.plotting import COLOURS, create_subplots, format_label

INTERVAL_COLOUR = "#f5d3d8"


def plot_forecasts(model: Model, episode: Episode, steps: int = 50, forecast_count: int = 5) -> Figure:
    """Plot consecutive forecasts and their intervals over the part of `episode` with the largest variance.

    Args:
        model: The model to run, with its baseline.
        episode: The logged rows.
        steps: The forecast horizon; reduced if the episode is too short.
        forecast_count: The number of forecasts; likewise.
    """
    steps = min(steps, len(episode) - 1)
    forecast_count = min(forecast_count, (len(episode) - 1) // steps)
    first_row = find_max_variance_window(model, episode, forecast_count * steps + 1)
    batch = ForecastBatch(0, episode, first_row + steps * np.arange(forecast_count), steps)
    plotted_rows = slice(first_row, first_row + forecast_count * steps + 1)
    time = episode.time[plotted_rows] - episode.info.get("time_origin", 0.0)
    forecast_times = time[batch.start_rows[:, None] - first_row + np.arange(steps + 1)]
    trajectories = _compute_trajectories(model, batch)
    baseline_trajectories = _compute_trajectories(model.baseline, batch) if model.baseline else None
    bounds = batch.compute_intervals(model, trajectories[:, 1:]) if model.prediction_intervals else None

    channels = select_plotted_states(model)
    figure, panels = create_subplots(1.1 + 1.5 * len(channels), row_count=len(channels), sharex=True)
    for axes, channel in zip(panels, channels, strict=True):
        logged = episode.states[plotted_rows, channel]
        axes.plot(time, logged, color=COLOURS["truth"], linewidth=2.4, label="truth")
        if baseline_trajectories is not None:
            values = baseline_trajectories[..., channel]
            _plot_lines(axes, forecast_times, values, COLOURS["linear"], 1.0, "linear baseline")
        values = trajectories[..., channel]
        _plot_lines(axes, forecast_times, values, COLOURS["model"], 1.8, f"{model.kind} forecast")
        if bounds is not None:
            low, high = bounds
            _plot_intervals(axes, forecast_times[:, 1:], low[..., channel], high[..., channel])
        axes.plot(forecast_times[:, 0], values[:, 0], "o", color=COLOURS["model"], label="forecast starts")
        axes.set_title(format_label(model.state_names[channel], 100), loc="left", fontsize=10)
    panels[-1].set_xlabel(f"time [s]; each forecast runs {steps} steps ({steps * model.dt:.3g} s)")
    figure.legend(*panels[-1].get_legend_handles_labels(), loc="outside upper right", ncols=5, frameon=False)
    return figure


def save_forecast_figure(model: Model, episode: Episode, path: PathLike, steps: int = 50) -> None:
    """Write the figure of `plot_forecasts` in the image format that the suffix of `path` names."""
    with write_atomically(path) as temporary_path:
        plot_forecasts(model, episode, steps).savefig(temporary_path, dpi=110)


def _compute_trajectories(model: Model, batch: ForecastBatch) -> np.ndarray:
    """Return each forecast preceded by its initial state, shape (batch, 1 + steps, states)."""
    return np.concatenate([batch.initial_states, batch.compute_forecasts(model)], axis=1)


def _plot_lines(
    axes: Axes, times: np.ndarray, values: np.ndarray, colour: str, width: float, label: str
) -> None:
    """Plot each row of `values` against the same row of `times`, with one legend entry."""
    for index in range(len(times)):
        axes.plot(times[index], values[index], color=colour, linewidth=width, label=None if index else label)


def _plot_intervals(axes: Axes, times: np.ndarray, low: np.ndarray, high: np.ndarray) -> None:
    for index in range(len(times)):
        area = axes.fill_between(times[index], low[index], high[index], color=INTERVAL_COLOUR, linewidth=0)
        area.set_label(None if index else "90% interval")
