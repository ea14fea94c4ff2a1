"""The options of a fit, each declared once.

`rankgam.fit`, the scikit-learn estimator and the command derive their parameters, flags and help
from these declarations. Each validator takes an option's name, for its error message, and the
user's value. It returns the value in the form that is stored, or raises `InputError`.
"""

import math
import numbers
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any

from rankgam.errors import InputError
from rankgam.limits import MAX_KNOTS, MAX_MAGNITUDE, MAX_QUANTILES, MAX_THREADS, MIN_QUANTILE_LEVEL

OptionValidator = Callable[[str, Any], Any]


def require_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    """Raise `InputError` unless `value` is one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} is {value!r}. Choose one of: {', '.join(choices)}.")


def validate_integer(name: str, value: Any, minimum: int, maximum: int) -> int:
    """Return `value` as an int from `minimum` to `maximum` inclusive."""
    if not isinstance(value, numbers.Integral) or not minimum <= int(value) <= maximum:
        raise InputError(f"{name} is {value!r}. Give an integer from {minimum} to {maximum:,}.")
    return int(value)


def validate_level(level: Any) -> float:
    """Return the confidence `level` as a float strictly between 0 and 1."""
    if not isinstance(level, numbers.Real) or not 0 < float(level) < 1:
        raise InputError(f"The level is {level!r}. Give a number between 0 and 1, such as 0.95.")
    return float(level)


def validate_quantile_levels(values: Any) -> list[float]:
    """Return `values`, which is one quantile level or several, as a list of floats."""
    levels = list(values) if isinstance(values, Iterable) else [values]
    if not 0 < len(levels) <= MAX_QUANTILES:
        raise InputError(f"There are {len(levels):,} quantiles. Give from 1 to {MAX_QUANTILES}.")
    return [_validate_quantile_level("A quantile", level) for level in levels]


def _validate_quantile_level(name: str, value: Any) -> float:
    minimum, maximum = MIN_QUANTILE_LEVEL, 1 - MIN_QUANTILE_LEVEL
    if not isinstance(value, numbers.Real) or not minimum <= float(value) <= maximum:
        raise InputError(f"{name} is {value!r}. Give a number from {minimum} to {maximum}.")
    return float(value)


def _validate_non_negative(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        raise InputError(f"{name} is {value!r}. Give a finite number that is not negative.")
    return float(value)


def _validate_period(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or not 1 / MAX_MAGNITUDE < float(value) < MAX_MAGNITUDE:
        raise InputError(f"{name} is {value!r}. Give its period, a positive number such as 24.")
    return float(value)


def _validate_boolean(name: str, value: Any) -> bool:
    if isinstance(value, Iterable) or value not in (True, False):
        raise InputError(f"{name} is {value!r}. Give True or False.")
    return bool(value)


def _validate_column_names(name: str, value: Any) -> tuple[str, ...]:
    if not isinstance(value, Iterable):
        raise InputError(f"{name} is {value!r}. Give a list of column names.")
    return (value,) if isinstance(value, str) else tuple(map(str, value))


def _validate_interactions(name: str, value: Any) -> bool | tuple[tuple[str, str], ...]:
    """Return `value` as a bool, or as pairs of column names. An entry is two names, or "a:b"."""
    if not isinstance(value, Iterable):
        if value in (True, False):
            return bool(value)
        value = [value]
    interactions = []
    for entry in [value] if isinstance(value, str) else value:
        columns = entry.split(":") if isinstance(entry, str) else entry
        if not isinstance(columns, Collection) or len(columns) != 2:
            raise InputError(
                f"{name} holds {entry!r}. Give True, False, or pairs such as [('a', 'b')]."
            )
        first, second = map(str, columns)
        interactions.append((first, second))
    return tuple(interactions)


def _validate_random_effects(name: str, value: Any) -> tuple[str, ...]:
    """Return `value` as strings. An entry (grouping factor, slope column) becomes "g:x"."""
    if not isinstance(value, Iterable):
        raise InputError(f"{name} is {value!r}. Give a list such as ['g'] or ['g', 'g:x'].")
    entries = [value] if isinstance(value, str) else value
    return tuple(
        ":".join(map(str, entry)) if isinstance(entry, list | tuple) else str(entry)
        for entry in entries
    )


def _validate_time(name: str, value: Any) -> str | bool:
    """Return `value`, which may be a NumPy scalar, as a bool or as a column name."""
    scalar = value.item() if hasattr(value, "item") else value
    return scalar if isinstance(scalar, bool) else str(value)


def _validate_by_column(
    name: str, values: Mapping[Any, Any], validate: OptionValidator
) -> tuple[tuple[str, Any], ...]:
    """Return the items of `values` as (column name, value), with `validate` applied to each."""
    return tuple(
        (str(column), validate(f"{name} of {column!r}", value)) for column, value in values.items()
    )


def _validate_cyclic(name: str, value: Any) -> tuple[tuple[str, float], ...]:
    if not isinstance(value, Mapping):
        raise InputError(f"{name} is {value!r}. Give a dict such as {{'hour': 24}}.")
    return _validate_by_column(name, value, _validate_period)


def _validate_knot_counts(name: str, value: Any) -> int | tuple[tuple[str, int], ...]:
    validate_count = partial(validate_integer, minimum=0, maximum=MAX_KNOTS)
    if isinstance(value, Mapping):
        return _validate_by_column(name, value, validate_count)
    return validate_count(name, value)


def _validate_lambdas(name: str, value: Any) -> tuple[float, float]:
    lambdas = list(value) if isinstance(value, Iterable) else []
    if len(lambdas) != 2:
        raise InputError(f"{name} is {value!r}. Give two numbers, such as (0.1, 0.01).")
    return (
        _validate_non_negative("The first lambda", lambdas[0]),
        _validate_non_negative("The second lambda", lambdas[1]),
    )


@dataclass(frozen=True)
class OptionSpec:
    """The declaration of one option.

    `type`, `help` and `default` are shown in signatures, docstrings and the command's help.
    `validate` converts any value but None to that of the field. `flag_settings` holds the keyword
    arguments of argparse's `add_argument`, other than `help` and `choices`.
    """

    type: str
    help: str
    default: Any = None
    validate: OptionValidator = lambda name, value: value
    choices: tuple[str, ...] = ()
    flag_settings: dict[str, Any] = field(default_factory=dict)


def _build_list_flag(metavar: str) -> dict[str, Any]:
    """Return argparse's settings for a repeatable flag that takes one or more values."""
    return {"nargs": "+", "action": "extend", "metavar": metavar}


