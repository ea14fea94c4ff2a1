"""The scores with which `contrast` adds an interaction's leading products to the model, unshrunk.

Let Z be the model's design, P its penalty, H = Z'Z + P, and X the added functions. The loadings
`L = H^-1 Z'X` project Z out of X, which leaves the information `X'X - X'Z L`. A copy of a shrunk
function counts as an added one, since a flat prior on the copy cancels the penalty.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.linalg import solve_triangular

from rankgam.arrays import Floats, Ints
from rankgam.design.rows.design import Design
from rankgam.design.rows.linear_predictor import LinearPredictor
from rankgam.design.rows.sums import Rows
from rankgam.design.terms.basis import Basis
from rankgam.design.terms.leading_products import build_leading_products
from rankgam.design.terms.term import Term, TermForm
from rankgam.engine.components.interactions import MIN_PRODUCT_PRECISION
from rankgam.engine.solvers.fit import Fit
from rankgam.engine.solvers.quadratic import LinearCombinations
from rankgam.engine.variance.clusters import estimate_cluster_variance
from rankgam.engine.variance.reml import compute_satterthwaite_df
from rankgam.engine.variance.score_variance import (
    Leverage,
    compute_score_variance,
    compute_term_df,
    is_clustered,
)
from rankgam.inference.final_fit import FinalFit
from rankgam.limits import MAX_GROUP_PRODUCTS
from rankgam.matrices import compute_cholesky_root, get_submatrix, invert_matrix
from rankgam.results import InteractionScores

COVARIANCE_JITTER = 1e-9  # relative to the variances: few clusters leave a covariance singular


@dataclass(frozen=True, eq=False)
class _ExtendedModel:
    """A `fit` on `rows`, and a `design` of its functions and the added ones.

    `added_indices` are the design's columns for each added term, which is keyed by the ids of its
    one or two covariates' terms. `leading_design` has only the added functions and their `margins`.
    """

    rows: Rows
    fit: Fit
    design: Design
    leading_design: Design
    margins: dict[int, Basis]
    added_indices: dict[tuple[int, ...], Ints]

    @cached_property
    def gram(self) -> Floats:
        return self.fit.get_projection(self.rows).compute_gram(self.design)

    @cached_property
    def ridge(self) -> float:
        """The prior precision of an added coefficient."""
        return MIN_PRODUCT_PRECISION * self.rows.effective_count

    @cached_property
    def combinations(self) -> LinearCombinations:
        """The combinations of the gradient that give the model's coefficients, and X's scores."""
        fitted = self.design.find_column_indices(self.fit.predictor.design)
        inverse_hessian = invert_matrix(get_submatrix(self.gram, fitted) + self.fit.penalty)
        weights = -inverse_hessian.dot(self.gram[fitted])
        weights[:, fitted] = inverse_hessian
        is_added = np.ones(self.design.size)
        is_added[fitted] = 0
        return LinearCombinations(fitted, weights, is_added)

    @cached_property
    def iid_covariance(self) -> Floats:
        """The covariance of `compute_scores` over tau^2 for iid errors: `H^-1` for the model's
        coefficients, and the information for X's scores, which are independent of them."""
        combinations, covariance = self.combinations, np.zeros_like(self.gram)
        fitted, added = combinations.active_indexes, combinations.identity_mask.nonzero()[0]
        covariance[np.ix_(fitted, fitted)] = combinations.weights[:, fitted]
        covariance[np.ix_(added, added)] = combinations.apply_to(self.gram[added])[:, added]
        covariance[added, added] += self.ridge
        return covariance

    def compute_scores(self) -> Floats:
        """Return `combinations` of the penalised loss's negative gradient."""
        predictor, ranking = self.fit.predictor, self.fit.ranking
        projection = self.fit.get_projection(self.rows)
        gradient = projection.compute_gradient(
            self.design, predictor, ranking.scores, ranking.slope
        )
        gradient[self.combinations.active_indexes] -= self.fit.penalty.dot(predictor.coefficients)
        return self.combinations.apply_to(gradient[None])[0]  # type: ignore[no-any-return]

    def estimate_covariance(self, is_iid: bool) -> tuple[Floats | None, Floats]:
        """Return the covariance of `compute_scores` over tau^2, and its degrees of freedom.

        The covariance is None if the errors are taken as iid. Without clusters, it is a sandwich in
        the span of `leading_design` only, so that its cost does not grow with the model's size.
        """
        rows, fit, combinations = self.rows, self.fit, self.combinations
        df = self._compute_random_effects_df()
        if is_clustered(rows, fit):
            variance = estimate_cluster_variance(rows, fit, self.design, combinations)
            prior = combinations.weights.T.dot(fit.penalty).dot(combinations.weights)
            prior += np.diag(self.ridge * combinations.identity_mask)
            covariance = variance.roots.T.dot(variance.roots) + prior
            return covariance, np.minimum(variance.degrees_of_freedom, df)
        if is_iid:
            return None, df
        indices = self.design.find_column_indices(self.leading_design)
        gram = get_submatrix(self.gram, indices)
        inverse = invert_matrix(gram + self.ridge * np.eye(len(gram)))
        projected = inverse.dot(combinations.apply_to(self.gram[indices]))
        excess = self._compute_leading_score_variance() - gram
        return self.iid_covariance + projected.T.dot(excess).dot(projected), df

    def _compute_random_effects_df(self) -> Floats:
        """Return Satterthwaite's degrees of freedom for each column of `design`.

        A product's are those of its estimate beside its margins. Its score alone has too many if
        the model lacks a margin that varies between groups.
        """
        if not self.fit.random_effects_prior.components:
            return np.full(self.design.size, np.inf)
        score_weights = self.combinations.apply_to(np.eye(self.design.size))
        weights = score_weights.copy()
        for key, own in self.added_indices.items():
            nested = [each for other, each in self.added_indices.items() if {*other} < {*key}]
            indices = np.concatenate([own, *nested])
            inverse = invert_matrix(get_submatrix(self.iid_covariance, indices))
            weights[:, own] = score_weights[:, indices].dot(inverse[:, : len(own)])
        combinations = LinearCombinations.from_columns(weights)
        return compute_satterthwaite_df(self.rows, self.fit, self.design, combinations)

    def _compute_leading_score_variance(self) -> Floats:
        """Return the sandwich's middle matrix for `leading_design`, with that design's leverages.

        A rare cell then gets the average variance, as it would if its product were fitted.
        """
        design, fit = self.leading_design, self.fit
        forms = {
            term_id: TermForm(frozenset(), self.ridge * np.eye(basis.size))
            for term_id, basis in design.bases.items()
        }
        predictor = LinearPredictor(design, np.zeros(design.size))
        leading_fit = replace(fit, forms=forms, predictor=predictor, working_design=self.design)
        leverage = Leverage.from_fit(self.rows, leading_fit)
        hat_values = np.minimum(leverage.hat_values + fit.edf / self.rows.effective_count, 1)
        return compute_score_variance(
            self.rows, fit, design, replace(leverage, hat_values=hat_values)
        )


