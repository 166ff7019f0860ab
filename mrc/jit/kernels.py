"""The decorators that compile, cache and inline."""

import functools
import hashlib
import inspect
import pickle
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core.compiler_lock import global_compiler_lock
from numba.core.runtime import rtsys
from numba.extending import register_jitable

from mrc.jit.folder import kernel_folder
from mrc.jit.inlining import INLINED
from mrc.jit.structs import StructType, image_of, is_struct

Function = TypeVar("Function", bound=Callable[..., Any])

_compiling = threading.RLock()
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


def helper(function: Function) -> Function:
    """Let compiled code call `function`, which is inlined there and may not create arrays."""
    return cast(Function, register_jitable(**INLINED)(function))


def kernel(function: Function) -> Function:
    """Compile `function` on first call, once per set of argument types, and keep it on disk. It releases the GIL."""
    return _on_first_call(function, allocates=True)


def inplace_kernel(function: Function) -> Function:
    """A kernel that creates and returns no arrays. It counts no references, which pays in loops over structs."""
    return _on_first_call(function, allocates=False)


def _on_first_call(function: Function, *, allocates: bool) -> Function:
    compiled: dict[tuple[Any, ...], Any] = {}

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        if _is_uncompiled.get():
            # Hashes wrap around on purpose.
            with np.errstate(over="ignore"):
                return function(*args)
        typed = [image_of(argument) if is_struct(argument) else (numba.typeof(argument), None) for argument in args]
        signature = tuple(own for own, _ in typed)
        with _compiling:
            if signature not in compiled:
                compiled[signature] = compile_for(function, signature, allocates=allocates)
        passed = [given if image is None else image.ctypes.data for given, (_, image) in zip(args, typed, strict=True)]
        return compiled[signature].entry_point(*passed)

    return cast(Function, call)


def compile_for(function: Any, signature: tuple[Any, ...], *, allocates: bool, from_python: bool = True) -> Any:
    """Numba's result of compiling `function` for one signature, from the disk if it is there."""
    # Each signature gets its own name and so its own cache index. A shared index could mix up two processes that
    # compile at once, and could not be read without importing every policy ever listed in it.
    copy = FunctionType(function.__code__, function.__globals__, function.__name__)
    described = repr(signature).encode() + b"".join(_class_sources(signature))
    copy.__qualname__ = f"{function.__qualname__}_{hashlib.sha256(described).hexdigest()[:16]}"
    options = {"_nrt": allocates, "nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    options["no_cpython_wrapper"] = not from_python
    if folder := kernel_folder():
        with _compiling:
            previous, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)
            try:
                return (
                    _stored(copy, signature, options)
                    or numba.njit(signature, cache=True, **options)(copy).overloads[signature]
                )
            except (OSError, EOFError, pickle.PickleError):
                # A full disk or a damaged cache file costs time, not the run. The next run writes the files afresh.
                for damaged in folder.glob(f"*/*{copy.__qualname__}*"):
                    damaged.unlink(missing_ok=True)
            finally:
                numba.config.CACHE_DIR = previous
    return numba.njit(signature, **options)(copy).overloads[signature]


def _stored(function: Any, signature: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """The result on disk, if any. Numba's own way there first imports all that compiling could need, SciPy included."""
    dispatcher = numba.njit(cache=True, **options)(function)
    try:
        load = dispatcher._cache._load_overload
    except AttributeError:
        return None
    with global_compiler_lock:
        rtsys.initialize(dispatcher.targetctx)
        return load(signature, dispatcher.targetctx)


def _class_sources(members: Any) -> Iterator[bytes]:
    """What identifies the struct classes among some Numba types, with the code of those defined outside mrc."""
    for member in members:
        if isinstance(member, StructType | numba.types.BaseNamedTuple):
            module = (member.cls if isinstance(member, StructType) else member.instance_class).__module__
            yield module.encode()
            if module.partition(".")[0] != "mrc":
                yield from sources_in_reach(module, set())
        if isinstance(member, StructType | numba.types.BaseTuple):
            yield from _class_sources(member.members if isinstance(member, StructType) else member)


def sources_in_reach(module_name: str, seen: set[str]) -> Iterator[bytes]:
    """The source of a user's module, the constants it holds, and the same for the user's modules it draws on."""
    module = sys.modules.get(module_name)
    source = getattr(module, "__file__", None)
    library = module_name.partition(".")[0]
    if module_name in seen or not source or library in {"mrc", "numba", "numpy", *sys.stdlib_module_names}:
        return
    seen.add(module_name)
    yield Path(source).read_bytes()
    for name, value in vars(module).items():
        if inspect.ismodule(value):
            yield from sources_in_reach(value.__name__, seen)
        elif inspect.isfunction(value) or inspect.isclass(value):
            yield from sources_in_reach(value.__module__, seen)
        elif isinstance(value, int | float | tuple | np.ndarray | np.number):
            yield name.encode() + (value.tobytes() if isinstance(value, np.ndarray) else repr(value).encode())
