"""The sparse NARX model: its terms, its realization, its selection, and the ensemble on top of it."""

import numpy as np
import pytest
import torch
from toy_systems import create_dataset, sample_held_inputs, simulate_linear_system, simulate_system

import koopman_ros as kr
from koopman_ros.models.rollout import forecast_normalized_states, forecast_states
from koopman_ros.training.core.normalization import fit_normalizer
from koopman_ros.training.core.serialization import deserialize_tree, serialize_tree
from koopman_ros.training.core.settings import TrainSettings
from koopman_ros.training.core.splitting import split_dataset
from koopman_ros.training.engine.problem import TrainingProblem
from koopman_ros.training.linear.arx_search import fit_arx_models
from koopman_ros.training.neural.gauss_newton import GaussNewtonLearner
from koopman_ros.training.residual import learner as learner_module
from koopman_ros.training.residual.base_models import BaseModel
from koopman_ros.training.residual.export import export_ensemble
from koopman_ros.training.residual.features import EnsembleBase
from koopman_ros.training.residual.learner import ResidualEnsembleLearner
from koopman_ros.training.residual.narx import NarxStructure
from koopman_ros.training.residual.narx_selection import select_narx_structure
from koopman_ros.training.residual.network import MEMBER_COUNT, Coupling, MemberInputs
from koopman_ros.training.residual.stage import WEAK_REGULARIZATION
from koopman_ros.training.residual.terms import Term, create_product

HORIZON = 20


