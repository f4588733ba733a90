"""Reading the columns of a CSV, TSV or whitespace-separated file, with pandas' C parser."""

import os
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd

from koopman_ros.errors import KoopmanError
from koopman_ros.tables.text_format import (
    COMMENT_PREFIXES,
    MISSING_VALUES,
    NUMBER,
    TextFormat,
    detect_text_format,
    open_text,
)
from koopman_ros.tables.time_names import has_time_word

_AMBIGUOUS_NUMBER = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"  # "1,234" is either 1234 or 1.234


def read_text_table(path: Path, notes: list[str], encoding: str | None = None) -> dict[str, np.ndarray]:
    """Return the columns of a text table by name, and add `notes` on what was skipped.

    An empty cell is NaN, and text has dtype object. Stamps with nanosecond digits are long doubles, which
    represent them exactly. A repeated column 2 is named "Time#2". Raises KoopmanError for an invalid file.
    """
    text_format = detect_text_format(path, encoding)
    names = text_format.column_names
    column_count = len(names) or max(map(len, text_format.sample_rows))
    frame = _parse_rows(path, text_format, encoding)
    if frame[0].hasnans:  # checking all columns is slow
        frame = frame.dropna(how="all")
    if text_format.preamble:
        notes.append(f"Skipped {len(text_format.preamble)} title lines of {path.name}.")
    long_rows = frame.iloc[:, column_count:].dropna(how="all")
    if len(long_rows):
        raise KoopmanError(
            f"{path} line {long_rows.index[0]} has more cells than there are columns; correct it"
        )
    cell_counts = frame[-3:].count(axis=1).tolist()
    if len(frame) > 2 and cell_counts[2] < min(cell_counts[:2]) and not _ends_with_newline(path):
        notes.append(f"Dropped the last line of {path.name}, which is truncated.")
        frame = frame[:-1]

    columns: dict[str, np.ndarray] = {}
    for index in np.flatnonzero([column[:99].count() or column.count() for _, column in frame.items()]):
        name = (names[index] if names else "") or str(index)
        if name in columns and not any(names.count(other) > 1 for other in filter(has_time_word, names)):
            raise KoopmanError(f"{path} has two columns named '{name}'; give each a unique name")
        values = _convert_column(frame[index], text_format, f"{path} column '{name}'")
        is_unnamed_first_column = index == 0 and names[:1] == [""]
        if not (is_unnamed_first_column and values.dtype != object and (np.diff(values) == 1).all()):
            columns[f"{name}#{index}" if name in columns else name] = values
    return columns


def _parse_rows(path: Path, text_format: TextFormat, encoding: str | None) -> pd.DataFrame:
    """Parse the data rows, indexed by line number. One extra column receives trailing separators."""
    names = text_format.column_names
    separator = text_format.separator
    cells = [item for row in text_format.sample_rows[:20] for item in enumerate(row)]
    try:
        with open_text(path, encoding) as file, warnings.catch_warnings(action="ignore"):
            for _ in range(text_format.first_data_line):  # `skiprows` miscounts after an unmatched quote
                file.readline()
            frame = pd.read_csv(
                file,
                sep=r"\s+" if separator == " " else separator,
                decimal="." if separator == "," else text_format.decimal_mark,
                names=range(max([len(names), *map(len, text_format.sample_rows)]) + 1),
                index_col=False,
                # Columns with more digits than a float64 represents are read as text.
                dtype={column: object for column, cell in cells if len(cell) > 17 and cell[:10].isdigit()},
                na_values=MISSING_VALUES,
                skipinitialspace=True,
                skip_blank_lines=False,
            )
    except pd.errors.ParserError as error:
        reason = str(error).strip().rpartition("C error: ")[2]
        raise KoopmanError(
            f"{path} is not a valid table ({reason}, from the first data row); correct it"
        ) from None
    frame.index += text_format.first_data_line + 1
    if pd.api.types.is_numeric_dtype(frame[0]):
        return frame
    first_cells = frame[0].astype(str).str.strip()
    is_blank = (first_cells == "") & frame[1].isna()
    return frame[~(is_blank | first_cells.str.startswith(COMMENT_PREFIXES) | first_cells.isin(names[:1]))]


def _convert_column(column: pd.Series, text_format: TextFormat, column_label: str) -> np.ndarray:
    """Convert `column` to numbers, or to objects if it is mostly text. `column_label` is for errors."""
    if pd.api.types.is_numeric_dtype(column):
        return column.to_numpy(np.longdouble if column.dtype.kind in "iu" and column.max() > 2**53 else float)
    cells = column.dropna().astype(str).str.strip()
    cells = cells[~cells.isin(MISSING_VALUES)]
    sample = cells.iloc[:: len(cells) // 200 + 1].str.replace("[ ,'\xa0\u202f]", "", regex=True)
    sample = _normalize_numbers(sample).str.replace(r"\D+$", "", regex=True)
    if 2 * sum(bool(NUMBER.fullmatch(cell)) for cell in sample) <= len(sample):  # ignoring grouping and units
        return cells.reindex(column.index).to_numpy(object)
    if text_format.decimal_mark == "." and text_format.separator != ";":
        with suppress(ValueError):  # the checked conversion below is slower
            return column.to_numpy(object).astype(np.longdouble)

    is_ambiguous = cells.str.fullmatch(_AMBIGUOUS_NUMBER)
    has_comma = cells.str.contains(",", regex=False)
    has_point = cells.str.contains(".", regex=False)
    is_point_suspect = text_format.decimal_mark == "," and is_ambiguous[has_point].all()
    is_comma_suspect = has_point.any() or (text_format.separator != ";" and is_ambiguous[has_comma].all())
    is_ambiguous &= (has_point & is_point_suspect) | (has_comma & is_comma_suspect)
    numbers = _normalize_numbers(cells)
    for is_invalid, problem in (
        (is_ambiguous, "may contain a decimal mark or a thousands separator; save it with no digit grouping"),
        (pd.to_numeric(numbers, errors="coerce").isna(), "is not a number; correct or clear the cell"),
    ):
        if is_invalid.any():
            line_number = is_invalid.idxmax()
            raise KoopmanError(f"{column_label}: '{cells[line_number]}' in line {line_number} {problem}")
    return numbers.reindex(column.index).to_numpy(object, na_value=np.nan).astype(np.longdouble)


def _normalize_numbers(cells: pd.Series) -> pd.Series:
    """Convert booleans, decimal commas, typographic minus signs and Fortran exponents to Python's syntax."""
    return cells.str.lower().replace({"true": "1", "false": "0"}).str.translate(str.maketrans("−d,", "-e."))


def _ends_with_newline(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(-2, os.SEEK_END)
        return file.read().rstrip(b"\0").endswith((b"\r", b"\n"))
