"""Functions that draw single panels, and their rendering as images for the report."""

import base64
import io
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from matplotlib.axes import Axes

from rankgam.prediction.autocorrelation import compute_autocorrelation_table
from rankgam.prediction.fitted import FittedModel
from rankgam.presentation.drawing import canvas, overview, path, residuals
from rankgam.presentation.drawing.effects import EffectPlotData, draw_effect
from rankgam.presentation.drawing.interactions import draw_interaction
from rankgam.presentation.interactions import InteractionGrid
from rankgam.presentation.sample import DiagnosticSample

REPORT_DPI = 144  # sharp on a high-density screen, at under 100 kB for each panel

DrawPanel = Callable[[Axes], None]


@dataclass(frozen=True)
class EmbeddedImage:
    """A PNG image to embed in HTML, with its alternative text."""

    alt_text: str
    png_base64: str


def prepare_effect_panel(
    model: FittedModel, name: str, sample: DiagnosticSample | None
) -> DrawPanel:
    """Return a function that draws the main effect or interaction `name`.

    A main effect is drawn over the partial residuals of `sample`, if there is one.
    """
    if model.results.find_column_index(name) is not None:
        return partial(draw_effect, data=EffectPlotData.from_model(model, name, sample))
    return partial(draw_interaction, grid=InteractionGrid.from_model(model, name))


def prepare_residual_panels(
    model: FittedModel, data: Any, sample: DiagnosticSample
) -> dict[str, DrawPanel]:
    """Return the functions that draw the residual plots, keyed by their descriptions.

    The scatter plots use `sample`. The autocorrelation, which comes last, needs consecutive rows
    and so uses `data`, or the training table if that is None.
    """
    diagnostics = sample.get_plotted_diagnostics()
    autocorrelations, time_name = compute_autocorrelation_table(model, data)
    panels: dict[str, DrawPanel] = {
        description: partial(draw, diagnostics=diagnostics)
        for description, draw in residuals.RESIDUAL_PLOTS.items()
    }
    panels["The residuals' autocorrelation"] = partial(
        residuals.draw_autocorrelation, table=autocorrelations, time_name=time_name
    )
    return panels


def render_overview_image(model: FittedModel) -> EmbeddedImage:
    """Render the bar chart of effect sizes."""
    terms = overview.select_overview_terms(model, None)
    draw = partial(overview.draw_overview, model=model, terms=terms)
    size = overview.compute_overview_size(terms)
    return _render_image("The size of each column's effect", draw, size)


def render_effect_image(
    model: FittedModel, name: str, sample: DiagnosticSample | None
) -> EmbeddedImage:
    """Render the panel of `prepare_effect_panel`."""
    return _render_image(f"The effect of {name}", prepare_effect_panel(model, name, sample))


def render_residual_images(
    model: FittedModel, data: Any, sample: DiagnosticSample
) -> list[EmbeddedImage]:
    """Render each panel of `prepare_residual_panels`."""
    panels = prepare_residual_panels(model, data, sample)
    return [_render_image(description, draw) for description, draw in panels.items()]


def render_path_image(model: FittedModel) -> EmbeddedImage:
    """Render the SCAD regularisation path."""
    draw = partial(path.draw_path, model=model, names=None)
    alt_text = "The size of each effect along the selection path"
    return _render_image(alt_text, draw, path.PATH_FIGURE_SIZE)


def _render_image(
    alt_text: str, draw: DrawPanel, size: tuple[float, float] = canvas.PANEL_SIZE
) -> EmbeddedImage:
    """Call `draw` on a new figure of `size` inches, and encode the figure as a PNG."""
    figure = canvas.create_detached_figure(size)
    draw(figure.add_subplot())
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=REPORT_DPI, metadata={"Software": None})
    return EmbeddedImage(alt_text, base64.b64encode(buffer.getvalue()).decode())
