"""Cubic B-splines in the parametrisation of Demmler and Reinsch (1975).

The resulting basis is centred and orthonormal on the data. Its first function is linear, and the
others are in order of increasing roughness.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dsygv

from rankgam.arrays import Floats
from rankgam.compiled import kernel
from rankgam.design.terms.basis import CUBIC_ORDER, compute_positions

# A tail extrapolates the chord over this fraction of the range, since the end slope is noisy.
TAIL_CHORD_FRACTION = 0.2
# A function is not identified by the data if its ratio of variance to roughness is below this
# fraction of the largest such ratio.
SPLINE_RANK_TOLERANCE = 1e-11
# For a cubic on [0, 1] with coefficients c, the integral of the squared second derivative is
# |SECOND_DERIVATIVE_ROOT c|^2.
SECOND_DERIVATIVE_ROOT = np.array([[0, 0, 2, 3], [0, 0, 0, 3**0.5]])


class SplineSpec(NamedTuple):
    """The data that define the spline of one `column`.

    `values` are its sorted distinct values and `weights` their total weights. The knots `edges` lie
    at the levels `knot_quantiles`, from 0 to 1, of a measure on the covariate.
    """

    column: int
    values: Floats
    weights: Floats
    knot_quantiles: Floats
    edges: Floats


@kernel
def fill_bspline_pieces(edges: Floats, pieces: Floats) -> None:
    """Fill the zeroed `pieces[interval, power, spline]` with the cubic B-splines on `edges`.

    This is the Cox-de Boor recursion, applied to polynomial coefficients. The tails stay zero.
    """
    interval_count = len(edges) - 1
    for interval in range(interval_count):
        origin, width = edges[interval], edges[interval + 1] - edges[interval]
        cubics = pieces[interval + 1]
        cubics[0, interval + 3] = 1.0
        for degree in range(1, CUBIC_ORDER):
            for spline in range(interval + 4 - degree, interval + 4):
                left_knot = edges[max(spline - 3, 0)]
                span = edges[min(spline + degree - 3, interval_count)] - left_knot
                intercept, slope = (origin - left_knot) / span, width / span
                for power in range(degree, -1, -1):
                    product = intercept * cubics[power, spline]
                    if power > 0:
                        product += slope * cubics[power - 1, spline]
                    cubics[power, spline - 1] += cubics[power, spline] - product
                    cubics[power, spline] = product


@kernel
def add_interval_moments(positions: Floats, weights: Floats, moments: Floats) -> None:
    """Add `weight * offset ** (a + b)` to `moments[interval, a, b]` for each of `positions`."""
    for i in range(len(positions)):
        interval = min(max(int(positions[i]), 0), len(moments) - 1)
        offset = positions[i] - interval
        first_moment = weights[i]
        for a in range(CUBIC_ORDER):
            moment = first_moment
            for b in range(CUBIC_ORDER):
                moments[interval, a, b] += moment
                moment *= offset
            first_moment *= offset


def _build_raw_bases(edges: Floats) -> Floats:
    """Return one basis for each row of `edges`, with axes (spline, interval, power, function).

    The functions are the constant, the linear function, and the B-splines that vanish at both
    boundary knots, each with its linear tails.
    """
    spline_count, edge_count = edges.shape
    unit_edges = (edges - edges[:, :1]) / (edges[:, -1:] - edges[:, :1])
    raw = np.zeros((spline_count, edge_count + 1, CUBIC_ORDER, edge_count + 3))
    for j in range(spline_count):
        fill_bspline_pieces(edges[j], raw[j, :, :, 1:])
    raw = raw[..., :-1]

    # Each tail continues the chord from the boundary knot to the knot at index `left` or `right`.
    splines = np.arange(spline_count)
    left = (unit_edges < TAIL_CHORD_FRACTION - 1e-6).sum(axis=1)
    right = (unit_edges < 1 - TAIL_CHORD_FRACTION + 1e-6).sum(axis=1) - 1
    raw[:, 0, 1] = raw[splines, left + 1, 0] / unit_edges[splines, left, None]
    raw[:, 0, 0] = -raw[:, 0, 1]
    raw[:, -1, 1] = raw[splines, right + 1, 0] / (unit_edges[splines, right, None] - 1)

    raw[..., :2] = 0
    constant, linear = raw[..., 0], raw[..., 1]
    constant[:, :, 0] = 1
    linear[:, 0, 0] = -1
    linear[:, 1:, 0] = unit_edges
    linear[:, 0, 1] = linear[:, -1, 1] = 1
    linear[:, 1:-1, 1] = unit_edges[:, 1:] - unit_edges[:, :-1]
    return raw


def compute_inner_products(functions: Floats) -> Floats:
    """Return each spline's Gram matrix of `functions`, whose axes are (spline, ..., function)."""
    flat = functions.reshape(len(functions), -1, functions.shape[-1])
    return flat.swapaxes(1, 2) @ flat


