"""Exported equations (SQL, text and spreadsheet), compared with `predict`."""

import csv
import io
import sqlite3
from contextlib import closing

import numpy as np
import pandas as pd
import pytest

import rankgam
from rankgam.cli import main

SQL_INJECTION_NAME = 'a"; DROP TABLE t; --'
ROW_COUNT = 900


@pytest.fixture(scope="module")
def rows():
    rng = np.random.default_rng(3)
    frame = pd.DataFrame(rng.uniform(1, 3, (ROW_COUNT, 3)), columns=["x", "z", SQL_INJECTION_NAME])
    frame["g"] = rng.choice(["O'Hara", "=1+1", 'b"*', None], ROW_COUNT)
    frame["flag"], frame["id"] = rng.random(ROW_COUNT) < 0.5, rng.integers(0, 40, ROW_COUNT)
    frame["hour"] = rng.uniform(0, 24, ROW_COUNT)
    frame["when"] = pd.Timestamp("2019-01-01") + pd.to_timedelta(
        rng.integers(0, 30_000, ROW_COUNT), "h"
    )
    frame["clock"] = frame.when.dt.strftime("%H:%M")
    return frame.assign(
        e=0.2 * rng.standard_normal(ROW_COUNT), effect=rng.standard_normal(40)[frame.id]
    )


def compute_factor_effect(frame):
    """Return the effect of the factor `g`, which is 0.3 for a missing value."""
    return frame.g.map({"O'Hara": 1, "=1+1": -1}).fillna(0.3 * frame.g.isna())


def compute_seasonal_effect(frame):
    """Return the sum of the annual, daily and weekend effects of the column `when`."""
    phases = frame.when.dt.day_of_year / 365, frame.when.dt.hour / 24
    return sum(np.sin(2 * np.pi * phase) for phase in phases) + (frame.when.dt.day_of_week > 4)


# Each case is (signal function, covariates, formula or options of `fit`).
CASES = {
    "linear and smooth": (
        lambda df: np.sin(3 * df.x) + df[SQL_INJECTION_NAME],
        ["x", SQL_INJECTION_NAME],
        {},
    ),
    "factors": (lambda df: compute_factor_effect(df) + df.flag, ["g", "flag"], {}),
    "transforms": (lambda df: np.log(df.x) + df.z**2, ["x", "z"], "y ~ log10(x) + sqrt(z)"),
    "cyclic": (lambda df: np.cos(df.hour * np.pi / 12), ["hour"], {"cyclic": {"hour": 24}}),
    "time of day": (lambda df: np.cos(df.when.dt.hour * np.pi / 12), ["clock"], {}),
    "date": (lambda df: compute_seasonal_effect(df) + df.when.dt.year, ["when"], {}),
    "monotone": (lambda df: (df.x > 2) * df.z, ["x", "z"], {"increasing": ["x"]}),
    "tensor product": (lambda df: np.sin(2 * df.x) * np.cos(2 * df.z), ["x", "z"], {}),
    "smooth by factor": (lambda df: np.sin(3 * df.x) * compute_factor_effect(df), ["x", "g"], {}),
    "factor by factor": (lambda df: compute_factor_effect(df) * df.flag, ["g", "flag"], {}),
    "random effects": (
        lambda df: df.effect * df.x + df.z,
        ["x", "z", "id"],
        "y ~ x + z + re(id) + re(id):x",
    ),
    "log": (lambda df: np.exp(df.x + df.e), ["x"], {"link": "log"}),
    "sqrt": (lambda df: 3 * df.x**2, ["x"], {"link": "sqrt"}),
    "quantile": (lambda df: df.x * (1 + 3 * df.e), ["x"], {"quantile": 0.9}),
    "censoring": (lambda df: (3 * df.x + df.e).clip(4, 8) - df.e, ["x"], {}),
}


def fit_case(rows, case):
    """Return the model fitted to `CASES[case]` and its training table."""
    signal, columns, options = CASES[case]
    table = rows[columns].assign(y=(signal(rows) + rows.e).round(9))
    if isinstance(options, str):
        return rankgam.fit(table, options), table
    return rankgam.fit(table, "y", **options), table


def predict_in_sqlite(model, table):
    """Evaluate the SQL equation of `model` on `table` in an in-memory SQLite database."""
    with closing(sqlite3.connect(":memory:")) as connection:
        table.to_sql("t", connection, index=False)
        records = connection.execute(f"SELECT {model.equation('sql')} FROM t").fetchall()
    return np.array(records, float)[:, 0]


@pytest.mark.filterwarnings("ignore::rankgam.ExtrapolationWarning")
@pytest.mark.parametrize("case", CASES)
def test_sql_equation_matches_predict(rows, case):
    model, table = fit_case(rows, case)
    assert "zero" not in model.structure.values()
    float_columns = table.select_dtypes(float).columns
    extrapolated = table.assign(**{name: table[name] ** 2 / 2 for name in float_columns})
    new_rows = pd.concat(
        [table, extrapolated.assign(id=extrapolated.get("id", 0) + 20)[table.columns]]
    )
    assert predict_in_sqlite(model, new_rows) == pytest.approx(
        model.predict(new_rows), rel=1e-6, abs=1e-6
    )
    assert all(model.equation(export_format) for export_format in ("text", "spreadsheet"))


def test_sql_is_null_for_missing_value_or_unseen_level(rows):
    model, table = fit_case(rows, "smooth by factor")
    new_rows = table[:2].assign(x=[np.nan, 2], g=["O'Hara", "new"])
    assert np.isnan(predict_in_sqlite(model, new_rows)).all()


def test_linear_term_exports_as_centred_slope():
    x = np.arange(50.0)
    text = rankgam.fit({"x": x, "y": 7 + 2 * x}, "y", bounds=False).equation()
    assert text == "y = 56 + 2 * (x - 24.5)"


def test_spreadsheet_export_escapes_names_and_levels(rows):
    table = fit_case(rows, "factors")[1].rename(columns={"g": "=cmd()"})
    header, cells = csv.reader(io.StringIO(rankgam.fit(table, "y").equation("spreadsheet")))
    assert (header[0], header[-1], cells[:2]) == ("'=cmd()", "prediction", ["", ""])
    assert all(cell.startswith("=") for cell in cells[2:])
    assert '"=1+1"' in cells[2]
    assert '"b""*"' in cells[2]


def test_export_command_prints_equation_and_unknown_format_is_rejected(cars_model, tmp_path, capfd):
    cars_model.save(model_path := tmp_path / "m.json")
    assert main(["export", str(model_path), "--format", "sql"]) == 0
    assert capfd.readouterr().out == cars_model.equation("sql") + "\n"
    with pytest.raises(rankgam.InputError, match="sql"):
        cars_model.equation("latex")
