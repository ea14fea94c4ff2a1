"""The style of all plots, and drawing routines that they have in common.

The style is set on each Axes, because matplotlib's rcParams are shared between threads.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import dates
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import FuncFormatter, MaxNLocator

from rankgam.arrays import Floats
from rankgam.data.schema import Column
from rankgam.presentation.formatting import format_axis_value, format_name, format_phase

# Based on the palette of Okabe and Ito, which colour-blind readers can distinguish.
LABEL_COLOURS = {
    "nonlinear": "#0072b2",
    "linear": "#00875f",
    "factor": "#b4598b",
    "zero": "#767f89",
}
POINT_COLOUR = "#5f6b77"
LIGHT_POINT_COLOUR = "#98a2ad"
OUTLIER_COLOUR = "#d55e00"
GUIDE_COLOUR = "#c5cbd2"
TEXT_COLOUR = "#39424c"
LITERAL_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}  # $x_1$ is not parsed as TeX
TICK_LABEL_WIDTH = 22  # characters that fit beside a panel
AXIS_LABEL_WIDTH = 36  # characters that fit under a panel
MAX_PLOTTED_LEVELS = 16  # whose names fit along one panel
AXIS_MARGIN = 0.05  # of the data's range; matplotlib's default
# Points beyond one edge are marked if they do not exceed the larger of this fraction and count.
# More markers would merge into a line.
MAX_EDGE_MARKER_FRACTION = 0.03
MAX_EDGE_MARKER_COUNT = 10
DATE_AXIS_LIMITS = -719_162, 2_932_896  # days since 1970: matplotlib supports the years 1 to 9999
TUKEY_FENCE = 1.5  # interquartile ranges beyond a quartile, as in a box plot

AxisLimits = tuple[float, float]


def style_axes(axes: Axes, x_label: str, y_label: str, title: str = "") -> None:
    """Apply the common style to `axes`, and set their labels and title as literal text."""
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(GUIDE_COLOUR)
    axes.tick_params(color=GUIDE_COLOUR, labelcolor=TEXT_COLOUR, labelsize=8)
    axes.set_xlabel(x_label, color=TEXT_COLOUR, fontsize=9, **LITERAL_TEXT)
    axes.set_ylabel(y_label, color=TEXT_COLOUR, fontsize=9, **LITERAL_TEXT)
    axes.set_title(title, loc="left", fontsize=10, fontweight="bold", **LITERAL_TEXT)


def format_effect_label(response: str) -> str:
    """Return the label of an axis that measures an effect on `response`."""
    return f"centred effect on {format_name(response, TICK_LABEL_WIDTH)}"


def set_number_ticks(*axis_list: Axis) -> None:
    """Label the ticks of each axis with their full values, without an offset or a multiplier."""
    for axis in axis_list:

        def format_tick(value: float, _: int | None, axis: Axis = axis) -> str:
            span = float(np.ptp(axis.get_view_interval()))
            return format_axis_value(value if abs(value) > 1e-9 * span else 0.0, span / 10)

        axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axis.set_major_formatter(FuncFormatter(format_tick))


def set_date_axis(axis: Axis, *date_arrays: Any) -> list[Floats]:
    """Give `axis` date ticks, and return each of `date_arrays` in that axis's coordinates."""
    untyped_dates: Any = dates  # matplotlib.dates has no type annotations
    locator = untyped_dates.AutoDateLocator(minticks=3, maxticks=7)
    axis.set_major_locator(locator)
    axis.set_major_formatter(untyped_dates.ConciseDateFormatter(locator))
    return [untyped_dates.date2num(np.asarray(array)) for array in date_arrays]


def set_phase_ticks(axis: Axis, column: Column) -> None:
    """Label `axis` with months or times of day, if `column` is a yearly or daily cycle."""
    if column.cycle == "year":
        months = range(1, 13, 2)
        axis.set_ticks(months, [format_phase(column, month)[:3] for month in months])
    elif column.cycle == "day" or column.kind == "clock":
        hours = range(0, 25, 6)
        axis.set_ticks(hours, [format_phase(column, hour) for hour in hours])


