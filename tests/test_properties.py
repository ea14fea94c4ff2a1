"""Property test: every generated table gives a valid model or raises `InputError`."""

import os

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rankgam

NUMERIC_GENERATORS = {
    "normal": lambda rng, n: rng.standard_normal(n),
    "cauchy": lambda rng, n: rng.standard_cauchy(n),
    "log_uniform": lambda rng, n: 10.0 ** rng.uniform(-15, 15, n),
    "tiny": lambda rng, n: 1e-80 * rng.random(n),
    "offset": lambda rng, n: 1e15 + rng.integers(0, 9, n),
    "rating": lambda rng, n: rng.integers(0, 4, n),
    "spike": lambda rng, n: rng.exponential(size=n) * (rng.random(n) < 0.1),
    "outlier": lambda rng, n: np.r_[1e90, rng.random(n - 1)],
    "missing": lambda rng, n: np.where(rng.random(n) < 0.1, np.nan, rng.random(n)),
    "sparse": lambda rng, n: np.where(rng.random(n) < 0.85, np.nan, rng.integers(0, 9, n)),
    "clipped": lambda rng, n: rng.standard_normal(n).clip(-0.3, 1),
    "constant": lambda rng, n: np.ones(n),
    "trend": lambda rng, n: np.arange(n),
    "random_walk": lambda rng, n: rng.standard_normal(n).cumsum(),
    "runs": lambda rng, n: rng.standard_normal(n)[np.arange(n) // 5] + 0.1 * rng.random(n),
    "replicates": lambda rng, n: rng.random(n)[np.arange(n) // 5],
    "ids": lambda rng, n: rng.permutation(n)[np.arange(n) // 5],
}
NON_NUMERIC_GENERATORS = {
    "text": lambda rng, n: rng.choice(["a", "<b>", "=1", None], n, p=[0.7, 0.2, 0.05, 0.05]),
    "levels": lambda rng, n: [f"v{k}" for k in rng.integers(0, n // 2 + 1, n)],
    "flag": lambda rng, n: rng.random(n) < 0.1,
    "date": lambda rng, n: (
        pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 999, n), "D")
    ),
}
OPTIONS = st.fixed_dictionaries(
    {},
    optional={
        "method": st.just("scad"),
        "loss": st.sampled_from(["wilcoxon", "sign", "normal_scores", "squared"]),
        "weights": st.just("w"),
        "weight_type": st.just("frequency"),
        "cluster": st.just("id"),
        "force": st.just(["x0"]),
        "nonlinear": st.just(["x0"]),
        "random_effects": st.sampled_from([["id"], ["x0"], ["id:x0"], ["w/id"]]),
        "time": st.sampled_from([False, "id"]),
        "n_knots": st.integers(0, 12),
        "link": st.sampled_from(["log", "sqrt", "auto"]),
        "quantile": st.sampled_from([0.05, 0.8]),
        "missing": st.just("drop"),
        "increasing": st.just(["x0"]),
        "cyclic": st.just({"x0": 2}),
    },
)


@settings(max_examples=int(os.environ.get("RANKGAM_EXAMPLES", 150)))
@given(
    seed=st.integers(0, 10**6),
    n=st.sampled_from([3, 5, 9, 20, 60, 250]),
    kinds=st.lists(
        st.sampled_from([*NUMERIC_GENERATORS, *NON_NUMERIC_GENERATORS]), min_size=1, max_size=5
    ),
    noise=st.sampled_from(list(NUMERIC_GENERATORS)),
    has_signal=st.booleans(),
    formula=st.sampled_from(["y", "y ~ .", "abs(y) ~ . + lin(x0)", "y ~ C(x0) + ."]),
    options=OPTIONS,
)
@pytest.mark.filterwarnings("ignore::rankgam.RankGAMWarning", "error::RuntimeWarning")
def test_fit_returns_valid_model_or_raises_input_error(
    tmp_path_factory, seed, n, kinds, noise, has_signal, formula, options
):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            f"x{j}": (NUMERIC_GENERATORS | NON_NUMERIC_GENERATORS)[kind](rng, n)
            for j, kind in enumerate(kinds)
        }
    )
    table["y"] = NUMERIC_GENERATORS[noise](rng, n) + (
        3 * table.x0 if has_signal and kinds[0] in NUMERIC_GENERATORS else 0
    )
    table = table.assign(w=rng.integers(0, 4, n), id=np.arange(n) // 2)
    try:
        model = rankgam.fit(table, formula, **options)
    except rankgam.InputError:
        # InputError is valid only for a tiny or degenerate table, or an infeasible option.
        is_regular = (
            n >= 60 and noise not in ("constant", "spike", "sparse") and formula in ("y", "y ~ .")
        )
        is_regular &= "sparse" not in kinds
        if is_regular and options.keys() <= {
            "method",
            "loss",
            "weights",
            "weight_type",
            "cluster",
            "n_knots",
        }:
            raise
        return
    rows = table.dropna(subset="y" if model.results.options.missing == "keep" else None).query(
        "w > 0"
    )
    outputs = [
        model.predict_interval(rows),
        model.predict(rows, "mean"),
        model.predict_se(rows),
        model.contributions(rows),
        model.diagnostics().standardized,
        model.coefficients().drop(columns="p_value"),
        model.groups().spread,
    ]
    terms = model.terms().query("label not in ('aliased', 'ignored')")
    outputs += [model.effect(name, simultaneous=True).iloc[:, 1:] for name in terms.index]
    assert all(np.isfinite(np.asarray(output, dtype=float)).all() for output in outputs)
    untested = [effect.column.name for effect in model.results.effects if effect.freedom == 0]
    assert terms.p_effect.drop(untested).between(0, 1).all()
    model.save(path := tmp_path_factory.getbasetemp() / "generated.json")
    # Labels of excluded rows need the training table, so both models are compared without it.
    assert rankgam.load(path).summary() == rankgam.Model(model.results).summary()
