"""Serialisation of the command's results as JSON and CSV."""

import csv
import dataclasses
import io
import json
from collections.abc import Iterable
from typing import Any, BinaryIO

import pandas as pd
import pyarrow as pa
import pyarrow.csv

from rankgam.io.writing import SPREADSHEET_FORMULA_PATTERN
from rankgam.model import Model


def format_json(model: Model) -> str:
    """Return the labels, public tables and facts of `model` as one JSON object."""
    document = {
        "response": model.response,
        "structure": model.structure,
        "intercept": model.intercept,
        "terms": _to_records_by_label(model.terms()),
        "interactions": _to_records_by_label(model.interactions()),
        "groups": list(_to_records_by_label(model.groups()).values()),
        "coefficients": _to_records_by_label(model.coefficients()),
        "facts": dataclasses.asdict(model.facts) | {"missing": dict(model.facts.missing)},
    }
    return json.dumps(document, indent=2, allow_nan=False)


def _to_records_by_label(table: pd.DataFrame) -> dict[str, Any]:
    """Map each row label of `table` to a dict of that row, with None for missing values."""
    records = table.astype(object).where(table.notna(), None).to_dict("records")
    return dict(zip(table.index, records, strict=True))


def write_csv(batches: Iterable[pd.DataFrame], file: BinaryIO) -> None:
    """Write `batches` to `file` as one CSV table, under the column names of the first batch.

    A missing number is written as nan, so that no row is an empty line, which readers would skip.
    """
    for batch_index, batch in enumerate(batches):
        if batch_index == 0:
            header = io.StringIO()
            names = _escape_formulas(pd.Series(batch.columns))
            csv.writer(header, lineterminator="\n").writerow(names)
            file.write(header.getvalue().encode())
        arrays = [
            pa.array(column.to_numpy() if column.dtype.kind == "f" else _escape_formulas(column))
            for _, column in batch.items()
        ]
        table = pa.table(arrays, names=list(map(str, range(len(arrays)))))
        buffer = io.BytesIO()
        pyarrow.csv.write_csv(table, buffer, pyarrow.csv.WriteOptions(include_header=False))
        file.write(buffer.getvalue())


def _escape_formulas(column: pd.Series) -> pd.Series:
    """Prefix an apostrophe to each string of `column` that a spreadsheet would evaluate."""
    if column.dtype.kind != "O":
        return column
    strings = column.astype("string[python]")
    return strings.str.replace(SPREADSHEET_FORMULA_PATTERN, "'", regex=True)
