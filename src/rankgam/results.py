"""The fitted model as frozen data in the user's units. It holds no training rows.

The field names are the keys of the model file (docs/model-file.md), so they cannot be renamed.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from rankgam.arrays import Bools, Floats
from rankgam.data.formula import Variable
from rankgam.data.links import Link
from rankgam.data.schema import Column
from rankgam.design.terms.basis import Basis
from rankgam.design.terms.interaction import InteractionBasis, InteractionForm
from rankgam.design.terms.random_effects import GroupOrigin
from rankgam.design.terms.term import Label
from rankgam.options import Options

IN_MODEL_LABELS = ("linear", "nonlinear", "factor")
QUADRATURE_SLICE = slice(2, None, 3)  # the quantile levels that serve as quadrature nodes


@dataclass(frozen=True, eq=False)
class FittedTerm:
    """One component of an additive function: the basis `term` times its `coefficients`.

    `column` indexes `Results.effects`. A factor's basis has an extra last level for unseen levels.
    """

    column: int
    term: Basis
    coefficients: Floats


@dataclass(frozen=True, eq=False)
class Effect:
    """The estimate and tests of one covariate's main effect. Inapplicable fields are None.

    A term labelled zero has zero coefficients, and its basis is scaled so that their covariance is
    the identity.

    Attributes
    ----------
    part
        The fitted term. None for an ignored or aliased column, or a grouping column.
    extent
        The minimum and maximum of the training values, without excluded high-leverage rows and
        leverage clusters that have a shift.
    repeats
        The columns that determine an aliased column.
    effect_size, curve_size
        The root mean square of the effect, and of its nonlinear component.
    probability
        The posterior probability of the label, under the default method.
    borderline_effect, borderline_curve
        Whether the selection of the term, or of its nonlinear component, was marginal.
    put_back
        For a term labelled zero, the coefficients that it would have if it were in the model.
    rivals
        The selected columns that this one could replace.
    confounds
        The forced columns for which this one was kept as a confounder.
    freedom
        The degrees of freedom of t intervals, if groups or clusters leave fewer than
        `Facts.freedom`. 0 if the effect cannot be tested.
    is_contradicted
        Whether the data oppose the sign of a monotone constraint.
    gap_shift
        The offset that is added to the imputed effect where the covariate is missing.
    values, counts
        A histogram of the training rows: values or level indexes, and the rows at or near each.
    """

    column: Column
    label: Label
    part: FittedTerm | None = None
    extent: tuple[float, float] | None = None
    repeats: tuple[str, ...] = ()
    edf: float = 0.0
    effect_size: float = 0.0
    curve_size: float = 0.0
    p_effect: float | None = None
    p_nonlinear: float | None = None
    concurvity: float | None = None
    probability: float | None = None
    borderline_effect: bool = False
    borderline_curve: bool = False
    put_back: Floats | None = None
    rivals: tuple[str, ...] = ()
    confounds: tuple[str, ...] = ()
    freedom: float | None = None
    is_contradicted: bool = False
    gap_shift: float = 0.0
    values: Floats | None = None
    counts: Floats | None = None

    @property
    def has_two_values(self) -> bool:
        """Whether the covariate is numeric and binary."""
        is_binary = self.values is not None and len(self.values) == 2
        return is_binary and self.extent == tuple(np.asarray(self.values))

    @property
    def borderline(self) -> bool:
        return self.borderline_effect or self.borderline_curve


@dataclass(frozen=True, eq=False)
class InteractionEffect:
    """The fitted interaction of the two columns in `term.parents`.

    Attributes
    ----------
    grids
        For each parent, a grid of values or level indexes.
    support
        `support[i, j]` is 1 if training rows lie near `(grids[0][i], grids[1][j])`, and else 0.
    usual
        For each parent, a few representative values.
    bounds
        The limits to which predictions clip the sum of the interaction and both main effects.
        They lie slightly beyond the range of that sum on the training rows.
    """

    term: InteractionBasis
    coefficients: Floats
    form: InteractionForm
    edf: float
    effect_size: float
    p_value: float
    borderline: bool
    grids: tuple[Floats, Floats]
    support: Floats
    usual: tuple[Floats, Floats]
    bounds: tuple[float, float]


@dataclass(frozen=True, eq=False)
class InteractionScores:
    """The statistics with which `contrast` adds interactions of one `column` to the model.

    The q added functions are those of `terms`, with the model projected out. Their coefficients are
    `information^-1 scores`, and the same holds for any subset. The column has k coefficients in the
    model: those of its main effect, and then of its interactions.

    Attributes
    ----------
    margin
        The column's leading functions: its line, its levels or its first harmonic.
    terms
        The columns of each added term. One column stands for its margin, which the model lacks or
        shrinks, and two for all the products of their margins.
    loadings
        The negative derivatives of the k coefficients by the added ones, of shape (q, k).
    score_covariance, cross_covariance
        The covariance of `scores`, and theirs with the k coefficients. For iid errors both are
        None, which stands for `information` and zero.
    term_df, residual_df
        The degrees of freedom of each term's variance, or 0 if it cannot be tested, and of the
        model's residuals.
    """

    column: int
    margin: Basis
    terms: tuple[tuple[int, ...], ...]
    scores: Floats
    information: Floats
    loadings: Floats
    score_covariance: Floats | None
    cross_covariance: Floats | None
    term_df: Floats
    residual_df: float


@dataclass(frozen=True, eq=False)
class GroupEffects:
    """The random intercepts and slopes of one grouping.

    With g groups and q effects for each group (the intercept, then the slopes):

    Attributes
    ----------
    columns, strides, keys
        A row's group key is the sum of `strides` times the values or level indexes of its
        `columns`. `keys` holds the g training keys, sorted.
    slopes
        `(column index, centre, scale)` of each random slope, which multiplies
        `(x - centre) / scale`.
    in_model
        Whether predictions use the effects. If not, they are 0 and count as error variance.
    effects
        The predicted random effects, of shape (g, q).
    variances
        Each group's flattened covariance given the fixed coefficients, of shape (g, q * q).
    loadings
        The negative derivatives of `effects` by the first k fixed coefficients, of shape
        (g * q, k).
    covariance
        The covariance of the distribution of the effects, of shape (q, q).
    """

    columns: tuple[int, ...]
    strides: tuple[float, ...]
    keys: Floats
    slopes: tuple[tuple[int, float, float], ...]
    origin: GroupOrigin
    in_model: bool
    effects: Floats
    variances: Floats
    loadings: Floats
    covariance: Floats
    edf: float
    p_value: float


@dataclass(frozen=True, eq=False)
class SeriesEffects:
    """A fitted AR(1) process in continuous `time`, with the correlation `exp(-lag / range)`.

    With m fitted times, sorted by group and then by time:

    Attributes
    ----------
    time
        The time column, which need not be a covariate.
    within
        The index of the column whose groups each have a process of their own, or None.
    prior_variance
        The stationary variance.
    groups, times, effects
        The value or level index of `within` (or 0), the time, and the predicted effect: m of each.
    covariances
        m rows of covariances given the fixed coefficients: of the effect with itself, with the next
        one, and with its *partners* on the rows of that time. The partners are the intercept and
        slopes of each grouping in the model, and then each earlier one of `Results.series`.
    loading_columns, loadings
        The indexes of k fixed coefficients, and the negative derivatives of `effects` by them, of
        shape (m, k).
    """

    time: Column
    within: int | None
    range: float
    prior_variance: float
    groups: Floats
    times: Floats
    effects: Floats
    covariances: Floats
    loading_columns: tuple[int, ...]
    loadings: Floats
    edf: float


@dataclass(frozen=True)
class TailVariance:
    """The prior variance of an effect about its linear tails, beyond the data's two `ends`.

    At `t` times `length` beyond an end, it is `(t^2 + t^power) / 2` times that end's entry of
    `variances`. `column` indexes `Results.effects`.
    """

    column: int
    ends: tuple[float, float]
    length: float
    variances: tuple[float, float]
    power: int


@dataclass(frozen=True)
class SerialCorrelation:
    """An autocorrelated error component along the column `time`, optionally `within` groups.

    `spread` is its standard deviation, and `correlation` is that of two rows one typical time
    `step` apart. `memory` is the range: the lag at which the correlation falls to 1/e.
    """

    time: str
    within: str | None
    is_date: bool
    step: float
    correlation: float
    memory: float
    spread: float


@dataclass(frozen=True, eq=False)
class ErrorDistribution:
    """The distribution of the errors, on the link scale.

    A new observation is its linear predictor plus the row's scale times a standardised error.

    Attributes
    ----------
    log_spread, parts, bounds
        The scale model: the log scale is `log_spread` plus the terms in `parts`, clipped to
        `bounds`.
    centres, shares, quantiles
        `quantiles[i, j]` is the quantile of the standardised errors at level `shares[j]`, where
        the linear predictor is `centres[i]`.
    mean, scale
        The mean and the robust standard deviation of the standardised errors.
    fit_variance
        The estimation variance at a typical row, which `quantiles` already include.
    usual_weight
        With precision weights, the weight of a row that has the scale of the scale model.
    within_scale
        With random effects, the residual standard deviation within groups.
    mean_power, log_mean, mean_parts, mean_bounds
        The correction of the mean under a link or censoring. The result of `compute_mean_excess`
        is raised to `mean_power` and multiplied by `exp(m)`, where m is `log_mean` plus the terms
        in `mean_parts`, clipped to `mean_bounds`.
    """

    log_spread: float
    parts: tuple[FittedTerm, ...]
    bounds: tuple[float, float]
    centres: Floats
    shares: Floats
    quantiles: Floats
    mean: float
    scale: float
    fit_variance: float | None
    usual_weight: float | None
    within_scale: float | None
    mean_power: float = 1.0
    log_mean: float = 0.0
    mean_parts: tuple[FittedTerm, ...] = ()
    mean_bounds: tuple[float, float] = (0.0, 0.0)

    def interpolate_quantile(self, quantile_level: float, linear_predictor: Floats) -> Floats:
        """Return the standardised errors' quantile at each value of `linear_predictor`."""
        at_centres = [np.interp(quantile_level, self.shares, row) for row in self.quantiles]
        return np.interp(linear_predictor, self.centres, at_centres)  # type: ignore[no-any-return]

    def compute_mean_excess(
        self, link: Link, linear_predictor: Floats, row_scales: Floats
    ) -> Floats:
        """Return each row's expected response minus `link.mean_origin`.

        The quadrature runs over the normal scores of the quantile levels.
        """
        levels = self.shares[QUADRATURE_SLICE]
        weights = np.exp(-(ndtri(levels) ** 2) / 2)
        mean: Floats | float = 0.0
        for level, weight in zip(levels, weights / weights.sum(), strict=True):
            errors = row_scales * self.interpolate_quantile(level, linear_predictor)
            mean = mean + weight * link.inverse_transform(linear_predictor + errors)
        return np.asarray(mean - link.mean_origin)


