"""The two group SCAD penalties, and their minimisation on a quadratic by block descent.

The objective is `b'Hb / 2 - c'b + sum_j SCAD(|b_j|; lambda1) + SCAD(|R_j b_j|; lambda2)`. The
diagonal roughness matrix R_j is zero for the linear component. So the first penalty removes a term
and the second makes it linear, both with coefficients that are exactly zero.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from rankgam.arrays import Floats, Ints
from rankgam.compiled import kernel, kernel_helper
from rankgam.design.rows.design import Design
from rankgam.design.terms.term import Structure
from rankgam.engine.problem.term_set import TermSet
from rankgam.matrices import get_submatrix, invert_matrix

SCAD_CONCAVITY = 3.7  # the parameter a of Fan and Li (2001)
# A budget of multiplications: thousands of cycles for a typical problem, and never over a second.
MAX_BLOCK_DESCENT_OPERATIONS = 2e8
MIN_BLOCK_DESCENT_CYCLES = 100  # allowed in addition to that budget
MIN_ROUGHNESS_PENALTY = 1e-30  # a smaller penalty has no effect, and dividing by it could overflow


@kernel_helper
def compute_scad_derivative(norm: float, lambda_: float, concavity: float) -> float:
    """Return SCAD's derivative at `norm`. With an infinite `concavity` it is always `lambda_`."""
    return lambda_ if norm <= lambda_ else max(lambda_ - (norm - lambda_) / (concavity - 1), 0.0)


@kernel_helper
def apply_proximal_operator(
    target: Floats, roughness: Floats, lambda1: float, lambda2: float
) -> None:
    """Replace `target` by the minimiser of `|b - target|^2 / 2 + lambda1 |b| + lambda2 |R b|`.

    `roughness` is the diagonal of R.
    """
    if lambda2 > MIN_ROUGHNESS_PENALTY:
        # Where R > 0, b is target * t / (t + lambda2 * R^2), and t = |R b| solves norm(t) = 1 for
        # norm(t) = |R target / (t + lambda2 * R^2)|. Since 1 / norm is concave, Newton's method
        # rises from t = 0 to the root without passing it.
        t = 0.0
        for _ in range(50):
            squared_norm, slope = 0.0, 0.0
            for k in range(len(target)):
                if roughness[k] > 0:
                    divisor = t + lambda2 * roughness[k] ** 2
                    square = (roughness[k] * target[k] / divisor) ** 2
                    squared_norm += square
                    slope += square / divisor
            if squared_norm <= 1 + 1e-12:
                break
            t += (math.sqrt(squared_norm) - 1) * squared_norm / slope
        for k in range(len(target)):
            if roughness[k] > 0:
                target[k] *= t / (t + lambda2 * roughness[k] ** 2)
    squared_norm = 0.0
    for k in range(len(target)):
        squared_norm += target[k] ** 2
    factor = 1 - lambda1 / math.sqrt(squared_norm) if squared_norm > lambda1**2 else 0.0
    for k in range(len(target)):
        target[k] *= factor


@kernel
def run_block_descent(
    hessian: Floats,
    negative_gradient: Floats,
    point: Floats,
    block_edges: Ints,
    curvature_bounds: Floats,
    roughness: Floats,
    lambdas: Floats,
    concavity: float,
    tolerance: float,
    scratch: Floats,
) -> bool:
    """Update `point` and `negative_gradient` in place by proximal block coordinate descent.

    Block j spans `block_edges[j : j + 2]`, and `curvature_bounds[j]` is at least the largest
    eigenvalue of its part of `hessian`. Each step replaces SCAD by its tangent, which lies above
    it, so the objective never increases. Returns whether a cycle's squared changes, weighted by
    those bounds, fell to `tolerance`. `scratch` must be as long as the largest block.
    """
    budgeted_cycles = int(MAX_BLOCK_DESCENT_OPERATIONS / (len(point) + 100) ** 2)
    for _ in range(MIN_BLOCK_DESCENT_CYCLES + budgeted_cycles):
        cycle_change = 0.0
        for j in range(len(curvature_bounds)):
            start, size = block_edges[j], block_edges[j + 1] - block_edges[j]
            bound = curvature_bounds[j]
            squared_norm, squared_roughness = 0.0, 0.0
            for k in range(size):
                squared_norm += point[start + k] ** 2
                squared_roughness += (roughness[start + k] * point[start + k]) ** 2
                scratch[k] = point[start + k] + negative_gradient[start + k] / bound
            slope1 = compute_scad_derivative(math.sqrt(squared_norm), lambdas[j, 0], concavity)
            slope2 = compute_scad_derivative(math.sqrt(squared_roughness), lambdas[j, 1], concavity)
            apply_proximal_operator(
                scratch[:size], roughness[start : start + size], slope1 / bound, slope2 / bound
            )
            for k in range(size):
                change, row = scratch[k] - point[start + k], hessian[start + k]
                if change != 0:
                    point[start + k] = scratch[k]
                    cycle_change += bound * change**2
                    for i in range(len(row)):
                        negative_gradient[i] -= change * row[i]
        if not cycle_change > tolerance:
            return cycle_change <= tolerance  # false for NaN
    return False


