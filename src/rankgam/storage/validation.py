"""Checks of array shapes and indexes in loaded results, which the schema cannot express."""

import math

import numpy as np

from rankgam.design.terms.basis import Basis, SplineBasis
from rankgam.results import (
    Effect,
    FittedTerm,
    GroupEffects,
    InteractionEffect,
    InteractionScores,
    Results,
)


def validate_shapes(results: Results) -> None:
    """Raise `ValueError` unless the arrays in `results` have consistent shapes."""
    noise = results.noise
    bases = results.get_bases()
    coefficient_count = 1 + sum(basis.size for basis in bases)
    main_terms = [effect.part for effect in results.effects if effect.part]
    fitted_terms = [*noise.parts, *noise.mean_parts, *main_terms]
    shift_count = sum(bool(effect.gap_shift) for effect in results.effects)
    shift_shape = shift_count, coefficient_count + shift_count
    if not (
        all(_is_valid_term(results, fitted_term) for fitted_term in fitted_terms)
        and all(_is_valid_interaction(results, interaction) for interaction in results.pairs)
        and all(_is_valid_grouping(results, groups, coefficient_count) for groups in results.groups)
        and all(_is_valid_series(results, k, coefficient_count) for k in range(len(results.series)))
        and all(0 <= tail.column < len(results.effects) for tail in results.tails)
        and all(_is_valid_effect(effect) for effect in results.effects)
        and all(_is_valid_scores(results, record) for record in results.interaction_scores or ())
        and results.covariance.shape == results.hat.shape == (coefficient_count, coefficient_count)
        and (results.moments is None or results.moments.size == (2 * len(bases)) ** 2)
        and (results.gap_covariance is None or results.gap_covariance.shape == shift_shape)
        and noise.quantiles.shape == (*noise.centres.shape, *noise.shares.shape)
    ):
        raise ValueError("its arrays do not fit together")


def _is_valid_basis(results: Results, basis: Basis, column_index: int) -> bool:
    """Return whether `basis` has a polynomial for each knot interval or level of its column."""
    interval_count = len(results.effects[column_index].column.levels) + 1
    if isinstance(basis, SplineBasis):
        if len(basis.edges) < 2 or not (np.diff(basis.edges) > 0).all():
            return False
        interval_count = len(basis.edges) + 1
    return basis.pieces.ndim == 2 and len(basis.pieces) == interval_count * basis.order


def _is_valid_term(results: Results, fitted_term: FittedTerm) -> bool:
    basis = fitted_term.term
    if not _is_valid_basis(results, basis, fitted_term.column):
        return False
    return fitted_term.coefficients.shape == (basis.size,)


def _is_valid_interaction(results: Results, interaction: InteractionEffect) -> bool:
    basis = interaction.term
    return (
        all(
            _is_valid_basis(results, margin, parent)
            for margin, parent in zip(basis.margins, basis.parents, strict=True)
        )
        and basis.directions.shape == (2, *interaction.coefficients.shape) == (2, basis.size)
        and all(
            0 <= min(function_indexes) <= max(function_indexes) < margin.size
            for function_indexes, margin in zip(basis.directions, basis.margins, strict=True)
        )
        and interaction.support.shape == tuple(map(len, interaction.grids))
    )


def _is_valid_scores(results: Results, record: InteractionScores) -> bool:
    margin_sizes = {each.column: each.margin.size for each in results.interaction_scores or ()}
    size = sum(math.prod(margin_sizes[column] for column in term) for term in record.terms)
    own_bases = [term.term for term in results.get_fitted_terms() if term.column == record.column]
    own_bases += [each.term for each in results.pairs if record.column in each.term.parents]
    own_shape = size, sum(basis.size for basis in own_bases)
    return (
        _is_valid_basis(results, record.margin, record.column)
        and record.scores.shape == (size,)
        and record.information.shape == (size, size)
        and record.loadings.shape == own_shape
        and (record.score_covariance is None or record.score_covariance.shape == (size, size))
        and (record.cross_covariance is None or record.cross_covariance.shape == own_shape)
        and record.term_df.shape == (len(record.terms),)
    )


def _is_valid_grouping(results: Results, groups: GroupEffects, coefficient_count: int) -> bool:
    group_count = len(groups.keys)
    effect_count = 1 + len(groups.slopes)
    column_indexes = [*groups.columns, *(slope[0] for slope in groups.slopes)]
    return (
        0 <= min(column_indexes) <= max(column_indexes) < len(results.effects)
        and len(groups.columns) == len(groups.strides)
        and groups.effects.shape == (group_count, effect_count)
        and groups.variances.shape == (group_count, effect_count**2)
        and groups.covariance.shape == (effect_count, effect_count)
        and len(groups.loadings) == group_count * effect_count
        and groups.loadings.shape[1] <= coefficient_count
    )


def _is_valid_series(results: Results, index: int, coefficient_count: int) -> bool:
    series = results.series[index]
    time_count = len(series.times)
    partner_count = index + sum(1 + len(each.slopes) for each in results.groups if each.in_model)
    return (
        0 <= (series.within or 0) < len(results.effects)
        and series.range > 0
        and series.groups.shape == series.effects.shape == (time_count,)
        and series.covariances.shape == (time_count, 2 + partner_count)
        and series.loadings.shape == (time_count, len(series.loading_columns))
        and all(0 <= column < coefficient_count for column in series.loading_columns)
    )


def _is_valid_effect(effect: Effect) -> bool:
    if effect.put_back is not None and (
        effect.part is None or effect.put_back.shape != (effect.part.term.size,)
    ):
        return False
    return np.shape(effect.values) == np.shape(effect.counts)  # type: ignore[arg-type]
