"""Piecewise polynomial bases for splines and factors.

A covariate value is encoded as a *position*: the index of its knot interval plus its fractional
offset in that interval. For a factor, each level is an interval. This module uses NumPy only, so
that a saved model predicts without compiling.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from rankgam.arrays import Floats, Ints
from rankgam.design.terms.missing import INTERPOLATION_NODES, NODES_TO_COEFFICIENTS, ImputationNoise

CUBIC_ORDER = 4  # the number of coefficients of a cubic
# With fewer edges, a branch-free count of the edges below each value is faster than bisection.
MIN_BISECTION_EDGES = 128
# In units of the covariate's range. It keeps the cube of an offset finite in float32.
MAX_TAIL_OFFSET = 1e12


def compute_positions(edges: Floats, values: Floats) -> Floats:
    """Return the positions of `values` among the sorted knots `edges`.

    Interval 0 is the left tail. Offsets in both tails are in units of the range of `edges`.
    """
    span = edges[-1] - edges[0]
    max_distance = MAX_TAIL_OFFSET / 2 * span
    values = np.minimum(np.maximum(values, edges[0] - max_distance), edges[-1] + max_distance)
    if len(edges) == 2:
        return (values - edges[0]) / span + 1  # type: ignore[no-any-return]
    if len(edges) < MIN_BISECTION_EDGES:
        edge_counts = (values >= edges[:, None]).view(np.uint8).sum(axis=0, dtype=np.uint8)
    else:
        edge_counts = edges.searchsorted(values, "right")
    intervals = edge_counts.astype(np.intp)
    origins = np.concatenate([edges[:1], edges])
    widths = _compute_interval_widths(edges)
    return (values - origins.take(intervals)) / widths.take(intervals) + np.maximum(intervals, 1)  # type: ignore[no-any-return]


def _compute_interval_widths(edges: Floats) -> Floats:
    """Return the width of each interval, where a tail is as wide as the range of `edges`."""
    span = edges[-1] - edges[0]
    return np.concatenate([[span], edges[1:] - edges[:-1], [span]])


def _add_tail_edges(edges: Floats) -> Floats:
    """Return `edges` with one more edge at either end, at the distance of their range."""
    span = edges[-1] - edges[0]
    return np.concatenate([[edges[0] - span], edges, [edges[-1] + span]])


class Basis:
    """A set of piecewise polynomial functions of a covariate.

    `pieces[i * order + k, j]` is the coefficient of `offset ** k` in interval `i` of basis function
    `j`. `kind` is the tag of the subclass in the model file.
    """

    kind: ClassVar[str]
    order: ClassVar[int]
    pieces: Floats

    def to_positions(self, values: Floats) -> Floats:
        """Return the positions of `values`, which are numbers or a factor's level codes."""
        raise NotImplementedError

    @property
    def edge_values(self) -> Floats:
        """The values of the basis functions, with one row for each knot or level."""
        raise NotImplementedError

    def to_prediction_basis(self) -> Self:
        """Return the same functions in the representation that a fitted model stores."""
        raise NotImplementedError

    def with_pieces(self, pieces: Floats) -> Self:
        """Return a basis on the same intervals with the polynomial coefficients `pieces`."""
        raise NotImplementedError

    @property
    def interval_count(self) -> int:
        """The number of knot intervals, including both tails, or the number of levels."""
        return len(self.pieces) // self.order

    @property
    def size(self) -> int:
        """The number of basis functions."""
        return int(self.pieces.shape[1])

    @cached_property
    def _pieces_by_power(self) -> Floats:
        """`pieces` with the axes (power, interval, function)."""
        return np.ascontiguousarray(
            self.pieces.reshape(self.interval_count, self.order, -1).swapaxes(0, 1)
        )

    @cached_property
    def effective_order(self) -> int:
        """`order`, or at most 2 if all quadratic and cubic coefficients are zero."""
        return self.order if self._pieces_by_power[2:].any() else min(self.order, 2)

    def split_positions(self, positions: Floats) -> tuple[Ints, Floats]:
        """Return the interval index and the offset of each position. NaN has the offset NaN."""
        intervals = np.fmin(np.fmax(positions, 0), self.interval_count - 1).astype(np.intp)
        return intervals, positions - intervals

    def evaluate(self, positions: Floats) -> Floats:
        """Return the design matrix at `positions`, of shape (rows, `size`), by Horner's rule."""
        intervals, offsets = self.split_positions(positions)
        highest_power, *lower_powers = self._pieces_by_power[: self.effective_order][::-1]
        result: Floats = highest_power.take(intervals, axis=0)
        for coefficients in lower_powers:
            result *= offsets[:, None]
            result += coefficients.take(intervals, axis=0)
        return result

    @property
    def pieces_with_missing(self) -> Floats:
        """`pieces`, followed by a second set for rows with a missing value, if there are any."""
        return self.pieces

    def compute_squared_norm(self) -> tuple[Floats, Floats]:
        """Return the sum of the squared basis functions in each interval, and its maximum there.

        The sum is a polynomial in the offset, of shape (intervals, `2 * order - 1`). The maximum is
        approximated on a grid.
        """
        pieces = self._pieces_by_power
        polynomials = np.zeros((self.interval_count, 2 * self.order - 1))
        for power, coefficients in enumerate(pieces):
            polynomials[:, power : power + self.order] += (pieces * coefficients).sum(axis=2).T
        grid_powers = np.linspace(0, 1, 4 * self.order) ** np.arange(polynomials.shape[1])[:, None]
        return polynomials, polynomials.dot(grid_powers).max(axis=1)

    def select_functions(self, indices: Ints) -> Self:
        """Return the basis of the functions at `indices`."""
        return self.with_pieces(self.pieces.take(indices, axis=1))

    def with_constant_tails(self) -> Self:
        """Return the basis that extrapolates each function by its value at the boundary knot."""
        return self

    def combine_functions(self, coefficients: Floats) -> Self:
        """Return a basis with one linear combination for each column of `coefficients`."""
        return self.with_pieces(self.pieces @ coefficients.reshape(self.size, -1))

    def subtract_constants(self, constants: Floats) -> Self:
        """Return the basis with `constants[j]` subtracted from function `j`."""
        pieces = self.pieces.copy()
        pieces[:: self.order] -= constants
        return self.with_pieces(pieces)


