"""Tests of the random effects, which decide whether predictions include them."""

from dataclasses import dataclass
from typing import NamedTuple

from scipy.special import chdtrc

from rankgam.design.terms.random_effects import GroupEffect
from rankgam.engine.variance.reml import RemlSolution, compute_group_p_value, solve_mixed_model
from rankgam.outcome import MethodOutcome


class GroupTest(NamedTuple):
    """The p-value of a random effect's variance, and whether predictions include the effect."""

    p_value: float
    is_predicted: bool


@dataclass(frozen=True, eq=False)
class GroupTests:
    """The mixed-model `solution` at a fit, and the `tests` of its groupings.

    `tests` is keyed by the index among the prior's components.
    """

    solution: RemlSolution
    tests: dict[int, GroupTest]


def compute_group_tests(outcome: MethodOutcome) -> GroupTests | None:
    """Test the groupings. Return None if the fit has no random effects."""
    components = outcome.fit.random_effects_prior.components
    if not components:
        return None
    solution = solve_mixed_model(outcome.problem.rows, outcome.fit)
    tests = {}
    for index, component in enumerate(components):
        if isinstance(component, GroupEffect):
            p_value = compute_group_p_value(solution, index)
            tests[index] = GroupTest(p_value, _is_predicted(outcome, component, p_value))
    return GroupTests(solution, tests)


def _is_predicted(outcome: MethodOutcome, grouping: GroupEffect, p_value: float) -> bool:
    """Return whether `grouping` was forced, was established in selection, or is significant."""
    is_forced = grouping.origin in ("named", "cells") or grouping.is_unpenalised
    is_detected_id = grouping.columns[0] in outcome.id_codes
    effect_ids = outcome.fit.random_effects_prior.locations
    has_dependants = sum(each.group_columns == grouping.columns for each in effect_ids) > 1
    if is_forced or is_detected_id or has_dependants or grouping.group_means.size:
        return True
    return bool(p_value < chdtrc(1, outcome.problem.term_set.line_threshold))
