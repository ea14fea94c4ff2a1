"""The centile chart, and the plot of the error scale along a covariate."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from rankgam.arrays import Floats
from rankgam.data.dates import to_datetimes
from rankgam.data.schema import Column
from rankgam.presentation.drawing import style
from rankgam.presentation.formatting import format_name


def draw_centiles(
    axes: Axes, table: pd.DataFrame, column: Column, response: str, points: tuple[Floats, Floats]
) -> None:
    """Draw a labelled curve along `column` for each quantile in `table`, from `Model.centiles`.

    `points` holds the plotted rows' values of `column`, and their adjusted responses.
    """
    values, responses = points
    _label_axes(axes, column, response, "centiles")
    grid, x = _configure_x_axis(axes, column, table.index.to_series(), values)
    x_limits = style.compute_x_limits(axes, grid)
    y_limits = style.compute_limits(table.to_numpy().ravel(), style.trim_outliers(responses))
    style.draw_points(axes, x, responses, x_limits, y_limits)
    for level, curve in zip(table.columns.to_numpy(float), table.to_numpy().T, strict=True):
        _draw_curve(axes, column, grid, curve, line_width=2 if level == 0.5 else 1)
        endpoint = grid[-1], curve[-1]
        axes.annotate(
            f"{100 * level:g}", endpoint, (4, 0), textcoords="offset points", va="center", size=7
        )


def draw_scale(axes: Axes, table: pd.DataFrame, column: Column, response: str) -> None:
    """Draw the error scale of `response` along `column`, given the `table` from `Model.spread`."""
    _label_axes(axes, column, f"error scale of {response}", "error scale")
    grid, _ = _configure_x_axis(axes, column, table["value"], np.empty(0))
    _draw_curve(axes, column, grid, table["spread"], line_width=2)
    axes.set_ylim(0, 1.1 * table["spread"].max())


def _label_axes(axes: Axes, column: Column, y_label: str, subtitle: str) -> None:
    style.style_axes(
        axes,
        format_name(column.name, style.AXIS_LABEL_WIDTH),
        format_name(y_label, style.AXIS_LABEL_WIDTH),
        f"{format_name(column.name, style.TICK_LABEL_WIDTH)}: {subtitle}",
    )
    style.set_number_ticks(axes.xaxis, axes.yaxis)


def _configure_x_axis(
    axes: Axes, column: Column, grid: pd.Series, values: Floats
) -> tuple[Floats, ...]:
    """Set the x ticks for `column`, and return the x coordinates of `grid` and of `values`."""
    if column.kind == "date":
        return tuple(style.set_date_axis(axes.xaxis, grid, to_datetimes(values)))
    if column.kind != "factor":
        style.set_phase_ticks(axes.xaxis, column)
        return grid.to_numpy(float), values
    ticks = style.choose_tick_indices(len(grid), style.MAX_PLOTTED_LEVELS)
    labels = [format_name(grid.iloc[index], style.TICK_LABEL_WIDTH) for index in ticks]
    axes.set_xticks(ticks, labels, parse_math=False)
    return np.arange(len(grid), dtype=float), values


def _draw_curve(axes: Axes, column: Column, x: Floats, y: Any, line_width: float) -> None:
    """Draw `y` against `x` as a line, or as a dash at each level if `column` is a factor."""
    axes.plot(
        x,
        y,
        "_" if column.kind == "factor" else "-",
        color=style.LABEL_COLOURS["nonlinear"],
        linewidth=line_width,
        markersize=16,
        markeredgewidth=line_width,
    )
