"""Predictions for new rows, with their variances, quantiles and decomposition by term."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from scipy.special import ndtri, stdtrit

from rankgam.arrays import Floats, Ints
from rankgam.data.formula import Variable
from rankgam.data.schema import Column, read_numeric_values
from rankgam.design.terms.basis import Basis
from rankgam.prediction.groups import (
    INTERCEPT_NAME,
    compute_group_uncertainty,
    predict_group_effects,
)
from rankgam.prediction.imputation import impute_effects
from rankgam.prediction.new_rows import GroupMembership, NewRows
from rankgam.prediction.quadratic_form import QuadraticForm
from rankgam.prediction.series import compute_lag_df, compute_series_variances
from rankgam.prediction.tails import compute_tail_variances
from rankgam.results import FittedTerm, InteractionEffect, Results

INTERVAL_COLUMNS = ("prediction", "lower", "upper")
MIN_PROCESS_DF = 3.0  # of a series' or a smooth's variance: with fewer, t has no variance


class Predictor:
    """Evaluates `results` on `NewRows`.

    A missing covariate gives NaN, unless `results.moments` allows its effect to be imputed.
    """

    def __init__(self, results: Results) -> None:
        self._results = results
        self._terms = results.get_fitted_terms()
        self._collapsed_terms = [_collapse_term(term) for term in self._terms]
        self._groupings = [groups for groups in results.groups if groups.in_model]
        self._shifts = {
            index: effect.gap_shift
            for index, effect in enumerate(results.effects)
            if effect.gap_shift
        }

    def predict_link(self, rows: NewRows) -> Floats:
        """Return the linear predictor, with the effects of seen groups and of the series."""
        results = self._results
        total = _sum_terms(rows, self._collapsed_terms, results.intercept)
        for interaction in results.pairs:
            total += self._predict_interaction(rows, interaction)
        if len(incomplete := self._find_rows_to_impute(total)):
            effects, _ = self._impute_effects(rows, incomplete)
            total[incomplete] = results.intercept + effects.sum(axis=1)
        for column, shift in self._shifts.items():
            total += shift * np.isnan(rows.get_values(column))
        for groups in self._groupings:
            total += predict_group_effects(groups, rows.find_membership(groups))
        total += sum(self._predict_series(rows))
        if results.options.quantile != 0.5:
            total += self._compute_quantile_shift(rows, total)
        return total

    def predict_median(self, rows: NewRows) -> Floats:
        """Return the median, or the quantile that was fitted, in the response's units."""
        return self._results.link.inverse_transform(self.predict_link(rows))

    def predict_mean(self, rows: NewRows) -> Floats:
        """Return the expected response, with the correction that `ErrorDistribution` describes."""
        link, noise = self._results.link, self._results.noise
        linear_predictor = self.predict_link(rows)
        row_scales = self.predict_scale(rows)
        if link.has_additive_errors:
            return link.clip_to_bounds(linear_predictor + noise.mean * row_scales)
        latent_variances = self.compute_latent_variances(rows)
        row_scales = np.sqrt(row_scales**2 + latent_variances / noise.scale**2)
        factors = self._predict_multiplier(
            rows, noise.log_mean, noise.mean_parts, noise.mean_bounds
        )
        excess = noise.compute_mean_excess(link, linear_predictor, row_scales)
        return link.clip_to_bounds(
            link.mean_origin + np.abs(excess) ** noise.mean_power * np.sign(excess) * factors
        )

    def predict_scale(self, rows: NewRows) -> Floats:
        """Return each row's relative error scale, allowing for any precision weights in `rows`."""
        noise = self._results.noise
        row_scales = self._predict_multiplier(rows, noise.log_spread, noise.parts, noise.bounds)
        if noise.usual_weight and (name := self._results.options.weights) in rows.frame.columns:
            weights, _ = read_numeric_values(rows.frame[name], Variable(str(name), str(name)))
            weights = np.where(weights > 0, weights, noise.usual_weight)
            row_scales *= np.sqrt(noise.usual_weight / weights)
        return row_scales

    def predict_interval(self, rows: NewRows, level: float) -> pd.DataFrame:
        """Return the prediction and an equal-tailed prediction interval with coverage `level`."""
        quantile_levels = self._results.options.quantile, 0.5 - level / 2, 0.5 + level / 2
        quantiles = self.predict_quantiles(rows, quantile_levels)
        columns = dict(zip(INTERVAL_COLUMNS, quantiles, strict=True))
        return pd.DataFrame(columns, index=rows.frame.index)

    def predict_quantiles(
        self, rows: NewRows, quantile_levels: Sequence[float]
    ) -> Iterator[Floats]:
        """Yield the response's quantile at each of the `quantile_levels`.

        The error quantiles include the estimation variance of a typical row. Any variance in excess
        of that is added in quadrature, with t quantiles. A series' variance at a long lag, and a
        smooth's beyond the data, have degrees of freedom of their own.
        """
        results = self._results
        linear_predictor = self.predict_link(rows)
        row_scales = self.predict_scale(rows)
        excess_variances: Floats | float = 0.0
        if results.noise.fit_variance is not None:
            typical_variances = results.noise.fit_variance * row_scales**2
            excess_variances = np.maximum(self._compute_fit_variances(rows) - typical_variances, 0)
        df = min([results.facts.freedom, *(len(groups.keys) - 1 for groups in self._groupings)])
        row_df: Floats | float = df
        for series, kriging in zip(results.series, rows.kriging_weights, strict=True):
            row_df = np.minimum(row_df, np.maximum(compute_lag_df(series, kriging), MIN_PROCESS_DF))
        parts = [(excess_variances, row_df)]
        for tail, variances in zip(results.tails, self._compute_tail_variances(rows), strict=True):
            effect = results.effects[tail.column]
            tail_df = max(effect.edf, MIN_PROCESS_DF) if effect.label == "nonlinear" else df
            parts.append((variances, min(tail_df, df)))
        for level in quantile_levels:
            added_square = sum(
                _compute_t_distances(part_df, level, results.options.quantile) ** 2 * variances
                for variances, part_df in parts
            )
            yield compute_response_quantile(
                results, level, linear_predictor, row_scales, added_square
            )

    def compute_standard_errors(self, rows: NewRows) -> Floats:
        """Return the predictions' standard errors in the response's units, by the delta method."""
        link = self._results.link
        std_errors = np.sqrt(self.compute_variances(rows))
        if link.name == "identity":
            return std_errors
        return std_errors * link.compute_inverse_derivative(self.predict_link(rows))

    def compute_variances(self, rows: NewRows) -> Floats:
        """Return the variance of the linear predictor."""
        return sum(self._compute_tail_variances(rows), self._compute_fit_variances(rows))

    def _compute_tail_variances(self, rows: NewRows) -> Iterator[Floats]:
        """Yield the variances that each of `results.tails` adds to `rows`."""
        for tail in self._results.tails:
            ratios = self._predict_variance_ratios(rows, self._results.effects[tail.column].column)
            yield compute_tail_variances(rows, tail, ratios)

    def _predict_variance_ratios(self, rows: NewRows, column: Column) -> Floats:
        """Return the relative error variance due to the scale model's term in `column`, if any.

        A process along that column, as in a series that grows, is taken to scale with the errors.
        """
        results, noise = self._results, self._results.noise
        terms = [term for term in noise.parts if results.effects[term.column].column == column]
        if not (terms and rows.has_column(column)):
            return np.ones(len(rows))
        scales = self._predict_multiplier(rows, noise.log_spread, terms, noise.bounds)
        return np.nan_to_num(scales, nan=1.0) ** 2

    def _compute_fit_variances(self, rows: NewRows) -> Floats:
        """Return the variance of the coefficients, the random effects and the latent effects."""
        results = self._results
        variances = self._compute_quadratic_forms(
            rows, results.covariance, 1.0, results.gap_covariance
        )
        return variances + self.compute_latent_variances(rows)

    def compute_latent_variances(self, rows: NewRows) -> Floats:
        """Return the variance of each row's imputed effects and of its series' innovations.

        It is 0 for a complete row at a fitted time.
        """
        variances = np.zeros(len(rows))
        incomplete_columns = (
            rows.get_values(term.column) for term in self._terms if rows.has_missing(term.column)
        )
        if len(incomplete := self._find_rows_to_impute(sum(incomplete_columns, variances))):
            _, variances[incomplete] = self._impute_effects(rows, incomplete)
        for series, kriging in zip(self._results.series, rows.kriging_weights, strict=True):
            ratios = self._predict_variance_ratios(rows, series.time)
            variances += ratios * kriging.innovation_variances
        return variances

    def compute_leverages(self, rows: NewRows) -> Floats:
        """Return each row's hat value, at most 1."""
        results = self._results
        return np.minimum(
            self._compute_quadratic_forms(rows, results.hat, results.facts.tau**-2), 1
        )

    def compute_contributions(self, rows: NewRows) -> pd.DataFrame:
        """Return the terms of the linear predictor as columns.

        The intercept comes first, then each covariate (a date with its cycles), the interactions,
        the random effects that do not take the place of a covariate's main effect, and the series.
        """
        results = self._results
        names = [effect.column.name for effect in results.effects if not effect.column.cycle]
        contributions = np.zeros((1 + len(names), len(rows)))
        contributions[0] = results.intercept

        main_effects = [_sum_terms(rows, [term]) for term in self._collapsed_terms]
        interactions = [
            self._predict_interaction(rows, interaction) for interaction in results.pairs
        ]
        effects = main_effects + interactions
        if len(incomplete := self._find_rows_to_impute(sum(effects, contributions[0]))):
            imputed, _ = self._impute_effects(rows, incomplete)
            for effect, imputed_effect in zip(effects, imputed.T, strict=True):
                effect[incomplete] = imputed_effect
        for term, effect in zip(self._terms, main_effects, strict=True):
            contributions[1 + results.get_source_index(term.column)] += effect
        for column, shift in self._shifts.items():
            is_missing = np.isnan(rows.get_values(column))
            contributions[1 + results.get_source_index(column)] += shift * is_missing

        extra_columns = dict(zip(results.get_interactions_by_name(), interactions, strict=True))
        for name, groups in results.get_groups_by_name().items():
            if not groups.in_model:
                continue
            random_effects = predict_group_effects(groups, rows.find_membership(groups))
            if results.find_column_groups(groups.columns[-1]) is groups:
                contributions[1 + groups.columns[-1]] = random_effects
            else:
                extra_columns[f"re({name})"] = random_effects
        extra_columns.update(
            zip(results.get_series_by_name(), self._predict_series(rows), strict=True)
        )

        contributions = np.vstack([contributions, *extra_columns.values()])
        if results.options.quantile != 0.5:
            quantile_shift = self._compute_quantile_shift(rows, contributions.sum(axis=0))
            contributions[0] += np.nan_to_num(quantile_shift)
        columns = [INTERCEPT_NAME, *names, *extra_columns]
        return pd.DataFrame(contributions.T, index=rows.frame.index, columns=columns)

    def _predict_series(self, rows: NewRows) -> Iterator[Floats]:
        """Yield the predicted value of each series at `rows`."""
        for series, kriging in zip(self._results.series, rows.kriging_weights, strict=True):
            yield kriging.interpolate(series.effects)

    def _predict_interaction(self, rows: NewRows, interaction: InteractionEffect) -> Floats:
        """Return the effect of `interaction`, clipped so that the joint effect is within `bounds`.

        Clipping matters only in regions without training rows. It could break monotonicity, so it
        is skipped if a parent is constrained.
        """
        parents = interaction.term.parents
        is_monotone = any(self._results.effects[parent].column.sign for parent in parents)
        functions = {term.column: term.term.with_constant_tails() for term in self._collapsed_terms}
        effect = np.empty(len(rows))
        for batch in rows.iter_batches():
            positions = rows.compute_interaction_positions(interaction, batch)
            main_effects = sum(
                _evaluate_function(functions[parent], rows.get_values(parent)[batch])
                for parent in parents
            )
            joint_effect = (
                main_effects
                + interaction.term.evaluate_effect(interaction.coefficients, positions)
                + 0 * positions.sum(axis=0)  # NaN where a parent is missing
            )
            if not is_monotone:
                joint_effect = np.clip(joint_effect, *interaction.bounds)
            effect[batch] = joint_effect - main_effects
        return effect

    def _predict_multiplier(
        self,
        rows: NewRows,
        intercept: float,
        terms: Sequence[FittedTerm],
        bounds: tuple[float, float],
    ) -> Floats:
        """Return `exp(clip(intercept + sum(terms), *bounds))`.

        If the model imputes, a missing covariate gets the mean effect, zero.
        """
        log_values = np.full(len(rows), intercept)
        for term in terms:
            effect = _sum_terms(rows, [_collapse_term(term)])
            effect[self._find_rows_to_impute(effect)] = 0
            log_values += effect
        return np.exp(np.clip(log_values, *bounds))  # type: ignore[no-any-return]

    def _compute_quantile_shift(self, rows: NewRows, linear_predictor: Floats) -> Floats:
        """Return how far unobserved effects move the fitted quantile from the median.

        Their variance v widens the distance d between the two to `sqrt(d^2 + z^2 v)`, where z is
        the normal score of the quantile level.
        """
        variances = self.compute_latent_variances(rows)
        for groups in self._groupings:
            unseen_variance = max(groups.covariance[0, 0] - groups.variances[:, 0].mean(), 0)
            variances += (1 - rows.find_membership(groups).is_seen) * unseen_variance
        z = ndtri(self._results.options.quantile)
        distances = np.abs(self._results.noise.interpolate_quantile(0.5, linear_predictor))
        return np.sign(z) * (np.sqrt(distances**2 + z**2 * variances) - distances)  # type: ignore[no-any-return]

    def _find_rows_to_impute(self, values: Floats) -> Ints:
        """Return the indexes at which `values` is NaN, or none if the model does not impute."""
        if self._results.moments is None:
            return np.empty(0, np.intp)
        return np.isnan(values).nonzero()[0]

    def _impute_effects(self, rows: NewRows, row_indexes: Ints) -> tuple[Floats, Floats]:
        """Return the completed effects of the rows at `row_indexes`, and the variance of their sum.

        The effects have a column for each main effect and then for each interaction.
        """
        results = self._results
        assert results.moments is not None
        rows = rows.take(row_indexes)
        columns = []
        for term, collapsed in zip(self._terms, self._collapsed_terms, strict=True):
            first_function = FittedTerm(
                term.column, term.term.select_functions(np.arange(1)), np.ones(1)
            )
            columns += [_sum_terms(rows, [collapsed]), _sum_terms(rows, [first_function])]
        for interaction in results.pairs:
            columns += [self._predict_interaction(rows, interaction), np.full(len(rows), np.nan)]
        return impute_effects(np.column_stack(columns), results.moments)

    def _compute_quadratic_forms(
        self,
        rows: NewRows,
        matrix: Floats,
        group_variance_factor: float,
        shift_covariance: Floats | None = None,
    ) -> Floats:
        """Return `(z - a)' matrix (z - a) + group_variance_factor * v` for each row.

        z is the row of the design matrix, with zeros for imputed terms. a and v are the loadings
        and the conditional variance of the row's random effects. If `shift_covariance` is given, it
        extends `matrix`, and the row's missingness indicators extend z.
        """
        results = self._results
        bases = results.get_bases()
        memberships = [rows.find_membership(groups) for groups in self._groupings]
        has_random_effects = memberships or results.series
        fast_form = None if has_random_effects else QuadraticForm(bases, matrix, len(rows))
        forms, indicators = np.empty(len(rows)), np.empty((len(rows), 0), bool)
        if shift_covariance is not None:
            indicators = np.column_stack([np.isnan(rows.get_values(k)) for k in self._shifts])
            matrix = np.block([[matrix, shift_covariance[:, : len(matrix)].T], [shift_covariance]])
        for batch in rows.iter_batches(len(matrix)):
            row_count = len(forms[batch])
            positions = [
                term.term.to_positions(rows.get_values(term.column)[batch]) for term in self._terms
            ]
            offsets = 0 * sum(positions, np.zeros(row_count))  # NaN where a covariate is missing
            positions += [
                rows.compute_interaction_positions(interaction, batch)
                for interaction in results.pairs
            ]
            has_imputed_rows = len(self._find_rows_to_impute(offsets)) > 0
            if fast_form is not None and not has_imputed_rows and not indicators[batch].any():
                forms[batch] = fast_form.evaluate(positions) + offsets
                continue

            blocks = (basis.evaluate(at) for basis, at in zip(bases, positions, strict=True))
            design = np.hstack([np.ones((row_count, 1)), *blocks, indicators[batch]])
            if has_imputed_rows:
                design = np.nan_to_num(design, copy=False)
                offsets = np.zeros(row_count)
            variances = self._project_random_effects(rows, memberships, batch, design)
            offsets = offsets + group_variance_factor * variances
            forms[batch] = np.einsum("ij,ij->i", design.dot(matrix), design) + offsets
        return np.maximum(forms, 0)

    def _project_random_effects(
        self, rows: NewRows, memberships: list[GroupMembership], batch: slice, design: Floats
    ) -> Floats:
        """Subtract the loadings of groups and series from `design`, the design matrix of `batch`.

        Return the variance of those effects' sum given the coefficients, without innovations.
        """
        total = np.zeros(len(design))
        partner_design = np.empty((len(design), 0))
        for groups, all_rows in zip(self._groupings, memberships, strict=True):
            membership = all_rows.take(batch)
            loadings, variances = compute_group_uncertainty(groups, membership)
            design[:, : loadings.shape[1]] -= loadings
            total += variances
            multipliers = membership.is_seen[:, None] * membership.design
            partner_design = np.hstack([partner_design, multipliers])
        for series, all_weights in zip(self._results.series, rows.kriging_weights, strict=True):
            kriging = all_weights.take(batch)
            design[:, series.loading_columns] -= kriging.interpolate(series.loadings)
            total += compute_series_variances(series, kriging, partner_design)
            partner_design = np.column_stack([partner_design, kriging.weights.sum(axis=1)])
        return total


