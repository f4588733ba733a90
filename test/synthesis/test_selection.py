"""The choice of a model by its closed loop, and the refusal of logs and controllers that fail."""

from dataclasses import replace

import numpy as np
import pytest

import koopman_ros as kr
from koopman_ros.control.task import TrackingTask
from koopman_ros.control.trial import compute_errors
from koopman_ros.data.schema import ChannelSchema
from koopman_ros.plants.textbook import DEFINITIONS, TextbookPlant, simulate_dataset
from koopman_ros.synthesis.nonlinear.sparse_fitting import fit_sparse_model
from koopman_ros.synthesis.verification.closed_loop import (
    STALL_FAILURE,
    Performance,
    TrialSet,
    describe_failure,
)

DIVERGED = Performance(np.full(1, np.inf), np.inf, np.inf, 0.0, 0.0)
CONFIG = {"weights": {"x0": 1.0, "u*": 0.01}, "reference": {"x0": 0.5}, "horizon": 5}


def simulate_first_order_plant(compute_inputs, pole=0.9, noise=0.001):
    """Return logs of x' = pole x + 0.1 u[0], with u = compute_inputs(x, measurement, rng)."""
    rng = np.random.default_rng(0)
    state = rng.normal(size=(6, 1))
    measurements = []
    inputs = []
    for _ in range(150):
        measurements.append(state + noise * rng.normal(size=state.shape))
        inputs.append(compute_inputs(state, measurements[-1], rng))
        state = pole * state + 0.1 * inputs[-1][:, :1]
    return kr.Dataset.from_arrays(np.stack(measurements, 1), np.stack(inputs, 1), 0.1, screen=False)


def simulate_unstable_plant():
    return simulate_first_order_plant(lambda x, _, rng: rng.normal(size=(6, 1)) - 2 * x, pole=1.05)


@pytest.mark.parametrize(
    ("compute_inputs", "message"),
    [
        (lambda x, y, rng: -2 * y, "'u0' has no excitation.*feedback of the states.*koopman excite"),
        (lambda x, y, rng: -2 * x, "'u0' has no excitation.*feedback of the states"),
        (lambda x, y, rng: rng.normal(size=(6, 1)) * [1, -2], "'u0' has no excitation.*the other inputs"),
        (lambda x, y, rng: rng.normal(size=(6, 2)), "input u1 has no effect"),
    ],
    ids=["measurement_feedback", "state_feedback", "proportional_inputs", "unconnected_input"],
)
def test_logs_that_cannot_identify_an_input_are_refused_with_the_cause(compute_inputs, message):
    with pytest.raises(kr.KoopmanError, match=message):
        kr.train_controller(simulate_first_order_plant(compute_inputs), config=CONFIG)


def test_limits_that_cannot_stabilise_the_plant_are_refused():
    with pytest.raises(kr.KoopmanError, match=r"sparse model diverges.*linear model diverges.*'limits'"):
        kr.train_controller(simulate_unstable_plant(), config=CONFIG, limits={"u0": 0.001})


def test_named_model_with_wrong_input_sign_is_refused_unless_verification_is_disabled():
    data = simulate_unstable_plant()
    inverted_data = replace(
        data, episodes=[replace(episode, inputs=-episode.inputs) for episode in data.episodes]
    )
    model = fit_sparse_model(inverted_data, np.zeros(1))
    with pytest.raises(kr.KoopmanError, match="diverges"):
        kr.train_controller(data, model=model, config=CONFIG)
    assert kr.train_controller(data, model=model, config=CONFIG, verify=False).kind == "mpc"


def test_loop_is_detuned_until_it_tolerates_the_delay():
    config = CONFIG | {"weights": {"x0": 1.0, "u0": 1e-6}, "limits": {"u0": 50.0}, "candidates": ["linear"]}
    controller = kr.train_controller(simulate_unstable_plant(), config=config, delay=1)
    assert controller.info["scores"]["delay_margin"] >= 1
    assert "delay" in controller.info["trials"][1]["failure"]
    state = 0.0
    delayed_command = 0.0
    for _ in range(200):
        command = controller.command([state])[0]
        state = 1.05 * state + 0.1 * delayed_command
        delayed_command = command
    assert state == pytest.approx(0.5, abs=0.01)


def test_estimator_is_slowed_if_rate_weights_do_not_make_the_loop_tolerate_the_delay():
    data = simulate_dataset("quadrotor", episode_count=10, noise=0.001)
    config = DEFINITIONS["quadrotor"].task | {"candidates": ["linear"], "model": {"history": 20}}
    controller = kr.train_controller(data, "lqr", config=config)
    assert controller.lift.offset_gain < 0.1
    assert any("'offset_gain' was reduced" in note for note in controller.info["notes"])


