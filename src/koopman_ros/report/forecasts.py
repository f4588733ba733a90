"""Forecasts along a dataset, in batches of bounded size."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from koopman_ros.data.dataset import Dataset, Episode
from koopman_ros.data.memory_mapping import release_pages
from koopman_ros.models.arguments import PaddedWindows, check_positive_integer
from koopman_ros.models.backtest import MAX_BACKTEST_STEPS
from koopman_ros.models.model import Model

MAX_BATCH_VALUES = 2_000_000
PREFERRED_BATCH_VALUES = 200_000  # fits the CPU cache


@dataclass(frozen=True)
class ForecastBatch:
    """Forecasts to compute from several rows of one episode.

    Attributes:
        episode_index: The index of `episode` in its dataset.
        episode: The logged rows.
        start_rows: The last row of each forecast's history.
        steps: The forecast horizon.
    """

    episode_index: int
    episode: Episode
    start_rows: np.ndarray
    steps: int

    @property
    def initial_states(self) -> np.ndarray:
        """The states at `start_rows`, shape (batch, 1, states)."""
        return self.episode.states[self.start_rows, None]

    @property
    def targets(self) -> np.ndarray:
        """The logged states that the forecasts should match, shape (batch, steps, states)."""
        return self.episode.states[self.start_rows[:, None] + np.arange(1, self.steps + 1)]

    def compute_unwrapped_targets(self, model: Model) -> np.ndarray:
        """Return `targets`, with the angles and quaternions of `model` continuous from `initial_states`."""
        trajectories = self.episode.states[self.start_rows[:, None] + np.arange(self.steps + 1)]
        return model.normalizer.unwrap_states(trajectories)[:, 1:]

    def get_windows(self, history: int) -> PaddedWindows:
        """Return the arguments of a forecast with `history` rows, padded at the ends of the episode."""
        rows = (self.start_rows[:, None] + np.arange(1 - history, self.steps)).clip(0, len(self.episode) - 1)
        return PaddedWindows(self.episode.states[rows[:, :history]], self.episode.inputs[rows])

    def compute_forecasts(self, model: Model) -> np.ndarray:
        """Return the forecasts of `model`, shape (batch, steps, states)."""
        return model.forecast(*self.get_windows(model.history), self.steps)

    def compute_intervals(self, model: Model, forecasts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `model.band` around `forecasts`, each from as many logged rows as it can use.

        `forecasts` is the result of `compute_forecasts`, and both bounds have its shape.
        """
        bounds = np.empty((2, *forecasts.shape))
        row_counts = (self.start_rows + 1).clip(max=model.history + MAX_BACKTEST_STEPS)
        for row_count in np.unique(row_counts):
            is_selected = row_counts == row_count
            windows = replace(self, start_rows=self.start_rows[is_selected]).get_windows(row_count)
            bounds[:, is_selected] = model.band(*windows, self.steps, future=forecasts[is_selected])
        return bounds[0], bounds[1]


def iterate_batches(
    data: Dataset, steps: int, first_row: int, trailing_row_count: int, stride: int
) -> Iterator[ForecastBatch]:
    """Yield batches that cover each episode of `data`.

    Args:
        data: The logged episodes.
        steps: The forecast horizon.
        first_row: The first start row in each episode.
        trailing_row_count: The number of rows that must follow a start row.
        stride: The distance between start rows.
    """
    state_count = len(data.state_names)
    values_per_forecast = steps * state_count
    preferred_size = max(PREFERRED_BATCH_VALUES // values_per_forecast, 64)
    # With a large stride, the span of a batch bounds how much of a memory-mapped log is resident.
    size_for_span = max(16, MAX_BATCH_VALUES // (stride * state_count))
    batch_size = max(1, min(MAX_BATCH_VALUES // values_per_forecast, preferred_size, size_for_span))
    for episode_index, episode in enumerate(data.episodes):
        start_rows = np.arange(first_row, len(episode) - trailing_row_count, stride)
        for start in range(0, len(start_rows), batch_size):
            yield ForecastBatch(episode_index, episode, start_rows[start : start + batch_size], steps)
            release_pages()


def check_forecast_request(model: Model, data: Dataset, steps: int | None, stride: int | None) -> None:
    """Raise a `KoopmanError` unless `data` matches `model`, and `steps` and `stride` are None or positive."""
    if steps is not None:
        check_positive_integer("steps", steps)
    if stride is not None:
        check_positive_integer("stride", stride)
    model.check_data(data)


def get_max_history(model: Model) -> int:
    """Return the longer of the histories of `model` and its baseline."""
    return max(model.history, (model.baseline or model).history)
