"""The conversion of the random effects of groups to their stored form."""

import math

import numpy as np

from rankgam.arrays import Floats, Ints
from rankgam.data.schema import Column
from rankgam.design.terms.random_effects import GroupEffect, RandomEffect
from rankgam.inference.group_tests import GroupTests
from rankgam.matrices import invert_matrix
from rankgam.outcome import MethodOutcome
from rankgam.results import Effect, GroupEffects

# The number of loadings stored for one grouping. Those on the later coefficients, which are dropped
# first, matter only if there are few groups.
MAX_STORED_LOADINGS = 100_000


def freeze_groups(
    outcome: MethodOutcome, group_tests: GroupTests | None, column_means: Floats, scale: float
) -> dict[int, GroupEffects]:
    """Return the tested groupings, by their index among the prior's components.

    `column_means` are those of the fit's design, and `scale` converts to the response's units.
    """
    if group_tests is None:
        return {}
    return {
        index: _freeze_grouping(outcome, group_tests, index, column_means, scale)
        for index in group_tests.tests
    }


def _freeze_grouping(
    outcome: MethodOutcome, group_tests: GroupTests, index: int, column_means: Floats, scale: float
) -> GroupEffects:
    """Return the intercepts and slopes of the grouping that is component `index` of the prior."""
    solution, test = group_tests.solution, group_tests.tests[index]
    fit, grouping = solution.problem.fit, solution.prior.components[index]
    assert isinstance(grouping, GroupEffect)
    span, intercepts = solution.prior.spans[index], grouping.intercept_slice
    group_count, width = len(grouping.keys), grouping.effects_per_key
    error_variance = (scale * fit.ranking.tau) ** 2
    effects = scale * fit.predictor.random_effects[span]
    columns = np.arange(len(column_means))[: max(MAX_STORED_LOADINGS // grouping.size, 1)]
    loadings = centre_loadings(solution.loadings[span], columns, column_means)
    bands = error_variance * solution.projection.posterior_covariance[:, span]
    variances = np.empty((group_count, width, width))
    for row, column in zip(*np.tril_indices(width), strict=True):
        entries = bands[row - column, column : intercepts.stop : width]
        variances[:, row, column] = variances[:, column, row] = entries
    precision_root = grouping.compute_root_block(grouping.parameters)
    covariance = error_variance * invert_matrix(precision_root.T.dot(precision_root))
    edf = float(solution.compute_reliabilities(grouping, span).sum())
    if grouping.group_means.size:
        # The effects of the covariates' group means (Mundlak terms) are stored in the intercepts.
        mean_effects = grouping.group_means.dot(effects[intercepts.stop :])
        effects[intercepts] += mean_effects
        loadings[intercepts] += grouping.group_means.dot(loadings[intercepts.stop :])
        covariance[0, 0] += mean_effects.var()
        means, stop = grouping.group_means, intercepts.stop
        cross = error_variance * solution.compute_mean_covariances(grouping, span)[span]
        added = np.einsum("gek,gk->ge", cross[:stop].reshape(group_count, width, -1), means)
        variances[:, 0] += added
        variances[:, :, 0] += added
        variances[:, 0, 0] += (means.dot(cross[stop:]) * means).sum(axis=1)
    if grouping.is_unpenalised:
        covariance[0, 0] = effects[intercepts].var()
    if not test.is_predicted:
        effects, loadings, variances = 0 * effects, 0 * loadings, 0 * variances + covariance
    is_recoded = grouping.columns[0] in outcome.id_codes
    return GroupEffects(
        columns=grouping.columns,
        strides=grouping.strides,
        keys=np.arange(float(group_count)) if is_recoded else grouping.keys,
        slopes=tuple((int(slope.column), slope.centre, slope.scale) for slope in grouping.slopes),
        origin=grouping.origin,
        in_model=test.is_predicted,
        effects=effects[: intercepts.stop].reshape(group_count, width),
        variances=variances.reshape(group_count, -1),
        loadings=loadings[: intercepts.stop],
        covariance=covariance,
        edf=round(edf * test.is_predicted, 6),
        p_value=test.p_value,
    )


def centre_loadings(loadings: Floats, columns: Ints, column_means: Floats) -> Floats:
    """Return the `columns` of `loadings`, for the design less its `column_means`."""
    return loadings[:, columns] - loadings[:, :1] * (column_means[columns] * (columns > 0))


def build_group_effect(column: Column, component: RandomEffect, groups: GroupEffects) -> Effect:
    """Return the `Effect` of `column`, the last of the columns that define `groups`."""
    return Effect(
        column,
        "factor" if groups.in_model else "zero",
        edf=groups.edf,
        effect_size=math.sqrt(np.average(groups.effects[:, 0] ** 2, weights=component.weights)),
        p_effect=groups.p_value,
    )
