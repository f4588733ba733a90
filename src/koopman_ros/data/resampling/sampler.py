"""The sampler, which converts timestamped values to fixed-rate rows, for both logs and live topics.

Row k has the time k dt on the stamp clock, and is emitted when every state has reached that time. States are
interpolated linearly; inputs and flags use a zero-order hold. A gap or a backward jump in time ends an
episode. An emitted row never changes.

A command stamped t is published after the state stamped t, so each row contains the previous row's inputs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from koopman_ros.data.resampling import sampler_kernel as kernel
from koopman_ros.data.resampling.sampler_kernel import (
    UNLIMITED,
    UNSET,
    BatchPosition,
    RowBuffer,
    SamplerState,
)
from koopman_ros.errors import KoopmanError
from koopman_ros.type_aliases import JsonObject

# The irregularities that the sampler counts for each channel.
EVENTS = ("duplicate", "reordered", "unstamped", "late", "bridged", "gap", "reset", "flipped")

_TARGET_RING_CELL_COUNT = 1 << 19
_MAX_GAP_ROW_COUNT = 4096
_MAX_ROWS_PER_SAMPLE = 100
_MAX_REGULAR_PERIODS = 1.9  # a longer interval, in periods, has lost a sample

# Maps each key of a rule in a stored file to its field in `ResamplingRule`.
_RULE_FIELDS = {
    "period": "period",
    "gap": "max_gap",
    "held": "is_held",
    "stamped": "is_stamped",
    "awaited": "is_awaited",
    "angle": "is_angle",
    "degrees": "is_degrees",
    "may_wrap": "may_wrap",
}


@dataclass(frozen=True)
class ResamplingRule:
    """The resampling settings of one channel.

    Attributes:
        period: The typical interval between samples [s].
        max_gap: A longer interval [s] ends the episode. None for an input that is published only on change.
        is_held: Whether a state uses a zero-order hold, as a flag does. Inputs always do.
        is_stamped: Whether to use header stamps instead of receive times.
        is_awaited: Whether this is an input that is published for every row, so that rows wait for it.
        is_angle: Whether the channel is unwrapped.
        is_degrees: Whether the angle is in degrees instead of radians.
        may_wrap: Whether the name suggests an angle, although no wrap has been observed.
    """

    period: float
    max_gap: float | None
    is_held: bool = False
    is_stamped: bool = True
    is_awaited: bool = False
    is_angle: bool = False
    is_degrees: bool = False
    may_wrap: bool = False

    @property
    def full_turn(self) -> float:
        """One revolution, in the channel's unit."""
        return 360.0 if self.is_degrees else 2 * np.pi

    @property
    def max_regular_interval(self) -> float:
        """The longest interval between samples [s] that is neither a dropout nor a gap."""
        return np.inf if self.max_gap is None else min(_MAX_REGULAR_PERIODS * self.period, self.max_gap)

    def to_json(self) -> JsonObject:
        """Return the rule under the keys that stored files use."""
        return {key: getattr(self, field_name) for key, field_name in _RULE_FIELDS.items()}

    @classmethod
    def from_json(cls, values: JsonObject) -> Self:
        """Create a rule from the keys of `to_json`.

        Raises:
            KoopmanError: If a key is unknown, or "period" or "gap" is missing.
        """
        try:
            return cls(**{_RULE_FIELDS[key]: value for key, value in values.items()})
        except (AttributeError, KeyError, TypeError):
            raise KoopmanError(
                "the model's sampling rules are damaged: a key is missing or unknown; train the model again"
            ) from None


class AngleFormat(NamedTuple):
    """The unit and range in which an angle is reported."""

    is_degrees: bool
    is_centered: bool  # whether the sampler detected a range that is symmetric about zero


def create_row_buffer(row_count: int, channel_count: int) -> RowBuffer:
    """Return a zero-filled output buffer for a sampler."""
    return RowBuffer(
        steps=np.zeros(row_count, np.int64),
        continuity=np.zeros(row_count, np.int64),
        values=np.zeros((row_count, channel_count)),
    )


