"""Passes over a Dask frame. Dask can recompute any partition that a lost worker held."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import dask
import numpy as np
import pandas as pd

# Partial sums are added on the workers in groups of this many, so the driver receives only one.
REDUCTION_FAN_IN = 16
# The number of rows that are sent to the driver to infer the types of the columns.
SCHEMA_SAMPLE_ROWS = 20_000
# Persisted rows may occupy this multiple of a cluster's memory, since its workers spill to disk.
CLUSTER_MEMORY_FACTOR = 2.0
# Without a cluster nothing spills, and they may occupy this fraction of the machine's memory.
LOCAL_MEMORY_FRACTION = 0.25


class DaskRunner:
    """The `Runner` for partitions that are Dask delayed objects."""

    is_local = False

    def run_jobs[Result](
        self, jobs: Sequence[Callable[[Any], Result]], partitions: Sequence[Any]
    ) -> list[Result]:
        return _compute(_build_tasks(jobs, partitions))

    def sum_results[Result](
        self, jobs: Sequence[Callable[[Any], Result]], partitions: Sequence[Any]
    ) -> Result:
        """Return the sum of the jobs' results, by a tree reduction on the workers."""
        tasks = _build_tasks(jobs, partitions)
        while len(tasks) > 1:
            starts = range(0, len(tasks), REDUCTION_FAN_IN)
            groups = [tasks[start : start + REDUCTION_FAN_IN] for start in starts]
            tasks = [dask.delayed(_add_results)(*group) for group in groups]  # type: ignore[attr-defined]
        return _compute(tasks)[0]  # type: ignore[no-any-return]

    def persist_results(
        self, jobs: Sequence[Callable[[Any], Any]], partitions: Sequence[Any], byte_count: float
    ) -> Sequence[Any] | None:
        if byte_count > _get_memory_budget():
            return None
        return dask.persist(*_build_tasks(jobs, partitions))  # type: ignore[attr-defined, no-untyped-call, no-any-return]


def _get_memory_budget() -> float:
    """Return the number of bytes that encoded rows may occupy during a fit.

    A worker whose `memory_limit` is 0 or None has no limit. Without a cluster, or before its first
    worker starts, the capacity is unknown and the driver's memory is used instead.
    """
    from distributed import default_client
    from distributed.system import MEMORY_LIMIT

    try:
        workers = default_client().scheduler_info(n_workers=-1)["workers"]  # type: ignore[no-untyped-call]
    except ValueError:
        workers = {}
    if not workers:
        return LOCAL_MEMORY_FRACTION * MEMORY_LIMIT
    return CLUSTER_MEMORY_FACTOR * sum(
        worker["memory_limit"] or math.inf for worker in workers.values()
    )


def sample_partitions(
    frame: Any, row_count: int = SCHEMA_SAMPLE_ROWS, partition_stride: int = 1
) -> pd.DataFrame:
    """Return about `row_count` evenly spaced rows, from one partition in `partition_stride`."""
    partitions = frame.to_delayed()[::partition_stride]
    rows_per_partition = max(row_count // len(partitions), 1)

    def take_spaced_rows(partition: pd.DataFrame) -> pd.DataFrame:
        count = min(rows_per_partition, len(partition))
        return partition.iloc[np.linspace(0, len(partition) - 1, count).astype(int)]

    samples = DaskRunner().run_jobs([take_spaced_rows] * len(partitions), partitions)
    samples = [sample for sample in samples if len(sample)] or samples[:1]
    # `concat` drops the categorical type of a column whose categories differ among partitions.
    categorical_columns = samples[0].select_dtypes("category").columns
    return pd.concat(samples).astype(dict.fromkeys(categorical_columns, "category"))


def find_repeating_columns(frame: Any, names: list[str], max_distinct_fraction: float) -> list[str]:
    """Return those of `names` with at most `max_distinct_fraction` distinct values per row.

    The counts are approximate, but cover all rows of `frame`.
    """
    tasks = [frame[names[0]].size, *(frame[name].nunique_approx() for name in names)]
    row_count, *distinct_counts = _compute(tasks)
    max_count = max_distinct_fraction * row_count
    return [name for name, count in zip(names, distinct_counts, strict=True) if count <= max_count]


def read_first_rows(frame: Any, row_count: int = SCHEMA_SAMPLE_ROWS) -> pd.DataFrame:
    """Return the first `row_count` rows of `frame`, computing as few partitions as possible."""
    heads: list[pd.DataFrame] = []
    for partition in frame.to_delayed():
        heads += DaskRunner().run_jobs([lambda rows: rows.head(row_count)], [partition])
        if sum(map(len, heads)) >= row_count:
            break
    return pd.concat(heads).head(row_count)


def _build_tasks(jobs: Sequence[Callable[[Any], Any]], partitions: Sequence[Any]) -> list[Any]:
    call = dask.delayed(operator.call)  # type: ignore[attr-defined]
    return [
        call(_wrap_job(job), partition) for job, partition in zip(jobs, partitions, strict=True)
    ]


def _wrap_job[Result](job: Callable[[Any], Result]) -> Callable[[Any], Result]:
    """Return `job` as a closure, so that Dask does not search its arrays and fields for tasks."""
    return lambda partition: job(partition)


def _compute(tasks: list[Any]) -> list[Any]:
    return list(dask.compute(*tasks))  # type: ignore[attr-defined, no-untyped-call]


def _add_results(*results: Any) -> Any:
    return reduce(operator.add, results)
