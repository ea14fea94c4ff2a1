"""The command-line interface: output, exit codes, signals and paths."""

import io
import json
import os
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from conftest import EXAMPLES

import rankgam
from rankgam.cli import main

CARS_PATH = str(EXAMPLES / "auto_mpg.csv")
COMMAND = [sys.executable, "-m", "rankgam"]


@pytest.fixture
def run_cli(capsys):
    """Return a function that runs the command and returns its exit code, stdout and stderr."""

    def run_main(*arguments):
        exit_code = main([str(argument) for argument in arguments])
        return exit_code, *capsys.readouterr()

    return run_main


@pytest.fixture
def model_path(cars_model, tmp_path):
    cars_model.save(tmp_path / "model.json")
    return tmp_path / "model.json"


def test_fit_prints_summary_and_writes_model_and_report(run_cli, tmp_path, cars_model):
    model_path, report_path = tmp_path / "m.json", tmp_path / "r.html"
    exit_code, stdout, _ = run_cli(
        "fit",
        CARS_PATH,
        "-r",
        "mpg",
        "--force",
        "origin",
        "--no-interactions",
        "--save",
        model_path,
        "--report",
        report_path,
    )
    assert (exit_code, stdout) == (0, cars_model.summary() + "\n")
    assert run_cli("summary", model_path)[1] == stdout
    assert "<html" in report_path.read_text()


def test_flags_match_fit_options(run_cli, cars):
    flags = [
        "--linear",
        "year,weight",
        "--exclude",
        "origin",
        "cylinders",
        "--method",
        "scad",
        "--lambdas",
        "0.1,0.01",
        "--n-knots",
        3,
    ]
    document = json.loads(run_cli("fit", CARS_PATH, "-r", "mpg", "--json", *flags)[1])
    options = {
        "linear": ["year", "weight"],
        "exclude": ["origin", "cylinders"],
        "lambdas": (0.1, 0.01),
        "n_knots": 3,
    }
    model = rankgam.fit(cars, "mpg", method="scad", **options)
    assert document["structure"] == model.structure
    assert document["coefficients"]["year"]["estimate"] == model.coefficients().estimate["year"]


def test_semicolon_cp1252_csv_matches_standard_csv(run_cli, cars, tmp_path):
    text = "Verbrauch für 1983;;;;;;;\n\n" + cars.to_csv(sep=";", decimal=",", index=False)
    (tmp_path / "cars.CSV").write_bytes(text.encode("cp1252"))
    assert (
        run_cli("fit", tmp_path / "cars.CSV", "-r", "mpg")[1]
        == run_cli("fit", CARS_PATH, "-r", "mpg")[1]
    )


@pytest.mark.parametrize("interval_flags", [[], ["--interval", 0.8]])
def test_predict_preserves_row_alignment(
    run_cli, model_path, cars, cars_model, tmp_path, interval_flags
):
    new_rows = cars.assign(
        year=cars.year.mask(cars.index == 3), weight=cars.weight.mask(cars.index == 9, 9000)
    )
    new_rows.to_csv(tmp_path / "new.csv", index=False)
    exit_code, stdout, stderr = run_cli(
        "predict", model_path, tmp_path / "new.csv", *interval_flags
    )
    with pytest.warns(rankgam.ExtrapolationWarning):
        expected = cars_model.predict_interval(new_rows, 0.8)
    predictions = pd.read_csv(io.StringIO(stdout))
    assert (exit_code, predictions.shape[1], stderr.count("1 of 392 rows")) == (
        0,
        3 if interval_flags else 1,
        1,
    )
    np.testing.assert_allclose(predictions, expected[predictions.columns])


