"""Clusters for the sandwich that come from a random effect: its groups, or blocks of a series."""

from functools import partial

import numpy as np

from rankgam.arrays import Ints
from rankgam.design.rows.chunk import Chunk
from rankgam.design.rows.sums import Rows
from rankgam.design.terms.autoregression import AutoregressiveEffect
from rankgam.design.terms.random_effects import RandomEffect
from rankgam.design.terms.random_effects_prior import RandomEffectsPrior
from rankgam.limits import MAX_CLUSTERS

MIN_SERIES_CLUSTERS = 20  # with fewer groups, each one's series is divided into blocks


def cluster_by_effect(rows: Rows, prior: RandomEffectsPrior, index: int) -> Rows:
    """Return `rows` in the clusters of the component `index` of `prior`."""
    clusters = _assign_clusters(prior.components[index]) % MAX_CLUSTERS
    get_clusters = partial(
        _get_row_clusters, clusters, prior.get_design_column(index), prior.spans[index].start
    )
    return rows.with_clusters(int(clusters.max()) + 1, get_clusters)


def get_cluster_columns(effect: RandomEffect) -> tuple[int, ...]:
    """Return the columns that mark the clusters of `effect`."""
    if isinstance(effect, AutoregressiveEffect) and _has_many_series(effect):
        return effect.time_index.series_id.group_columns
    return effect.columns


def _has_many_series(effect: AutoregressiveEffect) -> bool:
    return bool(np.isinf(effect.time_index.compute_lags(effect.keys)).sum() >= MIN_SERIES_CLUSTERS)


def _assign_clusters(effect: RandomEffect) -> Ints:
    """Return the cluster of each effect. A block of a series has the square root of the number of
    rows: the fit has removed most of the dependence between blocks."""
    if not isinstance(effect, AutoregressiveEffect):
        groups: Ints = np.minimum(
            np.arange(effect.size) // effect.effects_per_key, len(effect.keys) - 1
        )
        return groups
    labels, row_counts = effect.keys // effect.time_index.tick_count, effect.weights.cumsum()
    if not _has_many_series(effect):
        labels = row_counts // row_counts[-1] ** 0.5
    clusters: Ints = np.unique(labels, return_inverse=True)[1]
    return clusters


def _get_row_clusters(clusters: Ints, design_column: int, start: int, chunk: Chunk) -> Ints:
    return clusters.take(chunk.get_effect_arrays()[0][:, design_column] - start)
