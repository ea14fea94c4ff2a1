"""Two-way interactions: design algebra, selection, inference and presentation."""

import json
from dataclasses import replace

import dask.dataframe as dd
import interactions as study
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from interaction_designs import INTERACTION_FORMS, draw_interaction_table
from problems import build_test_problem

import rankgam
from rankgam.cli import main
from rankgam.design.rows import sampling
from rankgam.design.rows.design import Design
from rankgam.design.rows.linear_predictor import LinearPredictor
from rankgam.design.terms.interaction import ProductGrid, build_interaction_term

pytestmark = pytest.mark.filterwarnings("ignore::rankgam.ExtrapolationWarning")


def draw_two_interaction_table(rng, n):
    """Return `n` rows with a factor-by-smooth interaction x:g and a product u:v."""
    x, u, v, noise = rng.standard_normal((4, n))
    g = rng.choice(list("abc"), n, p=[0.5, 0.3, 0.2])
    y = x + 2 * (g == "b") * np.sin(2 * x) + (g == "c") + u * v + 0.5 * noise
    return pd.DataFrame({"x": x, "g": g, "u": u, "v": v, "z": rng.random(n), "y": y})


@pytest.fixture(scope="module")
def training_table():
    return draw_two_interaction_table(np.random.default_rng(1), 1200)


@pytest.fixture(scope="module")
def model(training_table):
    return rankgam.fit(training_table, "y")


@given(st.integers(0, 1000), st.sampled_from([(0, 1), (1, 2), (0, 2), (1, 4)]))
def test_interaction_design_products_match_dense_matrix(seed, term_ids):
    rng = np.random.default_rng(seed)
    problem = build_test_problem(
        draw_two_interaction_table(rng, 150).assign(z=rng.choice(list("pqrs"), 150))
    )
    terms, chunk = problem.term_set.terms, problem.rows.sample
    margins = tuple(terms[term_id].basis.with_constant_tails() for term_id in term_ids)
    variances = rng.random([margin.size for margin in margins])
    parents = {term_id: terms[term_id] for term_id in term_ids}
    grid = ProductGrid(parents, margins, variances[None], variances, variances)
    interaction = build_interaction_term(grid, variances * (variances > 0.3))
    design = Design(
        {term_id: term.basis for term_id, term in terms.items()} | {9: interaction.basis}
    )
    first_basis, second_basis = (
        margin.evaluate(chunk.positions[term_id])
        for margin, term_id in zip(margins, term_ids, strict=True)
    )
    dense, values = design.to_dense(chunk), rng.standard_normal(150)
    np.testing.assert_allclose(
        dense[:, design.spans[9]],
        first_basis[:, interaction.basis.directions[0]]
        * second_basis[:, interaction.basis.directions[1]],
        atol=1e-9,
    )
    coefficients, groups = rng.standard_normal(design.size), np.arange(150) % 7
    np.testing.assert_allclose(
        LinearPredictor(design, coefficients).compute_values(chunk), dense @ coefficients, atol=1e-6
    )
    np.testing.assert_allclose(
        design.compute_cross_product(chunk, values), values @ dense, atol=1e-6
    )
    gram = (dense.T * values) @ dense
    np.testing.assert_allclose(
        design.compute_gram(chunk, values), gram, atol=1e-5 * np.abs(gram).max()
    )
    np.testing.assert_allclose(
        design.compute_group_cross_products(chunk, values, groups, 7)[3],
        (values * (groups == 3)) @ dense,
        atol=1e-3,
    )
    covariance = np.eye(design.size) + np.outer(coefficients, coefficients)
    np.testing.assert_allclose(
        design.compute_row_variances(chunk, covariance),
        ((dense @ covariance) * dense).sum(axis=1),
        rtol=1e-3,
    )


@pytest.mark.parametrize("form", INTERACTION_FORMS)
def test_each_form_is_selected_and_its_bands_cover(form):
    jobs = zip(["normal", "t3", "lognormal", "cauchy"] * 2, range(3000, 3008), strict=True)
    rates = pd.DataFrame(study.run_recovery_trial(form, job) for job in jobs).mean()
    assert rates.correct >= 0.85
    assert rates.form_correct >= 0.6
    assert rates.covered > 0.85


def test_additive_designs_rarely_select_interactions():
    designs = study.ADDITIVE_DESIGNS + study.NON_IID_NOISE_KINDS
    assert (
        sum(
            study.run_additive_trial(design, 300, seed)["selected"]
            for design in designs
            for seed in range(3000, 3008)
        )
        <= 3
    )


