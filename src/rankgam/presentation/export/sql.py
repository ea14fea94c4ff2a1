"""Export as one SQL expression. It is standard SQL, except for SQLite's date and time functions."""

import re
from collections.abc import Sequence

from rankgam.arrays import Floats
from rankgam.data.levels import MISSING_LEVEL
from rankgam.data.schema import Column
from rankgam.presentation.export.dialect import Dialect

UNIX_EPOCH_JULIAN_DAY = 2440587.5
TIME_ONLY_JULIAN_DAY = 2451544.5  # SQLite puts a time without a date on 2000-01-01
SQL_BOOLEAN_SPELLINGS = {
    "True": "'1', 'True', 'true', 'TRUE'",
    "False": "'0', 'False', 'false', 'FALSE'",
}


class SqlDialect(Dialect):
    """The SQL dialect. Definitions are inlined, and numbers have full precision."""

    def format_equation(self, response: str, expression: str) -> str:
        return expression

    def define(self, name: str, expression: str) -> str:
        return f"({expression})"

    def format_number(self, value: float, is_exact: bool = False) -> str:
        return repr(float(value))

    def format_power(self, x: str, exponent: int) -> str:
        return " * ".join([x] * exponent)

    def format_call(self, function: str, *arguments: str) -> str:
        if function not in ("max", "min"):
            return super().format_call(function.upper(), *arguments)
        # The scalar maximum and minimum have no name that is portable between databases.
        x, limit = arguments
        operator = "<" if function == "max" else ">"
        return self.format_conditional(f"{x} {operator} {limit}", limit, x)

    def format_conditional(self, condition: str, if_true: str, if_false: str) -> str:
        return f"CASE WHEN {condition} THEN {if_true} ELSE {if_false} END"

    def format_column(self, column: Column) -> str:
        name = _quote_identifier(column)
        if column.kind == "clock":
            return f"(24 * (julianday({name}) - {TIME_ONLY_JULIAN_DAY}))"
        if column.kind == "date":
            return f"(julianday({name}) - {UNIX_EPOCH_JULIAN_DAY})"
        return name

    def format_month(self, column: Column) -> str:
        name = _quote_identifier(column)
        start = f"julianday({name}, 'start of month')"
        end = f"julianday({name}, 'start of month', '+1 month')"
        return f"(strftime('%m', {name}) + (julianday({name}) - {start}) / ({end} - {start}))"

    def format_piecewise(
        self, x: str, breakpoints: Floats, origins: Floats, coefficients: Floats
    ) -> str:
        *cubics, last_cubic = self._format_pieces(x, origins, coefficients)
        cases = "".join(
            f"\n  WHEN {x} < {self.format_number(upper)} THEN {cubic}"
            for upper, cubic in zip(breakpoints, cubics, strict=True)
        )
        # Adding 0 * x propagates NULL, even if the last piece is constant.
        return f"CASE{cases}\n  ELSE {last_cubic} + 0 * {x} END"

    def format_level_lookup(
        self, column: Column, levels: Sequence[str], values: Floats, default: float | None
    ) -> str:
        name = _quote_identifier(column)
        value_by_level = dict(zip(levels, values, strict=True))
        null_value = value_by_level.pop(MISSING_LEVEL, default)
        if value_by_level.keys() <= SQL_BOOLEAN_SPELLINGS.keys():
            conditions = [
                f"CAST({name} AS TEXT) IN ({SQL_BOOLEAN_SPELLINGS[level]})"
                for level in value_by_level
            ]
        elif all(re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", level) for level in value_by_level):
            conditions = [f"{name} = {level}" for level in value_by_level]
        else:
            conditions = [f"TRIM({name}) = " + _quote_text(level, "'") for level in value_by_level]
        cases = "".join(
            f"\n  WHEN {condition} THEN {self.format_number(value)}"
            for condition, value in zip(conditions, value_by_level.values(), strict=True)
        )
        null_case = f"WHEN {name} IS NULL THEN {self._format_nullable(null_value)}"
        return f"CASE {null_case}{cases} ELSE {self._format_nullable(default)} END"

    def format_key_lookup(self, x: str, keys: Floats, values: Floats, default: float | None) -> str:
        cases = "".join(
            f"\n  WHEN {self.format_number(key)} THEN {self.format_number(value)}"
            for key, value in zip(keys, values, strict=True)
        )
        return f"CASE {x}{cases} ELSE {self._format_nullable(default)} END"

    def _format_nullable(self, value: float | None) -> str:
        return "NULL" if value is None else self.format_number(value)


def _quote_identifier(column: Column) -> str:
    return _quote_text(column.variable.source, '"')


def _quote_text(text: str, quote: str) -> str:
    """Enclose `text` in the character `quote`, doubling any occurrence of it."""
    return quote + text.replace(quote, 2 * quote) + quote
