"""The naming convention of system identification: y or x is a state, and u an input.

A name may also specify a data split and a channel index, as in "y_train[2]", "val.u" or "uVal".
"""

import re
from typing import NamedTuple

_CONVENTIONAL_NAME = re.compile(
    r"(?:.*\.)?(?:(?P<state>[yx]|states?|outputs?|obs|observations?)|u|inputs?|actions?)"
    r"[_ ]?(?P<split>train|est|val|valid|validation|test)?_?(?:\d+|\[\d+\])?(?: [\[(].*)?",
    re.IGNORECASE,
)
# The fields of an episode in robot learning, such as "observation.state.elbow" and "action[2]".
_EPISODE_FIELD = re.compile(r"(?:.*\.)?(?:(?P<state>obs|observations?)|actions?)\..+")
_SPLIT_PREFIX = re.compile(
    r"(?:^|\.)(train|est|val|valid|validation|test)(?:ing)?(?:_?data)?\.", re.IGNORECASE
)
_MEASUREMENT_WORD = re.compile(
    r"[xyz]|d*q|[va][xyz]|q?pos(ition)?s?|pose|q?vel(ocity|ocities)?|speed|acc(el(eration)?)?|gyro|imu|angle|roll"
    r"|pitch|yaw|heading|dist(ance)?|height|alt(itude)?|depth|temp(erature)?|enc(oder)?|odom(etry|eter)?"
    r"|[ckm]?m|rad|deg"
)
_TRAINING_SPLITS = ("", "train", "est")


class ColumnSelection(NamedTuple):
    """The columns to use as states and as inputs."""

    state_names: list[str]
    input_names: list[str]


def split_words(name: str) -> list[str]:
    """Return the lower-case words of `name`, such as "throttle" and "cmd" for "throttleCmd[2]"."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def is_measurement_name(name: str) -> bool:
    """Return whether `name` denotes a state by the convention, or mentions a measured quantity."""
    return is_state_name(name) or any(map(_MEASUREMENT_WORD.fullmatch, split_words(name)))


def is_state_name(name: str) -> bool:
    """Return whether `name` denotes a state by the convention."""
    match = _EPISODE_FIELD.fullmatch(name) or _CONVENTIONAL_NAME.fullmatch(name)
    return bool(match and match["state"])


def is_input_name(name: str) -> bool:
    """Return whether `name` denotes an input by the convention."""
    match = _EPISODE_FIELD.fullmatch(name) or _CONVENTIONAL_NAME.fullmatch(name)
    return bool(match and not match["state"])


def is_held_out_name(name: str) -> bool:
    """Return whether `name` denotes a column of the validation or test split."""
    return _get_split(name) not in _TRAINING_SPLITS


def select_default_columns(names: list[str]) -> ColumnSelection:
    """Select the states and inputs of the training split, or of the first split if there is none.

    Unless all `names` follow the convention and one of them is a state, all are selected as states.
    """
    state_names = [name for name in names if is_state_name(name)]
    input_names = [name for name in names if is_input_name(name)]
    if not state_names or len(state_names) + len(input_names) < len(names):
        return ColumnSelection(names, [])
    splits = [_get_split(name) for name in state_names]
    selected_split = next((split for split in splits if split in _TRAINING_SPLITS), splits[0])
    return ColumnSelection(
        [name for name in state_names if _get_split(name) == selected_split],
        [name for name in input_names if _get_split(name) == selected_split],
    )


def _get_split(name: str) -> str:
    """Return the lower-case split in `name`, or "" if it specifies none."""
    match = _CONVENTIONAL_NAME.fullmatch(name)
    if match and match["split"]:
        return match["split"].lower()
    prefix = _SPLIT_PREFIX.search(name)
    return prefix[1].lower() if prefix else ""
