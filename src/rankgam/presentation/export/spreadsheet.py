"""Export as two rows of CSV: a header, and then empty input cells followed by formulas."""

import csv
import io
from collections.abc import Iterable, Sequence
from itertools import batched

from rankgam.arrays import Floats
from rankgam.data.levels import MISSING_LEVEL
from rankgam.data.names import quote_value
from rankgam.data.schema import Column
from rankgam.errors import InputError
from rankgam.io.writing import escape_spreadsheet_formula
from rankgam.presentation.export.dialect import Dialect

EXCEL_MAX_FORMULA_LENGTH = 8192  # characters
EXCEL_MAX_COLUMNS = 16_384
EXCEL_UNIX_EPOCH = 25_569  # the serial number of 1970-01-01
MAX_ENTRIES_PER_CELL = 100  # of a lookup table, to stay within the length of a formula
EXCEL_LEVEL_SPELLINGS = {MISSING_LEVEL: "", "True": "TRUE", "False": "FALSE"}


class SpreadsheetDialect(Dialect):
    """The spreadsheet dialect: a column for each of `input_names`, then one for each definition."""

    def __init__(self, input_names: list[str]) -> None:
        super().__init__()
        self._input_names = input_names

    def format_equation(self, response: str, expression: str) -> str:
        self.define("prediction", expression)
        names, formulas = zip(*self.definitions, strict=True)
        buffer = io.StringIO()
        writer = csv.writer(buffer, lineterminator="\r\n")
        writer.writerow(map(escape_spreadsheet_formula, (*self._input_names, *names)))
        writer.writerow([""] * len(self._input_names) + [f"={formula}" for formula in formulas])
        return buffer.getvalue().removesuffix("\r\n")

    def define(self, name: str, expression: str) -> str:
        column_index = len(self._input_names) + len(self.definitions)
        if len(expression) >= EXCEL_MAX_FORMULA_LENGTH or column_index >= EXCEL_MAX_COLUMNS:
            raise InputError(
                f"{quote_value(name)} is too large for a spreadsheet, which takes "
                f"{EXCEL_MAX_FORMULA_LENGTH:,} characters in each of {EXCEL_MAX_COLUMNS:,} "
                "columns. Export SQL, or a smaller model."
            )
        self.definitions.append((name, expression))
        return _format_cell_reference(column_index)

    def format_number(self, value: float, is_exact: bool = False) -> str:
        return f"{value:.{15 if is_exact else 12}G}"

    def format_call(self, function: str, *arguments: str) -> str:
        name = "INT" if function == "floor" else function.upper()
        return f"{name}({','.join(arguments)})"

    def format_conditional(self, condition: str, if_true: str, if_false: str) -> str:
        return f"IF({condition},{if_true},{if_false})"

    def format_column(self, column: Column) -> str:
        cell = self._get_input_cell(column)
        conversion = {"date": f"-{EXCEL_UNIX_EPOCH}", "clock": "*24"}.get(column.kind, "")
        # Without ISNUMBER, an empty cell would evaluate to 0.
        return f"IF(ISNUMBER({cell}),{cell}{conversion},NA())"

    def format_month(self, column: Column) -> str:
        date = f"({self.format_column(column)}+{EXCEL_UNIX_EPOCH})"
        start = f"DATE(YEAR({date}),MONTH({date}),1)"
        end = f"DATE(YEAR({date}),MONTH({date})+1,1)"
        return self.define("(month)", f"MONTH({date})+({date}-{start})/({end}-{start})")

    def format_piecewise(
        self, x: str, breakpoints: Floats, origins: Floats, coefficients: Floats
    ) -> str:
        lower_limits = self._format_array([-1e300, *breakpoints], is_exact=True)
        piece = self.define("(piece)", f"MATCH({x},{lower_limits},1)")
        origin = f"INDEX({self._format_array(origins, is_exact=True)},1,{piece})"
        offset = self.define("(offset)", f"{x}-{origin}")
        terms = [
            f"INDEX({self._format_array(by_piece)},1,{piece})" + f"*{offset}" * degree
            for degree, by_piece in enumerate(coefficients.T)
        ]
        if len(breakpoints) > MAX_ENTRIES_PER_CELL / 2:
            terms = self._define_parts(terms)
        return "+".join(terms)

    def format_level_lookup(
        self, column: Column, levels: Sequence[str], values: Floats, default: float | None
    ) -> str:
        cell = self._get_input_cell(column)
        literals = [
            '"' + EXCEL_LEVEL_SPELLINGS.get(level, level).replace('"', '""') + '"'
            for level in levels
        ]
        # EXACT is needed because Excel's lookups ignore case, and treat * as a wildcard.
        conditions = [
            f'EXACT({cell}&"",{{{",".join(chunk)}}})' for chunk in _split_entries(literals)
        ]
        return self._format_lookup(conditions, values, default)

    def format_key_lookup(self, x: str, keys: Floats, values: Floats, default: float | None) -> str:
        conditions = [
            f"({x}={self._format_array(chunk, is_exact=True)})" for chunk in _split_entries(keys)
        ]
        return self._format_lookup(conditions, values, default)

    def _format_lookup(self, conditions: list[str], values: Floats, default: float | None) -> str:
        """Return the entry of `values` that matches, or else `default`.

        Each of `conditions` is a boolean array formula for one chunk of `values`.
        """
        match_counts = [f"SUMPRODUCT({condition}*1)" for condition in conditions]
        matched_values = [
            f"SUMPRODUCT({condition}*{self._format_array(chunk)})"
            for condition, chunk in zip(conditions, _split_entries(values), strict=True)
        ]
        if len(conditions) > 1:
            match_counts = self._define_parts(match_counts)
            matched_values = self._define_parts(matched_values)
        return self.format_conditional(
            f"{'+'.join(match_counts)}>0",
            "+".join(matched_values),
            "NA()" if default is None else self.format_number(default),
        )

    def _define_parts(self, expressions: list[str]) -> list[str]:
        """Put each of `expressions` in a cell of its own, and return the cell references."""
        return [self.define("(part)", expression) for expression in expressions]

    def _format_array(self, values: Iterable[float], is_exact: bool = False) -> str:
        return "{" + ",".join(self.format_number(value, is_exact) for value in values) + "}"

    def _get_input_cell(self, column: Column) -> str:
        return _format_cell_reference(self._input_names.index(column.variable.source))


def _split_entries[T](entries: Iterable[T]) -> Iterable[tuple[T, ...]]:
    """Split the `entries` of a lookup table into chunks that each fit in one cell."""
    return batched(entries, MAX_ENTRIES_PER_CELL, strict=False)


def _format_cell_reference(column_index: int) -> str:
    """Return the A1 reference of the cell in row 2 whose zero-based column is `column_index`."""
    letters = ""
    quotient = column_index + 1
    while quotient:
        quotient, remainder = divmod(quotient - 1, 26)
        letters = chr(ord("A") + remainder) + letters
    return f"{letters}2"