class Sampler:
    """Resamples messages, in their order of arrival, to rows at multiples of `dt_ns`.

    Args:
        dt_ns: The time step.
        rules: The rule of each channel: the states, then the inputs.
        state_count: The number of states.
        quaternion_columns: The four columns of each quaternion.
        is_zero_stamp_unset: Whether a zero stamp is a missing value, as in a ROS header.

    Raises:
        KoopmanError: If `dt_ns` is far shorter than the period of a state.
    """

    def __init__(
        self,
        dt_ns: int,
        rules: Sequence[ResamplingRule],
        state_count: int,
        quaternion_columns: Sequence[Sequence[int]] = (),
        is_zero_stamp_unset: bool = True,
    ) -> None:
        quaternions = np.array(quaternion_columns, np.int64).reshape(-1, 4)
        channels = _create_channel_states(rules, quaternions)
        gap_row_count = int(channels["max_gap"][:state_count].max()) // dt_ns
        max_period = max(rule.period for rule in rules[:state_count])
        if gap_row_count > _MAX_GAP_ROW_COUNT or max_period * 1e9 > 1.01 * _MAX_ROWS_PER_SAMPLE * dt_ns:
            raise KoopmanError(
                f"dt is {dt_ns / 1e9:g} s, but the slowest state has a period of {max_period:.3g} s; "
                "increase dt"
            )
        target_ring_size = max(min(_TARGET_RING_CELL_COUNT // len(rules), 16_384), 1024, 4 * gap_row_count)
        ring_size = 1 << (target_ring_size.bit_length() - 1)
        reference_column = next((column for column in range(state_count) if rules[column].is_stamped), -1)

        shared = np.zeros(1, kernel.SHARED_STATE)
        shared["dt"] = dt_ns
        shared["state_count"] = state_count
        shared["reference_column"] = reference_column
        shared["input_timeout_rows"] = ring_size // 4
        shared["is_zero_stamp_unset"] = is_zero_stamp_unset
        shared["uses_receive_time"] = reference_column < 0
        for field_name in ("next_step", "complete_step", "emitted_step", "first_time"):
            shared[field_name] = UNSET
        self.state = SamplerState(
            shared=shared,
            channels=channels,
            quaternion_columns=quaternions,
            is_quaternion_flipped=np.zeros(len(quaternions), bool),
            clock_samples=np.zeros(kernel.CLOCK_SAMPLE_COUNT, kernel.CLOCK_SAMPLE),
            cells=np.zeros((ring_size, len(rules))),
            tags=np.full((ring_size, len(rules)), UNSET, np.int64),
        )

    @property
    def first_time_ns(self) -> int:
        """The time of the first state value."""
        return self.state.shared["first_time"].item()

    @property
    def first_discontinuity_count(self) -> int:
        """A counter that increases whenever a channel wraps or flips for the first time."""
        return self.state.shared["first_discontinuity_count"].item()

    def process_messages(
        self,
        stamps_ns: np.ndarray,
        received_ns: np.ndarray,
        values: np.ndarray,
        output: RowBuffer,
        position: BatchPosition,
    ) -> BatchPosition:
        """Process a batch of messages until none are left or `output` is full.

        Args:
            stamps_ns: The header stamps, or NO_STAMP, (messages,).
            received_ns: The receive times, (messages,).
            values: (messages, channels), NaN where a message lacks a channel.
            output: Receives the completed rows.
            position: The first message to process, and the first row of `output` to write.

        Returns:
            The new position. If `output` is full, consume its rows and call this again.
        """
        return kernel.process_messages(
            stamps_ns, received_ns, values, position.message_index, output, position.row_count, self.state
        )

    def disable_input_wait(self) -> None:
        """Let the next `process_messages` emit the rows that wait for inputs. Call it at the end of a log."""
        self.state.shared["input_timeout_rows"] = 0

    def pop_final_inputs(self) -> np.ndarray:
        """Return the inputs of the last emitted row, NaN where they are unknown, (inputs,)."""
        state = self.state
        shared = state.shared[0]
        inputs = [
            kernel.pop_input(column, shared, state.channels[column], state.cells, state.tags)
            for column in range(shared["state_count"], len(state.channels))
        ]
        return np.array(inputs, float)

    def get_latest_values(self) -> np.ndarray:
        """Return the last value of each channel, NaN if it has none, (channels,)."""
        channels = self.state.channels
        return np.where(channels["last_time"] == UNSET, np.nan, channels["last_value"])

    def get_angle_formats(self) -> dict[int, AngleFormat]:
        """Return the format of each channel that is being unwrapped, by column."""
        channels = self.state.channels
        return {
            column: AngleFormat(
                is_degrees=bool(channels["full_turn"][column] == 360),
                is_centered=bool(channels["is_centered"][column]),
            )
            for column in np.flatnonzero(channels["is_angle"]).tolist()
        }

    def find_lagging_columns(self) -> list[int]:
        """Return the channels that have no value, or that lag the newest by more than their `max_gap`."""
        last_times = self.state.channels["last_time"]
        is_stale = last_times.max() - last_times > self.state.channels["max_gap"]
        return np.flatnonzero((last_times == UNSET) | is_stale).tolist()

    def get_event_counts(self, event: str) -> np.ndarray:
        """Return how often `event`, one of `EVENTS`, has occurred in each channel, (channels,)."""
        return self.state.channels[f"{event}_count"].copy()


def _create_channel_states(rules: Sequence[ResamplingRule], quaternion_columns: np.ndarray) -> np.ndarray:
    channels = np.zeros(len(rules), kernel.CHANNEL_STATE)
    for field_name in ("is_held", "is_stamped", "is_awaited", "is_angle", "full_turn"):
        channels[field_name] = [getattr(rule, field_name) for rule in rules]
    channels["may_wrap"] = [rule.may_wrap and not rule.is_angle for rule in rules]
    channels["max_gap"] = [
        UNLIMITED if rule.max_gap is None else min(round(rule.max_gap * 1e9), UNLIMITED) for rule in rules
    ]
    channels["max_regular_interval"] = [
        round(min(rule.max_regular_interval * 1e9, UNLIMITED)) for rule in rules
    ]
    channels["last_time"] = UNSET
    channels["last_step"] = UNSET
    channels["quaternion_index"] = -1
    channels["quaternion_index"][quaternion_columns] = np.arange(len(quaternion_columns))[:, None]
    return channels
