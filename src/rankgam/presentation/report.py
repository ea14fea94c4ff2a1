"""A model as HTML: a self-contained report, and a fragment for a notebook."""

from functools import cache, partial
from typing import Any

import jinja2
import pandas as pd

from rankgam import __version__
from rankgam.prediction.diagnostics import OUTLIER_FLAG_THRESHOLD
from rankgam.prediction.fitted import FittedModel
from rankgam.presentation import formatting, notes
from rankgam.presentation.sample import MAX_PLOTTED_ROWS, DiagnosticSample, sample_if_available
from rankgam.presentation.term_summaries import (
    format_headline,
    rank_dropped_terms,
    summarise_interactions,
    summarise_main_effects,
)

# These limits bound the size of the page and its rendering time for any table.
MAX_REPORT_PANELS = 16
MAX_REPORT_TABLE_ROWS = 200
MAX_DIAGNOSTIC_ROWS = 50_000
MAX_SHORT_TABLE_ROWS = 10  # of the tables of outliers and of runners-up
MAX_NOTEBOOK_TERMS = 20
# The report opens with a sentence on each of this many main effects and interactions.
LEADING_TERM_COUNT = 5
LEADING_INTERACTION_COUNT = 3
HTML_NAME_WIDTH = 120  # a page can wrap a name that a terminal must elide


def render_notebook_html(model: FittedModel) -> str:
    """Return the summary of `model` as an HTML fragment, without plots."""
    return _render_template(
        "notebook.html",
        model,
        main_effects=summarise_main_effects(model, MAX_NOTEBOOK_TERMS),
        interactions=summarise_interactions(model, MAX_NOTEBOOK_TERMS),
        notes=[*notes.build_term_notes(model, MAX_NOTEBOOK_TERMS), *notes.build_model_notes(model)],
    )


def render_report_html(model: FittedModel, data: Any) -> str:
    """Return the report on `model` as an HTML page with embedded plots.

    Residuals come from `data`, or else from the training table. Without either they are omitted.
    """
    # Imported here, so that the notebook view does not load matplotlib.
    from rankgam.presentation import images

    sample = sample_if_available(model, data, MAX_DIAGNOSTIC_ROWS)
    main_effects = summarise_main_effects(model, MAX_REPORT_TABLE_ROWS)
    interactions = summarise_interactions(model)
    is_scad = model.results.options.method == "scad"
    return _render_template(
        "report.html",
        model,
        main_effects=main_effects,
        interactions=interactions,
        leading_terms=main_effects[:LEADING_TERM_COUNT] + interactions[:LEADING_INTERACTION_COUNT],
        term_notes=list(notes.build_term_notes(model, MAX_REPORT_TABLE_ROWS)),
        warning_notes=list(notes.build_warning_notes(model)),
        exclusion_notes=list(notes.build_exclusion_notes(model)),
        method_notes=list(notes.build_method_notes(model)),
        overview_image=images.render_overview_image(model),
        effect_panels=[
            (term, images.render_effect_image(model, term.name, sample))
            for term in main_effects[:MAX_REPORT_PANELS]
            if term.effect_size
        ],
        interaction_panels=[
            (term, images.render_effect_image(model, term.name, None))
            for term in interactions[:MAX_REPORT_PANELS]
        ],
        residual_images=(
            [] if sample is None else images.render_residual_images(model, data, sample)
        ),
        path_image=images.render_path_image(model) if is_scad else None,
        coefficients=model.coefficients(),
        dropped_terms=rank_dropped_terms(model),
        runners_up=model.runners_up().head(MAX_SHORT_TABLE_ROWS),
        sample=sample,
        outliers=None if sample is None else _rank_outliers(sample),
    )


def _rank_outliers(sample: DiagnosticSample) -> pd.DataFrame:
    """Return the diagnostics of the outliers in `sample`, largest standardised residual first."""
    diagnostics = sample.diagnostics
    outliers: pd.DataFrame = diagnostics[diagnostics["outlier"].to_numpy()]
    return outliers.sort_values("standardized", key=abs, ascending=False)


def _render_template(template_name: str, model: FittedModel, **context: Any) -> str:
    template = _get_environment().get_template(template_name)
    return template.render(response=model.response, headline=format_headline(model), **context)


@cache
def _get_environment() -> jinja2.Environment:
    """Return the Jinja environment, with the filters and constants that the templates use."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("rankgam.presentation"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        format_name=partial(formatting.format_name, max_width=HTML_NAME_WIDTH),
        format_number=formatting.format_number,
        format_p_value=formatting.format_p_value,
        format_count=formatting.format_count,
    )
    environment.globals.update(
        version=__version__,
        max_table_rows=MAX_REPORT_TABLE_ROWS,
        max_short_table_rows=MAX_SHORT_TABLE_ROWS,
        max_plotted_rows=MAX_PLOTTED_ROWS,
        outlier_threshold=OUTLIER_FLAG_THRESHOLD,
        choose_significant_digits=formatting.choose_significant_digits,
    )
    return environment
