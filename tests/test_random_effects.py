"""Random effects, identifier columns, high-cardinality factors and replicate effects."""

import json

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from dependence import (
    BETWEEN_SLOPE,
    WITHIN_SLOPE,
    draw_grouped_table,
    draw_mixed_model_table,
)
from sampled_fits import fit_with_threshold

import rankgam
from rankgam import InputError, limits
from rankgam.cli import main


def get_summary_text(model):
    """Return the summary of `model` with whitespace collapsed."""
    return " ".join(model.summary().split())


@pytest.fixture(scope="module")
def grouped_table():
    return draw_grouped_table(60, 10, 0)


@pytest.fixture(scope="module")
def model(grouped_table):
    return rankgam.fit(grouped_table, "y ~ x + w + v + re(g)")


def test_random_intercept_drops_null_column_and_widens_between_group_interval(grouped_table, model):
    assert model.structure == {"g": "factor", "x": "linear", "w": "linear", "v": "zero"}
    slopes = model.coefficients()
    assert slopes.index.tolist() == ["x", "w"]
    assert (np.abs(slopes.estimate - [WITHIN_SLOPE, BETWEEN_SLOPE]) < 3 * slopes.std_error).all()
    assert slopes.std_error["w"] == pytest.approx(
        (1.1 / 60) ** 0.5 / grouped_table.w.std(), rel=0.25
    )
    assert model.groups().spread.tolist() == pytest.approx([1, 1], rel=0.2)
    assert "g has 60 groups, with a standard deviation of" in get_summary_text(model)


def test_unseen_group_gets_population_mean_and_wider_interval(grouped_table, model):
    seen, unseen = (
        model.predict_interval(grouped_table.assign(g=g)) for g in (grouped_table.g, -1)
    )
    assert (unseen.upper - unseen.lower).mean() / (seen.upper - seen.lower).mean() == pytest.approx(
        1.35, abs=0.15
    )
    contributions = model.contributions(grouped_table)
    assert contributions.sum(axis=1).to_numpy() == pytest.approx(seen.prediction)
    assert (seen.prediction - contributions.g).to_numpy() == pytest.approx(unseen.prediction)


def test_group_effects_match_contributions_and_contrasts(grouped_table, model):
    effects, group_estimates = (
        model.effect("g").set_index("value"),
        model.groups("g").set_index("group"),
    )
    assert effects.effect.to_numpy() == pytest.approx(group_estimates.estimate)
    assert effects.effect[grouped_table.g.astype(str)].to_numpy() == pytest.approx(
        model.contributions(grouped_table).g
    )
    first_group, second_group = grouped_table.g.unique()[:2]
    contrast = model.contrast("g", first_group, second_group)
    assert contrast.estimate == pytest.approx(
        np.diff(model.effect("g", [first_group, second_group]).effect)[0]
    )
    assert 0.3 < contrast.std_error < 0.7
    with pytest.raises(InputError, match="no grouping 'x'"):
        model.groups("x")


@pytest.mark.parametrize("encode_ids", [lambda g: g, lambda g: g.map("id{}".format)])
def test_numeric_or_text_identifier_is_detected(grouped_table, model, encode_ids):
    detected = rankgam.fit(grouped_table.assign(g=encode_ids(grouped_table.g)), "y")
    assert detected.structure == model.structure
    assert detected.coefficients().to_numpy() == pytest.approx(
        model.coefficients().to_numpy(), abs=0.02
    )
    assert np.isfinite(
        detected.predict(grouped_table.assign(g=encode_ids(grouped_table.g + 1000)))
    ).all()


def test_outlying_identifier_values_are_not_excluded(grouped_table):
    is_outlying = grouped_table.g.isin(grouped_table.g.unique()[:5])
    model = rankgam.fit(
        grouped_table.assign(
            g=grouped_table.g + 5000 * is_outlying, y=grouped_table.y + 6 * is_outlying
        ),
        "y",
    )
    assert model.structure["g"] in ("factor", "linear")
    assert not model.facts.rows_set_aside


def test_ordered_integer_column_remains_smooth_term(rng):
    hour = rng.integers(0, 24, 3000)
    y = np.exp(-((hour - 8) ** 2) / 2) + np.exp(-((hour - 17) ** 2) / 6)
    model = rankgam.fit({"hour": hour, "y": y + 0.3 * rng.standard_normal(3000)}, "y")
    assert model.structure == {"hour": "nonlinear"}
    assert model.groups().empty


