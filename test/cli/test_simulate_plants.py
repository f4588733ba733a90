"""`koopman simulate msd` and `koopman simulate structure`."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

from koopman_ros.cli.main import app
from koopman_ros.errors import KoopmanError
from koopman_ros.plants import load_config, msd


def run_simulate(*arguments):
    return CliRunner().invoke(app, ["simulate", *map(str, arguments)], catch_exceptions=False).stdout


def test_msd_options_override_the_settings():
    output = run_simulate("msd", "--masses", 8, "--signal", "chirp", "--duration", 20, "--seed", 3, "--json")
    config = load_config("msd", {"masses": 8, "sweep": {"signals": ["chirp"], "duration": 20}})
    assert json.loads(output) == msd.simulate(config, 3).figures


def test_step_response_of_one_storey_peaks_at_twice_the_static_drift(tmp_path):
    np.savetxt(tmp_path / "step.txt", np.full(101, 100.0))
    (tmp_path / "one.yaml").write_text("storeys: 1\nmodal_damping: [0]\n")
    record_options = ["--record", tmp_path / "step.txt", "--units", "gal", "--dt", 0.01]
    options = ["--controller", "bare", "--linear", "--config", tmp_path / "one.yaml", "--json"]
    figures = json.loads(run_simulate("structure", *record_options, *options))
    assert figures["peak_drift"] == pytest.approx(2 * 200 / 2.25e5, rel=1e-4)
    assert figures["peak_roof_acceleration"] == pytest.approx(2, rel=1e-4)
    assert figures["peak_stroke"] == figures["peak_force"] == figures["peak_voltage"] == 0


def test_structure_defaults_to_lqr_under_a_synthetic_motion():
    assert run_simulate("structure") == run_simulate("structure", "--controller", "lqr", "--duration", 30)
    weak, strong = (
        json.loads(run_simulate("structure", "--linear", "--peak", peak, "--json")) for peak in (0.01, 0.02)
    )
    assert strong["cost"] == pytest.approx(4 * weak["cost"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["structure", "--controller", "lqg"], "lqr"),
        (["structure", "--units", "g"], "--record"),
        (["structure", "--record", "absent.AT2"], "No such file"),
        (["structure", "--duration", "nan"], "give a duration"),
        (["msd", "--signal", "ramp"], "staircase"),
        (["msd", "--masses", 0], "masses"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    with pytest.raises(KoopmanError, match=message):
        run_simulate(*arguments)
