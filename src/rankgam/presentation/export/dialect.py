"""The operations that an export language must provide, and their plain-text implementation."""

from collections.abc import Sequence
from itertools import batched

import numpy as np

from rankgam.arrays import Floats
from rankgam.data.schema import Column
from rankgam.presentation.formatting import format_name

MAX_TERMS_PER_SUM = 50  # longer sums are bracketed, because parsers limit an expression's depth
EQUATION_NAME_WIDTH = 200  # an equation must identify its columns, so few names are elided


class Dialect:
    """The plain-text dialect, and the base class of the others.

    Each method returns an expression, and a parameter `x` is an expression too. Column names and
    levels are escaped, so that they cannot be read as code. `definitions` holds the (name,
    expression) of each subexpression that was passed to `define`.
    """

    def __init__(self) -> None:
        self.definitions: list[tuple[str, str]] = []

    def format_equation(self, response: str, expression: str) -> str:
        """Return the complete export, in which `expression` predicts `response`."""
        lines = [f"{format_name(response, EQUATION_NAME_WIDTH)} = {expression}"]
        for name, body in self.definitions:
            separator = "" if body[0].isspace() else " "
            lines.append(f"{name} ={separator}{body}")
        return "\n\n".join(lines)

    def define(self, name: str, expression: str) -> str:
        """Record `expression` under `name`, and return the text that refers to it."""
        reference = format_name(name, EQUATION_NAME_WIDTH)
        self.definitions.append((reference, expression))
        return reference

    def format_number(self, value: float, is_exact: bool = False) -> str:
        """Return `value` as a literal, with more digits if `is_exact`, as knots and keys need."""
        return f"{value:.{12 if is_exact else 6}g}"

    def format_sum(self, terms: Sequence[str]) -> str:
        """Return the sum of `terms`, writing a term with a leading minus sign as a subtraction."""
        while len(terms) > MAX_TERMS_PER_SUM:
            chunks = batched(terms, MAX_TERMS_PER_SUM, strict=False)
            terms = [f"({self.format_sum(chunk)})" for chunk in chunks]
        signed = (f" - {term[1:]}" if term[0] == "-" else f" + {term}" for term in terms[1:])
        return "".join([terms[0], *signed])

    def format_difference(self, x: str, value: float) -> str:
        """Return `x` minus `value` in brackets, or just `x` if `value` is zero."""
        if not value:
            return x
        return f"({self.format_sum([x, self.format_number(-value, is_exact=True)])})"

    def format_cubic(self, coefficients: Floats, x: str) -> str:
        """Return the polynomial in `x` with `coefficients`, in order of increasing degree."""
        terms = [self.format_number(coefficients[0])]
        for degree in (np.flatnonzero(coefficients[1:]) + 1).tolist():
            coefficient = self.format_number(coefficients[degree])
            terms.append(f"{coefficient} * {self.format_power(x, degree)}")
        return self.format_sum(terms)

    def format_power(self, x: str, exponent: int) -> str:
        """Return `x` raised to a positive `exponent`."""
        return x if exponent == 1 else f"{x}^{exponent}"

    def format_call(self, function: str, *arguments: str) -> str:
        """Return a call of `function`, which is one of abs, exp, floor, ln, sqrt, max and min."""
        return f"{function}({', '.join(arguments)})"

    def format_conditional(self, condition: str, if_true: str, if_false: str) -> str:
        """Return an expression that is `if_true` where `condition` holds, and else `if_false`."""
        return f"({if_true} if {condition}, else {if_false})"

    def format_column(self, column: Column) -> str:
        """Return the input `column` as a number: days since 1970 for a date, hours for a time."""
        name = format_name(column.variable.source, EQUATION_NAME_WIDTH)
        units = {"date": "days since 1970", "clock": "hours"}
        return f"({name} in {units[column.kind]})" if column.kind in units else name

    def format_month(self, column: Column) -> str:
        """Return the month of a date `column`, from 1, plus the elapsed fraction of that month."""
        name = format_name(column.variable.source, EQUATION_NAME_WIDTH)
        return f"({name} in months, from 1 to 13)"

    def format_piecewise(
        self, x: str, breakpoints: Floats, origins: Floats, coefficients: Floats
    ) -> str:
        """Return a piecewise cubic in `x`, with one more piece than there are `breakpoints`.

        Piece k is the polynomial in `x - origins[k]` with `coefficients[k]`. It applies below
        `breakpoints[k]` where no earlier piece does, and the last piece applies everywhere else.
        """
        conditions = [
            f"{'else if' if k else 'if'} {x} < {self.format_number(upper, is_exact=True)}"
            for k, upper in enumerate(breakpoints)
        ]
        cubics = self._format_pieces(x, origins, coefficients)
        return "".join(
            f"\n    {cubic}, {condition}"
            for cubic, condition in zip(cubics, [*conditions, "otherwise"], strict=True)
        )

    def format_level_lookup(
        self, column: Column, levels: Sequence[str], values: Floats, default: float | None
    ) -> str:
        """Return a lookup of the factor `column` that maps `levels` to `values`.

        Any other level gives `default`, or a missing value if that is None.
        """
        name = format_name(column.name, EQUATION_NAME_WIDTH)
        keys = [format_name(level, EQUATION_NAME_WIDTH) for level in levels]
        return self._format_cases(name, keys, values, default)

    def format_key_lookup(self, x: str, keys: Floats, values: Floats, default: float | None) -> str:
        """Return a lookup of the number `x` that maps `keys` to `values`.

        Any other number gives `default`, or a missing value if that is None.
        """
        literals = [self.format_number(key, is_exact=True) for key in keys]
        return self._format_cases(x, literals, values, default)

    def _format_pieces(self, x: str, origins: Floats, coefficients: Floats) -> list[str]:
        """Return the polynomial of each piece in `format_piecewise`."""
        return [
            self.format_cubic(piece, self.format_difference(x, origin))
            for origin, piece in zip(origins, coefficients, strict=True)
        ]

    def _format_cases(
        self, x: str, keys: Sequence[str], values: Floats, default: float | None
    ) -> str:
        lines = [
            f"{self.format_number(value)}, if {x} is {key}"
            for key, value in zip(keys, values, strict=True)
        ]
        if default is not None:
            lines.append(f"{self.format_number(default)}, otherwise")
        return "".join(f"\n    {line}" for line in lines)
