"""Time the same jobs alternately under release 0.1.0 and this code. Run through speed.py.

As a script, this file prints the seconds of one job under whichever rankgam it imports. Its
arguments are a key of `JOBS` and that job's arguments.
"""

import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import peers
from designs import DESIGNS, create_rng, draw_table

import rankgam

RELEASE_COMMIT = "62d7eed"
REPOSITORY = peers.BENCHMARKS_DIRECTORY.parent
DEMO_PATH = REPOSITORY / "examples" / "auto_mpg.csv"
PARTITION_COUNT = 100
PARTITION_ROWS = 500_000


def time_call(function):
    """Return the wall-clock seconds of one call of `function`."""
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def time_wide_fit(row_count_text):
    """Time a fit of 500 columns, of which 50 have a linear effect and 50 a smooth one."""
    rng = create_rng("dense", row_count_text)
    n = int(row_count_text)
    x = rng.random((n, 500))
    y = 2 * x[:, :50].sum(axis=1) + np.sin(2 * np.pi * x[:, 50:100]).sum(axis=1)
    table = pd.DataFrame(x).add_prefix("x").assign(y=y + rng.standard_t(3, n))
    return time_call(lambda: rankgam.fit(table, "y", n_jobs=1))


def time_real_fit(path, mode):
    """Time a fit of the file at `path`. `mode` is "additive" or "default"."""
    table = rankgam.read_table(path)
    has_interactions = hasattr(rankgam.Model, "interactions")  # release 0.1.0 has none
    options = {"interactions": False} if mode == "additive" and has_interactions else {}
    return time_call(lambda: rankgam.fit(table, table.columns[-1], n_jobs=1, **options))


def time_model_method(name):
    table = draw_table("A", 1_000_000, "t3")
    method = getattr(rankgam.fit(table, "y"), name)
    return min(time_call(lambda: method(table)) for _ in range(3))


def time_first_run():
    """Time the command on the demo table, with an empty kernel cache."""
    command = [sys.executable, "-m", "rankgam", "fit", DEMO_PATH, "-r", "mpg"]
    with tempfile.TemporaryDirectory() as cache_directory:
        environment = os.environ | {"NUMBA_CACHE_DIR": cache_directory}
        return time_call(
            lambda: subprocess.run(command, check=True, capture_output=True, env=environment)
        )


def time_cluster_fit(directory, memory_limit):
    """Time a fit of the Parquet files in `directory`, on two local Dask workers."""
    import dask.dataframe as dd
    from distributed import Client, LocalCluster

    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, memory_limit=memory_limit, **options) as cluster,
        Client(cluster),
    ):
        rankgam.fit(
            dd.from_pandas(draw_table("A", 40_000), npartitions=4), "y"
        )  # loads the kernels
        start = time.perf_counter()
        model = rankgam.fit(dd.read_parquet(directory), "y")
        assert model.structure == DESIGNS["A"].get_true_labels(list(model.structure))
        return time.perf_counter() - start


JOBS = {
    "wide": time_wide_fit,
    "real": time_real_fit,
    "method": time_model_method,
    "first_run": time_first_run,
    "cluster": time_cluster_fit,
}


def extract_release():
    """Return the source directory of the release, extracting it from Git on first use."""
    directory = peers.CACHE_DIRECTORY / "release"
    if not directory.exists():
        directory.mkdir(parents=True)
        archive = subprocess.check_output(["git", "archive", RELEASE_COMMIT, "src"], cwd=REPOSITORY)
        subprocess.run(["tar", "-x", "-C", directory], input=archive, check=True)
    return directory / "src"


def compare_job(title, *arguments, repeats=1):
    """Return a table row with both versions' median times for this script with `arguments`."""
    command = [sys.executable, __file__, *map(str, arguments)]
    environments = [
        peers.SINGLE_THREAD_ENVIRONMENT | {"PYTHONPATH": str(extract_release())},
        peers.SINGLE_THREAD_ENVIRONMENT,
    ]
    times = [
        [float(subprocess.check_output(command, env=environment)) for environment in environments]
        for _ in range(repeats)
    ]
    old, new = np.median(times, axis=0)
    return {
        "Job": title,
        "0.1.0": f"{old:.3g} s",
        "Current": f"{new:.3g} s",
        "Speedup": f"{old / new:.2f}",
    }


def compare_in_memory(settings):
    rows = [
        compare_job(f"100 true terms among 500 columns, {n:,} rows", "wide", n)
        for n in (2000, 10_000)
    ]
    if (ames_path := settings.data_directory / "ames.csv").exists():
        rows.append(compare_job("ames, additive", "real", ames_path, "additive", repeats=3))
        rows.append(compare_job("ames, with interactions", "real", ames_path, "default"))
    for name in "predict_se", "diagnostics":
        rows.append(compare_job(f"`{name}`, 1,000,000 rows of design A", "method", name))
    rows.append(compare_job("The demo's first run, which compiles", "first_run", repeats=3))
    return rows


def compare_on_dask(settings):
    partition_count = max(round(PARTITION_COUNT * settings.draw_fraction), 1)
    n = partition_count * PARTITION_ROWS
    with tempfile.TemporaryDirectory() as directory:
        for index in range(partition_count):
            table = draw_table("A", PARTITION_ROWS, "t3", settings.first_seed + index)
            table.to_parquet(Path(directory, f"part{index:04}.parquet"), use_dictionary=False)
        return [
            compare_job(f"{n:,} rows, workers of {limit}", "cluster", directory, limit)
            for limit in ("1 GB", "6 GB")
        ]


SECTIONS = {"against_release": compare_in_memory, "on_dask": compare_on_dask}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    rankgam.fit(draw_table("awkward", 30_000), "y")  # loads the kernels
    print(JOBS[sys.argv[1]](*sys.argv[2:]))
