"""Tables with more than `MAX_EXACT_ROWS` rows, in memory and on a Dask cluster."""

import json
import os
import signal
import tracemalloc

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from designs import DESIGNS, draw_table
from distributed import Client, LocalCluster
from distributed.system import MEMORY_LIMIT

import rankgam
from rankgam.cli import main
from rankgam.design.rows import dask_runner

ROW_COUNT = 40_000


@pytest.fixture(scope="module")
def large_table():
    frame = draw_table("B", ROW_COUNT)[["x1", "x2", "x3", "x4", "y"]]
    frame["site"] = np.where(
        np.arange(ROW_COUNT) < 30, "rare", np.array(["north", "south"])[np.arange(ROW_COUNT) % 2]
    )
    frame["y"] += frame.site.map({"rare": 3, "north": 0, "south": 1})
    frame.loc[100:150, "x1"] = np.nan
    frame.loc[5000, "x1"] = 80
    return frame


@pytest.fixture(scope="module")
def local_model(large_table):
    return rankgam.fit(large_table, "y")


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        Client(cluster) as client,
    ):
        yield client


def compute_prediction_distance(model, other, rows):
    """Return the root mean square difference of predictions, in standard errors of `model`."""
    rows = rows.dropna().query("x1 < 2")
    return np.sqrt(
        np.mean(((model.predict(rows) - other.predict(rows)) / model.predict_se(rows)) ** 2)
    )


def test_sampled_fit_approximates_exact_fit(large_table, local_model, monkeypatch):
    monkeypatch.setattr("rankgam.design.rows.sampling.MAX_EXACT_ROWS", ROW_COUNT)
    exact = rankgam.fit(large_table, "y")
    assert (
        local_model.structure
        == exact.structure
        == {"x1": "linear", "x2": "nonlinear", "x3": "nonlinear", "x4": "zero", "site": "factor"}
    )
    assert local_model.facts.set_aside == exact.facts.set_aside == ((5000, "x1"),)
    sampled_coefficients, exact_coefficients = local_model.coefficients(), exact.coefficients()
    assert (
        (sampled_coefficients.estimate - exact_coefficients.estimate).abs()
        / exact_coefficients.std_error
    ).max() < 0.05
    frequent_terms = ["x1", "site[south]"]
    np.testing.assert_allclose(
        sampled_coefficients.std_error[frequent_terms],
        exact_coefficients.std_error[frequent_terms],
        rtol=0.03,
    )
    assert sampled_coefficients.std_error["site[rare]"] == pytest.approx(
        exact_coefficients.std_error["site[rare]"], rel=0.05
    )
    assert compute_prediction_distance(exact, local_model, large_table) < 0.15


@pytest.mark.filterwarnings("ignore::rankgam.ExtrapolationWarning")
def test_thread_count_does_not_change_predictions(large_table, local_model):
    serial_model = rankgam.fit(large_table, "y", n_jobs=1)
    np.testing.assert_array_equal(
        serial_model.predict(large_table), local_model.predict(large_table)
    )


def test_skewed_design_is_recovered_from_large_table():
    table = draw_table("awkward", 200_000)
    model = rankgam.fit(table, "y")
    assert model.converged
    assert model.structure == DESIGNS["awkward"].get_true_labels(table.columns[:-1])


