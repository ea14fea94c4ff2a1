"""The plot of an interaction's joint effect, which is blank where no rows lie nearby."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import CenteredNorm
from pandas.api.types import is_datetime64_any_dtype

from rankgam.arrays import Floats
from rankgam.presentation.drawing import style
from rankgam.presentation.formatting import format_borderline_marks, format_name
from rankgam.presentation.interactions import InteractionAxis, InteractionGrid

# Based on the palette of Okabe and Ito, which colour-blind readers can distinguish.
CURVE_COLOURS = [
    "#0072b2",
    "#d55e00",
    "#009e73",
    "#cc79a7",
    "#e69f00",
    "#56b4e9",
    "#39424c",
    "#999933",
]
MAX_DISCRETE_TICKS = 12  # more labels would overlap
COLOUR_SCALE_QUANTILE = 0.99  # of the absolute effect, so that a few extremes do not set the scale
DODGE_WIDTH = 0.08  # between intervals at one level, as a fraction of the distance between levels
INTERACTION_TITLE_WIDTH = 28  # characters of the name; leaves room for the form


def draw_interaction(axes: Axes, grid: InteractionGrid) -> None:
    """Draw `grid` as a curve for each representative value of its `by_axis`.

    A surface, or an interaction with more such values than there are colours, is a heat map.
    """
    interaction = grid.interaction
    marks = format_borderline_marks(interaction.borderline)
    title = f"{format_name(grid.name, INTERACTION_TITLE_WIDTH)}: {interaction.form}{marks}"
    effect_label = style.format_effect_label(grid.response)
    x_label = format_name(grid.x_axis.name, style.AXIS_LABEL_WIDTH)
    x = _configure_axis(axes.xaxis, grid.x_axis)
    curve_count = len(grid.by_axis.representative_indices)
    if interaction.form == "surface" or curve_count > len(CURVE_COLOURS):
        y_label = format_name(grid.by_axis.name, style.AXIS_LABEL_WIDTH)
        style.style_axes(axes, x_label, y_label, title)
        y = _configure_axis(axes.yaxis, grid.by_axis)
        _draw_heat_map(axes, grid, x, y, effect_label)
    else:
        style.style_axes(axes, x_label, effect_label, title)
        _draw_curves(axes, grid, x)


def _configure_axis(axis: Axis, grid_axis: InteractionAxis) -> Floats:
    """Set the ticks of `axis` for `grid_axis`, and return the coordinates of its values."""
    if is_datetime64_any_dtype(grid_axis.values):
        return style.set_date_axis(axis, grid_axis.values)[0]
    if not grid_axis.is_discrete:
        style.set_number_ticks(axis)
        style.set_phase_ticks(axis, grid_axis.column)
        return grid_axis.values.to_numpy(float)
    ticks = style.choose_tick_indices(len(grid_axis.values), MAX_DISCRETE_TICKS)
    labels = [grid_axis.format_value(index) for index in ticks]
    would_overlap = axis is axis.axes.xaxis and sum(map(len, labels)) > style.AXIS_LABEL_WIDTH
    axis.set_ticks(ticks, labels, rotation=90 if would_overlap else 0, **style.LITERAL_TEXT)
    return np.arange(len(grid_axis.values), dtype=float)


def _draw_curves(axes: Axes, grid: InteractionGrid, x: Floats) -> None:
    """Draw curves with bands along `x`, or dodged intervals if the x axis is discrete."""
    axes.axhline(0, color=style.GUIDE_COLOUR, linewidth=0.8, zorder=0)
    by_indices = grid.by_axis.representative_indices
    handles = []
    for curve_index, (j, colour) in enumerate(zip(by_indices, CURVE_COLOURS, strict=False)):
        effect, lower, upper = grid.effect[:, j], grid.lower[:, j], grid.upper[:, j]
        if grid.x_axis.is_discrete:
            dodged_x = x + DODGE_WIDTH * (curve_index - (len(by_indices) - 1) / 2)
            axes.vlines(dodged_x, lower, upper, color=colour, linewidth=1.2)
            handles += axes.plot(dodged_x, effect, "o", color=colour, markersize=4)
        else:
            axes.fill_between(x, lower, upper, color=colour, alpha=0.18, linewidth=0)
            handles += axes.plot(x, effect, color=colour, linewidth=1.8)
    style.set_number_ticks(axes.yaxis)
    style.draw_legend(
        axes,
        handles,
        [grid.by_axis.format_value(j) for j in by_indices],
        title=format_name(grid.by_axis.name, style.TICK_LABEL_WIDTH),
        title_fontsize=8,
        handlelength=1,
        borderaxespad=0,
    )


def _draw_heat_map(
    axes: Axes, grid: InteractionGrid, x: Floats, y: Floats, effect_label: str
) -> None:
    """Draw the effect over the coordinates `x` and `y`, with a colour bar centred on zero."""
    half_range = np.nanquantile(np.abs(grid.effect), COLOUR_SCALE_QUANTILE) or 1
    mesh = axes.pcolormesh(
        x,
        y,
        np.ma.masked_invalid(grid.effect.T),
        shading="nearest",
        cmap="coolwarm",
        norm=CenteredNorm(halfrange=half_range),
    )
    colour_bar = axes.figure.colorbar(mesh, cax=axes.inset_axes((1.03, 0, 0.04, 1)))
    colour_bar.outline.set_visible(False)
    colour_bar.set_label(effect_label, color=style.TEXT_COLOUR, fontsize=9, **style.LITERAL_TEXT)
    colour_bar.ax.tick_params(color=style.GUIDE_COLOUR, labelcolor=style.TEXT_COLOUR, labelsize=8)
    style.set_number_ticks(colour_bar.ax.yaxis)
