"""A damaged bag gives only messages that were recorded, and reports the loss. Decompression is bounded."""

import bz2
import sqlite3
import struct
from contextlib import closing
from functools import cache

import lz4.frame
import pytest
import zstandard
from bag_files import RAMP_MESSAGES, write_mcap_file, write_ros1_file
from made_logs import JOINTS, make_joint_message, make_stamps, write_rosbags_bag
from mcap.writer import CompressionType
from rosbags.rosbag2 import CompressionFormat, CompressionMode

import koopman_ros as kr
from koopman_ros.bags.reader import BagReader

MCAP_MAGIC = b"\x89MCAP0\r\n"
PAGE_BYTES = 4096
MIB = 1 << 20
NO_CHECKSUM_OPTIONS = {"compression": CompressionType.NONE, "enable_crcs": False}
WRITERS = {
    "mcap, one chunk": lambda directory: write_mcap_file(
        directory / "a.mcap", RAMP_MESSAGES, **NO_CHECKSUM_OPTIONS
    ),
    "mcap, many chunks": lambda directory: write_mcap_file(
        directory / "a.mcap", RAMP_MESSAGES, chunk_size=6000, **NO_CHECKSUM_OPTIONS
    ),
    "mcap, no chunks": lambda directory: write_mcap_file(
        directory / "a.mcap", RAMP_MESSAGES, use_chunking=False
    ),
    "ros1": lambda directory: write_ros1_file(directory / "a.bag"),
    "sqlite": lambda directory: write_sqlite(directory, RAMP_MESSAGES),
}


def write_sqlite(directory, messages):
    return next(write_rosbags_bag(directory / "bag", messages, "SQLITE3").glob("*.db3"))


def read_messages(path):
    """Return [(receive time, payload)] in file order, and the notes."""
    bag = BagReader(path)
    messages = [
        message[1:] for block in bag.iterate_blocks(list(bag.topics)) for message in block.iterate_messages()
    ]
    return messages, bag.notes


@pytest.mark.parametrize("storage", WRITERS)
def test_zeroed_region_loses_only_nearby_messages_and_is_reported(tmp_path, storage):
    path = WRITERS[storage](tmp_path)
    expected_messages, _ = read_messages(path)
    content = path.read_bytes()
    for offset in [10 * PAGE_BYTES, *range(50_000, 200_000, 3001)]:
        path.write_bytes(content[:offset] + bytes(PAGE_BYTES) + content[offset + PAGE_BYTES :])
        messages, notes = read_messages(path)
        assert set(messages) <= set(expected_messages), offset
        assert messages == sorted(set(messages)), offset
        assert len(messages) >= len(expected_messages) - 150, offset
        assert len(messages) == len(expected_messages) or "damaged" in notes[0], offset


def test_zeroed_region_is_in_the_notes_of_the_dataset(tmp_path):
    path = WRITERS["mcap, one chunk"](tmp_path)
    content = path.read_bytes()
    path.write_bytes(content[:50_000] + bytes(PAGE_BYTES) + content[50_000 + PAGE_BYTES :])
    data = kr.read(path)
    assert any("1 damaged" in note for note in data.notes)
    assert len(data.episodes) == 2
    assert data.row_count > 2940


@pytest.mark.parametrize("storage", WRITERS)
@pytest.mark.parametrize("zero_filled", [False, True], ids=["truncated", "zero-filled"])
def test_truncation_at_any_offset_gives_a_prefix_of_the_messages(tmp_path, storage, zero_filled):
    path = WRITERS[storage](tmp_path)
    expected_messages, _ = read_messages(path)
    content = path.read_bytes()
    for size in range(150_000, 160_000, 397):
        path.write_bytes(content[:size].ljust(len(content) * zero_filled, b"\0"))
        messages, notes = read_messages(path)
        assert len(messages) > 1000, size
        assert messages == expected_messages[: len(messages)], size
        assert "truncated" in notes[0] or (zero_filled and "damaged" in notes[0]), size


def test_sqlite_truncation_within_a_multi_page_message_gives_a_prefix(tmp_path):
    position = {f"joint_{index}": index + 0.1 for index in range(380)}
    path = write_sqlite(tmp_path, [make_joint_message(stamp, position) for stamp in make_stamps(20)])
    expected_messages, _ = read_messages(path)
    content = path.read_bytes()
    for size in range(100_000, 130_000, 1500):
        path.write_bytes(content[:size])
        messages, notes = read_messages(path)
        assert len(messages) > 5, size
        assert messages == expected_messages[: len(messages)], size
        assert "truncated" in notes[0], size


