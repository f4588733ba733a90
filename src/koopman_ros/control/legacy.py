"""The safe command of format 1 controller files, which inferred it from the input names.

It preserves the outputs of `Controller.command` for those files, and is never published.
"""

import re

from koopman_ros.control.wiring import SafeAction, Wiring

_POSITION_WORD = re.compile(r"positions?|pos|pose|angles?|q|qpos")
_MOTION_WORD = re.compile(
    r"velocity|velocities|vel|twist|speed|rate|dot|efforts?|torques?|tau|forces?|current"
)


def get_legacy_safe_command(wiring: Wiring) -> dict[str, SafeAction]:
    """Return, by input name, "hold" or the value within the limits that is nearest to zero."""
    return {
        name: "hold" if _has_position_name(name) else float(min(max(0.0, low), high))
        for name, low, high in zip(wiring.input_names, wiring.low, wiring.high, strict=True)
    }


def _has_position_name(name: str) -> bool:
    """Return whether the first component of `name` that denotes a quantity denotes a position."""
    topic, *fields = name.split(".")
    for component in (*fields, *reversed(topic.split("/"))):
        words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", component)]
        if any(map(_MOTION_WORD.fullmatch, words)):
            return False
        if any(map(_POSITION_WORD.fullmatch, words)):
            return True
    return False
