"""A sample of bounded size from a table's rows, with their diagnostics, for plots and reports."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from rankgam.arrays import Floats
from rankgam.errors import InputError
from rankgam.prediction.diagnostics import compute_link_residuals
from rankgam.prediction.estimates import EffectEstimates
from rankgam.prediction.fitted import FittedModel
from rankgam.prediction.new_rows import NewRows
from rankgam.prediction.predictor import Predictor
from rankgam.prediction.scale import predict_along_covariate

MAX_PLOTTED_ROWS = 2000  # more points only cause overplotting


@dataclass(frozen=True, eq=False)
class DiagnosticSample:
    """Sampled rows, in `frame`, and their `diagnostics`, both under the table's row labels.

    Rows that the fit excluded come first, and the others follow in random order, so that any prefix
    is a sample too. The methods use the first `MAX_PLOTTED_ROWS`. `is_full_table` is true if the
    table was small enough to need no sampling.
    """

    frame: pd.DataFrame
    diagnostics: pd.DataFrame
    is_full_table: bool

    def get_plotted_diagnostics(self) -> pd.DataFrame:
        """Return the diagnostics of the plotted rows."""
        return self.diagnostics.iloc[:MAX_PLOTTED_ROWS]

    def compute_link_residuals(self, model: FittedModel) -> Floats:
        """Return the residuals of the plotted rows on the link scale, with any fitted series."""
        results = replace(model.results, series=())
        rows = replace(self._build_plotted_rows(model), results=results)
        predictor = Predictor(results)
        observed = self.get_plotted_diagnostics()["observed"].to_numpy()
        scales = np.nan_to_num(predictor.predict_scale(rows), nan=1.0)
        return compute_link_residuals(results, observed, predictor.predict_link(rows), scales)

    def compute_adjusted_points(self, model: FittedModel, name: str) -> tuple[Floats, Floats]:
        """Return covariate `name` and the adjusted response in the plotted rows that have both.

        The adjusted response combines a row's standardised residual with the location and scale
        that it would have if all other effects were at their averages.
        """
        results = model.results
        values = self.get_covariate_values(model, name)
        row_scales = Predictor(results).predict_scale(self._build_plotted_rows(model))
        standardised = self.compute_link_residuals(model) / row_scales
        is_complete = ~np.isnan(values + standardised)
        values, standardised = values[is_complete], standardised[is_complete]
        linear_predictor, scales = predict_along_covariate(EffectEstimates(results), name, values)
        return values, results.link.inverse_transform(linear_predictor + scales * standardised)

    def get_covariate_values(self, model: FittedModel, name: str) -> Floats:
        """Return covariate `name` in the plotted rows, as numbers, days or level indices.

        For a grouping factor these are group indices, with NaN for an unseen group.
        """
        rows = self._build_plotted_rows(model)
        column_index = model.results.find_column_index(name) or 0
        if (groups := model.results.find_column_groups(column_index)) is None:
            return rows.get_values(column_index)
        membership = rows.find_membership(groups)
        return np.where(membership.is_seen, membership.indexes, np.nan)

    def _build_plotted_rows(self, model: FittedModel) -> NewRows:
        return NewRows(self.frame.iloc[:MAX_PLOTTED_ROWS], model.results, "average")


def sample_diagnostics(
    model: FittedModel, data: Any, max_rows: int = MAX_PLOTTED_ROWS
) -> DiagnosticSample:
    """Sample up to `max_rows` rows of `data`, or of the training table if it is None.

    The sample includes any rows that the fit excluded. The seed is fixed, so plots are
    reproducible.
    """
    table = model.rows(data)
    excluded_indices = np.empty(0, dtype=np.intp)
    if model.facts.set_aside:
        is_excluded = model.diagnostics(table.reset_index(drop=True))["set_aside"]
        excluded_indices = is_excluded.index[is_excluded].to_numpy(np.intp)
    sample_size = min(max_rows, len(table))
    random_indices = np.random.default_rng(0).choice(len(table), sample_size, replace=False)
    indices = pd.unique(
        np.concatenate([excluded_indices[: len(model.facts.set_aside)], random_indices])
    )
    indices = indices[:max_rows]
    diagnostics = model.diagnostics(table.iloc[indices].set_axis(indices))
    if diagnostics.empty:
        raise InputError("No row has the response and every column of the model. Give other rows.")
    indices = diagnostics.index.to_numpy()  # without the incomplete rows
    frame = table.iloc[indices]
    diagnostics = diagnostics.assign(set_aside=np.isin(indices, excluded_indices))
    return DiagnosticSample(frame, diagnostics.set_axis(frame.index), len(table) <= max_rows)


def sample_if_available(
    model: FittedModel, data: Any, max_rows: int = MAX_PLOTTED_ROWS
) -> DiagnosticSample | None:
    """Return `sample_diagnostics`, or None if `data` is None and `model` has no training table."""
    if data is None and not model.has_rows:
        return None
    return sample_diagnostics(model, data, max_rows)