def compute_interaction_scores(
    final: FinalFit, pairs: list[tuple[int, int]], scale: float
) -> tuple[InteractionScores, ...]:
    """Return the scores of each covariate in `pairs` of term ids, in the response's `scale`."""
    model = _build_extended_model(final, pairs) if pairs else None
    if model is None:
        return ()
    terms, combinations = final.outcome.problem.term_set.terms, model.combinations
    tau = model.fit.ranking.tau
    error_variance = (scale * tau) ** 2
    scores = scale * model.compute_scores() / error_variance
    covariance, df = model.estimate_covariance(is_iid=final.uncertainty.score_variance is None)
    residual_df = max(model.rows.effective_count - model.fit.edf, 1.0)
    term_df = dict.fromkeys(model.added_indices, residual_df)
    if np.isfinite(df[0]):
        for key, indices in model.added_indices.items():
            term_df[key] = min(_average_df([terms[k] for k in key], df[indices]), residual_df)

    records = []
    for term_id, margin in model.margins.items():
        neighbours = {(k,) for pair in pairs if term_id in pair for k in pair}
        keys = [key for key in model.added_indices if term_id in key or key in neighbours]
        indices = np.concatenate([model.added_indices[key] for key in keys])
        own = _find_coefficient_indices(final, term_id)
        score_covariance = cross_covariance = None
        if covariance is not None:
            score_covariance = get_submatrix(covariance, indices) / error_variance
            reported = get_submatrix(final.uncertainty.covariance, own) / tau**2
            cross_covariance = _match_cross_covariance(
                covariance, indices, combinations.active_indexes[own], reported
            )
        records.append(
            InteractionScores(
                column=terms[term_id].columns[0],
                margin=margin.to_prediction_basis(),
                terms=tuple(tuple(terms[k].columns[0] for k in key) for key in keys),
                scores=scores[indices],
                information=get_submatrix(model.iid_covariance, indices) / error_variance,
                loadings=-combinations.weights[np.ix_(own, indices)].T,
                score_covariance=score_covariance,
                cross_covariance=cross_covariance,
                term_df=np.array([term_df[key] for key in keys]),
                residual_df=residual_df,
            )
        )
    return tuple(records)


