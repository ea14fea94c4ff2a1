"""Resolution of the formula and the options into requests on the covariates.

`variables` are always the covariates, which column indices refer to, and `column_names` are the
names of all the table's columns.
"""

from itertools import chain
from typing import Literal

from rankgam.data.formula import Formula, RandomEffectSpec, Variable
from rankgam.data.names import quote_value, require_column
from rankgam.errors import InputError
from rankgam.limits import MAX_FORCED_INTERACTIONS, MAX_NESTING
from rankgam.options import Options

# A "free" term is subject to selection. "force" keeps it in the model in any form, and "linear"
# and "nonlinear" in that form. "interaction" marks a column of a requested interaction, which is
# kept like a forced one but has no search for confounders. "random" marks a grouping column.
TermRequest = Literal["free", "force", "linear", "nonlinear", "interaction", "random"]


def resolve_covariates(
    formula: Formula,
    options: Options,
    random_effects: list[RandomEffectSpec],
    column_names: list[str],
) -> list[Variable]:
    """Return the covariates of `formula` and the columns of `random_effects`, less the excluded.

    The weights and the cluster are covariates only if the formula or an option names them as such.
    """
    random_columns = {
        name
        for effect in random_effects
        for name in (*effect.groups, effect.slope)
        if name in column_names
    }
    explicit_columns = formula.explicit_columns.union(
        random_columns,
        options.linear,
        options.nonlinear,
        options.force,
        options.categorical,
        *_get_listed_interactions(options),
    )
    excluded = {*options.exclude, *({options.weights, options.cluster} - explicit_columns)}
    formula_columns = {variable.source for variable in (formula.response, *formula.covariates)}
    added_columns = random_columns - formula_columns
    added = (Variable(name, name) for name in column_names if name in added_columns)
    return [
        variable for variable in (*formula.covariates, *added) if variable.source not in excluded
    ]


def resolve_random_effects(
    formula: Formula, options: Options, column_names: list[str]
) -> list[RandomEffectSpec]:
    """Return the random effects of `formula` and of `options.random_effects`.

    The option has the syntax "a/b:x", unless a column's own name contains those characters.
    """
    random_effects = list(formula.random_effects)
    for text in options.random_effects:
        grouping, _, slope = (text, "", "") if text in column_names else text.partition(":")
        groups = (grouping,) if grouping in column_names else tuple(grouping.split("/"))
        random_effects.append(RandomEffectSpec(groups, slope or None))
    if random_effects and options.method == "scad":
        raise InputError("The published method has no random effects. Use C(), or method='auto'.")
    for effect in random_effects:
        has_duplicate = len({*effect.groups, effect.slope}) <= len(effect.groups)
        if has_duplicate or len(effect.groups) > MAX_NESTING:
            raise InputError(
                f"The random effect of {quote_value('/'.join(effect.groups))} names a column "
                f"twice, or nests more than {MAX_NESTING}. Name each once."
            )
    return random_effects


def resolve_groupings(
    random_effects: list[RandomEffectSpec], variables: list[Variable], column_names: list[str]
) -> dict[tuple[int, ...], tuple[int, ...]]:
    """Map the column indices of each grouping to the column indices of its random slopes.

    As in lme4, a/b expands to two groupings: a, and b within a.
    """
    indices = {variable.name: index for index, variable in enumerate(variables)}

    def get_index(name: str) -> int:
        return indices[_resolve_variable_name("random_effects", name, variables, column_names)]

    groupings: dict[tuple[int, ...], set[int]] = {}
    for groups, slope in random_effects:
        for depth in range(1, len(groups) + 1):
            slopes = groupings.setdefault(tuple(map(get_index, groups[:depth])), set())
            if slope is not None:
                slopes.add(get_index(slope))
    return {grouping: tuple(sorted(groupings[grouping])) for grouping in sorted(groupings)}


def resolve_fixed_groupings(
    formula: Formula, options: Options, random_effects: list[RandomEffectSpec]
) -> set[str]:
    """Return the inner columns of nestings that are also requested as fixed terms.

    The outermost column of a nesting is a grouping by itself, which would duplicate its term.
    """
    inner = {name for effect in random_effects for name in effect.groups[1:]}
    outermost = {effect.groups[0] for effect in random_effects}
    requested = formula.fixed_names.union(options.force, *_get_listed_interactions(options))
    return (inner - outermost) & requested


def resolve_variable_names(
    role: str, requested: tuple[str, ...], variables: list[Variable], column_names: list[str]
) -> set[str]:
    """Return the names of the `variables` that are `requested`, by name or by source column.

    Raise `InputError` for a name that is not a covariate; `role` says where it was given.
    """
    if not requested:
        return set()
    variable_names = {variable.source: variable.name for variable in variables}
    variable_names |= {variable.name: variable.name for variable in variables}
    for name in requested:
        if name not in variable_names:
            require_column(name, column_names, role)
            raise InputError(
                f"Column {quote_value(name)} is named in {role}, but is not a covariate: it is the "
                "response, or was left out. Name it in one place only."
            )
    return {variable_names[name] for name in requested}


