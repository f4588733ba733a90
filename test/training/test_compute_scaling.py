"""Worker threads, concurrent candidates, and the size of a network under `max_latency`."""

import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
from toy_problems import HISTORY, HORIZON, create_problem
from toy_systems import create_dataset, simulate_duffing

import koopman_ros as kr
from koopman_ros.numerics.thread_pool import use_thread_pool
from koopman_ros.training.koopman.candidates import create_koopman_candidates
from koopman_ros.training.koopman.learner import KoopmanLearner
from koopman_ros.training.networks import compute_plan, distillation, network_scaling
from koopman_ros.training.networks.distillation import DistillationSampler
from koopman_ros.training.networks.network_scaling import estimate_latency, scale_network
from koopman_ros.training.networks.soap import Soap
from koopman_ros.training.neural.candidates import create_neural_candidates
from koopman_ros.training.neural.learner import NeuralLearner


@pytest.fixture
def treat_data_as_large(monkeypatch):
    monkeypatch.setattr(compute_plan, "SMALL_DATASET_ROW_COUNT", 0)
    monkeypatch.setattr(distillation, "MAX_CHUNK_ROW_COUNT", 800)


def create_learner(kind, **settings):
    problem, config = create_problem(kind=kind, **settings)
    if kind == "neural":
        return NeuralLearner(problem, config)
    return KoopmanLearner(problem, config, DistillationSampler(problem, config.arx_model.realize(None, True)))


def test_small_data_has_one_worker():
    problem, _ = create_problem(budget=10, threads=2)
    assert compute_plan.plan_compute(problem).worker_count == 1


@pytest.mark.usefixtures("treat_data_as_large")
@pytest.mark.parametrize(
    ("settings", "expected_count"),
    [({"budget": 10}, 2), ({}, 1), ({"budget": 10, "steps": 5}, 1), ({"budget": 10, "batch": 64}, 1)],
)
def test_workers_need_a_budget_and_the_default_batch(settings, expected_count):
    problem, _ = create_problem(threads=2, **settings)
    assert compute_plan.plan_compute(problem).worker_count == expected_count


@pytest.mark.usefixtures("treat_data_as_large")
@pytest.mark.parametrize("kind", ["koopman", "neural"])
def test_workers_give_the_gradient_of_the_mean_loss_of_their_batches(kind):
    threaded, serial = (create_learner(kind, budget=10, threads=3, loss="squared") for _ in range(2))
    with use_thread_pool(3):
        gradients = threaded.compute_gradients(0.5)
    losses = torch.stack([serial.compute_loss(0.5) for _ in range(3)])
    assert len(losses.unique()) == 3
    torch.testing.assert_close(
        [gradient for gradient in gradients if gradient is not None],
        [gradient for gradient in serial.differentiate_loss(losses.mean()) if gradient is not None],
    )


@pytest.mark.usefixtures("treat_data_as_large")
def test_each_worker_simulates_its_own_part_of_the_pool():
    sampler = create_learner("koopman", budget=10, threads=2).sampler
    rng = np.random.default_rng(0)
    with use_thread_pool(2):
        sampler.refresh_pool(rng)
    logged_count = len(sampler.logged_rows)
    first_part, second_part, *_ = sampler.rows.states[logged_count:].chunk(distillation.POOL_CHUNK_COUNT)
    assert (first_part != second_part).all()
    indices = sampler.sample_window_indices(rng, 500, HISTORY, HORIZON)
    part_indices = (indices[indices >= logged_count] - logged_count) // len(first_part)
    assert np.bincount(part_indices).min() > 150
    assert part_indices.max() == 1  # the other parts are not simulated yet


def test_optimizer_gives_the_same_weights_on_any_number_of_workers():
    def optimize_weights(worker_count):
        generator = torch.Generator().manual_seed(0)
        weights = [
            torch.randn(shape, generator=generator).requires_grad_() for shape in [(4, 3), (5,), (2, 6)]
        ]
        optimizer = Soap(weights, 0.1, True, torch.float32, worker_count=worker_count)
        with use_thread_pool(worker_count):
            for _ in range(45):
                sum(weight.pow(4).sum() for weight in weights).backward()
                optimizer.step(0.01)
        return weights

    torch.testing.assert_close(optimize_weights(4), optimize_weights(1), rtol=0, atol=0)


def test_concurrent_candidates_step_side_by_side_and_give_the_same_model(monkeypatch):
    data = create_dataset(simulate_duffing(episodes=3, steps=100)[0])
    monkeypatch.setattr(NeuralLearner, "first_round_steps", 10)
    monkeypatch.setattr(NeuralLearner, "max_round_count", 1)
    monkeypatch.setattr(NeuralLearner, "_thread_count", 1)
    step = NeuralLearner.step

    def train_model(thread_count):
        return kr.train(data, "neural", optimiser="soap", width=8, history=2, threads=thread_count)

    with monkeypatch.context() as patch:
        patch.setattr(NeuralLearner, "is_concurrent", property(lambda _: False, lambda *_: None))
        expected = train_model(1)

    barrier = threading.Barrier(3, timeout=60)  # passed only if all three candidates are in a step

    def step_with_other_candidates(learner, progress):
        barrier.wait()
        step(learner, progress)

    monkeypatch.setattr(NeuralLearner, "step", step_with_other_candidates)
    actual = train_model(3)
    actual_losses, expected_losses = (
        sorted(loss for _, loss in model.scores["curve"]) for model in (actual, expected)
    )
    assert len(set(actual_losses)) >= 9
    assert actual_losses == expected_losses
    np.testing.assert_equal(actual.dynamics.to_arrays().arrays, expected.dynamics.to_arrays().arrays)


def test_network_within_the_latency_keeps_its_size():
    problem, config = create_problem(96, max_latency=1.0, budget=1e9)
    assert scale_network(problem, config) == config


def test_network_is_the_widest_within_the_latency():
    problem, config = create_problem(96, max_latency=1e-5)
    scaled = scale_network(problem, replace(config, width=96))
    wider = replace(scaled, width=scaled.width + network_scaling.SIZE_MULTIPLE)
    assert estimate_latency(problem, scaled) <= 1e-5 < estimate_latency(problem, wider)


@pytest.mark.parametrize(
    ("kind", "rate"),
    [
        ("koopman", network_scaling.LIFTED_OPERATION_RATE),
        ("neural", network_scaling.RECURRENT_OPERATION_RATE),
    ],
)
def test_candidate_has_few_enough_weights_for_the_latency(kind, rate):
    problem, config = create_problem(kind=kind, optimiser="soap", max_latency=1e-5)
    if kind == "neural":
        factories = create_neural_candidates(problem, [config.arx_model])
    else:
        factories = create_koopman_candidates(problem, [config.arx_model], DistillationSampler(problem))
    networks = factories[0]().export().networks
    arrays = [*networks.step.to_arrays().values(), *networks.decoder.to_arrays().values()]
    operation_count = HORIZON * sum(array.size for array in arrays if array.ndim == 2)
    assert 0.3e-5 < operation_count / rate <= 1e-5


def test_unattainable_latency_is_refused():
    with pytest.raises(kr.KoopmanError, match="max_latency is 1e-09 s, but"):
        scale_network(*create_problem(max_latency=1e-9))
