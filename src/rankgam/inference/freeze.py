"""The conversion of a final fit, its covariance and its tests to `Results` in the user's units."""

import math

from rankgam.arrays import Floats
from rankgam.design.rows.table import Table
from rankgam.design.terms.term import Components, Label
from rankgam.engine.problem.units import ResponseUnits
from rankgam.inference.effects import freeze_effects
from rankgam.inference.error_distribution import freeze_error_distribution, freeze_link
from rankgam.inference.facts import build_facts
from rankgam.inference.final_fit import FinalFit, FreezeContext
from rankgam.inference.interactions import freeze_interaction
from rankgam.inference.mean_correction import add_mean_correction
from rankgam.inference.missing_values import compute_imputation_moments, freeze_shift_covariance
from rankgam.inference.series import freeze_series
from rankgam.inference.tails import freeze_tail_variances
from rankgam.options import Options
from rankgam.outcome import PathPoint
from rankgam.results import PathStep, Results, RunnerUp

MAX_STORED_RUNNERS_UP = 10  # a model stores this many of the next best structures


def freeze_results(
    table: Table, units: ResponseUnits, final: FinalFit, options: Options
) -> Results:
    """Return the `Results` of `final`, with every effect centred on the rows that were used."""
    context = FreezeContext.from_final_fit(final, table, units, options)
    outcome, uncertainty, means = final.outcome, final.uncertainty, context.column_means
    covariance = _centre_covariance(uncertainty.covariance, means) * units.scale**2
    series = freeze_series(context, covariance)
    errors = freeze_error_distribution(context, series)
    errors = add_mean_correction(errors, outcome, context.rows, units)
    effects, facts = freeze_effects(context), build_facts(context, errors, series)
    has_imputation = options.missing == "keep"
    return Results(
        options=options,
        response=table.schema.response,
        effects=effects,
        intercept=units.centre + units.scale * float(means.dot(outcome.fit.predictor.coefficients)),
        covariance=covariance,
        hat=_centre_covariance(uncertainty.leverage.inverse_hessian, means),
        noise=errors,
        facts=facts,
        path=_freeze_path(context),
        runners_up=_freeze_runners_up(context),
        stages=outcome.stages,
        pairs=tuple(
            freeze_interaction(context, term_id)
            for term_id in outcome.problem.term_set.interactions
        ),
        groups=tuple(context.groups.values()),
        link=freeze_link(context, errors),
        moments=compute_imputation_moments(outcome, units.scale) if has_imputation else None,
        gap_covariance=freeze_shift_covariance(context),
        series=series,
        tails=tuple(freeze_tail_variances(context, effects, facts)),
    )


def _centre_covariance(covariance: Floats, column_means: Floats) -> Floats:
    """Return `covariance` with the intercept replaced by `column_means' b`, for centred effects."""
    centred = covariance.copy()
    centred[0] = column_means.dot(centred)
    centred[:, 0] = centred.dot(column_means)
    return centred


def _label_term(context: FreezeContext, term_id: int, components: Components) -> tuple[str, Label]:
    """Return the name of a term's column, and the term's label if it has `components`."""
    term = context.outcome.problem.term_set.terms[term_id]
    return context.get_term_column(term_id).name, term.get_label(components)


def _freeze_path(context: FreezeContext) -> tuple[PathStep, ...]:
    """Return the regularisation path, with each criterion relative to the lowest."""
    path, terms = context.outcome.path, context.outcome.problem.term_set.terms

    def describe_terms(point: PathPoint) -> tuple[tuple[str, Label, float], ...]:
        return tuple(
            (
                *_label_term(context, term_id, components),
                context.units.scale * math.hypot(*point.predictor.get_term_coefficients(term_id)),
            )
            for term_id, components in point.structure.items()
            if term_id in terms
        )

    is_published = context.outcome.lambdas is not None
    min_criterion = min(criterion for criterion, _ in path)
    return tuple(
        PathStep(
            point.lambdas if is_published else None,
            criterion - min_criterion,
            describe_terms(point),
        )
        for criterion, point in path
    )


def _freeze_runners_up(context: FreezeContext) -> tuple[RunnerUp, ...]:
    """Return the next best structures among those that differ only in main effects."""
    main_ids = context.outcome.problem.term_set.main_effects.terms.keys()
    runners_up = [
        (margin, changes)
        for margin, changes in context.outcome.runners_up
        if changes.keys() <= main_ids
    ]
    return tuple(
        RunnerUp(margin, tuple(_label_term(context, *change) for change in changes.items()))
        for margin, changes in runners_up[:MAX_STORED_RUNNERS_UP]
    )
