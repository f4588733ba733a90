"""The residual ensemble: its export against its torch definition, its folds, and its use by `train`."""

import numpy as np
import pytest
import torch
from toy_systems import create_dataset, simulate_duffing

import koopman_ros as kr
from koopman_ros.models.rollout import forecast_normalized_states
from koopman_ros.training.core.normalization import fit_normalizer
from koopman_ros.training.core.settings import TrainSettings
from koopman_ros.training.core.splitting import split_dataset
from koopman_ros.training.engine.problem import TrainingProblem
from koopman_ros.training.linear.arx_search import fit_arx_models
from koopman_ros.training.networks.soap import Soap
from koopman_ros.training.residual import learner as learner_module
from koopman_ros.training.residual.base_models import BaseModel
from koopman_ros.training.residual.export import export_ensemble
from koopman_ros.training.residual.features import EnsembleBase
from koopman_ros.training.residual.folds import assign_folds
from koopman_ros.training.residual.learner import ResidualEnsembleLearner
from koopman_ros.training.residual.network import MEMBER_COUNT, Coupling, MemberInputs
from koopman_ros.training.residual.stage import WEAK_REGULARIZATION

HORIZON = 10


def create_learner(coupling=Coupling.NONE):
    data = create_dataset(*simulate_duffing())
    split = split_dataset(data, 0.15, HORIZON, None)
    normalizer = fit_normalizer(data, split.training, "equal").normalizer
    problem = TrainingProblem.from_split(TrainSettings(), split, normalizer)
    (arx_model,) = fit_arx_models(split, problem.validation, 3, np.inf)
    base = EnsembleBase.from_model(BaseModel(arx_model), problem)
    return ResidualEnsembleLearner(problem, base, coupling, WEAK_REGULARIZATION)


@pytest.mark.parametrize("coupling", Coupling)
def test_export_equals_the_linear_forecast_plus_the_mean_correction(coupling):
    learner = create_learner(coupling)
    generator = torch.Generator().manual_seed(0)
    for parameter in learner.network.parameters():
        parameter.detach().add_(0.2 * torch.randn(parameter.shape, generator=generator))
    problem = learner.problem
    windows = learner.base.extract_windows(problem)
    features = (windows.history_features, windows.step_features, windows.input_features)
    member_inputs = MemberInputs(*(torch.tensor(np.stack([part[:20]] * MEMBER_COUNT)) for part in features))
    corrections = learner.network(member_inputs, torch.arange(1 + HORIZON))
    output_scale = np.array([0.5, 2.0])
    expected = corrections.mean(0).detach().numpy()[:, 1:] * output_scale

    dynamics = export_ensemble(learner.network, learner.base, output_scale)
    arguments = problem.rows.get_windows(windows.indices[:20], dynamics.history, HORIZON)
    forecast = forecast_normalized_states(dynamics, problem.normalizer, *arguments)
    linear_forecast = forecast_normalized_states(learner.base.dynamics, problem.normalizer, *arguments)

    assert np.abs(expected).mean() > 0.1
    np.testing.assert_allclose(forecast - linear_forecast, expected, atol=1e-3)
    assert (dynamics.transition_matrix is None) == (coupling == Coupling.NONLINEAR)
    assert (dynamics.bilinear_term is not None) == (coupling == Coupling.BILINEAR)


@pytest.mark.parametrize("coupling", Coupling)
def test_the_correction_stays_bounded_under_inputs_far_outside_the_log(coupling):
    learner = create_learner(coupling)
    for step in range(30):
        learner.step(step / 30)
    problem = learner.problem
    dynamics = learner.export()
    states, inputs = problem.rows.get_windows(np.arange(20, 200, 10), dynamics.history, HORIZON)

    def compute_correction(gain):
        forecast, linear_forecast = (
            forecast_normalized_states(model, problem.normalizer, states, gain * inputs)
            for model in (dynamics, learner.base.dynamics)
        )
        return np.abs(forecast - linear_forecast).max()

    assert compute_correction(3000) < 2 * compute_correction(30)


def test_no_member_trains_on_a_row_of_its_held_out_forecasts():
    indices = np.arange(9, 5000 - HORIZON)
    folds = assign_folds(indices, np.array([5000]), HORIZON)
    for training, held_out in zip(*folds, strict=True):
        training_rows, held_out_rows = (
            indices[part, None] + np.arange(HORIZON + 1) for part in (training, held_out)
        )
        assert not np.intersect1d(training_rows, held_out_rows).size
        assert len(held_out) > 0.9 * len(indices) / MEMBER_COUNT


def test_repetitions_of_a_trajectory_are_held_out_together():
    length = 900
    indices = (length * np.arange(3)[:, None] + np.arange(length - HORIZON)).ravel()
    for training, held_out in zip(*assign_folds(indices, np.full(3, length), HORIZON), strict=True):
        assert len(held_out) > 0.5 * len(indices) / MEMBER_COUNT
        assert not np.intersect1d(indices[training] % length, indices[held_out] % length).size


def test_a_resumed_learner_takes_the_same_steps():
    original = create_learner()
    for _ in range(5):
        original.step(0.1)
    resumed = create_learner()
    resumed.load_state_dict(original.state_dict())
    for learner in (original, resumed):
        learner.step(0.2)
    np.testing.assert_equal(resumed.export().to_arrays().arrays, original.export().to_arrays().arrays)


def test_soap_on_a_batch_of_matrices_equals_soap_on_each():
    generator = torch.Generator().manual_seed(0)
    batch = torch.zeros(3, 4, 4, dtype=torch.float32, requires_grad=True)
    separate = [torch.zeros(4, 4, requires_grad=True) for _ in range(3)]
    optimizers = [Soap([batch], 0.1, True, torch.float32), Soap(separate, 0.1, True, torch.float32)]
    for _ in range(50):
        batch.grad = torch.randn(3, 4, 4, generator=generator)
        for matrix, gradient in zip(separate, batch.grad, strict=True):
            matrix.grad = gradient.clone()
        for optimizer in optimizers:
            optimizer.step(0.01)
    torch.testing.assert_close(batch, torch.stack(separate), atol=1e-3, rtol=0)


def test_default_training_selects_the_ensemble_on_a_short_log(monkeypatch):
    monkeypatch.setattr(ResidualEnsembleLearner, "first_round_steps", 100)
    monkeypatch.setattr(ResidualEnsembleLearner, "max_round_count", 1)
    monkeypatch.setattr(learner_module, "REFIT_STEP_COUNT", 60)
    model = kr.train(create_dataset(*simulate_duffing()), horizon=HORIZON, distil=False)
    evaluation = kr.evaluate(model, create_dataset(*simulate_duffing(seed=1)), steps=HORIZON)

    assert model.settings["activation"] == "tanh"
    assert "refitted" in model.notes[1]
    assert evaluation.nmse < 0.4 * evaluation.linear_nmse
    assert np.abs(np.linalg.eigvals(model.A)).max() <= 1
