"""The decorators that compile and cache."""

import functools
import pickle
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from types import FunctionType
from typing import Any, cast

import numba
import numpy as np
from numba.core import serialize
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys

from mrc.jit.folder import load, save, turn_to_compile
from mrc.jit.frozen import frozen
from mrc.jit.inlining import Function
from mrc.jit.reach import kernel_key
from mrc.jit.shortcuts import compiling_quickly
from mrc.jit.structs import image_of, is_struct

_is_uncompiled: ContextVar[bool] = ContextVar("is_uncompiled", default=bool(numba.config.DISABLE_JIT))


@contextmanager
def uncompiled() -> Iterator[None]:
    """Run this thread's kernels as plain Python, where a debugger can step and every index is checked."""
    token = _is_uncompiled.set(True)
    try:
        yield
    finally:
        _is_uncompiled.reset(token)


def is_uncompiled() -> bool:
    return _is_uncompiled.get()


def kernel(function: Function) -> Function:
    """Compile `function` on first call, once per set of argument types, and keep it on disk. It releases the GIL."""
    return _on_first_call(function, allocates=True)


def inplace_kernel(function: Function) -> Function:
    """A kernel that creates and returns no arrays. It counts no references, which pays in loops over structs."""
    return _on_first_call(function, allocates=False)


class Typed:
    """An argument of a kernel. A large struct takes milliseconds to type, so many calls can share one of these."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self._found: tuple[Any, Any] | None = None

    def type_and_image(self) -> tuple[Any, Any]:
        value = self.value
        self._found = self._found or (image_of(value, frozen) if is_struct(value) else (numba.typeof(value), None))
        return self._found


def _on_first_call(function: Function, *, allocates: bool) -> Function:
    compiled: dict[tuple[Any, ...], Any] = {}

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        given = [argument if isinstance(argument, Typed) else Typed(argument) for argument in args]
        if _is_uncompiled.get():
            # Hashes wrap around on purpose.
            with np.errstate(over="ignore"):
                return function(*(argument.value for argument in given))
        typed = [argument.type_and_image() for argument in given]
        signature = tuple(numba_type for numba_type, _ in typed)
        if signature not in compiled:
            with global_compiler_lock:
                if signature not in compiled:
                    compiled[signature] = compile_for(function, signature, allocates=allocates)
        passed = [
            one.value if image is None else image.ctypes.data for one, (_, image) in zip(given, typed, strict=True)
        ]
        return compiled[signature].entry_point(*passed)

    return cast(Function, call)


def compile_for(function: Any, signature: tuple[Any, ...], *, allocates: bool, from_python: bool = True) -> Any:
    """Numba's result of compiling `function` for one signature, from the disk if it is there."""
    options: dict[str, Any] = {"_nrt": allocates, "nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    options["no_cpython_wrapper"] = not from_python
    with global_compiler_lock:
        key = kernel_key(function, signature, options)
        if key is None:
            return _compile(function, signature, options)
        if stored := load(key):
            return _rebuild(stored)
        with turn_to_compile(key):
            if stored := load(key):
                return _rebuild(stored)
            # Machine code is found by name, and kernels from many processes end up in one.
            named = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
            named.__qualname__ = f"{function.__qualname__}_{key}"
            compiled = _compile(named, signature, options)
            # Code that holds an address, as of a large global array, is good for this process alone.
            if not compiled.library.has_dynamic_globals:
                with suppress(pickle.PicklingError):
                    save(key, serialize.dumps(compiled._reduce()))
            return compiled


def _compile(function: Any, signature: tuple[Any, ...], options: dict[str, Any]) -> Any:
    with compiling_quickly():
        return numba.njit(signature, **options)(function).overloads[signature]


def _rebuild(stored: bytes) -> Any:
    """Numba's own way to load a kernel first imports all that compiling could need, SciPy included."""
    rtsys.initialize(cpu_target.target_context)
    return CompileResult._rebuild(cpu_target.target_context, *pickle.loads(stored))