@dataclass(frozen=True, eq=False)
class ScadPenalty:
    """The two SCAD penalties on the terms of `design`.

    `roughness` holds the diagonals of the R_j, with an entry for each column of `design`.
    `lambdas[j]` holds lambda1 and lambda2 of its j-th term.
    """

    design: Design
    roughness: Floats
    lambdas: Floats
    concavity: float = SCAD_CONCAVITY

    @staticmethod
    def from_structure(term_set: TermSet, structure: Structure) -> ScadPenalty:
        """Return the penalty on `structure`, with lambdas of 1, or 0 for required components."""
        design = term_set.build_design(structure)
        roughness: list[Floats] = [np.zeros(1)]
        lambdas = np.zeros((len(design.spans), 2))
        for j, term_id in enumerate(design.spans):
            term = term_set.terms[term_id]
            has_optional_smooth = False
            for component in term.components:
                if component.name in structure[term_id]:
                    roughness.append(component.roughness)
                    if component.roughness.any() and component.name not in term.required_components:
                        has_optional_smooth = True
            lambdas[j] = not term.required_components, has_optional_smooth
        return ScadPenalty(design, np.concatenate(roughness), lambdas)

    def scale_lambdas(self, lambda1: float, lambda2: float) -> ScadPenalty:
        """Return the penalty with each term's lambdas multiplied by `lambda1` and `lambda2`."""
        lambdas = self.lambdas * (lambda1, lambda2)
        return ScadPenalty(self.design, self.roughness, lambdas, self.concavity)

    def compute_norms(self, point: Floats) -> Floats:
        """Return `|b_j|` and `|R_j b_j|` at the coefficients `point`, with a row for each term."""
        values = np.empty((len(point), 2))
        values[:, 0] = point
        values[:, 1] = self.roughness * point
        starts = [0, *(span.start for span in self.design.spans.values())]
        return np.sqrt(np.add.reduceat(values * values, starts)[1:])

    def linearise_at(self, point: Floats) -> ScadPenalty:
        """Return the convex penalty whose slopes are fixed at SCAD's derivatives at `point`."""
        norms = self.compute_norms(point).ravel().tolist()
        slopes = [
            compute_scad_derivative(norm, lambda_, self.concavity)
            for norm, lambda_ in zip(norms, self.lambdas.ravel().tolist(), strict=True)
        ]
        return replace(self, lambdas=np.array(slopes).reshape(-1, 2), concavity=math.inf)

    def find_structure(self, term_set: TermSet, point: Floats) -> Structure:
        """Return the components that are nonzero at the coefficients `point`, or are required."""
        structure = {}
        norms = self.compute_norms(point).tolist()
        for term_id, (norm, roughness_norm) in zip(self.design.spans, norms, strict=True):
            term = term_set.terms[term_id]
            if roughness_norm:
                nonzero = term.all_components
            elif norm:
                nonzero = term.leading_components
            else:
                nonzero = frozenset()
            if components := term.find_nearest_choice(nonzero):
                structure[term_id] = components
        return structure


class ScadSolver:
    """A minimiser of `b' hessian b / 2 - cross_product' b` plus multiples of one `penalty`.

    The intercept and the terms whose lambdas are both zero are eliminated exactly, and block
    descent runs on the Schur complement.
    """

    def __init__(self, hessian: Floats, cross_product: Floats, penalty: ScadPenalty) -> None:
        self._is_term_penalised = penalty.lambdas.any(axis=1)
        sizes = np.array([basis.size for basis in penalty.design.bases.values()], dtype=np.int64)
        is_column_penalised = np.concatenate([[False], self._is_term_penalised.repeat(sizes)])
        self._penalised = is_column_penalised.nonzero()[0]
        self._unpenalised = (~is_column_penalised).nonzero()[0]

        # Given the penalised coefficients b, the best unpenalised ones are `_offset - _loadings b`.
        coupling = hessian[self._unpenalised][:, self._penalised]
        inverse = invert_matrix(get_submatrix(hessian, self._unpenalised))
        self._offset = inverse.dot(cross_product[self._unpenalised])
        self._loadings = inverse.dot(coupling)
        self._hessian = get_submatrix(hessian, self._penalised) - coupling.T.dot(self._loadings)
        self._cross_product = cross_product[self._penalised] - self._offset.dot(coupling)

        # By Gershgorin's theorem, a block's largest absolute row sum bounds its eigenvalues.
        block_sizes = sizes[self._is_term_penalised]
        self._block_edges = np.concatenate([[0], block_sizes.cumsum()])
        block_indexes = np.arange(len(block_sizes)).repeat(block_sizes)
        row_sums = np.abs(self._hessian * (block_indexes[:, None] == block_indexes)).sum(axis=1)
        max_row_sums = np.maximum.reduceat(row_sums, self._block_edges[:-1])
        self._curvature_bounds = np.maximum(max_row_sums, 1e-9 * hessian[0, 0])

    def solve(self, penalty: ScadPenalty, start: Floats, tolerance: float) -> tuple[Floats, bool]:
        """Return the local minimiser reached from `start`, and whether it met `tolerance`.

        `penalty` must leave the same terms unpenalised as the one that the solver was built with.
        """
        coefficients = start[self._penalised]
        converged = run_block_descent(
            self._hessian,
            self._cross_product - self._hessian.dot(coefficients),
            coefficients,
            self._block_edges,
            self._curvature_bounds,
            penalty.roughness[self._penalised],
            penalty.lambdas[self._is_term_penalised],
            penalty.concavity,
            tolerance,
            np.empty(len(coefficients)),
        )
        point = np.empty(len(start))
        point[self._penalised] = coefficients
        point[self._unpenalised] = self._offset - self._loadings.dot(coefficients)
        return point, converged
