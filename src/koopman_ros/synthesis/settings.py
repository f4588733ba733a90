"""The settings that all controller kinds share."""

from collections.abc import Sequence
from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from koopman_ros.control.wiring import SafeCommandSetting
from koopman_ros.data.patterns import match_channels
from koopman_ros.errors import KoopmanError, format_suggestion
from koopman_ros.io.settings import Settings
from koopman_ros.type_aliases import JsonObject

Limit = PositiveFloat | tuple[float, float]  # a magnitude, or (low, high)


class ControlSettings(Settings):
    """The base class of each kind's settings. The keys of the mappings are channel patterns."""

    kind: str
    seed: NonNegativeInt = 0
    episodes: int = Field(default=40, ge=1, le=100_000)  # the number to collect from a simulated plant
    data: JsonObject = Field(default={})  # the channel selection, as for `train`
    model: JsonObject = Field(default={})  # the training settings of the model, as for `train`
    sensors: list[str] | None = None  # by default, every state and disturbance
    weights: dict[str, NonNegativeFloat] = Field(default={})  # of squared values; "A - B" is a difference
    limits: dict[str, Limit] = Field(default={})  # by default, the logged range of each input
    safe_command: SafeCommandSetting = "auto"  # "auto" derives it from the message type and field
    constant_fields: dict[str, float] = Field(default={})  # of the setpoint fields that are not inputs
    output_topic: str | None = None  # by default, the topic of the logged commands
    # These two are the parameters of a `forward_command_controller`. By default they are inferred.
    joints: list[str] | None = None
    interface_name: Literal["position", "velocity", "effort"] | None = None
    wait_for_reference: bool = False  # whether the node ignores `reference` until it receives one
    publish: bool = True  # false accepts a design that `controller_node` cannot publish as it is


def to_interval(limit: Limit) -> tuple[float, float]:
    """Return an entry of `limits` as (low, high)."""
    return limit if isinstance(limit, tuple) else (-limit, limit)


def find_channel_indices(pattern: str, names: Sequence[str], setting_name: str) -> list[int]:
    """Return the indices of the `names` that match `pattern`.

    Raises:
        KoopmanError: If none matches. The message names the setting `setting_name`.
    """
    matches = match_channels(pattern, names)
    if not matches:
        suggestion = format_suggestion(pattern, names)
        raise KoopmanError(f"'{pattern}' in '{setting_name}' matches no eligible channel; {suggestion}")
    return [names.index(name) for name in matches]
