"""Scores for censored rows: the expected score, given that the error lies beyond the residual."""

from dataclasses import replace

import numpy as np
from scipy.special import erfcx

from rankgam.arrays import Floats
from rankgam.design.rows.distribution import Distribution
from rankgam.design.rows.scores import UNIT_GRID, ScoreFunction
from rankgam.losses.functions import MAX_SCALED_RESIDUAL, tabulate_step_function

# The least information of a row far beyond a censoring limit, relative to an uncensored row. It
# keeps effects in a fully censored region from diverging.
MIN_CENSORED_INFORMATION = 0.02
# A limit that is more standard deviations away counts as this many, which bounds a row's influence.
MAX_NORMAL_DEVIATE = 3.0


def add_censored_scores(
    scores: ScoreFunction, errors: Distribution, bandwidth: float
) -> ScoreFunction:
    """Return `scores` with the score functions of left- and right-censored rows.

    At the residual r they are `E[psi(e) | e < r]` and `E[psi(e) | e > r]` under the distribution
    `errors`, smoothed with `bandwidth`.
    """
    scale = scores.scale
    cdf = _compute_partial_means(errors, np.ones(len(errors.values)), bandwidth, scale)
    partial_scores = _compute_partial_means(errors, scores(errors.values), bandwidth, scale)
    # A tenth of a row at r itself defines the expectation where no error lies beyond r.
    pseudo_weight = 0.1 / errors.weight_sum
    limit = MAX_SCALED_RESIDUAL * scale
    pseudo_scores = pseudo_weight * scores(np.clip(scale * UNIT_GRID, -limit, limit))
    left = (partial_scores + pseudo_scores) / (cdf + pseudo_weight)
    right = (partial_scores[-1] - partial_scores + pseudo_scores) / (cdf[-1] - cdf + pseudo_weight)
    return replace(
        scores, censored_scores=(ScoreFunction(scale, left), ScoreFunction(scale, right))
    )


def add_site_scores(scores: ScoreFunction, slope: float) -> ScoreFunction:
    """Return `scores` with the `site_scores` that have the same root, and the given `slope`."""
    table = np.full(len(UNIT_GRID), -slope * scores.find_root())
    return replace(scores, site_scores=ScoreFunction(scores.scale, table, slope))


def compute_normal_tail_moments(limits: Floats) -> tuple[Floats, Floats]:
    """Return the means of a standard normal above `limits`, and their derivatives."""
    limits = np.minimum(limits, MAX_NORMAL_DEVIATE)
    means = (2 / np.pi) ** 0.5 / erfcx(limits / 2**0.5)
    return means, means * (means - limits)


def compute_information_losses(
    scores: ScoreFunction, errors: Distribution, bandwidth: float
) -> tuple[ScoreFunction, ScoreFunction]:
    """Return the fractions of a row's information `E[psi'(e)]` lost to left and right censoring.

    Each is tabulated as a function of the censoring limit minus the linear predictor.
    """
    scale = scores.scale
    grid = scale * UNIT_GRID
    cdf = _compute_partial_means(errors, np.ones(len(errors.values)), bandwidth, scale)
    slopes = scores.compute_slopes(errors.values)
    partial_slopes = _compute_partial_means(errors, slopes, bandwidth, scale)
    mean_slope = partial_slopes[-1]
    left_scores, right_scores = scores.censored_scores
    left = partial_slopes - cdf * left_scores.compute_slopes(grid)
    right = mean_slope - partial_slopes - (cdf[-1] - cdf) * right_scores.compute_slopes(grid)
    information = max(mean_slope, 1e-300)
    return (
        ScoreFunction(scale, np.clip(left / information, 0, 1)),
        ScoreFunction(scale, np.clip(right / information, 0, 1)),
    )


def _compute_partial_means(
    errors: Distribution, values: Floats, bandwidth: float, scale: float
) -> Floats:
    """Return the smoothed mean of `values * (errors < r)` at each r in `scale * UNIT_GRID`."""
    heights = np.append(0, (errors.weights * values).cumsum()) / errors.weight_sum
    return tabulate_step_function(errors.values, heights, bandwidth, scale)
