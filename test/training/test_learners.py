from dataclasses import replace

import numpy as np
import pytest
import torch
from toy_problems import HISTORY, HORIZON, create_problem, take_steps
from toy_systems import create_dataset, simulate_varied_springs

from koopman_ros.models.rollout import forecast_states
from koopman_ros.training.core.serialization import deserialize_tree, serialize_tree
from koopman_ros.training.koopman import learner as koopman_learner
from koopman_ros.training.koopman.bilinear_learner import BilinearLearner
from koopman_ros.training.koopman.learner import KoopmanLearner
from koopman_ros.training.koopman.scan import BilinearScan, DiagonalScan
from koopman_ros.training.networks import distillation, gradient_learner
from koopman_ros.training.networks.distillation import DistillationSampler
from koopman_ros.training.networks.fine_tuning_learner import FineTuningLearner
from koopman_ros.training.networks.soap import Soap
from koopman_ros.training.networks.trainable_mlp import advance_state
from koopman_ros.training.neural import context, gauss_newton
from koopman_ros.training.neural.averaging import average_dynamics
from koopman_ros.training.neural.ensemble import EnsembleLearner
from koopman_ros.training.neural.gauss_newton import GaussNewtonLearner
from koopman_ros.training.neural.learner import NeuralLearner


def assert_resumes_exactly(create_learner, saved_step_count, resumed_step_count):
    """Check that a serialized state continues identically in a new learner and in one that has advanced."""
    original = create_learner()
    take_steps(original, saved_step_count)
    state = original.state_dict()
    take_steps(original, resumed_step_count)  # must not modify `state`
    expected = original.export()
    for learner in (create_learner(), original):
        learner.load_state_dict(deserialize_tree(*serialize_tree(state)))
        take_steps(learner, resumed_step_count)
        np.testing.assert_equal(learner.export().to_arrays().arrays, expected.to_arrays().arrays)
    return expected


def test_scan_gradient_matches_finite_differences():
    generator = torch.Generator().manual_seed(0)
    eigenvalues = torch.randn(3, dtype=torch.complex128, generator=generator, requires_grad=True)
    terms = torch.randn((5, 2, 6), dtype=torch.float64, generator=generator, requires_grad=True)
    assert torch.autograd.gradcheck(DiagonalScan.apply, [eigenvalues, terms])


def test_bilinear_scan_gradient_matches_finite_differences():
    generator = torch.Generator().manual_seed(0)
    eigenvalues = torch.randn(2, dtype=torch.complex128, generator=generator, requires_grad=True)
    arguments = [
        torch.randn(shape, dtype=torch.float64, generator=generator, requires_grad=True)
        for shape in [(2, 4), (3, 2, 4), (3, 2, 5), (4, 5), (5, 4)]
    ]
    assert torch.autograd.gradcheck(BilinearScan.apply, [eigenvalues, *arguments])


@pytest.mark.parametrize("activation", ["silu", "tanh", "cubic"])
@pytest.mark.parametrize("continuous", [False, True])
def test_exported_neural_model_equals_its_networks(activation, continuous):
    problem, config = create_problem(activation=activation, kind="neural", continuous=continuous)
    learner = NeuralLearner(problem, config)
    take_steps(learner, 40)
    rows = problem.rows
    normalizer = problem.normalizer
    indices = np.array([5, 40])
    latents = learner.encoder(learner.to_tensor(rows.get_encoder_inputs(normalizer, indices, HISTORY)))
    for inputs in learner.to_tensor(rows.get_normalized_inputs(normalizer, indices, 1, 4).swapaxes(0, 1)):
        latents = advance_state(learner.step_network, latents, inputs, continuous)
    forecast = forecast_states(learner.export(), normalizer, *rows.get_windows(indices, HISTORY, 4))[:, -1]
    expected = learner.decoder(latents).detach()
    np.testing.assert_allclose((forecast - normalizer.mean) / normalizer.scale, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("learner_class", "order"), [(KoopmanLearner, 2), (KoopmanLearner, 9), (BilinearLearner, 9)]
)
def test_koopman_loss_equals_the_error_of_the_exported_model(learner_class, order):
    problem, config = create_problem(
        order, reconstruction_weight=0, linearity_weight=0, batch=30_000, loss="squared"
    )
    learner = learner_class(problem, config, DistillationSampler(problem))
    with torch.no_grad():
        for parameter in learner.module.parameters():
            parameter += 0.3 * learner.to_tensor(learner.rng.normal(size=parameter.shape))
    rows = problem.rows
    normalizer = problem.normalizer
    indices = rows.find_window_indices(HISTORY, HORIZON)
    forecast = forecast_states(learner.export(), normalizer, *rows.get_windows(indices, HISTORY, HORIZON))
    targets = rows.get_normalized_states(normalizer, indices, np.arange(1, HORIZON + 1))
    expected = np.mean(((forecast - normalizer.mean) / normalizer.scale - targets) ** 2)
    assert len(learner.export().transition_matrix) == order
    learner.step_count = 1  # a step with the normal horizon
    assert learner.compute_loss(0.0).item() * config.arx_model.loss == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("has_bfloat16", [False, True])