def test_sqlite_row_of_the_wrong_type_is_reported(tmp_path):
    path = write_sqlite(tmp_path, RAMP_MESSAGES[:100])
    with closing(sqlite3.connect(path)) as database:
        database.executescript("UPDATE messages SET timestamp = 'x' WHERE id = 50")
    messages, notes = read_messages(path)
    assert 98 <= len(messages) < 100
    assert "damaged" in notes[0]


@pytest.mark.parametrize(
    "script",
    [
        "UPDATE topics SET name = x'ff'",
        "DROP TABLE topics; CREATE TABLE topics (id, name); INSERT INTO topics VALUES (1, 2)",
        "DROP TABLE messages",
    ],
)
def test_sqlite_file_with_invalid_tables_is_rejected(tmp_path, script):
    path = write_sqlite(tmp_path, RAMP_MESSAGES[:10])
    with closing(sqlite3.connect(path)) as database:
        database.executescript(script)
    with pytest.raises(kr.KoopmanError, match="is damaged, or is not a rosbag2 file"):
        BagReader(path)


def test_zstd_file_that_fails_its_checksum_is_reported(tmp_path):
    content = WRITERS["mcap, no chunks"](tmp_path).read_bytes() + bytes(MIB)
    compressed = bytearray(zstandard.ZstdCompressor(write_checksum=True).compress(content))
    compressed[-1] ^= 1
    (tmp_path / "b.mcap.zstd").write_bytes(compressed)
    assert "damaged zstd data" in read_messages(tmp_path / "b.mcap.zstd")[1][0]


@cache
def compress_zeros(compression, size):
    """One frame that decompresses to `size` zero bytes."""
    if compression == "lz4":
        return lz4.frame.compress(bytes(size))
    compressor = bz2.BZ2Compressor() if compression == "bz2" else zstandard.ZstdCompressor().compressobj()
    return b"".join(compressor.compress(bytes(MIB)) for _ in range(size // MIB)) + compressor.flush()


def pack_field(data):
    return struct.pack("<I", len(data)) + data


def pack_mcap_chunk(compression, size):
    data = compress_zeros(compression, size)
    body = struct.pack("<QQQI", 0, 0, size, 0) + pack_field(compression.encode())
    body += struct.pack("<Q", len(data)) + data
    return struct.pack("<BQ", 6, len(body)) + body


@pytest.mark.parametrize("compression", ["zstd", "lz4"])
def test_mcap_chunk_over_the_size_limit_is_rejected(tmp_path, compression):
    (tmp_path / "a.mcap").write_bytes(MCAP_MAGIC + pack_mcap_chunk(compression, 257 * MIB))
    with pytest.raises(kr.KoopmanError, match="limit of 256 MiB"):
        kr.read(tmp_path / "a.mcap")


def test_mcap_chunks_over_the_ratio_limit_are_rejected(tmp_path):
    (tmp_path / "a.mcap").write_bytes(MCAP_MAGIC + 100 * pack_mcap_chunk("zstd", 8 * MIB))
    with pytest.raises(kr.KoopmanError, match="limit of 10,000 times its size"):
        kr.read(tmp_path / "a.mcap")


@pytest.mark.parametrize("compression", ["bz2", "lz4"])
def test_ros1_chunk_over_the_size_limit_is_rejected(tmp_path, compression):
    fields = [b"op=\5", b"compression=" + compression.encode(), b"size=" + struct.pack("<I", 257 * MIB)]
    chunk = pack_field(b"".join(map(pack_field, fields))) + pack_field(compress_zeros(compression, 257 * MIB))
    (tmp_path / "a.bag").write_bytes(b"#ROSBAG V2.0\n" + chunk)
    with pytest.raises(kr.KoopmanError, match="limit of 256 MiB"):
        kr.read(tmp_path / "a.bag")


def test_zstd_message_over_the_size_limit_is_rejected(tmp_path):
    path = write_sqlite(tmp_path, [("/joint_states", JOINTS, 1, compress_zeros("zstd", 257 * MIB))])
    with pytest.raises(kr.KoopmanError, match="limit of 256 MiB"):
        kr.read(path)


def test_zstd_file_over_the_ratio_limit_is_rejected(tmp_path):
    (tmp_path / "a.mcap.zstd").write_bytes(compress_zeros("zstd", 257 * MIB))
    with pytest.raises(kr.KoopmanError, match="limit of 10,000 times its size"):
        kr.read(tmp_path / "a.mcap.zstd")


def test_messages_after_a_damaged_compressed_message_are_decompressed(tmp_path):
    bag = write_rosbags_bag(
        tmp_path / "bag", RAMP_MESSAGES[:10], "SQLITE3", (CompressionMode.MESSAGE, CompressionFormat.ZSTD)
    )
    with closing(sqlite3.connect(next(bag.glob("*.db3")))) as database:
        database.executescript("UPDATE messages SET data = x'ffffffff' WHERE id = 1")
    assert kr.read(bag).row_count == 9
