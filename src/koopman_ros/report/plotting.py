"""The colours, layout and labels that the report's figures share."""

import io
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator

from koopman_ros.models.model import Model

COLOURS = {"truth": "#222222", "model": "#d1495b", "linear": "#2e86ab", "hold": "#9a9a9a"}
FIGURE_WIDTH = 9  # [in]


class NotebookFigure(Figure):
    """A figure that a notebook displays without pyplot."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()


class Subplots(NamedTuple):
    """A figure and its axes, in row-major order."""

    figure: Figure
    panels: list[Axes]


def create_subplots(
    height: float, row_count: int = 1, column_count: int = 1, sharex: bool = False, sharey: bool = False
) -> Subplots:
    """Create a figure that is `height` inches high, with a grid of axes in the report's style."""
    figure = NotebookFigure(figsize=(FIGURE_WIDTH, height), layout="constrained")
    panels = list(figure.subplots(row_count, column_count, squeeze=False, sharex=sharex, sharey=sharey).flat)
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    return Subplots(figure, panels)


def format_log_axis(axis: Axis) -> None:
    """Label a logarithmic axis in decimal notation, with more ticks if it spans few decades."""
    low, high = sorted(axis.get_view_interval())
    if 0 < low < high < 30 * low:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)) if high > 4 * low else MaxNLocator(5))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter("")


def format_label(name: str, max_length: int = 44) -> str:
    """Return `name` with only printable characters, truncated on the left, and with mathtext escaped."""
    label = "".join(character if character.isprintable() else " " for character in name)
    if len(label) > max_length:
        label = "…" + label[1 - max_length :]
    return label.replace("$", r"\$")


def format_state_labels(model: Model) -> list[str]:
    """Return a label for each state, without the namespace if all states share one."""
    namespace = model.state_names[0].rpartition("/")[0] + "/"
    is_shared = namespace[0] == "/" and all(name.startswith(namespace) for name in model.state_names)
    return [format_label(name.removeprefix(namespace) if is_shared else name) for name in model.state_names]
