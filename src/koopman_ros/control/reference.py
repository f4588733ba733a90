"""Converts references, given as arrays, mappings or Twist messages, to rows over the tracked channels."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from koopman_ros.data.patterns import match_channels
from koopman_ros.errors import KoopmanError, format_names, format_suggestion

# (tracked,), (steps, tracked), or {channel pattern: a value or (steps,)}.
type Reference = ArrayLike | Mapping[str, ArrayLike]

_TWIST_FIELD = re.compile(r"\.(?P<vector>linear|angular|angular_velocity)\.(?P<axis>[xyz])$")


def parse_reference(reference: Reference, tracked_names: Sequence[str], defaults: np.ndarray) -> np.ndarray:
    """Validate a reference and convert it to an array.

    Args:
        reference: The reference as the caller of `track` gave it.
        tracked_names: The tracked channels.
        defaults: The values of the channels that a mapping omits, (tracked,).

    Returns:
        The reference trajectory, (steps, tracked).

    Raises:
        KoopmanError: If `reference` names an untracked channel, has the wrong shape or is not finite.
    """
    if not tracked_names:
        raise KoopmanError("this controller tracks no channel; design one with 'reference' in its config")
    if isinstance(reference, Mapping):
        columns = _expand_patterns(reference, tracked_names, defaults)
    try:
        values = (
            np.stack(np.broadcast_arrays(*columns), axis=-1) if isinstance(reference, Mapping) else reference
        )
        rows = np.array(values, float, ndmin=1)
    except (TypeError, ValueError):
        raise KoopmanError("`reference` must be numeric, with the same length for each channel") from None
    if rows.ndim == 1:
        rows = rows[:, None] if len(tracked_names) == 1 else rows[None]
    if rows.shape[1:] != (len(tracked_names),) or not len(rows) or not np.isfinite(rows).all():
        raise KoopmanError(
            f"a reference needs rows of {len(tracked_names)} finite values, for {format_names(tracked_names)}"
        )
    return rows


def find_referenced_channels(reference: Reference, tracked_names: Sequence[str]) -> np.ndarray:
    """Return the mask (tracked,) of the channels to which a valid `reference` assigns a value."""
    if not isinstance(reference, Mapping):
        return np.ones(len(tracked_names), bool)
    matches = [name for pattern in reference for name in match_channels(pattern, tracked_names)]
    return np.isin(tracked_names, matches)


def convert_twist_to_reference(
    tracked_names: Sequence[str], linear: Sequence[float], angular: Sequence[float]
) -> dict[str, float]:
    """Assign the components of a Twist to the tracked channels that measure them.

    Args:
        tracked_names: The tracked channels. Twist fields and the angular velocity of an Imu are matched.
        linear: The linear velocity (x, y, z) [m/s].
        angular: The angular velocity (x, y, z) [rad/s].

    Returns:
        The reference value of each matched channel.
    """
    reference = {}
    for name in tracked_names:
        if match := _TWIST_FIELD.search(name):
            vector = linear if match["vector"] == "linear" else angular
            reference[name] = vector["xyz".index(match["axis"])]
    return reference


def _expand_patterns(
    reference: Mapping[str, ArrayLike], tracked_names: Sequence[str], defaults: np.ndarray
) -> list[ArrayLike]:
    """Return the value or values of each tracked channel. A later pattern takes precedence."""
    columns: dict[str, ArrayLike] = dict(zip(tracked_names, defaults, strict=True))
    for pattern, values in reference.items():
        matches = match_channels(pattern, tracked_names)
        if not matches:
            suggestion = format_suggestion(pattern, tracked_names)
            raise KoopmanError(f"'{pattern}' is not a tracked channel; {suggestion}")
        columns |= dict.fromkeys(matches, values)
    return list(columns.values())
