"""Minimisation of the penalised loss subject to monotonicity constraints."""

from collections.abc import Container, Iterator
from dataclasses import replace

import numpy as np
from scipy.linalg import solve_triangular

from rankgam.arrays import Floats, Ints
from rankgam.design.rows.design import Design
from rankgam.design.rows.linear_predictor import LinearPredictor
from rankgam.design.terms.basis import SplineBasis
from rankgam.design.terms.monotone import (
    build_interaction_slope_constraints,
    build_slope_constraints,
)
from rankgam.design.terms.shift import concatenate_shifts
from rankgam.design.terms.spline import SplineTerm
from rankgam.engine.problem.problem import Problem
from rankgam.engine.problem.term_set import TermSet
from rankgam.engine.solvers.fit import Fit
from rankgam.engine.solvers.steps import recentre_fit, rerank_residuals
from rankgam.matrices import compute_cholesky_root

MAX_MONOTONE_ITERATIONS = 12
MONOTONE_STEP_TOLERANCE = 0.05  # the chi-square size of a step that counts as converged
# The quadratic at the unconstrained minimum holds for a step of this chi-square size per edf.
MONOTONE_TRUST_CHI_SQUARE = 1.0
MAX_ACTIVE_SET_ITERATIONS = 60
MAX_ADDED_CONSTRAINTS = 200  # each iteration adds at most this many, the most violated first
CONSTRAINT_TOLERANCE = 1e-10  # a smaller violation, relative to the coefficients, is rounding error
# In units of the rows' information. It fixes a coefficient unless no other can meet a constraint.
FIXED_COEFFICIENT_RIDGE = 1e10


def get_monotone_signs(problem: Problem, fit: Fit) -> dict[int, int]:
    """Return the required sign of the slope, by term id, for the monotone terms in `fit`."""
    terms = problem.term_set.terms
    return {term_id: terms[term_id].sign for term_id in fit.forms if terms[term_id].sign}


def constrain_monotone(problem: Problem, fit: Fit, signs: dict[int, int]) -> Fit:
    """Return the fit whose slopes have the given `signs`, from `fit` at its unconstrained minimum.

    The splines are constrained first, with the shifts of their leverage clusters free. Then the
    shifts alone move, so that a cluster of the wrong sign does not turn the other rows' effect.
    """
    if not signs:
        return fit
    term_set, design = problem.term_set, fit.predictor.design
    fit = _minimise_on_cone(problem, fit, _stack_constraints(term_set, design, signs, ()))
    shift_ids = [k for term_id in signs for k in term_set.find_shift_ids(term_id, fit.forms)]
    if not shift_ids:
        return fit
    ridge = np.full(design.size, FIXED_COEFFICIENT_RIDGE * problem.rows.effective_count)
    ridge[[design.spans[shift_id].start for shift_id in shift_ids]] = 0
    root = compute_cholesky_root(fit.get_gram(problem.rows) + fit.penalty + np.diag(ridge))
    constraints = _stack_constraints(term_set, design, signs, shift_ids)
    feasible = project_onto_cone(fit.predictor.coefficients, root, constraints)
    predictor = replace(fit.predictor, coefficients=feasible)
    return recentre_fit(problem, replace(fit, predictor=predictor))


def _minimise_on_cone(problem: Problem, fit: Fit, constraints: Floats) -> Fit:
    """Return the fit that minimises the penalised loss subject to `constraints b >= 0`.

    The coefficients are projected onto the constraints in the metric of the penalised Hessian. If
    that moves them far, projected Newton steps follow until convergence.
    """
    design, rows = fit.predictor.design, problem.rows
    target = fit.predictor.coefficients
    tolerance = MONOTONE_TRUST_CHI_SQUARE * max(fit.edf, 10)
    for _ in range(MAX_MONOTONE_ITERATIONS):
        projection = fit.get_projection(rows)
        root = compute_cholesky_root(fit.get_gram(rows) + fit.penalty)
        feasible = project_onto_cone(target, root, constraints)
        step = LinearPredictor(design, feasible - fit.predictor.coefficients)
        if not step.coefficients.any():
            break
        step = replace(step, random_effects=projection.compute_random_effects_step(step))
        fit = recentre_fit(problem, replace(fit, predictor=fit.predictor + step))
        if np.sum(root.dot(step.coefficients) ** 2) < tolerance * fit.ranking.tau**2:
            break
        tolerance = MONOTONE_STEP_TOLERANCE
        fit = rerank_residuals(problem, fit, fit.ranking.loss)
        coefficients, ranking = fit.predictor.coefficients, fit.ranking
        gradient = projection.compute_gradient(design, fit.predictor, ranking.scores, ranking.slope)
        whitened = solve_triangular(root, gradient - fit.penalty.dot(coefficients), trans="T")
        target = coefficients + solve_triangular(root, whitened)
    return fit


