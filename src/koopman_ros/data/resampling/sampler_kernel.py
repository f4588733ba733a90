"""The Numba kernel of the sampler.

Each incoming value writes the cells of its channel, in a ring buffer, for the rows since that channel's
previous value. A row is emitted when every state channel has reached its time, and only if all of its state
cells were written, so a gap produces no rows. A row is identified by its step: its time divided by dt.
All times are in nanoseconds. Nothing is allocated, so `_nrt=False` can omit the atomic reference counting
of the arrays, which would take half of the time.
"""

from typing import NamedTuple

import numpy as np
from numba import njit

from koopman_ros.messages.decoder import NO_STAMP

# The relation of a row to the previously emitted row.
CONTINUES_EPISODE = 0
STARTS_EPISODE = 1
MISSING_INPUTS = 2

UNSET = -(1 << 62)  # a time, step or tag that has no value yet
UNLIMITED = 1 << 62  # a gap limit that is never exceeded
CLOCK_SAMPLE_COUNT = 32
MAX_ANGLE = 499.0  # a jump of a wrapping angle to a larger magnitude is a sentinel for missing data

_MAX_FIRST_ANGLE = 1e9  # a log may start after many turns
_SNAP_TOLERANCE_NS = 1000  # the rounding error of stamps that were computed in floating-point seconds
_MAX_ZERO_STAMP_COUNT = 10  # after this many consecutive zero stamps, a channel uses receive time
_SECOND_NS = 1_000_000_000

CHANNEL_STATE = np.dtype(
    [
        # The `ResamplingRule`. The angle fields change when a channel first wraps.
        ("is_held", "?"),
        ("is_stamped", "?"),
        ("is_awaited", "?"),
        ("is_angle", "?"),
        ("may_wrap", "?"),
        ("is_centered", "?"),  # whether the first wrap was at half a turn
        ("full_turn", "f8"),
        ("quaternion_index", "i8"),  # -1 if the channel is not part of a quaternion
        ("max_gap", "i8"),
        ("max_regular_interval", "i8"),
        # The last accepted sample.
        ("last_value", "f8"),
        ("last_time", "i8"),
        ("last_step", "i8"),  # of the row at or before `last_time`
        ("zero_stamp_run_length", "i8"),
        # The counters of `sampler.EVENTS`.
        ("duplicate_count", "i8"),
        ("reordered_count", "i8"),
        ("unstamped_count", "i8"),
        ("late_count", "i8"),
        ("bridged_count", "i8"),
        ("gap_count", "i8"),
        ("reset_count", "i8"),
        ("flipped_count", "i8"),
    ],
    align=True,
)

SHARED_STATE = np.dtype(
    [
        ("dt", "i8"),
        ("state_count", "i8"),
        ("reference_column", "i8"),  # the state whose stamps define the clock; -1 if there is none
        ("input_timeout_rows", "i8"),  # the maximum delay of a row while it waits for an input
        ("next_step", "i8"),  # of the next row to emit
        ("complete_step", "i8"),  # of the last row that all states have reached
        ("emitted_step", "i8"),  # of the last emitted row
        ("first_time", "i8"),  # of the first state value
        ("clock_sample_count", "i8"),
        ("first_discontinuity_count", "i8"),  # of channels that have wrapped or flipped for the first time
        ("is_zero_stamp_unset", "?"),
        ("uses_receive_time", "?"),
        ("is_reset_pending", "?"),  # whether the clock was reset after the last emitted row
    ],
    align=True,
)

CLOCK_SAMPLE = np.dtype([("stamp", "i8"), ("received", "i8")])


class SamplerState(NamedTuple):
    """The arrays that hold all state of a sampler."""

    shared: np.ndarray  # (1,) of SHARED_STATE
    channels: np.ndarray  # (channels,) of CHANNEL_STATE
    quaternion_columns: np.ndarray  # (quaternions, 4)
    is_quaternion_flipped: np.ndarray  # (quaternions,) in the current message
    clock_samples: np.ndarray  # (CLOCK_SAMPLE_COUNT,) of CLOCK_SAMPLE, a ring buffer for the reference state
    cells: np.ndarray  # (ring size, channels) resampled values; the ring size is a power of two
    tags: np.ndarray  # (ring size, channels) the row for which each cell was written; see `_compute_cell_tag`


