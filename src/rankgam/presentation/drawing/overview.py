"""The bar chart of each covariate's effect size and label."""

import pandas as pd
from matplotlib.axes import Axes

from rankgam.prediction.fitted import FittedModel
from rankgam.presentation.drawing import style
from rankgam.presentation.formatting import format_borderline_marks, format_name
from rankgam.presentation.response import format_link_scale
from rankgam.presentation.term_summaries import (
    LABEL_DESCRIPTIONS,
    rank_dropped_terms,
    rank_selected_terms,
)

MAX_OVERVIEW_BARS = 25  # 7 inches, about the height of a screen
MAX_UNSELECTED_BARS = 5  # for columns with no effect, when not all columns fit
# In inches. The padding holds the title and the x axis.
OVERVIEW_WIDTH = 5.5
OVERVIEW_PADDING_HEIGHT = 1.0
OVERVIEW_BAR_HEIGHT = 0.24
OVERVIEW_X_LIMIT_FACTOR = 1.3  # times the longest bar, which leaves room for its label


def select_overview_terms(model: FittedModel, names: list[str] | None) -> pd.DataFrame:
    """Return the rows of `model.terms(cycles=True)` to draw.

    If `names` is None, these are the selected terms by effect size, then the dropped terms by
    p-value, and then the aliased and ignored columns, as far as they fit.
    """
    terms = model.terms(cycles=True)
    if names is not None:
        return terms.loc[names]
    selected = rank_selected_terms(model)
    unfitted = terms[terms["label"].isin(["aliased", "ignored"])]
    bar_count = MAX_OVERVIEW_BARS
    if len(terms) > MAX_OVERVIEW_BARS:
        bar_count = min(len(selected) + MAX_UNSELECTED_BARS, MAX_OVERVIEW_BARS)
    return pd.concat([selected, rank_dropped_terms(model), unfitted]).iloc[:bar_count]


def compute_overview_size(terms: pd.DataFrame) -> tuple[float, float]:
    """Return the width and height, in inches, of the chart of `terms`."""
    return OVERVIEW_WIDTH, OVERVIEW_PADDING_HEIGHT + OVERVIEW_BAR_HEIGHT * len(terms)


def draw_overview(axes: Axes, model: FittedModel, terms: pd.DataFrame) -> None:
    """Draw a labelled bar for each of `terms`, as `select_overview_terms` returns them."""
    default_colour = style.LABEL_COLOURS["zero"]
    colours = [style.LABEL_COLOURS.get(label, default_colour) for label in terms["label"]]
    bars = axes.barh(range(len(terms)), terms["effect_size"], height=0.65, color=colours)
    bar_labels = [
        LABEL_DESCRIPTIONS[label].removeprefix("with ") + format_borderline_marks(*flags)
        for label, *flags in terms[["label", "borderline_effect", "borderline_curve"]].to_numpy()
    ]
    axes.bar_label(bars, bar_labels, padding=4, fontsize=8, color=style.TEXT_COLOUR)
    column_count = len(model.structure)
    title = "Size of each effect"
    if len(terms) < column_count:
        title += f" ({len(terms):,} of {column_count:,} columns)"
    response = format_name(format_link_scale(model.results), style.TICK_LABEL_WIDTH)
    x_label = f"typical change in {response}"
    if terms["borderline_effect"].any():
        x_label += "   * borderline effect"
    if terms["borderline_curve"].any():
        x_label += "   ~ borderline form"
    style.style_axes(axes, x_label, "", title)
    style.set_row_labels(axes, terms.index.tolist(), style.AXIS_LABEL_WIDTH)
    style.set_number_ticks(axes.xaxis)
    axes.set_xlim(0, OVERVIEW_X_LIMIT_FACTOR * (terms["effect_size"].max() or model.facts.tau))
