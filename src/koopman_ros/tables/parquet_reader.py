"""Reading a Parquet file as lazy columns, with pyarrow."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from koopman_ros.errors import KoopmanError, format_names
from koopman_ros.tables.columns import Columns, LazyColumn, RowBlock, RowCursor
from koopman_ros.tables.file_formats import report_damage
from koopman_ros.tables.limits import MAX_COLUMNS, check_size
from koopman_ros.tables.list_cells import pad_lists

_WIDTH_SAMPLE_ROW_COUNT = 256
_BUFFER_BYTES = 1 << 20  # without a buffer, pyarrow loads a column's whole row group

type _FieldPath = tuple[str, ...]  # a column, and the fields of nested structs


def read_parquet(path: Path, notes: list[str]) -> Columns:
    """Return the columns of a Parquet file. A struct's fields are `outer.inner`, and a list's are `name[i]`.

    Raises:
        KoopmanError: The file is damaged, empty or too large.
    """
    columns: Columns = {}
    skipped_names = []
    with report_damage(path), pq.ParquetFile(path) as file:
        metadata = file.metadata
        row_count = metadata.num_rows
        check_size(path, row_count, metadata.num_columns, is_streamed=True)
        if not row_count:
            raise KoopmanError(f"{path} has no rows; give a table with one sample per row")
        for field_path, field_type in _flatten_fields(file.schema_arrow):
            name = ".".join(field_path)
            iterate_arrays = partial(_iterate_arrays, path, metadata, field_path)
            dtype = _get_dtype(field_type)
            width = (
                _measure_width(iterate_arrays(0, _WIDTH_SAMPLE_ROW_COUNT)) if _is_list(field_type) else None
            )
            if dtype is None or (width is not None and not 0 < width <= MAX_COLUMNS):
                skipped_names.append(name)
                continue
            cursor = RowCursor(partial(_iterate_blocks, path, metadata, field_path, width), row_count)
            if width is None:
                columns[name] = LazyColumn(cursor, dtype, range(row_count))
            for index in range(width or 0):
                columns[f"{name}[{index}]"] = LazyColumn(cursor, dtype, range(row_count), index)
            check_size(path, row_count, len(columns), is_streamed=True)
    if skipped_names:
        notes.append(f"Skipped {format_names(skipped_names)}: not numbers or short lists of numbers.")
    return columns


def _flatten_fields(fields: pa.Schema, parent: _FieldPath = ()) -> Iterator[tuple[_FieldPath, pa.DataType]]:
    for field in fields:
        if pa.types.is_struct(field.type):
            yield from _flatten_fields(field.type, (*parent, field.name))
        else:
            yield (*parent, field.name), field.type


def _is_list(data_type: pa.DataType) -> bool:
    return isinstance(data_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _get_dtype(data_type: pa.DataType) -> np.dtype | None:
    """Return the NumPy type of a column or of its lists' elements, or None if it cannot be read."""
    if _is_list(data_type):
        dtype = _get_dtype(data_type.value_type)
        return dtype if dtype is not None and dtype.kind in "iuf" else None
    if pa.types.is_dictionary(data_type):
        return _get_dtype(data_type.value_type)
    if pa.types.is_boolean(data_type) or pa.types.is_decimal(data_type):
        return np.dtype(float)
    if pa.types.is_integer(data_type) or pa.types.is_floating(data_type):
        return np.dtype(data_type.to_pandas_dtype())
    if pa.types.is_timestamp(data_type) or pa.types.is_date(data_type):
        return np.dtype("datetime64[ns]")
    if pa.types.is_duration(data_type):
        return np.dtype("timedelta64[ns]")
    is_text = pa.types.is_string(data_type) or pa.types.is_large_string(data_type)
    return np.dtype(object) if is_text or pa.types.is_time(data_type) else None


def _iterate_arrays(
    path: Path, metadata: pq.FileMetaData, field_path: _FieldPath, first_row: int, size: int
) -> Iterator[tuple[int, pa.Array]]:
    """Yield the first row and the values of each batch, from the row group that contains `first_row`."""
    start = 0
    with pq.ParquetFile(path, metadata=metadata, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
        for group in range(metadata.num_row_groups):
            group_row_count = metadata.row_group(group).num_rows
            if start + group_row_count <= first_row:
                start += group_row_count
                continue
            for batch in file.iter_batches(size, [group], [".".join(field_path)], use_threads=False):
                array = batch.column(field_path[0])
                for name in field_path[1:]:
                    array = pc.struct_field(array, [name])
                yield start, array
                start += len(array)
    raise EOFError(f"expected {metadata.num_rows} rows, got {start}")


def _iterate_blocks(
    path: Path,
    metadata: pq.FileMetaData,
    field_path: _FieldPath,
    width: int | None,
    first_row: int,
    size: int,
) -> Iterator[RowBlock]:
    with report_damage(path):
        for start, array in _iterate_arrays(path, metadata, field_path, first_row, size):
            if width is None:
                yield RowBlock(start, _convert_to_numpy(array))
                continue
            elements, lengths = _flatten_lists(array)
            if lengths.max() > width:
                raise KoopmanError(
                    f"{path} column '{'.'.join(field_path)}' has {lengths.max()} values in row "
                    f"{start + lengths.argmax()}, but {width} in its first rows; save lists of one length"
                )
            yield RowBlock(start, pad_lists(_convert_to_numpy(elements), lengths, width))


def _measure_width(arrays: Iterator[tuple[int, pa.Array]]) -> int:
    return int(_flatten_lists(next(arrays)[1])[1].max())


def _flatten_lists(array: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Return the elements of nested lists, and their number in each row."""
    offsets = np.arange(len(array) + 1)
    while _is_list(array.type):
        lengths = pc.list_value_length(array).fill_null(0).to_numpy()
        offsets = np.append(0, np.cumsum(lengths))[offsets]
        array = array.flatten()
    return array, np.diff(offsets)


def _convert_to_numpy(array: pa.Array) -> np.ndarray:
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if pa.types.is_boolean(array.type) or pa.types.is_decimal(array.type):
        array = array.cast(pa.float64())
    elif pa.types.is_time(array.type):
        array = array.cast(pa.string())
    return array.to_numpy(zero_copy_only=False)