@dataclass(frozen=True)
class Facts:
    """Summary statistics of the whole fit.

    Attributes
    ----------
    rows, rows_used, rows_weightless
        The number of rows in the table, in the fit, and with zero weight.
    rows_duplicated
        The number of rows that were dropped as duplicates of an earlier row.
    missing
        `(column, count)` of missing values.
    set_aside, rows_set_aside
        `(row index from 0, column)` of the first rows that were excluded as outlying in a column,
        and the number of all such rows.
    clusters, clustered_by
        The number of clusters, and the grouping or time column that defined them if the user
        named none.
    tie_width
        The smoothing width for ties in the response, or 0 if it is negligible.
    tau
        The rank fit's counterpart of the error standard deviation.
    freedom
        The degrees of freedom of t intervals.
    efficiency
        The estimated variance of least squares divided by that of this fit.
    groups_apart
        `(column, minimum, maximum, fraction of rows)` of each leverage cluster that has a shift
        or shapes a smooth effect.
    series
        The autocorrelated error components.
    order_correlation
        The correlation of consecutive rows' residuals, if it is significant and not modelled.
    telling_gaps
        `(column, shift of the response)` for each column whose missingness is informative.
    better_link
        A link that fits better than the identity, if one was found.
    """

    rows: int
    rows_used: int
    rows_weightless: int
    rows_duplicated: int
    missing: tuple[tuple[str, int], ...]
    set_aside: tuple[tuple[int, str], ...]
    rows_set_aside: int
    clusters: int
    loss: str
    tie_width: float
    tau: float
    edf: float
    freedom: float
    r_squared: float
    efficiency: float
    converged: bool
    lambdas: tuple[float, float] | None
    n_knots: int | None
    groups_apart: tuple[tuple[str, float, float, float], ...]
    series: tuple[SerialCorrelation, ...]
    clustered_by: str | None
    order_correlation: float | None
    telling_gaps: tuple[tuple[str, float], ...]
    better_link: str | None

    def mark_cluster_values(self, name: str, values: Floats) -> Bools:
        """Return which `values` of the column `name` lie in one of its leverage clusters."""
        is_in_cluster = np.zeros(len(values), dtype=bool)
        for column, low, high, _ in self.groups_apart:
            if column == name:
                is_in_cluster |= (values >= low) & (values <= high)
        return is_in_cluster


