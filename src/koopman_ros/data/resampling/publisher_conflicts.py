"""Detects two publishers that report the same channels on one topic, in bags and on live topics.

A bag does not record the publisher, so the evidence is in the samples. A sample is an *insertion* if it is
far from its two neighbours, which agree, and they are one sampling interval apart. An impact is no insertion:
its neighbours are two intervals apart. Periodic insertions are a conflict.

If one side of the conflict repeats the same message, as `joint_state_publisher` does with zeros, it measures
nothing, and its messages are excluded. Otherwise the conflict is *ambiguous*: either side may be the robot.
"""

import numpy as np
from numba import njit

# The detector's state for one channel. Suffix 1 is the last sample, suffix 2 the one before; times in ns.
CHANNEL_STATE = np.dtype(
    [
        ("sample_count", "i8"),
        ("value_1", "f8"),
        ("value_2", "f8"),
        ("time_1", "i8"),
        ("interval_1", "f8"),  # from sample 2 to sample 1
        ("interval_2", "f8"),
        ("hash_1", "u8"),  # of the whole message; never 0
        ("spike_value", "f8"),  # of the last spike
        ("resolution", "f8"),  # the smallest non-zero change
        ("mean_interval", "f8"),  # moving average between samples that are not spikes; 0 if unknown
        ("jitter", "f8"),  # moving average of the absolute deviation from `mean_interval`
        ("expected_interval", "f8"),  # from training; infinite if unknown
        ("spike_run_length", "i8"),  # consecutive spikes, up to sample 2
        ("score", "i8"),  # cumulative evidence of a conflict
        ("insertion_index", "i8"),  # `sample_count` at the last insertion
        ("insertion_spacing", "i8"),  # samples between the last two insertions
        ("insertion_hash", "u8"),
        ("neighbour_hash", "u8"),
        ("candidate_hash", "u8"),  # the message that recurs in insertions
        ("candidate_count", "i8"),
        ("excluded_hash", "u8"),  # the constant publisher's message; 0 if there is none
        ("last_conflict_time", "i8"),  # receive time
        ("excluded_count", "i8"),
        ("is_ambiguous", "?"),
        ("has_distinct_messages", "?"),  # False for a channel that only a constant publisher reports
    ],
    align=True,
)

NO_TIMEOUT = 1 << 62
LIVE_TIMEOUT_NS = 3 * 10**9  # without evidence for this long, a conflict on a live topic has ended

_MAX_RETURN_RATIO = 0.25  # the distance between a spike's neighbours, relative to its height
_MIN_SPIKE_RESOLUTIONS = 8  # a smaller spike may be quantization noise
_MAX_STEADY_JITTER = 0.15  # relative to `mean_interval`
_MAX_INTERVAL_NS = 1e10  # a longer interval is a gap or a change of clock
_MIN_ALTERNATION_LENGTH = 32  # consecutive spikes that indicate two publishers of equal rate
_STEADY_SCORE = 3  # confirms a constant publisher beside a steady stream
_CERTAIN_SCORE = 20  # confirms any conflict
_SCORE_PENALTY = 2  # for a spike that is no periodic insertion


def create_detector_state(expected_intervals: np.ndarray) -> np.ndarray:
    """Return a `CHANNEL_STATE` for each of `expected_intervals` [s], which are infinite if unknown."""
    state = np.zeros(len(expected_intervals), CHANNEL_STATE)
    state["resolution"] = np.inf
    state["expected_interval"] = expected_intervals * 1e9
    return state


class ConflictScanner:
    """Scans all messages of one topic in a bag, so that a conflict is excluded from its first message on."""

    def __init__(self) -> None:
        self._state = create_detector_state(np.zeros(0))

    def scan_batch(self, stamps: np.ndarray, received: np.ndarray, values: np.ndarray) -> None:
        """Update the detector. Times are (messages,) [ns]; later `values` (messages, fields) may be wider."""
        new_count = values.shape[1] - len(self._state)
        if new_count > 0:
            self._state = np.concatenate([self._state, create_detector_state(np.full(new_count, np.inf))])
        if _may_contain_insertions(stamps, received, values):
            _scan_messages(stamps, received, values, self._state)

    @property
    def excluded_columns(self) -> np.ndarray:
        """The fields that a constant publisher reports in addition to another publisher."""
        return np.flatnonzero(self._state["excluded_hash"])

    @property
    def ambiguous_columns(self) -> np.ndarray:
        """The fields of which two publishers report different, varying values."""
        return np.flatnonzero(self._state["is_ambiguous"])

    def find_excluded_values(self, values: np.ndarray) -> np.ndarray:
        """Return a mask of the entries of `values` (messages, fields) from a constant publisher."""
        hashes = self._state["excluded_hash"][self.excluded_columns]
        is_excluded = np.isin(_hash_messages(values), hashes)
        return is_excluded[:, None] & self._state["has_distinct_messages"][: values.shape[1]]