class RowBuffer(NamedTuple):
    """The output of a sampler."""

    steps: np.ndarray  # (rows,) the time of each row, divided by dt
    continuity: np.ndarray  # (rows,) CONTINUES_EPISODE, STARTS_EPISODE or MISSING_INPUTS
    values: np.ndarray  # (rows, channels) the row's states, then the inputs of the previously emitted row


class BatchPosition(NamedTuple):
    """The progress of `process_messages`."""

    message_index: int  # of the next message to process
    row_count: int  # in the output buffer


@njit(cache=True, _nrt=False)  # type: ignore[call-overload]
def process_messages(
    stamps: np.ndarray,
    received: np.ndarray,
    values: np.ndarray,
    message_index: int,
    output: RowBuffer,
    row_count: int,
    state: SamplerState,
) -> BatchPosition:
    """Process messages until none are left or `output` is full. See `Sampler.process_messages`."""
    while True:
        row_count = _emit_rows(output, row_count, state)
        if row_count == len(output.steps) or message_index == len(stamps):
            return BatchPosition(message_index, row_count)
        # A single message, as in live sampling, skips the test for the fast path.
        if len(stamps) > 1 and _is_next_row_time(stamps[message_index], state.shared[0]):
            copied_count = _copy_aligned_rows(
                stamps, received, values, message_index, output, row_count, state
            )
            message_index += copied_count
            row_count += copied_count
            if copied_count:
                continue
        _process_message(stamps[message_index], received[message_index], values[message_index], state)
        message_index += 1


@njit(cache=True, inline="always")
def _is_next_row_time(stamp: int, shared: np.record) -> bool:
    """Return whether `stamp` is nonzero and snaps to the time of the row after the last emitted one."""
    time = (shared.emitted_step + 1) * shared.dt
    return stamp != 0 and stamp != NO_STAMP and (stamp == time or _snap_to_row(stamp, shared.dt) == time)


@njit(cache=True)
def _copy_aligned_rows(
    stamps: np.ndarray,
    received: np.ndarray,
    values: np.ndarray,
    message_index: int,
    output: RowBuffer,
    row_count: int,
    state: SamplerState,
) -> int:
    """Copy to `output` the consecutive messages that each hold all channels at the next row's time.

    This fast path is equivalent to `_process_message` and `_emit_rows`. Returns the number of messages.
    """
    shared = state.shared[0]
    channels = state.channels
    tags = state.tags
    output_values = output.values
    dt = shared.dt
    slot_mask = len(tags) - 1
    if shared.is_reset_pending or shared.uses_receive_time or shared.next_step != shared.emitted_step + 1:
        return 0
    for column in range(len(channels)):
        channel = channels[column]
        is_aligned = channel.last_step == shared.emitted_step and channel.last_time == channel.last_step * dt
        is_regular = dt <= channel.max_regular_interval
        if not (is_aligned and is_regular and channel.is_stamped) or channel.zero_stamp_run_length:
            return 0

    max_count = min(len(stamps) - message_index, len(output_values) - row_count)
    for offset in range(max_count):
        message = message_index + offset
        row = row_count + offset
        if not _is_next_row_time(stamps[message], shared):
            return offset
        for column in range(len(channels)):
            value = values[message, column]
            if not np.isfinite(value) or _is_angle_sentinel(channels[column], value):
                return offset
        for index in range(len(state.quaternion_columns)):
            dot_product = 0.0
            for column in state.quaternion_columns[index]:
                dot_product += values[message, column] * channels[column].last_value
            if dot_product < 0:
                return offset

        step = shared.next_step
        for column in range(len(channels)):
            channel = channels[column]
            value = values[message, column]
            if column < shared.state_count:
                value = _remove_discontinuity(shared, channel, value, False)
                output_values[row, column] = value
                tags[step & slot_mask, column] = UNSET
            else:
                output_values[row, column] = channel.last_value
                tags[(step - 1) & slot_mask, column] = UNSET
            channel.last_time = step * dt
            channel.last_step = step
            channel.last_value = value
        _record_clock_sample(step * dt, received[message], True, shared, state.clock_samples)
        output.steps[row] = step
        output.continuity[row] = CONTINUES_EPISODE
        shared.emitted_step = step
        shared.complete_step = step
        shared.next_step = step + 1
    return max_count


