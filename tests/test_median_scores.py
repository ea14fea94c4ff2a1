"""The efficiency of the scores that estimate a median under heteroscedasticity."""

import numpy as np
import pytest
from scipy.special import ndtri

from rankgam.losses.adaptive import build_quantile_loss

RANKS = (np.arange(10_000) + 0.5) / 10_000


@pytest.mark.parametrize(("row_count", "min_efficiency"), [(80, 0.88), (1000, 0.83)])
def test_median_scores_are_more_efficient_in_a_small_table(row_count, min_efficiency):
    scores = build_quantile_loss(0.5, row_count, (0, 0)).score(RANKS)
    # Under normal errors, a rank score's efficiency is its squared correlation with normal scores.
    efficiency = np.corrcoef(scores, ndtri(RANKS))[0, 1] ** 2
    assert min_efficiency < efficiency < min_efficiency + 0.02
