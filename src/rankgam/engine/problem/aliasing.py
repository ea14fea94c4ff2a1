"""Detection of exact and near linear dependence among linear components and factor contrasts."""

from itertools import compress

import numpy as np
from scipy.linalg import eigh
from scipy.linalg.lapack import dpotrf

from rankgam.arrays import Floats
from rankgam.design.rows.chunk import Chunk
from rankgam.design.rows.design import Design
from rankgam.design.rows.leverage_screen import unclip_and_downweight
from rankgam.design.rows.linear_predictor import LinearPredictor
from rankgam.design.rows.sums import Rows
from rankgam.engine.problem.term_set import TermSet
from rankgam.matrices import get_submatrix

# A column is aliased if other columns leave at most this fraction of its variance unexplained.
ALIAS_TOLERANCE = 1e-10
# A smaller regression coefficient between columns of unit variance is rounding error.
MIN_ALIAS_COEFFICIENT = 1e-4
ASSOCIATION_FUNCTIONS = 3  # of a spline, which measure its association with the response
# With more columns than this, or than half the rows, only duplicates of one column are detected.
MAX_ALIAS_COLUMNS = 5000
# A combination of columns with less variance than this may be nonzero on only a few rows.
NEAR_ALIAS_VARIANCE = 0.1
# More such combinations than this are checked through this many random mixtures of them.
MAX_ALIAS_PROBES = 4
# The relative error that the sample may have in the variance of such a combination.
MAX_SAMPLE_VARIANCE_ERROR = 0.2


def find_aliased_terms(rows: Rows, term_set: TermSet) -> dict[int, list[int]]:
    """Return the id of each aliased term, mapped to the ids of the terms that determine it.

    A term is aliased if its linear component, or every one of its contrasts, is a linear
    combination of those of earlier terms. Forced terms come first, and then smaller ones. Of
    equal sizes, only exact copies go by the table's order.
    """
    design, gram = _build_parametric_gram(rows, term_set.full_design, term_set)
    terms = term_set.terms
    order = sorted(terms, key=lambda k: (not terms[k].required_components, design.bases[k].size))
    if gram is None:
        return _find_duplicates(rows, design, order)
    cholesky, failed = dpotrf(np.asarray(gram, np.float64))
    if not failed and cholesky.diagonal().min() ** 2 > ALIAS_TOLERANCE:
        return {}
    ranks = _rank_dependent_terms(rows, term_set, design, gram)
    order.sort(key=lambda k: (not terms[k].required_components, design.bases[k].size, ranks[k]))
    return _find_dependent_terms(gram, design, order)


def _rank_dependent_terms(
    rows: Rows, term_set: TermSet, design: Design, gram: Floats
) -> dict[int, float]:
    """Return a rank for each term, such that the highest in a linear dependency is to be dropped.

    The term that is most associated with the response comes first. The others go by their weight
    in the null space of `gram`, so that a sum comes after its parts.
    """
    variances, vectors = eigh(gram)
    null_space = vectors[:, variances < ALIAS_TOLERANCE]
    starts = [span.start for span in design.spans.values()]
    weights = np.add.reduceat(np.add.reduceat((null_space @ null_space.T) ** 2, starts), starts, 1)
    sample, full_design = rows.sample, term_set.full_design
    scores = full_design.compute_cross_product(sample, sample.weights * np.tanh(sample.response))
    associations = np.array(
        [
            np.linalg.norm(
                scores[span][: term_set.terms[k].count_tested_functions(ASSOCIATION_FUNCTIONS)]
            )
            for k, span in full_design.spans.items()
        ]
    )
    strongest = (associations * (weights > ALIAS_TOLERANCE)).max(axis=1)
    is_weaker = associations < (1 - MIN_ALIAS_COEFFICIENT) * strongest
    ranks = (is_weaker * weights.diagonal()).round(8)
    return dict(zip(design.spans, ranks.tolist(), strict=True))


def find_undersampled_combinations(
    rows: Rows, full_design: Design, initial_terms: TermSet
) -> list[LinearPredictor]:
    """Return near-aliased combinations of columns whose variance `rows.sample` misestimates.

    Each nearly vanishes on the sample, and is scaled to a mean square of 1 on all rows.
    `full_design` holds the bases of `initial_terms`, or refinements of them.
    """
    design, gram = _build_parametric_gram(rows, full_design, initial_terms)
    if gram is None:
        duplicates = _find_duplicates(rows, design, list(design.bases))
        combinations = _build_duplicate_differences(rows.sample, design, duplicates)
    elif dpotrf(gram - NEAR_ALIAS_VARIANCE * np.eye(len(gram)))[1]:  # some eigenvalue is small
        variances, combinations = eigh(gram, subset_by_value=(-np.inf, NEAR_ALIAS_VARIANCE))
        combinations /= np.sqrt(np.maximum(variances, ALIAS_TOLERANCE))
    else:
        return []
    if combinations.shape[1] > MAX_ALIAS_PROBES:
        rng = np.random.default_rng(len(rows.sample))
        mixing = rng.standard_normal((combinations.shape[1], MAX_ALIAS_PROBES))
        combinations = combinations.dot(mixing)
    probes = [LinearPredictor(design, vector / np.linalg.norm(vector)) for vector in combinations.T]

    def sum_squares(chunk: Chunk) -> Floats:
        chunk = unclip_and_downweight(chunk)
        return np.array([chunk.weights.dot(probe.compute_values(chunk) ** 2) for probe in probes])

    exact = rows.sum_chunks(sum_squares) / rows.effective_count
    sampled = sum_squares(rows.sample) / rows.effective_count
    max_error = MAX_SAMPLE_VARIANCE_ERROR * exact + ALIAS_TOLERANCE / 10
    is_misestimated = np.abs(sampled - exact) > max_error
    return [
        LinearPredictor(design, probe.coefficients / mean_square**0.5)
        for probe, mean_square in compress(zip(probes, exact, strict=True), is_misestimated)
    ]


