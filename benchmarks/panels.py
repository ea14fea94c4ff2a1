"""Real repeated-measures and panel tables, beside mixed models and two-way fixed effects."""

import functools

import numpy as np
from designs import create_rng
from panel_tables import HELD_OUT, TUNING, PanelCase
from studies import compute_geometric_mean, run_study

import rankgam

TEST_FRACTION = 0.2
# By table name: why rankgam's estimate is over one standard error from the reference.
REASONS = {
    "Wafer": "The 10 wafers and 8 sites are not found as groups, but fitted as curves with "
    "interactions, so the standard error is far too small",
    "Cigar": "Ranks differ by +1.4 in the reference's model. The rest comes with the states' own "
    "slopes and the autocorrelation, which weighs short-run changes",
    "Grunfeld": "Ranks differ by -6.0 in the reference's model, in which the largest firms "
    "dominate the squares",
    "LaborSupply": "Ranks differ by -2.4 in the reference's model, in which years of very few "
    "hours dominate the squares",
    "Males": "Ranks differ by -1.2 in the reference's model",
    "Parity": "Ranks agree in the reference's model. The autocorrelation weighs short-run changes",
    "NaturalGas": "Ranks agree in the reference's model. The autocorrelation weighs short-run "
    "changes",
    "Theoph": "The curve in time is free, and the reference's is that of one compartment",
    "Fatalities": "Ranks agree in the reference's model. The states' own trends and the "
    "autocorrelation leave little of the effect",
    "organ_donations": "Ranks differ by +1.2 in the reference's model, whose standard error rests "
    "on one treated state",
}


def estimate_key(case, table, model):
    """Return the estimate of `case.key` by `model` and its standard error, or NaN if refused."""
    contrast, divisor = case.key.resolve_contrast(table)
    try:
        result = model.contrast(contrast.column, contrast.start, contrast.end, given=contrast.given)
    except rankgam.InputError as error:
        print(f"{case.name} has no estimate: {error}")
        return np.nan, np.nan
    return result.estimate / divisor, result.std_error / divisor


def describe_dependence(model, ids):
    """List the dependence in `model`, and the label of each of `ids` that is no random effect."""
    groups = model.groups().query("grouping != '(residual)'")
    parts = [
        f"re({grouping})" if effect == "(intercept)" else f"re({grouping}):{effect}"
        for grouping, effect in zip(groups.grouping, groups.effect, strict=True)
        if model.structure.get(grouping) != "zero"
    ]
    parts += [f"{name} {model.structure[name]}" for name in ids if f"re({name})" not in parts]
    parts += [
        f"AR(1) within {series.within}" if series.within else "AR(1)"
        for series in model.facts.series
    ]
    if model.facts.clustered_by:
        parts.append(f"clustered by {model.facts.clustered_by}")
    return ", ".join(parts)


def format_estimate(estimate, std_error):
    return "none" if np.isnan(estimate) else f"{estimate:.4g} ({std_error:.3g})"


def compare_estimates(cases, settings):
    rows = []
    for case in cases:
        if case.name not in settings.case_names:
            continue
        table = case.load_table()
        reference, reference_error = case.estimate_reference(table)
        model = rankgam.fit(table, case.response, n_jobs=1)
        estimate, std_error = estimate_key(case, table, model)
        difference = (estimate - reference) / reference_error
        row = {
            "Table": case.name,
            "Rows": f"{len(table):,}",
            "Estimate": str(case.key),
            "rankgam": format_estimate(estimate, std_error),
            "Reference": format_estimate(reference, reference_error),
            "Difference": "" if np.isnan(difference) else f"{difference:+.2f}",
            "Dependence found": describe_dependence(model, case.ids),
            "Reason": "" if abs(difference) <= 1 else REASONS.get(case.name, "Unexplained"),
        }
        if not settings.is_writing:
            model = rankgam.fit(table, case.response, n_jobs=1, loss="squared")
            row["Squared loss"] = format_estimate(*estimate_key(case, table, model))
        rows.append(row)
    return rows


def mark_test_rows(case, table, seed):
    """Return a mask of the rows of `table` to hold out, for each heading."""
    units, times = (table[name] for name in case.ids)
    ranks = create_rng("held-out", case.name, seed).permutation(len(table))
    return {
        "Random fifth": ranks < TEST_FRACTION * len(table),
        "Last period": times == times.groupby(units).transform("max"),
    }


def compute_error_ratio(case, table, is_held_out):
    """Return rankgam's mean absolute error on the rows `is_held_out`, over the reference's.

    Units with no training row are not scored, because fixed effects cannot predict them.
    """
    units = table[case.ids[0]]
    is_test = is_held_out & units.isin(units[~is_held_out])
    model = rankgam.fit(table[~is_held_out], case.response, n_jobs=1)
    error, reference_error = (
        (table[case.response][is_test] - predictions).abs().mean(skipna=False)
        for predictions in (
            model.predict(table[is_test], unseen="average"),
            case.predict_reference(table, ~is_held_out, is_test),
        )
    )
    return error / reference_error


def compare_predictions(cases, settings):
    ratios = {}
    for case in cases:
        if isinstance(case, PanelCase) and case.name in settings.case_names:
            table = case.load_table()
            ratios[case.name] = {
                heading: compute_error_ratio(case, table, is_held_out)
                for heading, is_held_out in mark_test_rows(case, table, settings.first_seed).items()
            }
    if len(rows := list(ratios.values())) > 1:
        for title, summarise in {
            "Geometric mean": compute_geometric_mean,
            "Maximum": np.max,
        }.items():
            ratios[title] = {
                heading: summarise([row[heading] for row in rows]) for heading in rows[0]
            }
    return [
        {"Table": name} | {heading: f"{ratio:.3f}" for heading, ratio in row.items()}
        for name, row in ratios.items()
    ]


SECTIONS = {
    "estimates": functools.partial(compare_estimates, HELD_OUT),
    "tuning_estimates": functools.partial(compare_estimates, TUNING),
    "predictions": functools.partial(compare_predictions, HELD_OUT),
    "tuning_predictions": functools.partial(compare_predictions, TUNING),
}

if __name__ == "__main__":
    run_study(__doc__, "panels.md", SECTIONS, [case.name for case in HELD_OUT + TUNING])
