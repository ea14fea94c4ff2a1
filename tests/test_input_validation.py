"""Invalid tables, options and method arguments raise an `InputError` that names the cause."""

import numpy as np
import pandas as pd
import pytest

import rankgam
from rankgam import InputError, limits


@pytest.mark.parametrize(
    ("modify_table", "message"),
    [
        (lambda df: df.assign(line=df.line.mask(df.index == 4, np.inf)), "'line' has inf in row 4"),
        (lambda df: df.assign(y=df.y.mask(df.index == 4, -1e200)), "'y' has -1e\\+200 in row 4"),
        (lambda df: df.iloc[:0], "no rows"),
        (lambda df: df.iloc[:2], "2 usable rows"),
        (lambda df: df[["y"]], "no covariate"),
        (lambda df: df.assign(y=3), "constant"),
        (lambda df: df.assign(y=df.y > 0), "only two values"),
        (lambda df: df.assign(y=df.group), "holds text"),
        (
            lambda df: df.assign(line=df.line.astype(object).mask(df.index == 9, "oops")),
            "row 9 has 'oops'",
        ),
        (lambda df: df.assign(y=df.y.mask(df.index > 50)), "'y' has 249 missing"),
        (lambda df: df.rename(columns={"y": "Y"}), "Did you mean 'Y'"),
    ],
)
def test_fit_rejects_invalid_table(table, modify_table, message):
    with pytest.raises(InputError, match=message):
        rankgam.fit(modify_table(table), "y")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "line"}, "negative value"),
        ({"weights": np.zeros(300)}, "All weights are zero"),
        ({"weights": [1, 2]}, "300 rows"),
        ({"weights": np.full(300, 1e-3), "weight_type": "frequency"}, "amount to 0.3 rows"),
        ({"cluster": np.arange(300) % 2}, "2 clusters"),
        ({"cluster": "group", "covariance": "iid"}, "ignore the clusters"),
        ({"linear": ["lime"]}, "Did you mean 'line'"),
        ({"linear": ["line"], "nonlinear": ["line"]}, "both linear and nonlinear"),
        ({"linear": ["line"], "exclude": ["line"]}, "not a covariate"),
        ({"nonlinear": ["group"]}, "is a factor"),
        ({"exclude": ["y"]}, "is the response"),
        ({"loss": "huber"}, "Choose one of"),
        ({"lambdas": (1, 1), "min_effect": 1}, "is not supported by"),
        ({"method": "scad", "lambdas": (1, -1)}, "second lambda"),
        ({"method": "scad", "lambdas": (0, 0), "n_knots": 100}, "as many parameters"),
        ({"n_knots": limits.MAX_KNOTS + 1}, "from 0 to 100"),
        ({"min_effect": np.nan}, "min_effect"),
        ({"n_jobs": "all"}, "n_jobs"),
    ],
)
def test_fit_rejects_invalid_options(table, options, message):
    with pytest.raises(InputError, match=message):
        rankgam.fit(table, "y", **options)


def test_fit_rejects_factor_above_level_limit():
    codes = np.arange(limits.MAX_LEVELS + 1)
    with pytest.raises(InputError, match="'code' has 200,001 levels"):
        rankgam.fit({"code": codes, "y": codes % 7}, "y", categorical=["code"])


def test_fit_rejects_more_forced_parameters_than_rows(rng):
    table = pd.DataFrame(rng.random((6, 7)), columns=list("abcdefy"))
    with pytest.raises(InputError, match="7 parameters"):
        rankgam.fit(table, "y", linear=list("abcdef"))


@pytest.mark.parametrize(
    ("call_method", "message"),
    [
        (lambda model, df: model.predict(df.drop(columns="year")), "no column 'year'"),
        (
            lambda model, df: model.predict(pd.concat([df, df.year], axis=1)),
            "2 columns named 'year'",
        ),
        (
            lambda model, df: model.predict(df.assign(origin="Martian")),
            "'origin' has the level 'Martian'",
        ),
        (lambda model, df: model.predict(df, center="mode"), "center"),
        (lambda model, df: model.predict_interval(df, 90), "between 0 and 1"),
        (lambda model, df: model.effect("wieght"), "Did you mean 'weight'"),
        (lambda model, df: model.effect("origin", slope=True), "no slope"),
        (lambda model, df: model.contrast("weight", 2000, None), "missing"),
    ],
)
def test_model_methods_reject_invalid_arguments(cars_model, cars, call_method, message):
    with pytest.raises(InputError, match=message):
        call_method(cars_model, cars)
