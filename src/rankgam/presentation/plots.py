"""The implementation of `Model.plot`.

Each kind of plot computes its data before it creates a figure, so that an `InputError` leaves no
empty figure open. Throughout, `names`, `data` and `axes` are as in `Model.plot`.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rankgam.arrays import Floats
from rankgam.data.names import require_column
from rankgam.errors import InputError
from rankgam.options import require_choice
from rankgam.prediction.fitted import FittedModel
from rankgam.presentation.drawing import canvas, overview, path, style
from rankgam.presentation.drawing.scale import draw_centiles, draw_scale
from rankgam.presentation.images import DrawPanel, prepare_effect_panel, prepare_residual_panels
from rankgam.presentation.response import format_link_scale
from rankgam.presentation.sample import sample_diagnostics, sample_if_available
from rankgam.presentation.term_summaries import find_largest_terms, rank_selected_terms
from rankgam.results import Effect

PLOT_KINDS = ("effects", "overview", "residuals", "path", "centiles", "spread")
DEFAULT_PANEL_COUNT = 9  # fits on one screen
MAX_PLOTTED_NAMES = 60  # a larger figure takes minutes to lay out, and fits on no page
NO_EFFECT_MESSAGE = "No column showed a clear effect."


def plot_model(
    model: FittedModel, kind: str, names: Iterable[str] | None, data: Any, axes: Any
) -> Figure:
    """Draw the plot `kind` of `model` on `axes`, or on a new figure, and return the figure."""
    require_choice("kind", kind, PLOT_KINDS)
    if names is not None:
        names = _validate_names(model, names, allow_interactions=kind == "effects")
    if kind == "effects":
        panels = _plot_effects(model, names, data, axes)
    elif kind == "residuals":
        panels = _plot_residuals(model, names, data, axes)
    elif kind == "centiles":
        panels = _plot_centiles(model, names, data, axes)
    elif kind == "spread":
        panels = _plot_scales(model, names, axes)
    elif kind == "overview":
        terms = overview.select_overview_terms(model, names)
        panels = canvas.get_or_create_axes(axes, 1, overview.compute_overview_size(terms))
        overview.draw_overview(panels[0], model, terms)
    else:
        panels = canvas.get_or_create_axes(axes, 1, path.PATH_FIGURE_SIZE)
        path.draw_path(panels[0], model, names)
    return canvas.get_root_figure(panels[0])


def _validate_names(model: FittedModel, names: Any, allow_interactions: bool) -> list[str]:
    """Return `names`, which is one name or several, as a list of terms that `model` has."""
    is_list = isinstance(names, Iterable) and not isinstance(names, str)
    requested = [str(name) for name in names] if is_list else [str(names)]
    if not 0 < len(requested) <= MAX_PLOTTED_NAMES:
        raise InputError(
            f"names holds {len(requested):,} columns. Give from 1 to {MAX_PLOTTED_NAMES}."
        )
    available = list(model.terms(cycles=True).index)
    if allow_interactions:
        available.extend(model.interactions().index)
    for name in requested:
        require_column(name, available, "a covariate of the model")
    return requested


def _plot_effects(model: FittedModel, names: list[str] | None, data: Any, axes: Any) -> list[Axes]:
    """Plot main effects and interactions, by default the largest that fit on `axes`."""
    if names is None:
        panel_count = DEFAULT_PANEL_COUNT if axes is None else len(canvas.to_axes_list(axes))
        names = find_largest_terms(model, panel_count)
    sample = sample_if_available(model, data)
    return _draw_panels([prepare_effect_panel(model, name, sample) for name in names], axes)


def _plot_centiles(model: FittedModel, names: list[str] | None, data: Any, axes: Any) -> list[Axes]:
    """Plot centile charts, by default along the covariate with the largest effect."""
    if names is None:
        ranked = [*rank_selected_terms(model).index, *model.spread().index]
        names = [name for name in ranked if _get_effect(model, name).part][:1]
    sample = sample_if_available(model, data)
    draw_functions = []
    for name in names:
        table = model.centiles(name)
        points: tuple[Floats, Floats] = np.empty(0), np.empty(0)
        if sample is not None:
            points = sample.compute_adjusted_points(model, name)
        column = _get_effect(model, name).column
        draw_functions.append(
            partial(
                draw_centiles, table=table, column=column, response=model.response, points=points
            )
        )
    return _draw_panels(draw_functions, axes)


def _plot_scales(model: FittedModel, names: list[str] | None, axes: Any) -> list[Axes]:
    """Plot the error scale, by default along the covariates of the scale model."""
    if names is None:
        names = model.spread().index[:DEFAULT_PANEL_COUNT].tolist()
    draw_functions = [
        partial(
            draw_scale,
            table=model.spread(name),
            column=_get_effect(model, name).column,
            response=format_link_scale(model.results),
        )
        for name in names
    ]
    return _draw_panels(draw_functions, axes, "No column changes the error scale.")


def _plot_residuals(
    model: FittedModel, names: list[str] | None, data: Any, axes: Any
) -> list[Axes]:
    """Plot the residual diagnostics. The autocorrelation is omitted if `axes` is one short."""
    if names is not None:
        raise InputError("The plot of residuals takes no names. Leave them out.")
    sample = sample_diagnostics(model, data)
    draw_functions = list(prepare_residual_panels(model, data, sample).values())
    if axes is not None and len(canvas.to_axes_list(axes)) < len(draw_functions):
        draw_functions.pop()
    return _draw_panels(draw_functions, axes)


def _draw_panels(
    draw_functions: Sequence[DrawPanel], axes: Any, empty_message: str = NO_EFFECT_MESSAGE
) -> list[Axes]:
    """Call each of `draw_functions` on its own axes, or show `empty_message` if there are none."""
    panels = canvas.get_or_create_axes(axes, max(len(draw_functions), 1))
    if not draw_functions:
        style.draw_message(panels[0], empty_message)
    for panel, draw in zip(panels, draw_functions, strict=False):
        draw(panel)
    return panels


def _get_effect(model: FittedModel, name: str) -> Effect:
    return model.results.effects[model.results.find_column_index(name) or 0]
