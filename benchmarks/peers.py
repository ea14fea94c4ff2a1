"""Run the peer libraries: mgcv, qgam, lme4, nlme, pyGAM, EBM and LightGBM.

Each runs on one thread, in an environment that is installed under `CACHE_DIRECTORY` on first use.
"""

import functools
import hashlib
import io
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

BENCHMARKS_DIRECTORY = Path(__file__).parent
CACHE_DIRECTORY = BENCHMARKS_DIRECTORY / ".cache"
SINGLE_THREAD_ENVIRONMENT = {**os.environ, "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}


@dataclass(frozen=True)
class PeerFit:
    """A peer's result. `p_values` and `edf` have one entry per covariate, or none at all."""

    seconds: float
    p_values: np.ndarray
    edf: np.ndarray
    predictions: np.ndarray

    def infer_labels(self):
        """Label the terms by the thresholds that suit mgcv best on designs A and B."""
        return np.where(
            self.p_values >= 1e-4, "zero", np.where(self.edf > 3, "nonlinear", "linear")
        )


def prepare_r_worker(package):
    """Install the R `package` if it is absent, and return the command that runs its worker."""
    directory = CACHE_DIRECTORY / "r"
    if not (directory / "lib" / "R" / "library" / package).exists():
        action = "install" if directory.exists() else "create"
        command = ["micromamba", action, "-qy", "-p", directory, "-c", "conda-forge"]
        subprocess.run([*command, "r-base", f"r-{package}"], check=True)
    return [directory / "bin" / "Rscript", BENCHMARKS_DIRECTORY / f"{package}_worker.R"]


def prepare_python_worker(name, *packages):
    """Create the environment `name` if it is absent, and return the command of its worker."""
    directory = CACHE_DIRECTORY / name
    if not directory.exists():
        subprocess.run([sys.executable, "-m", "venv", directory], check=True)
        subprocess.run([directory / "bin" / "pip", "install", "-q", *packages], check=True)
    return [directory / "bin" / "python", BENCHMARKS_DIRECTORY / f"{name}_worker.py"]


def prepare_mgcv_worker():
    return prepare_r_worker("mgcv")


def prepare_qgam_worker():
    prepare_r_worker("qgam")  # only installs it: mgcv's worker runs qgam
    return prepare_mgcv_worker()


def prepare_pygam_worker():
    return prepare_python_worker("pygam", "pygam==0.12.*")


def prepare_trees_worker():
    return prepare_python_worker(
        "trees", "interpret-core==0.7.8", "lightgbm==4.*", "pandas", "scikit-learn"
    )


# By fitter. Every other fitter belongs to mgcv's worker.
WORKER_PREPARERS = {
    "pygam": prepare_pygam_worker,
    "ebm": prepare_trees_worker,
    "lightgbm": prepare_trees_worker,
    "qgam_0.1": prepare_qgam_worker,
    "qgam_0.9": prepare_qgam_worker,
}


@functools.cache
def get_worker(prepare_worker):
    """Return the process for the command that `prepare_worker` returns, starting it only once."""
    return subprocess.Popen(
        prepare_worker(),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=SINGLE_THREAD_ENVIRONMENT,
    )


def get_result_path(*request):
    """Return the cache file for the strings `request`, creating its directory if it is absent."""
    directory = CACHE_DIRECTORY / "fits"
    directory.mkdir(parents=True, exist_ok=True)
    return directory / hashlib.sha256("".join(request).encode()).hexdigest()


def fit_peer(fitter, train, test, use_cache=True):
    """Fit `y` in `train` with `fitter` and predict `test`. Return a `PeerFit`, or None on failure.

    With `use_cache`, the result of an identical request is read from disk. Timings must disable it.
    """
    texts = [table.to_csv(index=False) for table in (train, test)]
    result_path = get_result_path(fitter, *texts)
    if not (use_cache and result_path.exists()):
        worker = get_worker(WORKER_PREPARERS.get(fitter, prepare_mgcv_worker))
        with tempfile.TemporaryDirectory() as directory:
            paths = [Path(directory, name) for name in ("train.csv", "test.csv")]
            for path, text in zip(paths, texts, strict=True):
                path.write_text(text)
            print(fitter, *paths, result_path, sep="\t", file=worker.stdin, flush=True)
            if worker.stdout.readline().strip() != "done":
                result_path.write_text("")
    lines = result_path.read_text().replace("NA", "nan").splitlines()
    if not lines:
        return None
    seconds, *vectors = (np.array(line.split(), dtype=float) for line in lines)
    return PeerFit(seconds[0], *vectors)


def fit_lme4(tables, formula, factors):
    """Fit `formula` to each of `tables` with `lmer`, treating the columns `factors` as factors.

    Return one series per table, indexed by kind and name. The kinds are "seconds", "estimate",
    "std_error" and "std_dev", which is that of a random effect or of the residuals.
    """
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "rows.csv")
        pd.concat(table.assign(draw=k) for k, table in enumerate(tables)).to_csv(path, index=False)
        command = [*prepare_r_worker("lme4"), path, formula, *factors]
        output = subprocess.run(
            command, check=True, capture_output=True, text=True, env=SINGLE_THREAD_ENVIRONMENT
        ).stdout
    rows = pd.read_csv(io.StringIO(output), names=["kind", "name", "value"], na_filter=False)
    draws = rows.groupby((rows.kind == "seconds").cumsum())
    return [draw.set_index(["kind", "name"]).value for _, draw in draws]


def fit_mixed_contrast(model_call, train, start_rows, end_rows, factors):
    """Fit `train` by the R code `model_call`, treating the columns `factors` as factors.

    Return the mean prediction of `end_rows` minus that of `start_rows`, with all random effects at
    zero, and its standard error. The result of an identical request is read from disk.
    """
    tables = {"train": train, "start": start_rows, "end": end_rows}
    text = pd.concat(rows.assign(role=role) for role, rows in tables.items()).to_csv(index=False)
    result_path = get_result_path(model_call, text, *factors)
    if not result_path.exists():
        prepare_r_worker("lme4")  # only installs it: nlme's worker runs lmer
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "rows.csv")
            path.write_text(text)
            command = [*prepare_r_worker("nlme"), path, model_call, *factors]
            output = subprocess.check_output(command, text=True, env=SINGLE_THREAD_ENVIRONMENT)
        result_path.write_text(output)
    estimate, std_error = map(float, result_path.read_text().split())
    return estimate, std_error
