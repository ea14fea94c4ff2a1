"""Limited-memory BFGS, preconditioned by the expected Hessian."""

from collections.abc import Callable
from typing import NamedTuple

from rankgam.arrays import Floats

MAX_BFGS_ITERATIONS = 200
MAX_BFGS_STEP_RATIO = 20.0  # bounds the factor by which one step shortens or lengthens the next
BFGS_HISTORY_SIZE = 20  # the number of past steps that correct the expected Hessian


class _Correction(NamedTuple):
    """A past step s, the gradient's change y along it, `H^-1 y`, and the curvature `y's`."""

    step: Floats
    gradient_change: Floats
    preconditioned_change: Floats
    curvature: float


def minimise_bfgs(
    evaluate_step: Callable[[Floats, Floats], tuple[Floats, float]],
    point: Floats,
    negative_gradient: Floats,
    solve_newton: Callable[[Floats], Floats],
    tolerance: float,
) -> tuple[Floats, bool]:
    """Return the minimiser from `point`, which has this `negative_gradient`, and if it converged.

    `evaluate_step(point, step)` takes one pass over the rows. It returns the negative gradient
    after the step and the increase in the objective; a step that increases it is rejected.
    `solve_newton` multiplies by the inverse of the expected Hessian H, which is so near the true
    one that few steps are needed. The iteration stops when the Newton decrement `g' H^-1 g` is at
    most `tolerance`.
    """
    history: list[_Correction] = []
    step = newton_step = solve_newton(negative_gradient)
    for _ in range(MAX_BFGS_ITERATIONS):
        if negative_gradient.dot(newton_step) <= tolerance:
            return point, True
        if not negative_gradient.dot(step) > 0:  # rounding has made the approximation indefinite
            history, step = [], newton_step
        next_negative_gradient, increase = evaluate_step(point, step)
        linear_decrease = float(negative_gradient.dot(step))
        if not increase <= 0:  # backtrack to the minimum of the interpolating parabola
            fraction = linear_decrease / (2 * (linear_decrease + increase))
            step = step * max(1 / MAX_BFGS_STEP_RATIO, fraction)
            continue
        gradient_change = negative_gradient - next_negative_gradient
        curvature = float(gradient_change.dot(step))
        point, negative_gradient = point + step, next_negative_gradient
        previous_newton_step, newton_step = newton_step, solve_newton(negative_gradient)
        if curvature <= linear_decrease / MAX_BFGS_STEP_RATIO:
            step = 2 * step  # the loss is nearly linear, as it is for large residuals
            continue
        latest = _Correction(step, gradient_change, previous_newton_step - newton_step, curvature)
        history = [*history[1 - BFGS_HISTORY_SIZE :], latest]
        step = _compute_quasi_newton_step(negative_gradient, newton_step, history)
    return point, False


def _compute_quasi_newton_step(
    negative_gradient: Floats, newton_step: Floats, history: list[_Correction]
) -> Floats:
    """Return `newton_step` corrected by `history`, by the two-loop recursion of Nocedal (1980)."""
    step = newton_step
    alphas = []
    for correction in reversed(history):
        alpha = correction.step.dot(negative_gradient) / correction.curvature
        negative_gradient = negative_gradient - alpha * correction.gradient_change
        step = step - alpha * correction.preconditioned_change
        alphas.append(alpha)
    for correction, alpha in zip(history, reversed(alphas), strict=True):
        beta = correction.gradient_change.dot(step) / correction.curvature
        step = step + (alpha - beta) * correction.step
    return step
