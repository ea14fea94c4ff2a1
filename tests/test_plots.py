"""`Model.plot`: plotted data, axis limits, sampling and figure lifetime."""

import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib import dates, pyplot
from matplotlib.figure import Figure

import rankgam
from rankgam.presentation.sample import MAX_PLOTTED_ROWS, sample_diagnostics

ROW_COUNT = 400
INVALID_MATHTEXT = r"$x_1\oops$"  # rendering raises if this is parsed as mathtext

matplotlib.use("agg")


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(3)
    x, days, shops = (
        rng.random(ROW_COUNT),
        rng.integers(0, 1000, ROW_COUNT),
        rng.integers(0, 30, ROW_COUNT),
    )
    y = 6 * x + 4 * np.sin(days / 160) + shops / 10 + 0.2 * rng.standard_normal(ROW_COUNT)
    y[0], x[1] = 1e12, 900
    columns = {
        INVALID_MATHTEXT: x,
        "day": pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D"),
        "shop": [f"{INVALID_MATHTEXT}{shop}" for shop in shops],
        "null": rng.random(ROW_COUNT),
        "constant": 1.0,
        "y": y,
    }
    return pd.DataFrame(columns, index=np.arange(ROW_COUNT) // 2)  # duplicate index labels


@pytest.fixture(scope="module")
def model(table):
    return rankgam.fit(table, "y")


def render_figure(figure):
    """Render `figure` to a buffer, which raises any drawing error, and return it."""
    figure.savefig(io.BytesIO(), dpi=30)
    return figure


def test_default_plot_shows_largest_effects(model):
    titles = [axes.get_title("left").rstrip("*") for axes in render_figure(model.plot()).axes]
    assert titles == ["day: nonlinear", f"{INVALID_MATHTEXT}: linear", "shop: factor"]


@pytest.mark.filterwarnings("ignore::rankgam.ExtrapolationWarning")
def test_effect_plot_matches_effect_table_and_partial_residuals(model, table):
    (axes,) = model.plot(names=INVALID_MATHTEXT).axes
    expected = model.effect(INVALID_MATHTEXT)[["value", "effect"]]
    np.testing.assert_allclose(axes.lines[-1].get_xydata(), expected)
    partial_residuals = model.effect(INVALID_MATHTEXT, table[INVALID_MATHTEXT])["effect"].to_numpy()
    partial_residuals = partial_residuals + model.diagnostics()["residual"].to_numpy()
    residual_by_value = dict(zip(table[INVALID_MATHTEXT], partial_residuals, strict=True))
    x, y = axes.collections[0].get_offsets().T
    assert len(x) > 0.95 * ROW_COUNT
    np.testing.assert_allclose(y, [residual_by_value[value] for value in x], atol=1e-9)


def test_outliers_do_not_determine_axis_limits(model):
    (axes,) = model.plot(names=[INVALID_MATHTEXT]).axes
    assert np.ptp(axes.get_xlim()) < 1.2
    assert np.ptp(axes.get_ylim()) < 10
    for axes in render_figure(model.plot("residuals")).axes:
        assert np.ptp(axes.get_ylim()) < 40


def test_date_covariate_uses_date_axis(model, table):
    (axes,) = model.plot(names=["day"]).axes
    assert axes.lines[-1].get_xdata()[0] == dates.date2num(table["day"].min())
    assert "2021" in [label.get_text() for label in axes.get_xticklabels()]


def test_high_cardinality_factor_shows_highest_and_lowest_levels(model):
    (axes,) = model.plot(names=["shop"]).axes
    levels = model.effect("shop").sort_values("effect", ascending=False)["value"].tolist()
    assert [label.get_text() for label in axes.get_yticklabels()] == levels[:8] + levels[-8:]


def test_overview_bar_widths_equal_effect_sizes(model):
    (axes,) = render_figure(model.plot("overview")).axes
    names = [label.get_text() for label in axes.get_yticklabels()]
    assert names == ["day", INVALID_MATHTEXT, "shop", "null", "constant"]
    sizes = model.terms().loc[names, "effect_size"].tolist()
    assert [bar.get_width() for bar in axes.patches] == sizes


def test_path_plot_matches_path_table(model):
    (axes,) = render_figure(model.plot("path", [INVALID_MATHTEXT])).axes
    path = model.path()
    sizes = path.loc[path["covariate"] == INVALID_MATHTEXT, "effect_size"]
    np.testing.assert_allclose(axes.lines[0].get_ydata(), sizes)


@pytest.mark.parametrize("lambdas", [None, (0, 0)])
def test_scad_path_plot_marks_best_criterion(table, lambdas):
    model = rankgam.fit(table.iloc[2:], "y ~ day + null", method="scad", lambdas=lambdas)
    legend = render_figure(model.plot("path")).axes[0].get_legend()
    assert legend.get_texts()[-1].get_text() == "best criterion"


def test_plot_uses_supplied_axes(model):
    figure = Figure()
    axes = figure.subfigures(1, 2)[0].subplots(1, 2)
    assert model.plot(axes=axes) is figure
    assert all(panel.lines for panel in axes)
    assert pyplot.get_fignums() == []


def test_unpickled_model_requires_data_only_for_residuals(model, table):
    unpickled = pickle.loads(pickle.dumps(model))
    assert len(render_figure(unpickled.plot(names=["day", "shop", "null"])).axes) == 3
    with pytest.raises(rankgam.InputError, match="data="):
        unpickled.plot("residuals")
    assert len(unpickled.plot("residuals", data=table).axes) == 4


def test_null_model_renders_every_plot_kind(table):
    model = rankgam.fit(table, "y ~ null")
    assert model.plot().axes[0].texts[0].get_text() == "No column showed a clear effect."
    for kind in ("overview", "residuals", "path"):
        render_figure(model.plot(kind))


def test_large_table_is_subsampled(model, table):
    sample = sample_diagnostics(model, pd.concat([table] * 50))
    assert len(sample.diagnostics) == MAX_PLOTTED_ROWS
    assert not sample.is_full_table
    np.testing.assert_array_equal(sample.diagnostics["observed"], sample.frame["y"])


def test_sample_always_contains_excluded_rows(model):
    first_row = sample_diagnostics(model, None, 10).diagnostics.iloc[0]
    assert first_row["set_aside"]
    assert first_row["fitted"] > 1000


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"kind": "pie"}, "Choose one of"),
        ({"names": ["shoop"]}, "Did you mean 'shop'"),
        ({"names": ["constant"]}, "aliased"),
        ({"names": []}, "from 1 to"),
        ({"names": 7}, "no column '7'"),
        ({"kind": "residuals", "names": ["day"]}, "takes no names"),
        ({"axes": "left"}, "matplotlib Axes"),
        ({"kind": "residuals", "axes": Figure().subplots()}, "3 panels"),
    ],
)
def test_invalid_arguments_are_rejected_without_leaking_figures(model, arguments, message):
    with pytest.raises(rankgam.InputError, match=message):
        model.plot(**arguments)
    assert pyplot.get_fignums() == []


def test_notebook_display_unregisters_figure_from_pyplot(model):
    figure = model.plot("overview")
    assert pyplot.get_fignums() == [figure.number]
    figure._repr_html_()
    assert pyplot.get_fignums() == []


def test_worker_threads_do_not_register_pyplot_figures(model):
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda kind: render_figure(model.plot(kind)), ["overview"] * 2)
    assert first is not second
    assert pyplot.get_fignums() == []