def compute_response_quantile(
    results: Results,
    quantile_level: float,
    linear_predictor: Floats,
    row_scales: Floats,
    added_square: Floats | float = 0.0,
) -> Floats:
    """Return the response's quantile at `quantile_level`, in the response's units.

    On the link scale, `added_square` is added to its squared distance from `linear_predictor`.
    """
    sign = np.sign(quantile_level - results.options.quantile)
    if not sign:
        return results.link.inverse_transform(linear_predictor)
    errors = results.noise.interpolate_quantile(quantile_level, linear_predictor)
    distances = row_scales * np.maximum(sign * errors, 0)
    return results.link.inverse_transform(
        linear_predictor + sign * np.sqrt(distances**2 + added_square)
    )


def _compute_t_distances(df: Floats | float, level: float, centre_level: float) -> Floats:
    """Return t's quantile at `level` less that at `centre_level`, once for each distinct `df`."""
    distinct, indexes = np.unique(df, return_inverse=True)
    return (stdtrit(distinct, level) - stdtrit(distinct, centre_level))[indexes]


def _collapse_term(term: FittedTerm) -> FittedTerm:
    """Return `term` with a single basis function, its effect, which is faster to evaluate."""
    return FittedTerm(term.column, term.term.combine_functions(term.coefficients), np.ones(1))


def _evaluate_function(basis: Basis, values: Floats) -> Floats:
    """Return the only function of `basis` at the encoded `values`."""
    return basis.evaluate(basis.to_positions(values))[:, 0]


def _sum_terms(rows: NewRows, collapsed_terms: list[FittedTerm], intercept: float = 0.0) -> Floats:
    """Return `intercept` plus the `collapsed_terms`, with NaN where a covariate is missing."""
    total = np.full(len(rows), intercept)
    for term in collapsed_terms:
        values = rows.get_values(term.column)
        for batch in rows.iter_batches():
            total[batch] += _evaluate_function(term.term, values[batch])
        if rows.has_missing(term.column):
            total += 0 * values  # a factor's basis does not propagate NaN
    return total
