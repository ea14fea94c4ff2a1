"""Fits and measurements that several studies use."""

import time

import numpy as np

import rankgam


def fit_single_threaded(table, **options):
    """Fit the response `y` of `table` on one thread."""
    return rankgam.fit(table, "y", n_jobs=1, **options)


def time_fit(table, **options):
    """Return the model of `table`, and the minimum CPU seconds of two fits."""
    times = []
    for _ in range(2):
        start = time.process_time()
        model = fit_single_threaded(table, unseen="average", **options)
        times.append(time.process_time() - start)
    return model, min(times)


def has_structure(model, labels):
    """Return whether `model` has exactly these `labels` and no interaction."""
    return model.structure == labels and not model.results.pairs


def is_slope_covered(model, name, true_slope):
    """Return whether `name` has a slope, and its 95% interval contains `true_slope`."""
    slope = model.coefficients().reindex([name]).iloc[0]
    return slope.lower <= true_slope <= slope.upper


def compute_squared_slope_error(model, name, true_slope):
    """Return the squared error of the slope of `name`, or NaN if the model has no such slope."""
    return (model.coefficients().estimate.get(name, np.nan) - true_slope) ** 2


def compute_mean_absolute_error(table, predictions):
    return (table.y - predictions).abs().mean()


def mark_covered_rows(model, table):
    """Return whether the 90% prediction interval of each row of `table` contains its `y`."""
    interval = model.predict_interval(table)
    return table.y.between(interval.lower, interval.upper)
