"""The scikit-learn interface to `rankgam.fit`."""

import numbers
from dataclasses import field, make_dataclass, replace
from itertools import compress
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from rankgam.api import resolve_options
from rankgam.arrays import Floats
from rankgam.data.frames import append_column
from rankgam.errors import InputError
from rankgam.estimate import estimate_model
from rankgam.extras import require_extra
from rankgam.io.tables import load_frame
from rankgam.model import Model
from rankgam.options import (
    COLUMN_LIST_OPTIONS,
    OPTION_SPECS,
    OptionSpec,
    RuntimeOptions,
    format_parameter_docs,
    require_choice,
)

if not TYPE_CHECKING:
    require_extra("sklearn", "sklearn")

from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils import validation

# scikit-learn passes weights to `fit`, and has no clusters.
_PARAMETER_SPECS = {
    name: spec
    for name, spec in OPTION_SPECS.items()
    if name not in ("weights", "cluster", "progress")
} | {
    "unseen": replace(OPTION_SPECS["unseen"], default="average"),
    "center": OptionSpec("{'median', 'mean'}", "The statistic that `predict` returns.", "median"),
}
# This base class supplies the explicit keyword `__init__` that `get_params` inspects.
_Parameters: Any = make_dataclass(
    "_Parameters",
    [(name, Any, field(default=spec.default)) for name, spec in _PARAMETER_SPECS.items()],
    kw_only=True,
    eq=False,
    repr=False,
)


class RankGAMRegressor(_Parameters, RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """A regressor that runs `rankgam.fit`, for pipelines and parameter searches.

    Columns may be given by position or as a mask, and an array's are named x0, x1 and so on.
    `sample_weight` is a sampling weight unless `weight_type` says otherwise, and `random_state` may
    also be a `numpy.random.RandomState`.

    Parameters
    ----------
    {options}

    Attributes
    ----------
    model_ : Model
        The fitted model.

    Examples
    --------
    >>> estimator = rankgam.RankGAMRegressor().fit(cars[["weight", "year"]], cars.mpg)
    >>> estimator.model_.structure["weight"]
    'nonlinear'
    """

    __doc__ = (__doc__ or "").replace("{options}", format_parameter_docs(_PARAMETER_SPECS))

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model, and keep it as `model_`.

        Parameters
        ----------
        X : table or array of shape (rows, columns)
        y : array-like of shape (rows,)
        sample_weight : float or array-like of shape (rows,), optional

        Returns
        -------
        RankGAMRegressor
            This estimator.

        Examples
        --------
        >>> rankgam.RankGAMRegressor().fit(cars[["weight"]], cars.mpg).n_features_in_
        1
        """
        if y is None:
            raise InputError("RankGAMRegressor requires y to be passed, but the target y is None.")
        frame = self._validate_features(X, reset=True)
        column_names = frame.columns.tolist()
        arguments = self._build_fit_arguments(column_names)
        response_name = y.name if isinstance(getattr(y, "name", None), str) else "y"
        y = validation.check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
        validation.check_consistent_length(frame, y)
        y = validation.column_or_1d(y, warn=True)
        frame, response = append_column(frame, response_name, y)
        if isinstance(sample_weight, numbers.Real):
            sample_weight = np.full(len(frame), sample_weight)
        if sample_weight is not None:
            sample_weight = validation.check_array(sample_weight, ensure_2d=False, dtype=np.float64)
        frame, options = resolve_options(frame, response, arguments | {"weights": sample_weight})
        runtime_options = replace(RuntimeOptions.from_arguments(arguments), progress=False)
        results = estimate_model(frame, options, runtime_options, allow_degenerate_response=True)
        self.model_ = Model(results, frame)
        self._column_names = column_names
        return self

    def predict(self, X: Any) -> Floats:
        """Predict each row's median, or its mean if that is the `center`.

        Parameters
        ----------
        X : table or array of shape (rows, columns)
            The columns of the fit, in the same order.

        Returns
        -------
        ndarray of shape (rows,)

        Examples
        --------
        >>> estimator = rankgam.RankGAMRegressor().fit(cars[["weight"]], cars.mpg)
        >>> estimator.predict(cars[["weight"]]).shape
        (392,)
        """
        validation.check_is_fitted(self, "model_")
        frame = self._validate_features(X, reset=False).copy(deep=False)
        frame.columns = pd.Index(self._column_names)
        return self.model_.predict(frame, self.center)

    def _build_fit_arguments(self, column_names: list[str]) -> dict[str, Any]:
        """Return the parameters as `rankgam.fit` takes them: columns by name, and an int seed."""
        arguments: dict[str, Any] = self.get_params()
        require_choice("center", arguments.pop("center"), ("median", "mean"))
        for option in COLUMN_LIST_OPTIONS:
            arguments[option] = _resolve_columns(arguments[option], column_names)
        if isinstance(interactions := arguments["interactions"], list | tuple):
            arguments["interactions"] = [
                _resolve_columns(columns, column_names) for columns in interactions
            ]
        for option in ("cyclic", "n_knots"):
            if isinstance(by_column := arguments[option], dict):
                names = _resolve_columns(list(by_column), column_names)
                arguments[option] = dict(zip(names, by_column.values(), strict=True))
        if pd.api.types.is_integer(arguments["time"]):
            (arguments["time"],) = _resolve_columns([arguments["time"]], column_names)
        if isinstance(generator := arguments["random_state"], np.random.RandomState):
            arguments["random_state"] = generator.randint(np.iinfo(np.int32).max)
        return arguments

    def _validate_features(self, X: Any, reset: bool) -> pd.DataFrame:
        """Return `X` as a frame, recording its features if `reset` and checking them otherwise.

        Frames, and arrays that contain strings, keep their types. Any other input must be numeric.
        """
        has_strings = (
            isinstance(X, np.ndarray)
            and X.dtype.kind in "OU"
            and any(isinstance(value, str) for value in X.flat)
        )
        if hasattr(X, "columns") or has_strings:
            validation.validate_data(self, X, reset=reset, skip_check_array=True)
            return load_frame(X)
        array = validation.validate_data(
            self, X, reset=reset, dtype="numeric", ensure_all_finite="allow-nan"
        )
        return load_frame(array)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags


def _resolve_columns(selection: Any, column_names: list[str]) -> Any:
    """Convert a `selection` by index or by boolean mask to a list of `column_names`.

    A boolean Series that is indexed by the names is aligned by label. Names, and a `selection` that
    is not a sequence, are passed through.
    """
    if not pd.api.types.is_list_like(selection, allow_sets=False):
        return selection
    if (
        isinstance(selection, pd.Series)
        and set(map(str, selection.index)) == set(column_names)
        and pd.api.types.is_bool_dtype(selection)
    ):
        selection = selection.rename(str)[column_names]
    entries = list(selection)
    if entries and all(isinstance(entry, bool | np.bool_) for entry in entries):
        if len(entries) != len(column_names):
            raise InputError(
                f"A mask has {len(entries):,} entries for {len(column_names):,} columns. "
                "Give one each."
            )
        return list(compress(column_names, entries))
    names_by_index = dict(enumerate(column_names))
    return [names_by_index.get(entry, entry) for entry in entries]
