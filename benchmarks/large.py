"""Measure the accuracy of sampled fits of large tables, including effects on very few rows."""

import pandas as pd
from designs import create_rng
from rare_patterns import CASES
from sampled_fits import run_sampling_trial
from studies import compute_geometric_mean, format_percent, run_study, run_trials

from rankgam.design.rows.sampling import MAX_EXACT_ROWS

PERCENT_HEADINGS = {
    "correct": "Labels correct",
    "covered": "95% coverage",
    "prediction_coverage": "90% prediction coverage",
}


def measure_rare_patterns(settings):
    rows = []
    for title, (trial, n, *arguments) in CASES.items():
        trials = run_trials(trial, settings.get_seeds(200), n, *arguments)
        row = {"Table": title, "Rows": f"{n:,}"}
        for name, heading in PERCENT_HEADINGS.items():
            row[heading] = format_percent(trials[name]) if name in trials else ""
        if "estimate_ratio" in trials:
            row["Estimate / truth"] = f"{trials.estimate_ratio.mean():.3f}"
        rows.append(row)
    return rows


def run_random_size_trial(use_dask, seed):
    """Run a sampling trial with a log-uniform row count between 25,000 and 300,000."""
    n = round(25_000 * 12 ** create_rng("size", seed).random())
    return run_sampling_trial(n, MAX_EXACT_ROWS, use_dask, seed)


def compare_sampled_with_exact(settings):
    seeds = settings.get_seeds(500)
    memory_seeds = [seed for seed in seeds if seed % 5]
    dask_seeds = [seed for seed in seeds if not seed % 5]
    results = {
        "In memory": run_trials(run_random_size_trial, memory_seeds, False),
        "On Dask": run_trials(run_random_size_trial, dask_seeds, True),
    }
    results["All"] = pd.concat(results.values())
    return [
        {
            "Sampled fit": name,
            "Tables": len(trials),
            "Strong terms missed": trials.term_missed.sum(),
            "Not converged": (~trials.converged).sum(),
            "Same structure": format_percent(trials.same_structure),
            "Model error ratio to exact": f"{compute_geometric_mean(trials.error_ratio):.3f}",
        }
        for name, trials in results.items()
    ]


SECTIONS = {
    "rare_patterns": measure_rare_patterns,
    "sampled_against_exact": compare_sampled_with_exact,
}

if __name__ == "__main__":
    run_study(__doc__, "large-data.md", SECTIONS)
