"""The `Schema`, which records the columns that a model uses, their kinds and their roles."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from rankgam.arrays import Floats
from rankgam.data.columns import ColumnKind, get_label_codes, infer_column_kind, to_float_array
from rankgam.data.cycles import (
    CYCLE_PERIODS,
    are_decimal_years,
    compute_phases,
    compute_weekdays,
    find_candidate_cycles,
)
from rankgam.data.dates import get_time_zone, to_local_days
from rankgam.data.formula import Variable, apply_transform, parse_formula
from rankgam.data.names import quote_value, require_column
from rankgam.data.requests import (
    TermRequest,
    resolve_covariates,
    resolve_fixed_groupings,
    resolve_groupings,
    resolve_interactions,
    resolve_knot_counts,
    resolve_random_effects,
    resolve_shape_constraints,
    resolve_term_requests,
    resolve_variable_names,
)
from rankgam.errors import InputError
from rankgam.limits import MAX_MAGNITUDE
from rankgam.options import Options

TIME_COLUMN_INDEX = -2  # the column index of `Schema.external_time_column`


@dataclass(frozen=True)
class Column:
    """A covariate, with its kind and the user's constraints on its term.

    `levels` holds a factor's labels, and is empty until all rows have been read. `period` is the
    period of a cyclic effect. `sign` is 1 for an increasing effect, -1 for a decreasing one, and
    otherwise 0.

    Each cycle of a date is a column too, placed after all others. Its transform names the cycle.
    """

    variable: Variable
    kind: ColumnKind
    request: TermRequest = "free"
    levels: tuple[str, ...] = ()
    period: float | None = None
    sign: int = 0

    @property
    def cycle(self) -> str | None:
        """The name of the cycle ("year", "week" or "day"), if the column is a date's cycle."""
        return self.variable.transform if self.variable.transform in CYCLE_PERIODS else None

    @property
    def name(self) -> str:
        return self.variable.name


@dataclass(frozen=True)
class Schema:
    """The formula and the options, resolved against a table. Indices refer to `columns`.

    Attributes
    ----------
    weights, cluster
        The names of those columns in the table.
    forced_interactions
        The two column indices of each interaction that the user named.
    declared_factors
        The indices of the columns named in `categorical` or C().
    random_effects
        The indices of each grouping's columns, mapped to the indices of its random slopes.
    fixed_columns
        The indices of the columns of those groupings that also have a forced term of their own.
    time_columns
        The indices of the columns that may order autocorrelated rows. `TIME_COLUMN_INDEX` stands
        for `external_time_column`, which is not a covariate.
    should_detect_time
        Whether any column that enumerates the rows is also a candidate time index.
    knot_counts
        The interior knot counts that the user fixed, by column index.
    keeps_missing
        Whether rows with a missing covariate are fitted.
    """

    response: Variable
    columns: tuple[Column, ...]
    weights: str | None
    cluster: str | None
    weight_type: str
    forced_interactions: tuple[tuple[int, int], ...]
    declared_factors: frozenset[int]
    random_effects: dict[tuple[int, ...], tuple[int, ...]]
    fixed_columns: frozenset[int]
    time_columns: tuple[int, ...]
    external_time_column: Column | None
    should_detect_time: bool
    knot_counts: dict[int, int]
    keeps_missing: bool

    def get_column(self, column_index: int) -> Column:
        """Return the column at `column_index`, which may be `TIME_COLUMN_INDEX`."""
        if column_index == TIME_COLUMN_INDEX and self.external_time_column:
            return self.external_time_column
        return self.columns[column_index]

    def get_source_names(self) -> list[str]:
        """Return the names of the table's columns that a fit reads, without duplicates."""
        names = [self.response.source]
        names += [column.variable.source for column in self.columns if column.kind != "ignored"]
        names += [name for name in (self.weights, self.cluster) if name is not None]
        if self.external_time_column:
            names.append(self.external_time_column.name)
        return list(dict.fromkeys(names))


