"""One covariate's coefficients and their covariance, optionally conditional on other covariates."""

import warnings
from collections import Counter
from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtr, stdtrit

from rankgam.arrays import Floats, Ints
from rankgam.data.cycles import CYCLE_PERIODS
from rankgam.data.dates import to_datetimes
from rankgam.data.formula import TRANSFORMS, Variable
from rankgam.data.names import quote_value, require_column
from rankgam.data.schema import Column, read_numeric_values
from rankgam.design.terms.basis import Basis, SplineBasis
from rankgam.errors import ExtrapolationWarning, InputError
from rankgam.options import require_choice
from rankgam.prediction.new_rows import encode_levels
from rankgam.prediction.redaction import require_levels
from rankgam.results import IN_MODEL_LABELS, Effect, GroupEffects, Results

INFERENCE_COLUMNS = ["estimate", "std_error", "lower", "upper", "p_value"]
LAST_KNOT_INSET = (
    1e-9  # moves a position at the last knot from the right tail into the last interval
)

TermColumns = int | tuple[int, int]  # a main effect's column index, or an interaction's two


def compute_t_critical_value(df: float, level: float) -> float:
    """Return the critical value of a two-sided t interval with coverage `level`."""
    return float(stdtrit(df, 0.5 + level / 2))


def compute_t_inference(estimates: Floats, std_errors: Floats, df: float, level: float) -> Floats:
    """Return a row of `INFERENCE_COLUMNS` for each estimate. A zero standard error gives p = 1."""
    half_widths = compute_t_critical_value(df, level) * std_errors
    t_statistics = np.abs(estimates) / np.where(std_errors > 0, std_errors, np.inf)
    p_values = 2 * stdtr(df, -t_statistics)
    return np.column_stack(
        [estimates, std_errors, estimates - half_widths, estimates + half_widths, p_values]
    )


def uses_source_units(column: Column) -> bool:
    """Return whether a transformed `column` goes by its source's name, as `x` for `log(x)`."""
    return column.variable.transform in TRANSFORMS and column.name == column.variable.source


def encode_values(column: Column, at: Any) -> Floats:
    """Convert the user's value or values `at` to numbers, days since 1970 or level indexes.

    If `column` uses its source's units, its transform is applied.
    """
    series = pd.Series(at if pd.api.types.is_list_like(at) else [at]).reset_index(drop=True)
    if column.kind == "factor":
        values = encode_levels(series, column, "error")
    else:
        variable = (
            column.variable if uses_source_units(column) else Variable(column.name, column.name)
        )
        values, _ = read_numeric_values(series, variable, column.kind)
    if np.isnan(values).any():
        raise InputError(
            f"A requested value of {quote_value(column.name)} is missing. Leave it out."
        )
    return values


def decode_values(column: Column, values: Floats) -> Any:
    """Convert encoded `values` back to level labels, dates or numbers: undo `encode_values`."""
    if column.kind == "factor":
        return [column.levels[int(index)] for index in values]
    if uses_source_units(column):
        return TRANSFORMS[str(column.variable.transform)].inverse(values)
    return to_datetimes(values) if column.kind == "date" else values


@dataclass(frozen=True, eq=False)
class EffectEstimate:
    """A covariate's effect as `bases` times `coefficients`, with `df` for its t intervals.

    The first basis is the main effect's. Any others are interactions at fixed values of their other
    parent.
    """

    effect: Effect
    bases: tuple[Basis, ...]
    coefficients: Floats
    covariance: Floats
    df: float

    def encode_and_check_range(self, at: Any) -> Floats:
        """Encode `at`, and warn of values over one range beyond the data: likely a unit error."""
        values = encode_values(self.effect.column, at)
        low, high = self.effect.extent or (-np.inf, np.inf)
        if self.effect.extent and isinstance(basis := self.bases[0], SplineBasis):
            low, high = min(low, basis.edges[0]), max(high, basis.edges[-1])  # with any clusters
        if count := np.count_nonzero((values < 2 * low - high) | (values > 2 * high - low)):
            warnings.warn(
                ExtrapolationWarning(int(count), len(values), (self.effect.column.name,)),
                stacklevel=5,
            )
        return values

    def build_design_matrix(self, values: Floats, slope: bool = False) -> Floats:
        """Return the basis functions at the encoded `values`, or their derivatives if `slope`."""
        blocks = []
        for basis in self.bases:
            positions = basis.to_positions(values)
            if slope and isinstance(basis, SplineBasis):
                is_last_knot = positions == basis.interval_count - 1
                positions = np.where(is_last_knot, positions - LAST_KNOT_INSET, positions)
                blocks.append(basis.compute_derivative().evaluate(positions))
            else:
                blocks.append(basis.evaluate(positions))
        return np.hstack(blocks)

    def evaluate_combinations(self, design: Floats) -> tuple[Floats, Floats]:
        """Return `design @ coefficients` and its standard errors."""
        variances = np.einsum("ij,ij->i", design.dot(self.covariance), design)
        estimates = design.dot(self.coefficients) + 0.0  # the addition turns -0.0 into 0.0
        return estimates, np.sqrt(np.maximum(variances, 0))

    def compute_inference(self, design: Floats, level: float) -> Floats:
        """Return `INFERENCE_COLUMNS` for `design @ coefficients`. p is NaN if untestable."""
        inference = compute_t_inference(*self.evaluate_combinations(design), self.df, level)
        if self.effect.freedom == 0:
            inference[:, -1] = np.nan
        return inference

    def with_term_included(self) -> EffectEstimate:
        """Return the estimate b that a dropped term would have in the model, or else `self`.

        Its covariance is `I - b b'`.
        """
        b = self.effect.put_back
        if b is None:
            return self
        return replace(self, coefficients=b, covariance=self.covariance - b[:, None] * b)


