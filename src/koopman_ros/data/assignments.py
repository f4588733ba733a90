"""Parses "PATTERN=VALUE" entries of the command line and of node parameters."""

from collections.abc import Iterable, Sequence

import numpy as np

from koopman_ros.data.patterns import match_channels
from koopman_ros.errors import KoopmanError, format_suggestion


def split_assignment(assignment: str, option_name: str, value_count: int = 1) -> tuple[str, list[float]]:
    """Return the name and the numbers of "NAME=VALUE", or of "NAME=LOW:HIGH" if `value_count` is 2.

    Raises:
        KoopmanError: If `assignment` has another form, or a value is not finite.
    """
    name, _, text = assignment.rpartition("=")
    try:
        values = [float(value) for value in text.split(":")]
    except ValueError:
        values = []
    if not name or len(values) != value_count or not np.isfinite(values).all():
        form = "NAME=VALUE" if value_count == 1 else "NAME=LOW:HIGH"
        raise KoopmanError(f"{option_name} is '{assignment}'; expected {form}, with finite numbers")
    return name, values


def apply_assignments(
    assignments: Iterable[str], names: Sequence[str], defaults: np.ndarray, option_name: str
) -> np.ndarray:
    """Return `defaults` (names,), with the value of the last assignment whose pattern matches each name.

    Raises:
        KoopmanError: If an assignment is malformed, or matches no name.
    """
    values = np.array(defaults, float)
    for assignment in assignments:
        pattern, (value,) = split_assignment(assignment, option_name)
        matches = match_channels(pattern, names)
        if not matches:
            raise KoopmanError(
                f"'{pattern}' in {option_name} matches no channel; {format_suggestion(pattern, names)}"
            )
        values[np.isin(names, matches)] = value
    return values
