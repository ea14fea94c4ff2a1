"""The methods of a fitted model that tabulate its terms and effects. They need no rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from rankgam.data.links import MAX_LOG_RESPONSE
from rankgam.errors import InputError
from rankgam.options import validate_level, validate_quantile_levels
from rankgam.prediction import effects, groups, interactions, overview, scale
from rankgam.prediction.fitted_base import FittedBase


class TableMethods(FittedBase):
    """Tables of terms, coefficients, effects and the error scale."""

    def terms(self, cycles: bool = False) -> pd.DataFrame:
        """Return each covariate's label, its probability, degrees of freedom, sizes and tests.

        Parameters
        ----------
        cycles : bool, default False
            Whether each cycle of a date has a row, named as ``"date (year)"``. The date's own row
            then describes its trend.

        Returns
        -------
        DataFrame
            Sizes are root mean squares in units of the response. Tests are made with the term in
            the model, also for one labelled zero.

        Examples
        --------
        >>> model.terms().label["origin"]
        'factor'
        """
        return overview.build_term_table(self._results, cycles)

    def interactions(self) -> pd.DataFrame:
        """Return the interactions in the model, largest first.

        Returns
        -------
        DataFrame
            `first`, `second`, `form`, `edf`, `effect_size`, `p_value` and `borderline`, indexed as
            ``"first:second"``.

        Examples
        --------
        >>> rankgam.fit(cars, "mpg ~ weight * year").interactions().index.tolist()
        ['weight:year']
        """
        return overview.build_interaction_table(self._results)

    def groups(self, name: str | None = None) -> pd.DataFrame:
        """Return the standard deviation of each random effect, or the effects of one grouping.

        Parameters
        ----------
        name : str, optional
            A grouping, as named in the `grouping` column.

        Returns
        -------
        DataFrame
            `grouping`, `effect`, `groups`, `spread`, a slope's `correlation` with the intercept,
            and `p_value`. The last row is the residual standard deviation. With a name: `group`,
            `effect`, `estimate` and `std_error`. Intercepts are at the mean of any slope's column.

        Examples
        --------
        >>> rankgam.fit(cars, "mpg ~ weight + re(year)").groups().grouping.tolist()
        ['year', '(residual)']
        """
        if name is None:
            return groups.build_variance_component_table(self._results)
        return groups.build_random_effect_table(self._results, name)

    def coefficients(self, level: float = 0.95) -> pd.DataFrame:
        """Return the slopes of the linear terms, and each factor level's contrast with the first.

        Parameters
        ----------
        level : float, default 0.95
            The coverage of the intervals.

        Returns
        -------
        DataFrame
            `estimate`, `std_error`, `lower`, `upper` and `p_value`.

        Examples
        --------
        >>> model.coefficients().filter(like="origin", axis=0).shape
        (2, 5)
        """
        table = effects.build_coefficient_table(self._estimates, validate_level(level))
        return self._add_percent_columns(table)

    def effect(
        self,
        name: str,
        at: Any = None,
        simultaneous: bool = False,
        *,
        level: float = 0.95,
        slope: bool = False,
        by: str | Mapping[str, Any] | None = None,
        cycle: str | None = None,
    ) -> pd.DataFrame:
        """Return a covariate's centred effect, with its confidence band.

        Parameters
        ----------
        name : str
            The covariate. An interaction's name gives its two columns' joint effect, over a grid.
        at : value or list, optional
            The default is a grid over its range, or its levels.
        simultaneous : bool, default False
            Whether the band covers the whole curve at once, and not pointwise.
        level : float, default 0.95
            The coverage of the intervals.
        slope : bool, default False
            Whether to give the curve's derivative instead.
        by : str or dict, optional
            Another covariate, or one with a list of its values: the effect is given at each of
            those, or at its levels or a few typical values. Otherwise it is the average over the
            rows.
        cycle : {'year', 'week', 'day'}, optional
            Which cycle of a date, by month from 1, by weekday or by hour. Otherwise its trend.

        Returns
        -------
        DataFrame
            `value`, `effect` or `slope`, `std_error`, `lower` and `upper`. With `by`, also `by`,
            and `supported`: whether rows lie near that combination.

        Examples
        --------
        >>> model.effect("weight", at=[2000, 3000]).effect.is_monotonic_decreasing
        True
        """
        if cycle is not None:
            name = self._estimates.get_cycle_name(name, cycle)
        table = self._build_effect_table(name, at, simultaneous, validate_level(level), slope, by)
        return self._add_percent_columns(table)

    def contrast(
        self,
        name: str,
        start: Any,
        end: Any,
        level: float = 0.95,
        *,
        given: Mapping[str, Any] | None = None,
    ) -> pd.Series:
        """Return the change in the response from one value or level of a covariate to another.

        A covariate labelled zero is added to the model for this, as a linear term or a factor. So
        are its interactions with the columns in `given`, unshrunk, if the fit searched for
        interactions. A `RankGAMWarning` says if the model stored no estimate of one.

        Parameters
        ----------
        name : str
            The covariate.
        start, end : number, date or level
        level : float, default 0.95
            The coverage of the intervals.
        given : dict, optional
            Values of other covariates. The change is averaged over the rows' values of the rest.

        Returns
        -------
        Series
            `estimate`, `std_error`, `lower`, `upper` and `p_value`.

        Examples
        --------
        >>> print(model.contrast("weight", 2000, 3000).upper < 0)
        True
        """
        level = validate_level(level)
        given = {} if given is None else given
        contrast = effects.compute_contrast(self._estimates, name, [start, end], level, given)
        return self._add_percent_columns(contrast)

    def centiles(
        self, name: str, quantiles: Any = scale.DEFAULT_CENTILES, at: Any = None
    ) -> pd.DataFrame:
        """Return quantiles of the response along one covariate, with other effects at their mean.

        Parameters
        ----------
        name : str
            The covariate.
        quantiles : list of float, optional
            The default is those of a growth chart, from 0.03 to 0.97.
        at : value or list, optional
            The default is a grid over its range, or its levels.

        Returns
        -------
        DataFrame
            A column for each quantile, indexed by the covariate's values.

        Examples
        --------
        >>> model.centiles("weight", [0.1, 0.9], at=[2000, 3000]).shape
        (2, 2)
        """
        levels = validate_quantile_levels(quantiles)
        return scale.build_centile_table(self._estimates, name, levels, at)

    def spread(self, name: str | None = None, at: Any = None) -> pd.DataFrame:
        """Return how the error scale varies, as a robust standard deviation on the link scale.

        Parameters
        ----------
        name : str, optional
            A covariate.
        at : value or list, optional
            The default is a grid over its range, or its levels.

        Returns
        -------
        DataFrame
            For each column that changes it: the `least` and the `greatest` scale along it, and
            their `ratio`. With a name: `value` and `spread`.

        Examples
        --------
        >>> model.spread("weight", [2000, 3000]).spread.is_monotonic_decreasing
        True
        """
        if name is None:
            return scale.build_scale_range_table(self._estimates)
        return scale.build_scale_table(self._estimates, name, at)

    def concurvity(self) -> pd.Series:
        """Return the fraction of each selected term's effect that the other terms can reproduce.

        Returns
        -------
        Series
            From 0 to 1.

        Examples
        --------
        >>> print(model.concurvity()["weight"] > 0.5)
        True
        """
        return overview.build_concurvity_table(self._results)

    def path(self) -> pd.DataFrame:
        """Return the changes of labels that led to the model, or the published method's SCAD path.

        Returns
        -------
        DataFrame
            Each covariate's label and size at each step. Only the SCAD path has lambdas.

        Examples
        --------
        >>> print(model.path().criterion.min())
        0.0
        """
        return overview.build_path_table(self._results)

    def runners_up(self) -> pd.DataFrame:
        """Return the best structures that were not selected.

        Returns
        -------
        DataFrame
            A row for each label in which one differs, with the margin by which it lost.

        Examples
        --------
        >>> model.runners_up().margin.is_monotonic_increasing
        True
        """
        return overview.build_runner_up_table(self._results)

    def _build_effect_table(
        self, name: str, at: Any, simultaneous: bool, level: float, slope: bool, by: Any
    ) -> pd.DataFrame:
        """Return the joint, conditional, random or main effect that `name` and `by` select."""
        results, estimates = self._results, self._estimates
        is_covariate = results.find_column_index(name) is not None
        if not is_covariate and (interaction := results.get_interactions_by_name().get(name)):
            if at is not None or simultaneous or slope or by is not None:
                raise InputError(
                    "An interaction's joint effect takes only a level. Use one column, and by=."
                )
            return interactions.build_joint_effect_table(estimates, interaction, level)
        if by is not None:
            return interactions.build_conditional_effect_table(
                estimates, name, by, at, level, simultaneous, slope
            )
        if grouping := estimates.find_groups(name):
            return effects.build_group_effect_table(
                results, grouping, at, level, simultaneous, slope
            )
        estimate = estimates.get_by_name(name)
        return effects.build_effect_table(estimate, at, level, simultaneous, slope)

    def _add_percent_columns[T: (pd.DataFrame, pd.Series[Any])](self, table: T) -> T:
        """Under the log link, add each estimate and its interval as a percentage change."""
        if self._results.link.name == "log":
            estimate = next(name for name in ("estimate", "effect", "slope") if name in table)
            sources = {"percent": estimate, "percent_lower": "lower", "percent_upper": "upper"}
            for name, source in sources.items():
                table[name] = 100 * np.expm1(np.minimum(table[source], MAX_LOG_RESPONSE))
        return table
