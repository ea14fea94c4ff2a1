"""Periodic cubic splines, whose value and first two derivatives match at the ends of the period."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import eigh

from rankgam.arrays import Floats
from rankgam.design.terms import knots
from rankgam.design.terms.basis import CUBIC_ORDER, CyclicBasis
from rankgam.design.terms.bsplines import (
    SPLINE_RANK_TOLERANCE,
    SplineSpec,
    compute_curvature_penalty,
    compute_inner_products,
    fill_bspline_pieces,
)
from rankgam.design.terms.spline import SplineTerm, cap_penalties
from rankgam.design.terms.term import Component, build_nested_choices

FIRST_HARMONIC_SIZE = 2  # the two smoothest basis functions approximate a sine and a cosine
MIN_CYCLIC_INTERVALS = 3  # the periodic extension repeats three knots on either side
RELATIVE_PHASE_RESOLUTION = (
    1e-9  # phases are rounded to this fraction of the period, to merge equal ones
)


@dataclass(frozen=True, eq=False)
class CyclicTerm(SplineTerm):
    """The term of a periodic covariate. It has a smooth component and no linear one."""

    basis: CyclicBasis

    @property
    def leading_size(self) -> int:
        return min(FIRST_HARMONIC_SIZE, self.basis.size)

    @property
    def can_add_knots(self) -> bool:
        return len(self.spec.values) > len(self.spec.knot_quantiles) - 1

    def with_knots(self, knot_quantiles: Floats) -> CyclicTerm:
        column, values, weights, _, edges = self.spec
        period = edges[-1] - edges[0]
        term = _build_wrapped_term(column, values, weights, knot_quantiles, period, edges[0])
        term = replace(term, choices=self.choices)
        return term.with_imputation_noise(self.basis.imputation_noise)


def build_cyclic_term(
    column: int, values: Floats, weights: Floats, knot_quantiles: Floats, period: float
) -> CyclicTerm | None:
    """Return the term for the sorted distinct `values`, or None if they all have the same phase.

    `knot_quantiles` are the knots as fractions of `period`. The period starts at zero, unless
    `values` span less than one period and lie outside [0, `period`): then it starts at the first.
    """
    is_shifted = np.ptp(values) < period and not 0 <= values[0] <= values[-1] < period
    start = float(values[0]) if is_shifted else 0.0
    phase_steps = ((values - start) / period % 1 / RELATIVE_PHASE_RESOLUTION).round()
    phases = phase_steps % round(1 / RELATIVE_PHASE_RESOLUTION) * RELATIVE_PHASE_RESOLUTION
    phases, weights = knots.find_distinct_values(phases, weights)
    if len(phases) < 2:
        return None
    wrapped = start + period * phases
    return _build_wrapped_term(column, wrapped, weights, knot_quantiles, period, start)


def _build_wrapped_term(
    column: int,
    values: Floats,
    weights: Floats,
    knot_quantiles: Floats,
    period: float,
    start: float,
) -> CyclicTerm:
    """Return the term for distinct `values` in [`start`, `start + period`).

    The basis is centred and orthonormal under `weights`, in order of increasing roughness.
    """
    if len(knot_quantiles) <= MIN_CYCLIC_INTERVALS:
        knot_quantiles = knots.build_uniform_quantiles(MIN_CYCLIC_INTERVALS)
    edges = start + period * knot_quantiles
    if MIN_CYCLIC_INTERVALS <= len(values) < len(knot_quantiles):
        edges = np.append(values, values[0] + period)
    widths = np.diff(edges)[None] / period

    raw = _build_periodic_bsplines(edges)
    raw_basis = CyclicBasis(edges, raw.reshape(-1, raw.shape[2]))
    design = raw_basis.evaluate(raw_basis.to_positions(values))
    fractions = weights / weights.sum()
    means = fractions.dot(design)
    raw[:, 0] -= means
    gram = ((design - means).T * fractions).dot(design - means)

    eigenvalues, eigenvectors = eigh(gram, compute_curvature_penalty(raw[None], widths)[0])
    eigenvalues, eigenvectors = eigenvalues[::-1], eigenvectors[:, ::-1]
    size = min(int((eigenvalues > SPLINE_RANK_TOLERANCE * eigenvalues[0]).sum()), len(values) - 1)
    pieces = raw @ (eigenvectors[:, :size] / np.sqrt(eigenvalues[:size]))

    curvature = np.diag(eigenvalues[0] / eigenvalues[:size])
    third_derivative = compute_inner_products(pieces[None, 1:-1, 3] / widths[:, :, None] ** 2.5)[0]
    penalties = np.stack([curvature, np.sqrt(curvature), third_derivative / third_derivative[0, 0]])
    penalties = cap_penalties(penalties[None])[0]
    if size <= 2:
        penalties = penalties[:1]
    smooth = Component("curve", slice(0, size), np.zeros(size), penalties.copy())
    basis = CyclicBasis(edges, pieces.reshape(-1, size))
    spec = SplineSpec(column, values, weights, knot_quantiles, edges)
    return CyclicTerm((column,), basis, (smooth,), build_nested_choices(smooth), spec)


def _build_periodic_bsplines(edges: Floats) -> Floats:
    """Return the periodic B-splines on `edges`, with the axes (interval, power, function).

    The first one is dropped, because they sum to a constant.
    """
    count = len(edges) - 1
    period = edges[-1] - edges[0]
    extended_edges = np.concatenate(
        [edges[-CUBIC_ORDER:-1] - period, edges, edges[1:CUBIC_ORDER] + period]
    )
    extended = np.zeros((len(extended_edges) + 1, CUBIC_ORDER, len(extended_edges) + 2))
    fill_bspline_pieces(extended_edges, extended)
    within_period = extended[CUBIC_ORDER : CUBIC_ORDER + count, :, CUBIC_ORDER - 1 :]
    periodic = np.zeros((count + 2, CUBIC_ORDER, count))
    for spline in range(count + CUBIC_ORDER - 1):
        periodic[1:-1, :, spline % count] += within_period[:, :, spline]
    periodic[[0, -1], 0] = periodic[1, 0]  # only the boundary knots themselves fall in the tails
    return periodic[..., 1:]
