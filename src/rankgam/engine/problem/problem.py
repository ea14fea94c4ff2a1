"""The data of a fit: encoded rows and candidate terms."""

import math
from collections.abc import Callable, Set
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from rankgam.data.names import quote_value
from rankgam.data.schema import Schema
from rankgam.design.rows.chunk import Chunk
from rankgam.design.rows.design import Design
from rankgam.design.rows.encoding import Encoder
from rankgam.design.rows.leverage_screen import exclude_high_leverage_rows
from rankgam.design.rows.sums import Rows
from rankgam.design.rows.table import Table
from rankgam.design.terms.basis import MAX_TAIL_OFFSET
from rankgam.design.terms.knots import OUTLYING_GAP_FRACTION
from rankgam.design.terms.spline import SplineTerm
from rankgam.engine.problem.aliasing import find_aliased_terms, find_undersampled_combinations
from rankgam.engine.problem.dependence_candidates import (
    NO_DEPENDENCE_CANDIDATES,
    DependenceCandidates,
)
from rankgam.engine.problem.term_construction import build_terms
from rankgam.engine.problem.term_set import TermSet
from rankgam.engine.problem.units import ResponseUnits
from rankgam.errors import InputError
from rankgam.limits import MAX_COEFFICIENTS, MAX_INTERACTION_CELLS

MIN_CLUSTER_COUNT = 3  # fewer clusters give no usable cluster-robust standard error


@dataclass(frozen=True, eq=False)
class Problem:
    """The encoded `rows` and the candidate terms that a method fits.

    `tie_width` is the minimum smoothing width of the rank scores. `aliased_columns` maps each
    column that has no term to the columns that determine it, if any. `is_heteroscedastic` says
    that the error scale is known to vary. `censored_fractions` of the rows lie beyond the lower and
    upper `censoring_limits`, which are in the units of the fit.
    """

    rows: Rows
    term_set: TermSet
    tie_width: float
    aliased_columns: dict[int, list[int]]
    is_heteroscedastic: bool = False
    censored_fractions: tuple[float, float] = (0.0, 0.0)
    censoring_limits: tuple[float, ...] = ()

    @property
    def is_censored(self) -> bool:
        return any(self.censored_fractions)

    def map_chunks(self, function: Callable[[Chunk], Chunk]) -> Problem:
        """Return the problem with `function` applied to every chunk of its rows."""
        return replace(self, rows=self.rows.map_chunks(function))

    def exclude_screened_rows(self, term_ids: Set[int]) -> Problem:
        """Return the problem with zero weight for the rows of high leverage in `term_ids`."""
        exclude = partial(exclude_high_leverage_rows, term_ids=term_ids)
        return self.map_chunks(exclude) if term_ids else self

    def to_pilot(self) -> Problem:
        """Return the problem on a pilot sample of its rows, or itself if they are already few."""
        rows = self.rows.build_pilot()
        return self if rows is self.rows else replace(self, rows=rows)

    def with_refined_terms(self, term_set: TermSet) -> Problem:
        """Return the problem for `term_set`, which has the same terms, some with new knots.

        The rows are re-encoded in place, so this problem must not be used afterwards.
        """
        changes = {
            term_id: (old.basis, new.basis)
            for term_id, new in term_set.terms.items()
            if (old := self.term_set.terms[term_id]) is not new
            and isinstance(old, SplineTerm)
            and isinstance(new, SplineTerm)
        }
        rows = self.rows.reencode_terms(changes, term_set.full_design) if changes else self.rows
        return replace(self, rows=rows, term_set=term_set)


