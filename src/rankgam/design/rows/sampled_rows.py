"""The rows of a large table: sums are computed from all of them, and matrices from a sample."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Self

import numpy as np

from rankgam.arrays import Bools, Floats, Ints
from rankgam.design.rows import kernels, sampling
from rankgam.design.rows.censoring import estimate_distribution
from rankgam.design.rows.chunk import Chunk
from rankgam.design.rows.design import Design
from rankgam.design.rows.distribution import Distribution
from rankgam.design.rows.encoding import BasisChanges, reencode_chunk
from rankgam.design.rows.linear_predictor import LinearPredictor
from rankgam.design.rows.partitions import Partitions
from rankgam.design.rows.sums import Rows, RowValues

# The bins of the residuals' histogram, which replaces a sort of all rows.
HISTOGRAM_BINS = 4096
# A typical residual's bin has this multiple of the mean weight of a bin.
TYPICAL_BIN_WEIGHT_RATIO = 8
# Each new draw adds rows for the worst-estimated combinations. One draw nearly always suffices.
MAX_SAMPLE_DRAWS = 4

# Returns the linear combinations of a design's columns whose variance the sample misestimates.
SampleCheck = Callable[[Rows, Design], list[LinearPredictor]]


@dataclass(frozen=True)
class Sampler:
    """The settings for sampling a table.

    `weight_sum` is the table's total weight, and `byte_count` the approximate size of its chunks.
    """

    weight_sum: float
    byte_count: float
    cluster_count: int
    seed: int
    check_sample: SampleCheck

    def persist_chunks(self, chunks: Partitions[Chunk]) -> Partitions[Chunk]:
        """Store `chunks` if they fit in memory, so that their pending steps are not repeated.

        On Dask a pass must not modify a stored chunk, so each pass gets an empty residual cache.
        """
        chunks = chunks.persist_partitions(self.byte_count)
        if chunks.runner.is_local:
            return chunks
        return chunks.map_partitions(lambda chunk: replace(chunk, residual_cache=[]))

    def draw_rows(self, chunks: Partitions[Chunk], design: Design) -> SampledRows:
        """Return `chunks` with a sample for `design`, redrawn until `check_sample` accepts it."""
        combinations: list[LinearPredictor] = []
        for _ in range(MAX_SAMPLE_DRAWS):
            sample = sampling.draw_leverage_sample(
                chunks, design, combinations, self.weight_sum, self.seed
            )
            rows = SampledRows(sample, self.cluster_count, chunks=chunks, sampler=self)
            misestimated = self.check_sample(rows, Design(design.main_effects))
            if not misestimated:
                break
            combinations += misestimated
        return rows


@dataclass(frozen=True, eq=False, kw_only=True)
class SampledRows(Rows):
    """The rows in `chunks`, with a `sample` that is weighted to represent them all."""

    is_sampled: ClassVar[bool] = True
    chunks: Partitions[Chunk]
    sampler: Sampler

    def sum_chunks[Result](self, function: Callable[[Chunk], Result]) -> Result:
        return self.chunks.sum_results(function)

    def accumulate_chunks(
        self, add_chunk: Callable[[Chunk, Floats], None], allocate_zeros: Callable[[], Floats]
    ) -> Floats:
        def add_chunks(chunks: list[Chunk]) -> Floats:
            out = allocate_zeros()
            for chunk in chunks:
                add_chunk(chunk, out)
            return out

        if self.chunks.runner.is_local:
            return add_chunks(self.chunks.collect_results(lambda chunk: chunk))
        return self.sum_chunks(lambda chunk: add_chunks([chunk]))

    def with_clusters(self, cluster_count: int, assign_clusters: Callable[[Chunk], Ints]) -> Self:
        sampler = replace(self.sampler, cluster_count=cluster_count)
        return replace(super().with_clusters(cluster_count, assign_clusters), sampler=sampler)

    def map_chunks(self, function: Callable[[Chunk], Chunk]) -> Self:
        sample = function(self.sample)
        return replace(self, sample=sample, chunks=self.chunks.map_partitions(function))

    def persist_chunks(self) -> Self:
        return replace(self, chunks=self.sampler.persist_chunks(self.chunks))

    def build_pilot(self) -> Rows:
        """Return the sample's oversampled rows and half of its other rows, unweighted.

        They were drawn by their covariates alone, so their errors have the usual distribution.
        """
        is_kept = self._flag_oversampled_rows() | (np.arange(len(self.sample)) % 2 == 0)
        pilot = self.sample.take_rows(is_kept.nonzero()[0])
        pilot = replace(pilot, weights=np.ones(len(pilot)), sampling_weights=None)
        return Rows(pilot, self.cluster_count)

    def get_sample_size(self) -> float:
        return len(self.sample)

    def reencode_terms(self, changes: BasisChanges, design: Design) -> Rows:
        reencode = partial(reencode_chunk, changes=changes, overwrite=self.chunks.runner.is_local)
        chunks = self.sampler.persist_chunks(self.chunks.map_partitions(reencode))
        return self.sampler.draw_rows(chunks, design)

    def resample_for(self, design: Design) -> Rows:
        return self.sampler.draw_rows(self.chunks, design)

    def compute_leverages(self, compute_exact: RowValues, average: float) -> Floats:
        """Return exact leverages only for oversampled rows: no other can be far above `average`."""
        leverages = np.full(len(self.sample), average)
        rows = self._flag_oversampled_rows().nonzero()[0]
        leverages[rows] = compute_exact(self.sample.take_rows(rows))
        return leverages

    def compute_calibrated_gram(
        self, design: Design, compute_weights: RowValues, sample_weights: Floats
    ) -> Floats:
        sample = self.sample
        moments = self.sum_chunks(
            lambda chunk: design.compute_moments(chunk, compute_weights(chunk))
        )
        moments += design.compute_moments(sample, sample_weights - compute_weights(sample))
        interval_sums = design.extract_interval_sums(moments)
        raked_weights = sampling.rake_weights(design, sample, sample_weights, interval_sums)
        return design.compute_gram(sample, raked_weights)

    def compute_residual_distribution(
        self, predictor: LinearPredictor, scale: float
    ) -> Distribution:
        """Return the distribution from a histogram for each censoring indicator.

        Each bin is represented by the weighted mean of its residuals.
        """
        indicators = np.array([0] if self.sample.censoring is None else [-1, 0, 1])

        def compute_histograms(chunk: Chunk) -> Floats:
            histograms = np.zeros((len(indicators), HISTOGRAM_BINS, 2))
            residuals = predictor.compute_standardised_residuals(chunk)
            for indicator, histogram in zip(indicators, histograms, strict=True):
                weights = chunk.weights
                if chunk.censoring is not None:
                    weights = weights * (chunk.censoring == indicator)
                kernels.add_histogram(residuals, weights, scale, histogram)
            return histograms

        histograms = self.sum_chunks(compute_histograms)
        is_occupied = histograms[..., 0] > 0
        weights, sums = histograms[is_occupied].T.copy()
        censoring = indicators[is_occupied.nonzero()[0]]
        unit_weight = TYPICAL_BIN_WEIGHT_RATIO * self.effective_count / HISTOGRAM_BINS
        normal = self.sample.normal_errors
        return estimate_distribution(sums / weights, weights, censoring, unit_weight, normal)

    def _flag_oversampled_rows(self) -> Bools:
        """Return a mask of the sample's rows that were drawn for their leverage.

        Their weights are below half of the weighted mean weight.
        """
        weights = self.sample.weights
        return weights < weights.dot(weights) / self.effective_count / 2  # type: ignore[no-any-return]
