"""Cluster-robust inference with few clusters, or with a cluster column that is also a term."""

import numpy as np
import pandas as pd
import pytest
from dependence import run_treated_clusters_trial

import rankgam


@pytest.mark.parametrize("options", [{"cluster": "firm"}, {}])
def test_column_can_be_both_term_and_cluster(rng, options):
    firm, effects = rng.integers(0, 50, 1000), 3 * rng.standard_normal(50)
    x = effects[firm] + rng.standard_normal(1000)
    table = pd.DataFrame(
        {"firm": firm, "x": x, "y": 2 * x + 3 * effects[firm] + rng.standard_normal(1000)}
    )
    model = rankgam.fit(table, "y ~ lin(x) + firm", **options)
    assert model.structure == {"firm": "factor", "x": "linear"}
    slope = model.coefficients().loc["x"]
    assert slope.estimate == pytest.approx(2, abs=0.1)
    assert slope.std_error == pytest.approx(950**-0.5, rel=0.25)


def test_weights_and_cluster_are_covariates_only_if_named(table):
    table = table.assign(w=1 + table.null**2, site=np.arange(300) % 30)
    options = {"weights": "w", "cluster": "site"}
    assert not {"w", "site"} & rankgam.fit(table, "y", **options).structure.keys()
    assert {"w", "site"} <= rankgam.fit(table, "y ~ . + w + site", **options).structure.keys()
    assert rankgam.fit(table, "y", force="site", **options).structure["site"] == "factor"


@pytest.mark.parametrize("cluster", ["subject", "as an array"])
def test_nested_fixed_effects_preserve_standard_error_of_mean_slope(rng, cluster):
    subject, day = np.divmod(np.arange(180), 10)
    slopes = 10 + 6 * rng.standard_normal(18)
    y = (
        40 * rng.standard_normal(18)[subject]
        + slopes[subject] * day
        + 25 * rng.standard_normal(180)
    )
    table = pd.DataFrame({"subject": subject, "day": day, "y": y})
    cluster = cluster if cluster == "subject" else subject
    slope = rankgam.fit(table, "y ~ day + C(subject)", cluster=cluster).coefficients().loc["day"]
    subject_slopes = np.polyfit(np.arange(10), y.reshape(18, 10).T, 1)[0]
    assert slope.estimate == pytest.approx(subject_slopes.mean(), abs=0.5)
    assert slope.std_error == pytest.approx(subject_slopes.std(ddof=1) / 18**0.5, rel=0.2)


def test_squared_loss_gives_bell_mccaffrey_standard_error(rng):
    group = np.repeat(np.arange(12), 8)
    table = pd.DataFrame(
        {"t": 1.0 * (group < 3), "y": rng.standard_normal(12)[group] + rng.random(96)}
    )
    model = rankgam.fit(table, "y ~ lin(t)", cluster=group, loss="squared")
    means = table.y.groupby(group).mean()
    welch_std_error = (means[:3].var() / 3 + means[3:].var() / 9) ** 0.5
    assert model.coefficients().std_error["t"] == pytest.approx(welch_std_error, rel=0.02)
    assert model.results.effects[0].freedom == pytest.approx(
        (1 / 3 + 1 / 9) ** 2 / (1 / 18 + 1 / 648), rel=0.02
    )


def test_single_treated_cluster_is_not_testable(rng):
    group = np.repeat(np.arange(40), 10)
    table = pd.DataFrame(
        {"t": 1.0 * (group == 0), "y": rng.standard_normal(40)[group] + rng.random(400)}
    )
    for linear in ([], ["t"]):
        model = rankgam.fit(table, "y", cluster=group, linear=linear)
        assert np.isnan(model.terms().p_effect["t"])
        assert "Cannot be tested" in model.summary()
        assert "No effect found" not in model.summary()
        assert np.isnan(model.contrast("t", 0, 1).p_value)
    assert "Cannot be tested" in model.report()


def test_type_1_error_is_controlled_with_few_treated_clusters():
    assert (
        np.mean([run_treated_clusters_trial(3, seed)["forced_rejected"] for seed in range(60)])
        < 0.1
    )
