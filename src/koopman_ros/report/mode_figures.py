"""Figures of a model's eigenvalues, mode shapes and eigenfunctions."""

import math

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import PolyCollection
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from koopman_ros.data.dataset import Dataset, Episode
from koopman_ros.models.model import Model
from koopman_ros.models.spectrum import Mode
from koopman_ros.report.forecasts import ForecastBatch, iterate_batches
from koopman_ros.report.plot_selection import (
    find_max_variance_window,
    find_position_velocity_pairs,
    rank_states_by_variance,
)
from koopman_ros.report.plotting import COLOURS, create_subplots, format_state_labels

PLOTTED_MODE_COUNT = 4
MAX_LABELLED_CHANNELS = 50
PHASE_PLANE_POINTS = 4000
TRAJECTORY_ROWS = 250
PHASE_COLORMAP = colormaps["hsv"]


def plot_eigenvalues(model: Model) -> Figure:
    """Plot the eigenvalues in the complex plane, and by frequency and damping ratio."""
    modes = model.spectrum().modes
    eigenvalues = np.array([mode.eigenvalue for mode in modes])
    frequencies = np.array([mode.frequency for mode in modes])
    damping_ratios = np.array([mode.damping for mode in modes])
    contributions = np.array([mode.contribution for mode in modes])
    residuals = np.array([mode.residual for mode in modes])
    marker_sizes = 10 + 170 * contributions / max(contributions[0], 1e-300)
    is_verified = np.array([mode.is_verified for mode in modes])
    residual_scale = ScalarMappable(Normalize(0, 1))

    def plot_mode_markers(axes: Axes, x: np.ndarray, y: np.ndarray) -> None:
        for mask, marker in ((~is_verified, "x"), (is_verified, "o")):
            colours = residual_scale.to_rgba(residuals[mask])
            axes.scatter(x[mask], y[mask], marker_sizes[mask], color=colours, marker=marker)

    figure, (plane_axes, frequency_axes) = create_subplots(4.2, column_count=2)
    angles = np.linspace(0, 2 * np.pi, 361)
    plane_axes.plot(np.cos(angles), np.sin(angles), color=COLOURS["hold"], linewidth=1, zorder=0)
    plot_mode_markers(plane_axes, eigenvalues.real, -eigenvalues.imag)
    plot_mode_markers(plane_axes, eigenvalues.real, eigenvalues.imag)
    plane_axes.set(aspect="equal", xlabel="Re λ", ylabel="Im λ", title="On the unit circle")

    plot_mode_markers(frequency_axes, frequencies, damping_ratios)
    dominant_frequencies = frequencies[:PLOTTED_MODE_COUNT]
    min_frequency = dominant_frequencies[dominant_frequencies > 0].min(initial=0.1 / model.dt)
    linear_range = 10 ** np.floor(np.log10(min_frequency))
    frequency_axes.set_xscale("symlog", linthresh=linear_range, linscale=0.5)
    frequency_axes.set(xlabel="frequency [Hz]", ylabel="damping ratio", title="Frequency and damping")
    frequency_axes.xaxis.set_major_formatter("{x:g}")
    frequency_axes.set_xlim(left=-0.1 * linear_range)
    for rank, mode in enumerate(modes[:PLOTTED_MODE_COUNT], 1):
        point = (mode.frequency, mode.damping)
        frequency_axes.annotate(
            str(rank), point, xytext=(7, 5), textcoords="offset points", fontweight="bold"
        )
    figure.colorbar(residual_scale, ax=frequency_axes, label="residual")
    return figure


def plot_mode_shapes(model: Model) -> Figure:
    """Plot each channel's amplitude in each dominant mode, coloured by its phase relative to the largest."""
    modes = model.spectrum().modes[:PLOTTED_MODE_COUNT]
    labels = format_state_labels(model)
    is_labelled = len(labels) <= MAX_LABELLED_CHANNELS
    height = 1.6 + 0.17 * min(len(labels), MAX_LABELLED_CHANNELS)
    figure, panels = create_subplots(height, column_count=len(modes), sharey=True)
    unit_bar = np.array([[0, -0.5], [1, -0.5], [1, 0.5], [0, 0.5]]) * [1, 0.8 if is_labelled else 1]
    for rank, (axes, mode) in enumerate(zip(panels, modes, strict=True), 1):
        shape = mode.shape * model.normalizer.inverse_scale
        amplitudes = np.abs(shape)
        phases = np.angle(shape * shape[amplitudes.argmax()].conj())
        colours = PHASE_COLORMAP(phases / (2 * np.pi) + 0.5)
        # One collection is much faster than `barh`, which creates an artist for each bar.
        bars = [unit_bar * [amplitude, 1] + [0, row] for row, amplitude in enumerate(amplitudes)]
        axes.add_collection(PolyCollection(bars, facecolors=colours, linewidths=0, snap=True))
        axes.set_xlim(0, 1.05 * amplitudes.max() or 1)
        axes.set(
            title=_format_title(rank, mode, "\n"),
            xlabel="normalized amplitude",
            ylim=(len(labels) - 0.5, -0.5),
        )
    if is_labelled:
        panels[0].set_yticks(range(len(labels)), labels, fontsize=8)
    else:
        panels[0].set_ylabel("channel index")
    phase_scale = ScalarMappable(Normalize(-180, 180), PHASE_COLORMAP)
    figure.colorbar(phase_scale, ax=panels, label="phase [°]", ticks=range(-180, 181, 90), aspect=30)
    return figure


