"""Reading of Parquet data as a Dask frame, with the same rows and values as `read_table`."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pandas as pd
import pyarrow as pa

from rankgam.extras import require_extra
from rankgam.io.conversion import TableSource, TypeConverter
from rankgam.io.files import read_frame, translate_read_errors
from rankgam.io.parquet import ParquetTable
from rankgam.io.read_options import ReadOptions
from rankgam.io.writing import to_local_path


def scan_parquet(path: str | os.PathLike[str]) -> ParquetTable:
    """Read the metadata of the Parquet file or directory at `path`, but none of its rows."""
    with translate_read_errors(path):
        return ParquetTable.from_path(to_local_path(path))


def build_dask_frame(table: ParquetTable, options: ReadOptions) -> Any:
    """Return a Dask frame with the partitions of `table`, indexed by row number."""

    # Dask pushes a column projection down to a parameter that is named `columns`.
    def read_partition(index: int, columns: Sequence[str] | None = None) -> pd.DataFrame:
        schema = table.schema if columns is None else pa.schema(map(table.schema.field, columns))
        if not len(schema):  # Dask requests no columns when it counts rows
            return read_partition(index, table.schema.names[:1]).iloc[:, :0]
        partition = table.partitions[index]
        # The decimal mark and the date orders are detected from the whole table.
        source = TableSource(replace(table, schema=schema).read_blocks)
        with translate_read_errors(partition.path):
            blocks = [schema.empty_table(), *partition.read_blocks(schema)]
            frame = read_frame(TypeConverter(source, options), blocks)
        return frame.set_axis(pd.RangeIndex(partition.first_row, partition.first_row + len(frame)))

    dask_dataframe = require_extra("dask.dataframe", "dask")
    return dask_dataframe.from_map(
        read_partition,
        range(len(table.partitions)),
        meta=read_partition(0)[:0],
        enforce_metadata=False,
    )
