"""`rankgam.fit`, and the resolution of options that are given as arrays."""

import inspect
import re
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from rankgam.data.frames import append_column, is_dask_frame, with_index_columns
from rankgam.errors import InputError
from rankgam.estimate import estimate_model
from rankgam.io.tables import load_table
from rankgam.model import Model
from rankgam.options import (
    COLUMN_LIST_OPTIONS,
    OPTION_SPECS,
    Options,
    RuntimeOptions,
    format_parameter_docs,
)

# A level of the frame's index becomes a column if one of these options names it.
COLUMN_OPTIONS = {"cyclic", "interactions", "weights", "cluster", "time"}.union(
    name for name in COLUMN_LIST_OPTIONS if name != "exclude"
)


def fit(data: Any, response: str, **options: Any) -> Model:
    """Label each column's effect on the response as zero, linear or nonlinear, and estimate it.

    Parameters
    ----------
    data : table or path
        A pandas, polars, Arrow or Dask table, a dict of columns, or a file's path.
    response : str
        A column's name, or a formula such as ``"log(wage) ~ . + s(age) - race"``.
    {options}

    Returns
    -------
    Model

    Raises
    ------
    InputError
        For any mistake in the table or the options.

    Examples
    --------
    >>> model = rankgam.fit("examples/auto_mpg.csv", "mpg", linear=["weight"])
    >>> model.structure["weight"]
    'linear'
    """
    for name in options.keys() - OPTION_SPECS.keys():
        raise TypeError(f"fit() got an unexpected keyword argument {name!r}")
    references = [response, *(options.get(name) for name in COLUMN_OPTIONS)]
    frame = with_index_columns(load_table(data), partial(_has_column_reference, references))
    if not isinstance(response, str | int):
        raise InputError(
            "The response must be a column's name or a formula. Put its values in the table."
        )
    frame, fit_options = resolve_options(frame, str(response), options)
    results = estimate_model(frame, fit_options, RuntimeOptions.from_arguments(options))
    return Model(results, frame)


def resolve_options(frame: Any, response: str, arguments: dict[str, Any]) -> tuple[Any, Options]:
    """Return `frame` with a column for each array among `arguments`, and the validated options."""
    resolved = dict(arguments)
    for option in ("weights", "cluster"):
        frame, resolved[option] = attach_column(frame, option, arguments.get(option))
    if not pd.api.types.is_list_like(arguments.get("time")):
        return frame, Options.from_arguments(response, resolved)
    frame, resolved["time"] = attach_column(frame, "time", arguments["time"])
    options = Options.from_arguments(response, resolved)
    # An array of times orders the rows, and is not a covariate.
    return frame, replace(options, exclude=(*options.exclude, resolved["time"]))


def attach_column(frame: Any, option: str, values: Any) -> tuple[Any, str | None]:
    """Return a frame that has the `values` of `option` as a column, and that column's name.

    None and a column name are passed through, and `frame` is never modified. A Series whose index
    is a permutation of the frame's is aligned by label. Any other array is aligned by position.
    """
    if values is None or isinstance(values, str):
        return frame, values
    if is_dask_frame(frame):
        raise InputError(
            f"With a Dask frame, {option} must be a column's name. Assign it to the frame."
        )
    if isinstance(values, pd.Series) and not values.index.equals(frame.index):
        has_every_label = values.index.is_unique and frame.index.isin(values.index).all()
        if has_every_label and len(values) == len(frame):
            values = values.reindex(frame.index)
    array = np.asarray(values)
    if array.shape != (len(frame),):
        raise InputError(
            f"{option} has shape {array.shape}, but the table has {len(frame):,} rows. "
            "Give one value for each row, or a column's name."
        )
    return append_column(frame, f"({option})", array)


def _has_column_reference(value: Any, name: str) -> bool:
    """Return whether `value`, a string or a nested collection of them, has `name` as a token."""
    if isinstance(value, str):
        return re.search(rf"(?<![\w.]){re.escape(name)}(?![\w.])", value) is not None
    if isinstance(value, list | tuple | dict):
        return any(_has_column_reference(item, name) for item in value)
    return False


def _document_options(function: Any) -> None:
    """List each option in the signature and docstring of `function`, for help() and editors."""
    signature = inspect.signature(function)
    positional = list(signature.parameters.values())[:-1]
    keywords = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=spec.default)
        for name, spec in OPTION_SPECS.items()
    ]
    function.__signature__ = signature.replace(parameters=[*positional, *keywords])
    docstring = function.__doc__ or ""
    function.__doc__ = docstring.replace("{options}", format_parameter_docs(OPTION_SPECS))


_document_options(fit)