def compute_curvature_penalty(pieces: Floats, widths: Floats) -> Floats:
    """Return each spline's matrix of the integrals of `f_j'' f_k''` between the boundary knots.

    `pieces` has the axes (spline, interval, power, function). `widths` has the axes (spline,
    interval), without the tails.
    """
    return compute_inner_products(
        SECOND_DERIVATIVE_ROOT @ pieces[:, 1:-1] / widths[:, :, None, None] ** 1.5
    )


@dataclass(frozen=True, eq=False)
class SplineStack:
    """Spline bases with equal knot counts, stacked to share the overhead of each NumPy call.

    `pieces[spline, interval, power, function]` are orthonormal on the data. `roughness` is the
    curvature penalty of each smooth function when all intervals have unit width. `widths` are the
    actual widths, as fractions of the range. The data identify only the first `smooth_sizes[j]`
    smooth functions of spline `j`.
    """

    pieces: Floats
    roughness: Floats
    widths: Floats
    smooth_sizes: list[int]

    @staticmethod
    def from_specs(specs: Sequence[SplineSpec]) -> SplineStack:
        """Build the bases of `specs`, which must have equal numbers of `edges`."""
        edges = np.array([spec.edges for spec in specs])
        raw = _build_raw_bases(edges)
        moments = np.zeros((*raw.shape[:3], CUBIC_ORDER))
        for spec, spline_moments in zip(specs, moments, strict=True):
            positions = compute_positions(spec.edges, spec.values)
            add_interval_moments(positions, spec.weights / spec.weights.sum(), spline_moments)
        flat = raw.reshape(len(raw), -1, raw.shape[3])
        gram = flat.swapaxes(1, 2) @ (moments @ raw).reshape(flat.shape)

        # Project out the constant, and then the normalised linear function.
        means = gram[:, :1, 1:]
        flat = flat[..., 1:] - flat[..., :1] * means
        gram = gram[:, 1:, 1:] - means.swapaxes(1, 2) * means
        linear_norm = np.sqrt(gram[:, :1, :1])
        linear = flat[..., :1] / linear_norm
        projections = gram[:, :1, 1:] / linear_norm
        gram = gram[:, 1:, 1:] - projections.swapaxes(1, 2) * projections

        # Solve `gram v = eigenvalue * penalty v`. The largest eigenvalue is the smoothest function.
        penalties = compute_inner_products(SECOND_DERIVATIVE_ROOT @ raw[:, 1:-1, :, 2:])
        solutions = [dsygv(a, b) for a, b in zip(gram, penalties, strict=True)]
        eigenvalues = np.array([values[::-1] for values, _, _ in solutions])
        eigenvectors = np.array([vectors[:, ::-1] for _, vectors, _ in solutions])
        thresholds = SPLINE_RANK_TOLERANCE * np.maximum(eigenvalues[:, :1], SPLINE_RANK_TOLERANCE)
        ranks = (eigenvalues > thresholds).sum(axis=1).tolist()
        eigenvalues = np.maximum(eigenvalues, SPLINE_RANK_TOLERANCE**2)
        transform = eigenvectors / np.sqrt(eigenvalues)[:, None]
        smooth = (flat[..., 1:] - linear * projections) @ transform
        return SplineStack(
            pieces=np.concatenate([linear, smooth], axis=2).reshape(*raw.shape[:3], -1),
            roughness=1 / eigenvalues,
            widths=np.diff(edges) / (edges[:, -1:] - edges[:, :1]),
            smooth_sizes=[
                min(rank, len(spec.values) - 2) for rank, spec in zip(ranks, specs, strict=True)
            ],
        )

    def get_pieces(self, index: int) -> Floats:
        """Return `Basis.pieces` for the identified functions of the spline at `index`."""
        size = self.smooth_sizes[index] + 1
        return np.ascontiguousarray(self.pieces[index, :, :, :size]).reshape(-1, size)
