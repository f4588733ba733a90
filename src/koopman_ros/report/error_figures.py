"""Figures of a model's errors, interval coverage, learning curve and novelty scores."""

import math

import numpy as np
from matplotlib.figure import Figure

from koopman_ros.data.dataset import Dataset
from koopman_ros.models.health import score_episode
from koopman_ros.models.model import Model
from koopman_ros.models.novelty import TEST_NAMES
from koopman_ros.models.prediction_intervals import DEFAULT_COVERAGE_LEVEL
from koopman_ros.numerics.indexing import select_evenly_spaced
from koopman_ros.report.metrics import Evaluation
from koopman_ros.report.plotting import (
    COLOURS,
    create_subplots,
    format_label,
    format_log_axis,
    format_state_labels,
)

MAX_PLOTTED_CHANNELS = 50
MAX_PLOTTED_GAITS = 20
MAX_NOVELTY_POINTS = 1500
MAX_PLOTTED_SCORE = 5
NOVELTY_COLOURS = ("#edae49", "#d1495b", "#2e86ab")  # in the order of TEST_NAMES


def get_predictor_labels(model: Model) -> dict[str, str]:
    """Return the label of each predictor to show, by its name in an `Evaluation`."""
    baseline_label = {"linear": "linear baseline"} if model.baseline else {}
    return {"model": f"{model.kind} model", **baseline_label, "hold": "hold-last baseline"}


def plot_errors_by_step(evaluation: Evaluation) -> Figure:
    """Plot the NMSE and the coverage of the prediction interval against the forecast step."""
    figure, (error_axes, coverage_axes) = create_subplots(3.4, column_count=2)
    steps = np.arange(1, evaluation.steps + 1)
    marker = "o" if evaluation.steps < 10 else None
    for name, label in get_predictor_labels(evaluation.model).items():
        line_style = "--" if name == "linear" else "-"  # the linear baseline may coincide with the model
        nmse = evaluation.compute_normalized_errors(name).mean(axis=1)
        error_axes.plot(steps, nmse, line_style, color=COLOURS[name], marker=marker, label=label)
    error_axes.set(yscale="log", ylabel="NMSE", title="Error")
    format_log_axis(error_axes.yaxis)
    error_axes.legend(frameon=False)

    coverage_axes.axhline(100 * DEFAULT_COVERAGE_LEVEL, color=COLOURS["hold"], linestyle="--")
    if evaluation.coverage is not None:
        coverage_axes.plot(steps, 100 * evaluation.coverage, color=COLOURS["model"], marker=marker)
    coverage_axes.set(ylabel="% of values", title=f"Coverage of the {DEFAULT_COVERAGE_LEVEL:.0%} interval")
    coverage_axes.set_ylim(min(70, coverage_axes.get_ylim()[0]), 101)
    for axes in (error_axes, coverage_axes):
        axes.set_xlabel(f"steps ahead, of {evaluation.model.dt:.3g} s each")
    return figure


def plot_errors_by_channel(evaluation: Evaluation) -> Figure:
    """Plot the NMSE of each non-constant channel or, if there are many, of an evenly spaced subset."""
    model = evaluation.model
    varying_states = np.flatnonzero(model.state_std > 0)
    subset = select_evenly_spaced(len(varying_states), MAX_PLOTTED_CHANNELS)
    labels = format_state_labels(model)
    errors = {name: evaluation.compute_channel_nmse(name)[subset] for name in get_predictor_labels(model)}
    figure = _plot_error_markers(model, [labels[index] for index in varying_states[subset]], errors)
    if len(subset) < len(varying_states):
        figure.axes[0].set_title(f"{len(subset)} of {len(varying_states)} channels, evenly spaced")
    return figure


def plot_errors_by_gait(evaluation: Evaluation) -> Figure:
    """Plot the NMSE of each gait, in order of decreasing model error."""
    nmse_by_gait = evaluation.nmse_by_gait
    gaits = sorted(nmse_by_gait, key=lambda gait: -nmse_by_gait[gait]["model"])[:MAX_PLOTTED_GAITS]
    errors = {
        name: np.array([nmse_by_gait[gait][name] for gait in gaits])
        for name in get_predictor_labels(evaluation.model)
    }
    return _plot_error_markers(evaluation.model, [format_label(gait) for gait in gaits], errors)


def plot_learning_curve(model: Model) -> Figure:
    """Plot the validation loss against the training step. `model.scores["curve"]` must not be empty."""
    figure, (axes,) = create_subplots(3)
    steps, losses = np.array(model.scores["curve"]).T
    axes.plot(steps, losses, "o", color=COLOURS["model"], ms=4, label="validation")
    axes.step(steps, np.minimum.accumulate(losses), where="post", color=COLOURS["model"], label="best so far")
    axes.axhline(model.scores["loss"], color=COLOURS["truth"], linestyle="--", label="selected model")
    axes.set(yscale="log", xlabel="training step", ylabel="validation loss", xlim=(0, None))
    format_log_axis(axes.yaxis)
    axes.legend(frameon=False)
    return figure


def plot_novelty_scores(model: Model, data: Dataset) -> Figure:
    """Plot the score of each novelty test along the concatenated episodes, as maxima over bins of rows."""
    bin_size = math.ceil(data.row_count / MAX_NOVELTY_POINTS)
    max_scores = np.full((data.row_count // bin_size + 1, len(TEST_NAMES)), np.nan)
    episode_start = 0
    for episode in data.episodes:
        result = score_episode(model, episode)
        np.fmax.at(max_scores, (episode_start + result.end_rows) // bin_size, result.scores)
        episode_start += len(episode)
    scored_bins = np.flatnonzero(~np.isnan(max_scores[:, 0]))
    time = scored_bins * bin_size * model.dt

    figure, (axes,) = create_subplots(3)
    for name, scores, colour in zip(TEST_NAMES, max_scores[scored_bins].T, NOVELTY_COLOURS, strict=True):
        axes.plot(time, scores.clip(max=MAX_PLOTTED_SCORE), color=colour, linewidth=1, label=name)
    axes.axhline(1, color=COLOURS["truth"], linestyle="--", label="threshold")
    axes.set(
        xlabel="time [s], with the episodes concatenated", ylabel=f"score, clipped at {MAX_PLOTTED_SCORE}"
    )
    figure.legend(loc="outside upper right", ncols=4, frameon=False)
    return figure


def _plot_error_markers(model: Model, row_labels: list[str], errors: dict[str, np.ndarray]) -> Figure:
    """Plot `errors`, keyed by predictor, as a dot plot with one row for each of `row_labels`."""
    figure, (axes,) = create_subplots(1.2 + 0.19 * len(row_labels))
    rows = range(len(row_labels))
    for (name, label), marker in zip(get_predictor_labels(model).items(), "oDs", strict=False):
        marker_size = 6 if name == "model" else 4
        z_order = 3 if name == "model" else 2
        axes.plot(
            errors[name], rows, marker, color=COLOURS[name], ms=marker_size, zorder=z_order, label=label
        )
    axes.set_yticks(rows, row_labels, fontsize=8)
    axes.set(xscale="log", xlabel="NMSE", ylim=(len(row_labels) - 0.5, -0.5))
    format_log_axis(axes.xaxis)
    axes.grid(color="#e8e8e8")
    figure.legend(loc="outside upper right", ncols=3, frameon=False)
    return figure