def _may_contain_insertions(stamps: np.ndarray, received: np.ndarray, values: np.ndarray) -> bool:
    """Return False if the messages are equally spaced, complete, and do not repeat with a period of two."""
    intervals = np.diff(np.where(stamps > 0, stamps, received))
    if len(intervals) < _MIN_ALTERNATION_LENGTH or intervals.max() >= 1.1 * intervals.min():
        return True
    stride = _MIN_ALTERNATION_LENGTH // 2 - 1  # odd, to visit both parities
    repeats = values[2::stride] == values[:-2:stride]
    return bool(repeats.all(axis=1).any() or np.isnan(values).any())


@njit(cache=True, inline="always")
def _hash_message(values: np.ndarray, row: int) -> np.uint64:
    message_hash = np.uint64(0)
    for column in range(values.shape[1]):
        if np.isfinite(values[row, column]):
            bits = np.float64(values[row, column]).view(np.uint64)
            bits = (bits ^ (bits >> np.uint64(32))) + np.uint64(column + 1)
            message_hash = (message_hash ^ bits) * np.uint64(0x9E3779B97F4A7C15)
    return message_hash | np.uint64(1)


@njit(cache=True)
def _hash_messages(values: np.ndarray) -> np.ndarray:
    hashes = np.empty(len(values), np.uint64)
    for row in range(len(values)):
        hashes[row] = _hash_message(values, row)
    return hashes


@njit(cache=True)
def _scan_messages(stamps: np.ndarray, received: np.ndarray, values: np.ndarray, state: np.ndarray) -> None:
    message = np.empty((1, values.shape[1]))
    for row in range(len(values)):
        for column in range(values.shape[1]):
            message[0, column] = values[row, column]
        filter_message(stamps[row], received[row], message, state, len(state), NO_TIMEOUT)


@njit(cache=True)
def filter_message(
    stamp: int, received: int, values: np.ndarray, state: np.ndarray, state_count: int, timeout: int
) -> bool:
    """Update `state` with one message, and set its conflicting `values` (1, channels) to NaN.

    Only the first `state_count` channels can start a conflict: both publishers of a command do act on the
    robot. Times are in ns. Returns whether this message confirmed a conflict, so that earlier rows are wrong.
    """
    message_hash = _hash_message(values, 0)
    time = stamp if stamp > 0 else received
    is_excluded = False
    for column in range(values.shape[1]):
        channel = state[column]
        if channel.excluded_hash or channel.is_ambiguous:
            if received - channel.last_conflict_time > timeout:
                channel.excluded_hash = 0
                channel.is_ambiguous = False
            is_excluded |= channel.excluded_hash == message_hash

    is_confirmed = False
    for column in range(values.shape[1]):
        channel = state[column]
        value = values[0, column]
        if not np.isfinite(value):
            continue
        channel.has_distinct_messages |= channel.sample_count > 0 and channel.hash_1 != message_hash
        if is_excluded and channel.has_distinct_messages:
            if channel.excluded_hash != message_hash:
                channel.excluded_hash = message_hash
                channel.is_ambiguous = False
                channel.score = 0
            channel.last_conflict_time = received
            channel.excluded_count += 1
            values[0, column] = np.nan
            continue

        interval = float(time - channel.time_1)
        if channel.sample_count >= 2 and column < state_count:
            height = abs(channel.value_1 - channel.value_2)
            distance = abs(value - channel.value_2)
            is_spike = distance < _MAX_RETURN_RATIO * height
            for change in (height, distance, abs(channel.value_1 - channel.spike_value) * is_spike):
                if 0 < change < channel.resolution:
                    channel.resolution = change
            if is_spike:
                channel.spike_value = channel.value_1
            if is_spike and height > _MIN_SPIKE_RESOLUTIONS * channel.resolution:
                channel.spike_run_length += 1
                is_confirmed |= _score_spike(state, column, interval, message_hash, received)
            else:
                if not channel.spike_run_length and 0 < channel.interval_1 < _MAX_INTERVAL_NS:
                    mean = channel.mean_interval or channel.interval_1
                    error = min(channel.interval_1 - mean, 3 * mean)
                    channel.mean_interval = mean + 0.1 * error
                    channel.jitter += 0.1 * (abs(error) - channel.jitter)
                channel.spike_run_length = 0
        channel.sample_count += 1
        channel.value_2 = channel.value_1
        channel.value_1 = value
        channel.interval_2 = channel.interval_1
        channel.interval_1 = interval
        channel.time_1 = time
        channel.hash_1 = message_hash
        if channel.is_ambiguous:
            channel.excluded_count += 1
            values[0, column] = np.nan
    return is_confirmed


