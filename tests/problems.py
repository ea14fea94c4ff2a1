"""Construction of a `Problem` from a data frame, for tests of the engine's internals."""

import numpy as np

from rankgam.design.rows.chunk import Chunk
from rankgam.design.rows.design import Design
from rankgam.design.rows.partitions import LocalRunner
from rankgam.design.terms import knots
from rankgam.design.terms.basis import MAX_TAIL_OFFSET
from rankgam.design.terms.factor import build_factor_term
from rankgam.design.terms.spline import build_adaptive_terms
from rankgam.engine.problem.problem import build_problem
from rankgam.engine.problem.units import ResponseUnits
from rankgam.estimate import build_table_in_memory
from rankgam.options import Options


def build_test_problem(frame, interval_count=8, **options):
    """Return the problem for response "y" of `frame`, with `interval_count` knot intervals."""
    table = build_table_in_memory(
        frame, Options.from_arguments("y", options), LocalRunner(), lambda: None
    )
    return build_problem(table, ResponseUnits.from_table(table), interval_count, is_published=False)


def build_spline_term(x, weights, build_terms=build_adaptive_terms):
    values, value_weights = knots.find_distinct_values(x, weights)
    (term,) = build_terms([(0, values, value_weights, knots.build_uniform_quantiles(7))])
    return term


def build_small_design(rng, n=120):
    """Return the design, chunk and terms for a skewed, a factor and a discrete column."""
    weights, codes = rng.uniform(0.5, 2, n), rng.permutation(np.arange(n) % 4)
    columns = [rng.lognormal(size=n), codes.astype(float), rng.integers(0, 5, n).astype(float)]
    terms = [
        build_spline_term(columns[0], weights),
        build_factor_term(1, np.bincount(codes, weights)),
        build_spline_term(columns[2], weights),
    ]
    positions = np.array(
        [term.basis.to_positions(x) for term, x in zip(terms, columns, strict=True)]
    )
    chunk = Chunk(
        positions, np.full(3, MAX_TAIL_OFFSET), rng.standard_normal(n), weights, range(n), {}
    )
    return Design({j: term.basis for j, term in enumerate(terms)}), chunk, terms
