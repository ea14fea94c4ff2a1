"""Spline terms: a linear component, and a penalised smooth component orthogonal to it."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import batched
from typing import Self

import numpy as np

from rankgam.arrays import Floats
from rankgam.design.terms import knots
from rankgam.design.terms.basis import SplineBasis
from rankgam.design.terms.bsplines import (
    SplineSpec,
    SplineStack,
    compute_curvature_penalty,
    compute_inner_products,
)
from rankgam.design.terms.clipped import ClippedBasis
from rankgam.design.terms.missing import ImputationNoise
from rankgam.design.terms.term import (
    LINEAR_COMPONENT,
    Component,
    Components,
    Label,
    Term,
    build_nested_choices,
)

# The indices of a smooth component's alternative penalties:
#   CURVATURE_PENALTY         the second derivative on the knot scale, which suits skewed covariates
#   ROUGH_PENALTY             the matrix square root of that, which allows peaks and steps
#   THIRD_DERIVATIVE_PENALTY  the third derivative on the scale of the covariate
CURVATURE_PENALTY, ROUGH_PENALTY, THIRD_DERIVATIVE_PENALTY = range(3)
# The largest penalty on a basis function, relative to that on the smoothest. Subtracting a larger
# penalty from a matrix would cancel every significant digit.
MAX_PENALTY_RATIO = 1e10
# On the scale of the covariate, an interval counts as at least this fraction of the mean width.
# Closely spaced knots would otherwise make the penalty too strong and ill-conditioned.
MIN_RELATIVE_INTERVAL_WIDTH = 0.25
# The multiple of the curvature penalty that is added to the third-derivative penalty, which alone
# would leave a quadratic unpenalised.
QUADRATIC_PENALTY_WEIGHT = 20.0
SPLINE_STACK_SIZE = 32  # the number of splines in one SplineStack, which bounds its memory

SplineInput = tuple[int, Floats, Floats, Floats]  # a SplineSpec without its edges


@dataclass(frozen=True, eq=False)
class SplineTerm(Term):
    """The term of a numeric covariate, with basis functions in order of increasing roughness.

    A covariate with two values has no smooth component. A term that `has_fixed_knots` is never
    refined. The covariate is clipped to `value_limits`.
    """

    basis: SplineBasis
    spec: SplineSpec
    has_fixed_knots: bool = False
    value_limits: tuple[float, float] = (-math.inf, math.inf)

    @property
    def is_ordered(self) -> bool:
        return True

    @property
    def can_add_knots(self) -> bool:
        """Whether the covariate has enough distinct values for more knots."""
        return self.basis.size >= len(self.spec.knot_quantiles)

    def get_label(self, components: Components) -> Label:
        if "curve" in components:
            return "nonlinear"
        return "linear" if components else "zero"

    def count_tested_functions(self, max_smooth_count: int) -> int:
        return min(max_smooth_count, self.basis.size)

    def truncate_basis(self, smooth_size: int) -> Self:
        smooth = self.penalised_component
        if smooth is None or smooth.size <= smooth_size:
            return self
        penalties = smooth.penalties[:, :smooth_size, :smooth_size].copy()
        span = slice(smooth.span.start, smooth.span.start + smooth_size)
        smooth = Component("curve", span, smooth.roughness[:smooth_size], penalties)
        basis = self.basis.with_pieces(self.basis.pieces[:, : span.stop].copy())
        return replace(self, basis=basis, components=(*self.components[:-1], smooth))

    def with_knots(self, knot_quantiles: Floats) -> SplineTerm:
        """Return the term rebuilt with knots at `knot_quantiles`, under the same constraints."""
        column, values, weights, _, _ = self.spec
        is_clipped = values[0] < self.value_limits[0], values[-1] > self.value_limits[1]
        clipped = values, weights
        if any(is_clipped):
            clipped = knots.find_distinct_values(values.clip(*self.value_limits), weights)
        (term,) = build_adaptive_terms([(column, *clipped, knot_quantiles)])
        term = replace(
            term,
            basis=ClippedBasis.from_basis(term.basis, is_clipped)
            if any(is_clipped)
            else term.basis,
            spec=term.spec._replace(values=values, weights=weights),
            choices=self.choices,
            unpenalised_count=self.unpenalised_count,
            sign=self.sign,
            value_limits=self.value_limits,
        )
        return term.with_imputation_noise(self.basis.imputation_noise)

    def with_imputation_noise(self, imputation_noise: ImputationNoise | None) -> Self:
        return replace(self, basis=replace(self.basis, imputation_noise=imputation_noise))

    def project_effect(self, effect: SplineBasis) -> Floats:
        """Return the least-squares coefficients of `effect`, one function of the same covariate."""
        values, weights = self.spec.values, self.spec.weights
        weighted = weights / weights.sum() * effect.evaluate(effect.to_positions(values))[:, 0]
        return weighted.dot(self.basis.evaluate(self.basis.to_positions(values)))  # type: ignore[no-any-return]


def build_adaptive_terms(inputs: Iterable[SplineInput]) -> Iterator[SplineTerm]:
    """Yield the default method's term for each of `inputs`, grouped by knot count.

    A smooth component of more than two functions has all three penalties. The second SCAD norm is
    the distance of the spline from its linear component.
    """
    for specs in _iter_spec_batches(inputs, knots.compute_adaptive_edges):
        stack = SplineStack.from_specs(specs)
        smooth = stack.pieces[..., 1:]
        widths = np.maximum(stack.widths, MIN_RELATIVE_INTERVAL_WIDTH / stack.widths.shape[1])
        knot_curvature = stack.roughness[:, None] * np.eye(smooth.shape[3])
        third_derivative = compute_inner_products(
            6 * smooth[:, 1:-1, 3] / widths[:, :, None] ** 2.5
        ) + QUADRATIC_PENALTY_WEIGHT * compute_curvature_penalty(smooth, widths)
        penalties = np.stack([knot_curvature, np.sqrt(knot_curvature), third_derivative], axis=1)
        penalties = cap_penalties(penalties / penalties[:, :, :1, :1])
        for j, (spec, size) in enumerate(zip(specs, stack.smooth_sizes, strict=True)):
            penalty_count = penalties.shape[1] if size > 2 else 1
            term_penalties = np.ascontiguousarray(penalties[j, :penalty_count, :size, :size])
            yield _build_spline_term(spec, stack.get_pieces(j), np.ones(size), term_penalties)


def build_published_terms(inputs: Iterable[SplineInput]) -> Iterator[SplineTerm]:
    """Yield the published method's term for each of `inputs`, grouped by knot count.

    The second SCAD norm is the L2 norm of the second derivative, with x mapped to [0, 1].
    """
    for specs in _iter_spec_batches(inputs, knots.compute_quantile_edges):
        stack = SplineStack.from_specs(specs)
        curvature = compute_curvature_penalty(stack.pieces[..., 1:], stack.widths)
        for j, (spec, size) in enumerate(zip(specs, stack.smooth_sizes, strict=True)):
            eigenvalues, eigenvectors = np.linalg.eigh(curvature[j, :size, :size])
            eigenvalues = np.maximum(eigenvalues, np.finfo(float).eps * eigenvalues[-1:])
            pieces = stack.get_pieces(j).copy()
            pieces[:, 1:] = pieces[:, 1:] @ eigenvectors
            penalty = np.diag(eigenvalues / eigenvalues[:1])
            yield _build_spline_term(spec, pieces, np.sqrt(eigenvalues), penalty[None])


def _iter_spec_batches(
    inputs: Iterable[SplineInput], compute_edges: Callable[[Floats, Floats, Floats], Floats]
) -> Iterator[Sequence[SplineSpec]]:
    """Place the knots of `inputs` by `compute_edges`, and yield batches of equal knot count."""
    specs_by_edge_count = defaultdict[int, list[SplineSpec]](list)
    for column, values, weights, knot_quantiles in inputs:
        edges = compute_edges(values, weights, knot_quantiles)
        spec = SplineSpec(column, values, weights, knot_quantiles, edges)
        specs_by_edge_count[len(edges)].append(spec)
    for specs in specs_by_edge_count.values():
        yield from batched(specs, SPLINE_STACK_SIZE, strict=False)


def _build_spline_term(
    spec: SplineSpec, pieces: Floats, roughness: Floats, penalties: Floats
) -> SplineTerm:
    smooth = Component("curve", slice(1, pieces.shape[1]), roughness, penalties)
    components = (LINEAR_COMPONENT, smooth) if smooth.size else (LINEAR_COMPONENT,)
    basis = SplineBasis(spec.edges, pieces)
    return SplineTerm((spec.column,), basis, components, build_nested_choices(*components), spec)


def cap_penalties(penalties: Floats) -> Floats:
    """Limit the diagonals of `penalties` to `MAX_PENALTY_RATIO` in place, and return the array.

    `penalties` has the axes (spline, penalty kind, function, function).
    """
    exceeds_limit = penalties.max(axis=(2, 3)) > MAX_PENALTY_RATIO
    for spline, kind in zip(*exceeds_limit.nonzero(), strict=True):
        penalty = penalties[spline, kind]
        if kind in (CURVATURE_PENALTY, ROUGH_PENALTY):
            penalty[:] = np.diag(np.minimum(penalty.diagonal(), MAX_PENALTY_RATIO))
        else:
            scales = np.sqrt(np.minimum(MAX_PENALTY_RATIO / penalty.diagonal(), 1))
            scaled = penalty * scales * scales[:, None]
            # A capped coefficient is still shrunk to almost zero, so its cross terms are dropped.
            is_uncapped = scales == 1
            is_kept = is_uncapped & is_uncapped[:, None]
            penalty[:] = np.where(is_kept, scaled, np.diag(scaled.diagonal()))
    return penalties
