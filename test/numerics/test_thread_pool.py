"""The number of threads, and results that do not depend on it."""

import os
import threading

import numpy as np
import pytest
import torch
from toy_systems import create_dataset, simulate_duffing

import koopman_ros as kr
from koopman_ros.numerics.thread_pool import (
    compute_gram_matrix,
    count_usable_cores,
    map_in_parallel,
    use_thread_pool,
)


@pytest.fixture
def many_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setenv("GOMP_SPINCOUNT", "3000")


def test_cores_are_divided_among_local_ranks_and_limited_by_openmp(many_cores, monkeypatch):
    assert count_usable_cores() == 64
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert count_usable_cores() == 16
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert count_usable_cores() == 3


def test_chunks_run_concurrently_by_default(many_cores):
    barrier = threading.Barrier(5, timeout=60)
    with use_thread_pool(None):
        assert sorted(map_in_parallel(lambda _: barrier.wait(), range(5))) == list(range(5))


def test_gauss_newton_model_is_independent_of_thread_count():
    data = create_dataset(*simulate_duffing())
    options = {"order": 4, "width": 40, "steps": 3, "optimiser": "gauss-newton", "history": 1}
    serial_model = kr.train(data, "neural", threads=1, **options)
    parallel_model = kr.train(data, "neural", threads=3, **options)
    assert serial_model.dynamics.step.hidden
    np.testing.assert_array_equal(serial_model.dynamics.step.readout, parallel_model.dynamics.step.readout)


def test_gram_matrix_is_independent_of_thread_count():
    x = np.random.default_rng(0).normal(size=(9000, 40))
    results = []
    for thread_count in (1, 3):
        with use_thread_pool(thread_count):
            results.append(compute_gram_matrix(x))
    np.testing.assert_array_equal(*results)
    np.testing.assert_allclose(results[0], np.einsum("ri,rj->ij", x, x), atol=1e-9)


@pytest.mark.parametrize(
    ("options", "expected_count"),
    [({}, 1), ({"width": 1100, "depth": 2, "optimiser": "adam"}, 2), ({"threads": 3}, 3)],
)
def test_torch_thread_count_follows_network_size_and_is_restored(many_cores, options, expected_count):
    original_count = torch.get_num_threads()
    observed_counts = []
    torch.set_num_threads(5)
    try:
        kr.train(
            create_dataset(*simulate_duffing()),
            "neural",
            config={"steps": 1, "optimiser": "soap", "history": 1, "horizon": 3} | options,
            progress=lambda _: observed_counts.append(torch.get_num_threads()),
        )
        assert observed_counts[0] == expected_count
        assert torch.get_num_threads() == 5
    finally:
        torch.set_num_threads(original_count)
