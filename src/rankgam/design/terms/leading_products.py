"""The basis of all products of two covariates' leading functions."""

import numpy as np

from rankgam.design.terms.basis import Basis
from rankgam.design.terms.interaction import InteractionBasis


def build_leading_products(margins: dict[int, Basis]) -> InteractionBasis:
    """Return every product of the two `margins`, which are keyed by the ids of the parents.

    The parent with the greater id varies fastest. Beyond its range, a margin is constant.
    """
    first, second = sorted(margins)
    bases = margins[first].with_constant_tails(), margins[second].with_constant_tails()
    directions = np.indices([basis.size for basis in bases]).reshape(2, -1)
    return InteractionBasis((first, second), bases, directions, np.zeros(directions.shape[1]))