@pytest.mark.parametrize("step_count", [0, 1], ids=["long horizon", "normal horizon"])
@pytest.mark.parametrize(
    ("learner_class", "lift_inputs"),
    [(KoopmanLearner, True), (KoopmanLearner, False), (BilinearLearner, True)],
)
def test_latents_at_sparse_targets_equal_the_exported_rollout(
    monkeypatch, learner_class, lift_inputs, step_count, has_bfloat16
):
    monkeypatch.setattr("torch.cpu.get_capabilities", lambda: {"avx512_bf16": has_bfloat16})
    monkeypatch.setattr(gradient_learner, "MIN_BFLOAT16_WIDTH", 0)
    monkeypatch.setattr(koopman_learner, "SPARSE_TARGET_COUNT", 3)
    problem, config = create_problem(9, lift_inputs=lift_inputs)
    learner = learner_class(problem, replace(config, is_compute_limited=True), DistillationSampler(problem))
    with torch.no_grad():
        for parameter in learner.module.parameters():
            parameter += 0.1 * learner.to_tensor(learner.rng.normal(size=parameter.shape))
    learner.step_count = step_count
    batch = learner.sample_batch(1.0)
    assert len(batch.target_steps[:, 0].unique()) >= 3
    initial_latents = learner.encoder(learner.sampler.rows.get_encoder_inputs(batch.start_indices, HISTORY))
    actual = learner._forecast_latents(batch, initial_latents).detach().numpy()

    selector = learner._create_coordinate_selector()
    dynamics = learner.export()
    for index, steps in enumerate(batch.target_steps.numpy()):
        start = batch.start_indices[index : index + 1].numpy()
        inputs = problem.rows.get_normalized_inputs(problem.normalizer, start, HISTORY, steps[-1])
        (expected,) = dynamics.rollout(initial_latents[index : index + 1].detach().numpy() @ selector, inputs)
        tolerance = (0.02 if has_bfloat16 else 1e-4) * np.abs(expected).max()
        np.testing.assert_allclose(actual[index] @ selector, expected[steps - 1], atol=tolerance)


@pytest.mark.parametrize("activation", ["silu", "cubic"])
def test_gauss_newton_jacobian_matches_finite_differences(monkeypatch, activation):
    monkeypatch.setattr(gauss_newton, "SMALL_DATASET_ROW_COUNT", 0)  # gives the encoder a hidden layer
    learner = GaussNewtonLearner(*create_problem(activation=activation, kind="neural"))
    take_steps(learner, 3)
    parameters = learner.parameters
    perturbation = 1e-6 * np.random.default_rng(0).normal(size=len(parameters))
    upper = learner._simulate_windows(parameters + perturbation).residuals
    lower = learner._simulate_windows(parameters - perturbation).residuals
    linearized_change = (
        learner._compute_jacobian(learner._simulate_windows(parameters).latents) @ perturbation
    )
    assert learner.encoder_correction.width
    assert np.abs(linearized_change).max() > 1e-7
    np.testing.assert_allclose(linearized_change, (upper - lower) / 2, atol=1e-11)


def test_ensemble_forecasts_the_mean_of_its_members():
    problem, config = create_problem(kind="neural")
    members = [GaussNewtonLearner(problem, config, index) for index in range(3)]
    for member in members:
        take_steps(member, 4)
    models = [member.export() for member in members]
    forecasts = [problem.validation.forecast(model) for model in models]
    assert np.std(forecasts, axis=0).max() > 1e-4
    np.testing.assert_allclose(
        problem.validation.forecast(average_dynamics(models)), np.mean(forecasts, 0), atol=1e-12
    )


def test_simulated_windows_follow_the_teacher():
    problem, config = create_problem()
    teacher = config.arx_model.realize(None, True)
    sampler = DistillationSampler(problem, teacher)
    rng = np.random.default_rng(0)
    sampler.refresh_pool(rng)
    indices = sampler.sample_window_indices(rng, 200, HISTORY, HORIZON)
    rows = replace(problem.rows, states=sampler.rows.states.numpy(), inputs=sampler.rows.inputs.numpy())
    simulated_indices = indices[indices >= len(problem.rows)]
    assert 140 < len(simulated_indices) < 195
    expected = forecast_states(
        teacher, problem.normalizer, *rows.get_windows(simulated_indices, HISTORY, HORIZON)
    )
    np.testing.assert_allclose(
        expected, rows.states[simulated_indices[:, None] + np.arange(1, HORIZON + 1)], atol=1e-3
    )


