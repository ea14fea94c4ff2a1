"""Loading of the `data` argument, which is an in-memory table, a Dask frame or a path."""

import os
from typing import Any

import pandas as pd

from rankgam.data.frames import is_dask_frame, to_pandas_frame
from rankgam.data.names import check_column_names


def load_frame(data: object) -> pd.DataFrame:
    """Return the table or the file `data` as a pandas frame.

    The frame may share memory with `data`, so do not write to it.
    """
    if not isinstance(data, str | os.PathLike):
        return to_pandas_frame(data)
    from rankgam.io.files import read_table  # the readers are slow to import

    return read_table(data)


def load_table(data: Any) -> Any:
    """Return `data` with string column names, as a lazy Dask frame or else as a pandas frame."""
    if not is_dask_frame(data):
        return load_frame(data)
    check_column_names([str(name) for name in data.columns])
    return data if data.columns.inferred_type == "string" else data.rename(columns=str)
