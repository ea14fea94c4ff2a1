"""Shared fixtures and the deterministic Hypothesis profile."""

import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, settings

import rankgam

os.environ.setdefault("SCIPY_ARRAY_API", "1")  # enables scikit-learn's array API check
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture(scope="session")
def cars():
    return pd.read_csv(EXAMPLES / "auto_mpg.csv")


@pytest.fixture(scope="session")
def cars_model(cars):
    return rankgam.fit(cars, "mpg", force=["origin"], interactions=False)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")


@pytest.fixture
def rng():
    return np.random.default_rng(20)


@pytest.fixture
def table(rng):
    """Return 300 rows with strong nonlinear, linear and factor effects, and a null covariate."""
    n = 300
    frame = pd.DataFrame({name: rng.standard_normal(n) for name in ("curve", "line", "null")})
    frame["group"] = rng.choice(["a", "b", "c"], n)
    signal = 2 * np.cos(1.5 * frame.curve) + frame.line + frame.group.map({"a": 0, "b": 1, "c": -1})
    return frame.assign(y=signal + 0.4 * rng.standard_t(4, n))


@pytest.fixture
def truth():
    """Return the true label of each covariate in `table`."""
    return {"curve": "nonlinear", "line": "linear", "null": "zero", "group": "factor"}
