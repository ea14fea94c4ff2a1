"""Residual plots from the table of `Model.diagnostics`, and the residuals' autocorrelation."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from scipy.special import ndtri

from rankgam.arrays import Floats
from rankgam.prediction.diagnostics import OUTLIER_FLAG_THRESHOLD
from rankgam.presentation.drawing import style
from rankgam.presentation.formatting import format_name

# In interquartile ranges. These plots exist to show the tails, so only extreme outliers are cut.
RESIDUAL_PLOT_FENCE = 10.0


def draw_against_fitted(axes: Axes, diagnostics: pd.DataFrame) -> None:
    """Draw the standardised residuals against the fitted values."""
    fitted = diagnostics["fitted"].to_numpy()
    x_limits = style.compute_limits(style.trim_outliers(fitted, RESIDUAL_PLOT_FENCE))
    _draw_residuals(axes, diagnostics, fitted, x_limits)
    style.style_axes(axes, "fitted value", "standardised residual", "Residuals against the fit")


def draw_normal_qq(axes: Axes, diagnostics: pd.DataFrame) -> None:
    """Draw the standardised residuals against the normal quantiles at (rank - 0.5) / n."""
    ranks = diagnostics["standardized"].rank(method="first").to_numpy()
    quantiles = ndtri((ranks - 0.5) / len(diagnostics))
    _draw_residuals(axes, diagnostics, quantiles, style.compute_limits(quantiles))
    axes.axline((0, 0), slope=1, color=style.LABEL_COLOURS["nonlinear"], linewidth=1)
    style.style_axes(axes, "normal quantile", "standardised residual", "Normal Q-Q plot")


def draw_leverages(axes: Axes, diagnostics: pd.DataFrame) -> None:
    """Draw the standardised residuals against the leverages."""
    leverages = diagnostics["leverage"].to_numpy()
    _draw_residuals(axes, diagnostics, leverages, style.compute_limits(leverages, [0.0]))
    style.style_axes(axes, "leverage", "standardised residual", "Residuals against leverage")


def draw_autocorrelation(axes: Axes, table: pd.DataFrame, time_name: str | None) -> None:
    """Draw the autocorrelations in `table`, with a pointwise 95% band for independent errors.

    Lags are in steps of the column `time_name`, or in rows if that is None.
    """
    lags = table["lag"].to_numpy(float)
    half_widths = 1.96 / np.sqrt(table["pairs"].to_numpy(float))
    axes.axhline(0, color=style.GUIDE_COLOUR, linewidth=0.9, zorder=0)
    axes.fill_between(
        lags, -half_widths, half_widths, color=style.GUIDE_COLOUR, alpha=0.35, linewidth=0
    )
    axes.vlines(lags, 0, table["correlation"], color=style.LABEL_COLOURS["nonlinear"], linewidth=2)
    unit = "rows"
    if time_name is not None:
        unit = f"steps of {format_name(time_name, style.TICK_LABEL_WIDTH)}"
    style.style_axes(axes, f"lag, in {unit}", "rank correlation", "Autocorrelation of residuals")
    style.set_number_ticks(axes.xaxis, axes.yaxis)


def _draw_residuals(
    axes: Axes, diagnostics: pd.DataFrame, x: Floats, x_limits: style.AxisLimits
) -> None:
    """Draw the standardised residuals against `x`, highlighting outliers and excluded rows."""
    y = diagnostics["standardized"].to_numpy()
    thresholds = [-OUTLIER_FLAG_THRESHOLD, OUTLIER_FLAG_THRESHOLD]
    y_limits = style.compute_limits(style.trim_outliers(y, RESIDUAL_PLOT_FENCE), thresholds)
    axes.axhline(0, color=style.GUIDE_COLOUR, linewidth=0.9, linestyle="-", zorder=0)
    for threshold in thresholds:
        axes.axhline(threshold, color=style.GUIDE_COLOUR, linewidth=0.9, linestyle=":", zorder=0)
    is_flagged = np.asarray(diagnostics["outlier"] | diagnostics["set_aside"])
    style.draw_points(axes, x[~is_flagged], y[~is_flagged], x_limits, y_limits)
    style.draw_points(axes, x[is_flagged], y[is_flagged], x_limits, y_limits, style.OUTLIER_COLOUR)
    style.set_number_ticks(axes.xaxis, axes.yaxis)


RESIDUAL_PLOTS = {
    "Residuals against fitted values": draw_against_fitted,
    "Residuals against normal quantiles": draw_normal_qq,
    "Residuals against leverages": draw_leverages,
}