def test_frequent_integer_codes_become_factor_with_interaction(rng):
    code, x = rng.integers(0, 15, 4000), rng.standard_normal(4000)
    y = (
        2 * rng.standard_normal(15)[code]
        + x * rng.standard_normal(15)[code]
        + rng.standard_normal(4000)
    )
    model = rankgam.fit({"code": 7 * code, "x": x, "y": y}, "y")
    assert model.structure["code"] == "factor"
    assert model.interactions().index.tolist() == ["code:x"]
    assert np.std(y - model.predict({"code": 7 * code, "x": x})) < 1.05


@pytest.mark.parametrize("is_specified", [True, False])
def test_random_slope_variance_components_are_recovered(is_specified):
    table = draw_mixed_model_table("Slopes", 0).drop(columns="h")
    model = rankgam.fit(table, "y", random_effects=[("g", "x")] * is_specified)
    variance_components = model.groups().set_index("effect")
    assert variance_components.spread["x"] == pytest.approx(0.5, rel=0.3)
    assert variance_components.correlation["x"] == pytest.approx(0.6, abs=0.3)
    assert model.coefficients().std_error["x"] > 0.06
    assert np.std(table.y - model.predict(table)) < 1


def test_nested_groups_may_reuse_labels():
    table = draw_mixed_model_table("Nested", 0)
    unique = rankgam.fit(table, "y ~ x + w + re(g) + re(h)")
    repeated = rankgam.fit(table := table.assign(h=table.h % 4), "y ~ x + w + re(g/h)")
    assert repeated.groups().grouping.tolist() == ["g", "g/h", "(residual)"]
    assert repeated.groups().spread.to_numpy() == pytest.approx(unique.groups().spread)
    assert repeated.predict(table) == pytest.approx(
        unique.predict(draw_mixed_model_table("Nested", 0))
    )
    assert repeated.effect("h", "3/2").effect[0] == pytest.approx(unique.effect("h", 14).effect[0])


def test_factor_effect_can_vary_by_group(rng):
    g, arm = rng.integers(0, 30, 900), rng.integers(0, 3, 900)
    y = (
        arm
        + rng.standard_normal(30)[g]
        + rng.standard_normal((30, 3))[g, arm]
        + rng.standard_normal(900)
    )
    model = rankgam.fit({"g": g, "arm": np.array(list("abc"))[arm], "y": y}, "y ~ re(g):arm")
    assert model.groups().grouping.tolist() == ["g", "g/arm", "(residual)"]
    assert model.contrast("arm", "a", "c").std_error == pytest.approx((2.2 / 30) ** 0.5, rel=0.25)


@pytest.mark.parametrize("formula", ["y ~ . + re(g)", "y"])
def test_outlying_groups_do_not_affect_other_groups(grouped_table, model, formula):
    shifts = grouped_table.g.map(
        dict(zip(grouped_table.g.unique(), [1e6, -3e3, 50], strict=False))
    ).fillna(0)
    contaminated = rankgam.fit(grouped_table.assign(y=grouped_table.y + shifts), formula)
    assert contaminated.structure == model.structure
    assert contaminated.groups().spread[0] == pytest.approx(model.groups().spread[0], rel=0.15)
    assert (
        np.abs(contaminated.predict(grouped_table) - model.predict(grouped_table) - shifts).max()
        < 1
    )


def test_rare_outlying_level_is_not_overshrunk(rng):
    level = np.append(np.zeros(10, int), rng.integers(1, 400, 8000))
    table = pd.DataFrame({"f": level, "y": 5 * (level == 0) + rng.standard_normal(8010)})
    assert rankgam.fit(table, "y ~ C(f)").contrast("f", 1, 0).estimate == pytest.approx(5, abs=1)


def test_null_identifier_is_dropped_and_not_required_for_prediction(rng):
    table = pd.DataFrame({"id": [f"s{k // 5}" for k in range(500)], "x": rng.random(500)})
    model = rankgam.fit(table.assign(y=table.x + 0.2 * rng.standard_normal(500)), "y")
    assert model.structure == {"id": "zero", "x": "linear"}
    assert np.isfinite(model.predict_interval(table[["x"]])).all(axis=None)


def test_duplicate_grouping_factor_is_aliased(grouped_table):
    model = rankgam.fit(
        grouped_table.assign(name=grouped_table.g.map("n{}".format)), "y", random_effects="g"
    )
    assert "name (determined by g)" in get_summary_text(model)


