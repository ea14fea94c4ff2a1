"""Measure the coverage of intervals and the size of tests, and check the paper's four theorems."""

import itertools

import confounding
import dependence
import numpy as np
import outliers
import pandas as pd
import real_tables
import theorems
from designs import ERROR_DISTRIBUTIONS, create_rng, draw_correlated_normals
from scipy.special import ndtr
from studies import EXAMPLES_DIRECTORY, format_percent, run_study, run_trials

import rankgam

NON_IID_NOISE_KINDS = ["unequal", "unequal, skewed", "rounded", "clustered"]
NOISE_KINDS = [*ERROR_DISTRIBUTIONS, *NON_IID_NOISE_KINDS]
TRUE_SLOPES = {"x3": 3.0, "x4": -2.5, "x5": 0.3}  # x5 is too weak to be selected, and is forced
TRUE_SMOOTHS = {"x1": lambda x: 2 * np.sin(2 * np.pi * x), "x2": lambda x: np.exp(2.5 * x) / 2}
NULL_COLUMNS = ["x6", "x7", "x8"]
CLUSTER_SIZE = 5
# Tables from the R package Rfit: the response, the covariates (None for all), the minimum loss by
# linear programme, and standard errors from Rfit 0.27.0.
RFIT_TABLES = {
    "bbsalaries": ("logSalary", None, 76.16353147, {"logYears": 0.0438, "era": 0.0691}),
    "baseball": ("weight", ["height"], 766.8337606, {"height": 0.760}),
    "ffa": ("ffa", None, 8.015283338, {"age": 0.00262, "weight": 0.00382, "skin": 0.133}),
    "quail": ("ldl", None, 958.9621963, {"treat[II]": 8.27, "treat[IV]": 8.49}),
    "telephone": ("calls", None, 114.7098419, {"year": 0.0797}),
    "stackloss": ("stack.loss", None, 58.79691197, {"Air.Flow": 0.130, "Acid.Conc.": 0.150}),
}


def draw_calibration_table(noise_kind, n, seed):
    """Return a table with errors of `noise_kind`, and the options that its fit needs."""
    rng = create_rng("calibration", noise_kind, n, seed)
    z = draw_correlated_normals(rng, n, 8)
    clusters = np.arange(n) // CLUSTER_SIZE
    if noise_kind == "clustered":
        # x3 and x6 are constant in a cluster. Half the variance of x1 and x5 is between clusters.
        z[[2, 5]] = z[[2, 5]][:, clusters * CLUSTER_SIZE]
        z[[0, 4]] = (z[[0, 4]] + rng.standard_normal((2, n))[:, clusters]) / 2**0.5
    table = pd.DataFrame({f"x{j + 1}": column for j, column in enumerate(ndtr(z))})
    y = sum(smooth(table[name]) for name, smooth in TRUE_SMOOTHS.items())
    y += sum(slope * table[name] for name, slope in TRUE_SLOPES.items())
    normal = rng.standard_normal(n)
    if noise_kind in ERROR_DISTRIBUTIONS:
        y += 0.5 * ERROR_DISTRIBUTIONS[noise_kind](rng, n)
    elif noise_kind == "unequal":
        y += 0.5 * normal * np.exp(1.5 * (table.x3 - 0.5) + 4 * (table.x6 - 0.5) ** 2 - 0.3)
    elif noise_kind == "unequal, skewed":  # the errors' median is 0 for every x
        y += 0.25 * (1 + 2 * table.x3) * (0.6 + table.x6) * np.expm1(normal)
    elif noise_kind == "rounded":
        y = np.round(y + 0.4 * normal)
    else:
        y += 0.35 * (normal + rng.standard_normal(n)[clusters])
    options = {"cluster": clusters} if noise_kind == "clustered" else {}
    return table.assign(y=y), options


