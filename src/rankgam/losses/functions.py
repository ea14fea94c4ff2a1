"""Loss functions.

A rank loss is Jaeckel's (1972) dispersion `sum_i phi(u_i) e_i`, where `u_i` is the rank of the
residual `e_i`, scaled to (0, 1), and phi is the score function.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import ndtr, ndtri, stdtrit

from rankgam.arrays import Floats
from rankgam.compiled import kernel
from rankgam.design.rows.distribution import Distribution
from rankgam.design.rows.scores import UNIT_GRID, ScoreFunction

# Residuals are clipped to this multiple of their scale. Ranks do not depend on the size of an
# outlier, but cumulative sums would lose their precision to it.
MAX_SCALED_RESIDUAL = 1e5


class Loss(ABC):
    """A loss on the residuals.

    `skew` is 1 if the scores suit right-skewed errors, -1 for left-skewed errors, and 0 otherwise.
    The linear predictor estimates the response's quantile at `quantile_level`.
    """

    name: str
    skew: int = 0
    quantile_level: float = 0.5

    @cached_property
    def is_convex(self) -> bool:
        """Whether the scores are non-decreasing, as opposed to redescending for outliers."""
        return True

    def compute_centre(self, residuals: Distribution) -> float:
        """Return the quantile of `residuals` that the intercept sets to zero."""
        if self.quantile_level == 0.5:
            return float(residuals.median)
        return float(residuals.compute_quantiles([self.quantile_level])[0])

    def compute_centre_tau(self, residuals: Distribution) -> float:
        """Return `sqrt(n)` times the standard error of `compute_centre(residuals)`."""
        return residuals.compute_quantile_tau(self.quantile_level)

    @abstractmethod
    def compute_deviance(self, residuals: Distribution, tau: float) -> float:
        """Return the loss, up to a constant, scaled by `tau` so that differences are chi-square."""

    @abstractmethod
    def build_score_function(
        self, residuals: Distribution, bandwidth: float, scale: float
    ) -> ScoreFunction:
        """Return psi, the centred score as a function of the residual, on a grid of `scale`.

        It is smoothed by a uniform kernel of half-width `bandwidth`.
        """

    @abstractmethod
    def compute_exact_scores(self, ranks: Floats) -> Floats | None:
        """Return the mean unsmoothed score between consecutive `ranks`.

        The result is None unless the loss can be minimised as a convex piecewise linear function.
        """


@kernel
def smooth_step_function(
    breakpoints: Floats,
    heights: Floats,
    points: Floats,
    bandwidth: float,
    limit: float,
    averages: Floats,
    slopes: Floats,
) -> None:
    """Add a step function's moving average at `points` to `averages`, and its slope to `slopes`.

    `heights[i]` is the function's value between `breakpoints[i - 1]` and `breakpoints[i]`. The
    window has the half-width `bandwidth`. Both `breakpoints` and `points` must be sorted, and are
    clipped to [-`limit`, `limit`].
    """
    for sign in (-1.0, 1.0):
        i, integral, position = 0, 0.0, max(breakpoints[0], -limit)
        for k in range(len(points)):
            end = min(max(points[k], -limit), limit) + sign * bandwidth
            while i < len(breakpoints) and min(max(breakpoints[i], -limit), limit) < end:
                integral += heights[i] * (min(max(breakpoints[i], -limit), limit) - position)
                position = min(max(breakpoints[i], -limit), limit)
                i += 1
            averages[k] += sign * (integral + heights[i] * (end - position)) / (2 * bandwidth)
            slopes[k] += sign * heights[i] / (2 * bandwidth)


def tabulate_step_function(
    breakpoints: Floats, heights: Floats, bandwidth: float, scale: float
) -> Floats:
    """Return the moving averages of `smooth_step_function` at the points `scale * UNIT_GRID`."""
    averages, slopes = np.zeros((2, len(UNIT_GRID)))
    grid = scale * UNIT_GRID
    limit = MAX_SCALED_RESIDUAL * scale
    smooth_step_function(breakpoints, heights, grid, bandwidth, limit, averages, slopes)
    return averages


def to_interior_ranks(ranks: Floats, row_count: float) -> Floats:
    """Return `ranks` moved half a row away from 0 and 1, where some scores are infinite."""
    return (ranks * row_count + 0.5) / (row_count + 1)


@dataclass(frozen=True)
class RankLoss(Loss):
    """The rank loss with the score function `score` on (0, 1).

    Given `integral`, an antiderivative of `score`, the loss can be minimised without smoothing.
    """

    name: str
    score: Callable[[Floats], Floats]
    integral: Callable[[Floats], Floats] | None = None
    skew: int = 0
    quantile_level: float = 0.5

    @cached_property
    def is_convex(self) -> bool:
        return bool((np.diff(self.score(np.linspace(0.001, 0.999, 100))) >= 0).all())

    def compute_deviance(self, residuals: Distribution, tau: float) -> float:
        scores = self.score((residuals.ranks[1:] + residuals.ranks[:-1]) / 2)
        scores = scores - residuals.compute_mean(scores)
        scores /= residuals.compute_mean(scores * scores) ** 0.5 or 1.0
        scaled = np.clip(residuals.values / tau, -MAX_SCALED_RESIDUAL, MAX_SCALED_RESIDUAL)
        return 2 * float(residuals.weights.dot(scores * scaled))

    def build_score_function(
        self, residuals: Distribution, bandwidth: float, scale: float
    ) -> ScoreFunction:
        heights = self.score(to_interior_ranks(residuals.ranks, residuals.weight_sum))
        table = tabulate_step_function(residuals.values, heights, bandwidth, scale)
        table -= residuals.compute_mean(ScoreFunction(scale, table)(residuals.values))
        return ScoreFunction(scale, table)

    def compute_exact_scores(self, ranks: Floats) -> Floats | None:
        if self.integral is None:
            return None
        integrals = self.integral(ranks)
        return (integrals[1:] - integrals[:-1]) / np.maximum(ranks[1:] - ranks[:-1], 1e-13)


class SquaredLoss(Loss):
    """Least squares, whose score is the centred residual."""

    name = "squared"

    def compute_deviance(self, residuals: Distribution, tau: float) -> float:
        deviations = (residuals.values - residuals.compute_mean(residuals.values)) / tau
        return float(residuals.weights.dot(deviations**2))

    def build_score_function(
        self, residuals: Distribution, bandwidth: float, scale: float
    ) -> ScoreFunction:
        table = np.full(len(UNIT_GRID), -residuals.compute_mean(residuals.values))
        return ScoreFunction(scale, table, slope=1.0)

    def compute_exact_scores(self, ranks: Floats) -> Floats | None:
        return None


def build_winsorised_loss(
    name: str, lower_rank: float, upper_rank: float, quantile_level: float = 0.5
) -> RankLoss:
    """Return the loss whose scores are linear from `lower_rank` to `upper_rank` and flat beyond."""
    midpoint = (lower_rank + upper_rank) / 2
    half_width = (upper_rank - lower_rank) / 2
    return RankLoss(
        name,
        lambda u: np.minimum(np.maximum((u - midpoint) / half_width, -1), 1),
        quantile_level=quantile_level,
    )


WILCOXON_LOSS = RankLoss("wilcoxon", lambda u: 12**0.5 * (u - 0.5), lambda u: 3**0.5 * u * (u - 1))
NORMAL_SCORES_LOSS = RankLoss(
    "normal_scores", ndtri, lambda u: -np.exp(-(ndtri(u) ** 2) / 2) / (2 * np.pi) ** 0.5
)
SIGN_LOSS = RankLoss("sign", lambda u: np.sign(np.round(u - 0.5, 12)), lambda u: np.abs(u - 0.5))
# The losses that the `loss` option can name.
NAMED_LOSSES: dict[str, Loss] = {
    loss.name: loss for loss in (WILCOXON_LOSS, NORMAL_SCORES_LOSS, SIGN_LOSS, SquaredLoss())
}


def _build_tabulated_loss(name: str, ranks: Floats, scores: Floats, skew: int = 0) -> RankLoss:
    """Return the loss that interpolates `scores` between `ranks`, and is flat beyond them."""
    return RankLoss(name, lambda u: np.interp(u, ranks, scores), skew=skew)


def _build_student_loss(name: str, degrees_of_freedom: float) -> RankLoss:
    """Return the efficient loss for errors with Student's t distribution."""
    ranks = ndtr(np.linspace(-3, 3, 61))
    t = stdtrit(degrees_of_freedom, ranks)
    return _build_tabulated_loss(name, ranks, t / (degrees_of_freedom + t**2))


