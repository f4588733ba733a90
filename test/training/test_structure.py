"""Angles, poses and observables: finding them, and every interface of a model that has them."""

from functools import cache

import numpy as np
import pytest
from scipy.signal import lfilter
from structured_plants import (
    DRIVE_DT,
    create_drive_dataset,
    create_pendulum_dataset,
    record_drive,
    simulate_drive,
)
from textbook_plants import simulate_cart_pole, simulate_unforced_plant
from toy_systems import create_dataset, sample_held_inputs, simulate_duffing, simulate_system

import koopman_ros as kr
from koopman_ros.control.model_lift import check_model_is_linear
from koopman_ros.models.adaptation import OnlineAdapter
from koopman_ros.models.dynamics import Dynamics
from koopman_ros.models.rollout import forecast_states
from koopman_ros.plants.textbook import simulate_dataset
from koopman_ros.serving.forecaster import Forecaster
from koopman_ros.training.core.normalization import fit_normalizer
from koopman_ros.training.core.settings import TrainSettings
from koopman_ros.training.core.splitting import split_dataset
from koopman_ros.training.structure.detection import find_structure

HEADING_NAMES = {
    "unnamed": "x2",
    "no velocities": "yaw",
    "wrapped compass": "course",
    "world velocity": "yaw",
    "quaternion": "pose.orientation.w",
}


def detect_structure(data):
    split = split_dataset(data, 0.15, 50, None)
    return find_structure(
        TrainSettings(), data.schema, split, fit_normalizer(data, split.training, "equal").normalizer, True
    )


@cache
def train_drive_model(form):
    """Return a linear model of the drive, whose pose is given because that kind detects none."""
    data = create_drive_dataset(form)
    return kr.train(data, "linear", pose={"position": data.state_names[:2], "heading": HEADING_NAMES[form]})


def create_drive_windows(form, offset=(0, 0, 0)):
    """Return histories, inputs and futures of new episodes, rotated and moved by `offset` (x, y, heading)."""
    states, commands = simulate_drive(seed=1, row_count=120)
    positions = (states[..., :2] @ [1, 1j]) * np.exp(1j * offset[2]) + complex(*offset[:2])
    states[..., :3] = np.stack([positions.real, positions.imag, states[..., 2] + offset[2]], axis=-1)
    columns, _ = record_drive(form, states)
    return columns[:, :70], commands[:, :-1], columns[:, 70:]


@pytest.mark.parametrize("form", HEADING_NAMES)
def test_a_pose_is_found_in_every_form_and_its_coordinates_are_invertible(form):
    data = create_drive_dataset(form)
    structure = detect_structure(data)
    assert structure.to_settings(data.state_names)["pose"] == {
        "position": data.state_names[:2],
        "heading": HEADING_NAMES[form],
    }

    history, _, future = create_drive_windows(form, (100, -50, 2))
    coordinates = structure.coordinates
    features = coordinates.compute_features(np.concatenate([history, future], axis=1))[:, -50:]
    errors = coordinates.restore_states(features, history[:, -1]) - future
    if form == "wrapped compass":
        errors[..., 2] = np.sin(np.radians(errors[..., 2]))
    if form == "quaternion":  # either sign is the same rotation
        errors[..., 2:6] = 1 - np.abs(((errors + future) * future)[..., 2:6].sum(axis=-1, keepdims=True))
    assert np.abs(errors).max() < 0.01


@pytest.mark.parametrize("form", HEADING_NAMES)
def test_a_forecast_moves_and_turns_with_the_robot(form):
    model = train_drive_model(form)
    distances = []
    for offset in [(0, 0, 0), (100, -50, 2)]:
        history, inputs, future = create_drive_windows(form, offset)
        distances.append(np.linalg.norm((model.forecast(history, inputs) - future)[..., :2], axis=-1))
    np.testing.assert_allclose(*distances, atol=1e-8)
    assert distances[0][:, -1].mean() < 0.1  # of a path of about 1 m


