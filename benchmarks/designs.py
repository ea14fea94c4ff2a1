"""Simulated tables with a known additive structure, for the studies and the tests."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import ndtr

ERROR_DISTRIBUTIONS = {
    "normal": lambda rng, n: rng.standard_normal(n),
    "t3": lambda rng, n: rng.standard_t(3, n),
    "mixture": lambda rng, n: rng.standard_normal(n) * np.where(rng.random(n) < 0.1, 10, 1),
    "lognormal": lambda rng, n: rng.lognormal(size=n),
    "cauchy": lambda rng, n: rng.standard_cauchy(n),
}
LABELS_BY_CODE = {"n": "nonlinear", "l": "linear", "f": "factor", "z": "zero"}


def create_rng(*key):
    """Return a random generator that depends on `key` alone, so every tool sees the same draws.

    The seed is a checksum of `repr(key)`. Renaming a design, a distribution or any other string
    that is part of a key therefore changes the draws, and so does passing 1.0 for 1.
    """
    return np.random.default_rng(zlib.crc32(repr(key).encode()))


@dataclass(frozen=True)
class SimulationDesign:
    """The distribution of a simulated table.

    `draw_covariates(rng, n)` returns a list of columns, and `compute_signal` maps that list to the
    true regression function. `label_codes` has a key of `LABELS_BY_CODE` for each leading column,
    and the other columns have no effect. The errors are multiplied by `sigma`. If `compute_scale`
    is given, they are centred on their median and also multiplied by `compute_scale(table)`.
    """

    draw_covariates: Callable
    compute_signal: Callable
    label_codes: str
    sigma: float
    compute_scale: Callable | None = None

    def get_true_labels(self, columns):
        """Return the true label of each of `columns`, in the format of `Model.structure`."""
        codes = self.label_codes.ljust(len(columns), "z")
        return {name: LABELS_BY_CODE[code] for name, code in zip(columns, codes, strict=True)}

    def draw_rows(self, rng, n):
        """Return a frame of `n` rows of covariates, and the true regression function on them."""
        x = self.draw_covariates(rng, n)
        frame = pd.DataFrame({f"x{j + 1}": column for j, column in enumerate(x)}, copy=False)
        return frame, self.compute_signal(x)


def draw_correlated_normals(rng, n, p, correlation=0.5):
    """Return a (p, n) array whose rows j and k have correlation `correlation ** abs(j - k)`."""
    z = rng.standard_normal((p, n))
    for j in range(1, p):
        z[j] = correlation * z[j - 1] + np.sqrt(1 - correlation**2) * z[j]
    return z


def build_uniform_sampler(p=10, correlation=0.5):
    """Return a function of `(rng, n)` that draws `p` uniform columns with a Gaussian copula."""
    return lambda rng, n: list(ndtr(draw_correlated_normals(rng, n, p, correlation)))


def draw_irregular_covariates(rng, n):
    """Draw ten skewed, rounded, binary and zero-inflated columns of very different scales."""
    z = draw_correlated_normals(rng, n, 10)
    return [
        1000 * np.exp(0.8 * z[0]),  # skewed, like an income
        np.round(45 + 12 * z[1]),  # rounded, like an age
        (z[2] > 0.3).astype(float),  # binary
        -1e-3 * np.log(ndtr(z[3])),  # exponential, on a tiny scale
        np.ceil(5 * ndtr(z[4])),  # a five-point rating
        np.maximum(z[5], 0) ** 2,  # zero on half of the rows
        np.exp(z[6]),
        np.round(2 * z[7]),
        (z[8] > 1).astype(float),
        1e6 + z[9],
    ]


def draw_mixed_covariates(rng, n):
    """Draw four unbalanced factors, of 4, 12, 3 and 15 levels, and four normal columns."""
    z = draw_correlated_normals(rng, n, 8, 0.3)
    factors = [
        pd.Categorical(np.floor(level_count * ndtr(z[j]) ** 2).astype(int))
        for j, level_count in ((0, 4), (1, 12), (4, 3), (5, 15))
    ]
    return [*factors[:2], z[2], z[3], *factors[2:], z[6], z[7]]


def draw_rare_level_covariates(rng, n):
    """Draw a factor of 30 levels, whose level 0 has one row in 300, and two normal columns."""
    codes = np.where(np.arange(n) % 300 == 0, 0, rng.integers(1, 30, n))
    return [pd.Categorical(codes), *rng.standard_normal((2, n))]


def compute_signal_a(x):
    return 5 * np.sin(2 * np.pi * x[0]) + 10 * x[1] * (1 - x[1]) + 3 * x[2] + 2 * x[3] - 2 * x[4]


def compute_signal_b(x):
    return 3 * x[0] + 2 * np.cos(2 * np.pi * x[1]) + 2 * (3 * x[2] - 1) ** 2


def compute_irregular_signal(x):
    smooths = 2.5 * np.log(x[0] / 1000) - ((x[1] - 45) / 12) ** 2
    return smooths + 1.5 * x[2] + 800 * x[3] - 0.6 * x[4]


def compute_weak_signal(x):
    return 0.5 * np.sin(2 * np.pi * x[0]) + 4 * x[2] * (1 - x[2]) + x[4] - x[6]


def compute_peaked_signal(x):
    return 4 * np.exp(-(((x[0] - 0.4) / 0.08) ** 2)) + 8 * np.maximum(x[1] - 0.5, 0) + 2 * x[2]


def compute_tapering_signal(x):
    smooths = 1.5 * np.sin(2 * np.pi * x[0]) + 4 * (x[3] - 0.3) ** 2 + 0.25 * np.cos(5 * x[6])
    return smooths + 2.5 * x[1] - 1.5 * x[2] + 0.8 * x[4] + 0.5 * x[5] - 0.3 * x[7]


def compute_mixed_signal(x):
    level_effects = np.cos(2.0 * np.asarray(x[0])) + 0.8 * np.sin(5.0 * np.asarray(x[1]))
    return level_effects + 0.7 * x[2] + 1.5 * np.tanh(2 * x[3])


def compute_spike_signal(x):
    return x[1] + 4 * np.exp(-(((x[0] - 0.3) / 0.01) ** 2))


DESIGNS = {
    "A": SimulationDesign(build_uniform_sampler(), compute_signal_a, "nnlll", 0.5),
    "B": SimulationDesign(build_uniform_sampler(), compute_signal_b, "lnn", 1.0),
    "awkward": SimulationDesign(draw_irregular_covariates, compute_irregular_signal, "nnlll", 0.5),
    "correlated": SimulationDesign(build_uniform_sampler(10, 0.85), compute_signal_a, "nnlll", 0.3),
    "peaked": SimulationDesign(build_uniform_sampler(), compute_peaked_signal, "nnl", 0.5),
    "weak": SimulationDesign(build_uniform_sampler(), compute_weak_signal, "nznzlzl", 1.0),
    "tapering": SimulationDesign(build_uniform_sampler(), compute_tapering_signal, "nllnllnl", 1.0),
    "factors": SimulationDesign(draw_mixed_covariates, compute_mixed_signal, "ffln", 0.6),
    "widening": SimulationDesign(
        build_uniform_sampler(4, 0), lambda x: 3 * x[0], "l", 1.0, lambda table: 1 + 2 * table.x2
    ),
    "spike": SimulationDesign(build_uniform_sampler(4), compute_spike_signal, "nl", 1.0),
    "rare level": SimulationDesign(
        draw_rare_level_covariates, lambda x: x[1] + 6.0 * (x[0] == 0), "fl", 1.0
    ),
    "noiseless": SimulationDesign(
        build_uniform_sampler(4), lambda x: np.sin(5 * x[0]) + x[1], "nl", 0.0
    ),
    "none": SimulationDesign(build_uniform_sampler(), lambda x: 0 * x[0], "", 1.0),
    "wide": SimulationDesign(build_uniform_sampler(200), compute_signal_a, "nnlll", 0.5),
}


def draw_table(design_name, n, errors="t3", seed=0):
    """Return `n` rows of a design with the response `y` last. `errors` names a distribution."""
    design = DESIGNS[design_name]
    rng = create_rng(design_name, n, errors, seed)
    table, signal = design.draw_rows(rng, n)
    noise = design.sigma * ERROR_DISTRIBUTIONS[errors](rng, n)
    if design.compute_scale is not None:
        median = design.sigma * (errors == "lognormal")
        noise = design.compute_scale(table) * (noise - median)
    return pd.concat([table, pd.Series(signal + noise, name="y")], axis=1)


def draw_test_rows(design_name, seed=0):
    """Return the 1,000 rows on which model error is measured, and their true signal."""
    return DESIGNS[design_name].draw_rows(create_rng(design_name, "new", seed), 1000)
