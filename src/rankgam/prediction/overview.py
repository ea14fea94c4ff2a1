"""Tables with a row for each covariate, interaction or alternative structure."""

import math
from typing import Any

import pandas as pd

from rankgam.design.terms.term import Label
from rankgam.results import IN_MODEL_LABELS, Results

NUMERIC_TERM_COLUMNS = [
    "edf",
    "effect_size",
    "curve_size",
    "p_effect",
    "p_nonlinear",
    "probability",
]


def build_term_table(results: Results, cycles: bool = False) -> pd.DataFrame:
    """Return the table of `Model.terms`. Unless `cycles`, a date's row includes its cycles."""
    names = pd.Index([effect.column.name for effect in results.effects], name="covariate")
    marks = ["borderline", "borderline_effect", "borderline_curve"]
    fields = ["label", *NUMERIC_TERM_COLUMNS[:-1], *marks, NUMERIC_TERM_COLUMNS[-1]]
    records = [{field: getattr(effect, field) for field in fields} for effect in results.effects]
    is_covariate = [effect.column.cycle is None for effect in results.effects]
    if not cycles:
        cycle_indexes = (index for index, flag in enumerate(is_covariate) if not flag)
        for date_index in set(map(results.get_source_index, cycle_indexes)):
            records[date_index] |= _combine_trend_and_cycles(results, date_index)
    table = pd.DataFrame(records, names, fields).astype(dict.fromkeys(NUMERIC_TERM_COLUMNS, float))
    return table if cycles or all(is_covariate) else table[is_covariate]


def get_covariate_labels(results: Results) -> dict[str, Label]:
    """Return each covariate's label. A date with a cycle in the model is nonlinear."""
    labels = {
        effect.column.name: effect.label for effect in results.effects if not effect.column.cycle
    }
    for effect in results.effects:
        if effect.column.cycle and effect.label in IN_MODEL_LABELS:
            labels[effect.column.variable.source] = "nonlinear"
    return labels


def _combine_trend_and_cycles(results: Results, date_index: int) -> dict[str, Any]:
    """Return the term table's values for a date's trend and cycles together.

    Degrees of freedom add, sizes add in quadrature, and p-values get Bonferroni's correction.
    """
    trend, *cycles = (
        effect
        for index, effect in enumerate(results.effects)
        if results.get_source_index(index) == date_index
    )
    cycle_sizes = [cycle.effect_size for cycle in cycles]
    record: dict[str, Any] = {
        "label": get_covariate_labels(results)[trend.column.name],
        "edf": trend.edf + sum(cycle.edf for cycle in cycles),
        "effect_size": math.hypot(trend.effect_size, *cycle_sizes),
        "curve_size": math.hypot(trend.curve_size, *cycle_sizes),
    }
    cycle_p_values = [cycle.p_effect for cycle in cycles]
    for name, trend_p_value in (("p_effect", trend.p_effect), ("p_nonlinear", trend.p_nonlinear)):
        if p_values := [p for p in (trend_p_value, *cycle_p_values) if p is not None]:
            record[name] = min(len(p_values) * min(p_values), 1.0)
    if trend.probability is not None:
        # The label needs all the cycles absent, or else that the trend or any cycle is nonlinear.
        acyclic = math.prod(
            1 - probability if cycle.label in IN_MODEL_LABELS else probability
            for cycle in cycles
            if (probability := cycle.probability) is not None
        )
        if record["label"] != "nonlinear":
            record["probability"] = trend.probability * acyclic
        else:
            nonlinear = trend.probability * (trend.label == "nonlinear")
            record["probability"] = 1 - acyclic * (1 - nonlinear)
    if selected := [cycle for cycle in cycles if cycle.label in IN_MODEL_LABELS]:
        are_borderline = all(cycle.borderline for cycle in selected)
        record["borderline_curve"] = are_borderline and (
            trend.label != "nonlinear" or trend.borderline
        )
        record["borderline_effect"] = are_borderline and (
            trend.label == "zero" or trend.borderline_effect
        )
        record["borderline"] = record["borderline_curve"] or record["borderline_effect"]
    return record


def build_interaction_table(results: Results) -> pd.DataFrame:
    """Return the table of `Model.interactions`, by decreasing effect size."""
    interactions = results.get_interactions_by_name()
    dtypes = {"form": str, "edf": float, "effect_size": float, "p_value": float, "borderline": bool}
    records = [
        [*results.get_parent_names(interaction), *(getattr(interaction, name) for name in dtypes)]
        for interaction in interactions.values()
    ]
    index = pd.Index(list(interactions), name="pair")
    table = pd.DataFrame(records, index, ["first", "second", *dtypes])
    return table.astype(dtypes).sort_values("effect_size", ascending=False, kind="stable")


def build_concurvity_table(results: Results) -> pd.Series:
    """Return the concurvity of each main effect in the model."""
    concurvities = {
        effect.column.name: effect.concurvity
        for effect in results.effects
        if effect.label in IN_MODEL_LABELS and effect.part
    }
    return pd.Series(concurvities, dtype=float, name="concurvity").rename_axis("covariate")


def build_path_table(results: Results) -> pd.DataFrame:
    """Return a row for each step of the selection path and each covariate that is ever active."""
    ever_active = {name for step in results.path for name, _, _ in step.terms}
    names = [effect.column.name for effect in results.effects if effect.column.name in ever_active]
    records = []
    for step_index, step in enumerate(results.path):
        lambdas = step.lambdas or (math.nan, math.nan)
        terms = {name: (label, size) for name, label, size in step.terms}
        records += [
            (step_index, *lambdas, step.criterion, name, *terms.get(name, ("zero", 0.0)))
            for name in names
        ]
    columns = ["step", "lambda1", "lambda2", "criterion", "covariate", "label", "effect_size"]
    return pd.DataFrame(records, columns=columns)


def build_runner_up_table(results: Results) -> pd.DataFrame:
    """Return a row for each label in which a runner-up differs from the selected structure."""
    selected_labels = {effect.column.name: effect.label for effect in results.effects}
    records = [
        (rank, runner_up.margin, name, selected_labels[name], label)
        for rank, runner_up in enumerate(results.runners_up, start=1)
        for name, label in runner_up.changes
    ]
    return pd.DataFrame(records, columns=["rank", "margin", "covariate", "label", "alternative"])