def _declare_option(field_default: Any, spec: OptionSpec) -> Any:
    """Return a dataclass field that carries `spec`, and is `field_default` if None is given."""
    return field(default=field_default, metadata={"spec": spec})


def _declare_column_list(help: str) -> Any:
    spec = OptionSpec(
        "list of str", help, validate=_validate_column_names, flag_settings=_build_list_flag("COL")
    )
    return _declare_option((), spec)


def _declare_column(help: str) -> Any:
    spec = OptionSpec("str or array-like", help, flag_settings={"metavar": "COL"})
    return _declare_option(None, spec)


def _declare_choice(choices: tuple[str, ...], help: str, has_derived_default: bool = False) -> Any:
    """Return a field that defaults to the first of `choices`.

    If `has_derived_default`, the default depends on other options, and signatures show None.
    """
    type_text = "{" + ", ".join(map(repr, choices)) + "}"
    default = None if has_derived_default else choices[0]
    return _declare_option(choices[0], OptionSpec(type_text, help, default, choices=choices))


def _declare_integer(default: int | None, minimum: int, maximum: int, help: str) -> Any:
    validate = partial(validate_integer, minimum=minimum, maximum=maximum)
    spec = OptionSpec("int", help, default, validate, flag_settings={"type": int, "metavar": "N"})
    return _declare_option(default, spec)


