"""Tensor-product interactions of two covariates.

Each basis function is the product of one centred function of each covariate. An interaction thus
contains no main effect, and each main effect remains an average over the other covariate.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Literal, Self

import numpy as np

from rankgam.arrays import Floats, Ints
from rankgam.design.terms.basis import Basis
from rankgam.design.terms.term import NEGLIGIBLE_PENALTY, Component, Components, Term, TermForm

InteractionForm = Literal[
    "product", "varying slope", "surface", "slope by level", "curve by level", "cells"
]

# The components of an interaction. The leading block multiplies linear functions or factor
# contrasts. The others are smooth in the first covariate, in the second, and in both.
LEADING_BLOCK = "leading"
FIRST_SMOOTH_BLOCK = "first"
SECOND_SMOOTH_BLOCK = "second"
BOTH_SMOOTH_BLOCK = "both"
INTERACTION_BLOCKS = (LEADING_BLOCK, FIRST_SMOOTH_BLOCK, SECOND_SMOOTH_BLOCK, BOTH_SMOOTH_BLOCK)
# The sets of blocks that may be in a model together, from smallest to largest.
_INTERACTION_CHOICES = (
    (),
    (LEADING_BLOCK,),
    (LEADING_BLOCK, FIRST_SMOOTH_BLOCK),
    (LEADING_BLOCK, SECOND_SMOOTH_BLOCK),
    INTERACTION_BLOCKS,
)


@dataclass(frozen=True, eq=False)
class InteractionBasis(Basis):
    """A subset of the tensor product of two marginal bases, `margins`.

    `directions` holds indices of marginal basis functions: function `j` is function
    `directions[0, j]` of the first margin times function `directions[1, j]` of the second, minus
    `means[j]`. `parents` are the ids of the two main effects. Values and positions have the shape
    (2, rows), with one row for each parent.
    """

    kind = "pair"
    parents: tuple[int, int]
    margins: tuple[Basis, Basis]
    directions: Ints
    means: Floats

    @property
    def size(self) -> int:
        return len(self.means)

    def to_positions(self, values: Floats) -> Floats:
        return np.stack(
            [margin.to_positions(x) for margin, x in zip(self.margins, values, strict=True)]
        )

    def evaluate(self, positions: Floats) -> Floats:
        first, second = (
            self.margins[k].evaluate(positions[k]).T.copy().take(self.directions[k], axis=0)
            for k in (0, 1)
        )
        first *= second
        first -= self.means[:, None]
        return first.T  # type: ignore[no-any-return]

    def has_same_margins(self, other: InteractionBasis) -> bool:
        """Return whether equal `directions` denote the same product in this basis and `other`."""
        return self.parents == other.parents and all(
            np.array_equal(own.pieces[:, : theirs.size], theirs.pieces[:, : own.size])
            for own, theirs in zip(self.margins, other.margins, strict=True)
        )

    def to_coefficient_matrix(self, coefficients: Floats) -> Floats:
        """Return `coefficients` as a matrix indexed by the functions of the two margins."""
        matrix = np.zeros((self.margins[0].size, self.margins[1].size))
        matrix[tuple(self.directions)] = coefficients
        return matrix

    def evaluate_effect(self, coefficients: Floats, positions: Floats) -> Floats:
        """Return `evaluate(positions) @ coefficients` without forming the design matrix."""
        first, second = self.margins
        combined = first.combine_functions(self.to_coefficient_matrix(coefficients))
        products = np.einsum(
            "ij,ij->i", combined.evaluate(positions[0]), second.evaluate(positions[1])
        )
        return products - self.means.dot(coefficients)  # type: ignore[no-any-return]

    def build_conditional_basis(self, margin_index: int, other_value: float) -> Basis:
        """Return the uncentred products along `margin_index`, with the other at `other_value`."""
        margin, other = self.margins[margin_index], self.margins[1 - margin_index]
        other_row = other.evaluate(other.to_positions(np.array([other_value])))[0]
        multipliers = other_row[self.directions[1 - margin_index]]
        return margin.with_pieces(margin.pieces[:, self.directions[margin_index]] * multipliers)

    def select_functions(self, indices: Ints) -> Self:
        """Return the basis of the functions at `indices`, with each margin truncated to match."""
        marginal_indices = self.directions[:, indices]
        first, second = (
            margin.select_functions(np.arange(used.max(initial=0) + 1))
            for margin, used in zip(self.margins, marginal_indices, strict=True)
        )
        return type(self)(self.parents, (first, second), marginal_indices, self.means[indices])

    def subtract_constants(self, constants: Floats) -> Self:
        return replace(self, means=self.means + constants)


@dataclass(frozen=True, eq=False)
class ProductGrid:
    """All the products that an interaction may have, indexed by the functions of its two `margins`.

    `parents` are the two main effects, by term id. Each matrix in `spectra` is a possible shape of
    the prior variances. `information` is relative to that of a constant, and `design_effects` are
    the variances of the products' scores over those for iid errors.
    """

    parents: dict[int, Term]
    margins: tuple[Basis, Basis]
    spectra: Floats
    information: Floats
    design_effects: Floats

    @cached_property
    def blocks(self) -> Ints:
        """Each product's index in `INTERACTION_BLOCKS`."""
        first, second = self.parents.values()
        rows, columns = np.indices(self.information.shape)
        return np.asarray((rows >= first.leading_size) + 2 * (columns >= second.leading_size))

    @cached_property
    def block_spectra(self) -> dict[str, Floats]:
        """For each block, the distinct spectra over its own products, with zeros elsewhere."""
        spectra = {}
        for index in np.unique(self.blocks):
            own = self.spectra * (self.blocks == index)
            own /= own.max(axis=(1, 2), keepdims=True)
            distinct = {spectrum.astype(np.float32).tobytes(): spectrum for spectrum in own}
            spectra[INTERACTION_BLOCKS[index]] = np.array(list(distinct.values()))
        return spectra


