"""Identical rows count once, unless chance explains them or they are declared independent."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from sampled_fits import fit_with_threshold

import rankgam

pytestmark = pytest.mark.filterwarnings("ignore::rankgam.ExtrapolationWarning")


def draw_linear_table(rng, row_count):
    """Draw `y = a + e`, with three null columns."""
    table = pd.DataFrame(rng.normal(size=(row_count, 4)), columns=list("abcd"))
    return table.assign(y=table.a + rng.normal(size=row_count))


def repeat_rows(rng, table):
    """Return `table` with each row repeated one to three times."""
    return table.loc[table.index.repeat(rng.integers(1, 4, len(table)))]


@pytest.mark.parametrize("options", [{}, {"weights": "w"}, {"cluster": "w"}])
def test_repeated_rows_give_fit_of_distinct_rows(rng, options):
    table = draw_linear_table(rng, 150).assign(w=rng.integers(1, 30, 150))
    repeated = repeat_rows(rng, table)
    model, expected = (rankgam.fit(each, "y", **options) for each in (repeated, table))
    assert (model.facts.rows_used, model.facts.rows_duplicated) == (150, len(repeated) - 150)
    pd.testing.assert_frame_equal(model.predict_interval(table), expected.predict_interval(table))
    assert len(model.diagnostics()) == len(repeated)


def test_summary_counts_duplicates_apart_from_dropped_rows(rng, tmp_path):
    table = draw_linear_table(rng, 150)
    table.loc[145:, "y"] = np.nan
    rankgam.fit(pd.concat([table, table[:15]]), "y").save(tmp_path / "model.json")
    summary = " ".join(rankgam.load(tmp_path / "model.json").summary().split())
    assert "Duplicate rows 15 of 165 repeat" in summary
    assert "Rows dropped 5 of 165" in summary


def test_identifier_of_duplicated_rows_is_ignored(rng):
    table = draw_linear_table(rng, 150).assign(id=[f"P{index}" for index in range(150)])
    model, expected = (rankgam.fit(each, "y") for each in (repeat_rows(rng, table), table))
    assert model.structure["id"] == "ignored"
    assert model.predict(table) == pytest.approx(expected.predict(table))


def test_duplicates_of_discrete_response_are_detected_by_continuous_columns(rng):
    table = draw_linear_table(rng, 200)
    assert rankgam.fit(repeat_rows(rng, table.round({"y": 0})), "y").facts.rows_used == 200


@pytest.mark.parametrize("kind", ["rounded", "separated groups", "rare events", "noiseless"])
def test_rows_that_coincide_by_chance_keep_their_weight(rng, kind):
    a, b = rng.integers(0, 6, (2, 600))
    group, errors = np.arange(600) // 5, rng.normal(size=600)
    columns = {
        "rounded": {"a": a, "b": b, "y": np.round(a + errors)},
        "separated groups": {"a": group // 4, "y": np.round(10 * (group // 4) + 0.3 * errors)},
        "rare events": {"a": rng.normal(size=120)[group], "y": errors * (errors > 2)},
        "noiseless": {"a": a, "b": b, "y": a // 2},
    }[kind]
    assert rankgam.fit(columns, "y").facts.rows_used == 600


def test_frequency_weight_type_declares_rows_independent(rng):
    repeated = repeat_rows(rng, draw_linear_table(rng, 150))
    assert rankgam.fit(repeated, "y", weight_type="frequency").facts.rows_used == len(repeated)


@pytest.mark.parametrize("max_exact_rows", [1000, 3100])
def test_duplicates_are_detected_across_partitions(rng, max_exact_rows):
    table = draw_linear_table(rng, 3000).assign(g=rng.choice(["p", "q"], 3000))
    lazy = dd.from_pandas(pd.concat([table, table[:300]], ignore_index=True), npartitions=3)
    model, expected = (fit_with_threshold(each, {}, max_exact_rows) for each in (lazy, table))
    assert (model.facts.rows_used, model.facts.rows_duplicated) == (3000, 300)
    assert model.predict(table) == pytest.approx(expected.predict(table), abs=1e-3)


def test_stability_resamples_distinct_rows(rng):
    table = draw_linear_table(rng, 100)
    actual, expected = (
        rankgam.fit(each, "y").stability(5) for each in (repeat_rows(rng, table), table)
    )
    pd.testing.assert_frame_equal(actual, expected)
