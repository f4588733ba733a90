"""Identifying the format of a file, and naming the formats that are not read."""

import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from koopman_ros.errors import KoopmanError

FORMAT_BY_SUFFIX = {
    **dict.fromkeys((".csv", ".tsv", ".txt", ".dat"), "text"),
    **dict.fromkeys((".npz", ".npy"), "numpy"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".h5", ".hdf5", ".hdf"), "hdf5"),
    ".mat": "mat",
}

_FORMAT_BY_SIGNATURE = {b"PAR1": "parquet", b"\x89HDF": "hdf5", b"MATLAB 7.3": "hdf5", b"\x93NUMPY": "numpy"}
_CONVERT_PICKLE = (
    "which can run code when loaded; if you trust it, convert it with numpy.savez('log.npz', **{})"
)
_DAMAGE_ERRORS: tuple[type[Exception], ...] = (
    *(OSError, ValueError, TypeError, LookupError, EOFError, OverflowError, RuntimeError),
    *(struct.error, zipfile.BadZipFile, zlib.error),
)
_EXPORT = "which is not supported; export it as CSV or Parquet"
# The description of each format that is not read, with its suffixes and the first bytes of its files.
_UNSUPPORTED_FORMATS: dict[str, tuple[str | bytes, ...]] = {
    f"a PyTorch pickle, {_CONVERT_PICKLE.format('torch.load(FILE, weights_only=True)')}": (".pt", ".pth"),
    f"a Python pickle, {_CONVERT_PICKLE.format('pandas.read_pickle(FILE)')}": (
        *(".pkl", ".pickle", ".joblib"),
        *(bytes([0x80, protocol]) for protocol in range(2, 6)),
    ),
    f"an Excel workbook, {_EXPORT}": (".xlsx", ".xlsm", ".xls", b"\xd0\xcf\x11\xe0"),
    f"an OpenDocument spreadsheet, {_EXPORT}": (".ods",),
    f"a JSON file, {_EXPORT}": (".json", ".jsonl", ".ndjson"),
    f"an Arrow (Feather) file, {_EXPORT}": (".feather", ".arrow", b"ARROW1"),
    f"a LabVIEW TDMS file, {_EXPORT}": (".tdms", b"TDSm"),
    f"an ASAM MDF file, {_EXPORT}": (".mf4", ".mdf", b"MDF     "),
    f"a NetCDF 3 file, {_EXPORT}": (b"CDF\x01", b"CDF\x02"),
    f"an ArduPilot log, {_EXPORT}": (".tlog", b"\xa3\x95"),
    f"a TFRecord file, {_EXPORT}": (".tfrecord",),
    f"an R data file, {_EXPORT}": (".rds", ".rdata"),
    "a safetensors file, such as a model; give a log": (".safetensors",),
    "an image, a video or a PDF; give a log": (".mp4", b"\x89PNG", b"\xff\xd8\xff", b"%PDF"),
    "a gzip archive; decompress it first": (b"\x1f\x8b",),
    "a bzip2, xz, zstd or 7z archive; decompress it first": (
        b"BZh91",
        b"\xfd7zXZ",
        b"(\xb5/\xfd",
        b"7z\xbc\xaf",
    ),
    "a zip or tar archive; extract it first": (".tar", b"PK\x03\x04"),
}


def detect_file_format(path: Path) -> str:
    """Return a value of `FORMAT_BY_SUFFIX`, by the file's first bytes or its suffix. The default is "text".

    Raises:
        KoopmanError: The format is known and not supported.
    """
    with path.open("rb") as file:
        header = file.read(16)
    suffix = path.suffix.lower()
    for signature, name in _FORMAT_BY_SIGNATURE.items():
        if header.startswith(signature):
            return name
    if suffix == ".npz" and header.startswith(b"PK"):
        return "numpy"
    description = describe_unsupported_format(suffix, header)
    if description:
        raise KoopmanError(f"{path} is {description}")
    return FORMAT_BY_SUFFIX.get(suffix, "text")


def describe_unsupported_format(suffix: str, header: bytes = b"") -> str | None:
    """Return the name of the format of a file that is not read, and the way to convert it."""
    for description, markers in _UNSUPPORTED_FORMATS.items():
        if suffix in markers or header.startswith(tuple(mark for mark in markers if isinstance(mark, bytes))):
            return description
    return None


@contextmanager
def report_damage(path: Path, *library_errors: type[Exception]) -> Iterator[None]:
    """Convert the errors that a format's library raises for a damaged file to KoopmanError."""
    damage_errors = (*_DAMAGE_ERRORS, *library_errors)
    try:
        yield
    except KoopmanError:
        raise
    except MemoryError:
        raise KoopmanError(f"{path} does not fit in memory; save a subset of it") from None
    except damage_errors as error:
        reason = " ".join(str(error).split())
        raise KoopmanError(
            f"{path} is damaged, or not a {path.suffix} file ({reason}); save it again"
        ) from None
