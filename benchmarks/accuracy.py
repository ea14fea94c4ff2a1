"""Measure structure recovery and prediction error, against mgcv and pyGAM on the same draws."""

import functools
import itertools

import numpy as np
import pandas as pd
import peers
import real_tables
from designs import DESIGNS, ERROR_DISTRIBUTIONS, draw_table, draw_test_rows
from measures import fit_single_threaded
from studies import compute_geometric_mean, format_percent, run_study, run_trials

import rankgam

MAIN_DESIGNS = ["A", "B", "awkward"]
OTHER_DESIGNS = ["correlated", "peaked", "weak", "none"]
LABELS = ["zero", "linear", "nonlinear"]
# Design, row count, error distributions, and draws per distribution.
RECOVERY_SCENARIOS = [
    *((design, 200, ERROR_DISTRIBUTIONS, 100) for design in MAIN_DESIGNS + OTHER_DESIGNS),
    ("A", 80, ERROR_DISTRIBUTIONS, 200),
    ("B", 100, ERROR_DISTRIBUTIONS, 100),
    ("wide", 400, ["t3"], 100),
    ("A", 100_000, ERROR_DISTRIBUTIONS, 20),
    ("A", 1_000_000, ERROR_DISTRIBUTIONS, 10),
]
PEER_DRAW_COUNTS = dict.fromkeys(MAIN_DESIGNS, 30) | dict.fromkeys(OTHER_DESIGNS, 10)
PYGAM_DRAW_COUNT = 10


def run_accuracy_trial(fitter, design, n, errors, seed):
    """Return the true and the selected labels, and the model error.

    `fitter` is a `method` of `rankgam.fit` or a fitter of `peers.fit_peer`.
    """
    table = draw_table(design, n, errors, seed)
    test_rows, signal = draw_test_rows(design, seed)
    if fitter in ("auto", "scad"):
        model = fit_single_threaded(table, method=fitter)
        labels, predictions = list(model.structure.values()), model.predict(test_rows)
    elif (peer := peers.fit_peer(fitter, table, test_rows)) is not None:
        labels, predictions = peer.infer_labels().tolist(), peer.predictions
    else:
        return {"true_labels": [], "labels": [], "correct": False, "error": np.nan}
    true_labels = list(DESIGNS[design].get_true_labels(table.columns[:-1]).values())
    return {
        "true_labels": true_labels,
        "labels": labels,
        "correct": true_labels == labels,
        "error": np.var(predictions - signal),
    }


@functools.cache
def run_scenario(fitter, design, n, errors, seeds):
    """Return the trials of one error distribution, which are cached for the other sections."""
    return run_trials(run_accuracy_trial, seeds, fitter, design, n, errors)


def pool_distributions(fitter, design, n, seeds, distributions=ERROR_DISTRIBUTIONS):
    return pd.concat(run_scenario(fitter, design, n, errors, seeds) for errors in distributions)


def measure_recovery(settings):
    rows = []
    for design, n, distributions, draw_count in RECOVERY_SCENARIOS:
        seeds = settings.get_seeds(draw_count)
        trials = pool_distributions("auto", design, n, seeds, distributions)
        row = {
            "Design": design,
            "n": f"{n:,}",
            "Draws": len(trials),
            "All distributions": format_percent(trials.correct),
        }
        for errors in distributions:
            rate = run_scenario("auto", design, n, errors, seeds).correct.mean()
            row[errors] = f"{100 * rate:.0f}"
        rows.append(row)
    return rows


def compare_recovery(settings):
    fitters = {"rankgam": "auto", 'rankgam, `method="scad"`': "scad", "mgcv": "gam_scat"}
    rows = []
    for design, draw_count in PEER_DRAW_COUNTS.items():
        row = {"Design": design}
        for heading, fitter in fitters.items():
            trials = pool_distributions(fitter, design, 200, settings.get_seeds(draw_count))
            row[heading] = format_percent(trials.correct)
        rows.append(row)
    return rows


