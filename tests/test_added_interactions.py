"""`contrast(given=)` adds the interactions that selection dropped or shrank."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import rankgam
from rankgam import storage
from rankgam.design.rows import sampling

FORMULA = "y ~ a + b + c + f + g + z"


def simulate_table(row_count: int = 300) -> pd.DataFrame:
    """Return an additive table in which `z` and `g` have no effect, and `c` depends on `b`."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(row_count, 3)), columns=["a", "c", "z"])
    table["b"] = 3 * rng.random(row_count) ** 2
    table["c"] += table.b
    table["f"] = rng.choice(list("xyz"), row_count)
    table["g"] = rng.choice(list("pqrs"), row_count)
    table["weight"] = rng.uniform(0.3, 3, row_count)
    table["site"] = np.arange(row_count) // 6
    noise = rng.normal(size=row_count) + 0.5 * rng.normal(size=row_count)[table.site]
    return table.assign(y=table.a + table.b + table.c + (table.f == "x") + noise)


def simulate_trial(seed: int, arm_count: int, intercept_sd: float, effect: float) -> pd.DataFrame:
    """Return 6 visits of 60 patients with random slopes. Arm k adds `k * effect` a visit."""
    rng = np.random.default_rng(seed)
    patient, visit = np.divmod(np.arange(360), 6)
    arm = patient % arm_count
    slopes = rng.normal(size=60)[patient] + effect * arm
    y = intercept_sd * rng.normal(size=60)[patient] + slopes * visit + 1.5 * rng.normal(size=360)
    arms = np.array(list("abcd"))[arm]
    return pd.DataFrame({"patient": patient, "arm": arms, "visit": visit, "y": y})


def simulate_wide_table() -> pd.DataFrame:
    """Return 12 columns, of which the first 7 have effects in decreasing order."""
    rng = np.random.default_rng(1)
    table = pd.DataFrame(rng.normal(size=(300, 12))).add_prefix("x")
    return table.assign(y=table.iloc[:, :7].dot(np.arange(7, 0, -1)) + rng.normal(size=300))


def get_stored_pairs(model: rankgam.Model) -> set[frozenset[str]]:
    results = model.results
    return {
        frozenset(results.effects[index].column.name for index in term)
        for record in results.interaction_scores
        for term in record.terms
        if len(term) == 2
    }


@pytest.mark.parametrize(
    ("name", "start", "end", "given"),
    [
        ("a", 0, 1, {"b": 2.5}),
        ("a", 0, 1, {"b": 2.5, "c": 1}),
        ("z", 0, 1, {"a": 1.5}),
        ("a", 0, 1, {"g": "q"}),
        ("f", "x", "y", {"a": -1.5}),
        ("g", "p", "q", {"f": "z"}),
    ],
)
def test_saved_contrast_matches_least_squares(
    name: str, start: Any, end: Any, given: dict[str, Any], tmp_path: Path
) -> None:
    table = simulate_table()
    # A factor that the contrast does not involve stays shrunk, unlike in least squares.
    forced = [] if "f" in (name, *given) else ["f"]
    fitted = rankgam.fit(table, FORMULA, loss="squared", covariance="iid", force=forced)
    fitted.save(tmp_path / "model.json")
    model = rankgam.load(tmp_path / "model.json")
    assert model.interactions().empty
    assert set(model.terms().query("label == 'zero'").index) == {"g", "z"}
    contrast = model.contrast(name, start, end, given=given)

    endpoints = [table.iloc[[0]].assign(**given, **{name: value}) for value in (start, end)]
    rows = pd.concat([table, *endpoints])
    blocks = {
        column: pd.get_dummies(rows[[column]], drop_first=True).to_numpy(float)
        for column in {"a", "b", "c", "f", name, *given}
    }
    products = [blocks[name] * column[:, None] for other in given for column in blocks[other].T]
    design = np.hstack([np.ones((len(rows), 1)), *blocks.values(), *products])
    design, difference = design[:-2], design[-1] - design[-2]
    coefficients, (rss,), rank, _ = np.linalg.lstsq(design, table.y)
    df = len(table) - rank
    std_error = np.sqrt(rss / df * difference @ np.linalg.solve(design.T @ design, difference))
    assert contrast.estimate == pytest.approx(difference @ coefficients, abs=0.15 * std_error)
    assert contrast.std_error == pytest.approx(std_error, rel=0.01)
    half_width = stats.t.ppf(0.975, df) * std_error
    assert contrast.upper - contrast.estimate == pytest.approx(half_width, rel=0.01)


@pytest.mark.parametrize(
    "options", [{}, {"weights": "weight"}, {"cluster": "site"}, {"random_effects": ["site"]}]
)
def test_contrast_matches_fit_with_requested_interaction(options: dict[str, Any]) -> None:
    table = simulate_table()
    model = rankgam.fit(table, FORMULA, **options)
    assert model.interactions().empty
    for name, start, end, other, value in ("a", 0, 1, "b", 2.5), ("f", "x", "y", "z", -1.5):
        requested = rankgam.fit(table, FORMULA, interactions=[(name, other)], **options)
        expected = requested.contrast(name, start, end, given={other: value})
        contrast = model.contrast(name, start, end, given={other: value})
        assert contrast.estimate == pytest.approx(expected.estimate, abs=0.3 * expected.std_error)
        assert contrast.std_error == pytest.approx(expected.std_error, rel=0.15)


