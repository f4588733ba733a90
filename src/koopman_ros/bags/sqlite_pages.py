"""Finding damage that SQLite does not detect, from the page structure (https://sqlite.org/fileformat2.html).

SQLite has no checksums. It validates a page's header when it reads that page, but returns whatever the
cells at the page's end contain.
"""

import os
import struct
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

MIN_ROW_ID = -1  # exclusive; rosbag2 numbers messages from 1
MAX_ROW_ID = (1 << 63) - 1

_PAGE_SIZE_OFFSET = 16
_INTERIOR_INDEX = 0x02
_INTERIOR_TABLE = 0x05
_LEAF_TYPES = (b"\x0a", b"\x0d")
_INTERIOR_HEADER = struct.Struct(">B2xH3xI")  # page type, cell count, rightmost child


class RowRange(NamedTuple):
    """The rows with `after_id` < id <= `last_id`."""

    after_id: int
    last_id: int


class _InteriorPage(NamedTuple):
    data: bytes
    cell_offsets: tuple[int, ...]
    children: list[int]  # page numbers


ALL_ROWS = RowRange(MIN_ROW_ID, MAX_ROW_ID)


def get_partial_page_size(path: Path) -> int:
    """Return the number of bytes after the last whole page, which is 0 unless the file is truncated."""
    with path.open("rb") as file:
        return path.stat().st_size % _read_page_size(file.fileno())


def find_damaged_rows(path: Path, table_root: int, other_roots: Iterable[int]) -> list[RowRange]:
    """Find the rows of a table on a damaged page or on the page before one, in ascending order.

    A damaged region that overwrote a page's header may begin in the cells of the preceding page.

    Args:
        path: A database without a pending journal.
        table_root: The root page number of the table.
        other_roots: The root page numbers of the other tables and indexes, whose pages are interleaved.
    """
    with path.open("rb", buffering=0) as file:
        checker = _TreeChecker(file.fileno())
        for root in (table_root, *other_roots):
            checker.check_tree(root)
        if not checker.damaged_pages:
            return []
        # Pages beyond the end of a truncated file are missing, which does not affect their neighbours.
        overwritten_pages = {page for page in checker.damaged_pages if page <= checker.page_count}
        preceding_pages = {page - 1 for page in overwritten_pages} - checker.interior_pages.keys()
        suspect_pages = checker.damaged_pages | preceding_pages
        return sorted(checker.find_rows(table_root, suspect_pages))


class _TreeChecker:
    """Walks B-trees, and collects the pages that are missing, invalid or referenced twice."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._page_size = _read_page_size(descriptor)
        self.page_count = os.fstat(descriptor).st_size // self._page_size
        self.damaged_pages: set[int] = set()
        self._visited = bytearray(self.page_count + 1)
        self.interior_pages: dict[int, _InteriorPage] = {}  # the valid ones of tables, by page number

    def check_tree(self, root: int) -> None:
        """Check the header of each page under `root`."""
        pending = [root]
        while pending:
            page = pending.pop()
            if not 1 < page <= self.page_count or self._visited[page]:
                self.damaged_pages.add(page)
                continue
            self._visited[page] = True
            if os.pread(self._descriptor, 1, (page - 1) * self._page_size) not in _LEAF_TYPES:
                try:
                    pending += self._read_children(page)
                except struct.error:
                    self.damaged_pages.add(page)

    def find_rows(self, root: int, pages: set[int]) -> Iterator[RowRange]:
        """Yield the rows of the checked table `root` that are on or under `pages`."""
        pending = [(root, ALL_ROWS)]
        while pending:
            page, rows = pending.pop()
            if page in pages:
                yield rows
            elif page in self.interior_pages:
                data, offsets, children = self.interior_pages[page]
                bounds = [
                    rows.after_id,
                    *(_read_varint(data, offset + 4) for offset in offsets),
                    rows.last_id,
                ]
                if bounds == sorted(bounds):
                    pending += zip(children, map(RowRange._make, pairwise(bounds)), strict=True)
                else:
                    yield rows

    def _read_children(self, page: int) -> list[int]:
        """Read the children of an interior page. Raises struct.error if it is not a valid one."""
        data = os.pread(self._descriptor, self._page_size, (page - 1) * self._page_size)
        page_type, cell_count, rightmost_child = _INTERIOR_HEADER.unpack_from(data)
        if page_type not in (_INTERIOR_TABLE, _INTERIOR_INDEX):
            raise struct.error
        offsets = struct.unpack_from(f">{cell_count}H", data, _INTERIOR_HEADER.size)
        children = [int.from_bytes(data[offset : offset + 4]) for offset in offsets] + [rightmost_child]
        if page_type == _INTERIOR_TABLE:
            self.interior_pages[page] = _InteriorPage(data, offsets, children)
        return children


def _read_page_size(descriptor: int) -> int:
    """Read the page size [bytes]. The header stores 65536 as 1."""
    size = int.from_bytes(os.pread(descriptor, 2, _PAGE_SIZE_OFFSET))
    return size if size >= 512 else 1 << 16


def _read_varint(data: bytes, offset: int) -> int:
    """Read a row id below 2**56, which takes at most 8 bytes."""
    value = 0
    for byte in data[offset : offset + 8]:
        value = value << 7 | byte & 0x7F
        if byte < 0x80:
            break
    return value