class EffectEstimates:
    """Looks up the `EffectEstimate` of each covariate in `results`.

    A transformed covariate is also found by its source's name, if no other has that source.
    """

    def __init__(self, results: Results) -> None:
        self.results = results
        self._column_indexes = {
            effect.column.name: index for index, effect in enumerate(results.effects)
        }
        source_counts = Counter(effect.column.variable.source for effect in results.effects)
        for index, effect in enumerate(results.effects):
            source = effect.column.variable.source
            if source_counts[source] == 1:
                self._column_indexes.setdefault(source, index)
        terms: list[TermColumns] = [
            *(fitted_term.column for fitted_term in results.get_fitted_terms()),
            *(interaction.term.parents for interaction in results.pairs),
        ]
        offsets = accumulate((basis.size for basis in results.get_bases()), initial=1)
        self._coefficient_indexes = {
            term: np.arange(start, stop)
            for term, (start, stop) in zip(terms, pairwise(offsets), strict=True)
        }

    def find_groups(self, name: str) -> GroupEffects | None:
        """Return the random effects for which `name` is the grouping column, or None."""
        if name not in self._column_indexes:
            return None
        return self.results.find_column_groups(self._column_indexes[name])

    def get_cycle_name(self, name: str, cycle: str) -> str:
        """Return the name of the term for the `cycle` of the date `name`, or raise `InputError`."""
        require_choice("cycle", cycle, tuple(CYCLE_PERIODS))
        cycle_name = f"{name} ({cycle})"
        if cycle_name not in self._column_indexes:
            self.get_column_index(name)  # an unknown column has its own error
            raise InputError(
                f"Column {quote_value(name)} has no cycle over the {cycle}: it is not a date, or "
                "its dates span too few periods or are too coarse. For a number, give its period "
                "in cyclic."
            )
        return cycle_name

    def get_column_index(self, name: str) -> int:
        """Return the index of the covariate `name`. Raise `InputError` if it has no estimate."""
        if name not in self._column_indexes:
            require_column(name, list(self._column_indexes), "a covariate of the model")
        if self.find_groups(name):
            raise InputError(
                f"Column {quote_value(name)} marks groups. For their effects and slopes, use "
                "groups()."
            )
        index = self._column_indexes[name]
        effect = self.results.effects[index]
        if effect.label == "zero":
            require_levels(effect.column)
        if effect.part is None:
            raise InputError(
                f"Column {quote_value(name)} is {effect.label} and has no estimate. See the "
                "summary."
            )
        return index

    def get_column(self, name: str) -> Column:
        """Return the covariate's column, renamed to `name`, which decides its units."""
        column = self.results.effects[self.get_column_index(name)].column
        return replace(column, variable=replace(column.variable, name=name))

    def get_by_name(self, name: str, given: Mapping[int, float] = {}) -> EffectEstimate:
        """Return the estimate of `get_by_index`, with its column renamed to `name`."""
        estimate = self.get_by_index(self.get_column_index(name), given)
        return replace(estimate, effect=replace(estimate.effect, column=self.get_column(name)))

    def get_by_index(self, column_index: int, given: Mapping[int, float] = {}) -> EffectEstimate:
        """Return a column's main effect plus its interactions with the columns in `given`.

        `given` maps column indexes to encoded values. Interactions with other columns average zero.
        """
        effect = self.results.effects[column_index]
        df = self.results.facts.freedom if effect.freedom is None else max(effect.freedom, 1)
        assert effect.part is not None
        if column_index in given:
            raise InputError(
                f"Column {quote_value(effect.column.name)} is given for its own effect. Name "
                "another."
            )
        main_basis = effect.part.term
        if effect.label not in IN_MODEL_LABELS:
            identity = np.eye(main_basis.size)
            return EffectEstimate(effect, (main_basis,), effect.part.coefficients, identity, df)
        bases = [main_basis]
        coefficients = [effect.part.coefficients]
        terms: list[TermColumns] = [column_index]
        for interaction in self.results.pairs:
            parents = interaction.term.parents
            for margin, other in enumerate(parents[::-1]):
                if parents[margin] == column_index and other in given:
                    bases.append(interaction.term.build_conditional_basis(margin, given[other]))
                    coefficients.append(interaction.coefficients)
                    terms.append(parents)
        covariance = self._get_covariance(terms)
        return EffectEstimate(effect, tuple(bases), np.concatenate(coefficients), covariance, df)

    def find_conditional_indexes(self, column_index: int, given: Container[int]) -> Ints:
        """Return the indexes that `get_by_index` selects among all of a column's coefficients."""
        is_selected: list[bool] = []
        for term, indexes in self._coefficient_indexes.items():
            columns = (term,) if isinstance(term, int) else term
            if column_index in columns:
                is_given = all(other in given for other in columns if other != column_index)
                is_selected += [is_given] * len(indexes)
        return np.flatnonzero(is_selected)

    def get_joint_covariance(self, first: int, second: int) -> Floats:
        """Return the covariance of two main effects and their interaction, in that order."""
        return self._get_covariance([first, second, (first, second)])

    def _get_covariance(self, terms: list[TermColumns]) -> Floats:
        indexes = np.concatenate([self._coefficient_indexes[term] for term in terms])
        return self.results.covariance[np.ix_(indexes, indexes)]
