"""The `data:` section of a configuration file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import ConfigDict, PositiveFloat, field_validator

from koopman_ros.data.dataset import Dataset
from koopman_ros.data.loading.reading import Paths, read, read_like
from koopman_ros.data.schema import SchemaLike
from koopman_ros.errors import KoopmanError
from koopman_ros.io.files import PathLike
from koopman_ros.io.settings import Settings, read_yaml


class DataSettings(Settings):
    """The arguments of `read`, where `msg` is its `msg_paths`. The single pattern "none" selects nothing."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    states: list[str] | None = None
    inputs: list[str] | None = None
    disturbances: list[str] | None = None
    dt: PositiveFloat | None = None
    start: float | None = None
    end: float | None = None
    msg: list[Path] | None = None
    time: str | None = None
    encoding: str | None = None
    join: bool | None = None
    screen: bool = True

    @field_validator("states", "inputs", "disturbances", "msg", mode="before")
    @classmethod
    def _coerce_to_list(cls, value: object) -> object:
        if value in ("none", ["none"]):
            return []
        return [value] if isinstance(value, str | int) else value

    @classmethod
    def from_config(cls, config: PathLike | Mapping[str, object] | None = None, **options: Any) -> Self:
        """Load the `data:` section of a configuration.

        Args:
            config: A YAML file, the name of a bundled configuration, or the parsed content.
            **options: Settings that override the section, unless they are None.
        """
        values: Mapping[str, object] = {}
        if isinstance(config, Mapping):
            values = config
        elif config:
            values = read_yaml(config)
        section = values.get("data") or {}
        if not isinstance(section, Mapping):
            raise KoopmanError(
                f"the 'data' section is a {type(section).__name__}; "
                "it must be a mapping of 'name: value' lines, such as 'states: [...]'"
            )
        return cls.load(section, {name: value for name, value in options.items() if value is not None})

    def read_dataset(self, paths: Paths, like: SchemaLike | None = None) -> Dataset:
        """Call `read` with these settings, or `read_like` if a model or a schema is given as `like`."""
        common_options: dict[str, Any] = {
            "start": self.start,
            "end": self.end,
            "msg_paths": self.msg or (),
            "time": self.time,
            "encoding": self.encoding,
            "join": self.join,
            "screen": self.screen,
        }
        if like is None:
            return read(
                paths, self.states, self.inputs, self.dt, disturbances=self.disturbances, **common_options
            )
        inputs = [*(self.inputs or ()), *(self.disturbances or ())]
        return read_like(paths, like, states=self.states, inputs=inputs, **common_options)
