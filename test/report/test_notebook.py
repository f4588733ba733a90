"""Data sets and models in a notebook, and the errors in each channel's own unit."""

from pathlib import Path

import nbformat
import numpy as np
import pytest
from nbclient import NotebookClient
from toy_robots import write_arm_bag

import koopman_ros as kr
from koopman_ros.report.channel_errors import tabulate_channel_errors

NOTEBOOK_PATH = Path(__file__).parents[2] / "examples/forecasting.ipynb"


def test_example_notebook_shows_tables_and_figures():
    notebook = nbformat.read(NOTEBOOK_PATH, as_version=4)
    NotebookClient(
        notebook, startup_timeout=300, extra_arguments=["--HistoryManager.enabled=False"]
    ).execute()
    results = [cell.outputs[-1].data for cell in notebook.cells if cell.cell_type == "code"]
    rich_formats = [set(result) - {"text/plain"} for result in results]
    assert rich_formats == [{"text/html"}, {"image/png"}, {"text/html"}, {"image/png"}, {"image/png"}, set()]
    assert "validation NMSE" in results[2]["text/html"]


def test_dataset_plots_the_selected_channels_and_escapes_names():
    states = np.arange(20.0).reshape(10, 2)
    data = kr.Dataset.from_arrays(states, -states[:, 0], state_names=["<b>", "y"], input_names=["u"])
    lines = [axes.lines[0].get_ydata() for axes in data.plot(["u", "y"]).axes]
    np.testing.assert_equal(lines, [-states[:, 0], states[:, 1]])
    assert "&lt;b&gt;" in data._repr_html_()
    with pytest.raises(kr.KoopmanError, match="no channel matches 'z'"):
        data.plot("z")
    with pytest.raises(kr.KoopmanError, match="episode is 1"):
        data.plot(episode=1)


def test_channel_errors_are_in_the_units_of_the_message(tmp_path):
    data = kr.read(write_arm_bag(tmp_path / "bag"), ["*.position.hip", "*.velocity.hip", "!command"])
    model = kr.train(data, kind="linear", history=1)
    header, rows = tabulate_channel_errors(kr.evaluate(model, data, steps=1, stride=1), max_row_count=9)
    assert [row[1] for row in rows] == ["rad or m", "rad/s or m/s"]
    steps = np.diff(data.episodes[0].states, axis=0)
    hold_errors = [row[header.index("hold last")] for row in rows]
    assert hold_errors == pytest.approx(np.sqrt(np.mean(steps**2, axis=0)))
