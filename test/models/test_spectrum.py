"""The spectrum of trained models, against analytic modes."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.linalg import expm
from toy_systems import create_dataset, sample_held_inputs, simulate_system

import koopman_ros as kr
from koopman_ros.models.lifted_dynamics import LiftedDynamics
from koopman_ros.models.residual_mlp import ResidualMlp
from koopman_ros.training.calibration.spectrum import compute_spectrum
from koopman_ros.training.core.windows import EpisodeArray

# Three unit masses with stiffness matrix 4 COUPLING and damping matrix 0.1 COUPLING.
COUPLING = np.array([[2.0, -1, 0], [-1, 3, -1], [0, -1, 2]])
CONTINUOUS_A = np.block([[np.zeros((3, 3)), np.eye(3)], [-4 * COUPLING, -0.1 * COUPLING]])


def create_chain_dataset():
    transition = expm(0.1 * CONTINUOUS_A)
    inputs = sample_held_inputs(np.random.default_rng(0), 7, 400, 1)
    states = simulate_system(lambda x, u: x @ transition.T + u * np.eye(6)[5], np.zeros((7, 6)), inputs)
    return create_dataset(states, inputs)


@pytest.mark.parametrize("kind", ["linear", "koopman", "neural"])
def test_three_mass_chain_has_analytic_modes(tmp_path, kind):
    if kind != "linear":
        pytest.importorskip("torch")
    kr.train(create_chain_dataset(), kind, order=6).save(tmp_path / "model")
    spectrum = kr.load(tmp_path / "model").spectrum()
    expected = np.exp(0.1 * np.linalg.eigvals(CONTINUOUS_A))
    assert np.sort_complex(spectrum.eigenvalues) == pytest.approx(np.sort_complex(expected), abs=1e-6)

    coupling_eigenvalues, shapes = np.linalg.eigh(COUPLING)
    modes = sorted(spectrum.modes, key=lambda mode: mode.frequency)
    for mode, eigenvalue, shape in zip(modes, coupling_eigenvalues, shapes.T, strict=True):
        natural_frequency = np.sqrt(4 * eigenvalue)
        damping_ratio = 0.1 * eigenvalue / (2 * natural_frequency)
        damped_frequency = natural_frequency * np.sqrt(1 - damping_ratio**2)
        assert mode.damping == pytest.approx(damping_ratio, rel=1e-3)
        assert 2 * np.pi * mode.frequency == pytest.approx(damped_frequency, rel=1e-4)
        assert abs(mode.shape[:3] @ shape) == pytest.approx(np.linalg.norm(mode.shape[:3]), rel=1e-4)
        assert mode.residual < 1e-4
        assert mode.is_verified


def test_modes_are_ranked_by_contribution_and_spurious_modes_have_large_residuals():
    rng = np.random.default_rng(0)
    time = 0.1 * np.arange(3000)[:, None]
    strong_signal = np.cos(2 * np.pi * 1.3 * time + rng.uniform(0, 7, 12))
    weak_signal = 0.5 * np.cos(2 * np.pi * 0.4 * time + rng.uniform(0, 7, 12))
    states = strong_signal + weak_signal + 0.02 * rng.normal(size=strong_signal.shape)
    model = kr.train(create_dataset(states), "linear", history=1)
    first, second, *spurious = model.spectrum().modes

    assert [first.frequency, second.frequency] == pytest.approx([1.3, 0.4], rel=1e-3)
    assert [first.contribution, second.contribution] == pytest.approx([0.8, 0.2], abs=0.03)
    assert np.abs(first.shape) == pytest.approx(np.full(12, 0.5**0.5), rel=0.03)
    assert second.residual < 0.1 < 0.8 < min(mode.residual for mode in spurious)
    assert [mode.is_verified for mode in model.spectrum().modes] == [True, True] + [False] * len(spurious)
    eigenfunction = model.spectrum().eigenfunctions(model.lift(states[:, None]))[:, 0]
    assert eigenfunction[1:] == pytest.approx(first.eigenvalue * eigenfunction[:-1], abs=0.1)
    assert eigenfunction.std() == pytest.approx(1, rel=0.01)


@pytest.mark.parametrize("dt", [0.05, 0.2])
@pytest.mark.parametrize("exponent", [1j, -0.01 + 1j, -0.12 + 1j, 0.9j])
def test_eigenvalue_error_is_the_relative_distance_from_the_true_exponent(exponent, dt):
    phases = dt * np.arange(2000)
    data = kr.Dataset.from_arrays(np.column_stack([np.cos(phases), np.sin(phases)]), dt=dt)
    model = kr.train(data, "linear", history=1)
    pole = np.exp(exponent * dt)
    dynamics = LiftedDynamics(
        encoder=ResidualMlp(np.diag(model.normalizer.scale), model.normalizer.mean),
        input_network=ResidualMlp(np.empty((0, 2)), np.zeros(2)),
        decoder=ResidualMlp(np.eye(2), np.zeros(2)),
        complex_poles=np.array([[pole.real, pole.imag]]),
        real_poles=np.empty(0),
        history=1,
    )
    rows = EpisodeArray.from_episodes(data.episodes, data.row_count, data.row_count)
    (mode,) = compute_spectrum(replace(model, dynamics=dynamics), rows, 50).modes
    expected_error = abs(1j / exponent - 1)
    assert mode.eigenvalue_error == pytest.approx(expected_error, abs=0.005)
    assert mode.is_verified == (expected_error < 0.05)
