"""An LQR controller's C file against the controller itself, in closed loop."""

import ctypes
import re
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from toy_control import A, B, create_building_controller, create_oscillator_dataset
from typer.testing import CliRunner

import koopman_ros as kr
from koopman_ros.cli.main import app
from koopman_ros.control.c_export import export_controller


def design_controller(is_anchored, safe_command="zero"):
    data = create_oscillator_dataset()
    name = data.state_names[0]
    if is_anchored:
        data = replace(data.replace_schema(angle_names=[name]), needs_screening=False)
    config = {
        "safe_command": safe_command,
        "model": {"kind": "linear", "history": 3},
        "limits": {"force": [-1, 1]},
        "rate_limits": {"force": 4},
    }
    return kr.train_controller(
        data, kind="lqr", reference={name: 0.5}, weights={name: 1.0, "force": 0.01}, config=config
    )


@pytest.mark.parametrize("is_anchored", [False, True])
def test_c_file_gives_the_same_commands_and_the_safe_command_on_nan(is_anchored, tmp_path):
    controller = design_controller(is_anchored)
    controller.save(tmp_path / "lqr.safetensors")
    result = CliRunner().invoke(
        app, ["export", str(tmp_path / "lqr.safetensors"), "--out", str(tmp_path / "lqr.c")]
    )
    assert result.exit_code == 0, result.exception
    subprocess.run(
        ["cc", "-std=c99", "-shared", "-fPIC", "lqr.c", "-o", "lqr.so", "-lm"], cwd=tmp_path, check=True
    )
    library = ctypes.CDLL(str(tmp_path / "lqr.so"))
    memory = np.empty(int(re.search(r"LQR_MEMORY_SIZE (\d+)", (tmp_path / "lqr.c").read_text())[1]))
    command = controller.last_command.copy()
    library.lqr_reset(memory.ctypes, command.ctypes)

    rng = np.random.default_rng(0)
    state = np.array([2.0, 0.0])
    commands = []
    for step in range(120):
        reference = np.array([0.5 if step < 60 else -0.3])
        wind = 0.1 * rng.normal()
        measurement = np.append(state, np.nan if step == 40 else wind)
        controller.track(reference)
        status = library.lqr_command(memory.ctypes, measurement.ctypes, reference.ctypes, command.ctypes)
        np.testing.assert_allclose(command, controller.command(measurement), atol=1e-6)
        assert status == (step == 40)
        # Only one command is applied. Out of the loop, a controller may amplify its own rounding error.
        controller.last_command = command.copy()
        state = A @ state + B * (command[0] + wind + 0.2)
        commands.append(command[0])
    assert np.abs(commands).max() == 1
    assert state[0] == pytest.approx(-0.3, abs=0.1)


def test_other_controllers_and_an_undefined_safe_command_are_refused(tmp_path):
    with pytest.raises(kr.KoopmanError, match="--kind lqr"):
        export_controller(create_building_controller(), tmp_path / "neural.c")
    with pytest.raises(kr.KoopmanError, match="safe command"):
        export_controller(design_controller(False, "auto"), tmp_path / "lqr.c")
    assert not list(tmp_path.iterdir())