def test_product_shaped_scale_or_outliers_are_not_interactions(rng):
    for _ in range(8):
        a, b, errors = rng.standard_normal((3, 800))
        contaminated = errors + 50 * (np.abs(a * b).argsort().argsort() > 796)
        for noise in (np.exp(a * b / 2) * errors, contaminated):
            assert rankgam.fit({"a": a, "b": b, "y": a + noise}, "y").interactions().empty


def test_pure_interaction_is_selected_among_1000_columns(rng):
    table = pd.DataFrame(rng.standard_normal((400, 1000))).add_prefix("x")
    model = rankgam.fit(
        table.assign(y=table.x17 * table.x803 + 0.5 * rng.standard_normal(400)), "y"
    )
    assert model.interactions().index.tolist() == ["x17:x803"]
    assert [name for name, label in model.structure.items() if label != "zero"] == ["x17", "x803"]


def test_interaction_effects_contrasts_and_predictions_are_consistent(model, training_table):
    interactions = model.interactions()
    assert interactions.form.to_dict() == {"u:v": "product", "x:g": "curve by level"}
    assert model.structure["z"] == "zero"
    contributions = model.contributions(training_table)
    np.testing.assert_allclose(contributions.sum(axis=1), model.predict(training_table))
    np.testing.assert_allclose(contributions[interactions.index].mean(), 0, atol=1e-6)
    np.testing.assert_allclose(
        contributions[interactions.index].std(ddof=0), interactions.effect_size, rtol=1e-6
    )
    endpoints = pd.DataFrame({"x": [-1, 1], "g": "b", "u": 0, "v": 0})
    contrast = model.contrast("x", -1, 1, given={"g": "b"})
    change = np.diff(model.predict(endpoints))[0]
    assert contrast.estimate == pytest.approx(change, abs=0.1 * contrast.std_error)  # unshrunk
    assert contrast.lower < 2 + 4 * np.sin(2) < contrast.upper
    level_effects = model.effect("x", [-1, 1], by="g").set_index(["by", "value"]).effect
    assert level_effects["b"].diff().iloc[-1] == pytest.approx(change)
    assert model.effect("u", 0, by={"v": [2]}, slope=True).slope[0] == pytest.approx(2, abs=0.1)
    joint = model.effect("u:v").query("supported")
    grid = pd.DataFrame({"x": 0, "g": "a", "u": joint["first"], "v": joint["second"]})
    assert np.median(np.abs(np.diff(model.predict(grid) - joint.effect))) < 1e-9
    assert not model.effect("u:v").supported.iloc[-1]


def test_main_effect_is_average_over_rows(model, training_table):
    before, after = (model.predict(training_table.assign(x=value)).mean() for value in (-1, 1))
    assert model.contrast("x", -1, 1).estimate == pytest.approx(after - before, abs=1e-6)


def test_prediction_is_bounded_outside_joint_support(rng):
    a, u, noise = rng.standard_normal((3, 3000))
    b = a + 0.25 * u
    table = pd.DataFrame({"a": a, "b": b, "y": np.sin(3 * a) * u + 0.1 * noise})
    model = rankgam.fit(table, "y")
    corners = {"a": [2.5, -2.5, 2], "b": [-2.5, 2.5, 0]}
    assert len(model.interactions()) == 1
    assert np.abs(model.predict(corners)).max() < 1.5 * table.y.abs().max()
    assert model.predict_se(corners).min() > 10 * np.median(model.predict_se(table))


def test_interactions_can_be_forced_or_disabled(training_table):
    def fit_interactions(response="y", **options):
        return set(rankgam.fit(training_table, response, **options).interactions().index)

    assert fit_interactions(interactions=False) == fit_interactions(method="scad") == set()
    assert (
        fit_interactions(interactions=[("z", "x")])
        == fit_interactions(interactions=["x:z"])
        == {"x:z"}
    )
    assert fit_interactions("y ~ x:z") == fit_interactions("y ~ z*lin(x)") == {"x:z"}
    assert fit_interactions("y ~ . + x:z") == {"x:z", "x:g", "u:v"}
    assert fit_interactions(min_effect=0.8) == {"u:v"}
    estimator = rankgam.RankGAMRegressor(interactions=[(2, 3)]).fit(
        training_table.iloc[:, :-1], training_table.y
    )
    assert estimator.model_.interactions().index.tolist() == ["u:v"]


@pytest.mark.parametrize(
    ("response", "options", "message"),
    [
        ("y", {"interactions": [("x", "x")]}, "cannot interact with itself"),
        ("y", {"interactions": [("x", "w")]}, "'w'"),
        ("y", {"interactions": ("x", "g")}, "pairs such as"),
        ("y", {"interactions": [("x", "one")]}, "'one' is constant"),
        ("y ~ x:g:u", {}, "two columns"),
        ("y ~ x:g", {"method": "scad"}, "is additive"),
    ],
)
def test_invalid_interaction_options_raise_input_error(training_table, response, options, message):
    with pytest.raises(rankgam.InputError, match=message):
        rankgam.fit(training_table.assign(one=1.0), response, **options)


