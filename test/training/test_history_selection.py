"""The choice between one row of history and several."""

import numpy as np
import pytest
from textbook_plants import UNFORCED_DT, simulate_cart_pole, simulate_unforced_plant

import koopman_ros as kr
from koopman_ros.training.core.markov import fit_markov_model
from koopman_ros.training.core.normalization import fit_normalizer
from koopman_ros.training.core.splitting import split_dataset
from koopman_ros.training.core.validation import ValidationSet


def simulate_states(name, seed=0):
    return np.array([episode.states for episode in simulate_unforced_plant(name, seed, 40).episodes])


def is_markov(data, linear_loss=1.0):
    split = split_dataset(data, 0.15, 50, None)
    normalizer = fit_normalizer(data, split.training, "auto").normalizer
    return fit_markov_model(ValidationSet(split, normalizer), linear_loss) is not None


@pytest.mark.parametrize(
    ("state_count", "noise_std", "expected"),
    [(2, 0.0, True), (2, 1e-3, True), (2, 0.1, False), (1, 0.0, False)],
    ids=["clean", "slight noise", "noise that a history filters", "no velocity"],
)
def test_one_row_suffices_only_if_it_determines_the_future(state_count, noise_std, expected):
    states = simulate_states("van_der_pol")[..., :state_count]
    states = states + noise_std * np.random.default_rng(0).normal(size=states.shape)
    assert is_markov(kr.Dataset.from_arrays(states, dt=UNFORCED_DT)) == expected


def test_plant_with_inputs_is_markov_unless_the_linear_model_is_more_accurate():
    data = simulate_cart_pole()
    assert is_markov(data)
    assert not is_markov(data, linear_loss=1e-20)


def test_neural_model_forecasts_from_one_state():
    pytest.importorskip("torch")
    data = kr.Dataset.from_arrays(simulate_states("van_der_pol"), dt=UNFORCED_DT)
    model = kr.train(data, "neural", optimiser="gauss-newton", activation="cubic", steps=30)
    states = simulate_states("van_der_pol", seed=1)
    errors = (model.forecast(states[:, 20:21], steps=50) - states[:, 21:71]) / model.normalizer.std
    assert model.history == 1
    assert model.baseline.history > 1
    assert np.mean(errors**2) < 1e-3