def test_keep_columns_are_escaped_against_formula_injection(run_cli, model_path, cars, tmp_path):
    cars[:4].assign(**{"=1+1": ["=2+2", "@x", "-5", "007"]}).to_csv(
        tmp_path / "new.csv", index=False
    )
    assert (
        run_cli(
            "predict",
            model_path,
            tmp_path / "new.csv",
            "--keep",
            "=1+1",
            "-o",
            tmp_path / "out.csv",
        )[0]
        == 0
    )
    assert pd.read_csv(tmp_path / "out.csv", dtype=str)["'=1+1"].tolist() == [
        "'=2+2",
        "'@x",
        "-5",
        "007",
    ]


def test_failed_predict_preserves_existing_output(run_cli, model_path, cars, tmp_path):
    cars.assign(origin="Martian").to_csv(tmp_path / "new.csv", index=False)
    (tmp_path / "out.csv").write_text("old")
    assert run_cli("predict", model_path, tmp_path / "new.csv", "-o", tmp_path / "out.csv")[0] == 2
    assert (tmp_path / "out.csv").read_text() == "old"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fit", CARS_PATH, "-r", "MPG"], "Did you mean 'mpg'"),
        (["fit", "absent.csv", "-r", "mpg"], "Cannot open"),
        (["fit", CARS_PATH, "-r", "mpg", "--save", CARS_PATH], "would replace"),
        (["fit", CARS_PATH, "-r", "mpg", "--report", "absent/r.html"], "directory does not exist"),
        (["fit", CARS_PATH, "-r", "mpg", "--method", "scad", "--lambdas", "a"], "Give numbers"),
        (["fit", EXAMPLES, "-r", "mpg"], "Parquet"),
        (["summary", CARS_PATH], "not a rankgam model"),
        (["predict", "absent.json", CARS_PATH], "Cannot read the model"),
    ],
)
def test_invalid_input_exits_2_with_one_line_error(run_cli, arguments, message):
    exit_code, stdout, stderr = run_cli(*arguments)
    assert (exit_code, stdout, stderr.count("\n")) == (2, "", 1)
    assert message in stderr


def test_help_does_not_import_numpy():
    process = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], "--help"], capture_output=True, text=True
    )
    assert "rankgam fit cars.csv" in process.stdout
    assert "numpy" not in process.stderr
    assert rankgam.__version__ in subprocess.check_output([*COMMAND, "--version"], text=True)


def test_broken_pipe_exits_141_without_error_message(model_path):
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    process = subprocess.run(
        [*COMMAND, "predict", model_path, CARS_PATH], stdout=write_fd, stderr=subprocess.PIPE
    )
    os.close(write_fd)
    assert (process.returncode, process.stderr) == (141, b"")


def test_cold_cache_reports_compilation_and_sigint_exits_130(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}

    def restore_sigint_handler():
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a background job inherits SIG_IGN

    with subprocess.Popen(
        [*COMMAND, "fit", CARS_PATH, "-r", "mpg"],
        env=environment,
        stderr=subprocess.PIPE,
        preexec_fn=restore_sigint_handler,
    ) as process:
        assert b"compiling" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert process.stderr.read() == b"rankgam: interrupted\n"
    assert process.returncode == 130


def test_output_to_stdout_appends_to_redirected_file(model_path, tmp_path):
    log_path = tmp_path / "log"
    log_path.write_text("earlier\n")
    for output_name in "/dev/stdout", "-":
        with log_path.open("a") as file:
            command = [*COMMAND, "predict", model_path, CARS_PATH, "--output", output_name]
            subprocess.run(command, stdout=file, check=True, cwd=tmp_path)
    lines = log_path.read_text().splitlines()
    assert (lines[0], lines.count("prediction")) == ("earlier", 2)
    assert not (tmp_path / "-").exists()


def test_tilde_expands_to_home_directory(cars_model, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    cars_model.save("~/m.json")
    assert (tmp_path / "m.json").exists()
    assert rankgam.load("~/m.json").structure == cars_model.structure


def test_null_character_in_path_is_rejected(cars_model):
    for function in cars_model.save, rankgam.load, rankgam.read_table:
        with pytest.raises(rankgam.InputError, match="null character"):
            function("a\0.csv")