@pytest.mark.parametrize("form", ["wrapped compass", "quaternion"])
def test_all_implementations_of_a_pose_forecast_agree(form, tmp_path):
    model = train_drive_model(form)
    history, inputs, _ = create_drive_windows(form, (100, -50, 2))
    states = history[:, -model.history :]
    inputs = inputs[:, -(model.history + 49) :]
    expected = forecast_states(model.dynamics, model.normalizer, states, inputs)
    model.save(tmp_path / "model.safetensors")

    np.testing.assert_allclose(
        kr.load(tmp_path / "model.safetensors").forecast(states, inputs), expected, atol=1e-8
    )
    padded_states = np.repeat(states[:, -1:], model.history, axis=1)
    padded_inputs = inputs[:, np.arange(model.history + 49).clip(model.history - 1)]
    np.testing.assert_allclose(
        model.forecast(states[:, -1:], inputs[:, -50:]),
        forecast_states(model.dynamics, model.normalizer, padded_states, padded_inputs),
        atol=1e-8,
    )


def test_jacobians_of_a_pose_model_match_finite_differences():
    dynamics = train_drive_model("unnamed").dynamics
    rng = np.random.default_rng(0)
    z = 0.3 * rng.normal(size=dynamics.order)
    inputs = rng.normal(size=(dynamics.history, 2))
    for actual, expected in zip(
        dynamics.compute_jacobians(z, inputs), Dynamics.compute_jacobians(dynamics, z, inputs), strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-6)
    np.testing.assert_allclose(
        dynamics.compute_decoder_jacobian(z), Dynamics.compute_decoder_jacobian(dynamics, z), atol=1e-6
    )
    with pytest.raises(kr.KoopmanError, match="pose=False"):
        train_drive_model("unnamed").A  # noqa: B018


def test_a_pose_model_is_fine_tuned_and_adapted_to_a_weaker_motor():
    model = train_drive_model("no velocities")
    states, commands = simulate_drive(seed=2)
    columns, names = record_drive("no velocities", states)
    data = kr.Dataset.from_arrays(columns, 1.5 * commands, model.dt, names)
    tuned = kr.fine_tune(model, data)
    adapter = OnlineAdapter(model)
    for start in range(0, 400 - adapter.window_row_count, adapter.stride):
        rows = slice(start, start + adapter.window_row_count)
        adapter.learn_window(columns[0, rows], 1.5 * commands[0, rows][:-1])

    initial_nmse = kr.evaluate(model, data).nmse
    assert kr.evaluate(tuned, data).nmse < 0.1 * initial_nmse
    assert kr.evaluate(adapter.model, data).nmse < 0.5 * initial_nmse


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_pendulum_that_goes_over_the_top_has_an_angle(is_wrapped):
    structure = detect_structure(create_pendulum_dataset(is_wrapped=is_wrapped))
    assert structure.to_settings(["x0", "x1"]) == {"angles": ["x0"], "pose": False}
    assert bool(len(structure.coordinates.recurrent_indices)) == is_wrapped


@pytest.mark.parametrize("seed", [1, 2])
def test_a_pendulum_with_its_angle_is_a_markov_state(seed):
    model = kr.train(simulate_dataset("pendulum", seed), steps=2, width=8, depth=1)
    assert (model.history, len(model.settings["angles"])) == (1, 1)


def simulate_planar_spring():
    inputs = sample_held_inputs(np.random.default_rng(0), 6, 400, 2)

    def advance_state(x, u):
        velocity = x[:, 2:] + 0.1 * (5 * u - x[:, :2] - 0.3 * x[:, 2:])
        return np.hstack([x[:, :2] + 0.1 * velocity, velocity])

    states = simulate_system(advance_state, np.zeros((6, 4)), inputs)
    return kr.Dataset.from_arrays(states, inputs, 0.1, ["x", "y", "vx", "vy"])


def simulate_relaxation_oscillator():
    """Its velocity spans more than 2π, and its acceleration is a smooth function of that."""

    def advance_state(x, _):
        velocity = x[:, 1] + 0.1 * (2 * (1 - x[:, 0] ** 2) * x[:, 1] - x[:, 0])
        return np.column_stack([x[:, 0] + 0.1 * velocity, velocity])

    initial_states = np.random.default_rng(0).normal(size=(24, 2))
    return create_dataset(simulate_system(advance_state, initial_states, np.empty((24, 150, 0))))


@pytest.mark.parametrize(
    "create_data",
    [
        simulate_planar_spring,
        simulate_relaxation_oscillator,
        lambda: simulate_cart_pole(episode_count=4),
        lambda: simulate_unforced_plant("van_der_pol", episode_count=10),
        lambda: create_dataset(*(10 * part for part in simulate_duffing())),
        lambda: create_dataset(np.random.default_rng(0).normal(size=(4, 200, 6)).cumsum(axis=1)),
    ],
)
def test_no_structure_is_found_where_there_is_none(create_data):
    assert detect_structure(create_data()) is None


