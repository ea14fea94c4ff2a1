"""Optimised numerical routines against direct reference implementations."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from problems import build_small_design, build_spline_term
from scipy.interpolate import BSpline

from rankgam.design.rows import kernels
from rankgam.design.rows.chunk import Chunk, concatenate_chunks
from rankgam.design.rows.design import Design
from rankgam.design.rows.distribution import Distribution
from rankgam.design.rows.gram import GramCache
from rankgam.design.rows.linear_predictor import LinearPredictor
from rankgam.design.terms.basis import MAX_TAIL_OFFSET, compute_positions
from rankgam.design.terms.spline import build_published_terms
from rankgam.design.terms.term import ABSENT_FORM
from rankgam.engine.criterion import NoiseScale, _compute_evidence
from rankgam.engine.solvers.quadratic import Quadratic, SweptQuadratic
from rankgam.losses.functions import WILCOXON_LOSS

SEEDS = st.integers(0, 10**6)


@given(SEEDS)
def test_design_products_match_dense_matrix(seed):
    rng = np.random.default_rng(seed)
    design, chunk, _ = build_small_design(rng)
    dense, coefficients, vector = (
        design.to_dense(chunk),
        rng.standard_normal(design.size),
        chunk.response,
    )
    groups, covariance_root = (
        rng.integers(0, 6, len(chunk)),
        rng.standard_normal((design.size,) * 2),
    )
    tolerance = {"atol": 1e-7}
    np.testing.assert_allclose(
        LinearPredictor(design, coefficients).compute_values(chunk),
        dense @ coefficients,
        **tolerance,
    )
    np.testing.assert_allclose(
        design.compute_cross_product(chunk, vector), vector @ dense, **tolerance
    )
    np.testing.assert_allclose(
        design.compute_gram(chunk, vector), dense.T * vector @ dense, **tolerance
    )
    np.testing.assert_allclose(
        design.compute_group_cross_products(chunk, vector, groups, 6),
        np.eye(6)[groups].T * vector @ dense,
        **tolerance,
    )
    np.testing.assert_allclose(
        design.compute_row_variances(chunk, covariance_root @ covariance_root.T),
        ((dense @ covariance_root) ** 2).sum(1),
        **tolerance,
    )


@given(SEEDS)
def test_each_term_is_centred_and_orthonormal(seed):
    design, chunk, _ = build_small_design(np.random.default_rng(seed))
    gram = design.compute_gram(chunk, chunk.weights) / chunk.weights.sum()
    np.testing.assert_allclose(gram[0, 1:], 0, atol=1e-6)
    for span in design.spans.values():
        np.testing.assert_allclose(gram[span, span], np.eye(span.stop - span.start), atol=1e-5)


def test_updated_gram_matrix_matches_recomputed_matrix(rng):
    design, chunk, _ = build_small_design(rng, 2000)
    cache, weights = GramCache(), 3 * chunk.weights
    weights[np.argsort(weights)[:2]] = 0
    cache.compute_gram(design, chunk)
    reweighted = Chunk(
        chunk.positions, chunk.max_extrapolation, chunk.response, weights, chunk.row_indices, {}
    )
    np.testing.assert_allclose(
        cache.compute_gram(design, reweighted), design.compute_gram(chunk, weights), atol=1e-7
    )


def test_gram_cache_distinguishes_bases_and_rows_with_same_term_ids(rng):
    design, chunk, _ = build_small_design(rng, 2000)
    halved = Design(
        {term_id: basis.with_pieces(basis.pieces / 2) for term_id, basis in design.bases.items()}
    )
    cache, shuffled = GramCache(), replace(chunk, positions=chunk.positions[:, ::-1].copy())
    for variant, rows in [(design, chunk), (halved, chunk), (halved, shuffled)]:
        np.testing.assert_allclose(
            cache.compute_gram(variant, rows), variant.compute_gram(rows, rows.weights)
        )


def test_take_rows_and_concatenate_preserve_all_arrays(rng):
    _, chunk, _ = build_small_design(rng)
    row_arrays = {
        "sampling_weights": rng.random(120),
        "cluster_indices": np.arange(120) % 7,
        "row_scales": rng.random(120),
    }
    chunk = replace(
        chunk, row_indices=range(500, 620), high_leverage_rows={0: np.array([3, 90])}, **row_arrays
    )
    subset = concatenate_chunks(
        [chunk.take_rows(np.array([90, 1])), chunk.take_rows(np.array([7, 3]))]
    )
    assert (subset.row_indices.tolist(), subset.high_leverage_rows[0].tolist()) == (
        [590, 501, 507, 503],
        [0, 3],
    )
    for name in [*row_arrays, "response", "weights", "positions"]:
        np.testing.assert_array_equal(
            getattr(subset, name), getattr(chunk, name)[..., [90, 1, 7, 3]]
        )


def test_design_supports_any_subset_of_basis_functions(rng):
    full_design, chunk, _ = build_small_design(rng)
    subdesign = Design(
        {term_id: full_design.bases[term_id] for term_id in (0, 2)}, {0: np.array([1, 4])}
    )
    np.testing.assert_allclose(
        subdesign.to_dense(chunk),
        full_design.to_dense(chunk)[:, full_design.find_column_indices(subdesign)],
    )
    predictor = LinearPredictor(subdesign, rng.standard_normal(subdesign.size))
    np.testing.assert_allclose(
        predictor.to_design(full_design).compute_values(chunk), predictor.compute_values(chunk)
    )
    np.testing.assert_array_equal(
        predictor.to_design(full_design).to_design(subdesign).coefficients, predictor.coefficients
    )


def test_published_basis_matches_scipy_spline_and_its_roughness(rng):
    x = rng.beta(2, 4, 300)
    term = build_spline_term(x, np.ones(300), build_published_terms)
    edges = term.basis.edges
    spline = BSpline(
        np.r_[[edges[0]] * 3, edges, [edges[-1]] * 3], rng.standard_normal(len(edges) + 2), 3
    )
    columns = term.basis.evaluate(term.basis.to_positions(x))
    coefficients = spline(x) @ columns / 300
    np.testing.assert_allclose(columns @ coefficients, spline(x) - spline(x).mean(), atol=1e-8)
    grid = np.linspace(edges[0], edges[-1], 200_001)
    expected_roughness = np.sqrt(np.mean(spline(grid, 2) ** 2)) * (edges[-1] - edges[0]) ** 2
    assert np.linalg.norm(term.penalised_component.roughness * coefficients[1:]) == pytest.approx(
        expected_roughness, rel=1e-3
    )
    slopes = term.basis.compute_derivative().evaluate(term.basis.to_positions(np.sort(x)[:-1]))
    np.testing.assert_allclose(slopes @ coefficients, spline(np.sort(x)[:-1], 1), atol=1e-6)


@given(SEEDS)
def test_position_kernel_matches_numpy_implementation(seed):
    rng = np.random.default_rng(seed)
    edges = np.sort(rng.standard_normal(rng.integers(2, 40)))
    values = np.r_[3 * rng.standard_normal(1500), edges, 1e90, -1e90]
    kernels.fill_positions(values, edges, MAX_TAIL_OFFSET / 2, positions := np.empty(len(values)))
    np.testing.assert_allclose(positions, compute_positions(edges, values), rtol=1e-12, atol=1e-9)


@given(SEEDS)
def test_weighted_quantiles_match_repeated_rows(seed):
    rng = np.random.default_rng(seed)
    values = rng.standard_normal(15)
    counts = rng.integers(1, 5, 15)
    levels = np.sort(rng.random(20))
    expected = np.quantile(values.repeat(counts), levels, method="hazen")
    np.testing.assert_allclose(
        Distribution.from_unsorted(values, counts.astype(float)).compute_quantiles(levels),
        expected,
        atol=1e-9,
    )


def test_wilcoxon_scores_are_gradient_of_smoothed_pairwise_loss(rng):
    errors, weights = rng.standard_t(3, 200), rng.uniform(0.5, 2, 200)
    distribution = Distribution.from_unsorted(errors, weights)
    pairwise_gradient = np.clip((errors[:, None] - errors) / 0.3, -1, 1) @ weights
    scores = WILCOXON_LOSS.build_score_function(distribution, 0.3, 1.0)(errors)
    np.testing.assert_allclose(scores, 3**0.5 * pairwise_gradient / (weights.sum() + 1), atol=2e-3)


def test_exact_scores_reproduce_pairwise_loss(rng):
    errors, weights = rng.standard_normal(50).round(1), rng.uniform(0.5, 2, 50)
    distribution = Distribution.from_unsorted(errors, weights)
    pairwise_loss = weights @ np.abs(errors[:, None] - errors) @ weights / 2 / weights.sum()
    assert distribution.weights @ (
        WILCOXON_LOSS.compute_exact_scores(distribution.ranks) * distribution.values
    ) / 3**0.5 == pytest.approx(pairwise_loss)


def test_sweep_updates_give_penalised_least_squares_solution(rng):
    design, chunk, term_list = build_small_design(rng)
    dense, response = design.to_dense(chunk), chunk.response
    quadratic = Quadratic(
        design, dense.T @ dense, response @ dense, response @ response, len(response), 1.0
    )
    terms = dict(enumerate(term_list))
    linear_form = terms[0].build_unpenalised_form(terms[0].leading_components)
    model = SweptQuadratic(
        quadratic, terms, {0: linear_form, 1: terms[1].build_penalised_form(0, 1.0)}
    )
    model.set_form(2, linear_form)
    model.set_form(1, ABSENT_FORM)
    model.set_form(0, smooth_form := terms[0].build_penalised_form(2, 0.5))
    active = np.r_[0, design.spans[0], design.spans[2].start]
    active_columns, penalty = dense[:, active], np.zeros((len(active),) * 2)
    penalty[1:-1, 1:-1] = smooth_form.penalty
    expected = np.linalg.solve(
        active_columns.T @ active_columns + penalty, response @ active_columns
    )
    np.testing.assert_allclose(model.build_predictor().coefficients[active], expected, atol=1e-6)
    other_columns, term_columns = (
        active_columns[:, [0, -1]],
        np.column_stack([active_columns[:, 1:-1], response]),
    )
    residuals = (
        term_columns - other_columns @ np.linalg.lstsq(other_columns, term_columns, rcond=None)[0]
    )
    np.testing.assert_allclose(model.compute_partial_block(0), residuals.T @ residuals, atol=1e-4)


def test_evidence_equals_profiled_marginal_likelihood(rng):
    z, response, penalty = (
        rng.standard_normal((40, 3)),
        rng.standard_normal(40),
        np.diag([1.0, 4, 9]),
    )
    augmented, covariance = (
        np.column_stack([z, response]),
        np.eye(40) + z @ np.linalg.inv(np.e * penalty) @ z.T,
    )
    expected = (
        -40 * np.log(response @ np.linalg.solve(covariance, response) / (response @ response))
        - np.linalg.slogdet(covariance)[1]
    )
    assert _compute_evidence(
        augmented.T @ augmented, penalty, np.log(36), 1.0, NoiseScale(40.0, 0.0), np.empty((4, 4))
    ) == pytest.approx(expected)
