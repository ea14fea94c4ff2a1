"""The conversion of each column's main effect to its stored form."""

import math

import numpy as np

from rankgam.arrays import Floats
from rankgam.design.rows.linear_predictor import LinearPredictor
from rankgam.design.terms.basis import Basis, SplineBasis
from rankgam.design.terms.spline import SplineTerm
from rankgam.design.terms.term import ABSENT_FORM, Components, Term
from rankgam.inference.final_fit import FreezeContext
from rankgam.inference.leverage_clusters import add_shifts
from rankgam.inference.random_effects import build_group_effect
from rankgam.inference.ranges import restrict_to_included_rows, thin_values
from rankgam.results import Effect, FittedTerm

MIN_CONFIDENT_PROBABILITY = 0.9  # a label with less is marked borderline
# Under the published method, a component is borderline if
# it was selected with a p-value above the first of these, or dropped
# with one below the second. The second is for up to ten columns, and inversely proportional beyond.
BORDERLINE_SELECTED_P_VALUE = 1e-4
BORDERLINE_DROPPED_P_VALUE = 0.01


def freeze_effects(context: FreezeContext) -> tuple[Effect, ...]:
    """Return an `Effect` for every column, in the schema's order."""
    terms = context.outcome.problem.term_set.main_effects.terms
    term_ids = {term.columns: term_id for term_id, term in terms.items()}
    effects = []
    for index, column in enumerate(context.columns):
        if column.kind == "ignored":
            effects.append(Effect(column, "ignored"))
        elif (index,) in term_ids:
            effect = _freeze_main_effect(context, index, term_ids[index,])
            effects.append(add_shifts(effect, context, term_ids[index,]))
        else:
            effects.append(_freeze_column_without_term(context, index))
    return tuple(effects)


def freeze_auxiliary_terms(
    predictor: LinearPredictor, terms: dict[int, Term]
) -> tuple[FittedTerm, ...]:
    """Return the terms of an auxiliary regression's `predictor`, whose ids are those of `terms`."""
    return tuple(
        FittedTerm(
            terms[term_id].columns[0],
            basis.to_prediction_basis(),
            predictor.get_term_coefficients(term_id),
        )
        for term_id, basis in predictor.design.bases.items()
    )


def _freeze_column_without_term(context: FreezeContext, column_index: int) -> Effect:
    """Return the effect of a column that defines groups, or else is aliased."""
    column = context.columns[column_index]
    for index, groups in context.groups.items():
        if groups.columns[-1] == column_index:
            component = context.fit.random_effects_prior.components[index]
            return build_group_effect(column, component, groups)
    aliases = context.outcome.problem.aliased_columns[column_index]
    return Effect(column, "aliased", repeats=tuple(context.columns[each].name for each in aliases))


def _freeze_main_effect(context: FreezeContext, column_index: int, term_id: int) -> Effect:
    """Return the effect of a column that has a term, whether or not it was selected."""
    outcome, fit, term_set = context.outcome, context.fit, context.outcome.problem.term_set
    column, term = context.columns[column_index], term_set.terms[term_id]
    test = context.final.term_tests[term_id]
    components = fit.forms.get(term_id, ABSENT_FORM).components

    basis, coefficients, edf = _express_in_response_units(context, term_id)
    fitted_term, extent = FittedTerm(column_index, basis.to_prediction_basis(), coefficients), None
    if column.kind != "factor" and not column.period:
        extent = context.table.get_range(column_index)
    if extent and isinstance(basis, SplineBasis) and outcome.excluded_rows.count:
        extent = restrict_to_included_rows(extent, context.rows.sample, term_id, basis)

    values = counts = None
    if isinstance(term, SplineTerm) and (components or len(term.spec.values) == 2):
        values, counts = thin_values(term.spec.values, term.spec.weights)
    elif components:
        sample, level_count = context.rows.sample, basis.interval_count
        values = np.arange(float(level_count))
        levels = sample.positions[term_id].astype(int)
        counts = np.bincount(levels, sample.weights, level_count).astype(float)

    is_smooth = "curve" in components
    probabilities = outcome.probabilities.get(term_id)
    if probabilities is None:
        is_effect_borderline, is_smooth_borderline = _mark_by_p_values(context, term_id)
    else:
        is_effect_borderline, is_smooth_borderline = _mark_by_probabilities(
            probabilities, components
        )
    confounded_ids = dict.fromkeys(term_set.confounders.get(term_id, ()))
    df = test.degrees_of_freedom
    return Effect(
        column,
        term.get_label(components),
        fitted_term,
        extent=extent,
        edf=round(edf, 6),
        effect_size=math.hypot(*coefficients.tolist()),
        curve_size=math.hypot(*coefficients[term.has_linear :].tolist()) if is_smooth else 0.0,
        p_effect=test.p_effect if df else None,
        p_nonlinear=test.p_nonlinear if df else None,
        concurvity=test.concurvity,
        probability=None if probabilities is None else probabilities.get(components, 0.0),
        borderline_effect=is_effect_borderline,
        borderline_curve=is_smooth_borderline,
        put_back=test.standardised_estimate,
        rivals=tuple(context.get_term_column(each).name for each in test.substitutes_for),
        confounds=tuple(context.get_term_column(each).name for each in confounded_ids),
        is_contradicted=term_id in outcome.contradicted_ids,
        values=values,
        counts=counts,
        gap_shift=context.units.scale * outcome.missing_shifts.get(term_id, 0.0),
        freedom=df if df < context.final.uncertainty.residual_df else None,
    )


