"""A test that distinguishes real events from recording errors: only real events affect the states."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from koopman_ros.data.dataset import Episode
from koopman_ros.data.screening.access import Segment, sample_windows

ROWS_BEFORE = 48
ROWS_AFTER = 10  # allows for an actuator's dead time
ROWS_AFTER_STATE_EVENT = 3  # an impact acts on all states at once
MAX_DIFFERENCE_ORDER = 3
MAX_EVENT_COUNT = 32  # tested per group
MAX_RATIO = 1000.0  # bounds the weight of one event that starts from exact rest
_REFERENCE_WINDOW_COUNT = 2048


class ResponseTest:
    """Compares the finite differences of the states after an event with those before it.

    The cells of all `candidates` are ignored, so that simultaneous errors do not confirm each other.
    """

    def __init__(self, episodes: Sequence[Episode], candidates: Iterable[Segment]) -> None:
        self._episodes = episodes
        self._state_count = episodes[0].states.shape[1]
        segments_by_episode = defaultdict(list)
        for segment in candidates:
            if segment.column < self._state_count:
                segments_by_episode[segment.episode_index].append(segment[1:])
        self._candidates = {index: np.array(segments) for index, segments in segments_by_episode.items()}

    def has_response(self, events: Sequence[Segment], relative_size: float) -> bool:
        """Return whether some state responds to a group of n similar `events`.

        For one state and difference order, the geometric mean of max|after| / max|before| must exceed
        r ** (1 / sqrt(n)), with r = sqrt(relative_size) clipped to [4, 20]. `relative_size` is the size of
        the events as a multiple of their channel's usual variation. One or two events can coincide with
        ordinary motion, so their response must also reach the 99.5 % quantile of the whole log.
        """
        events = events[:: -(-len(events) // MAX_EVENT_COUNT)]
        before, after = np.stack([self._measure_activity(event) for event in events], axis=1)
        ratios = (after / np.maximum(before, 1e-300)).clip(1 / 4, MAX_RATIO)
        counts = np.isfinite(ratios).sum(axis=0)
        scores = np.nansum(np.log(ratios), axis=0) / np.sqrt(counts.clip(1))
        responds = scores > np.log(np.clip(np.sqrt(relative_size), 4, 20))
        if responds.any() and len(events) < 3:
            responds &= np.fmax.reduce(after, axis=0) >= self._reference_activity
        return bool(responds.any())

    def _measure_activity(self, event: Segment) -> np.ndarray:
        """Return the largest |difference| before and after the onset, (2, orders, states); NaN if unknown."""
        states = self._episodes[event.episode_index].states
        first = max(0, event.start - ROWS_BEFORE)
        stop = min(event.stop, event.start + ROWS_AFTER) + ROWS_AFTER
        window = np.array(states[first:stop], float)
        onset = event.start - first
        activity = np.full((2, MAX_DIFFERENCE_ORDER, self._state_count), np.nan)
        if onset < ROWS_AFTER:
            return activity
        # Flags and quantised channels step from zero activity by chance.
        is_discrete = (np.diff(window[onset:], axis=0) == 0).sum(axis=0) > (len(window) - onset) / 2
        window[:, is_discrete] = np.nan
        candidates = self._candidates.get(event.episode_index, np.empty((0, 3), int))
        for column, start, end in candidates[(candidates[:, 1] <= stop) & (candidates[:, 2] >= first)]:
            window[max(0, start - 1 - first) : end + 1 - first, column] = np.nan
        if event.column < self._state_count:
            window = window[: event.stop - first + ROWS_AFTER_STATE_EVENT]
        for order in range(1, MAX_DIFFERENCE_ORDER + 1):
            differences = np.abs(np.diff(window, order, axis=0))
            boundary = onset - order - 1
            activity[0, order - 1] = np.fmax.reduce(differences[:boundary])
            activity[1, order - 1] = np.fmax.reduce(differences[boundary:])
        return activity

    @cached_property
    def _reference_activity(self) -> np.ndarray:
        """The 99.5 % quantile of each |difference|, (orders, states)."""
        windows = sample_windows(self._episodes, _REFERENCE_WINDOW_COUNT, MAX_DIFFERENCE_ORDER + 1)
        states = windows[..., : self._state_count]
        orders = range(1, MAX_DIFFERENCE_ORDER + 1)
        differences = np.abs([np.diff(states, order, axis=1)[:, 0] for order in orders])
        return np.quantile(differences, 0.995, axis=1, method="lower")
