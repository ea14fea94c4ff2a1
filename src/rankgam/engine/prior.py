"""The prior odds of a set of components: the second term of the criterion J.

A component is absent, or is drawn from a wide slab or a narrow one. Only a table whose effects
taper off has narrow-slab components, and their fraction is estimated from its terms. All log odds
in this package are twice the natural logarithm, so that they add to chi-square statistics.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

# The wide slab's variance over the noise's. A null line then passes once in 1,000 at 200 rows.
WIDE_SLAB_VARIANCE = 250.0
NARROW_SLAB_VARIANCE = 3.0  # over the variance of the estimate: an effect of two standard errors
TAPERING_FRACTION = 0.5  # of a tapering table's components are narrow, which gives AIC's threshold
TAPERING_ODDS = 0.2  # that a table of `REFERENCE_ROW_COUNT` rows tapers
# With more rows a tapering table is less likely, and with more terms each effect is.
REFERENCE_ROW_COUNT, REFERENCE_TERM_COUNT = 200, 10
# While candidates are still being proposed, a component needs a chi-square of only about 3, so that
# terms which mask each other stay in, and the residuals hold no weak effect.
SCREENING_FRACTION = 0.4
# A table with several interactions is likely to have more: each beyond the first few lowers the
# threshold of the next, as far as a chi-square that a null one passes once in 120.
RARE_INTERACTION_COUNT, INTERACTION_DISCOUNT, MIN_INTERACTION_THRESHOLD = 3, 4.0, 7.0
# The negative log prior odds of a variance that the table's layout makes likely, for each of its
# parameters. This is AIC's threshold: omitting one narrows intervals, and a null one costs little.
LIKELY_PARAMETER_COST = 2.0


class Evidence(NamedTuple):
    """Chi-squares on one degree of freedom for a term's `leading` component, which is its line or
    its levels, and for its `smooth` component if it has one."""

    leading: float
    smooth: float | None = None

    def apply_overrides(self, line: float | None = None, curve: float | None = None) -> Evidence:
        """Return the evidence with the chi-squares `line` and `curve`, where those are given."""
        return Evidence(
            self.leading if line is None else line, self.smooth if curve is None else curve
        )

    def adjust_for_df(self, degrees_of_freedom: float) -> Evidence:
        """Return chi-squares with the tail areas that these have as F(1, `degrees_of_freedom`)."""
        df = max(degrees_of_freedom, 0.5)
        leading, smooth = ((df - 0.5) * math.log1p(max(value or 0, 0) / df) for value in self)
        return Evidence(leading, None if self.smooth is None else smooth)


@dataclass(frozen=True)
class Prior:
    """The prior for `row_count` rows and `term_count` selectable main effects.

    `narrow_fraction` of the components come from the narrow slab. The prior `is_screening` while
    candidates are being proposed.
    """

    row_count: float
    term_count: int
    narrow_fraction: float = 0.0
    is_screening: bool = False

    def to_screening(self) -> Prior:
        """Return the lenient prior under which candidates are fitted together."""
        return replace(self, narrow_fraction=SCREENING_FRACTION, is_screening=True)

    @cached_property
    def _inclusion_odds(self) -> float:
        """The odds of a wide-slab effect. More columns are not expected to bring more effects."""
        return REFERENCE_TERM_COUNT / max(self.term_count, 2)

    @cached_property
    def _narrow_odds(self) -> tuple[float, float]:
        """The odds of a narrow-slab leading component, and of a narrow-slab smooth."""
        odds = self.narrow_fraction / (1 - self.narrow_fraction)
        return odds * min(self._inclusion_odds, 1), odds

    def _mix_slabs(self, chi_square: float, narrow_odds: float, wide_odds: float) -> float:
        """Return the log of the sum over both slabs of prior odds times Bayes factor."""
        width = 1 + NARROW_SLAB_VARIANCE
        narrow = narrow_odds * math.exp(-chi_square / (2 * width)) / math.sqrt(width)
        wide = wide_odds / math.sqrt(WIDE_SLAB_VARIANCE * self.row_count)
        return chi_square + 2 * math.log(narrow + wide)

    def compute_log_odds(self, evidence: Evidence, is_forced: bool = False) -> tuple[float, float]:
        """Return the log posterior odds of a term's leading component, and of both components.

        They are against the term's absence or, if it `is_forced`, against the leading component.
        """
        leading = self._mix_slabs(evidence.leading, self._narrow_odds[0], self._inclusion_odds)
        if evidence.smooth is None:
            return leading, -math.inf
        smooth = self._mix_slabs(evidence.smooth, self._narrow_odds[1], 1.0)
        if is_forced:
            return 0.0, smooth
        # A smooth effect, such as a U shape, need not have a slope.
        return leading, smooth + add_log_odds(leading, 2 * math.log(self._inclusion_odds))

    def rescale_chi_square(self, chi_square: float, other: Prior) -> float:
        """Return `chi_square` times this prior's wide-slab threshold over that of `other`."""
        slabs = (WIDE_SLAB_VARIANCE * prior.row_count for prior in (self, other))
        return chi_square * math.log(*slabs)

    def compute_line_threshold(self) -> float:
        """Return the chi-square that a line from the wide slab needs."""
        return -Prior(self.row_count, self.term_count).compute_log_odds(Evidence(0.0))[0]

    def compute_interaction_threshold(self, column_count: int, other_count: int = 0) -> float:
        """Return the chi-square that an interaction needs beside `other_count` others.

        The first needs that of a line among as many terms as `column_count` columns have pairs.
        """
        pair_count = max(column_count * (column_count - 1) // 2, 2)
        first = Prior(self.row_count, pair_count).compute_line_threshold()
        discount = INTERACTION_DISCOUNT * max(other_count - RARE_INTERACTION_COUNT, 0)
        return max(first - discount, min(first, MIN_INTERACTION_THRESHOLD))

    def estimate_narrow_fraction(self, observed: Collection[Evidence]) -> Prior:
        """Return the prior with the posterior mean of `narrow_fraction`, if that is greater.

        Terms that are not `observed` count as noise. The strongest sign of tapering is left out, so
        that no term lowers its own threshold. The fraction never falls, so that the loop converges.
        """
        sparse = Prior(self.row_count, self.term_count)
        # Many wide-slab effects among many columns show that effects are dense, not tapering.
        wide_count = sum(max(sparse.compute_log_odds(evidence)) > 0 for evidence in observed)
        term_count = round(self.term_count * min(REFERENCE_TERM_COUNT / max(wide_count, 1), 1))
        sparse, tapering = (Prior(self.row_count, term_count, q) for q in (0, TAPERING_FRACTION))
        null_ratio, *ratios = (
            tapering._compute_log_likelihood(evidence) - sparse._compute_log_likelihood(evidence)
            for evidence in (Evidence(0.0, 0.0), *observed)
        )
        log_ratio = sum(ratios) - max([0.0, *ratios]) + (self.term_count - len(ratios)) * null_ratio
        odds = TAPERING_ODDS * math.sqrt(min(REFERENCE_ROW_COUNT / self.row_count, 1))
        odds *= math.exp(min(log_ratio / 2, 50))
        fraction = TAPERING_FRACTION * odds / (1 + odds)
        return replace(self, narrow_fraction=max(fraction, self.narrow_fraction))

    def _compute_log_likelihood(self, evidence: Evidence) -> float:
        """Return the log likelihood of one term's `evidence`, over that under no effect."""
        leading_odds, smooth_odds = self._narrow_odds
        total_odds = 1 + leading_odds
        if evidence.smooth is not None:
            total_odds += (leading_odds + self._inclusion_odds) * smooth_odds
        leading, both = self.compute_log_odds(evidence)
        return add_log_odds(add_log_odds(0, leading), both) - 2 * math.log(total_odds)


def add_log_odds(first: float, second: float) -> float:
    """Return the log of the sum of the odds whose logs are `first` and `second`."""
    return max(first, second) + 2 * math.log1p(math.exp(-abs(first - second) / 2))
