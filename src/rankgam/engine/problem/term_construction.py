"""Construction of a main-effect term for each covariate of a table."""

from collections.abc import Set
from dataclasses import replace

import numpy as np

from rankgam.arrays import Floats
from rankgam.data.levels import MISSING_LEVEL
from rankgam.data.names import quote_value
from rankgam.data.schema import Column, Schema
from rankgam.design.rows.table import Table
from rankgam.design.terms import knots
from rankgam.design.terms.cyclic import build_cyclic_term
from rankgam.design.terms.factor import build_factor_term
from rankgam.design.terms.missing import ImputationNoise
from rankgam.design.terms.shift import (
    build_shift_terms,
    clip_distant_clusters,
    find_spanned_values,
)
from rankgam.design.terms.spline import SplineTerm, build_adaptive_terms, build_published_terms
from rankgam.design.terms.term import Term
from rankgam.errors import InputError
from rankgam.limits import MAX_CONTRASTS, MAX_MAGNITUDE


def build_terms(
    table: Table,
    weight_multiplier: float,
    interval_count: int,
    is_published: bool,
    grouping_columns: Set[int],
) -> dict[int, Term]:
    """Return a term, by id, for each covariate that varies and is not in `grouping_columns`.

    The table's weights are multiplied by `weight_multiplier`. A spline has `interval_count` knot
    intervals, unless the schema sets its knots. It spans all values if `is_published`. Otherwise it
    omits a few outlying ones, and the next ids belong to the shifts of its leverage clusters.
    """
    terms: list[Term] = []
    spline_inputs = []
    for column_index in table.covariate_indices:
        if column_index in grouping_columns:
            continue
        column = table.schema.columns[column_index]
        if column.kind == "factor":
            _check_level_count(column)
            weights = table.get_level_weights(column_index) * weight_multiplier
            lacks_dates = column.cycle is not None and MISSING_LEVEL in column.levels
            if len(weights) - lacks_dates > 1:
                build_term = _build_incomplete_weekday_term if lacks_dates else build_factor_term
                terms.append(build_term(column_index, weights))
            continue
        values, weights = table.compute_distinct_values(column_index)
        if not len(values):
            continue
        weights = weights * weight_multiplier
        knot_count = table.schema.knot_counts.get(column_index, interval_count - 1)
        quantile_levels = knots.build_uniform_quantiles(knot_count + 1)
        if column.period:
            cycle = build_cyclic_term(column_index, values, weights, quantile_levels, column.period)
            if cycle is not None:
                terms.append(cycle)
            continue
        if not is_published:
            span = find_spanned_values(values, weights)
            values, weights = values[span], weights[span]
        if values[-1] - values[0] > 1 / MAX_MAGNITUDE:
            spline_inputs.append((column_index, values, weights, quantile_levels))
    if is_published:
        terms += build_published_terms(spline_inputs)
    else:
        terms += map(clip_distant_clusters, build_adaptive_terms(spline_inputs))
    terms.sort(key=lambda term: term.columns)
    numbered: list[Term] = []
    for term in terms:
        parent = _apply_request(_allow_missing_values(term, table), table.schema)
        numbered.append(parent)
        if isinstance(parent, SplineTerm) and parent.has_linear and not is_published:
            numbered += build_shift_terms(parent, len(numbered) - 1)
    return dict(enumerate(numbered))


def _build_incomplete_weekday_term(column_index: int, weights: Floats) -> Term:
    """Return the factor term of a weekly cycle, whose last level is that of the missing dates.

    That level has the mean effect. Its shift belongs to the date's missingness indicator.
    """
    term = build_factor_term(column_index, weights[:-1])
    pieces = term.basis.to_prediction_basis().pieces * np.sqrt(weights.sum() / weights[:-1].sum())
    return replace(term, basis=term.basis.with_pieces(pieces))


def _allow_missing_values(term: Term, table: Table) -> Term:
    """Return `term` with a basis that covers missing values, if it is a spline that has any."""
    missing_fraction = table.get_missing_fraction(term.columns[0])
    if missing_fraction and isinstance(term, SplineTerm):
        return term.with_imputation_noise(ImputationNoise(missing_fraction))
    return term


def _check_level_count(column: Column) -> None:
    if len(column.levels) > MAX_CONTRASTS:
        raise InputError(
            f"Column {quote_value(column.name)} has {len(column.levels):,} levels; in an "
            f"interaction or with method='scad' the limit is {MAX_CONTRASTS:,}. "
            "Use random_effects, or merge levels."
        )


def _apply_request(term: Term, schema: Schema) -> Term:
    """Return `term` with the sign, fixed knots and components that `schema` requests for it."""
    column = schema.columns[term.columns[0]]
    has_fixed_knots = term.columns[0] in schema.knot_counts
    if isinstance(term, SplineTerm) and (column.sign or has_fixed_knots):
        term = replace(term, sign=column.sign, has_fixed_knots=has_fixed_knots)
    if column.request == "nonlinear" and term.penalised_component is None:
        raise InputError(
            f"Column {quote_value(column.name)} has two distinct values, too few for a smooth "
            "term. Name it in linear or force instead."
        )
    if column.request == "free":
        return term
    required = term.all_components if column.request == "nonlinear" else term.leading_components
    allowed = required if column.request == "linear" else term.all_components
    unpenalised_count = 0 if column.period else term.count_coefficients(term.leading_components)
    return replace(term, unpenalised_count=unpenalised_count).restrict_choices(required, allowed)
