"""The state of a fitted model: its results, their scalar properties and the training rows."""

from functools import cached_property
from typing import Any

import pandas as pd

from rankgam.data.frames import is_dask_frame, with_index_columns
from rankgam.errors import InputError
from rankgam.io.tables import load_frame
from rankgam.prediction.estimates import EffectEstimates
from rankgam.prediction.overview import get_covariate_labels
from rankgam.prediction.predictor import Predictor
from rankgam.prediction.redaction import remove_unused_identifiers
from rankgam.results import Facts, Results


class FittedBase:
    """Frozen `results`, and optionally the training `table`, which pickling leaves out."""

    def __init__(self, results: Results, table: Any = None) -> None:
        self._results = results
        self._table = table

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (remove_unused_identifiers(self._results),)

    @property
    def response(self) -> str:
        """The name of the response, with its transform if it has one.

        Returns
        -------
        str

        Examples
        --------
        >>> model.response
        'mpg'
        """
        return self._results.response.name

    @property
    def structure(self) -> dict[str, str]:
        """Each covariate's label: zero, linear, nonlinear, factor, aliased or ignored.

        Returns
        -------
        dict

        Examples
        --------
        >>> model.structure["origin"]
        'factor'
        """
        return dict(get_covariate_labels(self._results))

    @property
    def intercept(self) -> float:
        """The predicted median when every effect is at its average, zero.

        Returns
        -------
        float

        Examples
        --------
        >>> round(model.intercept)
        23
        """
        return self._results.intercept

    @property
    def converged(self) -> bool:
        """Whether the optimiser converged.

        Returns
        -------
        bool

        Examples
        --------
        >>> model.converged
        True
        """
        return self.facts.converged

    @property
    def facts(self) -> Facts:
        """Statistics of the whole fit: rows used, loss, tau, robust R-squared, efficiency and more.

        Returns
        -------
        Facts

        Examples
        --------
        >>> model.facts.rows_used
        392
        """
        return self._results.facts

    @property
    def results(self) -> Results:
        """Everything that a saved model holds.

        Returns
        -------
        Results

        Examples
        --------
        >>> model.results.stages[0].name
        'screen'
        """
        return self._results

    @property
    def has_rows(self) -> bool:
        """Whether the training table is available.

        Returns
        -------
        bool

        Examples
        --------
        >>> model.has_rows
        True
        """
        return self._table is not None

    @property
    def row_labels(self) -> pd.Index | None:
        """The training table's index, if that table is available and in memory.

        Returns
        -------
        Index or None

        Examples
        --------
        >>> len(model.row_labels)
        392
        """
        return self._table.index if isinstance(self._table, pd.DataFrame) else None

    def rows(self, data: Any = None, *, in_order: bool = False) -> pd.DataFrame:
        """Return a table as a pandas frame. For a Dask frame, return a sample of bounded size.

        Parameters
        ----------
        data : table or path, optional
            The default is the training table, which a saved or pickled model does not have.
        in_order : bool, default False
            Whether that sample is the frame's first rows, and not drawn from all of it.

        Returns
        -------
        DataFrame

        Examples
        --------
        >>> model.rows().shape
        (392, 8)
        """
        table = self._table if data is None else data
        if table is None:
            raise InputError("A saved or pickled model holds no rows. Pass the table as data=.")
        if is_dask_frame(table):
            from rankgam.design.rows.dask_runner import read_first_rows, sample_partitions

            return read_first_rows(table) if in_order else sample_partitions(table)
        sources = {*self._get_covariate_sources(), self._results.response.source}
        return with_index_columns(load_frame(table), sources.__contains__)  # type: ignore[no-any-return]

    def _get_covariate_sources(self) -> set[str]:
        """Return the names of the table's columns from which covariates and times are read."""
        columns = [effect.column for effect in self._results.effects]
        columns += [series.time for series in self._results.series]
        return {column.variable.source for column in columns}

    @cached_property
    def _predictor(self) -> Predictor:
        return Predictor(self._results)

    @cached_property
    def _estimates(self) -> EffectEstimates:
        return EffectEstimates(self._results)
