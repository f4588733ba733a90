"""The design of LQR and MPC from logs: models, disturbances, cycles and invalid settings."""

import signal
from dataclasses import replace

import numpy as np
import pytest
from linear_plants import (
    PERIOD,
    PERIODIC_CONFIG,
    WEIGHTS,
    A,
    create_linear_dataset,
    create_periodic_dataset,
    design_controller,
    step_periodic_plant,
    train_linear_model,
)

import koopman_ros as kr
from koopman_ros.models.lifted_dynamics import LiftedDynamics
from koopman_ros.models.residual_mlp import DenseLayer, ResidualMlp


def create_linear_map(input_count, output_count):
    return ResidualMlp(np.ones((input_count, output_count)), np.zeros(output_count))


def create_nonlinear_map(input_count, output_count):
    hidden = [DenseLayer(np.ones((input_count, 4)), np.zeros(4))]
    return replace(
        create_linear_map(input_count, output_count), hidden=hidden, readout=np.ones((4, output_count))
    )


def test_nonlinear_model_is_rejected_by_lqr_with_training_hint():
    model = train_linear_model()
    lifted = LiftedDynamics(
        encoder=create_linear_map(8, 3),
        input_network=create_linear_map(2, 3),
        decoder=create_linear_map(3, 3),
        complex_poles=np.empty((0, 2)),
        real_poles=np.full(3, 0.5),
        history=2,
        input_window=1,
    )
    cases = [
        ("neural", replace(model.dynamics, step=create_nonlinear_map(5, 3)), "neural model is not linear"),
        ("koopman", replace(lifted, input_network=create_nonlinear_map(2, 3)), "lifts its inputs"),
        (
            "koopman",
            replace(lifted, input_network=create_linear_map(4, 3), input_window=2),
            "lifts its inputs",
        ),
        ("koopman", replace(lifted, decoder=create_nonlinear_map(3, 3)), "nonlinear decoder"),
    ]
    for kind, dynamics, message in cases:
        nonlinear_model = replace(model, kind=kind, dynamics=dynamics)
        with pytest.raises(kr.KoopmanError, match=f"{message}.*--for-control"):
            kr.train_controller(create_linear_dataset(), "lqr", nonlinear_model, weights=WEIGHTS)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"weights": {"x0": 1.0}}, "the cost of u0, u1 is zero"),
        ({"weights": {"x0": 1.0, "u*": 1.0}, "reference": {"x1": 0.0}}, "x1 has a reference but no weight"),
        ({"reference": {"x9": 0.0}}, "'x9' in 'reference'"),
        ({"rate_limits": {"x0": 1.0}}, "'x0' in 'rate_limits'"),
        ({"limits": {"x0": (1.0, -1.0)}}, "low < high"),
        ({"limits": {"x0": 1.0}, "kind": "lqr"}, "use --kind mpc"),
        ({"sensors": ["x0"], "weights": {"x0": 1.0, "u*": 1.0}}, "the model reads x1, x2"),
        ({"cycle": True}, "omit --model"),
    ],
)
def test_invalid_settings_are_rejected(settings, message):
    with pytest.raises(kr.KoopmanError, match=message):
        design_controller(**settings)


def test_fitted_model_preserves_unstable_mode():
    config = {"weights": WEIGHTS, "model": {"kind": "linear"}}
    controller = kr.train_controller(create_linear_dataset(), "lqr", config=config)
    expected_radius = np.abs(np.linalg.eigvals(A)).max()
    assert expected_radius > 1.01
    assert np.abs(np.linalg.eigvals(controller.lift.A[0])).max() == pytest.approx(expected_radius, abs=1e-6)


def step_cart(position, speed, force):
    return position + 0.1 * speed, 0.9 * speed + 0.1 * force


@pytest.mark.parametrize("sensors", [None, ["position"]])
def test_cart_tracks_position_outside_logged_range(sensors):
    rng = np.random.default_rng(0)
    forces = rng.normal(size=(8, 600, 1)) + rng.normal(0, 0.3, (8, 1, 1))
    states = np.zeros((8, 600, 2))
    for k in range(599):
        states[:, k + 1] = np.transpose(step_cart(*states[:, k].T, forces[:, k, 0]))
    data = kr.Dataset.from_arrays(states, forces, 0.1, ["position", "speed"], ["force"])
    config = {"weights": {"position": 1.0, "force": 0.1}, "reference": {"position": 60.0}, "sensors": sensors}
    controller = kr.train_controller(data, config=config | {"model": {"kind": "linear"}}, verify=False)
    state = (55.0, 0.0)
    positions = []
    for _ in range(300):
        force = controller.command(state[: len(controller.sensor_names)])[0]
        state = step_cart(*state, force - 0.5)
        positions.append(state[0])
    assert positions[-1] == pytest.approx(60, abs=1e-3)
    assert max(positions) < 60.5


def simulate_delayed_plant(seed, compute_input):
    """Return rows of [y, flow, u, wind]. u acts one sample later than wind, so rejection needs a forecast."""
    rng = np.random.default_rng(seed)
    y = 0.0
    flow = 0.0
    rows = []
    for wind in np.sin(0.5 * np.arange(400) + rng.uniform(0, 6)) + 0.02 * rng.normal(size=400):
        u = compute_input(np.array([y, flow, wind]), rng)
        rows.append([y, flow, u, wind])
        y = 0.8 * y + flow + wind
        flow = u
    return np.array(rows)


