"""One fit from a data frame to `Results`: reading, sampling, selection and inference."""

import math
import warnings
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd

from rankgam.arrays import Floats
from rankgam.data.blocks import read_block
from rankgam.data.columns import (
    MAX_DISTINCT_LEVEL_FRACTION,
    infer_column_date_order,
    to_float_array,
)
from rankgam.data.dates import to_datetimes
from rankgam.data.frames import is_dask_frame
from rankgam.data.names import quote_value
from rankgam.data.schema import infer_schema
from rankgam.default_method import fit_default
from rankgam.design.rows.partitions import LocalRunner, Partitions
from rankgam.design.rows.table import ParsedPartition, Table, build_table
from rankgam.engine.problem.dependence_candidates import (
    NO_DEPENDENCE_CANDIDATES,
    find_dependence_candidates,
)
from rankgam.engine.problem.fixed_columns import restrict_fixed_columns
from rankgam.engine.variance.score_variance import has_coarse_ties
from rankgam.errors import ConvergenceWarning, InputError, RankGAMWarning
from rankgam.finalise import build_results
from rankgam.link_choice import choose_response_units
from rankgam.losses.functions import NAMED_LOSSES
from rankgam.options import Options, RuntimeOptions
from rankgam.published.estimator import fit_published
from rankgam.results import Results
from rankgam.runtime import (
    limit_blas_threads,
    open_thread_pool,
    resolve_thread_count,
    show_progress,
)

PROBED_PARTITION_COUNT = 12  # enough to infer the schema of an all-numeric Dask frame
CHUNK_ROWS = 65_536  # long enough that threads seldom wait for the interpreter lock


def estimate_model(
    frame: Any,
    options: Options,
    runtime_options: RuntimeOptions,
    allow_degenerate_response: bool = False,
    interaction_candidates: Collection[tuple[int, int]] | None = None,
    detect_dependence: bool = True,
    detect_duplicates: bool = True,
) -> Results:
    """Fit the model that `options` describes to `frame`, a pandas or a Dask frame.

    `allow_degenerate_response` accepts a response with only one or two values.
    `interaction_candidates` restricts the search for interactions to these pairs of column indexes.
    Without `detect_dependence`, there is no search for replicate effects or autocorrelation.
    Without `detect_duplicates`, identical rows are independent, as they are with frequency weights
    and in the published method.
    """
    is_published = options.method == "scad"
    loss = NAMED_LOSSES.get(options.loss)
    drop_duplicates = detect_duplicates and not is_published and options.weight_type != "frequency"
    with (
        limit_blas_threads(),
        open_thread_pool(resolve_thread_count(runtime_options.n_jobs)) as thread_pool,
        show_progress("Fitting, step", None, runtime_options.progress) as on_pass,
    ):
        if is_dask_frame(frame):
            table = _build_table_on_dask(frame, options, on_pass, drop_duplicates)
        else:
            runner = LocalRunner(thread_pool)
            table = build_table_in_memory(frame, options, runner, on_pass, drop_duplicates)
        table = restrict_fixed_columns(table)
        dependence = NO_DEPENDENCE_CANDIDATES if is_published else find_dependence_candidates(table)
        units = choose_response_units(table, options.link, options.bounds, loss, dependence)
        if not allow_degenerate_response:
            _check_response_varies(table.schema.response.name, units.distinct_values)
        if is_published:
            knot_count = options.n_knots if isinstance(options.n_knots, int) else None
            outcome = fit_published(table, units, loss, options.lambdas, knot_count)
        else:
            if options.interactions is not True:
                interaction_candidates = ()
            if not detect_dependence:
                dependence = replace(dependence, identifiers={}, time_candidates=())
            min_effect = options.min_effect / units.scale
            outcome = fit_default(
                table, units, loss, options.quantile, min_effect, interaction_candidates, dependence
            )
        results = build_results(table, units, outcome, options)
    if not outcome.fit.converged:
        message = "The fit stopped at its iteration limit. Try loss='wilcoxon', or fewer columns."
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    if is_published and options.loss != "squared" and has_coarse_ties(outcome.problem, outcome.fit):
        message = (
            "The response is heavily tied, which biases the published estimator towards the tied "
            "values. Use method='auto'."
        )
        warnings.warn(message, RankGAMWarning, stacklevel=3)
    return results