@pytest.mark.parametrize(
    ("arm_count", "intercept_sd", "effect", "formula", "options"),
    [
        (2, 5.0, 0.3, "y ~ arm + re(patient):visit", {}),
        (2, 5.0, 1.0, "y ~ arm + re(patient):visit", {}),
        (4, 0.5, 0.5, "y ~ arm + re(patient):visit", {}),
        (2, 1.0, 0.2, "y ~ arm + lin(visit)", {"cluster": "patient", "loss": "squared"}),
    ],
)
def test_trial_contrast_matches_patients_own_lines(
    arm_count: int, intercept_sd: float, effect: float, formula: str, options: dict[str, Any]
) -> None:
    for seed in range(3):
        table = simulate_trial(seed, arm_count, intercept_sd, effect)
        model = rankgam.fit(table, formula, **options)
        contrast = model.contrast("arm", "a", "abcd"[arm_count - 1], given={"visit": 5})
        lines = np.polyfit(np.arange(6), table.y.to_numpy().reshape(60, 6).T, 1)
        endpoints = np.polyval(lines, 5).reshape(-1, arm_count)
        expected = endpoints[:, -1].mean() - endpoints[:, 0].mean()
        std_error = np.sqrt(2 * endpoints.var(axis=0, ddof=1).mean() / len(endpoints))
        assert contrast.estimate == pytest.approx(expected, abs=0.4 * std_error)
        assert contrast.std_error == pytest.approx(std_error, rel=0.25)
        # The interval has the degrees of freedom of the patients, and not of the rows.
        assert (contrast.upper - contrast.estimate) / contrast.std_error > stats.t.ppf(0.975, 120)


def test_contrast_in_empty_cell_has_wide_interval() -> None:
    table = simulate_table().query("f != 'z' or g != 'q'")
    model = rankgam.fit(table, FORMULA)
    assert model.contrast("g", "p", "q", given={"f": "z"}).std_error > table.y.std()
    assert model.contrast("g", "p", "q", given={"f": "x"}).std_error < 0.5


def test_stored_pairs_follow_effects_and_not_column_order() -> None:
    table = simulate_wide_table()
    pairs = get_stored_pairs(rankgam.fit(table, "y"))
    assert set().union(*pairs) == {f"x{index}" for index in range(6)}
    assert get_stored_pairs(rankgam.fit(table.iloc[:, ::-1], "y")) == pairs


def test_pairs_of_forced_term_are_stored_first() -> None:
    pairs = get_stored_pairs(rankgam.fit(simulate_wide_table(), "y", force=["x11"]))
    assert sum("x11" in pair for pair in pairs) == 11


def test_pair_that_was_not_stored_warns() -> None:
    model = rankgam.fit(simulate_wide_table(), "y")
    with pytest.warns(rankgam.RankGAMWarning, match="no interaction of 'x0' with 'x9'") as caught:
        contrast = model.contrast("x0", 0, 1, given={"x9": 1})
    assert caught[0].filename == __file__
    pd.testing.assert_series_equal(contrast, model.contrast("x0", 0, 1))


def test_additive_model_adds_no_interaction() -> None:
    model = rankgam.fit(simulate_table(), FORMULA, interactions=False)
    contrast = model.contrast("a", 0, 1, given={"b": 2.5})
    pd.testing.assert_series_equal(contrast, model.contrast("a", 0, 1))


def test_sampled_dask_table_matches_exact_contrast(monkeypatch: pytest.MonkeyPatch) -> None:
    table = simulate_table(6000)
    expected = rankgam.fit(table, FORMULA, force=["f"])
    monkeypatch.setattr(sampling, "MAX_EXACT_ROWS", 3000)
    model = rankgam.fit(dd.from_pandas(table, npartitions=3), FORMULA, force=["f"])
    assert all("f" in pair for pair in get_stored_pairs(model))
    for given in {"a": 1.5}, {"g": "q"}:
        exact, contrast = (each.contrast("f", "x", "y", given=given) for each in (expected, model))
        assert contrast.estimate == pytest.approx(exact.estimate, abs=0.3 * exact.std_error)
        assert contrast.std_error == pytest.approx(exact.std_error, rel=0.1)


def test_scores_of_wrong_shape_are_refused(tmp_path: Path) -> None:
    results = rankgam.fit(simulate_table(), FORMULA).results
    first, *others = results.interaction_scores
    damaged = (replace(first, scores=first.scores[1:]), *others)
    storage.save(replace(results, interaction_scores=damaged), tmp_path / "model.json")
    with pytest.raises(rankgam.InputError, match="damaged"):
        rankgam.load(tmp_path / "model.json")