def test_placeholder_reference_is_not_tried():
    data = simulate_first_order_plant(lambda x, _, rng: rng.uniform(1, 3, (6, 1)))
    config = CONFIG | {"reference": {"x0": 0.0}, "candidates": ["linear"], "delay": 0}
    for waits_for_reference in (False, True):
        notes = kr.train_controller(data, config=config, wait_for_reference=waits_for_reference).info["notes"]
        assert any("stopped short" in note for note in notes) != waits_for_reference


def test_states_are_confined_to_logged_range_if_trials_diverge_beyond_it(monkeypatch):
    data = simulate_unstable_plant()
    max_state = max(episode.states.max() for episode in data.episodes)
    evaluate_controller = TrialSet.evaluate_controller

    def diverge_unless_confined(trials, controller, *arguments, is_idle=False, **options):
        if not is_idle and controller.region.bounds[1, 0] > max_state:
            return DIVERGED
        return evaluate_controller(trials, controller, *arguments, is_idle=is_idle, **options)

    monkeypatch.setattr(TrialSet, "evaluate_controller", diverge_unless_confined)
    controller = kr.train_controller(data, config=CONFIG, candidates=["sparse"], delay=0)
    assert [row["failure"] for row in controller.info["trials"]] == ["", "diverges", ""]
    assert controller.region.bounds[1, 0] == max_state
    assert any("logged range" in note for note in controller.info["notes"])


@pytest.mark.parametrize(("stall_fraction", "expected"), [(0.3, ""), (0.8, STALL_FAILURE)])
def test_stalled_loop_is_judged_by_its_progress_if_no_control_diverges(stall_fraction, expected):
    assert describe_failure(Performance(np.ones(1), 1.0, 1.0, 0.0, stall_fraction), DIVERGED) == expected


def test_cart_pole_swings_up_from_logs_whose_steadiest_row_is_hanging():
    rng = np.random.default_rng(0)
    states = np.empty((10, 300, 4))
    inputs = np.repeat(rng.uniform(-12, 12, (10, 30, 1)), 10, axis=1)
    for episode_states, episode_inputs in zip(states, inputs, strict=True):
        plant = TextbookPlant("cart_pole", [0, rng.uniform(2, 4), 0, 0], 0.001, rng)
        for measurement, command in zip(episode_states, episode_inputs, strict=True):
            measurement[:] = plant.measure()
            command -= 2 * (measurement[0] + measurement[2])
            plant.step(command)
    data = kr.Dataset.from_arrays(states, inputs, 0.02)
    weights = {"x0": 1.0, "x1": 1.0, "x2": 0.01, "x3": 0.01, "u0": 0.001}
    config = {"reference": {"x0": 0.0, "x1": 0.0}, "weights": weights, "angles": ["x1"]}
    controller = kr.train_controller(data, config=config, candidates=["sparse"], verify=False)
    plant = TextbookPlant("cart_pole", [0, np.pi, 0, 0])
    for _ in range(400):
        plant.step(controller.command(plant.measure()))
    assert plant.state[0] == pytest.approx(0, abs=0.02)
    assert np.cos(plant.state[1]) > 0.999


def test_negated_quaternion_has_no_tracking_error():
    names = ["position", "x", "y", "z", "w"]
    schema = ChannelSchema(0.1, names, ["u"], quaternion_names=[names[1:]])
    task = TrackingTask(np.eye(5), *np.ones((3, 1)), np.zeros((2, 5)), np.array([0, 3, 4]), np.zeros(3))
    sensors = np.array([[-1, 0, 0, 0.6, 0.8], [-1, 0, 0, -0.6, -0.8], [2, 0, 0, 0, -1]])
    errors = compute_errors(task, sensors, np.array([2, 0.6, 0.8]), np.zeros(5), schema)
    np.testing.assert_allclose(errors, [[-3, 0, 0, 0, 0], [-3, 0, 0, 0, 0], [0, 0, 0, -0.6, 0.2]])


def test_pendulum_gets_the_nonlinear_model_and_a_summary_beside_no_control():
    data = simulate_dataset("pendulum", episode_count=20, noise=0.001)
    controller = kr.train_controller(
        data, config=DEFINITIONS["pendulum"].task, horizon=25, candidates=["linear", "sparse"]
    )
    scores = controller.info["scores"]
    assert [row["model"] for row in controller.info["trials"]][:2] == ["no control", "linear"]
    assert scores["model"] == "sparse"
    assert scores["cost"] < 0.3 * scores["idle_cost"]
    assert scores["final_error"] < 0.01 < scores["idle_final_error"]
    plant = TextbookPlant("pendulum", [0.1, 0])
    for _ in range(150):
        plant.step(controller.command(plant.measure()))
    assert abs(plant.state[0]) == pytest.approx(np.pi, abs=0.01)