def test_a_model_with_an_angle_is_lifted_linear_and_periodic():
    data = create_pendulum_dataset()
    model = kr.train(data, "linear", angles=["x0"], history=1, horizon=5)
    inputs = np.zeros((5, 1))
    z = model.lift([[1.0, 0.0]], inputs)
    for v in model.lift_inputs(inputs, 5):
        z = model.A @ z + model.B @ v
    forecast = model.forecast([[1.0, 0.0]], inputs, 5)[-1]

    np.testing.assert_allclose(model.decode(z), forecast, atol=1e-9)
    np.testing.assert_allclose(
        model.forecast([[1 + 20 * np.pi, 0]], inputs, 5)[-1] - [20 * np.pi, 0], forecast, atol=1e-9
    )
    assert forecast[1] == pytest.approx(-1.59, abs=0.15)


@pytest.mark.parametrize("observables", [["a ** 2"], ["'a' * a"], ["polynomial(2)"]])
def test_edmd_finds_the_exact_koopman_operator_of_a_slow_manifold(observables):
    def advance_state(x, _):
        return np.column_stack([0.95 * x[:, 0], 0.5 * x[:, 1] + 0.4 * x[:, 0] ** 2])

    states = simulate_system(
        advance_state, np.random.default_rng(0).normal(size=(60, 2)), np.empty((60, 20, 0))
    )
    model = kr.train(
        kr.Dataset.from_arrays(states, None, 1, ["a", "b"]), "linear", observables=observables, history=1
    )

    np.testing.assert_allclose(model.forecast(states[:, :1], None, 19), states[:, 1:], atol=1e-5)
    for eigenvalue in (0.95, 0.5, 0.95**2):
        assert np.abs(np.linalg.eigvals(model.A) - eigenvalue).min() < 1e-5


def test_a_radial_dictionary_improves_on_the_plain_linear_model():
    data = create_dataset(*simulate_duffing())
    nmse = [
        kr.train(data, "linear", history=1, horizon=5, observables=entries).scores["nmse"]
        for entries in ([], ["radial(30)"])
    ]
    assert nmse[1] < 0.5 * nmse[0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"observables": ["sin(theta)"]}, "'theta' is not a state"),
        ({"observables": ["__import__('os')"]}, "not supported"),
        ({"observables": ["x0 +"]}, "is invalid"),
        ({"observables": ["log(x0)"]}, "not finite"),
        ({"observables": ["polynomial(999999999)"]}, "over 1000 functions"),
        ({"observables": ["radial(1)"]}, "out of range"),
        ({"angles": ["x2"]}, "not a state"),
        ({"pose": {"position": ["x0", "x0"]}}, "same state twice"),
    ],
)
def test_an_invalid_structure_is_refused_with_its_cause(settings, message):
    with pytest.raises(kr.KoopmanError, match=message):
        kr.train(create_dataset(*simulate_duffing()), "linear", **settings)


def create_wheeled_drive_log(seed):
    """Return the columns of `record_drive` without the speed, and a wheel's angle and a constant instead."""
    states, commands = simulate_drive(seed)
    wheel_angles = 10 * DRIVE_DT * states[..., 3:4].cumsum(axis=1)
    return np.concatenate([states[..., :3], wheel_angles, np.ones_like(wheel_angles)], axis=-1), commands


def test_a_pose_forecast_reads_neither_a_wheel_angle_nor_a_constant_as_a_velocity():
    data = kr.Dataset.from_arrays(*create_wheeled_drive_log(0), DRIVE_DT)
    model = kr.train(data, "linear", pose={"position": ["x0", "x1"], "heading": "x2"})
    columns, commands = create_wheeled_drive_log(1)
    states = columns[:, : model.history]
    inputs = commands[:, : model.history + 49]
    offset = np.array([5e5, 4e6, 0, 1e4, 1])
    expected = model.forecast(states, inputs) + offset

    np.testing.assert_allclose(model.forecast(states + offset, inputs), expected, rtol=0, atol=1e-5)
    np.testing.assert_allclose(
        forecast_states(model.dynamics, model.normalizer, states + offset, inputs),
        expected,
        rtol=0,
        atol=1e-5,
    )


