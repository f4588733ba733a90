"""Validated settings, loaded from YAML files and mappings."""

import reprlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self, get_args

import yaml
from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError

from koopman_ros.errors import KoopmanError, format_suggestion
from koopman_ros.io.files import PathLike, find_package_resource
from koopman_ros.io.yaml_loader import StrictLoader
from koopman_ros.type_aliases import JsonObject

_MAX_EXCERPT_LENGTH = 200  # characters of the input that one part of an error message may quote
_VALUE_REPR = reprlib.Repr(maxlevel=3, maxstring=80, maxother=80)


class Settings(BaseModel):
    """Base class of all settings: immutable, and rejecting unknown keys, NaN and infinity."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def load(cls, *sources: "PathLike | Mapping[str, object] | Settings | None") -> Self:
        """Merge `sources` recursively and validate the result.

        Args:
            *sources: YAML files, mappings or settings. A later source overrides an earlier one key by key,
                and None is skipped.

        Raises:
            KoopmanError: If a file cannot be read or a setting is invalid.
        """
        values: JsonObject = {}
        for source in sources:
            if isinstance(source, Settings):
                values = _merge_mappings(values, source.model_dump(exclude_unset=True))
            elif isinstance(source, Mapping):
                values = _merge_mappings(values, source)
            elif source is not None:
                values = _merge_mappings(values, read_yaml(source))
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise KoopmanError(_format_validation_error(cls, error)) from None


def _validate_range(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError(f"the range is {list(bounds)}; expected [low, high] with low <= high")
    return bounds


ORDERED_RANGE = AfterValidator(_validate_range)  # annotates a (low, high) setting


def read_yaml(path: PathLike) -> JsonObject:
    """Read a YAML mapping.

    Args:
        path: A file or, if no such file exists, the name of a preset in the package's `config/` directory.

    Raises:
        KoopmanError: If the file cannot be read, is not valid YAML, or is not a mapping.
    """
    file_path = Path(path).expanduser()
    if not file_path.exists() and str(path) == file_path.name:
        preset_path = find_package_resource("config") / file_path.with_suffix(".yaml")
        if preset_path.is_file():
            file_path = preset_path
    try:
        with file_path.open("rb") as stream:
            values = yaml.load(stream, StrictLoader)
    except OSError as error:
        raise KoopmanError(f"cannot read the settings file {path}: {error.strerror}") from None
    except yaml.YAMLError as error:
        reason = str(error).replace(f'in "{file_path}", ', "in ")
        raise KoopmanError(f"{path} is not valid YAML: {_shorten_text(reason)}") from None
    if not isinstance(values, dict | None):
        raise KoopmanError(f"{path} must contain a mapping of 'name: value' lines")
    return values or {}


def _merge_mappings(base: Mapping[str, object], overrides: Mapping[str, object]) -> JsonObject:
    merged = dict(base)
    for name, value in overrides.items():
        base_value = base.get(name)
        if isinstance(value, Mapping) and isinstance(base_value, Mapping):
            merged[name] = _merge_mappings(base_value, value)
        else:
            merged[name] = value
    return merged


def _format_validation_error(settings_class: type[Settings], error: ValidationError) -> str:
    """Describe the first failure in `error` in one line."""
    failure = error.errors()[0]
    key_path = [str(key) for key in failure["loc"]]
    name = _shorten_text(".".join(key_path))
    if failure["type"] == "extra_forbidden":
        valid_names = _find_nested_class(settings_class, key_path[:-1]).model_fields
        return f"unknown setting '{name}'; {format_suggestion(key_path[-1], valid_names, max_count=40)}"
    if failure["type"] == "missing":
        return f"setting '{name}' is required"
    reason = _shorten_text(failure["msg"].removeprefix("Value error, "), 3 * _MAX_EXCERPT_LENGTH)
    value = _shorten_text(_VALUE_REPR.repr(failure["input"]))
    return f"setting '{name}' is {value}: {reason}" if name else reason


def _find_nested_class(settings_class: type[Settings], key_path: Sequence[str]) -> type[Settings]:
    """Return the innermost settings class along `key_path`."""
    for key in key_path:
        field = settings_class.model_fields.get(key)
        if field is None:
            continue
        for annotation in (field.annotation, *get_args(field.annotation)):
            if isinstance(annotation, type(Settings)) and issubclass(annotation, Settings):
                settings_class = annotation
                break
    return settings_class


def _shorten_text(text: str, max_length: int = _MAX_EXCERPT_LENGTH) -> str:
    """Return `text` on one line, with its middle elided if it is longer than `max_length`."""
    line = " ".join(text.split())
    return line if len(line) <= max_length else f"{line[: max_length // 2]}...{line[-max_length // 2 :]}"
