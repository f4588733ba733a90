"""Decompressing the chunks, messages and files of bags, within limits on the output size."""

import bz2
from pathlib import Path

import lz4.frame
import zstandard

from koopman_ros.errors import KoopmanError

ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
MAX_CHUNK_BYTES = 256 << 20  # one decompressed chunk or message, which is held in memory
MAX_COMPRESSION_RATIO = 10_000  # of a whole file, once its output exceeds MAX_CHUNK_BYTES

_COPY_BYTES = 128 << 10  # one zstd block, so that a decoding error discards at most one block


class Decompressor:
    """Decompresses the contents of the file `path` for one pass over it.

    Its methods raise KoopmanError when the output exceeds `MAX_CHUNK_BYTES` or `MAX_COMPRESSION_RATIO`.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._remaining_bytes = max(MAX_CHUNK_BYTES, MAX_COMPRESSION_RATIO * path.stat().st_size)
        self._zstd = zstandard.ZstdDecompressor()

    def decompress(self, compression: bytes, data: bytes, declared_size: int | None = None) -> bytes | None:
        """Decompress one chunk or message.

        Args:
            compression: b"zstd", b"lz4", b"bz2", or b"" or b"none" for uncompressed data.
            data: The compressed bytes. If they are truncated, so is the result.
            declared_size: The output size [bytes] that the container states. At most one more byte is
                returned, so that the caller can detect a mismatch.

        Returns:
            The decompressed bytes, or None if `data` is damaged or `compression` is unknown.
        """
        if compression in (b"", b"none"):
            return data
        if declared_size is None and compression == b"zstd":
            try:
                declared_size = zstandard.frame_content_size(data)
            except zstandard.ZstdError:
                return None
        if declared_size is None or not 0 <= declared_size <= MAX_CHUNK_BYTES:
            declared_size = MAX_CHUNK_BYTES
        try:
            output = self._decompress_with_limit(compression, data, declared_size + 1)
        except (zstandard.ZstdError, RuntimeError, OSError):
            return None
        if output is None:
            return None
        if len(output) > MAX_CHUNK_BYTES:
            raise KoopmanError(
                f"{self._path.name} has a chunk or message that decompresses to more than the limit of "
                f"{MAX_CHUNK_BYTES >> 20} MiB; rewrite the bag with smaller chunks or without compression"
            )
        self._count_output(len(output))
        return output

    def decompress_file(self, output_path: Path) -> bool:
        """Decompress the whole zstd file to `output_path`. Returns False if it stopped at damaged data."""
        with self._path.open("rb") as source, output_path.open("wb") as output:
            reader = self._zstd.stream_reader(source, read_across_frames=True)
            try:
                while data := reader.read(_COPY_BYTES):
                    self._count_output(len(data))
                    output.write(data)
            except zstandard.ZstdError:
                return False
        return True

    def _decompress_with_limit(self, compression: bytes, data: bytes, max_size: int) -> bytes | None:
        match compression:
            case b"zstd":
                return self._zstd.stream_reader(data, read_across_frames=True).read(max_size)
            case b"lz4":
                return lz4.frame.LZ4FrameDecompressor().decompress(data, max_size)
            case b"bz2":
                return bz2.BZ2Decompressor().decompress(data, max_size)
        return None

    def _count_output(self, size: int) -> None:
        self._remaining_bytes -= size
        if self._remaining_bytes < 0:
            raise KoopmanError(
                f"{self._path.name} decompresses to more than the limit of {MAX_COMPRESSION_RATIO:,} times "
                "its size; if it is a real recording, decompress it with another tool first"
            )
