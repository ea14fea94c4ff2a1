"""The notes under the table of terms: its legend, exclusions, warnings and the method."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from rankgam.data.dates import to_datetimes
from rankgam.prediction.fitted import FittedModel
from rankgam.presentation.dependence import build_dependence_notes, build_dependence_warnings
from rankgam.presentation.formatting import (
    MAX_LISTED_ITEMS,
    Note,
    format_axis_value,
    format_count,
    format_list,
    format_name,
    format_name_counts,
    format_names,
    format_number,
)
from rankgam.presentation.response import (
    build_missing_value_notes,
    build_response_notes,
    format_link_scale,
    format_target_quantile,
)
from rankgam.presentation.term_summaries import rank_dropped_terms, rank_selected_terms

HIGH_CONCURVITY = 0.8  # the conventional threshold: a variance inflation factor of 5
MAX_REPORTED_EFFICIENCY = 100  # a larger estimate measures only the most extreme outlier
LOSS_DESCRIPTIONS = {
    "wilcoxon": "Wilcoxon ranks",
    "normal_scores": "Normal scores",
    "sign": "Signs (least absolute deviations)",
    "squared": "Least squares, which is sensitive to outliers",
    "median": "Ranks near the median",
    "quantile": "Ranks near the quantile",
}
SYMMETRIC_LOSSES = (
    "wilcoxon",
    "normal_scores",
    "sign",
    "peaked",
    "heavy_tailed",
    "very_heavy_tailed",
    "few_outliers",
    "many_outliers",
)
# Why the adaptive loss chooses each. The names of the skewed losses serve as their own reasons.
LOSS_REASONS = {
    "wilcoxon": "no other scores were clearly more efficient",
    "normal_scores": "the errors have light tails",
    "median": "the errors may be heteroscedastic",
    "peaked": "the errors are sharply peaked",
    "heavy_tailed": "the errors have heavy tails",
    "very_heavy_tailed": "the errors have very heavy tails",
    "few_outliers": "a few errors are far larger than the rest",
    "many_outliers": "many errors are far larger than the rest",
}


def build_term_notes(model: FittedModel, max_count: int | None = None) -> Iterator[Note]:
    """Yield the notes that explain a table of the `max_count` largest terms."""
    terms = rank_selected_terms(model)
    if terms.empty:
        yield Note("Result", f"No column showed a clear effect on {format_name(model.response)}.")
        return
    if max_count is not None and len(terms) > max_count:
        yield Note("Smaller terms", f"{format_names(terms.index[max_count:].tolist())}.")
    level_sentence = " Intervals are at 95%." if (terms["label"] != "nonlinear").any() else ""
    yield Note(
        "Size",
        f"How far a term typically moves the {format_target_quantile(model.results)} of "
        f"{format_name(format_link_scale(model.results))}.{level_sentence}",
    )
    interactions = model.interactions()
    if len(interactions):
        yield Note(
            "Interactions",
            "Each column of an interaction changes the other's effect. A column's main effect is "
            "its average over the rows, and is nonlinear if an interaction is nonlinear in it. An "
            "interaction's size is what it adds to the main effects.",
        )
    displayed = terms.iloc[:max_count]
    if displayed["borderline_effect"].any() or interactions["borderline"].any():
        yield Note("* Borderline", "The effect may be absent, and its interval is too narrow.")
    if displayed["borderline_curve"].any():
        yield Note("~ Borderline", "A nonlinear term so marked may be linear, and vice versa.")
    if confounders := [effect for effect in model.results.effects if effect.confounds]:
        items = [
            f"{format_name(effect.column.name)} (for {format_names(effect.confounds)})"
            for effect in confounders[:MAX_LISTED_ITEMS]
        ]
        yield Note(
            "Confounders",
            f"{format_list(items, len(confounders))}: possible confounders. Each has the shape in "
            "which it predicts the forced term, whatever its own p-values.",
        )


def build_model_notes(model: FittedModel) -> list[Note]:
    """Return the notes on exclusions, the warnings and the notes on the method, in that order."""
    return [*build_exclusion_notes(model), *build_warning_notes(model), *build_method_notes(model)]


def build_exclusion_notes(model: FittedModel) -> Iterator[Note]:
    """Yield notes on the columns and rows that are not in the model, and on missing values."""
    yield from _build_excluded_column_notes(model)
    if model.facts.rows != model.facts.rows_used + model.facts.rows_duplicated:
        yield Note("Rows dropped", _describe_dropped_rows(model))
    if model.facts.rows_duplicated:
        yield Note(
            "Duplicate rows",
            f"{model.facts.rows_duplicated:,} of {model.facts.rows:,} repeat an earlier row, too "
            "many for chance, so each distinct row counts once. If they are independent "
            "observations, use weight_type='frequency'.",
        )
    yield from build_missing_value_notes(model.results)
    if model.facts.rows_set_aside:
        yield Note("Rows excluded", _describe_excluded_rows(model))


def _build_excluded_column_notes(model: FittedModel) -> Iterator[Note]:
    """Yield notes on the columns that are collinear, labelled zero, aliased or ignored."""
    effects = model.results.effects
    collinear = {effect.column.name: effect.rivals for effect in effects if effect.rivals}
    if collinear:
        items = []
        for selected_names in dict.fromkeys(collinear.values()):
            dropped_names = [name for name in collinear if collinear[name] == selected_names]
            items.append(f"{format_names(dropped_names)} with {format_names(selected_names)}")
        yield Note(
            "Collinear",
            f"{format_list(items, separator='; ')}. The first adds nothing to the second, but "
            "shows an effect without it and could replace it.",
        )
    dropped = rank_dropped_terms(model).drop(list(collinear), errors="ignore")
    if len(dropped):
        text = f"{format_names(dropped.index.tolist())}. This is not proof of no effect."
        if min_effect := model.results.options.min_effect:
            text += f" Effects smaller than {format_number(min_effect)} (min_effect) count as none."
        if borderline_names := dropped.index[dropped["borderline"]].tolist():
            text += f" Borderline, and may have one: {format_names(borderline_names)}."
        yield Note("No effect found", text)
    aliased = [
        effect for effect in effects if effect.label == "aliased" and not effect.column.cycle
    ]
    if aliased:
        items = []
        for effect in aliased[:MAX_LISTED_ITEMS]:
            reason = (
                f"determined by {format_names(effect.repeats)}" if effect.repeats else "constant"
            )
            items.append(f"{format_name(effect.column.name)} ({reason})")
        yield Note("Not identifiable", f"{format_list(items, len(aliased))}.")
    if ignored := [effect.column.name for effect in effects if effect.label == "ignored"]:
        yield Note(
            "Ignored", f"{format_names(ignored)}: text that differs on nearly every row, as ids do."
        )


def _describe_dropped_rows(model: FittedModel) -> str:
    """Count the rows dropped before fitting, for missing values or for a weight of zero."""
    facts = model.facts
    imputed_names = set()
    if model.results.options.missing == "keep":
        imputed_names = {effect.column.name for effect in model.results.effects}
    missing_counts = [(name, count) for name, count in facts.missing if name not in imputed_names]
    missing_counts.sort(key=lambda item: -item[1])
    causes = []
    if missing_counts:
        causes.append(f"missing values in {format_name_counts(missing_counts)}")
    if facts.rows_weightless:
        causes.append("a weight of zero")
    dropped_count = facts.rows - facts.rows_used - facts.rows_duplicated
    return f"{dropped_count:,} of {facts.rows:,}, for {' or '.join(causes)}."


def _describe_excluded_rows(model: FittedModel) -> str:
    """List the high-leverage outliers that got no weight, with the columns in which each is one."""
    names_by_row: dict[int, list[str]] = {}
    for row_index, name in model.facts.set_aside:
        names_by_row.setdefault(row_index, []).append(name)
    row_labels = model.row_labels
    items = []
    for row_index, names in names_by_row.items():
        row_label = row_index if row_labels is None else row_labels[row_index]
        items.append(f"row {format_name(row_label)} ({format_names(names)})")
    numbering = ", counting from 0" if row_labels is None else ""
    return (
        f"{format_list(items, model.facts.rows_set_aside)}{numbering}: outlying in the column "
        "named, and off the fit of the other rows. Check for a mistyped value."
    )


def build_warning_notes(model: FittedModel) -> Iterator[Note]:
    """Yield the notes that qualify the interpretation of the terms."""
    results = model.results
    if not model.converged:
        yield Note("Not converged", "The fit stopped short of its tolerance. Treat it as rough.")
    if any(stage.name == "select" and not stage.settled for stage in results.stages):
        yield Note(
            "Iteration limit", "Labels were still changing when the search reached its limit."
        )
    yield from build_dependence_warnings(results)
    contradicted = [effect.column.name for effect in results.effects if effect.is_contradicted]
    if contradicted:
        yield Note(
            "Monotonicity",
            f"{format_names(contradicted)}: the data contradict the requested direction. The "
            "effect is held flat where they do, and its band does not allow for that.",
        )
    concurvity = model.concurvity().sort_values(ascending=False)
    if len(high := concurvity[concurvity > HIGH_CONCURVITY]):
        items = [f"{format_name(name)} ({fraction:.0%})" for name, fraction in high.items()]
        yield Note(
            "Concurvity", f"Other terms could mimic most of the effect of {format_list(items)}."
        )
    for cluster in model.facts.groups_apart[:MAX_LISTED_ITEMS]:
        yield Note("Leverage cluster", _describe_leverage_cluster(model, *cluster))
    if scale_terms := results.noise.parts:
        names = format_names([results.effects[term.column].column.name for term in scale_terms])
        yield Note(
            "Heteroscedasticity",
            f"The error scale of {format_name(model.response)} changes with {names}.",
        )


def _describe_leverage_cluster(
    model: FittedModel, name: str, low: float, high: float, fraction: float
) -> str:
    """Describe a fitted `fraction` of the rows, outlying from `low` to `high` in column `name`."""
    effect = model.results.effects[model.results.find_column_index(name) or 0]
    extent = effect.extent or (low, high)
    values: Any = np.array([low, high, *extent])
    if effect.column.kind == "date":
        values = pd.Series(to_datetimes(values)).tolist()
    cluster_min, cluster_max, column_min, column_max = values
    first = format_axis_value(cluster_min, column_max - column_min)
    last = format_axis_value(cluster_max, column_max - column_min)
    location = f"of {first}" if first == last else f"from {first} to {last}"
    consequence = "and shape its effect"
    if high < extent[0] or low > extent[1]:
        consequence = "and have a shift of their own. Its label and slope are those of the rest"
    return (
        f"{format_number(100 * fraction, 2)}% of the rows, with {format_name(name)} {location}, "
        f"lie apart from the rest, {consequence}. If they are mistakes, leave them out."
    )


def build_method_notes(model: FittedModel) -> Iterator[Note]:
    """Yield notes on the goodness of fit, the loss and estimator, and what the model predicts."""
    results, facts = model.results, model.facts
    options = results.options
    is_uncensored_median = options.quantile == 0.5 and not any(results.link.censored_fractions)
    fit_text = f"Robust R-squared {facts.r_squared:.2f}."
    # In any other case least squares has a different estimand, so efficiency is not comparable.
    if is_uncensored_median and facts.loss in SYMMETRIC_LOSSES and not results.noise.parts:
        ratio = format_number(min(facts.efficiency, MAX_REPORTED_EFFICIENCY), 2)
        qualifier = "over " if facts.efficiency > MAX_REPORTED_EFFICIENCY else ""
        fit_text += f" Estimated efficiency {qualifier}{ratio} times that of least squares."
    yield Note("Fit", fit_text)
    is_adaptive = options.loss == "adaptive" and is_uncensored_median
    yield Note("Loss", _describe_loss(facts.loss, is_adaptive))
    if options.method == "scad":
        settings = ["The published SCAD estimator"]
        if facts.lambdas is not None:
            settings.append(f"lambdas {' and '.join(map(format_number, facts.lambdas))}")
        if facts.n_knots is not None:
            settings.append(format_count(facts.n_knots, "interior knot"))
        yield Note("Method", f"{', '.join(settings)}.")
    if facts.tie_width:
        yield Note(
            "Ties",
            f"The response has ties, so ranks are smoothed over {format_number(facts.tie_width)}.",
        )
    yield from build_response_notes(results)
    yield from build_dependence_notes(results)
    response = results.response
    caveat = "not means"
    if response.transform:
        caveat = f"on that scale and not in units of {format_name(response.source)}"
    statistic = format_target_quantile(results).capitalize()
    yield Note("Predictions", f"{statistic}s of {format_name(response.name)}, {caveat}.")


def _describe_loss(name: str, is_adaptive: bool) -> str:
    """Describe the loss `name`, with the reason for choosing it if `is_adaptive`."""
    description = LOSS_DESCRIPTIONS.get(name, "Adapted rank scores")
    if not is_adaptive:
        return f"{description}."
    reason = LOSS_REASONS.get(name, f"the errors are {name.replace('_', ' ')}")
    return f"{description}, chosen because {reason}."