def _build_contaminated_loss(name: str, fraction: float, outlier_sd: float = 8.0) -> RankLoss:
    """Return the efficient loss for N(0, 1) errors, of which `fraction` has `outlier_sd`."""
    x = np.sinh(np.linspace(-3.8, 3.8, 101))
    inlier_density = (1 - fraction) * np.exp(-(x**2) / 2)
    outlier_density = fraction / outlier_sd * np.exp(-((x / outlier_sd) ** 2) / 2)
    ranks = (1 - fraction) * ndtr(x) + fraction * ndtr(x / outlier_sd)
    density = inlier_density + outlier_density
    scores = x * (inlier_density + outlier_density / outlier_sd**2) / density
    return _build_tabulated_loss(name, ranks, scores)


def _build_lognormal_losses(name_template: str, log_sd: float) -> list[RankLoss]:
    """Return the efficient losses for lognormal errors with `log_sd`, and for their reflection."""
    # The scores are flat below the first percentile, so that a few rows cannot dominate the fit.
    z = np.linspace(-2.3, 3, 54)
    ranks = ndtr(z)
    scores = (z + log_sd) * np.exp(-log_sd * z)
    return [
        _build_tabulated_loss(name_template.format("right"), ranks, scores, 1),
        _build_tabulated_loss(name_template.format("left"), 1 - ranks[::-1], -scores[::-1], -1),
    ]


# The candidates for loss="adaptive". Each has the efficient score function `-f'/f` of an error
# density f. The first is the reference with which the others are compared.
CANDIDATE_LOSSES = [
    WILCOXON_LOSS,
    NORMAL_SCORES_LOSS,
    build_winsorised_loss("peaked", 0.25, 0.75),
    _build_student_loss("heavy_tailed", 3),
    _build_student_loss("very_heavy_tailed", 1.2),
    _build_contaminated_loss("few_outliers", 0.04),
    _build_contaminated_loss("many_outliers", 0.12),
    *_build_lognormal_losses("mildly_{}_skewed", 0.3),
    *_build_lognormal_losses("{}_skewed", 0.6),
    *_build_lognormal_losses("strongly_{}_skewed", 1.0),
]
