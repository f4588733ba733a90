"""Logs whose unit differs from that of the other logs, such as degrees among radians."""

from collections import defaultdict
from typing import NamedTuple, Protocol

import numpy as np

from koopman_ros.data.dataset import Dataset, Episode
from koopman_ros.data.screening.access import sample_windows

CONVERSIONS = {
    180 / np.pi: "degrees instead of radians",
    np.pi / 180: "radians instead of degrees",
    1000.0: "millimetres instead of metres",
    0.001: "metres instead of millimetres",
}
SPREAD_TOLERANCE = 2.5  # the factor by which a channel's spread may differ between logs in one unit
MIN_ROW_COUNT = 40
WINDOW_ROW_COUNT = 3  # two rows predict the third
SPREAD_ROW_COUNT = 256
FIT_WINDOW_COUNT = 1024
MAX_FIT_COLUMN_COUNT = 64


class GatherFunction(Protocol):
    """An all-gather among the training processes."""

    def __call__[T](self, value: T, /) -> list[T]:
        """Return the `value` of every process, in rank order."""


class _Conversion(NamedTuple):
    columns: list[int]
    factor: float  # a key of CONVERSIONS


class UnitMismatch(NamedTuple):
    """A log in which `columns` are `factor` times as large as in the other logs."""

    episode_indices: list[int]
    columns: list[int]
    factor: float  # a key of CONVERSIONS


def find_unit_mismatches(data: Dataset, gather: GatherFunction) -> list[UnitMismatch]:
    """Return the logs that obey the dynamics of the others only after a conversion of units.

    A log is the episodes of one source, or one episode without a source. The reference is the lower median
    of the logs' spreads on all ranks, so of two logs the one with the larger numbers is reported.
    """
    logs = _group_by_source(data)
    episodes = [[data.episodes[index] for index in indices] for indices in logs]
    spreads = [sample_windows(log, SPREAD_ROW_COUNT)[:, 0].std(axis=0) for log in episodes]
    all_spreads = [spread for rank_spreads in gather(spreads) for spread in rank_spreads]
    if len(all_spreads) < 2:
        return []
    reference = np.quantile(np.unique(all_spreads, axis=0), 0.5, axis=0, method="lower")
    if not any(_match_conversion(spread, reference) for spread in all_spreads):
        return []

    conversions = [_match_conversion(spread, reference) for spread in spreads]
    typical = [
        episode
        for log, spread in zip(episodes, spreads, strict=True)
        if _is_spread_similar(spread, reference)[reference > 0].mean() >= 0.8
        for episode in log
    ]
    rank_samples = gather(sample_windows(typical, FIT_WINDOW_COUNT, WINDOW_ROW_COUNT) if typical else None)
    samples = [sample for sample in rank_samples if sample is not None]
    if not samples:
        return []
    reference_windows = np.unique(np.concatenate(samples), axis=0)
    return [
        UnitMismatch(indices, *conversion)
        for indices, log, conversion in zip(logs, episodes, conversions, strict=True)
        if conversion and _is_explained_by_conversion(log, reference_windows, *conversion)
    ]


def _group_by_source(data: Dataset) -> list[list[int]]:
    logs = defaultdict(list)
    for index, episode in enumerate(data.episodes):
        if len(episode) >= WINDOW_ROW_COUNT:
            logs[episode.info.get("source", episode.info.get("episode_index", index))].append(index)
    return [log for log in logs.values() if sum(len(data.episodes[i]) for i in log) >= MIN_ROW_COUNT]


def _is_spread_similar(spread: np.ndarray, reference: np.ndarray) -> np.ndarray:
    return (spread < SPREAD_TOLERANCE * reference) & (reference < SPREAD_TOLERANCE * spread)


def _match_conversion(spread: np.ndarray, reference: np.ndarray) -> _Conversion | None:
    """Return columns and a factor that bring 80 % of the moving columns near the `reference` spread."""
    is_moving = (spread > 0) & (reference > 0)
    log_ratios = np.log(np.where(is_moving, spread, 1.0) / np.where(is_moving, reference, 1.0))
    for factor in CONVERSIONS:
        is_scaled = log_ratios / np.log(factor) > 0.5
        is_near = _is_spread_similar(spread, reference * np.where(is_scaled, factor, 1.0))
        if (is_scaled & is_near).any() and is_near[is_moving].mean() >= 0.8:
            return _Conversion(np.flatnonzero(is_scaled).tolist(), factor)
    return None


def _is_explained_by_conversion(
    log: list[Episode], reference_windows: np.ndarray, columns: list[int], factor: float
) -> bool:
    """Return whether one ARX model fits `log` and the reference with the conversion, but not without it.

    A log whose true amplitude is larger fits without it, since its noise and its input gain are not scaled.
    """
    state_count = log[0].states.shape[1]
    windows = sample_windows(log, FIT_WINDOW_COUNT, WINDOW_ROW_COUNT)
    converted = windows.copy()
    converted[..., columns] /= factor
    spread = reference_windows[:, 0].std(axis=0)
    moving = np.flatnonzero(spread > 0)
    moving = moving[np.argsort(~np.isin(moving, columns), kind="stable")]  # scaled columns first
    states = moving[moving < state_count][:MAX_FIT_COLUMN_COUNT]
    inputs = moving[moving >= state_count][:MAX_FIT_COLUMN_COUNT]
    selected = np.concatenate([states, inputs])
    mean = reference_windows[:, 0].mean(axis=0)
    reference, original, converted = (
        (part - mean)[..., selected] / spread[selected] for part in (reference_windows, windows, converted)
    )
    baseline = _compute_residuals([reference], len(states))
    # Only states that the reference predicts count, since the noise of a robot at rest fits any scale.
    is_predictable = baseline < 0.5
    if not is_predictable.any():
        return False
    original_ratios = _compute_residuals([reference, original], len(states)) / baseline
    converted_ratios = _compute_residuals([reference, converted], len(states)) / baseline
    fits_converted = np.median(converted_ratios[is_predictable]) < 3
    return bool(fits_converted and (original_ratios > 5 * converted_ratios)[is_predictable].any())


def _compute_residuals(parts: list[np.ndarray], state_count: int) -> np.ndarray:
    """Fit x[k + 1] to two rows of states and inputs on all `parts` (windows, 3, columns) by least squares.

    Returns the RMS residual of each state in the part that fits worst, (states,), at least 1e-6.
    """
    windows = np.concatenate(parts)
    regressors = np.column_stack([windows[:, :-1].reshape(len(windows), -1), np.ones(len(windows))])
    targets = windows[:, -1, :state_count]
    residuals = targets - regressors @ np.linalg.lstsq(regressors, targets, rcond=None)[0]
    boundaries = np.cumsum([len(part) for part in parts])[:-1]
    errors = [np.sqrt(np.mean(part**2, axis=0)) for part in np.split(residuals, boundaries)]
    return np.max(errors, axis=0).clip(1e-6)