def test_disturbance_forecast_enables_feedforward_rejection():
    rows = np.array([simulate_delayed_plant(seed, lambda _, rng: rng.normal()) for seed in range(6)])
    data = kr.Dataset.from_arrays(rows[..., :2], rows[..., 2:], 0.1, ["y", "flow"], ["u", "wind"])
    data = data.replace_schema(disturbance_names=["wind"])
    config = {"weights": {"y": 1.0, "u": 1e-4}, "model": {"kind": "linear", "history": 1}}

    def compute_output_std(lag_count):
        controller = kr.train_controller(data, "lqr", config=config, disturbance_history=lag_count)
        response = simulate_delayed_plant(9, lambda measurement, _: controller.command(measurement)[0])
        return response[50:, 0].std()

    assert compute_output_std(8) < 0.06
    assert compute_output_std(1) > 0.25


@pytest.fixture(scope="module")
def periodic_controller():
    data = create_periodic_dataset((PERIOD,) * 9 + (27,))
    return kr.train_controller(data, config=PERIODIC_CONFIG, safe_command="zero")


def test_cycle_and_periodic_model_are_identified_from_unknown_phases(periodic_controller):
    assert periodic_controller.info["scores"]["period"] == PERIOD
    assert "9 of 10" in periodic_controller.info["notes"][0]
    angles = 2 * np.pi * np.arange(PERIOD) / PERIOD
    orbit = periodic_controller.lift.cycle.evaluate(np.array([1.2]))
    np.testing.assert_allclose(orbit[:, 2], np.cos(angles), atol=0.03)
    assert orbit[:, 1].mean() == pytest.approx(1.2)
    np.testing.assert_allclose(periodic_controller.lift.B[:, 1, 1], 0.1 + 0.08 * np.sin(angles), atol=0.04)


def simulate_mean_speed(controller, drag=0.0):
    """Return the mean speed of the periodic plant in the last of 30 cycles."""
    controller.reset()
    state = np.zeros(2)
    speeds = []
    for _ in range(30 * PERIOD):
        phase = controller.phase
        state = step_periodic_plant(phase, state, controller.command(state)) - [0, drag]
        speeds.append(state[1])
    return np.mean(speeds[-PERIOD:])


def test_cycle_reference_is_tracked_and_clipped_to_logged_range(periodic_controller, tmp_path):
    periodic_controller.save(tmp_path / "controller")
    controller = kr.load_controller(tmp_path / "controller")
    max_speed = controller.lift.reference_range[1, 0]
    assert max_speed < 2
    for reference, expected in ((0.4, 0.4), (1.5, 1.5), (50.0, max_speed)):
        controller.track([reference])
        assert simulate_mean_speed(controller) == pytest.approx(expected, abs=0.01)


def test_offset_gain_rejects_constant_drag_on_cycle(periodic_controller):
    integral_controller = kr.train_controller(
        create_periodic_dataset(), config=PERIODIC_CONFIG, offset_gain=0.02
    )
    assert abs(simulate_mean_speed(integral_controller, drag=0.1) - 1) < 0.002
    assert abs(simulate_mean_speed(periodic_controller, drag=0.1) - 1) > 0.05


def test_phase_advances_on_skipped_and_invalid_samples(periodic_controller):
    periodic_controller.reset()
    periodic_controller.skip_sample([0.0, 1.0])
    periodic_controller.command([np.nan, 1.0])
    assert periodic_controller.failure
    assert periodic_controller.phase == (periodic_controller.lift.initial_phase + 2) % PERIOD


def test_logs_without_valid_cycle_are_rejected():
    data = create_periodic_dataset()
    rng = np.random.default_rng(0)
    episodes_by_message = {
        "no cycle": [
            replace(episode, inputs=rng.normal(size=episode.inputs.shape)) for episode in data.episodes
        ],
        "drift.*oar": [
            replace(episode, states=episode.states + np.outer(episode.time, [10, 0]))
            for episode in data.episodes
        ],
        "fault": [replace(episode, info={"fault": "fell"}) for episode in data.episodes],
        "must each vary": data.episodes[:1],
    }
    for message, episodes in episodes_by_message.items():
        with pytest.raises(kr.KoopmanError, match=message):
            kr.train_controller(replace(data, episodes=episodes), config=PERIODIC_CONFIG)
    with pytest.raises(kr.KoopmanError, match="needs a built-in plant"):
        kr.train_controller(data, config=PERIODIC_CONFIG, practice={"rounds": 1})


def test_constant_input_is_rejected_even_with_limits():
    data = create_linear_dataset()
    episodes = [replace(episode, inputs=episode.inputs * [1, 0]) for episode in data.episodes]
    with pytest.raises(kr.KoopmanError, match="'u1' is constant"):
        kr.train_controller(replace(data, episodes=episodes), weights=WEIGHTS, limits={"u*": 1.0})


def test_sigint_during_model_training_aborts_design():
    def raise_sigint(progress):
        if progress.stage != "done":
            signal.raise_signal(signal.SIGINT)

    config = {
        "weights": PERIODIC_CONFIG["weights"],
        "model": {"kind": "koopman", "steps": 50},
        "verify": False,
    }
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            kr.train_controller(create_periodic_dataset(), config=config, progress=raise_sigint)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
