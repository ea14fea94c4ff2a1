"""The mean shift and the slope of a leverage cluster, as components of J."""

from functools import reduce

from rankgam.design.terms.shift import MAX_RUN_ROWS, ShiftTerm
from rankgam.design.terms.term import ABSENT_FORM, Components
from rankgam.engine.prior import Evidence, Prior, add_log_odds


def compute_shift_odds(
    term: ShiftTerm, evidence: Evidence, prior: Prior, parent_odds: dict[Components, float] | None
) -> dict[Components, float]:
    """Return the log odds of each choice of `term`. `parent_odds` is None without its parent.

    A shift has the prior odds of a line from the wide slab. It rests on the cluster's rows alone,
    whose errors may have heavy tails, so its `evidence` has that many degrees of freedom. It also
    bears the odds against its parent, so the strongest of several parents keeps a shared shift.
    """
    log_odds = {ABSENT_FORM.components: 0.0}
    if parent_odds is None:
        return log_odds
    row_count = term.cluster.fraction * prior.row_count
    # Bounded scores would hide a shift's evidence from a fit without it. But a shift of few rows
    # would follow any outlier among them, so those rows are screened as a run. A shift with no
    # evidence at all is aliased with that of another column, and would make the model singular.
    if prior.is_screening and row_count > MAX_RUN_ROWS and evidence.leading > 0:
        return log_odds | {term.all_components: 1.0}
    evidence = evidence.adjust_for_df(row_count)
    shift_log_odds, _ = Prior(prior.row_count, prior.term_count).compute_log_odds(evidence)
    present_odds = reduce(add_log_odds, (v for choice, v in parent_odds.items() if choice))
    parent_cost = reduce(add_log_odds, parent_odds.values()) - present_odds
    return log_odds | {term.all_components: shift_log_odds - parent_cost}
