"""A user's struct is compiled from a copy that cannot change.

Numba reads a function's globals once, and keeps what it compiled for as long as the process lives. In a notebook, the
constants and helpers behind one class change between calls. So each version of them gets a class of its own, in a
module named by its digest, as if it were a file that nobody edits.
"""

import builtins
import dis
import hashlib
import inspect
import secrets
import sys
import threading
from contextlib import suppress
from functools import lru_cache
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from mrc.jit.inlining import helper
from mrc.jit.reach import describe_struct, is_library, is_ours
from mrc.jit.structs import methods_of, struct

_MODULE = "mrc_user_code"
_THIS_PROCESS = secrets.token_hex(16)

_keyed_by_source: set[type] = set()
_copies: dict[tuple[Any, ...], type] = {}
_adding = threading.Lock()


def key_by_source(cls: type) -> None:
    """Compile `cls` as it is. For one that was loaded by name, and changes only with its file."""
    _keyed_by_source.add(cls)


def frozen(cls: Any) -> type:
    """What stands for the struct `cls` in compiled code now. It is the same for as long as nothing in reach changes."""
    if cls.__module__.startswith("mrc.") or cls in _keyed_by_source:
        return cls  # type: ignore[no-any-return]
    copier = _Copier(cls)
    copy = struct(type(cls.__name__, (), {"__module__": _MODULE, "_fields": cls._fields, **copier.methods}))
    text = repr((describe_struct(copy), copier.opaque))
    name = f"{_MODULE}_{hashlib.sha256(text.encode()).hexdigest()[:32]}"
    # Code that has only moved keeps its name, and so its kernels on disk. It is copied anew for its errors' lines.
    codes = [function.__code__ for function in copier.functions]
    key = name, *((code.co_filename, code.co_firstlineno, code.co_linetable) for code in codes)
    with _adding:
        if key not in _copies:
            _copies[key], copy.__module__ = copy, name
            for function in copier.functions.values():
                function.__module__ = name
                if "is_helper" in vars(function):
                    helper(function)
        # A kernel on disk refers to the class by name.
        setattr(sys.modules.setdefault(name, ModuleType(name)), cls.__name__, _copies[key])
        return _copies[key]


def users_functions(cls: type) -> list[FunctionType]:
    """The methods of a struct and the helpers that they call, but for mrc's own."""
    return list(_Copier(cls).functions)


class _Copier:
    def __init__(self, cls: type) -> None:
        #: From each of the user's functions to its copy.
        self.functions: dict[FunctionType, FunctionType] = {}
        #: Stands for what Numba compiles by other means, such as `@overload`, where no name shows an edit.
        self.opaque: list[str] = []
        self.methods = {name: self._function(method) for name, method in methods_of(cls).items()}

    def _function(self, function: FunctionType) -> FunctionType:
        if is_ours(function.__module__):
            return function
        if function not in self.functions:
            code, cells = function.__code__, function.__closure__ or ()
            space: dict[str, Any] = {"__name__": _MODULE, "__builtins__": vars(builtins)}
            copy = self.functions[function] = FunctionType(code, space, closure=tuple(CellType() for _ in cells))
            global_names, names = _names_in(code)
            for name in filter(function.__globals__.__contains__, global_names):
                space[name] = self._value(function.__globals__[name], names)
            for cell, copied in zip(cells, copy.__closure__ or (), strict=True):
                # A variable of the enclosing function may have no value yet.
                copied.cell_contents = None
                with suppress(ValueError):
                    copied.cell_contents = self._value(cell.cell_contents, names)
            copy.__defaults__, copy.__kwdefaults__ = self._value(function.__defaults__, names), function.__kwdefaults__
            if "is_helper" in vars(function):
                vars(copy)["is_helper"] = True
        return self.functions[function]

    def _value(self, value: Any, attributes: tuple[str, ...], within: tuple[ModuleType, ...] = ()) -> Any:
        if isinstance(value, np.ndarray):
            return value.copy(order="K")
        if isinstance(value, tuple):
            return tuple.__new__(type(value), [self._value(item, attributes, within) for item in value])
        if inspect.ismodule(value):
            # Modules may import each other.
            if is_library(value.__name__) or is_ours(value.__name__) or value in within:
                return value
            module = ModuleType(_MODULE)
            for name in filter(vars(value).__contains__, attributes):
                setattr(module, name, self._value(vars(value)[name], attributes, (*within, value)))
            return module
        if inspect.isfunction(value) and "is_helper" in vars(value):
            return self._function(value)
        is_users = inspect.isfunction(value) and not (is_library(value.__module__) or is_ours(value.__module__))
        if is_users or type(value).__module__.startswith(("numba.core.registry", "numba.core.extending", "numba.np")):
            self.opaque.append(f"{_THIS_PROCESS} {id(value)}")
        return value


@lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The globals, and those with the attributes. A notebook's variable `size` has no part in `cache.size(key)`."""
    nested = [_names_in(constant) for constant in code.co_consts if inspect.iscode(constant)]
    loaded = tuple(step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    global_names = sum((names for names, _ in nested), loaded)
    return tuple(dict.fromkeys(global_names)), sum((names for _, names in nested), code.co_names)
