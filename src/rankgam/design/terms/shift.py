"""Leverage clusters, and the terms that give one a mean shift and a slope of its own.

A leverage cluster is a minority of the rows whose values of a covariate lie beyond a wide gap. It
could turn that covariate's line or bend its smooth, so its own terms are candidates beside those.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from rankgam.arrays import Bools, Floats
from rankgam.design.terms.basis import SplineBasis, concatenate_bases
from rankgam.design.terms.knots import OUTLYING_GAP_FRACTION, find_inlier_range
from rankgam.design.terms.spline import SplineTerm
from rankgam.design.terms.term import (
    LINEAR_COMPONENT,
    Components,
    Label,
    Term,
    TermForm,
    build_nested_choices,
)

MIN_CLUSTER_ROWS = 3  # with fewer, one outlier can be the cluster's median
MAX_RUN_ROWS = 8  # a longer run of outliers is part of a smooth, unless the term may not have one
MAX_CLUSTER_FRACTION = 0.27  # a fifth of the rows, with a margin for sampling error
MIN_CLUSTER_GAP_FRACTION = 0.1  # the gap, over the whole range; most covariates have none so wide
MIN_CLUSTER_GAP_SPACINGS = 3.0  # the gap, over the mean spacing of the other values
# A gap of this many times the range of the other values is not one of a skewed covariate's.
MAX_SKEWED_GAP_RANGES = 3.0
# A covariate is clipped this many standard deviations beyond the values outside its clusters.
# At a greater distance, a cluster's shift and the line would be numerically collinear.
MAX_CLUSTER_DEVIATIONS = 300.0
# A shift that cancels the line is large, and rests on few rows, perhaps of low weight. In data with
# little noise, `NEGLIGIBLE_PENALTY` would outweigh their bounded scores.
SHIFT_RIDGE = 1e-12


class LeverageCluster(NamedTuple):
    """A `fraction` of the rows, with values from `low` to `high`.

    The `nearest` of the other values is on the far side of the gap.
    """

    low: float
    high: float
    fraction: float
    nearest: float

    @property
    def is_upper(self) -> bool:
        return self.nearest < self.low

    @property
    def gap(self) -> Floats:
        """The lower and the upper end of the gap."""
        return np.array([self.nearest, self.low] if self.is_upper else [self.high, self.nearest])

    def mark_members(self, values: Floats) -> Bools:
        """Return which `values` lie on the cluster's side of `nearest`."""
        return values > self.nearest if self.is_upper else values < self.nearest


@dataclass(frozen=True, eq=False)
class ShiftTerm(Term):
    """A mean shift or a change of slope in `cluster`, which needs the spline `parent_id`."""

    basis: SplineBasis
    parent_id: int
    cluster: LeverageCluster

    @property
    def parents(self) -> tuple[int, ...]:
        return (self.parent_id,)

    def get_marginal_components(
        self, side: int, components: Components, parent: Term
    ) -> Components:
        """Return the components of `parent` that this term needs if it has `components`."""
        return parent.leading_components if components else components

    def mark_members(self, values: Floats) -> Bools:
        """Return which `values` lie on the cluster's side of the step. They may be inexact."""
        return (values > self.basis.edges[1]) == self.cluster.is_upper  # type: ignore[no-any-return]

    def build_unpenalised_form(self, components: Components) -> TermForm:
        return TermForm(components, SHIFT_RIDGE * np.eye(self.count_coefficients(components)))

    def get_label(self, components: Components) -> Label:
        return "linear" if components else "zero"

    def count_tested_functions(self, max_smooth_count: int) -> int:
        return 1


def exclude_clusters(extent: tuple[float, float], shifts: list[ShiftTerm]) -> tuple[float, float]:
    """Return a covariate's `extent` without the clusters of `shifts` and the gaps before them."""
    limits = list(extent)
    for shift in shifts:
        limits[shift.cluster.is_upper] = shift.cluster.nearest
    return limits[0], limits[1]


def concatenate_shifts(
    parent: SplineTerm, basis: SplineBasis, shifts: list[ShiftTerm]
) -> SplineBasis:
    """Return the functions of `basis`, which belongs to `parent`, followed by those of `shifts`.

    If `parent` is monotone, all are linear across each gap, so its two ends decide the direction.
    """
    basis = concatenate_bases([basis, *(shift.basis for shift in shifts)])
    if parent.sign:
        for cluster in dict.fromkeys(shift.cluster for shift in shifts):
            basis = _interpolate_gap(basis, cluster.gap.clip(*parent.value_limits))
    return basis


def _interpolate_gap(basis: SplineBasis, gap: Floats) -> SplineBasis:
    """Return `basis` with each function linear between its values at the two ends of `gap`."""
    lower, upper = basis.evaluate(basis.to_positions(gap))

    def evaluate(values: Floats) -> Floats:
        fractions = (values[:, None] - gap[0]) / (gap[1] - gap[0])
        is_in_gap = (fractions > 0) & (fractions < 1)
        outside = basis.evaluate(basis.to_positions(values))
        return np.where(is_in_gap, lower + fractions * (upper - lower), outside)

    edges = np.union1d(basis.edges[(basis.edges < gap[0]) | (basis.edges > gap[1])], gap)
    return SplineBasis.from_function(edges, evaluate, basis.effective_order - 1)


