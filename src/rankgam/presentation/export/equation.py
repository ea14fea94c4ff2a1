"""The prediction equation of a model, written term by term in any `Dialect`."""

import math
import warnings
from functools import cache

import numpy as np

from rankgam.arrays import Floats
from rankgam.data.cycles import EPOCH_WEEKDAY, PHASE_RESOLUTION, WEEKDAY_NAMES
from rankgam.design.terms.basis import CUBIC_ORDER, Basis, CyclicBasis, SplineBasis
from rankgam.errors import RankGAMWarning
from rankgam.options import require_choice
from rankgam.presentation.export.dialect import Dialect
from rankgam.presentation.export.spreadsheet import SpreadsheetDialect
from rankgam.presentation.export.sql import SqlDialect
from rankgam.presentation.formatting import format_names
from rankgam.results import FittedTerm, GroupEffects, InteractionEffect, Results

LOG_BASES = {"log": math.e, "log1p": math.e, "log2": 2, "log10": 10}
DATE_KEYS_PER_DAY = 1e6  # dates are rounded to integer keys, so that equality is exact


def export_equation(results: Results, format: str) -> str:
    """Return the equation for `Model.predict` in `format`: "text", "sql" or "spreadsheet".

    It leaves out `results.series`, with a warning.
    """
    require_choice("format", format, ("text", "sql", "spreadsheet"))
    if results.series:
        message = (
            f"The equation leaves out the autocorrelated error, "
            f"{format_names(list(results.get_series_by_name()))}, so it differs from predict near "
            "the fitted times. contributions() gives the difference."
        )
        warnings.warn(message, RankGAMWarning, stacklevel=3)
    dialect: Dialect
    if format == "spreadsheet":
        dialect = SpreadsheetDialect(_find_input_names(results))
    elif format == "sql":
        dialect = SqlDialect()
    else:
        dialect = Dialect()
    writer = _EquationWriter(results, dialect)
    terms = [dialect.format_number(results.intercept)]
    terms += map(writer.format_main_effect, results.get_fitted_terms())
    if format != "text":  # so that a missing value gives no result, as in a fitted term
        columns = (results.effects[index].column for index in _find_indicator_columns(results))
        terms += [f"0 * {dialect.format_column(column)}" for column in columns]
    terms += map(writer.format_interaction, results.pairs)
    for name, groups in results.get_groups_by_name().items():
        if groups.in_model:
            terms.append(writer.format_random_effect(name, groups))
    prediction = writer.format_inverse_link(dialect.format_sum(terms))
    return dialect.format_equation(results.response.name, prediction)


def _find_indicator_columns(results: Results) -> list[int]:
    """Return the indexes of the columns that enter the model only by their missingness."""
    effects = enumerate(results.effects)
    return [index for index, effect in effects if effect.gap_shift and effect.label == "zero"]


def _find_input_names(results: Results) -> list[str]:
    """Return the distinct names of the table columns that the equation reads, in model order."""
    column_indices = {term.column for term in results.get_fitted_terms()}
    column_indices.update(_find_indicator_columns(results))
    for groups in results.groups:
        if groups.in_model:
            column_indices.update(groups.columns)
            column_indices.update(column_index for column_index, _, _ in groups.slopes)
    names = (results.effects[index].column.variable.source for index in sorted(column_indices))
    return list(dict.fromkeys(names))


