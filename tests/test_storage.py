"""Model serialisation: round trips, backward compatibility, privacy and corrupt files."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from snapshots import build_snapshot

import rankgam
from rankgam import storage

VERSION_1_PATH = Path(__file__).parent / "fixtures" / "model_v1.json"


def iterate_output_tables(model, rows):
    """Yield every output table of `model`, evaluated on `rows` where it takes data."""
    yield from (model.terms(), model.coefficients(), model.path(), model.runners_up())
    yield from (model.predict_interval(rows), model.contributions(rows), model.diagnostics(rows))
    yield pd.DataFrame({"mean": model.predict(rows, "mean"), "error": model.predict_se(rows)})
    yield from (model.effect(name, simultaneous=True) for name in model.structure)


@pytest.mark.parametrize("serializer", ["json", "pickle"])
def test_round_trip_preserves_output_tables(cars_model, cars, tmp_path, serializer):
    cars_model.save(tmp_path / "m.json")
    loaded = (
        rankgam.load(tmp_path / "m.json")
        if serializer == "json"
        else pickle.loads(pickle.dumps(cars_model))
    )
    for expected, actual in zip(
        iterate_output_tables(cars_model, cars), iterate_output_tables(loaded, cars), strict=True
    ):
        pd.testing.assert_frame_equal(expected, actual, rtol=1e-12)
    assert loaded.summary() == cars_model.summary()
    with pytest.raises(rankgam.InputError, match="data="):
        loaded.diagnostics()
    pd.testing.assert_frame_equal(loaded.stability(3, data=cars), cars_model.stability(3))


def test_training_rows_and_index_labels_are_not_saved(table, tmp_path):
    table.index = [f"patient {i}" for i in table.index]
    table.loc["patient 7", "line"] = 60
    model = rankgam.fit(table.assign(name=table.index), "y")
    model.save(tmp_path / "m.json")
    text = (tmp_path / "m.json").read_text()
    assert "patient" not in text
    assert b"patient" not in pickle.dumps(model)
    assert not any(repr(value) in text for value in table.y)


def test_version_1_file_loads_with_all_outputs(cars):
    model = rankgam.load(VERSION_1_PATH)
    expected = json.loads(VERSION_1_PATH.with_name("model_v1_expected.json").read_text())
    assert model.structure == expected["structure"]
    np.testing.assert_allclose(
        model.predict_interval(cars[::100]), expected["intervals"], rtol=1e-10
    )
    np.testing.assert_allclose(model.coefficients(), expected["coefficients"], rtol=1e-8)
    assert all(len(output) for output in iterate_output_tables(model, cars))


@pytest.mark.parametrize(
    ("version", "name"),
    [(1, name) for name in ("dates", "transforms", "clusters", "spread", "scad", "awkward")]
    + [(2, name) for name in ("pairs", "groups", "series", "shapes", "link", "quantile")],
)
@pytest.mark.filterwarnings("ignore::rankgam.ExtrapolationWarning")
def test_released_model_files_match_snapshots(version, name, tmp_path):
    directory = VERSION_1_PATH.with_name(f"format{version}")
    model, rows = rankgam.load(directory / f"{name}.json"), pd.read_csv(directory / "rows.csv")
    model.save(tmp_path / "again.json")
    for loaded in (model, rankgam.load(tmp_path / "again.json")):
        snapshot = build_snapshot(loaded, rows)
        for table_name, table in json.loads((directory / "answers.json").read_text())[name].items():
            expected = pd.DataFrame(table)
            pd.testing.assert_frame_equal(
                pd.DataFrame(snapshot[table_name])[expected.columns],
                expected,
                rtol=1e-8,
                obj=table_name,
            )


def test_current_format_retains_format_1_keys_and_tags_term_kinds(cars_model, tmp_path):
    def collect_key_paths(node):
        """Return the key paths in the JSON container `node`. List items have an empty key."""
        items = node.items() if isinstance(node, dict) else (("", item) for item in node)
        return {
            f"{key}/{suffix}"
            for key, child in items
            for suffix in [
                "",
                *(collect_key_paths(child) if isinstance(child, dict | list) else []),
            ]
        }

    cars_model.save(tmp_path / "m.json")
    version_1, current = (
        json.loads(path.read_text()) for path in (VERSION_1_PATH, tmp_path / "m.json")
    )
    assert current["version"] == 3
    assert {
        key for key in collect_key_paths(version_1) if not key.endswith("//")
    } <= collect_key_paths(current)
    kinds = {effect["part"]["term"]["kind"] for effect in current["model"]["effects"]}
    assert kinds == {"spline", "factor"}


def test_prediction_does_not_import_numba_or_sklearn():
    script = (
        "import sys, rankgam; model = rankgam.load(sys.argv[1]); model.summary()\n"
        "model.predict_interval(sys.argv[2]); assert not {'numba', 'sklearn'} & set(sys.modules)"
    )
    examples = VERSION_1_PATH.parents[2] / "examples"
    assert (
        subprocess.run(
            [sys.executable, "-c", script, VERSION_1_PATH, examples / "auto_mpg.csv"]
        ).returncode
        == 0
    )


def test_newer_format_version_raises_upgrade_error(tmp_path):
    (tmp_path / "m.json").write_text(
        json.dumps(json.loads(VERSION_1_PATH.read_text()) | {"version": 4})
    )
    with pytest.raises(rankgam.InputError, match=r"newer.*Upgrade"):
        rankgam.load(tmp_path / "m.json")


def test_reindented_file_loads(tmp_path):
    (tmp_path / "m.json").write_text(json.dumps(json.loads(VERSION_1_PATH.read_text()), indent=2))
    assert rankgam.load(tmp_path / "m.json").structure == rankgam.load(VERSION_1_PATH).structure


def test_file_above_size_limit_is_rejected(tmp_path):
    with (tmp_path / "m.json").open("wb") as file:
        file.truncate(storage.MAX_MODEL_BYTES + 1)
    with pytest.raises(rankgam.InputError, match="limit"):
        rankgam.load(tmp_path / "m.json")


@given(
    st.floats(0, 1),
    st.integers(0, 10**5),
    st.binary(max_size=3) | st.sampled_from([b"7", b"null", b"[" * 9000]),
)
def test_corrupt_file_is_rejected_or_loads_unchanged(
    tmp_path_factory, position, length, replacement
):
    content, path = VERSION_1_PATH.read_bytes(), tmp_path_factory.getbasetemp() / "damaged.json"
    start = int(position**4 * len(content))
    path.write_bytes(
        content[:start] + replacement + content[start + length % 5 * (length % 7) ** 6 :]
    )
    try:
        model = rankgam.load(path)
    except rankgam.InputError:
        return
    pd.testing.assert_frame_equal(model.coefficients(), rankgam.load(VERSION_1_PATH).coefficients())


def test_failed_write_preserves_existing_file(cars_model, tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    (tmp_path / "m.json").write_text("old")
    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(rankgam.InputError, match="No space left"):
        cars_model.save(tmp_path / "m.json")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("m.json", "old")]


@pytest.mark.parametrize(
    ("address_count", "options"),
    [(15, {}), (60, {}), (400, {}), (400, {"categorical": ["email"]}), (15, {"method": "scad"})],
)
def test_identifiers_without_effect_are_not_saved(rng, tmp_path, address_count, options):
    codes = rng.permutation(1200) % address_count
    x, noise = rng.standard_normal((2, 1200))
    table = pd.DataFrame({"x": x, "email": [f"user{k}@example.org" for k in codes], "y": x + noise})
    model = rankgam.fit(table, "y", **options)
    assert model.structure == {"x": "linear", "email": "zero"}
    assert len(model.effect("email")) == address_count
    model.save(path := tmp_path / "model.json")
    assert "example.org" not in path.read_text()
    assert b"example.org" not in pickle.dumps(model)
    loaded = rankgam.load(path)
    assert loaded.summary() == model.summary()
    assert "email" in loaded.report(data=table)
    pd.testing.assert_frame_equal(loaded.predict_interval(table), model.predict_interval(table))
    with pytest.raises(rankgam.InputError, match="omits its levels"):
        loaded.effect("email")
