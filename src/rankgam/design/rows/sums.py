"""The sums over all rows that a fit needs.

Z is the design matrix and U the design of the random effects. A *gradient* here is `Z' v`, where v
holds the weighted scores: it is the negative of the derivative of the loss.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, ClassVar, Self

import numpy as np

from rankgam.arrays import Floats, Ints
from rankgam.design.rows.censoring import estimate_distribution
from rankgam.design.rows.chunk import Chunk
from rankgam.design.rows.design import Design, add_by_group
from rankgam.design.rows.distribution import Distribution
from rankgam.design.rows.encoding import BasisChanges, reencode_chunk
from rankgam.design.rows.gram import GramCache
from rankgam.design.rows.linear_predictor import LinearPredictor
from rankgam.design.rows.sandwich_cache import SandwichCache
from rankgam.design.rows.scores import ScoreFunction

# Returns one value for each row of a chunk.
RowValues = Callable[[Chunk], Floats]


def compute_weighted_scores(
    chunk: Chunk, predictor: LinearPredictor, scores: ScoreFunction
) -> Floats:
    """Return each row's weight times the score of its residual from `predictor`."""
    values = predictor.compute_scores(chunk, scores)
    values *= chunk.weights
    return values


def _evaluate_chunk_step(
    chunk: Chunk, start: LinearPredictor, step: LinearPredictor, scores: ScoreFunction
) -> Floats:
    """Return the joint moments of the scores at `start + step`, and lastly the change in loss."""
    values, loss_change = start.evaluate_step(chunk, step, scores)
    values *= chunk.weights
    moments = _compute_joint_moments(chunk, start.design, len(start.random_effects), values)
    return np.append(moments, loss_change)


def _compute_joint_moments(
    chunk: Chunk, design: Design, effect_count: int, values: Floats
) -> Floats:
    """Return `U' values`, followed by the result of `design.compute_moments`."""
    moments = design.compute_moments(chunk, values)
    if not effect_count:
        return moments
    effect_sums = np.zeros((effect_count, 1))
    add_by_group(*chunk.get_effect_arrays(), values[:, None], effect_sums)
    return np.append(effect_sums, moments)


def _convert_joint_moments(moments: Floats, design: Design, effect_count: int) -> Floats:
    """Return `Z' v` followed by `U' v`, given the joint `moments` of v."""
    return np.concatenate([design.convert_moments(moments[effect_count:]), moments[:effect_count]])


