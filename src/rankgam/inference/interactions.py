"""The conversion of an interaction to its stored form, with the region where it has data."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rankgam.arrays import Floats, Ints
from rankgam.design.rows.chunk import Chunk
from rankgam.design.rows.distribution import Distribution
from rankgam.design.terms.basis import Basis, FactorBasis, SplineBasis
from rankgam.design.terms.interaction import InteractionBasis
from rankgam.inference.effects import MIN_CONFIDENT_PROBABILITY
from rankgam.inference.final_fit import FreezeContext
from rankgam.results import InteractionEffect

# The number of grid points on each margin. An interaction with more basis functions than
# MAX_COARSE_GRID_BASIS_SIZE has more detail, and gets the fine grid.
COARSE_MARGIN_GRID_POINTS = 41
FINE_MARGIN_GRID_POINTS = 81
MAX_COARSE_GRID_BASIS_SIZE = 150
# Predictions of an interaction plus its main effects may exceed their range over the rows by this
# fraction of that range.
INTERACTION_RANGE_EXTENSION = 0.15
# A margin is represented by all its values if it has at most this many, or else by these quantiles.
MAX_REPRESENTATIVE_VALUES = 5
REPRESENTATIVE_QUANTILE_LEVELS = [0.1, 0.5, 0.9]
# A row supports the grid points within this fraction of the range, divided by n^(1/4).
SUPPORT_HALF_WIDTH = 0.22


class _MarginGrid(NamedTuple):
    """The grid `points` of one margin, and a few `representative_values` of its covariate.

    `row_points` is the index of each row's nearest point. `adjacency[i, j]` is 1 if a row at point
    i supports point j.
    """

    points: Floats
    row_points: Ints
    representative_values: Floats
    adjacency: Floats


def freeze_interaction(context: FreezeContext, term_id: int) -> InteractionEffect:
    """Return the interaction `term_id`, centred and in the response's units."""
    fit, sample, means = context.fit, context.rows.sample, context.column_means
    term_set, p_value = context.outcome.problem.term_set, context.final.term_tests[term_id].p_effect
    predictor = replace(
        fit.predictor, coefficients=context.units.scale * fit.predictor.coefficients
    )
    term, basis = term_set.interactions[term_id], predictor.design.interactions[term_id]
    spans = predictor.design.spans

    def compute_centred_values(effect_id: int) -> Floats:
        mean = means[spans[effect_id]].dot(predictor.get_term_coefficients(effect_id))
        return predictor.extract_term(effect_id).compute_values(sample) - mean  # type: ignore[no-any-return]

    values = compute_centred_values(term_id)
    main_ids = [j for k in term.parents for j in (k, *term_set.find_shift_ids(k, spans))]
    joint_values = sum(map(compute_centred_values, main_ids), values)[sample.weights > 0]
    extension = INTERACTION_RANGE_EXTENSION * float(np.ptp(joint_values))
    first, second = _build_margin_grids(basis, sample)
    first_margin, second_margin = (
        margin.to_prediction_basis() if isinstance(margin, FactorBasis) else margin
        for margin in basis.margins
    )
    centred_basis = basis.subtract_constants(means[spans[term_id]])
    absence_probability = context.outcome.probabilities.get(term_id, {}).get(frozenset(), 0.0)
    return InteractionEffect(
        term=replace(centred_basis, parents=term.columns, margins=(first_margin, second_margin)),
        coefficients=predictor.get_term_coefficients(term_id),
        form=term.get_form_name(fit.structure[term_id]),
        edf=round(float(context.final.coefficient_edf[spans[term_id]].sum()), 6),
        effect_size=float(np.average(values**2, weights=sample.weights)) ** 0.5,
        p_value=p_value,
        borderline=absence_probability > 1 - MIN_CONFIDENT_PROBABILITY,
        grids=(first.points, second.points),
        support=_compute_support(first, second),
        usual=(first.representative_values, second.representative_values),
        bounds=(float(joint_values.min()) - extension, float(joint_values.max()) + extension),
    )


def _compute_support(first: _MarginGrid, second: _MarginGrid) -> Floats:
    """Return a matrix over both grids that is 1 where some row is near, and 0 elsewhere."""
    occupancy = np.zeros((len(first.points), len(second.points)))
    occupancy[first.row_points, second.row_points] = 1
    return 1.0 * (first.adjacency.dot(occupancy).dot(second.adjacency) > 0)  # type: ignore[no-any-return]


def _build_margin_grids(basis: InteractionBasis, sample: Chunk) -> list[_MarginGrid]:
    """Return the grids of both margins, from the rows in which both covariates are observed."""
    complete_weights = np.minimum(*map(sample.get_observed_weights, basis.parents))
    complete = sample.take_rows(complete_weights.nonzero()[0])
    if not len(complete):  # they are never observed together, so use the imputed values
        complete = sample
    is_fine = basis.size > MAX_COARSE_GRID_BASIS_SIZE
    max_points = FINE_MARGIN_GRID_POINTS if is_fine else COARSE_MARGIN_GRID_POINTS
    return [
        _build_margin_grid(margin, complete.positions[term_id], complete.weights, max_points)
        for margin, term_id in zip(basis.margins, basis.parents, strict=True)
    ]


def _build_margin_grid(
    margin: Basis, positions: Floats, weights: Floats, max_points: int
) -> _MarginGrid:
    """Return the grid of `margin` for rows with `positions` and `weights`.

    A factor's grid is its levels. A spline's is its knots if all rows lie at those, the integers if
    all values are integers, and otherwise, or if those are too many, `max_points` even steps.
    """
    if not isinstance(margin, SplineBasis):
        levels = np.arange(margin.interval_count, dtype=float)
        return _MarginGrid(levels, positions.astype(np.intp), levels, np.eye(len(levels)))
    lower, upper = margin.edges[[0, -1]]
    values = np.clip(margin.to_values(positions), lower, upper)
    is_integer = np.abs(values - values.round()).max() < 1e-3 and upper - lower >= 1
    if (np.abs(positions - positions.round()) < 1e-4).all() and len(margin.edges) <= max_points:
        points = margin.edges
    elif is_integer and upper - lower < max_points:
        points = np.arange(round(lower), round(upper) + 1.0)
    else:
        points = np.linspace(lower, upper, max_points)

    representative_values, min_half_width = points, 0
    if len(points) > MAX_REPRESENTATIVE_VALUES:
        distribution = Distribution.from_unsorted(values, weights)
        quantiles = distribution.compute_quantiles(REPRESENTATIVE_QUANTILE_LEVELS)
        decimals = 0 if is_integer else 2 - int(np.floor(np.log10(upper - lower)))
        rounded = np.unique(np.clip(quantiles.round(decimals), lower, upper))
        representative_values = rounded if len(rounded) > 1 else np.array([lower, upper])
        min_half_width = 1
    half_width = max(round(SUPPORT_HALF_WIDTH * len(points) / len(values) ** 0.25), min_half_width)
    indices = np.arange(len(points))
    adjacency = 1.0 * (np.abs(indices[:, None] - indices) <= half_width)
    row_points = ((points[1:] + points[:-1]) / 2).searchsorted(values)
    return _MarginGrid(points, row_points, representative_values, adjacency)
