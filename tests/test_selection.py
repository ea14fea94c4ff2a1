"""The criterion J, its prior, and the loop that minimises it."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from conftest import EXAMPLES
from designs import draw_table
from hypothesis import given, settings
from hypothesis import strategies as st
from problems import build_test_problem
from scipy.optimize import minimize_scalar
from scipy.stats import chi2, multivariate_normal, norm

import rankgam
from rankgam.engine import criterion, loop, prior
from rankgam.engine.prior import Evidence, Prior
from rankgam.engine.solvers.fit import get_structure
from rankgam.engine.solvers.quadratic import SweptQuadratic
from rankgam.engine.solvers.steps import fit_intercept, linearise_loss
from rankgam.engine.working_model import WorkingModel
from rankgam.losses.functions import NAMED_LOSSES

NULL, STRONG, WEAK = Evidence(0.4, 0.4), Evidence(200, 0.4), Evidence(8, 0.4)


def build_least_squares_model(table, **options):
    """Return the working model of `table` under squared loss, with no term in it."""
    problem = build_test_problem(table, **options)
    quadratic = linearise_loss(problem, fit_intercept(problem, NAMED_LOSSES["squared"]))
    # Its tau was measured before any fit, and so on n degrees of freedom, not n - 1.
    total = quadratic.total_sum_of_squares + quadratic.tau**2
    swept = SweptQuadratic(
        replace(quadratic, total_sum_of_squares=total), problem.term_set.terms, {}
    )
    return WorkingModel(swept, problem.term_set)


@settings(max_examples=25)
@given(st.integers(0, 10**6))
def test_selected_lines_are_a_local_minimum_of_the_dense_criterion(seed):
    rng, n = np.random.default_rng(seed), 150
    x = 1.0 * (rng.standard_normal((n, 5)) + rng.standard_normal((n, 1)) > 0)  # so only lines
    y = x @ rng.choice([0, 0.5, 1], 5) + rng.standard_normal(n)
    model = build_least_squares_model(pd.DataFrame(x).add_prefix("x").assign(y=y))
    assert model.select_components(Prior(n, 5))

    def compute_rss(columns):
        return np.linalg.lstsq(np.c_[np.ones(n), x[:, sorted(columns)]], y)[1][0]

    for term_id in range(5):
        others = set(model.forms) - {term_id}
        ratio = compute_rss(others) / compute_rss(others | {term_id})
        evidence = (n - len(others) - 3) * math.log(ratio)
        assert model.get_evidence(term_id).leading == pytest.approx(evidence, abs=1e-3)
        assert (Prior(n, 5).compute_log_odds(Evidence(evidence))[0] > 0) == (term_id in model.forms)


def test_selection_finds_each_kind_and_respects_forced_forms(table):
    free = build_least_squares_model(table)
    forced = build_least_squares_model(table, linear=["curve"], force=["null"])
    for model in (free, forced):
        model.select_components(Prior(len(table), 4))
    assert get_structure(free.forms) == {0: {"line", "curve"}, 1: {"line"}, 3: {"levels"}}
    assert get_structure(forced.forms) == {0: {"line"}, 1: {"line"}, 2: {"line"}, 3: {"levels"}}
    free.exclude_small_components(1e3)
    assert not free.forms


def compute_dense_log_likelihood(z, y, variances):
    return multivariate_normal(cov=np.eye(len(y)) + (z * variances) @ z.T).logpdf(y)


@given(st.integers(0, 10**6))
def test_removal_cost_is_the_ratio_of_dense_marginal_likelihoods(seed):
    rng = np.random.default_rng(seed)
    z, y, variances = rng.standard_normal((30, 6)), rng.standard_normal(30), rng.lognormal(size=6)
    covariance = np.linalg.inv(z.T @ z + np.diag(1 / variances))
    means = covariance @ z.T @ y
    rise, complexity = criterion.compute_removal_cost(
        means[3:], covariance[3:, 3:], 1 / variances[3:]
    )
    full = compute_dense_log_likelihood(z, y, variances)
    reduced = compute_dense_log_likelihood(z[:, :3], y, variances[:3])
    assert rise - complexity == pytest.approx(2 * (full - reduced), abs=1e-8)


def test_diagonal_update_converges_to_the_dense_maximum(rng):
    z = rng.standard_normal((200, 12)) + rng.standard_normal((200, 1))
    spectrum = np.arange(1.0, 13) ** -2
    y = z @ (np.sqrt(spectrum) * rng.standard_normal(12)) + rng.standard_normal(200)
    multiple = 1e-3
    for _ in range(10):
        covariance = np.linalg.inv(z.T @ z + np.diag(1 / (multiple * spectrum)))
        information = 1 / covariance.diagonal() - 1 / (multiple * spectrum)
        chi_squares = (covariance @ z.T @ y / covariance.diagonal()) ** 2 / information
        *_, multiple = criterion.estimate_diagonal_prior(spectrum[None], information, chi_squares)
    best = minimize_scalar(
        lambda log: -compute_dense_log_likelihood(z, y, np.exp(log) * spectrum), bounds=(-8, 8)
    )
    assert math.log(multiple) == pytest.approx(best.x, abs=0.3)  # half a step of the grid


@pytest.mark.parametrize(("z", "fraction"), list(itertools.product([0.0, 2.0, 3.5], [0.0, 0.3])))
def test_log_odds_equal_those_of_the_two_slabs(z, fraction):
    narrow = fraction / (1 - fraction) * norm.pdf(z, scale=(1 + prior.NARROW_SLAB_VARIANCE) ** 0.5)
    wide = norm.pdf(z, scale=(prior.WIDE_SLAB_VARIANCE * 300) ** 0.5)
    log_odds, _ = Prior(300, prior.REFERENCE_TERM_COUNT, fraction).compute_log_odds(Evidence(z**2))
    assert log_odds == pytest.approx(2 * math.log((narrow + wide) / norm.pdf(z)), abs=1e-3)


def test_false_positive_rate_falls_with_rows_and_columns():
    def compute_rate(row_count, column_count):
        return chi2.sf(-Prior(row_count, column_count).compute_log_odds(Evidence(0.0))[0], 1)

    assert compute_rate(200, 10) == pytest.approx(0.001, rel=0.05)
    assert 1000 * compute_rate(200, 1000) < 10 * compute_rate(200, 10)
    assert compute_rate(20_000, 10) < compute_rate(200, 10) / 10


def test_narrow_fraction_is_estimated_from_other_terms():
    def estimate_fraction(*observed, column_count=10):
        evidence = [*observed, *[NULL] * (10 - len(observed))]
        return Prior(200, column_count).estimate_narrow_fraction(evidence).narrow_fraction

    assert estimate_fraction() < 0.005
    assert estimate_fraction(*[STRONG] * 5) < 0.005
    assert estimate_fraction(WEAK) < 0.005
    assert estimate_fraction(*[WEAK] * 5) > 0.3
    assert estimate_fraction(*[WEAK] * 5, column_count=1000) < estimate_fraction(*[WEAK] * 5)


def test_iteration_limit_is_recorded_and_reported(table, monkeypatch):
    assert all(stage.settled for stage in rankgam.fit(table, "y").results.stages)
    monkeypatch.setattr(loop, "MAX_LOOP_ITERATIONS", 1)
    monkeypatch.setattr(loop, "DECISIVE_MARGIN", math.inf)
    model = rankgam.fit(draw_table("A", 200), "y")
    assert "select" in {stage.name for stage in model.results.stages if not stage.settled}
    assert "Iteration limit" in model.summary()


def test_default_prior_does_not_affect_the_published_method(table, monkeypatch):
    table["y"] += np.exp(table.null) * np.random.default_rng(0).standard_normal(len(table))

    def predict_intervals(method):
        model = rankgam.fit(table, "y", method=method)
        assert model.results.noise.parts
        return model.predict_interval(table)

    before = {method: predict_intervals(method) for method in ("scad", "auto")}
    monkeypatch.setattr(prior, "WIDE_SLAB_VARIANCE", 1e-3)
    assert predict_intervals("scad").equals(before["scad"])
    assert not predict_intervals("auto").equals(before["auto"])


@pytest.mark.parametrize("name", ["auto_mpg", "concrete", "stackloss"])
def test_model_is_invariant_to_column_order_and_names(name):
    table = rankgam.read_table(EXAMPLES / f"{name}.csv")
    names = {column: f"c{99 - index}" for index, column in enumerate(table.columns[:-1])}
    permuted = table.iloc[:, ::-1].rename(columns=names)
    model, other = (rankgam.fit(each, table.columns[-1]) for each in (table, permuted))
    assert {names[column]: label for column, label in model.structure.items()} == other.structure
    assert len(model.interactions()) == len(other.interactions())
    np.testing.assert_allclose(
        other.predict(permuted), model.predict(table), atol=0.01 * model.facts.tau
    )


def test_probability_rises_with_the_effect_and_sets_the_marks(table):
    terms = pd.DataFrame(
        rankgam.fit(table.assign(y=table.y + slope * table.null), "y").terms().loc["null"]
        for slope in np.arange(16) / 50
    )
    presence = np.where(terms.label == "zero", 1 - terms.probability, terms.probability)
    assert presence[0] < 0.1
    assert presence[-1] > 0.95
    assert np.diff(presence).min() > -0.03
    assert terms.borderline.any()
    assert (terms.borderline == (terms.probability < 0.9)).all()


def test_path_runs_from_all_terms_to_the_selected_model(table, truth):
    model = rankgam.fit(table, "y")
    path = model.path()
    first, last = (path[path.step == step].set_index("covariate") for step in (0, path.step.max()))
    assert (first.label != "zero").all()
    assert last.label.to_dict() == truth
    np.testing.assert_allclose(last.effect_size, model.terms().effect_size[last.index], atol=1e-6)
    assert path.criterion.is_monotonic_decreasing
    assert path.lambda1.isna().all()


def test_prediction_is_continuous_in_a_replicated_measurement(rng):
    value_index = np.arange(600) % 200
    x = rng.lognormal(size=200)[value_index]
    y = np.log(x) + rng.standard_normal(200)[value_index] + 0.5 * rng.standard_normal(600)
    model = rankgam.fit({"x": x, "y": y}, "y")
    inner = np.sort(x)[50:-50]
    assert model.groups().empty
    np.testing.assert_allclose(
        model.predict({"x": inner + 1e-9}), model.predict({"x": inner}), atol=1e-6
    )
