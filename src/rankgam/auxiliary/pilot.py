"""The first fit of the default method, on all the rows of a small table or a pilot sample."""

from rankgam.auxiliary.confounders import require_confounders
from rankgam.design.rows.table import Table
from rankgam.design.terms.knots import choose_interval_count
from rankgam.engine.loop import fit_candidates, initialise_state
from rankgam.engine.problem.dependence_candidates import DependenceCandidates
from rankgam.engine.problem.problem import Problem, build_problem
from rankgam.engine.problem.units import ResponseUnits
from rankgam.engine.state import State
from rankgam.losses.functions import Loss


def fit_pilot(
    table: Table, units: ResponseUnits, loss: Loss | None, dependence: DependenceCandidates
) -> tuple[Problem, State]:
    """Return the problem for all of `table`, and a fit of the plausible terms to its pilot."""
    interval_count = choose_interval_count(units.row_count)
    problem = require_confounders(build_problem(table, units, interval_count, False, dependence))
    return problem, fit_candidates(initialise_state(problem.to_pilot(), loss))
