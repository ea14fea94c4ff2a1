"""Large tables in which few rows determine an effect. Run through large.py.

A trial returns some of these measurements:

- `correct`: whether the fit has the true labels;
- `covered`: whether the 95% interval contains the truth, or the 5% test accepts a true null;
- `prediction_coverage`: the fraction of new rows inside their 90% prediction interval;
- `estimate_ratio`: the estimated effect divided by the true one.
"""

import numpy as np
import pandas as pd
from designs import ERROR_DISTRIBUTIONS, create_rng
from measures import fit_single_threaded, mark_covered_rows


def draw_linear_table(rng, n, errors="normal"):
    x = rng.standard_normal(n)
    return pd.DataFrame({"x": x, "y": x + ERROR_DISTRIBUTIONS[errors](rng, n)})


def run_sparse_trial(n, nonzero_fraction, column_count, slope, seed):
    """Add `column_count` sparse columns, of which the first has this `slope`."""
    rng = create_rng("sparse", n, nonzero_fraction, column_count, slope, seed)
    table = draw_linear_table(rng, n)
    names = [f"z{j}" for j in range(column_count)]
    for name in names:
        table[name] = rng.exponential(size=n) * (rng.random(n) < nonzero_fraction)
    model = fit_single_threaded(table.assign(y=table.y + slope * table.z0))
    labels = dict.fromkeys(names, "zero") | {"x": "linear", "z0": "linear" if slope else "zero"}
    p_values = model.terms()["p_nonlinear" if slope else "p_effect"]
    return {
        "correct": model.structure == labels and model.converged,
        "covered": p_values["z0"] > 0.05,
    }


def run_outlying_level_trial(n, level_count, effect, errors, seed):
    """Add a factor in which only one level, of ten rows, has an `effect`."""
    rng = create_rng("level", n, level_count, effect, errors, seed)
    table = draw_linear_table(rng, n, errors)
    codes = rng.integers(1, level_count, n)
    codes[rng.choice(n, 10, replace=False)] = 0
    table = table.assign(g=pd.Categorical(codes), y=table.y + effect * (codes == 0))
    model = fit_single_threaded(table)
    contrast = model.contrast("g", 1, 0)
    return {
        "correct": model.structure == {"x": "linear", "g": "factor"},
        "covered": contrast.lower < effect < contrast.upper,
        "estimate_ratio": contrast.estimate / effect,
    }


def run_near_duplicate_trial(n, seed):
    """Insert a null column before x that differs from it on only twenty rows."""
    rng = create_rng("copy", n, seed)
    table = draw_linear_table(rng, n)
    duplicate = table.x.to_numpy().copy()
    duplicate[rng.choice(n, 20, replace=False)] = rng.standard_normal(20)
    model = fit_single_threaded(pd.concat([pd.Series(duplicate, name="first"), table], axis=1))
    return {"correct": model.structure == {"first": "zero", "x": "linear"}}


def run_noisy_group_trial(n, group_size, scale_ratio, effect, seed):
    """Add an indicator of `group_size` rows, whose errors are `scale_ratio` times as large."""
    rng = create_rng("group", n, group_size, scale_ratio, effect, seed)

    def draw_rows(is_member):
        x, noise = rng.standard_normal((2, len(is_member)))
        y = x + effect * is_member + np.where(is_member, scale_ratio, 1) * noise
        return pd.DataFrame({"x": x, "g": is_member.astype(int), "y": y})

    train = draw_rows(rng.permutation(n) < group_size)
    test = draw_rows(np.ones(500, bool))
    model = fit_single_threaded(train)
    contrast = (model if effect else fit_single_threaded(train, linear=["g"])).contrast("g", 0, 1)
    return {
        "correct": model.structure == {"x": "linear", "g": "linear" if effect else "zero"},
        "covered": contrast.lower < effect < contrast.upper,
        "prediction_coverage": mark_covered_rows(model, test).mean(),
    }


def run_spike_trial(n, shape, seed):
    """Fit a spike of height 5 on about 1% of a uniform column's range, and evaluate its peak."""
    rng = create_rng("spike", n, shape, seed)
    x = rng.random(n)
    centre = rng.uniform(0.1, 0.9)
    distance = np.abs(x - centre) / 0.005
    signal = 5.0 * (distance < 1) if shape == "box" else 5 * np.exp(-(distance**2))
    model = fit_single_threaded(pd.DataFrame({"x": x, "y": signal + rng.standard_normal(n)}))
    peak = model.effect("x", centre).iloc[0]
    true_height = 5 - signal.mean()
    return {
        "correct": model.structure == {"x": "nonlinear"},
        "covered": peak.lower < true_height < peak.upper,
        "estimate_ratio": peak.effect / true_height,
    }


def run_heteroscedastic_levels_trial(n, level_count, seed):
    """Check the simultaneous band of a factor whose levels differ in effect and in scale."""
    rng = create_rng("levels", n, level_count, seed)
    codes = rng.integers(0, level_count, n)
    x, noise = rng.standard_normal((2, n))
    effects = rng.standard_normal(level_count)
    scales = rng.lognormal(0, 0.7, level_count)
    y = x + effects[codes] + scales[codes] * noise
    model = fit_single_threaded(pd.DataFrame({"x": x, "g": pd.Categorical(codes), "y": y}))
    band = model.effect("g", simultaneous=True)
    truth = pd.Series(effects - effects[codes].mean())
    return {
        "correct": model.structure == {"x": "linear", "g": "factor"},
        "covered": truth.between(band.lower, band.upper).all(),
    }


# By title: the trial, its row count, and its other arguments.
CASES = {
    "A null column, zero on 99.8% of rows": (run_sparse_trial, 50_000, 0.002, 1, 0),
    "Three such columns": (run_sparse_trial, 200_000, 0.002, 3, 0),
    "A null column, zero on 99%": (run_sparse_trial, 50_000, 0.01, 1, 0),
    "A linear effect of a column that is zero on 99.8%": (run_sparse_trial, 50_000, 0.002, 1, 1),
    "A linear effect of a column that is zero on 99%": (run_sparse_trial, 100_000, 0.01, 1, 1),
    "Of 5 levels, one of 10 rows has effect 5": (run_outlying_level_trial, 100_000, 5, 5, "normal"),
    "The same of 50 levels": (run_outlying_level_trial, 100_000, 50, 5, "normal"),
    "Of 20 levels, one has effect 100": (run_outlying_level_trial, 100_000, 20, 100, "normal"),
    "The same with Cauchy errors": (run_outlying_level_trial, 100_000, 20, 100, "cauchy"),
    "A copy that differs on 20 rows": (run_near_duplicate_trial, 200_000),
    "A group of 100 with 5 times the noise": (run_noisy_group_trial, 100_000, 100, 5, 5),
    "A null group of 20 with 20 times the noise": (run_noisy_group_trial, 5000, 20, 20, 0),
    "A smooth spike on 1% of the range": (run_spike_trial, 100_000, "bell"),
    "A rectangular spike": (run_spike_trial, 100_000, "box"),
    "100 levels of unequal scale": (run_heteroscedastic_levels_trial, 200_000, 100),
}
