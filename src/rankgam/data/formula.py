"""Formulas such as "log(wage) ~ . + s(age) - race". They are parsed, never evaluated.

formula  = variable "~" ["+" | "-"] term {("+" | "-") term}
term     = "." | "1" | operand [(":" | "*") operand]
operand  = variable | function "(" variable ")" | "re(" name {"/" name} ")"
variable = name | transform "(" name ")"
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rankgam.arrays import Floats
from rankgam.data.names import quote_value, require_column
from rankgam.errors import InputError
from rankgam.limits import MAX_FORMULA_LENGTH


@dataclass(frozen=True)
class Variable:
    """A table column, optionally transformed: the `name` "log(wage)" has the `source` "wage".

    `transform` is a key of `TRANSFORMS`, or the name of a date's cycle. A cycle follows local time
    in the time `zone`, or UTC if that is None.
    """

    name: str
    source: str
    transform: str | None = None
    zone: str | None = None


class RandomEffectSpec(NamedTuple):
    """A requested random effect.

    `groups` names the grouping columns, each nested in those before it. `slope` names the variable
    of a random slope, if there is one.
    """

    groups: tuple[str, ...]
    slope: str | None = None


@dataclass(frozen=True)
class Formula:
    """A formula that is resolved against the columns of a table.

    `covariates` are in the table's column order. `linear`, `nonlinear` and `categorical` name those
    in lin(), s() and C(). `explicit_columns` are the source columns that the formula names, as
    opposed to those that "." adds. `fixed_names` are the variables that it names outside re().
    """

    response: Variable
    covariates: tuple[Variable, ...]
    linear: tuple[str, ...] = ()
    nonlinear: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    interactions: tuple[tuple[str, str], ...] = ()
    random_effects: tuple[RandomEffectSpec, ...] = ()
    explicit_columns: frozenset[str] = frozenset()
    fixed_names: frozenset[str] = frozenset()


@dataclass(frozen=True)
class _Transform:
    """An elementwise function on values above `lower_bound`, or from it if `includes_bound`."""

    function: Callable[[Floats], Floats]
    inverse: Callable[[Floats], Floats]
    derivative: Callable[[Floats], Floats]
    lower_bound: float = -np.inf
    includes_bound: bool = False


class _Operand(NamedTuple):
    """One side of an interaction, or a whole term. Only re(a/b) has several `variables`."""

    function: str | None
    variables: list[Variable]


TRANSFORMS = {
    "log": _Transform(np.log, np.exp, np.reciprocal, 0),
    "log2": _Transform(np.log2, np.exp2, lambda x: 1 / (x * np.log(2)), 0),
    "log10": _Transform(np.log10, lambda x: 10**x, lambda x: 1 / (x * np.log(10)), 0),
    "log1p": _Transform(np.log1p, np.expm1, lambda x: 1 / (1 + x), -1),
    "sqrt": _Transform(
        np.sqrt, np.square, lambda x: 0.5 / np.sqrt(x + 1e-300), 0, includes_bound=True
    ),
    "abs": _Transform(np.abs, np.abs, np.sign, includes_bound=True),
}
TERM_FUNCTIONS = ("s", "lin", "C", "re")

_OPERATOR_CHARACTERS = "-+~()*:^|/,=`"
_TOKEN_PATTERN = re.compile(rf"`(?:[^`]|``)*+`|%in%|\*\*|[^{_OPERATOR_CHARACTERS}\s]+|\S")
_INTERACTION_HINT = "An interaction is two columns, written a:b or a*b."
_POWER_HINT = "Powers are not supported; s(x) fits a smooth term."
_INTERCEPT_HINT = "The model always has an intercept; remove this term."
# These are the remedies for unexpected tokens, most of which are valid in R's formulas.
_HINTS_BY_TOKEN = {
    **dict.fromkeys(("*", ":", "te", "ti", "t2"), _INTERACTION_HINT),
    **dict.fromkeys(("/", "%in%"), f"{_INTERACTION_HINT} Nested groups are re(a/b)."),
    **dict.fromkeys(("^", "**", "poly", "bs", "ns", "cr"), _POWER_HINT),
    **dict.fromkeys(("factor", "as.factor", "c"), "Write C(x) for a factor."),
    **dict.fromkeys((",", "="), "A function takes one column and no options."),
    "|": "Write re(g) for a random intercept, and re(g):x for a random slope.",
    "`": "A backtick is not closed.",
    "~": "A formula has one ~, with the response on its left.",
}


def apply_transform(variable: Variable, values: Floats) -> Floats:
    """Apply the transform of `variable` to the `values` of its source column. NaN stays NaN.

    Raise `InputError` if a value is outside the transform's domain.
    """
    if variable.transform is None:
        return values
    transform = TRANSFORMS[variable.transform]
    bound = transform.lower_bound
    is_outside = values < bound if transform.includes_bound else values <= bound
    if is_outside.any():
        relation = "at least" if transform.includes_bound else "above"
        raise InputError(
            f"{quote_value(variable.name)} needs values {relation} {bound:g}, but column "
            f"{quote_value(variable.source)} has {values[is_outside][0]:g} ({is_outside.sum():,} "
            f"of {len(values):,} rows are outside). Drop those rows, or change the transform."
        )
    return transform.function(values)


def parse_formula(text: str, columns: Sequence[str]) -> Formula:
    """Resolve `text` against a table's `columns`. A response alone means "response ~ ."."""
    if text in columns:
        others = (Variable(name, name) for name in columns if name != text)
        return Formula(Variable(text, text), tuple(others))
    if len(text) > MAX_FORMULA_LENGTH:
        raise InputError(
            f"The formula has {len(text):,} characters; the limit is {MAX_FORMULA_LENGTH:,}. "
            "Write . for all other columns."
        )
    if "~" not in text:
        if text.partition("(")[0] not in TRANSFORMS or not text.endswith(")"):
            require_column(text, columns, "response")
        text += " ~ ."

    parser = _FormulaParser(text, columns)
    response = parser.parse_variable()
    parser.expect_token("~")
    functions: dict[Variable, str] = {}
    added: set[Variable] = set()
    grouping: set[Variable] = set()
    removed: set[Variable] = set()
    has_dot = False
    for sign, function, variable in parser.parse_terms():
        if variable is None:
            has_dot = True
        elif sign == "-":
            removed.add(variable)
        elif variable.source == response.source:
            raise InputError(
                f"Column {quote_value(variable.source)} is on both sides of the formula. "
                "Remove it from the right."
            )
        elif function is None:
            added.add(variable)
        elif function == "re":
            grouping.add(variable)
        elif functions.setdefault(variable, function) != function:
            raise InputError(
                f"The formula has {quote_value(variable.name)} in both {functions[variable]}() and "
                f"{function}(). Keep one."
            )

    fixed = (added - removed) | set(functions)
    included = fixed | grouping
    explicit_columns = frozenset(variable.source for variable in included)
    if has_dot:
        used_columns = explicit_columns | {response.source}
        included |= {Variable(name, name) for name in columns if name not in used_columns} - removed
    covariates = sorted(
        included,
        key=lambda variable: (parser.column_indices[variable.source], variable.transform or ""),
    )

    def get_names_in(function: str) -> tuple[str, ...]:
        return tuple(
            variable.name for variable in covariates if functions.get(variable) == function
        )

    return Formula(
        response=response,
        covariates=tuple(covariates),
        linear=get_names_in("lin"),
        nonlinear=get_names_in("s"),
        categorical=get_names_in("C"),
        interactions=tuple(parser.interactions),
        random_effects=tuple(parser.random_effects),
        explicit_columns=explicit_columns,
        fixed_names=frozenset(variable.name for variable in fixed),
    )