@dataclass(frozen=True, eq=False)
class FactorBasis(Basis):
    """The basis of a factor. `pieces` is its contrast matrix, with one row for each level."""

    kind, order = "factor", 1
    pieces: Floats

    def to_positions(self, values: Floats) -> Floats:
        return values

    def with_pieces(self, pieces: Floats) -> Self:
        return type(self)(pieces)

    @property
    def edge_values(self) -> Floats:
        return self.pieces

    def to_prediction_basis(self) -> Self:
        """Return the basis with a final row of zeros, which unseen levels use."""
        return self.with_pieces(np.vstack([self.pieces, np.zeros(self.size)]))


@dataclass(frozen=True, eq=False)
class SplineBasis(Basis):
    """A cubic spline basis with the knots `edges` and a linear tail on either side.

    `imputation_noise` is None unless the covariate has missing values.
    """

    kind, order = "spline", CUBIC_ORDER
    edges: Floats
    pieces: Floats
    imputation_noise: ImputationNoise | None = None

    @staticmethod
    def from_function(
        edges: Floats, evaluate: Callable[[Floats], Floats], degree: int
    ) -> SplineBasis:
        """Return the functions that `evaluate` gives as columns, for an array of values.

        They must be polynomials of at most `degree` between `edges`, and linear beyond them.
        """
        bounds, order = _add_tail_edges(edges), degree + 1
        offsets = (np.arange(order) + 0.5) / order
        values = evaluate((bounds[:-1, None] + np.diff(bounds)[:, None] * offsets).ravel())
        values = values.reshape(len(edges) + 1, order, -1)
        cubics = np.zeros((len(values), CUBIC_ORDER, values.shape[2]))
        # Subtracting one node's value first keeps a constant piece exactly constant.
        cubics[:, :order] = np.linalg.solve(
            np.vander(offsets, increasing=True), values - values[:, :1]
        )
        cubics[:, 0] += values[:, 0]
        cubics[[0, -1], 2:] = 0
        return SplineBasis(edges, cubics.reshape(-1, values.shape[2]))

    @cached_property
    def pieces_with_missing(self) -> Floats:
        """`pieces`, followed by the expected basis functions given the imputed value.

        In each interval, a cubic interpolates that expectation at `INTERPOLATION_NODES`.
        """
        if self.imputation_noise is None:
            return self.pieces
        expected = np.zeros((self.interval_count, CUBIC_ORDER, self.size))
        if len(self.imputation_noise.anchors):
            nodes = np.arange(self.interval_count, dtype=float)[:, None] + INTERPOLATION_NODES
            values = self.imputation_noise.compute_plausible_values(self.to_values(nodes.ravel()))
            design = self.evaluate(self.to_positions(values.ravel()))
            node_means = design.reshape(len(values), *expected.shape).mean(axis=0)
            expected = NODES_TO_COEFFICIENTS @ node_means
        return np.vstack([self.pieces, expected.reshape(self.pieces.shape)])

    def to_positions(self, values: Floats) -> Floats:
        return compute_positions(self.edges, self.wrap_values(values))

    def wrap_values(self, values: Floats) -> Floats:
        """Return `values` reduced to one period if the basis is cyclic, and unchanged otherwise."""
        return values

    def with_pieces(self, pieces: Floats) -> Self:
        return type(self)(self.edges, pieces, self.imputation_noise)

    @property
    def edge_values(self) -> Floats:
        return self.pieces[CUBIC_ORDER::CUBIC_ORDER]

    def to_prediction_basis(self) -> Self:
        """Return the basis, without its interior knots if its only function is the linear one."""
        if self.size > 1:
            return self
        pieces = np.concatenate([self.pieces[: 2 * CUBIC_ORDER], self.pieces[-CUBIC_ORDER:]])
        pieces[CUBIC_ORDER + 1] = pieces[1]
        return type(self)(self.edges[:: len(self.edges) - 1].copy(), pieces)

    def with_constant_tails(self) -> Self:
        pieces = self.pieces.copy()
        pieces[0] += pieces[1]  # the left tail meets the first knot at offset 1
        pieces[[1, 1 - CUBIC_ORDER]] = 0
        return self.with_pieces(pieces)

    def to_values(self, positions: Floats) -> Floats:
        """Return the covariate values at `positions`. This inverts `to_positions`."""
        intervals, offsets = self.split_positions(positions)
        bounds = _add_tail_edges(self.edges)
        return bounds.take(intervals) + offsets * np.diff(bounds).take(intervals)

    def compute_derivative(self) -> Self:
        """Return the basis of first derivatives with respect to the covariate."""
        widths = _compute_interval_widths(self.edges)
        cubics = self.pieces.reshape(self.interval_count, CUBIC_ORDER, -1)
        slopes = np.zeros_like(cubics)
        slopes[:, :-1] = cubics[:, 1:] * np.arange(1, CUBIC_ORDER)[:, None] / widths[:, None, None]
        return self.with_pieces(slopes.reshape(self.pieces.shape))


def concatenate_bases(bases: list[SplineBasis]) -> SplineBasis:
    """Return one basis with the functions of all `bases`, on the union of their knots."""
    return SplineBasis.from_function(
        np.unique(np.concatenate([basis.edges for basis in bases])),
        lambda values: np.hstack([basis.evaluate(basis.to_positions(values)) for basis in bases]),
        max(basis.effective_order for basis in bases) - 1,
    )


@dataclass(frozen=True, eq=False)
class CyclicBasis(SplineBasis):
    """A periodic cubic spline basis, whose `edges` span one period."""

    kind = "cycle"

    def wrap_values(self, values: Floats) -> Floats:
        period = self.edges[-1] - self.edges[0]
        wrapped: Floats = self.edges[0] + (values - self.edges[0]) % period
        # Numba would compile the kernels again for an array with a different flag.
        wrapped.flags.writeable = values.flags.writeable
        return wrapped

    def to_prediction_basis(self) -> Self:
        return self