def test_pool_replaces_only_its_oldest_chunk_and_is_restored_from_its_state(monkeypatch):
    monkeypatch.setattr(distillation, "MAX_CHUNK_ROW_COUNT", 800)
    monkeypatch.setattr(distillation, "SAMPLES_PER_SIMULATED_ROW", 0)  # every refresh simulates a chunk
    problem, config = create_problem()
    sampler, restored = (DistillationSampler(problem, config.arx_model.realize(None, True)) for _ in range(2))
    rng = np.random.default_rng(0)
    for _ in range(distillation.POOL_CHUNK_COUNT + 1):
        sampler.refresh_pool(rng)
    pool = sampler.rows.states[len(problem.rows) :]
    previous_pool = pool.clone()
    sampler.refresh_pool(rng)
    is_changed = (pool != previous_pool).view(distillation.POOL_CHUNK_COUNT, -1).any(1)
    assert is_changed.nonzero().tolist() == [[1]]

    restored.load_state_dict(sampler.state_dict())
    assert torch.equal(restored.rows.states, sampler.rows.states)
    np.testing.assert_array_equal(
        *(
            each.sample_window_indices(np.random.default_rng(1), 50, HISTORY, HORIZON)
            for each in (sampler, restored)
        )
    )


def test_soap_converges_faster_than_adam_on_an_ill_conditioned_problem():
    generator = torch.Generator().manual_seed(0)
    rotation = torch.linalg.qr(torch.randn(12, 12, generator=generator))[0]
    mixing = torch.logspace(0, -2, 12)[:, None] * rotation
    target = torch.randn(12, 4, generator=generator)

    def compute_final_error(use_eigenbases):
        weight = torch.zeros(12, 4, requires_grad=True)
        optimizer = Soap([weight], 0.0, use_eigenbases, torch.float32)
        for step in range(400):
            (torch.randn(64, 12, generator=generator) @ mixing @ (weight - target)).square().mean().backward()
            optimizer.step(0.05 * (1 - step / 400))
        return (weight - target).norm().item()

    assert compute_final_error(use_eigenbases=True) < 0.5 * compute_final_error(use_eigenbases=False)


@pytest.mark.parametrize("learner_class", [NeuralLearner, GaussNewtonLearner, EnsembleLearner])
def test_neural_learner_resumes_exactly(learner_class):
    problem, config = create_problem(kind="neural")
    assert_resumes_exactly(lambda: learner_class(problem, config), 18, 25)


@pytest.mark.parametrize("has_bfloat16", [False, True])
def test_koopman_learner_with_a_teacher_resumes_exactly(monkeypatch, has_bfloat16):
    monkeypatch.setattr("torch.cpu.get_capabilities", lambda: {"avx512_bf16": has_bfloat16})
    monkeypatch.setattr(gradient_learner, "MIN_BFLOAT16_WIDTH", 0)
    monkeypatch.setattr(distillation, "MAX_CHUNK_ROW_COUNT", 800)  # so that the pool is replaced
    problem, config = create_problem(order=9)
    config = replace(config, noise=0.1)
    teacher = config.arx_model.realize(None, True)
    assert_resumes_exactly(
        lambda: KoopmanLearner(problem, config, DistillationSampler(problem, teacher)), 18, 25
    )


def test_context_learning_resumes_exactly(monkeypatch):
    monkeypatch.setattr(context, "TRIAL_STEP_COUNT", 40)
    monkeypatch.setattr(context, "MIN_ERROR_RATIO", 0.0)
    problem, config = create_problem(
        data=create_dataset(*simulate_varied_springs()), max_history=20, kind="neural"
    )
    dynamics = assert_resumes_exactly(lambda: NeuralLearner(problem, config), 30, 25)
    assert dynamics.context_encoder


@pytest.mark.parametrize("kind", ["koopman", "neural"])
def test_fine_tuning_learner_resumes_exactly(kind):
    problem, config = create_problem(kind=kind)
    if kind == "koopman":
        dynamics = KoopmanLearner(problem, config, DistillationSampler(problem)).export()
    else:
        dynamics = NeuralLearner(problem, config).export()
    assert_resumes_exactly(lambda: FineTuningLearner(problem, config, dynamics, 1.0), 5, 5)
