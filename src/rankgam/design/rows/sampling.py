"""Bounded samples of a large table. They guide steps, but sums over all rows determine results.

A row's random number depends on its index in the table, and not on how the table is partitioned.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rankgam.arrays import Floats, Ints
from rankgam.data.blocks import Block
from rankgam.design.rows.chunk import Chunk, concatenate_chunks
from rankgam.design.rows.design import Design
from rankgam.design.rows.kernels import raise_leverages
from rankgam.design.rows.linear_predictor import LinearPredictor
from rankgam.design.rows.partitions import Partitions
from rankgam.design.terms.basis import SplineBasis

# A table with up to this many rows is its own sample.
MAX_EXACT_ROWS = 20_000
# The size of the subset from which knots are chosen, as a fraction of `MAX_EXACT_ROWS`.
KNOT_SUBSET_FRACTION = 0.25
# The minimum size of the sample for matrices, as a fraction of `MAX_EXACT_ROWS`. It makes standard
# errors accurate to about 1%.
MIN_SAMPLE_FRACTION = 0.5
# The expected number of sampled rows for each basis function of a main effect.
SAMPLE_ROWS_PER_FUNCTION = 50
# The same for an interaction, whose basis functions are numerous and penalised.
SAMPLE_ROWS_PER_PRODUCT = 15
# The same for a misestimated linear combination, which may mix several basis functions.
SAMPLE_ROWS_PER_COMBINATION = 400
# Added to the seed's entropy, so that the sample is independent of data simulated with that seed.
SAMPLING_STREAM_ID = 0x72616E6B
# Raking cycles over the terms. The remaining discrepancy is far below the sampling error.
RAKING_ITERATIONS = 2


def draw_subset(block: Block, table_row_count: int, seed: int) -> Block:
    """Return the rows of `block` that are in a uniform random subset of the whole table."""
    probability = KNOT_SUBSET_FRACTION * MAX_EXACT_ROWS / table_row_count
    return block.take_rows((_draw_uniforms(block.row_indices, seed) < probability).nonzero()[0])


def draw_leverage_sample(
    chunks: Partitions[Chunk],
    design: Design,
    combinations: Sequence[LinearPredictor],
    weight_sum: float,
    seed: int,
) -> Chunk:
    """Return a weighted sample whose Z'WZ is near that of `chunks` in every direction.

    This is Poisson sampling with inverse-probability weights, followed by raking. A row's
    probability is proportional to its leverage in the terms of `design`, each of which is
    orthonormal on the table, and in the `combinations`, each of which has a mean square of 1. So if
    only a few rows inform a basis function, all of them are sampled. `weight_sum` is the table's
    total weight.
    """
    min_leverage = MIN_SAMPLE_FRACTION * MAX_EXACT_ROWS / SAMPLE_ROWS_PER_FUNCTION
    product_factor = SAMPLE_ROWS_PER_PRODUCT / SAMPLE_ROWS_PER_FUNCTION
    combination_factor = SAMPLE_ROWS_PER_COMBINATION / SAMPLE_ROWS_PER_FUNCTION
    main_norms = {
        term_id: basis.compute_squared_norm() for term_id, basis in design.main_effects.items()
    }
    marginal_norms = [
        [
            {term_id: margin.compute_squared_norm()}
            for term_id, margin in zip(interaction.parents, interaction.margins, strict=True)
        ]
        for interaction in design.interactions.values()
    ]

    def sample_chunk(chunk: Chunk) -> tuple[Chunk, Floats]:
        leverages, interval_sums = _compute_max_leverages(chunk, main_norms, min_leverage)
        for margins in marginal_norms:
            first, second = (_compute_max_leverages(chunk, norms, 0.0)[0] for norms in margins)
            leverages = np.maximum(leverages, product_factor * first * second)
        for term_id, basis in design.main_effects.items():
            if isinstance(basis, SplineBasis) and basis.imputation_noise:
                # The basis is orthonormal on the observed rows alone, which raises their leverage.
                observed_fraction = max(1 - basis.imputation_noise.missing_fraction, 1e-9)
                is_observed = chunk.get_observed_weights(term_id) > 0
                leverages = np.maximum(leverages, is_observed * (basis.size / observed_fraction))
        for combination in combinations:
            leverages += combination_factor * combination.compute_values(chunk) ** 2
        probabilities = leverages * chunk.weights * (SAMPLE_ROWS_PER_FUNCTION / weight_sum)
        for rows in chunk.high_leverage_rows.values():
            # These rows are few, and will be influential if they are later unclipped.
            probabilities[rows] = 1
        rows = (_draw_uniforms(chunk.row_indices, seed) < probabilities).nonzero()[0]
        sample = chunk.take_rows(rows)
        weights = sample.weights / np.minimum(probabilities[rows], 1)
        sample = replace(sample, positions=sample.positions.astype(float), weights=weights)
        return sample, interval_sums

    results = chunks.collect_results(sample_chunk)
    sample = concatenate_chunks([chunk for chunk, _ in results])
    interval_sums = np.sum([sums for _, sums in results], axis=0)
    return replace(sample, weights=rake_weights(design, sample, sample.weights, interval_sums))


def rake_weights(design: Design, sample: Chunk, weights: Floats, interval_sums: Floats) -> Floats:
    """Return the `weights` of `sample`, raked to approximately the given `interval_sums`.

    This is iterative proportional fitting. `interval_sums` has the layout of
    `Design.extract_interval_sums`. Scaling the rows, and not the Gram matrix, preserves every
    linear relation among the columns. The term with the most intervals is raked last, and so
    matches exactly.
    """
    margins = []
    start = 1
    for term_id, basis in design.main_effects.items():
        intervals, _ = basis.split_positions(sample.positions[term_id])
        margins.append((intervals, interval_sums[start : start + basis.interval_count]))
        start += basis.interval_count
    margins.sort(key=lambda margin: len(margin[1]))
    weights = weights * float(interval_sums[0] / weights.sum())
    for intervals, targets in margins * RAKING_ITERATIONS:
        sums = np.bincount(intervals, weights, len(targets))
        is_scalable = (sums > 0) & (targets > 0)
        factors = np.divide(targets, sums, out=np.ones(len(sums)), where=is_scalable)
        weights *= factors.take(intervals)
    return weights


def _compute_max_leverages(
    chunk: Chunk, squared_norms: dict[int, tuple[Floats, Floats]], min_leverage: float
) -> tuple[Floats, Floats]:
    """Return each row's largest leverage in any term, and the interval sums of the weights.

    `squared_norms` holds `Basis.compute_squared_norm` by term id. No result is below
    `min_leverage`. The sums have the layout of `Design.extract_interval_sums`.
    """
    leverages = np.full(len(chunk), min_leverage)
    interval_sums = [chunk.weights.sum(keepdims=True)]
    for term_id, (polynomials, peaks) in squared_norms.items():
        weight_sums = np.zeros(len(peaks))
        raise_leverages(
            chunk.positions[term_id],
            chunk.max_extrapolation[term_id],
            polynomials,
            peaks > min_leverage,
            chunk.weights,
            leverages,
            weight_sums,
        )
        interval_sums.append(weight_sums)
    return leverages, np.concatenate(interval_sums)


def _draw_uniforms(row_indices: Ints | range, seed: int) -> Floats:
    """Return the entries at the ascending `row_indices` of the uniform random stream of `seed`."""
    if not len(row_indices):
        return np.empty(0)
    first = int(row_indices[0])
    generator = np.random.Generator(np.random.PCG64([seed, SAMPLING_STREAM_ID]).advance(first))
    uniforms = generator.random(int(row_indices[-1]) - first + 1)
    if len(uniforms) == len(row_indices):
        return uniforms
    return uniforms[np.asarray(row_indices) - first]  # type: ignore[no-any-return]
