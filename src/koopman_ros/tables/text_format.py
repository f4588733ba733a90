"""Detecting the separator, decimal mark, header and first data row of a text table from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TextIO

from koopman_ros.errors import KoopmanError
from koopman_ros.tables.limits import check_size

COMMENT_PREFIXES = ("#", "%", "//")
MISSING_VALUES = {"", "-", "--", "?", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "None"}
MISSING_VALUES |= {"#N/A", "#DIV/0!", "#VALUE!", "#NUM!", "#REF!"}  # spreadsheet errors
NUMBER = re.compile(r"[-+−]?((\d+[.,]?\d*|[.,]\d+)([eEdD][-+−]?\d+)?|inf|Inf)")

_VALUE = re.compile(rf"{NUMBER.pattern}|[\[(] *-?\d[-+\d.eE]*[ ,][-+\d.eE, ]*[\])]")  # a number or a list
_UNIT_NAME = "[mµunck]?(s|m|g|N|Nm|V|A|W|Hz|Pa|bar)|sec|min|rad|deg|gal|rpm|k?mph|kph|psi|°C?|K|%"
_UNIT = re.compile(rf"[\[(].*[\])]|({_UNIT_NAME})([/*· ^].*)?|-?")


class TextFormat(NamedTuple):
    """The format of a text table."""

    separator: str  # " " denotes any run of whitespace
    decimal_mark: str
    column_names: list[str]  # empty if there is no header
    first_data_line: int  # zero-based
    sample_rows: list[list[str]]  # the cells of the first data rows
    preamble: list[str]  # the title lines before the header


@contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[TextIO]:
    """Open a text file, by default as UTF-8. Reading bytes that cannot be decoded raises KoopmanError."""
    try:
        with path.open(encoding=encoding or "utf-8-sig") as file:
            yield file
    except UnicodeError as error:
        raise KoopmanError(
            f"{path} is not {encoding or 'UTF-8'} text ({error}); "
            "save it as UTF-8, or name a log's encoding, as in --encoding cp1252 or --encoding utf-16"
        ) from None


def read_first_lines(path: Path, encoding: str | None = None) -> list[str]:
    """Read the first 300 lines of a text file, within its first million characters."""
    with open_text(path, encoding) as file:
        text = file.read(1_000_000).removeprefix("\ufeff")
        if "\0" in text[:1000]:
            raise UnicodeError("it contains null bytes")
    return text.split("\n")[:300]


def detect_text_format(path: Path, encoding: str | None = None) -> TextFormat:
    """Detect the format of the text table `path`. Raises KoopmanError if it is ambiguous or too large."""
    lines = read_first_lines(path, encoding)
    check_size(path, column_count=max(map(lines[0].count, ",;\t")))
    numeric_lines = [line for line in lines if re.search(r"\d", line) and not line.startswith("#")]
    body = numeric_lines[len(numeric_lines) // 2 :]  # the first half may include title lines
    separator = max("\t;|, ", key=lambda separator: _compute_numeric_fraction(body[-20:], separator))
    body_rows = [row for line in body if _find_values(row := _split_cells(line, separator))]
    if not body_rows:
        raise KoopmanError(f"{path} has no rows of numbers; give a table with one sample per row")
    column_count = Counter(map(len, body_rows)).most_common(1)[0][0]
    check_size(path, path.stat().st_size * len(body) // len("\n".join(body)), column_count)
    value_counts = Counter(column for row in body_rows for column in _find_values(row))
    value_counts.subtract(column for row in body_rows for column in _find_text(row))

    headers: dict[int, list[str]] = {}  # the cells of each line that may be the header, by line index
    text_counts = {}  # of the cells with text in a numeric column
    for start, line in enumerate(lines):
        is_comment = line.lstrip().startswith(COMMENT_PREFIXES) and not line.startswith(("#N/A", "#DIV"))
        row = _split_cells(re.sub(r"^\s*(#+|%|//)", "", line), separator)
        text_counts[start] = sum(value_counts[column] > 0 for column in _find_text(row))
        # A row of non-integer numbers with one invalid cell is damaged data, not a header.
        values = [row[column] for column in _find_values(row)]
        is_data = sum(not value.isdigit() for value in values) > text_counts[start] or not text_counts[start]
        if values and is_data and 2 * len(row) > column_count and not is_comment:
            break
        # A sentence also splits at whitespace, so it is a header only if it has the exact column count.
        is_similar = 2 * len(row) > column_count or (text_counts[start] == len(row) > 1 and not headers)
        is_inexact_allowed = separator != " " and not line.startswith("#")
        if text_counts[start] and (len(row) == column_count or (is_similar and is_inexact_allowed)):
            headers[start] = row
    else:
        raise KoopmanError(f"{path} has no row with a number in each column; check its separators")

    has_units = len(headers) > 1 and all(map(_UNIT.fullmatch, headers[max(headers)]))
    unit_line, units = headers.popitem() if has_units else (0, [])
    header_line = max(reversed(headers), key=text_counts.__getitem__, default=start)
    names = headers.get(header_line, [])
    start = max(header_line, unit_line) + bool(names)
    rows = [row for line in lines[start:] if (row := _split_cells(line, separator))]
    for column, unit in enumerate(units[: len(names)]):
        names[column] += "" if unit in MISSING_VALUES else f" [{unit.strip('[]()')}]"
    if 0 < len(names) < column_count:
        raise KoopmanError(
            f"{path} line {header_line + 1} names {len(names)} columns but the rows have {column_count}; "
            "name every column, and with decimal commas separate the columns by semicolons"
        )
    if not names and _has_numbered_header(rows):
        names = rows.pop(0)
        start += 1
    preamble = [line for line in lines[:header_line] if line.strip(" \t,;")]
    if preamble and not names and all(re.fullmatch(r"-?\d+,\d+([eE][-+]?\d+)?", line) for line in body):
        raise KoopmanError(
            f"{path}: '{body[0]}' may be two columns or one with a decimal comma; "
            "name both columns, or use decimal points"
        )
    numbers = "".join(cell for row in rows for cell in row if NUMBER.fullmatch(cell))
    return TextFormat(separator, max(".,", key=numbers.count), names, start, rows, preamble)


def _compute_numeric_fraction(lines: list[str], separator: str) -> float:
    if separator != " " and 2 * sum(separator in line for line in lines) <= len(lines):
        return -1.0
    cells = [cell for line in lines for cell in _split_cells(line, separator)]
    return 1 - len(_find_text(cells)) / max(sum(cell not in MISSING_VALUES for cell in cells), 1)


def _split_cells(line: str, separator: str) -> list[str]:
    """Split `line` into cells, and drop trailing empty ones."""
    if separator == " ":  # a unit in brackets belongs to the name before it
        return [cell.strip('"') for cell in re.findall(r'"[^"]*"|\S+(?: [\[(]\S*[\])])?', line)]
    cells = [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _find_values(row: list[str]) -> list[int]:
    return [column for column, cell in enumerate(row) if _VALUE.fullmatch(cell)]


def _find_text(row: list[str]) -> list[int]:
    return [
        column for column, cell in enumerate(row) if not (cell in MISSING_VALUES or _VALUE.fullmatch(cell))
    ]


def _has_numbered_header(rows: list[list[str]]) -> bool:
    """Return whether the first row is the header 0, 1, 2, ... that pandas writes for unnamed columns."""
    indices = [str(index) for index in range(len(rows[0]) + 1)]
    if rows[0] == ["0", "1"]:  # this may also be a sample at time 0, which the next rows then continue
        times = [float(row[0]) for row in rows[1:3] if re.fullmatch(r"\d+(\.\d+)?", row[0])]
        is_continued = len(times) == 2 and abs(times[1] - 2 * times[0]) < 0.5 * times[0]
        return not is_continued or any(row[0].endswith(".0") for row in rows)
    is_one_based = rows[0] == indices[1:] and "." in "".join(rows[-1])
    return len(indices) > 2 and (is_one_based or rows[0] in (indices[:-1], ["", *indices[:-2]]))
