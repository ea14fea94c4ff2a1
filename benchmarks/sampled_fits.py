"""Compare sampled with exact fits, on random tables that a uniform sample would misrepresent."""

from unittest import mock

import dask.dataframe as dd
import numpy as np
import pandas as pd
from designs import ERROR_DISTRIBUTIONS, create_rng
from measures import fit_single_threaded

STRONG_TERM_P_VALUE = 1e-8  # a sampled fit must keep the terms whose exact p-value is below this


def draw_rare_fraction(rng, n):
    """Draw a log-uniform fraction of `n` rows, between 20 rows and 2%."""
    return np.exp(rng.uniform(np.log(20 / n), np.log(0.02)))


def draw_rare_mask(rng, n):
    return rng.random(n) < draw_rare_fraction(rng, n)


def draw_sparse_column(rng, n):
    return rng.lognormal(0, rng.uniform(0.3, 1.2), n) * draw_rare_mask(rng, n)


def draw_unbalanced_factor(rng, n):
    frequencies = rng.lognormal(0, 2.5, rng.integers(3, 40))
    return pd.Categorical(rng.choice(len(frequencies), n, p=frequencies / frequencies.sum()))


def draw_rare_middle_column(rng, n):
    """Draw a column of 0s and 2s, with rare 1s."""
    return np.where(draw_rare_mask(rng, n), 1, 2 * rng.integers(0, 2, n))


COLUMN_SAMPLERS = {
    "uniform": lambda rng, n: rng.random(n),
    "normal": lambda rng, n: rng.standard_normal(n),
    "skewed": lambda rng, n: rng.lognormal(size=n),
    "rounded": lambda rng, n: np.round(45 + 12 * rng.standard_normal(n)),
    "sparse": draw_sparse_column,
    "flag": lambda rng, n: 1.0 * draw_rare_mask(rng, n),
    "rare middle": draw_rare_middle_column,
    "factor": draw_unbalanced_factor,
}


def draw_effect(rng, kind, x):
    """Draw a zero, linear, smooth or spiked effect of the column `x`. Most are strong."""
    form = rng.choice(["zero", "linear", "smooth", "spike"], p=[0.4, 0.3, 0.2, 0.1])
    if form == "zero":
        return np.zeros(len(x))
    if kind == "factor":
        counts = np.bincount(x.codes)
        if form == "linear":
            return rng.standard_normal(len(counts))[x.codes]
        rarest_level = np.where(counts >= 10, counts, np.inf).argmin()
        return 8.0 * (x.codes == rarest_level)
    if kind == "rare middle":
        return 0.5 * x + 4.0 * (x == 1) * (form != "linear")
    if kind in ("sparse", "flag"):
        return 3 * x if form == "linear" else 6 * np.tanh(2 * x)
    z = (x - np.median(x)) / np.std(x)
    if form == "spike" and kind != "rounded":
        return 5 * np.exp(-(((z - rng.uniform(0, 1)) / 0.02) ** 2))
    return rng.uniform(0.1, 1) * (z if form == "linear" else np.sin(2 * np.tanh(z) + 1))


def draw_random_table(n, seed):
    """Return a table of `n` rows, the options of its fit, and its true signal."""
    rng = create_rng("awkward table", n, seed)
    kinds = rng.choice(list(COLUMN_SAMPLERS), rng.integers(3, 8))
    table = pd.DataFrame({f"x{j}": COLUMN_SAMPLERS[kind](rng, n) for j, kind in enumerate(kinds)})
    signal = sum(draw_effect(rng, kind, table[f"x{j}"].values) for j, kind in enumerate(kinds))
    if rng.random() < 0.3:  # "stale" is a copy of "fresh" that differs on 40 rows
        table["stale"], table["fresh"] = [rng.standard_normal(n)] * 2
        table.loc[rng.choice(n, 40, replace=False), "fresh"] = rng.standard_normal(40)
        signal = signal + 2 * table.fresh.to_numpy()
    noise = ERROR_DISTRIBUTIONS[rng.choice(list(ERROR_DISTRIBUTIONS))](rng, n)
    noise -= np.median(noise)
    if rng.random() < 0.3:
        table["noisy"] = rng.random(n) < max(draw_rare_fraction(rng, n), 50 / n)
        noise *= np.where(table.noisy, 5, 1)
    table["y"] = signal + noise
    options = {}
    if rng.random() < 0.25:
        table["w"] = rng.lognormal(0, 1, n)
        options["weights"] = "w"
    order = np.arange(n)
    if rng.random() < 0.3:
        order = table[rng.choice(["x0", "y"])].argsort().to_numpy()
    return table.take(order).reset_index(drop=True), options, signal[order]


def fit_with_threshold(table, options, max_exact_rows):
    """Fit `table` with `options`, sampling if it has more than `max_exact_rows` rows."""
    with mock.patch("rankgam.design.rows.sampling.MAX_EXACT_ROWS", max_exact_rows):
        return fit_single_threaded(table, **options)


def run_sampling_trial(n, max_exact_rows, use_dask, seed):
    """Compare the exact fit of a random table with the fit that samples above `max_exact_rows`."""
    table, options, signal = draw_random_table(n, seed)
    exact = fit_with_threshold(table, options, n)
    source = dd.from_pandas(table, npartitions=3) if use_dask else table
    sampled = fit_with_threshold(source, options, max_exact_rows)
    terms = exact.terms()
    strong_terms = terms.index[(terms.p_effect < STRONG_TERM_P_VALUE) & (terms.label != "zero")]
    errors = [np.var(model.predict(table) - signal) + 1 / n for model in (sampled, exact)]
    return {
        "term_missed": any(sampled.structure[name] in ("zero", "aliased") for name in strong_terms),
        "same_structure": sampled.structure == exact.structure,
        "converged": sampled.converged,
        "error_ratio": errors[0] / errors[1],
    }