@njit(cache=True, _nrt=False)  # type: ignore[call-overload]
def _process_message(stamp: int, received: int, values: np.ndarray, state: SamplerState) -> None:
    """Write the cells that one message determines. `values` (channels,) is NaN for absent channels."""
    shared = state.shared[0]
    channels = state.channels
    cells = state.cells
    tags = state.tags
    dt = shared.dt
    slot_mask = len(cells) - 1
    for index in range(len(state.quaternion_columns)):
        dot_product = 0.0
        for column in state.quaternion_columns[index]:
            dot_product += values[column] * channels[column].last_value
        state.is_quaternion_flipped[index] = dot_product < 0
    is_stamp_unset = stamp == 0 and shared.is_zero_stamp_unset
    stamp = _snap_to_row(stamp, dt)
    stamp_step = stamp // dt
    arrival_time = UNSET  # the receive time on the sampler's clock, computed on first use

    for column in range(len(values)):
        value = values[column]
        channel = channels[column]
        if not np.isfinite(value) or _is_angle_sentinel(channel, value):
            continue
        last_time = channel.last_time
        max_gap = channel.max_gap

        # Find the time of the sample.
        channel.zero_stamp_run_length = channel.zero_stamp_run_length + 1 if is_stamp_unset else 0
        has_stamp = (
            channel.is_stamped and stamp != NO_STAMP and channel.zero_stamp_run_length < _MAX_ZERO_STAMP_COUNT
        )
        if column == shared.reference_column:
            shared.uses_receive_time = not has_stamp
        if has_stamp and not shared.uses_receive_time:
            if is_stamp_unset and last_time > 0:
                channel.unstamped_count += 1
                continue
            time = stamp
            step = stamp_step
        else:
            if arrival_time == UNSET:
                arrival_time = received if shared.uses_receive_time else _to_stamp_clock(received, state)
            if arrival_time == UNSET:
                # Before the first stamp, only an input that is held indefinitely has an effect.
                if max_gap == UNLIMITED:
                    channel.last_time = -UNLIMITED // 2
                    channel.last_value = value
                continue
            is_slightly_behind = 0 <= last_time - arrival_time <= min(max_gap, _SECOND_NS)
            time = last_time + 1 if is_slightly_behind else arrival_time
            step = time // dt

        # Classify the interval since the previous sample.
        interval = time - last_time
        is_state = column < shared.state_count
        if interval <= 0 and -interval <= (max_gap if max_gap < UNLIMITED else channels[0].max_gap):
            if interval:
                channel.reordered_count += 1
            else:
                channel.duplicate_count += 1
            continue
        is_contiguous = last_time != UNSET and 0 < interval <= max_gap
        if interval < 0:
            channel.reset_count += 1
            if is_state:
                shared.next_step = min(shared.next_step, step)
                shared.is_reset_pending = True
        elif last_time != UNSET and not is_contiguous:
            channel.gap_count += 1
        elif is_contiguous and interval > channel.max_regular_interval:
            channel.bridged_count += 1

        # Write the cells: linear interpolation for a state, zero-order hold for an input or a flag.
        last_value = channel.last_value
        if is_state:
            if shared.first_time == UNSET:
                shared.first_time = time
            if is_contiguous:
                is_flipped = (
                    channel.quaternion_index >= 0 and state.is_quaternion_flipped[channel.quaternion_index]
                )
                value = _remove_discontinuity(shared, channel, value, is_flipped)
            for row_step in range(channel.last_step + 1 if is_contiguous else step, step + 1):
                if row_step * dt == time:
                    cells[row_step & slot_mask, column] = value
                elif is_contiguous:
                    fraction = 0.0 if channel.is_held else (row_step * dt - last_time) / interval
                    cells[row_step & slot_mask, column] = last_value + fraction * (value - last_value)
                else:
                    continue
                tags[row_step & slot_mask, column] = _compute_cell_tag(row_step, channel)
            if column == shared.reference_column:
                _record_clock_sample(time, received, is_contiguous, shared, state.clock_samples)
        else:
            emitted_step = UNSET if shared.is_reset_pending else shared.emitted_step
            if interval > 0 and last_time != UNSET:
                final_step = (last_time + min(interval - 1, max_gap)) // dt
                first_step = max(-(-last_time // dt), emitted_step, final_step - slot_mask // 2)
                for row_step in range(first_step, final_step + 1):
                    cells[row_step & slot_mask, column] = last_value
                    tags[row_step & slot_mask, column] = _compute_cell_tag(row_step, channel)
            if is_contiguous and emitted_step != UNSET and time <= (emitted_step - 1) * dt:
                channel.late_count += 1
        channel.last_time = time
        channel.last_step = step
        channel.last_value = value


@njit(cache=True, inline="always")
def _compute_cell_tag(step: int, channel: np.record) -> int:
    """Return the tag of a cell, which distinguishes rows of the same `step` across clock resets."""
    return step + ((channel.reset_count & 0xFFF) << 50)


@njit(cache=True, inline="always")
def _snap_to_row(stamp: int, dt: int) -> int:
    """Round `stamp` to the time of a row if it is within `_SNAP_TOLERANCE_NS` of one."""
    if stamp != NO_STAMP and (stamp + _SNAP_TOLERANCE_NS) % dt <= 2 * _SNAP_TOLERANCE_NS < dt // 10:
        return (stamp + _SNAP_TOLERANCE_NS) // dt * dt
    return stamp


@njit(cache=True, inline="always")
def _is_angle_sentinel(channel: np.record, value: float) -> bool:
    """Return whether `value` is a sentinel in an angle, whose unwrapping would offset all later values."""
    if abs(value) <= MAX_ANGLE or not channel.is_angle:
        return False
    max_jump = _MAX_FIRST_ANGLE if channel.last_time == UNSET else MAX_ANGLE
    return abs(value - channel.last_value) > max_jump


@njit(cache=True, inline="always")
def _remove_discontinuity(shared: np.record, channel: np.record, value: float, is_flipped: bool) -> float:
    """Return `value` unwrapped if it is an angle, or negated if its quaternion `is_flipped`."""
    last_value = channel.last_value
    if channel.may_wrap and abs(value - last_value) > np.pi:
        _detect_first_wrap(shared, channel, min(last_value, value), max(last_value, value))
    if channel.is_angle:
        return value + channel.full_turn * np.rint((last_value - value) / channel.full_turn)
    if is_flipped:
        if not channel.flipped_count:
            shared.first_discontinuity_count += 1
        channel.flipped_count += 1
        return -value
    return value


@njit(cache=True)
def _detect_first_wrap(shared: np.record, channel: np.record, low: float, high: float) -> None:
    """Mark `channel` as an angle if its consecutive values `low` and `high` are at the ends of one turn."""
    for full_turn in (2 * np.pi, 360.0):
        is_centered = low < -0.25 * full_turn
        lower_bound = -0.5 if is_centered else 0.0  # [turns]
        is_in_range = lower_bound - 0.003 <= low / full_turn and high / full_turn <= lower_bound + 1.003
        if full_turn >= channel.full_turn and high - low > 0.875 * full_turn and is_in_range:
            channel.is_angle = True
            channel.may_wrap = False
            channel.full_turn = full_turn
            channel.is_centered = is_centered
            shared.first_discontinuity_count += 1


@njit(cache=True)
def _record_clock_sample(
    stamp: int, received: int, is_contiguous: bool, shared: np.record, clock_samples: np.ndarray
) -> None:
    """Record the receive time of a reference stamp. A gap or a paused clock discards the earlier samples."""
    previous = clock_samples[(shared.clock_sample_count - 1) % CLOCK_SAMPLE_COUNT]
    if not is_contiguous or not 0 <= received - previous.received <= stamp - previous.stamp + _SECOND_NS:
        shared.clock_sample_count = 0
    sample = clock_samples[shared.clock_sample_count % CLOCK_SAMPLE_COUNT]
    sample.stamp = stamp
    sample.received = received
    shared.clock_sample_count += 1


@njit(cache=True)
def _to_stamp_clock(received: int, state: SamplerState) -> int:
    """Return the stamp of a reference message received at `received` with the minimum recent latency.

    The stamp clock may run at any rate, as in a simulator. Only the most recent clock samples are used, so
    the result does not depend on when the sampler started. Returns UNSET if there is no clock sample.
    """
    shared = state.shared[0]
    samples = state.clock_samples
    sample_count = shared.clock_sample_count
    if not sample_count:
        return UNSET
    newest = samples[(sample_count - 1) % CLOCK_SAMPLE_COUNT]
    oldest = samples[max(sample_count - CLOCK_SAMPLE_COUNT, 0) % CLOCK_SAMPLE_COUNT]
    receive_span = newest.received - oldest.received
    clock_rate = (newest.stamp - oldest.stamp) / receive_span if receive_span > 0 else 1.0
    offset = 0.0
    for index in range(min(sample_count, CLOCK_SAMPLE_COUNT)):
        sample = samples[index]
        offset = max(offset, sample.stamp - newest.stamp + clock_rate * (received - sample.received))
    return newest.stamp + int(min(np.rint(offset), state.channels[shared.reference_column].max_gap))


@njit(cache=True, _nrt=False)  # type: ignore[call-overload]
def _emit_rows(output: RowBuffer, row_count: int, state: SamplerState) -> int:
    """Move the complete rows from the ring buffer to `output`, and return its new `row_count`."""
    shared = state.shared[0]
    channels = state.channels
    cells = state.cells
    tags = state.tags
    values = output.values
    state_count = shared.state_count
    slot_mask = len(cells) - 1
    complete_step = UNLIMITED
    for column in range(state_count):
        complete_step = min(complete_step, channels[column].last_step)
    if complete_step == UNSET:
        return row_count

    step = max(shared.next_step, complete_step - slot_mask)
    while step <= complete_step and row_count < len(values):
        slot = step & slot_mask
        column = 0
        while column < state_count and tags[slot, column] == _compute_cell_tag(step, channels[column]):
            column += 1
        if column < state_count:  # the row is in a gap of this state
            step += 1
            continue

        is_continuation = step == shared.emitted_step + 1 and not shared.is_reset_pending
        is_waiting = False
        if is_continuation and complete_step - step < shared.input_timeout_rows:
            for column in range(state_count, len(channels)):
                is_waiting |= channels[column].is_awaited and channels[column].last_step < step - 1
        if is_waiting:
            break

        for column in range(state_count):
            values[row_count, column] = cells[slot, column]
            tags[slot, column] = UNSET  # so that no row combines states from before and after a reset
        continuity = CONTINUES_EPISODE if is_continuation else STARTS_EPISODE
        for column in range(state_count, len(channels)):
            values[row_count, column] = pop_input(column, shared, channels[column], cells, tags)
            if is_continuation and np.isnan(values[row_count, column]):
                continuity = MISSING_INPUTS
        output.steps[row_count] = step
        output.continuity[row_count] = continuity
        shared.emitted_step = step
        shared.is_reset_pending = False
        row_count += 1
        step += 1
    shared.next_step = step
    shared.complete_step = complete_step
    return row_count


@njit(cache=True)
def pop_input(
    column: int, shared: np.record, channel: np.record, cells: np.ndarray, tags: np.ndarray
) -> float:
    """Return the value of an input at the last emitted row, or NaN if it is unknown, and clear its cell."""
    step = shared.emitted_step
    if step == UNSET or channel.last_time == UNSET:
        return np.nan
    age = step * shared.dt - channel.last_time
    if age >= 0:
        return channel.last_value if age <= channel.max_gap else np.nan
    slot = step & (len(cells) - 1)
    if tags[slot, column] != _compute_cell_tag(step, channel):
        return np.nan
    tags[slot, column] = UNSET
    return cells[slot, column]


@njit(cache=True)
def has_input_timed_out(state: SamplerState) -> bool:
    """Return whether the last emitted row is stale, because it waited for an input until the timeout."""
    shared = state.shared[0]
    return shared.complete_step - shared.emitted_step >= shared.input_timeout_rows


@njit(cache=True)
def discard_states(state: SamplerState) -> None:
    """Discard all state values, so that the next row starts an episode and depends only on later values."""
    shared = state.shared[0]
    for column in range(shared.state_count):
        channel = state.channels[column]
        channel.last_time = UNSET
        channel.last_step = UNSET
        for slot in range(len(state.tags)):
            state.tags[slot, column] = UNSET
    shared.next_step = UNSET
    shared.is_reset_pending = True
