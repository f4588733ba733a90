import numpy as np
import pytest
from toy_systems import create_dataset

from koopman_ros.training.core.normalization import fit_normalizer
from koopman_ros.training.core.splitting import split_dataset
from koopman_ros.training.core.windows import EpisodeArray


def test_validation_rows_are_excluded_from_training():
    row_numbers = np.arange(2000.0).reshape(20, 100, 1)
    split = split_dataset(create_dataset(row_numbers), 0.15, 50, None)
    assert list(split.validation.lengths) == [100] * 3
    assert sorted([*split.training.states[:, 0], *split.validation.states[:, 0]]) == list(range(2000))

    split = split_dataset(create_dataset(row_numbers.reshape(-1, 1)), 0.15, 50, None)
    first_index = split.validation.find_window_indices(split.max_history, 50)[0]
    assert split.training.states.max() == 1699
    assert split.validation.states[first_index + 1, 0] == 1700


def test_long_log_is_subsampled_in_contiguous_segments_from_start_to_end():
    rows = EpisodeArray.from_episodes(create_dataset(np.arange(100_000.0)).episodes, 5000, 500)
    assert len(rows) == 5000
    assert rows.states[0] == 0
    assert rows.states[-1] == 99_999
    indices = rows.find_window_indices(10, 20)
    np.testing.assert_array_equal(rows.states[indices + 20] - rows.states[indices - 9], 29)


@pytest.mark.parametrize(
    ("amplitudes", "expected"),
    [
        (0.4 ** np.arange(30), "energy"),
        (np.random.default_rng(0).permutation(0.4 ** np.arange(30)), "equal"),
        (np.repeat([1000, 0.1], [3, 27]), "equal"),
        (np.geomspace(1, 0.01, 30), "equal"),
    ],
)
def test_only_a_spatially_decaying_field_is_weighted_by_energy(amplitudes, expected):
    data = create_dataset(np.sin(np.outer(np.arange(500), np.linspace(0.05, 0.2, 30))) * amplitudes)
    rows = EpisodeArray.from_episodes(data.episodes, 1000, 100)
    assert fit_normalizer(data, rows, "auto").weighting == expected


def test_log_that_ends_at_rest_is_validated_on_motion():
    states = np.concatenate([np.sin(0.3 * np.arange(1000)), np.zeros(500)])
    split = split_dataset(create_dataset(states), 0.15, 50, None)
    assert 850 < len(split.training) < 950
    assert len(split.all_rows) == 1500


def test_log_that_moves_only_at_its_end_is_trained_on_motion():
    states = np.concatenate([np.zeros(1300), np.sin(0.3 * np.arange(200))])
    assert 1390 < len(split_dataset(create_dataset(states), 0.15, 50, None).training) < 1410
