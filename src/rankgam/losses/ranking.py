"""The score function psi of the current residuals, and the scale parameter tau that it implies.

The residuals are ranked once, and their scores frozen as a function of the residual. Solver steps
under that function need no sort, and repeated ranking converges to the rank estimate.
"""

import math
from dataclasses import dataclass, replace

from rankgam.arrays import Floats
from rankgam.compiled import kernel
from rankgam.design.rows.distribution import Distribution
from rankgam.design.rows.scores import ScoreFunction
from rankgam.losses.censored import add_censored_scores, add_site_scores
from rankgam.losses.functions import Loss

BANDWIDTH_FACTOR = 0.8  # the bandwidth is this times tau / n^(1/5), as for a density estimate
# tau is at least this times sqrt(n), in units of the response's scale. Without a lower bound, the
# rounding errors of an exact fit would be tested for structure.
MIN_NOISE_SCALE = 1e-7
# The leverage corrections diverge as a fit approaches interpolation, so the leverage is capped.
MAX_MEAN_LEVERAGE = 0.7
MAX_SLOPE_DISPERSION = 50.0  # the estimate diverges as the mean slope approaches zero


@dataclass(frozen=True)
class Ranking:
    """The frozen score function `scores` (psi) of `loss`, smoothed with `bandwidth`.

    `slope` is `mean(psi')`, so the loss has the Hessian `slope Z'Z`. `tau` is `sd(psi) / slope`,
    the counterpart of the error standard deviation: the estimate has covariance `tau^2 (Z'Z)^-1`.
    `slope_dispersion` is `var(psi') / mean(psi')^2`. `added_bandwidth` smooths psi further, in
    quadrature, but no other estimate from the residuals.
    """

    loss: Loss
    scores: ScoreFunction
    bandwidth: float
    slope: float = 1.0
    tau: float = 1.0
    slope_dispersion: float = 0.0
    added_bandwidth: float = 0.0

    def compute_huber_factor(self, leverage: float) -> float:
        """Return Huber's (1973) variance correction K for the mean `leverage`, capped at 2."""
        return 1 + min(leverage * self.slope_dispersion, 1)

    def is_exact_fit(self, row_count: float) -> bool:
        """Return whether the residuals of `row_count` rows are only rounding errors."""
        return bool(self.tau < 10 * MIN_NOISE_SCALE * row_count**0.5)

    def compute_loo_residuals(self, residuals: Distribution, leverage: float) -> Distribution:
        """Return the approximate leave-one-out residuals `e + h / (1 - h) psi(e) / slope`.

        e are the `residuals`, and h is their mean `leverage`.
        """
        scores, leverage = self.scores(residuals.values), min(leverage, MAX_MEAN_LEVERAGE)
        corrections = compute_loo_correction(scores, leverage, self.slope)
        return residuals.with_values(residuals.values + corrections)

    def estimate_tau(self, residuals: Distribution, leverage: float) -> Ranking:
        """Return the ranking with `slope`, `tau` and `slope_dispersion` estimated from `residuals`.

        `leverage` is the mean leverage of the fit that gave those residuals.
        """
        psi = self.scores
        leverage = min(leverage, MAX_MEAN_LEVERAGE)
        scores = psi(residuals.values)
        slopes = psi.compute_slopes(residuals.values)
        score_sd = (residuals.compute_mean(scores * scores) / (1 - leverage)) ** 0.5
        slope = residuals.compute_mean(slopes)
        dispersion = residuals.compute_mean(slopes * slopes) / max(slope, 1e-30) ** 2 - 1
        dispersion = min(max(dispersion, 0), MAX_SLOPE_DISPERSION)

        # Remove each residual's contribution to the slope at its own value.
        score_range = float(psi.table[-1] - psi.table[0])
        bandwidth = math.hypot(self.bandwidth, self.added_bandwidth)
        self_slope = score_range / (2 * bandwidth * residuals.weight_sum)
        slope -= min(self_slope, slope / 2)
        slope *= compute_loo_slope_ratio(slopes, residuals.weights, leverage)
        # Least squares has a known slope. No rank score is as inefficient as the lower bound, which
        # therefore only guards against a failed estimate.
        slope = psi.slope or max(slope, 0.1 * score_sd / psi.scale, 1e-30)
        tau = max(score_sd / slope, MIN_NOISE_SCALE * residuals.weight_sum**0.5)
        return replace(self, slope=slope, tau=tau, slope_dispersion=dispersion)


def compute_loo_correction(scores: Floats, leverages: Floats | float, slope: float = 1.0) -> Floats:
    """Return `h / (1 - h) psi / slope`: how much a residual grows if its row is left out."""
    return leverages / (1 - leverages) / slope * scores


@kernel
def compute_loo_slope_ratio(slopes: Floats, weights: Floats, leverage: float) -> float:
    """Return the ratio of the mean of psi' at leave-one-out residuals to that at fitted residuals.

    Fitting moves residuals to where psi is steep, which inflates their `slopes` s. With c solving
    `leverage = mean(c s / (1 + c s))`, a row's leave-one-out slope is `s / (1 + c s)`. Three
    fixed-point iterations find c.
    """
    weight_sum, slope_sum, ratio = 0.0, 0.0, 1.0
    for i in range(len(slopes)):
        weight_sum += weights[i]
        slope_sum += weights[i] * max(slopes[i], 0.0)
    for _ in range(3 if slope_sum > 0 and leverage > 0 else 0):
        c = leverage / (1 - leverage) * weight_sum / (ratio * slope_sum)
        loo_slope_sum = 0.0
        for i in range(len(slopes)):
            loo_slope_sum += weights[i] * max(slopes[i], 0.0) / (1 + c * max(slopes[i], 0.0))
        ratio = loo_slope_sum / (1 - leverage) / slope_sum
    return ratio


def compute_bandwidth(tau: float, row_count: float, tie_width: float) -> float:
    """Return the half-width for smoothing the scores, which is at least `tie_width`."""
    bandwidth = BANDWIDTH_FACTOR * tau * row_count**-0.2
    return float(max(bandwidth, tie_width, MIN_NOISE_SCALE * row_count**0.5))


def build_ranking(
    loss: Loss,
    residuals: Distribution,
    bandwidth: float,
    is_censored: bool = False,
    added_bandwidth: float = 0.0,
) -> Ranking:
    """Freeze the scores of `residuals` under `loss`, and estimate tau at zero leverage."""
    width = math.hypot(bandwidth, added_bandwidth)
    scores = loss.build_score_function(residuals, width, max(residuals.scale, bandwidth))
    ranking = Ranking(loss, scores, bandwidth, added_bandwidth=added_bandwidth)
    ranking = ranking.estimate_tau(residuals, 0.0)
    if not is_censored:
        return ranking
    scores = add_censored_scores(scores, residuals, bandwidth)
    return replace(ranking, scores=add_site_scores(scores, ranking.slope))