def test_invalid_effect_and_contrast_arguments_raise_input_error(model):
    for call_method in (
        lambda: model.effect("x", by="x"),
        lambda: model.effect("x", by="nope"),
        lambda: model.effect("x:g", slope=True),
        lambda: model.contrast("x", 0, 1, given={"g": "nope"}),
        lambda: model.contrast("x", 0, 1, given=["g"]),
    ):
        with pytest.raises(rankgam.InputError):
            call_method()


def test_interactions_round_trip_and_are_validated_on_load(model, training_table, tmp_path):
    model.save(tmp_path / "m.json")
    loaded = rankgam.load(tmp_path / "m.json")
    assert loaded.summary() == model.summary()
    pd.testing.assert_frame_equal(
        loaded.predict_interval(training_table), model.predict_interval(training_table)
    )
    pd.testing.assert_frame_equal(loaded.effect("g", by="x"), model.effect("g", by="x"))
    irregular_rows = training_table[:2].assign(g=["new", "a"], u=[0, np.nan])
    assert np.isfinite(loaded.predict(irregular_rows, unseen="average")).all()
    first, *rest = model.results.pairs
    corrupted = replace(first, coefficients=first.coefficients[:-1])
    rankgam.Model(replace(model.results, pairs=(corrupted, *rest))).save(tmp_path / "m.json")
    with pytest.raises(rankgam.InputError, match="do not fit together"):
        rankgam.load(tmp_path / "m.json")


@pytest.mark.parametrize("options", [{}, {"cluster": "c"}, {"weights": "w"}])
def test_sampled_dask_fit_selects_same_interactions(rng, monkeypatch, options):
    table = draw_two_interaction_table(rng, 9000).assign(
        c=np.arange(9000) // 30, w=rng.uniform(1, 3, 9000)
    )
    exact = rankgam.fit(table, "y ~ x + g + u + v", **options)
    monkeypatch.setattr(sampling, "MAX_EXACT_ROWS", 4000)
    sampled = rankgam.fit(dd.from_pandas(table, npartitions=3), "y ~ x + g + u + v", **options)
    assert set(sampled.interactions().index) == set(exact.interactions().index) == {"u:v", "x:g"}
    exact_contrast, sampled_contrast = (
        model.contrast("u", 0, 1, given={"v": 1}) for model in (exact, sampled)
    )
    assert sampled_contrast.estimate == pytest.approx(
        exact_contrast.estimate, abs=0.5 * exact_contrast.std_error
    )
    assert sampled_contrast.std_error == pytest.approx(exact_contrast.std_error, rel=0.15)


def test_interactions_are_invariant_to_order_and_units(model, training_table):
    transformed_model = rankgam.fit(
        training_table.iloc[::-1, ::-1].assign(u=1e6 + 1e3 * training_table.u), "y"
    )
    np.testing.assert_allclose(
        transformed_model.predict(training_table.assign(u=1e6 + 1e3 * training_table.u)),
        model.predict(training_table),
        atol=0.1,
    )


def test_summary_plot_report_and_cli_show_interactions(model, training_table, tmp_path, capsys):
    summary = " ".join(model.summary().split())
    assert "; 2 interactions." in summary
    assert "u:v product" in summary
    assert ", but +" in summary
    assert "x:g: curve by level" in [axes.get_title("left") for axes in model.plot().axes]
    assert "<h2>Interactions</h2>" in model.report()
    assert "u:v" in model._repr_html_()
    assert model.stability(2).stability["u:v"] == 1
    training_table.to_csv(path := tmp_path / "t.csv", index=False)
    for flags, expected_names in (
        ([], {"u:v", "x:g"}),
        (["--no-interactions"], set()),
        (["--interactions", "u:v,x:z"], {"u:v", "x:z"}),
    ):
        main(["fit", str(path), "-r", "y", "--json", *flags])
        assert set(json.loads(capsys.readouterr().out)["interactions"]) == expected_names


@pytest.mark.parametrize("form", ["surface", "cells", "varying slope"])
def test_interaction_plots_render_dates_and_literal_text(form):
    table, _, _ = draw_interaction_table(form, 600, "normal", 0)
    for name in table.columns[:10:2]:
        table[name] = pd.Timestamp("2020") + pd.to_timedelta(900 * table[name], "D")
    model = rankgam.fit(table.rename(columns=lambda name: name.replace("g", "$\\nope{$")), "y")
    figure = model.plot(names=model.interactions().index)
    figure.canvas.draw()
    assert figure.axes[0].collections
    assert ", but" in model.summary()
