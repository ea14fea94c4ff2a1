"""A partitioned table, and the runners that apply functions to its partitions."""

import operator
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Protocol

# A function to apply to every partition, and optionally its second argument for each partition.
PendingStep = tuple[Callable[..., Any], Sequence[Any] | None]


class Runner(Protocol):
    """The execution of `jobs[k]` on `partitions[k]`: serially, on threads or on Dask."""

    @property
    def is_local(self) -> bool:
        """Whether partitions are in this process, where storing every version of them is cheap."""

    def run_jobs[Result](
        self, jobs: Sequence[Callable[[Any], Result]], partitions: Sequence[Any]
    ) -> Iterable[Result]:
        """Return the result of each job on its partition, in order."""

    def sum_results[Result](
        self, jobs: Sequence[Callable[[Any], Result]], partitions: Sequence[Any]
    ) -> Result:
        """Return the sum of the jobs' results, added in a fixed order."""

    def persist_results(
        self, jobs: Sequence[Callable[[Any], Any]], partitions: Sequence[Any], byte_count: float
    ) -> Sequence[Any] | None:
        """Return the jobs' results as stored partitions, or None if `byte_count` is too large."""


@dataclass(frozen=True)
class LocalRunner:
    """The `Runner` for partitions in memory.

    The kernels release the interpreter lock, so a thread `executor` runs them in parallel.
    """

    executor: Executor | None = None
    is_local: bool = True

    def run_jobs[Result](
        self, jobs: Sequence[Callable[[Any], Result]], partitions: Sequence[Any]
    ) -> Iterable[Result]:
        if self.executor is None or len(partitions) == 1:
            return map(operator.call, jobs, partitions, strict=True)
        return self.executor.map(operator.call, jobs, partitions)

    def sum_results[Result](
        self, jobs: Sequence[Callable[[Any], Result]], partitions: Sequence[Any]
    ) -> Result:
        return reduce(operator.add, self.run_jobs(jobs, partitions))

    def persist_results(
        self, jobs: Sequence[Callable[[Any], Any]], partitions: Sequence[Any], byte_count: float
    ) -> Sequence[Any]:
        return list(self.run_jobs(jobs, partitions))


@dataclass(frozen=True)
class _Job:
    """The `steps` that are applied in turn to one partition: functions with extra arguments."""

    steps: tuple[tuple[Callable[..., Any], tuple[Any, ...]], ...]

    def __call__(self, partition: Any) -> Any:
        for function, arguments in self.steps:
            partition = function(partition, *arguments)
        return partition


@dataclass(frozen=True)
class Partitions[Partition]:
    """The `stored` partitions of a table, and the pending `steps` that every pass applies to them.

    `on_pass` is a progress callback, called at the start of each pass.
    """

    stored: Sequence[Any]
    runner: Runner
    on_pass: Callable[[], None]
    steps: tuple[PendingStep, ...] = ()

    def map_partitions[Result](
        self,
        function: Callable[..., Result],
        arguments: Sequence[Any] | None = None,
        persist: bool = True,
    ) -> Partitions[Result]:
        """Return the partitions transformed by `function`, which also gets any `arguments[k]`.

        With `persist` and a local runner, the results are computed now and stored. Otherwise they
        are recomputed in every pass.
        """
        steps = (*self.steps, (function, arguments))
        mapped: Partitions[Result] = Partitions(self.stored, self.runner, self.on_pass, steps)
        return mapped.persist_partitions(0) if persist and self.runner.is_local else mapped

    def persist_partitions(self, byte_count: float) -> Partitions[Partition]:
        """Apply the pending steps and store the results, if the runner can store `byte_count`."""
        if not self.steps:
            return self
        jobs = self._start_pass(lambda partition: partition)
        stored = self.runner.persist_results(jobs, self.stored, byte_count)
        return replace(self, stored=stored, steps=()) if stored else self

    def collect_results[Result](self, function: Callable[[Partition], Result]) -> list[Result]:
        """Return the result of `function` on each partition, in order."""
        return list(self.runner.run_jobs(self._start_pass(function), self.stored))

    def sum_results[Result](self, function: Callable[[Partition], Result]) -> Result:
        """Return the sum of the results of `function` over all partitions."""
        return self.runner.sum_results(self._start_pass(function), self.stored)  # type: ignore[no-any-return]

    def _start_pass(self, final_step: Callable[[Partition], Any]) -> list[_Job]:
        """Call `on_pass`, and return each partition's job: the pending steps and `final_step`."""
        self.on_pass()
        steps = (*self.steps, (final_step, None))
        jobs = []
        for k in range(len(self.stored)):
            bound_steps = tuple(
                (function, () if arguments is None else (arguments[k],))
                for function, arguments in steps
            )
            jobs.append(_Job(bound_steps))
        return jobs