def build_table_in_memory(
    frame: pd.DataFrame,
    options: Options,
    runner: LocalRunner,
    on_pass: Callable[[], None],
    drop_duplicates: bool = False,
) -> Table:
    """Return `frame` as a `Table`, in partitions of `CHUNK_ROWS` rows that `runner` processes.

    `on_pass` is called on every pass over the rows. `drop_duplicates` is as in `build_table`.
    """
    schema = infer_schema(frame, options)
    block, missing_counts = read_block(frame, schema)
    blocks = [block]
    if len(block) > CHUNK_ROWS:
        starts = range(0, len(block), CHUNK_ROWS)
        blocks = [block.take_rows(slice(start, start + CHUNK_ROWS)) for start in starts]
    # The counts are summed over partitions, so only the first carries them.
    parsed = [(blocks[0], missing_counts), *((other, {}) for other in blocks[1:])]
    partitions = Partitions[ParsedPartition](parsed, runner, on_pass)
    return build_table(partitions, schema, options.random_state, len(block), drop_duplicates)


def _build_table_on_dask(
    frame: Any, options: Options, on_pass: Callable[[], None], drop_duplicates: bool
) -> Table:
    """Return the Dask `frame` as a `Table`, with a schema that is inferred from a sample."""
    from rankgam.design.rows.dask_runner import (
        DaskRunner,
        find_repeating_columns,
        sample_partitions,
    )

    on_pass()
    is_numeric = all(dtype.kind in "fiu" for dtype in frame.dtypes)
    stride = math.ceil(frame.npartitions / PROBED_PARTITION_COUNT) if is_numeric else 1
    sample = sample_partitions(frame, partition_stride=stride)
    schema = infer_schema(sample, options)

    # An identifier repeats less often in a sample than in the table, and may pass for free text.
    ignored = [column.name for column in schema.columns if column.kind == "ignored"]
    if ignored and (ids := find_repeating_columns(frame, ignored, MAX_DISTINCT_LEVEL_FRACTION)):
        schema = infer_schema(sample.astype(dict.fromkeys(ids, "category")), options)

    # One partition may hold only ambiguous dates, so the sample decides the order of their fields.
    date_orders = {
        column.name: infer_column_date_order(sample[column.name], column.name)
        for column in (*schema.columns, schema.external_time_column)
        if column and column.kind == "date" and sample[column.name].dtype.kind != "M"
    }
    delayed = frame[schema.get_source_names()].to_delayed()
    partitions = Partitions[pd.DataFrame](delayed, DaskRunner(), on_pass)
    if date_orders:
        partitions = partitions.map_partitions(partial(_parse_date_columns, date_orders))
    parsed = partitions.map_partitions(partial(read_block, schema=schema))
    return build_table(parsed, schema, options.random_state, math.inf, drop_duplicates)


def _parse_date_columns(date_orders: dict[str, str], frame: pd.DataFrame) -> pd.DataFrame:
    """Return `frame` with each column in `date_orders` parsed as dates in its order of fields."""
    dates = {
        name: to_datetimes(to_float_array(frame[name], name, "date", order))
        for name, order in date_orders.items()
    }
    return pd.concat([frame.drop(columns=list(dates)), pd.DataFrame(dates, frame.index)], axis=1)


def _check_response_varies(response_name: str, values: Floats) -> None:
    """Raise `InputError` unless the response has at least three distinct `values`."""
    name = quote_value(response_name)
    if len(values) == 1:
        raise InputError(
            f"The response {name} is constant: every row has {values[0]:g}. Choose another."
        )
    if len(values) == 2:
        raise InputError(
            f"The response {name} has only two values, {values[0]:g} and {values[1]:g}. rankgam "
            "models a quantity; use a classifier, such as a logistic regression."
        )
