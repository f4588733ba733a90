"""Parsing dates and times of day."""

import re
from typing import TYPE_CHECKING

import numpy as np

from koopman_ros.errors import KoopmanError

if TYPE_CHECKING:
    import pandas as pd

NO_STAMP = np.iinfo(np.int64).min  # of a row whose time is empty; also how NumPy stores NaT

_DAY_NS = 86_400 * 10**9
_DATE = r"\d{1,4}[-/. ]\w{1,3}[-/. ]\d{2,4}"
_TIME_OF_DAY = r"(?:(\d+):)?(\d\d?):(\d\d(?:[.,]\d+|:\d{3,9})?) ?([AaPp][Mm])?"
_DATE_FORMATS = ("%Y-%m-%d", "%d-%m-%Y", "%m-%d-%Y", "%d-%b-%Y", "%d-%m-%y", "%m-%d-%y", "%d-%b-%y")


def is_datetime(values: np.ndarray) -> bool:
    """Return whether `values` are datetime64 or timedelta64, or strings that start as a date or a time."""
    return values.dtype.kind in "Mm" or bool(
        re.search(rf"\d:\d\d|^{_DATE}(?![\d.])", _get_first_string(values))
    )


def is_date(values: np.ndarray) -> bool:
    """Return whether `values` are dates without a time of day."""
    if values.dtype.kind == "M":
        return bool((values == values.astype("datetime64[D]")).all())
    return bool(re.fullmatch(_DATE, _get_first_string(values)))


def is_time_of_day(values: np.ndarray) -> bool:
    """Return whether `values` are strings such as 23:59:57.02."""
    return bool(re.fullmatch(_TIME_OF_DAY, _get_first_string(values)))


def parse_datetimes(values: np.ndarray, column_label: str, dates: np.ndarray | None = None) -> np.ndarray:
    """Convert dates or times of day to int64 nanoseconds, with `NO_STAMP` for an empty cell.

    Args:
        values: (rows,) datetime64, timedelta64 or strings.
        column_label: The file and column, for the error message.
        dates: (rows,) dates to which the times of day in `values` belong.

    Raises:
        KoopmanError: A cell is invalid, or the intervals depend on whether the day or the month comes first.
    """
    if values.dtype.kind in "Mm":
        return values.astype(f"{values.dtype.kind}8[ns]").view(np.int64)
    import pandas as pd

    cells = pd.Series(values, dtype="string").str.replace(",", ".")
    if is_time_of_day(values):
        times = _parse_times_of_day(cells, has_date=dates is not None)
        if dates is not None:
            times = times + pd.Series(parse_datetimes(dates, column_label).view("datetime64[ns]"))
    elif re.match(r"\d+ days ", _get_first_string(values)):  # as pandas writes a duration
        times = pd.to_timedelta(cells, errors="coerce")
    elif re.match(r"\d{4}-\d\d-\d\d(?!_)|\d{8}T", _get_first_string(values)):
        times = pd.to_datetime(cells, format="ISO8601", utc=True, errors="coerce").dt.tz_localize(None)
    else:
        parts = cells.str.extract(rf"^({_DATE})[ T_.]*(.*)$")
        times_of_day = parts[1].replace("", "0:00").str.replace("[-_]", ":", regex=True)
        times = _parse_dates(parts[0], column_label) + _parse_times_of_day(times_of_day, has_date=True)
    invalid_cells = cells[times.isna() & cells.notna()]
    if len(invalid_cells):
        raise KoopmanError(
            f"{column_label}: '{invalid_cells.iloc[0]}' is not a date or a time in the column's format; "
            "write it as 2024-01-31T12:00:00.5, or give --time none and --dt"
        )
    stamps_ns = parse_datetimes(times.to_numpy(), column_label)
    return unwrap_midnight(stamps_ns) if times.dtype.kind == "m" else stamps_ns


def unwrap_midnight(stamps_ns: np.ndarray) -> np.ndarray:
    """Add a day to times of day wherever they jump back by over half a day."""
    unwrapped = stamps_ns.copy()
    has_stamp = stamps_ns != NO_STAMP
    if stamps_ns.max() < _DAY_NS:
        unwrapped[has_stamp] = np.unwrap(stamps_ns[has_stamp], period=_DAY_NS)
    return unwrapped


def _parse_times_of_day(cells: "pd.Series", has_date: bool) -> "pd.Series":
    """Parse H:MM:SS.F. Two fields are H:MM after a date, and otherwise MM:SS.F as spreadsheets write it."""
    import pandas as pd

    fields = cells.str.extract(rf"^{_TIME_OF_DAY}$")
    fields[2] = fields[2].str.replace(":", ".")
    numbers = fields[[0, 1, 2]].astype("Float64").to_numpy(float, na_value=np.nan)
    seconds = np.nan_to_num(numbers[:, 0]) * 3600 + numbers[:, 1] * 60 + numbers[:, 2]
    seconds[np.isnan(numbers[:, 0]) & has_date] *= 60
    meridiem = fields[3].fillna("").str.lower().to_numpy(object)
    seconds = np.where(meridiem == "", seconds, seconds % 43_200 + 43_200 * (meridiem == "pm"))
    return pd.Series(pd.to_timedelta(np.rint(seconds * 1e9), unit="ns"))


def _parse_dates(cells: "pd.Series", column_label: str) -> "pd.Series":
    """Parse dates in the format that fits most of them. Formats that tie must give the same intervals."""
    import pandas as pd

    normalized = cells.str.replace(r"[/. ]", "-", regex=True)
    results = [pd.to_datetime(normalized, format=pattern, errors="coerce") for pattern in _DATE_FORMATS]
    best = max(results, key=pd.Series.count)
    for other in results:
        if other.count() == best.count() and (other - best).nunique() > 1:
            raise KoopmanError(
                f"{column_label}: '{cells.dropna().iloc[0]}' may start with the day or the month; "
                "write it as 2024-01-31T12:00:00.5, or give --time none and --dt"
            )
    return best


def _get_first_string(values: np.ndarray) -> str:
    if values.dtype != object:
        return ""
    return next((value for value in values if isinstance(value, str)), "")