def project_onto_cone(point: Floats, root: Floats, constraints: Floats) -> Floats:
    """Return the x that minimises `|root (x - point)|` subject to `constraints x >= 0`.

    `root` is upper triangular. The dual problem is non-negative least squares, which is solved on
    an active set: violated constraints are added, and those with a zero multiplier are dropped.
    """
    from scipy.optimize import nnls  # slow to import

    whitened = root.dot(point)
    constraint_norms = np.linalg.norm(constraints, axis=1) + 1e-300
    tolerance = CONSTRAINT_TOLERANCE * np.linalg.norm(point[1:])
    nearest, active = point, np.arange(0)
    for _ in range(MAX_ACTIVE_SET_ITERATIONS):
        slack = constraints.dot(nearest) / constraint_norms + tolerance
        slack[active] = 0
        added_count = min(MAX_ADDED_CONSTRAINTS, (slack < 0).sum())
        if not added_count:
            break
        active = np.append(active, slack.argsort()[:added_count])
        normals = solve_triangular(root, constraints[active].T, trans="T")
        normals /= np.linalg.norm(normals, axis=0)
        multipliers, _ = nnls(normals, -whitened, maxiter=50 * len(active))
        nearest = solve_triangular(root, whitened + normals.dot(multipliers))
        active = active[multipliers > 0]
    return nearest


def build_effect_basis(
    term_set: TermSet, design: Design, term_id: int, included_ids: Container[int]
) -> tuple[SplineBasis, Ints]:
    """Return the basis of `term_id` and its shifts among `included_ids`, and their columns."""
    term, basis = term_set.terms[term_id], design.bases[term_id]
    assert isinstance(term, SplineTerm)
    assert isinstance(basis, SplineBasis)
    if shift_ids := term_set.find_shift_ids(term_id, included_ids):
        basis = concatenate_shifts(term, basis, [term_set.shifts[k] for k in shift_ids])
    return basis, np.r_[*(design.spans[k] for k in (term_id, *shift_ids))]


def _stack_constraints(
    term_set: TermSet, design: Design, signs: dict[int, int], shift_ids: Container[int]
) -> Floats:
    """Return the constraints of `signs` on the effects that include the shifts `shift_ids`."""
    return np.vstack(
        [
            sign * block
            for term_id, sign in signs.items()
            for block in _generate_constraint_blocks(term_set, design, term_id, shift_ids)
        ]
    )


def _generate_constraint_blocks(
    term_set: TermSet, design: Design, term_id: int, shift_ids: Container[int]
) -> Iterator[Floats]:
    """Yield matrices C over `design` such that `C b >= 0` makes the fit increase in `term_id`.

    The main effect with its shifts must increase, and each of the term's m interactions may cancel
    at most 1/m of that slope.
    """
    main_basis, columns = build_effect_basis(term_set, design, term_id, shift_ids)
    identity = np.eye(design.size)
    yield build_slope_constraints(main_basis).dot(identity[columns])
    interactions = {
        interaction_id: basis
        for interaction_id, basis in design.interactions.items()
        if term_id in basis.parents
    }
    for interaction_id, basis in interactions.items():
        block = build_interaction_slope_constraints(main_basis, basis, basis.parents.index(term_id))
        block[:, : len(columns)] /= len(interactions)
        yield block.dot(identity[np.r_[columns, design.spans[interaction_id]]])
