"""One-line descriptions of main effects, derived from the tables of `Model.effect`.

Throughout, `is_log` means that the link is the logarithm, so that changes are percentages.
"""

import numpy as np
import pandas as pd

from rankgam.arrays import Floats
from rankgam.data.cycles import DAYS_IN_YEAR
from rankgam.data.levels import MISSING_LEVEL
from rankgam.data.schema import Column
from rankgam.prediction.estimates import decode_values
from rankgam.prediction.fitted import FittedModel
from rankgam.presentation.formatting import (
    choose_significant_digits,
    format_axis_value,
    format_name,
    format_number,
    format_phase,
)
from rankgam.presentation.response import to_percent_change
from rankgam.results import Effect

# A monotone segment of a smooth is reported if its change exceeds both this fraction of the
# effect's range over the central rows and this many standard errors. Another sample would not
# reproduce a smaller one.
MIN_SEGMENT_RANGE_FRACTION = 0.08
MIN_SEGMENT_STANDARD_ERRORS = 1.5
CENTRAL_ROW_QUANTILES = (0.1, 0.9)
# A tercile of the rows is flat if its slope is below the first fraction of the steepest slope. A
# trend is nearly linear if every tercile's slope is above the second.
FLAT_SLOPE_FRACTION = 0.2
EVEN_SLOPE_FRACTION = 0.75
# Estimates that rest on few rows are too noisy to quote. A level is quoted only if it has both
# this count and this fraction of the rows, unless fewer than two levels do.
MIN_DESCRIBED_ROWS = 10
MIN_DESCRIBED_LEVEL_FRACTION = 0.01
MAX_TRIMMED_TAIL_FRACTION = 0.02  # replaces `MIN_DESCRIBED_ROWS` for a smooth on a small table
LEVEL_NAME_WIDTH = 22  # two levels and an interval then fit beside the summary's columns


def describe_slope(coefficient: pd.Series[float], span_days: float | None, is_log: bool) -> str:
    """Describe a slope and its interval, given its row of `Model.coefficients`.

    `span_days` is the range of a date column, and None for any other. The slope of a date is per
    year if that range exceeds a year, and otherwise per day.
    """
    if span_days is None:
        unit, multiplier = "unit", 1.0
    elif span_days > DAYS_IN_YEAR:
        unit, multiplier = "year", DAYS_IN_YEAR
    else:
        unit, multiplier = "day", 1.0
    values = [multiplier * coefficient[name] for name in ("estimate", "lower", "upper")]
    estimate, lower, upper = map(to_percent_change, values) if is_log else values
    digits = _choose_estimate_digits(estimate, lower, upper)
    return (
        f"{format_number(estimate, digits, '+')}{'%' if is_log else ''} per {unit} "
        f"({format_number(lower, digits)} to {format_number(upper, digits)})"
    )


def describe_factor(model: FittedModel, effect: Effect) -> str:
    """Describe the contrast between the highest and lowest levels of a factor, with its interval.

    `effect` may also be that of a numeric column with two values, which are then contrasted.
    """
    column = effect.column
    is_factor = column.kind == "factor"
    at = None if is_factor else decode_values(column, np.asarray(effect.values))
    table = model.effect(column.name, at)
    table["rows"] = 1 if effect.counts is None else effect.counts
    level_count = len(table)
    if level_count > 2:
        table = table[table["value"] != MISSING_LEVEL]
    min_rows = max(MIN_DESCRIBED_ROWS, MIN_DESCRIBED_LEVEL_FRACTION * table["rows"].sum())
    table = table[table["rows"] >= min(min_rows, table["rows"].nlargest(2).min())]
    table = table.sort_values("effect" if is_factor else "value")
    low, high = table["value"].iloc[[0, -1]].tolist()
    if is_factor:
        low_text, high_text = (format_name(level, LEVEL_NAME_WIDTH) for level in (low, high))
    else:
        low_text, high_text = (format_axis_value(value, abs(high - low)) for value in (low, high))

    contrast = model.contrast(column.name, low, high)
    is_log = model.results.link.name == "log"
    estimate, lower, upper = contrast[
        ["percent", "percent_lower", "percent_upper"] if is_log else ["estimate", "lower", "upper"]
    ]
    digits = _choose_estimate_digits(estimate, lower, upper)
    direction = "above"
    if estimate < 0:
        direction = "below"
        estimate, lower, upper = -estimate, -upper, -lower
    details = f"{format_number(lower, digits)} to {format_number(upper, digits)}"
    if level_count > 2:
        details += f"; {level_count:,} levels"
    difference = f"{format_number(estimate, digits)}{'%' if is_log else ''}"
    return f"{high_text} is {difference} {direction} {low_text} ({details})"


def build_observed_effect_table(model: FittedModel, effect: Effect) -> pd.DataFrame:
    """Return `model.effect` at the covariate's observed values, with their counts as "rows".

    If `effect` does not record those values, each point of the default grid counts as one row.
    """
    if effect.values is None:
        return model.effect(effect.column.name).assign(rows=1.0)
    observed_values = decode_values(effect.column, effect.values)
    return model.effect(effect.column.name, observed_values).assign(rows=effect.counts)


def describe_cycle(column: Column, table: pd.DataFrame, is_log: bool) -> str:
    """Describe the maximum and minimum of the cyclic effect of `column` in `table`."""
    effects = table["effect"].to_numpy()
    phases = table["value"].tolist()
    peak = format_phase(column, phases[effects.argmax()])
    trough = format_phase(column, phases[effects.argmin()])
    decrease = _format_magnitude(-np.ptp(effects), is_log)
    preposition = "in" if column.cycle == "year" else "near"
    return f"a cycle: highest {preposition} {peak}, and {decrease} lower {preposition} {trough}"


