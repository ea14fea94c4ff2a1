"""The ranked table of terms that the summary, the notebook view and the report all display."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pandas as pd

from rankgam.prediction.fitted import FittedModel
from rankgam.presentation.dependence import describe_random_effect
from rankgam.presentation.descriptions import (
    LEVEL_NAME_WIDTH,
    build_observed_effect_table,
    describe_cycle,
    describe_factor,
    describe_slope,
    describe_smooth,
)
from rankgam.presentation.formatting import (
    format_borderline_marks,
    format_count,
    format_name,
    format_number,
    format_p_value,
)
from rankgam.presentation.interactions import (
    InteractionGrid,
    describe_interaction,
    find_inseparable_columns,
)
from rankgam.results import IN_MODEL_LABELS

LABEL_DESCRIPTIONS = {
    "nonlinear": "nonlinear",
    "linear": "linear",
    "factor": "factor",
    "zero": "with no effect found",
    "aliased": "not identifiable",
    "ignored": "ignored",
}


@dataclass(frozen=True)
class TermSummary:
    """The table row of one main effect or interaction.

    Every field but `name` is formatted for display. For an interaction, `label` is its form and
    `p_nonlinear` is empty. `effect_size` is empty for a main effect that cannot be interpreted
    apart from an interaction.
    """

    name: str
    label: str
    borderline_marks: str
    effect_size: str
    p_effect: str
    p_nonlinear: str
    description: str


def format_headline(model: FittedModel) -> str:
    """Return a sentence that counts the rows, the columns with each label, and the interactions."""
    label_counts = Counter(model.structure.values())
    breakdown = ", ".join(
        f"{label_counts[label]:,} {description}"
        for label, description in LABEL_DESCRIPTIONS.items()
        if label_counts[label]
    )
    if interaction_count := len(model.results.pairs):
        breakdown += f"; {format_count(interaction_count, 'interaction')}"
    rows = format_count(model.facts.rows_used, "row")
    columns = format_count(label_counts.total(), "column")
    return f"{rows}, {columns}: {breakdown}."


def rank_selected_terms(model: FittedModel) -> pd.DataFrame:
    """Return the rows of `model.terms(cycles=True)` that are in the model, largest effect first."""
    terms = model.terms(cycles=True)
    terms = terms[terms["label"].isin(IN_MODEL_LABELS)]
    return terms.sort_values("effect_size", ascending=False, kind="stable")


def find_largest_terms(model: FittedModel, max_count: int) -> list[str]:
    """Return the names of the `max_count` largest main effects and interactions.

    Main effects that cannot be interpreted apart from an interaction are omitted.
    """
    main_sizes = rank_selected_terms(model)["effect_size"]
    main_sizes = main_sizes.drop(list(find_inseparable_columns(model)))
    sizes = pd.concat([main_sizes, model.interactions()["effect_size"]])
    return list(sizes.sort_values(ascending=False, kind="stable").index[:max_count])


def rank_dropped_terms(model: FittedModel) -> pd.DataFrame:
    """Return the testable rows of `model.terms()` that are labelled zero, by ascending p-value."""
    terms = model.terms()
    is_untestable = np.array(
        [effect.freedom == 0 for effect in model.results.effects if not effect.column.cycle]
    )
    dropped = terms[(terms["label"] == "zero") & ~is_untestable]
    return dropped.sort_values("p_effect", kind="stable")


def summarise_main_effects(model: FittedModel, max_count: int | None = None) -> list[TermSummary]:
    """Return summaries of the `max_count` largest main effects in the model, or of all."""
    coefficients = model.coefficients()
    inseparable = find_inseparable_columns(model)
    summaries = []
    for row_label, term in rank_selected_terms(model).iloc[:max_count].iterrows():
        name = str(row_label)
        if name in inseparable:
            interaction_name = format_name(inseparable[name], 2 * LEVEL_NAME_WIDTH)
            description = f"cannot be read alone: see {interaction_name}"
        else:
            description = _describe_main_effect(model, name, term["label"], coefficients)
        marks = format_borderline_marks(term["borderline_effect"], term["borderline_curve"])
        summaries.append(
            TermSummary(
                name=name,
                label=term["label"],
                borderline_marks=marks,
                effect_size="" if name in inseparable else format_number(term["effect_size"]),
                p_effect=format_p_value(term["p_effect"]),
                p_nonlinear=format_p_value(term["p_nonlinear"]),
                description=description,
            )
        )
    return summaries


def summarise_interactions(model: FittedModel, max_count: int | None = None) -> list[TermSummary]:
    """Return summaries of the `max_count` largest interactions, or of all."""
    return [
        TermSummary(
            name=str(name),
            label=interaction["form"],
            borderline_marks=format_borderline_marks(interaction["borderline"]),
            effect_size=format_number(interaction["effect_size"]),
            p_effect=format_p_value(interaction["p_value"]),
            p_nonlinear="",
            description=describe_interaction(InteractionGrid.from_model(model, str(name))),
        )
        for name, interaction in model.interactions().iloc[:max_count].iterrows()
    ]


def _describe_main_effect(
    model: FittedModel, name: str, label: str, coefficients: pd.DataFrame
) -> str:
    """Describe the effect of covariate `name`. `coefficients` is `model.coefficients()`."""
    results = model.results
    column_index = results.find_column_index(name) or 0
    effect = results.effects[column_index]
    is_log = results.link.name == "log"
    if groups := results.find_column_groups(column_index):
        return describe_random_effect(results, groups)
    if label == "factor" or effect.has_two_values:
        return describe_factor(model, effect)
    if label == "linear":
        span_days = None
        if effect.column.kind == "date" and effect.extent:
            span_days = effect.extent[1] - effect.extent[0]
        return describe_slope(coefficients.loc[[name]].iloc[0], span_days, is_log)
    table = build_observed_effect_table(model, effect)
    if effect.column.period:
        return describe_cycle(effect.column, table, is_log)
    return describe_smooth(table, is_log)
