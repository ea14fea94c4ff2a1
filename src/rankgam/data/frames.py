"""Conversion of any in-memory table to a pandas frame with unique string column names."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from rankgam.data.names import check_column_count, check_column_names, quote_value
from rankgam.errors import InputError


def to_pandas_frame(data: object) -> pd.DataFrame:
    """Return `data` as a pandas frame. It may share memory with `data`, so do not write to it."""
    if isinstance(data, pd.DataFrame):
        return _with_string_names(data)
    if isinstance(data, Mapping):
        return _from_columns(data)
    if isinstance(data, list | tuple) and data and all(isinstance(row, Mapping) for row in data):
        return _with_string_names(pd.DataFrame(list(data)))
    if isinstance(data, np.ndarray):
        return _from_array(data)
    return from_arrow(_to_arrow_table(data))


def is_dask_frame(data: object) -> bool:
    """Return whether `data` is a Dask frame, without importing Dask."""
    return type(data).__module__.startswith("dask") and hasattr(data, "columns")


def with_index_columns(frame: Any, is_requested: Callable[[str], bool]) -> Any:
    """Return the pandas or Dask `frame` with some of its index levels added as columns.

    A level is added if `is_requested` accepts its name and no column has that name.
    """
    level_names = frame.index.names if isinstance(frame, pd.DataFrame) else [frame.index.name]
    requested_names = [
        name
        for name in level_names
        if isinstance(name, str) and name not in frame.columns and is_requested(name)
    ]
    if not requested_names:
        return frame
    if is_dask_frame(frame):
        return frame.reset_index()
    return _join_columns(frame, frame.index.to_frame()[requested_names])


def append_column(frame: pd.DataFrame, name: str, values: NDArray[Any]) -> tuple[pd.DataFrame, str]:
    """Return a new frame with `values` as its last column, and the name of that column.

    `name` is wrapped in parentheses until it is unique.
    """
    while name in frame.columns:
        name = f"({name})"
    return _join_columns(frame, pd.DataFrame({name: values}, frame.index)), name


def _join_columns(frame: pd.DataFrame, columns: pd.DataFrame) -> pd.DataFrame:
    """Return `frame` with further `columns`, and its `attrs`, which hold any value labels."""
    # `assign` would warn of fragmentation on a wide frame from `from_arrow`.
    joined = pd.concat([frame, columns], axis=1)
    joined.attrs = frame.attrs
    return joined


def from_arrow(table: pa.Table) -> pd.DataFrame:
    """Convert `table` to a pandas frame, without copying numeric columns that have no nulls."""
    check_column_names(table.column_names)
    for index, field in enumerate(table.schema):
        if pa.types.is_time(field.type):  # datetime.time cannot represent nanoseconds
            column = table[index].cast(pa.time64("us"), safe=False)
            table = table.set_column(index, field.name, column)
    return _with_string_names(table.to_pandas(split_blocks=True, date_as_object=False))


def _with_string_names(frame: pd.DataFrame) -> pd.DataFrame:
    """Return `frame` with its column names as strings, after checking that they are unique."""
    columns = frame.columns
    check_column_count(len(columns))
    if columns.inferred_type == "string" and columns.is_unique and not columns.hasnans:
        return frame
    names = [str(name) for name in columns]
    check_column_names(names)
    return frame.set_axis(names, axis="columns")


def _from_columns(data: Mapping[Any, Any]) -> pd.DataFrame:
    """Build a frame from a mapping of names to columns, whose rows are aligned by position.

    A scalar is broadcast to all rows. The index is kept only if all columns have the same one.
    """
    check_column_names([str(name) for name in data])
    lengths = (
        len(values)
        for values in data.values()
        if hasattr(values, "__len__") and not pd.api.types.is_scalar(values)
    )
    row_count = next(lengths, 1)
    columns = {}
    for name, values in data.items():
        if pd.api.types.is_scalar(values):
            values = [values] * row_count
        columns[str(name)] = _to_series(values, str(name))
    if not columns:
        return pd.DataFrame()
    first_name, first_column = next(iter(columns.items()))
    for name, column in columns.items():
        if len(column) != len(first_column):
            raise InputError(
                f"Column {quote_value(name)} has {len(column):,} values, but "
                f"{quote_value(first_name)} has {len(first_column):,}. Give every column one value "
                "for each row."
            )
    if not all(column.index.equals(first_column.index) for column in columns.values()):
        columns = {name: column.reset_index(drop=True) for name, column in columns.items()}
    return pd.DataFrame(columns, copy=False)


def _to_series(values: Any, name: str) -> pd.Series:
    """Convert the one-dimensional `values` of the column `name` to a pandas series."""
    if isinstance(values, pd.Series):
        return values
    if isinstance(values, pa.Array | pa.ChunkedArray) or hasattr(values, "to_arrow"):
        array = values.to_arrow() if hasattr(values, "to_arrow") else values
        return from_arrow(pa.table({name: array}))[name]
    is_sequence = pd.api.types.is_list_like(values, allow_sets=False)
    if not is_sequence or isinstance(values, Mapping) or getattr(values, "ndim", 1) != 1:
        raise InputError(
            f"Column {quote_value(name)} is {quote_value(values)}, not a flat sequence of values. "
            "Give a list, a 1-D array or one value."
        )
    series: pd.Series = pd.Series(_to_native_byte_order(values), copy=False)
    return series


def _from_array(array: NDArray[Any]) -> pd.DataFrame:
    """Build a frame from a structured `array`, or from a 2-D one with columns x0, x1, ..."""
    if array.dtype.names is not None:
        return _from_columns({name: array[name] for name in array.dtype.names})
    if array.ndim != 2:
        raise InputError(
            f"The array has shape {array.shape}, but a table has rows and columns. "
            "Use reshape(-1, 1) for a single column, or reshape(1, -1) for a single row."
        )
    check_column_count(array.shape[1])
    names = [f"x{index}" for index in range(array.shape[1])]
    return pd.DataFrame(_to_native_byte_order(array), columns=names, copy=False)


def _to_native_byte_order(values: Any) -> Any:
    """Convert a big-endian array, which FITS and NetCDF files yield and pandas cannot index."""
    if isinstance(values, np.ndarray) and not values.dtype.isnative:
        return values.astype(values.dtype.newbyteorder("="))
    return values


def _to_arrow_table(data: Any) -> pa.Table:
    """Convert Arrow batches, or any frame that Narwhals supports, to an Arrow table."""
    if isinstance(data, pa.Table):
        return data
    if isinstance(data, pa.RecordBatch | pa.RecordBatchReader):
        return pa.table(data)
    import narwhals

    frame = narwhals.from_native(data, pass_through=True)
    if isinstance(frame, narwhals.LazyFrame):
        frame = frame.collect()
    if isinstance(frame, narwhals.DataFrame):
        string_casts = (  # Arrow has no 128-bit integers
            narwhals.col(name).cast(narwhals.String)
            for name, dtype in frame.schema.items()
            if dtype in (narwhals.Int128, narwhals.UInt128)
        )
        return frame.with_columns(string_casts).to_arrow()
    raise InputError(
        f"Cannot read a table from a value of type {type(data).__name__}. Give a pandas, polars "
        "or Arrow table, a dict of columns, a 2-D NumPy array or the path of a file."
    )