def _build_extended_model(final: FinalFit, pairs: list[tuple[int, int]]) -> _ExtendedModel | None:
    """Return the model with the products of `pairs` and any absent or shrunk parents added.

    Return None if the random effects' cross products with that design would be too many.
    """
    fit, problem = final.conditional_fit, final.outcome.problem
    terms = problem.term_set.terms
    bases = {term_id: terms[term_id].basis for term_id in fit.forms}
    coordinates = {k: terms[k].get_coordinates(form.components) for k, form in fit.forms.items()}
    margins, leading, added_ids = {}, {}, dict[tuple[int, ...], int]()
    for term_id in sorted(set().union(*pairs)):
        term = terms[term_id]
        indices = leading[term_id] = np.arange(term.leading_size)
        margins[term_id] = term.basis.select_functions(indices)
        if term_id not in fit.forms:
            bases[term_id], coordinates[term_id] = term.basis, indices
        elif not term.is_ordered and term.is_shrunk(term.all_components):
            bases[term_id] = term.basis.select_functions(np.tile(indices, 2))
            del coordinates[term_id]
        else:
            continue
        added_ids[term_id,] = term_id
    for term_id, pair in enumerate(pairs, max(terms) + 1):
        bases[term_id] = build_leading_products({k: margins[k] for k in pair})
        added_ids[pair] = term_id
    design = Design(dict(sorted(bases.items())), coordinates)
    if fit.random_effects_prior.size * design.size > MAX_GROUP_PRODUCTS:
        return None
    leading_ids = sorted({*margins, *added_ids.values()})
    added_indices: dict[tuple[int, ...], Ints] = {}
    for key, term_id in added_ids.items():
        span = design.spans[term_id]
        fitted_size = len(fit.predictor.get_term_coefficients(term_id))
        added_indices[key] = np.arange(span.start + fitted_size, span.stop)
    # The sample of a large table represents every level, but not every combination of two.
    has_cells = any(all(terms[term_id].is_discrete for term_id in pair) for pair in pairs)
    return _ExtendedModel(
        problem.rows.resample_for(design) if has_cells else problem.rows,
        fit,
        design,
        Design({term_id: bases[term_id] for term_id in leading_ids}, leading),
        margins,
        added_indices,
    )


def _find_coefficient_indices(final: FinalFit, term_id: int) -> Ints:
    """Return the indices of the model's coefficients of a main effect and of its child terms."""
    terms, design = final.outcome.problem.term_set.terms, final.conditional_fit.predictor.design
    is_own = np.zeros(design.size, bool)
    for other_id, span in design.spans.items():
        is_own[span] = term_id in (other_id, *terms[other_id].parents)
    return is_own.nonzero()[0]


def _average_df(parents: list[Term], df: Floats) -> float:
    """Return `compute_term_df` for the products of one or two `parents`' leading functions."""
    by_first = [
        compute_term_df(parents[-1], row) for row in df.reshape(-1, parents[-1].leading_size)
    ]
    return compute_term_df(parents[0], np.array(by_first))


def _match_cross_covariance(
    covariance: Floats, rows: Ints, columns: Ints, reported: Floats
) -> Floats:
    """Return a block of `covariance`, with the variables at `columns` transformed to have the
    `reported` covariance. Their joint covariance with `rows` thus stays positive semidefinite."""
    block: Floats = covariance[np.ix_(rows, columns)]
    if not len(columns):
        return block
    own = get_submatrix(covariance, columns)
    root = compute_cholesky_root(own + COVARIANCE_JITTER * np.diag(own.diagonal()))
    whitened = solve_triangular(root, block.T, trans="T").T
    return whitened.dot(compute_cholesky_root(reported))  # type: ignore[no-any-return]
