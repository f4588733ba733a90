"""Screening a data set: the detectors in order, each followed by its repair."""

import logging
from dataclasses import replace

import numpy as np

from koopman_ros.data.dataset import Dataset
from koopman_ros.data.screening.access import Segment
from koopman_ros.data.screening.frozen import find_frozen_segments
from koopman_ros.data.screening.notes import describe_frozen, describe_outliers, describe_unit_mismatch
from koopman_ros.data.screening.profile import Profile, compute_profile
from koopman_ros.data.screening.repair import remove_rows, treat_as_missing
from koopman_ros.data.screening.sentinels import find_sentinels
from koopman_ros.data.screening.spikes import find_spikes
from koopman_ros.data.screening.units import GatherFunction, find_unit_mismatches
from koopman_ros.errors import KoopmanError

MAX_SENTINEL_PASS_COUNT = 8  # each pass removes the largest sentinels of every column
MAX_MAGNITUDE = 1e100  # sums of squares of larger values can overflow

logger = logging.getLogger("koopman_ros")


def screen_dataset(
    data: Dataset, gather: GatherFunction = lambda value: [value], log_findings: bool = True
) -> Dataset:
    """Return `data` without sentinels, spikes, frozen segments and logs in other units.

    Time and memory are linear in the rows, the result is deterministic, and `data` is not modified. New
    findings are logged as warnings, and added to `screening_notes` and `notes`.

    Args:
        data: The episodes of this process. Returned unchanged unless `data.needs_screening`.
        gather: Exchanges a value among the ranks under torchrun. Every rank gets the notes of all.
        log_findings: False on all ranks but one.
    """
    if not any(gather(data.needs_screening)):
        return data
    known_notes = data.screening_notes
    with np.errstate(over="ignore", invalid="ignore"):
        data = _remove_faults(_add_episode_indices(data))
        mismatches = find_unit_mismatches(data, gather)
        if mismatches:
            notes = [describe_unit_mismatch(data, mismatch) for mismatch in mismatches]
            indices = [index for mismatch in mismatches for index in mismatch.episode_indices]
            segments = [Segment(index, 0, 0, len(data.episodes[index])) for index in indices]
            data = _add_notes(remove_rows(data, segments), notes)
            data = _remove_faults(data)  # the large steps of those logs masked small spikes in the others
    data = _add_notes(data, [note for notes in gather(data.screening_notes) for note in notes])
    for note in data.screening_notes:
        if log_findings and note not in known_notes:
            logger.warning(note)
    return replace(data, needs_screening=False)


def remove_sentinels(data: Dataset, magnitudes: np.ndarray) -> Dataset:
    """Return `data` without sentinels. Readers call this, so it scans a column only if a sample is suspect.

    Args:
        data: The episodes to screen.
        magnitudes: The largest |value| of each column, in `data` or in its source, (columns,).
    """
    with np.errstate(over="ignore", invalid="ignore"):
        for _ in range(MAX_SENTINEL_PASS_COUNT):
            segments = find_sentinels(data, magnitudes)
            if not segments:
                break
            data = _repair_outliers(data, segments, "sentinel")
            magnitudes = compute_profile(data.episodes).magnitude
    return data


def _remove_faults(data: Dataset) -> Dataset:
    """Apply the detectors that need no other log."""
    if not data.episodes:  # a rank's shard may be empty
        return data
    profile = compute_profile(data.episodes)
    _check_magnitudes(data, profile, np.finfo(float).max)
    repaired = remove_sentinels(data, profile.magnitude)
    if repaired is not data:
        data = repaired
        profile = compute_profile(data.episodes)
    spikes = find_spikes(data, profile)
    if spikes:
        data = _repair_outliers(data, spikes, "spike")
        profile = compute_profile(data.episodes)
    _check_magnitudes(data, profile, MAX_MAGNITUDE)
    frozen = find_frozen_segments(data, profile)
    if frozen:
        data = _add_notes(remove_rows(data, frozen), describe_frozen(data, frozen))
    return data


def _repair_outliers(data: Dataset, segments: list[Segment], kind: str) -> Dataset:
    note = describe_outliers(data, segments, kind)
    data = treat_as_missing(data, segments)
    if not data.episodes:
        raise KoopmanError(f"no rows are left after screening. {note} Deselect those channels")
    return _add_notes(data, [note])


def _check_magnitudes(data: Dataset, profile: Profile, limit: float) -> None:
    for column in np.flatnonzero(~(profile.magnitude <= limit)):
        name = (data.state_names + data.input_names)[column]
        if np.isfinite(profile.magnitude[column]):
            raise KoopmanError(
                f"'{name}' reaches {profile.magnitude[column]:.3g}, above the limit of {limit:g}; "
                "rescale the channel, or remove the rows in which it diverges"
            )
        raise KoopmanError(
            f"'{name}' contains NaN or infinity; split the episode at that row, or remove the channel"
        )


def _add_episode_indices(data: Dataset) -> Dataset:
    """Record each episode's index, by which notes and warnings name it after episodes are split."""
    episodes = [
        replace(episode, info=episode.info | {"episode_index": index})
        for index, episode in enumerate(data.episodes)
        if len(episode)
    ]
    return replace(data, episodes=episodes)


def _add_notes(data: Dataset, notes: list[str]) -> Dataset:
    return replace(
        data,
        notes=list(dict.fromkeys(data.notes + notes)),
        screening_notes=list(dict.fromkeys(data.screening_notes + notes)),
    )