class _FormulaParser:
    """A left-to-right parser of the module's grammar, which has no recursion.

    `tokens` is a stack with the next token last. Two empty strings mark the end of the input, so
    that a lookahead of two tokens is always valid. `interactions` and `random_effects` are filled
    as `parse_terms` is consumed.
    """

    def __init__(self, text: str, columns: Sequence[str]) -> None:
        self.text = text
        self.columns = columns
        self.column_indices = {name: index for index, name in enumerate(columns)}
        self.tokens: list[str] = ["", "", *reversed(_TOKEN_PATTERN.findall(text))]
        self.interactions: list[tuple[str, str]] = []
        self.random_effects: list[RandomEffectSpec] = []

    def parse_terms(self) -> Iterator[tuple[str, str | None, Variable | None]]:
        """Yield (sign, term function, variable) for each variable on the right-hand side.

        The variable is None for ".".
        """
        sign = self._accept_token("+", "-") or "+"
        while sign:
            token = self.tokens[-1]
            if token in ("0", "1") and token not in self.column_indices:
                if sign + token != "+1":
                    raise self._build_syntax_error(_INTERCEPT_HINT)
                self.tokens.pop()
            elif sign == "-" and (token == "." or self._is_call_to(*TERM_FUNCTIONS)):
                raise self._build_syntax_error("After a minus, write the name of a column.")
            elif self._accept_token("."):
                yield sign, None, None
            else:
                operands = [self._parse_operand()]
                if sign == "+" and self._accept_token(":", "*"):
                    operands.append(self._parse_operand())
                self._record_term(operands)
                for function, variables in operands:
                    for variable in variables:
                        yield sign, function, variable
            sign = self._accept_token("+", "-")
        if self.tokens[-1]:
            raise self._build_syntax_error("Join terms with + or -.")

    def parse_variable(self) -> Variable:
        """Consume a column name, optionally inside a transform."""
        if not self._is_call_to(*TRANSFORMS):
            source = self._parse_column_name()
            return Variable(source, source)
        transform = self._open_call()
        source = self._parse_column_name()
        self.expect_token(")")
        name = f"{transform}({source})"
        if name in self.column_indices:
            raise InputError(
                f"The table already has a column {quote_value(name)}. "
                "Put that name in backticks to use it, or rename the column."
            )
        return Variable(name, source, transform)

    def expect_token(self, token: str) -> None:
        """Consume `token`, or raise `InputError` if it is not next."""
        if not self._accept_token(token):
            raise self._build_syntax_error(f"Expected {token} here; a formula does no arithmetic.")

    def _parse_operand(self) -> _Operand:
        """Consume a variable, optionally inside one of the `TERM_FUNCTIONS`."""
        if not self._is_call_to(*TERM_FUNCTIONS):
            return _Operand(None, [self.parse_variable()])
        function = self._open_call()
        variables: list[Variable] = []
        while not variables or (function == "re" and self._accept_token("/")):
            if function in ("C", "re") and self._is_call_to(*TRANSFORMS):
                raise self._build_syntax_error(f"{function}() takes a column with no transform.")
            variables.append(self.parse_variable())
        self.expect_token(")")
        return _Operand(function, variables)

    def _record_term(self, operands: list[_Operand]) -> None:
        """Record the random effect or the interaction that `operands` form, if any."""
        groups: list[str] = []
        fixed_names: list[str] = []
        for function, variables in operands:
            names = groups if function == "re" else fixed_names
            names.extend(variable.name for variable in variables)
        if groups:
            self.random_effects.append(RandomEffectSpec(tuple(groups), *fixed_names))
        elif len(fixed_names) == 2:
            self.interactions.append((fixed_names[0], fixed_names[1]))

    def _parse_column_name(self) -> str:
        """Consume the name of an existing column, and return it without backticks."""
        token = self.tokens[-1]
        is_quoted = len(token) > 1 and token[0] == "`"
        if not is_quoted and (not token or token[0] in _OPERATOR_CHARACTERS or token == "."):
            raise self._build_syntax_error("Expected the name of a column.")
        if self.tokens[-2] == "(":
            raise self._build_syntax_error(
                f"A term is a column, perhaps inside one of {', '.join(TRANSFORMS)}, and on the "
                f"right of ~ perhaps then inside one of {', '.join(TERM_FUNCTIONS)}.",
                is_call=True,
            )
        name = token[1:-1].replace("``", "`") if is_quoted else token
        if name not in self.column_indices:
            self._check_backticks(name)
            require_column(name, self.columns, "named in the formula")
        self.tokens.pop()
        return name

    def _check_backticks(self, prefix: str) -> None:
        """Raise `InputError` if `prefix` starts an unquoted column name such as "fuel type"."""
        for name in self.columns:
            if (
                name.startswith(prefix)
                and len(_TOKEN_PATTERN.findall(name)) > 1
                and name in self.text
            ):
                raise InputError(f"Put the name {quote_value(name)} in backticks in the formula.")

    def _accept_token(self, *tokens: str) -> str:
        """Consume and return the next token if it is among `tokens`, or else return ""."""
        return self.tokens.pop() if self.tokens[-1] in tokens else ""

    def _is_call_to(self, *functions: str) -> bool:
        return self.tokens[-1] in functions and self.tokens[-2] == "("

    def _open_call(self) -> str:
        """Consume a function's name and opening parenthesis, and return the name."""
        function = self.tokens.pop()
        self.tokens.pop()
        return function

    def _build_syntax_error(self, hint: str, is_call: bool = False) -> InputError:
        """Return an error at the next token, with that token's own hint or else `hint`.

        A word has its own hint only if `is_call`, since it could otherwise be a column name.
        """
        token = self.tokens[-1]
        if is_call or not token[:1].isalpha():
            hint = _HINTS_BY_TOKEN.get(token, hint)
        location = quote_value(token) if token else "its end"
        return InputError(f"Cannot read the formula {quote_value(self.text)} at {location}. {hint}")
