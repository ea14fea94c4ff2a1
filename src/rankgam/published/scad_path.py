"""The SCAD regularisation path on a quadratic, at a cost that is independent of the rows.

The published objective, over n, is `D / (n sqrt 3) + SCAD + SCAD` with D the Wilcoxon dispersion.
Here coefficients are in units of tau, so that lambdas have no units and D is about `b'Z'Zb / 2`.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from rankgam.arrays import Floats, Ints
from rankgam.design.rows.linear_predictor import LinearPredictor
from rankgam.design.terms.term import NEGLIGIBLE_PENALTY
from rankgam.engine.problem.term_set import TermSet
from rankgam.engine.solvers.quadratic import Quadratic
from rankgam.matrices import get_submatrix
from rankgam.outcome import PathPoint
from rankgam.published.scad import ScadPenalty, ScadSolver

PAIRWISE_LOSS_PER_DISPERSION = 3**-0.5  # (1/n) sum_{i<k} |e_i - e_k| over the dispersion D


class ScadPath:
    """The SCAD solutions on `quadratic`, whose coefficients are penalised in units of `unit`."""

    def __init__(self, quadratic: Quadratic, term_set: TermSet, unit: float) -> None:
        self._quadratic = quadratic
        self._term_set = term_set
        self._unit = unit
        maximal = term_set.maximal_structure
        structure = {term_id: maximal[term_id] for term_id in quadratic.design.spans}
        self.penalty = ScadPenalty.from_structure(term_set, structure)
        self.design = self.penalty.design
        self._column_indices: Ints = quadratic.design.find_column_indices(self.design)
        ridge = NEGLIGIBLE_PENALTY * np.eye(self.design.size)
        gram = get_submatrix(quadratic.gram, self._column_indices) + ridge
        loss_weight = PAIRWISE_LOSS_PER_DISPERSION / (quadratic.row_count * quadratic.tau)
        self._hessian = loss_weight * unit * gram
        self._cross_product = loss_weight * quadratic.cross_product[self._column_indices]

    def compute_max_lambda(self) -> float:
        """Return approximately the smallest lambda1 at which every term is zero."""
        hessian, cross_product = self._hessian, self._cross_product
        centred = cross_product - hessian[0] * cross_product[0] / hessian[0, 0]
        return float(self.penalty.compute_norms(centred)[:, 0].max(initial=0.0))

    def solve_sequence(
        self,
        lambdas: Iterable[tuple[float, float]],
        tolerance: float,
        start: LinearPredictor | None = None,
    ) -> Iterator[PathPoint]:
        """Yield the solution at each of `lambdas`, warm-started from the last one or from `start`.

        After the first, the sequence ends before any solution that exceeds the parameter budget.
        `tolerance` is the chi-square size of a block descent cycle that counts as converged.
        """
        quadratic = self._quadratic
        point: Floats = np.zeros(self.design.size)
        if start is not None:
            point = start.to_design(self.design).coefficients / self._unit
        solvers: dict[tuple[bool, bool], ScadSolver] = {}  # by which lambdas are positive
        scaled_tolerance = tolerance * PAIRWISE_LOSS_PER_DISPERSION / quadratic.row_count
        for index, (lambda1, lambda2) in enumerate(lambdas):
            penalty = self.penalty.scale_lambdas(lambda1, lambda2)
            pattern = lambda1 > 0, lambda2 > 0
            if pattern not in solvers:
                solvers[pattern] = ScadSolver(self._hessian, self._cross_product, penalty)
            point, converged = solvers[pattern].solve(penalty, point, scaled_tolerance)
            structure = self.penalty.find_structure(self._term_set, point)
            if index > 0 and not self._term_set.is_within_budget(structure):
                return
            coefficients = np.zeros(quadratic.design.size)
            coefficients[self._column_indices] = point * self._unit
            predictor = LinearPredictor(quadratic.design, coefficients)
            rss = quadratic.compute_rss(coefficients)
            yield PathPoint((lambda1, lambda2), predictor, structure, rss, converged)