def count_labels(settings):
    """Return the confusion matrices of rankgam's and mgcv's labels."""
    rows = []
    for name, fitter in {"rankgam": "auto", "mgcv": "gam_scat"}.items():
        trials = pd.concat(
            pool_distributions(fitter, design, 200, settings.get_seeds(PEER_DRAW_COUNTS[design]))
            for design in MAIN_DESIGNS
        )
        true_labels = np.concatenate(trials.true_labels.tolist())
        labels = np.concatenate(trials.labels.tolist())
        for true_label in LABELS:
            selected = labels[true_labels == true_label]
            counts = {f"Labelled {label}": f"{(selected == label).sum():,}" for label in LABELS}
            rows.append({"Tool": name, "Truth": true_label} | counts)
    return rows


def compare_model_error(settings):
    rows = []
    main_ratios = []
    for design, errors in itertools.product(PEER_DRAW_COUNTS, ERROR_DISTRIBUTIONS):
        seeds = settings.get_seeds(PEER_DRAW_COUNTS[design])
        pygam_seeds = settings.get_seeds(PYGAM_DRAW_COUNT)
        rankgam_error = run_scenario("auto", design, 200, errors, seeds).error.median()
        mgcv_error = run_scenario("gam_scat", design, 200, errors, seeds).error.median()
        pygam_error = run_scenario("pygam", design, 200, errors, pygam_seeds).error.median()
        ratio = rankgam_error / mgcv_error
        if design in MAIN_DESIGNS:
            main_ratios.append(ratio)
        rows.append(
            {
                "Design": design,
                "Errors": errors,
                "rankgam": f"{rankgam_error:.3f}",
                "mgcv": f"{mgcv_error:.3f}",
                "pyGAM": f"{pygam_error:.3f}",
                "rankgam / mgcv": f"{ratio:.2f}",
            }
        )
    mean = f"**{compute_geometric_mean(main_ratios):.2f}**"
    rows.append({"Design": "A, B and awkward", "Errors": "geometric mean", "rankgam / mgcv": mean})
    return rows


def compute_cross_validated_error(fitter, table):
    """Return the mean absolute error over all folds, which is infinite if a peer fails on one."""
    residuals = []
    for train, test in real_tables.split_folds(table):
        if fitter == "auto":
            predictions = rankgam.fit(train, "y", unseen="average").predict(test)
        else:
            peer = peers.fit_peer(fitter, train, test)
            predictions = np.inf if peer is None else peer.predictions
        residuals.append(test.y - predictions)
    return pd.concat(residuals).abs().mean()


def compare_on_real_tables(settings):
    groups = {
        "standard": real_tables.load_csv_tables(settings.data_directory),
        "tuning": real_tables.load_rdatasets(real_tables.TUNING),
        "held-out": real_tables.load_rdatasets(real_tables.HELD_OUT),
    }
    rows = []
    for group, tables in groups.items():
        ratios = []
        for name, table in tables:
            rankgam_error = compute_cross_validated_error("auto", table)
            mgcv_error = min(
                compute_cross_validated_error(fitter, table)
                for fitter in ("bam_scat", "bam_gaussian")
            )
            ratios.append(rankgam_error / mgcv_error)
            rows.append(
                {
                    "Group": group,
                    "Table": name,
                    "Rows": f"{len(table):,}",
                    "rankgam": f"{rankgam_error:.5g}",
                    "mgcv": f"{mgcv_error:.5g}",
                    "Ratio": f"{ratios[-1]:.3f}",
                }
            )
        mean = f"**{compute_geometric_mean(ratios):.3f}**"
        rows.append({"Group": group, "Table": "geometric mean", "Ratio": mean})
    return rows


SECTIONS = {
    "recovery": measure_recovery,
    "peer_recovery": compare_recovery,
    "labels": count_labels,
    "model_error": compare_model_error,
    "real": compare_on_real_tables,
}

if __name__ == "__main__":
    run_study(__doc__, "accuracy.md", SECTIONS)
