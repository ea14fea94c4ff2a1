"""The stored form of leverage clusters, whose shifts become part of their column's effect."""

from dataclasses import replace

import numpy as np

from rankgam.design.terms.basis import SplineBasis
from rankgam.design.terms.shift import concatenate_shifts, exclude_clusters
from rankgam.design.terms.spline import SplineTerm
from rankgam.inference.final_fit import FreezeContext
from rankgam.results import Effect


def add_shifts(effect: Effect, context: FreezeContext, term_id: int) -> Effect:
    """Return the `effect` of the term `term_id` with its selected shifts appended to its basis.

    The shifts' ids follow `term_id`, so the order of the coefficients does not change. The extent
    becomes that of the rows without a shift.
    """
    term_set, predictor = context.outcome.problem.term_set, context.fit.predictor
    if not (shift_ids := term_set.find_shift_ids(term_id, context.fit.forms)):
        return effect
    part, term, spans = effect.part, term_set.terms[term_id], predictor.design.spans
    assert part is not None
    assert isinstance(part.term, SplineBasis)
    assert isinstance(term, SplineTerm)
    assert effect.extent is not None
    shifts = [term_set.shifts[shift_id] for shift_id in shift_ids]
    indices = [spans[shift_id].start for shift_id in shift_ids]
    means = np.append(np.zeros(part.term.size), context.column_means[indices])
    basis = concatenate_shifts(term, part.term, shifts).subtract_constants(means)
    coefficients = np.append(
        part.coefficients, context.units.scale * predictor.coefficients[indices]
    )

    root_weights = np.sqrt(term.spec.weights / term.spec.weights.sum())[:, None]
    design = root_weights * basis.evaluate(basis.to_positions(term.spec.values))
    # Concurvity is a fraction of the effect that is left after regression on its own shifts.
    unshifted = design[:, : part.term.size].dot(part.coefficients)
    regressors = np.hstack([root_weights, design[:, part.term.size :]])
    remainder = unshifted - regressors.dot(np.linalg.lstsq(regressors, unshifted)[0])
    variance_ratio = unshifted.dot(unshifted) / max(remainder.dot(remainder), 1e-300)
    return replace(
        effect,
        part=replace(part, term=basis, coefficients=coefficients),
        extent=exclude_clusters(effect.extent, shifts),
        edf=round(effect.edf + float(context.final.coefficient_edf[indices].sum()), 6),
        effect_size=float(np.linalg.norm(design.dot(coefficients))),
        concurvity=max(1 - (1 - (effect.concurvity or 0)) * float(variance_ratio), 0.0),
    )


def list_leverage_clusters(context: FreezeContext) -> tuple[tuple[str, float, float, float], ...]:
    """Return `Facts.groups_apart`: the clusters that have a shift, or shape a smooth effect."""
    structure = context.fit.structure
    clusters = (
        (context.get_term_column(term_id).name, *shift.cluster[:3])
        for term_id, shift in context.outcome.problem.term_set.shifts.items()
        if term_id in structure or "curve" in structure.get(shift.parent_id, ())
    )
    return tuple(dict.fromkeys(clusters))
