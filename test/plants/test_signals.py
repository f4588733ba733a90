"""The excitation signals and `SignalDriver`."""

import numpy as np
import pytest
from scipy.signal import chirp

from koopman_ros.plants import signals


def test_staircase_has_five_evenly_spaced_levels_and_a_minimum_width_of_two():
    signal = signals.generate_staircase(np.random.default_rng(0), 1000, (1, 5), (2, 6))
    np.testing.assert_allclose(np.unique(signal), np.arange(-2, 3) / np.sqrt(2), atol=0.1)
    assert len(signal) == 1000
    assert np.diff(np.flatnonzero(np.diff(signal))).min() == 2


def test_multisine_spectrum_is_flat_in_the_band_and_zero_outside():
    signal = signals.generate_multisine(np.random.default_rng(0), 200, (0.05, 0.1))
    spectrum = np.abs(np.fft.rfft(signal))
    assert np.flatnonzero(spectrum > 1e-9).tolist() == list(range(10, 21))
    np.testing.assert_allclose(spectrum[10:21], spectrum[10])
    assert signal.std() == pytest.approx(1)


def test_chirp_matches_scipy_up_to_the_initial_phase():
    signal = signals.generate_chirp(np.random.default_rng(0), 500, (0.01, 0.2))
    basis = np.column_stack([chirp(np.arange(500), 0.01, 500, 0.2, phi=phase) for phase in (0, 90)])
    weights = np.linalg.lstsq(basis, signal, rcond=None)[0]
    np.testing.assert_allclose(basis @ weights, signal, atol=1e-9)
    assert np.linalg.norm(weights) == pytest.approx(np.sqrt(2))


def test_driver_setpoints_equal_the_plan_across_block_boundaries():
    rng = np.random.default_rng(0)
    driver = signals.SignalDriver(lambda: rng.normal(size=4))
    driver.advance()
    plan = driver.plan(11)
    np.testing.assert_equal([driver.advance() for _ in range(11)], plan)
