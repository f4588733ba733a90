"""Selecting the states and inputs of a set of logs, by pattern or by default."""

from collections.abc import Sequence
from dataclasses import dataclass

from koopman_ros.data.loading.channel_matching import (
    group_channels,
    resolve_patterns,
    select_complete_sources,
)
from koopman_ros.data.loading.default_states import (
    complete_quaternions,
    select_states_by_type,
    select_varying_candidates,
)
from koopman_ros.data.loading.log_source import DefaultSelection, LogSource
from koopman_ros.data.patterns import compress_to_patterns
from koopman_ros.errors import KoopmanError, format_names

MAX_CHANNEL_COUNT = 2000


@dataclass
class ChannelSelection:
    """The channels to read, and the logs that contain them.

    Attributes:
        sources: The logs that contain all selected channels.
        state_names: The states.
        input_names: The inputs, with the disturbances last.
        disturbance_names: The disturbances.
        notes: Notes on the channels and logs that were excluded.
        is_default: Whether the user specified no states.
        requires_variation: Whether the states were selected because they vary.
    """

    sources: list[LogSource]
    state_names: list[str]
    input_names: list[str]
    disturbance_names: list[str]
    notes: list[str]
    is_default: bool
    requires_variation: bool

    def get_notes(self) -> list[str]:
        """Return `notes`, preceded by a summary of the channels if they were selected by default."""
        if not self.is_default:
            return list(self.notes)
        names = list(group_channels(self.sources))
        states = format_names(compress_to_patterns(self.state_names, names, allow_exclusions=True), 8)
        inputs = "no inputs"
        if self.input_names:
            inputs = f"inputs: {format_names(compress_to_patterns(self.input_names, names), 6)}"
        return [f"Selected {len(self.state_names)} states: {states}; {inputs}.", *self.notes]

    def drop_constant_states(self, constant_names: Sequence[str]) -> bool:
        """Deselect `constant_names` if `requires_variation`, unless no state would remain.

        Returns:
            Whether the selection changed.
        """
        varying = [name for name in self.state_names if name not in constant_names]
        varying = complete_quaternions(varying, self.sources, self.state_names)
        if not (self.requires_variation and 0 < len(varying) < len(self.state_names)):
            return False
        dropped = [name for name in self.state_names if name not in varying]
        patterns = compress_to_patterns(dropped, self.state_names)
        self.notes.append(f"Excluded {format_names(patterns)}, which are constant between start and end.")
        self.state_names = varying
        return True


def select_channels(
    sources: Sequence[LogSource],
    states: Sequence[str] | None,
    inputs: Sequence[str] | None,
    disturbances: Sequence[str] | None,
) -> ChannelSelection:
    """Scan `sources`, and resolve the patterns of each role. None selects the default.

    The default inputs and disturbances of a log apply only together with its default states.

    Raises:
        KoopmanError: If a pattern has no match, a channel has two roles, or a log lacks a channel.
    """
    notes: list[str] = []
    is_default = not states
    default = _find_default_selection(sources) if is_default else None
    if default:
        notes += default.notes
        states = default.states
        inputs = default.inputs if inputs is None else inputs
        disturbances = default.disturbances if disturbances is None else disturbances
    for source in sources:
        source.scan_channels([*(states or ()), *(inputs or ()), *(disturbances or ())], strict=True)

    disturbance_names = resolve_patterns(disturbances or (), sources, notes)
    input_matches = resolve_patterns(inputs or (), sources, notes)
    input_names = [name for name in input_matches if name not in disturbance_names] + disturbance_names
    overlap = set(states or ()).intersection(input_names)
    if overlap and not is_default:
        raise KoopmanError(
            f"{format_names(sorted(overlap))} cannot be both a state and an input; select it in one role"
        )

    has_candidates = default is not None and default.drop_constant_states
    if has_candidates:
        state_names = select_varying_candidates(sources, notes)
    elif states:
        state_names = resolve_patterns(states, sources, notes)
    else:
        state_names = select_states_by_type(sources, set(input_names), notes)
    state_names = [name for name in state_names if name not in input_names]
    if not state_names:
        raise KoopmanError("every selected state is an input or is excluded; select others with --states")
    names = state_names + input_names
    if len(names) > MAX_CHANNEL_COUNT:
        raise KoopmanError(f"{len(names)} channels are selected; select at most {MAX_CHANNEL_COUNT}")

    return ChannelSelection(
        sources=select_complete_sources(sources, names, notes),
        state_names=state_names,
        input_names=input_names,
        disturbance_names=disturbance_names,
        notes=notes,
        is_default=is_default,
        requires_variation=has_candidates or not states,
    )


def _find_default_selection(sources: Sequence[LogSource]) -> DefaultSelection | None:
    """Return the default selection of the first source that has one."""
    for source in sources:
        default = source.get_default_selection()
        if default:
            return default
    return None
