"""Expanding a column whose cells are lists, such as "[0.5, 1.5]", into one column per element."""

import re

import numpy as np

from koopman_ros.errors import KoopmanError
from koopman_ros.tables.columns import Columns, read_columns, read_sample
from koopman_ros.tables.limits import MAX_COLUMNS, check_size

# Python and NumPy print lists in these forms: array('d', [...]), tensor([...]) and [np.float64(1.5)].
_LIST_SYNTAX = re.compile(r"^\w+\(('\w', )?|np\.\w+\(|, dtype=.*|[\[\](),;]")
_LIST_START = re.compile(r"(\w+\(('\w', )?)?[\[(][\[( ]*(np\.|[-+.\d]|nan|inf)")


def expand_list_cells(columns: Columns, source: str) -> Columns:
    """Replace each column `p` of lists by `p[0]`, `p[1]`, ... A shorter list is padded with NaN.

    Raises:
        KoopmanError: A list of the table `source` has an element that is not a number, or is too long.
    """
    expanded: Columns = {}
    for name, column in columns.items():
        if column.dtype != object or not _contains_lists(read_sample({name: column})[name]):
            expanded[name] = column
            continue
        rows = []
        for row, cell in enumerate(read_columns({name: column})[name]):
            try:
                rows.append(_parse_list(cell))
            except (TypeError, ValueError):
                raise KoopmanError(
                    f"{source} column '{name}': {str(cell)[:40]!r} in data row {row + 1} is not a list of "
                    "numbers; correct or clear the cell"
                ) from None
        lengths = np.array([len(values) for values in rows])
        check_size(source, len(rows), len(expanded) + lengths.max())
        elements = pad_lists(np.concatenate(rows), lengths, lengths.max())
        expanded |= {f"{name}[{index}]": values for index, values in enumerate(elements.T)}
    return expanded


def pad_lists(elements: np.ndarray, lengths: np.ndarray, width: int) -> np.ndarray:
    """Arrange the concatenated `elements` of lists as (lists, width), with NaN after the end of each list."""
    if (lengths == width).all():
        return elements.reshape(len(lengths), width)
    padded = np.full((len(lengths), width), np.nan)
    padded[np.arange(width) < lengths[:, None]] = elements
    return padded


def _contains_lists(cells: np.ndarray) -> bool:
    """Return whether the first cell that is not empty is a list of numbers, and smaller than an image."""
    for cell in cells:
        if isinstance(cell, str) and cell != "[]":
            return bool(_LIST_START.match(cell)) and cell.endswith(("]", ")"))
        if isinstance(cell, list | tuple | np.ndarray) and len(cell):
            first_element = np.asarray(cell[0])
            return first_element.dtype.kind in "biuf" and len(cell) * first_element.size <= MAX_COLUMNS
    return False


def _parse_list(cell: object) -> np.ndarray:
    if isinstance(cell, str):
        cell = _LIST_SYNTAX.sub(" ", cell).replace("None", "nan").replace("null", "nan").split()
    return np.array(cell, float).ravel()