def infer_schema(frame: pd.DataFrame, options: Options) -> Schema:
    """Resolve the formula and `options` against `frame`, and infer the kind of each covariate."""
    names = frame.columns.tolist()
    formula = parse_formula(options.response, names)
    _check_column_roles(formula.response.source, options, names)
    if len(frame) == 0:
        raise InputError("The table has no rows. Check its file, or the filter that made it.")
    _check_numeric_response(frame[formula.response.source], formula.response.source)
    random_effects = resolve_random_effects(formula, options, names)
    variables = resolve_covariates(formula, options, random_effects, names)
    if not variables:
        raise InputError(
            "There is no covariate to fit. Give at least one column beside the response."
        )

    requests = resolve_term_requests(formula, options, random_effects, variables, names)
    categorical = formula.categorical + options.categorical
    declared_factors = resolve_variable_names("categorical", categorical, variables, names)
    fixed_groupings = resolve_fixed_groupings(formula, options, random_effects)
    factor_names = declared_factors | fixed_groupings
    factor_names |= {name for name in requests if requests[name] == "random"}
    if options.cluster is not None and requests.get(options.cluster) not in ("linear", "nonlinear"):
        factor_names.add(options.cluster)
    columns = _build_columns(frame, variables, factor_names, requests)
    constraints = resolve_shape_constraints(options, variables, names)
    columns = [
        _apply_shape_constraint(column, *constraints.get(column.name, (None, 0)))
        for column in columns
    ]

    knot_counts = resolve_knot_counts(options, variables, names)
    cycle_columns = list(_build_cycle_columns(frame, columns)) if options.method == "auto" else []
    forced_interactions = resolve_interactions(formula, options, variables, names)
    groupings = resolve_groupings(random_effects, variables, names)
    time_columns, external_time_column = _find_time_columns(frame, columns, options)
    indices = {variable.name: index for index, variable in enumerate(variables)}
    return Schema(
        response=formula.response,
        columns=(*columns, *cycle_columns),
        weights=options.weights,
        cluster=options.cluster,
        weight_type=options.weight_type,
        forced_interactions=forced_interactions,
        declared_factors=frozenset(indices[name] for name in declared_factors),
        random_effects=groupings,
        fixed_columns=frozenset(indices[name] for name in fixed_groupings),
        time_columns=time_columns,
        external_time_column=external_time_column,
        should_detect_time=options.time is True and options.cluster is None,
        knot_counts={indices[name]: count for name, count in knot_counts.items()},
        keeps_missing=options.missing == "keep",
    )


def read_factor_values(frame: pd.DataFrame, column: Column) -> pd.Series:
    """Return the values of the factor `column`: its source, or the weekdays of a weekly cycle."""
    series = frame[column.variable.source]
    if column.cycle is None:
        return series
    days = _read_local_days(series, column.variable.source, column.variable.zone)
    return compute_weekdays(days, series.index)


def read_numeric_values(
    series: pd.Series, variable: Variable, kind: ColumnKind = "number"
) -> tuple[Floats, bool]:
    """Return the values of `variable` from its source `series`, and whether any is missing.

    Raise `InputError` if a value is infinite, or exceeds `MAX_MAGNITUDE` in absolute value.
    """
    if variable.transform not in CYCLE_PERIODS:
        values = apply_transform(variable, to_float_array(series, variable.source, kind))
    elif series.dtype.kind in "fiu":  # the month of a decimal year
        values = 1 + (12 * to_float_array(series, variable.source, kind)).round(1) % 12
    else:
        days = _read_local_days(series, variable.source, variable.zone)
        values = compute_phases(variable.transform, days)
    with np.errstate(over="ignore"):
        if values.dot(values) <= MAX_MAGNITUDE**2:  # one pass rules out NaN and large values
            return values, False
    if (is_too_large := np.abs(values) > MAX_MAGNITUDE).any():
        row = int(is_too_large.argmax())
        problem = "is infinite" if np.isinf(values[row]) else f"is beyond {MAX_MAGNITUDE:g}"
        raise InputError(
            f"Column {quote_value(variable.name)} has {values[row]} in row {series.index[row]}, "
            f"which {problem}. Correct the value, or make it missing."
        )
    return values, bool(np.isnan(values).any())


def _read_local_days(series: pd.Series, name: str, zone: str | None) -> Floats:
    return to_local_days(to_float_array(series, name, "date"), zone)


def _check_column_roles(response: str, options: Options, column_names: list[str]) -> None:
    """Check that the weights, cluster, time and excluded columns exist, and are not `response`."""
    roles = {"weights": options.weights, "cluster": options.cluster, "time": options.time}
    for role, name in roles.items():
        if isinstance(name, str):
            require_column(name, column_names, role)
    for name in options.exclude:
        require_column(name, column_names, "exclude")
    if response in (*options.exclude, *roles.values()):
        raise InputError(
            f"Column {quote_value(response)} is the response. It cannot also be "
            "excluded, the weights, the cluster or the time."
        )


def _check_numeric_response(series: pd.Series, name: str) -> None:
    """Raise `InputError` unless `series` holds numbers, booleans or labels with numeric codes."""
    if series.dtype.kind == "b" or get_label_codes(series):
        return
    kind = infer_column_kind(series, name)
    if kind != "number":
        example = next(iter(series.dropna()), "")
        raise InputError(
            f"The response {quote_value(name)} holds {'dates' if kind == 'date' else 'text'}, such "
            f"as {quote_value(example)}. Choose a numeric response, or convert this one to numbers."
        )


