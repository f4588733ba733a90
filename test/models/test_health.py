"""Out-of-distribution warnings and error warnings on logs."""

from dataclasses import replace

import numpy as np
import pytest
from loaded_spring import DT, create_spring_dataset, simulate_spring
from toy_systems import create_dataset, simulate_linear_system

import koopman_ros as kr
from koopman_ros.models import health


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("health") / "model"
    kr.train(create_spring_dataset(0, 40), "linear", history=3).save(path)
    return kr.load(path)


def test_in_distribution_episodes_raise_no_warning(model):
    report = kr.evaluate(model, create_spring_dataset(1, 40)).health
    assert report["ok"]
    assert report["warnings"] == []
    assert 0.4 < report["novelty"] < 1


@pytest.mark.parametrize(
    ("change", "test_mask", "phrase"),
    [({"load": 2.5}, [0, 0, 1], "load"), ({"strength": 0.5}, [0, 1, 0], "weak motor")],
)
def test_parameter_change_is_reported_within_one_second(model, change, test_mask, phrase):
    report = kr.evaluate(model, create_spring_dataset(2, 5, **change)).health
    first_warnings = {warning["episode"]: warning for warning in reversed(report["warnings"])}
    assert not report["ok"]
    assert all(3.0 < first_warnings[episode]["start"] <= 4.0 for episode in range(5))
    # The change is still detected after its transient.
    final_scores = health.score_episode(model, create_spring_dataset(2, **change).episodes[0]).scores[-1]
    assert phrase in health.describe_novelty(model, final_scores * test_mask, 0)


def test_warning_names_the_channel_that_is_out_of_range(model):
    states, inputs = simulate_spring(3)
    report = kr.evaluate(model, kr.Dataset.from_arrays(states, inputs + 5, DT)).health
    assert "u0 is beyond its range" in report["message"]


def test_noise_free_data_raises_no_warning_until_the_system_changes():
    model = kr.train(create_dataset(*simulate_linear_system(episodes=12)), "linear")
    states, inputs = simulate_linear_system(seed=1)
    assert kr.evaluate(model, create_dataset(states, inputs)).health["ok"]
    assert kr.evaluate(model, create_dataset(states, 1.1 * inputs)).health["warnings"]


def test_scores_are_independent_of_chunk_size(model, monkeypatch):
    episode = create_spring_dataset(4).episodes[0]
    expected = health.score_episode(model, episode)
    monkeypatch.setattr(health, "CHUNK_ROWS", 103)
    actual = health.score_episode(model, episode)
    assert actual.end_rows.tolist() == expected.end_rows.tolist() == list(range(75, 600, 5))
    assert actual.scores == pytest.approx(expected.scores, abs=1e-4)


def test_model_without_novelty_detector_still_reports_excess_error():
    model = kr.train(create_dataset(*simulate_linear_system(episodes=1, steps=50)), "linear")
    states, inputs = simulate_linear_system(seed=1)
    assert "too few rows" in kr.evaluate(model, create_dataset(states, inputs)).health["message"]
    report = kr.evaluate(
        replace(model, novelty_detector=None), create_dataset(states, np.flip(inputs))
    ).health
    assert not report["ok"]
    assert "times that in validation" in report["message"]
