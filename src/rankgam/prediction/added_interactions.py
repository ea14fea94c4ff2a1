"""A covariate's effect at given values of others, with their interactions added to the model."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from rankgam.data.names import quote_value
from rankgam.design.terms.leading_products import build_leading_products
from rankgam.errors import RankGAMWarning
from rankgam.prediction.estimates import EffectEstimate, EffectEstimates
from rankgam.results import IN_MODEL_LABELS, Results

# Of the error variance: one Newton step is not trusted to explain more.
MIN_UNEXPLAINED_FRACTION = 0.5


def estimate_with_interactions(
    estimates: EffectEstimates, name: str, given: Mapping[int, float]
) -> EffectEstimate:
    """Return the effect of `name` in the model that has its interactions with the `given` columns.

    Their leading products, and the lines or levels of all these columns, are added unshrunk by one
    Newton step. `given` maps column indexes to encoded values.
    """
    results, column_index = estimates.results, estimates.get_column_index(name)
    estimate = estimates.get_by_name(name, given)
    records = {record.column: record for record in results.interaction_scores or ()}
    stored_terms = records[column_index].terms if column_index in records else ()
    partners = {other for other in given if tuple(sorted((column_index, other))) in stored_terms}
    _warn_of_omitted_interactions(results, column_index, given.keys() - partners)
    if not partners:
        return estimate.with_term_included()

    record = records[column_index]
    is_used = np.array([partners.issuperset({*term} - {column_index}) for term in record.terms])
    is_own = np.array([column_index in term for term in record.terms])
    sizes = [math.prod(records[index].margin.size for index in term) for term in record.terms]
    used = is_used.repeat(sizes).nonzero()[0]
    bases = list(estimate.bases) if estimate.effect.label in IN_MODEL_LABELS else []
    fitted_indexes = estimates.find_conditional_indexes(column_index, given)
    for term_index in (is_used & is_own).nonzero()[0]:
        term, basis = record.terms[term_index], record.margin
        if len(term) == 2:
            side = term.index(column_index)
            products = build_leading_products({index: records[index].margin for index in term})
            basis = products.build_conditional_basis(side, given[term[1 - side]])
        bases.append(basis)

    # The step changes the fitted coefficients, and then the added ones, by `gains @ scores`.
    block = np.ix_(used, used)
    information, scores = record.information[block], record.scores[used]
    inverse = np.linalg.inv(information)
    loadings = record.loadings[np.ix_(used, fitted_indexes)]
    gains = np.vstack([-loadings.T.dot(inverse), inverse[is_own.repeat(sizes)[used]]])
    fitted = slice(len(fitted_indexes))
    coefficients = gains.dot(scores)
    coefficients[fitted] += estimate.coefficients[fitted]

    if record.score_covariance is None or record.cross_covariance is None:
        covariance = gains.dot(information).dot(gains.T)
    else:
        covariance = gains.dot(record.score_covariance[block]).dot(gains.T)
        cross = gains.dot(record.cross_covariance[np.ix_(used, fitted_indexes)])
        covariance[:, fitted] += cross
        covariance[fitted] += cross.T
    covariance[fitted, fitted] += estimate.covariance[fitted, fitted]
    # The variance that the added terms explain no longer counts as error variance.
    residual_df = max(record.residual_df - len(used), 1)
    unexplained = record.residual_df - scores.dot(inverse).dot(scores)
    covariance *= max(unexplained / residual_df, MIN_UNEXPLAINED_FRACTION)
    df = min(estimate.df, residual_df, record.term_df[is_used & is_own].min())
    effect = estimate.effect if df else replace(estimate.effect, freedom=0)
    return EffectEstimate(effect, tuple(bases), coefficients, covariance, max(df, 1))


def _warn_of_omitted_interactions(results: Results, column_index: int, others: set[int]) -> None:
    """Warn if selection left out the interaction of the column with any of `others`."""
    fitted = {frozenset(interaction.term.parents) for interaction in results.pairs}
    omitted = sorted(other for other in others if {column_index, other} not in fitted)
    if omitted and results.interaction_scores is not None:
        name, *names = (
            quote_value(results.effects[index].column.name) for index in (column_index, *omitted)
        )
        warnings.warn(
            f"The model has no interaction of {name} with {' or '.join(names)}, and stored no "
            "estimate of one. The contrast assumes that there is none, so its interval may be too "
            "narrow. Fit again with the interaction in the formula.",
            RankGAMWarning,
            stacklevel=5,
        )
