"""Health checks of a model on new data, shared by the live predictor and offline evaluation."""

from collections.abc import Sequence
from typing import NamedTuple, TypedDict

import numpy as np

from koopman_ros.data.dataset import Episode
from koopman_ros.data.memory_mapping import release_pages
from koopman_ros.models.novelty import TEST_NAMES
from koopman_ros.models.parts import ModelParts

MAX_ERROR_RATIO = 10.0  # an NMSE above this multiple of the validation NMSE raises a warning
NEGLIGIBLE_NMSE = 1e-3  # never raises a warning
WARNING_HOLD_HOPS = 30  # a warning stays active for this many hops after the last score above 1
CHUNK_ROWS = 5000  # scored at once


class EpisodeScores(NamedTuple):
    """The novelty scores of the windows of one episode."""

    end_rows: np.ndarray  # (windows,) the index of each window's last row
    scores: np.ndarray  # as in `NoveltyScores`
    channel_indices: np.ndarray  # as in `NoveltyScores`


class HealthWarning(TypedDict):
    """An interval of out-of-distribution windows.

    `start` and `end` are in seconds from the log's first sample, like the arguments of `read`.
    """

    episode: int
    start: float
    end: float
    message: str


class HealthReport(TypedDict):
    """The result of `assess_health`, as JSON values. A value is None where it could not be computed."""

    ok: bool
    message: str
    nmse: float
    validation_nmse: float | None
    novelty: float | None  # the highest score of any window
    share_outside: float | None  # the fraction of windows with a score above 1
    warnings: list[HealthWarning]


def describe_novelty(model: ModelParts, scores: np.ndarray, channel_index: int) -> str:
    """Return the warning for one window, or "" if it is within the training distribution.

    Args:
        model: The model that gives the channel names.
        scores: The window's row of `NoveltyScores.scores`.
        channel_index: The window's entry of `NoveltyScores.channel_indices`.
    """
    if not (scores > 1).any():
        return ""
    channel_name = [*model.state_names, *model.input_names][channel_index]
    causes = {
        "range": f"{channel_name} is beyond its range",
        "response": "the response has changed, as with a weak motor",
        "setting": "an operating condition, such as the load, is beyond its range",
    }
    first_failed_test = TEST_NAMES[np.argmax(scores > 1)]
    return f"outside the training conditions: {causes[first_failed_test]}"


def describe_excess_error(model: ModelParts, nmse: float) -> str:
    """Return a warning if `nmse`, over at most the model's horizon, far exceeds that in validation, or ""."""
    if nmse > max(MAX_ERROR_RATIO * model.scores.get("nmse", np.inf), NEGLIGIBLE_NMSE):
        return f"the forecast error is over {MAX_ERROR_RATIO:g} times that in validation"
    return ""


def score_episode(model: ModelParts, episode: Episode) -> EpisodeScores:
    """Run the novelty tests along `episode`. The result is empty if the model has no novelty detector.

    Windows end where the timestamp is a multiple of the hop duration, as they do in the predictor.
    """
    end_rows = [np.empty(0, int)]
    scores = [np.empty((0, len(TEST_NAMES)))]
    channel_indices = [np.empty(0, int)]
    detector = model.novelty_detector
    if detector is not None:
        hop_row_count = detector.hop_row_count
        window_row_count = detector.window_row_count
        first_row = -(round(episode.time[0] / model.dt) + window_row_count - 1) % hop_row_count
        chunk_stride = CHUNK_ROWS // hop_row_count * hop_row_count
        for start in range(first_row, len(episode) - window_row_count + 1, chunk_stride):
            chunk = episode[start : start + window_row_count + chunk_stride - hop_row_count]
            summaries = detector.summarize_hops(model.normalizer, chunk.states, chunk.inputs[:-1])
            result = detector.score_windows(summaries)
            end_rows.append(start + window_row_count - 1 + hop_row_count * np.arange(len(result.scores)))
            scores.append(result.scores)
            channel_indices.append(result.channel_indices)
            release_pages()
    return EpisodeScores(np.concatenate(end_rows), np.concatenate(scores), np.concatenate(channel_indices))


def assess_health(model: ModelParts, episodes: Sequence[Episode], nmse: float) -> HealthReport:
    """Apply the predictor's health checks to logged episodes.

    Args:
        model: The model to assess.
        episodes: Episodes with the model's channels.
        nmse: The model's error on them, over at most its validation horizon.
    """
    warnings: list[HealthWarning] = []
    window_count = 0
    novel_window_count = 0
    max_score = 0.0
    for index, episode in enumerate(episodes):
        result = score_episode(model, episode)
        novel_windows = np.flatnonzero((result.scores > 1).any(axis=1))
        window_count += len(result.end_rows)
        novel_window_count += len(novel_windows)
        max_score = max(max_score, result.scores.max(initial=0))
        for group in _group_windows(novel_windows):
            times = episode.time[result.end_rows[group[[0, -1]]]] - episode.info.get("time_origin", 0.0)
            start, end = times.round(6).tolist()
            message = describe_novelty(model, result.scores[group[0]], result.channel_indices[group[0]])
            episode_index = episode.info.get("episode_index", index)  # from before screening split episodes
            warnings.append(HealthWarning(episode=episode_index, start=start, end=end, message=message))

    problem = warnings[0]["message"] if warnings else describe_excess_error(model, nmse)
    status = (
        "within the training conditions" if window_count else "too few rows for out-of-distribution detection"
    )
    return HealthReport(
        ok=not problem,
        message=problem or status,
        nmse=nmse,
        validation_nmse=model.scores.get("nmse"),
        novelty=float(max_score) if window_count else None,
        share_outside=novel_window_count / window_count if window_count else None,
        warnings=warnings,
    )


def _group_windows(window_indices: np.ndarray) -> list[np.ndarray]:
    """Split sorted `window_indices` wherever a warning would have expired between two of them."""
    if not len(window_indices):
        return []
    return np.split(window_indices, 1 + np.flatnonzero(np.diff(window_indices) > WARNING_HOLD_HOPS))
