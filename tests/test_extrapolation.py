"""The variance of smooth effects beyond the data."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import rankgam

pytestmark = pytest.mark.filterwarnings("ignore::rankgam.ExtrapolationWarning")


@pytest.mark.parametrize("integration_count", [1, 2])
def test_intervals_beyond_the_data_cover_a_smooth_from_its_prior(integration_count):
    """The effect is a Wiener process, or its integral, of which the middle is observed."""
    grid, is_covered = np.linspace(-0.3, 1.3, 641), []
    is_observed = (grid >= 0) & (grid <= 1)
    for seed in range(40):
        rng = np.random.default_rng(seed)
        effect = rng.normal(size=len(grid))
        for _ in range(integration_count):
            effect = effect.cumsum() / len(grid) ** 0.5
        noise_scale = 0.3 if integration_count == 1 else 0.5
        table = pd.DataFrame({"x": grid, "y": effect + noise_scale * rng.normal(size=len(grid))})
        model = rankgam.fit(table[is_observed], "y ~ s(x)", time=False)
        bounds = model.predict_interval(table)
        is_covered.append(table.y.between(bounds.lower, bounds.upper)[~is_observed].mean())
    assert np.mean(is_covered) == pytest.approx(0.9, abs=0.06)


def test_only_smooths_beyond_the_data_have_a_tail_variance():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.random((300, 3)), columns=["a", "b", "c"])
    table["y"] = np.sin(5 * table.a) + table.b + np.sin(2 * np.pi * table.c)
    table["y"] += 0.2 * rng.normal(size=300)
    model = rankgam.fit(table, "y", cyclic={"c": 1})
    assert [tail.column for tail in model.results.tails] == [0]
    without_tails = rankgam.Model(replace(model.results, tails=()))
    inside, outside = table.assign(b=3.0, c=4.2), table.assign(a=1.5)
    assert model.predict_se(inside) == pytest.approx(without_tails.predict_se(inside))
    assert (model.predict_se(outside) > 2 * without_tails.predict_se(outside)).all()


def test_intervals_allow_for_an_interaction_that_goes_on():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"a": rng.uniform(0, 2, 1000), "b": rng.normal(size=1000)})
    table["y"] = table.a + table.b * (1 + 3 * table.a) + 0.3 * rng.normal(size=1000)
    model = rankgam.fit(table.query("a < 1"), "y")
    distant = table.query("a > 1.5")
    errors = (distant.y - model.predict(distant)).abs()
    assert np.median(errors / model.predict_se(distant)) == pytest.approx(1, abs=0.2)


def test_tail_variance_follows_the_error_scale_along_its_column():
    rng = np.random.default_rng(0)
    x = np.linspace(0, 1, 1000)
    y = np.sin(2 * np.pi * x) + 0.1 * np.exp(2 * x) * rng.normal(size=1000)
    model = rankgam.fit({"x": x, "y": y}, "y", time=False)
    below, above = model.predict_se({"x": [-1, 2]})
    assert above / below == pytest.approx(np.exp(2), rel=0.35)
