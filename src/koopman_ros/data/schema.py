"""The channel description that data sets, models and controllers share."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, Self

from koopman_ros.data.channel_names import strip_common_namespace
from koopman_ros.errors import KoopmanError, format_names
from koopman_ros.type_aliases import JsonObject

_READ_LIKE_HINT = "read it with koopman_ros.read_like(paths, model)"


@dataclass(frozen=True)
class ChannelSchema:
    """The time step, the channel names by role, and the rules for resampling the channels.

    Attributes:
        dt: The time step [s].
        state_names: The state channels, in column order.
        input_names: The input channels, in column order, including the disturbances.
        disturbance_names: The inputs whose future values are unknown at run time, such as ground
            acceleration.
        angle_names: The states that are equivalent modulo a full turn. They are unwrapped in an episode.
        quaternion_names: Groups of four states that are equivalent when negated. Their sign is continuous
            in an episode.
        sampling: The serialized `ResamplingConfig`, with which later logs and live topics are resampled
            like the training data. Empty for data from arrays.
    """

    dt: float
    state_names: list[str]
    input_names: list[str]
    disturbance_names: list[str] = field(default_factory=list)
    angle_names: list[str] = field(default_factory=list)
    quaternion_names: list[list[str]] = field(default_factory=list)
    sampling: JsonObject = field(default_factory=dict)

    def to_json(self) -> JsonObject:
        """Return the schema under the keys that stored files use."""
        return {
            "dt": self.dt,
            "state_names": self.state_names,
            "input_names": self.input_names,
            "disturbance_names": self.disturbance_names,
            "angle_names": self.angle_names,
            "quaternion_names": self.quaternion_names,
            "sampling": self.sampling,
        }

    @classmethod
    def from_json(cls, values: JsonObject) -> Self:
        """Create a schema from the keys of `to_json`, ignoring any other keys.

        Raises:
            KeyError: If "dt", "state_names" or "input_names" is missing.
        """
        return cls(
            dt=values["dt"],
            state_names=values["state_names"],
            input_names=values["input_names"],
            disturbance_names=values.get("disturbance_names", []),
            angle_names=values.get("angle_names", []),
            quaternion_names=values.get("quaternion_names", []),
            sampling=values.get("sampling", {}),
        )

    def check_compatible(self, other: "ChannelSchema") -> None:
        """Check that a model with this schema can use data with the schema `other`.

        The channel names and their order must agree, in any namespace. The default names of
        `Dataset.from_arrays` (x0, x1, ... and u0, u1, ...) match any names by position.

        Raises:
            KoopmanError: If the states, the inputs or `dt` differ.
        """
        _check_channel_names("states", self.state_names, other.state_names)
        _check_channel_names("inputs", self.input_names, other.input_names)
        if abs(other.dt - self.dt) > 1e-6 * self.dt:
            raise KoopmanError(
                f"the model's dt is {self.dt:g} s but the data's is {other.dt:g} s; {_READ_LIKE_HINT}"
            )


class HasSchema:
    """Base class that exposes the fields of a `schema` attribute as read-only properties."""

    schema: ChannelSchema

    @property
    def dt(self) -> float:
        """The time step [s]."""
        return self.schema.dt

    @property
    def state_names(self) -> list[str]:
        """The state channels, in column order."""
        return self.schema.state_names

    @property
    def input_names(self) -> list[str]:
        """The input channels, in column order, including the disturbances."""
        return self.schema.input_names

    @property
    def disturbance_names(self) -> list[str]:
        """The inputs whose future values are unknown at run time."""
        return self.schema.disturbance_names

    @property
    def angle_names(self) -> list[str]:
        """The states that are equivalent modulo a full turn."""
        return self.schema.angle_names

    @property
    def quaternion_names(self) -> list[list[str]]:
        """The groups of four states that are quaternions."""
        return self.schema.quaternion_names

    @property
    def sampling(self) -> JsonObject:
        """The serialized resampling rules; empty for data from arrays."""
        return self.schema.sampling


type SchemaLike = ChannelSchema | HasSchema


def _check_channel_names(
    role: Literal["states", "inputs"], model_names: Sequence[str], data_names: Sequence[str]
) -> None:
    if len(model_names) != len(data_names):
        raise KoopmanError(
            f"the model has {len(model_names)} {role} but the data has {len(data_names)}: "
            f"it {_describe_difference(model_names, data_names)}; {_READ_LIKE_HINT}"
        )
    model_paths = strip_common_namespace(model_names)
    data_paths = strip_common_namespace(data_names)
    if model_paths == data_paths:
        return
    if set(model_paths) == set(data_paths):
        raise KoopmanError(f"the data's {role} are ordered differently from the model's; {_READ_LIKE_HINT}")
    prefix = "x" if role == "states" else "u"
    default_names = [f"{prefix}{index}" for index in range(len(model_names))]
    if default_names not in (list(model_names), list(data_names)):
        raise KoopmanError(
            f"the data's {role} differ from the model's: it {_describe_difference(model_names, data_names)}; "
            f"{_READ_LIKE_HINT}, and pass {role}=[...] if other channels replace the model's"
        )


def _describe_difference(model_names: Sequence[str], data_names: Sequence[str]) -> str:
    """Return a phrase such as "lacks hip and has ankle", whose subject is the data."""
    missing_names = [name for name in model_names if name not in data_names]
    extra_names = [name for name in data_names if name not in model_names]
    phrases = []
    if missing_names:
        phrases.append(f"lacks {format_names(missing_names)}")
    if extra_names:
        phrases.append(f"has {format_names(extra_names)}")
    return " and ".join(phrases)