def _express_in_response_units(context: FreezeContext, term_id: int) -> tuple[Basis, Floats, float]:
    """Return a term's basis, its coefficients and its effective degrees of freedom.

    A selected term's basis is centred. An unselected term has zero coefficients, and its leading
    basis functions are scaled so that the coefficients' error has the identity covariance.
    """
    predictor, scale = context.fit.predictor, context.units.scale
    error_root = context.final.term_tests[term_id].error_root
    if error_root is not None:
        term = context.outcome.problem.term_set.terms[term_id]
        leading_pieces = term.basis.pieces[:, : term.leading_size]
        basis = term.basis.with_pieces(leading_pieces.dot(error_root * scale))
        return basis, np.zeros(basis.size), 0.0
    span = predictor.design.spans[term_id]
    basis = predictor.design.bases[term_id].subtract_constants(context.column_means[span])
    edf = float(context.final.coefficient_edf[span].sum())
    return basis, predictor.get_term_coefficients(term_id) * scale, edf


def _mark_by_probabilities(
    probabilities: dict[Components, float], components: Components
) -> tuple[bool, bool]:
    """Return whether the presence of a term with `components` is borderline, and whether its form
    is. A label of less than `MIN_CONFIDENT_PROBABILITY` gets at least one of the marks."""
    doubt = 1 - probabilities.get(components, 0.0)
    presence_doubt = probabilities.get(frozenset(), 0.0) if components else doubt
    threshold = min(1 - MIN_CONFIDENT_PROBABILITY, doubt / 2)
    is_borderline = doubt > 1 - MIN_CONFIDENT_PROBABILITY
    return (
        is_borderline and presence_doubt >= threshold,
        is_borderline and doubt - presence_doubt >= threshold,
    )


def _mark_by_p_values(context: FreezeContext, term_id: int) -> tuple[bool, bool]:
    """Return the same two marks for the published method, which has no probabilities."""
    term, test = context.outcome.problem.term_set.terms[term_id], context.final.term_tests[term_id]
    components, required = (
        context.fit.forms.get(term_id, ABSENT_FORM).components,
        term.required_components,
    )
    is_smooth_optional = "curve" in term.allowed_components - required - term.leading_components
    return (
        not required and _is_borderline(context, bool(components), test.p_effect),
        bool(components)
        and is_smooth_optional
        and _is_borderline(context, "curve" in components, test.p_nonlinear or 0.0),
    )


def _is_borderline(context: FreezeContext, is_selected: bool, p_value: float) -> bool:
    """Return whether a component with `p_value` could easily have had the other decision."""
    if is_selected:
        return p_value > BORDERLINE_SELECTED_P_VALUE
    column_count = context.outcome.problem.term_set.selectable_count
    threshold = BORDERLINE_DROPPED_P_VALUE * min(10 / column_count, 1)
    return p_value < threshold