@dataclass(frozen=True)
class Options:
    """The validated arguments of `rankgam.fit`, with defaults filled in.

    `weights`, `cluster` and `time` hold column names, even if the user gave arrays.
    """

    response: str
    linear: tuple[str, ...] = _declare_column_list(
        "Columns that are forced into the model as linear terms."
    )
    nonlinear: tuple[str, ...] = _declare_column_list(
        "Columns that are forced into the model as smooth terms."
    )
    force: tuple[str, ...] = _declare_column_list(
        "Columns that are forced into the model; their form is selected."
    )
    cyclic: tuple[tuple[str, float], ...] = _declare_option(
        (),
        OptionSpec(
            "dict",
            "Columns with a periodic effect, each with its period, as in {'hour': 24} or hour=24.",
            validate=_validate_cyclic,
            flag_settings=_build_list_flag("COL=PERIOD"),
        ),
    )
    increasing: tuple[str, ...] = _declare_column_list("Columns with a non-decreasing effect.")
    decreasing: tuple[str, ...] = _declare_column_list("Columns with a non-increasing effect.")
    categorical: tuple[str, ...] = _declare_column_list("Numeric columns to treat as factors.")
    exclude: tuple[str, ...] = _declare_column_list("Columns to exclude from the model.")
    interactions: bool | tuple[tuple[str, str], ...] = _declare_option(
        False,
        OptionSpec(
            "bool or list of pairs",
            "Whether to search for two-way interactions, or exactly which to fit, each as two "
            "names or as a:b. The default is true, and false for scad.",
            validate=_validate_interactions,
            flag_settings=_build_list_flag("A:B"),
        ),
    )
    weights: str | None = _declare_column("Case weights. A row of weight 0 is dropped.")
    weight_type: str = _declare_choice(
        ("sampling", "frequency", "precision"),
        "Whether only the weights' ratios matter, they count rows, or they are inverse variances.",
    )
    cluster: str | None = _declare_column("Labels of clusters, within which rows are dependent.")
    random_effects: tuple[str, ...] = _declare_option(
        (),
        OptionSpec(
            "list of str",
            "Grouping factors that get random intercepts. g:x adds a random slope in x, and a/b "
            "nests b in a.",
            validate=_validate_random_effects,
            flag_settings=_build_list_flag("COL"),
        ),
    )
    time: str | bool = _declare_option(
        True,
        OptionSpec(
            "str, array-like or bool",
            "The time index of autocorrelated errors, or false for none. By default it is "
            "detected among the dates and the columns that number the rows.",
            validate=_validate_time,
            flag_settings={"metavar": "COL"},
        ),
    )
    link: str = _declare_choice(
        ("identity", "log", "sqrt", "auto"),
        "The scale on which effects are additive. Predictions are in the response's units.",
    )
    bounds: bool = _declare_option(
        True,
        OptionSpec(
            "bool",
            "Whether to detect lower and upper censoring limits of the response. The default is "
            "true, and false for scad.",
            validate=_validate_boolean,
        ),
    )
    quantile: float = _declare_option(
        0.5,
        OptionSpec(
            "float",
            "The quantile whose effects are estimated.",
            default=0.5,
            validate=_validate_quantile_level,
            flag_settings={"type": float, "metavar": "Q"},
        ),
    )
    missing: str = _declare_choice(
        ("keep", "drop"),
        "How to treat rows with a missing covariate. The default is keep, and drop for scad.",
        has_derived_default=True,
    )
    method: str = _declare_choice(
        ("auto", "scad"), "The default method, or the published estimator."
    )
    loss: str = _declare_choice(
        ("adaptive", "wilcoxon", "normal_scores", "sign", "squared"),
        "The score function. The default is adaptive, and wilcoxon for scad.",
        has_derived_default=True,
    )
    lambdas: tuple[float, float] | None = _declare_option(
        None,
        OptionSpec(
            "pair of float",
            "The two SCAD penalties, free of units. Fixing them selects scad.",
            validate=_validate_lambdas,
            flag_settings={"nargs": "+", "metavar": "L"},
        ),
    )
    n_knots: int | tuple[tuple[str, int], ...] | None = _declare_option(
        None,
        OptionSpec(
            "int or dict",
            "The number of interior knots of every spline, or by column as in {'date': 5} or "
            "date=5. It is otherwise tuned.",
            validate=_validate_knot_counts,
            flag_settings=_build_list_flag("[COL=]N"),
        ),
    )
    min_effect: float = _declare_option(
        0.0,
        OptionSpec(
            "float",
            "The minimum root mean square, in units of the response, of an effect or of its "
            "smooth component.",
            validate=_validate_non_negative,
            flag_settings={"type": float, "metavar": "SIZE"},
        ),
    )
    covariance: str = _declare_choice(
        ("robust", "iid"),
        "The covariance estimator. The default is robust, and iid for scad without clusters or "
        "sampling weights.",
        has_derived_default=True,
    )
    unseen: str = _declare_choice(
        ("error", "average"), "How predictions treat a factor level that the fit did not see."
    )
    random_state: int = _declare_integer(0, 0, 2**63, "The seed for subsampling a large table.")

    @staticmethod
    def from_arguments(response: str, arguments: dict[str, Any]) -> Options:
        """Validate the user's `arguments`, and fill in the defaults that depend on the method.

        A value of None selects the default. Giving `lambdas` implies `method="scad"`.
        """
        values = _validate_arguments(Options, arguments)
        if "lambdas" in values:
            values["method"] = "scad"
        is_scad = values.get("method") == "scad"
        if is_scad:
            values = {"loss": "wilcoxon", "bounds": False, "missing": "drop"} | values
            has_sampling_weights = (
                "weights" in values and values.get("weight_type", "sampling") == "sampling"
            )
            if not has_sampling_weights and "cluster" not in values:
                values.setdefault("covariance", "iid")
        values.setdefault("interactions", not is_scad)
        options = Options(response, **values)
        _reject_conflicts(options)
        return options


