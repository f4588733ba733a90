"""Reading rosbag2's SQLite files, of any schema version, without modifying them."""

import operator
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np

from koopman_ros.bags.sqlite_pages import MAX_ROW_ID, MIN_ROW_ID, RowRange, find_damaged_rows
from koopman_ros.bags.storage import (
    BLOCK_BYTES,
    MAX_RECOVERY_COUNT,
    MessageBlock,
    Storage,
    Topic,
    is_transient_local,
    make_topic_absolute,
)
from koopman_ros.errors import KoopmanError
from koopman_ros.messages.definition_parser import normalize_type_name
from koopman_ros.messages.definitions import decode_definition

MAGIC = b"SQLite format 3\0"

_JOURNAL_SUFFIXES = ("-wal", "-journal")
_INITIAL_BLOCK_ROW_COUNT = 16
_MAX_BLOCK_ROW_COUNT = 4096
_DATA_LOSS = "is truncated or damaged; skipped the messages that are missing or in the damaged region"
# A damaged B-tree can make a scan endless. An intact file takes less than one instruction per byte.
_MAX_INSTRUCTIONS_PER_BYTE = 100
_PROGRESS_INTERVAL = 100_000  # instructions

# SQLite concatenates many rows into one, since fetching them individually is slower than decoding them.
# An overwritten row has no topic_id or has values of other types, which makes `is_valid` 0.
_BLOCK_QUERY = """
    SELECT count(*), max(id), min(is_valid), CAST(group_concat(data, '') AS BLOB),
        group_concat(topic_index), group_concat(timestamp), group_concat(size)
    FROM (
        SELECT id, CASE topic_id {cases} END AS topic_index, timestamp, data, length(data) AS size,
            typeof(data) = 'blob' AND typeof(timestamp) = 'integer' AND topic_id NOT NULL AS is_valid
        FROM messages
        WHERE id > ? AND id <= ? AND (topic_index NOT NULL OR topic_id IS NULL) AND length(data) IS NOT 0
        ORDER BY id LIMIT ?
    )
"""


class _QueryResult(NamedTuple):
    block: MessageBlock | None  # None if no selected message remains
    last_id: int


def find_journals(path: Path) -> list[Path]:
    """Return the journal files of the database `path`, which remain if its recorder was killed."""
    journals = [path.with_name(path.name + suffix) for suffix in _JOURNAL_SUFFIXES]
    return [journal for journal in journals if journal.exists()]


