"""The Koopman recipe for data without inputs, against known eigenvalues."""

import numpy as np
import pytest
from textbook_plants import KNOWN_EIGENVALUES, UNFORCED_DT, integrate_sample, simulate_unforced_plant
from toy_systems import simulate_system

import koopman_ros as kr

pytest.importorskip("torch")

from koopman_ros.training.core.markov import fit_markov_model
from koopman_ros.training.core.normalization import fit_normalizer
from koopman_ros.training.core.splitting import split_dataset
from koopman_ros.training.core.validation import ValidationSet
from koopman_ros.training.koopman.attractors import find_attractors


def compute_attractor_exponents(data):
    """Return the principal exponents [1/s] of each attractor."""
    split = split_dataset(data, 0.15, 50, None)
    normalizer = fit_normalizer(data, split.training, "auto").normalizer
    markov_model = fit_markov_model(ValidationSet(split, normalizer), 1.0)
    return [attractor.exponents / data.dt for attractor in find_attractors(markov_model, split.training)]


def test_duffing_has_two_equilibria_with_the_eigenvalues_of_the_jacobian():
    exponents = compute_attractor_exponents(simulate_unforced_plant("duffing"))
    assert np.array(exponents) == pytest.approx(np.full((2, 1), np.roots([1, 0.5, 2])[0]), rel=1e-3)


def test_limit_cycle_has_its_analytic_frequency_and_floquet_exponent():
    def compute_derivative(states, _inputs):
        """Return the Hopf normal form r' = r (1 - r²) / 2, θ' = 1 + r² / 2."""
        points = states @ [1, 1j]
        derivatives = points * (0.5 + 1j - (0.5 - 0.5j) * np.abs(points) ** 2)
        return np.column_stack([derivatives.real, derivatives.imag])

    states = simulate_system(
        lambda states, inputs: integrate_sample(compute_derivative, states, inputs, UNFORCED_DT),
        np.random.default_rng(0).uniform(-1.5, 1.5, (40, 2)),
        np.empty((40, 200, 0)),
    )
    (exponents,) = compute_attractor_exponents(kr.Dataset.from_arrays(states, dt=UNFORCED_DT))
    assert exponents == pytest.approx([1.5j, -1], rel=5e-3)


def test_conservative_system_has_no_attractor():
    assert compute_attractor_exponents(simulate_unforced_plant("pendulum")) == []


def test_trained_model_has_the_limit_cycle_as_its_dominant_mode_and_does_not_decay():
    model = kr.train(simulate_unforced_plant("van_der_pol"), steps=150)
    mode = model.spectrum().modes[0]
    assert model.history == 1
    assert np.log(mode.eigenvalue) / UNFORCED_DT == pytest.approx(KNOWN_EIGENVALUES["van_der_pol"], abs=1e-3)
    assert np.abs(np.linalg.eigvals(model.A) - mode.eigenvalue).min() < 1e-6
    assert np.abs(model.forecast([[2.0, 0.0]], steps=5000)[-200:, 0]).max() == pytest.approx(2, rel=0.2)


@pytest.mark.parametrize("order", [1, 3, 8])
def test_fixed_poles_fill_the_requested_order(order):
    model = kr.train(
        simulate_unforced_plant("duffing", episode_count=30), order=order, steps=2, width=8, distil=False
    )
    assert len(model.spectrum().eigenvalues) == model.order == order
