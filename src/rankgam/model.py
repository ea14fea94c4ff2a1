"""The public `Model`: a `FittedModel` plus its summary, plots, exports, bootstrap and file."""

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import pandas as pd

from rankgam import storage
from rankgam.data.frames import is_dask_frame
from rankgam.errors import InputError
from rankgam.io.writing import open_atomic
from rankgam.limits import MAX_RESAMPLES
from rankgam.options import RuntimeOptions, validate_integer
from rankgam.prediction.fitted import FittedModel

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Model(FittedModel):
    """The fitted model that `rankgam.fit` and `rankgam.load` return.

    A newly fitted model keeps a reference to its table. A saved or pickled one holds no rows, and
    the methods that need them take `data=`.

    Parameters
    ----------
    results : Results
        The estimates and tests of the fit.
    table : table, optional
        The training table.

    Examples
    --------
    >>> cars = rankgam.read_table("examples/auto_mpg.csv")
    >>> model = rankgam.fit(cars, "mpg", force=["origin"])
    >>> model.structure["origin"]
    'factor'
    """

    def __repr__(self) -> str:
        labels = list(self.structure.values())
        counts = ", ".join(f"{labels.count(label)} {label}" for label in sorted(set(labels)))
        return f"<rankgam.Model of {self.response!r} on {self.facts.rows_used:,} rows: {counts}>"

    def _repr_html_(self) -> str:
        from rankgam.presentation.report import render_notebook_html

        return render_notebook_html(self)

    def stability(
        self,
        n_resamples: int = 100,
        *,
        data: Any = None,
        random_state: int = 0,
        n_jobs: int | None = None,
        progress: bool | None = None,
    ) -> pd.DataFrame:
        """Refit on bootstrap samples of the rows, or of whole clusters.

        Parameters
        ----------
        n_resamples : int, default 100
        data : table or path, optional
            The default is the training table, which a saved or pickled model does not have.
        random_state : int, default 0
        n_jobs : int, optional
            Threads. The default is one for a table of under 5,000 rows.
        progress : bool, optional
            As for `fit`.

        Returns
        -------
        DataFrame
            The fraction of the samples in which each covariate gets each label. The model's
            interactions follow: `linear` stands for the forms 'product' and 'slope by level',
            `factor` for 'cells', and `stability` is the fraction in which any form is selected.

        Examples
        --------
        >>> print(model.stability(3).factor["origin"])
        1.0
        """
        from rankgam.stability import compute_stability_table

        if is_dask_frame(self._table if data is None else data):
            raise InputError(
                "stability refits the model many times. Give it a table in memory as data=."
            )
        resample_count = validate_integer("n_resamples", n_resamples, 1, MAX_RESAMPLES)
        seed = validate_integer("random_state", random_state, 0, 2**63)
        runtime = RuntimeOptions.from_arguments({"n_jobs": n_jobs, "progress": progress})
        return compute_stability_table(
            self._results, self.rows(data), resample_count, seed, runtime
        )

    def summary(self) -> str:
        """Return the findings as text, with the most important term first.

        Returns
        -------
        str

        Examples
        --------
        >>> print(model.summary()[:23])
        Model of mpg. 392 rows,
        """
        from rankgam.presentation.summary import format_summary

        return format_summary(self)

    def plot(
        self,
        kind: str = "effects",
        names: Iterable[str] | None = None,
        *,
        data: Any = None,
        axes: Any = None,
        points: bool = True,
    ) -> "Figure":  # noqa: UP037 - help() evaluates annotations, and matplotlib is not imported
        """Draw the model.

        Parameters
        ----------
        kind : {'effects', 'overview', 'residuals', 'path', 'centiles', 'spread'}, default 'effects'
        names : list of str, optional
            The covariates or interactions to show. The default is the largest.
        data : table or path, optional
            The default is the training table, which a saved or pickled model does not have.
        axes : Axes or list of Axes, optional
            Where to draw. The default is a new figure.
        points : bool, default True
            Whether effects and centiles are drawn over a scatter of the rows.

        Returns
        -------
        matplotlib.figure.Figure

        Examples
        --------
        >>> len(model.plot(names=["weight", "year"]).axes)
        2
        """
        from rankgam.presentation.plots import plot_model

        if not points and kind != "residuals":
            return plot_model(FittedModel(self._results), kind, names, None, axes)
        return plot_model(self, kind, names, data, axes)

    def report(self, path: str | os.PathLike[str] | None = None, *, data: Any = None) -> str:
        """Render the model as one self-contained HTML page.

        Parameters
        ----------
        path : path, optional
            Where to write it.
        data : table or path, optional
            The default is the training table, which a saved or pickled model does not have.

        Returns
        -------
        str
            The page.

        Examples
        --------
        >>> "weight" in model.report("report.html")
        True
        """
        from rankgam.presentation.report import render_report_html

        page = render_report_html(self, data)
        if path is not None:
            with open_atomic(path) as file:
                file.write(page.encode(errors="replace"))
        return page

    def equation(self, format: str = "text") -> str:
        """Export the prediction equation, for use without Python.

        Parameters
        ----------
        format : {'text', 'sql', 'spreadsheet'}, default 'text'
            A formula to read, an SQL expression, or a CSV whose second row holds formulas.

        Returns
        -------
        str

        Examples
        --------
        >>> print(model.equation().split(" = ")[0])
        mpg
        """
        from rankgam.presentation.export.equation import export_equation

        return export_equation(self._results, format)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model as JSON, without training rows. `rankgam.load` reads it.

        Parameters
        ----------
        path : path
            The file, which is written atomically.

        Examples
        --------
        >>> model.save("model.json")
        """
        storage.save(self._results, path)


def load(path: str | os.PathLike[str]) -> Model:
    """Read a model that `Model.save` wrote, in this release or an earlier one.

    Parameters
    ----------
    path : path

    Returns
    -------
    Model

    Examples
    --------
    >>> model.save("model.json")
    >>> rankgam.load("model.json").structure == model.structure
    True
    """
    return Model(storage.load(path))