def resolve_interactions(
    formula: Formula, options: Options, variables: list[Variable], column_names: list[str]
) -> tuple[tuple[int, int], ...]:
    """Return the two column indices of each forced interaction, sorted and without duplicates."""
    forced = formula.interactions + _get_listed_interactions(options)
    if options.method == "scad" and (forced or options.interactions):
        raise InputError(
            "The published method is additive. Remove the interactions, or use method='auto'."
        )
    if len(forced) > MAX_FORCED_INTERACTIONS:
        raise InputError(
            f"{len(forced):,} interactions are forced; the limit is {MAX_FORCED_INTERACTIONS}. "
            "Name fewer, and let the search find the rest."
        )
    indices = {variable.name: index for index, variable in enumerate(variables)}
    interactions = set()
    for interaction in forced:
        names = resolve_variable_names("an interaction", interaction, variables, column_names)
        if len(names) < 2:
            raise InputError(
                f"Column {quote_value(interaction[0])} cannot interact with itself. "
                "Use s() for a smooth term."
            )
        first, second = sorted(indices[name] for name in names)
        interactions.add((first, second))
    return tuple(sorted(interactions))


def resolve_term_requests(
    formula: Formula,
    options: Options,
    random_effects: list[RandomEffectSpec],
    variables: list[Variable],
    column_names: list[str],
) -> dict[str, TermRequest]:
    """Return the request of each variable that is not "free", keyed by the variable's name.

    The variable of a random slope is forced, and so is a fixed term that is part of a nesting.
    "force" overrides "interaction", and any other request overrides both.
    """

    def resolve_names(role: str, requested: tuple[str, ...]) -> set[str]:
        return resolve_variable_names(role, requested, variables, column_names)

    linear = resolve_names("linear", formula.linear + options.linear)
    nonlinear = resolve_names("nonlinear", formula.nonlinear + options.nonlinear)
    _check_disjoint(linear, nonlinear, "linear and nonlinear")
    groups = tuple(name for effect in random_effects for name in effect.groups)
    slopes = tuple(effect.slope for effect in random_effects if effect.slope is not None)
    grouping_names = resolve_names("random_effects", groups)
    _check_disjoint(grouping_names, linear | nonlinear, "a grouping factor and a numeric term")
    forced = resolve_names("force", options.force) | resolve_names("random_effects", slopes)
    interactions = formula.interactions + _get_listed_interactions(options)
    parents = resolve_names("an interaction", tuple(chain.from_iterable(interactions)))
    requests: dict[str, TermRequest] = dict.fromkeys(parents, "interaction")
    requests.update(dict.fromkeys(forced, "force"))
    requests.update(dict.fromkeys(grouping_names, "random"))
    fixed_groupings = resolve_fixed_groupings(formula, options, random_effects)
    requests.update(dict.fromkeys(fixed_groupings, "force"))
    requests.update(dict.fromkeys(linear, "linear"))
    requests.update(dict.fromkeys(nonlinear, "nonlinear"))
    return requests


def resolve_shape_constraints(
    options: Options, variables: list[Variable], column_names: list[str]
) -> dict[str, tuple[float | None, int]]:
    """Return (period, sign) for each cyclic or monotone variable, keyed by its name.

    The sign is 1 for an increasing effect, -1 for a decreasing one, and otherwise 0.
    """
    periods = {
        _resolve_variable_name("cyclic", name, variables, column_names): period
        for name, period in options.cyclic
    }
    increasing = resolve_variable_names("increasing", options.increasing, variables, column_names)
    decreasing = resolve_variable_names("decreasing", options.decreasing, variables, column_names)
    _check_disjoint(increasing, decreasing, "increasing and decreasing")
    return {
        name: (periods.get(name), (name in increasing) - (name in decreasing))
        for name in {*periods, *increasing, *decreasing}
    }


def resolve_knot_counts(
    options: Options, variables: list[Variable], column_names: list[str]
) -> dict[str, int]:
    """Return the interior knot counts that `options.n_knots` fixes, keyed by variable name."""
    if isinstance(options.n_knots, int):
        return {variable.name: options.n_knots for variable in variables}
    return {
        _resolve_variable_name("n_knots", name, variables, column_names): count
        for name, count in options.n_knots or ()
    }


def _resolve_variable_name(
    role: str, name: str, variables: list[Variable], column_names: list[str]
) -> str:
    return resolve_variable_names(role, (name,), variables, column_names).pop()


def _get_listed_interactions(options: Options) -> tuple[tuple[str, str], ...]:
    return () if isinstance(options.interactions, bool) else options.interactions


def _check_disjoint(first: set[str], second: set[str], description: str) -> None:
    """Raise `InputError` if a name is in both sets, whose requests `description` names."""
    if conflicts := first & second:
        raise InputError(f"Column {quote_value(min(conflicts))} is both {description}. Choose one.")
