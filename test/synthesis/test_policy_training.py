"""The emulated loop against the runtime controller and finite differences, and training against LQR."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.linalg import solve_discrete_are
from scipy.stats import kurtosis
from toy_control import A, B, create_oscillator_dataset, create_random_policy

import koopman_ros as kr
from koopman_ros.control.neural import NeuralController
from koopman_ros.models.residual_mlp import DenseLayer
from koopman_ros.plants import load_config
from koopman_ros.plants.structure import get_control_defaults
from koopman_ros.plants.structure.lqr import build_cost_output_matrix
from koopman_ros.plants.structure.plant import VALVE_CHANNEL, get_channel_names
from koopman_ros.synthesis.cost import build_cost
from koopman_ros.synthesis.neural.disturbances import MAX_AMPLITUDE_SCALE, augment_segment
from koopman_ros.synthesis.neural.rollout import EmulatedLoop
from koopman_ros.synthesis.settings import ControlSettings
from koopman_ros.synthesis.wiring import create_wiring

WEIGHTS = {"x": 1.0, "v": 0.5, "force": 0.3}
SHORT_TRAINING = {"updates": 150, "runs": 16, "window": 40, "lookahead": 20, "learning_rate": 0.02}
DATA = create_oscillator_dataset()
POLICY = create_random_policy(2, 1)


@pytest.fixture(scope="module")
def linear_model():
    return kr.train(DATA, kind="linear", history=1)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def nonlinear_model(linear_model, rng):
    def add_hidden_layers(network):
        input_count, output_count = network.weight.shape
        hidden = [DenseLayer(rng.normal(size=(size, 5)), rng.normal(size=5)) for size in (input_count, 5)]
        return replace(network, hidden=hidden, readout=0.01 * rng.normal(size=(5, output_count)))

    dynamics = linear_model.dynamics
    step = add_hidden_layers(dynamics.step)
    decoder = add_hidden_layers(dynamics.decoder)
    return replace(linear_model, dynamics=replace(dynamics, step=step, decoder=decoder))


@pytest.fixture
def wiring():
    """A wiring with one unmeasured state, and limits at which `POLICY` often saturates."""
    settings = ControlSettings(kind="neural", sensors=["v", "wind"], limits={"force": (-0.5, 0.8)})
    return create_wiring(DATA, settings)


@pytest.fixture
def loop(nonlinear_model, wiring):
    return EmulatedLoop(nonlinear_model, wiring, build_cost(WEIGHTS, ["x", "v"], ["force"]), np.float64)


@pytest.fixture
def wind(nonlinear_model, rng):
    """The disturbance (steps, 1, batch), drawn after the weights of `nonlinear_model`."""
    return rng.normal(size=(30, 1, 3))


def test_emulated_loop_matches_runtime_controller_and_model_forecast(nonlinear_model, wiring, loop, wind):
    rollout = loop.simulate(POLICY, loop.create_initial_state(POLICY, 3), wind, np.zeros((30, 2, 3)))
    controller = NeuralController(wiring, POLICY)
    measurements = np.column_stack([np.append(0, rollout.states[:-1, 1, 0]), wind[:, 0, 0]])
    forces = np.array([controller.command(measurement)[0] for measurement in measurements])
    assert {-0.5, 0.8} < set(forces)
    forecast = nonlinear_model.forecast(np.zeros((1, 2)), np.column_stack([forces, wind[:, 0, 0]]), 30)
    np.testing.assert_allclose(rollout.states[..., 0], forecast, atol=1e-4)
    expected_cost = 0.1 * np.sum(forecast**2 @ [1, 0.5] + 0.3 * forces**2)
    assert rollout.costs[0] == pytest.approx(expected_cost, rel=1e-4)


@pytest.mark.parametrize("window", [30, 12])
def test_adjoint_matches_finite_differences(loop, wind, window):
    rng = np.random.default_rng(1)
    cost_weights = np.array([1.0, 2.0, 0.5])
    noise = 0.1 * rng.normal(size=(30, 2, 3))

    def compute_total_cost(window_policy):
        rollout = loop.simulate(
            window_policy, loop.create_initial_state(POLICY, 3), wind[:window], noise[:window]
        )
        costs = rollout.costs
        if window < 30:
            costs += loop.simulate(POLICY, rollout.final_state, wind[window:], noise[window:], window).costs
        return cost_weights @ costs

    compute_total_cost(POLICY)  # records the steps
    for name, gradient in loop.compute_gradient(POLICY, cost_weights, 30, window)._asdict().items():
        perturbation = 1e-7 * rng.normal(size=gradient.shape)
        forward_cost = compute_total_cost(POLICY._replace(**{name: getattr(POLICY, name) + perturbation}))
        backward_cost = compute_total_cost(POLICY._replace(**{name: getattr(POLICY, name) - perturbation}))
        assert np.sum(gradient * perturbation) == pytest.approx((forward_cost - backward_cost) / 2, rel=1e-5)


def test_augmentation_changes_waveform_and_bounds_peak(rng):
    segment = np.column_stack([rng.normal(size=2000), np.zeros(2000)])
    peak = np.abs(segment - segment.mean(axis=0)).max() + np.abs(segment.mean(axis=0)).max()
    augmented = [augment_segment(segment, rng) for _ in range(20)]
    assert max(np.abs(values).max() for values in augmented) <= MAX_AMPLITUDE_SCALE * peak
    assert not any(values[:, 1].any() for values in augmented)
    kurtoses = [kurtosis(values[:, 0]) for values in augmented]
    assert min(kurtoses) < 0.5  # some segments stay stationary
    assert max(kurtoses) > 3  # and some consist of bursts


def simulate_oscillator_cost(compute_force):
    state = np.zeros(2)
    total = 0.0
    for disturbance in np.random.default_rng(5).normal(size=3000):
        force = compute_force(state)
        state = A @ state + B * (force + disturbance)
        total += state**2 @ [1, 0.5] + 0.3 * force**2
    return total


def test_trained_policy_approaches_lqr_cost(linear_model):
    controller = kr.train_controller(
        DATA, "neural", linear_model, weights=WEIGHTS, sensors=["x", "v"], policy=SHORT_TRAINING
    )
    cost_to_go = solve_discrete_are(A, B[:, None], np.diag([1, 0.5]), [[0.3]])
    gain = B @ cost_to_go @ A / (0.3 + B @ cost_to_go @ B)
    policy_cost = simulate_oscillator_cost(lambda state: controller.command(state)[0])
    lqr_cost = simulate_oscillator_cost(lambda state: -gain @ state)
    uncontrolled_cost = simulate_oscillator_cost(lambda state: 0)
    assert policy_cost < 1.05 * lqr_cost < 0.5 * uncontrolled_cost
    assert controller.info["scores"]["cost_over_no_command"] < 0.5


def test_one_step_gradient_descent_reduces_cost_deterministically(linear_model):
    settings = {"window": 1, "lookahead": 0, "optimiser": "descent", "updates": 200, "runs": 4}
    first = kr.train_controller(DATA, "neural", linear_model, weights=WEIGHTS, policy=settings)
    second = kr.train_controller(DATA, "neural", linear_model, weights=WEIGHTS, policy=settings)
    assert first.info["scores"]["cost_over_no_command"] < 0.9
    np.testing.assert_equal(first.policy.mixing, second.policy.mixing)


def test_default_building_weights_reproduce_plant_cost():
    config = load_config("structure", {"storeys": 11})
    state_names = [f"/structure/{name}" for name in get_channel_names(11)[:-1]]
    cost = build_cost(get_control_defaults(config)["weights"], state_names, [VALVE_CHANNEL])
    expected = build_cost_output_matrix(config)[:, :-1]
    np.testing.assert_allclose(cost.output_matrix.T @ cost.output_matrix, expected.T @ expected)
    assert cost.input_weights == pytest.approx([0.01])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"weights": {}}, "no state has a weight"),
        ({"weights": {"y": 1}}, "'y' in 'weights'"),
        ({"limits": {"wind": 1}}, "'wind' in 'limits'"),
        ({"limits": {"force": (1, -1)}}, "low < high"),
        ({"policy": {"gate": 1}}, "gates"),
        ({"kind": "nueral"}, "neural"),
        ({"source": DATA.replace_schema(disturbance_names=[])}, "disturbance"),
        ({"source": DATA.replace_schema(state_names=["x", "w"])}, "differ in `state_names`"),
    ],
)
def test_invalid_arguments_are_rejected(linear_model, overrides, message):
    arguments = {"source": DATA, "kind": "neural", "model": linear_model, "weights": WEIGHTS}
    with pytest.raises(kr.KoopmanError, match=message):
        kr.train_controller(**arguments | overrides)
