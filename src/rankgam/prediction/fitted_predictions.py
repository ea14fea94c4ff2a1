"""The methods of a fitted model that return a result for each row of a table."""

import os
from typing import Any, Protocol, overload

import pandas as pd

from rankgam.arrays import Floats
from rankgam.data.frames import is_dask_frame, with_index_columns
from rankgam.io.tables import load_frame
from rankgam.options import OPTION_SPECS, require_choice, validate_level, validate_quantile_levels
from rankgam.prediction.diagnostics import build_diagnostic_table
from rankgam.prediction.fitted_base import FittedBase
from rankgam.prediction.new_rows import NewRows
from rankgam.prediction.predictor import INTERVAL_COLUMNS


class DaskCollection(Protocol):
    """A Dask frame or series."""

    def map_partitions(self, function: Any, /, *arguments: Any, **keywords: Any) -> Any: ...

    def compute(self, **keywords: Any) -> Any: ...


# For a type checker, a pandas frame has every attribute and so matches `DaskCollection`. The
# overloads therefore list these types first.
EagerTable = pd.DataFrame | str | os.PathLike[str]


class PredictionMethods(FittedBase):
    """Predictions, their uncertainty and diagnostics."""

    @overload
    def predict(
        self, new: EagerTable, center: str = ..., *, unseen: str | None = ...
    ) -> Floats: ...
    @overload
    def predict(  # type: ignore[overload-overlap]
        self, new: DaskCollection, center: str = ..., *, unseen: str | None = ...
    ) -> DaskCollection: ...
    @overload
    def predict(self, new: object, center: str = ..., *, unseen: str | None = ...) -> Floats: ...
    def predict(
        self, new: Any, center: str = "median", *, unseen: str | None = None
    ) -> Floats | DaskCollection:
        """Predict the response of each row, in the response's units.

        Parameters
        ----------
        new : table or path
            Columns are matched by name.
        center : {'median', 'mean'}, default 'median'
            For a model of another quantile, 'median' gives that one.
        unseen : {'error', 'average'}, optional
            How to treat an unseen factor level. The default is the option of the fit.

        Returns
        -------
        ndarray
            For a Dask frame, a lazy series.

        Examples
        --------
        >>> model.predict(cars).shape
        (392,)
        """
        require_choice("center", center, ("median", "mean"))
        if is_dask_frame(new):
            return new.map_partitions(  # type: ignore[no-any-return]
                _predict_partition,
                self._without_table(),
                center,
                unseen,
                meta=("prediction", float),
            )
        rows = self._read_new_rows(new, unseen)
        if center == "median":
            return self._predictor.predict_median(rows)
        return self._predictor.predict_mean(rows)

    @overload
    def predict_interval(
        self, new: EagerTable, level: float = ..., *, unseen: str | None = ...
    ) -> pd.DataFrame: ...
    @overload
    def predict_interval(  # type: ignore[overload-overlap]
        self, new: DaskCollection, level: float = ..., *, unseen: str | None = ...
    ) -> DaskCollection: ...
    @overload
    def predict_interval(
        self, new: object, level: float = ..., *, unseen: str | None = ...
    ) -> pd.DataFrame: ...
    def predict_interval(
        self, new: Any, level: float = 0.9, *, unseen: str | None = None
    ) -> pd.DataFrame | DaskCollection:
        """Return a prediction interval for a new observation at each row.

        Parameters
        ----------
        new : table or path
            Columns are matched by name.
        level : float, default 0.9
            The coverage probability.
        unseen : {'error', 'average'}, optional
            How to treat an unseen factor level. The default is the option of the fit.

        Returns
        -------
        DataFrame
            `prediction`, `lower` and `upper`, with the index of `new`. Lazy for a Dask frame.

        Examples
        --------
        >>> model.predict_interval(cars).columns.tolist()
        ['prediction', 'lower', 'upper']
        """
        level = validate_level(level)
        if is_dask_frame(new):
            predict = self._without_table().predict_interval
            meta = dict.fromkeys(INTERVAL_COLUMNS, float)
            return new.map_partitions(predict, level, unseen=unseen, meta=meta)  # type: ignore[no-any-return]
        return self._predictor.predict_interval(self._read_new_rows(new, unseen), level)

    def predict_quantiles(
        self, new: Any, quantiles: Any = (0.05, 0.5, 0.95), *, unseen: str | None = None
    ) -> Any:
        """Return quantiles of a new observation at each row. They never cross.

        Parameters
        ----------
        new : table or path
            Columns are matched by name.
        quantiles : list of float, default (0.05, 0.5, 0.95)
        unseen : {'error', 'average'}, optional
            How to treat an unseen factor level. The default is the option of the fit.

        Returns
        -------
        DataFrame
            A column for each quantile, with the index of `new`. Lazy for a Dask frame.

        Examples
        --------
        >>> model.predict_quantiles(cars, [0.1, 0.9]).columns.tolist()
        [0.1, 0.9]
        """
        levels = list(dict.fromkeys(validate_quantile_levels(quantiles)))
        if is_dask_frame(new):
            predict = self._without_table().predict_quantiles
            meta = dict.fromkeys(levels, float)
            return new.map_partitions(predict, levels, unseen=unseen, meta=meta)
        rows = self._read_new_rows(new, unseen)
        columns = dict(zip(levels, self._predictor.predict_quantiles(rows, levels), strict=True))
        return pd.DataFrame(columns, index=rows.frame.index)

    def predict_se(self, new: Any, *, unseen: str | None = None) -> Floats:
        """Return the standard error of each predicted median.

        Parameters
        ----------
        new : table or path
            Columns are matched by name.
        unseen : {'error', 'average'}, optional
            How to treat an unseen factor level. The default is the option of the fit.

        Returns
        -------
        ndarray

        Examples
        --------
        >>> model.predict_se(cars).shape
        (392,)
        """
        return self._predictor.compute_standard_errors(self._read_new_rows(new, unseen))

    def contributions(self, new: Any, *, unseen: str | None = None) -> pd.DataFrame:
        """Return the intercept and each covariate's and interaction's effect, on the link scale.

        Each row sums to the linear predictor: the prediction before any inverse link or bound.

        Parameters
        ----------
        new : table or path
            Columns are matched by name.
        unseen : {'error', 'average'}, optional
            How to treat an unseen factor level. The default is the option of the fit.

        Returns
        -------
        DataFrame
            With the index of `new`.

        Examples
        --------
        >>> model.contributions(cars).columns[0]
        '(intercept)'
        """
        return self._predictor.compute_contributions(self._read_new_rows(new, unseen))

    def diagnostics(self, data: Any = None) -> pd.DataFrame:
        """Return each observation's residual, leverage and outlier flags.

        Parameters
        ----------
        data : table or path, optional
            The default is the training table, which a saved or pickled model does not have.

        Returns
        -------
        DataFrame
            A row for each observation, under the table's own row labels.

        Examples
        --------
        >>> len(model.diagnostics())
        392
        """
        rows = NewRows(self.rows(data), self._results, "average")
        return build_diagnostic_table(self._predictor, rows)

    def _without_table(self) -> PredictionMethods:
        """Return a copy for Dask tasks, which must not refer to the training table."""
        return PredictionMethods(self._results)

    def _read_new_rows(self, new: Any, unseen: str | None) -> NewRows:
        """Wrap the table `new`, and warn if it has values outside the training range."""
        unseen = self._results.options.unseen if unseen is None else unseen
        require_choice("unseen", unseen, OPTION_SPECS["unseen"].choices)
        sources = self._get_covariate_sources()
        if isinstance(new, pd.Series):
            is_column = new.name in sources
            new = new.to_frame() if is_column else pd.DataFrame([new.to_dict()], [new.name])
        frame = with_index_columns(load_frame(new), sources.__contains__)
        rows = NewRows(frame, self._results, unseen)
        rows.warn_if_extrapolating()
        return rows


def _predict_partition(
    partition: pd.DataFrame, model: PredictionMethods, center: str, unseen: str | None
) -> pd.Series:
    predictions = model.predict(partition, center, unseen=unseen)
    return pd.Series(predictions, index=partition.index, name="prediction")
