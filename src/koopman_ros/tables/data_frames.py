"""Converting a pandas DataFrame to columns."""

import numpy as np
import pandas as pd

from koopman_ros.errors import KoopmanError
from koopman_ros.tables.columns import Arrays


def convert_data_frame(frame: pd.DataFrame, source: str) -> Arrays:
    """Return the columns of `frame`, preceded by its index unless that only numbers the rows.

    Raises:
        KoopmanError: Two columns of the table `source` have the same name.
    """
    items = list(frame.items())
    for level, name in reversed(list(enumerate(frame.index.names))):
        values = frame.index.get_level_values(level).to_series()
        if name not in frame.columns and (name is not None or values.dtype.kind not in "iu"):
            items.insert(0, ("index" if name is None else name, values))
    columns = {}
    for label, series in items:
        name = ".".join(filter(None, map(str, label))) if isinstance(label, tuple) else str(label)
        if name in columns:
            raise KoopmanError(f"{source} has two columns named '{name}'; give each a unique name")
        columns[name] = _convert_series(series.infer_objects())
    return columns


def _convert_series(series: pd.Series) -> np.ndarray:
    if isinstance(series.dtype, pd.DatetimeTZDtype):
        return series.dt.tz_convert(None).to_numpy()
    if series.dtype.kind in "biuf" and series.hasnans:  # nullable types have pd.NA
        return series.to_numpy(float, na_value=np.nan)
    if series.dtype.kind in "biufMm":
        return series.to_numpy(getattr(series.dtype, "numpy_dtype", None))
    return series.to_numpy(object, na_value=np.nan)
