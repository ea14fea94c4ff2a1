"""Compilation and caching of Numba kernels."""

import functools
import gc
import hashlib
import inspect
import numbers
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast

import numba
from llvmlite import ir
from numba.core import event, types
from numba.core.caching import FunctionCache
from numba.extending import lower_builtin, register_jitable, type_callable

# Sums may be reordered and fused, which lets loops vectorise. NaN and infinity keep their meaning.
_JIT_OPTIONS = {
    "nogil": True,
    "error_model": "numpy",
    "fastmath": {"reassoc", "contract", "nsz"},
    "no_cfunc_wrapper": True,
}


def _describe_dependencies(function: Any) -> Iterator[str]:
    """Yield the source digest of `function`, and the same for each function and constant it reads.

    Numba compiles callees and global constants into a kernel, but checks only the kernel's own file
    for changes.
    """
    yield _hash_file(function.__code__.co_filename)
    for name in function.__code__.co_names:
        value = function.__globals__.get(name)
        value = getattr(value, "py_func", value)
        if inspect.isfunction(value) and value is not function:
            yield from _describe_dependencies(value)
        elif isinstance(value, numbers.Number):
            yield f"{name}={value!r}"


@functools.cache
def _hash_file(path: str) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


class _KernelCache(FunctionCache):  # type: ignore[misc]
    """Numba's disk cache, keyed by all that a kernel depends on. Any failure is a cache miss."""

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        dependencies = _hash_file(__file__), *_describe_dependencies(self._py_func)
        return super()._index_key(signature, codegen), dependencies

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(signature, target_context)
        except Exception:  # unpickling a damaged file may raise any type
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(Exception):  # a full disk, or a damaged index that could not be replaced
            super().save_overload(signature, compiled)


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` on its first call, and cache the result if a directory is writable."""
    dispatcher = numba.njit(**_JIT_OPTIONS)(function)
    if dispatcher is not function:  # NUMBA_DISABLE_JIT returns the function itself
        with suppress(RuntimeError):  # no cache directory is writable
            dispatcher._cache = _KernelCache(function)
    return cast(Function, dispatcher)


def kernel_helper[Function: Callable[..., Any]](function: Function) -> Function:
    """Make `function` callable from kernels.

    It compiles faster than a kernel would, and runs uncompiled when it is called from Python.
    """
    return cast(Function, register_jitable(**_JIT_OPTIONS)(function))


class _GarbageCollectionPauser(event.Listener):  # type: ignore[misc]
    """Disables garbage collection while a rankgam kernel compiles.

    The compiler allocates many objects and little garbage. It holds a lock during these callbacks,
    so they need no lock of their own.
    """

    def __init__(self) -> None:
        self._paused: list[bool] = []  # one entry for each nested compilation

    def on_start(self, compile_event: Any) -> None:
        module_name = str(compile_event.data["dispatcher"].py_func.__module__)
        self._paused.append(module_name.startswith("rankgam.") and gc.isenabled())
        if self._paused[-1]:
            gc.disable()

    def on_end(self, _: object) -> None:
        if self._paused and self._paused.pop():
            gc.enable()


event.register("numba:compile", _GarbageCollectionPauser())


def add_four(out: Any, start: Any, weight: float, values: tuple[float, ...]) -> None:
    """Add `weight` times four `values` to the contiguous float64 array `out`, from index `start`.

    In a kernel this is one vector instruction: Numba itself vectorises only across iterations.
    """
    for lane in range(4):
        out[int(start) + lane] += weight * values[lane]


@type_callable(add_four)  # type: ignore[untyped-decorator]
def _type_add_four(context: Any) -> Any:
    return lambda out, start, weight, values: numba.void


@lower_builtin(add_four, types.Array, types.Integer, types.Float, types.containers.UniTuple)  # type: ignore[untyped-decorator]
def _lower_add_four(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Emit the LLVM instructions of `add_four`."""
    out, start, weight, values = arguments
    vector_type = ir.VectorType(ir.DoubleType(), 4)
    weight_vector = vector_type(ir.Undefined)
    value_vector = vector_type(ir.Undefined)
    for lane in range(4):
        weight_vector = builder.insert_element(weight_vector, weight, ir.IntType(32)(lane))
        value = builder.extract_value(values, lane)
        value_vector = builder.insert_element(value_vector, value, ir.IntType(32)(lane))
    data = context.make_array(signature.args[0])(context, builder, out).data
    address = builder.bitcast(builder.gep(data, [start]), vector_type.as_pointer())
    total = builder.fadd(builder.load(address, align=8), builder.fmul(weight_vector, value_vector))
    builder.store(total, address, align=8)
    return context.get_dummy_value()


class _FirstCompileListener(event.Listener):  # type: ignore[misc]
    """Calls `callback` when the first compilation starts."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._pending = [callback]

    def on_start(self, _: object) -> None:
        while self._pending:
            self._pending.pop()()

    def on_end(self, _: object) -> None:
        """Ignore the end of a compilation."""


@contextmanager
def notify_on_compile(callback: Callable[[], None]) -> Iterator[None]:
    """Call `callback` once, if a kernel has to be compiled in this context."""
    with event.install_listener("numba:compile", _FirstCompileListener(callback)):
        yield
