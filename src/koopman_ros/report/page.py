"""The HTML report of a model on a dataset."""

import warnings
from collections.abc import Iterator

import matplotlib

from koopman_ros import __version__
from koopman_ros.data.dataset import Dataset
from koopman_ros.data.screening.pipeline import screen_dataset
from koopman_ros.io.files import PathLike, check_output_path, write_atomically
from koopman_ros.models.model import Model
from koopman_ros.report import error_figures, mode_figures
from koopman_ros.report.channel_errors import tabulate_channel_errors
from koopman_ros.report.figures import plot_forecasts
from koopman_ros.report.markup import render_document, render_element, render_figure, render_table
from koopman_ros.report.metrics import Evaluation, evaluate

MAX_TABLE_ROWS = 12  # of modes, and of warnings
MAX_CHANNEL_ROWS = 50

_VALIDATION_SCORE_KEYS = {"model": "nmse", "linear": "linear_nmse", "hold": "hold_nmse"}


def save_report(
    model: Model, data: Dataset, path: PathLike, steps: int | None = None, title: str = "Forecast report"
) -> Evaluation:
    """Write a self-contained HTML page with the forecasts, errors, spectrum and health of `model` on `data`.

    Args:
        model: A model that `train` or `load` returned.
        data: Episodes with the model's channels and sample period, preferably not used in training.
        path: The output file, which must not exist.
        steps: The forecast horizon, as for `evaluate`.
        title: The heading of the page.

    Returns:
        The scores that the page shows.

    Raises:
        KoopmanError: If `path` cannot be written, or `evaluate` raises.
    """
    check_output_path(path)
    model.check_data(data)
    data = screen_dataset(data)  # here, so that the figures show the same rows as the scores
    evaluation = evaluate(model, data, steps)
    with (
        matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "", "axes.titlesize": 10}),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser renders the text
        warnings.filterwarnings("ignore", "Data has no positive values")  # an error of exactly zero
        elements = [
            *_render_summary(evaluation, data),
            *_render_forecast_section(evaluation, data),
            *_render_error_section(evaluation),
            *_render_training_section(evaluation),
            *_render_spectrum_section(model),
            *_render_eigenfunction_section(model, data),
            *_render_health_section(evaluation, data),
            render_element("footer", f"Made by koopman_ros {__version__}."),
        ]
    with write_atomically(path) as temporary_path:
        # A title from a file name that is not UTF-8 contains surrogates, which are written as escapes.
        temporary_path.write_text(render_document(title, elements), "utf-8", errors="backslashreplace")
    return evaluation


def _render_summary(evaluation: Evaluation, data: Dataset) -> Iterator[str]:
    model = evaluation.model
    yield render_element(
        "p",
        f"A {model.kind} model of order {model.order}. States: {len(model.state_names)}. "
        f"Inputs: {len(model.input_names)}. Rows of history: {model.history}. Time step: {model.dt:g} s.",
    )
    header = [
        "NMSE",
        f"this data, {evaluation.steps} steps",
        f"validation, {model.scores.get('steps')} steps",
    ]
    rows = []
    for name, label in error_figures.get_predictor_labels(model).items():
        nmse = evaluation.compute_normalized_errors(name).mean()
        rows.append([label, nmse, model.scores.get(_VALIDATION_SCORE_KEYS[name], "")])
    yield render_table(header, rows)

    is_energy_weighted = model.settings.get("weighting") == "energy"
    divisor = "the channels' mean variance" if is_energy_weighted else "each channel's variance"
    yield render_element(
        "p",
        f"NMSE is the mean squared error, divided by {divisor} in training. This data gave "
        f"{evaluation.forecast_count} forecasts from {data.row_count * data.dt:.4g} s of log. Scores on rows "
        "that the model was trained on are optimistic.",
    )
    if evaluation.verdict:
        yield render_element("p", evaluation.verdict, "warning")
    if not evaluation.health["ok"]:
        yield render_element("p", f"Health: {evaluation.health['message']}.", "warning")


def _render_forecast_section(evaluation: Evaluation, data: Dataset) -> Iterator[str]:
    yield render_element("h2", "Forecasts")
    yield render_figure(
        plot_forecasts(evaluation.model, max(data.episodes, key=len), evaluation.steps),
        "Consecutive forecasts, given the logged inputs, where the longest episode has the largest variance.",
    )


