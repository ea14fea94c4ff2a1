"""The linear predictor of a fit."""

import operator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from rankgam.arrays import Floats
from rankgam.design.rows.chunk import Chunk
from rankgam.design.rows.design import Design
from rankgam.design.rows.scores import ScoreFunction

EMPTY_VECTOR: Floats = np.empty(0)


@dataclass(frozen=True, eq=False)
class LinearPredictor:
    """The function `Z b + U a`, with Z the `design`, b the `coefficients` and a the
    `random_effects`, which may be empty. Each chunk holds its rows of U."""

    design: Design
    coefficients: Floats
    random_effects: Floats = field(default_factory=lambda: EMPTY_VECTOR)

    @staticmethod
    def from_vector(design: Design, joint_vector: Floats) -> LinearPredictor:
        return LinearPredictor(design, joint_vector[: design.size], joint_vector[design.size :])

    @property
    def joint_vector(self) -> Floats:
        """The coefficients followed by the random effects."""
        return np.concatenate([self.coefficients, self.random_effects])

    @cached_property
    def _polynomials(self) -> list[Floats]:
        return self.design.compute_polynomials(self.coefficients)

    def __add__(self, other: LinearPredictor) -> LinearPredictor:
        """Return the sum in this predictor's design."""
        joint_vector = self.joint_vector + other.to_design(self.design).joint_vector
        return LinearPredictor.from_vector(self.design, joint_vector)

    def compute_values(self, chunk: Chunk) -> Floats:
        """Return `Z b + U a` for the rows of `chunk`."""
        return self._sum_terms(chunk) + self._sum_intercept_and_random_effects(chunk)

    def _sum_terms(self, chunk: Chunk) -> Floats:
        return self.design.add_values(chunk, self._polynomials, np.zeros(len(chunk)))

    def _sum_intercept_and_random_effects(self, chunk: Chunk) -> Floats | float:
        intercept = float(self.coefficients[0])
        if not len(self.random_effects):
            return intercept
        indices, multipliers = chunk.get_effect_arrays()
        effects: Floats = np.einsum("ij,ij->i", self.random_effects[indices], multipliers)
        return effects + intercept

    def compute_residuals(self, chunk: Chunk) -> Floats:
        """Return the residuals of `chunk`, each divided by its row's scale.

        Consecutive passes often use the same terms, so the response minus the terms is cached in
        `chunk.residual_cache`. It is valid for equal coefficients and identical input objects.
        """
        coefficient_bytes = self.coefficients[1:].tobytes()
        inputs = (
            self.design,
            chunk.response,
            chunk.positions,
            chunk.max_extrapolation,
            chunk.missing_rows,
        )
        cache = chunk.residual_cache
        is_cached = (
            cache
            and cache[0] == coefficient_bytes
            and all(map(operator.is_, cache[1], inputs, strict=True))
        )
        if not is_cached:
            terms = self._sum_terms(chunk)
            cache[:] = coefficient_bytes, inputs, np.subtract(chunk.response, terms, out=terms)
        residuals: Floats = cache[2] - self._sum_intercept_and_random_effects(chunk)
        if chunk.row_scales is not None:
            residuals /= chunk.row_scales
        return residuals

    def compute_standardised_residuals(self, chunk: Chunk) -> Floats:
        """Return the residuals plus any `leverage_offsets`, which have a common distribution."""
        residuals = self.compute_residuals(chunk)
        if chunk.leverage_offsets is not None:
            residuals += chunk.divide_by_scales(chunk.leverage_offsets)
        return residuals

    def _prepare_scoring(
        self, chunk: Chunk, scores: ScoreFunction
    ) -> tuple[ScoreFunction, Floats, Floats | None]:
        """Return the function that scores the rows of `chunk`, its argument, and any factors."""
        if chunk.site_offsets is None or scores.site_scores is None:
            return scores, self.compute_standardised_residuals(chunk), None
        scores = replace(scores, censored_scores=(scores.site_scores,) * 2)
        return scores, self.compute_censored_residuals(chunk), chunk.information_fractions

    def compute_scores(self, chunk: Chunk, score_function: ScoreFunction) -> Floats:
        """Return `score_function` at the residuals of `chunk`, allowing for censoring."""
        function, residuals, factors = self._prepare_scoring(chunk, score_function)
        return _multiply_optional(function(residuals, chunk.censoring), factors)

    def compute_score_slopes(self, chunk: Chunk, score_function: ScoreFunction) -> Floats:
        """Return the derivative of `compute_scores` with respect to each row's residual."""
        function, residuals, factors = self._prepare_scoring(chunk, score_function)
        return _multiply_optional(function.compute_slopes(residuals, chunk.censoring), factors)

    def evaluate_step(
        self, chunk: Chunk, step: LinearPredictor, score_function: ScoreFunction
    ) -> tuple[Floats, float]:
        """Return `compute_scores` after `step` is added, and the change in the weighted loss."""
        function, residuals, factors = self._prepare_scoring(chunk, score_function)
        steps = chunk.divide_by_scales(step.compute_values(chunk))
        weights = _multiply_optional(chunk.multiply_by_scales(chunk.weights), factors)
        scores, loss_change = function.evaluate_step(residuals, steps, weights, chunk.censoring)
        return _multiply_optional(scores, factors), loss_change

    def compute_censored_residuals(self, chunk: Chunk) -> Floats:
        """Return the residuals, with 0 for a censored row whose fit is also beyond its limit.

        A censored row that has a site gets the site's residual.
        """
        residuals = self.compute_residuals(chunk)
        if chunk.site_offsets is not None:
            return residuals + chunk.divide_by_scales(chunk.site_offsets)
        if chunk.censoring is None:
            return residuals
        return residuals * (residuals * chunk.censoring >= 0)

    def get_term_coefficients(self, term_id: int) -> Floats:
        """Return the coefficients of `term_id`, which are empty if it is not in the design."""
        return self.coefficients[self.design.spans.get(term_id, slice(0))]

    def extract_term(self, term_id: int) -> LinearPredictor:
        """Return the predictor of `term_id` alone, which is zero if it is not in the design."""
        bases = self.design.bases
        design = Design({term_id: bases[term_id]} if term_id in bases else {})
        return LinearPredictor(design, np.append(0.0, self.get_term_coefficients(term_id)))

    def to_design(self, design: Design) -> LinearPredictor:
        """Return the predictor in `design`: new columns get 0, and absent ones are dropped."""
        if design is self.design:
            return self
        coefficients = design.transfer_coefficients(self.design, self.coefficients)
        return LinearPredictor(design, coefficients, self.random_effects)

    def with_shift(self, shift: float) -> LinearPredictor:
        """Return the predictor with `shift` added to its intercept."""
        coefficients = self.coefficients.copy()
        coefficients[0] += shift
        return LinearPredictor(self.design, coefficients, self.random_effects)


def _multiply_optional(values: Floats, factors: Floats | None) -> Floats:
    return values if factors is None else values * factors