class SqliteStorage(Storage):
    """A rosbag2 SQLite file. If it has a journal, `path` must be a copy: SQLite recovers it on opening."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._topic_names: dict[int, str] = {}
        self._intact_ranges: list[RowRange] = []

    def read_topics(self) -> list[Topic]:
        """Read the topics table, and find the row ranges of the messages table that are intact."""
        try:
            with closing(self._open_database()) as database:
                topics = _read_topics(database)
                query = "SELECT name, rootpage FROM sqlite_master WHERE typeof(rootpage) = 'integer'"
                root_pages = {name: page for name, page in database.execute(query) if page}
            messages_root = root_pages.pop(b"messages")
        except (sqlite3.Error, LookupError, UnicodeDecodeError, AttributeError, TypeError) as error:
            raise KoopmanError(
                f"{self.path.name} is damaged, or is not a rosbag2 file ({error!r:.200}); exclude it"
            ) from None
        self._topic_names = {topic_id: topic.name for topic_id, topic in topics.items()}
        damaged_ranges = find_damaged_rows(self.path, messages_root, root_pages.values())
        starts = [MIN_ROW_ID, *(rows.last_id for rows in damaged_ranges)]
        ends = [*(rows.after_id for rows in damaged_ranges), MAX_ROW_ID]
        self._intact_ranges = [
            RowRange(start, end) for start, end in zip(starts, ends, strict=True) if start < end
        ]
        if damaged_ranges:
            self.data_loss = _DATA_LOSS
        return list(topics.values())

    def iterate_blocks(self, topic_names: Sequence[str]) -> Iterator[MessageBlock]:
        """Yield the messages of `topic_names` in the order of their row ids."""
        cases = [
            f"WHEN {topic_id:d} THEN {topic_names.index(name)}"
            for topic_id, name in self._topic_names.items()
            if name in topic_names
        ]
        if not cases:
            return
        query = _BLOCK_QUERY.format(cases=" ".join(cases))
        with closing(self._open_database()) as database:
            for rows in self._intact_ranges:
                yield from self._read_range(database, query, rows)

    def _read_range(self, database: sqlite3.Connection, query: str, rows: RowRange) -> Iterator[MessageBlock]:
        """Read `rows`. At an unreadable row, bisect to keep those before it, then skip exponentially more."""
        last_id = rows.after_id
        row_limit = _INITIAL_BLOCK_ROW_COUNT
        skip_count = 0
        recovery_count = 0
        while last_id < rows.last_id and recovery_count < MAX_RECOVERY_COUNT:
            result = _fetch_block(database, query, RowRange(last_id, rows.last_id), row_limit)
            if result is None and row_limit > 1:
                row_limit //= 2
                continue
            if result is None:
                self.data_loss = _DATA_LOSS
                recovery_count += 1
                skip_count = 2 * skip_count or 1
                last_id += skip_count
                continue
            block, last_id = result
            if block is None:
                return
            # The first row after damage directly precedes it in the page, and may be partly overwritten.
            if not skip_count:
                yield block
            skip_count = 0
            rows_per_block = BLOCK_BYTES * len(block.sizes) // len(block.buffer) + 1
            row_limit = min(4 * row_limit, _MAX_BLOCK_ROW_COUNT, rows_per_block)

    def _open_database(self) -> sqlite3.Connection:
        journals = find_journals(self.path)
        size = sum(file.stat().st_size for file in (self.path, *journals))
        database = sqlite3.connect(
            self.path.absolute().as_uri() + ("" if journals else "?immutable=1"), uri=True
        )
        database.text_factory = bytes
        database.setconfig(sqlite3.SQLITE_DBCONFIG_ENABLE_VIEW, False)
        database.execute(
            "PRAGMA writable_schema = ON"
        )  # opens a file that is shorter than its header declares
        database.execute("PRAGMA cache_size = -200")  # KiB; a scan reads each page once, so reuse few buffers
        intervals = count()
        max_intervals = _MAX_INSTRUCTIONS_PER_BYTE * size // _PROGRESS_INTERVAL
        database.set_progress_handler(lambda: next(intervals) > max_intervals, _PROGRESS_INTERVAL)
        return database


def _read_topics(database: sqlite3.Connection) -> dict[int, Topic]:
    """Read the topics by id. A value of the wrong type raises AttributeError or TypeError."""
    definitions: dict[bytes, bytes] = {}
    with suppress(sqlite3.DatabaseError):  # the table was added in Iron, and a topic is readable without it
        query = "SELECT topic_type, CAST(encoded_message_definition AS BLOB) FROM message_definitions"
        definitions = dict(database.execute(query))
    cursor = database.execute("SELECT * FROM topics")
    columns = [description[0] for description in cursor.description]
    topics = {}
    for values in cursor:
        row = dict(zip(columns, values, strict=True))
        topics[operator.index(row["id"])] = Topic(
            make_topic_absolute(row["name"].decode()),
            normalize_type_name(row["type"].decode()),
            decode_definition(definitions.get(row["type"]) or b""),
            (row["serialization_format"] or b"cdr").decode(),
            is_transient_local(row.get("offered_qos_profiles") or b""),
        )
    return topics


def _fetch_block(
    database: sqlite3.Connection, query: str, rows: RowRange, row_limit: int
) -> _QueryResult | None:
    """Fetch the first `row_limit` selected messages in `rows`. Returns None if a row is damaged."""
    try:
        row_count, last_id, is_valid, data, *columns = database.execute(query, (*rows, row_limit)).fetchone()
    except (sqlite3.DatabaseError, UnicodeDecodeError):  # the latter for an error text that quotes the file
        return None
    if not row_count:
        return _QueryResult(None, rows.last_id)
    if not is_valid or not isinstance(last_id, int) or last_id <= rows.after_id:
        return None
    topic_indices, received_ns, sizes = (np.fromstring(text, np.int64, sep=",") for text in columns)
    if len(data) != sizes.sum():
        raise KoopmanError(
            f"SQLite {sqlite3.sqlite_version} truncates concatenated messages; use a newer Python"
        )
    block = MessageBlock(
        np.frombuffer(data, np.uint8), topic_indices, received_ns, np.cumsum(sizes) - sizes, sizes
    )
    return _QueryResult(block, last_id)