def run_level_trial(noise_kind, n, seed):
    """Return the coverage rates and the type I error rates of one fit, by table heading."""
    table, options = draw_calibration_table(noise_kind, n, seed)
    model = rankgam.fit(table, "y", linear=["x5"], **options)
    slopes = model.coefficients()
    is_covered = [
        slopes.lower[name] <= true_slope <= slopes.upper[name]
        for name, true_slope in TRUE_SLOPES.items()
        if name in slopes.index
    ]
    pointwise, simultaneous = [], []
    for name, smooth in TRUE_SMOOTHS.items():
        band = model.effect(name)
        truth = smooth(band.value) - smooth(table[name]).mean()
        pointwise.append(truth.between(band.lower, band.upper).mean())
        band = model.effect(name, simultaneous=True)
        simultaneous.append(truth.between(band.lower, band.upper).all())
    terms = model.terms()
    smooth_p_values = terms.p_nonlinear[terms.label == "nonlinear"]
    return {
        "Slopes": np.mean(is_covered),
        "Pointwise": np.mean(pointwise),
        "Simultaneous": np.mean(simultaneous),
        "Effect test": (terms.p_effect[NULL_COLUMNS] < 0.05).mean(),
        "Curvature test": (terms.p_nonlinear[["x3", "x4", *NULL_COLUMNS]] < 0.05).mean(),
        # x6 predicts the forced x5, and so is selected to adjust it.
        "Nulls selected": (terms.label[NULL_COLUMNS[1:]] != "zero").mean(),
        "Smooths not significant": (smooth_p_values > 0.05).mean(),
    }


def measure_levels(settings):
    rows = []
    for (n, draw_count), noise_kind in itertools.product([(200, 600), (2000, 400)], NOISE_KINDS):
        trials = run_trials(run_level_trial, settings.get_seeds(draw_count), noise_kind, n)
        rates = {heading: format_percent(trials[heading]) for heading in trials}
        rows.append({"n": n, "Errors": noise_kind} | rates)
    return rows


def measure_prediction_coverage(settings):
    """Return the cross-validated coverage on real tables, overall and by tertile of prediction."""
    rows = []
    for name, table in real_tables.load_csv_tables(settings.data_directory):
        interval = pd.concat(
            rankgam.fit(train, "y", unseen="average").predict_interval(test)
            for train, test in real_tables.split_folds(table)
        ).sort_index()
        is_covered = table.y.between(interval.lower, interval.upper)
        tertiles = pd.qcut(interval.prediction.rank(method="first"), 3, ["Low", "Middle", "High"])
        row = {"Table": name, "All rows": format_percent(is_covered)}
        for tertile, coverage in is_covered.groupby(tertiles, observed=True).mean().items():
            row[f"{tertile} third"] = f"{100 * coverage:.1f}"
        rows.append(row)
    return rows


def compare_with_rfit(settings):
    rows = []
    for name, (response, covariates, minimum_loss, rfit_errors) in RFIT_TABLES.items():
        directory = (
            EXAMPLES_DIRECTORY if name == "stackloss" else settings.data_directory / "linear"
        )
        path = directory / f"{name}.csv"
        if not path.exists():
            continue
        table = pd.read_csv(path)[[*covariates, response]] if covariates else pd.read_csv(path)
        n = len(table)
        model = rankgam.fit(table, response, method="scad", linear=table.columns[:-1])
        residuals = (table[response] - model.predict(table)).to_numpy()
        loss = (3 / (n * (n - 1))) ** 0.5 * np.abs(residuals[:, None] - residuals).sum() / 2
        ratios = model.coefficients().std_error[list(rfit_errors)] / pd.Series(rfit_errors)
        rows.append(
            {
                "Table": name,
                "Rows": n,
                "Relative excess loss": f"{loss / minimum_loss - 1:.0e}",
                "Standard error ratio to Rfit": ", ".join(f"{ratio:.2f}" for ratio in ratios),
            }
        )
    return rows


SECTIONS = {
    "levels": measure_levels,
    **confounding.SECTIONS,
    **outliers.SECTIONS,
    "prediction": measure_prediction_coverage,
    "rfit": compare_with_rfit,
    **dependence.SECTIONS,
    **theorems.SECTIONS,
}

if __name__ == "__main__":
    run_study(__doc__, "calibration.md", SECTIONS)
