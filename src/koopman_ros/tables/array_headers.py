"""Checking the sizes that an NPY, NPZ or MAT file declares, before any array is loaded."""

import os
import struct
import zipfile
import zlib
from math import prod
from pathlib import Path
from typing import IO

import numpy as np

from koopman_ros.tables.limits import check_size

_MAT_HEADER_BYTES = 128
_MAT_INT32 = 5  # this and the next two are element types
_MAT_MATRIX = 14
_MAT_COMPRESSED = 15
_MAT_CONTAINER_CLASSES = (1, 2, 3)  # cell, struct, object
_MAX_MAT_DEPTH = 32
_MAX_MAT_DIMENSIONS = 32
_CHUNK_BYTES = 1 << 16


def count_npy_values(stream: IO[bytes]) -> int:
    """Count the values that an NPY header declares. An item of over 8 bytes counts as several."""
    if np.lib.format.read_magic(stream) == (1, 0):
        shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
    else:  # version 3 differs from 2 only in the encoding of field names
        shape, _, dtype = np.lib.format.read_array_header_2_0(stream)
    return abs(prod(shape)) * max(dtype.itemsize // 8, 1)


def check_npz_headers(path: Path, archive: zipfile.ZipFile) -> None:
    """Raise KoopmanError if `archive`, the NPZ file at `path`, declares too many arrays or values."""
    members = archive.infolist()
    check_size(path, array_count=len(members), value_count=sum(member.file_size for member in members) // 8)
    value_count = 0
    for member in members:
        with archive.open(member) as stream:
            if stream.read(len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX:
                stream.seek(0)
                value_count += count_npy_values(stream)
    check_size(path, value_count=value_count)


def check_mat_headers(path: Path) -> None:
    """Raise KoopmanError if a MAT file (version 5 to 7) exceeds a limit, including structs and cells."""
    scanner = _MatScanner(path)
    with path.open("rb") as file:
        byte_order = "<" if file.read(_MAT_HEADER_BYTES).endswith(b"IM") else ">"
        while len(tag := file.read(8)) == 8:
            element_type, byte_count = struct.unpack(f"{byte_order}II", tag)
            end = file.tell() + byte_count
            is_compressed = element_type == _MAT_COMPRESSED
            if not is_compressed:
                file.seek(-8, os.SEEK_CUR)
            scanner.scan_variable(_MatStream(file, is_compressed), byte_order)
            file.seek(end)


class _MatStream:
    """The bytes of one variable, decompressed as they are read."""

    def __init__(self, file: IO[bytes], is_compressed: bool) -> None:
        self.offset = 0
        self._file = file
        self._decompressor = zlib.decompressobj() if is_compressed else None

    def read_bytes(self, count: int) -> bytes:
        if self._decompressor is None:
            data = self._file.read(count)
        else:
            data = b""
            while len(data) < count and not self._decompressor.eof:
                compressed = self._decompressor.unconsumed_tail or self._file.read(_CHUNK_BYTES)
                chunk = self._decompressor.decompress(compressed, count - len(data))
                if not compressed and not chunk:
                    break
                data += chunk
        if len(data) < count:
            raise EOFError(f"a variable is truncated: expected {count} bytes, got {len(data)}")
        self.offset += count
        return data

    def skip_bytes(self, count: int) -> None:
        for start in range(0, count, _CHUNK_BYTES):
            self.read_bytes(min(count - start, _CHUNK_BYTES))


class _MatScanner:
    """Sums the sizes that the variables of one file declare."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._byte_count = 0
        self._value_count = 0
        self._array_count = 0

    def scan_variable(self, stream: _MatStream, byte_order: str) -> None:
        container_ends: list[int] = []  # stream offsets, innermost last
        while True:
            element_type, byte_count = struct.unpack(f"{byte_order}II", stream.read_bytes(8))
            # A small element keeps its size in the type's upper half, and its data in the tag.
            end = stream.offset + (0 if element_type >> 16 else byte_count + -byte_count % 8)
            if not container_ends:
                self._byte_count += byte_count
            if element_type == _MAT_MATRIX and byte_count and self._scan_array_header(stream, byte_order):
                container_ends.append(end)
                if len(container_ends) > _MAX_MAT_DEPTH:
                    raise ValueError(f"the nesting depth of structs or cells exceeds {_MAX_MAT_DEPTH}")
            elif container_ends:
                while container_ends and end >= container_ends[-1]:
                    container_ends.pop()
                if container_ends:
                    stream.skip_bytes(end - stream.offset)
            if not container_ends:
                return

    def _scan_array_header(self, stream: _MatStream, byte_order: str) -> bool:
        """Count one array by its class and dimensions. Returns whether it contains other arrays."""
        flags, _, shape_type, shape_bytes = struct.unpack(f"{byte_order}8x4I", stream.read_bytes(24))
        if shape_type != _MAT_INT32 or shape_bytes > 4 * _MAX_MAT_DIMENSIONS:
            return False  # an opaque object has no dimensions
        data = stream.read_bytes(shape_bytes + -shape_bytes % 8)
        size = abs(prod(struct.unpack_from(f"{byte_order}{shape_bytes // 4}i", data)))
        is_container = flags & 0xFF in _MAT_CONTAINER_CLASSES
        self._array_count += 1
        self._value_count += size
        check_size(
            self._path,
            array_count=max(self._array_count, size * is_container),
            value_count=max(self._value_count, self._byte_count // 8),
        )
        return is_container
