"""Thread pools, BLAS thread limits and progress bars."""

import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

from threadpoolctl import ThreadpoolController

MAX_DEFAULT_THREADS = 8  # with more threads, memory bandwidth limits a pass over the rows
PROGRESS_DELAY_SECONDS = 1.0  # a shorter job shows no progress bar unless one is requested

_blas_lock = threading.Lock()
_blas_limit_count = 0  # the number of open limit_blas_threads contexts
_blas_limit_stack = ExitStack()


def resolve_thread_count(n_jobs: int | None) -> int:
    """Return the number of threads for `n_jobs`.

    None means the available cores, up to `MAX_DEFAULT_THREADS`. As in joblib, -1 means all cores
    and -2 all but one.
    """
    core_count = os.process_cpu_count() or 1
    if n_jobs is None:
        return min(core_count, MAX_DEFAULT_THREADS)
    if n_jobs < 0:
        return max(core_count + 1 + n_jobs, 1)
    return max(n_jobs, 1)


@contextmanager
def open_thread_pool(thread_count: int) -> Iterator[ThreadPoolExecutor | None]:
    """Yield a pool of `thread_count` threads, or None for one. Exiting cancels pending jobs."""
    if thread_count == 1:
        yield None
        return
    pool = ThreadPoolExecutor(thread_count)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


@functools.cache
def _get_threadpool_controller() -> Any:
    return ThreadpoolController()


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread, since more are slower on small matrices and not reproducible.

    The limit applies to the whole process, so the last of several concurrent fits removes it.
    """
    global _blas_limit_count
    with _blas_lock:
        if not _blas_limit_count:
            _blas_limit_stack.enter_context(
                _get_threadpool_controller().limit(limits=1, user_api="blas")
            )
        _blas_limit_count += 1
    try:
        yield
    finally:
        with _blas_lock:
            _blas_limit_count -= 1
            if not _blas_limit_count:
                _blas_limit_stack.close()


@contextmanager
def show_progress(
    title: str, total: int | None, is_enabled: bool | None
) -> Iterator[Callable[[], None]]:
    """Yield a function that advances a progress bar by one of `total` steps.

    If `is_enabled` is None, the bar appears after `PROGRESS_DELAY_SECONDS`, and only on a terminal
    or in a notebook.
    """
    is_interactive = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
    is_visible = is_interactive if is_enabled is None else is_enabled
    display_time = time.monotonic() + (0 if is_enabled else PROGRESS_DELAY_SECONDS)
    step_count, bar = 0, None

    def advance_progress() -> None:
        nonlocal step_count, bar
        step_count += 1
        if bar is None and is_visible and time.monotonic() >= display_time:
            bar = stack.enter_context(_build_progress_bar(title, total))
        if bar is not None:
            bar.update(bar.task_ids[0], completed=step_count)

    with ExitStack() as stack:
        yield advance_progress


def _build_progress_bar(title: str, total: int | None) -> Any:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TimeElapsedColumn

    console = Console(stderr=True)
    counter = "{task.completed}" + ("" if total is None else f" of {total}")
    bar = Progress(
        f"{title} {counter}",
        BarColumn(),
        TimeElapsedColumn(),
        console=console,
        transient=console.is_terminal or console.is_jupyter,
        redirect_stdout=False,
    )
    bar.add_task(title, total=total)
    return bar
