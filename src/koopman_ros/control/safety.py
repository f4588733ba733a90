"""The safe command: which inputs are held, and the constant value of the others."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from koopman_ros.control.quantities import Quantity, get_quantity
from koopman_ros.control.wiring import SafeAction, SafeCommandSetting, Wiring
from koopman_ros.data.patterns import match_channels
from koopman_ros.errors import KoopmanError, format_names, format_suggestion

_DEFAULT_ACTIONS: dict[Quantity, SafeAction] = {Quantity.POSITION: "hold", Quantity.MOTION: "zero"}


@dataclass(frozen=True)
class SafeCommand:
    """The command that replaces the control law after a failure."""

    input_names: Sequence[str]
    is_held: np.ndarray  # (inputs,) whether the input repeats its last command
    values: np.ndarray  # (inputs,) of the inputs that are not held; not clipped to the limits
    is_position: np.ndarray  # (inputs,) by its message field or, for an unknown field, because it is held
    undefined_names: list[str]  # the inputs for which neither the message type nor a setting gives an action

    def apply(self, last_command: np.ndarray) -> np.ndarray:
        """Return the safe command (inputs,) that follows `last_command` (inputs,)."""
        return np.where(self.is_held, last_command, self.values)

    def describe(self) -> str:
        """Return a description, such as "hold for knee, and zero for wheel"."""
        names_by_action: dict[str, list[str]] = {}
        for name, is_held, value in zip(self.input_names, self.is_held, self.values, strict=True):
            if name in self.undefined_names:
                action = "undefined"
            elif is_held:
                action = "hold"
            else:
                action = f"{value:g}" if value else "zero"
            names_by_action.setdefault(action, []).append(name)
        if len(names_by_action) == 1:
            return next(iter(names_by_action))
        return ", and ".join(
            f"{action} for {format_names(names)}" for action, names in names_by_action.items()
        )

    def describe_undefined(self) -> str:
        """Return the error message for a nonempty `undefined_names`."""
        return (
            f"the safe command of {format_names(self.undefined_names)} does not follow from a message type; "
            "set `safe_command` to hold for a position, or to zero for a velocity or an effort"
        )


def resolve_safe_command(
    wiring: Wiring,
    mapping: Mapping[str, str] | None = None,
    override: SafeCommandSetting = "auto",
    defaults: Mapping[str, SafeAction] | None = None,
) -> SafeCommand:
    """Determine the safe command of each input.

    The order of precedence is `override`, `wiring.safe_command`, the message field, and `defaults`.

    Args:
        wiring: The controller's channels and their logged message types.
        mapping: {channel: "TOPIC.FIELD"}, for channels that are published on another field than logged.
        override: A setting that takes precedence over the stored one.
        defaults: By input name, for the inputs that would otherwise be undefined.

    Raises:
        KoopmanError: If a pattern in a setting matches no input.
    """
    names = wiring.input_names
    quantities = {name: get_quantity(wiring.get_message_field(name, mapping)) for name in names}
    actions = dict(defaults or {})
    for name, quantity in quantities.items():
        if quantity in _DEFAULT_ACTIONS:
            actions[name] = _DEFAULT_ACTIONS[quantity]
    actions |= _expand_setting(wiring.safe_command, names)
    actions |= _expand_setting(override, names)

    input_actions = [actions.get(name, "zero") for name in names]
    is_held = np.array([action == "hold" for action in input_actions])
    is_unknown = np.array([quantities[name] is Quantity.UNKNOWN for name in names])
    is_position = np.array([quantities[name] is Quantity.POSITION for name in names])
    return SafeCommand(
        input_names=names,
        is_held=is_held,
        values=np.array([0.0 if isinstance(action, str) else action for action in input_actions], float),
        is_position=is_position | (is_unknown & is_held),
        undefined_names=[name for name in names if name not in actions],
    )


def _expand_setting(setting: SafeCommandSetting, names: Sequence[str]) -> dict[str, SafeAction]:
    """Return the actions that `setting` specifies, by input name. A later pattern takes precedence."""
    if isinstance(setting, str):
        return {} if setting == "auto" else dict.fromkeys(names, setting)
    actions: dict[str, SafeAction] = {}
    for pattern, action in setting.items():
        matches = match_channels(pattern, names)
        if not matches:
            raise KoopmanError(
                f"'{pattern}' in `safe_command` matches no input; {format_suggestion(pattern, names)}"
            )
        actions |= dict.fromkeys(matches, action)
    return actions
