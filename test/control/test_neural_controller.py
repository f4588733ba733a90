"""The neural control law, and the limits, fallback and file format that every controller shares."""

import subprocess
import sys

import numpy as np
import pytest
from linear_plants import design_controller
from toy_control import create_building_controller, create_random_policy, create_test_wiring

import koopman_ros as kr
from koopman_ros.control.base import FORMAT_VERSION
from koopman_ros.control.neural import NeuralController, build_filter_bank
from koopman_ros.io.container import read_container, write_container

MEASUREMENTS = np.random.default_rng(1).normal(size=(50, 2))


def create_controller(safe_command="zero"):
    wiring = create_test_wiring(0.1, ["x", "v"], ["a", "b"], [-1, 0.5], [2, 3], [0, 1], safe_command)
    return NeuralController(wiring, create_random_policy(2, 2), {"notes": ["untrained"]})


def compute_commands(controller, measurements):
    controller.reset()
    return np.array([controller.command(measurement) for measurement in measurements])


def test_filters_are_orthonormal_and_zero_time_constant_is_a_delay():
    transition = build_filter_bank([[0, 0, 2, 7, 7]])
    responses = [np.eye(6)[0]]
    for _ in range(400):
        responses.append(np.append(0, transition @ responses[-1]))
    np.testing.assert_allclose(np.transpose(responses) @ responses, np.eye(6), atol=1e-12)
    np.testing.assert_equal(np.array(responses)[:3, :3], np.eye(3))


def test_commands_are_clipped_to_limits():
    commands = compute_commands(create_controller(), 1e3 * MEASUREMENTS)
    np.testing.assert_equal([commands.min(axis=0), commands.max(axis=0)], [[-1, 0.5], [2, 3]])


def test_control_law_is_odd():
    controller = create_building_controller()
    measurements = np.tile(MEASUREMENTS, 5)
    commands = compute_commands(controller, measurements)
    assert commands.all()
    np.testing.assert_equal(compute_commands(controller, -measurements), -commands)


@pytest.mark.parametrize("invalid_value", [np.nan, np.inf, 1e300])
@pytest.mark.parametrize("safe_command", ["zero", "hold"])
def test_invalid_measurement_triggers_safe_command_once(safe_command, invalid_value):
    controller = create_controller(safe_command)
    last_command = compute_commands(controller, MEASUREMENTS)[-1]
    expected = last_command if safe_command == "hold" else [0, 0]
    np.testing.assert_equal(controller.command([invalid_value, 0]), expected)
    assert "not finite" in controller.failure
    controller.command([1, 0])
    assert not controller.failure


def test_measurement_with_wrong_shape_is_rejected():
    with pytest.raises(kr.KoopmanError, match=r"expected \(2,\)"):
        create_controller().command([1, 2, 3])


def test_saved_controller_round_trips(tmp_path):
    controller = create_controller("hold")
    controller.save(tmp_path / "controller")
    loaded = kr.load_controller(tmp_path / "controller")
    assert loaded.wiring == controller.wiring
    assert loaded.info == controller.info
    np.testing.assert_equal(
        compute_commands(loaded, MEASUREMENTS), compute_commands(controller, MEASUREMENTS)
    )


def test_loading_built_in_kinds_imports_neither_torch_nor_synthesis(tmp_path):
    create_controller().save(tmp_path / "neural")
    for kind in ("lqr", "mpc"):
        design_controller(kind).save(tmp_path / kind)
    script = """
import sys
import koopman_ros as kr

for kind in ("neural", "lqr", "mpc"):
    assert kr.load_controller(kind).kind == kind
assert not {"torch", "koopman_ros.synthesis"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_invalid_files_are_rejected(tmp_path):
    valid_path = tmp_path / "controller"
    create_controller().save(valid_path)
    with pytest.raises(kr.KoopmanError, match="already exists"):
        create_controller().save(valid_path)
    with pytest.raises(kr.KoopmanError, match="contains a controller"):
        kr.load(valid_path)
    description, arrays = read_container(valid_path, "controller", FORMAT_VERSION)
    write_container(tmp_path / "unknown_kind", "controller", 1, description | {"kind": "fuzzy"}, arrays)
    (tmp_path / "corrupt").write_bytes(valid_path.read_bytes()[:-1] + b"\x01")
    messages = {"unknown_kind": "upgrade", "corrupt": "damaged", "missing": "no controller file"}
    for file_name, message in messages.items():
        with pytest.raises(kr.KoopmanError, match=message):
            kr.load_controller(tmp_path / file_name)