@dataclass(frozen=True)
class RuntimeOptions:
    """The options that do not affect the results, and so are not stored with them."""

    n_jobs: int | None = _declare_integer(
        None,
        -MAX_THREADS,
        MAX_THREADS,
        "Threads for a large table; -1 is all. The default is the available cores, up to eight.",
    )
    progress: bool | None = _declare_option(
        None,
        OptionSpec(
            "bool",
            "Whether to show progress. By default a long fit does, on a terminal or notebook.",
        ),
    )

    @staticmethod
    def from_arguments(arguments: dict[str, Any]) -> RuntimeOptions:
        """Validate the runtime options among `arguments`, ignoring the other keys."""
        return RuntimeOptions(**_validate_arguments(RuntimeOptions, arguments))


def _reject_conflicts(options: Options) -> None:
    """Raise `InputError` if `options` holds two settings that cannot be combined."""
    if options.method == "scad":
        unsupported = {
            "min_effect": options.min_effect,
            "cyclic": options.cyclic,
            "increasing": options.increasing,
            "decreasing": options.decreasing,
            "bounds": options.bounds,
            "time": isinstance(options.time, str),
            "link": options.link != "identity",
            "quantile": options.quantile != 0.5,
            "missing='keep'": options.missing == "keep",
        }
        for name, is_requested in unsupported.items():
            if is_requested:
                raise InputError(
                    f"{name} is not supported by the published method, which method='scad' or "
                    "lambdas select. Leave one out."
                )
    if options.quantile != 0.5 and options.loss != "adaptive":
        raise InputError("A quantile has scores of its own. Leave out loss, or quantile.")
    if options.covariance == "iid" and options.cluster is not None:
        raise InputError("covariance='iid' would ignore the clusters. Leave out one of the two.")


def _get_specs(options_class: type[Any]) -> dict[str, OptionSpec]:
    return {
        option.name: option.metadata["spec"] for option in fields(options_class) if option.metadata
    }


def _validate_arguments(options_class: type[Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the validated `arguments` that are options of `options_class` and are not None."""
    values = {}
    for name, spec in _get_specs(options_class).items():
        if (value := arguments.get(name)) is not None:
            if spec.choices:
                require_choice(name, value, spec.choices)
            values[name] = spec.validate(name, value)
    return values


def format_parameter_docs(specs: dict[str, OptionSpec]) -> str:
    """Return an entry of a numpydoc Parameters section for each of `specs`."""
    entries = []
    for name, spec in specs.items():
        default = "optional" if spec.default is None else f"default {spec.default!r}"
        entries.append(f"{name} : {spec.type}, {default}\n    {spec.help}")
    return "\n".join(entries)


OPTION_SPECS = _get_specs(Options) | _get_specs(RuntimeOptions)
COLUMN_LIST_OPTIONS = tuple(
    name
    for name, spec in OPTION_SPECS.items()
    if spec.validate in (_validate_column_names, _validate_random_effects)
)
