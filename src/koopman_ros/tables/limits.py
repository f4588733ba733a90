"""Size limits of a table, which readers check before they allocate memory."""

from pathlib import Path

from koopman_ros.errors import KoopmanError

MAX_COLUMNS = 4096
MAX_ROWS = 50_000_000
MAX_VALUES = 250_000_000  # 2 GB as float64
MAX_STREAMED_VALUES = 4_000_000_000  # in a format that is read in batches
MAX_EPISODES = 20_000
MAX_ARRAYS = 20_000


def check_size(
    path: Path | str,
    row_count: int = 0,
    column_count: int = 0,
    value_count: int = 0,
    episode_count: int = 0,
    array_count: int = 0,
    is_streamed: bool = False,
) -> None:
    """Raise KoopmanError if a count, or `row_count * column_count`, exceeds its limit for the file `path`."""
    for count, limit, quantity in (
        (column_count, MAX_COLUMNS, "columns"),
        (row_count, MAX_ROWS, "rows"),
        (episode_count, MAX_EPISODES, "episodes"),
        (array_count, MAX_ARRAYS, "arrays"),
        (
            max(value_count, row_count * column_count),
            MAX_STREAMED_VALUES if is_streamed else MAX_VALUES,
            "values",
        ),
    ):
        if count > limit:
            raise KoopmanError(
                f"{path} contains about {count:,} {quantity}, and the limit is {limit:,}; save a subset of it"
            )