def _build_parametric_gram(
    rows: Rows, full_design: Design, term_set: TermSet
) -> tuple[Design, Floats | None]:
    """Return the design of the linear components and contrasts in `full_design`, and its Z'WZ / n.

    The matrix is None if the design has too many columns: see `MAX_ALIAS_COLUMNS`.
    """
    terms = {term_id: term_set.terms[term_id] for term_id in full_design.bases}
    coordinates = {
        term_id: term.get_coordinates(term.leading_components) for term_id, term in terms.items()
    }
    design = Design(full_design.bases, coordinates)
    max_size = min(MAX_ALIAS_COLUMNS, term_set.distinct_row_count / 2, rows.effective_count / 2)
    if design.size > max_size:
        return design, None
    sample = unclip_and_downweight(rows.sample)
    if term_set.needs_working_set:
        gram = design.compute_gram(sample, sample.weights)
    else:  # the first iteration of the fit reuses the cached matrix
        full_gram = rows.gram_cache.compute_gram(full_design, sample)
        gram = get_submatrix(full_gram, full_design.find_column_indices(design))
    return design, gram / gram[0, 0]


def _build_duplicate_differences(
    sample: Chunk, design: Design, duplicates: dict[int, list[int]]
) -> Floats:
    """Return a column of coefficients for each of `duplicates`.

    It gives the duplicate's least-squares fit on its original, minus the duplicate.
    """
    differences = np.zeros((design.size, len(duplicates)))
    for j, (duplicate_id, (original_id,)) in enumerate(duplicates.items()):
        both = Design({term_id: design.bases[term_id] for term_id in (original_id, duplicate_id)})
        gram = both.compute_gram(sample, sample.weights)
        intercept, slope = np.linalg.lstsq(gram[:2, :2], gram[:2, 2], None)[0]
        indices = [0, design.spans[original_id].start, design.spans[duplicate_id].start]
        differences[indices, j] = intercept, slope, -1
    return differences


def _find_dependent_terms(gram: Floats, design: Design, order: list[int]) -> dict[int, list[int]]:
    """Return the aliased terms and those that determine them, by block Gram-Schmidt in `order`."""
    basis = np.eye(design.size, 1)  # orthonormal combinations of the retained columns
    aliased = {}
    retained_ids = []
    for term_id in order:
        span = design.spans[term_id]
        overlap = basis.T.dot(gram[:, span])
        variances, vectors = np.linalg.eigh(gram[span, span] - overlap.T.dot(overlap))
        regression = basis.dot(overlap)  # of the term's columns on the retained ones
        is_independent = variances > ALIAS_TOLERANCE
        if is_independent.any():
            residual = np.eye(design.size, span.stop - span.start, -span.start) - regression
            whitening = vectors[:, is_independent] / variances[is_independent] ** 0.5
            basis = np.hstack([basis, residual.dot(whitening)])
            retained_ids.append(term_id)
            continue
        determining_ids = [
            other_id
            for other_id in retained_ids
            if np.abs(regression[design.spans[other_id]]).max() > MIN_ALIAS_COEFFICIENT
        ]
        if determining_ids:
            aliased[term_id] = determining_ids
    return aliased


def _find_duplicates(rows: Rows, design: Design, order: list[int]) -> dict[int, list[int]]:
    """Return each one-column term that duplicates an earlier one in `order`, with that term.

    Duplicates have equal products, up to sign, with any vector. So the columns are grouped by
    their product with a pseudo-random function of the response, and compared within groups only.
    """
    sample = unclip_and_downweight(rows.sample)
    term_ids = [term_id for term_id in order if design.bases[term_id].size == 1]
    if not term_ids:
        return {}
    starts = [design.spans[term_id].start for term_id in term_ids]
    probe = sample.weights * np.sin(1 + 37 * sample.response)
    products = np.abs(design.compute_cross_product(sample, probe)[starts])
    by_product = products.argsort(kind="stable")
    is_boundary = np.diff(products[by_product]) > 1e-7 * rows.effective_count
    duplicates = {}
    for group in np.split(by_product, is_boundary.nonzero()[0] + 1):
        if len(group) < 2:
            continue
        group_ids = [term_ids[j] for j in sorted(group)]
        group_design = Design({term_id: design.bases[term_id] for term_id in group_ids})
        columns = group_design.to_dense(sample)[:, 1:] * np.sqrt(sample.weights)[:, None]
        columns /= np.linalg.norm(columns, axis=0)
        for j, is_duplicate in enumerate(np.abs(columns.T.dot(columns)) > 1 - ALIAS_TOLERANCE):
            if (first := int(is_duplicate.argmax())) < j:
                duplicates[group_ids[j]] = [group_ids[first]]
    return duplicates