def test_clustered_weighted_standard_error_is_correct_on_large_table(rng):
    groups = np.arange(ROW_COUNT) // 10
    table = pd.DataFrame(
        {
            "x": rng.standard_normal(ROW_COUNT // 10)[groups],
            "w": rng.uniform(1, 3, ROW_COUNT),
            "id": groups,
        }
    )
    table["y"] = table.x + rng.standard_normal(ROW_COUNT // 10)[groups]
    table["y"] += 0.1 * rng.standard_normal(ROW_COUNT)
    slope = rankgam.fit(table, "y", cluster="id", weights="w").coefficients().loc["x"]
    assert slope.std_error == pytest.approx((ROW_COUNT / 10) ** -0.5, rel=0.15)


def test_peak_memory_is_below_table_size():
    table = draw_table("A", 600_000)
    rankgam.fit(table[:ROW_COUNT], "y")
    tracemalloc.start()
    rankgam.fit(table, "y", n_jobs=1)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < table.memory_usage().sum()


def test_progress_is_written_to_stderr(large_table, capsys):
    rankgam.fit(large_table, "y", progress=True)
    captured = capsys.readouterr()
    assert "Fitting, step" in captured.err
    assert not captured.out


@pytest.mark.parametrize("sort_column", [None, "x2", "y"])
def test_dask_fit_matches_in_memory_fit(client, large_table, local_model, sort_column):
    rows = large_table if sort_column is None else large_table.sort_values(sort_column)
    # Partition sizes are unequal and one is 0. Unsorted, the first two non-empty partitions
    # contain all rows of the rare level.
    boundaries = [0, 20, 20, 3000, 31_000, ROW_COUNT]
    frame = dd.from_map(lambda k: rows.iloc[boundaries[k] : boundaries[k + 1]], range(5))
    model = rankgam.fit(frame, "y")
    assert model.structure == local_model.structure
    assert (model.facts.rows_used, model.facts.rows_set_aside) == (local_model.facts.rows_used, 1)
    assert compute_prediction_distance(local_model, model, large_table) < 0.15


def test_small_dask_frame_is_fitted_exactly_and_predicted_lazily(client, cars, cars_model):
    frame = dd.from_pandas(cars, npartitions=3)
    model = rankgam.fit(frame, "mpg", force=["origin"], interactions=False)
    lazy_predictions = model.predict(frame)
    assert isinstance(lazy_predictions, dd.Series)
    np.testing.assert_allclose(lazy_predictions.compute(), cars_model.predict(cars))
    pd.testing.assert_frame_equal(
        model.predict_interval(frame).compute(), cars_model.predict_interval(cars)
    )
    assert len(model.diagnostics()) == len(cars)


def test_invalid_value_on_worker_raises_input_error(client, large_table):
    with pytest.raises(rankgam.InputError, match="'x2' has inf in row 7"):
        rankgam.fit(
            dd.from_pandas(
                large_table.assign(x2=large_table.x2.mask(large_table.index == 7, np.inf)),
                npartitions=2,
            ),
            "y",
        )


def test_cli_fits_parquet_directory_on_cluster(client, large_table, local_model, tmp_path, capsys):
    dd.from_pandas(large_table, npartitions=3).to_parquet(tmp_path)
    assert (
        main(["fit", str(tmp_path), "-r", "y", "--json", "--scheduler", client.scheduler.address])
        == 0
    )
    assert json.loads(capsys.readouterr().out)["structure"] == local_model.structure


@pytest.mark.filterwarnings("ignore::rankgam.ExtrapolationWarning")
def test_worker_failure_does_not_change_predictions(client, large_table, monkeypatch):
    frame = dd.from_pandas(large_table, npartitions=4)
    with client.as_current():
        expected = rankgam.fit(frame, "y")
        worker_pid = next(iter(client.run(os.getpid).values()))
        passes = []
        compute = dask_runner._compute

        def compute_and_kill(tasks):
            passes.append(futures := client.compute(tasks))
            if len(passes) == 6:
                os.kill(worker_pid, signal.SIGKILL)
            return compute(tasks) if len(passes) != 6 else client.gather(futures)

        monkeypatch.setattr(dask_runner, "_compute", compute_and_kill)
        model = rankgam.fit(frame, "y")
    assert len(passes) > 6
    np.testing.assert_array_equal(model.predict(large_table), expected.predict(large_table))


def test_subsample_is_independent_of_column_drawn_with_same_seed():
    rng = np.random.default_rng(0)
    x = rng.random(30_000)
    model = rankgam.fit({"x": x, "y": np.sin(6 * x) + rng.normal(0, 0.5, len(x))}, "y")
    assert np.std(model.predict({"x": x}) - np.sin(6 * x)) < 0.015


def test_memory_budget_handles_unknown_and_unlimited_cluster_memory():
    driver_budget = dask_runner.LOCAL_MEMORY_FRACTION * MEMORY_LIMIT
    settings = {
        "processes": False,
        "protocol": "tcp://",
        "dashboard_address": "127.0.0.1:0",
        "host": "127.0.0.1",
    }
    with (
        LocalCluster(n_workers=0, memory_limit=0, **settings) as cluster,
        Client(cluster, set_as_default=False) as client,
        client.as_current(),
    ):
        assert dask_runner._get_memory_budget() == driver_budget > 0
        cluster.scale(1)
        client.wait_for_workers(1)
        assert dask_runner._get_memory_budget() == np.inf
