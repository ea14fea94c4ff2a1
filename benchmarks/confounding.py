"""Measure the coverage of a forced slope under confounding. Run through calibration.py."""

import itertools

import numpy as np
import pandas as pd
from designs import ERROR_DISTRIBUTIONS, create_rng
from measures import fit_single_threaded
from studies import run_trials

ROW_COUNTS = [100, 300, 1000, 5000]
STRENGTHS = [0, 1.5, 3, 5, 15]  # the confounders' joint effect on y, multiplied by sqrt(n)
TRUE_SLOPE = 0.5
WEAK_CONFOUNDER_COUNT = 20
UNRELATED_COLUMN_COUNT = 50
# For each kind: the column count (None for 2 n), and the function of the columns that both the
# treatment t and y depend on.
CONFOUNDER_KINDS = {
    "linear": (5, lambda x: x[0]),
    "curved": (5, lambda x: (x[0] ** 2 - 1) / 2**0.5),
    "wavy": (5, lambda x: np.sin(2.5 * x[0]) * 2**0.5),
    "many weak": (WEAK_CONFOUNDER_COUNT, lambda x: x.sum(axis=0) / WEAK_CONFOUNDER_COUNT**0.5),
    "three of more columns than rows": (None, lambda x: x[:3].sum(axis=0) / 3**0.5),
}


def draw_confounded_table(kind, is_binary, n, strength, seed):
    """Draw `t = 0.8 g(x) + 0.6 u`, or its sign, and `y = 0.5 t + strength g(x) / sqrt(n) + e`."""
    rng = create_rng("confounded", kind, is_binary, n, strength, seed)
    column_count, g = CONFOUNDER_KINDS[kind]
    x = rng.standard_normal((column_count or 2 * n, n))
    t = 0.8 * g(x) + 0.6 * rng.standard_normal(n)
    t = (t > 0).astype(float) if is_binary else t
    noise = ERROR_DISTRIBUTIONS["t3" if seed % 2 else "normal"](rng, n)
    y = TRUE_SLOPE * t + strength / n**0.5 * g(x) + noise
    return pd.DataFrame(x.T).add_prefix("x").assign(t=t, y=y)


def estimate_treatment_slope(table):
    """Return the row of `coefficients()` for `t`, when it is forced to be linear."""
    return fit_single_threaded(table, linear=["t"]).coefficients().loc["t"]


def run_coverage_trial(kind, is_binary, n, strength_and_seed):
    strength, seed = strength_and_seed
    slope = estimate_treatment_slope(draw_confounded_table(kind, is_binary, n, strength, seed))
    return {"strength": strength, "covered": slope.lower <= TRUE_SLOPE <= slope.upper}


def measure_coverage(settings):
    rows = []
    jobs = list(itertools.product(STRENGTHS, settings.get_seeds(120)))
    for kind, is_binary in itertools.product(CONFOUNDER_KINDS, [False, True]):
        row_counts = ROW_COUNTS if CONFOUNDER_KINDS[kind][0] else ROW_COUNTS[:1]
        results = {n: run_trials(run_coverage_trial, jobs, kind, is_binary, n) for n in row_counts}
        row = {"Confounders": kind, "t": "0/1" if is_binary else "numeric"}
        for n, trials in results.items():
            row[f"n = {n:,}"] = f"{100 * trials.covered.mean():.1f}"
        for strength, trials in pd.concat(results.values()).groupby("strength"):
            row[f"Strength {strength:g}"] = f"{100 * trials.covered.mean():.1f}"
        rows.append(row)
    return rows


def run_width_trial(n, seed):
    """Compare the slope's standard error with and without many unrelated columns."""
    rng = create_rng("unrelated", n, seed)
    t, *x = rng.standard_normal((1 + UNRELATED_COLUMN_COUNT, n))
    table = pd.DataFrame(np.transpose(x)).add_prefix("x")
    table = table.assign(t=t, y=TRUE_SLOPE * t + rng.standard_normal(n))
    slope = estimate_treatment_slope(table)
    oracle = estimate_treatment_slope(table[["t", "y"]])
    return {
        "covered": slope.lower <= TRUE_SLOPE <= slope.upper,
        "width_ratio": slope.std_error / oracle.std_error,
    }


def measure_interval_width(settings):
    results = {n: run_trials(run_width_trial, settings.get_seeds(300), n) for n in ROW_COUNTS}
    return [
        {
            "n": f"{n:,}",
            "Coverage": f"{100 * trials.covered.mean():.1f}",
            "Width ratio to the oracle": f"{trials.width_ratio.mean():.3f}",
        }
        for n, trials in results.items()
    ]


SECTIONS = {"confounders": measure_coverage, "unrelated": measure_interval_width}
