"""Levels of a factor that have a mean shift of their own.

One variance for all levels would shrink away a rare level that lies far from many similar ones. So
each level may be a component by itself, with the evidence of Tipping and Faul (2003).
"""

import math

import numpy as np

from rankgam.arrays import Floats
from rankgam.design.terms.term import Term
from rankgam.engine.criterion import MIN_INFORMATION_FRACTION, NoiseScale, compute_likelihood_ratio
from rankgam.matrices import invert_matrix

FACTORS_PER_OUTLYING_LEVEL = 10.0  # the prior odds against a factor's having any
MIN_OUTLYING_LEVEL_ROWS = 3  # with fewer, one outlier can be a level's median


def find_outlying_levels(
    block: Floats, term: Term, log_lambda: float, row_count: float, noise: NoiseScale
) -> set[int]:
    """Return the levels whose own shift lowers J, when the others have the prior `log_lambda`."""
    # The basis is orthonormal, so a row of `pieces` points along its level's indicator, and its
    # squared length is the odds against that level.
    pieces = term.basis.pieces
    penalty = math.exp(log_lambda) * term.components[0].penalties[0].diagonal()
    marginal = penalty[:, None] * invert_matrix(block[:-1, :-1] + np.diag(penalty)).dot(block[:-1])
    rss = block[-1, -1] - block[-1, :-1].dot(marginal[:, -1] / penalty)
    information = np.einsum("ij,ij->i", pieces.dot(marginal[:, :-1]), pieces)
    information = np.maximum(information, MIN_INFORMATION_FRACTION * penalty[0])
    reductions = pieces.dot(marginal[:, -1]) ** 2 / information
    return {
        int(level)
        for level in (reductions * noise.df > _compute_threshold(term) * rss).nonzero()[0]
        if _compute_log_odds(compute_likelihood_ratio(rss, reductions[level], noise), term) > 0
        and round(row_count / (1 + pieces[level].dot(pieces[level]))) >= MIN_OUTLYING_LEVEL_ROWS
    }


def project_out_levels(
    block: Floats, term: Term, levels: tuple[int, ...], noise: NoiseScale
) -> tuple[Floats, float]:
    """Return `block` with the shifts of `levels` projected out, and those shifts' log odds."""
    indicators = term.basis.pieces[list(levels)]
    cross = indicators.dot(block[:-1])
    gram = cross[:, :-1].dot(indicators.T)
    solved = np.linalg.pinv(gram, MIN_INFORMATION_FRACTION, hermitian=True).dot(cross)
    total = compute_likelihood_ratio(block[-1, -1], float(cross[:, -1].dot(solved[:, -1])), noise)
    return block - cross.T.dot(solved), len(levels) * _compute_log_odds(total / len(levels), term)


def _compute_threshold(term: Term) -> float:
    return 2 * math.log(FACTORS_PER_OUTLYING_LEVEL * term.basis.interval_count)


def _compute_log_odds(chi_square: float, term: Term) -> float:
    """Return the evidence for one level's shift at its best variance, less its threshold."""
    return chi_square - 1 - math.log(max(chi_square, 1)) - _compute_threshold(term)
