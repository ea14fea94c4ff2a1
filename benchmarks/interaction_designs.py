"""Simulated tables with two-way interactions."""

import numpy as np
import pandas as pd
from designs import ERROR_DISTRIBUTIONS, create_rng, draw_correlated_normals
from scipy.special import ndtr

SIGMA = 0.7
# For each form: the kinds of its two columns, numeric (n) or factor (f), and its function of them.
# A numeric column is uniform on [-0.5, 0.5], and a factor is passed as its level index.
INTERACTION_FORMS = {
    "product": ("nn", lambda a, b: 8 * a * b),
    "varying slope": ("nn", lambda a, b: 3 * a * np.cos(2 * np.pi * b)),
    "surface": ("nn", lambda a, b: 1.3 * np.cos(2 * np.pi * a) * np.sin(2 * np.pi * b)),
    "slope by level": ("nf", lambda a, g: 3 * a * np.cos(2.0 * g)),
    "curve by level": ("nf", lambda a, g: 1.3 * np.cos(2 * np.pi * a) * np.sin(2.0 * g + 1)),
    "cells": ("ff", lambda g, h: 1.0 * np.cos(2.0 * g + 2.5 * h)),
}


def draw_interaction_table(form, n, errors, seed):
    """Draw ten correlated numeric columns and six factors, with 1 to 3 interactions of `form`.

    Most of the interacting columns have no main effect. Return the table, the interactions as
    frozensets of column names, and a function that computes the true signal of any rows.
    """
    rng = create_rng("pairs", form, n, errors, seed)
    kinds, compute_interaction = INTERACTION_FORMS[form]
    normals = draw_correlated_normals(rng, n, 10, 0.4)
    numeric = {f"x{j}": ndtr(z) - 0.5 for j, z in enumerate(normals)}
    factors = {f"g{j}": pd.Categorical(rng.integers(0, 3 + j % 3, n)) for j in range(6)}
    unused_names = {
        "n": rng.permutation(list(numeric)).tolist(),
        "f": rng.permutation(list(factors)).tolist(),
    }
    interactions = [[unused_names[kind].pop() for kind in kinds] for _ in range(1 + seed % 3)]

    def compute_signal(rows):
        x = {name: rows[name].to_numpy().astype(float) for name in numeric | factors}
        additive = 2 * np.sin(2 * np.pi * x["x0"]) + 3 * x["x2"] + 6 * x["x5"] ** 2 + x["g1"] % 2
        return additive + sum(compute_interaction(x[a], x[b]) for a, b in interactions)

    table = pd.DataFrame(numeric | factors)
    y = compute_signal(table) + SIGMA * ERROR_DISTRIBUTIONS[errors](rng, n)
    return table.assign(y=y), set(map(frozenset, interactions)), compute_signal