@dataclass(frozen=True)
class PathStep:
    """One step of selection. `terms` holds `(column, label, effect size)` of each term.

    Only the published method has `lambdas`.
    """

    lambdas: tuple[float, float] | None
    criterion: float
    terms: tuple[tuple[str, Label, float], ...]


@dataclass(frozen=True)
class RunnerUp:
    """A structure that lost by `margin`. `changes` holds each `(column, label)` that differs."""

    margin: float
    changes: tuple[tuple[str, Label], ...]


@dataclass(frozen=True)
class StageRecord:
    """A stage's iteration count (`rounds`), and whether it ended before its limit (`settled`)."""

    name: str
    rounds: int
    settled: bool


@dataclass(frozen=True, eq=False)
class Results:
    """Everything that a fit produces and a model file stores.

    Attributes
    ----------
    effects
        One entry for each covariate, then for each cycle of a date. Column indexes refer to it.
    covariance
        The covariance of the fixed coefficients: the intercept, then those of `get_bases()`.
    hat
        The inverse of the penalised Z'Z, in the same order. It gives the leverages.
    pairs
        The interactions.
    moments
        The covariance over the training rows of each term's effect and first basis function,
        from which missing effects are imputed. If it is None, a missing covariate predicts NaN.
    gap_covariance
        For each nonzero `gap_shift`, its covariance with the coefficients and then those shifts.
    series
        The autocorrelated components that predictions include.
    tails
        The variance that effects have beyond the data.
    interaction_scores
        One entry for each column that has an interaction which `contrast` can add. None if the fit
        did not search for interactions.
    """

    options: Options
    response: Variable
    effects: tuple[Effect, ...]
    intercept: float
    covariance: Floats
    hat: Floats
    noise: ErrorDistribution
    facts: Facts
    path: tuple[PathStep, ...]
    runners_up: tuple[RunnerUp, ...]
    stages: tuple[StageRecord, ...]
    pairs: tuple[InteractionEffect, ...]
    groups: tuple[GroupEffects, ...]
    link: Link
    moments: Floats | None
    gap_covariance: Floats | None = None
    series: tuple[SeriesEffects, ...] = ()
    tails: tuple[TailVariance, ...] = ()
    interaction_scores: tuple[InteractionScores, ...] | None = None

    def get_fitted_terms(self) -> list[FittedTerm]:
        """Return the main effects that are in the model, in column order."""
        return [
            effect.part
            for effect in self.effects
            if effect.part and effect.label in IN_MODEL_LABELS
        ]

    def get_bases(self) -> list[Basis]:
        """Return the bases of the main effects and interactions, in the order of `covariance`."""
        main_bases = [fitted_term.term for fitted_term in self.get_fitted_terms()]
        return main_bases + [interaction.term for interaction in self.pairs]

    def get_parent_names(self, interaction: InteractionEffect) -> tuple[str, str]:
        first, second = (self.effects[index].column.name for index in interaction.term.parents)
        return first, second

    def find_column_index(self, name: str) -> int | None:
        """Return the index in `effects` of the covariate or date cycle `name`, or None."""
        return next(
            (i for i, effect in enumerate(self.effects) if effect.column.name == name), None
        )

    def get_source_index(self, column_index: int) -> int:
        """Return the index of a cycle's date column, or `column_index` for any other column."""
        column = self.effects[column_index].column
        if column.cycle is None:
            return column_index
        return self.find_column_index(column.variable.source) or 0

    def get_groups_by_name(self) -> dict[str, GroupEffects]:
        """Return the groupings by name. A nested one is named as "outer/inner"."""
        return {
            "/".join(self.effects[index].column.name for index in groups.columns): groups
            for groups in self.groups
        }

    def get_series_by_name(self) -> dict[str, SeriesEffects]:
        """Return the series, named as "ar(time)" or, within groups, as "ar(time | group)"."""
        named = {}
        for series in self.series:
            group = "" if series.within is None else f" | {self.effects[series.within].column.name}"
            named[f"ar({series.time.name}{group})"] = series
        return named

    def find_column_groups(self, column_index: int) -> GroupEffects | None:
        """Return the random effects that take the place of a column's main effect, or None."""
        if self.effects[column_index].part is not None:
            return None
        return next((groups for groups in self.groups if groups.columns[-1] == column_index), None)

    def get_interactions_by_name(self) -> dict[str, InteractionEffect]:
        """Return the interactions, named as "first:second"."""
        return {
            ":".join(self.get_parent_names(interaction)): interaction for interaction in self.pairs
        }
