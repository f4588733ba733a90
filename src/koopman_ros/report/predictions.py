"""Offline forecasts, streamed to an NPZ or CSV file."""

import csv
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple
from zipfile import ZipFile

import numpy as np

from koopman_ros.data.dataset import Dataset
from koopman_ros.data.resampling.config import ResamplingConfig
from koopman_ros.errors import KoopmanError
from koopman_ros.io.files import PathLike, check_output_path, write_atomically
from koopman_ros.models.model import Model
from koopman_ros.report.forecasts import check_forecast_request, iterate_batches

MAX_VALUE_COUNT = 1 << 28

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")  # a spreadsheet evaluates a cell that starts with one


class _PredictionBatch(NamedTuple):
    episode_indices: np.ndarray  # (batch,)
    start_times: np.ndarray  # (batch,) [s]
    forecasts: np.ndarray  # (batch, steps, states)


def check_prediction_path(path: PathLike) -> Path:
    """Return `path` as `check_output_path` does, and also require the suffix of a prediction format."""
    if Path(path).suffix.lower() not in (".npz", ".csv"):
        raise KoopmanError(f"cannot infer the format of {path}; use the suffix .npz or .csv")
    return check_output_path(path)


def save_predictions(model: Model, data: Dataset, path: PathLike, steps: int = 50, stride: int = 1) -> int:
    """Write a forecast from every `stride`-th row of `data` whose future inputs are logged.

    Args:
        model: The model to run.
        data: Episodes with the model's channels and sample period.
        path: A name that ends in `.npz` or `.csv`.
        steps: The forecast horizon.
        stride: The number of rows between forecasts.

    Returns:
        The number of forecasts.

    Raises:
        KoopmanError: If there would be no forecasts or too many, or `path` cannot be written.
    """
    check_forecast_request(model, data, steps, stride)
    trailing_row_count = steps - 1 if model.input_names else 0
    count = sum(len(range(0, len(episode) - trailing_row_count, stride)) for episode in data.episodes)
    if not count:
        raise KoopmanError(f"no episode has inputs for {steps} steps; reduce --steps")
    if count * steps * len(model.state_names) > MAX_VALUE_COUNT:
        raise KoopmanError(
            f"{count} forecasts exceed the limit of {MAX_VALUE_COUNT} values; "
            "increase --stride, or use --start and --end"
        )
    batches = _iterate_predictions(model, data, steps, trailing_row_count, stride)
    with write_atomically(check_prediction_path(path)) as temporary_path:
        if temporary_path.suffix.lower() == ".npz":
            _write_npz(temporary_path, model, batches, count, steps)
        else:
            _write_csv(temporary_path, model, batches)
    return count


def _iterate_predictions(
    model: Model, data: Dataset, steps: int, trailing_row_count: int, stride: int
) -> Iterator[_PredictionBatch]:
    config = ResamplingConfig.from_schema(data if data.sampling else model)
    for batch in iterate_batches(data, steps, 0, trailing_row_count, stride):
        states, inputs = batch.get_windows(model.history)
        # Angles and quaternion signs are wrapped as the live predictor wraps them.
        forecasts = model.forecast(config.wrap_states(states), inputs, steps)
        episode_indices = np.full(len(forecasts), batch.episode_index)
        yield _PredictionBatch(episode_indices, batch.episode.time[batch.start_rows], forecasts)


def _write_npz(path: Path, model: Model, batches: Iterable[_PredictionBatch], count: int, steps: int) -> None:
    """Write the archive one batch at a time, since the forecasts may total gigabytes."""
    header = {"descr": "<f8", "fortran_order": False, "shape": (count, int(steps), len(model.state_names))}
    episode_indices = []
    start_times = []
    with ZipFile(path, "w") as archive:
        with archive.open("forecast.npy", "w", force_zip64=True) as file:
            np.lib.format.write_array_header_1_0(file, header)
            for batch in batches:
                file.write(batch.forecasts.astype("<f8", copy=False).tobytes())
                episode_indices.append(batch.episode_indices)
                start_times.append(batch.start_times)
        other_arrays = {
            "episode": np.concatenate(episode_indices),
            "time": np.concatenate(start_times),
            "names": np.asarray(model.state_names),
            "dt": np.asarray(model.dt),
        }
        for name, array in other_arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, array)


def _write_csv(path: Path, model: Model, batches: Iterable[_PredictionBatch]) -> None:
    names = [f"'{name}" if name.startswith(_FORMULA_PREFIXES) else name for name in model.state_names]
    # "%s" prints the shortest text that parses back to the same double.
    formats = ["%d", "%.9f", "%d", "%.9f", *["%s"] * len(names)]
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerow(["episode", "start", "step", "time", *names])
        for batch in batches:
            batch_size, step_count, state_count = batch.forecasts.shape
            episode_indices = np.repeat(batch.episode_indices, step_count)
            start_times = np.repeat(batch.start_times, step_count)
            steps = np.tile(np.arange(1, step_count + 1), batch_size)
            states = batch.forecasts.reshape(-1, state_count)
            table = np.column_stack(
                [episode_indices, start_times, steps, start_times + steps * model.dt, states]
            )
            np.savetxt(file, table, formats, delimiter=",")