@dataclass(frozen=True, eq=False)
class Rows:
    """All the rows of a fit, in a table that is small enough to be its own `sample`.

    Every result is then exact. `SampledRows` has the same interface for a large table. `on_pass` is
    a progress callback, called when the sample's Gram matrix is requested. `projection_cache` holds
    the last result of `projection.get_projection`.
    """

    is_sampled: ClassVar[bool] = False
    sample: Chunk
    cluster_count: int = 0
    on_pass: Callable[[], None] = lambda: None
    gram_cache: GramCache = field(default_factory=GramCache)
    projection_cache: list[Any] = field(default_factory=list)
    sandwich_cache: SandwichCache = field(default_factory=SandwichCache)

    @cached_property
    def effective_count(self) -> float:
        """The effective number of rows, which is the sum of the weights."""
        return float(self.sample.weights.sum())

    def sum_chunks[Result](self, function: Callable[[Chunk], Result]) -> Result:
        """Return the sum of the results of `function` over all chunks."""
        return function(self.sample)

    def accumulate_chunks(
        self, add_chunk: Callable[[Chunk, Floats], None], allocate_zeros: Callable[[], Floats]
    ) -> Floats:
        """Return a sum over all chunks that is too large to allocate for each of them.

        `add_chunk(chunk, out)` adds in place to an array from `allocate_zeros`.
        """
        out = allocate_zeros()
        add_chunk(self.sample, out)
        return out

    def with_clusters(self, cluster_count: int, assign_clusters: Callable[[Chunk], Ints]) -> Self:
        """Return the rows in `cluster_count` clusters, whose indices `assign_clusters` returns."""
        rows = self.map_chunks(lambda chunk: replace(chunk, cluster_indices=assign_clusters(chunk)))
        return replace(rows, cluster_count=cluster_count)

    def map_chunks(self, function: Callable[[Chunk], Chunk]) -> Self:
        """Return the rows with `function` applied to the sample and to every chunk."""
        return replace(self, sample=function(self.sample))

    def persist_chunks(self) -> Self:
        """Return the rows with the results of `map_chunks` stored, so that no pass repeats it."""
        return self

    def build_pilot(self) -> Rows:
        """Return few enough rows that the first iterations of a fit are cheap."""
        return self

    def get_sample_size(self) -> float:
        """Return the effective number of residuals that the sample contains."""
        return self.effective_count

    def reencode_terms(self, changes: BasisChanges, design: Design) -> Rows:
        """Return the rows encoded for the new bases in `changes`, which `design` must contain.

        Positions are overwritten, so this object must not be used afterwards.
        """
        sample = reencode_chunk(self.sample, changes)
        return Rows(sample, self.cluster_count, self.on_pass, self.gram_cache)

    def resample_for(self, design: Design) -> Rows:
        """Return the rows with a sample that also represents the interactions of `design`."""
        return self

    def compute_leverages(self, compute_exact: RowValues, average: float) -> Floats:
        """Return the leverage of each row of the sample.

        `compute_exact` is costly, so in a large table the ordinary rows get `average` instead.
        """
        return compute_exact(self.sample)

    def compute_gram(self, design: Design) -> Floats:
        """Return the sample's Z'WZ under the Hessian weights, for a `design` of complete bases."""
        self.on_pass()
        return self.gram_cache.compute_gram(design, self.sample)

    def compute_calibrated_gram(
        self, design: Design, compute_weights: RowValues, sample_weights: Floats
    ) -> Floats:
        """Return the sample's `Z' diag(w) Z`, with w raked to the table in each interval and level.

        `compute_weights` returns w for any chunk. `sample_weights` is a more accurate w for the
        rows of the sample.
        """
        return design.compute_gram(self.sample, sample_weights)

    def compute_cross_product(self, design: Design, compute_values: RowValues) -> Floats:
        """Return `Z' v` over all rows, where `compute_values` returns v for each chunk."""
        moments = self.sum_chunks(
            lambda chunk: design.compute_moments(chunk, compute_values(chunk))
        )
        return design.convert_moments(moments)

    def compute_cluster_cross_products(self, design: Design, compute_values: RowValues) -> Floats:
        """Return `compute_cross_product` within each cluster, of shape (clusters, columns)."""
        cluster_count = self.cluster_count  # so that the closure sent to workers omits `self`

        def sum_chunk(chunk: Chunk) -> Floats:
            assert chunk.cluster_indices is not None
            return design.compute_group_cross_products(
                chunk, compute_values(chunk), chunk.cluster_indices, cluster_count
            )

        return self.sum_chunks(sum_chunk)

    def compute_gradient(
        self, design: Design, predictor: LinearPredictor, scores: ScoreFunction
    ) -> Floats:
        """Return `Z' v`, where v holds the weighted `scores` of the residuals from `predictor`."""
        compute_values = partial(compute_weighted_scores, predictor=predictor, scores=scores)
        return self.compute_cross_product(design, compute_values)

    def compute_cluster_gradients(
        self, design: Design, predictor: LinearPredictor, scores: ScoreFunction
    ) -> Floats:
        """Return `compute_gradient` within each cluster, of shape (clusters, columns)."""
        compute_values = partial(compute_weighted_scores, predictor=predictor, scores=scores)
        return self.compute_cluster_cross_products(design, compute_values)

    def compute_joint_gradient(
        self, design: Design, predictor: LinearPredictor, scores: ScoreFunction
    ) -> Floats:
        """Return the gradient for `design`, followed by that for the predictor's random effects."""
        effect_count = len(predictor.random_effects)

        def sum_chunk(chunk: Chunk) -> Floats:
            values = compute_weighted_scores(chunk, predictor, scores)
            return _compute_joint_moments(chunk, design, effect_count, values)

        return _convert_joint_moments(self.sum_chunks(sum_chunk), design, effect_count)

    def evaluate_step(
        self, start: LinearPredictor, step: Floats, scores: ScoreFunction
    ) -> tuple[Floats, float]:
        """Return the joint gradient at `start.joint_vector + step`, and the change in the loss."""
        step_predictor = LinearPredictor.from_vector(start.design, step)
        sums = self.sum_chunks(
            partial(_evaluate_chunk_step, start=start, step=step_predictor, scores=scores)
        )
        gradient = _convert_joint_moments(sums[:-1], start.design, len(start.random_effects))
        return gradient, float(sums[-1])

    def compute_residual_distribution(
        self, predictor: LinearPredictor, scale: float
    ) -> Distribution:
        """Return the distribution of the residuals from `predictor`, allowing for censoring.

        A large table uses a histogram, whose bins are narrowest within `scale` of zero.
        """
        sample = self.sample
        residuals = predictor.compute_standardised_residuals(sample)
        return estimate_distribution(
            residuals, sample.weights, sample.censoring, normal=sample.normal_errors
        )

    def compute_column_means(self, design: Design) -> Floats:
        """Return the weighted mean of each column of `design`."""
        totals = self.compute_cross_product(design, lambda chunk: chunk.weights)
        return totals / totals[0]  # type: ignore[no-any-return]
