"""Formula parsing and variable transforms."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import rankgam
from rankgam.data.formula import Variable, apply_transform, parse_formula
from rankgam.errors import InputError
from rankgam.limits import MAX_FORMULA_LENGTH

COLUMNS = ["year", "age", "wage", "race", "code", "x", "a b"]


def parse_covariate_names(text, columns=COLUMNS):
    return [variable.name for variable in parse_formula(text, columns).covariates]


def test_formula_with_every_main_effect_operator_is_parsed():
    text = "log(wage) ~ . + s(age) + lin(year) - race + C(code) + s(log(x)) + `a b`"
    formula = parse_formula(text, COLUMNS)
    assert formula.response == Variable("log(wage)", "wage", "log")
    assert parse_covariate_names(text) == ["year", "age", "code", "log(x)", "a b"]
    assert formula.linear == ("year",)
    assert formula.nonlinear == ("age", "log(x)")
    assert formula.categorical == ("code",)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("y", ["a", "b"]),
        ("log(y)", ["a", "b"]),
        ("y~b+a+b", ["a", "b"]),
        ("y ~ 1 + a", ["a"]),
        ("y ~ 1", []),
        ("y ~ -a + .", ["b"]),
        ("y ~ . - a + s(a)", ["a", "b"]),
        ("y ~ . + log(a)", ["log(a)", "b"]),
        ("y ~ log(a) +\n a", ["a", "log(a)"]),
    ],
)
def test_formula_expands_to_covariates(text, expected):
    assert parse_covariate_names(text, ["a", "y", "b"]) == expected


@pytest.mark.parametrize("name", ["Air.Flow", "Acid.Conc.", "class", "größe", "s", "log", "2020"])
def test_unquoted_names_are_parsed(name):
    assert parse_covariate_names(f"y ~ {name} + s({name})", ["y", name, "other"]) == [name]


@settings(derandomize=True, deadline=None, database=None)
@given(st.text() | st.text("`~ +.(a"))
def test_arbitrary_name_parses_as_response_and_in_backticks(name):
    columns = [name, "the_other"]
    assert parse_formula(name, columns).response == Variable(name, name)
    assert parse_covariate_names(f"the_other ~ s(`{name.replace('`', '``')}`)", columns) == [name]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("wgae", "Did you mean 'wage'"),
        ("wage ~ Age", "Did you mean 'age'"),
        ("wage ~ a b", "'a b' in backticks"),
        ("wage ~ age * year * race", "interaction is two"),
        ("wage ~ age/year", "interaction is two"),
        ("wage ~ age^2", "Powers"),
        ("wage ~ s(age, k=5)", "no options"),
        ("wage ~ factor(code)", r"C\(x\)"),
        ("wage ~ age | race", r"Write re\(g\)"),
        ("wage ~ age - 1", "intercept"),
        ("wage ~ exp(age)", "one of log, log2"),
        ("wage ~ log(age + 1)", "no arithmetic"),
        ("wage ~ C(log(age))", "no transform"),
        ("wage ~ . - s(age)", "After a minus"),
        ("wage ~ s(age) + lin(age)", "both s"),
        ("wage ~ log(wage)", "both sides"),
        ("wage ~ `age", "not closed"),
        ("wage ~ age ~ x", "one ~"),
        ("wage ~ age year", "Join terms"),
        ("~ age", "response on its left"),
        ("wage ~", "at its end"),
        pytest.param("wage ~ " + "log(" * 20_000, "A term is a column", id="deep"),
        pytest.param("wage ~ " + " " * MAX_FORMULA_LENGTH, "the limit is", id="long"),
    ],
)
def test_invalid_formulas_are_rejected(text, message):
    with pytest.raises(InputError, match=message):
        parse_formula(text, COLUMNS)


def test_transform_that_shadows_column_is_rejected():
    with pytest.raises(InputError, match="already has"):
        parse_formula("y ~ log(x)", ["y", "x", "log(x)"])


FORMULA_TOKENS = [*COLUMNS, *"~+-().`*,10 ", " + ", "s(", "lin(", "C(", "log("]


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(st.sampled_from(["", "wage ~ "]), st.lists(st.sampled_from(FORMULA_TOKENS), max_size=8))
def test_arbitrary_text_parses_or_raises_input_error(prefix, tokens):
    try:
        formula = parse_formula(prefix + "".join(tokens), COLUMNS)
    except InputError:
        return
    sources = {variable.source for variable in formula.covariates}
    assert sources <= set(COLUMNS) - {formula.response.source}


@pytest.mark.parametrize(
    ("transform", "value", "expected", "invalid_value"),
    [
        ("log", np.e, 1, 0),
        ("log2", 8, 3, -2),
        ("log10", 100, 2, 0),
        ("log1p", 0, 0, -1),
        ("sqrt", 0, 0, -0.5),
        ("abs", -2, 2, None),
        (None, -2, -2, None),
    ],
)
def test_transform_maps_values_and_checks_domain(transform, value, expected, invalid_value):
    variable = Variable(f"{transform}(x)", "x", transform)
    assert_allclose(apply_transform(variable, np.array([value, np.nan])), [expected, np.nan])
    if invalid_value is not None:
        with pytest.raises(InputError, match=f"column 'x' has {invalid_value}"):
            apply_transform(variable, np.array([1.0, invalid_value]))


def test_source_column_name_uses_untransformed_units(rng):
    gdp = np.exp(rng.uniform(5, 10, 300))
    model = rankgam.fit({"gdp": gdp, "y": 7 * np.log(gdp) + rng.random(300)}, "y ~ log(gdp)")
    assert model.contrast("gdp", 1000, 2000).estimate == pytest.approx(7 * np.log(2), rel=0.01)
    assert model.effect("gdp")["value"].max() == pytest.approx(gdp.max())
    with pytest.warns(rankgam.RankGAMWarning, match="gdp"):
        model.contrast("log(gdp)", 1000, 2000)