def _render_error_section(evaluation: Evaluation) -> Iterator[str]:
    yield render_element("h2", "Error")
    yield render_figure(
        error_figures.plot_errors_by_step(evaluation),
        "Error and prediction interval coverage, by step ahead.",
    )
    yield render_figure(
        error_figures.plot_errors_by_channel(evaluation),
        "Error by channel, each divided by its own variance.",
    )
    yield render_table(*tabulate_channel_errors(evaluation, MAX_CHANNEL_ROWS))
    if evaluation.nmse_by_gait:
        yield render_figure(error_figures.plot_errors_by_gait(evaluation), "Error by gait.")


def _render_training_section(evaluation: Evaluation) -> Iterator[str]:
    model = evaluation.model
    unique_notes = dict.fromkeys(model.notes + evaluation.notes)
    yield render_element("h2", "Training")
    yield render_element("p", " ".join(unique_notes))
    if model.scores.get("curve"):
        yield render_figure(
            error_figures.plot_learning_curve(model),
            "The learning curve. The loss jumps where another candidate, or a longer round, begins.",
        )
    else:
        yield render_element("p", "This model was fitted in closed form, so there is no learning curve.")


def _render_spectrum_section(model: Model) -> Iterator[str]:
    modes = model.spectrum().modes
    yield render_element("h2", "Spectrum")
    yield render_element(
        "p",
        "A mode's contribution is the fraction of the forecasts' variance that it explains, beyond the modes "
        "before it. Its residual is the relative error of its eigenfunction on logged rows, after its time "
        "constant or period: near 0 for a true mode, and near 1 or above for a spurious one. A mode that is "
        "not verified serves the forecast, but the log does not confirm its frequency and damping.",
    )
    if model.dynamics.transition_matrix is None:
        yield render_element(
            "p", "This model has no constant A: these are the modes of a least-squares fit to its step."
        )
    yield render_figure(
        mode_figures.plot_eigenvalues(model),
        "Eigenvalues. A marker's size shows the contribution, and a cross a mode that is not verified.",
    )
    header = [
        f"mode, of {len(modes)}",
        "eigenvalue",
        "frequency [Hz]",
        "damping ratio",
        "contribution",
        "residual",
        "verified",
    ]
    rows = [
        [
            rank,
            _format_eigenvalue(mode.eigenvalue),
            mode.frequency,
            mode.damping,
            f"{mode.contribution:.1%}",
            mode.residual,
            "yes" if mode.is_verified else "no",
        ]
        for rank, mode in enumerate(modes[:MAX_TABLE_ROWS], 1)
    ]
    yield render_table(header, rows)
    yield render_figure(
        mode_figures.plot_mode_shapes(model),
        "The dominant mode shapes: each channel's amplitude, and its phase relative to the largest channel.",
    )


def _render_eigenfunction_section(model: Model, data: Dataset) -> Iterator[str]:
    yield render_element("h2", "Eigenfunctions")
    yield render_figure(
        mode_figures.plot_eigenfunction_trajectories(model, max(data.episodes, key=len)),
        "Along the part of the longest episode with the largest variance, scaled to unit variance.",
    )
    yield render_figure(
        mode_figures.plot_phase_plane(model, data),
        "Over the phase plane of the position with the largest variance.",
    )


def _render_health_section(evaluation: Evaluation, data: Dataset) -> Iterator[str]:
    health = evaluation.health
    yield render_element("h2", "Health")
    yield render_element("p", f"Verdict: {health['message']}.")
    if health["novelty"] is not None:
        yield render_figure(
            error_figures.plot_novelty_scores(evaluation.model, data),
            "The scores of the three out-of-distribution tests. Above the threshold, the predictor warns.",
        )
    if health["warnings"]:
        # As strings, so that the times are not rounded to four digits.
        rows = [
            [warning["episode"], str(warning["start"]), str(warning["end"]), warning["message"]]
            for warning in health["warnings"][:MAX_TABLE_ROWS]
        ]
        header = ["episode", "from [s]", "to [s]", f"warning ({len(rows)} of {len(health['warnings'])})"]
        yield render_table(header, rows)


def _format_eigenvalue(value: complex) -> str:
    return f"{value.real:.4f} ± {value.imag:.4f}i" if value.imag else f"{value.real:.4f}"