@pytest.mark.parametrize("mode", ["free", "force"])
def test_model_file_size_is_linear_in_level_count(rng, tmp_path, mode):
    codes, x = rng.integers(0, 500, (3, 6000)), rng.standard_normal(6000)
    effects = rng.standard_normal((3, 500))
    y = (
        x
        + sum(effect[code] for effect, code in zip(effects, codes, strict=True))
        + 0.5 * rng.standard_normal(6000)
    )
    table = pd.DataFrame(codes.T, columns=list("abc")).assign(x=x, y=y)
    model = rankgam.fit(table, "y", categorical=list("abc"), force=["a"] * (mode == "force"))
    model.save(path := tmp_path / "model.json")
    assert path.stat().st_size < 300 * effects.size
    levels = model.coefficients().filter(like="a[", axis=0)
    z_scores = (levels.estimate - (effects[0, 1:] - effects[0, 0])) / levels.std_error
    # The reference level contributes half of the variance of each contrast.
    assert z_scores.std() == pytest.approx(0.75, abs=0.2)
    with pytest.raises(InputError, match="did not see"):
        model.predict(table.assign(a=-1))


def test_model_exceeding_size_limits_is_rejected(monkeypatch, grouped_table):
    groupings = {f"g{k}": grouped_table.g for k in range(limits.MAX_GROUPINGS + 1)}
    with pytest.raises(InputError, match="31 groupings"):
        rankgam.fit(grouped_table.assign(**groupings), "y", random_effects=list(groupings))
    monkeypatch.setattr("rankgam.engine.problem.problem.MAX_COEFFICIENTS", 20)
    with pytest.raises(InputError, match="coefficients at once"):
        rankgam.fit(grouped_table, "y")


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ re(g)", {"method": "scad"}, "no random effects"),
        ("y ~ re(g):g", {}, "both|twice"),
        ("y ~ re(g)", {"linear": "g"}, "both a grouping factor and a numeric term"),
        ("y ~ re(log(g))", {}, "no transform"),
        ("y", {"random_effects": ["gg"]}, "gg"),
        ("y", {"random_effects": ["g"], "exclude": ["g"]}, "not a covariate"),
        ("y", {"random_effects": ["y"]}, "not a covariate"),
        ("y", {"random_effects": 3}, "Give a list"),
        ("y", {"time": "y"}, "is the response"),
    ],
)
def test_invalid_random_effects_options_raise_input_error(grouped_table, formula, options, message):
    with pytest.raises(InputError, match=message):
        rankgam.fit(grouped_table, formula, **options)


def test_high_frequency_signal_and_duplicate_rows_are_not_replicate_effects(rng):
    x = rng.integers(0, 200, 3000) / 200
    table = pd.DataFrame({"x": x, "y": np.sin(40 * x) + 0.3 * rng.standard_normal(3000)})
    model = rankgam.fit(table, "y")
    assert np.std(model.effect("x", x).effect - np.sin(40 * x)) < 0.06
    duplicated = pd.DataFrame(rng.standard_normal((100, 2)).repeat(4, axis=0), columns=["x", "y"])
    assert rankgam.fit(duplicated, "y").groups().empty


def test_all_interfaces_give_same_random_effects(grouped_table, model, tmp_path, capsys):
    expected, options = model.predict_interval(grouped_table), {"random_effects": ["g"]}
    model.save(path := tmp_path / "model.json")
    assert rankgam.load(path).predict_interval(grouped_table).equals(expected)
    assert rankgam.load(path).summary() == model.summary()
    shuffled = rankgam.fit(grouped_table.sample(frac=1, random_state=0), "y", **options)
    assert shuffled.predict_interval(grouped_table).to_numpy() == pytest.approx(
        expected.to_numpy(), abs=1e-5
    )
    estimator = rankgam.RankGAMRegressor(random_effects=[0]).fit(
        grouped_table.iloc[:, :-1], grouped_table.y
    )
    assert estimator.predict(grouped_table.iloc[:, :-1]) == pytest.approx(expected.prediction)
    grouped_table.to_csv(csv_path := tmp_path / "grouped.csv", index=False)
    main(["fit", str(csv_path), "-r", "y", "--random-effects", "g", "--time", "false", "--json"])
    assert json.loads(capsys.readouterr().out)["groups"][0]["spread"] == pytest.approx(
        model.groups().spread[0]
    )
    assert "groups" in model.report()
    assert model.stability(4).stability[["g", "x"]].tolist() == [1, 1]


@pytest.mark.parametrize("options", [{}, {"random_effects": ["g:x"], "weights": "weight"}])
def test_sampled_dask_fit_matches_exact_fit(rng, options):
    table = draw_grouped_table(500, 12, 1)
    table = table.assign(weight=rng.uniform(1, 2, len(table)))
    exact = rankgam.fit(table, "y", **options)
    sampled = fit_with_threshold(dd.from_pandas(table, npartitions=2), options, 3000)
    assert sampled.structure == exact.structure
    assert sampled.coefficients().iloc[:, :2].to_numpy() == pytest.approx(
        exact.coefficients().iloc[:, :2].to_numpy(), rel=0.08
    )
    assert sampled.predict(table) == pytest.approx(exact.predict(table), abs=0.1)