def plot_eigenfunction_trajectories(model: Model, episode: Episode) -> Figure:
    """Plot the dominant eigenfunctions along part of `episode`, lifting each row from its own history."""
    modes = model.spectrum().modes[:PLOTTED_MODE_COUNT]
    first_row = find_max_variance_window(model, episode, TRAJECTORY_ROWS)
    rows = np.arange(first_row, min(first_row + TRAJECTORY_ROWS, len(episode)))
    eigenfunctions = _compute_eigenfunctions(model, ForecastBatch(0, episode, rows, 1))
    time = episode.time[rows] - episode.time[0]
    figure, panels = create_subplots(1 + 1.2 * len(modes), row_count=len(modes), sharex=True)
    for index, (axes, mode) in enumerate(zip(panels, modes, strict=True)):
        values = eigenfunctions[:, index]
        axes.plot(time, values.real, color=COLOURS["model"], label="Re φ")
        if mode.eigenvalue.imag:
            axes.plot(time, values.imag, color=COLOURS["linear"], label="Im φ")
            axes.plot(time, np.abs(values), color=COLOURS["truth"], linestyle=":", label="|φ|")
        axes.set_title(_format_title(index + 1, mode), loc="left")
    panels[-1].set_xlabel("time [s]")
    legend_axes = max(panels, key=lambda axes: len(axes.lines))
    figure.legend(*legend_axes.get_legend_handles_labels(), loc="outside upper right", ncols=3, frameon=False)
    return figure


def plot_phase_plane(model: Model, data: Dataset) -> Figure:
    """Plot logged rows in the plane of a position and its velocity, coloured by each dominant eigenfunction.

    An eigenfunction depends on a whole history, so it has no single value at a point of the plane.
    """
    first_row = min(model.history, max(map(len, data.episodes)) - 1) - 1
    stride = math.ceil(data.row_count / PHASE_PLANE_POINTS)
    eigenfunction_batches = []
    state_batches = []
    next_state_batches = []
    for batch in iterate_batches(data, 1, first_row, 1, stride):
        eigenfunction_batches.append(_compute_eigenfunctions(model, batch))
        state_batches.append(batch.initial_states[:, 0])
        next_state_batches.append(batch.targets[:, 0])
    eigenfunctions = np.vstack(eigenfunction_batches)
    states = np.vstack(state_batches)

    labels = format_state_labels(model)
    pairs = find_position_velocity_pairs(model)
    if pairs:
        position_index = pairs[0].position
        velocities = states[:, pairs[0].velocity]
        velocity_label = labels[pairs[0].velocity]
    else:
        position_index = rank_states_by_variance(model)[0]
        velocities = (np.vstack(next_state_batches) - states)[:, position_index] / model.dt
        velocity_label = f"rate of {labels[position_index]}"

    modes = model.spectrum().modes[:PLOTTED_MODE_COUNT]
    column_count = min(2, len(modes))
    row_count = math.ceil(len(modes) / column_count)
    figure, panels = create_subplots(0.4 + 3 * row_count, row_count, column_count, sharex=True, sharey=True)
    for index, mode in enumerate(modes):
        axes = panels[index]
        is_oscillatory = bool(mode.eigenvalue.imag)
        values = (
            np.angle(eigenfunctions[:, index], deg=True) if is_oscillatory else eigenfunctions[:, index].real
        )
        limit = 180 if is_oscillatory else 2.5
        colormap = PHASE_COLORMAP if is_oscillatory else "coolwarm"
        markers = axes.scatter(
            states[:, position_index], velocities, 4, values, cmap=colormap, vmin=-limit, vmax=limit
        )
        markers.set_rasterized(True)
        figure.colorbar(markers, ax=axes, label="phase of φ [°]" if is_oscillatory else "φ")
        axes.set_title(_format_title(index + 1, mode))
    for axes in panels[len(modes) :]:
        axes.set_visible(False)
    figure.supxlabel(labels[position_index], fontsize=10)
    figure.supylabel(velocity_label, fontsize=10)
    return figure


def _compute_eigenfunctions(model: Model, batch: ForecastBatch) -> np.ndarray:
    return model.spectrum().eigenfunctions(model.lift(*batch.get_windows(model.history)))


def _format_title(rank: int, mode: Mode, separator: str = " ") -> str:
    value = f"{mode.frequency:.3g} Hz" if mode.frequency else f"λ = {mode.eigenvalue.real:.3f}"
    return f"{rank}: {value}" if mode.is_verified else f"{rank}: {value}{separator}(unverified)"
