"""Check the paper's four theorems by simulation, for method="scad". Run through calibration.py."""

import numpy as np
import pandas as pd
from designs import DESIGNS, ERROR_DISTRIBUTIONS, build_uniform_sampler, create_rng, draw_table
from studies import format_percent, run_trials

import rankgam

# For each error distribution: its sampler, and the asymptotic efficiency of Wilcoxon scores
# relative to least squares. That is `12 sigma^2 (int h^2)^2` for the density h, by quadrature.
EFFICIENCY_DISTRIBUTIONS = {
    "normal": (ERROR_DISTRIBUTIONS["normal"], 0.955),
    "logistic": (lambda rng, n: rng.logistic(size=n), 1.097),
    "Laplace": (lambda rng, n: rng.laplace(size=n), 1.5),
    "t(3)": (ERROR_DISTRIBUTIONS["t3"], 1.900),
    "mixture": (ERROR_DISTRIBUTIONS["mixture"], 7.280),
    "lognormal": (ERROR_DISTRIBUTIONS["lognormal"], 7.354),
    "worst case": (lambda rng, n: 5**0.5 * (2 * rng.beta(2, 2, n) - 1), 0.864),
}
EFFICIENCY_ROWS = 20_000
EFFICIENCY_SLOPE_COUNT = 8
TRUE_SLOPES = pd.Series({"x3": 3.0, "x4": 2.0, "x5": -2.0})  # of design A
ORACLE_OPTIONS = {"nonlinear": ["x1", "x2"], "linear": list(TRUE_SLOPES.index)}


def compute_piecewise_quadratic(x):
    """Evaluate a function whose second derivative has a jump, so that its smoothness r is 2."""
    return 8 * (x - 0.37) * np.abs(x - 0.37)


def format_ratio_of_means(numerators, denominators):
    """Format a ratio of means over paired draws, and its standard error by the delta method."""
    ratio = numerators.mean() / denominators.mean()
    standard_error = (numerators - ratio * denominators).sem() / denominators.mean()
    return f"{ratio:.3f} ± {standard_error:.3f}"


def run_rate_trial(n, seed):
    """Return the squared error of an unpenalised smooth term with `n^(1/5)` knots."""
    rng = create_rng("rate", n, seed)
    a, b = build_uniform_sampler(2)(rng, n)
    table = pd.DataFrame({"a": a, "b": b})
    truth = compute_piecewise_quadratic(table.a)
    table["y"] = truth + np.sin(2 * np.pi * table.b) + rng.standard_t(3, n)
    model = rankgam.fit(table, "y", method="scad", lambdas=(0, 0), n_knots=round(n**0.2))
    return {"error": np.var(model.contributions(table).a - truth)}


def measure_convergence_rate(settings):
    """Check Theorem 1 by the least-squares slope of the log error on log n."""
    row_counts = [250, 1000, 4000, 16000, 64000]
    errors = [run_trials(run_rate_trial, settings.get_seeds(100), n).error for n in row_counts]
    means = np.array([draws.mean() for draws in errors])
    standard_errors = np.array([draws.sem() for draws in errors])
    rows = [
        [f"{n:,}", f"{mean:.5f} ± {standard_error:.5f}"]
        for n, mean, standard_error in zip(row_counts, means, standard_errors, strict=True)
    ]
    centred = np.log(row_counts) - np.log(row_counts).mean()
    weights = centred / (centred @ centred)
    slope = weights @ np.log(means)
    slope_error = np.linalg.norm(weights * (standard_errors / means))
    rows.append(["slope of log error on log n", f"{slope:.3f} ± {slope_error:.3f}"])
    return pd.DataFrame(rows, columns=["n", "Squared error of the smooth term"])


def run_selection_trial(n, seed):
    """Compare a fit of design A with that of an oracle, which is given the true structure."""
    table = draw_table("A", n, "t3", seed)
    model = rankgam.fit(table, "y", method="scad")
    relevant = table[["x1", "x2", "x3", "x4", "x5", "y"]]
    oracle = rankgam.fit(
        relevant, "y", method="scad", n_knots=model.facts.n_knots, **ORACLE_OPTIONS
    )
    slopes = model.coefficients().reindex(TRUE_SLOPES.index)
    is_selected = slopes.estimate.notna()
    test_rows, signal = DESIGNS["A"].draw_rows(create_rng("rows", seed), 1000)
    return {
        "correct": model.structure == DESIGNS["A"].get_true_labels(table.columns[:-1]),
        "error": np.var(model.predict(test_rows) - signal),
        "covered": TRUE_SLOPES.between(slopes.lower, slopes.upper)[is_selected].mean(),
        "slope_error": ((slopes.estimate - TRUE_SLOPES) ** 2).mean(),
        "oracle_error": ((oracle.coefficients().estimate - TRUE_SLOPES)[is_selected] ** 2).mean(),
    }


def measure_oracle_property(settings):
    """Check Theorems 2 and 3: consistent selection, and slopes with the oracle's distribution."""
    rows = []
    for n in (100, 200, 800, 3200):
        trials = run_trials(run_selection_trial, settings.get_seeds(200), n)
        variance_ratio = format_ratio_of_means(trials.slope_error, trials.oracle_error)
        rows.append(
            {
                "n": f"{n:,}",
                "Structure correct": format_percent(trials.correct),
                "Median model error": f"{trials.error.median():.4f}",
                "Slope coverage": format_percent(trials.covered),
                "Variance ratio to the oracle": variance_ratio,
            }
        )
    return rows


def run_efficiency_trial(distribution, seed):
    """Return the slopes' mean squared error under each loss, and the estimated efficiency."""
    rng = create_rng("efficiency", distribution, seed)
    draw_errors, _ = EFFICIENCY_DISTRIBUTIONS[distribution]
    n = EFFICIENCY_ROWS
    table = pd.DataFrame(rng.random((n, EFFICIENCY_SLOPE_COUNT + 1))).add_prefix("x")
    linear = list(table.columns[1:])
    table["y"] = np.sin(2 * np.pi * table.x0) + table[linear].sum(axis=1) + draw_errors(rng, n)
    options = {"method": "scad", "linear": linear, "nonlinear": ["x0"], "n_knots": 7}
    fits = {loss: rankgam.fit(table, "y", loss=loss, **options) for loss in ("wilcoxon", "squared")}
    errors = {loss: ((fit.coefficients().estimate - 1) ** 2).mean() for loss, fit in fits.items()}
    return errors | {"estimate": fits["wilcoxon"].facts.efficiency}


def measure_efficiency(settings):
    """Check Theorem 4: the efficiency relative to least squares."""
    rows = []
    for distribution, (_, efficiency) in EFFICIENCY_DISTRIBUTIONS.items():
        trials = run_trials(run_efficiency_trial, settings.get_seeds(200), distribution)
        estimates = trials.estimate
        rows.append(
            {
                "Errors": distribution,
                "Theory": f"{efficiency:.3f}",
                "Ratio of variances": format_ratio_of_means(trials.squared, trials.wilcoxon),
                "Estimated efficiency": f"{estimates.mean():.3f} ± {estimates.sem():.3f}",
            }
        )
    return rows


SECTIONS = {
    "theorem1": measure_convergence_rate,
    "theorem2and3": measure_oracle_property,
    "theorem4": measure_efficiency,
}
