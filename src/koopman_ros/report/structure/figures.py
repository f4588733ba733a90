"""Figures that compare the cases. Each mapping has the keys "bare", "TMD", "LQR" and at most one more."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from koopman_ros.plants.structure import Response
from koopman_ros.report.structure.metrics import FrequencyResponse


class _Quantity(NamedTuple):
    label: str
    scale: float  # from SI to the units in the label


CASE_COLORS = ("#b0b0b0", "#e9a23b", "#2e86ab", "#d1495b")
_QUANTITIES = {
    "drift": _Quantity("drift [cm]", 100),
    "roof_acceleration": _Quantity("roof acceleration [m/s²]", 1),
    "stroke": _Quantity("stroke [cm]", 100),
    "voltage": _Quantity("voltage [V]", 1),
}


def plot_time_responses(responses: Mapping[str, Response]) -> Figure:
    """Plot the ground acceleration, and each case's drift, roof acceleration, stroke and voltage."""
    figure = Figure(figsize=(10, 9), layout="constrained")
    ground_axes, *response_axes = _add_subplots(figure, 5, 1, sharex=True)[:, 0]
    bare_response = responses["bare"]
    ground_axes.plot(bare_response.time, bare_response.measurements[:, -1], color="#222222", linewidth=0.7)
    _set_title(ground_axes, "ground acceleration [m/s²]")
    for (name, response), color in zip(responses.items(), CASE_COLORS, strict=False):
        stroke = response.states[:, response.drifts.shape[1]]
        signals = [response.drifts[:, 0], response.roof_acceleration, stroke, response.commands]
        for axes, values, quantity in zip(response_axes, signals, _QUANTITIES.values(), strict=True):
            axes.plot(response.time, quantity.scale * values, color=color, linewidth=0.8, label=name)
            _set_title(axes, quantity.label.replace("drift", "first-storey drift"))
    response_axes[-1].set_xlabel("time [s]")
    _add_legend(figure)
    return figure


def plot_hysteresis_loops(responses: Mapping[str, Response]) -> Figure:
    """Plot the first storey's restoring force against its drift, in one subplot per case."""
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    case_axes = _add_subplots(figure, 1, len(responses), sharex=True, sharey=True)[0]
    for axes, (name, response), color in zip(case_axes, responses.items(), CASE_COLORS, strict=False):
        axes.plot(
            100 * response.drifts[:, 0], response.storey_forces[:, 0] / 1000, color=color, linewidth=0.6
        )
        axes.set(title=name, xlabel="first-storey drift [cm]")
    case_axes[0].set_ylabel("storey force [kN]")
    return figure


def plot_frequency_responses(responses: Mapping[str, FrequencyResponse], peak: float) -> Figure:
    """Plot each case's gains from 0.3 to 12 Hz. `peak` [g] is the amplitude that they were estimated at."""
    figure = Figure(figsize=(10, 4), layout="constrained")
    displacement_axes, acceleration_axes = _add_subplots(figure, 1, 2)[0]
    for (name, response), color in zip(responses.items(), CASE_COLORS, strict=False):
        in_band = (response.frequencies >= 0.3) & (response.frequencies <= 12)
        frequencies = response.frequencies[in_band]
        style = {"color": color, "linewidth": 1, "label": name}
        displacement_axes.semilogy(frequencies, response.displacement_gain[in_band], **style)
        acceleration_axes.semilogy(frequencies, response.acceleration_gain[in_band], **style)
    _set_title(displacement_axes, "roof displacement / ground acceleration [s²]")
    _set_title(acceleration_axes, "roof acceleration / ground acceleration")
    figure.supxlabel(
        f"frequency [Hz]; best linear approximation under synthetic motions of {peak:.2g} g", fontsize=10
    )
    _add_legend(figure)
    return figure


def plot_statistics(statistics: Mapping[str, Mapping[str, float]]) -> Figure:
    """Plot bar charts of the peak and RMS values that `compute_response_statistics` gives for each case."""
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    grid = _add_subplots(figure, 2, len(_QUANTITIES), sharey=True)
    for row_axes, statistic_name in zip(grid, ("peak", "RMS"), strict=True):
        for axes, (quantity_name, quantity) in zip(row_axes, _QUANTITIES.items(), strict=True):
            key = f"{statistic_name.lower()}_{quantity_name}"
            values = [quantity.scale * case[key] for case in statistics.values()]
            bars = axes.barh(list(statistics), values, color=CASE_COLORS)
            axes.bar_label(bars, fmt="%.3g", padding=2, fontsize=8)
            _set_title(axes, f"{statistic_name} {quantity.label}")
            axes.margins(x=0.2)
    grid[0, 0].invert_yaxis()
    return figure


def plot_learning_curves(curves: Mapping[str, Sequence[Sequence[float]]]) -> Figure:
    """Plot the (update count, value) pairs under the keys "emulator" and "controller" of `curves`."""
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    titles = {
        "emulator": "emulator: validation loss",
        "controller": "controller: cost relative to zero input",
    }
    for axes, (name, title) in zip(_add_subplots(figure, 1, 2)[0], titles.items(), strict=True):
        update_counts, values = np.reshape(curves[name], (-1, 2)).T
        axes.plot(update_counts, values, "o-", color=CASE_COLORS[-1], markersize=3)
        axes.set(xlabel="updates", yscale="log" if name == "emulator" else "linear")
        _set_title(axes, title)
    return figure


def _add_subplots(
    figure: Figure, row_count: int, column_count: int, sharex: bool = False, sharey: bool = False
) -> np.ndarray:
    """Add a grid of axes without top and right spines, and return it, shape (row_count, column_count)."""
    grid = figure.subplots(row_count, column_count, squeeze=False, sharex=sharex, sharey=sharey)
    for axes in grid.flat:
        axes.spines[["top", "right"]].set_visible(False)
    return grid


def _set_title(axes: Axes, title: str) -> None:
    axes.set_title(title, loc="left", fontsize=10)


def _add_legend(figure: Figure) -> None:
    handles, labels = figure.axes[-1].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside upper right", ncols=4, frameon=False)
