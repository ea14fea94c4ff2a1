"""The units of the response, with the choice of a link by additive fits of a pilot sample."""

from rankgam.auxiliary.link import choose_link, evaluate_link
from rankgam.auxiliary.pilot import fit_pilot
from rankgam.candidates.knots import propose_knots
from rankgam.data.links import LINK_POWERS
from rankgam.design.rows.table import Table
from rankgam.engine.loop import fit_candidates
from rankgam.engine.problem.dependence_candidates import DependenceCandidates
from rankgam.engine.problem.units import ResponseUnits
from rankgam.losses.functions import Loss

MIN_LINK_CHOICE_VALUES = 3  # with fewer distinct values of the response, all links are equivalent


def choose_response_units(
    table: Table,
    link_name: str,
    detect_censoring: bool,
    loss: Loss | None,
    dependence: DependenceCandidates,
) -> ResponseUnits:
    """Return the units of `table` under `link_name`, or under the best link if that is "auto".

    `detect_censoring` is as in `ResponseUnits.from_table`. The pilot fits that compare the links
    use `loss` and `dependence`.
    """
    if link_name != "auto":
        return ResponseUnits.from_table(table, link_name, detect_censoring)
    units = ResponseUnits.from_table(table, "identity", detect_censoring)
    if units.distinct_values[0] < 0 or len(units.distinct_values) < MIN_LINK_CHOICE_VALUES:
        return units
    evaluations = {}
    for name in LINK_POWERS:
        units = ResponseUnits.from_table(table, name, detect_censoring)
        _, state = fit_pilot(table, units, loss, dependence)
        evaluations[name] = evaluate_link(fit_candidates(state, [propose_knots]), units)
    return ResponseUnits.from_table(table, choose_link(evaluations), detect_censoring)
