"""Tests of a term's effect and nonlinearity, with all other terms projected out.

A test at the smoothness that was selected for the term would be anticonservative. So the basis
functions, smoothest first, are tested in blocks of 1, 2, 4 and so on. Those tests are independent,
and with weights of 1, 1/2, 1/3 and so on, Fisher's combination of B of them is distributed as the
maximum of B exponentials (Renyi 1953). The p-value is `1 - (1 - prod_b p_b^(1/b))^B`.
"""

import math

from scipy.special import fdtrc

from rankgam.arrays import Floats
from rankgam.matrices import factor_augmented

# The ridge for each row. With it, a basis function that other terms determine gives no evidence.
SCORE_TEST_RIDGE = 1e-9
# The denominator degrees of freedom for a component that is not in the model. The variance estimate
# of its score test includes the component's own sum of squares, which offsets that estimate's
# uncertainty, so they are practically infinite.
SCORE_TEST_DF = 1e4


class ScoreTests:
    """F tests on the sequentially orthogonalised scores of one term's basis functions.

    `block` is the term's `SweptQuadratic.compute_partial_block`. `null_variances` holds the
    expected square of each score if its basis function has no effect. In every method, `df` is the
    denominator degrees of freedom.
    """

    def __init__(self, block: Floats, null_variances: Floats, row_count: float) -> None:
        size = len(block) - 1
        ridge = SCORE_TEST_RIDGE * row_count
        # Sweeping a large penalty in and out leaves rounding errors, which the ridge must exceed.
        for _ in range(4):
            factor = block.copy()
            factor.flat[:: size + 2] += ridge
            if factor_augmented(factor, size) < math.inf:
                break
            ridge *= 1e3
        # The diagonal holds the inverse square root of each pivot.
        is_identifiable = factor.diagonal()[:size] < (100 * ridge) ** -0.5
        self._squares: list[float] = (factor[size, :size] ** 2 * is_identifiable).tolist()
        self._null_variances: list[float] = (null_variances * is_identifiable).tolist()

    def compute_effect_p_value(self, is_ordered: bool, df: float) -> float:
        """Return the p-value for any effect: blockwise if `is_ordered`, or else by one F test."""
        if is_ordered:
            return self.compute_blockwise_p_value(0, df)
        if not any(self._null_variances):
            return 1.0
        return self._compute_block_p_values([slice(None)], df)[0]

    def compute_blockwise_p_value(self, start: int, df: float) -> float:
        """Return the combined p-value of the basis functions from index `start`.

        From 0 this tests for any effect, and from 1 for nonlinearity.
        """
        block_count = (len(self._squares) - start).bit_length()
        blocks = [slice(start + 2**k - 1, start + 2 ** (k + 1) - 1) for k in range(block_count)]
        p_values = self._compute_block_p_values(blocks, df)
        combined = math.prod(p_value ** (1 / k) for k, p_value in enumerate(p_values, start=1))
        return -math.expm1(len(p_values) * math.log1p(-combined)) if combined < 1 else 1.0

    def _compute_block_p_values(self, blocks: list[slice], df: float) -> list[float]:
        """Return the F test's p-value for each of `blocks` that has an identifiable function.

        Satterthwaite's numerator degrees of freedom allow for unequal null variances.
        """
        numerator_dfs, f_statistics = [], []
        for block in blocks:
            variances = self._null_variances[block]
            if (expected := sum(variances)) > 0:
                numerator_dfs.append((expected / math.hypot(*variances)) ** 2)
                f_statistics.append(sum(self._squares[block]) / expected)
        return fdtrc(numerator_dfs, df, f_statistics).tolist()  # type: ignore[no-any-return]