@pytest.mark.parametrize("form", ["no velocities", "quaternion"])
def test_scores_and_intervals_do_not_depend_on_jumps_of_the_heading(form):
    states, commands = simulate_drive()
    columns, names = record_drive(form, states)
    if form == "quaternion":
        columns[..., 2:6] *= np.sign(columns[..., 5:6])
    else:
        columns[..., 2] %= 2 * np.pi
    data = kr.Dataset.from_arrays(columns, commands, DRIVE_DT, names)
    model = kr.train(data, "linear", pose={"position": names[:2], "heading": HEADING_NAMES[form]})
    history, inputs, _ = create_drive_windows(form)
    low, high = model.band(history, inputs)
    evaluation = kr.evaluate(model, data)

    assert model.scores["nmse"] < 0.03
    assert evaluation.nmse < 0.03
    assert 0.85 < evaluation.coverage.mean() < 0.99
    assert np.median((high - low)[:, -1, 2:6]) < 0.5


def test_validation_windows_have_the_row_that_increments_require():
    data = create_drive_dataset("no velocities", episode_count=60, row_count=20)
    pose = {"position": ["x", "y"], "heading": "yaw"}
    nmse = [kr.train(data, "linear", pose=pose, history=history).scores["nmse"] for history in (1, 2)]
    assert nmse[0] == pytest.approx(nmse[1], rel=0.1)


def test_a_pose_with_a_constant_heading_is_refused():
    states, commands = simulate_drive()
    states[..., 2] = 1.0
    data = kr.Dataset.from_arrays(states, commands, DRIVE_DT)
    with pytest.raises(kr.KoopmanError, match="'x2', which is constant"):
        kr.train(data, "linear", pose={"position": ["x0", "x1"], "heading": "x2"})


@pytest.mark.parametrize(("prefix", "amplitude"), [("", 0.5), ("ee_pos_", 1.5), ("/tcp.position.", 4)])
def test_an_end_effector_is_not_a_pose(prefix, amplitude):
    steps = np.repeat(np.random.default_rng(0).uniform(-amplitude, amplitude, (6, 20, 3)), 30, axis=1)
    commands = lfilter([0.03], [1, -0.97], steps, axis=1)
    joints = lfilter([0.04], [1, -1.6, 0.64], commands, axis=1) + np.array([0, 0.3, 0.8])
    reach = np.exp(1j * joints[..., 1:].cumsum(axis=-1)) @ [0.4, 0.3]
    position = np.stack(
        [reach.real * np.cos(joints[..., 0]), reach.real * np.sin(joints[..., 0]), reach.imag], -1
    )
    states = np.concatenate([joints, position, np.gradient(position, 0.02, axis=1)], axis=-1)
    names = ["q0", "q1", "q2", *(prefix + axis for axis in "xyz"), "vx", "vy", "vz"]
    structure = detect_structure(kr.Dataset.from_arrays(states, commands, 0.02, names))
    assert structure is None or structure.pose is None


def test_a_second_quaternion_that_turns_with_the_heading_is_integrated_too():
    states, commands = simulate_drive()
    columns, names = record_drive("quaternion", states)
    imu_columns = record_drive("quaternion", states + np.array([0, 0, 0.3, 0, 0]))[0][..., 2:6]
    imu_names = [f"imu.orientation.{axis}" for axis in "xyzw"]
    data = kr.Dataset.from_arrays(np.dstack([columns, imu_columns]), commands, DRIVE_DT, names + imu_names)
    model = kr.train(data, "linear", pose={"position": names[:2], "heading": HEADING_NAMES["quaternion"]})
    assert kr.evaluate(model, data).compute_channel_nmse()[-2:].max() < 0.01


def test_a_model_whose_observable_is_undefined_at_zero_is_served():
    states, inputs = simulate_duffing()
    model = kr.train(create_dataset(states + 100, inputs), "linear", observables=["log(x0)"], history=1)
    mapping = {name: f"joints.position.{name}" for name in model.state_names}
    mapping |= {name: f"command.position.{name}" for name in model.input_names}
    assert Forecaster(model, mapping=mapping).needs_plan


def test_a_linear_controller_refuses_a_pose_model_with_the_cause():
    with pytest.raises(kr.KoopmanError, match="has a pose, angles or observables"):
        check_model_is_linear(train_drive_model("unnamed"))