def simulate_stage(seed=0, episodes=4, steps=600):
    """Simulate the position of a mass with viscous and Coulomb friction, driven by a force."""

    def step(x, u):
        velocity = x[:, 1] + 0.05 * (u[:, 0] - 0.3 * x[:, 1] - 0.3 * np.tanh(x[:, 1] / 0.02))
        return np.stack([x[:, 0] + 0.05 * velocity, velocity], axis=1)

    inputs = 2 * np.repeat(
        sample_held_inputs(np.random.default_rng(seed), episodes, steps // 4, 1), 4, axis=1
    )
    return simulate_system(step, np.zeros((episodes, 2)), inputs)[..., :1], inputs


def create_problem(states, inputs):
    data = create_dataset(states, inputs)
    split = split_dataset(data, 0.15, HORIZON, None)
    normalizer = fit_normalizer(data, split.training, "equal").normalizer
    problem = TrainingProblem.from_split(TrainSettings(stable=True), split, normalizer)
    (arx_model,) = fit_arx_models(split, problem.validation, 10, np.inf)
    return problem, arx_model


@pytest.fixture(scope="module")
def stage():
    problem, arx_model = create_problem(*simulate_stage())
    return problem, arx_model, select_narx_structure(problem, 10, arx_model.loss)


def test_a_product_term_is_the_product_near_the_data_and_bounded_beyond():
    term = create_product(np.array([1.0, 0.0]), np.array([0.0, 1.0]))
    signals = np.random.default_rng(0).uniform(-1.5, 1.5, (200, 2))
    np.testing.assert_allclose(term.evaluate(signals), signals.prod(axis=1), atol=0.05)
    assert np.abs(term.evaluate(1e6 * signals)).max() < 40


def test_the_realization_follows_the_difference_equation():
    rng = np.random.default_rng(0)
    history, state_count, input_count, steps = 4, 2, 3, 6
    change_scale = np.array([0.1, 0.3])
    terms = [Term(rng.normal(size=(7, 2)), rng.normal(size=2), rng.normal(size=2)) for _ in range(2)]
    structure = NarxStructure(history, input_count, change_scale, np.ones(state_count, bool), terms)
    coefficients = 0.2 * rng.normal(size=(structure.order + input_count + 5, state_count))
    states = list(rng.normal(size=(history, state_count)))
    inputs = rng.normal(size=(history - 1 + steps, input_count))

    dynamics = structure.build_dynamics(coefficients)
    z = dynamics.encode(np.concatenate([np.ravel(states), inputs[: history - 1].ravel()])[None])
    forecast = dynamics.decode(dynamics.rollout(z, inputs[None]))[0]

    for row in range(history - 1, len(inputs)):
        changes = np.diff(states[-history:], axis=0) / change_scale
        signals = [np.concatenate([states[-1 - lag], changes[-1 - lag], inputs[row - lag]]) for lag in (0, 1)]
        term_values = [term.evaluate(lagged_signals) for term in terms for lagged_signals in signals]
        input_window = inputs[row + 1 - history : row + 1].ravel()
        regressors = np.concatenate([states[-1], changes.ravel(), input_window, [1], term_values])
        states.append(states[-1] + change_scale * (regressors @ coefficients))
    np.testing.assert_allclose(forecast, states[history:], atol=1e-12)


def test_coulomb_friction_is_selected_and_holds_in_a_free_run(stage):
    problem, arx_model, structure = stage
    assert np.flatnonzero(structure.terms[0].weight).tolist() == [1]  # the change of the position
    assert structure.terms[0].weight.max() >= 8

    states, inputs = simulate_stage(seed=1)

    def compute_error(dynamics):
        history = dynamics.history
        forecast = forecast_states(dynamics, problem.normalizer, states[:, :history], inputs[:, :-1])
        return np.sqrt(np.mean((forecast - states[:, history:]) ** 2))

    assert compute_error(structure.fit_dynamics(problem)) < 0.2 * compute_error(arx_model.realize(None, True))


def test_a_linear_system_keeps_its_arx_model():
    states, inputs = simulate_linear_system()
    noise = 0.01 * np.random.default_rng(1).normal(size=states.shape)
    problem, arx_model = create_problem(states + noise, inputs)
    assert select_narx_structure(problem, 10, arx_model.loss) is None


def test_the_structure_passes_through_a_checkpoint(stage):
    problem, _, structure = stage
    restored = deserialize_tree(*serialize_tree(structure))
    np.testing.assert_equal(
        restored.fit_dynamics(problem).to_arrays().arrays, structure.fit_dynamics(problem).to_arrays().arrays
    )


def test_export_equals_the_narx_forecast_plus_the_mean_correction(stage):
    problem, arx_model, structure = stage
    base = EnsembleBase.from_model(BaseModel(arx_model, structure), problem)
    learner = ResidualEnsembleLearner(problem, base, Coupling.NONLINEAR, WEAK_REGULARIZATION)
    windows = learner.windows
    features = (windows.history_features, windows.step_features, windows.input_features)
    member_inputs = MemberInputs(*(torch.tensor(np.stack([part[:200]] * MEMBER_COUNT)) for part in features))
    expected = 30 * learner.network(member_inputs, torch.arange(1, 1 + HORIZON)).mean(0).detach().numpy()

    arguments = problem.rows.get_windows(windows.indices[:200], base.dynamics.history, HORIZON)
    forecast, narx_forecast = (
        forecast_normalized_states(dynamics, problem.normalizer, *arguments)
        for dynamics in (export_ensemble(learner.network, base, np.array([30.0])), base.dynamics)
    )
    assert np.abs(expected).mean() > 0.03
    np.testing.assert_allclose(forecast - narx_forecast, expected, atol=1e-3)


def test_the_neural_kind_runs_free_on_a_stage_with_friction(monkeypatch):
    monkeypatch.setattr(ResidualEnsembleLearner, "first_round_steps", 40)
    monkeypatch.setattr(ResidualEnsembleLearner, "max_round_count", 1)
    monkeypatch.setattr(learner_module, "REFIT_STEP_COUNT", 20)
    monkeypatch.setattr(GaussNewtonLearner, "first_round_steps", 1)
    monkeypatch.setattr(GaussNewtonLearner, "max_round_count", 1)
    model = kr.train(create_dataset(*simulate_stage()), "neural", horizon=HORIZON)
    evaluation = kr.evaluate(model, create_dataset(*simulate_stage(seed=1)), steps=400)
    assert evaluation.nmse < 0.1 * evaluation.linear_nmse