def choose_tick_indices(count: int, max_ticks: int) -> range:
    """Return at most `max_ticks` evenly spaced indices below `count`, starting at 0."""
    return range(0, count, math.ceil(count / max_ticks))


def set_row_labels(axes: Axes, names: Sequence[object], max_width: int = TICK_LABEL_WIDTH) -> None:
    """Label the y coordinates 0, 1, ... of `axes` with `names`, from the top down."""
    labels = [format_name(name, max_width) for name in names]
    axes.set_yticks(range(len(names)), labels, **LITERAL_TEXT)
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)


def draw_message(axes: Axes, text: str) -> None:
    """Show `text` instead of a plot that would be empty."""
    axes.text(0.5, 0.5, text, ha="center", va="center", color=TEXT_COLOUR, transform=axes.transAxes)
    axes.set_axis_off()


def draw_legend(axes: Axes, handles: Sequence[Any], labels: Sequence[str], **settings: Any) -> None:
    """Draw a legend of literal text to the right of `axes`. `settings` go to `Axes.legend`."""
    legend = axes.legend(
        handles,
        labels,
        loc="upper left",
        bbox_to_anchor=(1, 1),
        frameon=False,
        fontsize=8,
        **settings,
    )
    for text in (*legend.get_texts(), legend.get_title()):
        text.set(**LITERAL_TEXT)


def trim_outliers(values: Floats, fence: float = TUKEY_FENCE) -> Floats:
    """Return the `values` within `fence` interquartile ranges of the quartiles.

    Axis limits are computed from these, so that outliers do not compress the other points. If the
    quartiles are tied, the median distance of the other values replaces the interquartile range.
    """
    if not len(values):
        return values
    low, high = np.quantile(values, [0.25, 0.75])
    if low == high:
        distances = np.abs(values[values != low] - low)
        margin = fence * np.median(distances) if len(distances) else 0.0
    else:
        margin = fence * (high - low)
    return np.extract((values >= low - margin) & (values <= high + margin), values)


def compute_limits(*arrays: Any) -> AxisLimits:
    """Return axis limits that cover all the values in `arrays`, with a margin."""
    values = np.concatenate(arrays)
    margin = AXIS_MARGIN * (np.ptp(values) or abs(values[0]) or 1.0)
    return float(values.min() - margin), float(values.max() + margin)


def compute_x_limits(axes: Axes, values: Floats) -> AxisLimits:
    """Return limits that cover `values`, clipped to valid dates if the x axis shows dates."""
    if not isinstance(axes.xaxis.get_major_locator(), dates.DateLocator):
        return compute_limits(values)
    low, high = np.clip(compute_limits(values), *DATE_AXIS_LIMITS)
    return float(low), float(high)


def draw_points(
    axes: Axes,
    x: Floats,
    y: Floats,
    x_limits: AxisLimits,
    y_limits: AxisLimits,
    colour: str = POINT_COLOUR,
) -> None:
    """Draw a scatter plot of `y` against `x` within fixed limits.

    A point beyond a limit becomes an outward triangle on that edge, unless there are many such.
    """
    is_outside_by_marker = {
        "v": y < y_limits[0],
        "^": y > y_limits[1],
        "<": x < x_limits[0],
        ">": x > x_limits[1],
    }
    is_inside = ~np.logical_or.reduce(list(is_outside_by_marker.values()))
    opacity = float(np.clip(7 / np.sqrt(max(len(x), 1)), 0.16, 0.8))
    axes.scatter(x[is_inside], y[is_inside], s=9, color=colour, alpha=opacity, linewidths=0)
    max_markers = max(MAX_EDGE_MARKER_FRACTION * len(x), MAX_EDGE_MARKER_COUNT)
    for marker, is_outside in is_outside_by_marker.items():
        if 0 < is_outside.sum() <= max_markers:
            clipped = np.clip(x[is_outside], *x_limits), np.clip(y[is_outside], *y_limits)
            axes.scatter(
                *clipped, s=14, marker=marker, color=colour, alpha=0.7, linewidths=0, clip_on=False
            )
    axes.set(xlim=x_limits, ylim=y_limits)
