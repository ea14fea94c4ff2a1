"""The state of a fit between solver steps."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from rankgam.arrays import Floats
from rankgam.design.rows.cross_products import select_submatrix
from rankgam.design.rows.design import Design
from rankgam.design.rows.distribution import Distribution
from rankgam.design.rows.linear_predictor import LinearPredictor
from rankgam.design.rows.projection import Projection, get_projection
from rankgam.design.rows.sums import Rows
from rankgam.design.terms.random_effects_prior import NO_RANDOM_EFFECTS, RandomEffectsPrior
from rankgam.design.terms.term import NEGLIGIBLE_PENALTY, Structure, TermForm
from rankgam.engine.problem.problem import Problem
from rankgam.losses.ranking import MIN_NOISE_SCALE, Ranking, compute_bandwidth
from rankgam.matrices import invert_matrix


class _CacheEntry(NamedTuple):
    """A `matrix`, and the two arguments that it was computed from."""

    first: object
    second: object
    matrix: Floats


@dataclass(frozen=True, eq=False)
class Fit:
    """A linear `predictor`, the `forms` of its terms, its `residuals` and their frozen `ranking`.

    `working_design` holds the full bases of the model's terms and of the other terms in the working
    set. `exceeds_trust_region` says that the last step moved rows by more than tau, beyond which
    the quadratic approximation fails, and by more in all than one row's noise could explain.
    `edf` excludes `random_effects_edf`.
    """

    forms: dict[int, TermForm]
    predictor: LinearPredictor
    working_design: Design
    ranking: Ranking
    residuals: Distribution
    edf: float = 1.0
    converged: bool = True
    exceeds_trust_region: bool = False
    random_effects_prior: RandomEffectsPrior = NO_RANDOM_EFFECTS
    random_effects_edf: float = 0.0
    # `replace` passes this dictionary on to the next fit, which mostly needs the same matrices.
    _matrix_cache: dict[str, _CacheEntry] = field(default_factory=dict)

    @property
    def structure(self) -> Structure:
        return get_structure(self.forms)

    @property
    def mean_leverage(self) -> float:
        return (self.edf + self.random_effects_edf) / self.residuals.weight_sum

    @property
    def is_nearly_quadratic(self) -> bool:
        """Whether one Newton step is as good as the minimum, which needs `edf^2 / n` small."""
        return (
            self.edf**2 < self.residuals.weight_sum
            and not self.random_effects_prior.components
            and not self.exceeds_trust_region
        )

    @property
    def penalty(self) -> Floats:
        """The penalty matrix on all the coefficients of `predictor`."""
        return self._get_cached("penalty", build_penalty_matrix, self.predictor.design, self.forms)

    def get_gram(self, rows: Rows) -> Floats:
        """Return Z'WZ for the design of `predictor`, with the random effects projected out."""
        design = self.predictor.design
        projection = self.get_projection(rows)
        outer_design, outer_gram = projection.get_cached_gram(self.working_design, design)
        return self._get_cached("gram", partial(select_submatrix, outer_design), outer_gram, design)

    def get_inverse_hessian(self, rows: Rows) -> Floats:
        """Return the inverse of `get_gram(rows) + penalty`."""
        return self._get_cached("inverse_hessian", _invert_sum, self.get_gram(rows), self.penalty)

    def compute_edf(self, rows: Rows, span: slice = slice(None)) -> float:
        """Return the effective degrees of freedom of the coefficients in `span`."""
        return float(np.vdot(self.get_inverse_hessian(rows)[span], self.get_gram(rows)[span]))

    def cache_inverse_hessian(self, rows: Rows, inverse_hessian: Floats) -> None:
        """Store the result of `get_inverse_hessian(rows)`, which the caller has computed."""
        entry = _CacheEntry(self.get_gram(rows), self.penalty, inverse_hessian)
        self._matrix_cache["inverse_hessian"] = entry

    def _get_cached(
        self, name: str, compute: Callable[[Any, Any], Floats], first: object, second: object
    ) -> Floats:
        """Return `compute(first, second)`, cached under `name` by the identity of its arguments."""
        entry = self._matrix_cache.get(name)
        if entry is not None and entry.first is first and entry.second is second:
            return entry.matrix
        matrix = compute(first, second)
        if entry is not None and np.array_equal(matrix, entry.matrix):
            matrix = entry.matrix  # keeping its identity keeps dependent entries valid
        self._matrix_cache[name] = _CacheEntry(first, second, matrix)
        return matrix

    def get_unadjusted_gram(self, rows: Rows) -> Floats:
        """Return Z'WZ for the design of `predictor`, ignoring any random effects."""
        working_gram = rows.compute_gram(self.working_design)
        return select_submatrix(self.working_design, working_gram, self.predictor.design)

    def get_unadjusted_inverse_hessian(self, rows: Rows) -> Floats:
        """Return the inverse of the penalised Z'WZ, ignoring any random effects."""
        if not self.random_effects_prior.components:
            return self.get_inverse_hessian(rows)
        return _invert_sum(self.get_unadjusted_gram(rows), self.penalty)

    def get_projection(self, rows: Rows) -> Projection:
        """Return the projection that removes this fit's random effects from sums over `rows`."""
        return get_projection(rows, self.random_effects_prior)

    def with_calibrated_ranking(self, ranking: Ranking) -> Fit:
        """Return the fit with `ranking`, its slope and tau estimated from this fit's residuals."""
        ranking = ranking.estimate_tau(self.residuals, self.mean_leverage)
        random_effects = self.predictor.random_effects
        if len(random_effects):  # as in REML, their penalty adds to the residual sum of squares
            n = self.residuals.weight_sum
            mean_square = self.residuals.compute_mean(ranking.scores(self.residuals.values) ** 2)
            penalty = random_effects.dot(self.random_effects_prior.apply_precision(random_effects))
            penalised_rss = mean_square * n / ranking.slope**2 + penalty
            tau = max(penalised_rss / max(n - self.edf, 1), MIN_NOISE_SCALE**2 * n) ** 0.5
            ranking = replace(ranking, tau=tau)
        return replace(self, ranking=ranking)

    @cached_property
    def loo_residuals(self) -> Distribution:
        """The approximate leave-one-out residuals, with every row at the mean leverage."""
        return self.ranking.compute_loo_residuals(self.residuals, self.mean_leverage)

    def compute_next_bandwidth(self, problem: Problem) -> float:
        """Return the smoothing width of the scores for a new ranking of the residuals."""
        tie_width = problem.tie_width
        row_scales = problem.rows.sample.row_scales
        if row_scales is not None:  # the residuals, and so their ties, are divided by these
            tie_width = tie_width / max(float(row_scales.min()), 0.5)
        scale = min(self.ranking.tau, self.loo_residuals.scale)
        return compute_bandwidth(scale, problem.rows.effective_count, tie_width)


def get_structure(forms: dict[int, TermForm]) -> Structure:
    return {term_id: form.components for term_id, form in forms.items()}


def build_penalty_matrix(design: Design, forms: dict[int, TermForm]) -> Floats:
    """Return the block-diagonal penalty matrix of `forms`, over the columns of `design`."""
    penalty = np.zeros((design.size, design.size))
    penalty[0, 0] = NEGLIGIBLE_PENALTY
    for term_id, span in design.spans.items():
        penalty[span, span] = forms[term_id].penalty
    return penalty


def _invert_sum(gram: Floats, penalty: Floats) -> Floats:
    return invert_matrix(gram + penalty)
