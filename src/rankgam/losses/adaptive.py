"""The choice of a score function from the distribution of the residuals."""

import functools

import numpy as np

from rankgam.arrays import Floats
from rankgam.design.rows.distribution import Distribution
from rankgam.losses.functions import (
    CANDIDATE_LOSSES,
    MAX_SCALED_RESIDUAL,
    Loss,
    build_winsorised_loss,
    smooth_step_function,
    to_interior_ranks,
)
from rankgam.losses.ranking import compute_bandwidth

LOSS_CHOICE_QUANTILES = 600  # efficiencies are compared on at most this many residual quantiles
# Censoring begins to hide a quantile once it covers this fraction of the rows on that side of it.
CENSORING_ONSET_FRACTION = 0.8
LOSS_CHOICE_MARGIN = 1.0  # standard errors by which a loss must be more efficient than Wilcoxon's


def choose_efficient_loss(residuals: Distribution, bandwidth: float) -> Loss:
    """Return the most efficient of `CANDIDATE_LOSSES` for `residuals`.

    The Wilcoxon loss is kept unless another is better by `LOSS_CHOICE_MARGIN` standard errors.
    """
    row_count = residuals.weight_sum
    if bandwidth <= compute_bandwidth(0.0, row_count, 0.0):  # the residuals are rounding errors
        return CANDIDATE_LOSSES[0]
    quantile_count = min(round(row_count), LOSS_CHOICE_QUANTILES)
    quantiles = residuals.compute_quantiles((np.arange(quantile_count) + 0.5) / quantile_count)
    # Widen the bandwidth to that of `quantile_count` rows, or it would resolve single quantiles.
    # A bandwidth that is set by ties is already wide enough.
    bandwidth = min(
        bandwidth * (row_count / quantile_count) ** 0.2,
        compute_bandwidth(residuals.scale, quantile_count, bandwidth),
    )
    log_efficiencies = _estimate_log_efficiencies(quantiles, bandwidth, row_count)
    return CANDIDATE_LOSSES[int(log_efficiencies.argmax())]


@functools.lru_cache(maxsize=8)
def _tabulate_candidate_scores(quantile_count: int) -> Floats:
    """Return a row for each candidate loss, with its scores at `quantile_count + 1` even ranks."""
    ranks = to_interior_ranks(np.arange(quantile_count + 1) / quantile_count, quantile_count)
    return np.array([loss.score(ranks) for loss in CANDIDATE_LOSSES])


def _estimate_log_efficiencies(quantiles: Floats, bandwidth: float, row_count: float) -> Floats:
    """Return `log(1 / tau^2)` for each candidate loss, minus its margin.

    The margin is `LOSS_CHOICE_MARGIN` standard errors of the difference from the first candidate.
    """
    heights = _tabulate_candidate_scores(len(quantiles))
    scores, slopes = np.zeros((2, len(CANDIDATE_LOSSES), len(quantiles)))
    limit = MAX_SCALED_RESIDUAL * bandwidth
    for k in range(len(CANDIDATE_LOSSES)):
        smooth_step_function(
            quantiles, heights[k], quantiles, bandwidth, limit, scores[k], slopes[k]
        )
    # Remove each residual's contribution to the slope at its own value.
    self_slopes = (heights[:, -1] - heights[:, 0]) / (2 * bandwidth * row_count)
    mean_slopes = np.maximum(slopes.mean(axis=1) - self_slopes, 1e-9 / bandwidth)
    slopes /= mean_slopes[:, None]
    standard_errors = 2 * np.sqrt(((slopes - slopes[0]) ** 2).mean(axis=1) / row_count)
    log_efficiencies = np.log(mean_slopes**2 / np.maximum(scores.var(axis=1), 1e-12))
    return log_efficiencies - LOSS_CHOICE_MARGIN * standard_errors  # type: ignore[no-any-return]


def build_quantile_loss(
    level: float, row_count: float, censored_fractions: tuple[float, float]
) -> Loss:
    """Return a rank loss that estimates the quantile at `level` for any error distribution.

    Its scores are linear in a window of ranks around `level`, which narrows to a step as
    `row_count` grows. `censored_fractions` are the fractions of rows at the lower and upper
    censoring limits. If one hides the quantile, the window extends away from that limit. Otherwise
    all uncensored rows, which identify the size of the effects, would have the same score.
    """
    left_censored, right_censored = censored_fractions
    half_width = min(1.5 * row_count**-0.25, 0.25) * 4 * level * (1 - level)
    if level == 0.5:  # below 256 rows, this keeps the bias at the same fraction of a standard error
        half_width = max(half_width, row_count**-0.25)
    left_excess = max(left_censored - CENSORING_ONSET_FRACTION * level, 0)
    right_excess = max(right_censored - CENSORING_ONSET_FRACTION * (1 - level), 0)
    lower_rank = max(level - half_width - 2 * right_excess, 0)
    upper_rank = min(level + half_width + 2 * left_excess, 1)
    name = "median" if level == 0.5 else "quantile"
    return build_winsorised_loss(name, lower_rank, upper_rank, level)
