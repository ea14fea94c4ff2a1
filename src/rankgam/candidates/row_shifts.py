"""The generator of mean shifts for a run of rows that are neighbours in a covariate.

Ranks bound the influence of one outlier among other rows. But a smooth can bend to a run of them,
and a few rows at the end of a covariate can turn its line. Bounded scores also bound the evidence
against such rows, so the screen is a least-squares approximation of J, with and without the run.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from rankgam.arrays import Floats, Ints
from rankgam.design.rows.chunk import Chunk
from rankgam.design.rows.distribution import NORMAL_IQR
from rankgam.design.rows.leverage_screen import mark_high_leverage_rows
from rankgam.design.terms.shift import MAX_CLUSTER_FRACTION, MAX_RUN_ROWS, MIN_CLUSTER_ROWS
from rankgam.design.terms.spline import SplineTerm
from rankgam.engine.row_shifts import compute_run_evidence
from rankgam.engine.state import State
from rankgam.losses.ranking import MIN_NOISE_SCALE

MIN_JUMP_Z_SCORE = 3.0  # a smaller difference of neighbours could not pay for a run's prior odds
MAX_SCREENED_JUMPS = 6  # for each term, the largest first; this bounds the work
MIN_INFLUENTIAL_LEVERAGE = 0.09  # a line on which no row has more follows no short run
LOCAL_SCALE_ROWS = 24  # the neighbours of a run that estimate its error scale
TERMS_PER_RUN = 10.0  # the prior odds against a term's having any


class Run(NamedTuple):
    """The rows whose positions in the term `term_id` lie strictly between `low` and `high`."""

    term_id: int
    low: float
    high: float


def propose_row_shifts(state: State) -> State | None:
    """Return the state with a shift for each row of the run that most lowers J, or else None."""
    sample, best, best_log_odds = state.problem.rows.sample, None, 0.0
    for run in sorted({*_find_runs(state), *_find_small_clusters(state)}):
        rows = _find_members(sample, run)
        if not len(rows):
            continue
        start_count = 2 if math.isinf(run.high - run.low) else state.problem.rows.effective_count
        threshold = 2 * math.log(TERMS_PER_RUN * MAX_RUN_ROWS * start_count)
        # Among many rows, one or two outliers matter only as far as the fit has followed them.
        is_influential = _compute_line_leverage(state) > MIN_INFLUENTIAL_LEVERAGE
        is_recentred = is_influential or len(rows) >= MIN_CLUSTER_ROWS
        evidence = compute_run_evidence(state, run.term_id, rows, is_recentred)
        if evidence > threshold:
            evidence /= _estimate_design_effect(state, run.term_id, rows)
        log_odds = evidence - threshold
        if log_odds > best_log_odds:
            best, best_log_odds = run, log_odds
    if best is None:
        return None
    problem = state.full_problem.map_chunks(partial(mark_high_leverage_rows, span=best))
    return replace(state, screened_ids=state.screened_ids | {best.term_id}).replace_problem(problem)


def _find_members(sample: Chunk, run: Run) -> Ints:
    """Return the indices of the rows of `sample` in `run`, including censored ones."""
    positions = sample.positions[run.term_id]
    is_member = (run.low < positions) & (positions < run.high)
    return np.flatnonzero(is_member & (sample.get_observed_weights(run.term_id) > 0))


def _estimate_design_effect(state: State, term_id: int, run_rows: Ints) -> float:
    """Return the error variance beside `run_rows` along a term, over that of all the other rows.

    It is at least 1. Differences of neighbouring residuals show it even if the run biases the fit.
    """
    sample = state.problem.rows.sample
    rows = sample.get_observed_weights(term_id).nonzero()[0]
    rows = rows[sample.positions[term_id, rows].argsort(kind="stable")]
    is_member = np.isin(rows, run_rows)
    differences = np.abs(np.diff(state.fit.predictor.compute_residuals(sample)[rows[~is_member]]))
    distances = np.abs(np.arange(len(differences)) + 1 - is_member.argmax())
    local = _estimate_deviation(differences[distances.argsort(kind="stable")[:LOCAL_SCALE_ROWS]])
    overall = max(_estimate_deviation(differences), state.fit.ranking.bandwidth)
    return max(local / overall, 1.0) ** 2


def _compute_line_leverage(state: State) -> float:
    """Return the mean leverage that the model would have if all its terms were lines."""
    return (1 + len(state.fit.forms)) / state.problem.rows.effective_count


def _find_small_clusters(state: State) -> Iterator[Run]:
    """Yield the outermost rows of each leverage cluster of at most `MAX_RUN_ROWS`, in any number.

    Some of those rows may need a shift, and the others not.
    """
    term_set = state.problem.term_set
    for shift in term_set.shifts.values():
        is_small = shift.cluster.fraction * term_set.row_count <= MAX_RUN_ROWS
        term, is_upper = term_set.terms[shift.parent_id], shift.cluster.is_upper
        if is_small and shift.parent_id in state.fit.forms and isinstance(term, SplineTerm):
            values, nearest = term.spec.values, shift.cluster.nearest
            values = values[values >= nearest] if is_upper else values[values <= nearest]
            for cutoff in term.basis.to_positions((values[1:] + values[:-1]) / 2).tolist():
                limits = (cutoff, math.inf) if is_upper else (-math.inf, cutoff)
                yield Run(shift.parent_id, *limits)


def _find_runs(state: State) -> Iterator[Run]:
    """Yield the runs that begin with a jump in the partial residuals of a term in the model."""
    fit, problem, sample = state.fit, state.problem, state.problem.rows.sample
    row_count, residuals = problem.rows.effective_count, fit.predictor.compute_residuals(sample)
    min_noise = max(problem.tie_width, MIN_NOISE_SCALE * len(sample))
    for term_id, form in fit.forms.items():
        term = problem.term_set.terms[term_id]
        if not isinstance(term, SplineTerm) or not term.has_linear:
            continue
        leverage = (
            _compute_line_leverage(state) + (term.basis.edge_values[:, 0] ** 2).max() / row_count
        )
        if form.size == 1 and leverage < MIN_INFLUENTIAL_LEVERAGE and not term.is_forced_linear:
            continue
        is_uncensored = sample.censoring is None or sample.censoring == 0
        is_eligible = sample.get_observed_weights(term_id) * is_uncensored > 0
        for shift_id in problem.term_set.find_shift_ids(term_id, fit.forms):
            # A run of a whole cluster would leave no row to estimate the cluster's shift.
            shift = problem.term_set.shifts[shift_id]
            if shift.cluster.fraction * row_count > MAX_RUN_ROWS:
                is_eligible &= ~shift.mark_members(
                    shift.basis.to_values(sample.positions[shift_id])
                )
        rows = is_eligible.nonzero()[0]
        positions, indices, counts = np.unique(
            sample.positions[term_id, rows], return_inverse=True, return_counts=True
        )
        if len(positions) <= MAX_RUN_ROWS + 1:
            continue
        basis = fit.predictor.design.bases[term_id]
        effect = basis.evaluate(positions).dot(fit.predictor.get_term_coefficients(term_id))
        means = effect + np.bincount(indices, residuals[rows]) / counts
        max_rows = min(
            MAX_CLUSTER_FRACTION * row_count, math.inf if term.is_forced_linear else MAX_RUN_ROWS
        )
        limits = np.concatenate([[-np.inf], (positions[1:] + positions[:-1]) / 2, [np.inf]])
        for jump in _find_jumps(means, counts, min_noise):
            for start, stop in _iter_run_indices(means, jump, int(max_rows)):
                run = Run(term_id, float(limits[start]), float(limits[stop]))
                if sample.weights[_find_members(sample, run)].sum() <= max_rows:
                    yield run


def _find_jumps(means: Floats, counts: Ints, min_noise: float) -> list[int]:
    """Return the indices after which `means`, of `counts` rows each, jump by more than noise."""
    # Second differences show the noise even where the fit is poor.
    second_differences = np.abs(np.diff(means, 2)) * np.sqrt(counts[1:-1] / 6)
    noise = max(_estimate_deviation(second_differences), min_noise)
    z_scores = np.abs(np.diff(means)) / (noise * np.sqrt(1 / counts[1:] + 1 / counts[:-1]))
    jumps = (z_scores > MIN_JUMP_Z_SCORE).nonzero()[0]
    return jumps[z_scores[jumps].argsort()[-MAX_SCREENED_JUMPS:]].tolist()  # type: ignore[no-any-return]


def _iter_run_indices(means: Floats, jump: int, max_length: int) -> Iterator[tuple[int, int]]:
    """Yield the start and stop of the runs on each side of the jump after `means[jump]`.

    A run ends with the last of `means`, or where they have returned halfway after at least
    `MIN_CLUSTER_ROWS` values. It has at most `max_length` values.
    """
    for sign, before in (1, jump), (-1, jump + 1):
        heights = (means - means[before]) / (means[before + sign] - means[before])
        preceding, following = heights[before::-sign], heights[before::sign][1:]
        return_index = int((following > 0.5).argmin())
        lengths = [len(following)] + ([return_index] if return_index >= MIN_CLUSTER_ROWS else [])
        for length in lengths:
            if length > max_length or len(preceding) <= MIN_CLUSTER_ROWS:
                continue
            if _is_step(preceding[: max(length, MAX_RUN_ROWS) + 1], following[:length]):
                yield (before + 1, before + 1 + length) if sign > 0 else (before - length, before)


def _is_step(preceding: Floats, run: Floats) -> bool:
    """Return whether a jump of 1 is a step from the values `preceding` it to those of the `run`.

    Both are ordered by distance from the jump. It must not be explained by a steep trend, a large
    local error scale, or an outlier before it.
    """
    differences = np.abs(np.append(np.diff(preceding), np.diff(run)))
    if MIN_JUMP_Z_SCORE * max(-preceding[-1], _estimate_deviation(differences)) > 1:
        return False
    # The nearest values suit a trend, and all of them suit a run that overlaps the other rows.
    baseline = min(np.median(preceding[:MIN_CLUSTER_ROWS]), np.median(preceding))
    return bool(np.median(run) - baseline > 0.5)


def _estimate_deviation(magnitudes: Floats) -> float:
    """Return the standard deviation of centred normal values, from the median of `magnitudes`."""
    middle = len(magnitudes) // 2
    return float(np.partition(magnitudes, middle)[middle]) * 2 / NORMAL_IQR
