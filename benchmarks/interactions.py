"""Measure the selection of interactions, and compare prediction error with EBM and LightGBM."""

import itertools

import numpy as np
import pandas as pd
import peers
import real_tables
from calibration import NON_IID_NOISE_KINDS, draw_calibration_table
from designs import ERROR_DISTRIBUTIONS, draw_table
from interaction_designs import INTERACTION_FORMS, draw_interaction_table
from measures import compute_mean_absolute_error, fit_single_threaded, time_fit
from studies import compute_geometric_mean, format_percent, run_study, run_trials

ADDITIVE_DESIGNS = ["A", "awkward", "correlated", "peaked", "tapering", "factors", "widening"]


def mark_covered_points(model, table, compute_signal, first, second):
    """Return, for every third point of `effect(first, by=second)`, whether its band covers.

    The true effect is the signal at the point, less its mean over the rows' values of `first`.
    """

    def compute_signal_at(first_values, second_value):
        rows = table.iloc[[0] * len(first_values)]
        return compute_signal(rows.assign(**{first: first_values.to_numpy(), second: second_value}))

    is_covered = []
    bands = model.effect(first, by=second).iloc[::3].query("supported")
    for value, band in bands.groupby("by"):
        truth = compute_signal_at(band.value, value) - compute_signal_at(table[first], value).mean()
        is_covered += ((band.lower <= truth) & (truth <= band.upper)).tolist()
    return is_covered


def run_recovery_trial(form, errors_and_seed):
    """Return whether the selected interactions and their forms are correct, and band coverage."""
    table, expected, compute_signal = draw_interaction_table(form, 1000, *errors_and_seed)
    model = fit_single_threaded(table)
    selected_forms = {}
    is_covered = []
    for first, second, selected in model.interactions()[["first", "second", "form"]].to_numpy():
        selected_forms[frozenset((first, second))] = selected
        is_covered += mark_covered_points(model, table, compute_signal, first, second)
    return {
        "correct": selected_forms.keys() == expected,
        "form_correct": all(selected_forms.get(columns) == form for columns in expected),
        "covered": np.mean(is_covered) if is_covered else np.nan,
    }


def measure_recovery(settings):
    jobs = list(itertools.product(ERROR_DISTRIBUTIONS, settings.get_seeds(30)))
    results = {form: run_trials(run_recovery_trial, jobs, form) for form in INTERACTION_FORMS}
    results["All"] = pd.concat(results.values())
    return [
        {
            "Form": form,
            "Interactions correct": format_percent(trials.correct),
            "Forms correct": format_percent(trials.form_correct),
            "95% band coverage": format_percent(trials.covered),
        }
        for form, trials in results.items()
    ]


def run_additive_trial(design, n, seed):
    """Return whether any interaction is selected for a table that has none."""
    if design in NON_IID_NOISE_KINDS:
        table, options = draw_calibration_table(design, n, seed)
    else:
        errors = list(ERROR_DISTRIBUTIONS)[seed % len(ERROR_DISTRIBUTIONS)]
        table, options = draw_table(design, n, errors, seed), {}
    return {"selected": len(fit_single_threaded(table, **options).interactions()) > 0}


def measure_false_interactions(settings):
    row_counts = (200, 2000)
    seeds = settings.get_seeds(200)
    results = {
        design: {n: run_trials(run_additive_trial, seeds, design, n).selected for n in row_counts}
        for design in ADDITIVE_DESIGNS + NON_IID_NOISE_KINDS
    }
    results["All"] = {n: pd.concat(by_size[n] for by_size in results.values()) for n in row_counts}
    return [
        {"Design": design} | {f"n = {n:,}": format_percent(by_size[n]) for n in row_counts}
        for design, by_size in results.items()
    ]


def compare_with_trees(settings):
    rows = []
    for group, tables in real_tables.load_interaction_groups(settings.data_directory).items():
        ratios = {}
        for name, table in tables:
            train, test = next(real_tables.split_folds(table))
            model, seconds = time_fit(train)
            ebm = peers.fit_peer("ebm", train, test)
            baselines = {
                "Ratio to EBM": ebm.predictions,
                "Ratio to LightGBM": peers.fit_peer("lightgbm", train, test).predictions,
                "Ratio to additive": time_fit(train, interactions=False)[0].predict(test),
            }
            error = compute_mean_absolute_error(test, model.predict(test))
            error_ratios = {
                heading: error / compute_mean_absolute_error(test, predictions)
                for heading, predictions in baselines.items()
            }
            speedup = ebm.seconds / seconds
            ratios[name] = error_ratios | {"Speedup over EBM": speedup}
            rows.append(
                {
                    "Group": group,
                    "Table": name,
                    "Rows": f"{len(table):,}",
                    "Interactions": str(len(model.interactions())),
                    "Error": f"{error:.5g}",
                    **{heading: f"{ratio:.3f}" for heading, ratio in error_ratios.items()},
                    "Seconds": f"{seconds:.2f}",
                    "Speedup over EBM": f"{speedup:.0f}",
                }
            )
        means = pd.DataFrame(ratios).apply(compute_geometric_mean, axis=1)
        rows.append(
            {"Group": group, "Table": "geometric mean"}
            | {heading: f"**{mean:.{3 if mean < 10 else 0}f}**" for heading, mean in means.items()}
        )
    return rows


def measure_search_time(settings):
    rows = []
    draw_counts = {200: 30, 2000: 20, 100_000: 5, 1_000_000: 2}
    for design, n in itertools.product(["A", "awkward"], draw_counts):
        search_seconds = additive_seconds = 0.0
        for seed in settings.get_seeds(draw_counts[n]):
            table = draw_table(design, n, "t3", seed)
            search_seconds += time_fit(table, interactions=True)[1]
            additive_seconds += time_fit(table, interactions=False)[1]
        overhead = search_seconds / additive_seconds - 1
        rows.append({"Design": design, "n": f"{n:,}", "Time added": f"{overhead:.0%}"})
    return rows


SECTIONS = {
    "interaction_recovery": measure_recovery,
    "false_interactions": measure_false_interactions,
    "against_trees": compare_with_trees,
    "search_time": measure_search_time,
}

if __name__ == "__main__":
    run_study(__doc__, "accuracy.md", SECTIONS)
