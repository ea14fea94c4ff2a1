"""The partitions and the schema of a Parquet file or directory, for reads in memory and on Dask."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Self
from urllib.parse import unquote

import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet

from rankgam.data.names import check_column_names

PARQUET_BLOCK_CELLS = 4_000_000  # 32 MB of float64
PARQUET_PARTITION_CELLS = 32_000_000  # a file's row groups are combined up to this size, 256 MB
HIVE_NULL_VALUE = "__HIVE_DEFAULT_PARTITION__"
# pandas and Dask store an unnamed index in columns with these prefixes.
INDEX_COLUMN_PREFIXES = ("__index_level_", "__null_dask_index__")


@dataclass(frozen=True)
class ParquetPartition:
    """Consecutive `row_groups` of the file at `path`, which start at `first_row` of the table.

    `hive_values` holds the column values that the file's key=value directory names give.
    """

    path: str
    row_groups: tuple[int, ...]
    first_row: int
    hive_values: dict[str, str | None]

    def read_blocks(self, schema: pa.Schema) -> Iterator[pa.Table]:
        """Yield the rows in `schema`. A column that the file lacks has its Hive value, or null."""
        _register_pandas_types()
        with pyarrow.parquet.ParquetFile(self.path, pre_buffer=False) as file:
            stored_names = [name for name in schema.names if name in file.schema_arrow.names]
            batch_rows = PARQUET_BLOCK_CELLS // len(schema)
            for batch in file.iter_batches(batch_rows, self.row_groups, stored_names):
                columns = [
                    batch[name]
                    if name in stored_names
                    else pa.repeat(pa.scalar(self.hive_values.get(name)), len(batch))
                    for name in schema.names
                ]
                yield pa.table(columns, schema.names).cast(schema)


@dataclass(frozen=True)
class ParquetTable:
    """The metadata of a Parquet file or directory.

    `partitions` are in the natural sort order of the file names, and omit hidden files. `schema` is
    the union of the files' columns, each with a type that can represent all of its values.
    """

    partitions: tuple[ParquetPartition, ...]
    schema: pa.Schema
    row_count: int

    @classmethod
    def from_path(cls, path: Path) -> Self:
        """Read the metadata of every file under `path`."""
        _register_pandas_types()
        path = path.absolute()
        partitions = []
        file_schemas = []
        hive_schemas = []
        row_count = 0
        file_paths = pyarrow.dataset.dataset(path, pa.schema([]), "parquet").files
        for file_path in sorted(file_paths, key=_build_natural_sort_key):
            metadata = pyarrow.parquet.read_metadata(file_path)
            hive_values = _parse_hive_values(Path(file_path).relative_to(path))
            file_schema = metadata.schema.to_arrow_schema()
            check_column_names(file_schema.names)
            file_schemas.append(file_schema)
            hive_names = [name for name in hive_values if name not in file_schema.names]
            hive_schemas.append(pa.schema((name, pa.string()) for name in hive_names))

            sizes = [metadata.row_group(i).num_rows for i in range(metadata.num_row_groups)]
            max_group_cells = max(len(file_schema) * max(sizes, default=1), 1)
            groups_per_partition = max(PARQUET_PARTITION_CELLS // max_group_cells, 1)
            for row_groups in batched(range(len(sizes)), groups_per_partition, strict=False):
                partitions.append(ParquetPartition(file_path, row_groups, row_count, hive_values))
                row_count += sum(sizes[i] for i in row_groups)
        schema = _merge_schemas(file_schemas + hive_schemas)
        if not len(schema):
            raise ValueError("it holds no Parquet columns")
        check_column_names(schema.names)
        return cls(tuple(partitions), schema, row_count)

    def read_blocks(self) -> Iterator[pa.Table]:
        """Yield an empty block, which gives the schema, and then the blocks of each partition."""
        yield self.schema.empty_table()
        for partition in self.partitions:
            yield from partition.read_blocks(self.schema)


def _parse_hive_values(relative_path: Path) -> dict[str, str | None]:
    """Return the column values that the key=value directories of `relative_path` give."""
    hive_values: dict[str, str | None] = {}
    for directory in relative_path.parts[:-1]:
        if "=" in directory:
            name, value = map(unquote, directory.split("=", 1))
            hive_values[name] = None if value == HIVE_NULL_VALUE else value
    return hive_values


def _merge_schemas(schemas: Sequence[pa.Schema]) -> pa.Schema:
    """Return the union of the columns of `schemas`, in order, without unnamed index columns."""
    types_by_name: dict[str, dict[pa.DataType, None]] = {}  # the inner dict is an ordered set
    for schema in schemas:
        for field in schema:
            if not field.name.startswith(INDEX_COLUMN_PREFIXES):
                types_by_name.setdefault(field.name, {})[field.type] = None
    return pa.schema((name, _promote_types(list(types))) for name, types in types_by_name.items())


def _promote_types(types: list[pa.DataType]) -> pa.DataType:
    """Return a type that can represent all `types`, or a string type if there is no other."""
    try:
        schemas = [pa.schema([("", dtype)]) for dtype in types]
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except pa.ArrowException:
        return pa.large_string()


def _build_natural_sort_key(name: str) -> list[tuple[str, int]]:
    """Return a key that compares runs of digits as numbers, so that part 2 precedes part 10."""
    return [(text, int(digits or -1)) for text, digits in re.findall(r"([^0-9]*)([0-9]*)", name)]


def _register_pandas_types() -> None:
    """Register pandas' Arrow extension types, without which a period is read as an integer.

    pandas registers them when it first converts a period to Arrow.
    """
    pa.array(pd.PeriodIndex([], freq="D").array)