def clip_distant_clusters(term: SplineTerm) -> SplineTerm:
    """Return `term` with `value_limits` if a cluster lies beyond `MAX_CLUSTER_DEVIATIONS`."""
    values, weights = term.spec.values, term.spec.weights
    if not (clusters := find_leverage_clusters(values, weights)):
        return term
    is_inner = ~np.any([cluster.mark_members(values) for cluster in clusters], axis=0)
    inner = values[is_inner]
    margin = (
        MAX_CLUSTER_DEVIATIONS * float(np.cov(inner, aweights=weights[is_inner], ddof=0)) ** 0.5
    )
    low, high = inner[0] - margin, inner[-1] + margin
    if low <= values[0] and values[-1] <= high:
        return term
    term = replace(term, value_limits=(low, high)).with_knots(term.spec.knot_quantiles)
    return replace(term, choices=build_nested_choices(*term.components))


def build_shift_terms(parent: SplineTerm, parent_id: int) -> Iterator[ShiftTerm]:
    """Yield a mean shift for each leverage cluster of `parent`, and a slope if its values vary.

    Each function is constant on the near side of the midpoint of the gap, as `parent` clips it.
    """
    values, weights = parent.spec.values, parent.spec.weights
    for cluster in find_leverage_clusters(values, weights):
        cutoff = cluster.gap.clip(*parent.value_limits).mean()
        edges = np.array([parent.basis.edges[0], cutoff, parent.basis.edges[-1]])
        is_member = cluster.mark_members(values)
        centre = float(np.average(values[is_member], weights=weights[is_member]))
        for power in range(1 + (cluster.low < cluster.high)):
            basis = _build_power_basis(edges, cluster.is_upper, centre, power)
            function = basis.evaluate(basis.to_positions(values))[:, 0]
            mean = np.average(function, weights=weights)
            deviation = np.average((function - mean) ** 2, weights=weights) ** 0.5
            basis = basis.subtract_constants(np.array([mean])).combine_functions(
                np.array([1 / deviation])
            )
            basis = replace(basis, imputation_noise=parent.basis.imputation_noise)
            choices = build_nested_choices(LINEAR_COMPONENT)
            yield ShiftTerm(parent.columns, basis, (LINEAR_COMPONENT,), choices, parent_id, cluster)


def _build_power_basis(edges: Floats, is_upper: bool, centre: float, power: int) -> SplineBasis:
    """Return `(x - centre) ** power` on one side of `edges[1]`, and 0 on the other."""
    return SplineBasis.from_function(
        edges, lambda x: (((x > edges[1]) == is_upper) * (x - centre) ** power)[:, None], degree=1
    )


def find_leverage_clusters(values: Floats, weights: Floats) -> list[LeverageCluster]:
    """Return the cluster beyond the widest gap at each end of the sorted distinct `values`."""
    if np.diff(values).max() < MIN_CLUSTER_GAP_FRACTION * (values[-1] - values[0]):
        return []
    clusters: dict[int, LeverageCluster] = {}
    total_weight, is_inner = float(weights.sum()), np.ones(len(values), bool)
    for _ in range(2):  # a cluster at one end inflates the range that measures the other's gap
        inner_values, inner_weights = values[is_inner], weights[is_inner]
        for sign in {-1, 1} - clusters.keys():
            if cluster := _find_cluster(inner_values, inner_weights, sign, total_weight):
                clusters[sign] = cluster
                is_inner &= ~cluster.mark_members(values)
        if not clusters:
            break
    return sorted(clusters.values())


def _find_cluster(
    values: Floats, weights: Floats, sign: int, total_weight: float
) -> LeverageCluster | None:
    """Return the cluster at the upper end of `values` if `sign` is 1, or the lower if it is -1."""
    x, outer_weights = sign * values[::sign], weights.sum() - weights[::sign].cumsum()[:-1]
    max_weight = MAX_CLUSTER_FRACTION * total_weight
    is_minority = (outer_weights >= MIN_CLUSTER_ROWS) & (outer_weights <= max_weight)
    # Entry k is the gap after x[k + 1], as a fraction of the range before it.
    gaps = is_minority[1:] * np.diff(x)[1:] / (x[1:-1] - x[0])
    min_gaps = MIN_CLUSTER_GAP_SPACINGS / np.arange(1, len(gaps) + 1)
    indices = (1 + (gaps > np.maximum(min_gaps, OUTLYING_GAP_FRACTION)).nonzero()[0]).tolist()
    while indices and _is_skewed_tail(x, indices[-1]):
        indices.pop()
    if not indices:
        return None
    last = max(indices, key=lambda index: gaps[index - 1])
    low, high = sorted((sign * x[[last + 1, -1]]).tolist())
    return LeverageCluster(
        low, high, float(outer_weights[last] / total_weight), float(sign * x[last])
    )


def _is_skewed_tail(x: Floats, last: int) -> bool:
    """Return whether the gap after `x[last]` is just one of a skewed covariate's widening gaps."""
    interquartile_range = np.subtract(*np.quantile(x[last + 1 :], [0.75, 0.25]))
    max_gap = min(interquartile_range, MAX_SKEWED_GAP_RANGES * (x[last] - x[0]))
    return bool(x[last + 1] - x[last] < max_gap)


def find_spanned_values(values: Floats, weights: Floats) -> slice:
    """Return the `values` that a spline spans: the inliers, and a cluster at either end.

    The outlying values at an end are one if their range is less than that of the inliers, as for a
    repeated code. Other outlying values are single high-leverage rows.
    """
    start, stop = find_inlier_range(values, weights)

    def is_cluster(span: slice) -> bool:
        has_enough_rows = weights[span].sum() >= MIN_CLUSTER_ROWS
        return bool(has_enough_rows and np.ptp(values[span]) < values[stop - 1] - values[start])

    return slice(
        None if is_cluster(slice(start)) else start, None if is_cluster(slice(stop, None)) else stop
    )
