"""The fitted model is independent of the Parquet writer, the table library and the reader."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal

import rankgam
from rankgam.cli import commands, main

COLUMN_GENERATORS = {
    "number": lambda rng, n: rng.standard_normal(n),
    "incomplete": lambda rng, n: np.where(rng.random(n) < 0.1, np.nan, rng.standard_normal(n)),
    "integer": lambda rng, n: rng.integers(0, 30, n),
    "text": lambda rng, n: rng.choice(["b", "a", "é"], n),
    "boolean": lambda rng, n: rng.random(n) < 0.5,
    "day": lambda rng, n: pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.permutation(n), "D"),
}


def write_part_files(frame, directory, file_count):
    """Split the rows of `frame` into `file_count` Parquet files in the new `directory`."""
    directory.mkdir()
    for k, rows in enumerate(np.array_split(np.arange(len(frame)), file_count)):
        frame.iloc[rows].to_parquet(directory / f"part.{k}.parquet")


WRITERS = {
    "pandas": lambda frame, path: frame.to_parquet(path),
    "pandas, multiple files": lambda frame, path: write_part_files(frame, path, 12),
    "pandas, partitioned": lambda frame, path: frame.to_parquet(path, partition_cols=["year"]),
    "polars": lambda frame, path: pl.from_pandas(frame).write_parquet(path),
    "polars, partitioned": lambda frame, path: pl.from_pandas(frame).write_parquet(
        path, partition_by="year"
    ),
    "dask": lambda frame, path: dd.from_pandas(frame, npartitions=11).to_parquet(path),
    "dask, partitioned": lambda frame, path: dd.from_pandas(frame, npartitions=2).to_parquet(
        path, partition_on=["year"]
    ),
}


def generate_table(kinds, seed, row_count=240):
    """Return a table with one covariate per entry of `kinds`, a sorted `year` and a response."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({kind: COLUMN_GENERATORS[kind](rng, row_count) for kind in kinds})
    frame["year"] = np.sort(rng.integers(2001, 2013, row_count))
    ranks = frame.rank(pct=True).fillna(0.5)
    return frame.assign(y=3 * ranks.sum(axis=1) + 0.3 * rng.standard_normal(row_count))


def fit_with_command(path, *flags, out_of_core):
    """Fit `path` with the command, in memory or `out_of_core`, and return the saved model."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(commands, "MAX_IN_MEMORY_VALUES", 0 if out_of_core else 10**9)
        model_path = path.parent / "model.json"
        assert main(["fit", str(path), "-r", "y", "--save", str(model_path), *flags]) == 0
    return rankgam.load(model_path)


def assert_same_model(expected, actual, rows):
    assert actual.structure == expected.structure
    assert actual.facts.rows_used == expected.facts.rows_used
    assert actual.predict(rows) == pytest.approx(expected.predict(rows), abs=1e-3)


@pytest.mark.parametrize("writer", WRITERS)
@settings(max_examples=3)
@given(
    st.lists(st.sampled_from(list(COLUMN_GENERATORS)), min_size=2, unique=True), st.integers(0, 99)
)
def test_all_data_sources_give_same_model(tmp_path_factory, writer, kinds, seed):
    frame, path = generate_table(kinds, seed), tmp_path_factory.mktemp("source") / "table.parquet"
    WRITERS[writer](frame, path)
    model = rankgam.fit(frame, "y")
    for data in path, pl.from_pandas(frame), dd.from_pandas(frame, npartitions=3):
        assert_same_model(model, rankgam.fit(data, "y"), frame)
    for out_of_core in False, True:
        assert_same_model(model, fit_with_command(path, out_of_core=out_of_core), frame)


def test_part_files_are_naturally_sorted_and_hidden_files_skipped(table, tmp_path):
    write_part_files(table, directory := tmp_path / "t", 12)
    write_part_files(table, directory / ".ipynb_checkpoints", 1)
    (directory / "_SUCCESS").touch()
    (directory / "part.3.parquet").rename(directory / "part.3")
    assert_frame_equal(rankgam.read_table(directory), table, check_dtype=False)


def test_parquet_schemas_are_unified(tmp_path):
    pd.DataFrame({"x": [1, 2]}).to_parquet(tmp_path / "a.parquet")
    pd.DataFrame({"x": [2.5], "g": ["u"]}).to_parquet(tmp_path / "b.parquet")
    loaded = rankgam.read_table(tmp_path)
    assert (loaded.x.tolist(), loaded.g.isna().tolist()) == ([1, 2, 2.5], [True, True, False])


@pytest.mark.parametrize("out_of_core", [False, True])
def test_command_handles_named_index_null_partition_key_and_date_order(
    table, tmp_path, out_of_core
):
    days = pd.to_datetime({"year": 2020, "month": table.index % 12 + 1, "day": table.index % 7 + 1})
    frame = table.assign(
        group=table.group.where(table.group != "a"), day=days.set_axis(table.index)
    )
    frame = frame.assign(y=frame.y + frame.day.dt.month).sort_values("group", kind="stable")
    stored_frame = frame.assign(day=frame.day.dt.strftime("%d/%m/%Y")).set_index("line")
    stored_frame.to_parquet(path := tmp_path / "t", partition_cols=["group"])
    command_model = fit_with_command(path, "--date-order", "dmy", out_of_core=out_of_core)
    assert_same_model(rankgam.fit(frame, "y"), command_model, frame)


def test_dask_infers_types_across_all_partitions(rng):
    days = pd.Series(pd.date_range("2020-01-01", periods=300))
    frame = pd.DataFrame({"day": days.dt.strftime("%d/%m/%Y"), "g": np.arange(300) // 20 % 7})
    frame["y"] = np.arange(300) / 50 + frame.g % 2 + 0.2 * rng.standard_normal(300)
    partitions = [frame[k : k + 10].astype({"g": "category"}) for k in range(0, 300, 10)]
    meta = dd.utils.clear_known_categories(partitions[0][:0])
    dask_frame = dd.from_map(lambda k: partitions[k], range(30), meta=meta, enforce_metadata=False)
    model = rankgam.fit(frame.astype({"g": "category"}), "y")
    assert model.structure["g"] == "factor"
    assert_same_model(model, rankgam.fit(dask_frame, "y"), frame.assign(day=days))