@njit(cache=True)
def _score_spike(
    state: np.ndarray, column: int, interval: float, message_hash: np.uint64, received: int
) -> bool:
    """Score a channel's last sample, which is a spike. Returns whether that confirmed a conflict.

    `interval` [ns], `message_hash` and `received` [ns] refer to the message that follows the spike.
    """
    channel = state[column]
    _update_candidate(state, column, message_hash)
    has_constant_side = channel.candidate_count >= _STEADY_SCORE - 1
    span = channel.interval_1 + interval
    is_insertion = 0.5 * channel.mean_interval < span < 1.5 * channel.mean_interval
    if channel.spike_run_length >= _MIN_ALTERNATION_LENGTH:
        # Publishers of equal rate leave no interval to compare with. Oscillation at the Nyquist frequency
        # alternates too, but has neither a constant side nor intervals that alternate.
        asymmetry = abs(interval - channel.interval_1)
        has_alternating_intervals = asymmetry > max(0.1 * span, 4 * abs(interval - channel.interval_2))
        is_insertion |= has_alternating_intervals
        is_insertion |= has_constant_side and span < 1.5 * channel.expected_interval

    spacing = channel.sample_count - channel.insertion_index
    is_periodic = channel.score < 2 or abs(spacing - channel.insertion_spacing) <= 2 + spacing // 4
    if is_insertion:
        channel.insertion_index = channel.sample_count
        channel.insertion_spacing = spacing
    if not (is_insertion and is_periodic):
        channel.score = max(channel.score - _SCORE_PENALTY, 0)
        return False
    channel.score = min(channel.score + 1, _CERTAIN_SCORE)

    is_steady = channel.jitter <= _MAX_STEADY_JITTER * channel.mean_interval
    is_certain = channel.score == _CERTAIN_SCORE
    if has_constant_side and not channel.excluded_hash:
        if is_certain or (is_steady and channel.score >= _STEADY_SCORE):
            channel.excluded_hash = channel.candidate_hash
            channel.is_ambiguous = False
            channel.last_conflict_time = received
            channel.score = 0
            return True
    elif is_certain:
        was_ambiguous = channel.is_ambiguous
        channel.is_ambiguous = True
        channel.last_conflict_time = received
        return not was_ambiguous
    return False


@njit(cache=True)
def _update_candidate(state: np.ndarray, column: int, message_hash: np.uint64) -> None:
    """Count consecutive spikes in which one message recurs, as the spike or as its neighbour."""
    channel = state[column]
    spike_recurs = channel.hash_1 == channel.insertion_hash or channel.hash_1 == channel.neighbour_hash
    neighbour_recurs = message_hash == channel.insertion_hash or message_hash == channel.neighbour_hash
    if spike_recurs != neighbour_recurs:
        recurring = channel.hash_1 if spike_recurs else message_hash
        channel.candidate_count = channel.candidate_count + 1 if recurring == channel.candidate_hash else 1
        channel.candidate_hash = recurring
    elif not spike_recurs:
        channel.candidate_count = 0
    channel.insertion_hash = channel.hash_1
    channel.neighbour_hash = message_hash
