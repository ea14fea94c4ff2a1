"""The components of an interaction: the products of its two columns' lines or levels, those with a
smooth function of the first column, of the second, and of both.

Each has independent coefficients, whose variances are a multiple of one of the term's spectra.
"""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from rankgam.arrays import Floats
from rankgam.design.terms.interaction import (
    BOTH_SMOOTH_BLOCK,
    FIRST_SMOOTH_BLOCK,
    LEADING_BLOCK,
    SECOND_SMOOTH_BLOCK,
    InteractionTerm,
)
from rankgam.design.terms.term import ABSENT_FORM, Components, TermForm
from rankgam.engine.criterion import (
    MIN_INFORMATION_FRACTION,
    NoiseScale,
    compute_diagonal_evidence,
    compute_likelihood_ratio,
    compute_removal_cost,
    estimate_diagonal_prior,
    to_chi_square,
)
from rankgam.engine.prior import add_log_odds
from rankgam.matrices import get_submatrix

# The negative log prior odds of products with a smooth function of a column whose main effect is
# not clearly nonlinear, and of one whose main effect is. The second is a test at about 8%.
SMOOTH_PRODUCT_COSTS = (6.0, 3.0)
SURFACE_COST = 4.0  # more, for smooth functions of both columns
NO_LEADING_PRODUCT_COST = 3.0  # for an interaction that shows only in its three smooth components
# The prior precision of an unshrunk product, as a fraction of the rows. It exceeds rounding error.
MIN_PRODUCT_PRECISION = 1e-5


class InteractionEstimate(NamedTuple):
    """An interaction's estimated prior `variances` for all its possible products, and the `gains`
    in evidence that each component would have from them."""

    variances: Floats
    gains: dict[str, float]


def estimate_interaction_prior(
    term: InteractionTerm,
    components: Components,
    precisions: Floats,
    information: Floats,
    chi_squares: Floats,
    row_count: float,
) -> InteractionEstimate:
    """Return the REML update of the variances of these `components` of `term`.

    Their coefficients have prior `precisions`, and `information` and `chi_squares` without those.
    """
    variances, gains, start = np.zeros(term.grid.blocks.shape), {}, 0
    for component in (each for each in term.components if each.name in components):
        span = slice(start, start := start + component.size)
        spectra = term.grid.block_spectra[component.name]
        products = term.basis.directions[:, component.span]
        evidence, index, multiple = estimate_diagonal_prior(
            spectra[:, *products], information[span], chi_squares[span]
        )
        ratios = information[span] / precisions[span]
        gain = evidence - float(compute_diagonal_evidence(ratios, chi_squares[span]))
        estimate = multiple * spectra[index]
        if component.name == LEADING_BLOCK and (component.size == 1 or term.required_components):
            estimate, gain = np.where(estimate > 0, np.inf, 0.0), 0.0  # unshrunk, like a line
        variances += np.minimum(estimate, 1 / (MIN_PRODUCT_PRECISION * row_count))
        gains[component.name] = max(gain, 0.0)
    return InteractionEstimate(variances, gains)


class InteractionPosterior(NamedTuple):
    """The posterior `means` and `covariance` of the coefficients of a `term` that is in the model
    as `form`, the model's penalised `rss`, and the `noise_scales` of its leading products and of
    the others."""

    term: InteractionTerm
    form: TermForm
    means: Floats
    covariance: Floats
    rss: float
    noise_scales: tuple[NoiseScale, NoiseScale]

    def estimate_prior(self, row_count: float) -> InteractionEstimate:
        """Return the REML update of the prior variances."""
        variances = np.maximum(self.covariance.diagonal(), 1e-300)
        precisions = self.form.penalty.diagonal()
        information = np.maximum(1 / variances - precisions, MIN_INFORMATION_FRACTION * row_count)
        leading, smooth = (noise.df / max(self.rss, noise.min_rss) for noise in self.noise_scales)
        is_leading = np.arange(len(variances)) < self.term.components[0].size
        chi_squares = (self.means / variances) ** 2 / information
        chi_squares *= np.where(is_leading, leading, smooth)
        return estimate_interaction_prior(
            self.term, self.form.components, precisions, information, chi_squares, row_count
        )

    def compute_log_odds(
        self,
        choices: Sequence[Components],
        gains: dict[str, float],
        threshold: float,
        is_nonlinear: Sequence[bool],
    ) -> dict[Components, float]:
        """Return the log posterior odds of each of `choices`, which are subsets of the form's.

        `gains` are those of `estimate_prior`, `threshold` is the prior's for the interaction, and
        `is_nonlinear` says of each column whether its main effect clearly is.
        """
        leading = self.term.leading_components
        costs = {choice: self._compute_cost(choice) for choice in {*choices, leading, frozenset()}}
        empty_rss, empty_complexity = costs[ABSENT_FORM.components]
        leading_rss, leading_complexity = costs[leading]
        chi_square = compute_likelihood_ratio(
            empty_rss, empty_rss - leading_rss, self.noise_scales[0]
        )
        if self.term.components[0].size > 1:
            complexity = empty_complexity - leading_complexity
            chi_square = to_chi_square(chi_square - complexity + gains[LEADING_BLOCK])
        log_odds = {ABSENT_FORM.components: 0.0, leading: chi_square - threshold}
        for choice in (choice for choice in choices if choice > leading):
            rss, complexity = costs[choice]
            evidence = compute_likelihood_ratio(
                leading_rss, leading_rss - rss, self.noise_scales[1]
            )
            evidence += (
                complexity - leading_complexity + sum(gains[name] for name in choice - leading)
            )
            sides = FIRST_SMOOTH_BLOCK in choice, SECOND_SMOOTH_BLOCK in choice
            cost = max(SMOOTH_PRODUCT_COSTS[side] for side in compress(is_nonlinear, sides))
            base = log_odds[leading]
            if not self.term.required_components:
                base = add_log_odds(base, cost - threshold - NO_LEADING_PRODUCT_COST)
            cost += SURFACE_COST * (BOTH_SMOOTH_BLOCK in choice)
            log_odds[choice] = base + to_chi_square(evidence) - cost
        return {choice: log_odds[choice] for choice in choices}

    def _compute_cost(self, choice: Components) -> tuple[float, float]:
        """Return the RSS with only the components `choice`, and the complexity of the others."""
        coordinates = self.term.get_coordinates(self.form.components)
        removed = coordinates.searchsorted(self.term.get_coordinates(self.form.components - choice))
        if not len(removed):
            return self.rss, 0.0
        rise, complexity = compute_removal_cost(
            self.means[removed],
            get_submatrix(self.covariance, removed),
            self.form.penalty.diagonal()[removed],
        )
        return self.rss + rise, complexity