@dataclass(frozen=True, eq=False)
class InteractionTerm(Term):
    """The interaction of two `columns`: some products of a `grid`, with a diagonal penalty.

    `prior_variances` are the coefficients' when the basis was chosen.
    """

    columns: tuple[int, int]
    basis: InteractionBasis
    grid: ProductGrid
    prior_variances: Floats

    @cached_property
    def design_effects(self) -> Floats:
        return np.asarray(self.grid.design_effects[*self.basis.directions])

    @property
    def is_margin_discrete(self) -> list[bool]:
        """Whether each column is a factor or has two values."""
        return [parent.is_discrete for parent in self.grid.parents.values()]

    @property
    def is_margin_cyclic(self) -> list[bool]:
        return [
            parent.is_ordered and not parent.has_linear for parent in self.grid.parents.values()
        ]

    def get_marginal_components(
        self, side: int, components: Components, parent: Term
    ) -> Components:
        """Return what the interaction's `components` need of `parent`, its term on that `side`.

        A smooth function by level has an average smooth function too.
        """
        if (FIRST_SMOOTH_BLOCK, SECOND_SMOOTH_BLOCK)[side] in components:
            return parent.all_components
        return parent.leading_components if components else components

    @property
    def parents(self) -> tuple[int, ...]:
        return self.basis.parents

    def count_tested_functions(self, max_smooth_count: int) -> int:
        return 0

    @cached_property
    def smoothness_order(self) -> Ints:
        """The coefficient indices: the leading block, then the rest by decreasing variance."""
        count = self.count_coefficients(self.leading_components)
        return np.append(
            np.arange(count), count + np.argsort(-self.prior_variances[count:], kind="stable")
        )

    def build_ridge_form(self, components: Components, variances: Floats) -> TermForm:
        """Return the form of `components`, given prior `variances` for the whole grid."""
        products = self.basis.directions[:, self.get_coordinates(components)]
        penalty = np.diag(1 / variances[*products] + NEGLIGIBLE_PENALTY)
        return TermForm(components, penalty, penalty_kind=0, product_variances=variances)

    def get_form_name(self, components: Components) -> InteractionForm:
        """Return the name under which the interaction with `components` is reported."""
        if all(self.is_margin_discrete):
            return "cells"
        # A cyclic margin is nonlinear even in the leading block.
        cyclic_blocks = compress((FIRST_SMOOTH_BLOCK, SECOND_SMOOTH_BLOCK), self.is_margin_cyclic)
        block_count = len(components.union(cyclic_blocks))
        if any(self.is_margin_discrete):
            return "curve by level" if block_count > 1 else "slope by level"
        return ("product", "varying slope", "surface")[min(block_count, 3) - 1]


def build_interaction_term(grid: ProductGrid, prior_variances: Floats) -> InteractionTerm:
    """Return the interaction with the products of `grid` whose `prior_variances` are positive.

    They are ordered by block, and then by decreasing variance.
    """
    (first_id, first), (second_id, second) = grid.parents.items()
    rows, columns = prior_variances.nonzero()
    blocks = grid.blocks[rows, columns]
    order = np.lexsort((-prior_variances[rows, columns], blocks))
    marginal_indices = np.stack([rows[order], columns[order]])
    size = len(order)
    basis = InteractionBasis((first_id, second_id), grid.margins, marginal_indices, np.zeros(size))

    ends = np.append(0, np.bincount(blocks, minlength=len(INTERACTION_BLOCKS)).cumsum()).tolist()
    components = tuple(
        Component(name, slice(start, stop), np.zeros(stop - start))
        for name, start, stop in zip(INTERACTION_BLOCKS, ends, ends[1:], strict=False)
        if stop > start
    )
    names = frozenset(component.name for component in components)
    return InteractionTerm(
        columns=(first.columns[0], second.columns[0]),
        basis=basis.select_functions(np.arange(size)),
        components=components,
        choices=tuple(dict.fromkeys(names.intersection(choice) for choice in _INTERACTION_CHOICES)),
        prior_variances=prior_variances[tuple(marginal_indices)],
        grid=grid,
    )
