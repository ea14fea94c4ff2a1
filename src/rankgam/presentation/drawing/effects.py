"""The plot of one main effect with its confidence band, over its partial residuals."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from rankgam.arrays import Floats
from rankgam.data.dates import to_datetimes
from rankgam.prediction.estimates import decode_values
from rankgam.prediction.fitted import FittedModel
from rankgam.presentation.drawing import style
from rankgam.presentation.formatting import format_axis_value, format_borderline_marks, format_name
from rankgam.presentation.response import format_link_scale
from rankgam.presentation.sample import DiagnosticSample
from rankgam.results import Effect

LEVEL_JITTER = 0.22  # as a fraction of the distance between two levels
# The axis extends at most this fraction of the band's range beyond the band, to show residuals.
MAX_RESIDUAL_MARGIN = 0.75
EFFECT_TITLE_WIDTH = 24  # characters of the name; leaves room for the label


@dataclass(frozen=True, eq=False)
class EffectPlotData:
    """The data of one panel.

    `table` is from `Model.effect`, and `response` is the response's name on the link scale.
    `values` and `residuals` hold the covariate and the link-scale residual of each plotted row, and
    are empty if there are no rows.
    """

    response: str
    effect: Effect
    table: pd.DataFrame
    values: Floats
    residuals: Floats

    @staticmethod
    def from_model(
        model: FittedModel, name: str, sample: DiagnosticSample | None
    ) -> EffectPlotData:
        """Collect the effect of covariate `name`, and the rows of `sample` that have a value."""
        response = format_link_scale(model.results)
        effect = model.results.effects[model.results.find_column_index(name) or 0]
        at = None
        if effect.has_two_values:
            at = decode_values(effect.column, np.asarray(effect.values))
        table = model.effect(name, at)
        if sample is None:
            return EffectPlotData(response, effect, table, np.empty(0), np.empty(0))
        values = sample.get_covariate_values(model, name)
        residuals = sample.compute_link_residuals(model)
        is_observed = ~np.isnan(values)
        return EffectPlotData(response, effect, table, values[is_observed], residuals[is_observed])


def draw_effect(axes: Axes, data: EffectPlotData) -> None:
    """Draw `data` as a curve, or as intervals for a factor or a column with two values."""
    effect, table, values = data.effect, data.table, data.values
    column = effect.column
    label = "no effect found" if effect.label == "zero" else effect.label
    marks = format_borderline_marks(effect.borderline_effect, effect.borderline_curve)
    title = f"{format_name(column.name, EFFECT_TITLE_WIDTH)}: {label}{marks}"
    effect_label = style.format_effect_label(data.response)
    colour = style.LABEL_COLOURS[effect.label]
    if effect.has_two_values:
        low, high = table["value"].tolist()
        table = table.assign(value=[format_axis_value(value, high - low) for value in (low, high)])
        values = 1.0 * (values > np.mean(np.asarray(effect.values)))
    if column.kind == "factor" or effect.has_two_values:
        style.style_axes(axes, effect_label, "", title)
        _draw_levels(axes, table, values.astype(np.intp), data.residuals, colour)
        return
    style.style_axes(axes, format_name(column.name, style.AXIS_LABEL_WIDTH), effect_label, title)
    style.set_number_ticks(axes.xaxis, axes.yaxis)
    if column.kind == "date":
        grid, values = style.set_date_axis(axes.xaxis, table["value"], to_datetimes(values))
        table = table.assign(value=grid)
    if column.period:  # a date's period and its axis are both in days
        start = table["value"].iloc[0]
        values = start + (values - start) % column.period
        style.set_phase_ticks(axes.xaxis, column)
    _draw_curve(axes, table, values, data.residuals, colour)


def _draw_curve(
    axes: Axes, table: pd.DataFrame, values: Floats, residuals: Floats, colour: str
) -> None:
    """Draw the effect in `table` and its band, with partial residuals and a rug at `values`."""
    grid = table["value"].to_numpy()
    partial_residuals = np.interp(values, grid, table["effect"]) + residuals
    x_limits = style.compute_x_limits(axes, grid)
    y_limits = _compute_effect_limits(table, partial_residuals, residuals)
    axes.axhline(0, color=style.GUIDE_COLOUR, linewidth=0.8, zorder=0)
    style.draw_points(axes, values, partial_residuals, x_limits, y_limits)
    axes.fill_between(grid, table["lower"], table["upper"], color=colour, alpha=0.22, linewidth=0)
    axes.plot(grid, table["effect"], color=colour, linewidth=2)
    axes.vlines(
        np.unique(values),
        0,
        0.025,
        transform=axes.get_xaxis_transform(),
        color=style.TEXT_COLOUR,
        alpha=0.3,
        linewidth=0.6,
    )


def _draw_levels(
    axes: Axes, table: pd.DataFrame, level_indices: Any, residuals: Floats, colour: str
) -> None:
    """Draw a horizontal interval for each level in `table`, over jittered partial residuals.

    `level_indices` holds the level of each of `residuals`. If there are too many levels, only those
    with the highest and lowest effects are drawn.
    """
    level_count = len(table)
    if level_count > style.MAX_PLOTTED_LEVELS:
        table = table.sort_values("effect", ascending=False)
        half = style.MAX_PLOTTED_LEVELS // 2
        table = pd.concat([table.iloc[:half], table.iloc[-half:]])
        axes.axhline(half - 0.5, color=style.GUIDE_COLOUR, linewidth=0.8, linestyle="--")
        axes.set_ylabel(f"highest and lowest of {level_count:,} levels", fontsize=8)
    positions = table.index.get_indexer(level_indices)
    is_drawn = positions >= 0
    positions, residuals = positions[is_drawn], residuals[is_drawn]
    effects = table["effect"].to_numpy()
    partial_residuals = effects[positions] + residuals
    jitter = np.random.default_rng(0).uniform(-LEVEL_JITTER, LEVEL_JITTER, len(positions))
    x_limits = _compute_effect_limits(table, partial_residuals, residuals)
    y_limits = (-1, len(table))
    axes.axvline(0, color=style.GUIDE_COLOUR, linewidth=0.8, zorder=0)
    style.draw_points(
        axes, partial_residuals, positions + jitter, x_limits, y_limits, style.LIGHT_POINT_COLOUR
    )
    half_widths = [effects - table["lower"], table["upper"] - effects]
    y = np.arange(len(table))
    axes.errorbar(effects, y, xerr=half_widths, fmt="o", color=colour, markersize=4, capsize=4)
    style.set_row_labels(axes, table["value"].tolist())
    style.set_number_ticks(axes.xaxis)


def _compute_effect_limits(
    table: pd.DataFrame, partial_residuals: Floats, residuals: Floats
) -> style.AxisLimits:
    """Return limits that cover the band in `table`, and the `partial_residuals` near it.

    Rows whose `residuals` are outliers do not extend the limits.
    """
    low, high = table["lower"].min(), table["upper"].max()
    inliers = partial_residuals[np.isin(residuals, style.trim_outliers(residuals))]
    margin = MAX_RESIDUAL_MARGIN * (high - low) or np.inf
    return style.compute_limits([low, high], np.clip(inliers, low - margin, high + margin))
