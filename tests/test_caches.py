"""Matrices that are reused or updated equal those computed afresh from the dense design."""

from dataclasses import replace

import numpy as np
import pytest
from problems import build_small_design

from rankgam import matrices
from rankgam.design.rows.design import Design
from rankgam.design.rows.gram import GramCache
from rankgam.design.rows.sandwich_cache import MAX_RESCALED_LEVERAGE, SandwichCache
from rankgam.design.terms.interaction import InteractionBasis


def compute_dense_gram(design, chunk, weights):
    dense = design.to_dense(chunk)
    return (dense.T * weights) @ dense


def add_interactions(design, directions_by_parents):
    """Return `design` with an interaction of the given products for each pair of parents."""
    bases = dict(design.bases)
    for parents, directions in directions_by_parents.items():
        margins = tuple(design.bases[parent] for parent in parents)
        size = len(directions[0])
        basis = InteractionBasis(parents, margins, np.array(directions), np.zeros(size))
        bases[len(bases)] = basis.select_functions(np.arange(size))
    return Design(bases)


def test_interactions_with_a_common_parent_match_their_dense_products(rng):
    design, chunk, _ = build_small_design(rng, 2500)
    design = add_interactions(design, {(0, 1): [[0, 1], [0, 2]], (2, 0): [[0, 1, 0], [0, 0, 3]]})
    dense, values = design.to_dense(chunk), rng.standard_normal(len(chunk))
    coefficients = np.append(0, rng.standard_normal(design.size - 1))
    fitted = design.add_values(chunk, design.compute_polynomials(coefficients), 0 * values)
    np.testing.assert_allclose(fitted, dense @ coefficients, atol=1e-4)
    np.testing.assert_allclose(
        design.compute_cross_product(chunk, values), values @ dense, atol=1e-3
    )
    expected = compute_dense_gram(design, chunk, values)
    np.testing.assert_allclose(design.compute_gram(chunk, values), expected, atol=1e-3)


@pytest.mark.parametrize("excluded_count", [0, 3])
def test_gram_cache_keeps_the_products_of_a_resized_interaction(rng, monkeypatch, excluded_count):
    design, chunk, _ = build_small_design(rng, 2000)
    cache, weights = GramCache(), chunk.weights * (np.arange(2000) >= excluded_count)
    cache.compute_gram(add_interactions(design, {(0, 1): [[0, 1, 1], [0, 0, 1]]}), chunk)
    resized = add_interactions(design, {(0, 1): [[0, 2, 1, 0], [0, 0, 1, 2]]})
    known_counts, compute_gram = [], Design.compute_gram

    def record_known_count(self, chunk, weights, known):
        known_counts.append(len(known[0]))
        return compute_gram(self, chunk, weights, known)

    monkeypatch.setattr(Design, "compute_gram", record_known_count)
    gram = cache.compute_gram(resized, replace(chunk, weights=weights))
    np.testing.assert_allclose(gram, compute_dense_gram(resized, chunk, weights), atol=1e-3)
    assert known_counts == [design.size + 2]


@pytest.mark.parametrize("changed_count", [0, 100, 1500])
def test_updated_meat_matches_the_dense_matrix(rng, changed_count):
    design, chunk, _ = build_small_design(rng, 2000)
    cache, weights = SandwichCache(), rng.uniform(0.5, 1.5, 2000)
    cache.compute_meat(design, chunk, weights)
    weights = 1.05 * weights * np.where(np.arange(2000) < changed_count, 3, 1)
    subdesign = Design({term_id: design.bases[term_id] for term_id in (0, 2)})
    np.testing.assert_allclose(
        cache.compute_meat(subdesign, chunk, weights),
        compute_dense_gram(subdesign, chunk, weights),
        atol=1e-2,
    )


@pytest.mark.parametrize("ridge", [40.0, 4000.0])
def test_updated_leverages_are_near_those_of_the_new_fit(rng, ridge):
    design, chunk, _ = build_small_design(rng, 2000)
    cache, dense = SandwichCache(), design.to_dense(chunk)
    excluded = replace(chunk, weights=chunk.weights * (np.arange(2000) >= 5))
    for sample, penalty in (excluded, 1.0), (chunk, ridge):
        gram = compute_dense_gram(design, sample, sample.weights)
        inverse = np.linalg.inv(gram + penalty * np.eye(design.size))
        leverages = cache.compute_leverages(design, sample, inverse, np.vdot(inverse, gram))
    expected = np.einsum("ij,ij->i", dense @ inverse, dense)
    np.testing.assert_allclose(leverages, expected, rtol=0.1)
    is_exact = (excluded.weights == 0) | (expected * chunk.weights > MAX_RESCALED_LEVERAGE)
    np.testing.assert_allclose(leverages[is_exact], expected[is_exact], rtol=1e-4)


@pytest.mark.parametrize("row_count", [3, 120])
def test_row_variances_match_the_dense_product(rng, row_count):
    design, chunk, _ = build_small_design(rng)
    rows, root = chunk.take_rows(np.arange(row_count)), rng.standard_normal((design.size,) * 2)
    expected = ((design.to_dense(rows) @ root) ** 2).sum(axis=1)
    np.testing.assert_allclose(
        design.compute_row_variances(rows, root @ root.T), expected, rtol=1e-6
    )


def test_quadratic_forms_match_the_dense_product(rng):
    root, vectors = rng.standard_normal((9, 6)), rng.standard_normal((6, 4))
    forms = matrices.compute_quadratic_forms(root.T @ root, vectors)
    np.testing.assert_allclose(forms, ((root @ vectors) ** 2).sum(axis=0))


@pytest.mark.parametrize("index", [-1, 3])
def test_submatrix_rejects_an_index_out_of_range(index):
    with pytest.raises(IndexError):
        matrices.get_submatrix(np.eye(3), np.array([0, index]))