def build_problem(
    table: Table,
    units: ResponseUnits,
    interval_count: int,
    is_published: bool,
    dependence_candidates: DependenceCandidates = NO_DEPENDENCE_CANDIDATES,
) -> Problem:
    """Build the terms of `table`, encode its rows, and drop the aliased terms.

    Splines have `interval_count` knot intervals. `is_published` selects the bases of the published
    estimator. Raises `InputError` if there are too few clusters, or the forced terms are too large.
    """
    _check_cluster_count(table)
    terms = build_terms(
        table,
        units.weight_multiplier,
        interval_count,
        is_published,
        dependence_candidates.grouping_columns,
    )
    columns = tuple(term.columns[0] for term in terms.values())  # indexed by term id
    max_tail_offset = MAX_TAIL_OFFSET if is_published else OUTLYING_GAP_FRACTION / 2
    encoder = Encoder(
        columns,
        tuple(term.basis for term in terms.values()),
        units.link,
        units.centre,
        units.scale,
        units.weight_multiplier,
        table.schema.weight_type,
        np.array([MAX_TAIL_OFFSET if term.parents else max_tail_offset for term in terms.values()]),
        table.get_cluster_hashes(),
        keeps_raw_columns=dependence_candidates != NO_DEPENDENCE_CANDIDATES,
    )
    term_set = TermSet(terms, units.row_count, table.estimate_distinct_rows())
    audit_sample = partial(find_undersampled_combinations, initial_terms=term_set)
    rows = table.encode_rows(encoder, term_set.full_design, audit_sample)

    columns_without_term = {*table.covariate_indices} - {*columns}
    aliased_columns: dict[int, list[int]] = {column: [] for column in columns_without_term}
    aliases = find_aliased_terms(rows, term_set.main_effects)
    for term_id, determining_ids in aliases.items():
        aliased_columns[columns[term_id]] = [columns[other_id] for other_id in determining_ids]
    if aliases:
        terms = {
            k: term for k, term in terms.items() if aliases.keys().isdisjoint({k, *term.parents})
        }
        term_set = replace(term_set, terms=terms)

    required_ids = [term_id for term_id, term in terms.items() if term.required_components]
    if required_ids:
        requests = {k: table.schema.columns[columns[k]].request for k in required_ids}
        forced_ids = tuple(k for k, request in requests.items() if request != "interaction")
        term_set = replace(term_set, forced_ids=() if is_published else forced_ids)
        check_design_size(term_set.build_full_design(required_ids))
    _check_forced_parameter_count(term_set, is_published)
    return Problem(
        rows,
        term_set,
        units.tie_width,
        aliased_columns,
        censored_fractions=units.link.censored_fractions,
        censoring_limits=tuple(units.get_censoring_limits()),
    )


def find_forced_interactions(schema: Schema, problem: Problem) -> list[tuple[int, int]]:
    """Return the ids of the two parent terms of each interaction that `schema` forces.

    Raises `InputError` if a parent has no term in `problem`, or an interaction is too large.
    """
    terms = problem.term_set.main_effects.terms
    term_ids = {term.columns[0]: term_id for term_id, term in terms.items()}
    interactions = []
    for columns in schema.forced_interactions:
        names = [quote_value(schema.columns[column].name) for column in columns]
        subject = f"The interaction of {names[0]} and {names[1]}"
        for column, name in zip(columns, names, strict=True):
            if column not in term_ids:
                raise InputError(
                    f"{subject} cannot be fitted: {name} is constant, is determined by other "
                    "columns, is a random effect, or is text that differs on every row. "
                    "Leave it out."
                )
        parents = term_ids[columns[0]], term_ids[columns[1]]
        cell_count = math.prod(terms[term_id].basis.interval_count for term_id in parents)
        if cell_count > MAX_INTERACTION_CELLS:
            raise InputError(
                f"{subject} has {cell_count:,} cells; the limit is {MAX_INTERACTION_CELLS:,}. "
                "Merge rare levels."
            )
        interactions.append(parents)
    return interactions


def check_design_size(design: Design) -> None:
    """Raise `InputError` if `design` has more than `MAX_COEFFICIENTS` columns."""
    if design.size > MAX_COEFFICIENTS:
        raise InputError(
            f"The model would need {design.size:,} coefficients at once; the limit is "
            f"{MAX_COEFFICIENTS:,}. Leave columns out, or name factors in random_effects."
        )


def _check_cluster_count(table: Table) -> None:
    if table.schema.cluster is None:
        return
    cluster_count = len(table.statistics.cluster_hashes)
    if cluster_count < MIN_CLUSTER_COUNT:
        raise InputError(
            f"Column {quote_value(table.schema.cluster)} marks {cluster_count} clusters, "
            "too few for a standard error. Use it as a factor instead."
        )


def _check_forced_parameter_count(term_set: TermSet, is_published: bool) -> None:
    """Raise `InputError` unless there are more rows than unpenalised parameters.

    The default method penalises a forced smooth component, so only its linear component counts.
    """
    unpenalised = {}
    for term_id, term in term_set.terms.items():
        required = term.required_components
        unpenalised[term_id] = required if is_published else required & term.leading_components
    parameter_count = 1 + term_set.count_coefficients(unpenalised)
    if parameter_count >= term_set.row_count:
        raise InputError(
            f"The terms that must be in the model have {parameter_count} parameters, and the "
            f"table has {term_set.row_count:.0f} rows. Name fewer in linear, nonlinear and force."
        )
