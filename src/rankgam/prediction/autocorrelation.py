"""The autocorrelation function of the residuals, in time order or else in row order."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from rankgam.data.columns import ColumnKind, encode_factor
from rankgam.data.formula import Variable
from rankgam.data.schema import read_numeric_values
from rankgam.prediction.fitted import FittedModel

MAX_ACF_LAG = 30  # as many as one panel of a plot can show
ROWS_PER_ACF_LAG = 4  # the usual rule: lags beyond n / 4 are too noisy
MAX_ACF_ROWS = 20_000  # the first rows in time order, which give a standard error below 0.01


def compute_autocorrelation_table(model: FittedModel, data: Any) -> tuple[pd.DataFrame, str | None]:
    """Return the rank autocorrelations of the residuals on `data`, and the time column's name.

    The table has the columns `lag`, `correlation` and `pairs`, the number of row pairs at that lag.
    The residuals include any fitted series. Ranks are averaged over the rows of one time, and no
    pair spans two groups.
    """
    frame = model.rows(data, in_order=True)
    time_name, group_name, is_date = _find_time_index(model, frame)
    times = np.arange(len(frame), dtype=float)
    if time_name is not None:
        kind: ColumnKind = "date" if is_date else "number"
        times, _ = read_numeric_values(frame[time_name], Variable(time_name, time_name), kind)
    groups = np.zeros(len(frame)) if group_name is None else encode_factor(frame[group_name])[0]

    order = np.lexsort((times, groups))[:MAX_ACF_ROWS]
    without_series = FittedModel(replace(model.results, series=()))
    residuals = without_series.diagnostics(frame.iloc[order].set_axis(order))["standardized"]
    centred_ranks = residuals.rank() - (len(residuals) + 1) / 2
    means = centred_ranks.groupby([groups[residuals.index], times[residuals.index]]).mean()
    ranks = means.to_numpy()
    rank_groups = means.index.get_level_values(0).to_numpy()

    records = []
    max_lag = min(MAX_ACF_LAG, max(len(ranks) // ROWS_PER_ACF_LAG, 1))
    for lag in range(1, max_lag + 1):
        products = (ranks[lag:] * ranks[:-lag])[rank_groups[lag:] == rank_groups[:-lag]]
        if len(products):
            records.append((lag, products.mean() / (np.mean(ranks**2) or 1), len(products)))
    return pd.DataFrame(records, columns=["lag", "correlation", "pairs"]), time_name


def _find_time_index(
    model: FittedModel, frame: pd.DataFrame
) -> tuple[str | None, str | None, bool]:
    """Return the time column, its grouping column, and whether the time is a date.

    They are those of the first series whose columns are in `frame`, or else the first date.
    """
    for series in model.facts.series:
        if {series.time, series.within} <= {None, *frame.columns}:
            return series.time, series.within, series.is_date
    for effect in model.results.effects:
        if effect.column.kind == "date" and effect.column.name in frame.columns:
            return effect.column.name, None, True
    return None, None, False