class _EquationWriter:
    """Writes the terms of `results` as expressions, and adds their definitions to `dialect`."""

    def __init__(self, results: Results, dialect: Dialect) -> None:
        self._results = results
        self._dialect = dialect
        self._columns = [effect.column for effect in results.effects]
        # Cached, so that the definitions of each covariate are added only once.
        self._get_covariate = cache(self._format_covariate)

    def format_main_effect(self, term: FittedTerm) -> str:
        """Return `term` inline if it is linear, and otherwise as the definition f(name)."""
        function = term.term.combine_functions(term.coefficients)
        expression = self._format_function(term.column, function)
        # A basis without interior knots has three intervals: its range, and two tails.
        if self._results.effects[term.column].label == "linear" and function.interval_count == 3:
            return expression
        return self._dialect.define(f"f({self._columns[term.column].name})", expression)

    def format_interaction(self, interaction: InteractionEffect) -> str:
        """Return `interaction` as the definition f(a:b), clipped as in `Model.predict`.

        With m the sum of the two main effects, held constant beyond their ranges, and j the sum of
        m and the interaction, the result is `clip(j, *interaction.bounds) - m`. An interaction
        with a monotone column is not clipped.
        """
        dialect = self._dialect
        name = ":".join(self._results.get_parent_names(interaction))
        parents = interaction.term.parents
        products = self._format_products(name, interaction)
        if any(self._columns[column_index].sign for column_index in parents):
            return dialect.define(f"f({name})", dialect.format_sum(products))
        parent_terms = [term for term in self._results.get_fitted_terms() if term.column in parents]
        main_effects = []
        for number, term in enumerate(parent_terms, start=1):
            function = term.term.combine_functions(term.coefficients).with_constant_tails()
            expression = self._format_function(term.column, function)
            main_effects.append(dialect.define(f"m{number}[{name}]", expression))
        main_sum = dialect.define(f"m[{name}]", dialect.format_sum(main_effects))
        joint = dialect.define(f"j[{name}]", dialect.format_sum([main_sum, *products]))
        clipped = self._format_clip(joint, *interaction.bounds)
        return dialect.define(f"f({name})", f"{clipped} - {main_sum}")

    def format_random_effect(self, name: str, groups: GroupEffects) -> str:
        """Return the sum of the random intercept and slopes of `groups`, each looked up by group.

        An unseen group has an effect of zero on the median, unless it is a factor's level and
        `unseen="error"`. It would shift any other quantile, and so gets no prediction there.
        """
        dialect, options = self._dialect, self._results.options
        accepts_unseen = groups.origin != "factor" or options.unseen == "average"
        default = 0.0 if accepts_unseen and options.quantile == 0.5 else None
        multipliers = [""]  # the intercept has none
        for column_index, centre, scale in groups.slopes:
            centred = dialect.format_difference(self._get_covariate(column_index), centre)
            multipliers.append(f" * {centred} / {dialect.format_number(scale)}")
        terms = []
        for j, (effects, multiplier) in enumerate(zip(groups.effects.T, multipliers, strict=True)):
            lookup = self._format_group_lookup(groups, effects, default)
            terms.append(dialect.define(f"re({name}){j or ''}", lookup) + multiplier)
        return dialect.format_sum(terms)

    def format_inverse_link(self, linear_predictor: str) -> str:
        """Return the prediction from `linear_predictor`, with the inverse link and any limits."""
        dialect, link = self._dialect, self._results.link
        if link.name == "identity" and link.floor is None and link.cap is None:
            return linear_predictor
        eta = dialect.define("linear_predictor", linear_predictor)
        if link.name == "identity":
            prediction = eta
        elif link.name == "log":
            prediction = dialect.format_call("exp", eta)
        else:
            prediction = dialect.format_power(dialect.format_call("max", eta, "0"), 2)
        if link.floor is not None and not link.below:
            prediction = dialect.format_call("max", prediction, dialect.format_number(link.floor))
        for censoring, operator, limit in (
            (link.below, "<=", link.floor),
            (link.above, ">=", link.cap),
        ):
            if censoring:
                prediction = dialect.format_conditional(
                    f"{eta} {operator} {dialect.format_number(censoring.limit, is_exact=True)}",
                    dialect.format_number(limit or 0, is_exact=True),
                    prediction,
                )
        return prediction

    def _format_products(self, name: str, interaction: InteractionEffect) -> list[str]:
        """Return the centring constant of `interaction`, followed by its products g_k(a) h_k(b).

        The singular value decomposition of the coefficient matrix gives the fewest such products.
        """
        dialect, basis = self._dialect, interaction.term
        matrix = basis.to_coefficient_matrix(interaction.coefficients)
        left, singular_values, right = np.linalg.svd(matrix, full_matrices=False)
        products = [dialect.format_number(-basis.means.dot(interaction.coefficients))]
        for k in np.flatnonzero(singular_values > 1e-12 * singular_values[0]):
            vectors = left[:, k] * singular_values[k], right[k]
            factors = []
            for letter, column_index, margin, coefficients in zip(
                "gh", basis.parents, basis.margins, vectors, strict=True
            ):
                function = margin.combine_functions(coefficients)
                expression = self._format_function(column_index, function)
                factors.append(dialect.define(f"{letter}{k + 1}[{name}]", expression))
            products.append(" * ".join(factors))
        return products

    def _format_group_lookup(
        self, groups: GroupEffects, values: Floats, default: float | None
    ) -> str:
        """Return a lookup of one of `values` for each of `groups`, and `default` for any other."""
        dialect = self._dialect
        first_column = self._columns[groups.columns[0]]
        if len(groups.columns) == 1 and first_column.kind == "factor":
            levels = [first_column.levels[int(key)] for key in groups.keys]
            return dialect.format_level_lookup(first_column, levels, values, default)
        if first_column.kind == "date":
            days = self._get_covariate(groups.columns[0])
            scaled_days = f"{days} * {dialect.format_number(DATE_KEYS_PER_DAY)}"
            key = dialect.format_call("floor", f"{scaled_days} + 0.5")
            keys = np.floor(groups.keys * DATE_KEYS_PER_DAY + 0.5)
            return dialect.format_key_lookup(key, keys, values, default)
        terms = [
            f"{dialect.format_number(stride)} * {self._get_covariate(column_index)}"
            for column_index, stride in zip(groups.columns, groups.strides, strict=True)
        ]
        key = f"({dialect.format_sum(terms)})"
        return dialect.format_key_lookup(key, groups.keys, values, default)

    def _format_function(self, column_index: int, function: Basis) -> str:
        """Return `function`, a basis of one function, of the covariate at `column_index`."""
        if isinstance(function, SplineBasis):
            return self._format_spline(self._get_covariate(column_index), function)
        column = self._columns[column_index]
        values = function.pieces[: len(column.levels), 0]
        if column.cycle:  # the only cycle that is a factor is the day of the week
            days = [WEEKDAY_NAMES.index(level) for level in column.levels if level in WEEKDAY_NAMES]
            weekday = self._get_covariate(column_index)
            return self._dialect.format_key_lookup(
                weekday, np.array(days), values[: len(days)], 0.0
            )
        default = 0.0 if self._results.options.unseen == "average" else None
        return self._dialect.format_level_lookup(column, column.levels, values, default)

    def _format_spline(self, x: str, spline: SplineBasis) -> str:
        """Return `spline` in `x` as a piecewise cubic, or as slope * (x - root) if it is linear.

        `spline.pieces` are polynomials in the fraction of each interval, including two tails that
        are each as wide as the knots' range. They are rescaled here to the units of `x`.
        """
        dialect, knots = self._dialect, spline.edges
        span = knots[-1] - knots[0]
        origins = np.append(knots[0] - span, knots)
        widths = np.diff(origins, append=knots[-1] + span)
        cubics = spline.pieces.reshape(-1, CUBIC_ORDER) / widths[:, None] ** np.arange(CUBIC_ORDER)
        if isinstance(spline, CyclicBasis):
            wrapped = self._format_modulo(x, knots[0], span)
            return dialect.format_piecewise(wrapped, knots[1:-1], origins[1:-1], cubics[1:-1])
        intercept, slope = cubics[1, :2]
        has_one_slope = np.ptp(cubics[:, 1]) <= 1e-9 * abs(slope)
        if len(knots) == 2 and has_one_slope and not cubics[:, 2:].any():
            root = knots[0] - intercept / slope if slope else 0.0
            return f"{dialect.format_number(slope)} * {dialect.format_difference(x, root)}"
        # The left tail is linear. Move its origin to the first knot.
        cubics[0, 0] += span * cubics[0, 1]
        origins[0] = knots[0]
        return dialect.format_piecewise(x, knots, origins, cubics)

    def _format_covariate(self, column_index: int) -> str:
        """Return the covariate at `column_index` as a phase, level index or transformed number."""
        dialect, column = self._dialect, self._columns[column_index]
        if column.cycle:
            return dialect.define(column.name, self._format_phase(column_index))
        if column.kind == "factor":
            indices = np.arange(float(len(column.levels)))
            lookup = dialect.format_level_lookup(column, column.levels, indices, len(indices))
            return dialect.define(f"index({column.name})", lookup)
        x = dialect.format_column(column)
        transform = column.variable.transform
        if transform not in LOG_BASES:
            return dialect.format_call(transform, x) if transform else x
        logarithm = dialect.format_call("ln", f"1 + {x}" if transform == "log1p" else x)
        if LOG_BASES[transform] == math.e:
            return logarithm
        return f"({logarithm} / {dialect.format_number(math.log(LOG_BASES[transform]))})"

    def _format_phase(self, column_index: int) -> str:
        """Return the month, hour or weekday for the cycle at `column_index`, from its source."""
        dialect = self._dialect
        cycle = self._columns[column_index].cycle
        source = self._columns[self._results.get_source_index(column_index)]
        x = dialect.format_column(source)
        if cycle == "year" and source.kind == "date":
            return dialect.format_month(source)
        if cycle == "year":  # a decimal year, rounded to a tenth of a month
            tenths = dialect.format_call("floor", f"120 * {x} + 0.5")
            return f"1 + {tenths} / {dialect.format_number(10)}"
        if cycle == "day":
            return f"24 * {x}"
        offset = dialect.format_number(EPOCH_WEEKDAY + PHASE_RESOLUTION / 24, is_exact=True)
        day = dialect.format_call("floor", f"{x} + {offset}")
        return self._format_modulo(day, 0, len(WEEKDAY_NAMES))

    def _format_modulo(self, x: str, start: float, period: float) -> str:
        """Return `x` reduced modulo `period` to the interval [start, start + period)."""
        dialect = self._dialect
        divisor = dialect.format_number(period, is_exact=True)
        shifted = dialect.format_difference(x, start)
        quotient = dialect.format_call("floor", f"{shifted} / {divisor}")
        return f"({x} - {divisor} * {quotient})"

    def _format_clip(self, x: str, low: float, high: float) -> str:
        """Return `x` clipped to the interval [low, high]."""
        dialect = self._dialect
        low_text = dialect.format_number(low)
        capped = dialect.format_call("min", x, dialect.format_number(high))
        return dialect.format_conditional(f"{x} < {low_text}", low_text, capped)
