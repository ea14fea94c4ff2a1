"""The handlers of the subcommands. Each takes the parsed command line, `args`."""

import dataclasses
import os
import re
import sys
import warnings
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from typing import Any

import pandas as pd

from rankgam.cli.arguments import format_flag
from rankgam.cli.output import format_json, write_csv
from rankgam.data.names import quote_value, require_column
from rankgam.errors import ExtrapolationWarning, InputError
from rankgam.extras import require_extra
from rankgam.io.files import STANDARD_INPUT, ReadOptions, read_batches, read_table
from rankgam.io.writing import STANDARD_OUTPUT, open_atomic, to_local_path
from rankgam.model import Model, load
from rankgam.options import COLUMN_LIST_OPTIONS, OPTION_SPECS, validate_level

# A Parquet directory with at most this many values (160 MB as floats) is read into memory.
MAX_IN_MEMORY_VALUES = 20_000_000
SCHEDULER_TIMEOUT_SECONDS = 10  # so that a mistyped address fails promptly
BOOLEAN_ARGUMENTS = {"true": True, "yes": True, "false": False, "no": False, "none": False}


def print_message(text: str) -> None:
    """Print `text` to standard error, after the program's name."""
    print(f"rankgam: {text}", file=sys.stderr)


def run_fit(args: Namespace) -> None:
    """Fit a model to `args.table`, save it if requested, and display it."""
    # Imported here, so that the other subcommands do not load Numba.
    from rankgam import api
    from rankgam.compiled import notify_on_compile

    _validate_output_paths([args.table], [args.save, args.report])
    with ExitStack() as stack:
        table = _open_table(args, stack)
        stack.enter_context(
            notify_on_compile(lambda: print_message("compiling, which only a first run needs"))
        )
        model = api.fit(table, args.response, **_parse_fit_options(args, list(table.columns)))
        if args.save:
            model.save(args.save)
        _display_model(model, args)


def run_summary(args: Namespace) -> None:
    """Display the model saved at `args.model`."""
    _validate_output_paths([args.model], [args.report])
    _display_model(load(args.model), args)


def run_export(args: Namespace) -> None:
    """Write the equation of the model saved at `args.model`, in `args.format`."""
    _validate_output_paths([args.model], [args.output])
    equation = load(args.model).equation(args.format)
    with open_atomic(args.output or STANDARD_OUTPUT) as file:
        file.write(f"{equation}\n".encode())


def run_predict(args: Namespace) -> None:
    """Write predictions for `args.table` as CSV, from the model saved at `args.model`."""
    _validate_output_paths([args.model, args.table], [args.output])
    if args.interval is not None:
        validate_level(args.interval)
    model = load(args.model)
    with open_atomic(args.output or STANDARD_OUTPUT) as file:
        write_csv(_predict_batches(model, args), file)


COMMAND_HANDLERS = {
    "fit": run_fit,
    "predict": run_predict,
    "export": run_export,
    "summary": run_summary,
}


def _parse_fit_options(args: Namespace, column_names: Sequence[str]) -> dict[str, Any]:
    """Convert the flags given in `args` to keyword arguments of `rankgam.fit`."""
    options = {name: value for name in OPTION_SPECS if (value := getattr(args, name)) is not None}
    for name in options.keys() & COLUMN_LIST_OPTIONS:
        options[name] = _split_on_commas(options[name], column_names)
    if "interactions" in options:
        entries = _split_on_commas(options["interactions"])
        options["interactions"] = BOOLEAN_ARGUMENTS.get(" ".join(entries).lower(), entries)
    if "time" in options and options["time"] not in column_names:
        options["time"] = BOOLEAN_ARGUMENTS.get(options["time"].lower(), options["time"])
    for name in options.keys() & {"cyclic", "n_knots"}:
        options[name] = _parse_assignments(format_flag(name), options[name])
    if "lambdas" in options:
        options["lambdas"] = _parse_numbers("--lambdas", options["lambdas"])
    return options


def _predict_batches(model: Model, args: Namespace) -> Iterator[pd.DataFrame]:
    """Yield the `args.keep` columns and the predictions for each batch of `args.table`.

    The batches' extrapolation warnings are merged into one message, printed after the last batch.
    """
    text_columns = [
        effect.column.variable.source
        for effect in model.results.effects
        if effect.column.kind == "factor" and not effect.column.cycle
    ]
    text_columns += [*args.keep, *_split_on_commas(args.keep)]
    row_count = 0
    extrapolated_count = 0
    extrapolated_names: dict[str, None] = {}  # an ordered set
    for batch in read_batches(args.table, _build_read_options(args), text_columns):
        column_names = batch.columns.tolist()
        kept_names = _split_on_commas(args.keep, column_names)
        for name in kept_names:
            require_column(name, column_names, "--keep")
        predictions, extrapolations = _predict_batch(model, batch, args)
        for warning in extrapolations:
            extrapolated_count += warning.count
            extrapolated_names |= dict.fromkeys(warning.names)
        row_count += len(batch)
        yield pd.concat([batch[kept_names], predictions], axis=1)
    if extrapolated_count:
        merged = ExtrapolationWarning(extrapolated_count, row_count, tuple(extrapolated_names))
        print_message(str(merged))


