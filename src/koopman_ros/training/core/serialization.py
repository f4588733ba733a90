"""Nested values as JSON and flat arrays, for a checkpoint or for another rank. Nothing is pickled."""

from dataclasses import fields
from typing import Any

import numpy as np

from koopman_ros.io.container import Arrays, StoredObject
from koopman_ros.models.dynamics import Dynamics, deserialize_dynamics, serialize_dynamics
from koopman_ros.models.normalizer import Normalizer
from koopman_ros.training.core.windows import EpisodeArray
from koopman_ros.type_aliases import JsonObject

# The state of an object, as nested values that `serialize_tree` accepts.
type StateDict = dict[str, Any]

MIN_SHARED_ARRAY_BYTES = 4096  # an array of this size that occurs several times is stored once

_record_classes: dict[str, type] = {"Normalizer": Normalizer, "EpisodeArray": EpisodeArray}


def register_record[T](record_class: type[T]) -> type[T]:
    """Allow a frozen dataclass in serialized trees. Deserialization creates registered classes only."""
    _record_classes[record_class.__name__] = record_class
    return record_class


def serialize_tree(tree: object) -> StoredObject:
    """Convert nested scalars, arrays, lists, tuples, dicts, `Dynamics` and registered records.

    Types, infinities and the memory order of arrays are preserved. A NamedTuple becomes a plain tuple.
    """
    encoder = _Encoder()
    return StoredObject({"root": encoder.encode_value(tree)}, encoder.arrays)


def deserialize_tree(description: JsonObject, arrays: Arrays) -> object:
    """Invert `serialize_tree`."""
    return _decode_value(description["root"], arrays)


class _Encoder:
    """Encodes each value that JSON cannot represent as {type name: content}, and collects the arrays."""

    def __init__(self) -> None:
        self.arrays: Arrays = {}
        self._keys_by_buffer: dict[object, str] = {}
        self._sources: list[np.ndarray] = []  # kept alive, so that no buffer address is reused

    def encode_value(self, value: object) -> object:
        if isinstance(value, np.ndarray | np.generic):
            return {"array": self._encode_array(value)}
        if isinstance(value, float):
            return {"float": value.hex()}  # JSON has no infinity
        if isinstance(value, list | tuple):
            return {"list" if isinstance(value, list) else "tuple": list(map(self.encode_value, value))}
        if isinstance(value, dict):
            return {
                "dict": [[self.encode_value(key), self.encode_value(item)] for key, item in value.items()]
            }
        if isinstance(value, Dynamics):
            return {"dynamics": self.encode_value(serialize_dynamics(value))}
        if record_class := _record_classes.get(type(value).__name__):
            values = {field.name: getattr(value, field.name) for field in fields(record_class)}
            return {record_class.__name__: self.encode_value(values)}
        return value

    def _encode_array(self, value: np.ndarray | np.generic) -> list[object]:
        array = np.asarray(value)
        # The memory order is kept, because the rounding of a matrix product depends on it.
        axes = np.argsort(-np.abs(np.array(array.strides, int)), kind="stable").tolist()
        transposed = array.transpose(axes)
        key = str(len(self.arrays))
        if array.nbytes >= MIN_SHARED_ARRAY_BYTES:
            self._sources.append(array)
            buffer = (array.ctypes.data, array.shape, array.strides, array.dtype.str)
            key = self._keys_by_buffer.setdefault(buffer, key)
        if key not in self.arrays:
            self.arrays[key] = transposed.ravel().view(np.uint8)
        return [key, array.dtype.str, transposed.shape, axes, isinstance(value, np.generic)]


def _decode_value(encoded: Any, arrays: Arrays) -> Any:  # noqa: ANN401 - the tree sets the type
    if not isinstance(encoded, dict):
        return encoded
    ((type_name, content),) = encoded.items()
    match type_name:
        case "array":
            key, dtype, shape, axes, is_scalar = content
            array = arrays[key].view(dtype).reshape(shape).copy().transpose(np.argsort(axes))
            return array[()] if is_scalar else array
        case "float":
            return float.fromhex(content)
        case "list":
            return [_decode_value(item, arrays) for item in content]
        case "tuple":
            return tuple(_decode_value(item, arrays) for item in content)
        case "dict":
            return {_decode_value(key, arrays): _decode_value(item, arrays) for key, item in content}
        case "dynamics":
            return deserialize_dynamics(*_decode_value(content, arrays))
        case _:
            return _record_classes[type_name](**_decode_value(content, arrays))
