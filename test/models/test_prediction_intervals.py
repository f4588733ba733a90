"""The coverage of prediction intervals, and the features that scale them."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from toy_systems import (
    LINEAR_A,
    LINEAR_B,
    create_dataset,
    create_random_model,
    sample_held_inputs,
    simulate_system,
)

import koopman_ros as kr
from koopman_ros.models import error_features
from koopman_ros.models.kernels import roughness
from koopman_ros.models.prediction_intervals import compute_extrapolation_factors, compute_regressors
from koopman_ros.training.calibration.error_scale import fit_error_scale


def simulate_heteroscedastic(seed, episodes, amplitude_range=(0.2, 3.0)):
    """Simulate episodes that each have their own input amplitude, and process noise in proportion to it."""
    rng = np.random.default_rng(seed)
    amplitudes = np.exp(rng.uniform(*np.log(amplitude_range), (episodes, 1)))
    inputs = amplitudes[:, None] * sample_held_inputs(rng, episodes, 300, 1)

    def advance_state(x, u):
        return x @ LINEAR_A.T + u @ LINEAR_B.T + 0.05 * amplitudes * rng.normal(size=x.shape)

    return simulate_system(advance_state, np.zeros((episodes, 3)), inputs), inputs


def measure_coverage(model, states, inputs, level=0.9):
    """Return the fraction of values inside the interval, at each of 50 steps."""
    starts = range(10, 240, 7)  # not a multiple of the rows for which an input is held
    state_windows = np.concatenate([states[:, start : start + 55] for start in starts])
    input_windows = np.concatenate([inputs[:, start : start + 54] for start in starts])
    low, high = model.band(state_windows[:, :5], input_windows, 50, level)
    targets = state_windows[:, 5:]
    return ((low <= targets) & (targets <= high)).mean(axis=(0, 2))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("intervals") / "model"
    kr.train(create_dataset(*simulate_heteroscedastic(0, 60)), "linear", history=5).save(path)
    return kr.load(path)


@pytest.mark.parametrize("level", [0.5, 0.9, 0.97])
def test_coverage_matches_level_on_unseen_episodes(model, level):
    coverage = measure_coverage(model, *simulate_heteroscedastic(1, 100), level)
    assert coverage[[0, 10, -1]] == pytest.approx([level] * 3, abs=0.035)


@pytest.mark.parametrize("amplitude", [0.3, 2.0])
def test_coverage_is_independent_of_noise_amplitude(model, amplitude):
    coverage = measure_coverage(model, *simulate_heteroscedastic(2, 30, (amplitude, amplitude)))
    assert coverage[-1] == pytest.approx(0.9, abs=0.05)


def test_interval_is_centred_causal_and_widens_beyond_calibration(model):
    (states,), (inputs,) = simulate_heteroscedastic(3, 1)
    low, high = model.band(states[:20], inputs[:269], 250)
    assert (low + high) / 2 == pytest.approx(model.forecast(states[:20], inputs[:269], 250))
    assert model.band(states[:20], inputs[:26], 7)[1] == pytest.approx(high[:7], rel=1e-5)
    assert model.band(states[:1], inputs[:1], 1)[0].shape == (1, 3)
    widths = high - low
    assert (widths[-20:].mean(axis=0) > 1.2 * widths[50:70].mean(axis=0)).all()


def test_interval_around_a_given_forecast_is_the_same(model):
    states, inputs = simulate_heteroscedastic(3, 2)
    for arguments in ((states[:, :20], inputs[:, :69]), (states[0, :20], inputs[0, :69])):
        future = model.forecast(*arguments)
        np.testing.assert_array_equal(model.band(*arguments, future=future), model.band(*arguments))
    with pytest.raises(kr.KoopmanError, match=r"future has shape \(49, 3\); expected \(50, 3\)"):
        model.band(*arguments, future=future[1:])


@pytest.mark.parametrize("noise_std", [0.03, 0.12])
def test_a_longer_history_corrects_the_coverage_on_a_plant_with_other_noise(noise_std):
    def simulate_plant(seed, noise_std):
        rng = np.random.default_rng(seed)
        inputs = sample_held_inputs(rng, 100, 150, 1)

        def advance_state(x, u):
            return x @ LINEAR_A.T + u @ LINEAR_B.T + noise_std * rng.normal(size=x.shape)

        return simulate_system(advance_state, np.zeros((100, 3)), inputs), inputs

    model = kr.train(create_dataset(*simulate_plant(0, 0.05)), "linear", history=1)
    states, inputs = simulate_plant(1, noise_std)

    def compute_coverage_error(row_count):
        low, high = model.band(states[:, 60 - row_count : 60], inputs[:, 60 - row_count : 109])
        return abs(np.mean((low <= states[:, 60:110]) & (states[:, 60:110] <= high)) - 0.9)

    assert compute_coverage_error(41) < 0.07 < compute_coverage_error(1)
    assert compute_coverage_error(60) == compute_coverage_error(41)


def test_a_missing_value_before_the_rows_that_the_model_reads_leaves_the_interval_unscaled(model):
    (states,), (inputs,) = simulate_heteroscedastic(3, 1)
    expected = model.band(states[25:30], inputs[25:79])
    states[:10] = np.nan
    np.testing.assert_allclose(model.band(states[:30], inputs[:79]), expected, atol=1e-3)


def test_log_that_ends_at_rest_does_not_give_narrow_intervals():
    states, inputs = map(np.vstack, simulate_heteroscedastic(4, 6, (1, 1)))
    states[-400:] = 0
    inputs[-400:] = 0
    model = kr.train(create_dataset(states, inputs), "linear", history=5)
    assert measure_coverage(model, *simulate_heteroscedastic(5, 30, (1, 1)))[-1] > 0.75


@pytest.mark.parametrize("level", [0, 1.0, 90, float("nan"), "0.9"])
def test_invalid_level_is_rejected(model, level):
    with pytest.raises(kr.KoopmanError, match="level is"):
        model.band(np.zeros((1, 3)), np.zeros((50, 1)), level=level)


def test_uncalibrated_model_has_no_intervals():
    with pytest.raises(kr.KoopmanError, match="no prediction intervals"):
        create_random_model("linear").band(np.zeros((1, 7)), np.zeros((50, 3)))


def compute_squared_differences(signal, order):
    padded = np.concatenate([signal[:, :1]] * order + [signal], axis=1)
    return np.diff(padded, order, axis=1) ** 2


def compute_cumulative_means(values):
    return np.stack([values[:, : row + 1].mean(axis=1) for row in range(values.shape[1])], axis=1)


@pytest.mark.parametrize("module", [error_features, roughness])
def test_error_features_are_values_and_squared_differences(module):
    normalizer = create_random_model("linear", state_count=3, input_count=2).normalizer
    rng = np.random.default_rng(0)
    states = rng.normal(size=(2, 9, 3))
    inputs = rng.normal(size=(2, 8, 2))
    features = [np.exp(((states - normalizer.mean) / normalizer.scale).clip(-4, 4))]
    for order in (1, 2):
        squares = compute_squared_differences(states / normalizer.scale, order)
        features += [compute_cumulative_means(squares), squares]
    for order in (1, 2):
        squares = compute_squared_differences(inputs / normalizer.input_scale, order)
        features.append(compute_cumulative_means(squares))
    expected = np.concatenate([feature[:, -5:] for feature in features], axis=2)

    actual = error_features.compute_error_features(
        normalizer, states[:, :4], inputs, states[:, 4:], module.compute_roughness
    )
    np.testing.assert_allclose(actual.transpose(1, 2, 0), expected, rtol=1e-4, atol=1e-5)


def test_interval_widens_where_the_plant_saturates_outside_the_training_range():
    def simulate_saturating(seed, amplitude):
        rng = np.random.default_rng(seed)
        inputs = amplitude * sample_held_inputs(rng, 20, 300, 1)

        def advance_state(x, u):
            return x @ LINEAR_A.T + 10 * np.tanh(u / 10) @ LINEAR_B.T + 0.05 * rng.normal(size=x.shape)

        return simulate_system(advance_state, np.zeros((20, 3)), inputs), inputs

    model = kr.train(create_dataset(*simulate_saturating(0, 1.0)), "linear", history=5)
    intervals = replace(model.prediction_intervals, whitening=np.empty(0, np.float32))
    episodes = simulate_saturating(1, 5.0)
    assert measure_coverage(replace(model, prediction_intervals=intervals), *episodes).mean() < 0.75
    assert measure_coverage(model, *episodes).mean() > 0.85


def test_extrapolation_factor_is_the_relative_mahalanobis_distance():
    rng = np.random.default_rng(0)
    log_features = np.tensordot([[5.0, 0.0], [3.0, 4.0]], rng.normal(size=(2, 3, 500)), 1)
    features = np.exp(0.3 * log_features).astype(np.float32)
    fit = fit_error_scale(features, rng.exponential(size=(1, 3, 500)), np.float32([0, 0.5, 1]))
    regressors = compute_regressors(features, fit.feature_floors)

    samples = regressors[:-1].reshape(2, -1).T
    distances = cdist(samples, [samples.mean(axis=0)], "mahalanobis", VI=np.linalg.inv(np.cov(samples.T)))
    expected = (distances**2 / np.quantile(distances**2, 0.9)).clip(1, 8)
    actual = compute_extrapolation_factors(regressors, fit.whitening)
    assert actual.ravel() == pytest.approx(expected.ravel(), rel=0.02)