def _predict_batch(
    model: Model, batch: pd.DataFrame, args: Namespace
) -> tuple[pd.DataFrame, list[ExtrapolationWarning]]:
    """Return the predictions that `args` requests for `batch`, and the extrapolation warnings."""
    with warnings.catch_warnings(record=True) as records:
        warnings.simplefilter("always", ExtrapolationWarning)
        values = model.predict(batch, args.center, unseen=args.unseen)
        table = pd.DataFrame({"prediction": values}, index=batch.index)
        # Intervals and quantiles would count the same rows again.
        warnings.simplefilter("ignore", ExtrapolationWarning)
        if args.interval is not None:
            intervals = model.predict_interval(batch, args.interval, unseen=args.unseen)
            table = table.join(intervals[["lower", "upper"]])
        if args.quantiles:
            levels = _parse_numbers("--quantiles", args.quantiles)
            quantiles = model.predict_quantiles(batch, levels, unseen=args.unseen)
            table = table.join(quantiles.add_prefix("q"))
    messages = (record.message for record in records)
    return table, [message for message in messages if isinstance(message, ExtrapolationWarning)]


def _display_model(model: Model, args: Namespace) -> None:
    """Write any report, and print the summary or JSON unless a file goes to standard output."""
    if args.report:
        model.report(args.report)
    if STANDARD_OUTPUT not in (args.report, getattr(args, "save", None)):
        print(format_json(model) if args.json else model.summary())


def _build_read_options(args: Namespace) -> ReadOptions:
    return ReadOptions(
        **{field.name: getattr(args, field.name) for field in dataclasses.fields(ReadOptions)}
    )


def _open_table(args: Namespace, stack: ExitStack) -> Any:
    """Return `args.table` as a pandas frame, or as a Dask frame that stays on disk.

    Dask reads Parquet files if `args.scheduler` is given, or if it is installed and a directory
    holds over `MAX_IN_MEMORY_VALUES` values. `stack` closes the scheduler's client.
    """
    read_options = _build_read_options(args)
    has_scheduler = args.scheduler is not None
    if has_scheduler or (to_local_path(args.table).is_dir() and find_spec("dask")):
        from rankgam.io.lazy import build_dask_frame, scan_parquet

        dataset = scan_parquet(args.table)
        if dataset.partitions:
            if has_scheduler:
                _connect_scheduler(args.scheduler, stack)
            if has_scheduler or dataset.row_count * len(dataset.schema) > MAX_IN_MEMORY_VALUES:
                return build_dask_frame(dataset, read_options)
    return read_table(args.table, **dataclasses.asdict(read_options))


def _connect_scheduler(address: str, stack: ExitStack) -> None:
    """Make the Dask scheduler at `address` the default until `stack` is closed."""
    distributed = require_extra("distributed", "dask")
    try:
        stack.enter_context(distributed.Client(address, timeout=SCHEDULER_TIMEOUT_SECONDS))
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot reach a Dask scheduler at {quote_value(address)}. Check the "
            "address, such as tcp://HOST:8786, and that the scheduler is running."
        ) from error


def _split_on_commas(tokens: Sequence[str], column_names: Sequence[str] = ()) -> list[str]:
    """Return the non-empty comma-separated items of `tokens`, without splitting `column_names`."""
    items = []
    for token in tokens:
        items += [token] if token in column_names else token.split(",")
    return [item for item in items if item]


def _parse_assignments(flag: str, tokens: Sequence[str]) -> float | dict[str, float]:
    """Parse `tokens` of the form COL=NUMBER to a dict, or a bare number to that number.

    Only a comma after a digit separates assignments, so that a column's name may contain one.
    """
    assignments = [
        item.rpartition("=") for token in tokens for item in re.split(r"(?<=\d),", token)
    ]
    try:
        values = {
            name: int(text) if text.isdecimal() else float(text) for name, _, text in assignments
        }
    except ValueError as error:
        raise InputError(
            f"{flag} is {quote_value(' '.join(tokens))}. Write as in hour=24."
        ) from error
    return values[""] if values.keys() == {""} else values


def _parse_numbers(flag: str, tokens: Sequence[str]) -> list[float]:
    try:
        return [float(item) for item in _split_on_commas(tokens)]
    except ValueError as error:
        raise InputError(
            f"{flag} is {quote_value(' '.join(tokens))}. Give numbers, such as 0.1 0.9."
        ) from error


def _validate_output_paths(inputs: list[str], outputs: list[str | None]) -> None:
    """Raise `InputError` if an output would replace an input or another output.

    The directory of each of `outputs` must exist too. Handlers call this before any other work.
    """
    used_paths = {
        os.path.realpath(to_local_path(path)) for path in inputs if path != STANDARD_INPUT
    }
    for path in outputs:
        if not path or path == STANDARD_OUTPUT:
            continue
        real_path = os.path.realpath(to_local_path(path))
        if real_path in used_paths:
            raise InputError(
                f"Writing {quote_value(path)} would replace another file of this command. "
                "Choose another name."
            )
        if not os.path.isdir(os.path.dirname(real_path)):
            raise InputError(
                f"Cannot write {quote_value(path)}: its directory does not exist. Create it first."
            )
        used_paths.add(real_path)
