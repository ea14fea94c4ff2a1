"""The prior variance of effects beyond the range of the data.

A smooth's penalty is the precision of a Gaussian process, which goes on beyond the last knot, while
the fitted curve continues along its chord over the last length L. At the distance `t L` beyond the
end, their difference has the variance `D (t^2 + t^p) / 2`. D is the prior variance of the second
difference with step L. p is 3 for an integrated Wiener process (the curvature penalty), and 1 for a
Wiener process (the rough penalty). The third-derivative penalty includes a curvature penalty, which
dominates at long distances.

A series can hide a trend in its time that still matters at a long horizon. So that column's dropped
line or smooth keeps the prior of a weak effect, the narrow slab, in its first function.
All covariances here are relative to the error variance.
"""

import math
from collections.abc import Iterator

import numpy as np

from rankgam.arrays import Floats
from rankgam.design.rows.design import Design
from rankgam.design.terms.bsplines import TAIL_CHORD_FRACTION
from rankgam.design.terms.spline import CURVATURE_PENALTY, ROUGH_PENALTY, SplineTerm
from rankgam.design.terms.term import ABSENT_FORM, TermForm
from rankgam.engine.prior import NARROW_SLAB_VARIANCE
from rankgam.inference.final_fit import FreezeContext
from rankgam.results import Effect, Facts, TailVariance

SECOND_DIFFERENCE = np.array([1.0, -2.0, 1.0])


def freeze_tail_variances(
    context: FreezeContext, effects: tuple[Effect, ...], facts: Facts
) -> Iterator[TailVariance]:
    """Yield a `TailVariance` for each non-cyclic number that is smooth, interacts or is a time."""
    fit, term_set = context.fit, context.outcome.problem.term_set
    error_variance = (context.units.scale * fit.ranking.tau) ** 2
    parent_ids = {k for term in term_set.interactions.values() for k in term.parents}
    time_names = {series.time for series in facts.series}
    for term_id, term in term_set.main_effects.terms.items():
        effect, form = effects[term.columns[0]], fit.forms.get(term_id, ABSENT_FORM)
        if not isinstance(term, SplineTerm) or effect.extent is None:
            continue
        if form.penalty_kind >= 0:
            covariance = _compute_smooth_covariance(term, form.penalty_kind, form.log_lambda)
        elif effect.column.name in time_names:
            covariance = _compute_dropped_covariance(context, term_id, term, form)
        elif term_id in parent_ids:
            covariance = np.zeros((term.basis.size, term.basis.size))
        else:
            continue
        length = TAIL_CHORD_FRACTION * float(np.ptp(term.basis.edges))
        lower, upper = (
            error_variance * _compute_departure_variance(term, covariance, end, step)
            for end, step in zip(term.basis.edges[[0, -1]], (length, -length), strict=True)
        )
        observed = list(effect.extent)
        for name, low, high, _ in facts.groups_apart:
            observed += [low, high] * (name == effect.column.name)
        is_rough = form.penalty_kind == ROUGH_PENALTY
        ends = min(observed), max(observed)
        yield TailVariance(term.columns[0], ends, length, (lower, upper), 1 if is_rough else 3)


def _compute_smooth_covariance(term: SplineTerm, penalty_kind: int, log_lambda: float) -> Floats:
    """Return the prior covariance of all of `term`'s coefficients, with 0 for the line."""
    smooth, covariance = term.penalised_component, np.zeros((term.basis.size, term.basis.size))
    assert smooth is not None
    inverse = np.linalg.inv(smooth.penalties[penalty_kind])
    covariance[smooth.span, smooth.span] = math.exp(-log_lambda) * inverse
    return covariance


def _compute_dropped_covariance(
    context: FreezeContext, term_id: int, term: SplineTerm, form: TermForm
) -> Floats:
    """Return the prior covariance of the components that `term` may have and `form` lacks."""
    design = Design({term_id: term.basis.select_functions(np.arange(min(term.basis.size, 2)))})
    gram = context.fit.get_projection(context.outcome.problem.rows).compute_gram(design)
    variances = NARROW_SLAB_VARIANCE * np.linalg.inv(gram).diagonal()
    covariance: Floats = np.zeros((term.basis.size, term.basis.size))
    if "curve" in term.allowed_components - form.components:
        covariance = _compute_smooth_covariance(term, CURVATURE_PENALTY, -math.log(variances[2]))
    if not form.components:
        covariance[0, 0] = variances[1]
    return covariance


def _compute_departure_variance(
    term: SplineTerm, covariance: Floats, end: float, step: float
) -> float:
    """Return the variance of the effect about its tail, at `step` from `end`."""
    design = term.basis.evaluate(term.basis.to_positions(end + step * np.arange(3)))
    difference = SECOND_DIFFERENCE.dot(design)
    difference[0] = design[1, 0] - design[0, 0]  # a dropped line has no tail to continue it
    return float(difference.dot(covariance).dot(difference))