def describe_smooth(table: pd.DataFrame, is_log: bool) -> str:
    """Describe a smooth by its monotone segments, or by its extremes if it has more than two.

    `table` is as `build_observed_effect_table` returns it.
    """
    table = _trim_sparse_tails(table)
    values = table["value"]
    effects = table["effect"].to_numpy()
    row_counts = table["rows"].to_numpy()
    if np.ptp(effects) == 0:
        return "flat"
    quantile_levels = (row_counts.cumsum() - row_counts / 2) / row_counts.sum()
    central_effects = effects[slice(*quantile_levels.searchsorted(CENTRAL_ROW_QUANTILES))]
    central_range = float(np.ptp(central_effects)) if len(central_effects) else 0.0
    turning_points = _find_turning_points(effects, table["std_error"].to_numpy(), central_range)
    changes = np.diff(effects[turning_points])
    segments = [
        f"{'rises' if change > 0 else 'falls'} by {_format_magnitude(change, is_log)}"
        for change in changes
    ]
    span = values.iloc[-1] - values.iloc[0]
    locations = {index: format_axis_value(values.iloc[index], span) for index in turning_points}
    if len(segments) == 1:
        start, end = turning_points
        x = ((values - values.iloc[0]) / span).to_numpy(float)
        steepness = _describe_steepness(x, np.sign(changes) * effects, quantile_levels)
        return f"{segments[0]} from {locations[start]} to {locations[end]}, {steepness}"
    if len(segments) == 2:
        return f"{segments[0]} until about {locations[turning_points[1]]}, then {segments[1]}"
    peak = max(turning_points, key=effects.__getitem__)
    trough = min(turning_points, key=effects.__getitem__)
    decrease = _format_magnitude(effects[trough] - effects[peak], is_log)
    return (
        f"up and down; highest near {locations[peak]}, and {decrease} lower near "
        f"{locations[trough]}"
    )


def _choose_estimate_digits(estimate: float, lower: float, upper: float) -> int:
    """Return the significant digits that separate `estimate` from the limits of its interval."""
    return choose_significant_digits(estimate, 10 * max(upper - lower, 1e-4 * abs(estimate)))


def _format_magnitude(change: float, is_log: bool) -> str:
    """Return the absolute value of `change`, or of its percentage if `is_log`."""
    if is_log:
        return f"{format_number(abs(to_percent_change(change)))}%"
    return format_number(abs(change))


def _trim_sparse_tails(table: pd.DataFrame) -> pd.DataFrame:
    """Drop the values in `table` that cover only the last few rows of either tail.

    The rarest values are dropped too, if together they cover as few rows. `table` is returned
    unchanged if fewer than three values would remain.
    """
    row_counts = table["rows"].to_numpy()
    tail_counts = np.minimum(row_counts.cumsum(), row_counts[::-1].cumsum()[::-1])
    as_rare_counts = (row_counts <= row_counts[:, None]).dot(row_counts)
    min_rows = min(MIN_DESCRIBED_ROWS, MAX_TRIMMED_TAIL_FRACTION * row_counts.sum())
    is_kept = np.minimum(tail_counts, as_rare_counts) >= min_rows
    return table[is_kept] if is_kept.sum() > 2 else table


def _find_turning_points(
    effects: Floats, standard_errors: Floats, central_range: float
) -> list[int]:
    """Return the indices in `effects` that delimit its significant monotone segments.

    The segment with the smallest change relative to its threshold is removed repeatedly, until all
    exceed their thresholds or only one remains. `central_range` is the range of `effects` between
    the `CENTRAL_ROW_QUANTILES`.
    """
    is_rising = np.diff(effects) > 0
    extrema = np.flatnonzero(is_rising[1:] != is_rising[:-1]) + 1
    points = [0, *extrema.tolist(), len(effects) - 1]
    while len(points) > 2:
        change_errors = np.hypot(standard_errors[points[1:]], standard_errors[points[:-1]])
        thresholds = np.maximum(
            MIN_SEGMENT_STANDARD_ERRORS * change_errors,
            MIN_SEGMENT_RANGE_FRACTION * central_range + 1e-300,  # never zero
        )
        ratios = np.abs(np.diff(effects[points])) / thresholds
        weakest = int(ratios.argmin())
        if ratios[weakest] >= 1:
            break
        if weakest == 0:
            del points[0]
        elif weakest == len(ratios) - 1:
            del points[-1]
        else:
            del points[weakest : weakest + 2]
    return points


def _describe_steepness(x: Floats, effects: Floats, quantile_levels: Floats) -> str:
    """Describe how the slope of increasing `effects` differs between the terciles of the rows.

    `quantile_levels` holds the fraction of the rows below each value of `x`.
    """
    tercile_levels = np.linspace(quantile_levels[0], quantile_levels[-1], 4)
    boundaries = np.interp(tercile_levels, quantile_levels, x)
    slopes = np.diff(np.interp(boundaries, x, effects)) / np.diff(boundaries)
    if slopes.min() > EVEN_SLOPE_FRACTION * slopes.max():
        return "at a nearly even pace"
    is_flat = slopes < FLAT_SLOPE_FRACTION * slopes.max()
    steepest = int(slopes.argmax())
    if steepest == 0:
        return "and levels off" if is_flat[-1] else "fastest at low values"
    if steepest == 2:
        return "after a flat start" if is_flat[0] else "fastest at high values"
    return "fastest in the middle"
