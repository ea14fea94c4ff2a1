"""Factor terms: orthonormal contrasts with a ridge penalty on the level effects."""

from dataclasses import dataclass

import numpy as np

from rankgam.arrays import Floats
from rankgam.design.terms.basis import FactorBasis
from rankgam.design.terms.term import (
    LINEAR_COMPONENT,
    Component,
    Components,
    Label,
    Term,
    build_nested_choices,
)


@dataclass(frozen=True, eq=False)
class FactorTerm(Term):
    """The term of a factor. Its one component is penalised, or linear if there are two levels."""

    def get_label(self, components: Components) -> Label:
        return "factor" if components else "zero"

    def count_tested_functions(self, max_smooth_count: int) -> int:
        return self.basis.size


def build_factor_term(column: int, weights: Floats) -> FactorTerm:
    """Return the term of a factor whose levels have the total `weights`.

    The basis is the weighted Helmert contrasts, rotated so that the penalty is diagonal. The
    penalty corresponds to iid level effects, so it shrinks a rare level more than a common one.
    """
    level_count = len(weights)
    size = level_count - 1
    order = np.argsort(-weights, kind="stable")
    fractions = weights[order] / weights.sum()
    # Contrast j compares level j + 1 with all preceding levels.
    preceding, current = fractions.cumsum()[:-1], fractions[1:]
    total = preceding + current
    contrasts = np.triu(np.ones((level_count, size))) * -np.sqrt(current / (preceding * total))
    np.fill_diagonal(contrasts[1:], np.sqrt(preceding / (current * total)))
    pieces = np.empty_like(contrasts)
    pieces[order] = contrasts
    component = LINEAR_COMPONENT
    if level_count > 2:
        deviations = pieces - pieces.mean(axis=0)
        precisions, eigenvectors = np.linalg.eigh(deviations.T @ deviations)
        pieces = pieces @ eigenvectors
        penalty = np.diag(precisions / precisions[0])
        component = Component("levels", slice(0, size), np.zeros(size), penalty[None])
    return FactorTerm((column,), FactorBasis(pieces), (component,), build_nested_choices(component))