def _build_columns(
    frame: pd.DataFrame,
    variables: list[Variable],
    factor_names: set[str],
    requests: dict[str, TermRequest],
) -> list[Column]:
    """Return a column for each of `variables`. Its kind is inferred unless in `factor_names`."""
    dtypes = dict(zip(frame.columns.tolist(), frame.dtypes.tolist(), strict=True))
    columns = []
    for variable in variables:
        kind: ColumnKind
        if variable.name in factor_names:
            kind = "factor"
        elif dtypes[variable.source].kind == "f":  # avoids building a series for each column
            kind = "number"
        else:
            kind = infer_column_kind(frame[variable.source], variable.source)
        column = Column(variable, kind, requests.get(variable.name, "free"))
        _check_column_kind(column)
        columns.append(column)
    return columns


def _check_column_kind(column: Column) -> None:
    """Raise `InputError` if the kind of `column` conflicts with its transform or its request."""
    source = quote_value(column.variable.source)
    if column.variable.transform is not None and column.kind != "number":
        raise InputError(
            f"{column.name} needs numbers, but column {source} is not numeric. "
            "Remove the transform."
        )
    if column.kind == "factor" and column.request == "nonlinear":
        raise InputError(
            f"Column {source} is a factor, which has no smooth component. Name it in force instead."
        )
    if column.kind == "ignored" and column.request != "free":
        raise InputError(
            f"Column {source} has a different text on nearly every row, so it cannot be in the "
            "model. Leave it out, or name it in categorical."
        )


def _apply_shape_constraint(column: Column, period: float | None, sign: int) -> Column:
    """Return `column` with `period` and `sign`.

    A time of day has a period of 24 hours by default, unless it is linear or monotone.
    """
    if (period or sign) and column.kind in ("factor", "ignored"):
        raise InputError(
            f"Column {quote_value(column.name)} holds labels, and cannot be cyclic or monotone. "
            "Give it as numbers, and leave it out of categorical."
        )
    is_monotone = bool(sign) or column.request == "linear"
    if period and is_monotone:
        raise InputError(
            f"Column {quote_value(column.name)} is cyclic, and cannot also be linear or monotone. "
            "Choose one."
        )
    if column.kind == "clock" and not is_monotone:
        period = period or CYCLE_PERIODS["day"]
    return replace(column, period=period, sign=sign)


def _build_cycle_columns(frame: pd.DataFrame, columns: list[Column]) -> Iterator[Column]:
    """Yield the candidate cycles of each date or decimal year whose shape is unconstrained."""
    for column in columns:
        if column.period or column.sign or column.request == "linear" or column.variable.transform:
            continue
        series = frame[column.name]
        zone = get_time_zone(series)
        if column.kind == "date":
            cycles = find_candidate_cycles(_read_local_days(series, column.name, zone))
        elif series.dtype == np.float64 and are_decimal_years(series.to_numpy()):
            cycles = ["year"]
        else:
            continue
        for cycle in cycles:
            name = f"{column.name} ({cycle})"
            if name not in frame.columns:
                period = CYCLE_PERIODS[cycle]
                variable = Variable(name, column.name, cycle, zone)
                yield Column(variable, "number" if period else "factor", period=period)


def _find_time_columns(
    frame: pd.DataFrame, columns: list[Column], options: Options
) -> tuple[tuple[int, ...], Column | None]:
    """Return the `time_columns` and the `external_time_column` of the schema.

    The time index is the column that `options.time` names. By default the candidates are the date
    covariates, or else the first datetime column of `frame` that is not excluded. A clustered fit
    has no default, because its covariance already allows for any dependence within clusters.
    """
    if isinstance(name := options.time, str):
        for index, column in enumerate(columns):
            if column.name == name and column.kind in ("number", "date") and not column.period:
                return (index,), None
        kind: ColumnKind = "date" if infer_column_kind(frame[name], name) == "date" else "number"
        return (TIME_COLUMN_INDEX,), Column(Variable(name, name), kind)
    if not options.time or options.cluster is not None:
        return (), None
    date_indices = tuple(index for index, column in enumerate(columns) if column.kind == "date")
    if date_indices:
        return date_indices, None
    for source, dtype in zip(frame.columns, frame.dtypes.tolist(), strict=True):
        if dtype.kind == "M" and source not in options.exclude:
            return (TIME_COLUMN_INDEX,), Column(Variable(source, source), "date")
    return (), None
